-- The views, and the descriptions that psql shows.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT relname, string_agg(attname || CASE WHEN atttypid = 'interval'::regtype THEN ' interval' ELSE '' END, ', ' ORDER BY attnum) AS columns
FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
WHERE relnamespace = 'stream_ring'::regnamespace
  AND relname = ANY ('{streams,consumers,leases,held_keys,depth,delivery_age,eviction_gaps,depth_history,memory}')
GROUP BY 1 ORDER BY 1 \g (format=unaligned)

SELECT create_stream('vw', 3600, 1048576, 100, compression => 'none');
CREATE TEMP VIEW held AS
SELECT first_seq, last_seq, events, bytes BETWEEN events * 100 AND events * 148 AS bytes, round(fill_ratio::numeric, 2) AS fill,
       oldest_age > '0' AS aged, backlog_events, backlog_bytes BETWEEN backlog_events * 100 AND bytes AS backlog_bytes, blocking_pid
FROM depth WHERE stream = 'vw';
TABLE held;

-- Backlog is the slowest consumer's lag.
SELECT create_consumer('vw', 'fast'), create_consumer('vw', 'slow');
CALL pg_temp.batches('vw', 4, 10, 100);
SELECT ack('vw', 'fast', 40), ack('vw', 'slow', 15);
TABLE held;
SELECT published_events, published_bytes BETWEEN 4000 AND 4400 AS bytes, published_batches, owner = current_user AS owner
FROM streams WHERE stream = 'vw';

-- Delivery age is that of the oldest unacknowledged event.
SELECT published_at AS oldest, clock_timestamp() AS before FROM streams.vw WHERE seq = 16 \gset
SELECT consumer, lag_events, delivery_age = '0' AS caught_up,
       delivery_age BETWEEN :'before'::timestamptz - :'oldest' AND clock_timestamp() - :'oldest' AS age_of_16,
       time_to_loss <= '1 hour' AS time_to_loss
FROM delivery_age WHERE stream = 'vw' ORDER BY 1;

-- Readers with their own positions share one row.
SELECT trim_stream('vw', 10);
SELECT count(*), sum(missed) FROM read('vw', 4, on_gap => 'skip');
SELECT consumer, delivery_age > '0' AS aged, lost_events FROM delivery_age WHERE stream = 'vw' AND consumer IS NULL;
SELECT consumer, first_seq, last_seq, events, reason FROM eviction_gaps WHERE stream = 'vw';

SELECT pool_bytes = pg_size_bytes(current_setting('stream_ring.max_memory')) AS pool, used_bytes BETWEEN 1 AND pool_bytes AS used
FROM memory;
DROP TABLE streams.vw;

-- Everything has a description.
SELECT count(*) > 50 AS found, array_agg(pg_describe_object(classid, objid, 0)) FILTER (WHERE description IS NULL) AS undescribed
FROM pg_depend d LEFT JOIN pg_description ON (classoid, objoid, pg_description.objsubid) = (classid, objid, 0)
WHERE refobjid = (SELECT oid FROM pg_extension WHERE extname = 'stream_ring') AND deptype = 'e' AND classid <> 'pg_type'::regclass;
SELECT name, boot_val, unit, context, length(short_desc) > 20 AS described
FROM pg_settings WHERE name ^@ 'stream_ring.' AND name !~ '[.](fault_|forget_boards)' ORDER BY 1;
