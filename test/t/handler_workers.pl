# Handlers share a few workers fairly, sleep while idle, and make way.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node(
	'main',
	conf => [
		"search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 3600',
		'stream_ring.max_handler_workers = 2', 'stream_ring.max_handlers = 12'
	]);
my $db = session($node);
my $workers = "FROM pg_stat_activity WHERE backend_type = 'stream_ring handler'";

sub await
{
	my ($query, $expected, $name, $database) = @_;
	return ok($node->poll_query_until($database // 'postgres', $query, $expected), $name);
}

# "endless" always has more work, and "stuck" hangs while advisory lock 1 is held.
my $setup = <<"END";
CREATE TABLE calls (who name, key text, workers bigint);
GRANT ALL ON calls TO PUBLIC;
GRANT CREATE ON SCHEMA streams TO PUBLIC;
CREATE FUNCTION workers() RETURNS bigint SECURITY DEFINER RETURN (SELECT count(*) $workers);
CREATE FUNCTION note(events event[]) RETURNS void LANGUAGE sql
  AS 'INSERT INTO public.calls SELECT current_user, key, public.workers() FROM unnest(events)';
CREATE FUNCTION endless(events event[]) RETURNS void LANGUAGE sql
  AS 'SELECT public.note(events), pg_sleep(0.02); SELECT stream_ring.publish(key, payload, key) FROM unnest(events)';
CREATE FUNCTION stuck(events event[]) RETURNS void LANGUAGE sql
  AS 'SELECT public.note(events), pg_advisory_xact_lock_shared(1)';
END
$db->query($setup . join '', map { "CREATE ROLE r$_;" } 1 .. 4);

sub handling
{
	my ($role, $stream, $function) = @_;
	return "SET ROLE $role; SELECT create_stream('$stream');
		SELECT create_consumer('$stream', 'h', handler => '$function', handler_timeout_seconds => 600, max_attempts => 1);
		SELECT publish('$stream', '1', '$stream'); RESET ROLE;";
}

my @endless = map { "e$_" } 1 .. 6;
$db->query(handling('r' . ($_ % 3 + 1), "e$_", 'endless')) for 1 .. 6;
await('SELECT count(*) FROM (SELECT FROM calls GROUP BY key HAVING count(*) >= 12) k',
	6, 'six handlers of three roles that never run dry all get turn after turn');
$db->query(handling('r4', 'quiet', 'note'));
await("SELECT count(*) FROM calls WHERE key = 'quiet'", 1, 'and so does a newcomer');
is($db->query('SELECT max(workers) FROM calls'), 2, 'on two workers');
$db->query("SELECT drop_stream('$_')") for @endless;

$db->query('SELECT pg_advisory_lock(1);' . join '', map { handling('r1', "stuck$_", 'stuck') } 1 .. 3);
await("SELECT usename, query ~ 'stuck of consumer .h. of stream .stuck' $workers AND wait_event_type = 'Lock'",
	'r1|t', 'a running handler shows in pg_stat_activity');
$db->query("SELECT publish('quiet', '1', 'quiet')");
await("SELECT count(*) FROM calls WHERE key = 'quiet'", 2, "one role's hanging handlers leave a worker for the others");
$db->query('SELECT pg_advisory_unlock(1)');
await("SELECT count(*) FROM calls WHERE key ~ 'stuck'", 3, 'and finish when they can');

my $locker = session($node);
$db->query("SELECT alter_consumer('stuck' || n, 'h', paused => true), publish('stuck' || n, '1', 'locked') FROM generate_series(1, 3) n");
$locker->query("BEGIN; SELECT alter_consumer('stuck' || n, 'h', paused => false) FROM generate_series(1, 3) n");
$db->query("SELECT publish('quiet', '1', 'quiet')");
await("SELECT count(*) FROM calls WHERE key = 'quiet'", 3, 'an open change to some consumers holds up no other');
$locker->query('COMMIT');
await("SELECT count(*) FROM calls WHERE key = 'locked'", 3, 'and its commit wakes their handlers');

# So a commit is answered by a wake-up, and not by a poll.
SKIP:
{
	skip 'needs /proc', 2 unless -r "/proc/$$/status";
	await("SELECT count(*) $workers AND state <> 'idle'", 0, 'the workers become idle');
	my @pids = split /\n/, $db->query("SELECT pid FROM pg_stat_activity WHERE backend_type ~ '^stream_ring'");
	my $wakeups = sub {
		my $sum = 0;
		$sum += (slurp_file("/proc/$_/status") =~ /^voluntary_ctxt_switches:\s*(\d+)/m)[0] for @pids;
		return $sum;
	};
	my $fewest = 1000;
	for (1 .. 10)
	{
		my $before = $wakeups->();
		sleep 2;
		$fewest = $wakeups->() - $before;
		last if $fewest == 0;
	}
	is($fewest, 0, 'and then neither they nor the launcher wake at all');
}

my $more = "SELECT create_consumer('quiet', 'more' || n, handler => 'note', start_at => 'latest') FROM generate_series";
is(sqlstate($node, "$more(1, 8) n"), '00000', 'dropped handlers have made room for as many as max_handlers');
is(sqlstate($node, "$more(9, 9) n"), '53400', 'and one more is refused');
$db->query("SELECT drop_consumer('quiet', 'more' || n) FROM generate_series(1, 8) n");

$db->query(
	"SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE backend_type = 'stream_ring launcher';
	 SELECT publish('quiet', '1', 'relaunched')");
await("SELECT count(*) FROM calls WHERE key = 'relaunched'", 1, 'a new launcher takes over');

# Commands that need a database to themselves, while a handler hangs in it.
$db->query('CREATE ROLE tenant LOGIN CREATEDB; CREATE ROLE stranger LOGIN; CREATE DATABASE shop OWNER tenant');
$node->safe_psql(
	'shop', "CREATE EXTENSION stream_ring; $setup
	CREATE FUNCTION hang(events event[]) RETURNS void LANGUAGE sql AS 'SELECT pg_sleep(600)';" . handling('r1', 's', 'hang'));
my $hanging = "$workers AND wait_event = 'PgSleep' AND datname IN ('shop', 'store')";
await("SELECT count(*) $hanging", 1, 'a handler hangs');
my $pid = $db->query("SELECT pid $hanging");
is(sqlstate($node, $_, user => 'stranger'), '42501', "a stranger may not $_")
  for 'DROP DATABASE shop', 'CREATE DATABASE copy TEMPLATE shop';
is($db->query("SELECT pid $hanging"), $pid, 'and does not disturb it');

for my $command ('ALTER DATABASE shop RENAME TO store', 'CREATE DATABASE copy TEMPLATE store', 'DROP DATABASE store WITH (FORCE)')
{
	await("SELECT count(*) $hanging", 1, 'the handler is running, its one attempt unused');
	is(sqlstate($node, $command, user => 'tenant'), '00000', "and makes way for $command");
}

$db->query("ALTER SYSTEM SET stream_ring.sample_seconds = 1; SELECT pg_reload_conf()");
await("SELECT count(*) $workers AND wait_event = 'PgSleep' AND datname = 'copy'", 1, 'it runs in the copy');

$db->query('ALTER SYSTEM SET stream_ring.max_handler_workers = 0; SELECT pg_reload_conf()');
await("SELECT count(*) $workers AND datname = 'postgres'", 0, 'idle workers leave when none is allowed');
$db->query("SELECT publish('quiet', '1', 'stopped')");
await("SELECT hint ~ 'max_handler_workers' FROM alerts WHERE stream = 'quiet' AND alert = 'stalled'",
	't', 'and an alert says what a handler lacks');
$db->query('ALTER SYSTEM RESET stream_ring.max_handler_workers; SELECT pg_reload_conf()');
await("SELECT count(*) FROM calls WHERE key = 'stopped'", 1, 'until that is put right');

$_->quit for $db, $locker;
ok($node->stop('smart', fail_ok => 1), 'and holds up no shutdown');

done_testing();
