# A write that finds no room fails its transaction, and harms nothing else.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => [ 'autovacuum = off', 'max_worker_processes = 0' ]);
ask($node, "SELECT create_stream('orders'), create_stream('ring', max_bytes => 200000, dedupe_ids => 100); SELECT post('orders', 10)");

# The server ignores SIGXFSZ, so a limit on one backend's files makes its writes
# fail as on a full disk.  The stream is larger than a WAL segment, which so fits.
SKIP:
{
	skip 'prlimit is missing', 1 unless grep { -x "$_/prlimit" } split /:/, $ENV{PATH};
	my $limited = session($node);
	my $limit = sub { system_or_bail('prlimit', '--pid', $limited->pid, "--fsize=$_[0]:") };
	ask($node, "SELECT 'SELECT publish_batch(''large'', array_fill(repeat(''1'', 1000), ''{1000}''))' FROM create_stream('large', compression => 'none'), generate_series(1, 17) \\gexec");
	my $size = -s stream_file($node, 'large');
	my $batch = "publish_batch('large', array_fill(repeat('2', 1000), '{200}'))";

	# The second limit cuts a page in half.
	my $events = 17_000;
	for my $room (0, 100_000)
	{
		$limit->((-s stream_file($node, 'large')) + $room);
		$limited->sqlstate("SELECT post('orders'), $batch");
		like($limited->stderr, qr/could not extend file/, "$room bytes of room: the publish fails, and says why");
		is(discrepancies($node, 'orders'), '', 'its transaction left nothing in another stream');
		is(ask($node, "SELECT count(*), sum(missed) FROM read('large', 0, 100000, 100000000)"), "$events|0", 'the stream can be read');
		$limit->('unlimited');
		$limited->query("SELECT $batch");
		$events += 200;
	}

	$limit->($size);
	$limited->sqlstate("SELECT publish_batch('large', array_fill(repeat('3', 1000), '{20000}'))");
	like($limited->stderr, qr/could not write/, 'pending events that cannot be spilled fail likewise');
	crash_and_restart($node);
	is(ask($node, "SELECT count(*), sum(missed) FROM read('large', 0, 100000, 100000000); SELECT events FROM verify_stream('large')"),
		"$events|0\n$events", 'with room again, the stream has just the committed events, also after a crash');
}

SKIP:
{
	skip 'the build has no fault points', 1 unless has_fault_points();
	my $session = session($node);

	# Only VACUUM moves this stream's pages below its new bound, since no sampler runs.
	ask($node, "SELECT create_stream('shrunk', max_bytes => 1000000, compression => 'none');"
		  . "SELECT post('shrunk', 20, 1000);" x 40
		  . "SELECT alter_stream('shrunk', max_bytes => 200000)");
	my $problems_now = sub { join '', discrepancies($node, 'orders'), map { discrepancies($node, $_, evicts => 1) } qw(ring shrunk) };

	# Fail at every third page in turn, until the statement needs no more than that.
	for my $sql ("SELECT post('orders', 600), post('ring', 900)", 'VACUUM streams.shrunk', 'VACUUM FULL streams.ring')
	{
		my ($failures, $problems) = (0, '');
		while ($session->sqlstate(at_fault('journal_page', 'error', 1 + 3 * $failures) . $sql) ne '00000')
		{
			$session->stderr =~ /fault at point/ or die $session->stderr;
			$failures++;
			$session->query("SELECT post('orders'), post('ring'), post('shrunk')");
			$problems .= $problems_now->() if $failures % 2;
		}
		$session->query('RESET stream_ring.fault_countdown');
		cmp_ok($failures, '>', 1, "$sql: failed at several pages");
		is($problems, '', 'and the streams stayed whole');
	}
	cmp_ok(-s stream_file($node, 'shrunk'), '<', 400_000, 'the shrunk stream has given its disk back');
	crash_and_restart($node);
	is($problems_now->(), '', 'and are whole after a crash');
}
unlike(slurp_file($node->logfile), qr/PANIC|terminated by signal/, 'the server never went down by itself');

done_testing();
