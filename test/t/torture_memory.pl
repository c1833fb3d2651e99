# A backend's memory stays flat over many calls and over a huge transaction, and
# the largest events and batches work under a cap on it.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $MB = 1024 * 1024;
my $calls = $ENV{TORTURE_CALLS} // (is_long_run() ? 10_000_000 : 10_000);
my $events = is_long_run() ? 10_000_000 : 500_000;

# One statement of the long form runs for minutes.
local $PostgreSQL::Test::Utils::timeout_default = $PostgreSQL::Test::Utils::timeout_default * (is_long_run() ? 50 : 1);

my $node = new_node('main',
	conf => [
		"search_path = 'public, stream_ring'", 'jit = off', 'synchronous_commit = off', 'log_statement = none',
		'work_mem = 1MB'
	]);
my $sql = session($node);

$sql->query(<<'END');
SELECT create_stream('j', max_bytes => 1000000), create_stream('ids', max_bytes => 1000000, dedupe_ids => 1000),
       create_stream('b', max_bytes => 1000000, payload_type => 'bytea', durable => false),
       create_stream('still'), create_stream('still_b', payload_type => 'bytea'), create_stream('work', max_bytes => 1000000);
SELECT publish('still', '{"a": 1}'), publish_bytea('still_b', 'x') FROM generate_series(1, 3);
SELECT create_consumer('still', 'c'), create_consumer('still_b', 'c'), create_consumer('work', 'c', on_gap => 'skip'),
       create_consumer('work', 'pool', on_gap => 'skip', partitions => 2, max_attempts => 1000000, backoff_seconds => 0);
CREATE UNLOGGED TABLE source (id integer PRIMARY KEY, n bigint, note text);
INSERT INTO source VALUES (1, 0, repeat('x', 100));
CREATE TRIGGER capture AFTER UPDATE ON source FOR EACH ROW EXECUTE FUNCTION capture('j');

-- PL/pgSQL itself keeps a few bytes in SPI Proc for each COMMIT that wrote a row.
CREATE FUNCTION in_use() RETURNS bigint LANGUAGE sql
RETURN (SELECT sum(used_bytes) FROM pg_backend_memory_contexts WHERE name <> 'SPI Proc');
END

# How much the backend grows over so many runs of a statement, once it is warm.
sub growth
{
	my ($statement, $runs, $commit_every, $warm_up) = @_;
	my $session = session($node);
	$session->query(<<"END");
CREATE PROCEDURE pg_temp.measure(OUT grown bigint) LANGUAGE plpgsql AS \$\$
BEGIN
  FOR pass IN 1..3 LOOP
    FOR i IN 1..(ARRAY[$warm_up, 100, $runs])[pass] LOOP
      $statement;
      IF i % $commit_every = 0 THEN COMMIT; END IF;
    END LOOP;
    grown := in_use() - CASE pass WHEN 3 THEN grown ELSE 0 END;
  END LOOP;
END \$\$
END
	return $session->query('CALL pg_temp.measure(NULL)');
}

my %reads = (
	read               => "read('still', 1)",
	read_text          => "read_text('still', since => '2000-01-01')",
	read_bytea         => "read_bytea('still_b')",
	read_batch         => "read_batch('still')",
	last_seq           => "last_seq('still')",
	last_published_seq => "last_published_seq('still')",
	wait               => "wait('still', 3, 0)",
	wait_any           => "wait_any('{still,still_b}', '{3,0}')",
	wait_for           => "wait_for('still', 'c')",
	consume            => "consume('still', 'c')",
	consume_text       => "consume_text('still', 'c')",
	consume_bytea      => "consume_bytea('still_b', 'c')",
	verify_stream      => "verify_stream('still')",
	'a scan'           => 'streams.still WHERE seq > 1',
	depth              => "depth WHERE stream = 'still'",
	delivery_age       => "delivery_age WHERE stream = 'still'");
my %publishes = (
	publish                => "PERFORM publish('j', jsonb_build_object('i', i, 'pad', repeat('x', 200)), i)",
	publish_batch          => "PERFORM publish_batch('j', ARRAY[i::text, repeat('1', 200)], ARRAY[i, i])",
	publish_bytea          => "PERFORM publish_bytea('b', repeat('x', 200)::bytea)",
	INSERT                 => "INSERT INTO streams.j (key, payload) VALUES (i, repeat('1', 200)::json)",
	'a rolled-back publish' => "BEGIN PERFORM publish('j', '1'); RAISE division_by_zero;"
	  . ' EXCEPTION WHEN division_by_zero THEN END');
my %writes = (
	'publish with ids' => "PERFORM publish('ids', '1', NULL, pass || ' ' || i / 2)",
	capture            => 'UPDATE source SET n = i',
	ack                => "PERFORM publish('work', '1'); PERFORM ack('work', 'c', seq) FROM consume('work', 'c', 1)",
	seek               => "PERFORM seek('still', 'c', i % 2)",
	'claim, extend_lease, nack and ack_lease' => "PERFORM publish('work', '1');"
	  . " PERFORM extend_lease('work', 'pool', lease),"
	  . " CASE WHEN i % 5 = 0 THEN nack('work', 'pool', lease) ELSE ack_lease('work', 'pool', lease) END"
	  . " FROM claim('work', 'pool', 1)",
	'ack_events, nack_event, snooze_event, leased and held' => "PERFORM publish('work', '1', i % 3) WHERE i % 2 = 0;"
	  . " PERFORM (SELECT count(*) FROM leased('work', 'pool', c.lease)), CASE i % 5"
	  . " WHEN 0 THEN nack_event('work', 'pool', lease, seq)::text WHEN 1 THEN snooze_event('work', 'pool', lease, seq, 0)::text"
	  . " ELSE ack_events('work', 'pool', lease, ARRAY[seq])::text END, release('work', 'pool', lease)"
	  . " FROM claim('work', 'pool', 1) c; PERFORM FROM held('work', 'pool', '0')");

# The smallest leak, 16 bytes a call, would exceed this even in the quick form.
my $slack = 64 * 1024;
my %lasting = (%publishes, map { $_ => "PERFORM FROM $reads{$_}" } keys %reads);
my %all = (%lasting, %writes);
cmp_ok(growth($all{$_}, $calls, $writes{$_} ? 1 : 2, 1000), '<', $slack, "$_: flat over $calls calls")
  for sort keys %all;

# Pending events fill work_mem before they spill, so the warm-up passes that.
cmp_ok(growth($lasting{$_}, $calls, 2 * $calls + 20_001, $publishes{$_} ? 20_000 : 100),
	'<', $slack, "$_: flat within one transaction")
  for sort keys %lasting;

# A connection that may allocate only so many more bytes.
sub capped
{
	my ($bytes) = @_;
	my $session = session($node);
	my $pid = $session->pid;
	my ($kb) = slurp_file("/proc/$pid/status") =~ /^VmData:\s*(\d+)/m;
	system_or_bail('prlimit', "--pid=$pid", '--data=' . (1024 * $kb + $bytes));
	return $session;
}

sub held
{
	my ($stream) = @_;
	return $sql->query("SELECT events FROM verify_stream('$stream')");
}

SKIP:
{
	skip 'needs prlimit, and a build that does not reserve address space', 1
	  if ($ENV{STREAM_RING_BUILD} // '') eq 'sanitize' || !run_log([ 'prlimit', '--version' ]);

	is(capped(24 * $MB)->sqlstate("SELECT length(repeat('x', 40 * $MB))"), '53200', 'the cap binds');

	$sql->query("SELECT create_stream('wide' || n, max_bytes => 4 * $MB, payload_type => 'text') FROM generate_series(1, 30) n");
	for my $bytes (1000, 2 * $MB)
	{
		is( capped(24 * $MB)->sqlstate(
				"SELECT count(publish('wide' || i / (2 * $MB / $bytes), repeat('x', $bytes)))"
				  . " FROM generate_series(2 * $MB / $bytes, 30 * (2 * $MB / $bytes)) i"),
			'00000',
			"events of $bytes bytes to many streams share one bound");
	}

	# The server converts each of these, in a buffer of a kilobyte or two.
	for my $arguments ('array_agg(to_jsonb(n))', 'json_agg(n), json_agg(-n)', 'json_agg(n), array_agg(md5(n::text)::uuid)')
	{
		is(capped(48 * $MB)->sqlstate("SELECT publish_batch('j', $arguments) FROM generate_series(1, 100000) n"),
			'00000', "a batch of $arguments takes memory for its bytes only");
	}

	for my $durable (qw(true false))
	{
		my $kind = "durable => $durable";
		my $session = capped(24 * $MB);

		# The name is forgotten, so that the numbers start at 1 again.
		$sql->query("DELETE FROM _dropped_stream; SELECT create_stream('big', max_bytes => 64 * $MB, $kind)");
		is($session->sqlstate("SELECT count(publish('big', repeat('1', 100), n)) FROM (SELECT generate_series(1, $events) AS n) s"),
			'00000', "$kind: one transaction of $events events fits in 24 MB");
		is( $session->query("SELECT count(*) + min(seq) - 1, bool_and(key = seq::text), max(seq) FROM streams.big"),
			"$events|t|$events",
			"$kind: so does reading what is left of it");
		$sql->query("SELECT drop_stream('big')");

		# One stored batch counts its events in 16 bits.
		for my $limit (65_535, is_long_run() ? 5_000_000 : 200_000)
		{
			for my $count ($limit - 1 .. $limit + 1)
			{
				$sql->query("SELECT create_stream('big', max_events => $limit, on_full => 'reject', $kind)");
				my $sqlstate = capped(24 * $MB + 64 * $count)
				  ->sqlstate("SELECT publish_batch('big', '[' || repeat('0,', $count - 1) || '0]')");
				is( "$sqlstate " . held('big'),
					$count <= $limit ? "00000 $count" : 'SR003 0',
					"$kind: a batch of $count events where $limit fit");
				$sql->query("SELECT drop_stream('big')");
			}
		}

		# The quick form has only the refusal at full size.
		my $limit = 256 * $MB;
		for my $size (is_long_run() ? ($limit - 1, $limit) : 24 * $MB, is_long_run() || $durable eq 'true' ? $limit + 1 : ())
		{
			my $event = "repeat(repeat('abcdefgh', 128), $size / 1024) || repeat('z', $size % 1024)";
			$sql->query("SELECT create_stream('big', max_bytes => 300 * $MB, payload_type => 'text', $kind)");
			my $sqlstate = capped(24 * $MB + 4 * $size)->sqlstate("SELECT publish('big', $event)");
			is("$sqlstate " . held('big'), $size <= $limit ? '00000 1' : '54000 0', "$kind: an event of $size bytes");
			if ($size <= $limit)
			{
				is( capped(24 * $MB + 6 * $size)->query("SELECT md5(payload) FROM read_text('big')"),
					$sql->query("SELECT md5($event)"),
					"$kind: it reads back whole");
				my $starved = capped($size / 2);
				is($starved->sqlstate("SELECT FROM read_text('big')"), '53200', "$kind: too tight a cap is an error");
				is($starved->sqlstate("SELECT publish('big', 'x')"),   '00000', "$kind: which the connection outlives");
			}
			$sql->query("SELECT drop_stream('big')");
		}
	}
}

done_testing();
