# A stream's files stay within max_bytes plus 2% plus 1 MB, whatever snapshot is held.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => ['stream_ring.sample_seconds = 1']);
my $rounds = is_long_run() ? 100_000 : 10_000;

sub is_bounded
{
	my ($stream, $name) = @_;
	my ($size, $max_bytes) = split /[|]/,
	  ask($node, "SELECT pg_total_relation_size('streams.$stream'), max_bytes FROM streams WHERE stream = '$stream'");
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return cmp_ok($size, '<=', $max_bytes * 1.02 + 2**20, $name);
}

ask(
	$node, q{
	SELECT create_stream('rounds', max_bytes => 65536), create_consumer('rounds', 'worker'),
		create_stream('batches', max_bytes => 1000000, compression => 'none'),
		create_stream('shrunk', max_bytes => 8000000, compression => 'none'), create_stream('sampled', max_bytes => 8000000);
	CREATE PROCEDURE pour(stream text, events integer, times integer) LANGUAGE plpgsql AS $$
	BEGIN
		FOR i IN 1..times LOOP
			PERFORM publish_batch(stream, array_fill(repeat('1', 1 + i * 7919 % 2000), ARRAY[events]));
			COMMIT;
		END LOOP;
	END $$});
my $snapshot = session($node);
$snapshot->query('BEGIN ISOLATION LEVEL REPEATABLE READ; INSERT INTO write_skew VALUES (0)');

ask(
	$node, qq{
	DO \$\$ BEGIN
		FOR i IN 1..$rounds LOOP
			PERFORM publish('rounds', repeat('1', 700));
			COMMIT;
			PERFORM ack('rounds', 'worker', max(seq)) FROM consume('rounds', 'worker');
			COMMIT;
		END LOOP;
	END \$\$});
is(ask($node, "SELECT acked_seq, lost_events FROM consumers JOIN delivery_age USING (stream, consumer)"),
	"$rounds|0", 'every round of publish, consume and ack went through');
is_bounded('rounds', 'the file is within its bound');

ask($node, "CALL pour('batches', 100, 1050)");
is(ask($node, "SELECT published_bytes > 100 * max_bytes FROM streams WHERE stream = 'batches'"), 't', 'a hundred times the capacity is published');
is_bounded('batches', 'the file is within its bound');
ask($node, "CALL pour('batches', 5000, 1)");
is_bounded('batches', 'also after one transaction larger than the stream');

ask($node, "CALL pour('shrunk', 100, 100); SELECT alter_stream('shrunk', max_bytes => 1000000); VACUUM streams.shrunk");
is_bounded('shrunk', "VACUUM gives a shrunk stream's disk back");
is(ask($node, "SELECT last_seq, fill_ratio > 0.85 FROM depth WHERE stream = 'shrunk'"), '10000|t', 'and keeps the newest events that fit');

ask($node, "SELECT post('sampled', 1000);" x 100);
my $sampled_bytes = "SELECT pg_total_relation_size('streams.sampled')";
cmp_ok(ask($node, $sampled_bytes), '>', 4_000_000, 'a compressed stream has grown');
ask($node, "SELECT alter_stream('sampled', max_bytes => 1000000)");
await($node, "$sampled_bytes <= 1000000 * 1.02 + 2 ^ 20");
is(discrepancies($node, 'sampled', evicts => 1), '', 'the sampler shrinks its file, and harms no event');
is($snapshot->query("SELECT count(*) FROM streams.batches"), 0, 'the snapshot was held throughout');

my $file = stream_file($node, 'batches');
$snapshot->quit;
ask($node, "SELECT drop_stream('batches'); CHECKPOINT");
ok(!-e $file, 'a dropped stream has no file');

done_testing();
