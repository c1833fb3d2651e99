# What snapshots make of a memory-only publisher, which writes no row.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', allows_streaming => 1, conf => [ 'autovacuum = off', 'max_prepared_transactions = 130' ]);
my ($writer, $reader, $other) = map { session($node) } 1 .. 3;
my $create = "SELECT create_stream('s', max_bytes => 65536, durable => false)";
$writer->query("$create; CREATE TABLE orders (id integer)");

my $count = "SELECT count(*) FROM read('s')";
my $overtake = 'SELECT pg_current_xact_id()';

# A row is committed and then announced, after a later transaction has finished.
sub announce_behind_cursor
{
	my ($name) = @_;
	my $before = $reader->query($count);
	$writer->query('BEGIN; INSERT INTO orders VALUES (1)');
	$other->query($overtake);
	$reader->query("BEGIN; DECLARE events CURSOR FOR $count");
	$writer->query("COMMIT; SELECT publish('s', '1')");
	is($reader->query('FETCH events'), $before, "$name: a snapshot without the row has no event");
	is($reader->query("$count; COMMIT"), $before + 1, "$name: the next has");
	return;
}

announce_behind_cursor('one transaction running');

$writer->query('TRUNCATE streams.s');
$reader->query("BEGIN; $overtake");
$other->query($overtake);
my $next_xid = 'SELECT pg_snapshot_xmax(pg_current_snapshot())';
my $xmax = $other->query($next_xid);
$writer->query("SELECT publish('s', '1')");
cmp_ok($other->query($next_xid), '>', $xmax, 'a publisher takes an id');
is($other->query($count), 1, 'and its event is seen at once');

$writer->query("BEGIN; $overtake");
$other->query($overtake);
$reader->query("DECLARE events CURSOR FOR $count");
$writer->query("COMMIT; SELECT publish('s', '1')");
is($reader->query("FETCH events; $count; COMMIT"), "1\n2", 'a reader with an id of its own judges alike');

$other->query("BEGIN; $overtake; PREPARE TRANSACTION 't$_'") for 1 .. 130;
announce_behind_cursor('many running');
$other->query("ROLLBACK PREPARED 't$_'") for 1 .. 130;

# A transaction that waits inside PREPARE is in a snapshot twice.
$other->query("ALTER SYSTEM SET synchronous_commit = local; ALTER SYSTEM SET synchronous_standby_names = 'absent'");
$node->restart;
($writer, $reader, $other, my $preparer) = map { session($node) } 1 .. 4;
$writer->query("SELECT drop_stream('s'); $create");

sub while_preparing
{
	my ($before, $during) = @_;
	$preparer->query('SET synchronous_commit = on; BEGIN; INSERT INTO orders VALUES (0)');
	$before->();
	$preparer->start("PREPARE TRANSACTION 'p'");
	$preparer->await_blocked('IPC');
	$during->();
	$other->query('SELECT pg_cancel_backend(' . $preparer->pid . ')');
	$preparer->finish;
	$other->query("COMMIT PREPARED 'p'");
	return;
}

while_preparing(
	sub { $writer->query("$overtake; SELECT publish('s', '1')") },
	sub { is($reader->query($count), 1, 'a reader counts a preparing transaction once') });
while_preparing(
	sub {
		$writer->query('BEGIN; INSERT INTO orders VALUES (1)');
		$reader->query("$overtake; BEGIN; DECLARE events CURSOR FOR $count");
	},
	sub {
		$writer->query("COMMIT; SELECT publish('s', '1')");
		is($reader->query("FETCH events; $count; COMMIT"), "1\n2", 'and so does a publisher');
	});

# The publisher has its time before the snapshot, and finishes after the first read.
for my $point (qw(append before_commit))
{
	my $before = $reader->query($count);
	$other->query('SELECT pg_advisory_lock(0)');
	$writer->start(at_fault($point, 'hold') . "SELECT publish('s', '1')");
	$writer->await_blocked('Lock');
	my $first = $reader->query("BEGIN ISOLATION LEVEL REPEATABLE READ; $count");
	$other->query('SELECT pg_advisory_unlock(0)');
	$writer->result;
	is($reader->query("$count; SELECT count(*) FROM streams.s; COMMIT"),
		"$first\n$before", "held at $point: REPEATABLE READ repeats its read");
	is($reader->query($count), $before + 1, "held at $point: the next transaction has the event");
}

done_testing();
