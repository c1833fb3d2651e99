
-- Make the users' changes of rights again, on the objects that now have those
-- names.  A function that was replaced in place gets its own.  Of a retired name's
-- overloads, a function follows the old one whose arguments it extends, or all of
-- them if there is none.

DO $$
DECLARE
  change record;
BEGIN
  FOR change IN
    WITH retired AS (
      SELECT p.* FROM pg_proc p JOIN pg_namespace n ON n.oid = p.pronamespace
      WHERE n.nspname IN (TABLE stream_ring_update.retired_schemas)
    )
    SELECT r, o.identity
    FROM stream_ring_update.changed_rights r,
         LATERAL (SELECT (pg_identify_object(p.tableoid, p.oid, 0)).identity
                  FROM pg_proc p
                  WHERE r.kind = 'ROUTINE' AND (p.pronamespace, p.proname) = (r.schema, r.name)
                    AND CASE WHEN r.objid NOT IN (SELECT oid FROM retired) THEN p.oid = r.objid
                             ELSE starts_with(p.proargtypes::text || ' ', r.argument_types || ' ')
                                  OR NOT EXISTS (SELECT FROM retired old
                                                 WHERE old.proname = r.name
                                                   AND starts_with(p.proargtypes::text || ' ', old.proargtypes::text || ' ')) END
                  UNION ALL
                  SELECT r.identity WHERE r.kind = 'SCHEMA'
                  UNION ALL
                  SELECT r.identity
                  FROM pg_class c
                  WHERE r.kind = 'TABLE' AND (c.relnamespace, c.relname) = (r.schema, r.name)
                    AND (r.column_name IS NULL OR (c.oid, r.column_name) IN (SELECT attrelid, attname FROM pg_attribute))
                 ) o (identity)
    -- Whoever passed a right on had been given it earlier.
    ORDER BY r.granted, r.kind <> 'SCHEMA', r.grantor <> r.owner, r.ordinality
  LOOP
    PERFORM stream_ring_update.set_right(change.r, change.identity, (change.r).granted);
  END LOOP;
END
$$;
