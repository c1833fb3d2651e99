
-- The installing role may have default privileges, which are meant for its own
-- tables.  Ours hold the events and positions of every role's streams, and a
-- function in our schemas could be taken for one of ours.

DO $$
DECLARE
  command text;
BEGIN
  FOR command IN
    SELECT format('REVOKE ALL ON %s FROM %s', c.oid::regclass, coalesce(nullif(a.grantee, 0)::regrole::text, 'PUBLIC'))
    FROM pg_extension e JOIN pg_depend d ON (d.refclassid, d.refobjid, d.deptype) = (e.tableoid, e.oid, 'e')
         JOIN pg_class c ON (c.tableoid, c.oid) = (d.classid, d.objid), aclexplode(c.relacl) a
    WHERE e.extname = 'stream_ring' AND a.grantee <> c.relowner
    UNION
    SELECT format('REVOKE CREATE ON SCHEMA %I FROM %s', n.nspname, coalesce(nullif(a.grantee, 0)::regrole::text, 'PUBLIC'))
    FROM pg_namespace n, aclexplode(n.nspacl) a
    WHERE n.nspname = 'stream_ring_internal' AND a.grantee <> n.nspowner
  LOOP
    EXECUTE command;
  END LOOP;
END
$$;

-- These check the caller's rights on each stream.
GRANT SELECT ON _backfill_state, _capture_state, _stream, alerts, audit, captures, cluster_status, consumers, delivery_age, depth, depth_history,
  eviction_gaps, held_keys, leases, memory, streams TO PUBLIC;
GRANT INSERT ON _budget_entry TO PUBLIC;
GRANT SELECT, INSERT ON _saved_state, streams._saved_state TO PUBLIC;

