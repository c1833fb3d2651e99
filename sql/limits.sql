-- Each limit: below it, at it and past it.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('lim', max_bytes => 1048576, compression => 'none');
CREATE FUNCTION pg_temp.around(command text, size bigint) RETURNS TABLE (size bigint, result text) LANGUAGE sql AS
  $$SELECT n, pg_temp.try(format(command, n)) FROM generate_series($2 - 1, $2 + 1) n$$;

-- Names count bytes, and a long one never stands for its first 63.
SELECT * FROM pg_temp.around($$SELECT create_stream(repeat('n', %s))$$, 63);
SELECT * FROM pg_temp.around($$SELECT create_stream(repeat('é', 31) || repeat('n', %s - 62))$$, 63);
SELECT * FROM pg_temp.around($$SELECT create_consumer('lim', repeat('n', %s))$$, 63);
SELECT create_stream(repeat('n', 63)), create_consumer('lim', repeat('n', 63), partitions => 1);
SELECT pg_temp.sqlstate(format(command, repeat('n', 63))) AS whole, pg_temp.sqlstate(format(command, repeat('n', 64))) AS longer
FROM unnest(ARRAY['SELECT publish(%L, ''1'')', 'SELECT drop_stream(%L)', 'SELECT wait(%L, 0, 0)', 'SELECT claim(''lim'', %L)',
                  'SELECT create_consumer(''lim'', ''c'', partitions => 1, dead_letter => %L)']) command;
SELECT drop_stream(repeat('n', 63)), drop_consumer('lim', repeat('n', 63));

SELECT * FROM pg_temp.around($$SELECT publish('lim', '1', repeat('k', %s))$$, 65535);
SELECT * FROM pg_temp.around($$INSERT INTO streams.lim (key, payload) VALUES (repeat('k', %s), '1')$$, 65535);
SELECT publish('lim', '1', repeat('k', 65535));
SELECT key = repeat('k', 65535) AS whole FROM read('lim');

-- A batch's own brackets do not count.
SELECT * FROM pg_temp.around($$SELECT publish('lim', repeat('[', %s) || repeat(']', %1$s))$$, 1000);
SELECT * FROM pg_temp.around($$SELECT publish_batch('lim', '[' || repeat('{"a":', %s) || 1 || repeat('}', %1$s) || ']')$$, 1000);
SELECT pg_temp.sqlstate($$SELECT publish('lim', repeat('[', 1000000))$$);

SELECT * FROM pg_temp.around($$SELECT create_stream('lim_new', max_bytes => %s)$$, 65536);
SELECT * FROM pg_temp.around($$SELECT alter_stream('lim', max_bytes => %s)$$, 65536);
SELECT * FROM pg_temp.around($$SELECT create_stream('lim_new', max_bytes => %s)$$, 4294967296);
SELECT * FROM pg_temp.around($$SELECT create_stream('lim_new', max_events => %s)$$, 1);
SELECT * FROM pg_temp.around($$SELECT create_stream('lim_new', dedupe_ids => %s)$$, 2000000);
SELECT * FROM pg_temp.around($$SELECT create_consumer('lim', 'c', partitions => %s)$$, 1);
SELECT * FROM pg_temp.around($$SELECT create_consumer('lim', 'c', partitions => %s)$$, 10000);

-- The limits that the manual states, as it spells them.
SELECT pg_temp.try(command) FROM unnest(ARRAY[
  $$SELECT create_stream('lim_new', '100 years', '1TB', max_delivery_seconds => '100 years')$$,
  $$SELECT create_stream('lim_new', '1 ms', '64kB')$$,
  $$SELECT create_stream('lim_new', '100 years 1 second')$$,
  $$SELECT create_consumer('lim', 'c', partitions => 1, max_backoff_seconds => '100 years', hold_bytes => '1TB')$$,
  $$SELECT size_capacity(100, 1e9, 1, '100 years')$$]) command;

-- No setting makes room for this.
SELECT create_stream('lim_huge', max_bytes => '1GB', payload_type => 'text');
SELECT publish('lim_huge', repeat(repeat('x', 1024), 256 * 1024 + 1));
SELECT drop_stream('lim_huge');

-- The largest event that publish takes is stored, within the bound.
SELECT alter_stream('lim', max_bytes => 65536);
SELECT max(size) AS largest FROM generate_series(56000, 65536) size
WHERE pg_temp.sqlstate(format('SELECT pg_temp.fill(''lim'', 1, %s)', size)) = 'ok' \gset
CALL pg_temp.batches('lim', 3, 1, :largest);
SELECT events, bytes <= 65536 AS within, (SELECT length(payload::text) = :largest FROM read('lim')) AS whole FROM depth WHERE stream = 'lim';

DO $$
BEGIN
  FOR i IN 1 .. 10000 LOOP
    PERFORM create_consumer('lim', 'c' || i);
    IF i % 1000 = 0 THEN COMMIT; END IF;
  END LOOP;
END $$;
SELECT create_consumer('lim', 'one more');
SELECT drop_consumer('lim', 'c1'), create_consumer('lim', 'one more');
SELECT count(*) FROM consumers WHERE stream = 'lim';

DROP TABLE streams.lim;
