# Workers that fail, roll back and vanish, beside someone on call who pauses,
# repartitions, redrives and erases, and who undoes seeks, resets and drops.
# Each event must be done once or counted lost, in the order of its key and of
# the barriers.  Only a dead letter may come out of order.

use strict;
use warnings;

use StreamRing::Clients;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

srand(seed());
my $steps = is_long_run() ? 20_000 : 1500;
my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", "deadlock_timeout = '50ms'", 'stream_ring.sample_seconds = 1' ]);
ask(
	$node, q{
	SELECT create_stream('safe', max_events => 200, on_full => 'reject'), create_stream('lossy', max_events => 40);
	SELECT create_stream('dead', max_bytes => 64 * 1024 * 1024);
	SELECT create_consumer(s, 'w', on_gap => 'skip', partitions => 4, max_attempts => 2, dead_letter => 'dead',
		backoff_seconds => 0.002, hold_bytes => 65536)
	FROM unnest('{safe,lossy}'::text[]) s;
	CREATE TABLE sent (stream text, events integer);
	CREATE TABLE done (stream text, seq bigint, key text, turn bigserial);

	-- Events with no key are barriers.  A few others are too large for the hold.
	CREATE FUNCTION send(s text, events integer) RETURNS void LANGUAGE sql AS $$
		SELECT CASE WHEN random() < 0.02 THEN publish(s, '{"op":"TRUNCATE","schema":"x"}')
			ELSE publish(s, to_json(repeat('x', CASE WHEN random() < 0.02 THEN 70000 ELSE 1 END)), 'k' || (random() * 8)::integer) END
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
		INSERT INTO done SELECT s, seq, key FROM json_to_recordset(hand) e (seq bigint, key text)
		WHERE seq <= coalesce(through, seq) ORDER BY seq;
	END $$;

	CREATE FUNCTION drain(s text) RETURNS boolean LANGUAGE plpgsql AS $$
	BEGIN
		PERFORM redrive(s, 'w'), retry_now(s, 'w');
		WHILE take(s) <> '[]' LOOP
			PERFORM finish(s, 0);
		END LOOP;
		RETURN (SELECT lag_events = 0 FROM delivery_age WHERE consumer = 'w' AND stream = s)
			AND (SELECT dead_letters = 0 FROM consumers WHERE stream = s);
	END $$});

# That many of the choices at random, each on one of the streams.
sub script
{
	my ($count, @choices) = @_;
	my $script = '';
	for (1 .. $count)
	{
		my $stream = rand() < 0.5 ? 'safe' : 'lossy';
		my $number = 1 + int rand 6;
		$script .= "$choices[rand @choices];\n" =~ s/\bS\b/'$stream'/gr =~ s/\bN\b/$number/gr;
	}
	return $script;
}

my $work = 'SELECT take(S); SELECT finish(S)';
my $clients = StreamRing::Clients->new;
$clients->start($node, 'publisher', script($steps, 'SELECT send(S, N), pg_sleep(0.002)'));
$clients->start(
	$node,
	"worker$_",
	script(
		$steps, ($work) x 6,
		(map { "BEGIN ISOLATION LEVEL $_; $work; $work; COMMIT" } 'READ COMMITTED', 'REPEATABLE READ', 'SERIALIZABLE'),
		"BEGIN; $work; $work; $work; ROLLBACK",
		"BEGIN; SELECT take(S); SAVEPOINT a; SELECT finish(S); $work; ROLLBACK TO a; SELECT finish(S); COMMIT",
		"SELECT wait_for(S, 'w', 0.005)")) for 1 .. 3;
$clients->start(
	$node, 'on_call',
	script(
		$steps / 5,
		map { "$_; SELECT pg_sleep(0.01)" } (
			"SELECT alter_consumer(S, 'w', paused => true); SELECT alter_consumer(S, 'w', paused => false)",
			"SELECT alter_consumer(S, 'w', partitions => N)",
			"SELECT alter_consumer(S, 'w', max_attempts => N)",
			"SELECT retry_now(S, 'w')",
			"SELECT redrive(S, 'w')",
			"SELECT skip_gap(S, 'w')",
			"SELECT erase(S, 'nobody' || N)",
			'SELECT count(*) FROM consumers, held_keys',
			map { "BEGIN; SELECT $_; $work; ROLLBACK" } "seek(S, 'w', start_at => 'latest')",
			'reset_stream(S)',
			"alter_consumer(S, 'w', partitions => N)",
			'trim_stream(S, (SELECT max(seq) FROM read(S)))')));
$clients->finish;

# A lost lease, a full stream, a conflict and what follows it, too many changes of partitions.
is_deeply([ $clients->errors_except(qw(SR005 SR003 40001 25P02 3B001 54000)) ], [], 'no other errors');

for my $stream (qw(safe lossy))
{
	await($node, "SELECT drain('$stream')");
	is(ask($node, "SELECT count(*) - count(DISTINCT seq) FROM done WHERE stream = '$stream'"), 0, "$stream: nothing is done twice");
	is( ask(
			$node, "SELECT (SELECT count(*) FROM done WHERE stream = '$stream') + lost_events
			FROM delivery_age WHERE consumer = 'w' AND stream = '$stream'"),
		ask($node, "SELECT sum(events) FROM sent WHERE stream = '$stream'"),
		"$stream: each event is done or lost");
	is( ask(
			$node, "WITH never_dead AS (
				SELECT * FROM done WHERE stream = '$stream'
				AND seq NOT IN (SELECT (payload->>'seq')::bigint FROM streams.dead WHERE payload->>'stream' = '$stream'))
			SELECT string_agg(seq::text, ',') FROM (
				SELECT seq, turn < max(turn) OVER (PARTITION BY key ORDER BY seq)
					OR turn < max(turn) FILTER (WHERE key IS NULL) OVER (ORDER BY seq)
					OR key IS NULL AND turn < max(turn) OVER (ORDER BY seq) AS early
				FROM never_dead) e WHERE early"),
		'',
		"$stream: keys and barriers keep their order");
}
is(ask($node, "SELECT lost_events FROM delivery_age WHERE consumer = 'w' AND stream = 'safe'"), 0, 'a stream that rejects loses nothing');
cmp_ok(ask($node, 'SELECT count(*) FROM streams.dead'), '>', 0, 'there were dead letters');
note ask($node, "SELECT stream, count(*), (SELECT lost_events FROM delivery_age d WHERE consumer = 'w' AND d.stream = done.stream) FROM done GROUP BY 1");

done_testing();
