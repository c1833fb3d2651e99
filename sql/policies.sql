-- What a full stream sacrifices.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('pol_reject', max_events => 4, on_full => 'reject', compression => 'none'),
       create_stream('pol_newest', max_events => 4, on_full => 'drop_newest');

-- With no consumers, nothing counts as acknowledged.
CALL pg_temp.batches('pol_reject', 2, 2);
SELECT publish('pol_reject', '5');
\echo :LAST_ERROR_SQLSTATE
SELECT create_consumer('pol_reject', 'fast'), create_consumer('pol_reject', 'slow');
SELECT ack('pol_reject', 'fast', 4), ack('pol_reject', 'slow', 1);
SELECT pg_temp.fill('pol_reject', 2);
SELECT ack('pol_reject', 'slow', 2);
SELECT pg_temp.fill('pol_reject', 2);
SELECT pg_temp.fill('pol_reject', 5);
SELECT pg_temp.held(stream), published_events, rejected_events FROM streams WHERE stream = 'pol_reject';

-- Shrinking discards nothing unacknowledged, and neither does age.
SELECT alter_stream('pol_reject', max_events => 2);
SELECT alter_stream('pol_reject', retention_seconds => 0.01), pg_sleep(0.02);
SELECT pg_temp.held('pol_reject');
SELECT drop_consumer('pol_reject', 'slow');
SELECT pg_temp.held('pol_reject'), lag_events, lost_events FROM delivery_age WHERE stream = 'pol_reject' AND consumer = 'fast';

-- One full stream fails the whole transaction.
\set VERBOSITY sqlstate
SELECT publish('pol_newest', '0'), pg_temp.fill('pol_reject', 2), pg_temp.fill('pol_reject', 1);
\set VERBOSITY default
SELECT pg_temp.held('pol_newest'), pg_temp.held('pol_reject');

-- Dropped events leave a gap where they would have been.
SELECT create_consumer('pol_newest', 'c');
CALL pg_temp.batches('pol_newest', 4, 2);
SELECT pg_temp.held(stream), dropped_events, lag_events, lost_events
FROM streams JOIN delivery_age USING (stream) WHERE stream = 'pol_newest' AND consumer = 'c';
SELECT array_agg(seq) FROM consume('pol_newest', 'c', auto_ack => true);
SELECT publish('pol_newest', '9');
SELECT * FROM consume('pol_newest', 'c');
SELECT seq, missed FROM read('pol_newest', 3, on_gap => 'skip');
SELECT array_agg(seq) AS before_the_gap FROM read('pol_newest', 2);
SELECT first_seq, last_seq, events, reason FROM eviction_gaps WHERE stream = 'pol_newest' AND consumer = 'c';
DROP TABLE streams.pol_reject, streams.pol_newest;
DELETE FROM _dropped_stream;  -- so that its numbers start at 1 again

-- A trim that rolls back has made no room.
SELECT create_stream('pol_reject', max_events => 10, on_full => 'reject'), create_consumer('pol_reject', 'c');
CALL pg_temp.batches('pol_reject', 10);
BEGIN;
SELECT trim_stream('pol_reject', 10), pg_temp.sqlstate($$SELECT publish('pol_reject', '0')$$) IN ('ok', 'SR003') AS tried;
ROLLBACK;
SELECT pg_temp.sqlstate($$SELECT pg_temp.fill('pol_reject', 5)$$), pg_temp.held('pol_reject');

-- Past their age, events depend on the consumers, which a parallel query must still be able to ask.
CREATE TABLE pol_table AS SELECT generate_series(1, 100);
SELECT alter_stream('pol_reject', 0.001), ack('pol_reject', 'c', 4), pg_sleep(0.002);
SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
SELECT (SELECT count(*) FROM pol_table) AS rows, (SELECT count(*) FROM streams.pol_reject) AS unacknowledged;
DROP TABLE streams.pol_reject, pol_table;

-- Far more than the capacity, in mixed sizes, past a slow consumer.  A payload
-- repeats its key, so that a torn one shows.
CREATE TEMP TABLE outcome (on_full text, durable boolean, bounded boolean, whole boolean, accounted boolean,
                           views_agree boolean, lost boolean, rejected boolean);
CREATE PROCEDURE pg_temp.overload(policy text, durable boolean) LANGUAGE plpgsql AS $$
DECLARE
  sent bigint = 0; refused bigint = 0; delivered bigint = 0; lost bigint = 0;
  bounded boolean = true; whole boolean = true;
  event record;
BEGIN
  PERFORM create_stream('pol', 3600, 65536, NULL, policy, 'text', durable, compression => 'none'), create_consumer('pol', 'c', on_gap => 'skip');
  FOR round IN 1 .. 302 LOOP
    BEGIN
      sent = sent + publish_batch('pol', array_agg(repeat(key, size)), array_agg(key))
      FROM generate_series(1, CASE WHEN round % 97 = 0 THEN 200 ELSE 1 + round % 7 END) i,
           LATERAL (SELECT md5(round || ' ' || i) AS key, CASE WHEN round % 31 = 0 THEN 300 ELSE round * i % 60 END AS size) e;
    EXCEPTION WHEN SQLSTATE 'SR003' THEN refused = refused + 1;
    END;
    COMMIT;
    bounded = bounded AND bytes <= 65536 FROM depth WHERE stream = 'pol';
    FOR turn IN 1 .. CASE WHEN round > 300 THEN 100 WHEN round % 20 = 0 THEN 1 ELSE 0 END LOOP
      FOR event IN SELECT * FROM consume_text('pol', 'c', 30, auto_ack => true) LOOP
        delivered = delivered + 1;
        lost = lost + event.missed;
        whole = whole AND replace(event.payload, event.key, '') = '';
      END LOOP;
    END LOOP;
    COMMIT;
  END LOOP;
  INSERT INTO outcome
  SELECT policy, durable, bounded, whole, delivered + lost = sent, lag_events = 0 AND lost_events = lost, lost > 0, refused > 0
  FROM delivery_age WHERE stream = 'pol' AND consumer = 'c';
  PERFORM drop_stream('pol');
END $$;
SELECT format('CALL pg_temp.overload(%L, %L)', policy, durable)
FROM unnest('{drop_oldest,drop_newest,reject}'::text[]) policy, unnest('{t,f}'::boolean[]) durable ORDER BY 1 \gexec
TABLE outcome;
