CREATE EXTENSION stream_ring;
SELECT stream_ring.create_stream('accounts', max_bytes => pg_size_bytes('1MB'));
SELECT stream_ring.create_consumer('accounts', 'slow', on_gap => 'skip');
SELECT stream_ring.capture_table('pgbench_accounts', 'accounts');
