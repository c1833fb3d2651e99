# Calls on one shared consumer that overlap.

use strict;
use warnings;

use StreamRing::Clients;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => ["search_path = 'public, stream_ring'"]);
my ($main, $worker, $other) = map { session($node) } 1 .. 3;

# Each claim fails, and none may slip through while another is failing.
$main->query(
	q{SELECT create_stream('gap', max_events => 100), create_consumer('gap', 'w', partitions => 8);
	SELECT 'SELECT count(publish(''gap'', to_json(i), ''k'' || i)) FROM generate_series(1, 50) i' FROM generate_series(1, 3) \gexec

	SELECT create_stream('held'), create_consumer('held', 'w', partitions => 8);
	SELECT count(publish('held', to_json(i), 'k' || i)) FROM generate_series(1, 100) i;
	SELECT nack('held', 'w', lease, 3600) FROM claim('held', 'w', 1);
	SELECT trim_stream('held', 1);
	SELECT alter_stream('held', retention_seconds => 1000)});
for my $stream (qw(gap held))
{
	my $clients = StreamRing::Clients->new;
	$clients->start($node, "$stream$_", "SELECT seq FROM claim('$stream', 'w', 1, 3600);\n" x 1000) for 1 .. 4;
	$clients->finish;
	is_deeply([ $clients->output, $clients->errors_except('SR001') ], [], "$stream: no worker gets past a loss");
}

# Two keys are in different partitions, and each has a letter and a held event.
my ($low, $high) = split /\n/,
  $main->query("SELECT min(i::text) FROM generate_series(1, 9) i GROUP BY partition_of(i::text, 2) ORDER BY partition_of(i::text, 2)");
$main->query(
	"SELECT create_stream('s'), create_stream('dead');
	SELECT create_consumer('s', 'w', partitions => 2, max_attempts => 1, dead_letter => 'dead');
	SELECT publish('s', '0', key) FROM unnest('{$high,$low,$high,$low}'::text[]) key;
	SELECT nack('s', 'w', lease) FROM claim('s', 'w', 1);
	SELECT nack('s', 'w', lease) FROM claim('s', 'w', 1);
	SELECT alter_consumer('s', 'w', max_attempts => 5);
	SELECT nack('s', 'w', lease, 0) FROM claim('s', 'w', 1);
	SELECT nack('s', 'w', lease, 3600) FROM claim('s', 'w', 1);
	SELECT nack('s', 'w', lease, 0) FROM claim('s', 'w', 1)");

# The worker has the low partition.  retry_now waits for it, and redrive would go from the high one to the low one.
is($worker->query("BEGIN; SELECT key FROM claim('s', 'w', 1)"), $low, 'a worker hangs');
$other->start("SELECT retry_now('s', 'w')");
$other->await_blocked('Lock');
my $redriver = session($node);
$redriver->start("SELECT redrive('s', 'w')");
$redriver->await_blocked('Lock');
is($main->sqlstate("SET lock_timeout = '2s'; SELECT alter_consumer('s', 'w', paused => true)"),
	'00000', 'a redrive that waits for the worker does not hold up a pause');
$worker->query('ROLLBACK');
$_->finish for $other, $redriver;
is($other->stderr . $redriver->stderr, '', 'retry_now and redrive do not deadlock');

done_testing();
