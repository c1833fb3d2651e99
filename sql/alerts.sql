-- The alerts that do not depend on the sampling period.  test/t/alerts.pl
-- has the others, and the log.
SET search_path = '';
\pset format unaligned
\pset expanded on

CREATE TEMP VIEW firing AS
SELECT stream, consumer, alert, since <= clock_timestamp() AS has_begun,
       regexp_replace(detail, 'is [0-9.]+ s old', 'is N s old') AS detail, hint, responder
FROM stream_ring.alerts
WHERE alert NOT IN ('backlog_not_recovering', 'stalled')
ORDER BY stream, alert, consumer;
GRANT SELECT ON pg_temp.firing TO PUBLIC;

-- delivery_age
SELECT stream_ring.create_stream('it''s late', max_delivery_seconds => 3600) \gset
COMMENT ON TABLE streams."it's late" IS 'billing on-call';
SELECT stream_ring.create_consumer('it''s late', 'slow'), stream_ring.create_consumer('it''s late', 'quick') \gset
SELECT stream_ring.publish_batch('it''s late', '[1, 2, 3]') \gset
SELECT stream_ring.ack('it''s late', 'quick', 3), pg_sleep(0.1) \gset
TABLE pg_temp.firing;
SELECT stream_ring.alter_stream('it''s late', max_delivery_seconds => 0.05) \gset
SELECT count(*) FROM stream_ring.read('it''s late') \gset
TABLE pg_temp.firing;

CREATE ROLE regress_alerted;
SET ROLE regress_alerted;
SELECT count(*) AS without_rights FROM pg_temp.firing;
SELECT stream_ring_internal.log_alerts(0, 0);
SELECT stream_ring_internal.forget_stream(0, '');
RESET ROLE;
GRANT pg_monitor TO regress_alerted;
SET ROLE regress_alerted;
SELECT count(*) AS as_monitor FROM pg_temp.firing;
RESET ROLE;
DROP ROLE regress_alerted;

SELECT stream_ring.ack('it''s late', 'slow', 3) \gset
TABLE pg_temp.firing;
SELECT stream_ring.drop_stream('it''s late') \gset

-- gap, for each kind of consumer, and not for a plain reader
SELECT stream_ring.create_stream('trimmed') \gset
SELECT stream_ring.create_consumer('trimmed', 'strict'), stream_ring.create_consumer('trimmed', 'done'),
       stream_ring.create_consumer('trimmed', 'skipping', on_gap => 'skip') \gset
SELECT stream_ring.publish_batch('trimmed', '[1, 2, 3, 4, 5]') \gset
SELECT stream_ring.publish('trimmed', '6') \gset
SELECT stream_ring.ack('trimmed', 'done', 5), stream_ring.ack('trimmed', 'strict', 1) \gset
SELECT stream_ring.trim_stream('trimmed', 5) \gset
SELECT count(*) FROM stream_ring.read('trimmed', 3, on_gap => 'skip') \gset
TABLE pg_temp.firing;

-- The hint's command gets the consumer going.
SELECT 'SELECT ' || substring(hint FROM 'stream_ring.skip_gap.*\)') FROM pg_temp.firing WHERE consumer = 'strict' \gexec
SELECT seq FROM stream_ring.consume('trimmed', 'strict');
SELECT stream_ring.drop_stream('trimmed') \gset

-- bounds_disagree: one batch is too little to judge by, unless it overflows.
SELECT stream_ring.create_stream('small', retention_seconds => 60, max_bytes => 1048576, max_events => 150, compression => 'none') \gset
SELECT stream_ring.publish_batch('small', array_fill('{}'::text, ARRAY[100])) \gset
TABLE pg_temp.firing;
SELECT pg_sleep(1) \gset
SELECT stream_ring.publish_batch('small', array_fill('{}'::text, ARRAY[100])) \gset
TABLE pg_temp.firing;
SELECT stream_ring.alter_stream('small', max_events => 6000) \gset
TABLE pg_temp.firing;
-- A reject stream loses nothing.
SELECT stream_ring.alter_stream('small', max_events => 150, on_full => 'reject') \gset
SELECT count(*) FROM pg_temp.firing WHERE alert = 'bounds_disagree';
SELECT stream_ring.drop_stream('small') \gset
-- A backfill's speed says nothing of the traffic, even if it overflows.
SELECT stream_ring.create_stream('small', retention_seconds => 60, max_events => 100) \gset
CREATE TABLE public.filled (id int PRIMARY KEY);
INSERT INTO public.filled SELECT generate_series(1, 300);
SELECT stream_ring.capture_table('public.filled', 'small') \gset
CALL stream_ring.backfill('public.filled', 'small');
TABLE pg_temp.firing;
UPDATE public.filled SET id = id WHERE id <= 50;
SELECT alert FROM pg_temp.firing;
DROP TABLE public.filled;
SELECT stream_ring.drop_stream('small') \gset

-- parked
SELECT stream_ring.create_stream('jobs') \gset
SELECT stream_ring.create_consumer('jobs', 'workers', partitions => 1, max_attempts => 1) \gset
SELECT stream_ring.publish('jobs', '"poison"') \gset
SELECT lease FROM stream_ring.claim('jobs', 'workers') \gset
SELECT stream_ring.nack('jobs', 'workers', :lease, error => 'can''t parse') \gset
SELECT count(*) AS claimed FROM stream_ring.claim('jobs', 'workers');
TABLE pg_temp.firing;
SELECT stream_ring.alter_consumer('jobs', 'workers', max_attempts => 5) \gset
SELECT count(*) AS claimed FROM stream_ring.claim('jobs', 'workers');
TABLE pg_temp.firing;
SELECT stream_ring.drop_stream('jobs') \gset
