# A dump without the streams' data has nothing that events said, and restores to
# a database that works.  A whole dump has the holds and the record of letters.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main');
ask(
	$node, q{
	SELECT create_stream('orders', max_events => 3, dedupe_ids => 10), create_stream('dead'), create_consumer('orders', 'plain'),
		create_consumer('orders', 'crew', partitions => 1, max_attempts => 1, dead_letter => 'dead');
	SELECT publish('orders', U&'"secret l\00e9tter"', 'secret key 1', 'secret id', '{"secret": 1.0}');
	SELECT nack('orders', 'crew', lease, error => 'secret error') FROM claim('orders', 'crew');
	SELECT publish('dead', replace(payload::text, '"seq": 1', '"seq": 3'), key) FROM streams.dead;
	SELECT alter_consumer('orders', 'crew', max_attempts => 5), publish('orders', '"secret payload"', 'secret key 2', headers => '{"secret": 2}');
	SELECT nack('orders', 'crew', lease, 3600, 'secret error') FROM claim('orders', 'crew');
	SELECT format('SELECT publish(%L, %L); SELECT ack_lease(%1$L, %3$L, lease) FROM claim(%1$L, %3$L)', 'orders', i, 'crew')
		FROM generate_series(3, 6) i \gexec});

my $secret = qr/secret|@{[ unpack 'H*', 'secret' ]}/;
my @staging = ('--exclude-table-data=streams.*');
like((run_command([ 'pg_dump', $node->connstr('postgres') ]))[0], $secret, 'a whole dump has what events said');
for my $option (@staging, '--exclude-table=streams.*', '--exclude-schema=streams')
{
	my ($dump) = run_command([ 'pg_dump', $option, $node->connstr('postgres') ]);
	ok($dump =~ /dump complete/ && $dump !~ $secret, "one with $option does not");
}

dump_and_restore($node, 'staging', dump => \@staging);
is(ask($node, "SELECT count(*) FROM consume('orders', 'plain')", 'staging'), 0, 'its consumers have nothing to do');
ask($node, "SELECT publish('orders', '7')", 'staging');
is(ask($node, "SELECT seq > 6, payload, missed FROM $_", 'staging'), 't|7|0', "$_ gets a new event, with a new number")
  for "consume('orders', 'plain')", "claim('orders', 'crew')";

my $directory = PostgreSQL::Test::Utils::tempdir() . '/dump';
ask($node, "CREATE DATABASE jobs; CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
$node->command_ok([ 'pg_dump', '--no-sync', '--format=directory', '--jobs=3', "--file=$directory", $node->connstr('postgres') ], 'a dump with --jobs');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--jobs=3', '--dbname=' . $node->connstr('jobs'), $directory ], 'is restored likewise');
dump_and_restore($node, 'latin', dump => ['--inserts']);
for my $database (qw(jobs latin))
{
	is( ask(
			$node, "SET client_min_messages = error; SET client_encoding = UTF8; SELECT redrive('orders', 'crew'), retry_now('orders', 'crew');
			SELECT seq, key, length(payload::text), headers FROM generate_series(1, 2) i, claim('orders', 'crew', i), ack_lease('orders', 'crew', lease) ORDER BY 1",
			$database),
		qq{1|1\n1|secret key 1|15|{"secret": 1.0}\n2|secret key 2|16|{"secret": 2}},
		"$database: the held event and the real letter come back, and the forged one does not");
}

# Scripts take every table of that schema for a stream.
ask($node, 'CREATE DATABASE scripts; CREATE ROLE app LOGIN; CREATE ROLE reader');
ask($node, 'CREATE EXTENSION stream_ring; GRANT CREATE ON SCHEMA streams, public TO app; REVOKE ALL ON ALL TABLES IN SCHEMA streams FROM PUBLIC', 'scripts');
my ($failed, $granted, $complaints) = $node->psql(
	'scripts', q{
	SELECT FROM stream_ring.create_stream('own'); CREATE VIEW streams.latest AS TABLE streams.own; CREATE TABLE public.plain ();
	GRANT SELECT ON ALL TABLES IN SCHEMA public, streams TO reader;
	SELECT 'TRUNCATE ' || string_agg('streams.' || tablename, ', ') FROM pg_tables WHERE schemaname = 'streams' \gexec
	SELECT string_agg(table_name, ' ' ORDER BY table_name) FROM information_schema.table_privileges WHERE grantee = 'reader'},
	extra_params => [ '--username' => 'app' ]);
is("$failed$complaints $granted", '0 latest own plain', 'GRANT on all tables and TRUNCATE pass over the table of saved state');
$node->command_ok([ 'pg_dump', '--no-sync', '--username=app', "--file=$directory.sql", $node->connstr('scripts') ],
	'and so does REVOKE, so an owner still dumps');

done_testing();
