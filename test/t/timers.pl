# The server publishes scheduled events: on time, beside open transactions, and through restarts, restores and moves.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

# Only the first round of the sampler takes place, unless a test asks for more.
my @conf = ("search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 3600', 'max_prepared_transactions = 2');
my $node = new_node('main', allows_streaming => 1, conf => \@conf);
my ($db, $first, $other) = map { session($node) } 1 .. 3;

sub payloads
{
	my ($stream, $where, $database) = @_;
	return ask($where // $node, "SELECT string_agg(payload::text, ' ' ORDER BY seq) FROM streams.$stream", $database // 'postgres');
}

# The stream's payloads, once it has that many.
sub published
{
	my ($stream, $count, $where, $database) = @_;
	await($where // $node, "SELECT count(*) >= $count FROM streams.$stream", $database // 'postgres');
	return payloads($stream, $where, $database);
}

note 'order and time';
$db->query(
	"SELECT create_stream('s');
	SELECT schedule('s', '\"far\"', now() + '1 day'), schedule('s', '4', now() + '0.4 s'), schedule('s', '2', now() + '0.2 s'),
		schedule('s', '3', now() + '0.2 s'), schedule('s', '1', '-infinity')");
is(published('s', 4), '1 2 3 4', 'events go by due_at, and then by scheduling');
$db->query("SELECT create_stream('t'); SELECT schedule('t', to_json(due), due) FROM generate_series(now(), now() + '0.499 s', '1 ms') due");
published('t', 500);
is(ask($node, "SELECT count(*), count(*) FILTER (WHERE published_at < (payload #>> '{}')::timestamptz) FROM streams.t"), '500|0', 'once each, and none early');
$db->query("SELECT create_stream('many', max_events => 30000); SELECT count(schedule('many', to_json(i), now())) FROM generate_series(1, 30000) i");
await($node, "SELECT last_seq('many') = 30000");
is(ask($node, "SELECT count(*) FROM streams.many WHERE seq = payload::text::int"), 30000, 'many with one time keep their order');

note 'open transactions';
my %holders = (
	'a cancellation' => "unschedule('S', 'a')",
	'a replacement' => "schedule('S', '0', now() + '1 day', id => 'a')",
	'a repeat' => "schedule('S', '0', now(), id => 'a', replace => false)");
my $count = 0;
for my $name (sort keys %holders)
{
	for my $end ('ROLLBACK', 'ROLLBACK TO s', "PREPARE TRANSACTION 'p'")
	{
		my $stream = 'open' . ++$count;
		$db->query("SELECT create_stream('$stream'); SELECT schedule('$stream', '1', now() + '0.3 s', id => 'a')");
		$first->query('BEGIN; SAVEPOINT s; SELECT ' . $holders{$name} =~ s/\bS\b/$stream/r);
		$db->query("SELECT schedule('$stream', '2', now() + '0.3 s')");
		$first->query($end) if $end =~ /PREPARE/;
		published($stream, 1);
		$end =~ /PREPARE/ ? $other->query("ROLLBACK PREPARED 'p'") : $first->query($end);
		is(published($stream, 2), '2 1', "an event is passed over beside $name, and comes after $end");
		$first->query('COMMIT') if $end =~ /TO/;
	}
}

$db->query("SELECT create_stream('race')");
$first->query("BEGIN; SELECT schedule('race', '1', now() + '1 day', id => 1)");
$other->start("SELECT schedule('race', '2', now() + '1 day', id => 1, replace => false)");
$other->await_blocked('Lock');
$first->query('COMMIT');
is($other->result . $db->query("SELECT payload FROM scheduled('race')"), 'f1', 'the second to use an id waits for the first');
$other->query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM scheduled('race')");
$db->query("SELECT publish_scheduled('race')");
is($other->query("SELECT unschedule('race', 1); COMMIT"), 'f', 'an old snapshot cannot cancel what has been published');

$db->query("SELECT create_stream('hot'); SELECT schedule('hot', '1', now() + '0.3 s', id => 1)");
$first->query("BEGIN; SELECT schedule('hot', '2', now(), id => 1, replace => false); SELECT pg_sleep(0.3)");
$other->start("BEGIN; SELECT schedule('hot', '3', now() + '1 day', id => 1, replace => false)");
$other->await_blocked('Extension');
$first->query('COMMIT');
is($other->result . published('hot', 1), 't1', 'repeats that overlap do not keep a due event waiting');
$other->query('COMMIT');

note 'a full stream';
$db->query(
	"SELECT create_stream('full', max_events => 4, on_full => 'reject'), create_consumer('full', 'c');
	SELECT count(schedule('full', to_json(i), now())) FROM generate_series(1, 6) i");
is(published('full', 4), '1 2 3 4', 'takes what fits');
is(ask($node, "SELECT detail ~ 'is full' FROM alerts WHERE alert = 'overdue' AND stream = 'full'"), 't', 'and an alert tells of the rest');
$db->query("SELECT count(*) FROM consume('full', 'c', auto_ack => true)");
await($node, "SELECT last_seq('full') = 6");
is(ask($node, "SELECT rejected_events, (SELECT count(*) FROM alerts WHERE alert = 'overdue') FROM streams WHERE stream = 'full'"),
	'0|0', 'which follow once there is room');

$db->query("SELECT create_stream('late', max_delivery_seconds => 0.1); SELECT schedule('late', '1', now() + '0.3 s', id => 1)");
$first->query("BEGIN; SELECT unschedule('late', 1); SELECT pg_sleep(0.5)");
is(ask($node, "SELECT detail ~ 'locked' FROM alerts WHERE alert = 'overdue' AND stream = 'late'"), 't', 'an event that is locked gets late');
$first->query('COMMIT');

note 'other databases';
for my $name (map { "d$_" } 1 .. 5)
{
	ask($node, "CREATE DATABASE $name");
	ask($node, "CREATE EXTENSION stream_ring; SELECT create_stream('s'); SELECT schedule('s', '1', now() + '0.2 s')", $name);
}
is(join(q{}, map { published('s', 1, $node, "d$_") } 1 .. 5), '11111', 'take turns at the workers');
ask($node, "SELECT schedule('s', '1', now() + '0.2 s')", 'd5');
is(sqlstate($node, 'DROP DATABASE d5'), '00000', 'and can be dropped');

note 'dumps';
$db->query(
	"CREATE ROLE clerk; SELECT create_stream('kept', on_full => 'reject', max_events => 1); GRANT INSERT ON streams.kept TO clerk;
	SELECT publish('kept', '0');
	SET ROLE clerk; SELECT schedule('kept', '{ \"a\":1}', now() + '1 day', 'k', 'id', '{\"h\": 1}'); RESET ROLE;
	SELECT schedule('kept', to_json(i), now()) FROM generate_series(1, 2) i");
my $waiting = "SELECT * FROM scheduled('kept')";
for my $options ([], [ restore => ['--jobs=2'] ], [ dump => ['--inserts', '--exclude-table=streams.many'] ])
{
	my $target = 'restored' . ++$count;
	dump_and_restore($node, $target, @{$options});
	is(ask($node, $waiting, $target), ask($node, $waiting), "$target has the waiting events");
}

my $archive = $node->basedir . '/dump';
$node->command_ok([ 'pg_dump', '-Fc', '-f', $archive, 'postgres' ], 'a dump');
ask($node, 'CREATE DATABASE sections');
$node->command_ok([ 'pg_restore', '-d', 'sections', '--section=pre-data', '--section=data', $archive ], 'is restored in part');
ask($node, "SELECT alter_stream('kept', max_events => 10, max_delivery_seconds => 0.001); SELECT pg_sleep(0.3)", 'sections');
is(ask($node, "SELECT last_seq('kept'), detail ~ 'restored' FROM alerts WHERE alert = 'overdue'", 'sections'), '1|t', 'nothing is published yet');
$node->command_ok([ 'pg_restore', '-d', 'sections', '--section=post-data', $archive ], 'and then whole');
is(published('kept', 3, $node, 'sections'), '0 1 2', 'then they are');

note 'a move';
my ($host, $port) = ($node->host, $node->port);
ask($node, "SELECT create_stream('moving'); SELECT schedule('moving', '\"stale\"', now() + '1 day'); SELECT start_following('moving')", 'd1');
ask($node, "SELECT create_stream('moving'); SELECT schedule('moving', '1', now() + '1 s'), schedule('moving', '2', now() + '1 day', id => 2)");
ask($node, "CREATE EXTENSION dblink; SELECT take_over('moving', 'host=$host port=$port dbname=postgres')", 'd1');
is(published('moving', 1, $node, 'd1') . ask($node, "SELECT payload FROM scheduled('moving')", 'd1'), '12', 'brings them along');
is(sqlstate($node, "SELECT unschedule('moving', 2)"), '55000', 'and the old stream cancels none');

$db->query("SELECT create_stream('shrunk', on_full => 'reject'); SELECT create_stream('undone');
	SELECT schedule('shrunk', to_json(repeat('x', 1000000)), now() + '0.2 s'), alter_stream('shrunk', max_bytes => '256kB')");
await($node, "SELECT count(*) = 1 FROM alerts WHERE stream = 'shrunk' AND detail ~ 'larger than the stream'");
ask($node, "SELECT alter_stream('shrunk', max_bytes => '4MB')");
is(length published('shrunk', 1), 1000002, 'an event that its stream has become too small for waits until it fits');
ask($node, "BEGIN; SELECT schedule('undone', '1', now()); PREPARE TRANSACTION 'p'; ROLLBACK PREPARED 'p'");
is(ask($node, "SELECT in_use FROM audit WHERE (stream, point) = ('undone', 'scheduled events')"), 0, 'a prepared rollback gives back its room');

note 'restarts';
$db->query("SELECT create_stream('crash'); SELECT schedule('crash', '1', now() + '1 s'), schedule('crash', '2', now() + '1 day', id => 2)");
$first->query("BEGIN; SELECT schedule('crash', '3', now()); PREPARE TRANSACTION 'p'");
ask($node, 'CREATE DATABASE missed');
ask($node, "CREATE EXTENSION stream_ring; SELECT stream_ring.create_stream('s'); SELECT stream_ring.schedule('s', '1', now() + '1 s')", 'missed');
ask($node, "BEGIN; LOCK streams.s; PREPARE TRANSACTION 'lock'", 'missed');
crash_and_restart($node);
is(published('crash', 1), '1', 'an event survives a crash');
ask($node, "COMMIT PREPARED 'p'");
is(published('crash', 2), '1 3', 'and so does a prepared one');
ask($node, "SELECT pg_sleep(1.5)");
ask($node, "ROLLBACK PREPARED 'lock'", 'missed');
ask($node, 'ALTER SYSTEM SET stream_ring.sample_seconds = 1');
$node->reload;
ok($node->poll_query_until('missed', 'SELECT count(*) = 0 FROM stream_ring._timer'), 'and one whose stream the first sampler could not open');
ask($node, 'ALTER SYSTEM RESET stream_ring.sample_seconds');
$node->reload;

ask($node, "SELECT alter_stream('crash', max_events => 2, on_full => 'reject'); SELECT schedule('crash', '4', now())");
my $standby = new_standby($node, 'standby');
catch_up($node, $standby);
is(ask($standby, "SELECT in_use FROM audit WHERE (stream, point) = ('crash', 'scheduled events')"), 404, 'a standby counts them');
is(sqlstate($standby, "SELECT unschedule('crash', 2)"), '25006', 'and changes none');
$node->stop('immediate');
$standby->promote;
ask($standby, "SELECT create_consumer('crash', 'c', 'latest')");
await($standby, "SELECT last_seq('crash') > 2");
is(payloads('crash', $standby), '3 4', 'until it is promoted');

my ($job) = slurp_file('docs/timers.md') =~ /cron[.]schedule.*?[\$]{2}(.*?)[\$]{2}/s;
is(ask($standby, "SELECT create_stream('ticks', dedupe_ids => 100); BEGIN; $job; $job; COMMIT; SELECT count(*) FROM streams.ticks"),
	1, 'the periodic job publishes once for each period');

done_testing();
