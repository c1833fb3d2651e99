# An erasure neither waits for nor holds up those who publish, read or dump, and
# they find every batch whole, although some move.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => 'this needs compression and fault points' unless has_codecs() && has_fault_points();

my $seed = seed();
my $node = new_node(
	'main',
	allows_streaming => 1,
	conf => [
		"search_path = 'public, stream_ring'",
		'stream_ring.max_memory = 64MB',
		'max_standby_streaming_delay = -1',
		"lock_timeout = '${PostgreSQL::Test::Utils::timeout_default}s'"
	]);
my ($db, $eraser, $other, $gate) = map { session($node) } 1 .. 4;

# Key b has pieces of a's payload, and c has it whole.  So a batch grows when a's is
# erased.  Each payload that stays has its digest as a header.
$db->query("SELECT setseed(($seed % 1000) / 1000.0)");
$db->query(
	q{CREATE FUNCTION pieces(s text, a text) RETURNS void LANGUAGE sql AS $$
	  WITH n (x) AS MATERIALIZED (SELECT string_agg(sha256(float8send(random())), '') FROM generate_series(1, 64))
	  SELECT publish(s, p, k, headers => jsonb_build_object('md5', md5(p))::text)
	  FROM n, LATERAL (VALUES (a, x), ('b', (SELECT string_agg(substr(x, i, 16), '' ORDER BY random()) FROM generate_series(1, 2048, 12) i)), ('c', x)) v (k, p)
	$$;
	CREATE PROCEDURE fill(s text, batches int) LANGUAGE plpgsql AS $$
	BEGIN
	  FOR i IN 1 .. batches LOOP
	    PERFORM pieces(s, 'a' || i % 40);
	    COMMIT;
	  END LOOP;
	END $$;
	CREATE FUNCTION faults(s text) RETURNS bigint LANGUAGE sql AS $$
	  SELECT count(*) FILTER (WHERE seq <> n OR missed > 0 OR NOT coalesce(md5(payload) = headers->>'md5', key LIKE 'a%'))
	         + count(*) % 3 + (count(*) < 600)::int
	  FROM (SELECT *, row_number() OVER () AS n FROM read_bytea(s, 0, 1e6, '1GB', whole_transactions => true)) e
	$$;
	CREATE FUNCTION keep_reading(s text) RETURNS bigint LANGUAGE plpgsql AS $$
	DECLARE
	  found bigint := 0;
	BEGIN
	  WHILE EXISTS (SELECT FROM read_bytea(s, 0, 1, keys => '{a39}') WHERE payload IS NOT NULL) LOOP
	    found := found + faults(s) + ((SELECT events FROM verify_stream(s)) < 600)::int;
	  END LOOP;
	  RETURN found;
	END $$});

sub create
{
	my ($stream, $batches, $durable) = @_;
	$db->query("SELECT create_stream('$stream', payload_type => 'bytea', max_bytes => '8MB', compression => 'zstd', durable => $durable)");
	$db->query("CALL fill('$stream', $batches)");
	return;
}

sub bytes_in
{
	my ($stream) = @_;
	return $db->query("SELECT bytes FROM depth WHERE stream = '$stream'");
}

# Starts the statements, and returns once they have stopped at the fault point.
sub stall
{
	my ($session, $point, $sql) = @_;
	$gate->query('SELECT pg_advisory_lock(0)');
	$session->start(at_fault($point, 'hold', 1) . "; $sql");
	$session->await_blocked('Lock');
	return;
}

sub resume
{
	my ($session) = @_;
	$gate->query('SELECT pg_advisory_unlock(0)');
	return $session->finish;
}

create($_, 200, 'true') for qw(open busy);
create('memory', 200, 'false');
my $standby = new_standby($node, 'standby');
my $replica = session($standby);

note 'open transactions';
my $rows = 'SELECT seq, md5(payload) FROM streams.open';
my $kept = $db->query("$rows WHERE key = 'c' OFFSET 1");
$_->query("BEGIN; DECLARE c CURSOR FOR $rows WHERE key || '' = 'c'; MOVE 1 IN c") for $other, $replica;
$other->query("SELECT pieces('open', 'a1')");
my $before = bytes_in('open');
is($eraser->query("SELECT erase('open', keys => '{a0,a1,a2}')"), 15, 'an erasure waits for no reader or publisher');
cmp_ok(bytes_in('open'), '>', $before, 'batches have moved');
catch_up($node, $standby);
is($other->query('FETCH ALL c'), $kept, 'a cursor goes on');
is($replica->query('FETCH ALL c'), $kept, 'so does one on a standby, whose replay has not waited');
$_->query('COMMIT') for $other, $replica;
is($db->query("SELECT count(payload) FROM streams.open WHERE key = 'a1'"), 1, 'an event that commits later stays');

note 'while an erasure commits';
stall($eraser, 'erase_laid_out', "SELECT erase('open', keys => '{a3,a4}')");
$db->query("SELECT pieces('open', 'a4')");
is($db->query("SELECT faults('open')"), 0, 'others publish and read');
$node->command_ok([ 'pg_dump', '-f', $node->basedir . '/dump.sql', 'postgres' ], 'and dump');
is(resume($eraser), '00000', 'the erasure goes on');
is($db->query("SELECT faults('open'), count(payload) FROM streams.open WHERE key IN ('a3', 'a4')"), '0|1', 'and spares what came after the call');

$db->query("SELECT create_stream('lapped', max_events => 4, compression => 'none')");
$db->query("SELECT publish('lapped', '\"secret\"', '$_')") for qw(x k k);
stall($eraser, 'erase_laid_out', "SELECT erase('lapped', 'k')");
$db->query("SELECT publish('lapped', '1')") for 1 .. 3;
is(resume($eraser), '00000', 'a batch is evicted while it is laid out');
is($db->query('SELECT seq, payload FROM streams.lapped'), "3|\n4|1\n5|1\n6|1", 'and the next is still erased');

note 'a commit in flight';
for my $ending (qw(commits fails))
{
	create($ending, 1, 'true');
	stall($other, 'before_commit', "SELECT pieces('$ending', 'a1')");
	is($eraser->query("SELECT erase('$ending', 'a1')"), 2, "$ending: its batch is erased, and moves");
	$db->query('SELECT pg_cancel_backend(' . $other->pid . ')') if $ending eq 'fails';
	await($node, "SELECT wait_event_type IS DISTINCT FROM 'Lock' FROM pg_stat_activity WHERE pid = " . $other->pid) if $ending eq 'fails';
	is(resume($other), $ending eq 'fails' ? '57014' : '00000', "$ending: it ends");
	is( $db->query("SELECT count(*), count(payload), count(*) FILTER (WHERE md5(payload) = headers->>'md5') FROM streams.$ending"),
		$ending eq 'fails' ? '3|2|2' : '6|4|4',
		"$ending: and the stream is whole");
}

note 'readers at full speed';
for my $stream (qw(busy memory))
{
	my @readers = ($other, $stream eq 'busy' ? $replica : ());
	$_->start("SELECT keep_reading('$stream')") for @readers;
	$db->start("CALL fill('$stream', 38)");
	$eraser->query("SELECT erase('$stream', 'a$_')") for 0 .. 39;
	$db->result;
	is($_->result, 0, "$stream: a reader finds no fault") for @readers;
}

note 'consumers';
$db->query("SELECT create_stream('work'), create_stream('dead');
            SELECT create_consumer('work', 'w', partitions => 4, max_attempts => 1, dead_letter => 'dead');
            SELECT publish_batch('work', '[1, 2, 3]', keys => '{a,b,c}')");
my $claim = "SELECT lease FROM claim('work', 'w', 1)";
my $readable = "SELECT count(*) FROM streams.dead WHERE payload->>'payload' IS NOT NULL";
my $lease = $other->query("BEGIN; $claim");
is($eraser->query("SELECT erase('work', 'a')"), 1, 'an open claim is not waited for');
$other->query("SELECT nack('work', 'w', $lease); COMMIT");
is($db->query($readable), 0, 'its letter has nothing of the event');

$other->query("BEGIN; SELECT nack('work', 'w', ($claim))");
$eraser->start("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT erase('work', 'b'); COMMIT");
$eraser->await_blocked('Lock');
$other->query('COMMIT');
is($eraser->result . '|' . $db->query($readable), '2|0', 'a letter that is being sent is waited for, and erased');

$lease = $other->query($claim);
$eraser->query("BEGIN; SELECT erase('work', 'c')");
$other->start("SELECT nack('work', 'w', $lease)");
$other->await_blocked('Lock');
$eraser->query('COMMIT');
$other->result;
is($db->query("$readable UNION ALL SELECT count(*) FROM streams.dead"), "0\n3", 'a failure waits for an open erasure');

$db->query("SELECT alter_consumer('work', 'w', max_attempts => 5), publish('work', '4', 'd')");
$other->query("BEGIN; SELECT nack('work', 'w', ($claim), 3600)");
$eraser->start("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT erase('work', 'd'); COMMIT");
$eraser->await_blocked('Lock');
$other->query('COMMIT');
is($eraser->result . '|' . $db->query('SELECT count(*), count(text_payload) FROM _held'), '2|1|0', 'a copy that is being held is waited for too');

note 'letters that the same transaction has sent';
$db->query(
	"SELECT create_stream('own'), create_stream('own_dead'), create_consumer('own', 'w', partitions => 1, dead_letter => 'own_dead');
	 SELECT publish_batch('own', '[1, 2, 3, 4]', keys => '{a,b,c,d}')");
$db->query(
	"BEGIN; SELECT skip_key('own', 'w', k) FROM unnest('{a,b,c,d}'::text[]) k;
	 SAVEPOINT s; SELECT erase('own', 'a'); ROLLBACK TO s; SELECT erase('own', 'b');
	 SELECT alter_consumer('own', 'w', dead_letter => ''), erase('own', 'c', keep_key => false); COMMIT");
is($db->query("SELECT key, payload->'payload' FROM streams.own_dead"), "a|1\nb|\n|\nd|4", 'are erased too');

note 'crashes';
my $erased = 'SELECT count(*) - count(payload) FROM streams.open WHERE key = ';
$eraser->query("SET synchronous_commit = off; SELECT erase('open', 'a5')");
$gate->query('SELECT pg_advisory_lock(0)');
$eraser->start(at_fault('erase', 'hold', 2) . "; SELECT erase('open', 'a6')");
$eraser->await_blocked('Lock');
$db->query('SELECT pg_switch_wal()');
catch_up($node, $standby);
is($replica->query("SELECT faults('open')"), 0, 'a standby reads a run that is half written');
crash_and_restart($node);
$db = session($node);
is($db->query("SELECT faults('open'), ($erased 'a5'), ($erased 'a6')"), '0|5|0', 'a crash leaves it whole, and keeps a committed erasure');
is($db->query("SELECT erase('open', 'a6'); SELECT faults('open')"), "5\n0", 'the other can be repeated');

done_testing();
