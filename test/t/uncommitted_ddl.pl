# Trims, TRUNCATE and new settings take effect with their commit and no sooner,
# so a transaction that fails costs no committed event.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main');
my ($main, $rival, $other) = map { session($node) } 1 .. 3;
my $ten = join ' ', 1 .. 10;
my $skew = 'BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO write_skew SELECT count(*) FROM write_skew';
my $durable;

$other->query("SET lock_timeout = '5s'");

# The stream is full: events 1 to 10 are one batch, and none is acknowledged.
sub fill
{
	my ($policy) = @_;
	$main->query(
		qq{SELECT drop_stream('s', true);
		SELECT create_stream('s', on_full => '$policy', max_events => 10, max_bytes => 1000000, durable => $durable), create_consumer('s', 'c');
		SELECT publish_batch('s', '[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]')});
	return;
}

sub held { return $other->query("SELECT string_agg(payload::text, ' ' ORDER BY seq) FROM read('s')"); }

sub seq_of
{
	my ($payload) = @_;
	return "(SELECT seq FROM streams.s WHERE payload::text = '$payload')";
}

# The first SQLSTATE that the transaction meets, and what the stream then holds.
sub outcome
{
	my (@statements) = @_;
	my $sqlstate = '00000';
	for my $sql (@statements, 'COMMIT')
	{
		$sqlstate = $sql eq 'doom' ? $rival->sqlstate("$skew; COMMIT") : $main->sqlstate($sql);
		last if $sqlstate ne '00000';
	}
	$main->sqlstate('ROLLBACK');
	return "$sqlstate: " . held();
}

my %ddl = (
	'a trim' => "SELECT trim_stream('s', " . seq_of(10) . ')',
	'TRUNCATE' => 'TRUNCATE streams.s',
	'a larger max_events' => "SELECT alter_stream('s', max_events => 100)",
	'no max_events' => "SELECT alter_stream('s', reset => '{max_events}')",
	'drop_oldest' => "SELECT alter_stream('s', on_full => 'drop_oldest')",
	'a smaller stream' => "SELECT alter_stream('s', on_full => 'drop_oldest', max_events => 2, max_bytes => 65536)",
	'a short retention' => "SELECT alter_stream('s', on_full => 'drop_oldest', retention_seconds => 0.001), pg_sleep(0.01)",
	'an acknowledgement' => "SELECT ack('s', 'c', " . seq_of(10) . ')',
	'dropping the consumer' => "SELECT drop_consumer('s', 'c')");
my $publish = "SELECT publish('s', '11')";
my $looks = "SELECT count(*) FROM read('s', on_gap => 'skip'); TABLE depth; SELECT verify_stream('s')";

for (qw(true false))
{
	$durable = $_;
	my $kind = $durable eq 'true' ? 'durable' : 'memory-only';

	fill('reject');
	is(outcome('BEGIN', "SELECT trim_stream('s', " . seq_of(2) . ')', $publish),
		"SR003: $ten", "$kind: a trim makes no room for its own transaction");
	like(
		outcome('BEGIN', "SELECT trim_stream('s', " . seq_of(2) . ')', "SELECT alter_stream('s', max_events => 8)"),
		qr/^(?:00000: 3 4 5 6 7 8 9 10|SR003: $ten)$/,
		"$kind: a trim and a smaller bound lose only what the trim names");

	fill('reject');
	is(outcome('BEGIN', "SELECT trim_stream('s', " . seq_of(2) . ')'), '00000: 3 4 5 6 7 8 9 10', "$kind: a trim cuts a batch");
	like(outcome('BEGIN', $publish), qr/^(?:00000: 3 4 5 6 7 8 9 10 11|SR003: 3 4 5 6 7 8 9 10)$/,
		"$kind: and the next publish does not evict the rest of it");

	for my $name (sort keys %ddl)
	{
		fill('reject');
		is(outcome('BEGIN', $ddl{$name}, $looks, 'SELECT 1 / 0'), "22012: $ten", "$kind: $name, looked at and rolled back");
		is(outcome('BEGIN', 'SAVEPOINT a', $ddl{$name}, $looks, 'ROLLBACK TO a'), "00000: $ten", "$kind: $name, undone by a savepoint");
		like(outcome($skew, $ddl{$name}, $publish, 'doom'), qr/^(?:40001|SR003): $ten$/, "$kind: $name, a publish, and 40001");
		next if !has_fault_points();
		like(
			outcome('BEGIN', $ddl{$name}, $publish, at_fault('before_commit', 'error')),
			qr/^(?:XX000|SR003): $ten$/,
			"$kind: $name, a publish, and a failure inside COMMIT");

		fill('drop_oldest');
		is(outcome('BEGIN', $ddl{$name}, at_fault('before_commit', 'error'), "SELECT create_stream('t'), publish('t', '1')"),
			"XX000: $ten", "$kind, drop_oldest: $name, and a failure inside COMMIT");
	}

	fill('drop_oldest');
	is(outcome($skew, $publish, 'doom'), "40001: $ten", "$kind: a serialization failure evicts nothing, even under drop_oldest");

	fill('reject');
	$main->query("BEGIN; $ddl{'a trim'}; $ddl{'a larger max_events'}");
	is($other->sqlstate($publish) . ': ' . held(), "SR003: $ten", "$kind: open DDL makes no room for others");
	$main->query('COMMIT');
	is($other->sqlstate($publish) . ': ' . held(), '00000: 11', "$kind: its commit does");

	fill('reject');
	$main->query($ddl{'a larger max_events'});
	$main->query("BEGIN; SELECT alter_stream('s', max_events => 10)");
	$other->query($publish);
	like($main->sqlstate('COMMIT'), qr/^(?:SR003|00000)$/, "$kind: a publish overtakes a smaller bound");
	is(held(), "$ten 11", "$kind: and the bound evicts nothing unacknowledged");
	is($other->query("SELECT events <= max_events FROM depth JOIN streams USING (stream) WHERE stream = 's'"), 't', "$kind: nor is it exceeded");

	fill('drop_oldest');
	is(outcome('BEGIN', "SELECT alter_stream('s', max_events => 1)", "SELECT alter_stream('s', max_events => 10)"),
		"00000: $ten", "$kind: a bound that its transaction takes back evicts nothing");

	my $insert = "INSERT INTO streams.s (payload) VALUES ('11')";
	my $later = "SELECT publish('s', '12')";
	for my $case (
		[ '', 'TRUNCATE discards what its transaction published', $insert, 'TRUNCATE streams.s' ],
		[ '12', 'and keeps what it publishes afterwards', $insert, 'TRUNCATE streams.s', $later ],
		[ "$ten 11", 'a rollback brings the events back', $insert, 'SAVEPOINT a', 'TRUNCATE streams.s', $later, 'ROLLBACK TO a' ],
		[ '12', 'a released savepoint does not', $insert, 'SAVEPOINT a', 'TRUNCATE streams.s', 'RELEASE a', $later ],
		[
			'12', 'of two, only the later is rolled back',
			$insert, 'TRUNCATE streams.s', $later, 'SAVEPOINT a', 'TRUNCATE streams.s', 'ROLLBACK TO a'
		],
		[
			'12', 'events in a temporary file go too',
			"SET LOCAL work_mem = '64kB'", "SELECT count(publish('s', to_json(repeat('x', 5000)))) FROM generate_series(1, 50)",
			'TRUNCATE streams.s', $later
		],
		[
			'12', 'the id of a discarded event is free',
			"SELECT publish('s', '11', dedupe_id => 'a')", 'TRUNCATE streams.s', "SELECT publish('s', '12', dedupe_id => 'a')"
		])
	{
		my ($expected, $name, @statements) = @{$case};
		fill('reject');
		$main->query("SELECT alter_stream('s', max_events => 100, dedupe_ids => 10)");
		is(outcome('BEGIN', @statements), "00000: $expected", "$kind: $name");
	}

	is( outcome(
			'BEGIN', "SELECT drop_stream('s'), create_stream('s', on_full => 'reject', max_events => 1, max_bytes => 1000000, durable => $durable)",
			"SELECT alter_stream('s', max_events => 3, dedupe_ids => 5)", "SELECT publish_batch('s', '[1, 2, 3, 4]', dedupe_ids => '{a,b,c,a}')"),
		'00000: 1 2 3',
		"$kind: a stream that the transaction created has its latest settings at once");

	fill('drop_oldest');
	is( outcome('BEGIN', "SELECT alter_stream('s', dedupe_ids => 5)", "SELECT publish_batch('s', '[11, 12]', dedupe_ids => '{a,a}')")
		  . ', ' . outcome('BEGIN', "SELECT publish('s', '13', dedupe_id => 'a')"),
		'00000: 11, 00000: 11',
		"$kind: one transaction may turn dedupe ids on and use them");
}

done_testing();
