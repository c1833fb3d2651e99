# Events are numbered at commit, so none lands behind a reader.

setup
{
  -- Or the numbers would go on from those of the last permutation.
  DELETE FROM stream_ring._dropped_stream;
  SELECT stream_ring.create_stream('disk'), stream_ring.create_stream('memory', max_bytes => 65536, durable => false);
  SELECT stream_ring.create_consumer(s, 'c') FROM unnest(ARRAY['disk', 'memory']) s;
  CREATE TABLE counter AS SELECT 0 AS n;
  CREATE PROCEDURE send(payload text) LANGUAGE sql AS
    $$SELECT stream_ring.publish(s, payload) FROM unnest(ARRAY['disk', 'memory']) s$$;
}
teardown { DROP PROCEDURE send; DROP TABLE streams.disk, streams.memory, counter; }

session a
step a_begin { BEGIN; }
step a_publish { CALL send('"a"'); }
step a_update { DO $$DECLARE v int; BEGIN UPDATE counter SET n = n + 1 RETURNING n INTO v; CALL send(v::text); END$$; }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

session b
step b_begin { BEGIN; }
step b_publish { CALL send('"b"'); }
step b_update { DO $$DECLARE v int; BEGIN UPDATE counter SET n = n + 1 RETURNING n INTO v; CALL send(v::text); END$$; }
step b_commit { COMMIT; }

session reader
step consume
{
  SELECT s, seq, payload, missed FROM unnest(ARRAY['disk', 'memory']) s, stream_ring.consume(s, 'c', auto_ack => true);
}

# A late commit, and a late rollback.
permutation a_begin a_publish b_publish consume a_commit consume consume
permutation a_begin a_publish b_publish consume a_rollback b_publish consume

# b publishes first, but changes the row second.
permutation b_begin b_publish a_begin a_update b_update a_commit b_commit consume
