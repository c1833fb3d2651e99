
-- The installing role may have default privileges, which are meant for its own
-- tables.  Ours hold the events and positions of every role's streams, and a
-- function in our schemas could be taken for one of ours.

DO $$
DECLARE
  command text;
BEGIN
  FOR command IN
    SELECT format('REVOKE ALL ON %s FROM %s', c.oid::regclass, a.grantee::regrole)
    FROM pg_extension e JOIN pg_depend d ON (d.refclassid, d.refobjid, d.deptype) = (e.tableoid, e.oid, 'e')
         JOIN pg_class c ON (c.tableoid, c.oid) = (d.classid, d.objid), aclexplode(c.relacl) a
    WHERE e.extname = 'stream_ring' AND a.grantee NOT IN (0, c.relowner)
    UNION
    SELECT format('REVOKE CREATE ON SCHEMA %I FROM %s', n.nspname, a.grantee::regrole)
    FROM pg_namespace n, aclexplode(n.nspacl) a
    WHERE n.nspname = 'stream_ring_internal' AND a.grantee NOT IN (0, n.nspowner)
  LOOP
    EXECUTE command;
  END LOOP;
END
$$;
