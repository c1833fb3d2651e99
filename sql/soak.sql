-- The soak's arguments and its verdicts.  test/t/soak.pl runs real loads.
\set SHOW_CONTEXT never
SET search_path = '';
SET client_min_messages = warning;

SELECT stream_ring.create_stream('soaked', max_bytes => 1048576, max_events => 1000, durable => false);

CALL stream_ring.soak('missing', 200, 100, 1);
CALL stream_ring.soak('soaked', 0, 100, 1);
CALL stream_ring.soak('soaked', 200, NULL, 1);
CALL stream_ring.soak('soaked', 200, 100, -1);
CALL stream_ring.soak('soaked', 200, 100, 1, event_bytes => 1048576);
CALL stream_ring.soak('soaked', 100, 100);
BEGIN;
CALL stream_ring.soak('soaked', 200, 100, 1);
ROLLBACK;

CREATE ROLE regress_soaker;
GRANT SELECT, INSERT ON streams.soaked TO regress_soaker;
SET ROLE regress_soaker;
CALL stream_ring.soak('soaked', 200, 100, 1);
RESET ROLE;
ALTER TABLE streams.soaked OWNER TO regress_soaker;
SET ROLE regress_soaker;
\set VERBOSITY sqlstate
CALL stream_ring.soak('soaked', 200, 100, 1);
\set VERBOSITY default
RESET ROLE;

-- A run that never reaches the bound proves nothing.
CALL stream_ring.soak('soaked', 100, 100, 0.2) \gset
\echo :verdict :detail
CALL stream_ring.soak('soaked', 200, 100, 0.2) \gset
\echo :verdict :detail
SELECT verdict, detail FROM stream_ring.audit WHERE stream = 'soaked' AND point = 'soak';
SELECT stream, published_events FROM stream_ring.streams;

-- Faults that a sound ring cannot be made to show, as samples of a 100-second
-- run.  Each expression is of the time t.
CREATE FUNCTION pg_temp.judge(
  age text DEFAULT '10', memory text DEFAULT '5e7', lost text DEFAULT '0', refused text DEFAULT 't',
  within_bounds text DEFAULT 'true', scheduled text DEFAULT 't', max_delivery_seconds integer DEFAULT NULL)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  run stream_ring._soak_run;
BEGIN
  run.on_full := 'reject';
  run.seconds := 100;
  run.predicted_seconds := 10;
  run.settle_seconds := 20;
  run.max_delivery_seconds := max_delivery_seconds;
  EXECUTE format('SELECT array_agg(ROW(t, %s, %s, 1000, %s, %s, %s, %s)::stream_ring._soak_sample)
                  FROM generate_series(1, 100) t', scheduled, memory, age, lost, refused, within_bounds)
  INTO run.samples;
  RETURN (SELECT verdict || ': ' || detail FROM stream_ring_internal.soak_judge(run));
END
$$;
\pset format unaligned
\pset tuples_only on
SELECT pg_temp.judge();
SELECT pg_temp.judge(age => '10.9');
SELECT pg_temp.judge(age => 'CASE t WHEN 90 THEN 30 ELSE 10 END');
SELECT pg_temp.judge(age => '11.1');
SELECT pg_temp.judge(age => '8.9');
SELECT pg_temp.judge(age => '10 + (t - 87) / 4.0');
SELECT pg_temp.judge(max_delivery_seconds => 10);
SELECT pg_temp.judge(max_delivery_seconds => 9);
SELECT pg_temp.judge(memory => 't * 1e6');
SELECT pg_temp.judge(refused => 'least(t, 50)');
SELECT pg_temp.judge(lost => '1');
SELECT pg_temp.judge(within_bounds => 't <> 30');
SELECT pg_temp.judge(scheduled => 't * 0.9');
SELECT pg_temp.judge(age => 'CASE WHEN t % 10 = 0 THEN 10 END');

SELECT stream_ring.drop_stream('soaked');
DROP ROLE regress_soaker;
