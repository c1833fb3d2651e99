# The alerts that depend on the sampling period, the log, and a standby's view.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(sleep);

my $node = new_node('primary', allows_streaming => 1, conf => 'stream_ring.sample_seconds = 1');
my $db = session($node);

sub firing
{
	my ($stream) = @_;
	return "SELECT coalesce(string_agg(alert, ',' ORDER BY alert), 'none') FROM stream_ring.alerts WHERE stream = '$stream'";
}

sub times_logged
{
	my ($stream, $alert, $change) = @_;
	return scalar(() = slurp_file($node->logfile) =~ /LOG:  stream_ring: alert $alert on stream "$stream".* $change/g);
}

sub await
{
	my ($query, $expected, $name) = @_;
	return ok($node->poll_query_until('postgres', $query, $expected), $name);
}

# Each stream takes 100 events a round, and its consumer leaves this many.
my $leaked = 0;
my %backlog = (steady => sub { 300 }, leaking => sub { $leaked }, pinned => sub { 450 });

sub round
{
	for my $stream (sort keys %backlog)
	{
		my $left_over = $backlog{$stream}->();
		$db->query(
			"SELECT stream_ring.publish_batch('$stream', array_fill('{}'::text, ARRAY[100]));
			 SELECT count(*) FROM stream_ring.consume('$stream', 'worker', 1);
			 SELECT stream_ring.ack('$stream', 'worker', greatest(stream_ring.last_seq('$stream') - $left_over, 0))");
	}
	sleep 0.1;
	return;
}

sub rounds_until
{
	my ($condition, $leak) = @_;
	for (1 .. 10 * $PostgreSQL::Test::Utils::timeout_default)
	{
		return 1 if $db->query("SELECT $condition") eq 't';
		$leaked += $leak;
		round();
	}
	return 0;
}

sub not_recovering
{
	my ($stream) = @_;
	return "EXISTS (SELECT FROM stream_ring.alerts WHERE stream = '$stream' AND alert = 'backlog_not_recovering')";
}

$db->query(
	"SELECT stream_ring.create_stream(s, retention_seconds => 600) FROM unnest('{steady,leaking,abandoned}'::text[]) s;
	 SELECT stream_ring.create_stream('pinned', retention_seconds => 600, max_events => 500);
	 SELECT stream_ring.create_consumer(stream, 'worker', on_gap => 'skip') FROM stream_ring.streams;
	 COMMENT ON TABLE streams.leaking IS 'search team';
	 SELECT stream_ring.publish('abandoned', '{}')");
is($db->query(firing('abandoned')), 'none', 'a consumer has not stalled when an event has only just come');

ok(rounds_until("count(*) >= 4 FROM stream_ring.depth_history WHERE stream = 'leaking' AND published > 0", 0),
	'depth_history gains a row each period');
is($db->query(firing('leaking')), 'none', 'a consumer that keeps up raises nothing');
ok(rounds_until(not_recovering('leaking'), 20), 'a leak fires backlog_not_recovering');
ok(rounds_until(not_recovering('pinned'), 0), 'so does a backlog pinned at capacity');
is($db->query(firing('steady')), 'none', 'a steady backlog does not');
is($db->query(firing('abandoned')), 'stalled', 'a consumer that never acknowledges has stalled');

ok(rounds_until("count(*) = 1 FROM stream_ring._logged_alert WHERE stream = 'streams.leaking'::regclass", 0),
	'the worker notices the alert');
like(
	slurp_file($node->logfile),
	qr/stream "leaking" .* fired\n.*DETAIL: .*consumer "worker".*\n.*HINT: .*Responder: search team/,
	'the log says what happened, what to do and who responds');

$leaked = 0;
ok(rounds_until('NOT ' . not_recovering('leaking'), 0), 'recovery clears the alert');
$node->wait_for_log(qr/backlog_not_recovering on stream "leaking".* cleared/);
is(times_logged('leaking', 'backlog_not_recovering', $_), 1, "it is logged once as $_") for qw(fired cleared);
is(times_logged('steady', 'backlog_not_recovering', 'fired'), 0, 'the steady backlog never fired');

# A gap stays while the consumer has yet to pass it, and for a while after.
$db->query(
	"SELECT stream_ring.drop_stream(s) FROM unnest('{steady,leaking,pinned}'::text[]) s;
	 SELECT stream_ring.create_stream('lapped');
	 SELECT stream_ring.create_consumer('lapped', 'worker', on_gap => 'skip');
	 SELECT stream_ring.publish('lapped', '1');
	 SELECT stream_ring.trim_stream('lapped', 1)");
is(times_logged('pinned', 'backlog_not_recovering', 'cleared'), 1, 'dropping a stream clears its alerts');

my $since_query = "SELECT since FROM stream_ring.alerts WHERE stream = 'abandoned'";
my $since = $db->query($since_query);

# A locked stream keeps its alerts, and does not hold up the others'.
my $locker = session($node);
$locker->query('BEGIN; LOCK streams.abandoned');
$node->wait_for_log(qr/gap on stream "lapped", consumer "worker",.* fired/);
$locker->query('COMMIT');

my $standby = new_standby($node, 'standby');
is($standby->safe_psql('postgres', $since_query), $since, 'a standby shows the alert, with the same start');
$standby->stop;

await("SELECT detected_at < now() - interval '3 s' FROM stream_ring.eviction_gaps", 't', 'the gap grows old');
$db->query("SELECT stream_ring.publish('lapped', '2')");
is($db->query(firing('lapped')), 'gap,stalled', 'an old gap still fires, and a lapped consumer can stall');
$db->query("SELECT count(*) FROM stream_ring.consume('lapped', 'worker', auto_ack => true)");
await(firing('lapped'), 'none', 'both clear once the consumer has moved on');

$db->quit;
$node->restart;
is($node->safe_psql('postgres', $since_query), $since, 'an alert keeps its start across a restart');
$node->safe_psql('postgres', "SELECT stream_ring.ack('abandoned', 'worker', 1)");
$node->wait_for_log(qr/stalled on stream "abandoned".* cleared/);
is(times_logged('abandoned', 'stalled', $_), 1, "through a lock and a restart, it is logged once as $_")
  for qw(fired cleared);
await('SELECT count(*) FROM stream_ring._logged_alert', '0', 'nothing is kept of cleared alerts');

done_testing();
