# The clock is wrong for a while.  Once it is right again, so are the times of new
# events, the age bound, delivery_age, snapshots, leases and retries.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my ($library) = glob '/usr/lib/*/faketime/libfaketime.so.1 /usr/lib*/faketime/libfaketime.so.1';
plan skip_all => 'libfaketime is not installed' if !$library;
plan skip_all => 'the sanitizers must be preloaded first' if ($ENV{STREAM_RING_BUILD} // '') eq 'sanitize';

# PostgreSQL 15 starts workers inside a call that libfaketime has wrapped, so a sampler would see the real clock.
my $node = ledger_node('main', start => 0, conf => [ 'autovacuum = off', 'stream_ring.sample_seconds = 3600' ]);
my $clock_file = $node->basedir . '/clock';

# The server's processes read the file at each look at the clock.
sub set_clock
{
	my ($offset) = @_;
	append_to_file("$clock_file.new", "$offset\n");
	rename "$clock_file.new", $clock_file or die "could not set the clock: $!";
	return;
}

sub start_node
{
	local @ENV{qw(LD_PRELOAD FAKETIME_TIMESTAMP_FILE FAKETIME_NO_CACHE FAKETIME_DONT_FAKE_MONOTONIC)} = ($library, $clock_file, 1, 1);
	$node->start;
	return;
}

set_clock('+0');
start_node();
ask($node, 'CREATE EXTENSION stream_ring');

my $recent = "BETWEEN now() - interval '10 minutes' AND clock_timestamp()";

sub check_stream
{
	my ($stream, $when) = @_;
	my $before = ask($node, 'SELECT clock_timestamp()');
	my $seq = ask($node, "SELECT publish('$stream', '\"right\"'); SELECT last_seq('$stream')");
	my $name = "$stream, $when";

	is(ask($node, "SELECT published_at $recent FROM read('$stream', $seq - 1, on_gap => 'skip')"), 't', "$name: a new event has the right time")
	  if ask($node, "SELECT durable FROM streams WHERE stream = '$stream'") eq 't';
	is(ask($node, "SELECT count(*) FROM streams.$stream WHERE seq = $seq AND published_at $recent"), 1, "$name: a condition on the time finds it");
	is(ask($node, "SELECT max(seq) FROM read('$stream', since => '$before', on_gap => 'skip')"), $seq, "$name: and so does since");
	is(ask($node, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT max(seq) FROM streams.$stream; COMMIT"), $seq, "$name: a new snapshot sees it");
	is( ask($node, "SELECT string_agg(seq::text, ' ' ORDER BY seq) FROM streams.$stream WHERE published_at $_"),
		ask($node, "SELECT string_agg(seq::text, ' ' ORDER BY seq) FROM (TABLE streams.$stream OFFSET 0) s WHERE published_at $_"),
		"$name: seeking by time gives what a scan gives") for ">= '$before'", "< '$before'", "< now() + interval '1 day'";
	is( ask($node, "SELECT string_agg(published_at::text, ' ') FROM (SELECT published_at FROM streams.$stream ORDER BY 1) s"),
		ask($node, "SELECT string_agg(published_at::text, ' ' ORDER BY published_at + interval '0') FROM streams.$stream"),
		"$name: ordering by time sorts");

	ask($node, "SELECT seek('$stream', 'c', start_at => 'latest'); SELECT publish('$stream', '\"waiting\"'); SELECT pg_sleep(0.02)");
	is( ask($node, "SELECT delivery_age BETWEEN '20 ms' AND '10 minutes' FROM delivery_age WHERE stream = '$stream' AND consumer = 'c'"),
		't', "$name: delivery_age runs");
	return;
}

my @streams = map { ("${_}_true", "${_}_false") } qw(kept truncated);
for my $stream (@streams)
{
	my ($durable) = $stream =~ /(true|false)$/;
	ask($node, "SELECT create_stream('$stream', durable => $durable, max_bytes => 1000000), create_consumer('$stream', 'c', on_gap => 'skip'), publish('$stream', '\"before\"')");
}
set_clock('+365d');
is(ask($node, 'SELECT extract(epoch FROM now()) > ' . (time + 300 * 86_400)), 't', "the server's clock is a year ahead");
ask($node, "SELECT publish(stream, '\"ahead\"') FROM streams; TABLE depth");
set_clock('+0');

ask($node, 'TRUNCATE streams.truncated_true, streams.truncated_false');
check_stream($_, 'once the clock is right') for @streams;
$node->stop('immediate');
start_node();
check_stream($_, 'after a crash') for @streams;

# Time passes: the default retention is a day.
set_clock('+2d');
is(ask($node, "SELECT count(*) FROM streams.$_ WHERE payload::text <> '\"ahead\"'"), 0, "$_: the age bound evicts the later events") for @streams;
is(ask($node, "SELECT count(*) FROM streams.$_"), 0, "$_: and the one from the wrong clock") for @streams;

# A clock that is behind must not make an event expire when it is put right, or hide any.
ask($node, "SELECT publish(stream, '\"before\"') FROM streams");
set_clock('+1d');
ask($node, "SELECT publish(stream, '\"behind\"') FROM streams");
is(ask($node, "BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM streams.$_; COMMIT"), 2, "$_: a clock that is behind hides nothing") for @streams;
set_clock('+2d');
check_stream($_, 'after a clock that was behind') for @streams;

# Each consumer has one thing that ends in a second, or in an hour, by a clock that is far ahead.
my %endings = (
	leased => 'lease',
	extended => "extend_lease('jobs', 'extended', lease, SECONDS)",
	held => "nack('jobs', 'held', lease, SECONDS)",
	in_place => "nack('jobs', 'in_place', lease, SECONDS)");
set_clock('+400d');
for my $seconds (1, 3600)
{
	my $stream = "jobs_$seconds";
	ask($node, "SELECT create_stream('$stream'), publish('$stream', to_json(repeat('x', 70000)), 'k')");
	for my $name (sort keys %endings)
	{
		my $ending = $endings{$name} =~ s/SECONDS/$seconds/r =~ s/jobs/$stream/r;
		my $hold_bytes = $name eq 'in_place' ? 65_536 : 1_000_000;
		ask(
			$node, "SELECT create_consumer('$stream', '$name', partitions => 1, hold_bytes => $hold_bytes, backoff_seconds => 0.01, on_gap => 'skip');
			SELECT $ending FROM claim('$stream', '$name', 1, $seconds); TABLE consumers; SELECT wait_for('$stream', '$name', 0)");
	}
}
set_clock('+2d');
ask($node, "SELECT claim(stream, consumer, 1, 0.001) FROM consumers WHERE stream = 'jobs_3600'");
for my $name (sort keys %endings)
{
	ok( $node->poll_query_until('postgres', "SELECT stream_ring.wait_for('jobs_1', '$name', 1) AND EXISTS (SELECT FROM stream_ring.claim('jobs_1', '$name'))"),
		"$name: a second's wait ends once the clock is right");
	is(ask($node, "SELECT count(*) FROM claim('jobs_3600', '$name')"), 0, "$name: an hour's wait goes on");
}
is( ask($node, "SELECT count(*), count(*) FILTER (WHERE until > clock_timestamp() + '1 hour')
		FROM (SELECT stream, leased_until FROM leases UNION ALL SELECT stream, retry_at FROM held_keys) w (stream, until) WHERE stream = 'jobs_3600'"),
	'4|0', 'but the views show it for no longer than that');
set_clock('+50h');
is(ask($node, "SELECT count(release('jobs_3600', '$_', lease)) FROM claim('jobs_3600', '$_')"), 1, "$_: and then it ends") for sort keys %endings;
ask($node, "SELECT publish('jobs_3600', '0')");
set_clock('+4d');
is(ask($node, "SELECT held_events FROM consumers WHERE (stream, consumer) = ('jobs_3600', 'held')"), 0, 'the age bound takes a held event from the wrong clock');

note 'scheduled events';
set_clock('+0');
ask($node, "SELECT create_stream('timers')");
set_clock('+1y');
ask($node, "SELECT schedule('timers', '\"soon\"', now() + '2 s'), schedule('timers', '\"later\"', now() + '1 hour')");
set_clock('+0');
ask($node, "SELECT schedule('timers', '\"tomorrow\"', now() + '1 day')");
await($node, 'SELECT count(*) > 0 FROM streams.timers');
is(ask($node, "SELECT string_agg(payload::text, ' ') FROM scheduled('timers')"),
	'"tomorrow" "later"', 'an event that was scheduled by a clock that was ahead waits as long as was asked');

done_testing();
