# Transactions that publish, capture and acknowledge, and are then prepared.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node(
	'main',
	allows_streaming => 'logical',
	conf             => [
		"search_path = 'public, stream_ring'", 'max_prepared_transactions = 4',
		'max_locks_per_transaction = 10', 'wal_retrieve_retry_interval = 50ms',
		'stream_ring.sample_seconds = 3600'
	]);
my ($db, $other, $waiter) = map { session($node) } 1 .. 3;
my $forever = $PostgreSQL::Test::Utils::timeout_default * 2;

sub create
{
	my ($stream, @options) = @_;
	return $db->query(
		"SELECT create_stream('$stream', " . join(', ', 'two_phase => true', @options) . "), create_consumer('$stream', 'c')");
}

sub post
{
	my ($stream, @payloads) = @_;
	return "SELECT FROM publish_batch('$stream', '[" . join(',', @payloads) . "]')";
}

sub prepare
{
	my ($gid, $sql) = @_;
	return $other->query("BEGIN; $sql; PREPARE TRANSACTION '$gid'");
}

# Each payload, with the count of any events that were missed before it.
sub events
{
	my ($stream, $session) = @_;
	return ($session // $db)->query(
		"SELECT string_agg(concat('(' || nullif(missed, 0) || ')', payload), ' ') FROM read('$stream', 0, 10000, on_gap => 'skip')");
}

# Runs a wait that has no end of its own, and returns its result.
sub woken_by
{
	my ($wait, $outcome, $session) = @_;
	$waiter->start("SELECT $wait");
	$waiter->await_blocked('Extension');
	($session // $db)->query($outcome);
	return $waiter->result;
}

note 'the choice';
$db->query("SELECT create_stream('closed'), create_stream('tiny', max_events => 1, two_phase => true); " . post('tiny', 1));
is($db->sqlstate('BEGIN; ' . post('tiny', 2) . '; ' . post('closed', 1) . "; PREPARE TRANSACTION 'p'"), '0A000', 'a stream refuses by default');
my ($hint) = $db->stderr =~ /HINT: .* run (.*)\./;
is(events('tiny'), '1', 'before any other stream has evicted for the transaction');
$db->query("SELECT $hint");
prepare('p', post('closed', 1));
$db->query("SELECT alter_stream('closed', reset => '{two_phase}')");
is(woken_by("wait('closed', 0, $forever)", "COMMIT PREPARED 'p'"), 't', 'the hint allows it, and turning that off strands nobody');
is($db->sqlstate("BEGIN; SELECT $_; PREPARE TRANSACTION 'p'"), '0A000', "$_ cannot be prepared")
  for "alter_stream('tiny', max_events => 2)", "erase('tiny', 'k')", "drop_stream('tiny')";

note 'order and outcomes';
create('s', 'max_delivery_seconds => 0.001');
$db->query(post('s', 1));
prepare("it''s", post('s', 2, 3));
prepare('undone', post('s', 4));
$db->query(post('s', 5));
is(events('s'), '1', 'readers stop at a prepared transaction');
is($db->query("SELECT last_seq, blocking_pid, blocking_gid FROM depth WHERE stream = 's'"), "1||it's", 'depth names it');
my ($commit, $rollback) = $db->query("SELECT hint FROM alerts WHERE stream = 's' AND alert = 'prepared'") =~ / run (.*) or (.*)\./;
is($rollback, "ROLLBACK PREPARED 'it''s'", 'an alert gives the commands that end it');
is(woken_by("wait('s', 1, $forever)", $commit), 't', 'a commit in another session wakes a waiter');
is(events('s') . '|' . $other->query("SELECT last_published_seq('s')"), '1 2 3|3', 'and its own session learns its numbers');
is(woken_by("wait('s', 3, $forever)", "ROLLBACK PREPARED 'undone'"), 't', 'so does a rollback');
is(events('s'), '1 2 3 5', 'which is no loss');
is($db->query("SELECT count(*) FROM alerts WHERE alert = 'prepared'"), 0, 'the alert clears');

create('many');
for my $n (1 .. 100)
{
	prepare('p', post('many', 0, 0));
	$db->query(post('many', $n));
	$db->query("ROLLBACK PREPARED 'p'");
}
is(events('many'), join(' ', 1 .. 100), 'nor are a hundred');
is($db->query("SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'many' AND consumer = 'c'"), '100|0', 'for a consumer either');

create('once', 'dedupe_ids => 10');
for my $outcome (qw(ROLLBACK COMMIT))
{
	prepare('p', "SELECT publish('once', '1', dedupe_id => '$outcome')");
	$waiter->start("SELECT publish('once', '2', dedupe_id => '$outcome')");
	$waiter->await_blocked('Lock');
	$db->query("$outcome PREPARED 'p'");
	$waiter->result;
}
is(events('once'), '2 1', 'a repeated id waits for the outcome');
prepare('p', "SELECT publish('once', '3', dedupe_id => 3)");
is($db->sqlstate("BEGIN; SET LOCAL deadlock_timeout = 10; SELECT publish('once', '4', dedupe_id => 3); PREPARE TRANSACTION 'q'"),
	'40P01', 'but not for long at PREPARE, where the two may be parts of one');
$db->query("ROLLBACK PREPARED 'p'");

note 'bounds';
create('oldest', 'max_events => 3');
prepare('p', post('oldest', 1));
$db->query(post('oldest', $_)) for 2 .. 4;
is(events('oldest'), '(1)2 3 4', 'drop_oldest evicts prepared events, which then count as lost');
$db->query("ROLLBACK PREPARED 'p'");
is(events('oldest'), '2 3 4', 'until they are rolled back');

create('newest', 'max_events => 1', "on_full => 'drop_newest'");
$db->query(post('newest', 1));
my $lost = "SELECT lost_events FROM delivery_age WHERE stream = 'newest' AND consumer = 'c'";
for my $case ([ ROLLBACK => 0 ], [ COMMIT => 2 ])
{
	prepare('p', post('newest', 2, 3));
	is($db->query($lost), 0, 'what a prepared transaction has dropped is no loss yet');
	$db->query("$case->[0] PREPARED 'p'");
	is($db->query($lost), $case->[1], "after $case->[0] the loss is $case->[1]");
}

create('kept', 'max_events => 4', "on_full => 'reject'");
$db->query(post('kept', 1));
prepare('p', post('kept', 2, 3));
$db->query(post('kept', 4));
is($db->sqlstate(post('kept', 5)), 'SR003', 'prepared events take room under reject');
like($db->stderr, qr/waiting for transaction/, 'and the error names the cause');
$db->query("ROLLBACK PREPARED 'p'");
$db->query(post('kept', 5, 6));
is(events('kept'), '1 4 5 6', 'a rollback gives it back, and costs no event');

note 'consumers';
prepare('p', "SELECT FROM consume('kept', 'c', auto_ack => true)");
is($db->sqlstate(post('kept', 7)), 'SR003', 'a prepared acknowledgement makes no room');
$db->query("COMMIT PREPARED 'p'");
is($db->sqlstate(post('kept', 7)), '00000', 'its commit does, at once');

$db->query("SELECT create_stream('jobs'), create_consumer('jobs', 'w', partitions => 1); SELECT publish_batch('jobs', '[1, 2]', keys => '{k,k}')");
for my $case ([ ROLLBACK => 1 ], [ COMMIT => 2 ])
{
	prepare('p', "SELECT ack_lease('jobs', 'w', lease) FROM claim('jobs', 'w', 1)");
	is(woken_by("wait_for('jobs', 'w', $forever)", "$case->[0] PREPARED 'p'"), 't', "the $case->[0] of a worker wakes the next");
	is($db->query("BEGIN; SELECT payload FROM claim('jobs', 'w', 1); ROLLBACK"), $case->[1], 'which gets the right event');
}

$db->query(
	"CREATE TABLE handled (n int); CREATE FUNCTION handle(event[]) RETURNS void LANGUAGE sql AS 'INSERT INTO public.handled SELECT payload::text::int FROM unnest(\$1)';
	 SELECT create_stream('calls', two_phase => true), create_consumer('calls', 'h', handler => 'handle')");
prepare('p', post('calls', 7) . "; SELECT FROM schedule('calls', '8', due_at => now())");
$db->query("COMMIT PREPARED 'p'");
await($node, "SELECT array_agg(n ORDER BY n) = '{7,8}' FROM handled");
pass('a handler is called with what it has published and scheduled');

note 'backfills';
create('rows');
$db->query("CREATE TABLE t (id int PRIMARY KEY, v int); INSERT INTO t VALUES (1, 0), (2, 0); SELECT capture_table('t', 'rows')");
my $changes = "SELECT string_agg(concat(payload->>'op', payload->'new'->>'v'), ' ') FROM streams.rows";
my $stalled = "SELECT backfill_waiting_for = 'a commit that has stalled' FROM captures";
prepare('p', 'INSERT INTO t VALUES (3, 3)');
$waiter->start("CALL backfill('t', 'rows')");
await($node, $stalled);
prepare('q', 'UPDATE t SET v = 1 WHERE id = 2');
$db->query("COMMIT PREPARED 'p'");
await($node, "SELECT backfill_rows = 1 AND backfill_waiting_for IS NOT NULL FROM captures");
$db->query("COMMIT PREPARED 'q'");
$waiter->finish;
is($db->query($changes), 'INSERT3 BACKFILL_START UPDATE1 READ0 READ1 READ3 BACKFILL_END', 'no row is read past a prepared change to it');

note 'the limit';
$db->query("SELECT create_stream('n' || n, two_phase => true) FROM generate_series(1, 11) n");
is($db->sqlstate("BEGIN; SELECT publish('n' || n, '1') FROM generate_series(1, 11) n; PREPARE TRANSACTION 'p'"), '53400', 'too many streams are refused');
prepare('p', "SELECT publish('n' || n, '2') FROM generate_series(1, 10) n");
is(woken_by("wait('n10', 0, $forever)", "COMMIT PREPARED 'p'") . events('n10'), 't2', 'which takes no room from the next');

note 'a subscription';
my $copy = new_node('copy', conf => [ "search_path = 'public, stream_ring'", 'max_prepared_transactions = 4', 'stream_ring.sample_seconds = 3600' ]);
$db->query('CREATE TABLE sent (id int PRIMARY KEY); CREATE PUBLICATION sent FOR TABLE sent');
ask($copy, "CREATE TABLE sent (id int PRIMARY KEY); SELECT create_stream('s', two_phase => true); SELECT capture_table('sent', 's');
	CREATE SUBSCRIPTION sent CONNECTION \$\$" . $node->connstr('postgres') . "\$\$ PUBLICATION sent WITH (two_phase, copy_data = false)");
await($copy, "SELECT subtwophasestate = 'e' FROM pg_subscription");
$waiter = session($copy);
prepare("p$_", "INSERT INTO sent VALUES ($_)") for 1, 2;
await($copy, 'SELECT count(*) = 2 FROM pg_prepared_xacts');
$db->query("ROLLBACK PREPARED 'p1'");
is(woken_by("wait('s', 0, $forever)", "COMMIT PREPARED 'p2'"), 't', 'its apply worker wakes a waiter');
is(ask($copy, "SELECT key, missed FROM read('s', 0)"), '2|0', 'for the change that has committed');
ask($copy, 'DROP SUBSCRIPTION sent');
$copy->stop;

note 'a crash';
create('lasting');
create('memory', 'durable => false');
prepare($_, post('lasting', $_) . '; ' . post('memory', $_)) for 1 .. 4;
$db->query(post('lasting', 5));
crash_and_restart($node);
($db, $other, $waiter) = map { session($node) } 1 .. 3;
is($db->query("SELECT blocking_gid FROM depth WHERE stream = 'lasting'") . events('lasting'), '1', 'readers still stop');
is(woken_by("wait('lasting', 0, $forever)", "COMMIT PREPARED '1'"), 't', 'and are still woken');
is($db->sqlstate("SELECT FROM read('memory', 0)"), 'SR001', 'a memory-only stream reports its events as lost');

note 'a standby and a failover';
my $standby = new_standby($node, 'standby');
$waiter = session($standby);
is(events('lasting', $waiter), '1', 'a standby stops there too');
is(woken_by("wait('lasting', 1, $forever)", "COMMIT PREPARED '2'"), 't', 'and goes on with replay');
$standby->stop;
$db->query("COMMIT PREPARED '$_'") for 3, 4;
is(events('lasting'), '1 2 3 4 5', 'the primary ends the others');
$node->stop('immediate');
$standby->start;
$standby->promote;
($db, $waiter) = map { session($standby) } 1 .. 2;
is($db->sqlstate("SELECT FROM read('lasting', $_)"), 'SR002', "position $_ is unknown where those are still prepared") for 3, 5;
$db->query("ROLLBACK PREPARED '4'");
is(woken_by("wait('lasting', 2, $forever)", "COMMIT PREPARED '3'"), 't', 'the new primary wakes its waiters');
for my $when ('at once', 'after the next event')
{
	is(join(' ', map { $db->sqlstate("SELECT FROM read('lasting', $_)") } 3 .. 5), '00000 SR002 00000', "a position that was undone stays unknown, $when");
	$db->query(post('lasting', 6));
}
is(events('lasting'), '1 2 3 5 6 6', 'and nothing is lost');

done_testing();
