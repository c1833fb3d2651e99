-- An event's origin is stored with it, and its payload decides nothing.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset tuples_only on

-- The events that each claim gets, when all are acknowledged.  A barrier comes alone.
CREATE FUNCTION pg_temp.claims(stream text) RETURNS SETOF bigint[] LANGUAGE plpgsql AS $$
DECLARE
  got record;
BEGIN
  LOOP
    SELECT min(lease) AS lease, array_agg(seq) AS seqs INTO got FROM claim(stream, 'w');
    EXIT WHEN got.lease IS NULL;
    PERFORM ack_lease(stream, 'w', got.lease);
    RETURN NEXT got.seqs;
  END LOOP;
END $$;
CREATE FUNCTION pg_temp.as_copied(stream text) RETURNS TABLE (seq bigint, headers jsonb)
LANGUAGE sql SET stream_ring_internal.with_facts = on AS 'SELECT seq, headers FROM read(stream)';

-- Whatever a publisher writes, and by whatever route, it is no barrier.  Capture's event, the sixth, is one.
SELECT create_stream('o'), create_consumer('o', 'w', partitions => 1);
\set truncate '{"op":"TRUNCATE","schema":"public","table":"t"}'
SELECT publish('o', '1'), publish('o', '{"op":"resize","schema":"v2"}'), publish('o', :'truncate'),
       publish_batch('o', '[' || :'truncate' || ']');
INSERT INTO streams.o (payload) VALUES (:'truncate');
CREATE TABLE t (id int PRIMARY KEY, note text);
SELECT capture_table('t', 'o');
TRUNCATE t;
SELECT publish('o', '2');
SELECT pg_temp.claims('o');
SELECT * FROM pg_temp.as_copied('o');
SELECT pg_temp.sqlstate(format(command, :'truncate', '[{}, "capture"]'))
FROM unnest(ARRAY[$$SELECT publish('o', %L, headers => %L)$$, $$SELECT publish_batch('o', '[%s]', headers => '[%s]')$$,
                  $$INSERT INTO streams.o (payload, headers) VALUES (%L, %L)$$]) command;

-- A session that is set up as pg_dump's sees marks only if it also reads as pg_dump does.
BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
SELECT set_config('search_path', '', true);
SELECT count(headers) FROM streams.o;
COPY streams.o (headers) TO STDOUT;
COMMIT;

-- Erasing keeps the origin, whether or not the batch is compressed.
SELECT reset_stream('o');
INSERT INTO t VALUES (1, 'secret');
UPDATE t SET note = repeat('secret', 500);
DELETE FROM t;
SELECT publish('o', :'truncate', 1);
SELECT erase('o', '1');
SELECT erase('o', '1');
SELECT count(*), count(payload), count(headers) FROM read('o');
SELECT * FROM pg_temp.as_copied('o');

-- So do the hold, an erasure there, a dead letter and a redrive.
SELECT create_stream('o_dead'), reset_stream('o');
SELECT alter_consumer('o', 'w', max_attempts => 2, dead_letter => 'o_dead');
INSERT INTO t VALUES (2, 'kept'), (3, 'secret');
SELECT publish('o', :'truncate', 4), publish('o', '5', 5, headers => '{"a": 1}');
CREATE TEMP VIEW held AS SELECT key, headers, text_payload, bytes FROM stream_ring._held WHERE stream = 'streams.o'::regclass ORDER BY seq;
SELECT nack('o', 'w', min(lease), 3600) FROM claim('o', 'w');
SELECT erase('o', '3');
TABLE held;
SELECT retry_now('o', 'w');
SELECT $$SELECT key, payload, headers, nack('o', 'w', lease, 0) FROM claim('o', 'w', 1)$$ FROM generate_series(1, 4) \gexec
SELECT payload FROM read('o_dead') ORDER BY key;
SELECT count(*) FROM pg_temp.as_copied('o_dead') WHERE jsonb_typeof(headers) = 'array';
SELECT redrive('o', 'w');
TABLE held;

-- A restored row has the origin that its mark says.  Without one it is from an
-- earlier release, and is a barrier if it was one there.
SELECT create_stream('o_restored'), create_consumer('o_restored', 'w', partitions => 1);
SELECT pg_temp.try(format($$INSERT INTO streams.o_restored VALUES (1, now(), 'k', %L, %L)$$, payload, headers))
FROM (VALUES ('1', '[{}, "capture"]'), (NULL, '[{}, "capture"]'), (:'truncate', '[{}, "other"]'), (:'truncate', '[[1], "capture"]'),
             (NULL, jsonb_build_array('{}'::jsonb, :'truncate'::text)::text)) v (payload, headers);
INSERT INTO streams.o_restored (seq, published_at, txn, last_in_txn, payload, headers)
SELECT seq, now(), txn, seq IN (5, 9, 11), payload::json, headers::jsonb
FROM (VALUES (1, 1, '1', NULL), (2, 1, :'truncate', '[{"a": 1}, "publish"]'), (3, 1, '{"op":"INSERT","schema":"v2"}', NULL),
             (4, 1, :'truncate', '[{}, "capture"]'), (5, 1, '1', NULL),
             (6, 6, :'truncate', NULL), (7, 6, '1', NULL), (8, 6, '{"op":"resize","schema":"v2"}', NULL), (9, 6, '1', NULL),
             -- A mark shows that the rest of its transaction is not old either.
             (10, 10, :'truncate', NULL), (11, 10, :'truncate', '[{}, "publish"]')) v (seq, txn, payload, headers);
SELECT pg_temp.claims('o_restored');
SELECT * FROM pg_temp.as_copied('o_restored');

-- An old event may be a publisher's, so erasing leaves nothing of it.
INSERT INTO streams.o_restored VALUES (12, now(), 'old', '{"op":"INSERT","schema":"secret","table":"secret","new":{}}');
SELECT nack('o_restored', 'w', lease, 3600) FROM claim('o_restored', 'w');
SELECT erase('o_restored', 'old');
SELECT * FROM pg_temp.as_copied('o_restored') WHERE seq = 12;
SELECT seq, headers, text_payload FROM stream_ring._held WHERE stream = 'streams.o_restored'::regclass;

-- A head must be text, also in a stream of bytea.
SELECT create_stream('o_bytea', payload_type => 'bytea');
SELECT pg_temp.sqlstate(format($$INSERT INTO streams.o_bytea VALUES (1, now(), 'k', %L, '[{}, "capture"]')$$,
                               '{"op":"READ","schema":"s","table":"' || name || '"}'))
FROM unnest(ARRAY['t', '\377']) name;

-- Only the stream's owner can restore a row, and so give an origin.
CREATE ROLE regress_publisher;
GRANT INSERT ON streams.o_restored TO regress_publisher;
SET ROLE regress_publisher;
SELECT pg_temp.try(format($$INSERT INTO streams.o_restored VALUES (13, now(), NULL, %L, %L)$$, :'truncate', headers))
FROM unnest(ARRAY['[{}, "capture"]', NULL]) headers;
RESET ROLE;

DROP VIEW held;
DROP TABLE t;
SELECT drop_stream('o'), drop_stream('o_dead'), drop_stream('o_restored'), drop_stream('o_bytea');
DROP ROLE regress_publisher;
DELETE FROM stream_ring._dropped_stream;
