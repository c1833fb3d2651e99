# Consumers, leases, gaps and dedupe ids through a crash, a failover and a dump.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', allows_streaming => 1, conf => ['wal_consistency_checking = generic']);
my $standby = new_standby($node, 'standby');
ask(
	$node, q{
	SELECT create_stream('ids', dedupe_ids => 100), create_stream('jobs'), create_stream('dead'),
		create_stream('lossy', max_events => 10);

	SELECT count(publish('ids', to_json(n), dedupe_id => n)) FROM generate_series(1, 2000) n;
	CHECKPOINT;
	SELECT publish('ids', '2001', dedupe_id => 2001);

	SELECT create_consumer('lossy', 'moved', on_gap => 'skip'), create_consumer('lossy', 'idle');
	SELECT 'SELECT post(''lossy'', 5)' FROM generate_series(1, 6) \gexec
	SELECT count(*) FROM consume('lossy', 'moved', 3, auto_ack => true);

	SELECT create_consumer('jobs', 'workers', partitions => 1, max_attempts => 2, dead_letter => 'dead');
	SELECT post('jobs', 5);
	SELECT nack('jobs', 'workers', max(lease), 0, 'first try') FROM claim('jobs', 'workers', 1)});
my $lease = ask($node, "SELECT lease FROM claim('jobs', 'workers', 1, 3600)");
fail_in_commit($node, "SELECT publish('ids', '0', dedupe_id => 'failed')");
my $open = session($node);
$open->query("BEGIN; SELECT ack('lossy', 'moved', 30)");
ask($node, 'INSERT INTO write_skew VALUES (0)');

my $before = inventory($node);
is_deeply(
	[ grep { /^(gap|lag)[|]lossy/ } @{$before} ],
	[ 'lag|lossy|idle|10|20', 'lag|lossy|moved|7|20', 'gap|lossy|idle|1|20|20|count', 'gap|lossy|moved|1|20|20|count' ],
	'both consumers have lost events');

dump_and_restore($node, 'restored');
catch_up($node, $standby);
$standby->promote;
crash_and_restart($node);

for my $copy ([ 'crash', $node, 'postgres' ], [ 'failover', $standby, 'postgres' ], [ 'dump', $node, 'restored' ])
{
	my ($how, $server, $database) = @{$copy};
	same_inventory(inventory($server, $database), $before, "$how: positions, leases, lag and gaps remain");
	is(ask($server, "SELECT min(seq), count(*) FROM consume('lossy', 'moved')", $database),
		'24|7', "$how: a consumer resumes at its committed position");
	like(error_of($server, "SELECT consume('lossy', 'idle')", $database), qr/^SR001 /, "$how: an unread gap is raised");

	is(ask($server, "SELECT count(*) FROM claim('jobs', 'workers')", $database), 0, "$how: a lease still keeps other workers out");
	is( ask($server,
			"SELECT nack('jobs', 'workers', $lease, 0, 'second try');
			SELECT min(seq), count(*) FROM claim('jobs', 'workers', 1); SELECT count(*) FROM streams.dead", $database),
		"2|1\n1", "$how: attempts count on, to the dead letter");
	like(error_of($server, "SELECT ack_lease('jobs', 'workers', $lease)", $database), qr/^SR005 /, "$how: an ended lease is refused");

	# A dump does not carry dedupe ids.
	next if $how eq 'dump';
	is( ask($server,
			"SELECT publish('ids', to_json(id), dedupe_id => id) FROM unnest('{1902,2001,failed,1800}'::text[]) id;
			SELECT string_agg(payload #>> '{}', ',') FROM read('ids', 2001)", $database),
		'failed,1800', "$how: the latest ids are remembered, but not old or failed ones");
}

done_testing();
