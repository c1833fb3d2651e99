# Synchronous commits: writers wait together, and nobody sees an event early.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $primary = ledger_node('primary', allows_streaming => 1);
ask($primary, "SELECT create_stream('a'), create_stream('b')");
my $standby = new_standby($primary, 'standby');
$standby->stop;
$primary->append_conf('postgresql.conf', "synchronous_standby_names = '*'\nsynchronous_commit = remote_apply");
$primary->restart;

# All can wait at once only if none holds a stream while its commit is flushed.
my @writers = map { session($primary) } 1 .. 16;
my @orders = ("post('a', 5), post('b', 5)", "post('b', 5), post('a', 5)");
$writers[$_]->start("SELECT $orders[$_ % 2]") for 0 .. $#writers;
await($primary, "SELECT count(*) = 16 FROM pg_stat_activity WHERE wait_event = 'SyncRep'");
is(ask($primary, "SELECT count(*), last_seq('a'), wait('a', 0, 0.05) FROM read('a')"), '0|0|f', 'an unconfirmed event is not shown');
is(ask($primary, "SELECT wait_event FROM pg_stat_activity, depth WHERE stream = 'a' AND pid = blocking_pid"),
	'SyncRep', 'depth names the commit that holds readers back');

my $reader = session($primary);
$reader->start("SELECT wait('a', 0, 600)");
$reader->await_blocked;
$standby->start;
is_deeply([ map { $_->finish } @writers ], [ ('00000') x 16 ], 'the commits finish once the standby is back');
is($reader->result, 't', 'and wake a reader');
is(ask($standby, "SELECT count(*) FROM read('a')"), 80, 'with remote_apply, the standby has them already');

$writers[$_]->start("SET synchronous_commit = on;" . "SELECT $orders[$_ % 2];" x 30) for 0 .. $#writers;
is_deeply([ map { $_->finish } @writers ], [ ('00000') x 16 ], 'writers that take two streams in opposite orders do not deadlock');

$primary->stop('immediate');
$standby->promote;
is(ask($standby, "SELECT count(*) FROM streams.$_") . discrepancies($standby, $_), 16 * 5 * 31, "a failover loses no confirmed event of $_") for qw(a b);

done_testing();
