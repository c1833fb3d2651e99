# A memory-only stream loses its events at a restart, says so, and reuses no number.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', allows_streaming => 1);
ask(
	$node, q{
	SELECT create_stream('ticks', 600, 1000000, 5000, durable => false, dedupe_ids => 10),
		create_stream('unused', durable => false, max_bytes => 65536);
	SELECT create_consumer('ticks', 'skipping', on_gap => 'skip'), create_consumer('ticks', 'strict')});
my $settings = q{SELECT retention_seconds, max_bytes, max_events, durable, dedupe_ids, reserved_bytes
	FROM streams, memory WHERE stream = 'ticks'};
ask($node, 'TABLE depth');
my $configured = ask($node, $settings);

my @stops = (
	[ 'immediate stop', sub { crash_and_restart($node) } ],
	[ 'restart', sub { $node->restart } ],
	[ 'SIGKILL', sub { kill_and_recover($node) } ],
	[ 'two crashes', sub { crash_and_restart($node); ask($node, 'TABLE depth'); crash_and_restart($node) } ],
	[ 'crash after VACUUM FULL', sub { ask($node, 'VACUUM FULL streams.ticks'); crash_and_restart($node) } ]);
for my $stop (@stops)
{
	my ($how, $action) = @{$stop};
	my ($acked, $last) = split /\n/, ask(
		$node, q{
		SELECT publish_batch('ticks', array_fill('1'::text, '{1000}')) AS taken \gset
		SELECT max(seq) FROM consume('ticks', 'skipping', 5000, auto_ack => true);
		SELECT publish_batch('ticks', array_fill('2'::text, '{2000}')) AS taken \gset
		SELECT last_seq('ticks')});
	$action->();

	is(ask($node, "SELECT count(*) FROM read('ticks')"), 0, "$how: the events are gone");
	like(error_of($node, "SELECT read('ticks', $acked)"), qr/^SR001 .*restart/s, "$how: a reader is told why");
	is( ask($node,
			"SELECT publish('ticks', '3');
			SELECT seq > $last, payload, missed >= 2000 FROM consume('ticks', 'skipping', auto_ack => true)"),
		't|3|t', "$how: the next event has a new number, and is delivered after a gap");
	is( ask($node,
			"SELECT reason FROM eviction_gaps WHERE consumer = 'skipping' AND first_seq <= $acked + 1 AND last_seq >= $last"),
		'restart', "$how: the gap is recorded");
}
ask($node, 'TABLE depth');
is(ask($node, $settings), $configured, 'the settings and the reservation remain');
is(sqlstate($node, "SELECT consume('ticks', 'strict')"), 'SR001', 'a strict consumer stops at the gap');
is(ask($node, "SELECT publish('unused', '1'); SELECT seq, missed FROM read('unused', 0)"),
	'1|0', 'a stream that never had an event reports no loss');

# With no sampler, nothing loads the stream between two restarts.
{
	my $quiet = ledger_node('quiet', conf => ['max_worker_processes = 0']);
	my $files = $quiet->data_dir . '/pg_stat/stream_ring.*';
	ask($quiet, "SELECT create_stream('s', durable => false, max_bytes => 65536), create_consumer('s', 'done'), create_consumer('s', 'behind', on_gap => 'skip');
		SELECT post('s', 3); SELECT consume('s', 'behind', auto_ack => true)");
	fail_in_commit($quiet, "SELECT post('s', 5)");
	my $end = ask($quiet, "SELECT post('s', 4); SELECT max(seq) FROM consume('s', 'done', auto_ack => true)");
	$quiet->restart for 1, 2;
	my ($file) = glob $files;
	my $saved = slurp_file($file);
	unlike($saved, qr/pad/, 'a clean shutdown saves no payload');
	is(ask($quiet, "SELECT count(*) FROM consume('s', 'done'); SELECT publish('s', '1'); SELECT seq - $end, missed FROM consume('s', 'done')"),
		"0\n1|0", 'a consumer that had caught up meets no gap');
	is(ask($quiet, "SELECT missed FROM consume('s', 'behind')"), 4, 'and another gets an exact count');

	$quiet->stop('immediate');
	ok(!-e $file, 'an immediate shutdown saves nothing');
	append_to_file($file, $saved);
	$quiet->start;
	is(ask($quiet, "SELECT publish('s', '2'); SELECT seq > $end + 1 FROM read('s')"), 't', 'what an earlier shutdown saved is not believed');

	ask($quiet, 'CREATE DATABASE copy TEMPLATE postgres', 'template1');
	ask($quiet, "SELECT publish('s', '3')", 'copy');
	$quiet->restart;
	is(scalar(() = glob $files), 2, 'each stream has a file');
	ask($quiet, "SELECT drop_stream('s'); DROP DATABASE copy");
	is(scalar(() = glob $files), 0, 'until it or its database is dropped');
	$quiet->stop;
}

my $start = $node->lsn('insert');
ask($node, "SELECT 'SELECT publish(''ticks'', to_json(repeat(''x'', 10000)))' FROM generate_series(1, 200) \\gexec");
is(ask($node, "SELECT pg_current_wal_insert_lsn() - '$start' < 200 * 10000 / 4, pg_relation_size('streams.ticks') <= 8192"),
	't|t', 'events take neither WAL nor disk');

my $standby = new_standby($node, 'standby');
my $last = ask($node, "SELECT publish('ticks', '4'); SELECT last_seq('ticks')");
catch_up($node, $standby);
like(error_of($standby, "SELECT read('ticks')"), qr/memory-only stream "ticks" on a standby/, 'a standby says that it has no events');

dump_and_restore($node, 'restored');
dump_and_restore($node, 'from_standby', source => $standby);
$standby->promote;
for my $copy (
	[ 'promotion', $standby, 'postgres' ], [ 'restore', $node, 'restored' ], [ 'dump of a standby', $node, 'from_standby' ])
{
	my ($how, $server, $database) = @{$copy};
	is(ask($server, "SELECT publish('ticks', '5'); SELECT seq > $last FROM read('ticks') WHERE payload::text = '5'", $database),
		't', "$how: numbers resume above all that were given out");
	is(ask($server, "SELECT sum(missed) + count(*) > 201 FROM consume('ticks', 'skipping', 5000)", $database),
		't', "$how: a consumer gets every event or is told of its loss");
}

done_testing();
