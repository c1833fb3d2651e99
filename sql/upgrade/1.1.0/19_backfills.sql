
ALTER TABLE _capture ADD failure text;
ALTER TABLE _backfill ADD consumer text, ADD consumer_id oid NOT NULL DEFAULT 0, ADD for_partition oid NOT NULL DEFAULT 0,
  ADD by_server boolean NOT NULL DEFAULT false, ADD moved_at timestamptz;
ALTER TABLE _backfill ALTER moved_at SET DEFAULT pg_catalog.clock_timestamp();

CREATE TABLE _backfill_need (
  stream oid NOT NULL,
  relid oid NOT NULL,
  partition oid NOT NULL,
  consumer text,
  since timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
  taken boolean NOT NULL DEFAULT false
) USING heap;
CREATE INDEX _backfill_need_index ON _backfill_need (stream, relid);
ALTER TABLE _backfill_need REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _backfill_need
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _backfill_need ENABLE REPLICA TRIGGER skip_replicated;

CALL stream_ring_update.retire('stream_ring_1_1', '{
  stream_ring.capture_table, stream_ring.backfill, stream_ring_internal.trigger_options, stream_ring_internal.stream_captures}');
