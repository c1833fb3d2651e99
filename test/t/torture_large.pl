# Durable streams larger than the pool.  The long run has default settings, and
# streams of 1.65 GiB and of over 4 GB.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my @sizes = is_long_run() ? (1_769_472_000, 4_600_000_000) : (24_000_000);
my $node = new_node('main',
	conf => [ "search_path = 'public, stream_ring'", is_long_run() ? 'max_wal_size = 1GB' : 'stream_ring.max_memory = 2MB' ]);

# A payload follows from its event's number, so no copy is needed to check it.
ask(
	$node, q{
	CREATE FUNCTION payload_of(seq bigint) RETURNS text LANGUAGE sql RETURN repeat(lpad(seq::text, 10), 400);
	CREATE PROCEDURE pour(bytes bigint) LANGUAGE plpgsql AS $$
	DECLARE
		last bigint := last_seq('large');
	BEGIN
		FOR i IN 0..bytes / 400000 LOOP
			PERFORM publish_batch('large', ARRAY(SELECT payload_of(last + i * 100 + n) FROM generate_series(1, 100) n));
			COMMIT;
		END LOOP;
	END $$});

sub check
{
	my ($name) = @_;
	my ($first, $last, $events, $fill, $resident) = split /[|]/,
	  ask($node, 'SELECT first_seq, last_seq, events, fill_ratio, resident_bytes < bytes FROM depth');
	ok($fill > 0.98 && $fill <= 1 && $resident eq 't', "$name: the stream is full, and not all in memory");
	is(ask($node, 'SELECT min(seq), max(seq), count(*) FILTER (WHERE payload = payload_of(seq)) FROM streams.large'),
		"$first|$last|" . ($last - $first + 1), "$name: every event is right");
	is( ask($node,
			"SELECT count(*) FROM generate_series($first, $last, $events / 50) n, read_text('large', n - 1, 1)
			WHERE seq <> n OR payload <> payload_of(n); SELECT events FROM verify_stream('large')"),
		"0\n$events", "$name: reads find their place, and the pages verify");
	is( ask($node,
			"SELECT pg_total_relation_size('streams.large') <= max_bytes * 1.02 + 2 ^ 20, used_bytes <= pool_bytes FROM streams, memory"),
		't|t', "$name: disk and memory are within their bounds");
	return $last;
}

for my $size (@sizes)
{
	ask($node, "SELECT create_stream('large', max_bytes => $size, payload_type => 'text', compression => 'none');
		CALL pour($size / 4 * 5::bigint)");
	my $last = check("$size bytes");

	crash_and_restart($node);
	is( ask($node, "SELECT publish('large', payload_of($last + 1)); SELECT seq FROM read_text('large', $last); SELECT resident_bytes < 2 ^ 20 FROM depth"),
		($last + 1) . "\nt", 'after a crash, publishing and reading wait for no reload');
	check("$size bytes, after a crash");

	# VACUUM waits only a few seconds to truncate a file that another process is working on.
	ask($node, 'ALTER SYSTEM SET stream_ring.sample_seconds = 86400');
	$node->restart;
	await($node, "SELECT EXISTS (TABLE depth_history) AND NOT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type ~ 'sampler')");
	ask($node, "SELECT alter_stream('large', max_bytes => $size / 2); VACUUM streams.large");
	is(check("$size bytes, halved"), $last + 1, 'the newest events are kept');

	# The name is forgotten, so that the next stream's numbers start at 1 too.
	ask($node, "SELECT drop_stream('large'); DELETE FROM _dropped_stream; ALTER SYSTEM RESET ALL; SELECT pg_reload_conf()");
}

done_testing();
