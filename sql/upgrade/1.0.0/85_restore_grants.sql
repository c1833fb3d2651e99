
-- Make the users' changes of rights again, on the objects that now have those
-- names.  Of a name's overloads, a function follows the old one whose arguments
-- it extends, or all of them if there is none.

DO $$
DECLARE
  change record;
BEGIN
  FOR change IN
    SELECT r, o.identity
    FROM stream_ring_1_0.changed_rights r,
         LATERAL (SELECT (pg_identify_object(p.tableoid, p.oid, 0)).identity
                  FROM pg_proc p
                  WHERE r.kind = 'ROUTINE' AND p.proname = r.name AND p.pronamespace = 'stream_ring'::regnamespace
                    AND (starts_with(p.proargtypes::text || ' ', r.argument_types || ' ')
                         OR NOT EXISTS (SELECT FROM pg_proc old
                                        WHERE old.proname = r.name AND old.pronamespace = 'stream_ring_1_0'::regnamespace
                                          AND starts_with(p.proargtypes::text || ' ', old.proargtypes::text || ' ')))
                  UNION ALL
                  SELECT r.identity WHERE r.kind = 'SCHEMA'
                  UNION ALL
                  SELECT 'stream_ring_internal' WHERE (r.kind, r.name, r.privilege_type) = ('SCHEMA', 'stream_ring', 'USAGE')
                  UNION ALL
                  SELECT r.identity
                  FROM pg_class c
                  WHERE r.kind = 'TABLE' AND c.relname = r.name AND c.relnamespace = 'stream_ring'::regnamespace
                    AND (r.column_name IS NULL OR (c.oid, r.column_name) IN (SELECT attrelid, attname FROM pg_attribute))
                 ) o (identity)
    -- Whoever passed a right on had been given it earlier.
    ORDER BY r.granted, r.kind <> 'SCHEMA', r.grantor <> r.owner, r.ordinality
  LOOP
    PERFORM stream_ring_1_0.set_right(change.r, change.identity, (change.r).granted);
  END LOOP;
END
$$;
