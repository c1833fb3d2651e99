# Commands that copy, move or drop relations keep or free what they should,
# whether or not the library is preloaded.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => [ 'allow_in_place_tablespaces = on', 'autovacuum_naptime = 1' ]);
ask($node, "CREATE TABLESPACE elsewhere LOCATION ''");

sub preload
{
	my ($libraries) = @_;
	$node->append_conf('postgresql.conf', "shared_preload_libraries = '$libraries'");
	$node->restart;
	return;
}

sub populate
{
	my ($database) = @_;
	ask($node, "CREATE DATABASE $database");
	ask($node, 'CREATE EXTENSION stream_ring', $database);
	create_ledger($node, $database);
	ask(
		$node, q{
		SELECT create_stream('orders', dedupe_ids => 10), create_stream('ring', max_bytes => 65536),
			create_stream('unused'), create_stream('ticks', durable => false, max_bytes => 1000000);
		SELECT create_consumer('orders', 'billing'), create_consumer('ring', 'slow');
		SELECT 'SELECT post(''ring'', 50), post(''orders'', 5)' FROM generate_series(1, 40) \gexec
		SELECT ack('orders', 'billing', 7), publish('ticks', '1')}, $database);
	fail_in_commit($node, "SELECT post('orders', 5)", $database);
	return inventory($node, $database);
}

my $memory = 'SELECT reserved_bytes, used_bytes, open_streams FROM memory';
my $expected = populate('source');
my @commands = (
	'VACUUM', 'VACUUM FREEZE', 'ANALYZE',
	map({ ("VACUUM FULL $_", "ALTER TABLE $_ SET TABLESPACE elsewhere") } 'streams.orders', 'streams.ring', 'streams.ticks'),
	'ALTER TABLE ALL IN TABLESPACE elsewhere SET TABLESPACE pg_default', 'VACUUM FULL streams.unused, stream_ring._consumer, stream_ring._saved_state');

for my $command (@commands)
{
	is(error_of($node, $command, 'source'), '00000 ', $command);
	same_inventory(inventory($node, 'source'), $expected, 'which keeps everything');
}
is(ask($node, "SELECT count(*) FROM read('ticks')", 'source'), 1, 'and memory-only events too');
is( ask($node, "BEGIN; ALTER TABLE streams.ring SET TABLESPACE elsewhere; SELECT post('ring'); ROLLBACK;
		SELECT post('ring', 5); BEGIN; ALTER TABLE streams.ring SET TABLESPACE elsewhere; SELECT post('ring', 5); COMMIT", 'source')
	  . discrepancies($node, 'ring', dbname => 'source', evicts => 1),
	'', 'a move and a publish share a transaction');
$expected = inventory($node, 'source');
ask($node, 'ALTER TABLE streams.ring SET TABLESPACE pg_default', 'source');
ask($node, 'ALTER DATABASE source SET TABLESPACE elsewhere');
same_inventory(inventory($node, 'source'), $expected, 'a database moves with its streams');

for my $strategy (qw(wal_log file_copy))
{
	ask($node, "CREATE DATABASE $strategy TEMPLATE source STRATEGY $strategy");
	same_inventory(inventory($node, $strategy), $expected, "$strategy: a template's streams are copied");
	ask($node, "SELECT post('orders', 3), publish('ticks', '2')", $strategy);
	is(discrepancies($node, 'orders', dbname => $strategy), '', "$strategy: the copy takes events");
}
same_inventory(inventory($node, 'source'), $expected, 'which leave the template alone');
is(ask($node, "SELECT payload FROM read('ticks')", 'source'), 1, 'also in a memory-only stream');

my $user = session($node, dbname => 'wal_log');
ask($node, 'ALTER DATABASE wal_log IS_TEMPLATE true');
is(sqlstate($node, 'DROP DATABASE wal_log'), '42809', 'a DROP DATABASE fails');
is($user->query("BEGIN; DROP EXTENSION stream_ring CASCADE; ROLLBACK; SELECT payload FROM read('ticks')"),
	2, 'and neither it nor a rolled-back DROP EXTENSION frees a ring');
is($user->sqlstate('DROP EXTENSION stream_ring'), '2BP01', 'streams keep the extension from being dropped unawares');
$user->query('DROP EXTENSION stream_ring CASCADE; CREATE EXTENSION stream_ring');
is($user->query('SELECT count(*) FROM streams'), 0, 'CASCADE drops them');
$user->quit;
ask($node, 'DROP DATABASE file_copy; DROP DATABASE source');
is(ask($node, $memory), '0|0|0', 'dropped databases and extensions give all memory back');

$expected = populate('unloaded');
preload('');
my $hint = qr/^55000 .*shared_preload_libraries/s;
like(error_of($node, $_, 'unloaded'), $hint, "not preloaded: $_")
  for "SELECT publish('orders', '1')", "SELECT read('orders')", 'TABLE streams.orders', 'TABLE depth', "SELECT create_stream('new')";
$node->command_fails_like([ 'pg_dump', 'unloaded' ], qr/shared_preload_libraries/, 'not preloaded: pg_dump fails, rather than leave events out');
is(error_of($node, $_, 'unloaded'), '00000 ', "not preloaded: $_") for @commands;
ask($node, "CREATE DATABASE $_ TEMPLATE unloaded") for qw(copied doomed);
is(sqlstate($node, 'DROP TABLE streams.ring; DROP EXTENSION stream_ring CASCADE', dbname => 'doomed'), '00000', 'not preloaded: DROP EXTENSION');
is(sqlstate($node, 'DROP DATABASE doomed'), '00000', 'not preloaded: DROP DATABASE');
my @changes = map { "ALTER TABLE streams.ring $_" } 'ADD COLUMN note text', 'DROP COLUMN key', 'RENAME key TO other',
	'ENABLE ROW LEVEL SECURITY', "ALTER key SET DEFAULT 'k'", "ADD CHECK (key <> '') NOT VALID", 'RENAME TO other',
	'SET SCHEMA public', 'RESET (max_bytes, compression)';
like(error_of($node, $_, 'unloaded'), $hint, "not preloaded: $_")
  for @changes,
  'CREATE RULE r AS ON INSERT TO streams.ring DO INSTEAD NOTHING',
  'CREATE TRIGGER t BEFORE UPDATE ON streams.ring FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()',
  'DO $$BEGIN ALTER TABLE streams.ring ADD COLUMN note text; END$$';
preload('stream_ring');
same_inventory(inventory($node, $_), $expected, "$_: everything is there once the library is back") for qw(unloaded copied);

done_testing();
