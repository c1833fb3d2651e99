# Backfills that the server runs, and backfills for one consumer.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

# Only the first round of the sampler takes place, until a test asks for more.
my $node = new_node(
	'main',
	allows_streaming => 1,
	conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 3600' ]);
my $db = session($node);

sub ops
{
	my ($source, $on, $database) = @_;
	return ask(
		$on // $node, "SELECT string_agg(op || ':' || n, ' ' ORDER BY first)
		FROM (SELECT payload->>'op' AS op, count(*) AS n, min(seq) AS first FROM $source GROUP BY 1) s", $database);
}

sub taken
{
	my ($consumer, @where) = @_;
	return ops("consume('s', \$\$$consumer\$\$, 100000, auto_ack => true)", @where);
}

sub settled
{
	my ($on, $database) = @_;
	await($on // $node, "SELECT bool_and(backfill_state = 'done') FROM captures WHERE (stream, table_name) = ('s', 'public.t')", $database);
	return;
}

sub backfill_of { my ($rows) = @_; return "BACKFILL_START:1 READ:$rows BACKFILL_END:1"; }

note 'the first load, and migrations';
$db->query(
	q{CREATE ROLE tenant; GRANT CREATE ON SCHEMA public, streams TO tenant; SET ROLE tenant;
	CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (1000);
	INSERT INTO t SELECT generate_series(1, 300);
	BEGIN;
	SELECT create_stream('s'), create_consumer('s', 'a "b"'), create_consumer('s', 'other'), capture_table('t', 's', auto_backfill => true)});
is($db->query("SELECT backfill_state, backfill_role, (SELECT count(*) FROM alerts WHERE alert ~ 'backfill') FROM captures"),
	'queued|tenant|0', 'a table waits for its first load, with no alert');
$db->query('COMMIT');
settled();
is(taken('other'), backfill_of(300), 'the server loads it');
$db->query("SELECT capture_table('t', 's', auto_backfill => true)");
is(ask($node, 'SELECT backfill_state FROM captures'), 'done', 'once');
$db->query('ALTER TABLE t ADD n int DEFAULT 1');
settled();
is(taken('other'), 'ALTER:1 ' . backfill_of(300), 'and again after a migration');
$db->query('CREATE TABLE high (LIKE t); INSERT INTO high VALUES (1000), (1001);
	ALTER TABLE t ATTACH PARTITION high FOR VALUES FROM (1000) TO (2000)');
settled();
is(taken('other'), 'ALTER:1 ' . backfill_of(2), 'of an attached partition it sends only the rows');
taken('a "b"');

note 'for one consumer';
my $before = $db->query("SELECT create_consumer('s', 'crew', 'latest', partitions => 2); SELECT last_seq('s')") =~ s/.*\n//sr;
is($db->query(q{SELECT request_backfill('s', 'a "b"')}), 1, 'a consumer asks');
settled();
is($db->query("SELECT wait('s', $before, 0), wait_for('s', 'other', 0), wait_for('s', 'crew', 0)"), 'f|f|f', 'which wakes nobody else');
is($db->query("SELECT consumer, lag_events FROM delivery_age WHERE lag_events > 0"), 'a "b"|304', 'and is nobody else\'s lag');
$db->query('INSERT INTO t VALUES (0)');
dump_and_restore($node, 'restored');
my $standby = new_standby($node, 'standby');
catch_up($node, $standby);
for my $place ([ $standby, 'postgres' ], [ $node, 'restored' ], [ $node, 'postgres' ])
{
	my $name = $place->[0]->name . " $place->[1]";
	is(ops($_, @{$place}), 'INSERT:1', "on $name, $_ passes over it")
	  for "read('s', $before)", "streams.s WHERE seq > $before", "consume('s', 'other')";
	is(ops(q{consume('s', 'a "b"', 1000)}, @{$place}), backfill_of(302) . ' INSERT:1', 'and the consumer gets it');
}
is(ops("claim('s', 'crew')"), 'INSERT:1', 'a shared consumer passes over it too');
$db->query(q{SELECT drop_consumer('s', 'crew'), drop_consumer('s', 'a "b"'), create_consumer('s', 'mine', 'latest')});
taken('other');

note 'a table that is larger than the stream';
$db->query("SELECT alter_stream('s', max_events => 40), request_backfill('s', 'mine')");
await($node, q{SELECT backfill_waiting_for ~ 'consumer' AND backfill_state = 'waiting' FROM captures});
my $rows = 0;
my $drain = sub {
	my ($on) = @_;
	$rows += ask($on, "SELECT count(*) FROM consume('s', 'mine', auto_ack => true) WHERE payload->>'op' = 'READ'");
	return ask($on, "SELECT count(*) FROM consume('s', 'other', auto_ack => true)");
};
my $strays = $drain->($node);
crash_and_restart($node);
await($node, "SELECT wait_for('s', 'mine', 0)");
$strays += $drain->($node);
catch_up($node, $standby);
$node->stop;
$standby->append_conf('postgresql.conf', "stream_ring.sample_seconds = 1\nstream_ring.recovery_periods = 2");
$standby->reload;
$standby->promote;
($node, $db) = ($standby, session($standby));
await($node, q{SELECT count(*) = 1 FROM alerts WHERE alert = 'backfill_needed' AND detail ~ 'waiting for consumer'});
my $pump = session($node);
$pump->query(
	q{CREATE TABLE counts AS SELECT 0::bigint AS mine, 0::bigint AS other;
	DO $$ BEGIN
		WHILE (SELECT backfill_state <> 'done' FROM captures) OR wait_for('s', 'mine', 0) LOOP
			UPDATE counts SET other = other + (SELECT count(*) FROM consume('s', 'other', auto_ack => true)),
				mine = mine + (SELECT count(*) FROM consume('s', 'mine', auto_ack => true) WHERE payload->>'op' = 'READ');
			PERFORM pg_sleep(0.005);
			COMMIT;
		END LOOP;
	END $$});
is($db->query("SELECT mine + $rows, other + $strays, (SELECT sum(lost_events) FROM delivery_age) FROM counts"),
	'303|0|0', 'arrives once, through a crash and a promotion, and costs nobody an event');

note 'rights';
$db->query("SELECT alter_stream('s', max_events => 10000); REVOKE SELECT ON t FROM tenant; SELECT request_backfill('s', 'mine')");
await($node, "SELECT backfill_state = 'failed' FROM captures");
like(ask($node, "SELECT detail FROM alerts WHERE alert = 'backfill_needed'"), qr/stuck: permission denied/, 'it has only the rights of the role that asked');
$db->query('GRANT SELECT ON t TO tenant');
settled();
is(taken('mine') . ask($node, "SELECT count(*) FROM alerts WHERE alert = 'backfill_needed'"), backfill_of(303) . '0', 'and goes on once it has them');
my $superuser = $db->query('SELECT current_user');
$db->query('SET SESSION AUTHORIZATION tenant; CREATE TABLE u (id int PRIMARY KEY)');
is($db->sqlstate("CREATE TRIGGER c AFTER INSERT ON u FOR EACH ROW EXECUTE FUNCTION capture('s', 'managed', 'auto_backfill=$_')"),
	'42501', "a trigger cannot name the role $_") for $superuser, 'nobody_yet';
$db->query("SELECT capture_table('u', 's')");
is($db->sqlstate("SELECT request_backfill('s', 'mine', 'u')"), '55000', 'a consumer cannot ask without auto_backfill');
is($db->sqlstate("CALL backfill('u', 's', consumer => 'typo')"), '42704', 'a backfill is for a consumer that exists');
$db->query('RESET SESSION AUTHORIZATION; CREATE ROLE stranger; GRANT SELECT ON streams.s TO stranger; SET ROLE stranger');
is($db->sqlstate("SELECT request_backfill('s', 'mine')"), '42501', 'and only its own role may ask');

$db->query("RESET ROLE; BEGIN; SELECT request_backfill('s', 'mine'), drop_consumer('s', 'mine'); COMMIT");
await($node, 'SELECT count(*) = 0 FROM _backfill_need');
is(taken('other'), q{}, 'a request goes with its consumer');

note 'what is left unfinished';
$db->query(
	q{CREATE TABLE w (id int PRIMARY KEY); INSERT INTO w SELECT generate_series(1, 300);
	SELECT create_stream('w', max_events => 100), create_consumer('w', 'c'), capture_table('w', 'w')});
my $hint = "SELECT hint FROM alerts WHERE (stream, alert) = ('w', 'backfill_needed')";
$pump->start("CALL backfill('w', 'w', consumer => 'c')");
await($node, "SELECT backfill_state = 'waiting' FROM captures WHERE stream = 'w'");
$db->query('SELECT pg_cancel_backend(' . $pump->pid . ')');
$pump->finish;
$db->query("SELECT alter_stream('w', max_events => 10000); CALL backfill('w', 'w', 'id = 1')");
like($db->query($hint), qr/consumer => 'c'/, 'a consumer is still owed a backfill that another has replaced');
$db->query("SELECT drop_consumer('w', 'c')");
is($db->query($hint), q{}, 'until it is dropped');

$db->query("SELECT create_consumer('s', 'mine', 'latest'); BEGIN; SELECT request_backfill('s', 'mine'); COMMIT");
$pump->query("BEGIN; SELECT request_backfill('s', 'mine')");
settled();
is(taken('mine'), backfill_of(303), 'a second request in an open transaction does not repeat the first');
$pump->query('ROLLBACK');

note "the code of a table's owner";
$db->query(
	q{SET ROLE tenant;
	CREATE FUNCTION f(n int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS
		$$ BEGIN ASSERT current_user = 'tenant'; RETURN n; END $$;
	CREATE TABLE e (id int NOT NULL, n int) PARTITION BY LIST (n);
	RESET ROLE;
	SELECT create_stream('e'), capture_table('e', 'e', key => '{id}', auto_backfill => true)});
await($node, "SELECT backfill_state = 'done' FROM captures WHERE stream = 'e'");
$db->query(
	q{SET ROLE tenant;
	CREATE TABLE e1 PARTITION OF e FOR VALUES IN (1) PARTITION BY LIST ((public.f(id) + public.f(0)));
	CREATE TABLE e2 (LIKE e, PRIMARY KEY (id)); INSERT INTO e2 VALUES (1, 1);
	ALTER TABLE e1 ATTACH PARTITION e2 FOR VALUES IN (1);
	RESET ROLE});
await($node, "SELECT backfill_state IN ('done', 'failed') FROM captures WHERE stream = 'e'");
is($db->query("SELECT backfill_error, backfill_rows FROM captures WHERE stream = 'e'"), '|1', 'is not run as the role that asked');

note 'a move';
$db->query(
	q{SELECT create_stream('m'), create_consumer('m', 'c'), capture_table('w', 'm');
	CALL backfill('w', 'm', consumer => 'c'); SELECT publish('m', '{"op": "last"}'); CREATE DATABASE moved});
my ($host, $port) = ($node->host, $node->port);
ask($node, "CREATE EXTENSION stream_ring; CREATE EXTENSION dblink; SELECT create_stream('m'); SELECT start_following('m');
	SELECT take_over('m', 'host=$host port=$port dbname=postgres')", 'moved');
is(ops("consume('m', 'c', 1000)", $node, 'moved'), backfill_of(300) . ' last:1', 'brings what is for one consumer');

SKIP:
{
	skip 'needs fault points', 1 if !has_fault_points();
	$node->append_conf('postgresql.conf', "stream_ring.fault_point = backfill_turn\nstream_ring.fault_action = hold\nstream_ring.fault_countdown = 1");
	$node->restart;
	my ($holder, $dropper) = (session($node), session($node));
	$holder->query(
		q{SELECT pg_advisory_lock(0); CREATE TABLE doomed (id int PRIMARY KEY); SELECT create_stream('d');
		SELECT capture_table('doomed', 'd', auto_backfill => true)});
	await($node, "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted");
	$dropper->start('DROP TABLE doomed');
	await($node, "SELECT to_regclass('doomed') IS NULL OR EXISTS (SELECT FROM pg_locks WHERE pid = " . $dropper->pid . ' AND NOT granted)');
	$holder->query('SELECT pg_advisory_unlock(0)');
	await($node, "SELECT to_regclass('doomed') IS NULL AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type ~ 'backfill')");
	is($holder->sqlstate('SELECT'), '00000', 'a table that is dropped as its turn begins does not crash the server');
}

done_testing();
