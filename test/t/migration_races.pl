# A migration beside writers and a backfill: no event of the old shape may follow its ALTER.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main');
my ($admin, $migrator, $writer) = map { session($node) } 1 .. 3;

$admin->query(
	q{
	CREATE SCHEMA shop;
	CREATE TYPE mood AS ENUM ('sad');
	CREATE TYPE pair AS (a int);
	CREATE TABLE shop.t (id int PRIMARY KEY, m mood, p pair, card text) PARTITION BY RANGE (id);
	CREATE TABLE part PARTITION OF shop.t DEFAULT;
	INSERT INTO shop.t VALUES (1, 'sad', ROW(1), '4242');
	SELECT stream_ring.create_stream('s'), stream_ring.capture_table('shop.t', 's')});

# The events since the last call.
sub events
{
	return $admin->query(
		q{SELECT string_agg(concat(payload->>'op', ' ', payload->>'schema', '.', payload->>'table'), ', ' ORDER BY seq) FROM streams.s;
		  TRUNCATE streams.s}) =~ s/BACKFILL_//gr;
}

# Starts a migration, and returns once it has either ended or come to wait.
sub start_migration
{
	my ($sql) = @_;
	$migrator->start("SET application_name = migrating; $sql; SET application_name = migrated");
	$node->poll_query_until(
		'postgres',
		q{SELECT count(*) = 1 FROM pg_stat_activity WHERE application_name = 'migrated' OR wait_event = 'relation'});
	return;
}

sub end_migration
{
	$migrator->result;
	return $migrator->query('RESET application_name');
}

# The server locks no partition for any of these.  A session locks the parent only when it first writes.
for my $case (
	[ 'ALTER TABLE shop.t RENAME TO u', 'UPDATE shop.t, ALTER shop.u' ],
	[ 'ALTER SCHEMA shop RENAME TO store', 'UPDATE shop.u, ALTER store.u' ],
	[ 'ALTER TABLE store.u SET SCHEMA public', 'UPDATE store.u, ALTER public.u' ],
	[ q{ALTER TYPE mood RENAME VALUE 'sad' TO 'glad'}, 'UPDATE public.u, ALTER public.u' ],
	[ 'ALTER TYPE pair RENAME ATTRIBUTE a TO b', 'UPDATE public.u, ALTER public.u' ])
{
	my ($sql, $expected) = @$case;
	$writer->query('UPDATE part SET id = id');
	events();
	$writer->query('BEGIN; UPDATE part SET id = id');
	start_migration($sql);
	$writer->query('COMMIT');
	end_migration();
	is(events(), $expected, "an open writer comes before $sql");
}

$admin->query('SELECT pg_advisory_lock(0)');
$writer->query('SET stream_ring.fault_point = backfill_read; SET stream_ring.fault_action = hold; SET stream_ring.fault_countdown = 1');
$writer->start(q{CALL stream_ring.backfill('u', 's')});
$writer->await_blocked('Lock');
start_migration(q{SELECT stream_ring.capture_table('u', 's', exclude => '{card}')});
$admin->query('SELECT pg_advisory_unlock(0)');
$writer->result;
end_migration();
like(events(), qr/READ.*ALTER/, 'rows that were read with a column come before the ALTER that excludes it');

# The first half of this has committed, and the second waits for the reader.
$admin->query('CREATE TABLE v (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF v FOR VALUES IN (1)');
$admin->query(q{SELECT stream_ring.capture_table('v', 's')});
$writer->query('BEGIN; TABLE v');
$migrator->start('ALTER TABLE v DETACH PARTITION one CONCURRENTLY');
$migrator->await_blocked('Lock');
$admin->query('INSERT INTO one VALUES (1)');
$writer->query('COMMIT');
$migrator->result;
is(events(), 'INSERT public.v, TRUNCATE public.v', 'a partition is its table\'s until its detaching is announced');

# Neither order of locking the two suits both of these writers.
$admin->query(
	q{CREATE TYPE colour AS ENUM ('c0');
	  CREATE TABLE a (id int PRIMARY KEY, c colour);
	  CREATE TABLE b (id int PRIMARY KEY, c colour);
	  SELECT stream_ring.capture_table('a', 's'), stream_ring.capture_table('b', 's')});
for my $case ([ 1, 'a', 'b' ], [ 2, 'b', 'a' ])
{
	my ($n, $one, $other) = @$case;
	$writer->query("BEGIN; INSERT INTO $one VALUES ($n)");
	start_migration(sprintf q{ALTER TYPE colour RENAME VALUE 'c%d' TO 'c%d'}, $n - 1, $n);
	$writer->query("INSERT INTO $other VALUES ($n); COMMIT");
	end_migration();
	is( events(),
		"INSERT public.$one, INSERT public.$other, ALTER public.a, ALTER public.b",
		"a rename is in no deadlock with one who writes $one and then $other");
}

# Neither of these changes how a row reads.
$writer->query('BEGIN; INSERT INTO a VALUES (3)');
is($migrator->sqlstate(q{SET lock_timeout = '10s'; ALTER TYPE colour ADD VALUE 'red'; ALTER TYPE colour RENAME TO hue; RESET lock_timeout}),
	'00000', 'a new value or name of a type waits for no writer');
$writer->query('COMMIT; TRUNCATE streams.s');

$writer->query('BEGIN; ALTER TYPE mood RENAME TO humour');
$migrator->start('ALTER TYPE pair RENAME TO couple');
$migrator->await_blocked('Lock');
$writer->query('COMMIT');
$migrator->result;
like($admin->query('SELECT payload FROM streams.s ORDER BY seq DESC LIMIT 1; TRUNCATE streams.s'),
	qr/public.humour.*public.couple/, 'when two types are renamed at once, the later ALTER has both new names');

$admin->query(
	q{CREATE TABLE g (id int PRIMARY KEY, label varchar(10) GENERATED ALWAYS AS (id::text) STORED);
	  INSERT INTO g VALUES (1);
	  SELECT stream_ring.capture_table('g', 's');
	  ALTER TABLE g ALTER label TYPE varchar(20)});
is($admin->query(q{SELECT payload->>'rows_changed' FROM streams.s}), 'false', 'widening a stored generated column changes no rows');

done_testing();
