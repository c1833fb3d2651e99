# Nothing that one tenant leaves open, or sets for its database, hangs or fails
# the views, the alerts or the sampler.  A stream that cannot be seen says so.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => [ 'stream_ring.sample_seconds = 1', 'allow_in_place_tablespaces = on' ]);
my $admin = session($node);
$admin->query(<<'END');
CREATE ROLE tenant LOGIN CREATEDB;
CREATE ROLE stranger LOGIN;
CREATE ROLE monitor LOGIN IN ROLE pg_monitor;
CREATE TABLESPACE other LOCATION '';
GRANT CREATE ON TABLESPACE other TO tenant;
GRANT CREATE ON SCHEMA streams TO tenant;
SELECT stream_ring.create_stream('calm');
SET ROLE tenant;
SELECT stream_ring.create_stream('own'), stream_ring.create_consumer('own', 'c'), stream_ring.publish('own', '1');
SELECT stream_ring.create_consumer('own', 'shared', partitions => 2);
CREATE DATABASE shop;
RESET ROLE;
END

my %as = map { $_ => session($node, user => $_) } qw(tenant stranger monitor);
$as{$_}->query("SET statement_timeout = '60s'") for qw(stranger monitor);
my $all_views = join ';', map { "SELECT count(*) FROM stream_ring.$_" }
  qw(streams depth depth_history delivery_age consumers leases held_keys eviction_gaps alerts audit memory);
my $unobserved = "SELECT stream FROM stream_ring.alerts WHERE alert = 'unobserved'";

# Whether the sampler closes two more periods of a database's stream "calm".
sub is_sampled
{
	my ($database, $name) = @_;
	my $now = $admin->query('SELECT now()');
	local $ENV{PGOPTIONS} = '-c role=none -c statement_timeout=0 -c client_min_messages=error';
	return ok(
		$node->poll_query_until(
			$database, "SELECT count(*) > 0 FROM stream_ring.depth_history WHERE stream = 'calm' AND period_start > '$now'"),
		$name);
}

for my $command (
	"SELECT stream_ring.alter_stream('own', max_bytes => 1000000)",
	'TRUNCATE streams.own', 'DROP TABLE streams.own',
	'ALTER TABLE streams.own SET TABLESPACE other',
	'LOCK streams.own',
	"SELECT count(*) FROM stream_ring.claim('own', 'shared')",
	"SELECT stream_ring.alter_consumer('own', 'shared', partitions => 3)",
	"SELECT stream_ring.seek('own', 'c', start_at => 'latest'), stream_ring.drop_consumer('own', 'shared')")
{
	$as{tenant}->query("BEGIN; $command");
	is($as{monitor}->sqlstate($all_views), '00000', "the views answer during $command");
	is( $as{monitor}->query("SELECT stream FROM stream_ring.depth UNION ALL $unobserved ORDER BY 1"),
		"calm\nown", 'and each stream has either its figures or an alert');
	$as{tenant}->query('ROLLBACK');
}

$node->poll_query_until('postgres', "SELECT count(*) = 0 FROM stream_ring._logged_alert WHERE alert = 'unobserved'");
my $offset = -s $node->logfile;
$as{tenant}->query('BEGIN; LOCK streams.own');
$as{monitor}->query('TABLE stream_ring.depth');
like($as{monitor}->stderr, qr/WARNING: .*leaving out stream "own".*exclusive lock/, 'a view names what it leaves out');
my ($holders) = $as{monitor}->query('SELECT hint FROM stream_ring.alerts') =~ /(SELECT .*)[.]/;
is($as{monitor}->query($holders), $as{tenant}->pid . '|AccessExclusiveLock|t', 'the hint finds the holder');
is($as{stranger}->query("$unobserved; TABLE stream_ring.depth") . $as{stranger}->stderr,
	'', 'a role with no rights on it learns nothing');
$node->wait_for_log(qr/alert unobserved on stream "own".* fired/, $offset);
is_sampled('postgres', 'the other streams are sampled meanwhile');

$admin->start("SELECT stream_ring.declare_stage('own', 'queue', 10)");
$admin->await_blocked('Lock');
$as{tenant}->query('ROLLBACK');
is($admin->finish, '00000', 'a function that names the stream waits for it');
$node->wait_for_log(qr/alert unobserved on stream "own".* cleared/, $offset);

# VACUUM FULL queues behind a reader, and everyone else would queue behind it.
my $vacuum = session($node, user => 'tenant');
$as{tenant}->query('BEGIN; TABLE streams.own');
$vacuum->start('VACUUM FULL streams.own');
$vacuum->await_blocked('Lock');
is($as{monitor}->query($unobserved), 'own', 'a queued lock does not hang the alerts either');
$as{tenant}->query('ROLLBACK');
$vacuum->result;

$as{tenant}->query(
	"SELECT stream_ring.create_stream('many' || n, max_bytes => 65536, durable => false) FROM generate_series(1, 250) n");
$offset = -s $node->logfile;
$as{tenant}->query('BEGIN; LOCK ' . join ', ', map { "streams.many$_" } 1 .. 250);
is($as{monitor}->query("SELECT count(*) FROM ($unobserved) u"), 250, 'the waits for many locked streams do not add up');
$node->wait_for_log(qr/alert unobserved on stream "many250".* fired/, $offset);
is($admin->query("SELECT count(*) >= 200 FROM stream_ring._logged_alert WHERE alert = 'unobserved'"),
	't', 'and each group of them is logged');
$as{tenant}->query('ROLLBACK');

$node->safe_psql('shop', "CREATE EXTENSION stream_ring; SELECT stream_ring.create_stream('calm')");
$as{tenant}->query('BEGIN; ALTER DATABASE shop RENAME TO store');
is_sampled('postgres', 'an open rename of one database does not stop the sampling of another');
$as{tenant}->query('ROLLBACK');

my $shop = session($node, dbname => 'shop');
$shop->query("SELECT stream_ring.create_consumer('calm', 'c'), stream_ring.publish('calm', '1')");
$as{tenant}->query(
	join ';',
	(map { "ALTER DATABASE shop SET $_" } 'role = tenant',
		'statement_timeout = 1', 'lock_timeout = 1', 'search_path = public',
		'default_transaction_read_only = on', 'default_transaction_isolation = serializable',
		'client_encoding = LATIN1', "plpgsql.extra_errors = 'all'", 'exit_on_error = on',
		$node->pg_version >= 17 ? 'transaction_timeout = 1' : ()),
	'ALTER DATABASE shop ALLOW_CONNECTIONS false');
$admin->query("ALTER ROLE CURRENT_USER IN DATABASE shop SET session_preload_libraries = 'missing'");
$offset = -s $node->logfile;
$shop->query("SELECT stream_ring.trim_stream('calm', 1)");
$node->wait_for_log(qr/alert gap on stream "calm".* of database "shop" fired/, $offset);
unlike(slurp_file($node->logfile, $offset), qr/ERROR|FATAL/, 'no setting of a database keeps its alerts from the log');

done_testing();
