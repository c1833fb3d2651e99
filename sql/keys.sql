-- Leasing by key: no key waits for another, and a failure stays with its key.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\set VERBOSITY terse
\pset tuples_only on
\pset format unaligned
SET synchronous_commit = off;

-- Each stream's consumer is "w".  A worker's latest lease is kept under its name.
CREATE TEMP TABLE hand (worker text PRIMARY KEY, lease bigint);
CREATE FUNCTION pg_temp.lease(worker text) RETURNS bigint LANGUAGE sql
RETURN (SELECT lease FROM hand WHERE worker = $1);

-- Claims, and lists the events as seq:key, with the attempt after a # unless it is the first.
CREATE FUNCTION pg_temp.take(stream text, worker text, max_events int DEFAULT 100, max_per_key int DEFAULT NULL,
                             adding boolean DEFAULT false, seconds float8 DEFAULT 3600)
RETURNS text LANGUAGE sql AS $$
  WITH got AS (
    SELECT * FROM claim(stream, 'w', max_events, seconds, CASE WHEN adding THEN pg_temp.lease(worker) END, worker, max_per_key)),
  kept AS (
    INSERT INTO hand SELECT DISTINCT $2, lease FROM got ON CONFLICT (worker) DO UPDATE SET lease = excluded.lease)
  SELECT coalesce(string_agg(concat(seq, ':' || coalesce(payload->>'op', key), '#' || nullif(attempt, 1),
                                    ' after ' || nullif(missed, 0) || ' lost'), ', '), 'nothing')
  FROM got
$$;
CREATE FUNCTION pg_temp.has(stream text, worker text) RETURNS text LANGUAGE sql
RETURN (SELECT coalesce(string_agg(seq::text, ', '), 'nothing') FROM leased(stream, 'w', pg_temp.lease(worker)));

-- Publishes an event for each key.
CREATE FUNCTION pg_temp.put(stream text, keys text[], bytes int DEFAULT 1) RETURNS bigint LANGUAGE sql
RETURN publish_batch(stream, array_fill('"' || repeat('x', bytes) || '"', ARRAY[cardinality(keys)]), keys => keys);

-- Does all that can be done, and returns how many events that was.
CREATE FUNCTION pg_temp.drain(stream text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  got record;
  done bigint := 0;
BEGIN
  LOOP
    SELECT min(lease) AS lease, count(*) AS events INTO got FROM claim(stream, 'w');
    EXIT WHEN got.events = 0;
    PERFORM ack_lease(stream, 'w', got.lease);
    done := done + got.events;
  END LOOP;
  RETURN done;
END $$;

CREATE FUNCTION pg_temp.standing(stream text) RETURNS text LANGUAGE sql
RETURN (SELECT format('lag %s, lost %s', lag_events, lost_events) FROM delivery_age d WHERE d.stream = $1 AND consumer = 'w');

--
-- No key waits for another
--

-- One slow job among quick ones with no key keeps none of them waiting.
SELECT create_stream('k_slow'), create_consumer('k_slow', 'w', partitions => 8);
SELECT pg_temp.put('k_slow', array_fill(NULL::text, '{161}'));
SELECT pg_temp.take('k_slow', 'slow', 1);
SELECT pg_temp.drain('k_slow'), pg_temp.standing('k_slow');

-- Jobs with distinct keys all run at once, up to the number of partitions.
SELECT create_stream('k_wide'), create_consumer('k_wide', 'w', partitions => 300);
SELECT pg_temp.put('k_wide', ARRAY(SELECT generate_series(1, 310)::text));
SELECT count(DISTINCT lease), count(*), max(seq) FROM generate_series(1, 310) n, claim('k_wide', 'w', 1 + 0 * n, 3600);
SELECT alter_consumer('k_wide', 'w', partitions => 10000);
SELECT count(DISTINCT lease), count(*), max(seq) FROM generate_series(1, 20) n, claim('k_wide', 'w', 1 + 0 * n, 3600);
SELECT pg_temp.sqlstate($$SELECT alter_consumer('k_wide', 'w', partitions => 10001)$$);

-- A claim leaves the others their share, and takes later events of its keys.
SELECT create_stream('k_share'), create_consumer('k_share', 'w', partitions => 2);
SELECT pg_temp.put('k_share', '{a,b,c,d,a,b,c,d}');
SELECT pg_temp.take('k_share', 'one');
SELECT pg_temp.take('k_share', 'two', max_per_key => 1);
SELECT pg_temp.take('k_share', 'three') AS no_partition_is_free;

-- Of three keys in a lease only one fails, and the others are done once.
SELECT create_stream('k_one'), create_consumer('k_one', 'w', partitions => 1);
SELECT pg_temp.put('k_one', '{a,b,c}');
SELECT pg_temp.take('k_one', 'one');
SELECT nack_event('k_one', 'w', pg_temp.lease('one'), 1, 'a is down', 0);
SELECT ack_events('k_one', 'w', pg_temp.lease('one'), '{2,3}');
SELECT pg_temp.take('k_one', 'two');
SELECT ack_lease('k_one', 'w', pg_temp.lease('two'));
SELECT pg_temp.take('k_one', 'two'), pg_temp.standing('k_one');

-- A dead key stops neither the other keys nor a publisher.  It gives its oldest
-- events up; a failing key that holds less, or one that is snoozed, gives up none.
SELECT create_stream('k_dead', max_events => 50, on_full => 'reject'), create_stream('k_letters');
SELECT create_consumer('k_dead', 'w', partitions => 4, hold_bytes => 65536, dead_letter => 'k_letters');
SELECT pg_temp.put('k_dead', '{dead,ill,asleep}', 1000);
SELECT nack('k_dead', 'w', lease, 3600, 'no such host') FROM claim('k_dead', 'w', 1);
SELECT nack('k_dead', 'w', lease, 3600, 'no such host') FROM claim('k_dead', 'w', 1);
SELECT snooze_event('k_dead', 'w', lease, seq, 3600) FROM claim('k_dead', 'w', 1);
CREATE PROCEDURE pg_temp.go_on(stream text, rounds int, INOUT done bigint DEFAULT 0) LANGUAGE plpgsql AS $$
BEGIN
  FOR i IN 1 .. rounds LOOP
    PERFORM pg_temp.put(stream, '{dead,dead,dead,dead,dead,well,fine}', 1000);
    COMMIT;
    done := done + pg_temp.drain(stream);
    COMMIT;
  END LOOP;
END $$;
CALL pg_temp.go_on('k_dead', 40);
SELECT sum(bytes) <= 65536 AS within_bound FROM stream_ring._held WHERE stream = 'streams.k_dead'::regclass;
SELECT string_agg(DISTINCT key, ','), count(*) + (SELECT count(*) FROM held('k_dead', 'w', 'dead')),
       max((payload->>'seq')::bigint) < (SELECT min(seq) FROM held('k_dead', 'w', 'dead')) AS oldest_first
FROM streams.k_letters;
SELECT seq, key FROM held('k_dead', 'w') WHERE key <> 'dead' ORDER BY seq;

-- With no dead letters its events stay in the stream, and other keys go on.
SELECT create_stream('k_stay'), create_consumer('k_stay', 'w', partitions => 4, hold_bytes => 65536);
SELECT pg_temp.put('k_stay', '{dead}');
SELECT nack('k_stay', 'w', lease, 3600) FROM claim('k_stay', 'w');
CALL pg_temp.go_on('k_stay', 40);
SELECT pg_temp.standing('k_stay'), alert, detail ~ '\mdead\M' AS names_the_key FROM alerts WHERE stream = 'k_stay' AND alert = 'hold_full';
SELECT retry_now('k_stay', 'w');
SELECT pg_temp.drain('k_stay'), pg_temp.standing('k_stay');

-- A held event that grows too old is counted, and stops only its key.
SELECT create_stream('k_old'), create_consumer('k_old', 'w', partitions => 1);
SELECT pg_temp.put('k_old', '{bad}');
SELECT nack('k_old', 'w', lease, 0) FROM claim('k_old', 'w');
SELECT pg_sleep(1.1);
SELECT alter_stream('k_old', retention_seconds => 1);
SELECT pg_temp.take('k_old', 'one');
SELECT alter_stream('k_old', retention_seconds => 3600);
SELECT pg_temp.put('k_old', '{bad,good}');
SELECT pg_temp.take('k_old', 'one');
SELECT ack_lease('k_old', 'w', pg_temp.lease('one'));
SELECT pg_temp.take('k_old', 'one'), pg_temp.standing('k_old');
SELECT alert FROM alerts WHERE stream = 'k_old' AND alert = 'gap';
SELECT skip_gap('k_old', 'w');
SELECT pg_temp.take('k_old', 'one'), pg_temp.standing('k_old');

--
-- Many keys in one worker
--

SELECT create_stream('k_many'), create_stream('k_final');
SELECT create_consumer('k_many', 'w', partitions => 1, dead_letter => 'k_final');
SELECT pg_temp.put('k_many', '{a,b,c,a,b,c,d,e}');
SELECT pg_temp.take('k_many', 'one', 2, seconds => 60);

-- A claim with a lease adds to it and extends it, but adds no event of a key that it has.
SELECT pg_temp.lease('one') AS lease \gset
SELECT pg_temp.take('k_many', 'one', adding => true), pg_temp.lease('one') = :lease AS same;
SELECT worker, events, leased_until > now() + '30 minutes' AS extended FROM leases WHERE stream = 'k_many';

-- If the reply is lost, the view finds the lease, and leased lists it.
SELECT l.attempt, l.seq, l.key, l.payload FROM leases v, leased(v.stream, v.consumer, v.lease) l
WHERE v.stream = 'k_many' AND v.worker = 'one';
SELECT payload FROM leased_text('k_many', 'w', :lease) LIMIT 1;

-- Each event ends by itself.  A key's later events leave with one that fails or is snoozed.
SELECT ack_events('k_many', 'w', :lease, '{7,1}'), pg_temp.has('k_many', 'one');
SELECT nack_event('k_many', 'w', :lease, 3, 'c is down', 3600), pg_temp.has('k_many', 'one');
SELECT snooze_event('k_many', 'w', :lease, 2, 3600), pg_temp.has('k_many', 'one');
SELECT nack_event('k_many', 'w', :lease, 8, 'e is gone', final => true), pg_temp.has('k_many', 'one');
SELECT key, payload->>'seq', payload->>'attempts', payload->>'error' FROM streams.k_final;

-- A repeat is passed over.
SELECT ack_events('k_many', 'w', :lease, '{7,1}');
SELECT nack_event('k_many', 'w', :lease, 3, 'c is down', 3600);
SELECT snooze_event('k_many', 'w', :lease, 2, 3600);
SELECT nack_event('k_many', 'w', :lease, 8, 'e is gone', final => true);
SELECT (SELECT count(*) FROM streams.k_final), pg_temp.standing('k_many');
SELECT seq, key, attempts, error FROM held('k_many', 'w') WHERE seq IN (2, 3) ORDER BY seq;

-- Any other event is not under the lease: one that it never had, one yet to come, and what is no event.
SELECT seq, pg_temp.sqlstate(format($$SELECT ack_events('k_many', 'w', %s, '{%s}')$$, :lease, seq)),
       pg_temp.sqlstate(format($$SELECT nack_event('k_many', 'w', %s, %s)$$, :lease, seq)),
       pg_temp.sqlstate(format($$SELECT snooze_event('k_many', 'w', %s, %s, 1)$$, :lease, seq))
FROM unnest('{4,99,0,-1}'::bigint[]) seq;

-- Nor can it acknowledge an event that has failed, or one that has left with that.
SELECT pg_temp.sqlstate(format($$SELECT ack_events('k_many', 'w', %s, '{%s}')$$, :lease, seq)) FROM unnest('{3,6}'::int[]) seq;

-- An empty lease keeps no other worker out, and stays open.
SELECT pg_temp.take('k_many', 'two');
SELECT pg_temp.take('k_many', 'one', adding => true) AS the_partition_is_taken;
SELECT pg_temp.sqlstate(format($$SELECT ack_events('k_many', 'w', %s, '{4}')$$, :lease)) AS under_another_lease;
SELECT release('k_many', 'w', pg_temp.lease('two'));

-- The keys come again in order, and a snooze has used no attempt.  When a claim adds to a lease, a failed event is not alone.
SELECT retry_now('k_many', 'w') AS only_the_failed;
SELECT retry_now('k_many', 'w', 'b');
SELECT pg_temp.take('k_many', 'one', max_per_key => 1, adding => true);

-- ack_events commits with the caller's own writes, or not at all.
BEGIN;
SELECT ack_events('k_many', 'w', :lease, '{2,3}');
ROLLBACK;
SELECT ack_events('k_many', 'w', :lease, '{3,2,3}'), pg_temp.has('k_many', 'one');
SELECT pg_temp.take('k_many', 'one', adding => true);

-- The lease is open until it is ended.
SELECT ack_lease('k_many', 'w', :lease), pg_temp.standing('k_many');
SELECT pg_temp.sqlstate(format('SELECT ' || call, :lease)) FROM unnest(ARRAY[
  $$claim('k_many', 'w', lease => %s)$$, $$leased('k_many', 'w', %s)$$, $$extend_lease('k_many', 'w', %s)$$]) call;

-- A snooze raises no alert, however often it comes.
SELECT create_stream('k_nap'), create_consumer('k_nap', 'w', partitions => 1, max_attempts => 1);
SELECT pg_temp.put('k_nap', '{a}');
SELECT attempt, snooze_event('k_nap', 'w', lease, seq, 0) FROM claim('k_nap', 'w');
SELECT attempt, snooze_event('k_nap', 'w', lease, seq, 0) FROM claim('k_nap', 'w');
SELECT attempt, snooze_event('k_nap', 'w', lease, seq, 3600) FROM claim('k_nap', 'w');
SELECT pg_temp.take('k_nap', 'one'), (SELECT count(*) FROM alerts WHERE stream = 'k_nap');

-- With no dead letters, final parks the event.
SELECT pg_temp.put('k_nap', '{b,b}');
SELECT alter_consumer('k_nap', 'w', max_attempts => 20);
SELECT nack_event('k_nap', 'w', lease, seq, 'never', 0, true) FROM claim('k_nap', 'w', 1);
SELECT pg_temp.take('k_nap', 'one'), key, seq, parked FROM held_keys WHERE stream = 'k_nap' AND key = 'b';

-- The share of a claim that adds to a lease is one in as many as there are open leases.
SELECT create_stream('k_open'), create_consumer('k_open', 'w', partitions => 100);
SELECT pg_temp.put('k_open', '{a,b,c,d,e,f,g,h,i,j}');
SELECT pg_temp.take('k_open', 'one');
SELECT pg_temp.take('k_open', 'two');
SELECT pg_temp.take('k_open', 'one', adding => true);
SELECT release('k_open', 'w', pg_temp.lease('two'));
SELECT pg_temp.take('k_open', 'one', adding => true);

-- An expired lease is lost once another claim has taken it over, with only the events that it still had.
SELECT alter_consumer('k_open', 'w', backoff_seconds => 0.001);
SELECT ack_events('k_open', 'w', pg_temp.lease('one'), '{1,2,3,4,5,6,7,8,9}');
SELECT extend_lease('k_open', 'w', pg_temp.lease('one'), 0.001), pg_sleep(0.02);
SELECT pg_temp.take('k_open', 'two');
SELECT pg_temp.sqlstate(format('SELECT ' || call, pg_temp.lease('one'))) FROM unnest(ARRAY[
  $$ack_events('k_open', 'w', %s, '{10}')$$, $$nack_event('k_open', 'w', %s, 10)$$,
  $$snooze_event('k_open', 'w', %s, 10, 1)$$, $$claim('k_open', 'w', lease => %s)$$]) call;

-- An event that is evicted under a lease is listed with no payload.  It can still be done, and is lost if it fails.
SELECT create_stream('k_gone', max_events => 2), create_consumer('k_gone', 'w', partitions => 1, on_gap => 'skip');
SELECT pg_temp.put('k_gone', '{a,b}');
SELECT pg_temp.take('k_gone', 'one');
SELECT pg_temp.put('k_gone', '{c,d}');
SELECT seq, payload FROM leased('k_gone', 'w', pg_temp.lease('one'));
SELECT pg_temp.standing('k_gone');
SELECT ack_events('k_gone', 'w', pg_temp.lease('one'), '{1}'), nack_event('k_gone', 'w', pg_temp.lease('one'), 2);
SELECT pg_temp.standing('k_gone');
SELECT pg_temp.take('k_gone', 'one', adding => true);

-- A consumer keeps 10,000 empty leases, and then ends those that expire first.
SELECT create_stream('k_empty'), create_consumer('k_empty', 'w', partitions => 1);
SELECT pg_temp.put('k_empty', array_fill(NULL::text, '{21000}'));
SELECT pg_temp.take('k_empty', 'first', 1, seconds => 600), ack_events('k_empty', 'w', pg_temp.lease('first'), '{1}');
DO $$
BEGIN
  FOR i IN 2 .. 21000 LOOP
    EXIT WHEN i % 100 = 0 AND pg_temp.sqlstate(format($q$SELECT leased('k_empty', 'w', %s)$q$, pg_temp.lease('first'))) = 'SR005';
    PERFORM ack_events('k_empty', 'w', lease, ARRAY[seq]) FROM claim('k_empty', 'w', 1, 3600);
    COMMIT;
  END LOOP;
END $$;
SELECT count(*) BETWEEN 10000 AND 10200, count(*) FILTER (WHERE worker = 'first') FROM leases WHERE stream = 'k_empty';

-- Bad input.
SELECT create_stream('k_bad'), create_consumer('k_bad', 'w', partitions => 1), create_consumer('k_bad', 'plain');
SELECT pg_temp.put('k_bad', '{a,a,b}');
SELECT pg_temp.take('k_bad', 'one');
SELECT call, regexp_replace(pg_temp.try('SELECT ' || replace(call, 'LEASE', pg_temp.lease('one')::text)), '\d{9,}', 'N', 'g')
FROM unnest(ARRAY[
  $$claim('k_bad', 'w', max_per_key => 0)$$,
  $$claim('k_bad', 'w', max_per_key => -1)$$,
  $$claim('k_bad', 'w', lease => 0)$$,
  $$claim('k_bad', 'w', lease => -1)$$,
  $$claim('k_bad', 'w', worker => repeat('x', 100000))$$,
  $$ack_events('k_bad', 'w', LEASE, '{}')$$,
  $$ack_events('k_bad', 'w', LEASE, NULL)$$,
  $$ack_events('k_bad', 'w', LEASE, '{1,NULL}')$$,
  $$ack_events('k_bad', 'w', LEASE, '{{1},{3}}')$$,
  $$ack_events('k_bad', 'w', LEASE, '{1,9223372036854775807}')$$,
  $$ack_events('k_bad', 'w', NULL, '{1}')$$,
  $$ack_events('k_bad', 'w', 12345, '{1}')$$,
  $$ack_events('k_bad', 'plain', LEASE, '{1}')$$,
  $$ack_events('k_bad', 'nobody', LEASE, '{1}')$$,
  $$ack_events('k_many', 'w', LEASE, '{1}')$$,
  $$nack_event('k_bad', 'w', LEASE, NULL)$$,
  $$nack_event('k_bad', 'w', LEASE, 1, retry_seconds => -1)$$,
  $$nack_event('k_bad', 'w', LEASE, 1, retry_seconds => 'NaN'::float8)$$,
  $$nack_event('k_bad', 'w', LEASE, 1, repeat('x', 100000))$$,
  $$nack_event('k_bad', 'w', LEASE, 1, final => NULL)$$,
  $$snooze_event('k_bad', 'w', LEASE, 1, NULL)$$,
  $$snooze_event('k_bad', 'w', LEASE, 1, -1)$$,
  $$snooze_event('k_bad', 'w', LEASE, 1, 'Infinity'::float8)$$,
  $$leased('k_bad', 'w', NULL)$$,
  $$leased('k_bad', 'plain', LEASE)$$,
  $$leased_bytea('k_bad', 'w', LEASE)$$,
  $$held('k_bad', 'plain')$$,
  $$snooze_key('k_bad', 'w', NULL, 1)$$,
  $$snooze_key('k_bad', 'w', 'a', -1)$$,
  $$snooze_key('k_bad', 'plain', 'a', 1)$$,
  $$skip_key('k_bad', 'w', NULL)$$,
  $$skip_key('k_bad', 'plain', 'a')$$,
  $$redrive('k_bad', 'w', key => 'a')$$]) call;
SELECT pg_temp.has('k_bad', 'one');

--
-- Captured events about a whole table
--

CREATE TABLE k_a (id int PRIMARY KEY);
CREATE TABLE k_b (id int PRIMARY KEY);
SELECT create_stream('k_tables'), capture_table('k_a', 'k_tables'), capture_table('k_b', 'k_tables');
SELECT create_consumer('k_tables', 'w', partitions => 8);

-- Claims until nothing comes, and acknowledges each lease.  Lists what came, in order.
CREATE FUNCTION pg_temp.work() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  got record;
  done text;
BEGIN
  LOOP
    SELECT lease, concat_ws(' ', payload->>'op', payload->>'table', key) AS event INTO got FROM claim('k_tables', 'w', 1);
    EXIT WHEN NOT FOUND;
    PERFORM ack_lease('k_tables', 'w', got.lease);
    done := concat_ws(', ', done, got.event);
  END LOOP;
  RETURN coalesce(done, 'nothing');
END $$;

-- An ALTER that only adds columns passes a held key, of its own table or another.
INSERT INTO k_a VALUES (1);
SELECT nack('k_tables', 'w', lease, 3600) FROM claim('k_tables', 'w');
ALTER TABLE k_a ADD x int;
ALTER TABLE k_b ADD x int, ADD y int;
INSERT INTO k_a VALUES (2);
INSERT INTO k_b VALUES (101);
SELECT pg_temp.work();

-- It does wait for its table's rows that a worker has, and holds the later ones back.
INSERT INTO k_a VALUES (3);
SELECT pg_temp.take('k_tables', 'one');
ALTER TABLE k_a ADD y int;
INSERT INTO k_a VALUES (4);
INSERT INTO k_b VALUES (102);
SELECT pg_temp.work();
SELECT ack_lease('k_tables', 'w', pg_temp.lease('one'));
SELECT pg_temp.take('k_tables', 'one');
SELECT pg_temp.work();
SELECT ack_lease('k_tables', 'w', pg_temp.lease('one'));
SELECT pg_temp.work();

-- A backfill's start mark passes the held key.  The end mark waits for it, but holds nothing back.
CALL backfill('k_a', 'k_tables');
INSERT INTO k_a VALUES (5);
SELECT pg_temp.work();
SELECT retry_now('k_tables', 'w');
SELECT pg_temp.work();

-- Any other waits for its own table's held keys, and holds back only that table.
CREATE PROCEDURE pg_temp.behind_held_key(command text, n int, INOUT before text DEFAULT NULL, INOUT after text DEFAULT NULL)
LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO k_a VALUES (n);
  COMMIT;
  PERFORM nack('k_tables', 'w', lease, 3600) FROM claim('k_tables', 'w');
  COMMIT;
  EXECUTE command;
  COMMIT;
  INSERT INTO k_a VALUES (n + 1);
  INSERT INTO k_b VALUES (n + 100);
  COMMIT;
  before := pg_temp.work();
  PERFORM retry_now('k_tables', 'w');
  COMMIT;
  after := pg_temp.work();
END $$;
CALL pg_temp.behind_held_key('TRUNCATE k_a', 10);
CALL pg_temp.behind_held_key('ALTER TABLE k_a DROP y', 12);
CALL pg_temp.behind_held_key('ALTER TABLE k_a RENAME x TO z', 14);
CALL pg_temp.behind_held_key('ALTER TABLE k_a ADD x int, ALTER z TYPE bigint', 16);
CALL pg_temp.behind_held_key('TRUNCATE k_b', 18);

-- One that fails holds back only its table, too.
TRUNCATE k_a;
INSERT INTO k_a VALUES (20);
INSERT INTO k_b VALUES (120);
SELECT payload->>'op', nack('k_tables', 'w', lease, 3600) FROM claim('k_tables', 'w', 1);
SELECT pg_temp.work();
SELECT retry_now('k_tables', 'w');
SELECT pg_temp.work();

-- A rename waits for the old name's events, and holds back those of both names.
INSERT INTO k_a VALUES (30);
SELECT nack('k_tables', 'w', lease, 3600) FROM claim('k_tables', 'w');
ALTER TABLE k_a RENAME TO k_c;
INSERT INTO k_c VALUES (31);
CREATE TABLE k_a (id int PRIMARY KEY);
SELECT capture_table('k_a', 'k_tables');
INSERT INTO k_a VALUES (32);
INSERT INTO k_b VALUES (130);
SELECT pg_temp.work();
SELECT retry_now('k_tables', 'w');
SELECT pg_temp.work();

-- It also waits for the events of an earlier table of the new name.
INSERT INTO k_a VALUES (40);
SELECT nack('k_tables', 'w', lease, 3600) FROM claim('k_tables', 'w');
SELECT drop_capture('k_a', 'k_tables');
DROP TABLE k_a;
ALTER TABLE k_c RENAME TO k_a;
INSERT INTO k_a VALUES (41);
INSERT INTO k_b VALUES (140);
SELECT pg_temp.work();
SELECT retry_now('k_tables', 'w');
SELECT pg_temp.work();

-- A published event waits for no table, whatever its payload says, and no table waits for it.
SELECT publish('k_tables', '{"op":"TRUNCATE","schema":"public","table":"k_a"}');
SELECT nack('k_tables', 'w', lease, 3600) FROM claim('k_tables', 'w');
TRUNCATE k_a;
SELECT pg_temp.take('k_tables', 'one');
SELECT publish('k_tables', '{"op":"INSERT","schema":"public","table":"k_a"}', 'own');
SELECT pg_temp.work();

--
-- Held copies
--

-- An event that its transaction has erased reaches neither the hold nor the dead letters whole.
SELECT create_stream('k_erased'), create_stream('k_erased_dead');
SELECT create_consumer('k_erased', 'w', partitions => 2, max_attempts => 1, dead_letter => 'k_erased_dead');
SELECT publish_batch('k_erased', '{1111,2222,3333}', keys => '{a,a,a}');
SELECT pg_temp.take('k_erased', 'one', 2);
BEGIN;
SELECT erase('k_erased', 'a');
SELECT nack_event('k_erased', 'w', pg_temp.lease('one'), 1);
SELECT pg_temp.take('k_erased', 'two', 1);
SELECT snooze_event('k_erased', 'w', pg_temp.lease('two'), 2, 0);
COMMIT;
SELECT payload->'seq', payload->'erased', payload->'payload' FROM read('k_erased_dead');
SELECT seq, payload IS NULL FROM claim('k_erased', 'w');

-- A key's redriven events keep their order behind another key's, also when the hold is looked at afresh.
SELECT create_stream('k_again'), create_stream('k_again_dead');
SELECT create_consumer('k_again', 'w', partitions => 1, max_attempts => 1, dead_letter => 'k_again_dead');
SELECT pg_temp.put('k_again', '{b,a,a,a,a}');
SELECT count(nack('k_again', 'w', (SELECT lease FROM claim('k_again', 'w', 1 + 0 * n)))) FROM generate_series(1, 5) n;
SELECT redrive('k_again', 'w');
SELECT pg_temp.take('k_again', 'one', 2);
SELECT ack_events('k_again', 'w', pg_temp.lease('one'), '{2}'), release('k_again', 'w', pg_temp.lease('one'));
SELECT alter_consumer('k_again', 'w', max_attempts => 2);
SELECT pg_temp.take('k_again', 'one');

-- A key whose lease has expired serves its delay, even if the hold gives up the first of its events.
SELECT create_stream('k_delay'), create_stream('k_delay_dead');
SELECT create_consumer('k_delay', 'w', partitions => 1, hold_bytes => 65536, dead_letter => 'k_delay_dead',
                       backoff_seconds => 3600, max_backoff_seconds => 3600);
SELECT pg_temp.put('k_delay', array_fill('a'::text, '{7}'), 12000);
SELECT pg_temp.take('k_delay', 'one', seconds => 0.001), pg_sleep(0.01);
SELECT pg_temp.take('k_delay', 'two');
SELECT pg_temp.take('k_delay', 'two');
SELECT payload->'seq' FROM read('k_delay_dead');

DROP TABLE k_a, k_b;
SELECT count(drop_consumer(stream, consumer)) FROM consumers WHERE stream LIKE 'k\_%';
SELECT count(drop_stream(stream)) FROM streams WHERE stream LIKE 'k\_%';
