# A hot standby serves reads, waits and the views, and follows DDL on the primary.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $primary = ledger_node('primary', allows_streaming => 1, conf => ['wal_consistency_checking = generic']);
ask(
	$primary, q{
	SELECT create_stream('orders'), create_stream('ring', max_bytes => 100000), create_consumer('orders', 'billing');
	SELECT post('orders', 10); SELECT ack('orders', 'billing', 4)});
my $standby = new_standby($primary, 'standby', conf => 'hot_standby_feedback = on');
my $reader = session($standby);

same_inventory(inventory($standby), inventory($primary), 'a base backup has the streams');
is($reader->query("SELECT last_seq, events FROM read_batch('orders', 7)"), '10|3', 'read_batch');
is(sqlstate($standby, "TABLE stream_ring.$_"), '00000', "the view $_") for qw(depth_history alerts audit memory);
like(error_of($standby, "SELECT read('orders', 11)"), qr/^SR002 .*standby/s, 'a position that is ahead of the standby');
is(sqlstate($standby, "SELECT wait('orders', 11, 0.05)"), 'SR002', 'a wait for one that it never reaches');

for my $write (
	"SELECT publish('orders', '1')", "INSERT INTO streams.orders (payload) VALUES ('1')",
	"SELECT create_stream('new')", "SELECT alter_stream('orders', 60)",
	"SELECT trim_stream('orders', 1)", "SELECT drop_stream('orders')",
	'TRUNCATE streams.orders', 'ALTER TABLE streams.orders SET (max_events = 1)',
	"SELECT create_consumer('orders', 'new')", "SELECT drop_consumer('orders', 'billing')",
	"SELECT ack('orders', 'billing', 5)", "SELECT seek('orders', 'billing', 0)",
	"SELECT consume('orders', 'billing', auto_ack => true)")
{
	is($reader->sqlstate($write), '25006', "refused: $write");
}

is($reader->query("SELECT wait('orders', 10, 0.05)"), 'f', 'a wait times out');
for my $wait ("wait('orders', 10, 600)", "wait_any('{ring,orders}', '{0,11}', 600)")
{
	$reader->start("SELECT $wait");
	$reader->await_blocked;
	ask($primary, "SELECT post('orders')");
	is($reader->result, 't', "replay ends $wait");
}

$reader->start("SELECT seq FROM read('ring', 0, wait_seconds => 600)");
$reader->await_blocked;
ask($primary, "SELECT post('ring')");
is($reader->result, 1, 'a read that waits gets the event that replay brings');

$reader->start("SELECT wait('ring', 2, 600)");
$reader->await_blocked;
ask($primary, "SELECT post('ring', 2)");
is($reader->result, 't', 'a wait that is ahead of the standby lets replay catch up');

my $snapshot = session($standby);
$snapshot->query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
fail_in_commit($primary, "SELECT post('orders', 3)");
ask($primary, "SELECT post('orders')");
catch_up($primary, $standby);
is($snapshot->query("SELECT count(*) FROM read('orders'); COMMIT"), 12, 'an old snapshot sees no later event');
is(discrepancies($standby, 'orders'), '', 'a failed commit is neither shown nor reported lost');

# Replay overwrites pages while they are read.
my $writers = start_writers($primary, 'ring');
my ($position, $accounted, $wrong) = (0, 0, 0);
my $read_on = sub {
	my @row = split /[|]/, $reader->query(
		"SELECT coalesce(max(seq), $position), count(*) + coalesce(sum(missed), 0), count(*) FILTER (WHERE l.id IS NULL)
		FROM read_text('ring', $position, 100000, on_gap => 'skip') e LEFT JOIN ledger l ON l.payload = e.payload");
	($position, $accounted, $wrong) = ($row[0], $accounted + $row[1], $wrong + $row[2]);
};
while ($position < 3000)
{
	$reader->query("SELECT wait('ring', $position)");
	$read_on->();
}
$writers->kill_kill;
await($primary, "SELECT count(*) = 0 FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()");
catch_up($primary, $standby);
$read_on->();
is($wrong, 0, 'under load, each event read has its row');
is($accounted, ask($primary, "SELECT count(*) FROM ledger WHERE stream = 'ring'"), 'and delivered plus missed is published');

for my $change (
	"SELECT alter_stream('ring', max_bytes => 65536)", "SELECT alter_stream('ring', max_bytes => 1000000)",
	"SELECT trim_stream('ring', last_seq('ring') - 5)", 'VACUUM FULL streams.ring', 'TRUNCATE streams.ring')
{
	ask($primary, "$change; SELECT post('ring', 20)");
	catch_up($primary, $standby);
	my $events = "SELECT count(*), md5(string_agg(e::text, '')) FROM read('ring', 0, 100000, on_gap => 'skip') e";
	is($reader->query($events), ask($primary, $events), "an open connection follows: $change");
}

ask($primary, "SELECT create_stream('brief', retention_seconds => 0.5); SELECT post('brief')");
catch_up($primary, $standby);
await($standby, "SELECT count(*) = 0 FROM read('brief')");
is(sqlstate($standby, "SELECT read('brief', 0)"), 'SR001', 'events expire on the standby');

dump_and_restore($primary, 'from_standby', source => $standby);
same_inventory(inventory($primary, 'from_standby'), inventory($primary), 'a dump of the standby has everything');
ask($primary, 'DROP DATABASE from_standby');

crash_and_restart($standby);
catch_up($primary, $standby);
same_inventory(inventory($standby), inventory($primary), 'the standby recovers from its own crash');

$reader = session($standby);
my $old_end = $reader->query("SELECT last_seq('ring')");
$reader->start("SELECT wait('ring', $old_end, 600)");
$reader->await_blocked;
ask($primary, "SELECT drop_stream('ring')");
is($reader->finish, '42P01', 'a drop is not held up by a wait, and ends it');
ask($primary, "SELECT create_stream('ring'); SELECT publish('ring', '1')");
catch_up($primary, $standby);
is($reader->query("SELECT seq > $old_end, payload, missed FROM read('ring', 0)"), 't|1|0', 'a new stream of that name continues above the old');
is($reader->sqlstate("SELECT read('ring', $old_end)"), 'SR002', 'and refuses a position in that');

# The standby runs no DDL, and must still forget dropped streams.
$standby->append_conf('postgresql.conf', 'stream_ring.max_streams = 5');
$standby->restart;
my @states;
for (1 .. 8)
{
	ask($primary, "SELECT drop_stream('passing', if_exists => true); SELECT create_stream('passing')");
	catch_up($primary, $standby);
	push @states, sqlstate($standby, "SELECT read('passing')");
}
is_deeply(\@states, [ ('00000') x 8 ], 'dropped streams do not count against max_streams');

done_testing();
