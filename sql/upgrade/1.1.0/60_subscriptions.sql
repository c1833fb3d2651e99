
-- Subscriptions to FOR ALL TABLES list the extension's own tables; see src/transfer/replication.c.

DELETE FROM pg_subscription_rel
WHERE srsubstate = 'r'
  AND srrelid IN (SELECT objid FROM stream_ring_update.members WHERE classid = 'pg_class'::regclass);
