# SERIALIZABLE covers streams as it covers tables, and consuming causes no failures.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main');
my ($main, $one, $two) = map { session($node) } 1 .. 3;
my $begin = 'BEGIN ISOLATION LEVEL SERIALIZABLE';

# Both run their statements, and then commit in turn.  Returns their first SQLSTATEs, sorted.
sub race
{
	my @work = @_;
	my @sessions = ($one, $two);
	my @states = map { $sessions[$_]->sqlstate("$begin; $work[$_]") } 0, 1;
	for my $i (0, 1)
	{
		my $state = $sessions[$i]->sqlstate('COMMIT');
		$states[$i] = $state if $states[$i] eq '00000';
	}
	return join ' ', sort @states;
}

my %reads = (
	'the relation' => "SELECT FROM streams.s WHERE key = 'k'",
	'a range of the relation' => "SELECT FROM streams.s WHERE seq > 0 ORDER BY seq DESC LIMIT 1",
	'read' => "SELECT FROM read('s') WHERE key = 'k'",
	'read with a filter' => "SELECT FROM read('s', keys => '{k}')",
	'read_batch' => "SELECT FROM read_batch('s') WHERE events > 0");
my %writes = (
	'INSERT' => "INSERT INTO streams.s (key, payload) SELECT 'k', '1'",
	'publish' => "SELECT publish('s', '1', 'k')",
	'capture' => 'INSERT INTO captured SELECT pg_backend_pid()');

for my $durable (qw(true false))
{
	my $afresh = qq{DROP TABLE IF EXISTS captured; TRUNCATE write_skew; SELECT drop_stream('s', true), drop_stream('t', true);
		SELECT create_stream('s', durable => $durable, max_bytes => 1000000), create_stream('t', durable => $durable, max_bytes => 1000000);
		CREATE TABLE captured (id int PRIMARY KEY);
		CREATE TRIGGER to_stream AFTER INSERT ON captured FOR EACH ROW EXECUTE FUNCTION capture('s')};

	for my $read (sort keys %reads)
	{
		for my $write (sort keys %writes)
		{
			$main->query($afresh);
			is(race(("$writes{$write} WHERE NOT EXISTS ($reads{$read})") x 2) . ' ' . $main->query('SELECT count(*) FROM streams.s'),
				'00000 40001 1', "durable $durable: of two that check $read and then $write, one fails");
		}
	}

	my $read_stream = "$reads{'the relation'}; INSERT INTO write_skew VALUES (1)";
	my $read_table = "SELECT FROM write_skew; $writes{publish}";
	$main->query($afresh);
	is(race($read_stream, $read_table), '00000 40001', "durable $durable: skew between a stream and a table");
	is(race($read_table, $read_stream), '00000 40001', "durable $durable: in the other order");
	is(race("TABLE streams.s; SELECT publish('t', '1')", "TABLE streams.t; SELECT publish('s', '1')"),
		'00000 40001', "durable $durable: between two streams");

	# The second reads only when the first has committed, past an event that its snapshot hides.
	$main->query($afresh);
	$two->query("$begin; SELECT 1");
	$one->query("$begin; $reads{'the relation'}; $writes{publish}; COMMIT");
	my @states = map { $two->sqlstate($_) } $reads{'the relation'}, $writes{publish}, 'COMMIT';
	is((grep { $_ ne '00000' } @states)[0], '40001', "durable $durable: a read after the rival's commit");

	$main->query($afresh);
	is(race(($writes{publish}) x 2), '00000 00000', "durable $durable: publishers that read nothing both commit");
	is(race("TABLE streams.s; SELECT publish('s', '1')", "TABLE streams.t; SELECT publish('t', '1')"),
		'00000 00000', "durable $durable: as do users of different streams");

	$main->query("SELECT create_consumer('s', 'a'), create_consumer('s', 'b'), create_consumer('s', 'pool', partitions => 2);"
		  . "SELECT publish_batch('s', '[1, 2, 3, 4, 5, 6]')");
	is(race(map { "SELECT publish('s', payload) FROM consume('s', '$_', auto_ack => true)" } qw(a b)),
		'00000 00000', "durable $durable: two consumers that publish to the stream they consume");
	is(race("SELECT count(*) FROM consume('s', 'a', auto_ack => true); INSERT INTO write_skew VALUES (1)", $read_table),
		'00000 00000', "durable $durable: a consumer that writes what a publisher read");
	is( race(("SELECT min(lease) AS lease FROM claim('s', 'pool') \\gset\nSELECT ack_lease('s', 'pool', :lease), publish('s', '1')") x 2),
		'00000 00000', "durable $durable: two workers of a shared consumer");
}

done_testing();
