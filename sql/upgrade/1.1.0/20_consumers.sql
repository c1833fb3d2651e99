
-- Consumers; see sql/install/15_consumer_tables.sql.

ALTER TABLE _partition
  ADD COLUMN missed bigint NOT NULL DEFAULT 0,
  ADD COLUMN stored_at timestamptz NOT NULL DEFAULT '2000-01-01 UTC';
UPDATE _partition SET stored_at = greatest(leased_at, failed_at);
ALTER TABLE _held ADD COLUMN missed bigint NOT NULL DEFAULT 0;

CREATE TABLE _letter (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  number bigint NOT NULL,
  seq bigint NOT NULL,
  sent_at timestamptz NOT NULL,
  key_hash bigint NOT NULL,
  digest bytea
) USING heap;
COMMENT ON TABLE _letter IS 'internal: the dead letters that redrive may give back';
CREATE INDEX _letter_by_seq ON _letter (stream, consumer, seq);
CREATE INDEX _letter_by_number ON _letter (stream, consumer, number);
ALTER TABLE _letter REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _letter
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _letter ENABLE REPLICA TRIGGER skip_replicated;

-- Nothing tells which of the letters so far are real, so all count.
INSERT INTO _letter SELECT stream, consumer, 0, 0, clock_timestamp(), 0 FROM _consumer WHERE partitions > 0;

CREATE TABLE streams._saved_state (stream text, state text) USING stream_ring_saved_state WITH (parallel_workers = 0);
SELECT pg_catalog.pg_extension_config_dump('streams._saved_state', '');
