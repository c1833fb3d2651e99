# pg_upgrade keeps streams, their numbers and their consumers.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $old = ledger_node('old', allows_streaming => 1);
ask(
	$old, q{
	CREATE ROLE reader;
	SELECT create_stream('orders', dedupe_ids => 100), create_stream('ring', max_bytes => 65536),
		create_stream('emptied'), create_stream('unused'), create_stream('ticks', durable => false, max_bytes => 65536);
	GRANT SELECT ON streams.orders TO reader;
	SELECT create_consumer('orders', 'billing', owner => 'reader'), create_consumer('orders', 'workers', partitions => 2),
		create_consumer('ring', 'slow', on_gap => 'skip');
	CREATE TABLE items (id integer PRIMARY KEY);
	CREATE TRIGGER to_stream AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION capture('unused');
	SELECT post('orders', 100), post('emptied', 10);
	SELECT ack('orders', 'billing', 40), trim_stream('emptied', 10)});

# The old server is on its second timeline, and the new one starts on its first.
$old->stop;
$old->set_standby_mode;
$old->start;
$old->promote;
ask($old, "SELECT 'SELECT post(''ring'', 50)' FROM generate_series(1, 40) \\gexec\nSELECT publish('orders', '0', dedupe_id => 'once')");
fail_in_commit($old, "SELECT post('orders', 5)");
my $last_tick = ask($old, "SELECT publish('ticks', '1'); SELECT last_seq('ticks')");
my $before = inventory($old);
$old->stop;

sub upgrade
{
	my ($name, $libraries, $as_standby) = @_;
	my $node = ledger_node($name, start => 0, allows_streaming => 1, install_path => upgrade_install());
	pg_upgrade_ok($old, $node, "$name: pg_upgrade from " . $old->pg_version . ' to ' . $node->pg_version,
		map { "--$_-options=-c shared_preload_libraries=$libraries" } qw(old new));
	$node->set_standby_mode if $as_standby;
	$node->start;
	$node->promote if $as_standby;
	same_inventory(inventory($node), $before, "$name: all is as it was");
	return $node;
}

# As a standby that is upgraded by rsync, and promoted before it has any WAL.
my $copy = upgrade('not_preloaded', '', 1);
my $upgraded_end = ask($copy, "SELECT last_seq('ring')");
is(sqlstate($copy, "SELECT post('ring', 5); SELECT read('ring', $upgraded_end + 1)"), 'SR002', 'a promotion straight after it forks');
$copy->stop;

my $new = upgrade('preloaded', 'stream_ring');

is( ask(
		$new, q{
		SELECT publish('orders', '0', dedupe_id => 'once'), post('emptied'), post('ring', 50);
		INSERT INTO items VALUES (1);
		SELECT count(*), sum(missed) FROM consume('orders', 'billing');
		SELECT seq > 10, missed FROM read('emptied', 10);
		SELECT key FROM read('unused')}),
	"61|0\nt|0\n1", 'dedupe ids, consumers, numbering and triggers carry on');
is(ask($new, "SELECT publish('ticks', '2'); SELECT seq > $last_tick FROM read('ticks')"), 't', 'a memory-only stream reuses no number');
is(sqlstate($new, "SELECT read('orders', 101)"), 'SR002', 'an earlier fork is remembered');
like(error_of($new, "SELECT drop_stream('unused')"), qr/^2BP01 /, 'a trigger still protects its stream');

crash_and_restart($new);
is(discrepancies($new, 'ring', evicts => 1), '', 'pages from before the upgrade take new events through a crash');

my $end = ask($new, "SELECT last_seq('ring')");
$new->stop;
$new->set_standby_mode;
$new->start;
$new->promote;
is(sqlstate($new, "SELECT post('ring', 5); SELECT read('ring', $end + 1)"), 'SR002', 'a later promotion forks the numbering again');

done_testing();
