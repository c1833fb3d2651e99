-- What readers with a filter get of a captured table.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

CREATE TEMP TABLE mark AS SELECT 0::bigint AS seq;

-- The events since the last call, as each of some header filters sees them.
CREATE FUNCTION pg_temp.seen(VARIADIC filters text[]) RETURNS TABLE (filter text, key text, payload text, headers jsonb)
LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY SELECT f, e.key, replace(e.payload, '"schema":"public",', ''), e.headers
               FROM unnest(filters) WITH ORDINALITY u (f, n), read_text('s', (TABLE mark), headers => f) e ORDER BY n, e.seq;
  UPDATE mark SET seq = last_seq('s');
END $$;

SELECT create_stream('s'), create_stream('dead');
SELECT create_consumer('s', 'plain'), create_consumer('s', 'crew', partitions => 2, max_attempts => 1, dead_letter => 'dead');
CREATE TABLE t (id int PRIMARY KEY, tenant int, region text, note text);
INSERT INTO t VALUES (1, 7, 'n', 'of seven');
SELECT capture_table('t', 's', headers => '{tenant,region}');

-- A row that moves leaves one reader and enters another.
UPDATE t SET tenant = 8, note = 'a "},{" \';
SELECT * FROM pg_temp.seen('{}', '{"tenant": 7}', '{"tenant": 8}', '{"tenant": 9}', '{"region": "n"}',
                           '{"tenant": 7, "region": "n"}', '{"tenant": 7, "region": "s"}');
SELECT payloads FROM read_batch('s', 0, headers => '{"tenant": 7}');
SELECT k, payload->>'op' AS op FROM unnest('{1,2}'::text[]) k, read('s', 0, keys => ARRAY[k], headers => '{"tenant": 7}');

-- A filter matches a row, not the old value of one column with the new of another.
UPDATE t SET tenant = NULL, region = 's', note = NULL;
SELECT filter, payload::json->>'op' AS op, headers
FROM pg_temp.seen('{"tenant": 8, "region": "s"}', '{"tenant": null, "region": "n"}', '{"tenant": 8, "region": "n"}', '{"tenant": null}');

-- Both rows have the session's headers, under their own.
BEGIN;
SET LOCAL stream_ring.headers = '{"user": {"name": "ana"}, "tenant": 9}';
UPDATE t SET tenant = 7;
TRUNCATE t;
SELECT payload->>'op' AS op, headers FROM pending('s');
COMMIT;
SELECT filter, payload::json->>'op' AS op, headers
FROM pg_temp.seen('{"tenant": null, "user": {"name": "ana"}}', '{"tenant": 7}', '{"tenant": 9}', '{"user": {"name": "ana"}}');

-- Under only_changed the INSERT and the DELETE have whole rows, and the UPDATE does not.
SELECT capture_table('t', 's', headers => '{tenant,region}', only_changed => true);
INSERT INTO t VALUES (1, 7, 'n', 'kept');
UPDATE mark SET seq = last_seq('s');
UPDATE t SET tenant = 8;
SELECT * FROM pg_temp.seen('{}', '{"tenant": 7}', '{"tenant": 8}', '{"region": "n"}');

-- Events about the whole table reach every filter but the empty list of keys.
ALTER TABLE t DROP note;
CALL backfill('t', 's');
TRUNCATE t;
SELECT keys, string_agg(payload->>'op', ' ') FROM unnest('{"{1}","{2}","{}"}'::text[]) keys, read('s', (TABLE mark), keys => keys) GROUP BY 1 ORDER BY 1;
SELECT count(*) AS with_that_key FROM streams.s WHERE key = '2';
DROP TABLE t;
SELECT filter, string_agg(payload::json->>'op', ' '), count(headers) FROM pg_temp.seen('{"tenant": 7}', '{"tenant": 8}') GROUP BY 1 ORDER BY 1;

-- Every other way to read gives what read does, and so does a dead letter.
CREATE TEMP TABLE plain AS SELECT seq, payload, headers FROM read_text('s');
SELECT count(*), count(*) FILTER (WHERE jsonb_typeof(headers) <> 'object' OR payload LIKE '%whole%') AS odd FROM plain;
SELECT seq, payload::text, headers FROM streams.s EXCEPT TABLE plain;
SELECT seq, payload, headers FROM consume_text('s', 'plain') EXCEPT TABLE plain;
COPY (SELECT headers FROM streams.s WHERE key IS NULL) TO STDOUT;
DO $$
DECLARE
  e record;
BEGIN
  FOR i IN 1 .. (SELECT count(*) FROM plain) LOOP
    SELECT * INTO e FROM claim('s', 'crew', 1);
    PERFORM nack('s', 'crew', e.lease);
    COMMIT;
  END LOOP;
END $$;
SELECT count(*) AS letters, count(*) FILTER (WHERE ((d.payload->'payload')::text, d.headers) IS DISTINCT FROM (p.payload, p.headers)) AS odd
FROM read('dead') d JOIN plain p ON p.seq = (d.payload->>'seq')::bigint;
SELECT count(*) FROM read('dead', headers => '{"tenant": 5}');

-- An erased event has none of its headers, old or new, and is found by its key.
SELECT erase('s', '1');
SELECT count(*) FROM read('s', headers => '{"tenant": 7}') WHERE key IS NOT NULL;
SELECT count(*), count(payload) AS payloads, count(nullif(headers - '{op,schema,table}'::text[], '{}')) AS headers FROM read('s', keys => '{1}') WHERE key IS NOT NULL;

-- A publisher's event is never taken for a captured one.
SELECT publish('s', '{"op":"TRUNCATE","schema":"public","table":"t"}', headers => '{"table": {}}') \gset
SELECT publish('s', '{"op":"UPDATE","schema":"public","table":"t","new":{"tenant":8},"old":{"tenant":7},"whole_new":{}}', 1,
               headers => '{"tenant": 8, "old": {"tenant": 7}, "whole_rows": true}') \gset
SELECT * FROM pg_temp.seen('{"tenant": 7}', '{"tenant": 8}');
SELECT pg_temp.sqlstate(format(command, '[{}, {"table": {}}]'))
FROM unnest(ARRAY[$$SELECT publish('s', '1', headers => %L)$$, $$SELECT publish_batch('s', '[1]', headers => '[%s]')$$,
                  $$INSERT INTO streams.s (payload, headers) VALUES ('1', %L)$$, $$SET stream_ring.headers = %L$$]) command;

-- Only a restore takes facts, and only those of their form.
SELECT create_stream('restored');
SELECT headers, pg_temp.sqlstate(format($$INSERT INTO streams.restored VALUES (1, now(), NULL, '1', %L)$$, headers))
FROM unnest(ARRAY['[{}, {"table": {}}]', '[1, 2]', '[{}, {}]', '[{}, {"table": 1}]', '[{}]', '1']) headers;
INSERT INTO streams.restored (seq, published_at, payload, headers)
SELECT n, now(), payload::json, '[{"a": 1}, {"old": {"a": 2}, "whole_rows": true}]'
FROM concat('{"op":"UPDATE","schema":"s","table":"t"') head,
     unnest(ARRAY['1', '"a,\"old\""', '{}', ' {"old": 1}', head || '}', head || ' }', head || ',"whole_old":[{"}":1}], "table": 2}'])
  WITH ORDINALITY u (payload, n);
SELECT payload FROM read('restored', headers => '{"a": 2}');

-- Headers that fit in an event only one at a time give a DELETE and an INSERT.  A large one that stays does not.
CREATE TABLE wide (id int PRIMARY KEY, tenant int, label text);
INSERT INTO wide VALUES (1, 7, repeat('a', 9000));
SELECT capture_table('wide', 's', headers => '{tenant,label}');
UPDATE wide SET label = repeat('b', 5000);
UPDATE wide SET tenant = 8;
UPDATE wide SET label = repeat('c', 5000), tenant = 9;
SELECT filter, string_agg(payload::json->>'op', ' ') FROM pg_temp.seen('{}', '{"tenant": 7}', '{"tenant": 8}', '{"tenant": 9}') GROUP BY 1 ORDER BY 1;

-- Two rows that have a key for a while are told apart by a header that is no captured column.
CREATE TABLE twins (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, tenant int);
SELECT capture_table('twins', 's', columns => '{id}', headers => '{tenant}');
BEGIN;
INSERT INTO twins VALUES (1, 7);
INSERT INTO twins VALUES (1, 8);
DELETE FROM twins WHERE tenant = 8;
COMMIT;
SELECT filter, string_agg(payload::json->>'op', ' ') FROM pg_temp.seen('{"tenant": 7}', '{"tenant": 8}') GROUP BY 1 ORDER BY 1;

-- A condition that names tenants goes to those alone.  Any other goes to all.
CREATE TABLE parts (region varchar(5), tenant bigint, id int, PRIMARY KEY (tenant, region, id)) PARTITION BY LIST (tenant);
CREATE TABLE seven (id int NOT NULL, tenant bigint NOT NULL, region varchar(5) NOT NULL);
ALTER TABLE parts ATTACH PARTITION seven FOR VALUES IN (7);
CREATE TABLE pair PARTITION OF parts FOR VALUES IN (8, 9) PARTITION BY LIST (region);
CREATE TABLE north PARTITION OF pair FOR VALUES IN ('n', 'nw');
CREATE TABLE rest PARTITION OF parts DEFAULT;
SELECT capture_table('parts', 's', headers => '{tenant,region}');
TRUNCATE seven;
TRUNCATE north;
TRUNCATE rest;
SELECT filter, string_agg(payload::json->'partition'->>'table', ' ')
FROM pg_temp.seen('{"tenant": 7}', '{"tenant": 8.0}', '{"tenant": 9, "region": "s"}', '{"region": "nw"}', '{"user": "ana"}') GROUP BY 1 ORDER BY 1;
CALL backfill('parts', 's', 'tenant = 7 AND id > 0');
CALL backfill('parts', 's', $$tenant IN (8, 9) AND region = 'n'$$);
CALL backfill('parts', 's', 'tenant = 8 OR id = 1');
SELECT filter, payload::json->>'condition' AS condition, count(*) AS marks
FROM pg_temp.seen('{"tenant": 7}', '{"tenant": 8}', '{"region": "s"}') GROUP BY 1, 2 ORDER BY 1, 2;

-- Under exact_text an integer's header is a string.
SELECT capture_table('parts', 's', headers => '{tenant}', exact_text => true);
UPDATE mark SET seq = last_seq('s');
TRUNCATE seven;
SELECT filter, payload::json->>'op' AS op FROM pg_temp.seen('{"tenant": "7"}', '{"tenant": "8"}');

-- Headers are matched by whole values.
SELECT publish('s', to_json(n), headers => h) IS NULL AS published
FROM unnest(ARRAY['{"v": []}', '{"v": ["a"]}', '{"v": ["a", "b"]}', '{"v": ["b", "a"]}', '{"v": ["a", "a"]}', '{"v": "a"}', '{"v": {}}',
                  '{"v": {"x": 1}}', '{"v": {"x": 1.0, "y": [2]}}', '{"v": [[1]]}', '{"v": 1}', '{"v": "1"}', '{"v": null}', '{"w": 1}'])
     WITH ORDINALITY u (h, n) \g /dev/null
SELECT filter, string_agg(headers::text, ' ')
FROM pg_temp.seen('{"v": []}', '{"v": ["a"]}', '{"v": ["a", "b"]}', '{"v": "a"}', '{"v": {}}', '{"v": {"x": 1.00}}', '{"v": {"y": [2], "x": 1}}',
                  '{"v": {"y": []}}', '{"v": [[]]}', '{"v": [[1.0]]}', '{"v": 1.0}', '{"v": null}') GROUP BY 1 ORDER BY 1;

DROP TABLE wide, twins, parts;
SELECT drop_consumer('s', 'crew'), drop_stream('s'), drop_stream('dead'), drop_stream('restored');
