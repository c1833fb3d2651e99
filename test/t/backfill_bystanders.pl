# What a backfill, and the code that its caller brings, can do to other sessions.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main');
my ($admin, $writer, $tenant) = map { session($node) } 1 .. 3;

# Each of the tenant's functions stops at advisory lock 1.
$admin->query(
	q{
	CREATE ROLE tenant;
	CREATE SCHEMA AUTHORIZATION tenant;
	CREATE TABLE orders (id serial PRIMARY KEY);
	SELECT stream_ring.create_stream('s'), stream_ring.capture_table('orders', 's');
	GRANT INSERT ON streams.s TO tenant});
$tenant->query(
	q{
	SET ROLE tenant;
	CREATE TABLE t (id int PRIMARY KEY, customer int, n int DEFAULT 0);
	INSERT INTO t VALUES (1, 7), (2, 7), (3, 7), (4, 8);
	SELECT stream_ring.capture_table('t', 's');
	CREATE FUNCTION stop() RETURNS boolean RETURN pg_advisory_xact_lock_shared(1) IS NOT NULL;
	CREATE TABLE queue (n int);
	CREATE FUNCTION stop_late() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM stop(); RETURN NULL; END';
	CREATE CONSTRAINT TRIGGER late AFTER INSERT ON queue INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stop_late();
	CREATE FUNCTION defer() RETURNS boolean LANGUAGE sql AS 'INSERT INTO queue VALUES (1) RETURNING true';
	CREATE FUNCTION hold(id int) RETURNS boolean LANGUAGE plpgsql AS $$
	BEGIN
		EXECUTE format('DECLARE c%s CURSOR WITH HOLD FOR SELECT stop()', id);
		RETURN true;
	END $$});

sub backfill
{
	my ($condition) = @_;
	return $tenant->start("CALL stream_ring.backfill('t', 's', '$condition')");
}

# The READ events since the last call.
sub rows_read
{
	return $admin->query(
		q{
		SELECT string_agg(concat(key, ':', payload->'new'->>'customer'), ' ' ORDER BY seq)
		FROM streams.s WHERE payload->>'op' = 'READ';
		TRUNCATE streams.s});
}

for my $case ([ 'stop()', 'a condition' ], [ 'defer()', 'a deferred trigger' ], [ 'hold(id)', 'a holdable cursor' ])
{
	my ($condition, $code) = @$case;
	$admin->query('SELECT pg_advisory_lock(1)');
	backfill($condition);
	$tenant->await_blocked('Lock');
	is($writer->sqlstate('INSERT INTO orders DEFAULT VALUES'), '00000', "$code that hangs holds up no commit");
	is( $admin->query(q{SELECT payload->>'table' FROM streams.s ORDER BY seq DESC LIMIT 1}),
		'orders', 'nor any reader');
	$admin->query('SELECT pg_advisory_unlock(1)');
	$tenant->result;
	is(rows_read(), '1:7 2:7 3:7 4:8', 'and the backfill then ends');
}

$admin->query('SELECT pg_advisory_lock(1)');
backfill('customer = 7 AND (id < 3 OR stop())');
$tenant->await_blocked('Lock');
$writer->query('UPDATE tenant.t SET customer = 8 WHERE id = 2');
$admin->query('SELECT pg_advisory_unlock(1)');
$tenant->result;
is(rows_read(), '1:7 3:7', 'a row that stops meeting the condition while it is being read is left out');

$admin->query('SELECT pg_advisory_lock(1)');
backfill('stop()');
$tenant->await_blocked('Lock');
$writer->start('BEGIN; LOCK stream_ring._backfill; INSERT INTO orders DEFAULT VALUES');
$writer->await_blocked('Lock');
$admin->query('SELECT pg_advisory_unlock(1)');
$writer->result;
$tenant->await_blocked('Lock');
is($writer->sqlstate('COMMIT'), '00000', 'a writer that has locked the bookmarks commits');
$tenant->result;
is(rows_read(), '1:7 2:8 3:7 4:8', 'and the backfill goes on');

# This condition has the row changed between every reading and its publishing.
$tenant->query(
	q{
	SELECT stream_ring.capture_table('t', 's', only_changed => true);
	CREATE FUNCTION bump(k int) RETURNS boolean LANGUAGE sql AS 'UPDATE t SET n = n + 1 WHERE id = k RETURNING true'});
backfill('id <> 2 OR bump(id)');
$tenant->result;
is( $admin->query(
		q{SELECT payload->>'op', (payload->'new'->>'n')::int = n FROM streams.s, tenant.t
		  WHERE key = '2' AND id = 2 ORDER BY seq DESC LIMIT 1}),
	'READ|t',
	'a row that is always changing is published at its latest');
is(rows_read(), '1:7 2:8 3:7 4:8', 'and only once');

# Here the change that comes just before the row is locked makes it fail the condition.
for my $changes (1 .. 6)
{
	$tenant->query('UPDATE t SET n = 0');
	backfill("id = 2 AND n < $changes AND bump(id)");
	$tenant->result;
	is(rows_read(), '', "a row that fails the condition after $changes changes is left out");
}

# A migration takes a row between its last change and the backfill's attempt to lock it.
$tenant->query('UPDATE t SET n = 0');
$admin->query('SELECT pg_advisory_lock(1)');
backfill('id = 2 AND (n > 4 OR bump(id) AND (n < 4 OR stop()))');
$tenant->await_blocked('Lock');
$writer->start('BEGIN; LOCK stream_ring._backfill');
$writer->await_blocked('Lock');
$admin->query('SELECT pg_advisory_unlock(1)');
$writer->result;
$admin->query('BEGIN; UPDATE tenant.t SET n = 100 WHERE id = 2');
$writer->query('COMMIT');
is($admin->sqlstate('ALTER TABLE tenant.t ADD x int; COMMIT') . ' ' . $tenant->finish,
	'00000 00000', 'a migration that has updated a busy row is in no deadlock with the backfill');
is(rows_read(), '2:8', 'which publishes that row');

# A gate is only ever closed for a moment, so a fault point holds it so.
sub close_gate
{
	$admin->query('SELECT pg_advisory_lock(0)');
	$tenant->query(
		'RESET ROLE; SET stream_ring.fault_point = backfill_checked; SET stream_ring.fault_action = hold;
		 SET stream_ring.fault_countdown = 1; SET ROLE tenant');
	backfill('true');
	$tenant->await_blocked('Lock');
	return;
}

close_gate();
is($writer->sqlstate('SET lock_timeout = 10; INSERT INTO orders DEFAULT VALUES'),
	'55P03', 'a wait at the gate obeys lock_timeout');
$writer->start('RESET lock_timeout; INSERT INTO orders DEFAULT VALUES');
$writer->await_blocked('Lock');
is($admin->query('SELECT pg_blocking_pids(' . $writer->pid . ')'), '{' . $tenant->pid . '}', 'shows who blocks it');
$admin->query('SELECT pg_cancel_backend(' . $writer->pid . ')');
is($writer->finish, '57014', 'and can be cancelled');
my @states = ($admin->sqlstate('INSERT INTO orders DEFAULT VALUES'));
$admin->query('SELECT pg_advisory_unlock(0)');
is(join(' ', sort @states, $tenant->finish), '00000 40P01', 'a deadlock through the gate is detected');

$writer->query('BEGIN; LOCK tenant.t');
$tenant->query('SET lock_timeout = 10');
backfill('true');
is($tenant->finish, '55P03', 'a backfill that waits for its table obeys lock_timeout');

done_testing();
