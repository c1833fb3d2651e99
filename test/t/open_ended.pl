# Small batches are logged without the meta page.  A crash and a standby must
# find them all the same, and damage to their page must not free their numbers.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();

# A sampler or a vacuum would bring the meta pages up to date.
my @quiet = ('max_worker_processes = 0', 'autovacuum = off');
my $node = ledger_node('main', allows_streaming => 1, conf => \@quiet);
my %streams = (
	roomy    => "max_bytes => '64MB'",
	sized    => 'max_bytes => 65536',
	counted  => 'max_events => 40',
	dropping => "max_bytes => 65536, on_full => 'drop_newest'",
	deduped  => 'dedupe_ids => 20');
ask($node, "SELECT create_stream('$_', $streams{$_})") for keys %streams;
ask($node, "SELECT create_consumer('dropping', 'c', on_gap => 'skip')");
my $standby = new_standby($node, 'standby');

my $contents = q{
	SELECT stream, first_seq, last_seq, events, bytes, published_events, published_bytes, duplicate_events,
		(SELECT md5(string_agg(concat_ws(' ', seq, published_at, key, payload, missed), ',')) FROM read(stream, 0, 100000, on_gap => 'skip'))
	FROM depth JOIN streams USING (stream) ORDER BY 1};

my $known_ids = q{BEGIN;
	SELECT count(*), array_agg(id) FROM generate_series(0, 29) id WHERE publish_batch('deduped', '[0]', dedupe_ids => ARRAY[id]) = 0; ROLLBACK};

sub some_work
{
	my $stream = (sort keys %streams)[ rand keys %streams ];
	my $dice = rand 100;
	return "SELECT post('$stream', 1, " . int(rand 600) . ');' if $dice < 70;
	return "SELECT post('$stream', " . (1 + int rand 40) . ', 10);' if $dice < 80;
	return "SELECT post('$stream', 1, " . int(rand 20_000) . ');' if $dice < 84;
	return "SELECT publish('deduped', '0', dedupe_id => " . int(rand 30) . ');' if $dice < 94;
	return "SELECT count(*) FROM consume('dropping', 'c', 30, auto_ack => true);" if $dice < 97;
	return "SELECT trim_stream('$stream', last_seq('$stream') / 2) WHERE '$stream' <> 'roomy';";
}

for my $round (1 .. (is_long_run() ? 200 : 12))
{
	ask($node, join "\n", map { some_work() } 0 .. rand 200);
	fail_in_commit($node, "SELECT post('$_')") for grep { rand() < 0.3 } sort keys %streams;

	ask($node, 'INSERT INTO write_skew VALUES (0)');
	my $expected = ask($node, $contents);
	catch_up($node, $standby);
	is(ask($standby, $contents), $expected, "round $round: the standby has what the primary has");
	next if rand() < 0.3;
	my $ids = ask($node, $known_ids);
	crash_and_restart($node);
	is(ask($node, "$contents; $known_ids"), "$expected\n$ids", "round $round: and so has the primary after a crash");
}
is(discrepancies($node, 'roomy'), '', 'every committed event is there once');
$standby->stop;

ask($node, "SELECT create_stream('few', max_events => 3);" . "SELECT post('few');" x 5);
fail_in_commit($node, "SELECT post('few')");
ask($node, 'INSERT INTO write_skew VALUES (0)');
my $few = ask($node, "SELECT seq FROM streams.few");
crash_and_restart($node);
is(ask($node, 'VACUUM streams.few; SELECT seq FROM streams.few'), $few, 'what a failed commit has evicted does not return');

SKIP:
{
	skip 'needs fault points', 1 if !has_fault_points();
	ask($node, "SELECT create_stream('unwritten', max_bytes => 65536, compression => 'none');" . "SELECT publish('unwritten', to_json(repeat('x', 200)));" x 400);
	session($node)->sqlstate(
		"SET stream_ring.fault_point = append; SET stream_ring.fault_countdown = 1; SELECT publish('unwritten', to_json(repeat('y', 30000)))");
	my $left = ask($node, "SELECT publish('unwritten', '1'); SELECT count(*) FROM streams.unwritten") =~ s/\s//gr;
	crash_and_restart($node);
	ok($left < 200 && ask($node, 'SELECT count(*) FROM streams.unwritten') == $left, 'nor what made room for a batch that could not be written');
}

my $tails = "SELECT stream, first_seq FROM depth WHERE stream IN ('raised', 'rejecting') ORDER BY 1";
my ($altering, $holder) = (session($node), session($node));
ask($node, "SELECT create_stream('raised', max_bytes => 65536), create_stream('rejecting', max_bytes => 65536, on_full => 'reject'), create_consumer('rejecting', 'c')");
$holder->query('SELECT pg_advisory_lock(0)');
$altering->start((has_fault_points() ? at_fault('before_commit', 'hold') . 'SELECT ' : 'SELECT pg_advisory_xact_lock(0), ')
	  . "alter_stream('raised', max_bytes => 1000000), post('few')");
$altering->await_blocked('Lock');
ask($node, "SELECT post('raised'), post('rejecting'); SELECT FROM consume('rejecting', 'c', auto_ack => true);" x 700);
$holder->query('SELECT pg_advisory_unlock(0)');
$altering->result;
ask($node, "SELECT drop_consumer('rejecting', 'c')");
my $evicted = ask($node, $tails);
crash_and_restart($node);
is(ask($node, $tails), $evicted, 'nor does what went under an earlier bound, or for a consumer that is gone');

ask($node, "SELECT create_stream('lone', payload_type => 'text', compression => 'none'); SELECT publish('lone', '')");
my $start = $node->lsn('insert');
ask($node, "SELECT publish('lone', repeat('x', 235));" x 1000);
cmp_ok(ask($node, "SELECT (pg_current_wal_insert_lsn() - '$start') / 1000"), '<', 400, 'an event of 235 bytes and its commit take under 400 bytes of WAL');

# Each event takes 42 bytes, after the page's 64.
my %damage = (
	'a later header' => sub { substr($_[0], 8192 + 64 + 2 * 42 + 10, 1) ^= "\1" },
	'the page zeroed' => sub { substr $_[0], 8192, 8192, "\0" x 8192 },
	'the page torn' => sub { substr $_[0], 8192 + 64 + 3 * 42, 4096, "\0" x 4096 },
	'the file cut short' => sub { $_[0] = substr $_[0], 0, 8192 });
for my $checksums (0, 1)
{
	my $victim = ledger_node("checksums_$checksums", checksums => $checksums, conf => \@quiet);
	my %files;
	for my $name (sort keys %damage)
	{
		ask($victim, "SELECT create_stream('$name');" . "SELECT publish('$name', '1');" x 10);
		$files{$name} = $victim->data_dir . '/' . ask($victim, qq{SELECT pg_relation_filepath('streams."$name"')});
	}
	$victim->stop;
	for my $name (keys %damage)
	{
		my $bytes = slurp_file($files{$name});
		$damage{$name}->($bytes);
		truncate $files{$name}, 0 or die "could not truncate: $!";
		append_to_file($files{$name}, $bytes);
	}
	$victim->start;
	my $db = session($victim);
	for my $name (sort keys %damage)
	{
		is($db->sqlstate("SELECT * FROM $_"), 'XX001', "checksums $checksums, $name: $_ fails") for "read('$name', 0)", "verify_stream('$name')";
		is( $db->query(qq{TRUNCATE streams."$name"; SELECT publish('$name', '2') \\gset
				SELECT count(*), min(seq) > 10, sum(missed) >= 10 FROM read('$name', 0, on_gap => 'skip')}),
			'1|t|t', 'TRUNCATE mends it, and no number is used again');
	}
	$victim->stop;
}

done_testing();
