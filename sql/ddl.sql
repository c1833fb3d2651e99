-- Creating, changing, trimming and dropping streams.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

CREATE TEMP VIEW settings AS
SELECT stream, retention_seconds AS seconds, max_bytes, max_events, on_full, payload_type AS type, durable,
       max_delivery_seconds AS delivery, dedupe_ids
FROM streams WHERE stream LIKE 'ddl%' ORDER BY stream;

SELECT create_stream('ddl'), create_stream('ddl_all', 1.5, 65536, 10, 'reject', 'bytea', false, 30, 100);
TABLE settings;
SELECT create_stream('ddl');
SELECT create_stream('ddl', max_events => 1, if_not_exists => true);
SELECT alter_stream('ddl_all', max_events => 20, on_full => 'drop_newest');
TABLE settings;
SELECT alter_stream('ddl_all', reset => '{max_events,retention_seconds,on_full}');
ALTER TABLE streams.ddl SET (max_events = 7);
TABLE settings;
ALTER TABLE streams.ddl RESET (max_events);
SELECT drop_stream('ddl_all');
SELECT drop_stream('ddl_all');
SELECT drop_stream('ddl_all', if_exists => true);

-- Bad values.
SELECT pg_temp.try(format('SELECT create_stream(''ddl_bad'', %s)', argument))
FROM unnest(ARRAY['retention_seconds => 0', 'retention_seconds => -1', 'retention_seconds => ''NaN''',
  'retention_seconds => ''Infinity''', 'max_bytes => -1', 'max_bytes => 9223372036854775807', 'max_events => 0',
  'on_full => ''block''', 'payload_type => ''xml''', 'max_delivery_seconds => 0', 'dedupe_ids => -1']) argument;
SELECT pg_temp.try('SELECT ' || call)
FROM unnest(ARRAY['create_stream(NULL)', 'create_stream('''')', 'alter_stream(NULL)', 'drop_stream(NULL, true)',
  'alter_stream(''ddl_none'', 1)', 'alter_stream(''ddl'', 5, max_bytes => 1)', 'alter_stream(''ddl'', reset => ''{durable}'')',
  'trim_stream(''ddl'', NULL)', 'trim_stream(''ddl'', -1)', 'trim_stream(''ddl'', 1)']) call;
TABLE settings;

-- Names are taken exactly.
CREATE TEMP TABLE names AS
SELECT unnest(ARRAY['Odd', 'odd', ' odd ', 'a.b', 'x"; DROP TABLE t; --', 'it''s', 'select', '%s%n', 'żółć', '1']) AS name;
SELECT count(create_stream(name, payload_type => 'text')), count(publish(name, name)) FROM names;
SELECT name, payload FROM names, read_text(name);
SELECT count(drop_stream(name)) FROM names;

-- An ordinary table in the schema is not a stream.
CREATE TABLE streams.ddl_table (a int);
SELECT pg_temp.try(format('SELECT %s(''ddl_table'')', f)) FROM unnest('{create_stream,drop_stream,read}'::text[]) f;
DROP TABLE streams.ddl_table;

-- Everything rolls back, to the start or to a savepoint.  A transaction reads by its own trim, and by the committed bounds.
CALL pg_temp.batches('ddl', 5);
BEGIN;
SELECT create_stream('ddl_new'), publish('ddl_new', '1');
SELECT alter_stream('ddl', max_events => 1, max_bytes => 65536), trim_stream('ddl', 3);
SELECT pg_temp.held('ddl');
SELECT drop_stream('ddl');
ROLLBACK;
SELECT stream, max_bytes, max_events, pg_temp.held(stream) FROM settings;
BEGIN;
SELECT publish('ddl', '6');
SAVEPOINT s;
SELECT trim_stream('ddl', 4), alter_stream('ddl', max_bytes => 65536), create_stream('ddl_new');
ROLLBACK TO s;
TRUNCATE streams.ddl;
SELECT drop_stream('ddl');
ROLLBACK TO s;
COMMIT;
SELECT stream, max_bytes, pg_temp.held(stream) FROM settings;

-- A stream made again under its name has nothing of the old one, and numbers above it.
SELECT create_consumer('ddl', 'c');
BEGIN;
SELECT publish('ddl', '"old"'), drop_stream('ddl'), create_stream('ddl'), publish('ddl', '"new"');
COMMIT;
SELECT seq, payload FROM read('ddl');
SELECT count(*) FROM consumers WHERE stream = 'ddl';

-- Trimming is exact, even inside a batch, and the numbering goes on.
SELECT pg_temp.fill('ddl', 9);
SELECT trim_stream('ddl', 10);
SELECT trim_stream('ddl', 8);
SELECT pg_temp.held('ddl'), first_seq, events, trimmed_events FROM depth JOIN streams USING (stream) WHERE stream = 'ddl';
CREATE TABLE ddl_beside AS SELECT 1 AS a;
TRUNCATE streams.ddl, ddl_beside;
SELECT pg_temp.held('ddl'), last_seq('ddl'), (SELECT count(*) FROM ddl_beside);
SELECT publish('ddl', '11');
SELECT pg_temp.held('ddl');
DROP TABLE streams.ddl, ddl_beside;

-- Resizing keeps the newest events that fit, and growing revives none.
SELECT create_stream('ddl_disk', max_bytes => 1048576, compression => 'none'),
       create_stream('ddl_memory', max_bytes => 1048576, durable => false);
CALL pg_temp.batches('ddl_disk', 50, 10, 1000);
CALL pg_temp.batches('ddl_memory', 50, 10, 1000);
SELECT count(alter_stream(stream, max_bytes => 131072)) FROM unnest('{ddl_disk,ddl_memory}'::text[]) stream;
SELECT stream, pg_temp.held(stream), bytes BETWEEN 131072 - 20000 AND 131072 AS full FROM settings JOIN depth USING (stream) ORDER BY 1;
SELECT count(alter_stream(stream, max_events => 25)) FROM unnest('{ddl_disk,ddl_memory}'::text[]) stream;
SELECT count(alter_stream(stream, max_bytes => 4194304, reset => '{max_events}')) FROM unnest('{ddl_disk,ddl_memory}'::text[]) stream;
SELECT pg_temp.fill('ddl_disk', 2000, 1000), pg_temp.fill('ddl_memory', 2000, 1000);
SELECT stream, pg_temp.held(stream), (verify_stream(stream)).events FROM settings;
DROP TABLE streams.ddl_disk, streams.ddl_memory;

-- Only memory-only streams reserve, and every way of going gives it back.
SELECT pool_bytes AS pool, reserved_bytes AS before FROM memory \gset
CREATE TEMP VIEW reserved AS SELECT round((reserved_bytes - :before) / 1048576.0) AS megabytes FROM memory;
SELECT pg_temp.sqlstate(format('SELECT create_stream(''ddl_big'', max_bytes => %s, durable => %L)', 2 * :pool::bigint, durable))
FROM unnest('{f,t}'::bool[]) durable;
SELECT create_stream('ddl', max_bytes => 8388608, durable => false);
TABLE reserved;
SELECT pg_temp.sqlstate(format('SELECT alter_stream(''ddl'', max_bytes => %s)', 2 * :pool::bigint));
BEGIN;
SELECT alter_stream('ddl', max_bytes => 16777216);
SAVEPOINT s;
SELECT create_stream('ddl_new', max_bytes => 4194304, durable => false);
TABLE reserved;
ROLLBACK TO s;
TABLE reserved;
SELECT drop_stream('ddl');
ROLLBACK;
TABLE reserved;
SELECT alter_stream('ddl', max_bytes => 2097152);
TABLE reserved;
SELECT drop_stream('ddl');
SELECT reserved_bytes - :before AS bytes FROM memory;

SET stream_ring.require_declared_budget = on;
SELECT create_stream('ddl');
SELECT pg_temp.sqlstate(command) FROM unnest(ARRAY[
  $$SELECT create_stream('ddl', 60, 65536)$$,
  $$SELECT create_stream('ddl', 60, on_full => 'reject')$$,
  $$SELECT create_stream('ddl', max_bytes => 65536, on_full => 'reject')$$,
  $$SELECT create_stream('ddl', 60, 65536, on_full => 'reject')$$]) command;
