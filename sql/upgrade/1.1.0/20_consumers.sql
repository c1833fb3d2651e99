
-- Consumers; see sql/install/15_consumer_tables.sql.

ALTER TABLE _partition
  ADD COLUMN missed bigint NOT NULL DEFAULT 0,
  ADD COLUMN stored_at timestamptz NOT NULL DEFAULT '2000-01-01 UTC';
UPDATE _partition SET stored_at = greatest(leased_at, failed_at);
ALTER TABLE _held ADD COLUMN missed bigint NOT NULL DEFAULT 0;
