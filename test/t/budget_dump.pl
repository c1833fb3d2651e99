# Stages and soak results travel with their streams through pg_dump.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node('main');
my $file = PostgreSQL::Test::Utils::tempdir() . '/dump';
my $recorded = q{SELECT stream, point, bound, when_full, verdict, detail FROM stream_ring.audit
	WHERE (kind = 'stage' OR point = 'soak')};

$node->safe_psql(
	'postgres', q{
	CREATE ROLE team LOGIN;
	GRANT CREATE ON SCHEMA streams TO team;
	SELECT stream_ring.create_stream('secret');
	SELECT stream_ring.declare_stage('secret', 'hidden stage', 5, when_full => 'blocks');
	SET ROLE team;
	SELECT stream_ring.create_stream('orders', max_events => 500, max_delivery_seconds => 0.1);
	SELECT stream_ring.declare_stage('orders', E'it''s\ta "queue"', 1000, when_full => 'blocks');
	SELECT stream_ring.declare_stage('orders', 'window', 60, 'seconds');
	CALL stream_ring.soak('orders', 2000, 200, 2)});

my $all = $node->safe_psql('postgres', "$recorded ORDER BY 1, 2");
my $orders = $node->safe_psql('postgres', "$recorded AND stream = 'orders' ORDER BY 1, 2");
like($orders, qr/^orders[|]soak[|]+fail[|]/m, 'there is a soak result to carry');

# Dumps with these options, restores into a new database, and returns its audit.
sub round_trip
{
	my ($database, @options) = @_;
	$node->command_ok([ 'pg_dump', '-f', $file, @options, 'postgres' ], "$database: pg_dump");
	$node->safe_psql('postgres', "CREATE DATABASE $database");
	$node->command_ok([ 'psql', '-Xq', '-v', 'ON_ERROR_STOP=1', '-f', $file, $database ], "$database: restore");
	return $node->safe_psql($database, "$recorded ORDER BY 1, 2");
}

is(round_trip('whole'), $all, 'a dump carries stages and soak results');
is(round_trip('inserts', '--inserts'), $all, 'also as INSERT commands');
{
	local $ENV{PGOPTIONS} = '-c session_replication_role=replica';
	is(round_trip('replica'), $all, 'and in a session that acts as a replica');
	is( $node->safe_psql('replica', "SELECT stream_ring.declare_stage('secret', 'more');
			SELECT count(*) FROM stream_ring.audit WHERE point = 'more'"), "\n1", 'where a stage can be declared, too');
}
is(round_trip('partial', '-T', 'streams.secret*'), $orders, 'a dump that leaves a stream out restores the others');
is($node->safe_psql('partial', 'SELECT count(*) FROM stream_ring._budget'), 1, 'and keeps nothing of that stream');
is(round_trip('owned', '-U', 'team', '-T', 'streams.secret*'), $orders, "a stream's owner can dump it");
unlike(slurp_file($file), qr/hidden stage/, "without seeing another role's stages");

done_testing();
