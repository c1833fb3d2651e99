# Transactions held or failed inside COMMIT, after their batches are written,
# and sessions that sleep in a wait while their stream changes.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my ($main, $slow, $other) = map { session($node) } 1 .. 3;

sub arm
{
	my ($action, $point) = @_;
	$point //= 'before_commit';
	$slow->query("SET stream_ring.fault_point = '$point';"
		  . "SET stream_ring.fault_action = '$action'; SET stream_ring.fault_countdown = 1");
	return;
}

# Leaves $slow inside the COMMIT of these statements.
sub stall
{
	my ($sql) = @_;
	$main->query('SELECT pg_advisory_lock(0)');
	arm('hold');
	$slow->start("BEGIN; $sql; COMMIT");
	$slow->await_blocked('Lock');
	return;
}

# Ends the stalled COMMIT in the given way.
sub release
{
	my ($fate) = @_;
	if ($fate ne 'commit')
	{
		$main->query("SELECT pg_${fate}_backend(" . $slow->pid . ')');
		$slow->finish;
		$slow = session($node) if $fate eq 'terminate';
	}
	$main->query('SELECT pg_advisory_unlock(0)');
	$slow->result if $fate eq 'commit';
	return;
}

sub new_stream
{
	my ($options) = @_;

	# The name is forgotten, so that the numbers start at 1 again.
	$main->query("SELECT drop_stream('s', true); DELETE FROM _dropped_stream;"
		  . "SELECT create_stream('s', max_bytes => 1048576, $options), create_consumer('s', 'c')");
	return;
}

sub keys_in
{
	my ($source) = @_;
	return $main->query("SELECT string_agg(key, '' ORDER BY seq) FROM $source");
}

sub lag_and_loss
{
	return $main->query("SELECT lag_events, lost_events FROM delivery_age WHERE consumer = 'c'");
}

sub fail_often
{
	for (1 .. 100)
	{
		$main->query("SELECT publish_batch('s', '[1, 2, 3]')");
		arm('error');
		$slow->sqlstate("SELECT publish('s', '0')");
	}
	return;
}

# Has the shared consumer do so many events.  Returns how many it was told it missed.
sub work
{
	my ($events) = @_;
	my ($missed, $lease) = split /\|/, $main->query("SELECT sum(missed), max(lease) FROM claim('s', 'w', $events)");
	$main->query("SELECT ack_lease('s', 'w', $lease)");
	return $missed;
}

sub lose_ten
{
	$main->query("SELECT publish('s', '0') FROM generate_series(1, 11)");
	$main->query("SELECT trim_stream('s', last_seq('s') - 1)");
	return;
}

sub start_waiting
{
	my ($call) = @_;
	$other->start("SELECT $call");
	$other->await_blocked('Extension');
	return;
}

for my $durable (qw(true false))
{
	for my $fate (qw(commit cancel terminate))
	{
		my $case = "durable $durable, $fate";
		my $commits = $fate eq 'commit';

		new_stream("durable => $durable");
		$main->query("SELECT publish('s', '0', 'a')");
		stall("SELECT publish('s', '0', 'b')");
		$main->query("SELECT publish('s', '0', 'c')");
		is(keys_in("read('s')"), 'a', "$case: read stops at the batch in flight");
		is(keys_in("consume('s', 'c', auto_ack => true)"), 'a', "$case: so does consume");
		is(keys_in('streams.s'), 'a', "$case: and a scan that shows numbers");
		is($main->query("SELECT string_agg(key, '') FROM streams.s"), 'ac', "$case: any other scan skips it");
		is($main->query('SELECT blocking_pid FROM depth'), $slow->pid, "$case: depth names it");
		start_waiting("wait('s', 1, 600)");
		release($fate);
		is($other->result, 't', "$case: its end wakes a waiter");
		is(lag_and_loss(), $commits ? '2|0' : '1|0', "$case: lag and loss");
		is(keys_in("consume('s', 'c')"), $commits ? 'bc' : 'c', "$case: the rest follows");
		is($main->query('SELECT blocking_pid FROM depth'), '', "$case: nothing blocks");

		new_stream("durable => $durable, dedupe_ids => 10");
		stall("SELECT publish('s', '0', 'a', 'id')");
		$other->start("SELECT publish('s', '0', 'b', 'id')");
		$other->await_blocked('Lock');
		release($fate);
		$other->result;
		is(keys_in("read('s', 0)"), $commits ? 'a' : 'b', "$case: an id in flight is kept once");

		new_stream("durable => $durable, dedupe_ids => 10");
		stall("SELECT publish('s', '0', 'a', 'id')");
		$other->query("BEGIN; SELECT publish('s', '0', 'b', 'id')");
		release($fate);
		$main->query("SELECT publish('s', '0', 'c', 'later')");
		$other->query("SELECT publish('s', '0', 'd', 'last'); COMMIT");
		is(keys_in("read('s', 0)"), $commits ? 'acd' : 'cbd', "$case: so is one that was in flight at the call");

		# Others lap the batch while it is in flight.
		new_stream("durable => $durable, max_events => 1");
		stall("SELECT publish('s', '0', 'a')");
		$main->query("SELECT publish('s', '0', '$_')") for qw(b c);
		release($fate);
		is( $main->query("SELECT key, missed FROM read('s', 0, on_gap => 'skip')"),
			$commits ? 'c|2' : 'c|1',
			"$case: an evicted batch is missed only if it commits");

		new_stream("durable => $durable, max_events => 1, on_full => 'reject'");
		stall("SELECT publish('s', '0', 'a')");
		is($main->sqlstate("SELECT publish('s', '0', 'b')"), 'SR003', "$case: it takes up room");
		release($fate);
		is( $main->sqlstate("SELECT publish('s', '0', 'b')"),
			$commits ? 'SR003' : '00000',
			"$case: and keeps it only if it commits");
	}

	new_stream("durable => $durable, dedupe_ids => 10");
	arm('error', 'append');
	is( $slow->sqlstate("SELECT publish('s', '0', 'a', 'id')")
		  . $main->query("SELECT publish('s', '0', 'b', 'id')")
		  . keys_in("read('s', 0)"),
		'XX000b',
		"durable $durable: a commit that fails before its batch is written leaves its ids free");

	# Repeats that come up only at commit take no room, and are no loss.
	for my $case ([ 'reject', '[1, 4, 2]', 4, '4|0|2' ], [ 'reject', '[1, 2]', 3, '3|0|2' ],
		[ 'drop_newest', '[4, 1, 5, 2]', 4, '4|1|2' ])
	{
		my ($policy, $events, $limit, $counts) = @{$case};
		new_stream("durable => $durable, dedupe_ids => 10, max_events => $limit, on_full => '$policy'");
		$other->query("BEGIN; SELECT publish_batch('s', '$events', dedupe_ids => '$events')");
		$main->query("SELECT publish_batch('s', '[1, 2, 3]', dedupe_ids => '[1, 2, 3]')");
		is( $other->sqlstate('COMMIT') . ' '
			  . $main->query('SELECT events, dropped_events, duplicate_events FROM streams JOIN depth USING (stream)'),
			"00000 $counts",
			"durable $durable: $events races under $policy");
	}

	# More ids fail than the window has room to spare.
	new_stream("durable => $durable, dedupe_ids => 1000");
	my $ids = "SELECT publish_batch('s', array_agg(to_json(n)), dedupe_ids => array_agg(n)) FROM generate_series";
	$main->query("$ids(1, 1000) n");
	for (1 .. 5)
	{
		arm('error');
		$slow->sqlstate("$ids(1001, 1800) n");
	}
	is($main->query("$ids(1, 1000) n; $ids(1001, 1800) n; $ids(801, 1800) n"),
		"0\n800\n0", "durable $durable: failed commits, tried again and again, push out no id");

	# The events that stay are joined across the reads of a temporary file.
	new_stream("durable => $durable, dedupe_ids => 10000");
	my $some = "SELECT count(publish('s', to_json(repeat(md5(n::text), n % 13)), n, n)) FROM generate_series";
	$other->query("BEGIN; SET LOCAL work_mem = '64kB'; $some(1, 3000) n");
	$main->query("$some(3, 3000, 3) n");
	$other->query('COMMIT');
	is( $main->query(
			"SELECT count(*), count(DISTINCT key), bool_and(payload #>> '{}' = repeat(md5(key), key::int % 13)) FROM streams.s"),
		'3000|3000|t',
		"durable $durable: repeats found at commit leave a spilled transaction's other events whole");

	new_stream("durable => $durable");
	$main->query("SELECT drop_stream('t', true), create_stream('t')");
	arm('error');
	is( $slow->sqlstate(
			"SELECT count(publish(s, '0', 'a')) FROM unnest('{s,t}'::text[]) s, generate_series(1, 20000)"),
		'XX000',
		"durable $durable: a commit of many batches to two streams fails");
	$slow->query("SELECT publish('s', '0', 'b'), publish('t', '0', 'b')");
	is(keys_in("read('$_', 0)"), 'b', "durable $durable: and leaves no event or gap in $_") for qw(s t);
	is(lag_and_loss(), '1|0', "durable $durable: nor lag or loss");
	$main->query("SELECT drop_stream('t')");

	for my $change ("alter_stream('s', 0.001), pg_sleep(0.002)", "alter_stream('s', max_events => 1)",
		"trim_stream('s', 2)")
	{
		new_stream("durable => $durable");
		$main->query("SELECT publish('s', '0', '$_')") for qw(a b c);
		arm('error');
		is( $slow->sqlstate("SELECT $change, publish('s', '0', 'd')") . ' ' . keys_in("read('s')"),
			'XX000 abc',
			"durable $durable: $change evicts nothing if its commit fails");
	}

	# More failed commits than the stream has ranges to remember them by.
	new_stream("durable => $durable");
	fail_often();
	is($main->query("SELECT count(*), sum(missed) FROM read('s', 0)"),
		'300|0', "durable $durable: many failed commits raise no gap");
	is(lag_and_loss(), '300|0', "durable $durable: and no loss");
	$main->query("SELECT trim_stream('s', 40)");
	$main->query("SELECT ack('s', 'c', 60)");
	like(lag_and_loss(), qr/\|(3\d|40)$/, "durable $durable: nor do they hide any of 30 lost events");

	for my $change ("alter_stream('s', max_bytes => 65536)", "trim_stream('s', 0)")
	{
		new_stream("durable => $durable");
		start_waiting("wait_for('s', 'c', 600)");
		$main->query("SELECT $change");
		ok($other->is_running, "durable $durable: $change passes a waiter");
		$main->query("SELECT publish('s', '0')");
		is($other->result, 't', "durable $durable: which the next event wakes");
	}

	for my $call ("wait('s', 0, 600)", "wait_any('{s}', '{0}', 600)", "wait_for('s', 'c', 600)")
	{
		new_stream("durable => $durable");
		start_waiting($call);
		$main->query("SELECT drop_stream('s')");
		is($other->finish, '42P01', "durable $durable: dropping the stream ends $call");
	}
}

# A shared consumer finds its loss by counting, so a mistake in one count would
# carry over to the next.
my $shared = "SELECT create_consumer('s', 'w', on_gap => 'skip', partitions => 1)";
new_stream('durable => true');
$main->query($shared);
fail_often();
$main->query("SELECT trim_stream('s', 160)");
is(work(1), 120, 'a loss that ends among merged failures is exact');
work(1000);
lose_ten();
cmp_ok(work(1), '>=', 10, 'and the next is not understated');
lose_ten();
is(work(1), 10, 'and the one after is exact');
is( $main->query(
		"SELECT sum(events) = (SELECT lost_events FROM delivery_age WHERE consumer = 'w') FROM eviction_gaps WHERE consumer = 'w'"),
	't', 'its gaps add up to its loss');

new_stream('max_events => 1');
$main->query($shared);
stall("SELECT publish('s', '0')");
$main->query("SELECT publish('s', '0')");
is(work(1), 1, 'an event that is evicted in flight is reported');
release('cancel');
$main->query("SELECT alter_stream('s', max_events => 1000); SELECT publish('s', '0')");
work(1);
arm('error');
$slow->sqlstate("SELECT publish('s', '0')");
fail_often();
work(1000);
lose_ten();
cmp_ok(work(1), '>=', 10, 'and is no credit once its commit has failed, even after many more');

new_stream('durable => false, dedupe_ids => 10');
my $next_xid = 'SELECT pg_snapshot_xmax(pg_current_snapshot())';
my $before = $main->query($next_xid);
$main->query("SELECT publish('s', '0', 'a', $_)") for 1 .. 100;
like($main->query($next_xid) - $before, qr/^1[0-4]\d$/, 'memory-only publishers with dedupe ids take one transaction id each');

new_stream('durable => true');
$main->query("SELECT publish('s', '0')");
$main->query("SELECT ack('s', 'c', 1)");
start_waiting("wait_for('s', 'c', 600)");
$main->query("SELECT seek('s', 'c', 0)");
is($other->result, 't', 'a seek back wakes the consumer');

$main->query("SELECT create_consumer('s', 'w', partitions => 1)");
$slow->query("BEGIN; SELECT claim('s', 'w')");
start_waiting("wait_for('s', 'w', 600)");
$slow->query('ROLLBACK');
is($other->result, 't', 'a claim that rolls back wakes another worker');

my $lease = $main->query("SELECT lease FROM claim('s', 'w', 1, 600)");
start_waiting("wait_for('s', 'w', 600)");
$main->query("SELECT nack('s', 'w', $lease)");
is($other->result, 't', 'so does a nack');

$main->query("SELECT ack('s', 'c', 1)");
start_waiting("wait_for('s', 'c', 600)");
$main->query("SELECT drop_consumer('s', 'c')");
is($other->finish, '42704', 'dropping the consumer ends its wait');

done_testing();
