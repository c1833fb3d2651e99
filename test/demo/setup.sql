CREATE EXTENSION stream_ring;
SELECT stream_ring.create_stream('accounts', max_bytes => pg_size_bytes('1MB'));
SELECT stream_ring.create_consumer('accounts', 'slow', on_gap => 'skip');
CREATE TRIGGER to_stream AFTER UPDATE ON pgbench_accounts
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('accounts');
