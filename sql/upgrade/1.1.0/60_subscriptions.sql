
-- Subscriptions to FOR ALL TABLES list the extension's own tables; see src/transfer/replication.c.

DELETE FROM pg_subscription_rel
WHERE srsubstate = 'r'
  AND srrelid IN (SELECT d.objid FROM pg_depend d JOIN pg_extension e ON (d.refclassid, d.refobjid) = (e.tableoid, e.oid)
                  WHERE d.classid = 'pg_class'::regclass AND d.deptype = 'e' AND e.extname = 'stream_ring');
