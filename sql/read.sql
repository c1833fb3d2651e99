-- Reading by position and by time, gaps, and waiting.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('rd', max_events => 6), create_stream('rd_text', payload_type => 'text'),
       create_stream('rd_bytea', payload_type => 'bytea');
SELECT count(*) FROM read('rd');
SELECT * FROM read_batch('rd');
SELECT publish_batch('rd', '[1001, 1002, 1003]');
SELECT publish_batch('rd', '[1004, 1005]');
SELECT seq, key, payload, missed FROM read('rd');

CREATE FUNCTION pg_temp.read(arguments text, OUT seqs bigint[], OUT missed bigint[], OUT batch text) LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('SELECT array_agg(seq), array_agg(missed), read_batch(''rd'', %s)::text FROM read(''rd'', %1$s)', arguments)
  INTO seqs, missed, batch;
END $$;
SELECT arguments, r.* FROM unnest(ARRAY['0', '2', '5', '1, 3', 'max_bytes => 1', 'max_bytes => 11', 'max_bytes => 12',
  'NULL, NULL, NULL, NULL, NULL', 'since => ''-infinity''', 'since => ''infinity''',
  'since => (SELECT published_at FROM streams.rd WHERE seq = 5)',
  'since => (SELECT published_at + ''1 us'' FROM streams.rd WHERE seq = 1)']) arguments, pg_temp.read(arguments) r;

SELECT * FROM read('rd', 6);
SELECT pg_temp.try('SELECT ' || call) FROM string_to_table(
$$read(NULL)
read('rd_none')
read('rd', -1)
read('rd', 9223372036854775807, on_gap => 'skip')
read_batch('rd', 6)
read('rd', max_events => 0)
read('rd', max_bytes => 0)
read('rd', on_gap => 'ignore')
read('rd', 1, since => now())
read('rd_text')
read_text('rd_bytea')
wait('rd', 6, 0)
wait('rd', 0, -1)
wait('rd', 0, 'NaN')
wait_any('{}', '{}')
wait_any('{rd,rd_text}', '{0}')
wait_any('{rd,NULL}', '{0,0}')
wait_any('{rd,rd_none}', '{0,0}')
wait_any('{rd,rd_text}', '{0,1}')$$, E'\n') call;

SELECT publish('rd_text', E'a"\n'), publish_bytea('rd_bytea', '\x00ff');
SELECT payloads FROM read_batch('rd_text') UNION ALL SELECT payloads FROM read_batch('rd_bytea');
SELECT payload, pg_typeof(payload) FROM read_text('rd', 4);

-- The first batch is evicted.
SELECT publish_batch('rd', '[1006, 1007]');
SELECT * FROM read('rd', 1);
\echo :LAST_ERROR_SQLSTATE
SELECT pg_temp.sqlstate($$SELECT read_batch('rd', 0)$$) AS batch,
       pg_temp.sqlstate($$SELECT read('rd', since => '-infinity')$$) AS since;
SELECT arguments, r.* FROM unnest(ARRAY['NULL', '3', '0, on_gap => ''skip''', '2, 1, on_gap => ''skip''']) arguments,
  pg_temp.read(arguments) r;
SELECT consumer, first_seq, last_seq, events, reason FROM eviction_gaps WHERE stream = 'rd';

-- A wait that timed out has missed nothing.
SELECT wait('rd', 6), wait('rd'), wait('rd', 7, 0), wait('rd', 7, 0.01);
SELECT wait_any('{rd,rd_text}', '{7,1}', 0.01), wait_any('{rd,rd_text}', '{7,0}');
SELECT publish('rd', '1008');
SELECT wait('rd', 7, 0), wait_ready('{rd,rd_text,rd_bytea}', '{7,1,NULL}');
SET statement_timeout = '50ms';
SELECT wait('rd', 8, 'Infinity');
RESET statement_timeout;
BEGIN;
SELECT wait('rd', 8, 0.01);
SELECT count(*) AS locks FROM pg_locks WHERE relation = 'streams.rd'::regclass AND pid = pg_backend_pid();
ROLLBACK;
BEGIN ISOLATION LEVEL REPEATABLE READ;
SELECT wait('rd', 8);
ROLLBACK;

-- With everything gone a skipping reader sleeps, and the next event carries the loss.
TRUNCATE streams.rd;
SELECT wait('rd', 5, 0.01), * FROM read_batch('rd', 5, on_gap => 'skip');
SELECT * FROM read('rd', 5);
SELECT publish('rd', '1009');
SELECT wait('rd', 5), seq, missed FROM read('rd', 5, on_gap => 'skip');

-- The default limits are 1000 events and 16 MB.
SELECT pg_temp.fill('rd_text', 1001), pg_temp.fill('rd_text', 17, 1048576);
SELECT (SELECT count(*) FROM read_text('rd_text')) AS small, (SELECT count(*) FROM read_text('rd_text', 1002)) AS large;

DROP TABLE streams.rd, streams.rd_text, streams.rd_bytea;

-- A filtered reader that skips gaps does not spin on one, and hears of it with its next event.
SELECT FROM create_stream('quiet_key', max_events => 3), publish_batch('quiet_key', '[1, 2, 3]', '{a,a,a}');
SELECT FROM publish_batch('quiet_key', '[4, 5, 6]', '{a,a,a}');
SELECT wait('quiet_key', 1, 0, keys => '{z}') AS gap_is_news;
SELECT count(*) FROM read('quiet_key', 1, on_gap => 'skip', keys => '{z}');
SELECT wait('quiet_key', 1, 0, keys => '{z}') AS gap_is_news;
SELECT FROM publish('quiet_key', '7', 'z');
SELECT wait('quiet_key', 1, 0, keys => '{z}') AS found;
SELECT seq, missed FROM read('quiet_key', 1, on_gap => 'skip', keys => '{z}');

-- A poll's position may be numeric, or come from a subquery.
SELECT pg_temp.sqlstate(format('SELECT seq FROM streams.quiet_key WHERE seq > %s ORDER BY seq', position))
FROM unnest(ARRAY['1::numeric', '(SELECT 1)', '6.5', '1e30']) AS positions (position);
SELECT bound, (SELECT count(*) FROM streams.quiet_key WHERE seq >= bound) AS above, (SELECT count(*) FROM streams.quiet_key WHERE bound > seq) AS below
FROM unnest('{6.5, 7, 7.5, -1e30, NaN}'::numeric[]) bound;
DROP TABLE streams.quiet_key;
