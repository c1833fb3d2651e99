-- Size, count and age, under drop_oldest.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('bound_disk', max_bytes => 65536, compression => 'none'),
       create_stream('bound_memory', max_bytes => 65536, durable => false),
       create_stream('bound_count', max_events => 10), create_stream('bound_frame', compression => 'none');
CREATE TEMP VIEW state AS
SELECT stream, pg_temp.held(stream), events, bytes <= max_bytes AS within, published_events AS published,
       evicted_by_age AS by_age, evicted_by_size AS by_size, binding_bound
FROM depth JOIN streams USING (stream) WHERE stream LIKE 'bound%' ORDER BY stream;

-- Whole batches go, oldest first.
CALL pg_temp.batches('bound_disk', 10, 10, 1000);
CALL pg_temp.batches('bound_memory', 10, 10, 1000);
CALL pg_temp.batches('bound_count', 4, 3);
TABLE state;

-- A transaction larger than the stream leaves its newest events.
SELECT pg_temp.fill('bound_disk', 5000, 1000), pg_temp.fill('bound_memory', 5000, 1000), pg_temp.fill('bound_count', 1005);
SELECT stream, held ~ ('^\d+-' || published || '$') AS newest, within, events > 0 AS holds_some, published, events + by_size AS accounted
FROM state WHERE published > 0;
SELECT pg_temp.fill('bound_disk', 1, 65536);

-- Framing.
SELECT pg_temp.fill('bound_frame', 1, 240);
SELECT bytes BETWEEN 240 AND 240 + 48 AS lone_event FROM depth WHERE stream = 'bound_frame';
TRUNCATE streams.bound_frame;
CALL pg_temp.batches('bound_frame', 50, 100, 240);
SELECT bytes BETWEEN 50 * 24000 AND 50 * 24576 AS batches FROM depth WHERE stream = 'bound_frame';
DROP TABLE streams.bound_count, streams.bound_frame;

-- An idle stream expires, every view agrees, and its memory comes back.
SELECT count(alter_stream(stream, max_bytes => 4194304)), count(create_consumer(stream, 'c', 'latest'))
FROM unnest('{bound_disk,bound_memory}'::text[]) stream;
SELECT pg_temp.fill('bound_disk', 1000, 1000), pg_temp.fill('bound_memory', 1000, 1000);
SELECT stream, resident_bytes > 1000000 AS resident FROM depth WHERE stream LIKE 'bound%' ORDER BY 1;
SELECT used_bytes AS used FROM memory \gset
SELECT count(alter_stream(stream, 0.5)) FROM unnest('{bound_disk,bound_memory}'::text[]) stream;
SELECT pg_sleep(0.5);
SELECT pg_temp.eventually(format('used_bytes < %s - 1900000 FROM memory', :used));
SELECT stream, held, events, published = by_age + by_size AS accounted FROM state;
SELECT count(*) FROM streams.bound_disk;
SELECT stream, bytes, fill_ratio, oldest_age, backlog_events, backlog_bytes FROM depth WHERE stream LIKE 'bound%' ORDER BY 1;
SELECT stream, lag_events, delivery_age = '0' AS caught_up, lost_events, first_seq, last_seq, reason
FROM delivery_age JOIN eviction_gaps USING (stream, consumer) WHERE stream LIKE 'bound%' ORDER BY 1;
SELECT wait('bound_disk', 5100, 0.01);

-- A longer retention revives nothing.
SELECT count(alter_stream(stream, 3600)), count(publish(stream, '1')) FROM unnest('{bound_disk,bound_memory}'::text[]) stream;
SELECT stream, seq, missed FROM state, read(stream, 5100, on_gap => 'skip');

-- Nor does it after another change in its transaction.
SELECT publish('bound_disk', '2'), alter_stream('bound_disk', 0.001);
SELECT pg_sleep(0.002), pg_temp.held('bound_disk');
SELECT trim_stream('bound_disk', 6101), alter_stream('bound_disk', 3600);
SELECT pg_temp.held('bound_disk');

DROP TABLE streams.bound_disk, streams.bound_memory;
