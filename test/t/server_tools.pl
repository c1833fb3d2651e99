# PostgreSQL's own tools see a stream as they see a table: event triggers, pgaudit
# and the ages that warn of wraparound.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main');
ask(
	$node, q{
	SELECT create_stream('orders'), create_stream('ticks', durable => false, max_bytes => 65536);
	SELECT create_consumer('orders', 'billing'), create_consumer('orders', 'crew', partitions => 2), post('orders', 10)});

my $ages = q{SELECT string_agg(relname, ' ') FROM pg_class
	WHERE relkind = 'r' AND relnamespace::regnamespace::text ~ '^stream' AND (age(relfrozenxid) > %1$d OR mxid_age(relminmxid) > %2$d)};
is(ask($node, sprintf $ages, 100, 0), '', 'new streams, and the tables of the extension, are young');
for my $vacuum ('VACUUM FREEZE', 'VACUUM FULL')
{
	ask($node, 'BEGIN; SELECT FROM ledger FOR SHARE; SAVEPOINT s; SELECT FROM ledger FOR UPDATE; COMMIT;' . 'SELECT txid_current();' x 200);
	isnt(ask($node, sprintf $ages, 1000, 0), '', 'they age');
	ask($node, "SET vacuum_freeze_min_age = 0; $vacuum streams.orders, streams.ticks, streams._saved_state, _saved_state");
	unlike(ask($node, sprintf $ages, 100, 0), qr/orders|ticks|_saved_state/, "and $vacuum makes them young again");
}

ask(
	$node, q{
	CREATE TABLE seen (what text);
	CREATE FUNCTION note() RETURNS event_trigger LANGUAGE plpgsql AS $$
	BEGIN
		INSERT INTO seen SELECT command_tag || ' ' || object_identity FROM pg_event_trigger_ddl_commands();
	END $$;
	CREATE EVENT TRIGGER note ON ddl_command_end EXECUTE FUNCTION note()});
my $seen = 'WITH d AS (DELETE FROM seen RETURNING what) TABLE d';
is(ask($node, "SELECT create_stream('new'); $seen"), 'CREATE TABLE streams.new', 'an event trigger sees create_stream');
is(ask($node, "$_; $seen"), 'ALTER TABLE streams.new', "and $_")
  for "SELECT alter_stream('new', max_events => 5)", "SELECT alter_stream('new', 60, reset => '{max_events}')",
  'ALTER TABLE streams.new SET (max_bytes = 1000000)';
is( ask($node, "BEGIN; SELECT alter_stream('new', max_bytes => 2000000, dedupe_ids => 10);
		SELECT mode FROM pg_locks WHERE relation = 'streams.new'::regclass AND mode !~ '^(AccessShare|RowExclusive)'; ROLLBACK"),
	'ShareUpdateExclusiveLock', 'which takes no lock that stops a reader or a publisher');
ask($node, 'DROP EVENT TRIGGER note');

SKIP:
{
	skip 'pgaudit is not installed for this server', 1 if ask($node, "SELECT count(*) FROM pg_available_extensions WHERE name = 'pgaudit'") == 0;
	for my $libraries ('pgaudit, stream_ring', 'stream_ring, pgaudit')
	{
		$node->append_conf('postgresql.conf', "shared_preload_libraries = '$libraries'");
		$node->restart;
		ask($node, 'CREATE EXTENSION IF NOT EXISTS pgaudit');
		my $audit = "SET pgaudit.log = 'read, write, ddl'; SET pgaudit.log_relation = on; SET pgaudit.log_catalog = off;
			SET pgaudit.log_client = on; SET pgaudit.log_level = notice";
		for my $case (
			[ READ => "SELECT FROM read('orders')" ],
			[ READ => "SELECT read_batch('orders')" ],
			[ READ => "SELECT FROM consume('orders', 'billing')" ],
			[ READ => "SELECT FROM claim('orders', 'crew')" ],
			[ WRITE => "SELECT publish('orders', '1')" ],
			[ WRITE => "SELECT publish_batch('orders', '[1]')" ],
			[ '(WRITE|DDL)' => "SELECT trim_stream('orders', 0)" ],
			[ WRITE => "SELECT erase('orders', 'k')" ],
			[ DDL => "SELECT alter_stream('orders', 3600)" ])
		{
			my ($class, $sql) = @{$case};
			like(error_of($node, "$audit; $sql"), qr/^00000 .*AUDIT: SESSION,\d+,\d+,$class,[A-Z ]+,TABLE,streams[.]orders,/s, "$libraries: logs $sql");
		}
	}
}

done_testing();
