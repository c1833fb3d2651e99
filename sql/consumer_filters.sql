-- A consumer with a filter gets only the events that match, and passes the rest.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset tuples_only on

CREATE FUNCTION pg_temp.changes(consumer text) RETURNS text LANGUAGE sql AS $$
  SELECT string_agg(concat_ws(' ', seq, payload->>'op', payload->>'table'), ', ') FROM consume('cf', consumer, auto_ack => true)
$$;
CREATE FUNCTION pg_temp.place(of_stream text) RETURNS text LANGUAGE sql AS $$
  SELECT format('at %s, lost %s', acked_seq, (SELECT coalesce(sum(events), 0) FROM eviction_gaps g WHERE g.stream = c.stream))
  FROM consumers c WHERE stream = of_stream
$$;

CREATE SCHEMA cf_other;
CREATE TABLE cf_a (id int PRIMARY KEY, tenant text);
CREATE TABLE cf_other."B ""b" (id int PRIMARY KEY);
CREATE TABLE cf_keyless (id int);
CREATE VIEW cf_view AS SELECT;
SELECT FROM create_stream('cf');
SELECT FROM capture_table('cf_a', 'cf', headers => '{tenant}');
SELECT FROM capture_table('cf_other."B ""b"', 'cf');
CREATE TRIGGER t AFTER INSERT ON cf_keyless FOR EACH ROW EXECUTE FUNCTION capture('cf');

SELECT pg_temp.try(format('SELECT create_consumer(''cf'', ''bad'', %s)', arguments)) FROM unnest(ARRAY[
  $$ops => '{UPSERT}'$$, $$ops => '{""}'$$, $$ops => '{}'$$, $$ops => '{INSERT,NULL}'$$,
  $$tables => '{cf_missing}'$$, $$tables => '{cf_view}'$$, $$tables => '{}'$$, $$tables => '{NULL}'$$,
  $$headers => '[1]'$$, $$headers => jsonb_build_object('a', repeat('x', 8192))$$]) arguments;

-- A partition's events have the name of the table that is captured.
CREATE TABLE cf_parted (id int PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE cf_part PARTITION OF cf_parted DEFAULT;
SELECT FROM create_stream('cf_parted'), capture_table('cf_parted', 'cf_parted');
SELECT pg_temp.try($$SELECT create_consumer('cf_parted', 'c', tables => '{cf_part}')$$);
SELECT pg_temp.try($$SELECT erase('cf_parted', 1, tables => '{cf_part}')$$);
SELECT drop_capture('cf_parted', 'cf_parted');
SELECT FROM capture_table('cf_part', 'cf_parted');
SELECT create_consumer('cf_parted', 'c', tables => '{cf_part}');
DROP TABLE cf_parted;
SELECT FROM drop_stream('cf_parted');

SELECT create_consumer('cf', 'a', tables => '{cf_a}'),
  create_consumer('cf', 'b', tables => ARRAY['cf_other."B ""b"'::regclass, 'cf_keyless']),
  create_consumer('cf', 'inserts', ops => '{insert}'),
  create_consumer('cf', 'tenant', headers => '{"tenant": "x"}'),
  create_consumer('cf', 'leavers', headers => '{"tenant": "x"}', tables => '["public.cf_a"]', ops => '{Delete}'),
  create_consumer('cf', 'updates', headers => '{"tenant": "x"}', ops => '{UPDATE}'),
  create_consumer('cf', 'all', headers => '{}');
SELECT FROM alter_consumer('cf', 'leavers', on_gap => 'skip');
SELECT pg_get_expr(polqual, polrelid) FROM pg_policy WHERE polname IN ('leavers', 'all') AND polrelid = 'streams.cf'::regclass ORDER BY polname;

INSERT INTO cf_a VALUES (1, 'x'), (2, 'y');
INSERT INTO cf_other."B ""b" VALUES (1);
INSERT INTO cf_keyless VALUES (1);
SELECT FROM publish('cf', '{"op":"INSERT","schema":"public","table":"cf_a"}');
UPDATE cf_a SET tenant = 'y' WHERE id = 1;
UPDATE cf_a SET tenant = 'x' WHERE id = 2;
UPDATE cf_a SET tenant = 'x' WHERE id = 2;
ALTER TABLE cf_a RENAME TO cf_c;
SELECT FROM create_consumer('cf', 'c', tables => '{cf_c}');
DELETE FROM cf_c WHERE id = 2;
SELECT c, pg_temp.changes(c) FROM unnest('{all,a,b,c,inserts,tenant,leavers,updates}'::text[]) c;

-- Summaries know nothing of tables, so they rule out no batch and no span.
INSERT INTO cf_keyless SELECT generate_series(1, 5000);
INSERT INTO cf_other."B ""b" SELECT generate_series(2, 5001);
SELECT count(*) FROM consume('cf', 'b', 20000);

-- Only a command that does nothing but add columns says so.
CREATE TABLE cf_d (id int PRIMARY KEY, a int, b int, c int);
INSERT INTO cf_d VALUES (1, 1, 1, 1);
SELECT FROM capture_table('cf_d', 'cf');
SELECT FROM create_consumer('cf', 'alters', 'latest', ops => '{ALTER}');
ALTER TABLE cf_d ADD d int;
ALTER TABLE cf_d ADD e float8 NOT NULL DEFAULT random(), ADD f int;
ALTER TABLE cf_d ADD g int, DROP c;
ALTER TABLE cf_d ADD h int, ALTER a TYPE bigint;
ALTER TABLE cf_d ADD i int, ALTER b TYPE int USING b + 1;
ALTER TABLE cf_d ADD j int, ALTER b SET NOT NULL;
ALTER TABLE cf_d DROP CONSTRAINT cf_d_pkey, ADD k serial PRIMARY KEY;
ALTER TABLE cf_d RENAME a TO z;
ALTER TABLE cf_d SET SCHEMA cf_other;
SELECT split_part(payload::text, ',"columns"', 1), payload->'rows_changed' FROM consume('cf', 'alters');

-- Unwanted events that were passed are no loss, before, among or after wanted ones.
SELECT FROM create_stream('cf_small', max_events => 20), create_consumer('cf_small', 'w', headers => '{"w": 1}');
SELECT pg_temp.fill('cf_small', 4);
SELECT wait_for('cf_small', 'w', 0);
SELECT pg_temp.fill('cf_small', 1);
BEGIN;
SELECT count(*) FROM consume('cf_small', 'w');
SELECT pg_temp.place('cf_small'), wait_for('cf_small', 'w', 0);
COMMIT;
SELECT publish_batch('cf_small', '[6,7,8,9]', headers => '[{"w":1},null,null,{"w":1}]');
SELECT wait_for('cf_small', 'w', 0);
SELECT array_agg(seq) FROM consume('cf_small', 'w');
SELECT pg_temp.fill('cf_small', 20);
SELECT FROM ack('cf_small', 'w', 9);
SELECT pg_temp.place('cf_small');

-- skip_event takes the next wanted event, and no other.
SELECT publish_batch('cf_small', '[30,31,32,33]', headers => '[null,{"w":1},null,{"w":1}]');
SELECT pg_temp.sqlstate(format('SELECT skip_event(''cf_small'', ''w'', %s)', seq)) FROM generate_series(30, 33) seq;
SELECT FROM skip_event('cf_small', 'w', 31);
SELECT array_agg(seq) FROM consume('cf_small', 'w', auto_ack => true);

-- What is evicted unseen is lost.
SELECT pg_temp.fill('cf_small', 23);
SELECT wait_for('cf_small', 'w', 0), pg_temp.try($$SELECT consume('cf_small', 'w')$$);
SELECT skip_gap('cf_small', 'w');
SELECT count(*) FROM consume('cf_small', 'w');
SELECT pg_temp.place('cf_small');

-- A consumer that skips gaps moves on at once, and hears of them with its next event.
SELECT FROM alter_consumer('cf_small', 'w', on_gap => 'skip');
SELECT pg_temp.fill('cf_small', 22);
SELECT count(*) FROM consume('cf_small', 'w');
SELECT pg_temp.place('cf_small');
SELECT publish_batch('cf_small', '[79,80]', headers => '{"w":1}');
SELECT seq, missed FROM consume('cf_small', 'w');
SELECT seq, missed FROM consume('cf_small', 'w', 1, auto_ack => true);
SELECT seq, missed FROM consume('cf_small', 'w');

-- skip_gap reaches a gap that lies behind unwanted events.
SELECT FROM create_stream('cf_full', max_events => 3, on_full => 'drop_newest'), create_consumer('cf_full', 'w', ops => '{INSERT}');
SELECT pg_temp.fill('cf_full', 5);
SELECT pg_temp.try($$SELECT consume('cf_full', 'w')$$);
SELECT skip_gap('cf_full', 'w');
SELECT pg_temp.place('cf_full');

-- Several consumers in one wait.
SELECT create_consumer('cf', 'idle', 'latest'), create_consumer('cf', 'crew', 'latest', partitions => 2);
SELECT wait_for('cf', ARRAY['idle', 'crew'], 0.01), wait_for('cf', consumers => '{idle,all}', timeout_seconds => 0),
  wait_for(ARRAY['cf', 'cf_small'], ARRAY['idle', 'w'], 0), wait_for('cf', 'idle', '0');
PREPARE untyped AS SELECT wait_for($1, $2, 0);
EXECUTE untyped('cf', 'all');
SELECT pg_temp.try(format('SELECT wait_for(%s, 0)', arguments)) FROM unnest(ARRAY[
  $$'cf', '{}'::text[]$$, $$'cf', ARRAY['idle', NULL]$$, $$'cf', NULL::text[]$$, $$'cf', ARRAY['all', 'nobody']$$,
  $$ARRAY['cf'], ARRAY['idle', 'all']$$]) arguments;

DROP TABLE cf_c, cf_keyless, cf_other.cf_d, cf_other."B ""b";
DROP VIEW cf_view;
DROP SCHEMA cf_other;
SELECT FROM unnest('{cf,cf_small,cf_full}'::text[]) s, drop_stream(s);
