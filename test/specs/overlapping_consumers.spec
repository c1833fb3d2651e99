# Two copies of one worker overlap, and each event takes effect once.

setup
{
  -- Or the numbers would go on from those of the last permutation.
  DELETE FROM stream_ring._dropped_stream;
  SELECT stream_ring.create_stream('jobs');
  SELECT stream_ring.create_consumer('jobs', 'rollup'), stream_ring.create_consumer('jobs', 'shared', partitions => 2);
  SELECT stream_ring.publish_batch('jobs', '[1, 2, 3, 4]');
  CREATE TABLE counted (seq bigint);
  CREATE FUNCTION roll_up() RETURNS bigint[] LANGUAGE sql AS $$
    WITH done AS (INSERT INTO counted SELECT seq FROM stream_ring.consume('jobs', 'rollup', 2) RETURNING seq)
    SELECT seqs FROM (SELECT array_agg(seq), max(seq) FROM done) d (seqs, last), stream_ring.ack('jobs', 'rollup', last)
  $$;
  CREATE FUNCTION work() RETURNS bigint[] LANGUAGE sql AS $$
    WITH claimed AS (SELECT * FROM stream_ring.claim('jobs', 'shared')), done AS (INSERT INTO counted SELECT seq FROM claimed)
    SELECT seqs FROM (SELECT array_agg(seq), min(lease) FROM claimed) c (seqs, lease), stream_ring.ack_lease('jobs', 'shared', lease)
  $$;
}
teardown { DROP FUNCTION roll_up, work; DROP TABLE streams.jobs, counted; }

session a
step a_read_committed { BEGIN ISOLATION LEVEL READ COMMITTED; }
step a_repeatable_read { BEGIN ISOLATION LEVEL REPEATABLE READ; }
step a_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step a_roll_up { SELECT roll_up(); }
step a_claim { SELECT work(); }
step a_commit { COMMIT; }
step a_rollback { ROLLBACK; }

session b
step b_read_committed { BEGIN ISOLATION LEVEL READ COMMITTED; }
step b_repeatable_read { BEGIN ISOLATION LEVEL REPEATABLE READ; }
step b_serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step b_roll_up { SELECT roll_up(); }
step b_claim { SELECT work(); }
step b_commit { COMMIT; }
step b_seek { SELECT stream_ring.seek('jobs', 'rollup', start_at => 'latest'); }
step counted { SELECT array_agg(seq ORDER BY seq) FROM counted; }

# The second waits.  Where its snapshot is then stale, it fails and tries again.
permutation a_read_committed b_read_committed a_roll_up b_roll_up a_commit b_commit counted
permutation a_read_committed b_read_committed a_roll_up b_roll_up a_rollback b_commit counted
permutation a_repeatable_read b_repeatable_read a_roll_up b_roll_up a_commit b_commit b_roll_up counted
permutation a_repeatable_read b_repeatable_read a_roll_up b_roll_up a_rollback b_commit counted
permutation a_serializable b_serializable a_roll_up b_roll_up a_commit b_commit b_roll_up counted
permutation b_repeatable_read counted a_roll_up b_roll_up b_commit counted
permutation a_read_committed a_roll_up b_seek a_commit a_roll_up counted

# Workers of a shared consumer do not wait for each other.  A claim takes half of what is left.
permutation a_read_committed b_read_committed a_claim b_claim b_claim b_claim a_commit b_commit counted
permutation a_read_committed a_claim b_claim b_claim a_rollback b_claim b_claim counted
permutation a_repeatable_read b_repeatable_read a_claim b_claim b_claim a_commit b_commit counted
permutation a_serializable b_serializable a_claim b_claim b_claim a_commit b_commit counted
permutation b_repeatable_read counted a_claim b_claim b_claim b_commit counted
