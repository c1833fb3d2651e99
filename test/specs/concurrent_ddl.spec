# Changing a stream that others are using.

setup
{
  -- Or the numbers would go on from those of the last permutation.
  DELETE FROM stream_ring._dropped_stream;
  SELECT stream_ring.create_stream('jobs');
  SELECT stream_ring.create_consumer('jobs', 'c'), stream_ring.publish_batch('jobs', '[1, 2]');
}
teardown { DROP TABLE IF EXISTS streams.jobs; }

session owner
step begin { BEGIN; }
step resize { SELECT FROM stream_ring.alter_stream('jobs', max_bytes => 65536); }
step trim { SELECT FROM stream_ring.trim_stream('jobs', 1); }
step drop { SELECT FROM stream_ring.drop_stream('jobs'); }
step create { SELECT FROM stream_ring.create_stream('jobs', if_not_exists => true); }
step add_consumer { SELECT FROM stream_ring.create_consumer('jobs', 'new'); }
step commit { COMMIT; }
step rollback { ROLLBACK; }

session user
step user_begin { BEGIN; }
step publish { SELECT FROM stream_ring.publish('jobs', '0'); }
step read { SELECT array_agg(seq) FROM stream_ring.read('jobs'); }
step user_create { SELECT FROM stream_ring.create_stream('jobs', if_not_exists => true); }
step user_add_consumer { SELECT FROM stream_ring.create_consumer('jobs', 'new', if_not_exists => true); }
step user_commit { COMMIT; }

# A resize waits for nobody, and nobody waits for it.
permutation user_begin publish resize user_commit read
permutation user_begin publish drop user_commit read
permutation begin resize publish commit read
permutation begin resize publish rollback read
permutation begin drop publish commit
permutation begin drop publish rollback read
permutation read begin drop create publish commit read

# A trim shows when it commits, and holds nobody up.
permutation begin trim publish read commit read
permutation begin trim publish read rollback read

# Workers that start together.
permutation drop begin create user_create commit
permutation begin add_consumer user_add_consumer commit
