# Under reject, room comes only from what has committed, and is kept for what may.

setup
{
  -- Or the numbers would go on from those of the last permutation.
  DELETE FROM stream_ring._dropped_stream;
  SELECT stream_ring.create_stream('jobs', max_events => 2, on_full => 'reject');
  SELECT stream_ring.create_consumer('jobs', 'c'), stream_ring.publish_batch('jobs', '[1, 2]');
}
teardown { DROP TABLE streams.jobs; }

session consumer
step begin { BEGIN; }
step ack { SELECT FROM stream_ring.ack('jobs', 'c', 2); }
step create { SELECT FROM stream_ring.create_consumer('jobs', 'new'); }
step rewind { SELECT FROM stream_ring.seek('jobs', 'c', start_at => 'earliest'); }
step create_latest { SELECT FROM stream_ring.create_consumer('jobs', 'new', 'latest'); }
step seek_latest { SELECT FROM stream_ring.seek('jobs', 'c', start_at => 'latest'); }
step drop_new { SELECT FROM stream_ring.drop_consumer('jobs', 'new'); }
step commit { COMMIT; }
step rollback { ROLLBACK; }
step state
{
  SELECT consumer, first_seq, last_seq, lag_events, lost_events
  FROM stream_ring.depth JOIN stream_ring.delivery_age USING (stream) WHERE stream = 'jobs' ORDER BY 1;
}

session a
step a_begin { BEGIN; }
step a_publish { SELECT stream_ring.publish_batch('jobs', '[0, 0]'); }
step a_commit { COMMIT; }

session b
step b_publish { SELECT stream_ring.publish_batch('jobs', '[0, 0]'); }

permutation begin ack a_publish rollback a_publish state
permutation begin ack a_publish commit a_publish state
permutation ack create begin drop_new a_publish commit a_publish state

# A consumer that is being created or moved back already holds its events.
permutation ack begin create a_publish commit state
permutation ack begin create a_publish rollback a_publish state
permutation ack begin rewind a_publish commit state
permutation ack begin rewind a_publish rollback a_publish state

# It holds none that lie before its destination.
permutation ack begin create_latest a_publish commit state
permutation ack begin seek_latest a_publish commit state

# The room goes between the call and the commit.
permutation ack a_begin a_publish b_publish a_commit state
permutation ack a_begin a_publish rewind a_commit state
