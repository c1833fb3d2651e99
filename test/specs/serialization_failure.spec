# A serialization failure comes inside COMMIT, but before the events are stored.
# It uses no number and no dedupe id, and leaves no lag and no loss.

setup
{
  -- Or the numbers would go on from those of the last permutation.
  DELETE FROM stream_ring._dropped_stream;
  SELECT stream_ring.create_stream('disk', dedupe_ids => 10),
              stream_ring.create_stream('memory', max_bytes => 65536, max_events => 100, durable => false, dedupe_ids => 10);
  CREATE VIEW names AS SELECT unnest(ARRAY['disk', 'memory']) AS stream;
  SELECT stream_ring.create_consumer(stream, 'c'), stream_ring.create_consumer(stream, 'shared', partitions => 2) FROM names;
  CREATE TABLE skew (n int);
  CREATE PROCEDURE send(id text) LANGUAGE sql AS $$SELECT stream_ring.publish(stream, '0', id, id) FROM names$$;
}
teardown { DROP PROCEDURE send; DROP VIEW names; DROP TABLE streams.disk, streams.memory, skew; }

session a
step a_write { BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO skew SELECT count(*) FROM skew; CALL send('a'); }
step a_commit { COMMIT; }

session b
step b_write { BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO skew SELECT count(*) FROM skew; CALL send('b'); }
step b_commit { COMMIT; }
step b_retry { CALL send('b'); }

session reader
step consume { SELECT stream, seq, key, missed FROM names, stream_ring.consume(stream, 'c', auto_ack => true); }
step wait { SELECT stream, stream_ring.wait(stream, 1, 0), stream_ring.wait_for(stream, 'c', 0) FROM names; }
step trim { SELECT FROM names, stream_ring.trim_stream(stream, 2); }
step views
{
  SELECT stream, consumer, events, lag_events, lost_events, blocking_pid,
         (SELECT sum(events) FROM stream_ring.eviction_gaps g WHERE (g.stream, g.consumer) = (a.stream, a.consumer)) AS in_gaps
  FROM names JOIN stream_ring.depth USING (stream) JOIN stream_ring.delivery_age a USING (stream) ORDER BY 1, 2;
}

permutation a_write b_write a_commit b_commit consume wait views b_retry views consume

# Nor do they count once the events around them are gone.
permutation a_write b_write a_commit b_commit b_retry trim views
