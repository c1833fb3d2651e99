-- Erasing by keys, headers and tables.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset tuples_only on

SELECT create_stream('er'), create_stream('er_dead');
CREATE TABLE er_customers (id int PRIMARY KEY, customer int, name text);
CREATE TABLE er_addresses (id int PRIMARY KEY, customer int, name text);
SELECT capture_table(t, 'er', headers => '{customer}') IS NULL FROM unnest('{er_customers,er_addresses}'::text[]) t;
CREATE TEMP VIEW events AS SELECT key, payload->>'op' AS op, payload->>'table' AS tab, headers FROM streams.er;
INSERT INTO er_customers VALUES (42, 42, 'Ann'), (43, 43, 'Bob');
INSERT INTO er_addresses VALUES (42, 7, 'Elm Street'), (44, 43, 'Oak Street');

-- A call must say what to erase.
SELECT erase('er');
SELECT pg_temp.try('SELECT erase(''er'', ' || args || ')')
FROM unnest(ARRAY['NULL', $$headers => '{}'$$, $$tables => '{er_customers}'$$, $$headers => '[1]'$$, $$'42', keep_key => NULL$$,
                  $$'42', tables => '{}'$$, $$'42', tables => '{er_nothing}'$$, $$'42', tables => '{public.er_nothing}'$$]) args;
SELECT erase('er', keys => '{}'), erase('er', keys => '{NULL}');

-- Each key must be of one table, unless tables are named.
SELECT erase('er', 42);
BEGIN;
SELECT erase('er', 43, keys => ARRAY[44, 45]);
ROLLBACK;
SELECT create_consumer('er', 'deletes', tables => '{er_customers}', ops => '{DELETE}');
DELETE FROM er_customers WHERE id = 42;
SELECT erase('er', 42, tables => '{er_customers}');
SELECT pg_temp.sqlstate($$SELECT erase('er', 42)$$);
TABLE events;

-- Filters by table and operation pass an erased event.  One by headers does not.
SELECT key, payload, headers FROM consume('er', 'deletes');
SELECT count(*) FROM read('er', headers => '{"customer": 42}');
SELECT count(*) FROM read('er', headers => '{"op": "DELETE"}');
SELECT erase('er', headers => '{"op": "DELETE"}', keep_key => false);
SELECT drop_consumer('er', 'deletes');

-- By header: old headers count, an event about a whole table does not, and later events stay.
SELECT reset_stream('er');
UPDATE er_addresses SET customer = 8 WHERE id = 44;
UPDATE er_addresses SET customer = 43 WHERE id = 42;
TRUNCATE er_customers;
SELECT publish('er', '{"op": "published"}', headers => '{"customer": 43}') IS NULL;
BEGIN;
SELECT erase('er', headers => '{"customer": 43}');
INSERT INTO er_customers VALUES (43, 43, 'Bob');
COMMIT;
TABLE events;

-- Holds and letters: tables applies, and so do old headers.
SELECT reset_stream('er');
SELECT create_consumer('er', 'holds', partitions => 8), create_consumer('er', 'buries', partitions => 4, max_attempts => 1, dead_letter => 'er_dead');
CREATE FUNCTION pg_temp.fail(consumer text, delay int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  got bigint;
BEGIN
  LOOP
    SELECT lease INTO got FROM claim('er', consumer, 1);
    EXIT WHEN got IS NULL;
    PERFORM nack('er', consumer, got, delay, 'quotes the event');
  END LOOP;
END $$;
CREATE TEMP VIEW copies (place, key, tab, error) AS
  SELECT 'held', key, text_payload::json->>'table', error FROM _held WHERE stream = 'streams.er'::regclass
  UNION ALL SELECT 'letter', key, payload->'payload'->>'table', payload->>'error' FROM streams.er_dead
  UNION ALL SELECT 'digests', count(*)::text, NULL, NULL FROM _letter WHERE stream = 'streams.er'::regclass
  ORDER BY 1, 2, 3;
INSERT INTO er_customers VALUES (1, 1, 'Cy');
INSERT INTO er_addresses VALUES (1, 2, 'Ash Street');
UPDATE er_addresses SET customer = 9 WHERE id = 44;
SELECT pg_temp.fail('holds', 3600), pg_temp.fail('buries', 0);
TABLE copies;
SELECT erase('er', 1, tables => '{er_customers}');
SELECT erase('er', headers => '{"customer": 8}');
TABLE copies;
SELECT retry_now('er', 'holds', '44');
SELECT key, payload, headers, ack_lease('er', 'holds', lease) FROM claim('er', 'holds');

-- Copies are found when the stream no longer has their event.
SELECT alter_stream('er', max_events => 1), publish('er', '0') IS NULL;
SELECT pg_temp.sqlstate($$SELECT erase('er', 1)$$);
SELECT erase('er', headers => '{"customer": 2}', tables => '{er_addresses}');
TABLE copies;
SELECT reset_stream('er'), reset_stream('er_dead'), alter_stream('er', reset => '{max_events}');

-- keep_key => false leaves the key nowhere, also of events that were erased before.
SELECT publish('er', '1', 'ann@example.com') IS NULL;
SELECT pg_temp.fail('holds', 3600), pg_temp.fail('buries', 0);
SELECT erase('er', 'ann@example.com');
SELECT publish_batch('er', '[2, 3]', keys => '{ann@example.com,bob@example.com}');
SELECT lease FROM claim('er', 'buries') LIMIT 1 \gset
SELECT snooze_key('er', 'holds', 'ann@example.com', 3600);
SELECT erase('er', 'ann@example.com', keep_key => false);
SELECT key, payload FROM streams.er;
TABLE copies;
SELECT key FROM held_keys WHERE stream = 'er';
SELECT key, payload FROM leased('er', 'buries', :lease);
SELECT ack_lease('er', 'buries', :lease), retry_now('er', 'holds');
SELECT $$SELECT key, payload, ack_events('er', 'holds', lease, ARRAY[seq]) FROM claim('er', 'holds', 1)$$ FROM generate_series(1, 4) \gexec

-- The smallest events have room for that, and a captured one does not become a barrier.
SELECT reset_stream('er');
SELECT publish_batch('er', '[1, 2, 3]', keys => '{"",a,b}');
UPDATE er_addresses SET name = 'Fir Street' WHERE id = 1;
UPDATE er_addresses SET name = 'Yew Street' WHERE id = 44;
SELECT erase('er', keys => '{"",a,1}', keep_key => false);
SELECT $$SELECT key, payload IS NULL, headers FROM claim('er', 'holds', 1)$$ FROM generate_series(1, 5) \gexec

-- A table that is gone is named with its schema.
DROP TABLE er_addresses;
SELECT erase('er', 44, tables => '{public.er_addresses}');

-- Scheduled events.
SELECT schedule('er', '1', now() + interval '1 hour', key => k, headers => h) FROM (VALUES ('a', '{"customer": 1}'), ('b', '{"customer": 2}'), ('c', NULL)) v (k, h);
SELECT erase('er', 'c', tables => '{er_customers}'), erase('er', headers => '{"customer": 1}');
SELECT key FROM _timer WHERE stream = 'streams.er'::regclass ORDER BY 1;

DROP TABLE er_customers;
DROP VIEW events, copies;
SELECT drop_stream('er'), drop_stream('er_dead');

-- A worker that had the event before the erasure may quote it.
SELECT stream_ring.create_stream('late'), stream_ring.create_consumer('late', 'w', partitions => 1, backoff_seconds => 0);
SELECT stream_ring.publish('late', '"secret"', 'k');
SELECT lease FROM stream_ring.claim('late', 'w') \gset
SELECT stream_ring.erase('late', 'k');
SELECT FROM stream_ring.nack('late', 'w', :lease, error => 'bad secret');
SELECT k.last_error, c.last_error FROM stream_ring.held_keys k JOIN stream_ring.consumers c USING (stream) WHERE stream = 'late';
SELECT FROM stream_ring.claim('late', 'w') c, stream_ring.nack('late', 'w', c.lease, error => 'no payload');
SELECT last_error FROM stream_ring.held_keys WHERE stream = 'late';
SELECT stream_ring.drop_stream('late');
