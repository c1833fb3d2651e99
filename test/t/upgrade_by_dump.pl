# A dump of release 1.1.0 marks no end.  Its handlers wait for the restore all the
# same, and start by themselves.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => "release 1.1.0 is built from git's history, which is not here" unless released_install('1.1.0');

my $path = "search_path = 'public, stream_ring'";
my $old = new_node('old', install_path => released_install('1.1.0'), conf => [ $path, 'stream_ring.max_handler_workers = 0' ]);
my $node = new_node('new', conf => [$path]);
my $directory = PostgreSQL::Test::Utils::tempdir();

# The handler's rows are wrong until their trigger is there.
ask($old, <<'END');
CREATE TABLE applied (n bigint);
CREATE FUNCTION scale() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.n := NEW.n * 10; RETURN NEW; END';
CREATE TRIGGER scale BEFORE INSERT ON applied FOR EACH ROW EXECUTE FUNCTION scale();
CREATE FUNCTION apply(events event[]) RETURNS void LANGUAGE sql AS 'INSERT INTO public.applied SELECT payload::text::bigint FROM unnest(events)';
CREATE TABLE items (id integer PRIMARY KEY);
SELECT create_stream('jobs'), create_consumer('jobs', 'h', handler => 'apply'), create_stream('changes'), capture_table('items', 'changes');
SELECT publish('jobs', to_json(n)) FROM generate_series(1, 3) n;
INSERT INTO items VALUES (1);
END
$old->command_ok([ 'pg_dump', "--format=$_", "--file=$directory/$_", 'postgres' ], "a $_ dump") for qw(plain custom);
$old->command_ok([ 'pg_dump', '--schema-only', "--file=$directory/schema", 'postgres' ], 'a dump of the schema');

sub is_whole
{
	my ($database, $name) = @_;
	await($node, 'SELECT count(*) = 3 FROM applied', $database);
	return is(
		ask($node, "SELECT sum(n), (SELECT count(*) FROM streams.changes) FROM applied", $database),
		'60|1', $name);
}

my %restore = (
	plain => [ 'psql', '-Xq', '--set=ON_ERROR_STOP=1', "--file=$directory/plain", '-d' ],
	parallel => [ 'pg_restore', '--exit-on-error', '--jobs=3', "$directory/custom", '-d' ]);
for my $way (sort keys %restore)
{
	ask($node, "CREATE DATABASE $way");
	ask($node, <<'END', $way);
CREATE FUNCTION dawdle() RETURNS event_trigger LANGUAGE plpgsql
  AS $$ BEGIN PERFORM pg_sleep(1.5) WHERE current_query() ~ 'TRIGGER scale|PRIMARY KEY'; END $$;
CREATE EVENT TRIGGER dawdle ON ddl_command_start EXECUTE FUNCTION dawdle();
END
	$node->command_ok([ @{ $restore{$way} }, $way ], "a $way restore");
	is_whole($way, 'after which, and no sooner, the handler runs');
}

ask($node, 'CREATE DATABASE empty');
$node->command_ok([ 'psql', '-Xq', '--set=ON_ERROR_STOP=1', "--file=$directory/schema", 'empty' ], 'a restore of the schema');
is( ask($node, "ALTER TABLE items DISABLE TRIGGER USER; ALTER TABLE items ENABLE TRIGGER USER; SELECT payload->>'op' FROM streams.changes", 'empty'),
	'ALTER', 'a migration after it is announced');

# The connection stays open, as a pooler's does.
ask($node, 'CREATE DATABASE moved');
my $pooled = session($node, dbname => 'moved');
my $server = $old->connstr('postgres') =~ s/'/''/gr;
$pooled->query("\\i $directory/schema\nCREATE EXTENSION dblink SCHEMA public");
for my $stream (qw(jobs changes))
{
	$pooled->query("SELECT stream_ring.start_following('$stream')");
	$pooled->query("SELECT stream_ring.take_over('$stream', '$server')");
}
is_whole('moved', 'it runs once its stream has been taken over');

done_testing();
