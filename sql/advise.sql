-- advise
\set SHOW_CONTEXT never
\pset format unaligned
\pset tuples_only on
SET search_path = '';

SELECT stream_ring.create_stream('it''s busy', retention_seconds => 3600, max_bytes => 1048576, payload_type => 'text',
                                 compression => 'none');
SELECT stream_ring.create_stream('counted', retention_seconds => 60, max_bytes => 67108864, max_events => 5000,
                                 payload_type => 'text', durable => false, max_delivery_seconds => 2);
SELECT stream_ring.create_consumer('counted', 'worker');

SELECT verdict, more_bytes, shorter_retention, summary FROM stream_ring.advise('it''s busy', 600);

-- One second of 1,000 events and two of 100, so that the peak is far from the average.
DO $$
DECLARE
  events integer;
BEGIN
  FOREACH events IN ARRAY '{1000, 100, 100}'::integer[] LOOP
    PERFORM pg_sleep(1.01 - extract(epoch FROM clock_timestamp()) % 1);
    PERFORM stream_ring.publish_batch(s, array_fill(repeat('x', 240), ARRAY[events]))
    FROM unnest(ARRAY['it''s busy', 'counted']) s;
    COMMIT;
  END LOOP;
END
$$;

\pset expanded on
SELECT * FROM stream_ring.advise('it''s busy', outage_seconds => 600);
\pset expanded off

-- The margin, and the stream's own retention when no outage is given
SELECT needed_retention_seconds FROM stream_ring.advise('it''s busy', 600, margin => 0);
SELECT needed_retention_seconds FROM stream_ring.advise('it''s busy');

-- Either remedy runs as it is, and makes the bounds agree.
SELECT alert FROM stream_ring.alerts WHERE stream = 'it''s busy';
SELECT shorter_retention FROM stream_ring.advise('it''s busy', 600) \gexec
SELECT verdict FROM stream_ring.advise('it''s busy');
SELECT count(*) FROM stream_ring.alerts WHERE stream = 'it''s busy';
SELECT verdict FROM stream_ring.advise('it''s busy', 600);
SELECT more_bytes FROM stream_ring.advise('it''s busy', 600) \gexec
SELECT verdict, more_bytes IS NULL AND shorter_retention IS NULL FROM stream_ring.advise('it''s busy', 600);
SELECT count(*) FROM stream_ring.alerts WHERE stream = 'it''s busy';

-- Enough bytes but too short a retention
SELECT stream_ring.alter_stream('it''s busy', retention_seconds => 100);
SELECT more_bytes FROM stream_ring.advise('it''s busy', 600);

-- More than any stream can hold
SELECT more_bytes IS NULL, summary ~ 'No stream can be that large' FROM stream_ring.advise('it''s busy', 1e7);

-- A count bound, and a memory-only stream that would outgrow the pool
SELECT effective_retention_seconds, more_bytes FROM stream_ring.advise('counted');
SELECT summary ~ 'raise stream_ring.max_memory' FROM stream_ring.advise('counted', 1e6);

-- Capacity needs a drain rate.
SELECT capacity IS NULL FROM stream_ring.advise('counted');
SELECT count(*) FROM stream_ring.consume_text('counted', 'worker', 500, auto_ack => true);
SELECT count(*) FROM stream_ring.consume_text('counted', 'worker', 500, auto_ack => true);
SELECT abs(a.capacity / (2 * d.drain_rate) - 1) < 0.2,
       a.limit_backlog = format('SELECT stream_ring.alter_stream(''counted'', max_events => %s);', a.capacity)
FROM stream_ring.advise('counted') a, stream_ring.delivery_age d WHERE d.stream = 'counted';

-- Bad input and rights
SELECT stream_ring.advise('missing', 600);
SELECT stream_ring.advise(NULL, 600);
SELECT stream_ring.advise('counted', 0);
SELECT stream_ring.advise('counted', 600, -1);
CREATE ROLE regress_advised;
SET ROLE regress_advised;
SELECT verdict FROM stream_ring.advise('counted');
RESET ROLE;
GRANT SELECT ON streams.counted TO regress_advised;
SET ROLE regress_advised;
SELECT verdict FROM stream_ring.advise('counted');
RESET ROLE;

SELECT stream_ring.drop_stream('it''s busy'), stream_ring.drop_stream('counted');
DROP ROLE regress_advised;
