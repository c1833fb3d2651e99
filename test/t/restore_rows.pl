# Restoring events row by row, and many of them at once.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my $admin = session($node);

# The command that restores one event of a batch.
sub row
{
	my ($stream, $seq, $time, $txn) = @_;
	return "INSERT INTO streams.$stream VALUES ($seq, '$time', NULL, '$seq', NULL, $txn, false);";
}

$admin->query("SELECT create_stream('old', retention_seconds => 60)");
is($admin->sqlstate(join '', map { row('old', $_, '2001-01-01', 1) } 1 .. 4),
	'00000', 'a dump restores row by row after its events have expired');

my $now = $admin->query('SELECT now()');
$admin->query("SELECT create_stream('failed');" . row('failed', 1, $now, 1));
$admin->query("SET stream_ring.fault_point = 'before_commit'; SET stream_ring.fault_countdown = 1");
isnt($admin->sqlstate(row('failed', 2, $now, 2)), '00000', 'a row fails inside COMMIT');
$admin->query(row('failed', 3, $now, 2));
is($admin->query("SELECT string_agg(seq::text, ',') FROM streams.failed"), '1,3', 'the next row does not bring it back');

for my $case (qw(none lz4 memory crash))
{
	my $stream = "joined_$case";
	my $options = $case eq 'memory' ? "durable => false, max_bytes => '1MB'" : "compression => '" . codec($case =~ s/crash/zstd/r) . "'";
	my $action = $case eq 'crash' ? 'crash' : 'error';
	$admin->query("SELECT create_stream('$stream', $options);" . join '', map { row($stream, $_, $now, 1) } 1 .. 60);
	$admin->query("SET stream_ring.fault_point = 'before_commit'; SET stream_ring.fault_action = '$action'; SET stream_ring.fault_countdown = 1");
	$admin->sqlstate('BEGIN;' . row($stream, 61, $now, 1) . row($stream, 62, $now, 1) . row($stream, 63, $now, 63) . 'COMMIT');
	if ($action eq 'crash')
	{
		crash_and_restart($node);
		$admin = session($node);
	}
	is($admin->query("SELECT count(*), max(seq), last_seq('$stream') FROM streams.$stream"),
		'60|60|60', "$case: rows that joined a batch go when their COMMIT fails");
	$admin->query(row($stream, 64, $now, 64));
	is($admin->query("SELECT sum(payload::text::int), sum(missed), (SELECT events FROM verify_stream('$stream')) FROM read('$stream', 0)"),
		'1894|0|61', "$case: and the restore goes on, with no gap");
}

# A row that makes a batch of several pages longer, failing at each step in turn.
my $long = q{to_json(repeat('x', 11000))};
for my $action (qw(error crash))
{
	my ($step, @kept) = (0);
	my $long_row = sub { row($action, shift, $now, 1) =~ s/'\d+', NULL/$long, NULL/r };
	$admin->query("SELECT create_stream('$action', compression => 'none');" . join '', map { $long_row->($_) } 1 .. 2);
	while (1)
	{
		$step += $action eq 'crash' ? 4 : 1;
		$admin->query("SET stream_ring.fault_point = 'journal_page'; SET stream_ring.fault_action = '$action';"
			  . "SET stream_ring.fault_countdown = $step");
		last if $admin->sqlstate($long_row->(3)) eq '00000';
		if ($action eq 'crash')
		{
			crash_and_restart($node);
			$admin = session($node);
		}
		push @kept, $admin->query("SELECT events FROM verify_stream('$action')");

		# After a restart a row joins no earlier batch.
		$admin->query("SELECT drop_stream('$action'); SELECT create_stream('$action', compression => 'none');"
			  . join '', map { $long_row->($_) } 1 .. 2)
		  if $action eq 'crash';
	}
	$admin->query('SET stream_ring.fault_countdown = 0');
	like("@kept", qr/^2( 2)+$/, "a row's $action costs none of the rows before it");
	is($admin->query("SELECT batches, events FROM verify_stream('$action')"), '1|3', 'and in the end it joins them');
}

SKIP:
{
	my $status = '/proc/' . $admin->pid . '/status';
	skip 'memory cannot be measured here', 3 if !-r $status || ($ENV{BUILD} // '') eq 'sanitize';
	my $peak_kb = sub { (PostgreSQL::Test::Utils::slurp_file($status) =~ /^VmPeak:\s*(\d+)/m)[0] };
	my $before = $peak_kb->();
	$admin->query("SELECT create_stream('many'); SET work_mem = '1MB';"
		  . "INSERT INTO streams.many SELECT i, now(), (i / 10)::text, '1', NULL, i, true FROM generate_series(1, 500000) i");
	cmp_ok($peak_kb->() - $before, '<', 20_000, 'memory does not grow with the number of transactions restored');
	is($admin->query('SELECT count(*), sum(txn), bool_and(last_in_txn) FROM streams.many'), '500000|125000250000|t', 'and all are there');
	$admin->query('VACUUM streams.many');
	is($admin->query("SELECT sum((SELECT count(*) FROM streams.many WHERE key = k::text)) FROM generate_series(1, 49999, 499) k"),
		1010, 'the summaries of their keys hide none');
}

done_testing();
