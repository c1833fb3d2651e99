# Polling the relation by seq is as safe as read: it stops at a commit in flight,
# and a scan that eviction overtakes says so.  A dump still has all that it sees.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', allows_streaming => 1);
my ($session, $slow, $poller) = map { session($node) } 1 .. 3;

my %polls = (
	'in order' => "SELECT seq FROM streams.%s WHERE seq > 1 ORDER BY seq",
	'with a limit' => "SELECT seq FROM streams.%s WHERE seq > 1 ORDER BY seq LIMIT 10",
	'in no order' => "SELECT seq FROM streams.%s WHERE seq >= 2",
	'in a range' => "SELECT seq FROM streams.%s WHERE seq BETWEEN 2 AND 100",
	'by key' => "SELECT seq FROM streams.%s WHERE seq > 1 AND key = 'k' ORDER BY seq",
	'from a subquery' => "SELECT seq FROM streams.%s WHERE seq > (SELECT 1) ORDER BY seq",
	'through a join' => "SELECT seq FROM (VALUES (1)) p (position) JOIN streams.%s ON seq > position ORDER BY seq",
	'by an expression' => "SELECT seq FROM streams.%s WHERE seq - 1 > 0 ORDER BY seq",
	'backwards' => "SELECT seq FROM (SELECT seq FROM streams.%s WHERE seq > 1 ORDER BY seq DESC LIMIT 10) s ORDER BY seq",
	'by time' => "SELECT seq FROM streams.%1\$s WHERE published_at > (SELECT published_at FROM read('%1\$s', 0, 1)) ORDER BY published_at",
	'through COPY' => "COPY (SELECT seq FROM streams.%s WHERE seq > 1 ORDER BY seq) TO STDOUT",
	'by read' => "SELECT seq FROM read('%s', 1)");

sub polls_give
{
	my ($reader, $stream, $expected, $when) = @_;
	my %got = map { $_ => $reader->query(sprintf $polls{$_}, $stream) =~ tr/\n/ /r } keys %polls;
	is_deeply(\%got, { map { $_ => $expected } keys %polls }, "$stream, $when: every poll gives '$expected'");
	is($reader->query("SELECT max(seq) FROM streams.$stream"), $expected ? 3 : 1, "$stream, $when: max(seq) is a safe position");
	return;
}

sub post_one
{
	my ($stream, $payload) = @_;
	return "SELECT publish('$stream', '$payload', 'k')";
}

# Event 2 waits for a synchronous standby that is not there, while event 3 commits locally.
$session->query("SELECT create_stream('waiting');" . post_one('waiting', 1));
$node->append_conf('postgresql.conf', "synchronous_standby_names = 'absent'\nsynchronous_commit = local");
$node->restart;
($session, $slow, $poller) = map { session($node) } 1 .. 3;
$slow->start('SET synchronous_commit = on;' . post_one('waiting', 2));
$slow->await_blocked('IPC');
$session->query(post_one('waiting', 3));
polls_give($poller, 'waiting', '', 'in flight');

for my $form ([ 'copied', [] ], [ 'inserted', ['--inserts'] ])
{
	my ($target, $options) = @{$form};
	dump_and_restore($node, $target, dump => $options);
	is(ask($node, "SELECT string_agg(payload::text, ' ') FROM read('waiting', on_gap => 'skip')", $target),
		'1 3', "$target: a dump has every event that its snapshot sees");
}

$poller->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
$session->query('SELECT pg_cancel_backend(' . $slow->pid . ')');
$slow->finish;
polls_give($poller, 'waiting', '', 'in flight when the snapshot was taken');
$poller->query('COMMIT');
polls_give($poller, 'waiting', '2 3', 'committed');

SKIP:
{
	skip 'the build has no fault points', 1 if !has_fault_points();
	my $standby = new_standby($node, 'standby');
	for my $durable (qw(true false))
	{
		my $stream = "held_$durable";
		$session->query("SELECT create_stream('$stream', durable => $durable, max_bytes => 1000000);" . post_one($stream, 1) . '; SELECT pg_advisory_lock(0)');
		$slow->start('SET synchronous_commit = local;' . at_fault('before_commit', 'hold') . post_one($stream, 2));
		$slow->await_blocked('Lock');
		$session->query(post_one($stream, 3));
		polls_give($poller, $stream, '', 'in flight');
		catch_up($node, $standby);
		polls_give(session($standby), $stream, '', 'in flight, on a standby') if $durable eq 'true';
		$session->query('SELECT pg_advisory_unlock(0)');
		$slow->result;
		polls_give($poller, $stream, '2 3', 'committed');
	}
}

# Each event is a batch of its own, and does not compress.
my $lap = "SELECT publish('%s', to_json(string_agg(md5(random()::text), ''))) FROM generate_series(1, 300);" x 30;
for my $durable (qw(true false))
{
	for my $order ('seq', 'seq DESC', 'published_at DESC')
	{
		for my $case ([ 'lapped', $lap ], [ 'left alone', '' ])
		{
			my ($fate, $sql) = @{$case};
			$session->query("SELECT drop_stream('scanned', true), create_stream('scanned', max_bytes => 150000, durable => $durable);"
				  . $lap =~ s/%s/scanned/gr);
			my $events = $session->query('SELECT count(*) FROM streams.scanned');
			$poller->query("BEGIN; DECLARE c CURSOR FOR SELECT seq FROM streams.scanned ORDER BY $order; FETCH 1 FROM c");
			$session->query($sql =~ s/%s/scanned/gr);
			my $fetched = 1 + (() = $poller->query('FETCH ALL FROM c; COMMIT') =~ /\d+/g);
			is( ($fetched < $events ? 'short' : 'whole') . ($poller->stderr =~ /WARNING: .*evicted/ ? ', with a warning' : ''),
				$sql ? 'short, with a warning' : 'whole',
				"durable $durable: a cursor by $order that is $fate");
		}
	}
}

done_testing();
