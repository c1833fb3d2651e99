# Logical replication carries no stream, says so, and gets in nobody's way.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $publisher = ledger_node('publisher', allows_streaming => 'logical');
my $subscriber = ledger_node('subscriber');
my $setup = q{SELECT create_stream('orders'), create_consumer('orders', 'billing'),
	create_consumer('orders', 'workers', partitions => 2)};
ask($_, $setup) for $publisher, $subscriber;
ask($publisher, "SELECT post('orders', 10)");

like(error_of($publisher, 'CREATE PUBLICATION named FOR TABLE streams.orders'),
	qr/^0A000 .*logical replication/s, 'a stream cannot be named in a publication');
ask($publisher, 'CREATE PUBLICATION everything FOR ALL TABLES');
is( sqlstate(
		$publisher, q{
		SELECT post('orders', 10);
		SELECT ack('orders', 'billing', 5);
		SELECT ack_lease('orders', 'workers', max(lease)) FROM claim('orders', 'workers');
		SELECT create_consumer('orders', 'brief'); SELECT drop_consumer('orders', 'brief');
		SELECT create_stream('brief'), create_consumer('brief', 'brief'); SELECT declare_stage('brief', 'queue', 10);
		SELECT alter_stream('brief', max_bytes => 65536); TRUNCATE streams.brief; SELECT drop_stream('brief')}),
	'00000', 'FOR ALL TABLES breaks no publish, ack or DDL');

my $own = inventory($subscriber);
my $connection = $publisher->connstr('postgres');
ask($subscriber, "CREATE SUBSCRIPTION everything CONNECTION \$\$$connection\$\$ PUBLICATION everything");
my $states = "FROM pg_subscription_rel WHERE srrelid::regclass::text";
await($subscriber, "SELECT srsubstate = 'r' $states = 'ledger'");
$subscriber->wait_for_log(qr/ERROR: .*stream "orders" does not support logical replication/);
is(ask($subscriber, "SELECT srsubstate IN ('r', 's') $states = 'streams.orders'"), 'f', 'a subscribed stream never looks ready');
await($subscriber, 'SELECT sync_error_count > 0 FROM pg_stat_subscription_stats');

ask($publisher, "SELECT post('orders', 10); SELECT ack('orders', 'billing', 25); TRUNCATE streams.orders; SELECT post('orders')");
await($subscriber, 'SELECT count(*) = 31 FROM ledger');
same_inventory(inventory($subscriber), $own, "tables replicate, and the subscriber's own streams and consumers are untouched");

done_testing();
