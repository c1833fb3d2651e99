-- missed stays with its event until that is acknowledged, and a NULL seq acknowledges nothing.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset tuples_only on
\pset format unaligned

-- A stream whose first two events are lost, with a consumer that has yet to hear of it.
CREATE PROCEDURE pg_temp.gap(stream text, payload json DEFAULT '0') LANGUAGE plpgsql AS $$
BEGIN
  PERFORM create_stream(stream), create_consumer(stream, 'w', on_gap => 'skip', partitions => 1, hold_bytes => 65536),
          create_consumer(stream, 'plain', on_gap => 'skip');
  PERFORM publish_batch(stream, array_fill(payload, '{5}'), keys => '{x,y,a,b,a}');
  COMMIT;
  PERFORM trim_stream(stream, 2);
END $$;

-- Claims, ends the lease with a call that has it as $2, and returns each seq:missed.
CREATE FUNCTION pg_temp.work(stream text, ending text, events int DEFAULT 100, seconds float8 DEFAULT 3600) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  got record;
BEGIN
  SELECT min(lease) AS lease, string_agg(seq || ':' || missed, ' ') AS events INTO got FROM claim(stream, 'w', events, seconds);
  EXECUTE 'SELECT ' || ending USING stream, got.lease;
  RETURN got.events;
END $$;
\set ack '$$ack_lease($1, ''w'', $2)$$'
\set release '$$release($1, ''w'', $2)$$'
\set nack '$$nack($1, ''w'', $2, 3600)$$'

-- A release, a failure, and then both again and an expiry from the hold.  Other keys do not get it.
CALL pg_temp.gap('ms');
SELECT pg_temp.work('ms', :release);
SELECT pg_temp.work('ms', :nack, 1);
SELECT pg_temp.work('ms', :ack);
SELECT retry_now('ms', 'w'), pg_temp.work('ms', :release), pg_temp.work('ms', :nack);
SELECT alter_consumer('ms', 'w', backoff_seconds => 0.001, partitions => 3), retry_now('ms', 'w');
SELECT pg_temp.work('ms', 'pg_sleep(0.05)', seconds => 0.001);
SELECT pg_temp.work('ms', :ack), pg_temp.work('ms', :ack), lost_events FROM delivery_age WHERE (stream, consumer) = ('ms', 'w');

-- A plain consumer gets it until it acknowledges.
SELECT string_agg(seq || ':' || missed, ' ') FROM consume('ms', 'plain');
SELECT string_agg(seq || ':' || missed, ' '), ack('ms', 'plain', min(seq)) FROM consume('ms', 'plain');
SELECT string_agg(seq || ':' || missed, ' ') FROM consume('ms', 'plain');

-- A later event fails, so the first is acknowledged.
CALL pg_temp.gap('ms_later');
SELECT pg_temp.work('ms_later', $$nack($1, 'w', $2, 0, seq => 4)$$), pg_temp.work('ms_later', :ack), pg_temp.work('ms_later', :ack);

-- An event too large for the hold keeps it in the stream.  Once that is evicted, the next has both.
CALL pg_temp.gap('ms_large', to_json(repeat('x', 70000)));
SELECT pg_temp.work('ms_large', :nack, 1), retry_now('ms_large', 'w'), pg_temp.work('ms_large', :release);
SELECT trim_stream('ms_large', 3);
SELECT pg_temp.work('ms_large', :ack);

-- An event that is skipped, or becomes a dead letter, leaves it to the next.
CALL pg_temp.gap('ms_given_up');
SELECT pg_temp.work('ms_given_up', :nack, 1), skip_event('ms_given_up', 'w', 3);
SELECT create_stream('ms_dead'), alter_consumer('ms_given_up', 'w', max_attempts => 1, dead_letter => 'ms_dead');
SELECT pg_temp.work('ms_given_up', :nack, 1), pg_temp.work('ms_given_up', :ack);

-- A handler that fails at first.
CALL pg_temp.gap('ms_handled');
CREATE TABLE ms_seen (seq bigint, missed bigint);
CREATE SEQUENCE ms_calls;
CREATE FUNCTION ms_handle(events event[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  ASSERT events[1].seq <> 3 OR nextval('public.ms_calls') > 5;
  INSERT INTO public.ms_seen SELECT seq, missed FROM unnest(events);
END $$;
SELECT alter_consumer('ms_handled', 'w', backoff_seconds => 0.001, handler => 'ms_handle');
SELECT pg_temp.eventually('count(*) = 3 FROM ms_seen');
SELECT string_agg(seq || ':' || missed, ' ' ORDER BY seq) FROM ms_seen;

-- The last of no events acknowledges none.
CALL pg_temp.gap('ms_null');
SELECT alter_consumer('ms_null', 'w', backoff_seconds => 3600);
SELECT pg_temp.work('ms_null', $$ack_lease($1, 'w', $2, seq => NULL)$$, 1);
SELECT pg_temp.work('ms_null', $$nack($1, 'w', $2, seq => NULL)$$);
SELECT key, events FROM held_keys WHERE stream = 'ms_null' ORDER BY key;

SELECT count(drop_stream(stream)) FROM streams WHERE stream LIKE 'ms%' AND stream <> 'ms_dead';
SELECT drop_stream('ms_dead');
DROP FUNCTION ms_handle;
DROP TABLE ms_seen;
DROP SEQUENCE ms_calls;
