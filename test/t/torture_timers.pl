# A seeded model of timers.  Clients schedule, replace, keep and cancel events
# that are about to be due, among rollbacks, prepared transactions, crashes and
# failovers.  Each call writes to a ledger in its transaction, from which the
# fate of each event follows.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(sleep time);

seed();

# Only the first round of the sampler takes place, so no poll hides a lost wake-up.
my @conf = (
	"search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 3600',
	'max_prepared_transactions = 10', "deadlock_timeout = '20ms'",
	'log_statement = none', 'client_min_messages = warning');
my $node = new_node('main', allows_streaming => 1, conf => \@conf);

ask($node, <<'SQL');
-- A call that changes or keeps an id's event holds it until it commits, so "ended" orders those of an id.
CREATE TABLE calls (token bigint, stream text, id int, kind text, due_at timestamptz, result boolean, removed boolean,
	began timestamptz, ended timestamptz, xact xid8, snapshot pg_snapshot);
CREATE TABLE ends (xact xid8 PRIMARY KEY, before_commit timestamptz, after_commit timestamptz);
CREATE TABLE got (stream text, seq bigint, token bigint, published_at timestamptz);
CREATE SEQUENCE tokens;

-- Due times are rounded, so that many are equal, and a few are far off.
-- The three ids in use move on, so that no later call rescues a stranded event.
CREATE PROCEDURE act(luck int) LANGUAGE plpgsql AS $$
DECLARE
	c calls;
	deleted bigint := pg_stat_get_xact_tuples_deleted('_timer'::regclass);
BEGIN
	PERFORM setseed(luck / 1e9);
	c.token := nextval('tokens');
	c.stream := CASE WHEN random() < 0.6 THEN 'roomy' ELSE 'tight' END;
	c.kind := (ARRAY['plain', 'plain', 'replace', 'replace', 'keep', 'cancel'])[1 + floor(6 * random())];
	c.id := CASE WHEN c.kind <> 'plain' THEN c.token / 30 + floor(3 * random()) END;
	c.due_at := date_bin('4 ms', clock_timestamp(), '2000-01-01')
		+ CASE WHEN random() < 0.05 THEN 1e6 ELSE floor(8 * random()) - 1 END * interval '4 ms';
	c.snapshot := pg_current_snapshot();
	c.began := clock_timestamp();
	c.result := CASE WHEN c.kind = 'cancel' THEN unschedule(c.stream, c.id)
		ELSE schedule(c.stream, to_json(c.token), c.due_at, id => c.id, replace => c.kind <> 'keep') END;
	c.ended := clock_timestamp();
	c.removed := pg_stat_get_xact_tuples_deleted('_timer'::regclass) > deleted;
	c.xact := pg_current_xact_id();
	INSERT INTO calls VALUES (c.*);
	PERFORM pg_sleep(0.01 * random()) WHERE random() < 0.2;
END $$;

CREATE PROCEDURE drain() LANGUAGE sql AS $$
	INSERT INTO got SELECT s, seq, payload::text::bigint, published_at
	FROM unnest('{roomy, tight}'::text[]) s, consume(s, 'c', 10000, auto_ack => true)
$$;

-- Each event that was committed, with the next change of its id.
CREATE VIEW timers AS
SELECT *, coalesce(published_at, CASE WHEN is_removed THEN next_change END, 'infinity') AS gone_at
FROM (SELECT *, coalesce(lead(removed) OVER w, false) AS is_removed, coalesce(lead(ended) OVER w, 'infinity') AS next_change
	  FROM calls WHERE result WINDOW w AS (PARTITION BY stream, coalesce(id, -token) ORDER BY ended)) c
LEFT JOIN got USING (stream, token) LEFT JOIN ends USING (xact)
WHERE kind <> 'cancel';

CREATE VIEW faults AS
WITH t AS MATERIALIZED (SELECT * FROM timers),
fates AS (
	SELECT token FROM got
	UNION ALL SELECT payload::text::bigint FROM unnest('{roomy, tight}'::text[]) s, scheduled(s)
	UNION ALL SELECT token FROM t WHERE is_removed)
SELECT 'not exactly one of published, removed and waiting' AS fault, token
	FROM fates FULL JOIN (SELECT DISTINCT token, true AS known FROM t) k USING (token)
	GROUP BY token HAVING count(fates.token) <> 1 OR count(known) = 0
UNION ALL SELECT 'early', token FROM t WHERE published_at < greatest(due_at, before_commit)
UNION ALL SELECT 'waited beside another of its id', token FROM t WHERE gone_at > next_change
UNION ALL SELECT 'the result belies what was removed', token FROM calls WHERE removed <> (result AND kind = 'cancel') AND kind <> 'replace'
UNION ALL SELECT 'removed what did not wait', token FROM calls c
	WHERE removed AND NOT EXISTS (SELECT FROM t WHERE (t.stream, t.id, t.next_change) = (c.stream, c.id, c.ended))
UNION ALL SELECT 'did not cancel what waited', c.token FROM calls c JOIN t USING (stream, id)
	WHERE c.kind = 'cancel' AND NOT c.result AND t.gone_at > c.ended AND t.ended < c.began
	  AND (t.xact = c.xact OR pg_visible_in_snapshot(t.xact, c.snapshot))
UNION ALL SELECT 'kept nothing until its commit', c.token FROM calls c JOIN ends e USING (xact)
	WHERE c.kind <> 'cancel' AND NOT c.result AND NOT EXISTS (
		SELECT FROM t WHERE (t.stream, t.id) = (c.stream, c.id) AND c.ended BETWEEN t.ended AND t.next_change
		AND coalesce(t.published_at >= e.before_commit, true))
-- No transaction can hold an event without an id, once its own has ended.
UNION ALL SELECT DISTINCT 'overtaken', a.token FROM t a JOIN t b USING (stream)
	WHERE a.id IS NULL AND a.after_commit < a.due_at AND b.seq < a.seq AND (a.due_at, a.ended) < (b.due_at, b.began);
SQL

my $scripts = PostgreSQL::Test::Utils::tempdir();
append_to_file("$scripts/consumer", "CALL drain();\n\\sleep 10 ms\n");
append_to_file("$scripts/client", <<'SQL');
\set luck random(0, 999999990)
\set fate random(1, 10)
BEGIN;
CALL act(:luck);
\if :luck % 3 = 0
	SAVEPOINT s;
	CALL act(:luck + 1);
	\if :luck % 2 = 0
		ROLLBACK TO s;
	\endif
	CALL act(:luck + 2);
\endif
INSERT INTO ends VALUES (pg_current_xact_id(), clock_timestamp()) RETURNING xact \gset
\if :prepares = 1 AND :fate <= 3
	PREPARE TRANSACTION 'p:xact';
	\sleep 5 ms
	\if :fate = 1
		ROLLBACK PREPARED 'p:xact';
	\else
		COMMIT PREPARED 'p:xact';
	\endif
\elif :fate >= 9
	ROLLBACK;
\else
	COMMIT;
	UPDATE ends SET after_commit = clock_timestamp() WHERE xact = ':xact';
\endif
SQL

sub pgbench
{
	my ($script, @options) = @_;
	return IPC::Run::start(
		[ 'pgbench', '--no-vacuum', '--random-seed=' . int rand 2**30, "--file=$scripts/$script", @options, $node->connstr('postgres') ],
		'&>', "$scripts/$script.log");
}

# Five clients make so many transactions each, beside a consumer.  They may be interrupted.
sub work
{
	my ($prepares, $transactions, $disturb) = @_;
	my $consumer = pgbench('consumer', "--time=$PostgreSQL::Test::Utils::timeout_default");
	my $clients = pgbench('client', '--client=5', "--transactions=$transactions", "--define=prepares=$prepares");

	my $stopped = $disturb && $disturb->();
	my $finished = $clients->finish;
	$consumer->kill_kill;
	ok($finished, 'no client failed') or diag slurp_file("$scripts/client.log") unless $stopped;
	return;
}

sub terminate_workers
{
	my $db = session($node);
	for (1 .. 15)
	{
		sleep rand 0.04;
		$db->query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE backend_type = 'stream_ring timers'");
	}
	return 0;
}

sub crash
{
	sleep 0.1 + rand 0.3;
	$node->stop('immediate');
	return 1;
}

# Returns how many events are due and still wait, when that has had time to fall to none.
sub settle
{
	my $db = session($node);
	my $deadline = time + 20;
	my $due = "SELECT count(*) FROM _timer WHERE due_at < now() + '1 min'";

	$db->query('CALL drain(); SELECT pg_sleep(0.01)') while $db->query($due) && time < $deadline;
	$db->query('CALL drain()');
	return $db->query($due);
}

my @kinds = qw(calm terminate crash failover);
for my $round (1 .. (is_long_run() ? 48 : 4))
{
	my $kind = $kinds[ ($round - 1) % @kinds ];
	my $prepares = (is_long_run() ? rand() < 0.5 : $round % 3 > 0) ? 1 : 0;
	my $standby = $kind eq 'failover' ? new_standby($node, "standby$round") : undef;

	ask(
		$node, "SELECT create_stream('roomy'), create_stream('tight', max_events => 16, on_full => 'reject');
		SELECT create_consumer('roomy', 'c'), create_consumer('tight', 'c')");
	if ($kind eq 'crash' || $standby)
	{
		catch_up($node, $standby) if $standby;
		work($prepares, 1_000_000, \&crash);
		$standby ? $standby->promote : $node->start;
		$node->clean_node if $standby;
		$node = $standby // $node;
		ask($node, (rand() < 0.5 ? 'COMMIT' : 'ROLLBACK') . " PREPARED '$_'") for split /\n/, ask($node, 'SELECT gid FROM pg_prepared_xacts');
	}
	work($prepares, is_long_run() ? 200 : 50, $kind eq 'terminate' ? \&terminate_workers : undef);

	is(settle(), 0, "round $round, $kind: nothing that is due still waits");
	is(ask($node, 'ANALYZE calls, ends, got; SELECT fault, count(*), min(token) FROM faults GROUP BY 1'), q{}, 'the events agree with the ledger');
	note ask($node, "SELECT count(*) || ' events, ' || count(seq) || ' published' FROM timers");

	is(
		ask($node, "SELECT sum(in_use) FROM audit WHERE point = 'scheduled events'"),
		ask($node, 'SELECT coalesce(sum(bytes), 0) FROM _timer'),
		'the audit counts those that wait');
	ask($node, "SELECT drop_stream('roomy'), drop_stream('tight'); TRUNCATE calls, ends, got");
}

# Without the ledger, calls on one id come close enough for the narrowest races.
append_to_file("$scripts/hot", "SELECT schedule('hot', '0', now() + '1 day', id => 1, replace => random() < 0.5)");
ask($node, "SELECT create_stream('hot')");
ok(pgbench('hot', '--client=6', '--jobs=2', '--time=' . (is_long_run() ? 20 : 1))->finish, 'clients race for one id');
is(ask($node, "SELECT count(*) FROM scheduled('hot')"), 1, 'and it has one event');

done_testing();
