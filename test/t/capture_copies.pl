# capture_table through each form of dump, pg_upgrade, and on a logical subscriber.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', allows_streaming => 'logical');
my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
my $events = q{SELECT string_agg(concat(payload->>'op', ' ' || (payload->>'new'), ' ' || (payload->'partition'->>'table')),
	', ' ORDER BY seq) FROM streams.changes};
my $alerts = q{SELECT string_agg(DISTINCT alert, ',') FROM stream_ring.alerts WHERE alert ~ 'capture|backfill'};

$node->safe_psql(
	'postgres', q{
	SELECT stream_ring.create_stream('changes'), stream_ring.create_stream('other');
	CREATE TABLE sales (id int PRIMARY KEY, secret text) PARTITION BY RANGE (id);
	SELECT format('CREATE TABLE part%s PARTITION OF sales FOR VALUES FROM (%s) TO (%s)', n, n * 1000, n * 1000 + 1000)
	FROM generate_series(0, 7) n \gexec
	INSERT INTO sales SELECT generate_series(1, 7999), 'hidden';
	SELECT stream_ring.capture_table('sales', 'changes', exclude => '{secret}');
	ALTER TABLE sales RENAME secret TO "Secret";
	CREATE TABLE gone (id int);
	CREATE TABLE stale (id int NOT NULL);
	INSERT INTO stale VALUES (1);
	SELECT stream_ring.capture_table('gone', 'other'), stream_ring.capture_table('stale', 'other');
	DROP TABLE gone;
	ALTER TABLE stale ADD colour text DEFAULT 'red'});

sub check_copy
{
	my ($server, $dbname, $how, $expected_alerts) = @_;

	is($server->safe_psql($dbname, $events), '', "$how publishes nothing");
	is($server->safe_psql($dbname, $alerts), $expected_alerts, "$how: the alerts are as they were");
	$server->safe_psql(
		$dbname, q{
		SET session_replication_role = replica;
		CREATE TABLE part8 PARTITION OF sales DEFAULT;
		INSERT INTO sales VALUES (0, 'hidden');
		TRUNCATE part0, part8});
	is($server->safe_psql($dbname, $events), 'INSERT {"id":0}, TRUNCATE part0, TRUNCATE part8', "$how: capture misses nothing");
	return;
}

sub restore
{
	my ($how, $expected_alerts, @commands) = @_;

	$node->safe_psql('postgres', 'CREATE DATABASE restored');
	$node->command_ok($_, "$how: $_->[0]") for @commands;
	check_copy($node, 'restored', $how, $expected_alerts);
	$node->safe_psql('postgres', 'DROP DATABASE restored WITH (FORCE)');
	return;
}

my $both = 'backfill_needed,capture_ended';
my @psql = qw(psql --quiet --set=ON_ERROR_STOP=1 --dbname=restored --output=/dev/null);
$node->command_ok([ 'pg_dump', '--format=custom', "--file=$dump", 'postgres' ], 'pg_dump');

my ($contents) = run_command([ 'pg_restore', '--list', '--verbose', $dump ]);
my ($dependencies) = $contents =~ /TRIGGER public sales .*\n;\s+depends on: (.*)/;
my @partitions = $contents =~ /^(\d+);.* TABLE public part\d/mg;
is(scalar(grep { " $dependencies " =~ / $_ / } @partitions), 8, 'in a dump the trigger waits for every partition');

restore('a parallel restore', $both, [ 'pg_restore', '--jobs=4', '--dbname=restored', $dump ]);
restore('a plain dump', $both, [ 'pg_dump', "--file=$dump.sql", 'postgres' ], [ @psql, "--file=$dump.sql" ]);
restore('a dump of the schema', '', [ 'pg_restore', '--schema-only', '--dbname=restored', $dump ]);
restore(
	'the schema and then the data', $both,
	[ 'pg_restore', '--schema-only', '--dbname=restored', $dump ],
	[ 'pg_restore', '--data-only', '--disable-triggers', '--dbname=restored', $dump ]);

# --clean cannot drop the primary key of a partition, with or without capture.
$node->safe_psql('postgres', 'CREATE DATABASE restored');
$node->command_ok([ 'pg_restore', '--dbname=restored', $dump ], 'pg_restore');
my (undef, $errors) = run_command([ 'pg_restore', '--clean', '--dbname=restored', $dump ]);
is(join('', grep { /ERROR/ && !/inherited constraint/ } split /\n/, $errors), '', 'pg_restore --clean');
check_copy($node, 'restored', 'a clean restore', $both);
$node->safe_psql('postgres', 'DROP DATABASE restored WITH (FORCE)');

my $subscriber = new_node('subscriber');
$node->safe_psql('postgres', 'CREATE TABLE items (id int PRIMARY KEY); INSERT INTO items VALUES (1)');
$node->safe_psql('postgres', 'CREATE TABLE every_item (LIKE items); CREATE PUBLICATION p FOR TABLE items, every_item');
$subscriber->safe_psql(
	'postgres', qq{
	CREATE TABLE items (id int PRIMARY KEY) PARTITION BY HASH (id);
	CREATE TABLE every_item PARTITION OF items FOR VALUES WITH (MODULUS 1, REMAINDER 0);
	SELECT stream_ring.create_stream('changes'), stream_ring.capture_table('items', 'changes');
	CREATE SUBSCRIPTION s CONNECTION \$\$@{[ $node->connstr('postgres') ]}\$\$ PUBLICATION p});
$subscriber->wait_for_subscription_sync($node, 's');
$node->safe_psql('postgres', 'BEGIN; UPDATE items SET id = 2; TRUNCATE items; INSERT INTO items VALUES (3); DELETE FROM items; COMMIT');
$node->wait_for_catchup('s');
is( $subscriber->safe_psql('postgres', $events),
	'INSERT {"id":1}, DELETE, INSERT {"id":2}, TRUNCATE, INSERT {"id":3}, DELETE',
	'a logical subscriber captures its first copy and every change');
$node->safe_psql('postgres', 'TRUNCATE every_item');
$node->wait_for_catchup('s');
is( $subscriber->safe_psql('postgres', 'SELECT cause FROM stream_ring.captures'),
	'a partition was truncated',
	'and notes a TRUNCATE that no mirror can follow');
$subscriber->safe_psql('postgres', 'DROP SUBSCRIPTION s');
$subscriber->stop;
$node->stop;

my $upgraded = new_node('upgraded', start => 0, install_path => upgrade_install());
pg_upgrade_ok($node, $upgraded, 'pg_upgrade');
$upgraded->start;
check_copy($upgraded, 'postgres', 'pg_upgrade', $both);

done_testing();
