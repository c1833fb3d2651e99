# Streams move to another server beside a subscription, under load and through
# crashes of both sides, with nothing lost or repeated.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my @conf = ('wal_retrieve_retry_interval = 100ms', 'wal_receiver_status_interval = 1');
my $old = ledger_node('old', allows_streaming => 'logical', conf => \@conf);
my $new = new_node('new', install_path => upgrade_install(), extension => 0, conf => [ "search_path = 'public, stream_ring'", @conf ]);

ask(
	$old, q{
	ALTER TABLE ledger ADD PRIMARY KEY (id);
	CREATE TABLE handled (seq bigint PRIMARY KEY); CREATE TABLE items (id integer PRIMARY KEY);
	SELECT create_stream('orders'), create_stream('ring', max_bytes => 65536), create_stream('changes'),
		create_stream('Odd ''name"', payload_type => 'bytea', dedupe_ids => 10), create_stream('ticks', durable => false, max_bytes => 65536),
		create_stream('choosy', max_events => 1, on_full => 'drop_newest'), create_stream('unused');
	CREATE TRIGGER to_stream AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION capture('changes');
	ALTER TABLE items ENABLE ALWAYS TRIGGER to_stream;
	SELECT create_consumer('orders', 'billing'), create_consumer('orders', 'crew', partitions => 4), create_consumer('ring', 'slow', on_gap => 'skip');
	CREATE TABLE notified (seq bigint PRIMARY KEY);
	CREATE FUNCTION notify(events stream_ring.event[]) RETURNS void LANGUAGE sql AS 'INSERT INTO public.notified SELECT seq FROM unnest(events)';
	SELECT create_consumer('changes', 'notifier', handler => 'notify');
	SELECT declare_stage('orders', 'kafka', 1000);
	SELECT publish('Odd ''name"', '\x00ff'::bytea, 'k', dedupe_id => 'first', headers => '{"a": 1}'), publish('ticks', '1');
	SELECT publish('choosy', '1'); SELECT publish('choosy', '2');
	SELECT post('orders', 10); INSERT INTO items VALUES (1);
	CREATE PUBLICATION everything FOR ALL TABLES});
fail_in_commit($old, "SELECT post('orders', 5)");
ask($old, 'TRUNCATE write_skew');

{
	local $ENV{PATH} = $new->installed_command('pg_dump') =~ s{/?pg_dump$}{}r . ":$ENV{PATH}";
	dump_and_restore($new, 'postgres', source => $old, dump => [ '--schema-only', '--no-publications' ]);
}
my ($host, $port) = ($old->host, $old->port);
like(error_of($new, "SELECT follow('orders', 'old')"), qr/^55000 .*CREATE EXTENSION dblink/s, 'following needs dblink');
ask(
	$new, qq{
	CREATE EXTENSION dblink; CREATE EXTENSION postgres_fdw;
	CREATE SERVER old FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '$host', port '$port', dbname 'postgres');
	CREATE USER MAPPING FOR CURRENT_USER SERVER old;
	SELECT publish('unused', '"a test of the new server"')});
like(error_of($new, "SELECT follow('orders', 'old')"), qr/^55000 .*start_following/s, 'and a follower');
is(sqlstate($new, "BEGIN; SELECT start_following('unused'); SELECT follow('unused', 'old'); ROLLBACK"), '55000', 'that is committed');
is(ask($new, 'SELECT count(*) FROM streams.unused'), 1, 'so that a rollback costs no event');

my $connection = $old->connstr('postgres');
ask($new, 'SELECT start_following(stream) FROM streams');
ask($new, "CREATE SUBSCRIPTION everything CONNECTION \$\$$connection\$\$ PUBLICATION everything");
like(error_of($new, $_), qr/^55000 .*take_over/s, "a follower refuses: $_")
  for "SELECT publish('orders', '1')", 'INSERT INTO items VALUES (0)', "SELECT consume('orders', 'billing')", "SELECT claim('orders', 'crew')";
like(error_of($new, "BEGIN; SELECT alter_stream('ring', max_events => 5); SELECT follow('ring', 'old')"),
	qr/^55000 .*other settings/s, 'a follower with other bounds copies nothing');
is(sqlstate($new, "BEGIN; ALTER TABLE streams.choosy SET (on_full = 'DROP_NEWEST', durable = yes); SELECT follow('choosy', 'old'); ROLLBACK"),
	'00000', 'the same settings may be spelled in another way');

my $follow = "SELECT sum(follow(stream, 'old', 500)) FROM streams";
my $work = "WITH events AS (INSERT INTO handled SELECT seq FROM consume('orders', 'billing', 20) RETURNING seq)
	SELECT ack('orders', 'billing', max(seq)) FROM events; INSERT INTO items SELECT max(id) + 1 FROM items";
my @interruptions = (
	sub { ask($new, "BEGIN; $follow; ROLLBACK") },
	sub { crash_and_restart($new) },
	sub { fail_in_commit($new, $follow) },
	sub { crash_and_restart($old) });
for my $interruption (@interruptions)
{
	my $writers = start_writers($old, qw(orders ring));
	for (1 .. 3)
	{
		await_writes($old, 100);
		ask($old, $work);
		ask($new, $follow);
	}
	await_writes($old, 100);
	$interruption->();
	$writers->kill_kill;
}

1 while ask($new, "SELECT sum(follow(stream, 'old')) FROM streams") > 0;
is(ask($new, "SELECT sum(missed) FROM read('orders', 0, 1000000, 1000000000)"), 0, 'a follower can be read, and has no false gap');
is(ask($new, "SELECT count(*) FROM alerts WHERE alert = 'not_replicated'"), 7, 'it raises an alert until the move is over');
await($new, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");

# The cutover comes in the middle of the load, of a lease and of a transaction.
my $writers = start_writers($old, qw(orders ring));
await_writes($old, 200);
my $lease = ask($old, "SELECT max(lease) FROM claim('orders', 'crew', 5, 3600)");
my $cutover = "SELECT count(take_over(stream, 'old')) FROM streams";
my ($straggler, $mover) = (session($old), session($new));
$straggler->query("BEGIN; $work");
$mover->start("BEGIN; $cutover");
await($old, "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'");
my $obstacle = session($new);
$obstacle->query('BEGIN; LOCK items');
$straggler->query('COMMIT');
await($new, "SELECT count(*) > 0 FROM pg_locks WHERE NOT granted AND relation = 'items'::regclass");
await($new, "SELECT wait_event = 'PgSleep' FROM pg_stat_activity WHERE pid = " . $mover->pid);
pass('the cutover waits for a subscription that lags');
$obstacle->query('COMMIT');
$mover->result;
$writers->kill_kill;
crash_and_restart($new);
is(sqlstate($_, "SELECT publish('orders', '1')"), '55000', $_->name . ': after a cutover that was cut short, neither side takes events') for $old, $new;
ask($new, $cutover);

like(error_of($old, $_), qr/^55000 .*has moved/s, "the old stream refuses: $_")
  for "SELECT publish('orders', '1')", 'INSERT INTO items VALUES (0)', "SELECT ack('orders', 'billing', 1)";
same_inventory((map { [ map { s/,?moved}$/}/r } grep { !/[|]notifier[|]/ } @{ inventory($_) } ] } $new, $old),
	'the new server has the same events, numbers and consumers');
is(discrepancies($new, 'orders'), '', 'which agree with the tables that the subscription brought');
is(discrepancies($new, 'ring', evicts => 1), '', 'also in a stream that has wrapped');
is(ask($new, "SELECT point FROM audit WHERE kind = 'stage'"), 'kafka', 'stages have come along');

ask($new, "DROP SUBSCRIPTION everything; SELECT setval('ledger_id_seq', max(id)) FROM ledger; SELECT post('orders', 5)");
is(ask($new, "SELECT count(*) FROM alerts WHERE alert = 'not_replicated'"), 0, 'the alerts end');
is( ask(
		$new, "BEGIN; ALTER TABLE streams.orders SET ($_);
		SELECT string_agg(alert, ' ') FROM alerts WHERE stream = 'orders'; ROLLBACK"),
	'not_replicated', "$_ raises the alert") for 'moved = on', 'following = 1';
is(sqlstate($new, "SELECT ack_lease('orders', 'crew', $lease)"), '00000', 'a lease from the old server is good');
ask($new, $work =~ s/'billing', 20/'billing', 1000000, 1000000000/r);
is(ask($new, 'SELECT count(*) FROM handled FULL JOIN streams.orders o USING (seq) WHERE handled.seq IS NULL OR o.seq IS NULL'),
	0, 'a consumer has handled each event once, across the move');
is(ask($new, "SELECT array_agg(key::integer) = ARRAY(SELECT id FROM items ORDER BY 1), sum(missed) FROM read('changes', 0)"),
	't|0', 'each row was captured once');
ask($new, 'INSERT INTO items VALUES (0)');
await($new, "SELECT lag_events = 0 FROM delivery_age WHERE consumer = 'notifier'");
is(ask($new, 'SELECT ARRAY(TABLE notified ORDER BY 1) = ARRAY(SELECT seq FROM streams.changes)'), 't', 'and handled once, by one server or the other');
unlike(slurp_file($_->logfile), qr/handler.*(is following|has moved)/, $_->name . ': a handler rests in silence meanwhile') for $old, $new;
is(ask($new, q{SELECT publish('Odd ''name"', 'x'::bytea, dedupe_id => id) FROM unnest('{first,second}'::text[]) id;
		SELECT count(*) FROM read_bytea('Odd ''name"', 0)}), 2, 'a dedupe id from the old server is known');
is(ask($new, "SELECT publish('ticks', '2'); SELECT payload FROM streams.ticks ORDER BY seq DESC LIMIT 1"), 2, 'a memory-only stream goes on');
is(sqlstate($new, "SELECT read('choosy', 1)"), 'SR001', "the old stream's last gap is still one");

ask($old, 'ALTER TABLE streams.orders RESET (moved)');
is(sqlstate($old, "SELECT post('orders')"), '00000', 'the old stream can be opened again');
is(sqlstate($new, "SELECT read('orders', " . ask($old, "SELECT last_seq('orders')") . ')'), 'SR002', 'but its new positions mean nothing here');

done_testing();
