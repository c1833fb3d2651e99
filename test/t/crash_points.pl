# A crash in the middle of a commit or of DDL, with wal_level = minimal, under
# which the server skips WAL for a relation's new file.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => [ 'wal_level = minimal', 'max_wal_senders = 0', 'max_worker_processes = 0', 'autovacuum = off' ]);
ask($node, "SELECT create_stream('whole'), create_stream('ring', max_bytes => 300000, compression => 'none');
	SELECT post('ring', 3000)");

# Small files are logged at commit, and large ones are synced.
for my $threshold (qw(0 1GB))
{
	ask(
		$node, qq{
		SET wal_skip_threshold = '$threshold';
		BEGIN; SELECT create_stream('new'); SELECT post('new', 1000); COMMIT;
		SELECT create_stream('resized'), create_stream('rewritten'), create_stream('empty');
		SELECT post('resized', 1000), post('rewritten', 1000);
		BEGIN; SELECT alter_stream('resized', max_bytes => 1000000); SELECT post('resized', 10); COMMIT;
		BEGIN; SELECT alter_stream('new', max_bytes => 65536); ROLLBACK;
		VACUUM FULL streams.rewritten;
		SELECT post('new'), post('resized'), post('rewritten')});
	crash_and_restart($node);
	ask($node, "SELECT post('empty')");
	is(discrepancies($node, $_), '', "wal_skip_threshold $threshold: $_ stream") for qw(new resized rewritten empty);
	ask($node, "SELECT drop_stream(s) FROM unnest('{new,resized,rewritten,empty}'::text[]) s; DELETE FROM ledger WHERE stream <> 'ring'");
}

SKIP:
{
	skip 'the build has no fault points', 1 unless has_fault_points();

	my $publish = "SELECT post('whole', 1000), post('ring', 1000)";
	for my $case (
		[ 'append', 1, $publish ], [ 'append', 2, $publish ],
		[ 'journal_page', 1, $publish ], [ 'journal_page', 6, $publish ],
		[ 'evict', 1, $publish ], [ 'before_commit', 1, $publish ],
		[ 'before_commit', 1, "SELECT alter_stream('whole', max_bytes => 65536), post('whole')" ],
		[ 'rewrite', 1, 'VACUUM FULL streams.whole' ],
		[ 'journal_page', 8, 'VACUUM FULL streams.whole' ])
	{
		my ($point, $count, $sql) = @{$case};
		my $offset = -s $node->logfile;
		is(sqlstate($node, at_fault($point, 'crash', $count) . $sql), '08006', "$point $count: crashed");
		$node->wait_for_log(qr/reinitializing.*ready to accept/s, $offset);
		is(discrepancies($node, 'whole'), '', "$point $count: the transaction left nothing");
		ask($node, "SELECT post('whole', 100), post('ring', 100)");
		is(discrepancies($node, 'whole') . discrepancies($node, 'ring', evicts => 1), '', "$point $count: publishing goes on");
	}

	# The newest pages lie beyond the new bound, and are moved down in several steps.
	for my $case ([ 'compact', 1 ], [ 'compact', 2 ], [ 'journal_page', 50 ])
	{
		my ($point, $count) = @{$case};
		my $name = "shrinking, $point $count";
		my $stream = "shrunk_${point}_$count";
		ask($node, "SELECT create_stream('$stream', compression => 'none');"
			  . "SELECT post('$stream', 50, 10000);" x 10
			  . "SELECT alter_stream('$stream', max_bytes => 2000000)");
		my $held = "SELECT count(*), min(seq), max(seq) FROM streams.$stream";
		my $before = ask($node, $held);
		my $offset = -s $node->logfile;
		is(sqlstate($node, at_fault($point, 'crash', $count) . "VACUUM streams.$stream"), '08006', "$name: crashed");
		$node->wait_for_log(qr/reinitializing.*ready to accept/s, $offset);
		is(ask($node, $held) . discrepancies($node, $stream, evicts => 1), $before, "$name: no event is harmed");
		ask($node, "SELECT post('$stream', 50, 10000); VACUUM streams.$stream");
		crash_and_restart($node);
		is(discrepancies($node, $stream, evicts => 1), '', "$name: publishing goes on");
		cmp_ok(-s stream_file($node, $stream), '<', 2_200_000, "$name: and the next VACUUM gives the disk back");
	}

	# A later commit lies behind one that never finishes.
	my ($gate, $stalled) = map { session($node) } 1 .. 2;
	$gate->query('SELECT pg_advisory_lock(0)');
	$stalled->start(at_fault('before_commit', 'hold') . "SELECT post('whole', 10)");
	$stalled->await_blocked('Lock');
	ask($node, "SELECT post('whole', 10); CHECKPOINT");
	kill_and_recover($node, $stalled->pid);
	is(discrepancies($node, 'whole'), '', 'a commit cut short by a crash holds no later one back');
}

done_testing();
