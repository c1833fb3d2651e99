-- Failures of a shared consumer: backoff, the hold, barriers and repairs.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset tuples_only on

CREATE TEMP TABLE last (lease bigint);
INSERT INTO last VALUES (NULL);
CREATE FUNCTION pg_temp.lease() RETURNS bigint LANGUAGE sql RETURN (TABLE last);

-- Claims, and returns the events as key and seq, with the attempt and any loss.
CREATE FUNCTION pg_temp.take(events int DEFAULT 100, seconds float8 DEFAULT 3600) RETURNS text LANGUAGE sql AS $$
  WITH got AS (SELECT * FROM claim_text('rt', 'w', events, seconds)), noted AS (UPDATE last SET lease = (SELECT min(lease) FROM got))
  SELECT coalesce(string_agg(concat(key, seq), ' ') || ' #' || min(attempt) || coalesce(' missed ' || nullif(sum(missed), 0), ''), 'nothing')
  FROM got
$$;
CREATE FUNCTION pg_temp.work(events int DEFAULT 100) RETURNS text LANGUAGE sql AS $$
  SELECT t || ack_lease('rt', 'w', pg_temp.lease()) FROM pg_temp.take(events) t
$$;
CREATE PROCEDURE pg_temp.start(stream_options text DEFAULT '', options text DEFAULT '') LANGUAGE plpgsql AS $$
BEGIN
  DROP TABLE IF EXISTS streams.rt, streams.rt_dead;
  DELETE FROM stream_ring._dropped_stream;
  EXECUTE format('SELECT create_stream(''rt''%s), create_stream(''rt_dead'', max_events => 2)', stream_options);
  EXECUTE format('SELECT create_consumer(''rt'', ''w'', partitions => 1%s)', options);
END $$;
CREATE FUNCTION pg_temp.put(keys text) RETURNS void LANGUAGE sql AS $$
  SELECT count(publish('rt', '0', nullif(k, '-'))) FROM regexp_split_to_table(keys, '') k
$$;
CREATE TEMP VIEW status AS
SELECT format('%s at %s, lag %s, held %s, lost %s', state, acked_seq, lag_events, held_events, lost_events)
FROM consumers JOIN delivery_age USING (stream, consumer) WHERE stream = 'rt';
CREATE TEMP VIEW keys AS SELECT key, events, seq, attempts, parked, last_error FROM held_keys WHERE stream = 'rt' ORDER BY seq;
SET client_min_messages = warning;

-- A worker whose target is down gets each event once, and then has to wait.
CALL pg_temp.start('', ', dead_letter => ''rt_dead'', max_attempts => 2, backoff_seconds => 600');
SELECT pg_temp.put('abab');
SELECT pg_temp.take(), nack('rt', 'w', pg_temp.lease(), error => 'down'), pg_temp.take(), wait_for('rt', 'w', 0);
TABLE status;
TABLE keys;
SELECT retry_now('rt', 'w', 'b'), pg_temp.work(), pg_temp.work(), pg_temp.work();
SELECT retry_now('rt', 'w'), pg_temp.work(), pg_temp.work(), last_seq('rt_dead');
TABLE status;

-- Delays double up to their cap, vary, and by default add up to more than an hour.
CALL pg_temp.start();
SELECT pg_temp.put('a');
CREATE TEMP TABLE delays (attempt int, seconds float8);
DO $$
BEGIN
  WHILE pg_temp.take() <> 'nothing' LOOP
    PERFORM nack('rt', 'w', pg_temp.lease());
    INSERT INTO delays
    SELECT h.attempts, extract(epoch FROM h.retry_at - p.stored_at) FROM held_keys h, _held p
    WHERE h.stream = 'rt' AND p.stream = 'streams.rt'::regclass AND NOT h.parked;
    EXIT WHEN NOT FOUND;
    PERFORM retry_now('rt', 'w');
  END LOOP;
END $$;
SELECT count(*), sum(seconds) > 3600, bool_and(seconds / least(2 ^ (attempt - 1), 600) BETWEEN 0.5 AND 1.26),
       count(DISTINCT round(seconds)) FILTER (WHERE attempt > 11) > 2
FROM delays;
TABLE status;

-- An expired lease backs off too, and release uses no attempt.
CALL pg_temp.start('', ', backoff_seconds => 600');
SELECT pg_temp.put('ab');
SELECT pg_temp.take(1), release('rt', 'w', pg_temp.lease()), pg_temp.take(1, 0.001), pg_sleep(0.002);
SELECT pg_temp.work();
SELECT wait_for('rt', 'w', 0);
TABLE keys;
SELECT retry_now('rt', 'w'), pg_temp.take(), release('rt', 'w', pg_temp.lease()), pg_temp.work();

-- A named failure acknowledges what came before, and delays only its key.  The stream is free to evict.
CALL pg_temp.start(', max_events => 6, on_full => ''reject''');
SELECT pg_temp.put('abcbab');
SELECT pg_temp.take(), pg_temp.sqlstate(format('SELECT nack(''rt'', ''w'', %s, seq => 9)', pg_temp.lease())),
       nack('rt', 'w', pg_temp.lease(), 3600, 'bad b', 2);
SELECT pg_temp.take(), ack_lease('rt', 'w', pg_temp.lease(), 3);
TABLE keys;
SELECT pg_temp.work();
SELECT pg_temp.put('cbcbcc');
SELECT pg_temp.work(), pg_temp.held('rt');
TABLE status;
SELECT retry_now('rt', 'w'), pg_temp.work(), pg_temp.take(3), nack('rt', 'w', pg_temp.lease(), 0, 'again', 6);
SELECT pg_temp.work(), pg_temp.work(), pg_temp.work();
TABLE status;

-- A held event keeps its headers and its place in its transaction.
CALL pg_temp.start();
SELECT publish('rt', '1', 'a', headers => '{"n": 1}'), publish('rt', '2', 'a');
SELECT pg_temp.take(1), nack('rt', 'w', pg_temp.lease(), 3600), pg_temp.take(), retry_now('rt', 'w');
SELECT seq, payload, headers, txn, last_in_txn, ack_lease('rt', 'w', lease) FROM claim('rt', 'w');
SELECT seq, payload, headers, txn, last_in_txn, ack_lease('rt', 'w', lease) FROM claim('rt', 'w');

-- An erased event stays erased in a dump, in its dead letter and when it is given back.
CALL pg_temp.start('', ', max_attempts => 2, dead_letter => ''rt_dead''');
SELECT pg_temp.put('a');
SELECT pg_temp.take(), nack('rt', 'w', pg_temp.lease(), 0);
SELECT count(stream_ring_internal.restore_consumer('streams.rt'::regclass, item - 'text_payload'))
FROM unnest(ARRAY(SELECT stream_ring_internal.save_consumers('streams.rt'::regclass))) item;
SELECT seq, payload IS NULL, nack('rt', 'w', lease) FROM claim('rt', 'w');
SELECT payload->'erased', payload->'payload', redrive('rt', 'w') FROM read('rt_dead');
SELECT seq, payload IS NULL FROM claim('rt', 'w');

-- With no dead letters, what does not fit the hold stays in the stream, and other keys go on.
CALL pg_temp.start('', ', hold_bytes => 65536');
SELECT count(publish('rt', to_json(repeat('x', 30000)), k)) FROM unnest('{a,a,a,b}'::text[]) k;
SELECT pg_temp.take(1), nack('rt', 'w', pg_temp.lease(), 3600), pg_temp.work(), wait_for('rt', 'w', 0);
TABLE status;
SELECT in_use <= bound FROM audit WHERE stream = 'rt' AND point = 'held events';
SELECT 'SELECT ' || substring(hint FROM 'stream_ring.alter_consumer.*\)') FROM alerts WHERE stream = 'rt' AND alert = 'hold_full' \gexec
SELECT pg_temp.work(), retry_now('rt', 'w'), pg_temp.work(), pg_temp.work();
SELECT publish('rt', to_json(repeat('x', 200000)), 'c'), publish('rt', '0', 'd');
SELECT pg_temp.take(1), nack('rt', 'w', pg_temp.lease(), 3600), pg_temp.work(), retry_now('rt', 'w');
SELECT pg_temp.take(), nack('rt', 'w', pg_temp.lease(), 3600), skip_event('rt', 'w', 5), pg_temp.work();
TABLE status;

-- Held events obey the age bound and a trim, and their loss is reported.
CALL pg_temp.start();
SELECT pg_temp.put('aab');
SELECT pg_temp.take(1), nack('rt', 'w', pg_temp.lease(), 3600), pg_temp.work();
SELECT trim_stream('rt', 1);
TABLE status;
SELECT pg_temp.put('c');
SELECT pg_temp.work(), pg_temp.take(), skip_gap('rt', 'w'), pg_temp.take(), nack('rt', 'w', pg_temp.lease(), 3600);
SELECT pg_temp.work(), alter_consumer('rt', 'w', on_gap => 'skip'), alter_stream('rt', retention_seconds => 0.01), pg_sleep(0.02);
TABLE status;
TABLE keys;
SELECT alter_stream('rt', retention_seconds => 3600);
SELECT pg_temp.put('a');
SELECT pg_temp.work();
SELECT first_seq, last_seq, events, reason FROM eviction_gaps WHERE stream = 'rt' ORDER BY 1;

-- Of a lease that is evicted, what is acknowledged is not lost, and the rest is.
CALL pg_temp.start('', ', on_gap => ''skip''');
SELECT pg_temp.put('abcde');
SELECT pg_temp.take(), trim_stream('rt', 5);
SELECT nack('rt', 'w', pg_temp.lease(), seq => 3), pg_temp.put('f');
SELECT pg_temp.work();
TABLE status;

-- A dead letter pushes out no other, and comes back to its own consumer, once.
CALL pg_temp.start(', payload_type => ''bytea''', ', max_attempts => 1, dead_letter => ''rt_dead''');
SELECT create_consumer('rt', 'other', 'latest', partitions => 1, dead_letter => 'rt_dead');
SELECT count(publish_bytea('rt', decode('00ff0' || i, 'hex'), i, headers => jsonb_build_object('n', i))) FROM generate_series(1, 3) i;
SELECT seq, nack('rt', 'w', lease) FROM claim_bytea('rt', 'w', 1);
SELECT seq, nack('rt', 'w', lease) FROM claim_bytea('rt', 'w', 1);
SELECT seq, nack('rt', 'w', lease) FROM claim_bytea('rt', 'w', 1);
SELECT pg_temp.held('rt_dead'), (SELECT array_agg(alert ORDER BY alert) FROM alerts WHERE stream = 'rt' AND consumer = 'w');
SELECT headers FROM read('rt_dead');
SELECT drop_stream('rt_dead');
SELECT redrive('rt', 'other'), redrive('rt', 'w', 1), redrive('rt', 'w'), redrive('rt', 'w'), skip_event('rt', 'w', 3);
SELECT seq, key, payload, headers, attempt, ack_events('rt', 'w', lease, ARRAY[seq]) FROM claim_bytea('rt', 'w');
SELECT consumer, lag_events, dead_letters FROM consumers JOIN delivery_age USING (stream, consumer) WHERE stream = 'rt' ORDER BY 1;
SELECT count(*) FROM alerts WHERE stream = 'rt' AND alert IN ('parked', 'dead_letters');

-- An event whose letter no value could hold parks, and stops no other event.
CALL pg_temp.start(', payload_type => ''text''', ', max_attempts => 1, dead_letter => ''rt_dead''');
SELECT alter_consumer('rt', 'w', partitions => 2), publish('rt', repeat(chr(1), 50000000)), publish('rt', 'small');
SELECT pg_temp.take(1), nack('rt', 'w', pg_temp.lease()), pg_temp.work(), pg_temp.work();
TABLE keys;

-- A barrier waits for its table's earlier events, held ones too, and all later ones wait for it.
CALL pg_temp.start();
CREATE TABLE rt_rows (id text PRIMARY KEY, body text);
SELECT alter_consumer('rt', 'w', partitions => 2), capture_table('rt_rows', 'rt');
INSERT INTO rt_rows VALUES ('a'), ('c');
TRUNCATE rt_rows;
INSERT INTO rt_rows VALUES ('a'), ('c');
SELECT pg_temp.take(1), pg_temp.lease() AS first \gset
SELECT :'take', pg_temp.work(), pg_temp.take(), wait_for('rt', 'w', 0), nack('rt', 'w', :first, 3600), pg_temp.take();
SELECT retry_now('rt', 'w'), pg_temp.work(), pg_temp.take(), pg_temp.lease() AS barrier \gset
SELECT :'work', :'take', pg_temp.take(), nack('rt', 'w', :barrier, 3600), pg_temp.take(), retry_now('rt', 'w');
BEGIN;
SELECT pg_temp.work(), pg_temp.work(), pg_temp.work();
ROLLBACK;
SELECT pg_temp.work(), pg_temp.work(), pg_temp.work();

-- It also waits for a failed event that fits no hold.
SELECT alter_consumer('rt', 'w', hold_bytes => '64kB', backoff_seconds => '1 hour');
INSERT INTO rt_rows VALUES ('x', repeat('x', 70000));
TRUNCATE rt_rows;
SELECT pg_temp.take(), nack('rt', 'w', pg_temp.lease()), pg_temp.take(), skip_event('rt', 'w', 6), pg_temp.work();
DROP TABLE rt_rows;

-- Pausing hands out nothing, whether the consumer is shared or not.
CALL pg_temp.start('', ', paused => true');
SELECT pg_temp.put('aa'), create_consumer('rt', 'plain', paused => true);
SELECT pg_temp.take(), wait_for('rt', 'w', 0), wait_for('rt', 'plain', 0), (SELECT count(*) FROM consume('rt', 'plain', auto_ack => true));
TABLE status;
SELECT alter_consumer('rt', 'w', paused => false), alter_consumer('rt', 'plain', paused => false);
SELECT pg_temp.sqlstate($$SELECT skip_event('rt', 'plain', 2)$$), pg_temp.sqlstate($$SELECT skip_event('rt', 'w', 2)$$),
       skip_event('rt', 'plain', 1), skip_event('rt', 'w', 1), pg_temp.work(), (SELECT array_agg(seq) FROM consume('rt', 'plain'));

-- A reject stream warns before it is full, and the hint's command ends that.
CALL pg_temp.start(', max_events => 10, on_full => ''reject''');
SELECT pg_temp.put('aaaaaaa');
SELECT count(*) FROM alerts WHERE stream = 'rt' AND alert = 'nearly_full';
SELECT pg_temp.put('a');
SELECT 'SELECT ' || substring(hint FROM 'stream_ring.alter_stream.*\)') FROM alerts WHERE stream = 'rt' AND alert = 'nearly_full' \gexec
SELECT count(*) FROM alerts WHERE stream = 'rt' AND alert = 'nearly_full';

DROP VIEW status, keys;
DROP TABLE streams.rt, streams.rt_dead;
