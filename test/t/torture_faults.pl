# Fails the first, second, ... fault point of each kind of work in turn, with an
# error, a FATAL and a crash.  Nothing may be left behind, and every stream must
# hold exactly what committed.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

# With no background worker, the connection under test is the one that recovers.
my $node = new_node(
	'main',
	conf => [
		'stream_ring.max_memory = 32MB',
		'stream_ring.max_streams = 100',
		"search_path = 'public, stream_ring'",
		'autovacuum = off',
		'max_worker_processes = 0',
		'jit = off',
		'log_statement = none',
		'wal_consistency_checking = generic',
	]);
my $judge = session($node);
plan skip_all => 'this build has no fault points'
  unless $judge->query("SELECT count(*) FROM pg_settings WHERE name = 'stream_ring.fault_action'");
seed();
$judge->query(slurp_file('test/torture/fault_points.sql'));

# Each scenario has the streams a and b.  "before" runs with no fault, and
# "crashed" is a transaction that a crash ends just before its commit record.
my @scenarios = (
	{
		name   => 'publish with savepoints',
		points => 'publish append before_commit',
		work   => "BEGIN; CALL put('a', 2, 100); SAVEPOINT s; CALL put('a', 2, 100); ROLLBACK TO s;"
		  . "CALL put('a', 1, 9000); COMMIT"
	},
	{
		name    => 'publish that spills',
		points  => 'spill',
		only    => 'spill',
		options => 'max_bytes => 6000000',
		work    => "SET work_mem = '1MB'; CALL put('a', 25, 100000)"
	},
	{
		name    => 'commit to two streams with dedupe ids',
		points  => 'append before_commit',
		options => 'max_bytes => 65536, dedupe_ids => 100',
		before  => "CALL put('a', 3, 100)",
		work    => "BEGIN; CALL put('b', 2, 100); CALL put('a', 2, 100); COMMIT"
	},
	{
		name   => 'eviction',
		points => 'evict append',
		evicts => 1,
		before => "CALL put('a', 20, 1000);" x 4,
		work   => "CALL put('a', 40, 1000)"
	},
	{
		name        => 'eviction of compressed batches',
		points      => 'evict append',
		compression => codec('lz4'),
		evicts      => 1,
		before      => "CALL put('a', 300, 100);" x 5,
		work        => "CALL put('a', 300, 100)"
	},
	{
		name    => 'growing',
		durable => 'journal_page before_commit',
		before  => "CALL put('a', 20, 1000)",
		work    => "BEGIN; SELECT alter_stream('a', max_bytes => 200000); CALL put('a', 1, 100); COMMIT"
	},
	{
		name    => 'shrinking',
		durable => 'journal_page before_commit',
		evicts  => 1,
		options => 'max_bytes => 200000',
		before  => "CALL put('a', 20, 1000);" x 5,
		work    => "BEGIN; SELECT alter_stream('a', max_bytes => 65536); CALL put('a', 1, 100); COMMIT"
	},
	{
		name    => 'giving disk back',
		durable => 'compact journal_page',
		evicts  => 1,
		options => 'max_bytes => 400000',
		before  => "CALL put('a', 20, 1000);" x 15 . "SELECT alter_stream('a', max_bytes => 65536)",
		work    => "VACUUM streams.a; CALL put('a', 1, 100)"
	},
	{
		name    => 'rewriting',
		durable => 'rewrite journal_page',
		options => 'max_bytes => 65536, dedupe_ids => 100',
		before  => "CALL put('a', 20, 1000)",
		work    => "VACUUM FULL streams.a; CALL put('a', 1, 100)"
	},
	{
		name    => 'scrubbing after a trim',
		durable => 'erase journal_page',
		evicts  => 1,
		before  => "CALL put('a', 4, 3000);" x 3 . "SELECT trim_stream('a', last_seq('a') - 3)",
		options => 'max_bytes => 1000000',
		work    => "SELECT scrub_stream('a'); CALL put('a', 1, 100)"
	},
	{
		name        => 'scrubbing a compressed batch',
		durable     => 'erase journal_page',
		compression => codec('lz4'),
		evicts      => 1,
		before      => "CALL put('a', 300, 100); SELECT trim_stream('a', last_seq('a') - 100)",
		options     => 'max_bytes => 1000000',
		work        => "SELECT scrub_stream('a'); CALL put('a', 1, 100)"
	},
	{
		name    => 'recovery',
		points  => 'recovery',
		durable => 'settle_void',
		before  => "CALL put('a', 3, 100)",
		crashed => "CALL put('a', 3, 100)",
		work    => "CALL put('a', 1, 100)"
	});

sub with_fault
{
	my ($action, $point, $countdown, $sql) = @_;
	my $offset = -s $node->logfile;
	my $victim = session($node);
	$victim->query("SET stream_ring.fault_action = $action; SET stream_ring.fault_point = '$point';"
		  . "SET stream_ring.fault_countdown = $countdown");
	my $sqlstate = $victim->sqlstate($sql);
	my ($hit) = $victim->stderr =~ /fault at point "(\w+)"/;

	if ($action eq 'crash' && $sqlstate eq '08006')
	{
		$node->wait_for_log(qr/by signal 9:.*ready to accept/s, $offset);
		$judge = session($node);
		return ('crash', $victim);
	}
	BAIL_OUT($victim->stderr) if !$hit && $sqlstate ne '00000';
	$node->poll_query_until('postgres', 'SELECT count(*) = 0 FROM pg_stat_activity WHERE pid = ' . $victim->pid)
	  if $hit && $action eq 'fatal';
	return ($hit, $victim);
}

# Returns the name of the point that failed, if the work got that far.
sub trial
{
	my ($scenario, $durable, $action, $countdown, $problems) = @_;
	my $options = $scenario->{options} // 'max_bytes => 65536';
	$options .= sprintf ", compression => '%s'", $scenario->{compression} // 'none';

	$judge->query("SELECT create_stream(name, durable => $durable, $options) FROM unnest('{a,b}'::text[]) name;"
		  . ($scenario->{before} // ''));
	with_fault('crash', 'before_commit', 1, $scenario->{crashed}) if $scenario->{crashed};
	my ($hit, $victim) = with_fault($action, $scenario->{only} // '', $countdown, $scenario->{work});

	# The connection that failed stays open, so whatever it holds stays held.
	my $forgets = $durable eq 'false' && ($scenario->{crashed} || ($hit // '') eq 'crash');
	my $check = sprintf 'SELECT leftovers(%d, %d::boolean, %d::boolean)', $victim->pid,
	  $scenario->{evicts} // 0, $forgets ? 1 : 0;
	my @found = $judge->query($check);

	# The same work must now succeed, on the same connection if that survived.
	my $retrier = $action eq 'error' ? $victim : $judge;
	$retrier->query("SET stream_ring.fault_countdown = 0; $scenario->{work}");
	push @found, $judge->query($check),
	  $judge->query("SELECT drop_stream('a'), drop_stream('b') \\gset\nDELETE FROM event;"
		  . 'SELECT m FROM memory m WHERE used_bytes + reserved_bytes + open_streams > 0');
	push @{$problems}, map { "point $countdown (" . ($hit // 'none') . "): $_" } grep { length } @found;
	return $hit;
}

for my $scenario (@scenarios)
{
	for my $durable (qw(true false))
	{
		my $name = "$scenario->{name}, " . ($durable eq 'true' ? 'durable' : 'memory-only');
		my (@points, @problems);

		while (my $hit = trial($scenario, $durable, 'error', @points + 1, \@problems))
		{
			push @points, $hit;
		}
		note "$name: @points";
		my %reached = map { $_ => 1 } @points;
		my @wanted = map { split ' ', $_ // '' } $scenario->{points}, $durable eq 'true' ? $scenario->{durable} : ();
		is_deeply([ grep { !$reached{$_} } @wanted ], [], "$name: reaches its fault points") if @wanted;
		is_deeply(\@problems, [], "$name: an error leaves nothing behind");

		# The quick form tries the costly failures at one point, chosen by the seed.
		for my $action (qw(fatal crash))
		{
			@problems = ();
			for my $countdown (is_long_run() ? 1 .. @points : 1 + int rand @points)
			{
				trial($scenario, $durable, $action, $countdown, \@problems)
				  or push @problems, "point $countdown was not reached";
			}
			is_deeply(\@problems, [], "$name: $action leaves nothing behind");
		}
	}
}

unlike(slurp_file($node->logfile), qr/PANIC|inconsistent page|WARNING: .*(?:leak|not closed)/,
	'the server reports no leak and no damage');

done_testing();
