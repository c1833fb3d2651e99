-- Times every view, planning included, on a stream of a million events, on 1,000
-- streams, and on those once each has lost an event.  Run it with:
--   test/tools/with-server psql -Xqf test/soak/views.sql
\set ON_ERROR_STOP on

CREATE FUNCTION pg_temp.best_ms(query text, runs integer) RETURNS numeric LANGUAGE plpgsql AS $$
DECLARE
  started timestamptz;
  best numeric;
BEGIN
  FOR i IN 1 .. runs LOOP
    started := clock_timestamp();
    EXECUTE query;
    best := least(best, 1000 * extract(epoch FROM clock_timestamp() - started));
  END LOOP;
  RETURN round(best, 2);
END
$$;

CREATE TEMP TABLE timing AS
SELECT viewname, NULL::numeric AS one_stream_ms, NULL::numeric AS "1000_streams_ms", NULL::numeric AS all_with_gaps_ms
FROM pg_views WHERE schemaname = 'stream_ring' AND viewname NOT LIKE '\_%';

SELECT stream_ring.create_stream('large', max_delivery_seconds => 3600), stream_ring.create_consumer('large', 'worker') \gset
SELECT count(stream_ring.publish_batch('large', array_fill(to_json(repeat('x', 238)), ARRAY[1000])))
FROM generate_series(1, 1000) \gset
UPDATE timing SET one_stream_ms = pg_temp.best_ms(format('TABLE stream_ring.%I', viewname), 201);

SELECT format('SELECT stream_ring.create_stream(%1$L, max_delivery_seconds => 3600), stream_ring.create_consumer(%1$L, ''worker''),
                      stream_ring.publish(%1$L, ''{}'')', 'stream ' || i)
FROM generate_series(2, 1000) i \o /dev/null \gexec
\o
UPDATE timing SET "1000_streams_ms" = pg_temp.best_ms(format('TABLE stream_ring.%I', viewname), 21);

SELECT format('SELECT stream_ring.trim_stream(%L, 1)', stream) FROM stream_ring.streams \o /dev/null \gexec
\o
UPDATE timing SET all_with_gaps_ms = pg_temp.best_ms(format('TABLE stream_ring.%I', viewname), 21);

SELECT * FROM timing ORDER BY viewname;
