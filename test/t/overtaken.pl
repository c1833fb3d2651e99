# Reads, scans, claims and vacuum that other sessions overtake halfway.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my ($main, $slow, $other) = map { session($node) } 1 .. 3;

# Leaves $slow at the fault point, until resume.
sub hold_at
{
	my ($point, $sql) = @_;
	$main->query('SELECT pg_advisory_lock(0)');
	$slow->query("SET stream_ring.fault_point = '$point';"
		  . "SET stream_ring.fault_action = 'hold'; SET stream_ring.fault_countdown = 1");
	$slow->start($sql);
	$slow->await_blocked('Lock');
	return;
}

sub resume
{
	$main->query('SELECT pg_advisory_unlock(0)');
	return $slow->result;
}

# Each event is a batch of its own, and its payload starts with its number.
$main->query(
	q{CREATE PROCEDURE fill(stream text, events int) LANGUAGE plpgsql AS $$
	BEGIN
	  FOR i IN 1..events LOOP
	    PERFORM publish(stream, rpad((last_seq(stream) + 1)::text, 10000));
	    COMMIT;
	  END LOOP;
	END $$});

for my $durable (qw(true false))
{
	my $name = "lapped_$durable";
	$main->query("SELECT create_stream('$name', max_bytes => 100000, durable => $durable, compression => 'none'); CALL fill('$name', 9)");

	# The second row waits for the lock, in the middle of one call.
	$main->query('SELECT pg_advisory_lock(0)');
	$slow->start("SELECT array_agg(seq) FILTER (WHERE seq < 10), count(*) + sum(missed) = max(seq),"
		  . ' bool_and(payload::text::bigint = seq)'
		  . " FROM read('$name', 0, on_gap => 'skip') WHERE seq <> 2 OR pg_advisory_xact_lock_shared(0) IS NOT NULL");
	$slow->await_blocked('Lock');
	$main->query("CALL fill('$name', 60)");
	is(resume(), '{1,2}|t|t', "$name: a read that is lapped returns whole events, and hides no loss");
	is($main->query("SELECT seq - missed FROM read('$name', 2, 1, on_gap => 'skip')"), 3, "$name: the next accounts for the rest");

	$slow->query("BEGIN; DECLARE c CURSOR FOR SELECT seq FROM streams.$name; FETCH 1 FROM c");
	$main->query("CALL fill('$name', 60)");
	$slow->sqlstate('FETCH ALL FROM c');
	like($slow->stderr, qr/were evicted while it was being scanned/, "$name: a scan that is lapped says so");
	$slow->query('COMMIT');
}

# An UPDATE that must recheck its row fetches the joined event again.
$main->query("SELECT create_stream('joined'); SELECT publish_batch('joined', '[10, 20, 30]');"
	  . 'CREATE TABLE totals AS SELECT 2 AS seq, 0 AS total');
$main->query('BEGIN; UPDATE totals SET total = 1');
$slow->start('UPDATE totals t SET total = total + e.payload::text::int FROM streams.joined e WHERE e.seq = t.seq RETURNING total');
$slow->await_blocked('Lock');
$main->query('COMMIT');
is($slow->result, 21, 'a rechecked join sees the same event');
is( $main->query(
		'SELECT count(*) FROM streams.joined WHERE published_at >= current_date - 1 AND published_at < localtimestamp'),
	3,
	'a date or a local time bounds a scan');

# Eviction takes events that a claim has read, before its lease is stored.
# The stream's name is forgotten each time, so that its numbers start at 1 again.
for my $case ([ 2, 'some' ], [ 5, 'all' ])
{
	my ($through, $how_many) = @{$case};
	$main->query("SELECT drop_stream('work', true); DELETE FROM _dropped_stream; SELECT create_stream('work');"
		  . "SELECT create_consumer('work', 'pool', on_gap => 'skip', partitions => 1);"
		  . "SELECT publish_batch('work', '[1, 2, 3, 4, 5, 6]')");
	hold_at('lease_store', "SELECT array_agg(seq), sum(missed) FROM claim('work', 'pool', 5)");
	$main->query("SELECT trim_stream('work', $through); TABLE depth");
	$other->start("SELECT count(*) FROM claim('work', 'pool')");
	$other->await_blocked('Lock');
	is(resume(), '{1,2,3,4,5}|0', "a claim delivers what it has read, though $how_many of it is evicted");
	is($other->result . '|' . $main->query("SELECT lost_events FROM delivery_age WHERE consumer = 'pool'"),
		'0|0', 'and a rival that met the gap meanwhile counts none of it lost');
}

$main->query("SELECT create_consumer('work', 'strict', partitions => 2); SELECT trim_stream('work', 6)");
is($main->query("SELECT wait_for('work', 'strict', 0)"), 't', 'a gap that a claim would raise ends a wait');

# A rival for a dedupe id waits for the commit in flight, and so does vacuum's horizon.
for my $fate (qw(commit cancel))
{
	$main->query("SELECT drop_stream('ids', true); SELECT create_stream('ids', dedupe_ids => 10)");
	hold_at('before_commit', "SELECT publish('ids', '1', dedupe_id => 'a')");
	$other->start("SELECT publish('ids', '2', dedupe_id => 'a')");
	$other->await_blocked('Lock');
	$main->query('VACUUM FREEZE streams.ids');
	is( $main->query(
			"SELECT age(relfrozenxid) >= age(backend_xid) FROM pg_class, pg_stat_activity WHERE relname = 'ids' AND pid = "
			  . $slow->pid),
		't',
		"$fate: vacuum keeps the id of a commit in flight");
	$main->query($fate eq 'commit' ? 'SELECT' : 'SELECT pg_cancel_backend(' . $slow->pid . ')');
	$slow->finish if $fate eq 'cancel';
	$fate eq 'commit' ? resume() : $main->query('SELECT pg_advisory_unlock(0)');
	$other->result;
	is($main->query("SELECT array_agg(payload) FROM read('ids')"), $fate eq 'commit' ? '{1}' : '{2}', "$fate: one of the two is stored");
}

done_testing();
