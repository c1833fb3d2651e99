# A role cannot pass its share of the pool, or of max_streams, by copying its database.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => [ 'stream_ring.max_memory = 16MB', 'stream_ring.max_streams = 12' ]);
ask($node, 'CREATE ROLE tenant LOGIN CREATEDB; CREATE ROLE neighbour LOGIN; GRANT CREATE ON SCHEMA streams TO neighbour');

sub as_tenant
{
	my ($database, $sql) = @_;
	return sqlstate($node, $sql, dbname => $database, user => 'tenant');
}

# The tenant takes nearly all of its 75%, copies its database twice, and tries to use all three.
sub take_thrice
{
	my ($create, $use) = @_;
	ask($node, 'DROP DATABASE IF EXISTS ' . $_ . ' WITH (FORCE)') for qw(original copy_1 copy_2);
	ask($node, "SELECT drop_stream(stream) FROM streams; CREATE DATABASE original OWNER tenant");
	ask($node, 'CREATE EXTENSION stream_ring; GRANT CREATE ON SCHEMA streams TO tenant', 'original');
	is(as_tenant('original', "$create; $use"), '00000', 'the tenant takes its share');
	as_tenant('postgres', "CREATE DATABASE copy_1 TEMPLATE original; CREATE DATABASE copy_2 TEMPLATE original STRATEGY file_copy");
	return;
}

sub use_all
{
	my ($use) = @_;
	as_tenant($_, $use) for grep { ask($node, "SELECT count(*) FROM pg_database WHERE datname = '$_'") } qw(copy_1 copy_2 original);
	ask($node, 'TABLE depth; TABLE alerts', $_) for split /\n/, ask($node, 'SELECT datname FROM pg_database WHERE datdba = \'tenant\'::regrole');
	return;
}

my $each_stream = join ';', map { "SELECT publish('s$_', '1')" } 1 .. 9;
for my $case (
	{
		name => 'memory-only streams',
		create => "SELECT create_stream('s' || n, durable => false, max_bytes => 1200000) FROM generate_series(1, 9) n",
		neighbour => "SELECT create_stream('mine', durable => false, max_bytes => 3000000)",
	},
	{
		name => 'dedupe windows',
		create => "SELECT create_stream('s' || n, dedupe_ids => 10000) FROM generate_series(1, 9) n",
		neighbour => "SELECT create_stream('mine', durable => false, max_bytes => 3000000)",
	},
	{
		name => 'slots',
		create => "SELECT create_stream('s' || n) FROM generate_series(1, 9) n",
		neighbour => "SELECT create_stream('mine'), create_stream('mine_too'), create_stream('mine_also')",
	})
{
	my $neighbour = "$case->{neighbour}; SELECT publish('mine', '1'); SELECT drop_stream(stream) FROM streams";
	take_thrice($case->{create}, $each_stream);
	use_all($each_stream);
	is(sqlstate($node, $neighbour, user => 'neighbour'), '00000', "$case->{name}: after the copies, another role still has the rest");
	is(as_tenant('original', $each_stream), '00000', "$case->{name}: the original works as before");

	$node->restart;
	use_all($each_stream);
	is(sqlstate($node, $neighbour, user => 'neighbour'), '00000', "$case->{name}: the other role has the rest after a restart too");
}

ask($node, "DROP DATABASE $_ WITH (FORCE)") for qw(original copy_2);
is(as_tenant('copy_1', $each_stream), '00000', 'a copy works once the original is gone');

done_testing();
