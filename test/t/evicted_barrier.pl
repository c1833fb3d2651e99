# A table's later events wait for a barrier that a worker has in an open
# transaction, even once the stream has evicted it.  Other events do not.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my $worker = session($node);

# What the worker does with the barrier, and how its transaction ends.
my $ack = "SELECT ack_lease('s', 'c', min(lease)) FROM claim('s', 'c')";
my %cases = (
	'claimed' => "SELECT count(*) FROM claim('s', 'c')",
	'acknowledged' => $ack,
	'acknowledged with later events' => "$ack; $ack; $ack");
for my $case (sort keys %cases)
{
	for my $end (qw(COMMIT ROLLBACK))
	{
		ask(
			$node, q{
			SELECT create_stream('s', max_events => 20);
			SELECT create_consumer('s', 'c', on_gap => 'skip', partitions => 4);
			CREATE TABLE t (id int PRIMARY KEY);
			SELECT capture_table('t', 's');
			TRUNCATE t;
			INSERT INTO t VALUES (1), (2)});
		$worker->query("BEGIN; $cases{$case}");
		ask($node, join '', map { "INSERT INTO t VALUES ($_);" } 3 .. 32);

		my $gets_events = "SELECT count(*) > 0 FROM claim('s', 'c')";
		is(ask($node, $gets_events), 'f', "$case: nothing overtakes the barrier");
		is( ask($node, "SELECT publish('s', '1', 'other'); SELECT key FROM claim('s', 'c') c, ack_lease('s', 'c', c.lease)"),
			'other', "$case: but for an event that is not the table's");
		$worker->query($end);
		is(ask($node, $gets_events), "$case $end" eq 'claimed COMMIT' ? 'f' : 't', "$case: after $end, only a lease holds others up");
		ask($node, "DROP TABLE t; SELECT drop_stream('s')");
	}
}

done_testing();
