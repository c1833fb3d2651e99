-- Payloads, keys and batches.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('pub_json'), create_stream('pub_text', payload_type => 'text'),
       create_stream('pub_bytea', payload_type => 'bytea', durable => false);
SELECT last_published_seq('pub_json'), last_seq('pub_json');

-- JSON is kept byte for byte.
CREATE DOMAIN pub_document AS jsonb;
SELECT count(*) FROM (VALUES
  (publish('pub_json', ' {"b":1,  "b":1.0e0, "é":"\u00e9"} ')), (publish('pub_json', '[1,  2]'::json)),
  (publish('pub_json', '{"b":1,"a":2}'::jsonb)), (publish('pub_json', 'null'::text)),
  (publish('pub_json', '"v"'::varchar)), (publish('pub_json', '[true]'::pub_document)),
  (publish('pub_text', '')), (publish('pub_text', 'a\b "é"')), (publish('pub_text', '{"a":1}'::jsonb)),
  (publish('pub_bytea', '\x00ff'::bytea)), (publish('pub_bytea', '\x00ff')), (publish('pub_bytea', 'plain')),
  (publish_bytea('pub_bytea', 'a\000b')), (publish_bytea('pub_bytea', ''))) v;
SELECT seq, format('<%s>', payload) FROM read('pub_json');
SELECT seq, format('<%s>', payload) FROM read_text('pub_text');
SELECT seq, payload FROM read_bytea('pub_bytea');
SELECT last_published_seq('pub_json'), last_seq('pub_json');

-- Keys.  An empty key is not a missing one.
SELECT count(*) FROM (VALUES
  (publish('pub_json', '0', 'k')), (publish('pub_json', '0', '')), (publish('pub_json', '0', NULL)),
  (publish('pub_json', '0', 7::smallint)), (publish('pub_json', '0', -7)), (publish('pub_json', '0', 9223372036854775807)),
  (publish('pub_json', '0', 1.50)), (publish('pub_json', '0', 0.1::float8)), (publish('pub_json', '0', 'n'::name)),
  (publish('pub_json', '0', key => 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'::uuid))) v;
SELECT array_agg(key) FROM read('pub_json', 6);

-- Batches: SQL arrays, typed and untyped, and JSON arrays.
SELECT publish_batch('pub_json', '[ {"a": [1, "],"]} ,null,[ ] ]') AS json_array,
       publish_batch('pub_json', '[1, 2]'::jsonb, ARRAY[10, NULL]) AS jsonb,
       publish_batch('pub_json', '{"{\"a\": 3}",4}', '{x,y}') AS untyped,
       publish_batch('pub_json', ARRAY['[5]']::json[], keys => ARRAY['z']) AS json,
       publish_batch('pub_json', '[5:5]={6}'::jsonb[]) AS jsonbs,
       publish_batch('pub_json', '[]') AS empty, publish_batch('pub_json', '{}') AS empty;
SELECT seq, key, payload FROM read('pub_json', 16);
SELECT publish_batch('pub_text', '{a,"","NULL"}'), publish_batch('pub_bytea', ARRAY['\x00'::bytea]),
       publish_batch('pub_bytea', '{"\\x01"}');
SELECT array_agg(payload) FROM read_text('pub_text', 3);
SELECT array_agg(payload) FROM read_bytea('pub_bytea', 5);

-- A key in a JSON array is the text that ->> gives for it as jsonb.
SELECT '[ "a" , "", "\"\\\u00e9\ud83d\ude00", "é", "null", null, 0, 42, -0, -7, 1.50, 1e2, 12345678901234567890123]' AS keys \gset
SELECT create_stream('pub_keys');
SELECT publish_batch('pub_keys', :'keys', :'keys');
SELECT key, key IS NOT DISTINCT FROM payload::jsonb #>> '{}' AS same FROM read('pub_keys');
SELECT drop_stream('pub_keys');

-- Compressed and out-of-line values arrive whole, though their table is gone.
CREATE TABLE pub_wide AS
SELECT repeat('ab', 100000) AS v UNION ALL SELECT string_agg(md5(i::text), '') FROM generate_series(1, 5000) i;
SELECT array_agg(md5(v)) AS digests FROM pub_wide \gset
BEGIN;
SELECT count(publish('pub_text', v)) FROM pub_wide;
DROP TABLE pub_wide;
COMMIT;
SELECT array_agg(md5(payload)) = :'digests' AS whole FROM read_text('pub_text', 6);

-- Bad input.  The transaction commits, and has published none of it.
SELECT pg_temp.try('SELECT ' || call) FROM string_to_table(
$$publish(NULL, '1')
publish('pub_none', '1')
publish('pub_json', NULL)
publish('pub_json', NULL::jsonb)
publish('pub_json', '')
publish('pub_json', '{"a": }')
publish('pub_json', '"\u0000"'::json)
publish('pub_json', '"\ud800"')
publish('pub_json', U&'\FEFF1')
publish('pub_json', 1)
publish('pub_json', '1'::bytea)
publish('pub_text', '1'::bytea)
publish('pub_bytea', '1'::json)
publish('pub_bytea', 'é')
publish('pub_json', '1', now())
publish('pub_json', '1', dedupe_id => 1)
publish_batch('pub_json', NULL)
publish_batch('pub_json', '[1, 2, oops]')
publish_batch('pub_json', '{1,NULL}')
publish_batch('pub_json', '{"a": 1}')
publish_batch('pub_json', '{{1},{2}}')
publish_batch('pub_json', '{"a": 1}'::jsonb)
publish_batch('pub_text', '["a"]')
publish_batch('pub_json', '[1, 2]', '{a}')
publish_batch('pub_json', '[1, 2]', '["a"]')
publish_batch('pub_json', '[1, 2]', '["a", true]')
publish_batch('pub_json', '[1, 2]', '["a", ["b"]]')
publish_batch('pub_json', '[1, 2]', '["a", b]')
publish_batch('pub_json', '[1, 2]', '["a", "\u0000"]')
publish_batch('pub_json', '[1, 2]', ARRAY[true, false])
publish_batch('pub_json', '[1, 2]', 5)$$, E'\n') call;
SELECT last_seq('pub_json'), last_seq('pub_text'), last_seq('pub_bytea');

-- From triggers, including one that fires at commit.
CREATE TABLE pub_orders (id int);
CREATE FUNCTION pub_announce() RETURNS trigger LANGUAGE plpgsql AS
  $$BEGIN PERFORM stream_ring.publish('pub_json', to_jsonb(NEW), TG_NAME); RETURN NULL; END$$;
CREATE TRIGGER at_once AFTER INSERT ON pub_orders FOR EACH ROW EXECUTE FUNCTION pub_announce();
CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON pub_orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION pub_announce();
INSERT INTO pub_orders VALUES (1), (2);
SELECT seq, key, payload FROM read('pub_json', 25);

DROP TABLE streams.pub_json, streams.pub_text, streams.pub_bytea, pub_orders;
DROP FUNCTION pub_announce;
DROP DOMAIN pub_document;
