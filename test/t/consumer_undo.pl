# What one transaction learns about consumers must not outlive its truth: not
# after that transaction is rolled back, and not after a standby is promoted.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', allows_streaming => 1, conf => ["search_path = 'public, stream_ring'"]);
my $main = session($node);
$main->query(
	q{CREATE FUNCTION drain(s text) RETURNS SETOF bigint LANGUAGE plpgsql AS $$
	DECLARE
		got record;
	BEGIN
		LOOP
			SELECT min(lease) AS lease, array_agg(seq) AS seqs INTO got FROM claim(s, 'w');
			EXIT WHEN got.lease IS NULL;
			PERFORM ack_lease(s, 'w', got.lease);
			RETURN QUERY SELECT unnest(got.seqs);
		END LOOP;
	END $$;
	CREATE FUNCTION fill(s text, events integer) RETURNS bigint
		RETURN (SELECT count(publish(s, to_json(i), 'k' || i)) FROM generate_series(1, events) i)});

my $count = 0;
for my $removal ("SELECT trim_stream('S', 10)", 'TRUNCATE streams.S')
{
	for my $use ("SELECT count(*) FROM drain('S')", "SELECT skip_gap('S', 'w')",
		"SELECT skip_gap('S', 'w'); SELECT count(*) FROM consumers; SELECT wait_for('S', 'w', 0)")
	{
		my $stream = 'trimmed' . ++$count;
		my $undone = "$removal; $use" =~ s/\bS\b/$stream/gr;
		$main->query(
			"SELECT create_stream('$stream'), create_consumer('$stream', 'w', partitions => 4, on_gap => 'skip');
			SELECT fill('$stream', 20);
			BEGIN; $undone; ROLLBACK");
		is($main->query("SELECT count(*) FROM drain('$stream')"), 20, "no event is skipped after undoing $undone");
	}
}

# Event 1 is left undone behind 200 others, so the barrier, 202, has to wait for it.
$main->query(
	q{SELECT create_stream('barred'), create_consumer('barred', 'w', partitions => 2);
	CREATE TABLE emptied (id int PRIMARY KEY);
	SELECT capture_table('emptied', 'barred');
	INSERT INTO emptied SELECT generate_series(1, 201);
	TRUNCATE emptied;
	INSERT INTO emptied VALUES (2);
	SELECT lease FROM claim('barred', 'w', 1) \gset
	SELECT count(*) FROM drain('barred');
	SELECT release('barred', 'w', :lease)});
is($main->query("BEGIN; SELECT drain('barred'); ROLLBACK"), "1\n202\n203", 'a transaction gets past a barrier that it has done');
is($main->query("SELECT seq FROM claim('barred', 'w'); SELECT seq FROM claim('barred', 'w')"),
	1, 'a barrier that was done and undone holds later events back');

# Another consumer is caught up, so that the stream is not left without any.
for my $change (
	"SELECT reset_stream('S')",
	"SELECT seek('S', 'w', start_at => 'latest')",
	"SELECT drop_consumer('S', 'w')",
	"SELECT count(*) FROM drain('S')",
	'DROP OWNED BY S',
	'DROP POLICY w ON streams.S',
	'DROP FUNCTION S CASCADE',
	"SELECT stream_ring_internal.restore_consumer('streams.S'::regclass,
		jsonb_build_object('kind', 'consumer', 'consumer', 'w', 'settings', 'approved=1', 'position', '{\"acked_seq\": 10}'::jsonb))")
{
	my $stream = 'full' . ++$count;
	my $undone = $change =~ s/\bS\b/$stream/gr;
	my $handler = $change =~ /FUNCTION/ ? ", handler => '$stream', paused => true" : '';
	$main->query(
		"CREATE ROLE $stream;
		CREATE FUNCTION $stream(event[]) RETURNS integer RETURN 0;
		SELECT create_stream('$stream', max_events => 10, on_full => 'reject');
		SELECT create_consumer('$stream', 'w', partitions => 2, owner => '$stream' $handler);
		SELECT fill('$stream', 10);
		SELECT create_consumer('$stream', 'ahead', 'latest');
		BEGIN; $undone");
	$main->sqlstate("SELECT publish('$stream', '0')");
	$main->query('ROLLBACK');
	is($main->sqlstate("SELECT publish('$stream', '0')"), 'SR003', "the stream is still full after undoing $undone");
}

is(sqlstate($node, "DROP OWNED BY full$count", dbname => 'template1'), '00000', 'DROP OWNED works without the extension');

# With one partition, a worker keeps the others out for as long as a rollback could give it its lease back.
my ($open, $rival) = map { session($node) } 1 .. 2;
for my $forgets (has_fault_points() ? qw(off on) : 'off')
{
	$rival->query("SET stream_ring.forget_boards = $forgets") if has_fault_points();
	for my $undone ("extend_lease('S', 'w', LEASE, 0.001); SELECT pg_sleep(0.01); SELECT claim('S', 'w', 1)", "skip_event('S', 'w', 1)")
	{
		my $stream = 'kept' . ++$count;
		$main->query("SELECT create_stream('$stream'), create_consumer('$stream', 'w', partitions => 1), fill('$stream', 3)");
		my $lease = $main->query("SELECT min(lease) FROM claim('$stream', 'w', 2, 3600)");
		$open->query("BEGIN; SELECT $undone" =~ s/\bS\b/$stream/gr =~ s/LEASE/$lease/r);
		is($rival->query("SELECT count(*) FROM claim('$stream', 'w')"), 0, "no second worker beside $undone, forget_boards $forgets");
		$open->query('ROLLBACK');
		is($main->query("SELECT ack_events('$stream', 'w', $lease, '{1, 2}')"), 2, 'and the first has its events again');
	}
}

# The claim's statement begins before the event commits, and waits until it is held.
$main->query("SELECT create_stream('early'), create_consumer('early', 'w', partitions => 2, backoff_seconds => 0)");
$main->query('SELECT pg_advisory_lock(1)');
$rival->start("SELECT count(*) FROM (SELECT pg_advisory_xact_lock(1)::text AS t OFFSET 0) l, claim('early' || t, 'w')");
$rival->await_blocked('Lock');
$main->query($_) for "SELECT fill('early', 1)", "SELECT nack('early', 'w', lease, 0) FROM claim('early', 'w')", 'SELECT pg_advisory_unlock(1)';
is($rival->result, 0, 'a statement gets no held event whose transaction it cannot see');
is($rival->query("SELECT count(*) FROM claim('early', 'w')"), 1, 'and the next one does');
$_->quit for $open, $rival;

# The lease runs out, so both events are on their last attempt, and a lease takes only one such.
$main->query("SELECT create_stream('trial'), create_consumer('trial', 'w', partitions => 1, max_attempts => 1, backoff_seconds => 0), fill('trial', 2)");
$main->query("SELECT FROM claim('trial', 'w', 2, 0.001); SELECT pg_sleep(0.01); SELECT alter_consumer('trial', 'w', partitions => 2)");
my $tried = $main->query("SELECT lease FROM claim('trial', 'w', 1, 3600)");
is($main->query("SELECT count(*) FROM claim('trial', 'w', lease => $tried)"), 0, 'a lease with an event on trial gets no other such');
is($main->query("SELECT wait_for('trial', 'w', 0, $tried), wait_for('trial', 'w', 0)"), 'f|t', 'so its worker sleeps, and another does not');

# A waiter on the standby sees the consumer with nothing to do.
$main->query("SELECT create_stream('moved'), create_consumer('moved', 'w', partitions => 2, backoff_seconds => 0)");
my $standby = new_standby($node, 'standby');
is(ask($standby, "SELECT wait_for('moved', 'w', 0)"), 'f', 'nothing to claim on the standby');
$main->query(
	"SELECT fill('moved', 8);
	SELECT nack('moved', 'w', min(lease), 0) FROM claim('moved', 'w');
	SELECT count(*) FROM claim('moved', 'w', 1, 0.001)");
catch_up($node, $standby);
$standby->promote;
is(ask($standby, "SELECT count(*) FROM drain('moved')"), 8, 'held and leased events come back after a promotion');

done_testing();
