# Rows that leave a captured table with no command that finishes: a crash, a
# failover or a dump empties an unlogged table, or a DETACH is cancelled half way.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', allows_streaming => 1, conf => "search_path = 'public, stream_ring'");

sub ask
{
	my ($sql, $server, $database) = @_;
	return ($server // $node)->safe_psql($database // 'postgres', $sql);
}

# The tables that need a backfill, and whether the alert fires.
sub needy
{
	my @where = @_;
	return ask(
		q{SELECT string_agg(substr(table_name, 8), ' ' ORDER BY table_name), EXISTS (SELECT FROM alerts WHERE alert = 'backfill_needed')
		  FROM captures WHERE needs_backfill}, @where);
}

ask(q{
	SELECT create_stream('s');
	CREATE TABLE logged (id int PRIMARY KEY);
	CREATE UNLOGGED TABLE born (id int PRIMARY KEY);
	CREATE UNLOGGED TABLE reformed (id int PRIMARY KEY);
	CREATE UNLOGGED TABLE repented (id int PRIMARY KEY);
	CREATE TABLE turned (id int PRIMARY KEY);
	CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY LIST (id);
	CREATE TABLE pruned (id int PRIMARY KEY) PARTITION BY LIST (id);
	CREATE UNLOGGED TABLE pruned_all PARTITION OF pruned DEFAULT;
	SELECT capture_table(t, 's') FROM unnest('{logged,born,reformed,repented,turned,parted,pruned}'::regclass[]) t;
	CREATE UNLOGGED TABLE parted_all PARTITION OF parted DEFAULT;
	SELECT format('INSERT INTO %s VALUES (1)', table_name) FROM captures \gexec
	ALTER TABLE turned SET UNLOGGED;
	ALTER TABLE reformed SET LOGGED});
is(needy(), '|f', 'unlogged tables are captured like any other');
is(ask(q{SELECT misses FROM captures WHERE table_name = 'public.parted'}),
	'{"rows that a crash takes from an unlogged table"}', 'and the view says what an unlogged partition risks');
$node->restart;
is(needy(), '|f', 'a clean restart takes no rows');

my $unlogged = 'born parted pruned repented turned|t';
my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
$node->command_ok([ 'pg_dump', '--no-unlogged-table-data', "--file=$dump", $node->connstr('postgres') ], 'a dump leaves their rows out');
ask('CREATE DATABASE restored');
ask(slurp_file($dump), $node, 'restored');
is(needy($node, 'restored'), $unlogged, 'so once it is restored they need a backfill');

my $standby = new_standby($node, 'standby');
is(needy($standby), '|f', 'a standby can read the view');
$standby->promote;
is(needy($standby), $unlogged, 'and once it is promoted they need a backfill');
$standby->stop;

crash_and_restart($node);
is(needy(), $unlogged, 'as they do after a crash');
like(ask(q{SELECT cause FROM captures WHERE table_name = 'public.born'}), qr/^a crash/, 'which is given as the cause');

ask(q{
	INSERT INTO born VALUES (2);
	SELECT capture_table('born', 's');
	CALL backfill('turned', 's', 'id = 5');
	ALTER TABLE repented SET LOGGED});
$node->restart;
is(needy(), $unlogged, 'writing, capturing again, a partial backfill and SET LOGGED cure nothing');

ask('DROP TABLE pruned_all');
is(ask(q{SELECT concat_ws(' ', payload->>'op', payload->>'table', payload->>'condition') FROM streams.s ORDER BY seq DESC LIMIT 1}),
	'TRUNCATE pruned true', 'dropping the emptied partition takes its rows from a mirror');
is(needy(), 'born parted repented turned|t', 'so that table needs no backfill');

ask(q{SELECT format('CALL backfill(%L, %L)', table_name, stream) FROM captures WHERE needs_backfill \gexec});
is(needy(), '|f', 'a backfill of every row does');
crash_and_restart($node);
is(needy(), 'born parted turned|t', 'until the next crash');

ask(q{
	CALL backfill('born', 's'); CALL backfill('parted', 's'); CALL backfill('turned', 's');
	SELECT drop_capture('born', 's'); DROP TABLE parted});
is(ask('SELECT relid::regclass FROM _intact'), 'turned', 'nothing is kept of a capture that is over');

ask(q{CREATE TABLE pruned_one PARTITION OF pruned FOR VALUES IN (1); INSERT INTO pruned VALUES (1)});
my $reader = session($node);
$reader->query('BEGIN; SELECT FROM pruned');
is(sqlstate($node, q{SET lock_timeout = 10; ALTER TABLE pruned DETACH PARTITION pruned_one CONCURRENTLY;}),
	'55P03', 'a DETACH CONCURRENTLY gives up waiting for a reader');
$reader->query('COMMIT');
is(ask('SELECT count(*) FROM pruned'), 0, 'and the table no longer shows those rows');
is(needy(), 'pruned|t', 'so it needs a backfill');

done_testing();
