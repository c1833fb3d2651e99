# Handlers hold up neither other people's handlers nor commands that drop what they use.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node(
	'main',
	conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 1', 'stream_ring.max_handlers = 20' ]);
my $workers = "FROM pg_stat_activity WHERE backend_type = 'stream_ring handler'";

# "stuck" hangs while advisory lock 1 is held in its database.
ask($node, <<'END');
CREATE ROLE tenant; CREATE ROLE accomplice; CREATE ROLE neighbour;
GRANT CREATE ON SCHEMA streams TO PUBLIC;
CREATE TABLE done (key text);
GRANT ALL ON done TO PUBLIC;
CREATE FUNCTION quick(events event[]) RETURNS void LANGUAGE sql AS 'INSERT INTO public.done SELECT key FROM unnest(events)';
CREATE FUNCTION slow(events event[]) RETURNS void LANGUAGE sql AS 'SELECT public.quick(events), pg_sleep(1.6)';
CREATE FUNCTION stuck(events event[]) RETURNS void LANGUAGE sql AS 'SELECT public.quick(events), pg_advisory_xact_lock_shared(1)';
END
ask($node, 'CREATE DATABASE shop TEMPLATE postgres OWNER tenant', 'template1');

sub handling
{
	my ($role, $stream, $function) = @_;
	return "SET ROLE $role; SELECT create_stream('$stream');
		SELECT create_consumer('$stream', 'h', handler => '$function', handler_timeout_seconds => 86400, max_attempts => 1);
		SELECT publish('$stream', '1', '$stream'); RESET ROLE;";
}

sub is_done
{
	my ($keys, $events, $name, $database) = @_;
	return ok($node->poll_query_until($database // 'postgres', "SELECT count(*) FROM done WHERE key ~ '$keys'", $events), $name);
}

my $shop = session($node, dbname => 'shop');
$shop->query('SELECT pg_advisory_lock(1);' . join '', map { handling('tenant', "stuck$_", 'stuck') } 1 .. 3);
$shop->query(handling('pg_database_owner', 'stuck4', 'stuck'));
await($node, "SELECT count(*) = 4 $workers AND wait_event_type = 'Lock'");
$shop->query(handling('accomplice', 'stuck5', 'stuck'));

ask($node, handling('pg_database_owner', 'far', 'quick'));
is_done('far', 1, "hanging handlers of several roles have every worker, and another database's handler runs");
$shop->query(handling('neighbour', 'near', 'quick'));
is_done('near', 1, "so does another role's in their database", 'shop');
ask($node, handling('neighbour', 'slow', 'slow'));
is_done('slow', 1, 'and one that takes its time');
$shop->query('SELECT pg_advisory_unlock(1)');
is_done('stuck', 5, 'making way has used none of their attempts', 'shop');

my $more = "SELECT create_consumer('stuck4', 'more' || n, handler => 'quick') FROM generate_series";
is($shop->sqlstate("SET ROLE pg_database_owner; $more(1, 11) n"), '00000', "a database's owner has its share of max_handlers");
is($shop->sqlstate("$more(12, 12) n"), '53400', "in which pg_database_owner's count");
$shop->quit;
ask($node, "DROP DATABASE shop; SELECT drop_stream('far'), drop_stream('slow')");

# Each command comes while the handler is in a call, and the call goes on once the command waits.
ask($node, <<'END');
CREATE FUNCTION relay(events event[]) RETURNS void LANGUAGE sql
  AS $$ SELECT public.stuck(events); SELECT stream_ring.publish('echo', '1') $$;
END
my $drops = 0;
for my $command ('DROP EXTENSION stream_ring CASCADE', 'DROP SCHEMA stream_ring CASCADE', 'DROP TABLE streams.echo, streams.jobs',
	'TRUNCATE _step, _consumer, done')
{
	my $database = 'drop' . ++$drops;
	ask($node, "CREATE DATABASE $database TEMPLATE postgres", 'template1');
	my ($holder, $dropper) = map { session($node, dbname => $database) } 1, 2;
	$holder->query("SELECT pg_advisory_lock(1), create_stream('echo');" . handling('NONE', 'jobs', 'relay'));
	await($node, "SELECT count(*) = 1 $workers AND datname = '$database' AND wait_event_type = 'Lock'");
	$dropper->start("SET client_min_messages = warning; SET deadlock_timeout = '1h'; $command");
	$dropper->await_blocked('Lock');
	my $offset = -s $node->logfile;
	$holder->quit;
	is($dropper->finish, '00000', "$command succeeds beside a running handler");

	# A sampler that finds a table locked gives up, and another comes later.
	unlike(slurp_file($node->logfile, $offset), qr/ERROR(?!.*lock timeout)|WARNING/, 'and no worker complains');
	$dropper->quit;
}

# Here the handler waits first, and has long had its one look for a deadlock.
my ($holder, $dropper) = map { session($node) } 1, 2;
$holder->query("ALTER ROLE neighbour SET deadlock_timeout = '1ms'; SELECT create_stream('echo'); GRANT INSERT ON streams.echo TO PUBLIC");
$holder->query("SELECT count(pg_terminate_backend(pid, 60000)) $workers");
$dropper->query('BEGIN; LOCK streams.echo');
$holder->query(handling('neighbour', 'jobs', 'relay'));
await($node, "SELECT count(*) = 1 $workers AND datname = 'postgres' AND wait_event = 'relation'");
is($dropper->sqlstate("SET LOCAL deadlock_timeout = '60s'; DROP TABLE done; ROLLBACK"), '00000', 'a handler is the one to lose a deadlock');
is_done('jobs', 1, 'and then tries again');

# A process drops its temporary tables as it exits, and another session can have them locked.
ask($node, <<'END');
CREATE TYPE mood AS ENUM ('calm');
CREATE FUNCTION scratch(events event[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  CREATE TEMP TABLE IF NOT EXISTS notes (mood public.mood);
  PERFORM public.quick(events);
END $$;
END
ask($node, handling('tenant', 'notes', 'scratch'));
is_done('notes', 1, 'a handler leaves a temporary table in its worker');
$dropper->query('BEGIN; SET LOCAL client_min_messages = warning; DROP TYPE mood CASCADE');
is(ask($node, "SELECT pg_terminate_backend(pid, 60000) $workers AND usename = 'tenant'"), 't', 'which exits though that is locked');

done_testing();
