# Of two transactions with one id, the first to commit keeps it.

setup
{
  -- Or the numbers would go on from those of the last permutation.
  DELETE FROM stream_ring._dropped_stream;
  SELECT stream_ring.create_stream('disk', dedupe_ids => 10),
              stream_ring.create_stream('memory', max_bytes => 65536, durable => false, dedupe_ids => 10);
  CREATE PROCEDURE send(payload text, VARIADIC ids text[]) LANGUAGE sql AS
    $$SELECT stream_ring.publish(s, payload, id, id) FROM unnest(ARRAY['disk', 'memory']) s, unnest(ids) id$$;
}
teardown { DROP PROCEDURE send; DROP TABLE streams.disk, streams.memory; }

session a
step a_publish { BEGIN; CALL send('"a"', 'x', 'y'); }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

session b
step b_snapshot { BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT; }
step b_begin { BEGIN; }
step b_publish { CALL send('"b"', 'y', 'z', 'x'); }
step b_commit { COMMIT; }
step contents
{
  SELECT stream, duplicate_events, ARRAY(SELECT concat_ws(' ', seq, key, payload #>> ARRAY[]::text[]) FROM stream_ring.read(stream, 0)) AS events
  FROM stream_ring.streams WHERE stream IN ('disk', 'memory') ORDER BY 1;
}

permutation a_publish b_begin b_publish a_commit b_commit contents
permutation a_publish b_begin b_publish b_commit a_commit contents
permutation a_publish b_begin b_publish a_rollback b_commit contents
permutation b_snapshot a_publish a_commit b_publish b_commit contents
