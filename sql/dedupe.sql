-- Idempotent publishing.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('dup', dedupe_ids => 4), create_stream('dup_memory', max_bytes => 65536, durable => false, dedupe_ids => 4);
CREATE FUNCTION pg_temp.send(VARIADIC ids text[]) RETURNS text LANGUAGE sql AS $$
  SELECT string_agg(publish_batch(stream, array_fill(0::text, ARRAY[cardinality(ids)]), ids, ids)::text, ' ')
  FROM unnest('{dup,dup_memory}'::text[]) stream
$$;
CREATE TEMP VIEW contents AS
SELECT stream, ARRAY(SELECT key FROM read(stream)) AS keys, pg_temp.held(stream), duplicate_events
FROM streams WHERE stream IN ('dup', 'dup_memory') ORDER BY 1;

-- Within a call, a transaction and the window.  A duplicate uses no number, and NULL is no id.
SELECT pg_temp.send('a', 'b', 'a', NULL, NULL), pg_temp.send('b', 'c');
SELECT pg_temp.send('a', 'd');
TABLE contents;

-- The window is the latest four ids.
SELECT pg_temp.send('e');
SELECT pg_temp.send('b');
SELECT pg_temp.send('a');

-- A rollback forgets its ids, and only those.
BEGIN;
SELECT pg_temp.send('f');
ROLLBACK;
BEGIN;
SELECT pg_temp.send('f');
SAVEPOINT s;
SELECT pg_temp.send('g');
ROLLBACK TO s;
SELECT pg_temp.send('f', 'g');
COMMIT;
TABLE contents;

-- Ids outlast their events, a rewrite, and a change of the window's size.
TRUNCATE streams.dup, streams.dup_memory;
VACUUM FULL streams.dup;
SELECT pg_temp.send('e', 'a', 'f', 'g');
SELECT count(alter_stream(stream, dedupe_ids => 2)) FROM contents;
SELECT pg_temp.send('f', 'g');
SELECT pg_temp.send('a');
SELECT count(alter_stream(stream, dedupe_ids => 50000)) FROM contents;
SELECT pg_temp.send('g', 'a');

-- An id is its text, all of it, so the number 1 repeats '1'.
SELECT pg_temp.send('', ' ', 'A', 'a ', '1', '01', repeat('x', 5000) || '1', repeat('x', 5000) || '2', '');
SELECT last_seq('dup') AS seq \gset
SELECT publish('dup', '1', dedupe_id => 1), publish('dup', '2', dedupe_id => 1::bigint), publish('dup', '3', dedupe_id => 1.5),
       publish('dup', '4', dedupe_id => 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid),
       publish('dup', '5', dedupe_id => 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11');
SELECT payloads FROM read_batch('dup', :seq);

-- Keys and ids may come as JSON arrays.
SELECT publish_batch('dup', '[6, 7, 8, 9]', '["k\u00e9", 2, null, "x"]', '["j", null, 77, "77"]');
SELECT key, payload FROM read('dup', :seq + 2);

-- Many ids: none is taken for another, and all are remembered.
CREATE TEMP VIEW many AS
SELECT publish_batch('dup', array_agg('0'::text), dedupe_ids => array_agg(i)) FROM generate_series(100, 40099) i;
TABLE many;
TABLE many;

-- An event that was dropped or rejected may be sent again.
SELECT create_stream('dup_full', max_events => 1, on_full => 'drop_newest', dedupe_ids => 10), publish('dup_full', '1');
SELECT publish('dup_full', '2', dedupe_id => 'dropped');
SELECT alter_stream('dup_full', on_full => 'reject');
SELECT pg_temp.sqlstate($$SELECT publish('dup_full', '3', dedupe_id => 'rejected')$$);
SELECT alter_stream('dup_full', max_events => 3);
SELECT publish_batch('dup_full', '[2, 3]', dedupe_ids => '{dropped,rejected}');

-- A large transaction that is rejected at commit pushes out no committed id.
SELECT create_stream('dup_tight', max_bytes => '64kB', on_full => 'reject', dedupe_ids => 10), publish('dup_tight', '1', dedupe_id => 'kept');
\set VERBOSITY sqlstate
SELECT publish_batch('dup_tight', array_agg(to_json(md5(i::text))), dedupe_ids => array_agg(i)) FROM generate_series(1, 5000) i;
\set VERBOSITY default
SELECT publish_batch('dup_tight', '[1]', dedupe_ids => '{kept}') AS taken;
DROP TABLE streams.dup_tight;

-- A duplicate needs no room.
SELECT publish_batch('dup_full', '[3]', dedupe_ids => '{rejected}');
SELECT alter_stream('dup_full', dedupe_ids => 0);
SELECT publish('dup_full', '1', dedupe_id => 'x');

-- The window counts against the pool.
SELECT reserved_bytes AS before FROM memory \gset
SELECT alter_stream('dup_full', dedupe_ids => 100000);
SELECT reserved_bytes - :before >= 100000 * 16 AS reserved FROM memory;

DROP TABLE streams.dup, streams.dup_memory, streams.dup_full;
