# Whatever state a tenant's capture or stream is in, another role's DDL goes
# through, and the capture is then known to need a backfill.  DDL on the tenant's
# own objects is announced, whoever runs it.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => 'max_prepared_transactions = 1');
$node->safe_psql(
	'postgres', q{
	CREATE ROLE tenant LOGIN;
	CREATE ROLE other LOGIN;
	GRANT CREATE ON DATABASE postgres TO tenant, other;
	GRANT CREATE ON SCHEMA streams TO tenant;
	ALTER DATABASE postgres SET search_path = stream_ring;
	ALTER DATABASE postgres SET client_min_messages = warning;
	ALTER DATABASE postgres SET statement_timeout = '30s'});
my ($admin, $tenant, $other);

sub connect_all
{
	($admin, $tenant, $other) = (session($node), session($node, user => 'tenant'), session($node, user => 'other'));
	return;
}

# The tenant captures a table that uses the other's enum and row type.
sub set_up
{
	my ($n, $settings) = @_;
	$other->query(
		"CREATE SCHEMA o$n; GRANT USAGE ON SCHEMA o$n TO tenant; CREATE TYPE o$n.mood AS ENUM ('sad'); CREATE TABLE o$n.pair (a int)");
	$tenant->query(
		"CREATE SCHEMA t$n; CREATE TABLE t$n.t (id int PRIMARY KEY, m o$n.mood, p o$n.pair); INSERT INTO t$n.t VALUES (1);
		 SELECT create_stream('s$n' $settings), create_consumer('s$n', 'c'), capture_table('t$n.t', 's$n')");
	return;
}

# Changes that the server makes without a lock on the tenant's table.
sub alter_types
{
	my ($n) = @_;
	return join ' ', map { $other->sqlstate($_) } "ALTER TYPE o$n.mood ADD VALUE 'glad'",
	  "ALTER TYPE o$n.mood RENAME VALUE 'sad' TO 'blue'", "ALTER TABLE o$n.pair ADD b int", "ALTER SCHEMA o$n RENAME TO p$n";
}
my $all_succeed = '00000 00000 00000 00000';

sub state_of
{
	my ($n) = @_;
	return $admin->query("SELECT state, needs_backfill, cause FROM captures WHERE stream = 's$n'");
}
my $unannounced = 'capturing|t|a migration could not be announced';

sub fill
{
	my ($n) = @_;
	return "SELECT count(publish('s$n', '1')) FROM generate_series(1, 10)";
}
my $small = ", max_events => 10, on_full => 'reject'";

connect_all();
set_up(0, '');
is(alter_types(0), $all_succeed, 'with nothing in the way, the types are altered');
is($admin->query(q{SELECT string_agg(payload->>'rows_changed', ' ') FROM streams.s0}), 'false true true false', 'and that is announced');

my $n = 0;
for my $case (
	[ 'moved', '', sub { $tenant->query("ALTER TABLE streams.s$n SET (moved = true)") } ],
	[ 'following', '', sub { $tenant->query("SELECT drop_consumer('s$n', 'c'), start_following('s$n')") } ],
	[ 'full', $small, sub { $tenant->query(fill($n)) } ],
	[   'damaged', '',
		sub {
			$tenant->query(fill($n));
			my $file = $node->data_dir . '/' . $admin->query("SELECT pg_relation_filepath('streams.s$n')");
			$_->quit for $admin, $tenant, $other;
			$node->stop;
			my $bytes = slurp_file($file);
			substr($bytes, 33, 1) ^= chr 1;
			truncate $file, 0 or die "could not truncate: $!";
			append_to_file($file, $bytes);
			$node->start;
			connect_all();
		}
	],
	[ 'locked', '', sub { $tenant->query("BEGIN; LOCK streams.s$n") } ])
{
	my ($what, $settings, $arrange) = @$case;
	set_up(++$n, $settings);
	$arrange->();
	is(alter_types($n), $all_succeed, "a stream that is $what fails no change of a type");
	is($other->sqlstate("DROP TABLE p$n.pair CASCADE"), '00000', 'nor a drop that reaches its table');
	is(state_of($n), $unannounced, 'the capture needs a backfill');
	is($admin->sqlstate("DROP SCHEMA t$n CASCADE"), '00000', 'a superuser can drop the table');
	is(state_of($n), 'ended|f|the table was dropped', 'which ends the capture');
}
$tenant->query('ROLLBACK');

set_up(++$n, '');
$tenant->query("BEGIN; INSERT INTO t$n.t VALUES (2)");
is($other->sqlstate("ALTER TYPE o$n.mood RENAME VALUE 'sad' TO 'blue'"), '00000', 'an open writer holds up no rename');
$tenant->query('COMMIT');
is($admin->query("SELECT payload->>'rows_changed' FROM streams.s$n WHERE payload->>'op' = 'ALTER'"), 'true', 'whose ALTER asks for a backfill');

# This holds the table, its trigger and its row of _capture.
set_up(++$n, '');
$admin->query("ALTER SCHEMA t$n OWNER TO other; GRANT USAGE ON SCHEMA t$n TO tenant");
$tenant->query("BEGIN; ALTER TABLE t$n.t ADD x int DEFAULT 1");
is(alter_types($n), $all_succeed, 'an open migration of the table holds up no change of a type');
is($admin->sqlstate("ALTER SCHEMA t$n RENAME TO u$n"), '00000', 'nor a rename of its schema');
$tenant->query('ROLLBACK');
is(state_of($n), $unannounced, 'the capture is listed once, and needs a backfill');
$tenant->query("CALL backfill('u$n.t', 's$n')");
is(state_of($n), 'capturing|f|', 'which cures it');

for my $case (
	[ 'the stream fills up', sub { $tenant->query(fill($n)); 'COMMIT' } ],
	[ 'the event cannot be stored', sub { 'SET stream_ring.fault_point = append; SET stream_ring.fault_countdown = 1; COMMIT' } ],
	[ 'it is prepared', sub { q{PREPARE TRANSACTION 'p'; COMMIT PREPARED 'p'} } ])
{
	my ($what, $ending) = @$case;
	set_up(++$n, $small);
	$admin->query("BEGIN; ALTER TYPE o$n.mood RENAME TO humour");
	is($admin->sqlstate($ending->()), '00000', "a transaction that has announced a change commits though $what");
	is(state_of($n), $unannounced, 'the capture needs a backfill');
}

set_up(++$n, $small);
$tenant->query(fill($n));
is($tenant->sqlstate("ALTER TABLE t$n.t ADD x int"), 'SR003', 'the owner of both table and stream is refused rather than lose the event');

# The table and its type are the other's, and the stream is the tenant's.
$other->query(
	q{CREATE SCHEMA app; CREATE TYPE app.mood AS ENUM ('sad'); CREATE TYPE app.pair AS (a int);
	  CREATE TABLE app.t (id int PRIMARY KEY, m app.mood, p app.pair, a int) PARTITION BY LIST (id);
	  CREATE TABLE app.part PARTITION OF app.t FOR VALUES IN (1, 2)});
$tenant->query(qq{SELECT create_stream('app' $small), create_consumer('app', 'c')});
$admin->query(q{SELECT capture_table('app.t', 'app')});
$tenant->query(q{SELECT count(publish('app', '1')) FROM generate_series(1, 10)});
for my $sql (
	'ALTER TABLE app.t ADD x int', 'ALTER TABLE app.t DROP a',
	'ALTER TABLE app.t RENAME a TO b', 'ALTER TABLE app.t RENAME TO u',
	'ALTER SCHEMA app RENAME TO shop', q{ALTER TYPE app.mood ADD VALUE 'glad'},
	'ALTER TYPE app.pair RENAME ATTRIBUTE a TO b', 'ALTER TABLE app.t DETACH PARTITION app.part')
{
	is($other->sqlstate($sql) . ' ' . $admin->sqlstate($sql), 'SR003 SR003',
		"a full stream refuses the table's owner and a superuser, as it would a write: $sql");
}

$tenant->query('TRUNCATE streams.app; BEGIN; LOCK streams.app');
is($admin->sqlstate('SET lock_timeout = 300; ALTER TABLE app.t ADD x int'), '55P03', 'they wait for its lock too');
$tenant->query('ROLLBACK');
$other->query('BEGIN; INSERT INTO app.part VALUES (1)');
is($admin->sqlstate('ALTER SCHEMA app RENAME TO shop'), '55P03', 'and for the table\'s writers');
$other->query('COMMIT');
$admin->query('RESET lock_timeout');
is($admin->query(q{SELECT needs_backfill FROM captures WHERE stream = 'app'}), 'f', 'so nothing goes unannounced');

$tenant->query('ALTER TABLE streams.app SET (moved = true)');
is($other->sqlstate('ALTER TABLE app.t ADD x int') . ' ' . $admin->sqlstate('ALTER TABLE app.t ADD y int'),
	'00000 00000', 'another role\'s stream that has moved fails neither');

set_up(++$n, '');
$_->query(q{SET stream_ring.headers = '{"user": "ann"}'}) for $other, $admin;
$other->query("ALTER TYPE o$n.mood ADD VALUE 'glad'");
$admin->query("ALTER TABLE t$n.t ADD x int");
is($admin->query("SELECT string_agg(coalesce(headers->>'user', '-'), ' ' ORDER BY seq) FROM streams.s$n"),
	'- ann', 'a session\'s headers stay out of the events of a table that is not its own');

done_testing();
