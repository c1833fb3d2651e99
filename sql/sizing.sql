-- size_retention and size_capacity
SET search_path = '';

-- 240-byte events, 100 to a batch, for an hour: at 8 batches a second and at 20.
SELECT rate, r.*, pg_size_pretty(r.needed_bytes)
FROM (VALUES (8), (20)) v (rate), stream_ring.size_retention(240, 100, rate, 3600, framing_bytes => 576) r;

-- The bounds agree from exactly needed_bytes up.
SELECT max_bytes, r.effective_retention_seconds, r.bounds_agree
FROM (VALUES (707788799), (707788800), (1e12)) v (max_bytes),
     stream_ring.size_retention(240, 100, 8, 3600, max_bytes, 576) r;

-- Fractions are exact, and no traffic needs no bytes.
SELECT * FROM stream_ring.size_retention(100, 1, 0.1, 30, framing_bytes => 0);
SELECT * FROM stream_ring.size_retention(100, 1, 0, 30, framing_bytes => 0);

-- The ring's own framing costs less than 576 bytes for such a batch.
SELECT batch_bytes BETWEEN 24001 AND 24576 AS framed FROM stream_ring.size_retention(240, 100, 8, 3600);

-- A full ring holds what was predicted, within 1%, whatever the shape of the
-- load.  The first case is the hour above in the default 256 MiB.
CREATE TEMP TABLE shapes (event_bytes, batch_events, max_bytes) AS
VALUES (240, 100, 268435456), (240, 1, 1048576), (20, 7, 1048576), (9000, 3, 8388608), (1000, 200, 33554432);

DO $$
DECLARE
  shape record;
  predicted_batches double precision;
  held_batches double precision;
  payloads text[];
BEGIN
  FOR shape IN TABLE pg_temp.shapes LOOP
    predicted_batches := 8 * (stream_ring.size_retention(shape.event_bytes, shape.batch_events, 8, 3600,
                                                         shape.max_bytes)).effective_retention_seconds;
    payloads := array_fill(repeat('x', shape.event_bytes), ARRAY[shape.batch_events]);
    PERFORM stream_ring.create_stream('sized', retention_seconds => 3600, max_bytes => shape.max_bytes,
                                      payload_type => 'text', durable => false);
    COMMIT;
    FOR i IN 1 .. predicted_batches * 1.1 LOOP
      PERFORM stream_ring.publish_batch('sized', payloads);
      COMMIT;
    END LOOP;
    SELECT events::double precision / shape.batch_events INTO held_batches FROM stream_ring.depth WHERE stream = 'sized';
    RAISE NOTICE '%: within 1%%: %, bound by %', shape, abs(held_batches / predicted_batches - 1) < 0.01,
      (SELECT binding_bound FROM stream_ring.depth WHERE stream = 'sized');
    PERFORM stream_ring.drop_stream('sized');
    COMMIT;
  END LOOP;
END
$$;

-- A ratio of 4 leaves a quarter of the events' bytes, and all of the framing.
SELECT * FROM stream_ring.size_retention(240, 100, 8, '1 hour', '256MB', 576, compression_ratio => 4);
SELECT * FROM stream_ring.size_retention(240, 100, 8, interval '1 hour', compression_ratio => 4);

-- Memory allows 7,500,000 items and freshness 690,000.  The smaller wins.
SELECT * FROM stream_ring.size_capacity(400, 3e9, 11500, 60);
SELECT * FROM stream_ring.size_capacity(item_bytes => 400, spare_bytes => pg_size_bytes('64MB'),
                                        drain_per_second => 11500, delivery_age_seconds => 60);

-- Bad input
\set SHOW_CONTEXT never
SELECT stream_ring.size_retention(-1, 100, 8, 3600);
SELECT stream_ring.size_retention(240, 0, 8, 3600);
SELECT stream_ring.size_retention(240, 100, 'NaN', 3600);
SELECT stream_ring.size_retention(240, 100, 8, NULL);
SELECT stream_ring.size_retention(240, 100, 8, 3600, framing_bytes => -1);
SELECT stream_ring.size_capacity(0, 3e9, 11500, 60);
SELECT stream_ring.size_capacity(400, 'Infinity', 11500, 60);
