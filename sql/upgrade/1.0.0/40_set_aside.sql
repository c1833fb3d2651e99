
-- Move the tables, types and functions of 1.0.0 out of the install scripts' way.

-- This table stores nothing.  Leaving the extension takes it off pg_dump's list.
ALTER EXTENSION stream_ring DROP TABLE _saved_state;
DROP TABLE _saved_state;
DROP ACCESS METHOD stream_ring_saved_state;

-- Three functions keep their OIDs, which the access method of streams, users'
-- capture triggers and users' indexes hold.
CREATE SCHEMA stream_ring_internal;
ALTER FUNCTION _stream_handler SET SCHEMA stream_ring_internal;
ALTER FUNCTION stream_ring_internal._stream_handler RENAME TO stream_handler;

DO $$
DECLARE
  object record;
BEGIN
  FOR object IN
    SELECT o.type, o.identity
    FROM stream_ring_1_0.members m, pg_identify_object(m.classid, m.objid, 0) o
    WHERE o.schema = 'stream_ring' AND o.type <> 'view'
      AND o.identity NOT IN ('stream_ring.capture()', 'stream_ring.partition_of(pg_catalog.text,bigint)')
      -- Since PostgreSQL 17 the types of arrays and of tables' rows are members too.
      AND NOT EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.deptype) = (m.classid, m.objid, 'i'))
    -- A function's identity names the types of its arguments, so those move last.
    ORDER BY m.classid <> 'pg_proc'::regclass
  LOOP
    EXECUTE format('ALTER %s %s SET SCHEMA stream_ring_1_0', object.type, object.identity);
  END LOOP;
END
$$;

