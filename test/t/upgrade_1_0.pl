# A server of release 1.0.0 crashes, restarts with this library, and is updated,
# its standby first.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use StreamRing::Update;
use Test::More;

plan skip_all => "release 1.0.0 is built from git's history, which is not here" unless released_install('1.0.0');

my $node = ledger_node('primary', install_path => released_install('1.0.0'), allows_streaming => 1);
ask(
	$node, q{
	CREATE ROLE team LOGIN; CREATE ROLE reader LOGIN; CREATE ROLE stranger LOGIN;
	GRANT CREATE ON SCHEMA streams, public TO team;
	SELECT create_stream('orders', dedupe_ids => 100), create_stream('wrapped', max_bytes => 65536),
		create_stream('words', payload_type => 'text'), create_stream('bytes', payload_type => 'bytea'),
		create_stream('volatile', durable => false, max_bytes => 65536), create_stream('unused'),
		create_stream('changes'), create_stream('dead'), create_stream('jobs'), create_stream('ids', dedupe_ids => 10),
		create_stream('strict', max_events => 10, on_full => 'reject'),
		create_stream('choosy', max_events => 2, on_full => 'drop_newest');
	ALTER TABLE streams.orders OWNER TO team;
	GRANT SELECT ON streams.orders TO reader;
	SELECT create_consumer('orders', 'billing', owner => 'reader'), create_consumer('volatile', 'watcher', on_gap => 'skip'),
		create_consumer('wrapped', 'skipper', on_gap => 'skip'), create_consumer('wrapped', 'sleeper'),
		create_consumer('wrapped', 'crew', on_gap => 'skip', partitions => 2),
		create_consumer('jobs', 'workers', partitions => 4, max_attempts => 3, dead_letter => 'dead'),
		create_consumer('strict', 'plain'), create_consumer('strict', 'shared', partitions => 8);
	SELECT post('orders', 100), publish('words', 'é', 'k'), publish('bytes', '\x00ff'::bytea), publish('volatile', '1');
	SELECT publish('ids', to_json(i), dedupe_id => i) FROM generate_series(1, 5) i;
	SELECT format('SELECT post(%L, 10, 300)', 'wrapped') FROM generate_series(1, 60) \gexec
	SELECT format('SELECT publish(%L, %L, %L)', s, i, 'k') FROM unnest('{strict,choosy}'::text[]) s, generate_series(1, 10) i \gexec
	SELECT ack('strict', 'plain', 10), ack_lease('strict', 'shared', max(lease), 3) FROM claim('strict', 'shared');
	SELECT ack('orders', 'billing', 40), count(*) FROM consume('wrapped', 'skipper', 5, auto_ack => true);
	SELECT ack_lease('wrapped', 'crew', max(lease)) FROM claim('wrapped', 'crew', 5);
	SELECT publish('jobs', to_json(i), i % 8) FROM generate_series(1, 40) i;
	SELECT nack('jobs', 'workers', max(lease), 3600, 'the target is down') FROM claim('jobs', 'workers');
	SELECT create_stream('stuck'), create_consumer('stuck', 'c', partitions => 1, max_attempts => 1);
	SELECT publish('stuck', '1', k) FROM unnest('{bad,good,bad}'::text[]) k;
	SELECT nack('stuck', 'c', lease, 0, 'no good') FROM claim('stuck', 'c', 1);
	SELECT create_stream('mail'), create_consumer('mail', 'c', partitions => 1, max_attempts => 1, dead_letter => 'dead');
	SELECT publish('mail', '{"to": "nobody"}', 'k');
	SELECT nack('mail', 'c', lease, 0, 'no such address') FROM claim('mail', 'c', 1);
	SELECT count(*) FROM claim('mail', 'c');
	SELECT create_stream('fleeting', max_events => 8), create_consumer('fleeting', 'c', on_gap => 'skip', partitions => 3);
	SELECT format('SELECT publish(%L, %L)', 'fleeting', i) FROM generate_series(1, 8) i \gexec
	CREATE TABLE in_hand AS SELECT lease, max(seq) FROM generate_series(2, 3) n, claim('fleeting', 'c', n, 3600) GROUP BY lease;
	SELECT format('SELECT publish(%L, %L)', 'fleeting', i) FROM generate_series(9, 14) i \gexec
	SELECT declare_stage('orders', 'kafka', 1000, when_full => 'blocks');
	CREATE TABLE items (id integer PRIMARY KEY, secret text);
	CREATE TRIGGER to_stream AFTER INSERT OR UPDATE OR DELETE ON items
		FOR EACH ROW EXECUTE FUNCTION capture('changes', 'exclude=secret');
	INSERT INTO items VALUES (1, 'x');

	REVOKE EXECUTE ON FUNCTION create_stream, read FROM PUBLIC;
	GRANT EXECUTE ON FUNCTION create_stream, read TO team WITH GRANT OPTION;
	REVOKE EXECUTE ON FUNCTION publish(text, text, "any", anycompatible) FROM PUBLIC;
	REVOKE SELECT ON memory FROM PUBLIC;
	GRANT SELECT (pool_bytes) ON memory TO reader;
	SET ROLE team;
	GRANT EXECUTE ON FUNCTION read TO reader;
	CREATE VIEW backlog AS SELECT * FROM delivery_age;
	CREATE MATERIALIZED VIEW sizes AS SELECT stream, events FROM depth;
	CREATE FUNCTION firing() RETURNS SETOF alerts LANGUAGE sql AS 'SELECT * FROM stream_ring.alerts';
	CREATE VIEW first_orders WITH (security_barrier) AS SELECT * FROM read('orders', 0, 3);
	CREATE VIEW all_orders AS SELECT * FROM streams.orders;
	CREATE FUNCTION announce(n integer) RETURNS void BEGIN ATOMIC SELECT publish('orders', to_json(n)); END;
	CREATE TABLE marks (key text, seq bigint DEFAULT last_seq('orders'));
	CREATE POLICY past ON marks USING (seq <= last_seq('orders'))});
my ($lease, $leased) = split /[|]/, ask($node, "SELECT max(lease), count(*) FROM claim('jobs', 'workers', 3, 3600)");
fail_in_commit($node, "SELECT post('orders', 10)");
ask($node, "SELECT post('orders', 5)");

# What 1.0.0 shows of the streams that take no events before the update.
my $still = "stream NOT IN ('orders', 'changes', 'strict', 'volatile', 'ids', 'fleeting')";
my $state = qq{
	SELECT stream, owner, retention_seconds, max_bytes, max_events, on_full, payload_type, durable, dedupe_ids, declared
		FROM streams ORDER BY 1;
	SELECT stream, published_events, evicted_by_size, dropped_events, first_seq, last_seq, events
		FROM streams JOIN depth USING (stream) WHERE $still ORDER BY 1;
	SELECT format('SELECT %L, md5(string_agg((seq, published_at, key, payload)::text, '''')) FROM streams.%1\$I', stream)
		FROM streams WHERE $still ORDER BY stream \\gexec
	SELECT stream, consumer, owner, acked_seq, on_gap, last_ack_at, partitions, max_attempts, dead_letter
		FROM consumers WHERE $still OR stream = 'orders' ORDER BY 1, 2;
	SELECT stream, consumer, lag_events, lost_events FROM backlog WHERE $still ORDER BY 1, 2;
	SELECT stream, consumer, first_seq, last_seq, events, reason FROM eviction_gaps WHERE $still ORDER BY 1, 2, 3;
	SELECT stream, point FROM audit WHERE kind = 'stage';
	SELECT * FROM first_orders};
my @before = split /\n/, ask($node, $state);
my $delays = ask($node, "SELECT leased_until, attempts, last_error FROM partitions WHERE stream = 'jobs' AND leased_until > now() ORDER BY 1");
my $new_delays = q{
	SELECT retry_at, attempts, last_error FROM held_keys WHERE stream = 'jobs'
	UNION SELECT leased_until, 1, NULL FROM leases WHERE stream = 'jobs' ORDER BY 1};

my $rights = dumped_rights($node);

my $old_dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
$node->command_ok([ 'pg_dump', '--format=custom', "--file=$old_dump", $node->connstr('postgres') ], 'release 1.0.0 makes a dump');
ask($node, 'CREATE INDEX by_partition ON marks (partition_of(key, 4))');

# What that release allowed while its library was not preloaded.
ask($node, "SELECT create_stream('spoilt'), create_consumer('spoilt', 'c'), declare_stage('spoilt', 'queue'), publish('spoilt', '1')");
for my $libraries ('', 'stream_ring')
{
	$node->append_conf('postgresql.conf', "shared_preload_libraries = '$libraries'");
	$node->restart;
	ask($node, 'ALTER TABLE streams.spoilt ADD COLUMN note text') if $libraries eq '';
}

my $standby = new_standby($node, 'standby');
$standby->stop;
use_install($standby, undef);
$standby->start;
ask($node, "SELECT post('orders', 3)");
catch_up($node, $standby);
is(ask($standby, 'SELECT count(*) FROM streams.orders'), 108, 'an upgraded standby follows the old primary');

$node->stop('immediate');
use_install($node, undef);
$node->start;

is( sqlstate(
		$node, q{
		SELECT post('orders', 2); SELECT publish('volatile', '2', 'k'), publish('ids', '5', dedupe_id => 5);
		SELECT publish_bytea('ids', NULL) WHERE false; SELECT last_published_seq('orders');
		INSERT INTO streams.ids (payload) VALUES ('6'); INSERT INTO items VALUES (2, 'y'); UPDATE items SET secret = 'z' WHERE id = 2}),
	'00000', 'before the update, publishing and capture work');
is( sqlstate(
		$node, q{
		BEGIN; ALTER TABLE items ADD note text DEFAULT 'none', DISABLE TRIGGER to_stream; ALTER TABLE items ENABLE TRIGGER to_stream;
		ALTER TABLE items SET UNLOGGED; ALTER TABLE items RENAME TO things; TRUNCATE things;
		CREATE TRIGGER again AFTER INSERT ON things FOR EACH ROW EXECUTE FUNCTION capture('words');
		DROP TRIGGER again ON things; DROP TABLE things; ROLLBACK}),
	'00000', 'and so do commands on a captured table');
is(sqlstate($node, "INSERT INTO marks VALUES ('k', 0)"), '00000', 'a table with an index on partition_of takes rows');
is(sqlstate($node, "SELECT publish_batch('strict', '[11, 12, 13]')"), '00000', 'a full stream gives up what was acknowledged');
is(sqlstate($node, "SELECT publish('strict', '14')"), 'SR003', 'and nothing else');

my $names_update = qr/^55000 .*ALTER EXTENSION stream_ring UPDATE/s;
for my $sql (
	"SELECT * FROM read('orders')", "SELECT * FROM claim('jobs', 'workers')", "SELECT ack('orders', 'billing', 41)",
	"SELECT create_stream('more')", "SELECT alter_stream('orders', 60)", "CALL soak('orders', 100, 100)",
	"SELECT declare_stage('orders', 'x')", 'TABLE depth', 'TABLE alerts', 'TABLE _saved_state',
	'CREATE TABLE streams.more (seq bigint, published_at timestamptz, key text, payload json) USING stream_ring')
{
	like(error_of($node, $sql), $names_update, "$sql names the command to run");
}
like(error_of($standby, "SELECT * FROM read('orders')"), $names_update, 'as does the standby');
is(sqlstate($node, 'TABLE streams.spoilt'), 'XX001', 'a stream whose columns were changed is refused');
is(sqlstate($node, 'DROP TABLE streams.spoilt'), '00000', 'and can be dropped');

like(error_of($node, 'ALTER EXTENSION stream_ring UPDATE'), qr/^2BP01 .*index (public[.])?by_partition/s, 'an index on a function that has gone is named');
ask($node, 'DROP INDEX by_partition');

like(
	error_of($node, "BEGIN; CREATE MATERIALIZED VIEW stuck AS SELECT * FROM read('orders') WITH NO DATA;
		\\set ON_ERROR_ROLLBACK on\nALTER EXTENSION stream_ring UPDATE;"),
	qr/^2BP01 .*materialized view (public[.])?stuck/s, 'what cannot be carried over is named, and not dropped');

like(
	error_of($node, 'BEGIN; CREATE VIEW orphan AS SELECT * FROM _save(); ALTER EXTENSION stream_ring UPDATE;'),
	qr/^2BP01 .*view (public[.])?orphan/s, 'so is a view of what has gone');

like(
	error_of($node, "BEGIN; CREATE FUNCTION given() RETURNS void BEGIN ATOMIC SELECT publish('orders', '1'); END;
		ALTER FUNCTION given OWNER TO stranger; ALTER EXTENSION stream_ring UPDATE;"),
	qr/^42501 .*role stranger may not define its function (public[.])?given/s, 'so is a function whose owner may not create one');

my $updater = session($node);
$updater->query('BEGIN; ALTER EXTENSION stream_ring UPDATE; CHECKPOINT');
crash_and_restart($node);
like(error_of($node, 'TABLE depth'), $names_update, 'a crash undoes an update that had not committed');

# A writer that takes two streams in the other order than the update does.
my $writer = session($node);
$updater = session($node);
$writer->query("BEGIN; SELECT publish('ids', '7')");
$updater->start('ALTER EXTENSION stream_ring UPDATE');
await($node, 'SELECT count(*) > 0 FROM pg_locks WHERE NOT granted');
is($writer->sqlstate("SELECT post('orders'); COMMIT"), '00000', 'the update fails no writer');
is($updater->finish, '00000', 'and goes through') or diag $updater->stderr;
crash_and_restart($node);
catch_up($node, $standby);

for my $server ($node, $standby)
{
	my $name = $server->name;
	same_inventory([ split /\n/, ask($server, $state) ], \@before, "$name: streams, consumers, gaps and stages are as they were");
	is(ask($server, $new_delays), $delays, "$name: and so are leases and retries");
	is(discrepancies($server, 'orders'), '', "$name: events from before, between and during are there");
	is(discrepancies($server, 'wrapped', evicts => 1), '', "$name: a wrapped stream is whole");
}
same_inventory(dumped_rights($node), $rights, "users' grants stay theirs, and are dumped");
is( ask($node, q{SELECT proargtypes[1]::regtype, proargtypes[2]::regtype FROM pg_proc
		WHERE proname = 'publish' AND NOT has_function_privilege('stranger', oid, 'EXECUTE')}),
	'text|"any"', 'each overload has its own');

is(sqlstate($node, "SELECT ack_lease('jobs', 'workers', $lease)"), '00000', 'a lease from before is still good');
is(ask($node, "SELECT lag_events FROM delivery_age WHERE consumer = 'workers'"), 40 - $leased, 'for its own events');
is( ask(
		$node, q{
		SELECT ack_lease('fleeting', 'c', lease, max) FROM in_hand;
		SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'fleeting'}),
	'7|2', 'evicted events are not lost if they were under a lease');
is(ask($node, "SELECT min(seq), count(*), sum(missed) FROM consume('orders', 'billing')"), '41|71|0', 'a consumer carries on');
is( ask($node, "SELECT key FROM claim('stuck', 'c'); SELECT key, parked, last_error FROM held_keys WHERE stream = 'stuck';
		SELECT count(*) FROM alerts WHERE alert = 'hold_full'"),
	"good\nbad|t|no good\n0", 'an event that had parked its partition now delays only its key');
is(sqlstate($node, "SELECT consume('wrapped', 'sleeper')"), 'SR001', 'or meets its gap');
is( ask($node, "SELECT publish('ids', to_json(i), dedupe_id => i) FROM unnest('{1,8}'::integer[]) i;
		SELECT string_agg(payload::text, ' ') FROM read('ids', 0)"),
	'1 2 3 4 5 6 7 8', 'dedupe ids are remembered');
is( ask($node, "INSERT INTO items VALUES (3, 'x'); SELECT string_agg(key, ' '), bool_or(payload::text ~ 'secret') FROM read('changes', 0)"),
	'1 2 2 3|f', 'capture goes on, with its options');
like(error_of($node, "SELECT drop_stream('changes')"), qr/^2BP01 /, 'and protects its stream');
ask($node, "SELECT post('wrapped', 10, 300);" x 30);
is(discrepancies($node, 'wrapped', evicts => 1), '', 'new events lap the old ones');
is( ask(
		$node, q{SET ROLE team; SELECT announce(1); REFRESH MATERIALIZED VIEW sizes; SELECT FROM firing();
		INSERT INTO marks DEFAULT VALUES RETURNING seq = (SELECT max(seq) FROM all_orders);
		SELECT reloptions FROM pg_class WHERE relname = 'first_orders'}),
	"t\n{security_barrier=true}", "users' views, functions and defaults work");

catalog_is_new($node);

# Its grants on functions name their old arguments.
ask($node, 'CREATE DATABASE restored');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--no-acl', '--dbname=' . $node->connstr('restored'), $old_dump ], 'the old dump restores');
same_inventory([ split /\n/, ask($node, $state, 'restored') ], \@before, 'with its streams, consumers, gaps and stages');
is(ask($node, "SELECT ack_lease('jobs', 'workers', $lease); SELECT lag_events FROM delivery_age WHERE consumer = 'workers'", 'restored'),
	40 - $leased, 'its lease is good');
is( ask($node, "INSERT INTO items VALUES (2, 'y'); SELECT string_agg(key, ' '), bool_or(payload::text ~ 'secret') FROM read('changes', 0)", 'restored'),
	'1 2|f', 'and its capture goes on');
is(ask($node, "SELECT redrive('mail', 'c'); SELECT key, payload FROM claim('mail', 'c')", $_),
	qq(1\nk|{"to": "nobody"}), "$_: a dead letter from before can be redriven")
  for qw(postgres restored);

ask($node, 'DROP MATERIALIZED VIEW sizes');
dump_and_restore($node, 'copy');
same_inventory(inventory($node, 'copy'), inventory($node), 'the updated database dumps and restores');

catch_up($node, $standby);
$node->stop;
$standby->promote;
ask($standby, "SELECT post('wrapped', 10, 300)");
is(discrepancies($standby, 'wrapped', evicts => 1), '', 'the standby takes over');

done_testing();
