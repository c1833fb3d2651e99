# The views and alerts tell a hung worker, an absent one and a failing event
# apart, and the command in each hint works while the trouble lasts.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node('main',
	conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 1', 'stream_ring.recovery_periods = 1' ]);
my $main = session($node);
$main->query("SET lock_timeout = '10s'");

$main->query(
	q{SELECT create_stream('s');
	SELECT create_consumer('s', name) FROM unnest('{absent,hung_plain,idle}'::text[]) name;
	SELECT create_consumer('s', name, partitions => 1) FROM unnest('{failing,hung_lease,hung_open,paused}'::text[]) name;
	SELECT alter_consumer('s', 'paused', paused => true), publish('s', '1', 'k');
	SELECT ack('s', 'idle', 1), (SELECT nack('s', 'failing', lease, 3600, 'no route') FROM claim('s', 'failing'))});
my %worker = map { $_ => session($node) } qw(hung_lease hung_open hung_plain);
$worker{hung_lease}->query("SELECT FROM claim('s', 'hung_lease', lease_seconds => 3600)");
$worker{hung_open}->query("BEGIN; SELECT FROM claim('s', 'hung_open')");
$worker{hung_plain}->query("BEGIN; SELECT FROM consume('s', 'hung_plain', auto_ack => true)");

await($node, "SELECT count(*) >= 6 FROM alerts WHERE consumer IS NOT NULL");
is( $main->query(
		'SELECT consumer, state, alert, worker_pid, working_since IS NOT NULL, last_error
		 FROM consumers LEFT JOIN alerts USING (stream, consumer) ORDER BY consumer COLLATE "C"'),
	join("\n",
		'absent|absent|stalled||f|',
		'failing|backing off|failing||f|no route',
		(map { "$_|working|hung|" . $worker{$_}->pid . '|t|' } sort keys %worker),
		'idle|idle|||f|',
		'paused|paused|paused||f|'),
	'each trouble has its own state and alert');

is($main->sqlstate("SELECT alter_consumer('s', '$_', paused => true), alter_consumer('s', '$_', paused => false)"),
	'00000', "$_ can be paused without waiting for its worker")
  for sort keys %worker;

for my $line (split /\n/, $main->query('SELECT consumer, hint FROM alerts WHERE consumer IS NOT NULL ORDER BY 1'))
{
	my ($consumer, $command) = $line =~ /^(\w+)[|].*?((?:stream_ring[.]\w+|pg_terminate_backend)[(].*?[)])/;
	is($main->sqlstate("SELECT $command"), '00000', "$consumer: the hint's command runs");
	next if $consumer eq 'absent';
	$main->query("SELECT wait_for('s', '$consumer', 60)");
	my $call = $consumer eq 'hung_plain' ? 'consume' : 'claim';
	await($node, "SELECT count(*) = 1 FROM $call('s', '$consumer')");
	pass("$consumer: and the event comes again");
}

$main->query("SELECT create_stream('fresh'); SELECT create_consumer('fresh', 'c'); SELECT publish('fresh', '1')");
my $starter = session($node);
my $start = $starter->query('BEGIN; SELECT now()');
$starter->query("SELECT FROM consume('fresh', 'c')");
is($main->query("SELECT working_since >= '$start' FROM consumers WHERE stream = 'fresh'"),
	't', "a worker is timed from its own start, on a consumer's first delivery too");
$starter->query('ROLLBACK');

$main->query(
	"SELECT create_stream('letters'); SELECT create_consumer('fresh', 'w', partitions => 1, max_attempts => 1, dead_letter => 'letters', start_at => 'earliest');
	SELECT nack('fresh', 'w', lease) FROM claim('fresh', 'w')");
like($main->query("SELECT hint FROM alerts WHERE alert = 'dead_letters'"), qr/redrive[(]'fresh', 'w'[)]/, "a dead letter is redriven by its consumer's stream");

# A worker that has just started on an old backlog is not hung, even if it has written nothing yet.
$main->query("SELECT create_stream('late'), create_consumer('late', 'c'); SELECT publish('late', '1')");
await($node, "SELECT count(*) = 1 FROM alerts WHERE stream = 'late' AND alert = 'stalled'");
my $began = $starter->query("BEGIN; SELECT now() FROM ack('late', 'c', NULL)");
is($main->query("SELECT working_since >= '$began' FROM consumers WHERE stream = 'late'"), 't', 'work dates from its transaction');
await($node, "SELECT count(*) = 1 FROM alerts WHERE stream = 'late' AND alert = 'hung'");
is($main->query("SELECT since >= timestamptz '$began' + '1 s' FROM alerts WHERE stream = 'late' AND alert = 'hung'"),
	't', 'and is hung only when that has lasted');
$starter->query('ROLLBACK');

# A role with no right on a consumer takes none of its locks, whatever names collide.
$main->query(
	q{CREATE ROLE stranger LOGIN; GRANT SELECT ON streams.s TO stranger;
	SELECT create_consumer('s', 'c60249')});
my $stranger = session($node, user => 'stranger');
$stranger->query("BEGIN; SELECT drop_consumer('s', 'c82025', if_exists => true), create_consumer('s', 'c82025');"
	  . "SELECT FROM consume('s', 'c82025'); SAVEPOINT p");
is($stranger->sqlstate("SELECT seek('s', 'c60249', 0)"), '42501', 'a stranger is refused');
is($main->query("SELECT count(*) FROM consume('s', 'c60249', auto_ack => true)"), 1, 'and blocks nobody');

# Two sessions that create one consumer: the second waits for the first one's outcome.
my $rival = session($node);
$rival->start("SELECT create_consumer('s', 'c82025', if_not_exists => true)");
$rival->await_blocked('Lock');
$stranger->query('ROLLBACK TO p; COMMIT');
is($rival->finish . $main->query("SELECT owner FROM consumers WHERE consumer = 'c82025'"),
	'00000stranger', 'creators of one name take turns');

# With no worker about, expired events still leave the hold.
$main->query(
	q{SELECT create_stream('brief'), create_consumer('brief', 'w', partitions => 1); SELECT publish('brief', '"secret"');
	SELECT nack('brief', 'w', lease, 3600) FROM claim('brief', 'w'); SELECT alter_stream('brief', retention_seconds => 0.01)});
await($node, "SELECT count(*) = 0 FROM _held WHERE stream = 'streams.brief'::regclass");
is($main->query("SELECT events, reason FROM eviction_gaps WHERE stream = 'brief'"), '1|age', 'the sampler empties an expired hold');

# Serializable workers of one consumer, and a publisher, do not fail each other.
$main->query("SELECT create_stream('ssi'), create_consumer('ssi', 'w', partitions => 2), create_consumer('ssi', 'c');"
	  . "SELECT publish_batch('ssi', '[1, 2, 3, 4]')");
my @workers = ($main, $rival);
$_->query("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT FROM delivery_age; SELECT FROM wait_for('ssi', 'w', 0) WHERE false") for @workers;
$_->query("SELECT nack('ssi', 'w', max(lease), 60, seq => max(seq)) FROM claim('ssi', 'w'); SELECT publish('ssi', '0')") for @workers;
$rival->query("SELECT FROM consume('ssi', 'c', auto_ack => true)");
is(join(' ', map { $_->sqlstate('COMMIT') } @workers), '00000 00000', 'consuming causes no serialization failure');

# A schema-only dump has the definitions, and its consumers start afresh.
$main->query(
	q{SELECT create_consumer('ssi', 'it''s "odd"', partitions => 3, max_attempts => 4, dead_letter => 's', owner => 'stranger',
		backoff_seconds => 0.25, hold_bytes => 1000000)});
dump_and_restore($node, 'schema', dump => ['--schema-only']);
my $definitions = 'SELECT stream, consumer, owner, on_gap, partitions, max_attempts, dead_letter, paused, backoff_seconds,
	hold_bytes, holds_publishers FROM consumers ORDER BY 1, 2';
is(ask($node, $definitions, 'schema'), ask($node, $definitions), 'a schema-only dump carries the consumers');
is(ask($node, "SELECT publish('ssi', '1'); SELECT seq, missed FROM claim('ssi', 'w'); SELECT seq FROM consume('ssi', 'c')", 'schema'),
	"1|0\n1", 'and they start at the first event');

done_testing();
