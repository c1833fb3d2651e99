# Erasing never fails for room.  A compressed batch can grow when the events that
# stay were stored as copies of those that go; a seeded model judges the result.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

plan skip_all => 'this server has no compression' unless has_codecs();

my $seed = seed();
my $node = new_node(
	'main',
	allows_streaming => 1,
	conf => [
		"search_path = 'public, stream_ring'",
		'stream_ring.max_memory = 32MB',
		'stream_ring.sample_seconds = 1',
		'wal_consistency_checking = generic'
	]);
my $db = session($node);
my $has_faults = ($ENV{STREAM_RING_BUILD} // 'release') ne 'release';
$db->query("SELECT setseed(($seed % 1000) / 1000.0)");

# In a batch of the kind "pieces", key b has overlapping pieces of a's payload in
# another order, and c has it whole.  Without a's, c's must be put together from those.
$db->query(
	q{CREATE FUNCTION noise(n int) RETURNS bytea LANGUAGE sql
	  RETURN (SELECT substr(string_agg(sha256(float8send(random())), ''), 1, n) FROM generate_series(0, n / 32));
	CREATE FUNCTION batch_of(kind text, n int) RETURNS TABLE (key text, payload bytea) LANGUAGE plpgsql AS $$
	DECLARE
	  x bytea := noise(n);
	BEGIN
	  IF kind = 'twice' THEN
	    RETURN QUERY SELECT k, substr(encode(x, 'hex'), 1, n)::bytea FROM unnest('{a,b}'::text[]) k;
	  ELSIF kind = 'same' THEN
	    RETURN QUERY SELECT chr(97 + (random() * 3)::int), substr(x, 1, 40) FROM generate_series(1, n / 4);
	  ELSIF kind = 'pieces' THEN
	    RETURN QUERY VALUES ('a', x), ('b', (SELECT string_agg(substr(x, i, 16), '' ORDER BY random()) FROM generate_series(1, n, 12) i)), ('c', x);
	  ELSE
	    RETURN QUERY VALUES (kind, x);
	  END IF;
	END $$;
	CREATE TABLE model (stream text, seq bigint, key text, payload bytea);
	CREATE PROCEDURE post(s text, kind text, n int, times int = 1) LANGUAGE plpgsql AS $$
	BEGIN
	  FOR i IN 1 .. times LOOP
	    EXECUTE format('WITH m AS (INSERT INTO model SELECT $1, last_seq($1) + i, key, payload
	                               FROM batch_of($2, $3) WITH ORDINALITY b (key, payload, i) RETURNING *)
	                    INSERT INTO streams.%I (key, payload) SELECT key, payload FROM m ORDER BY seq', s) USING s, kind, n;
	    COMMIT;
	  END LOOP;
	END $$});

sub create
{
	my ($stream, $options) = @_;
	$db->query("SELECT create_stream('$stream', payload_type => 'bytea', max_bytes => '4MB', $options)");
	return;
}

sub erase
{
	my ($stream, $key) = @_;
	$db->query("SELECT erase('$stream', '$key'); UPDATE model SET payload = NULL WHERE (stream, key) = ('$stream', '$key')");
	return;
}

# A scan, a filter for each key, and the stream's own check.
sub differences
{
	my ($stream, $server) = @_;
	my $model = "(SELECT seq, key, payload FROM model WHERE stream = '$stream')";
	return ($server // $node)->safe_psql(
		'postgres', "WITH s AS (SELECT seq, key, payload FROM streams.$stream),
		     f AS (SELECT seq, key, payload FROM (SELECT DISTINCT key AS k FROM $model m) k, read_bytea('$stream', (SELECT min(seq) - 1 FROM $model m), 1e6, '1GB', keys => ARRAY[k]))
		SELECT (SELECT count(*) FROM ((TABLE s EXCEPT $model) UNION ALL ($model EXCEPT TABLE s) UNION ALL ($model EXCEPT TABLE f)) d)
		       + abs((SELECT count(*) FROM $model m) - (SELECT events FROM verify_stream('$stream')))");
}

sub file_of
{
	my ($stream) = @_;
	return slurp_file($node->data_dir . '/' . $db->query("SELECT pg_relation_filepath('streams.$stream')"));
}

sub bytes_in
{
	my ($stream) = @_;
	return $db->query("SELECT bytes FROM depth WHERE stream = '$stream'");
}

my %streams = (lz4 => "compression => 'lz4'", zstd => "compression => 'zstd'", memory => "compression => 'zstd', durable => false");
my @durable = qw(lz4 zstd);

for my $stream (sort keys %streams)
{
	create($stream, $streams{$stream});
	$db->query("CALL post('$stream', 'twice', $_, 3)") for 100, 200, 300;

	# Each of these has a key of its own, which its span's summary must not hide.
	for my $round (1 .. (is_long_run() ? 40 : 6))
	{
		$db->query("CALL post('$stream', 'pieces', " . (500 + int rand 2500) . ', 3)');
		$db->query("CALL post('$stream', 'lone${round}_$_', " . (200 + int rand 3000) . ')') for 1 .. rand 25;
		$db->query("CALL post('$stream', '$_', " . (100 + int rand 900) . ', ' . int(rand 4) . ')') for qw(twice same a);
	}
	$db->query("CALL post('$stream', 'pieces', 2000, 40)");
}
my $standby = new_standby($node, 'standby');

for my $stream (sort keys %streams)
{
	my @secrets = map { pack 'H*', $_ } split /\n/,
	  $db->query("SELECT encode(substr(payload, 1, 24), 'hex') FROM model WHERE stream = '$stream' AND key IN ('a', 'b', 'c')
	              EXCEPT SELECT encode(substr(payload, 1, 24), 'hex') FROM model WHERE stream = '$stream' AND key = 'd'");
	my $before = bytes_in($stream);
	erase($stream, 'a');
	is(differences($stream), 0, "$stream: events that others were copies of are erased");
	cmp_ok(bytes_in($stream), '>', $before, "$stream: the head has moved to make room") if $stream ne 'lz4';
	cmp_ok(bytes_in($stream), '<', 1.1 * $before, "$stream: it takes little more room");

	$db->query("CALL post('$stream', 'later', 3000, 30)");
	$db->query("CALL post('$stream', 'a', 100)");
	erase($stream, $_) for qw(b a c);
	is(differences($stream), 0, "$stream: it takes more events, and more erasures");
	my $file = file_of($stream);
	is(scalar(grep { index($file, $_) >= 0 } @secrets), 0, "$stream: the file has none of the erased bytes");
}
$node->wait_for_catchup($standby);
is(differences($_, $standby), 0, "$_: the standby agrees") for @durable;
$standby->stop;

note 'a trim into a batch';
for my $codec (@durable)
{
	create("cut_$codec", "compression => '$codec'");
	$db->query("CALL post('cut_$codec', '$_', 2000, 5)") for qw(pieces other);
	$db->query("SELECT trim_stream('cut_$codec', 1); DELETE FROM model WHERE stream = 'cut_$codec' AND seq = 1");
	$db->query("SELECT scrub_stream('cut_$codec')");
	is(differences("cut_$codec"), 0, "$codec: scrubbing makes room too");
}

create('cursor', "compression => 'zstd'");
$db->query("CALL post('cursor', 'pieces', 2000)");
$db->query("SELECT publish('cursor', noise(2000)) FROM generate_series(1, 100)");
$db->query("CALL post('cursor', 'later', 2000, 20)");
$db->query("SELECT trim_stream('cursor', 1)");
my $rest = $db->query('SELECT seq, md5(payload) FROM streams.cursor OFFSET 1');
$db->query('BEGIN; DECLARE c CURSOR FOR SELECT seq, md5(payload) FROM streams.cursor; MOVE 1 IN c');
$db->query("SELECT scrub_stream('cursor')");
is($db->query('FETCH ALL c'), $rest, "batches can move under the session's own cursor");
$db->query('ROLLBACK');

note 'a worker that has kept the batch';
$db->query("SELECT create_stream('kept', durable => false, max_bytes => '1MB', compression => 'lz4'), create_consumer('kept', 'c', partitions => 2);
            SELECT publish('kept', to_json(repeat('secret', 200)), 'k') FROM generate_series(1, 20)");
$db->query("BEGIN; SELECT count(*) FROM claim('kept', 'c'); ROLLBACK");
$db->query("SELECT erase('kept', 'k')");
is($db->query("SELECT count(*), count(payload) FROM claim('kept', 'c')"), '20|0', 'gets the erased events, and not its copy');

SKIP:
{
	skip 'this build has no fault points', 3 unless $has_faults;
	create('halfway', "compression => 'zstd'");
	$db->query("CALL post('halfway', '$_', 2000, 10)") for qw(pieces other);
	isnt(session($node)->sqlstate("SET stream_ring.fault_point = 'erase'; SET stream_ring.fault_countdown = 4; SELECT erase('halfway', 'a')"),
		'00000', 'an erasure fails while batches move');
	is(differences('halfway'), 0, 'which leaves them whole');
	crash_and_restart($node);
	$db = session($node);
	erase('halfway', 'a');
	is(differences('halfway'), 0, 'and after a crash it can be repeated');
}
crash_and_restart($node);
$db = session($node);
is(differences($_), 0, "$_: a crash changes nothing") for @durable;

note 'a full stream in a full pool';
$db->query("SELECT create_stream('full', payload_type => 'bytea', max_bytes => '1MB', on_full => 'reject', compression => 'zstd', durable => false)");
is($db->sqlstate("CALL post('full', 'pieces', 2000, 1000)"), 'SR003', 'the stream is full');
my $fillers = 0;
for (my $kb = 16384; $kb >= 64; $kb /= 2)
{
	$fillers++ while $db->sqlstate("SELECT create_stream('filler$fillers', durable => false, max_bytes => '${kb}kB')") eq '00000';
}
like($db->sqlstate("SELECT erase('full', 'a')") . $db->stderr, qr/memory pool has no room/, 'it does not grow into what others have reserved');
is(differences('full'), 0, 'and stays whole');
$db->query("SELECT drop_stream('filler0')");
erase('full', 'a');
is(differences('full'), 0, 'with room in the pool it is erased, and loses nothing');

note 'a scrub that fails in the background';
create('stuck', "compression => 'none'");
$db->query("CALL post('stuck', 'pieces', 19500)");
$db->query("ALTER SYSTEM SET $_") for 'temp_file_limit = 0', 'work_mem = 64';
$node->restart;
$node->safe_psql('postgres', "SELECT trim_stream('stuck', 1)");
my $alert = "SELECT count(*) FROM alerts WHERE (stream, alert) = ('stuck', 'scrub_failing')";
ok($node->poll_query_until('postgres', "$alert AND detail LIKE '%53400%'", 1), 'raises an alert');
$node->safe_psql('postgres', 'ALTER SYSTEM RESET temp_file_limit');
$node->reload;
ok($node->poll_query_until('postgres', $alert, 0), 'which clears when one succeeds');

done_testing();
