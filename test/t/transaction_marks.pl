# txn and last_in_txn say where a transaction starts and ends, and
# whole_transactions ends a call only there.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', allows_streaming => 1);
my $main = session($node);

# Events as "seq:txn", with a full stop after the last of a transaction.
my $marks = "string_agg(seq || ':' || txn || CASE WHEN last_in_txn THEN '.' ELSE '' END, ' ' ORDER BY seq)";

sub batch
{
	my ($stream, $events, $bytes) = @_;
	return "SELECT publish_batch('$stream', array_fill(to_json(repeat('x', " . ($bytes // 8) . ")), ARRAY[$events]));";
}

for my $durable (qw(true false))
{
	my $number = 0;
	for my $case (
		[ 'lone events', '', 'PUT 1 PUT 1', '1:1. 2:2.' ],
		[ 'several calls', '', "BEGIN; PUT 2 INSERT INTO streams.NAME (payload) VALUES ('1'); COMMIT; PUT 2", '1:1 2:1 3:1. 4:4 5:4.' ],
		[ 'a rollback of the last call', '', 'BEGIN; PUT 2 SAVEPOINT a; PUT 2 ROLLBACK TO a; COMMIT', '1:1 2:1.' ],
		[ 'a rollback of the first', '', 'BEGIN; SAVEPOINT a; PUT 2 ROLLBACK TO a; PUT 1 COMMIT', '1:1.' ],
		[ 'many batches', '', batch('NAME', 4, 50_000) . 'PUT 1', '1:1 2:1 3:1 4:1. 5:5.' ],
		[ 'a temporary file', '', "BEGIN; SET LOCAL work_mem = '64kB';" . batch('NAME', 3, 200_000) . 'COMMIT', '1:1 2:1 3:1.' ],
		[
			'repeats at both ends', ', dedupe_ids => 10',
			"SELECT publish('NAME', '1', dedupe_id => 'a'); SELECT publish_batch('NAME', '[1, 2, 3, 4]', dedupe_ids => '{a,b,c,a}')",
			'1:1. 2:2 3:2.'
		],
		[ 'a start that is trimmed', '', "PUT 3 SELECT trim_stream('NAME', 1)", '2:1 3:1.' ],
		[ 'a start that is evicted', ', max_events => 2', batch('NAME', 4, 50_000), '3:1 4:1.' ],
		[ 'an end that is dropped', ", max_events => 2, on_full => 'drop_newest'", batch('NAME', 4, 50_000), '1:1 2:1.' ])
	{
		my ($name, $options, $sql, $expected) = @{$case};
		my $stream = "s_${durable}_" . ++$number;
		$main->query("SELECT create_stream('$stream', durable => $durable, max_bytes => 2000000$options);" . $sql =~ s/PUT (\d)/batch('NAME', $1)/ger =~ s/NAME/$stream/gr);
		is($main->query("SELECT $marks FROM $_"), $expected, "durable $durable, $name: $_")
		  for "read('$stream')", "(SELECT * FROM streams.$stream ORDER BY seq DESC OFFSET 0) s";
	}
}

# The rival takes the id of the last event only after that event was published.
$main->query("SELECT create_stream('raced', dedupe_ids => 10); BEGIN;"
	  . "SELECT publish_batch('raced', array_fill(to_json(repeat('x', 50000)), '{3}'), dedupe_ids => '{a,b,c}')");
ask($node, "SELECT publish_batch('raced', '[1, 2]', dedupe_ids => '{a,c}')");
is($main->query("COMMIT; SELECT $marks FROM read('raced')"), '1:1 2:1. 3:3.', 'repeats that are found at commit leave the marks whole');

$main->query("SELECT create_stream('s'), create_stream('other'), create_consumer('s', 'c');"
	  . batch('other', 7) . batch('s', 2) . 'BEGIN;' . batch('s', 3, 50_000) . batch('other', 1) . 'COMMIT;' . batch('s', 1));
is($main->query("SELECT $marks FROM read('other', 7)"), '8:8.', 'each stream has its own marks');

my $whole = 'whole_transactions => true';
for my $case (
	[ '0, 1', '1:1 2:1.', 'one transaction passes max_events' ],
	[ '0, 4', '1:1 2:1.', 'a second does not' ],
	[ '0, 5', '1:1 2:1. 3:3 4:3 5:3.', 'unless it fits' ],
	[ '0, 100, 100000', '1:1 2:1.', 'nor does it pass max_bytes' ],
	[ '3, 1', '4:3 5:3.', 'a position inside one gets the rest' ],
	[ '5, 100', '6:6.', 'the newest is whole' ])
{
	my ($arguments, $expected, $name) = @{$case};
	my ($position, $limits) = split /, /, $arguments, 2;
	is($main->query("SELECT $marks FROM read('s', $arguments, $whole)"), $expected, "read: $name");
	$main->query("SELECT seek('s', 'c', $position)");
	is($main->query("SELECT $marks FROM consume('s', 'c', $limits, auto_ack => true, $whole); SELECT acked_seq FROM consumers WHERE stream = 's'"),
		"$expected\n" . $expected =~ s/.*?(\d+):\d+[.]$/$1/r, "consume: $name");
}
$main->query("SELECT seek('s', 'c', 2)");
for my $call ("read('s', 2, 100, 100000, $whole)", "consume('s', 'c', 100, 100000, auto_ack => true, $whole)")
{
	is($main->sqlstate("SELECT count(*) FROM $call"), '54000', 'a first transaction past max_bytes is an error');
	like($main->stderr, qr/HINT: .*max_bytes/, 'with a hint');
}

$main->query(qq{SELECT create_stream('keyed'); SELECT publish_batch('keyed', '[1, 2, 3]', '{a,a,b}'); SELECT publish_batch('keyed', '[4, 5, 6]', '{a,a,a}')});
is($main->query("SELECT string_agg(seq::text, ' ') FROM read('keyed', 0, $_->[0], keys => '{a}', $whole)"),
	$_->[1], "with a filter and max_events $_->[0], a call has all the matches of its transactions")
  for [ 1, '1 2' ], [ 4, '1 2' ], [ 5, '1 2 4 5 6' ];

my $all = join ' UNION ALL ', map { "SELECT $marks FROM streams.$_" } qw(s other raced), map { "s_true_$_" } 1 .. 10;
my $expected = ask($node, $all);
is(ask(new_standby($node, 'standby'), $all), $expected, 'a standby has the marks');
for my $form ([ 'copied', [] ], [ 'inserted', ['--inserts'] ], [ 'grouped', ['--rows-per-insert=2'] ])
{
	my ($target, $options) = @{$form};
	dump_and_restore($node, $target, dump => $options);
	is(ask($node, $all, $target), $expected, "$target: they survive a dump");
	is(ask($node, "SELECT $marks FROM read('s', 2, 1, $whole)", $target), '3:3 4:3 5:3.', "$target: and still end a call");
}
$main->query('VACUUM FULL streams.s');
crash_and_restart($node);
is(ask($node, $all), $expected, 'they survive VACUUM FULL and a crash');

done_testing();
