# A shared consumer's work follows its events: not its backlog, the keys in hand,
# a straggler's age or an old snapshot.  It stays right when its memory runs out.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main',
	conf => [ "search_path = 'public, stream_ring'", 'autovacuum = off', 'synchronous_commit = off', 'full_page_writes = off' ]);
my $db = session($node);
$db->query(
	q{CREATE TABLE done (turn serial, seq bigint, key text);
	CREATE FUNCTION work(s text, events integer DEFAULT 100) RETURNS bigint LANGUAGE sql AS $$
		WITH got AS (SELECT * FROM claim(s, 'w', events)), noted AS (INSERT INTO done (seq, key) SELECT seq, key FROM got)
		SELECT count(*) FROM got HAVING ack_lease(s, 'w', min(lease)) IS NOT NULL $$;
	CREATE PROCEDURE turns(s text, turns integer) LANGUAGE plpgsql AS $$
	DECLARE
		got bigint;
	BEGIN
		FOR i IN 1 .. turns LOOP
			SELECT min(lease) INTO got FROM claim(s, 'w');
			EXIT WHEN got IS NULL;
			PERFORM ack_lease(s, 'w', got);
			COMMIT;
		END LOOP;
	END $$;
	CREATE FUNCTION drain(s text) RETURNS void LANGUAGE plpgsql AS $$
	BEGIN
		WHILE work(s) > 0 LOOP END LOOP;
	END $$;
	CREATE VIEW verdict AS
	SELECT count(*) AS events, count(DISTINCT seq) AS once, count(*) FILTER (WHERE seq < previous) AS overtaken
	FROM (SELECT seq, lag(seq) OVER (PARTITION BY key ORDER BY turn) AS previous FROM done) d});

sub wal_of
{
	my ($sql) = @_;
	my $before = $db->query('SELECT pg_current_wal_insert_lsn()');
	$db->query($sql);
	return $db->query("SELECT pg_current_wal_insert_lsn() - '$before'");
}

# The consumer forgets which transaction did the first event of "k" before it meets the second.
$db->query(
	q{SELECT create_stream('stale'), create_consumer('stale', 'w', partitions => 2);
	SELECT publish('stale', '0', 'own'), publish('stale', '0', 'k');
	SELECT count(publish('stale', '0', i)) FROM generate_series(1, 12000) i;
	SELECT publish('stale', '0', 'k')});
my $own = $db->query("SELECT lease FROM claim('stale', 'w', 1, 3600)");
$db->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
session($node)->query("CALL turns('stale', 100)");
my $adding = "SELECT count(*) FILTER (WHERE key = 'k') FROM claim('stale', 'w', 20000, 3600, $own)";
is($db->query($adding), 0, "an old snapshot adds no event to its lease whose key's last one it does not see done");
$db->query('ROLLBACK');
$db->query("SELECT ack_lease('stale', 'w', $own); CALL turns('stale', 1000)");
is($db->query("SELECT lag_events FROM delivery_age WHERE stream = 'stale'"), 0, 'but a new one gets them all');

# Every other event is of one key, whose worker never finishes.
$db->query(
	q{SELECT create_stream('hot'), create_consumer('hot', 'w', partitions => 4);
	SELECT count(publish('hot', '0', CASE WHEN i % 2 = 1 THEN 'hot' ELSE 'k' || i % 1000 END)) FROM generate_series(1, 80000) i});
my $stuck = $db->query("SELECT lease FROM claim('hot', 'w', 1, 3600)");
my $early = wal_of("CALL turns('hot', 100)");
$db->query("CALL turns('hot', 180)");
cmp_ok(wal_of("CALL turns('hot', 100)"), '<', 1.5 * $early, 'what an acknowledgement writes does not grow behind a straggler');
$db->query("CALL turns('hot', 1000)");
is($db->query("SELECT lag_events FROM delivery_age WHERE stream = 'hot'"), 40_000, 'the other keys are all done');
cmp_ok($db->query("SELECT pg_relation_size('_step')"), '<', 2 * 1024 * 1024, 'and their steps need no vacuum');
$node->restart;
$db = session($node);
is($db->query("SELECT count(*) FROM claim('hot', 'w')"), 0, 'after a restart the key is still in hand');
$db->query("SELECT ack_lease('hot', 'w', $stuck)");
$db->query("CALL turns('hot', 2000)");
is($db->query("SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'hot'"), '0|0', 'and then it is done too');
cmp_ok($db->query("SELECT sum(length(passed)) FROM _step"), '<', 10_000, 'which leaves little of the steps');

$db->query(
	q{SELECT create_stream('wide'), create_consumer('wide', 'w', partitions => 10000);
	SELECT count(publish('wide', '0', i % 10000)) FROM generate_series(1, 20000) i});
my $lease = $db->query("SELECT lease FROM claim('wide', 'w', 1, 3600)");
is($db->query("SELECT count(DISTINCT key), count(*) FROM claim('wide', 'w', 20000, 3600, $lease, max_per_key => 1)"),
	'9999|9999', 'one lease takes 10,000 keys');
cmp_ok(wal_of("SELECT ack_events('wide', 'w', $lease, '{77}')"), '<', 1000, 'ending one of them writes little');
is($db->query("SELECT seq FROM claim('wide', 'w')"), 10_077, 'and frees its key');

# One worker's transaction stays open, whichever step it takes.
$db->query(
	q{SELECT create_stream('open'), create_consumer('open', 'w', partitions => 1000);
	SELECT count(publish('open', '0', i)) FROM generate_series(1, 1000) i});
my $second = session($node);
$db->query("SELECT count(work('open', i % 1 + 1)) FROM generate_series(1, 200) i");
$db->query("BEGIN; SELECT work('open', 1)");
$second->query("CALL turns('open', 300)");
cmp_ok($second->query("SELECT count(*) FROM _step WHERE stream = 'streams.open'::regclass"), '<', 150, 'an open transaction does not keep steps from being folded');
$db->query('COMMIT');

# A worker with one lease dies whenever that has the poison.
$db->query(
	q{SELECT create_stream('deadly'), create_stream('deadly_letters'),
		create_consumer('deadly', 'w', partitions => 1, max_attempts => 3, backoff_seconds => 0, dead_letter => 'deadly_letters');
	SELECT publish_batch('deadly', '[0, 0, 0]', '{first,poison,last}')});
for my $life (1 .. 6)
{
	my $own = $db->query("SELECT min(lease) FROM claim('deadly', 'w', 1, 3600)") or last;
	is($db->query("SELECT wait_for('deadly', 'w', 0), wait_for('deadly', 'w', 0, $own)"), 'f|t', 'only a waiter with the lease has work')
	  if $life == 1;
	$db->query("SELECT count(*) FROM claim('deadly', 'w', 10, 3600, $own)");
	$db->query(
		"SELECT CASE WHEN bool_or(key = 'poison') THEN extend_lease('deadly', 'w', $own, 0.001) ELSE ack_lease('deadly', 'w', $own) END
		FROM leased('deadly', 'w', $own); SELECT pg_sleep(0.002)");
}
is($db->query("SELECT key, (SELECT lag_events FROM delivery_age WHERE stream = 'deadly') FROM read('deadly_letters')"),
	'poison|0', 'it alone becomes a dead letter');

# The pages of the hold that are read to drain it, while a snapshot keeps every dead row.
sub pages_to_drain
{
	my ($events, $keys) = @_;
	my $stream = "held_${events}_$keys";
	my $dump = session($node);
	my $pages = "SELECT pg_stat_get_xact_blocks_fetched('_held'::regclass) + pg_stat_get_xact_blocks_fetched('_held_by_key'::regclass)";

	$db->query("SELECT create_stream('$stream'), create_consumer('$stream', 'w', partitions => 1)");
	$db->query("SELECT count(snooze_key('$stream', 'w', i, 3600)) FROM generate_series(0, $keys - 1) i");
	$db->query("SELECT count(publish('$stream', '0', i % $keys)) FROM generate_series(1, $events) i");
	$db->query("SELECT count(*) FROM claim('$stream', 'w')");
	is($db->query("SELECT held_events FROM consumers WHERE stream = '$stream'"), $events, "$events events of $keys keys are held");
	$dump->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
	$db->query("SELECT count(retry_now('$stream', 'w', i)) FROM generate_series(0, $keys - 1) i");
	my $before = $db->query("BEGIN; $pages");
	my $after = $db->query("SELECT FROM drain('$stream'); $pages");
	$db->query('COMMIT');
	$dump->query('COMMIT');
	return $after - $before;
}
cmp_ok(pages_to_drain(5000, 1),    '<', 20 * pages_to_drain(500, 1),   'ten times the line costs about ten times as much');
cmp_ok(pages_to_drain(5000, 5000), '<', 20 * pages_to_drain(500, 500), 'and so do ten times the keys');

$node->append_conf('postgresql.conf', 'stream_ring.consumer_memory = 1MB');
$node->restart;
$db = session($node);
my $other = session($node);

is($db->query("SELECT count(*) FROM leased('wide', 'w', $lease)"), 9999, 'a consumer that no longer fits the memory keeps its lease');
$db->query("SELECT ack_lease('wide', 'w', $lease)");
is($db->query("SELECT lag_events FROM delivery_age WHERE stream = 'wide'"), 10_000, 'and can end it');

$db->query(
	q{SELECT create_stream('long'), create_consumer('long', 'w', partitions => 4);
	SELECT count(publish('long', '0', i % 4000)) FROM generate_series(1, 8000) i; TRUNCATE done});
$db->query("BEGIN; SELECT drain('long')");
is($other->query("SELECT work('long')"), 0, 'a transaction that drains a backlog shares none of it');
$db->query("ROLLBACK; BEGIN; SELECT work('long'); SAVEPOINT s; SELECT drain('long'); ROLLBACK TO s");
cmp_ok($other->query("SELECT work('long')"), '>', 0, 'until it rolls back');
$db->query("SELECT drain('long'); COMMIT");
$other->query("SELECT drain('long')");
is($db->query('TABLE verdict'), '8000|8000|0', 'each event is done once, in order');

$db->query(
	q{SELECT create_stream('steady'), create_consumer('steady', 'w', partitions => 1), create_stream('unique'), create_consumer('unique', 'w', partitions => 1);
	SELECT count(publish('steady', '0', i % 10)), count(publish('unique', '0', i)) FROM generate_series(1, 5000) i});
$db->query("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT drain('steady'); COMMIT");
$db->query("CALL turns('unique', 1000)");
is($db->query("SELECT sum(lag_events) FROM delivery_age WHERE stream IN ('steady', 'unique')"),
	0, 'neither one snapshot nor keys that are done stop a consumer that is short of memory');

# These take each other's memory at every turn.
$db->query('TRUNCATE done');
for my $stream (map { "crowd_$_" } 1 .. 4)
{
	$db->query(
		"SELECT create_stream('$stream'), create_consumer('$stream', 'w', partitions => 64);
		SELECT count(publish('$stream', '0', '$stream' || i % 1500)) FROM generate_series(1, 3000) i");
}
1 while $db->query("SELECT sum(work('crowd_' || i, 500)) FROM generate_series(1, 4) i") > 0;
is($db->query('TABLE verdict'), '12000|3000|0', 'so it is for consumers that do not fit together');

# A large transaction leaves two leases open, whose steps are in slots far apart.
$db->query(
	q{SELECT create_stream('burst'), create_consumer('burst', 'w', partitions => 3);
	SELECT count(publish('burst', '0')) FROM generate_series(1, 2003)});
$db->query('BEGIN;' . "SELECT sum(work('burst', 1)) FROM generate_series(1, 1000); SELECT FROM claim('burst', 'w', 1, 3600);" x 2 . 'COMMIT');
$db->query("CALL turns('burst', 1)");
$node->restart;
$db = session($node);
my $searches = "SELECT pg_stat_get_xact_numscans('_step_index'::regclass)";
my $few_rows = "SELECT count(*) < 200 AND max(slot) > 1000 FROM _step WHERE stream = 'streams.burst'::regclass";
is($db->query("$few_rows; SELECT lag_events FROM delivery_age WHERE stream = 'burst'; SELECT count(*) FROM claim('burst', 'w')"),
	"t\n2\n0", 'the leases outlast a fold of the steps between them');
my ($before, undef, $after) = split /\n/, $db->query("BEGIN; $searches; SELECT lag_events FROM delivery_age WHERE stream = 'burst'; $searches; COMMIT");
cmp_ok($after - $before, '<', 500, 'and a view does not search the empty slots');

done_testing();
