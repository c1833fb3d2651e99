
CREATE TABLE _timer (
  stream oid NOT NULL,
  id text COLLATE "C",
  due_at timestamptz NOT NULL,
  number bigint NOT NULL,
  scheduled_at timestamptz NOT NULL,
  bytes bigint NOT NULL,
  owner oid NOT NULL,
  restored boolean NOT NULL,
  key text,
  headers jsonb,
  payload bytea NOT NULL
) USING heap;
CREATE INDEX _timer_by_time ON _timer (stream, due_at, number);
CREATE INDEX _timer_by_id ON _timer (stream, id, number);
ALTER TABLE _timer ALTER id SET STORAGE PLAIN;
ALTER TABLE _timer REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _timer
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _timer ENABLE REPLICA TRIGGER skip_replicated;

CALL stream_ring_update.retire('stream_ring_1_1', '{
  stream_ring.create_stream, stream_ring.alter_stream,
  stream_ring_internal.stream_status, stream_ring_internal.parse_settings}');
