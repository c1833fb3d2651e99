# Each way to dump and restore brings streams back with all that belongs to them.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main');
ask(
	$node, q{
	CREATE ROLE team LOGIN; CREATE ROLE reader LOGIN;
	GRANT CREATE ON SCHEMA streams TO team;
	SELECT create_stream('orders', 3600, 10000000, 100000, max_delivery_seconds => 30, dedupe_ids => 10),
		create_stream('Odd "name".é', payload_type => 'text'), create_stream('bytes', payload_type => 'bytea'),
		create_stream('emptied'), create_stream('unused'), create_stream('changes'),
		create_stream('volatile', durable => false, max_bytes => 65536);
	ALTER TABLE streams.orders OWNER TO team;
	GRANT SELECT ON streams.orders TO reader;
	COMMENT ON TABLE streams.orders IS 'ask the billing team';
	SELECT create_consumer('orders', 'billing', owner => 'reader'), create_consumer('emptied', 'late', on_gap => 'skip'),
		create_consumer('orders', 'workers', partitions => 4, max_attempts => 3, dead_letter => 'changes'),
		create_consumer('volatile', 'watcher');
	SELECT post('orders', 100), post('emptied', 50), publish('volatile', '1');
	SELECT publish('Odd "name".é', E'tab\t, line\n\\\\.\n', ''), publish('Odd "name".é', ''), publish('bytes', '\x00ff5c'::bytea, 7);
	SELECT ack('orders', 'billing', 40), ack('emptied', 'late', 20), trim_stream('emptied', 50);
	CREATE TABLE items (id integer PRIMARY KEY);
	CREATE TRIGGER to_stream AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION capture('changes');
	INSERT INTO items VALUES (1), (2)});
ask($node, "SELECT create_stream('once', dedupe_ids => 3000); SELECT count(publish('once', to_json(i), dedupe_id => i)) FROM generate_series(1, 3500) i");
ask($node, "SELECT create_stream('full', max_bytes => 65536, on_full => 'reject', compression => 'none')");
1 while sqlstate($node, "SELECT publish_batch('full', array_fill('1'::text, '{1500}'))") eq '00000';
fail_in_commit($node, "SELECT post('orders', 10), publish('once', '0', dedupe_id => 'failed')");
ask($node, "SELECT post('orders', 5)");
ask($node, "SELECT create_stream('gone'); SELECT publish_batch('gone', '[1, 2, 3]'); SELECT drop_stream('gone')");
my $original = inventory($node);

sub check_restored
{
	my ($database) = @_;
	same_inventory(inventory($node, $database), $original, "$database: all is as it was");
	is( ask(
			$node, q{
			INSERT INTO items VALUES (3);
			SELECT post('orders'), post('emptied');
			SELECT string_agg(key, ',') FROM read('changes', 0);
			SELECT count(*), sum(missed), max(seq) > 115 FROM consume('orders', 'billing');
			SELECT seq > 50, missed FROM consume('emptied', 'late')}, $database),
		"1,2,3\n66|0|t\nt|30", "$database: triggers, consumers and numbering carry on");
	is( ask(
			$node, q{
			SELECT count(publish('once', to_json(id), dedupe_id => id)) FROM unnest('{501,3500,failed,500}'::text[]) id;
			SELECT string_agg(payload::text, ' ') FROM read('once', 3500)}, $database),
		qq{4\n"failed" "500"}, "$database: the latest committed dedupe ids are known");
	return;
}

for my $way (
	[ 'plain' ],
	[ 'inserts', dump => ['--inserts'] ],
	[ 'column_inserts', dump => [ '--column-inserts', '--rows-per-insert=7' ] ],
	[ 'custom', restore => [] ],
	[ 'one_transaction', restore => ['--single-transaction'] ],
	[ 'parallel', restore => ['--jobs=4'] ],
	[ 'custom', restore => ['--clean'] ],
	[ 'plain', dump => [ '--clean', '--if-exists' ] ])
{
	dump_and_restore($node, @{$way});
	check_restored($way->[0]);
}
like(error_of($node, "SELECT read('orders', 116)", 'plain'), qr/^SR002 /, 'a position from after the dump is refused');
is(sqlstate($node, "SELECT read('orders', " . ask($node, "SELECT last_seq('orders')", 'plain') . ')', dbname => 'parallel'),
	'SR002', 'as is one from another restore of it');
is(sqlstate($node, "SELECT create_stream('gone'); SELECT publish_batch('gone', '[1, 2, 3, 4]'); SELECT read('gone', 3)", dbname => 'inserts'),
	'SR002', 'and one from a stream that was dropped before it');
like(error_of($node, "SELECT drop_stream('changes')", 'parallel'), qr/^2BP01 /, 'a restored trigger still protects its stream');

dump_and_restore($node, 'in_parts', dump => ['--schema-only']);
my $definitions = qr/^(settings|rights|trigger)/;
same_inventory([ grep { /$definitions/ } @{ inventory($node, 'in_parts') } ], [ grep { /$definitions/ } @{$original} ],
	'the schema has settings, grants and triggers');
is(ask($node, 'SELECT sum(events), max(last_seq) FROM depth', 'in_parts'), '0|0', 'and no events');
dump_and_restore($node, 'in_parts', restore => [ '--data-only', '--disable-triggers' ]);
check_restored('in_parts');

dump_and_restore($node, 'partial', dump => ['--exclude-table=streams.emptied']);
same_inventory(inventory($node, 'partial'), [ grep { !/^\w+[|]emptied[|]/ } @{$original} ], 'leaving a stream out spares the others');

dump_and_restore($node, 'no_events', dump => ['--exclude-table-data=streams.orders']);
is(ask($node, "SELECT post('orders'); SELECT seq > 115, missed >= 65 FROM read('orders', 40, on_gap => 'skip')", 'no_events'),
	't|t', 'events left out of a dump are reported lost');

for my $part ('--schema=streams', '--table=streams.*')
{
	my $database = 'only_' . ($part =~ /(\w+)/)[0];
	dump_and_restore($node, $database, dump => [ $part, '--extension=stream_ring' ]);
	same_inventory(inventory($node, $database), [ grep { !/^trigger/ } @{$original} ], "$part restores into an empty database");
}

# One stream by itself has no saved state, so its events must carry the numbering.
ask($node, 'CREATE DATABASE one_stream');
ask($node, 'CREATE EXTENSION stream_ring', 'one_stream');
dump_and_restore($node, 'one_stream', dump => ['--table=streams.orders'],
	messages => qr/\A.*WARNING:  restoring consumer "workers" .* without its dead_letter .*\nDETAIL.*\nHINT.*\n\z/);
same_inventory([ grep { /^events/ } @{ inventory($node, 'one_stream') } ], [ grep { /^events[|]orders/ } @{$original} ],
	'one stream is restored alone');
is(ask($node, "SELECT publish('orders', '1'); SELECT count(*), min(seq) > 115 FROM read('orders', 115)", 'one_stream'),
	'1|t', 'and takes new events');

# An owner who is no superuser, in databases where the extension is ready.
for my $database (qw(owned owned_copy))
{
	ask($node, "CREATE DATABASE $database OWNER team");
	ask($node, 'CREATE EXTENSION stream_ring; GRANT CREATE ON SCHEMA streams TO team', $database);
}
ask($node, "SET ROLE team; SELECT create_stream('own'), create_consumer('own', 'worker');
	SELECT publish_batch('own', '[1, 2, 3]'); SELECT ack('own', 'worker', 2)", 'owned');
{
	local $ENV{PGUSER} = 'team';
	dump_and_restore($node, 'owned_copy', from => 'owned',
		dump => [ '--table=streams.*', '--extension=stream_ring' ], restore => [ '--no-comments', '--no-acl' ]);
}
same_inventory(inventory($node, 'owned_copy'), inventory($node, 'owned'), 'an ordinary owner dumps and restores its streams');

like(
	error_of($node, q{INSERT INTO _saved_state VALUES ('orders', '{"format": 4}')}),
	qr/^0A000 .*"orders".*format 4/s, 'state that a later release saved is refused');

my $restored = inventory($node, 'parallel');
crash_and_restart($node);
same_inventory(inventory($node, 'parallel'), $restored, 'a restore outlasts a crash');

done_testing();
