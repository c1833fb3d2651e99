# Logical replication carries no stream, says so, and gets in nobody's way.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

# Before PostgreSQL 18, conflicts are logged only at this level.
my @conf = ('wal_retrieve_retry_interval = 100ms', 'log_min_messages = debug1');
my $publisher = ledger_node('publisher', allows_streaming => 'logical');
my $subscriber = ledger_node('subscriber', conf => \@conf);
my $setup = q{SELECT create_stream('orders'), create_consumer('orders', 'billing'),
	create_consumer('orders', 'workers', partitions => 2), count(create_stream('s' || i)) FROM generate_series(1, 12) i};
ask($_, $setup) for $publisher, $subscriber;
ask($publisher, "SELECT post('orders', 10)");
my $alerts = "SELECT count(*) FROM alerts WHERE alert = 'not_replicated'";

like(error_of($publisher, 'CREATE PUBLICATION named FOR TABLE streams.orders'),
	qr/^0A000 .*logical replication/s, 'a stream cannot be named in a publication');
ask($publisher, 'CREATE PUBLICATION listed FOR TABLE ledger');
is(ask($publisher, $alerts), 0, 'a publication of other tables raises no alert');
SKIP:
{
	skip 'EXCEPT needs PostgreSQL 19', 4 if $publisher->pg_version->major < 19;

	my $alerted = "SELECT count(*), count(*) FILTER (WHERE stream = 'orders') FROM alerts WHERE alert = 'not_replicated'";
	is(error_of($publisher, 'CREATE PUBLICATION most FOR ALL TABLES EXCEPT (TABLE streams.orders)'),
		'00000 ', 'a stream can be left out of a publication');
	is(ask($publisher, $alerted), '12|0', 'and then has no alert');
	ask($publisher, 'ALTER PUBLICATION most SET ALL TABLES EXCEPT (TABLE ledger)');
	is(ask($publisher, $alerted), '13|1', 'until it is included again');
	is(error_of($publisher, 'ALTER PUBLICATION most SET ALL TABLES EXCEPT (TABLE ledger, streams.orders); DROP PUBLICATION most'),
		'00000 ', 'or left out later');
}
ask($publisher, 'CREATE PUBLICATION everything FOR ALL TABLES');

my $connection = $publisher->connstr('postgres');
ask($subscriber, "CREATE SUBSCRIPTION everything CONNECTION \$\$$connection\$\$ PUBLICATION everything");
my $all_ready = "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel";
await($subscriber, $all_ready);
await($publisher, 'SELECT count(*) = 1 FROM pg_replication_slots');
my $sync_errors = $subscriber->pg_version->major < 19 ? 'sync_error_count' : 'sync_table_error_count';
is(ask($subscriber, "SELECT $sync_errors FROM pg_stat_subscription_stats"), 0, 'with more streams than slots, every table syncs');
is(ask($_, $alerts), 13, $_->name . ': each stream has an alert') for $publisher, $subscriber;
is(ask($subscriber, "CREATE ROLE stranger; SET ROLE stranger; $alerts"), 0, 'for those who may see it');
is(sqlstate($subscriber, $_), 'SR001', "the subscriber's stream does not look current: $_")
  for "SELECT read('orders', 0)", "SELECT read('orders', 10)", "SELECT consume('orders', 'billing')";

my $own = inventory($subscriber);
is( sqlstate(
		$publisher, q{
		SELECT post('orders', 10);
		SELECT ack('orders', 'billing', 5);
		SELECT ack_lease('orders', 'workers', max(lease)) FROM claim('orders', 'workers');
		SELECT create_consumer('orders', 'brief'); SELECT drop_consumer('orders', 'brief');
		SELECT create_stream('brief'), create_consumer('brief', 'brief'); SELECT declare_stage('brief', 'queue', 10);
		SELECT declare_stage('orders', 'queue', 10);
		SELECT alter_stream('brief', max_bytes => 65536); TRUNCATE streams.brief; SELECT drop_stream('brief')}),
	'00000', 'FOR ALL TABLES breaks no publish, ack or DDL');
ask($_, 'CREATE TABLE later (id integer PRIMARY KEY)') for $publisher, $subscriber;
ask($publisher, "INSERT INTO later VALUES (1); TRUNCATE streams.orders; SELECT post('orders')");
ask($subscriber, 'ALTER SUBSCRIPTION everything REFRESH PUBLICATION');
await($subscriber, 'SELECT count(*) = 21 AND EXISTS (TABLE later) FROM ledger');
same_inventory(inventory($subscriber), $own, "tables replicate, later ones too, and the subscriber's streams and consumers stay as they are");
is(ask($subscriber, 'SELECT count(*) FROM _budget'), 0, 'as do its stages');
is(ask($subscriber, "SELECT count(*) FROM pg_subscription_rel WHERE srrelid::regclass::text ~ '^(streams[.])?_'"),
	0, "no subscription lists the extension's tables, even after a refresh");
unlike(slurp_file($subscriber->logfile), qr/conflict detected|did not find row/, 'so their changes meet no conflict');

# What pg_createsubscriber does: promote a standby, and subscribe without copying.
ask($publisher, "SELECT seek('orders', 'billing', start_at => 'latest')");
my $converted = new_standby($publisher, 'converted', conf => \@conf);
catch_up($publisher, $converted);
$converted->promote;
my $shared = ask($publisher, "SELECT last_seq('orders')");
ask($converted, "CREATE SUBSCRIPTION converted CONNECTION \$\$$connection\$\$ PUBLICATION everything WITH (copy_data = false)");
ask($publisher, "SELECT post('orders', 5); SELECT ack('orders', 'billing', $shared + 2)");
await($converted, 'SELECT count(*) = 26 FROM ledger');
is(sqlstate($converted, "SELECT read('orders', $shared)"), 'SR001', 'without a copy, too, a reader at the end meets a gap');

ask($converted, "DROP SUBSCRIPTION converted; SELECT publish('orders', '1')");
is(sqlstate($converted, "SELECT consume('orders', 'billing')"), 'SR001', 'after a cutover, so does a consumer');
is(ask($converted, "SELECT missed >= 5 FROM read('orders', $shared, on_gap => 'skip')"), 't', 'which covers what stayed behind');
is(sqlstate($converted, "SELECT read('orders', $shared + 2)"), 'SR002', "and a position of the publisher's is refused");

done_testing();
