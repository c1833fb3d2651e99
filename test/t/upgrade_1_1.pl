# A server of release 1.1.0 crashes, restarts with this library, and is updated,
# its standby first.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use StreamRing::Update;
use Test::More;

plan skip_all => "release 1.1.0 is built from git's history, which is not here" unless released_install('1.1.0');

my $node = ledger_node('primary', install_path => released_install('1.1.0'), allows_streaming => 1);
ask(
	$node, q{
	CREATE ROLE team LOGIN; CREATE ROLE reader LOGIN;
	GRANT CREATE ON SCHEMA streams, public TO team;
	SELECT create_stream('orders', dedupe_ids => 100), create_stream('unused'), create_stream('bytes', payload_type => 'bytea'),
		create_stream('changes'), create_stream('dead'), create_stream('jobs'), create_stream('sales'),
		create_stream('strict', max_events => 10, on_full => 'reject');
	GRANT SELECT ON streams.orders TO reader;
	SELECT create_consumer('orders', 'billing', owner => 'reader'), create_consumer('strict', 'shared', partitions => 2),
		create_consumer('jobs', 'workers', partitions => 1, max_attempts => 2, dead_letter => 'dead');
	SELECT post('orders', 100);
	SELECT ack('orders', 'billing', 40);
	SELECT format('SELECT publish(%L, %L, %L)', 'strict', i, 'k') FROM generate_series(1, 10) i \gexec
	SELECT ack_lease('strict', 'shared', max(lease), 3) FROM claim('strict', 'shared');

	SELECT publish('jobs', to_json(k), k, headers => '{"tenant": 7}') FROM unnest('{dead,held,leased,free}'::text[]) k;
	SELECT nack('jobs', 'workers', lease, 0, 'no good', seq) FROM claim('jobs', 'workers', 1);
	SELECT nack('jobs', 'workers', lease, 0, 'no good', seq) FROM claim('jobs', 'workers', 1);
	SELECT nack('jobs', 'workers', lease, 3600, 'the target is down', seq) FROM claim('jobs', 'workers', 1);

	CREATE TABLE totals (amount integer);
	CREATE FUNCTION add_up(events stream_ring.event[]) RETURNS void LANGUAGE sql
		AS 'INSERT INTO public.totals SELECT payload::text::integer FROM unnest(events)';
	SELECT create_consumer('sales', 'rollup', handler => 'add_up'), publish('sales', '1');

	CREATE TABLE items (id integer PRIMARY KEY, tenant integer, secret text);
	INSERT INTO items VALUES (1, 7, 'x');
	SELECT capture_table('items', 'changes', exclude => '{secret}', headers => '{tenant}');
	CALL backfill('items', 'changes');
	CREATE TABLE people AS SELECT generate_series(1, 500) AS id; ALTER TABLE people ADD PRIMARY KEY (id);
	SELECT create_stream('people', max_events => 100), create_consumer('people', 'mirror'), capture_table('people', 'people');
	SELECT declare_stage('orders', 'kafka', 1000, when_full => 'blocks');

	REVOKE EXECUTE ON FUNCTION create_stream, ack_lease, nack FROM PUBLIC;
	GRANT EXECUTE ON FUNCTION create_stream, ack_lease TO team WITH GRANT OPTION;
	REVOKE SELECT ON memory FROM PUBLIC;
	SET ROLE team;
	CREATE VIEW backlog AS SELECT * FROM delivery_age;
	CREATE MATERIALIZED VIEW first_orders AS SELECT * FROM read('orders', 0, 3) WITH NO DATA;
	CREATE FUNCTION finish(lease bigint) RETURNS void BEGIN ATOMIC SELECT ack_lease('jobs', 'workers', lease); END});
my $lease = ask($node, "SELECT lease FROM claim('jobs', 'workers', 1, 3600)");
await($node, "SELECT lag_events = 0 FROM delivery_age WHERE consumer = 'rollup'");

my $filler = session($node);
$filler->start("CALL backfill('people', 'people')");
await($node, "SELECT backfill_rows > 0 AND backfill_waiting_for ~ 'mirror' FROM captures WHERE stream = 'people'");
ask($node, 'SELECT pg_cancel_backend(' . $filler->pid . ')');
$filler->finish;
my $backfill = "SELECT backfill_state, backfill_rows FROM captures WHERE stream = 'people'";
my $progress = ask($node, $backfill);
like($progress, qr/^interrupted[|]\d\d?$/, 'release 1.1.0 leaves a backfill unfinished');

# What 1.1.0 shows of the streams that take no events before the update.
sub still
{
	my ($server, $database) = @_;
	return [ grep { /^(settings|rights)/ || /^(?!leased)\w+[|](orders|jobs|dead|people)[|]/ } @{ inventory($server, $database) } ];
}
my $before = still($node);
my $rights = dumped_rights($node);
my $old_dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
$node->command_ok([ 'pg_dump', '--format=custom', "--file=$old_dump", $node->connstr('postgres') ], 'release 1.1.0 makes a dump');
ask($node, "SELECT create_stream('brief'), create_consumer('brief', 'gone', partitions => 1), publish('brief', '1')");

my $standby = new_standby($node, 'standby');
$standby->stop;
use_install($standby, undef);
$standby->start;
$node->stop('immediate');
use_install($node, undef);
$node->start;

is( sqlstate(
		$node, q{
		SELECT publish('sales', '2', 'k', headers => '{"a": 1}'::jsonb); SELECT publish_batch('strict', '[11, 12, 13]');
		INSERT INTO items VALUES (2, 7, 'y'); ALTER TABLE items RENAME secret TO hidden;
		ALTER TABLE items ADD note text DEFAULT 'none'; UPDATE items SET hidden = 'z' WHERE id = 2}),
	'00000', 'before the update, publishing, capture and migrations work');
is(sqlstate($node, "SELECT publish('strict', '14')"), 'SR003', 'and a full stream gives up only what was acknowledged');
like(error_of($node, $_), qr/^55000 .*ALTER EXTENSION stream_ring UPDATE/s, "$_ names the command to run")
  for "SELECT finish($lease)", "SELECT claim('jobs', 'workers')", "SELECT create_stream('more')", 'TABLE depth';
ask($node, "DROP TABLE streams.brief");

ask($node, 'ALTER EXTENSION stream_ring UPDATE');
is(ask($node, "SELECT count(*) FROM _consumer WHERE consumer = 'gone'; SELECT stream FROM _dropped_stream"),
	"0\nbrief", 'a stream that was dropped meanwhile has left only its numbering');
crash_and_restart($node);
catch_up($node, $standby);
same_inventory(still($_), $before, $_->name . ': streams, consumers and holds are as they were') for $node, $standby;
same_inventory(dumped_rights($node), $rights, "users' grants stay theirs, and are dumped");
catalog_is_new($node);

is( ask($node, "SELECT string_agg(payload->>'op', ' '), bool_or(payload::text ~ 'secret|hidden') FROM read('changes', 0)"),
	'BACKFILL_START READ BACKFILL_END INSERT ALTER UPDATE|f', 'capture went on, with its options');
is(ask($node, "SELECT state, needs_backfill FROM captures WHERE stream = 'changes'"), 'capturing|t', 'and knows that rows changed meanwhile');
is(ask($node, $backfill), $progress, 'the backfill is still shown as unfinished');
await($node, 'SELECT sum(amount) = 3 AND count(*) = 2 FROM totals');
pass('the handler has had each event once');
is(ask($node, "BEGIN; DROP FUNCTION add_up CASCADE; SELECT consumer, handler FROM consumers WHERE stream = 'sales'; ROLLBACK"),
	'rollup|', 'and its consumer would outlast it');

ask($node, 'CREATE DATABASE restored');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--dbname=' . $node->connstr('restored'), $old_dump ], 'the old dump restores');
same_inventory(still($node, 'restored'), $before, 'with its streams, consumers and holds');
is(ask($node, "SELECT has_function_privilege('team', 'create_stream'::regproc, 'EXECUTE WITH GRANT OPTION')", 'restored'),
	't', 'and its grant on a function that has gained arguments');
is(ask($node, "SELECT string_agg(stream, ' ') FROM captures WHERE needs_backfill", 'restored'), 'people', 'and the need for a backfill');
is( ask($node, "INSERT INTO items VALUES (2, 8, 'y'); SELECT headers, payload::text ~ 'secret' FROM streams.changes WHERE key = '2'", 'restored'),
	'{"tenant": 8}|f', 'its capture goes on, with its options');
ask($node, "SELECT publish('sales', '10')", 'restored');
ok($node->poll_query_until('restored', 'SELECT sum(amount) = 11 AND count(*) = 2 FROM totals'), 'and so does its handler');

for my $database (qw(postgres restored))
{
	ask($node, "SELECT finish($lease)", $database);
	is(ask($node, "SELECT retry_now('jobs', 'workers'), redrive('jobs', 'workers')", $database), '1|1', "$database: the repairs work");
	my @done = map {
		ask($node, "SELECT max(key || headers), ack_lease('jobs', 'workers', max(lease)) FROM claim('jobs', 'workers', 1)", $database)
	} 1 .. 3;
	is_deeply([ sort @done ], [ map { qq($_\{"tenant": 7}|) } qw(dead free held) ],
		"$database: a lease, a held event and a dead letter from before are all good");

	ask($node, "SELECT alter_stream('people', max_events => 10000)", $database);
	ask($node, "CALL backfill('people', 'people')", $database);
	is( ask(
			$node, q{
			SELECT count(key), count(DISTINCT key), count(*) FILTER (WHERE payload->>'op' = 'BACKFILL_END') FROM streams.people
			WHERE seq > (SELECT max(seq) FROM streams.people WHERE payload->>'op' = 'BACKFILL_START');
			SELECT backfill_state, needs_backfill FROM captures WHERE stream = 'people'}, $database),
		"500|500|1\ndone|f", "$database: calling the backfill again sends every row");
}

# An internal trigger is named after an OID.
dump_and_restore($node, 'copy');
same_inventory((map { [ map { s/truncate_\d+//r } @{ inventory($node, $_) } ] } qw(copy postgres)), 'the updated database dumps and restores');

done_testing();
