# Events that were dropped or evicted inside COMMIT are a loss only if that
# COMMIT succeeds: after a crash, on a standby and after its promotion.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

plan skip_all => 'this build has no fault points' if ($ENV{STREAM_RING_BUILD} // 'release') eq 'release';

# With no sampler, nothing settles a stream but the test.
my @conf = ("search_path = 'public, stream_ring'", 'max_worker_processes = 0');
my $node = new_node('main', allows_streaming => 1, conf => \@conf);
my $standby = new_standby($node, 'standby');
my $db = session($node);
$db->query('CREATE TABLE flushed ()');

# Starts a transaction that stops just before its commit record, and flushes what it has logged.
sub stall
{
	my ($sql) = @_;
	my $session = session($node);
	$db->query('SELECT pg_advisory_lock(0)');
	$session->query("SET stream_ring.fault_point = 'before_commit'; SET stream_ring.fault_action = 'hold'; SET stream_ring.fault_countdown = 1");
	$session->start($sql);
	$session->await_blocked('Lock');
	flush();
	return $session;
}

sub flush
{
	$db->query('INSERT INTO flushed DEFAULT VALUES');
	$node->wait_for_catchup($standby);
	return;
}

sub crash
{
	crash_and_restart($node);
	$db = session($node);
	flush();
	return;
}

sub lost
{
	my ($on, $stream) = @_;
	return $on->safe_psql('postgres', "SELECT lost_events FROM delivery_age WHERE stream = '$stream'");
}

sub full_stream
{
	my ($stream, $policy) = @_;
	$db->query("SELECT create_stream('$stream', max_events => 3, on_full => '$policy'), create_consumer('$stream', 'c')");
	$db->query("SELECT publish_batch('$stream', '[1, 2, 3]')");
	return;
}

full_stream('crashed', 'drop_newest');
my $stalled = stall("SELECT publish_batch('crashed', '[4, 5]')");
is(lost($node, 'crashed') . lost($standby, 'crashed'), '00', 'a drop in flight is no loss yet, on either server');
crash();
is(lost($node, 'crashed') . lost($standby, 'crashed'), '00', 'nor once a crash has ended its transaction');
is($db->query("SELECT last_seq('crashed')"), 3, 'and the stream ends where it did');

full_stream('committed', 'drop_newest');
$stalled = stall("SELECT publish_batch('committed', '[4, 5]')");
$db->query('SELECT pg_advisory_unlock(0)');
$stalled->finish;
crash();
is(lost($node, 'committed') . lost($standby, 'committed'), '22', 'a drop that committed is a loss');

full_stream('cancelled', 'drop_newest');
$stalled = stall("SELECT publish_batch('cancelled', '[4, 5]')");
$db->query("SELECT publish('cancelled', '6')");
$db->query('SELECT pg_cancel_backend(' . $stalled->pid . ')');
$stalled->finish;
flush();
is(lost($standby, 'cancelled'), 1, 'a standby counts the drop that committed, and not the one before it that failed');
crash();
is(lost($node, 'cancelled'), 1, 'as does the server after a crash');

full_stream('evicted', 'drop_oldest');
$db->query("SELECT ack('evicted', 'c', max(seq)) FROM consume('evicted', 'c')");
$stalled = stall("SELECT publish_batch('evicted', '[4, 5]')");
$db->query("SELECT publish_batch('evicted', '[6, 7, 8]')");
crash();
is(lost($node, 'evicted') . lost($standby, 'evicted'), '00', 'events evicted from a commit that a crash ended are no loss');
is($db->query("SELECT string_agg(payload::text, ' ') FROM consume('evicted', 'c')"), '6 7 8', 'and their consumer meets no gap');

full_stream('oversized', 'drop_oldest');
$db->query("SELECT ack('oversized', 'c', max(seq)) FROM consume('oversized', 'c')");
$stalled = stall("SELECT publish_batch('oversized', '[4, 5, 6, 7, 8]')");
is($standby->safe_psql('postgres', "SELECT last_seq('oversized'), count(*) FROM read('oversized', 3)"),
	'3|0', 'a standby stops before a commit in flight that has skipped its first events');
$db->query('SELECT pg_advisory_unlock(0)');
$stalled->finish;
flush();
is(lost($standby, 'oversized'), 2, 'and counts them once it has committed');

$db->query("SELECT create_stream('aged', retention_seconds => 0.5)");
$stalled = stall("SELECT publish_batch('aged', '[1, 2]')");
crash();
$db->query('SELECT pg_sleep(0.5)');
is(sqlstate($_, "SELECT FROM read('aged', 0)"), '00000', 'a crashed commit that expires before any writer comes is no loss')
  for $standby, $node;

$db->query("SELECT create_stream('truncated'), publish('truncated', '1')");
$stalled = stall("SELECT publish_batch('truncated', '[2, 3]')");
crash();
$db->query('TRUNCATE streams.truncated');
is(sqlstate($node, "SELECT FROM read('truncated', 1)"), '00000', 'nor is one that TRUNCATE is the first to meet');

full_stream('promoted', 'drop_newest');
$db->query("SELECT create_stream('expired', retention_seconds => 0.5)");
$stalled = stall("SELECT publish_batch('promoted', '[4, 5]'), publish_batch('expired', '[1, 2]')");
$db->query('SELECT pg_sleep(0.5)');
is(sqlstate($standby, "SELECT FROM read('expired', 0)"), '00000', 'a commit that expires in flight is no loss on a standby');
$standby->promote;
is(lost($standby, 'promoted'), 0, 'a promotion ends the commit too');
is(sqlstate($standby, "SELECT FROM read('promoted', 5)"), 'SR002', 'and knows that the old server may have used its numbers');

done_testing();
