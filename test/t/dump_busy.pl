# Dumps and base backups of streams that are full, forked or being written.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $node = ledger_node('main', allows_streaming => 1);

# Single events fill each stream, and a restore brings them in one transaction.
ask($node, 'CREATE DATABASE full_streams');
ask($node, 'CREATE EXTENSION stream_ring', 'full_streams');
create_ledger($node, 'full_streams');
my $filler = session($node, dbname => 'full_streams');
for my $policy (qw(drop_oldest drop_newest reject))
{
	for my $shape (
		[ 'single', 'NULL', 1, 500, 'none' ], [ 'batched', 'NULL', 20, 40, 'none' ],
		has_codecs() ? [ 'compressed', 'NULL', 20, 80, 'lz4' ] : (), [ 'counted', 100, 10, 15, codec('lz4') ])
	{
		my ($name, $max_events, $events, $times, $compression) = @{$shape};
		my $stream = "${policy}_$name";
		$filler->query("SELECT create_stream('$stream', 3600, 65536, $max_events, '$policy', compression => '$compression'),"
			  . "create_consumer('$stream', 'slow', on_gap => 'skip')");
		$filler->sqlstate("SELECT post('$stream', $events);" x $times);
	}
}
is($filler->query('SELECT count(*) FROM streams WHERE evicted_by_size + dropped_events + rejected_events > 0'), has_codecs() ? 12 : 9, 'every stream has overflowed');
my $full = inventory($node, 'full_streams');

# Outside one transaction each INSERT would be a batch, and take more room.
for my $way (['full_plain'], [ 'full_parallel', restore => ['--jobs=3'] ], [ 'full_inserts', dump => ['--inserts'], restore => ['--single-transaction'] ])
{
	dump_and_restore($node, @{$way}, from => 'full_streams');
	same_inventory(inventory($node, $way->[0]), $full, "$way->[0]: full streams return whole, with their gaps");
}
is(sqlstate($node, "SELECT post('reject_counted', 10)", dbname => 'full_plain'), 'SR003', 'a restored stream is still full');

ask($node, "SELECT create_stream('whole'), create_stream('ring', max_bytes => 1000000)");
my $writers = start_writers($node, 'whole', 'ring');
await_writes($node, 1000);
dump_and_restore($node, 'busy_plain');
dump_and_restore($node, 'busy_parallel', restore => ['--jobs=3']);
$node->backup('busy');
await_writes($node, 500);
$writers->kill_kill;
my $after_backup = ask($node, "SELECT last_seq('whole')");

my $copy = PostgreSQL::Test::Cluster->new('copy');
$copy->init_from_backup($node, 'busy');
$copy->start;
for my $target ([ $node, 'busy_plain' ], [ $node, 'busy_parallel' ], [ $copy, 'postgres' ])
{
	my ($server, $database) = @{$target};
	my $name = $server->name . " $database";
	ask($server, "SELECT post('whole'), post('ring')", $database);
	is(discrepancies($server, 'whole', dbname => $database), '', "$name: events match the rows that were copied");
	is(discrepancies($server, 'ring', dbname => $database, evicts => 1), '', "$name: a full stream loses nothing silently");
}
is(sqlstate($copy, "SELECT post('whole', 20000); SELECT read('whole', $after_backup)"),
	'SR002', 'a started base backup refuses a position from after it');
$copy->stop;

SKIP:
{
	skip 'the build has no fault points', 1 unless has_fault_points();
	ask($node, "SELECT create_stream('held'); SELECT post('held', 3)", 'full_streams');
	my ($gate, $stalled) = map { session($node, dbname => 'full_streams') } 1 .. 2;
	$gate->query('SELECT pg_advisory_lock(0)');
	$stalled->start(at_fault('before_commit', 'hold') . "SELECT post('held', 4)");
	$stalled->await_blocked('Lock');
	ask($node, "SELECT post('held', 5)", 'full_streams');
	dump_and_restore($node, 'in_flight', from => 'full_streams');
	is(discrepancies($node, 'held', dbname => 'in_flight'), '', 'a dump has the events behind a commit in flight');
	$gate->quit;
	$stalled->result;
}

# Each restore forks the numbering, and the next dump must carry that.
ask($node, "SELECT create_stream('forked'), create_consumer('forked', 'reader'); SELECT post('forked', 10)", 'full_streams');
fail_in_commit($node, "SELECT post('forked', 5)", 'full_streams');
my ($from, @lost) = ('full_streams');
for my $database (qw(first second third))
{
	push @lost, ask($node, "SELECT post('forked', 10); SELECT last_seq('forked') + 1", $from);
	dump_and_restore($node, $database, from => $from, $database eq 'second' ? (restore => ['--jobs=3']) : ());
	$from = $database;
}
is(discrepancies($node, 'forked', dbname => 'third'), '', 'unused numbers and forks raise no gap');
is(ask($node, "SELECT lag_events, lost_events FROM delivery_age WHERE consumer = 'reader'", 'third'), '40|0', 'and are no lag');
is(sqlstate($node, "SELECT read('forked', $_)", dbname => 'third'), 'SR002', 'a position beyond an earlier dump is refused') for @lost;

done_testing();
