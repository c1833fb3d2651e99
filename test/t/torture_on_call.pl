# Workers that fail, roll back and vanish, and a handler that fails for some keys,
# beside someone on call who pauses, snoozes, redrives and erases, and who
# undoes seeks, resets and drops.  In the midst of that the server crashes, fails
# over, or is dumped and carries on from the dump.
#
# Each event must be done once or counted lost, in the order of its key and of
# its table's barriers.  Only a dead letter may come out of order.  The tables that say
# what was sent and done commit with the work, so they share its fate.

use strict;
use warnings;

use List::Util qw(shuffle);
use PostgreSQL::Test::Utils;
use StreamRing::Clients;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

srand(seed());
my ($steps, $repeats) = is_long_run() ? (1200, 4) : (200, 1);

# Where the work goes on.  A failover changes the one, and a restore the other.
my $node = new_node(
	'main',
	allows_streaming => 1,
	extension => 0,
	conf => [ "search_path = 'public, stream_ring'", "deadlock_timeout = '50ms'", 'stream_ring.sample_seconds = 1' ]);
my $database = 'original';
my @logs = $node->logfile;

ask($node, "CREATE DATABASE $database");
ask(
	$node, q{
	CREATE EXTENSION stream_ring;
	SELECT create_stream('safe', max_events => 200, on_full => 'reject'), create_stream('lossy', max_events => 40);
	SELECT create_stream('dead', max_bytes => 64 * 1024 * 1024);
	CREATE TABLE sent (stream text, events integer);
	CREATE TABLE done (stream text, consumer text, seq bigint, key text, turn bigserial);

	-- During an outage one key always fails, and another and the barriers often do.
	-- The handler writes first, so that each failure has something to undo.
	CREATE TABLE outage AS SELECT 'k1' AS key;
	CREATE FUNCTION handle(s text, events event[]) RETURNS void LANGUAGE plpgsql AS $$
	BEGIN
		INSERT INTO public.done SELECT s, 'h', seq, key FROM unnest(events);
		IF EXISTS (SELECT FROM unnest(events) e, public.outage o
			WHERE e.key = o.key OR coalesce(e.key, 'k7') = 'k7' AND random() < 0.5) THEN
			RAISE 'outage';
		END IF;
	END $$;
	CREATE FUNCTION handle_safe(events event[]) RETURNS void LANGUAGE sql AS $$ SELECT public.handle('safe', events) $$;
	CREATE FUNCTION handle_lossy(events event[]) RETURNS void LANGUAGE sql AS $$ SELECT public.handle('lossy', events) $$;

	-- Each stream has "w" for the workers and "h" for the handler.
	SELECT create_consumer(s, c, on_gap => 'skip', partitions => 4, max_attempts => 2, dead_letter => 'dead',
		backoff_seconds => 0.002, hold_bytes => 65536, handler => CASE c WHEN 'h' THEN 'handle_' || s END)
	FROM unnest('{safe,lossy}'::text[]) s, unnest('{w,h}'::text[]) c;

	-- Odd keys are rows of one table, whose deletions have no key and so are barriers.  Even keys are published.
	CREATE TABLE things (stream text, key text, body text);
	SELECT format('CREATE TRIGGER %1$s_%2$s AFTER %2$s ON things FOR EACH ROW WHEN (%3$s.stream = %1$L AND %3$s.key %4$s)
		EXECUTE FUNCTION capture(%1$L, %5$L)', s, op, version, test, key)
	FROM unnest('{safe,lossy}'::text[]) s,
		(VALUES ('INSERT', 'new', 'IS NOT NULL', 'key=key'), ('DELETE', 'old', 'IS NULL', 'key=')) t (op, version, test, key) \gexec
	CREATE FUNCTION send_one(s text, n integer, body text) RETURNS void LANGUAGE plpgsql AS $$
	BEGIN
		IF n % 2 = 0 THEN
			PERFORM publish(s, to_json(body), 'k' || n);
		ELSE
			INSERT INTO things VALUES (s, 'k' || n, body);
			DELETE FROM things WHERE stream = s;
		END IF;
	END $$;

	-- A few events are too large for the hold.
	CREATE FUNCTION send(s text, events integer) RETURNS void LANGUAGE sql AS $$
		SELECT send_one(s, CASE WHEN random() >= 0.02 THEN (random() * 8)::integer END,
			repeat('x', CASE WHEN random() < 0.02 THEN 70000 ELSE 1 END))
		FROM generate_series(1, events);
		INSERT INTO sent VALUES (s, events) $$;

	-- What a worker has in hand is a setting, so that a rollback takes it away.
	CREATE FUNCTION take(s text) RETURNS text
	RETURN set_config('hand.' || s, (SELECT coalesce(json_agg(c), '[]')::text
		FROM (SELECT lease, seq, key FROM claim(s, 'w', 1 + (random() * 8)::integer, 0.03)) c), false);

	CREATE FUNCTION finish(s text, chance float8 DEFAULT random()) RETURNS void LANGUAGE plpgsql AS $$
	DECLARE
		hand json := coalesce(nullif(current_setting('hand.' || s, true), ''), '[]');
		lease bigint := hand->0->>'lease';
		one bigint := hand->floor(random() * json_array_length(hand))::integer->>'seq';
		through bigint := 0;
	BEGIN
		PERFORM set_config('hand.' || s, '', false);
		CASE
			WHEN lease IS NULL OR chance > 0.98 THEN RETURN;
			WHEN chance < 0.55 THEN PERFORM ack_lease(s, 'w', lease); through := NULL;
			WHEN chance < 0.65 THEN PERFORM ack_lease(s, 'w', lease, one); through := one;
			WHEN chance < 0.85 THEN PERFORM nack(s, 'w', lease, seq => one); through := one - 1;
			WHEN chance < 0.92 THEN PERFORM nack(s, 'w', lease);
			ELSE PERFORM release(s, 'w', lease);
		END CASE;
		INSERT INTO done SELECT s, 'w', seq, key FROM json_to_recordset(hand) e (seq bigint, key text)
		WHERE seq <= coalesce(through, seq) ORDER BY seq;
	END $$;

	CREATE FUNCTION drain(s text, c text) RETURNS boolean LANGUAGE plpgsql AS $$
	BEGIN
		PERFORM redrive(s, c), retry_now(s, c);
		WHILE c = 'w' AND take(s) <> '[]' LOOP
			PERFORM finish(s, 0);
		END LOOP;
		RETURN (SELECT lag_events = 0 FROM delivery_age WHERE stream = s AND consumer = c)
			AND (SELECT dead_letters = 0 FROM consumers WHERE stream = s AND consumer = c);
	END $$}, $database);

# That many of the choices at random, each with a stream for S, a consumer for C and a number for N.
sub script
{
	my ($count, @choices) = @_;
	my $script = "\\connect $database\n";
	for (1 .. $count)
	{
		my %value = (S => rand() < 0.5 ? "'safe'" : "'lossy'", C => rand() < 0.5 ? "'w'" : "'h'", N => 1 + int rand 6);
		$script .= "$choices[rand @choices];\n" =~ s/\b([SCN])\b/$value{$1}/gr;
	}
	return $script;
}

my $work = 'SELECT take(S); SELECT finish(S)';
my @publisher = ('SELECT send(S, N), pg_sleep(0.002)');
my @worker = (
	($work) x 6,
	(map { "BEGIN ISOLATION LEVEL $_; $work; $work; COMMIT" } 'READ COMMITTED', 'REPEATABLE READ', 'SERIALIZABLE'),
	"BEGIN; $work; $work; $work; ROLLBACK",
	"BEGIN; SELECT take(S); SAVEPOINT a; SELECT finish(S); $work; ROLLBACK TO a; SELECT finish(S); COMMIT",
	"SELECT wait_for(S, 'w', 0.005)");
my @on_call = map { "$_; SELECT pg_sleep(0.01)" } (
	'SELECT alter_consumer(S, C, paused => true); SELECT alter_consumer(S, C, paused => false)',
	'SELECT alter_consumer(S, C, partitions => N)',
	'SELECT alter_consumer(S, C, max_attempts => N)',
	'SELECT retry_now(S, C)',
	'SELECT redrive(S, C)',
	"SELECT snooze_key(S, C, 'k' || N, 0.05)",
	'SELECT skip_gap(S, C)',
	"SELECT erase(S, 'nobody' || N)",
	'SELECT count(*) FROM consumers, held_keys, leases',
	'SELECT count(*) FROM alerts',
	"UPDATE outage SET key = 'k' || N",
	map { "BEGIN; SELECT $_; $work; ROLLBACK" } "seek(S, C, start_at => 'latest')",
	'reset_stream(S)',
	'alter_consumer(S, C, partitions => N)',
	'trim_stream(S, (SELECT max(seq) FROM read(S)))');

# Returns the clients when the publisher has ended.  The others have more to do.
sub start_load
{
	my $clients = StreamRing::Clients->new;
	$clients->start($node, "worker$_", script(3 * $steps, @worker)) for 1 .. 3;
	$clients->start($node, 'on_call', script($steps, @on_call));
	$clients->start($node, 'publisher', script($steps, @publisher));
	$clients->finish('publisher');
	return $clients;
}

# Stops the server, if possible in the middle of everyone's work.
sub pull_plug
{
	my ($clients, $standby) = @_;
	my $sent = ask($node, 'SELECT count(*) FROM sent', $database);
	$clients->start($node, 'last_publisher', script($steps, @publisher));
	await($node, "SELECT count(*) > $sent FROM sent", $database);
	catch_up($node, $standby) if $standby;
	$node->stop('immediate');
	$clients->finish;
	return;
}

# Each upheaval takes a name for what it creates, and returns the clients that it has cut off.
sub crash
{
	my $clients = start_load();
	pull_plug($clients);
	$node->start;
	return $clients;
}

sub fail_over
{
	my ($name) = @_;
	my $standby = new_standby($node, $name);
	my $clients = start_load();
	pull_plug($clients, $standby);
	$standby->promote;
	$node = $standby;
	push @logs, $node->logfile;
	return $clients;
}

# Nobody publishes during the dump, which would miss any event that was evicted before it got there.
sub move_by_dump
{
	my ($name) = @_;
	my $clients = start_load();
	dump_and_restore($node, $name, from => $database);
	ask($node, "DROP DATABASE $database WITH (FORCE)");
	$clients->finish;
	$database = $name;
	return $clients;
}

# Ends any pause that was cut short, and waits for a handler, which would otherwise sit out a short round.
sub resume
{
	ask($node, 'SELECT alter_consumer(stream, consumer, paused => false) FROM consumers', $database);
	my $turn = ask($node, 'SELECT coalesce(max(turn), 0) FROM done', $database);
	await($node, "SELECT EXISTS (SELECT FROM done WHERE consumer = 'h' AND turn > $turn) FROM send('lossy', 3)", $database);
	return;
}

# Whatever chance brings later, each kind of consumer has a dead letter to carry along.
ask($node, "SELECT publish('safe', '0', 'k1'); INSERT INTO sent VALUES ('safe', 1)", $database);
await(
	$node, "SELECT nack('safe', 'w', lease) FROM claim('safe', 'w') \\g /dev/null
	SELECT bool_and(dead_letters = 1) FROM consumers WHERE stream = 'safe'", $database);

my %upheavals = (crash => \&crash, failover => \&fail_over, dump => \&move_by_dump);
my $round = 0;
for my $kind (shuffle((sort keys %upheavals) x $repeats))
{
	my $name = $kind . ++$round;
	my $clients = $upheavals{$kind}->($name);

	# A lost lease, a full stream, a conflict and what follows it, being cut off.
	is_deeply([ $clients->errors_except(qw(SR005 SR003 40001 25P02 3B001 57P01)) ], [], "$name: no other errors");
	resume();
}

ask($node, 'DELETE FROM outage', $database);
for my $stream (qw(safe lossy))
{
	for my $consumer (qw(w h))
	{
		my $its = "stream = '$stream' AND consumer = '$consumer'";
		await($node, "SELECT drain('$stream', '$consumer')", $database);
		my ($done, $twice, $lost) = split /\|/, ask(
			$node, "SELECT count(*), count(*) - count(DISTINCT seq), (SELECT lost_events FROM delivery_age WHERE $its)
			FROM done WHERE $its", $database);
		note "$stream, $consumer: $done done, $lost lost";

		ok(ask($node, "SELECT count(*) FROM done WHERE $its AND key IS NULL", $database), "$stream, $consumer: there were barriers")
		  if $stream eq 'safe';
		is($twice, 0, "$stream, $consumer: nothing is done twice");
		is($done + $lost, ask($node, "SELECT sum(events) FROM sent WHERE stream = '$stream'", $database),
			"$stream, $consumer: each event is done or lost");
		is($lost, 0, "$stream, $consumer: a stream that rejects loses nothing") if $stream eq 'safe';
		my $early = ask(
				$node, "WITH never_dead AS (
					SELECT *, coalesce(key ~ '[1357]', true) AS of_table FROM done WHERE $its
					AND seq NOT IN (SELECT seq FROM (SELECT payload FROM streams.dead) d,
						json_to_record(payload) l (stream text, consumer text, seq bigint) WHERE $its))
				SELECT string_agg(seq::text, ',') FROM (
					SELECT seq, turn < max(turn) OVER (PARTITION BY key ORDER BY seq)
						OR of_table AND turn < max(turn) FILTER (WHERE key IS NULL) OVER (ORDER BY seq)
						OR key IS NULL AND turn < max(turn) FILTER (WHERE of_table) OVER (ORDER BY seq) AS early
					FROM never_dead) e WHERE early", $database);
		next if is($early, '', "$stream, $consumer: keys and barriers keep their order");
		diag ask(
			$node, "SELECT * FROM done WHERE $its
			AND abs(seq - split_part('$early', ',', 1)::bigint) < 15 ORDER BY turn", $database);
	}
}

# A handler has no client to report to, and the clients take any crash for one of ours.
is_deeply([ grep { /cannot run|terminated by signal|PANIC/ } map { split /\n/, slurp_file($_) } @logs ],
	[], 'the logs show no trouble');

done_testing();
