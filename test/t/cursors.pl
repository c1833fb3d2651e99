# A cursor that fails gives up its own locks, even in a later subtransaction.
# What its earlier rows did stands, and so must the locks that guard that.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my ($holder, $rival) = map { session($node) } 1 .. 2;
$rival->query('SET lock_timeout = 20');

sub new_stream
{
	my ($durable) = @_;
	$durable //= 'false';
	$holder->query(
		qq{SELECT drop_stream('s', true), create_stream('s', max_bytes => 65536, durable => $durable);
		SELECT create_consumer('s', 'one'), create_consumer('s', 'many', partitions => 1);
		SELECT publish_batch('s', '[1, 2]')});
	return;
}

# Leaves $holder in a transaction where a cursor has run the query and failed.
sub fail_after
{
	my ($query, $durable) = @_;
	new_stream($durable);
	$holder->query("BEGIN; DECLARE c CURSOR FOR SELECT CASE n WHEN 1 THEN (SELECT count(q::text) FROM ($query) q) ELSE 1 / n END"
		  . ' FROM generate_series(1, 0, -1) n; FETCH c; SAVEPOINT p');
	$holder->sqlstate('FETCH c') eq '22012' or BAIL_OUT('the cursor did not fail');
	$holder->query('ROLLBACK TO p');
	return;
}

my @conflicts = (
	[ "publish('s', '3')", "drop_stream('s')" ],
	[ "drop_stream('s')", "publish('s', '3')" ],
	[ "alter_stream('s', max_bytes => 131072)", "publish('s', '3')" ],
	[ "trim_stream('s', 1)", "drop_stream('s')" ],
	[ "consume('s', 'one')", "consume('s', 'one')" ],
	[ "ack('s', 'one', 1)", "consume('s', 'one')" ],
	[ "ack('s', 'one', 1)", "drop_stream('s')" ],
	[ "create_consumer('s', 'new')", "drop_stream('s')" ]);
for my $conflict (@conflicts)
{
	my ($first, $later) = @{$conflict};
	fail_after("SELECT $first");
	is($rival->sqlstate("SELECT $later"), '55P03', "$later waits for $first");
	$holder->query('ROLLBACK');
}

for my $durable (qw(true false))
{
	fail_after("SELECT publish('s', '3', 'a')", $durable);
	is($rival->sqlstate('BEGIN; LOCK streams.s NOWAIT'), '55P03', "durable $durable: pending events keep their stream locked");
	$rival->query('ROLLBACK');
	is($holder->query("COMMIT; SELECT seq, key FROM read('s', 2)"), '3|a', "durable $durable: and are published");
}

fail_after("SELECT claim('s', 'many')");
is($rival->sqlstate("SELECT count(*) FROM claim('s', 'many')") . ' ' . $rival->stdout, '00000 0', 'a claimed partition is passed over');
$holder->query('ROLLBACK');

new_stream();
for my $ack (qw(false true))
{
	$holder->query("BEGIN; DECLARE c CURSOR FOR SELECT seq FROM consume('s', 'one', auto_ack => $ack);"
		  . 'SAVEPOINT p; FETCH c; ROLLBACK TO p');
	is($rival->sqlstate("SELECT consume('s', 'one')"), '55P03', "auto_ack $ack: a cursor that outlives a rollback keeps its consumer");
	$holder->query('ROLLBACK');
}
$holder->query("BEGIN; SAVEPOINT p; SELECT consume('s', 'one'); ROLLBACK TO p");
is($rival->query("SELECT count(*) FROM consume('s', 'one')"), 2, 'a statement that is rolled back does not');

done_testing();
