
-- The updating role's default privileges must not open our new tables, nor close
-- the new functions that old views and pg_dump call.  What was there before
-- keeps the rights that users have given it.

DO $$
DECLARE
  command text;
BEGIN
  FOR command IN
    WITH added AS (TABLE stream_ring_internal.members EXCEPT TABLE stream_ring_internal.old_members)
    SELECT format('REVOKE ALL ON %s FROM %s', c.oid::regclass, coalesce(nullif(a.grantee, 0)::regrole::text, 'PUBLIC'))
    FROM pg_class c, aclexplode(c.relacl) a
    WHERE (c.tableoid, c.oid) IN (TABLE added) AND a.grantee <> c.relowner
    UNION
    SELECT format('GRANT EXECUTE ON ROUTINE %s TO PUBLIC', p.oid::regprocedure)
    FROM pg_proc p
    WHERE (p.tableoid, p.oid) IN (TABLE added) AND NOT has_function_privilege('public', p.oid, 'EXECUTE')
  LOOP
    EXECUTE command;
  END LOOP;
END
$$;

DROP TABLE stream_ring_internal.old_members;
DROP VIEW stream_ring_internal.members;

GRANT SELECT, INSERT ON streams._saved_state TO PUBLIC;
