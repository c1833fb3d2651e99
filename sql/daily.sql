-- What a test suite and a migration need: pending, reset_stream, and settings as people type them.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('daily', retention_seconds => interval '7 days', max_bytes => '64MB', max_events => 1e6,
                     max_delivery_seconds => '90 minutes', dedupe_ids => '1e3');
CREATE TEMP VIEW chosen AS
SELECT retention_seconds, max_bytes, max_events, max_delivery_seconds, dedupe_ids FROM streams WHERE stream = 'daily';
TABLE chosen;
SELECT alter_stream('daily', 1.5::numeric * 3600, 1.5e6::float8, 10::smallint, max_delivery_seconds => ' 1h 30s '::varchar, dedupe_ids => 10::bigint);
TABLE chosen;
SELECT alter_stream('daily', 'PT1H', '1.5 MB'::text, 100.0, max_delivery_seconds => '0.25');
TABLE chosen;
SELECT pg_temp.try(format('SELECT alter_stream(''daily'', %s)', argument))
FROM unnest(ARRAY[$$max_bytes => '64 parsecs'$$, $$max_bytes => '1kB'$$, $$max_events => 1.5$$, $$max_events => 1e30$$,
                  $$retention_seconds => '-1 day'$$]) argument;
SELECT pg_temp.sqlstate($$SELECT alter_stream('daily', retention_seconds => 'soon')$$);
SELECT count(*) FROM read('daily', max_events => 1e3, max_bytes => '1MB', wait_seconds => '1 ms');

-- pending follows savepoints, and leaves repeats out.
CREATE TABLE daily_rows (id int PRIMARY KEY);
CREATE TRIGGER to_stream AFTER INSERT ON daily_rows FOR EACH ROW EXECUTE FUNCTION capture('daily');
SELECT publish('daily', '"committed"', dedupe_id => 'seen');
BEGIN;
SELECT count(*) FROM pending('daily');
SELECT publish('daily', '"first"', 'k', headers => '{"a": 1}'), publish('daily', '"repeat"', dedupe_id => 'seen');
SAVEPOINT s;
SELECT publish('daily', '"undone"');
ROLLBACK TO s;
INSERT INTO daily_rows VALUES (1);
SELECT * FROM pending('daily');
SELECT publish('daily', '"after"');
SELECT count(*) FROM pending_text('daily');
ROLLBACK;
SELECT count(*) FROM pending('daily');
DROP TABLE daily_rows;

-- reset_stream, with consumers that lag, have lost events, and hold some.
SELECT create_consumer('daily', 'plain'), create_consumer('daily', 'shared', partitions => 2, on_gap => 'skip');
CALL pg_temp.batches('daily', 3, 50);
SELECT count(*) FROM read('daily', 0, on_gap => 'skip');
SELECT nack('daily', 'shared', min(lease), 3600) FROM claim('daily', 'shared', 1);
CREATE TEMP VIEW standing AS
SELECT consumer, lag_events, lost_events, (SELECT count(*) FROM eviction_gaps WHERE stream = 'daily') AS gaps
FROM delivery_age WHERE stream = 'daily' ORDER BY 1;
TABLE standing;
BEGIN;
SELECT reset_stream('daily');
ROLLBACK;
SELECT publish_batch('daily', '[0]', dedupe_ids => '{seen}') AS taken, pg_temp.held('daily');
BEGIN;
SELECT publish('daily', '"before"'), reset_stream('daily'), publish('daily', '"again"', dedupe_id => 'seen');
COMMIT;
TABLE standing;
SELECT payload, missed FROM read('daily', 0);
SELECT payload, missed FROM consume('daily', 'plain');
SELECT payload, attempt, missed FROM claim('daily', 'shared');

-- erase reaches held events, and dead letters even when their consumer is gone.
SELECT create_stream('daily_dead'), create_stream('daily_other'), reset_stream('daily');
SELECT create_consumer(s, 'once', partitions => 1, max_attempts => 1, dead_letter => 'daily_dead'), publish(s, '"secret"', 7)
FROM unnest('{daily,daily_other}'::text[]) s;
SELECT nack('daily', 'once', min(lease)) FROM claim('daily', 'once');
SELECT nack('daily_other', 'once', min(lease)) FROM claim('daily_other', 'once');
SELECT nack('daily', 'shared', min(lease), 3600, 'could not send "secret"') FROM claim('daily', 'shared');
SELECT drop_consumer('daily', 'once');
SELECT erase('daily', 7);
SELECT retry_now('daily', 'shared');
SELECT key, payload FROM claim('daily', 'shared');
SELECT key, payload->>'stream' AS source, payload->'payload' AS payload FROM streams.daily_dead;
SELECT * FROM read_batch('daily');
DROP TABLE streams.daily, streams.daily_other, streams.daily_dead CASCADE;
