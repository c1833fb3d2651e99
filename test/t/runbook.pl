# docs/runbook.md has an entry for each alert, and its commands cure the trouble.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my $page = StreamRing::Manual->new('docs/runbook.md');

# A rule either passes on alerts of the view, or is an alert of its own.
my %rules = slurp_file('docs/monitoring/rules.yml') =~ /- alert: (\w+)(.*?)annotations:/gs;
my %alerts = map { $_ => 1 } map { $rules{$_} =~ /alert=~?"([\w|]+)"/ ? split(/[|]/, $1) : lc } keys %rules;
is_deeply([ sort grep { $_ ne 'runbook' } $page->anchors ], [ sort keys %alerts ], 'there is one entry for each alert');

# A commit gets stuck if its session asks for the standby, which never comes.
my $node = new_node(
	'main',
	allows_streaming => 1,
	conf => [
		"search_path = 'public, stream_ring'",
		'stream_ring.sample_seconds = 1',
		'stream_ring.recovery_periods = 1',
		"synchronous_standby_names = 'absent'",
		'synchronous_commit = local',
		'client_min_messages = error'
	]);

# The owner of the streams is no superuser.
ask($node, 'CREATE ROLE app LOGIN; GRANT CREATE ON SCHEMA streams, public TO app');

sub stream
{
	my ($settings, $of_consumer) = @_;
	return "SELECT create_stream('orders', $settings); SELECT create_consumer('orders', 'billing', $of_consumer);";
}

sub events
{
	my ($count) = @_;
	return "SELECT publish('orders', to_json(repeat('x', 1000)), 'k') FROM generate_series(1, $count);";
}

my $usual = "on_full => 'drop_oldest'";
my $plain = "start_at => 'earliest'";
my $fail = "SELECT nack('orders', 'billing', lease, %s, 'no route') FROM claim('orders', 'billing', 1);";
my $captured = stream($usual, $plain)
  . "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1); SELECT capture_table('orders', 'orders');";
my $consumes = "SELECT count(*) > 0 FROM consume('orders', 'billing', auto_ack => true)";
my $claims = "SELECT count(*) > 0 FROM claim('orders', 'billing')";
my $backfilled = "SELECT count(*) = 1 FROM streams.orders WHERE payload->>'op' = 'READ'";

# For each entry: the SQL that causes the trouble, and then any of
#   shows   what the entry's commands must print
#   then    what the entry's text tells the reader to do next
#   cured   a query that must be true afterwards
#   stays   the alert does not clear, as the commands only investigate
#   quiet   the alert is not awaited: only Prometheus has it, or another test takes the time
#   stuck   more SQL for the culprit, which never finishes
my %cases = (
	gap => [ stream($usual, $plain) . events(2) . "SELECT trim_stream('orders', 1)", shows => qr/billing[|]1[|]trim/, cured => $consumes ],
	StreamLossImminent => [
		stream('retention_seconds => 100', $plain) . events(1),
		quiet => 1,
		cured => "SELECT retention_seconds = 200 AND max_events IS NULL FROM streams"
	],
	bounds_disagree => [
		stream("max_events => 10, retention_seconds => 60", $plain) . events(8) x 2,
		shows => qr/alter_stream.*[|].*alter_stream/,
		then => "SELECT more_bytes FROM advise('orders') \\gexec"
	],
	nearly_full => [ stream("on_full => 'reject', max_events => 10", $plain) . events(9), shows => qr/billing[|]9/ ],
	StreamPoolNearlyReserved => [ stream("durable => false, max_bytes => '1MB'", $plain), quiet => 1, shows => qr/orders[|]f/ ],
	stalled => [ stream($usual, $plain) . events(1) ],
	hung => [
		stream($usual, 'partitions => 1') . events(1) . "BEGIN; $claims",
		shows => qr/[|]t[|]k$/,
		then => "SELECT 'SELECT ' || substring(hint FROM 'pg_terminate_backend[(][0-9]+') || ', 60000)' FROM alerts \\gexec",
		cured => $claims
	],
	slow => [
		stream($usual, 'partitions => 1') . events(1) . "SELECT FROM claim('orders', 'billing', 1, 3600)",
		quiet => 1,
		shows => qr/^\d+[|][|]k[|]1[|]/,
		then => "SELECT nack_event(stream, consumer, lease, oldest_seq, retry_seconds => 0) FROM leases",
		cured => $claims
	],
	paused => [ stream($usual, 'paused => true') . events(1), cured => $consumes ],
	crashed => [ stream($usual, 'paused => true') . events(1), quiet => 1, cured => $consumes ],
	StreamCommitStuck => [
		stream($usual, $plain) . 'SET synchronous_commit = on;',
		quiet => 1,
		stuck => events(1),
		shows => qr/orders[|]\d+[|]SyncRep/
	],
	delivery_age => [ stream('max_delivery_seconds => 0.1', $plain) . events(1), stays => 1, shows => qr/billing[|]1[|]/ ],
	backlog_not_recovering => [ stream($usual, $plain) . events(1), quiet => 1, shows => qr/\d[|]\d[|]\d/ ],
	failing => [
		stream($usual, 'partitions => 1') . events(1) . sprintf($fail, 3600) . "SELECT snooze_key('orders', 'billing', 'away', 3600)",
		shows => qr/\Ak[|]1[|]1[|]no route\n1\s*\z/,
		cured => "SELECT count(ack_lease('orders', 'billing', lease)) = 1 FROM claim('orders', 'billing')"
	],
	blocked => [
		stream($usual, 'partitions => 1')
		  . "CREATE TABLE orders (id int PRIMARY KEY); SELECT capture_table('orders', 'orders'), snooze_key('orders', 'billing', '42', 3600);"
		  . 'INSERT INTO orders VALUES (42); TRUNCATE orders',
		cured => $claims
	],
	parked => [
		stream($usual, 'partitions => 1, max_attempts => 1, hold_bytes => 65536')
		  . events(1)
		  . sprintf($fail, 0)
		  . "SELECT publish('orders', to_json(repeat('x', 70000)), 'too large to hold'), publish('orders', '1', 'healthy');"
		  . sprintf($fail, 0),
		cured => "SELECT bool_and(key = 'healthy') FROM claim('orders', 'billing')"
	],
	hold_full => [
		stream($usual, 'partitions => 1, hold_bytes => 65536')
		  . events(80)
		  . "SELECT publish('orders', '1', 'healthy');"
		  . sprintf($fail, 3600)
		  . "SELECT ack_lease('orders', 'billing', lease) FROM claim('orders', 'billing') WHERE key = 'healthy'",
		then => $claims,
		cured => "SELECT held_events = 80 AND acked_seq = 0 FROM consumers"
	],
	dead_letters => [
		"SELECT create_stream('failed_orders');"
		  . stream($usual, "partitions => 1, max_attempts => 1, dead_letter => 'failed_orders'")
		  . events(1)
		  . sprintf($fail, 0),
		shows => qr/k[|]no route/,
		cured => $claims
	],
	capture_disabled => [
		$captured . 'ALTER TABLE orders DISABLE TRIGGER USER',
		cured => "SELECT ($backfilled) AND misses = '{}' AND NOT needs_backfill FROM captures"
	],
	capture_ended => [ $captured . 'DROP TABLE orders; CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)', cured => $backfilled ],
	backfill_needed => [ $captured . 'ALTER TABLE orders ADD paid boolean DEFAULT false', cured => $backfilled ],
	unobserved => [ stream($usual, $plain) . 'BEGIN; LOCK streams.orders', stays => 1, shows => qr/AccessExclusiveLock[|]t[|]idle in/ ]);
is_deeply([ sort keys %cases ], [ sort grep { $_ ne 'first' } map { $_->{name} } $page->sql_blocks ], 'each command has a case');

# Each case has a database of its own, so that the alerts that take time take it together.
ask($node, 'CREATE DATABASE ' . lc . ' TEMPLATE postgres STRATEGY file_copy', 'template1') for keys %cases;
my %culprit;
for my $alert (sort keys %cases)
{
	my ($trouble, %case) = @{ $cases{$alert} };
	$culprit{$alert} = session($node, dbname => lc $alert, user => 'app');
	$culprit{$alert}->query($trouble);
	next unless $case{stuck};
	$culprit{$alert}->start($case{stuck});
	$culprit{$alert}->await_blocked('IPC');
}
await($node, 'SELECT count(*) > 0 FROM depth_history', 'backlog_not_recovering');

for my $alert (sort keys %cases)
{
	my (undef, %case) = @{ $cases{$alert} };
	my $database = lc $alert;
	my $fires = "EXISTS (SELECT FROM alerts WHERE alert = '$alert')";
	my $on_call = session($node, dbname => $database, user => 'app');

	unless ($case{quiet})
	{
		await($node, "SELECT $fires", $database);
		like($on_call->query($page->sql('first')), qr/[|]$alert[|]/, "$alert: the first query shows it");
	}
	is($on_call->sqlstate($page->sql($alert)), '00000', "$alert: the commands run") or diag $on_call->stderr;
	like($on_call->stdout, $case{shows}, "$alert: and show the cause") if $case{shows};
	$on_call->query($case{then}) if $case{then};
	is($on_call->query($case{cured}), 't', "$alert: work goes on") if $case{cured};
	ok($node->poll_query_until($database, "SELECT NOT $fires"), "$alert: it clears") unless $case{quiet} || $case{stays};
	$on_call->quit;
}
$node->stop('immediate');

done_testing();
