-- Every update begins and ends with the files of this folder.  In between come
-- the steps of the releases; test/tools/README.md gives the order.  What they
-- share is in a schema that lasts for as long as the script runs.

CREATE SCHEMA stream_ring_update;

-- The extension's objects, but for those of this schema.
CREATE VIEW stream_ring_update.members AS
SELECT d.classid, d.objid
FROM pg_depend d JOIN pg_extension e ON (d.refclassid, d.refobjid) = (e.tableoid, e.oid)
WHERE d.deptype = 'e' AND e.extname = 'stream_ring'
  AND (pg_identify_object(d.classid, d.objid, 0)).schema IS DISTINCT FROM 'stream_ring_update';

CREATE VIEW stream_ring_update.streams AS
SELECT c.oid AS relid, c.relname::text AS stream
FROM pg_class c JOIN pg_am a ON a.oid = c.relam
WHERE c.relkind = 'r' AND a.amname = 'stream_ring';

-- The update locks our tables.  A step that alters streams adds those.
CREATE TABLE stream_ring_update.to_lock USING heap AS
SELECT c.oid AS relid FROM pg_class c
WHERE (c.tableoid, c.oid) IN (TABLE stream_ring_update.members) AND c.relkind = 'r';

CREATE FUNCTION stream_ring_update.run_outside_extension(role oid, command text) RETURNS void
AS 'MODULE_PATHNAME', 'sr_run_outside_extension' LANGUAGE C STRICT;

-- The schemas in which retired objects wait to be dropped.
CREATE TABLE stream_ring_update.retired_schemas (name name) USING heap;

-- Moves the extension's functions, views, tables and types of those names to a
-- new schema, and so frees the names.  Users' grants and objects pass to whatever
-- has the name at the end of the update.  A name may be missing: functions and
-- views are created only after the last step, so an earlier step's are not there.
CREATE PROCEDURE stream_ring_update.retire(new_schema name, names text[]) LANGUAGE plpgsql AS $$
DECLARE
  object record;
BEGIN
  IF new_schema NOT IN (TABLE stream_ring_update.retired_schemas) THEN
    EXECUTE format('CREATE SCHEMA %I', new_schema);
    INSERT INTO stream_ring_update.retired_schemas VALUES (new_schema);
  END IF;
  FOR object IN
    SELECT o.type, o.identity
    FROM stream_ring_update.members m, pg_identify_object(m.classid, m.objid, 0) o
    WHERE split_part(o.identity, '(', 1) = ANY (names)
      -- Since PostgreSQL 17 the types of arrays and of tables' rows are members too.
      AND NOT EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.deptype) = (m.classid, m.objid, 'i'))
    -- A function's identity names the types of its arguments, so those move last.
    ORDER BY m.classid <> 'pg_proc'::regclass
  LOOP
    EXECUTE format('ALTER %s %s SET SCHEMA %I', object.type, object.identity, new_schema);
  END LOOP;
END
$$;
