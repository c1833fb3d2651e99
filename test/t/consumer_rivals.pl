# Calls on one shared consumer that overlap.

use strict;
use warnings;

use StreamRing::Clients;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => ["search_path = 'public, stream_ring'"]);
my ($main, $worker, $other) = map { session($node) } 1 .. 3;

# Four clients at once run a statement many times.  Returns their output, and then any unexpected errors.
sub race
{
	my ($name, $sql, @expected_errors) = @_;
	my $clients = StreamRing::Clients->new;
	$clients->start($node, "$name$_", "$sql;\n" x 1000) for 1 .. 4;
	$clients->finish;
	return [ (sort { $a <=> $b } $clients->output), $clients->errors_except(@expected_errors) ];
}

# Each claim fails, and none may slip through while another is failing.
$main->query(
	q{SELECT create_stream('gap', max_events => 100), create_consumer('gap', 'w', partitions => 8);
	SELECT 'SELECT count(publish(''gap'', to_json(i), ''k'' || i)) FROM generate_series(1, 50) i' FROM generate_series(1, 3) \gexec});
is_deeply(race('gap', "SELECT seq FROM claim('gap', 'w', 1, 3600)", 'SR001'), [], 'no worker gets past a loss');

# Here the lost event was held, so its key is known.
$main->query(
	q{SELECT create_stream('held'), create_consumer('held', 'w', partitions => 8);
	SELECT count(publish('held', to_json(i), 'k' || i % 10)) FROM generate_series(1, 100) i;
	SELECT nack('held', 'w', lease, 0) FROM claim('held', 'w', 1);
	SELECT trim_stream('held', 1);
	SELECT alter_stream('held', retention_seconds => 1000)});
my $take = "SELECT seq FROM claim('held', 'w', 1, 3600) c, ack_lease('held', 'w', c.lease)";
is_deeply(race('held', $take, 'none'), [ grep { $_ % 10 != 1 } 1 .. 100 ], "nor past one key's loss, while the other keys go on");
is($main->query("SELECT skip_gap('held', 'w'); $take"), "1\n11", 'that key goes on after skip_gap');

# Each of two keys has a letter and a held event.
$main->query(
	"SELECT create_stream('s'), create_stream('dead');
	SELECT create_consumer('s', 'w', partitions => 2, max_attempts => 1, dead_letter => 'dead');
	SELECT publish('s', '0', key) FROM unnest('{a,b,a,b}'::text[]) key;
	SELECT nack('s', 'w', lease) FROM claim('s', 'w', 1);
	SELECT nack('s', 'w', lease) FROM claim('s', 'w', 1);
	SELECT alter_consumer('s', 'w', max_attempts => 5);
	SELECT nack('s', 'w', lease, 0) FROM claim('s', 'w', 1);
	SELECT nack('s', 'w', lease, 3600) FROM claim('s', 'w', 1);
	SELECT nack('s', 'w', lease, 0) FROM claim('s', 'w', 1)");

# The worker has key b.  retry_now waits for it, and so does redrive, once it has taken key a.
is($worker->query("BEGIN; SELECT key FROM claim('s', 'w', 1)"), 'b', 'a worker hangs');
is($main->query("BEGIN; SET LOCAL lock_timeout = '2s'; SELECT retry_now('s', 'w'); ROLLBACK"),
	1, 'retry_now for all keys passes over the one that it has');
$other->start("SELECT retry_now('s', 'w', 'b')");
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
