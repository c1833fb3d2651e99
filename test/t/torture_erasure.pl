# Erasures that move batches, among publishers, readers, consumers, trims, a
# standby, failed commits and crashes.  An erasure's transaction lists the events
# that were committed before its call, so whoever sees the list must not find them.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(time);

plan skip_all => 'this needs compression and fault points' unless has_codecs() && has_fault_points();

seed();
my $node = new_node(
	'main',
	allows_streaming => 1,
	conf => [
		"search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 1',
		'max_connections = 30', 'max_standby_streaming_delay = -1',
		'log_statement = none', 'client_min_messages = error', 'jit = off'
	]);
my @streams = qw(lapped memory kept plain);

ask($node, <<'SQL');
SELECT create_stream('lapped', payload_type => 'text', max_bytes => '256kB', compression => 'zstd'),
	create_stream('memory', payload_type => 'text', max_bytes => '256kB', compression => 'zstd', durable => false),
	create_stream('kept', payload_type => 'text', max_bytes => '256kB', compression => 'zstd', on_full => 'reject'),
	create_stream('plain', payload_type => 'text', max_bytes => '256kB', compression => 'none'),
	create_stream('dead', max_bytes => '64MB', compression => 'none');
CREATE VIEW names AS SELECT s, i - 1 AS i FROM unnest('{lapped, memory, kept, plain}'::text[]) WITH ORDINALITY n (s, i);
SELECT create_consumer(s, 'single', on_gap => 'skip'),
	create_consumer(s, 'shared', on_gap => 'skip', partitions => 4, max_attempts => 2, dead_letter => 'dead', backoff_seconds => 0.05),
	create_consumer(s, 'picky', on_gap => 'skip', partitions => 4, max_attempts => 1000, backoff_seconds => 0.01,
		max_backoff_seconds => 0.01, headers => '{"picked": true}')
FROM names;

CREATE SEQUENCE tokens;
CREATE TABLE sent (token bigint PRIMARY KEY, stream text, subject int);
CREATE TABLE doomed (token bigint PRIMARY KEY);
CREATE TABLE got (stream text, consumer text, seq bigint, token bigint, PRIMARY KEY (stream, consumer, seq));

-- Key b has pieces of the subject's payload, and c most of it.  So a batch grows when the subject's is erased.
CREATE PROCEDURE post(n int, subject int) LANGUAGE plpgsql AS $$
DECLARE
	stream text := (SELECT s FROM names WHERE i = n);
	token bigint := nextval('tokens');
	noise text := (SELECT string_agg(md5(random()::text), '') FROM generate_series(0, token % 5 * 16));
BEGIN
	-- This leaves room for the other publisher, whose commit would otherwise fail.
	IF stream = 'kept' AND (SELECT count(*) > 150 FROM streams.kept
		WHERE seq > (SELECT min(acked_seq) FROM consumers c WHERE c.stream = 'kept')) THEN
		RETURN;
	END IF;
	PERFORM publish(stream, p, k, headers => jsonb_build_object('md5', md5(p), 'token', token, 'picked', true, member, subject)::text)
	FROM (VALUES ('a' || subject, 'subject', 'SECRET' || token || '.' || noise),
		('b', 'beside', (SELECT string_agg(substr(noise, i, 16), '' ORDER BY random()) FROM generate_series(1, length(noise), 12) i)),
		('c', 'beside', noise)) v (k, member, p);
	INSERT INTO sent VALUES (token, stream, subject);
END $$;

CREATE FUNCTION is_doomed(payload text) RETURNS boolean LANGUAGE sql STABLE AS $$
	SELECT EXISTS (SELECT FROM doomed WHERE token = substring(payload FROM 'SECRET(\d+)')::bigint)
$$;

-- Subject 0 is only erased by transactions that roll back.
CREATE FUNCTION is_wrong(key text, payload text, headers jsonb) RETURNS boolean LANGUAGE sql STABLE AS $$
	SELECT CASE WHEN payload IS NULL THEN headers IS NOT NULL OR coalesce(key IN ('a0', 'b', 'c'), false)
		ELSE md5(payload) IS DISTINCT FROM headers->>'md5' OR key IS NULL OR is_doomed(payload) END
$$;

CREATE PROCEDURE look(n int, way int) LANGUAGE plpgsql AS $$
DECLARE
	stream text := (SELECT s FROM names WHERE i = n);
	fault text;
BEGIN
	IF stream = 'memory' AND pg_is_in_recovery() THEN
		RETURN;
	ELSIF way = 0 THEN
		PERFORM verify_stream(stream), (SELECT count(*) FROM (TABLE depth) d WHERE d::text > ''),
			(SELECT count(*) FROM (TABLE consumers) c WHERE c::text > ''), (SELECT count(*) FROM (TABLE held_keys) h WHERE h::text > '');
		RETURN;
	END IF;

	-- The pauses let erasures overtake a scan.
	-- A step backwards, or over part of a transaction that has not been evicted, is a fault.
	EXECUTE format($q$
		WITH e AS MATERIALIZED (SELECT seq, key, payload, headers, row_number() OVER () * %s AS n FROM (%s) r
			WHERE seq %% 32 > 0 OR pg_sleep(0.01) IS NOT NULL)
		SELECT (seq, key, next_seq, next_key)::text
		FROM (SELECT *, lead(seq) OVER w AS next_seq, lead(key) OVER w AS next_key FROM e WINDOW w AS (ORDER BY n)) x
		WHERE is_wrong(key, payload, headers) OR next_seq <= seq
		   OR (key IS DISTINCT FROM 'c' AND (next_seq > seq + 1 OR next_key IS DISTINCT FROM CASE WHEN key = 'b' THEN 'c' ELSE 'b' END)
			   AND next_seq IS NOT NULL AND %s AND EXISTS (SELECT FROM streams.%I r WHERE r.seq = x.seq + 1))$q$,
		CASE WHEN way = 2 THEN -1 ELSE 1 END,
		format(CASE way WHEN 1 THEN 'TABLE streams.%I' WHEN 2 THEN 'SELECT * FROM streams.%I ORDER BY seq DESC'
			WHEN 3 THEN 'SELECT * FROM read_text(%L, 0, 1e6, on_gap => ''skip'', whole_transactions => true)'
			ELSE 'SELECT * FROM read_text(%L, 0, 1e6, on_gap => ''skip'', keys => ''{a1,a2,c}'')' END, stream),
		(way < 4)::text, stream) INTO fault;
	ASSERT fault IS NULL, format('way %s of reading %s finds %s', way, stream, fault);
END $$;

CREATE PROCEDURE work(n int, way int, fails boolean) LANGUAGE plpgsql AS $$
DECLARE
	s text := (SELECT s FROM names WHERE i = n);
	c text := (ARRAY['single', 'shared', 'picky'])[way + 1];
	lease bigint;
	wrong boolean;
BEGIN
	IF c = 'single' THEN
		WITH e AS MATERIALIZED (SELECT * FROM consume_text(s, c, 100, auto_ack => true)),
		noted AS (INSERT INTO got SELECT s, c, seq, (headers->>'token')::bigint FROM e)
		SELECT bool_or(is_wrong(key, payload, headers)) INTO wrong FROM e;
	ELSE
		PERFORM wait_for(s, c, 0);
		WITH e AS MATERIALIZED (SELECT * FROM claim_text(s, c, CASE WHEN fails THEN 1 ELSE 100 END, lease_seconds => 600)),
		noted AS (INSERT INTO got SELECT s, c, seq, (headers->>'token')::bigint FROM e WHERE NOT fails)
		SELECT bool_or(is_wrong(key, payload, headers)), min(e.lease) INTO wrong, lease FROM e;
		IF lease IS NOT NULL AND fails THEN
			PERFORM nack(s, c, lease, error => 'failed');
		ELSIF lease IS NOT NULL THEN
			PERFORM ack_lease(s, c, lease);
		END IF;
	END IF;
	ASSERT wrong IS NOT TRUE, format('consumer %s of %s gets a wrong event', c, s);
END $$;

CREATE VIEW faults AS
SELECT 'a copy is held' AS fault, seq FROM _held WHERE is_doomed(text_payload)
UNION ALL SELECT 'a letter is left', seq FROM streams.dead WHERE is_doomed(payload::text);

CREATE VIEW undelivered AS
SELECT token, c FROM sent, unnest('{single, shared, picky}'::text[]) c WHERE stream = 'kept'
EXCEPT SELECT token, consumer FROM got
EXCEPT SELECT (headers->>'token')::bigint, 'shared' FROM streams.dead;

DO $$ BEGIN FOR i IN 0 .. 159 LOOP CALL post(i % 4, i % 13); COMMIT; END LOOP; END $$;
SQL

my $scripts = PostgreSQL::Test::Utils::tempdir();
my %scripts = (
	publisher => <<'SQL',
\set n random(0, 3)
\set subject random(0, 12)
CALL post(:n, :subject);
\sleep 10 ms
SQL
	reader => <<'SQL',
\set n random(0, 3)
\set way random(0, 4)
CALL look(:n, :way);
\sleep 10 ms
SQL
	worker => <<'SQL',
\set n random(0, 3)
\set way random(0, 2)
\set fate random(1, 10)
BEGIN;
CALL work(:n, :way, :fate <= 4);
\if :fate % 5 = 0
	\sleep 3 ms
\endif
\if :fate = 10
	ROLLBACK;
\else
	COMMIT;
\endif
\sleep 10 ms
SQL
);
append_to_file("$scripts/$_", $scripts{$_}) for keys %scripts;

my $standby = new_standby($node, 'standby');

sub pgbench
{
	my ($server, $script, $clients) = @_;
	return IPC::Run::start(
		[
			'pgbench', '--no-vacuum', '--random-seed=' . int rand 2**30, "--file=$scripts/$script",
			"--client=$clients", "--time=$PostgreSQL::Test::Utils::timeout_default", $server->connstr('postgres')
		],
		'&>', "$scripts/$script." . $server->name);
}

# One erasure, which may roll back or fail.  Returns whether it has committed.
sub erase_once
{
	my ($db) = @_;
	my $stream = $streams[ rand @streams ];
	my $subject = int rand 13;
	my $whom = rand() < 0.5 ? "'a$subject'" : "headers => '{\"subject\": $subject}'";
	my $keep_key = rand() < 0.5 ? 'true' : 'false';
	my $fault = rand() < 0.15 ? at_fault((qw(erase erase_laid_out erase_copied journal_page))[ rand 4 ], 'error', 1 + int rand 4) : q{};

	$db->query(
		"BEGIN; INSERT INTO doomed SELECT token FROM sent WHERE (stream, subject) = ('$stream', $subject) ON CONFLICT DO NOTHING;
		 SELECT erase('$stream', $whom, keep_key => $keep_key); $fault");
	my $state = $db->sqlstate($subject == 0 ? 'ROLLBACK' : 'COMMIT');
	$db->query('RESET stream_ring.fault_countdown');
	return $state eq '00000' && $subject > 0;
}

# What else moves a stream's tail or its pages.
sub disturb
{
	my ($db) = @_;
	my $stream = (qw(lapped memory plain))[ rand 3 ];
	my @calls = (
		"SELECT trim_stream('$stream', seq) FROM (SELECT seq FROM streams.$stream ORDER BY seq OFFSET 4 LIMIT 1) e",
		"SELECT scrub_stream('$stream')",
		"SELECT alter_stream('$stream', max_bytes => '" . (rand() < 0.5 ? 256 : 512) . "kB')",
		"SELECT snooze_key('$stream', 'shared', 'a" . int(rand 13) . "', 0.1)",
		"SELECT redrive('$stream', 'shared', 5)",
		at_fault('before_commit', 'error') . "CALL post(" . int(rand 2) . ", 1)");
	$db->sqlstate($calls[ rand @calls ]);
	$db->query('RESET stream_ring.fault_countdown');
	return;
}

for my $round (1 .. $ENV{TORTURE_CRASHES} // (is_long_run() ? 60 : 2))
{
	my @clients = (pgbench($node, 'publisher', 2), pgbench($node, 'reader', 3), pgbench($node, 'worker', 3), pgbench($standby, 'reader', 2));
	my $db = session($node);
	my ($erasures, $faults) = (0, q{});

	for (my $end = time + (is_long_run() ? 5 : 1.2); time < $end;)
	{
		disturb($db) if rand() < 0.4;
		next unless erase_once($db);
		$faults ||= $db->query('TABLE faults') if ++$erasures % 4 == 0;
	}
	is($faults, q{}, "round $round: $erasures erasures leave no copy");

	# The crash finds this one stopped between two steps of a rewrite.
	my $gate = session($node);
	$gate->query('SELECT pg_advisory_lock(0)');
	$db->start(at_fault(rand() < 0.7 ? 'erase' : 'erase_copied', 'hold', 1 + int rand 3) . "SELECT erase('$streams[rand @streams]', keys => '{a1,a2,a3,a4}')");
	$gate->query('SELECT pg_sleep(0.1), pg_current_xact_id()');
	$node->stop('immediate');
	$_->kill_kill for @clients;
	$node->start;
	is(ask($node, 'TABLE faults; DO $$ BEGIN FOR i IN 0 .. 19 LOOP CALL look(i / 5, i % 5); END LOOP; END $$'), q{}, 'nor does a crash bring one back');
}

my $db = session($node);
for (my $end = time + 20; time < $end && $db->query('SELECT count(*) FROM undelivered');)
{
	$db->query("CALL work(2, $_, false)") for 0 .. 2;
}
is($db->query('TABLE undelivered'), q{}, 'a stream that rejects has delivered every transaction');

$db->query('CHECKPOINT');
catch_up($node, $standby);
ask($standby, 'CHECKPOINT');
for my $server ($node, $standby)
{
	my $found = join ',', map { slurp_file(stream_file($server, $_)) =~ /SECRET(\d+)\./g } qw(plain dead);
	is($db->query("SELECT token FROM doomed WHERE token = ANY ('{$found}')"), q{}, $server->name . ': no file has an erased event');

	my @errors = grep { /ERROR:|PANIC:|TRAP:|terminated by signal/ && !/fault at point|"kept" is full/ } split /\n/, slurp_file($server->logfile);
	is(join("\n", @errors), q{}, $server->name . ': no client has met a wrong event, a deadlock or another error');
}
note $db->query("SELECT format('%s sent, %s erased, %s delivered, %s letters', (SELECT count(*) FROM sent), (SELECT count(*) FROM doomed),
	(SELECT count(*) FROM got), (SELECT count(*) FROM streams.dead))");

done_testing();
