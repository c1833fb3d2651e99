# After a promotion, a rewind or a point-in-time recovery, a position from the
# lost history is refused, and the others carry on.

use strict;
use warnings;

use File::Copy qw(copy);
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $old = ledger_node('old', allows_streaming => 1, has_archiving => 1, conf => ['wal_keep_size = 128MB']);
ask($old, "SELECT create_stream('orders'), create_stream('quiet'), create_consumer('orders', 'billing')");
my $new = new_standby($old, 'new');
ask($old, "SELECT post('orders', 100), post('quiet', 100); SELECT ack('orders', 'billing', 100); SELECT pg_create_restore_point('hundred')");

# The standby gets this transaction's events, but not its commit.
my ($gate, $stalled) = map { session($old) } 1 .. 2;
if (has_fault_points())
{
	ask($old, "SELECT create_stream('held'), post('held', 10)");
	$gate->query('SELECT pg_advisory_lock(0)');
	$stalled->start(at_fault('before_commit', 'hold') . "SELECT post('held', 5)");
	$stalled->await_blocked('Lock');
	ask($old, "SELECT post('held', 10)");
}
catch_up($old, $new);
$new->stop;
$gate->quit;
$stalled->result if has_fault_points();
ask($old, "SELECT post('orders', 10), post('quiet', 10); SELECT ack('orders', 'billing', 110)");
my $segment = ask($old, 'SELECT pg_walfile_name(pg_switch_wal())');
await($old, "SELECT last_archived_wal >= '$segment' FROM pg_stat_archiver");
$old->stop;

# The server's history ends at 100, and a client is at 110.
sub check_fork
{
	my ($node, $how) = @_;
	like(error_of($node, "SELECT read('orders', 110)"), qr/^SR002 .*position 100/s, "$how: the lost position is refused at once");
	ask($node, "SELECT post('orders', 20)");
	check_positions($node, $how);
	return;
}

sub check_positions
{
	my ($node, $how) = @_;
	my $session = session($node);
	is($session->sqlstate("SELECT $_"), 'SR002', "$how: $_")
	  for "read('orders', 110)", "read('orders', 101, on_gap => 'skip')", "wait('orders', 110)", "read('quiet', 110)";
	is($session->query("SELECT count(*), sum(missed), min(seq) > 110, max(seq) < 2 ^ 53 FROM read('orders', 100)"),
		'20|0|t|t', "$how: a client at the fork gets all new events, under new numbers");
	is($session->query("SELECT lag_events, lost_events FROM delivery_age WHERE consumer = 'billing'"),
		'20|0', "$how: the jump is neither lag nor loss");
	is(discrepancies($node, 'orders'), '', "$how: events and rows agree");
	return;
}

$new->start;
my $waiter = session($new);
$waiter->start("SELECT wait('orders', 100, 600)");
$waiter->await_blocked;
$new->promote;
check_fork($new, 'promotion');
is($waiter->result, 't', 'a wait carries on through the promotion');
is(sqlstate($new, "SELECT $_('orders', 'billing', 110)"), 'SR002', "$_ refuses the lost position") for qw(ack seek);
SKIP:
{
	skip 'the build has no fault points', 2 unless has_fault_points();
	is(sqlstate($new, "SELECT read('held', 15)"), 'SR002', 'a position in a commit that did not reach the standby is refused');
	is(discrepancies($new, 'held'), '', 'and the events behind that commit are served');
}
crash_and_restart($new);
check_positions($new, 'crash after promotion');
my $promoted_seq = ask($new, "SELECT last_seq('orders')");

my $conf = PostgreSQL::Test::Utils::tempdir() . '/postgresql.conf';
copy($old->data_dir . '/postgresql.conf', $conf) or die "could not copy: $!";
command_ok([ 'pg_rewind', '--no-sync', '--target-pgdata=' . $old->data_dir, '--source-server=' . $new->connstr('postgres') ], 'pg_rewind');
copy($conf, $old->data_dir . '/postgresql.conf') or die "could not copy: $!";
$old->enable_streaming($new);
$old->start;
catch_up($new, $old);
check_positions($old, 'rewound standby');
same_inventory(inventory($old), inventory($new), 'the rewound server has the new history');

$new->stop;
$old->promote;
is( ask($old, "SELECT post('orders'); SELECT count(*), sum(missed) FROM read('orders', 100); SELECT count(*) FROM read('orders', $promoted_seq)"),
	"21|0\n1", 'failing back keeps the positions of the shared history');
is(sqlstate($old, "SELECT read('orders', $_)"), 'SR002', 'and remembers each fork') for 110, $promoted_seq + 1;

my $recovered = PostgreSQL::Test::Cluster->new('recovered');
await($old, "SELECT last_archived_wal IS NOT NULL AND NOT EXISTS (SELECT FROM pg_ls_archive_statusdir() WHERE name LIKE '%.ready') FROM pg_stat_archiver");
$recovered->init_from_backup($old, 'new', has_restoring => 1, standby => 0);
$recovered->append_conf('postgresql.conf',
	"recovery_target_name = 'hundred'\nrecovery_target_timeline = 1\nrecovery_target_action = promote\narchive_mode = off");
$recovered->start;
await($recovered, 'SELECT NOT pg_is_in_recovery()');
check_fork($recovered, 'point-in-time recovery');
is(sqlstate($recovered, "SELECT read('orders', $promoted_seq)"), 'SR002', 'a position from a sibling history is refused too');

done_testing();
