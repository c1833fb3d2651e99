# What is gone stays gone after a crash, and a number that was seen is not reused.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main');
my $held = q{SELECT stream, count(seq), min(seq), max(seq)
	FROM streams LEFT JOIN LATERAL read(stream, max_events => 100000) ON true GROUP BY 1 ORDER BY 1};

ask(
	$node, q{
	SELECT create_stream('aged', retention_seconds => 0.5), create_stream('aged_raised', retention_seconds => 0.5),
		create_stream('counted', max_events => 100), create_stream('sized', max_bytes => 65536, compression => 'none'),
		create_stream('shrunk'), create_stream('trimmed'), create_stream('truncated'), create_stream('aborted');
	SELECT 'SELECT post(stream, 50) FROM streams' FROM generate_series(1, 20) \gexec
	CHECKPOINT});
await($node, "SELECT sum(events) = 0 FROM depth WHERE stream LIKE 'aged%'");
ask(
	$node, q{
	SELECT trim_stream('trimmed', 425), alter_stream('shrunk', max_events => 150);
	TRUNCATE streams.truncated;
	SELECT alter_stream('aged_raised', retention_seconds => 3600);
	BEGIN; SELECT post('aborted', 5); ROLLBACK});
fail_in_commit($node, "SELECT post('aborted', 5)");
ask($node, "SELECT post('aborted', 5)");
fail_in_commit($node, "SELECT post('aborted', 2000)");
my $open = session($node);
$open->query("BEGIN; SELECT post('aborted', 5)");
ask($node, 'INSERT INTO write_skew VALUES (0)');

my $expected = ask($node, $held);
my ($sized) = $expected =~ /^(sized[|]\d{3}[|]\d{3}[|]1000)$/m;
is( $expected, join("\n",
		'aborted|1005|1|1010', 'aged|0||', 'aged_raised|0||', 'counted|100|901|1000',
		'shrunk|150|851|1000', $sized, 'trimmed|575|426|1000', 'truncated|0||'),
	'events are evicted, trimmed and aborted');

crash_and_restart($node);
is(ask($node, $held), $expected, 'none returns after a crash');
ask($node, "SELECT alter_stream(stream, 86400, 100000000, reset => '{max_events}') FROM streams");
is(ask($node, $held), $expected, 'or when the bounds are raised');
crash_and_restart($node);
is(ask($node, $held), $expected, 'or after another crash');
ask($node, 'VACUUM FREEZE; SELECT post(stream) FROM streams');
is(discrepancies($node, 'aborted'), '', 'numbers of failed commits raise no gap');
is(discrepancies($node, $_, evicts => 1), '', "$_: the loss is still reported") for qw(aged counted sized shrunk trimmed truncated);
like(error_of($node, "SELECT read('trimmed', 400)"), qr/^SR001 .*trim/s, 'with its reason');

# A restored stream's first publish jumps by a random distance, and then fails.
SKIP:
{
	skip 'needs fault points', 1 if !has_fault_points();
	my $session = session($node);
	for my $stream (map { "jumped$_" } 1 .. 12)
	{
		$session->query("SELECT create_stream('$stream'); INSERT INTO streams.$stream VALUES (1, now(), NULL, '1')");
		$session->sqlstate(at_fault('append', 'error') . "SELECT publish('$stream', '2')");
		$session->query("TRUNCATE streams.$stream");
	}
	crash_and_restart($node);
	my $jumped = "FROM streams WHERE stream LIKE 'jumped%'";
	is(ask($node, "SELECT publish(stream, '3') $jumped; SELECT sum((read_batch(stream)).events) $jumped"),
		12, 'a TRUNCATE after that covers no later event');
}

# Stops the WAL writer in its sleep, where it holds no lock, and returns its pid.
sub stop_wal_writer
{
	my $asleep = "FROM pg_stat_activity WHERE backend_type = 'walwriter' AND wait_event = 'WalWriterMain'";
	while (1)
	{
		await($node, "SELECT true $asleep");
		my $pid = ask($node, "SELECT pid $asleep") or next;
		kill 'STOP', $pid;
		return $pid if ask($node, "SELECT true $asleep");
		kill 'CONT', $pid;
	}
	return;
}

# With the WAL writer stopped, nothing but a reader flushes an asynchronous commit.
my %readers = (
	read => "SELECT max(seq) FROM read('seen')",
	read_batch => "SELECT last_seq FROM read_batch('seen')",
	scan => 'SELECT max(seq) FROM streams.seen',
	consume => "SELECT max(seq) FROM consume('seen', 'worker')",
	last_seq => "SELECT last_seq('seen')",
	last_published_seq => "SELECT last_published_seq('seen')",
	depth => "SELECT last_seq FROM depth WHERE stream = 'seen'");
ask($node, "SELECT create_stream('seen'), create_consumer('seen', 'worker')");
for my $reader (sort keys %readers)
{
	my $session = session($node);
	my $wal_writer = stop_wal_writer();
	$session->query("SET synchronous_commit = off; SELECT publish('seen', '\"$reader\"')");
	my $seq = $session->query($readers{$reader});
	kill_and_recover($node, $wal_writer);
	is(ask($node, "SELECT publish('seen', '0'); SELECT payload FROM read('seen', $seq - 1, 1)"),
		qq{"$reader"}, "a number from $reader outlasts a crash with synchronous_commit off");
}

done_testing();
