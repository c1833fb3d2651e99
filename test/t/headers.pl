# Headers: every way in, the setting, every way out, and what they survive.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', allows_streaming => 1);
my $main = session($node);
my $shown = "string_agg(coalesce(headers::text, '-'), ' ' ORDER BY seq)";

# The headers of the events that the statements publish, or their SQLSTATE.
sub headers_of
{
	my ($sql, $stream) = @_;
	$stream //= 's';
	my $position = $main->query("SELECT last_seq('$stream')");
	my $sqlstate = $main->sqlstate($sql);
	return $sqlstate eq '00000' ? $main->query("SELECT $shown FROM streams.$stream WHERE seq > $position") : $sqlstate;
}

$main->query(
	q{SELECT create_stream('s', dedupe_ids => 100), create_stream('words', payload_type => 'text', durable => false, max_bytes => 1000000),
		create_stream('bytes', payload_type => 'bytea');
	CREATE TABLE captured (id int PRIMARY KEY);
	CREATE TRIGGER to_stream AFTER INSERT ON captured FOR EACH ROW EXECUTE FUNCTION capture('s')});

my ($one, $two) = ('{"a": 1}', '{"b": "é\\"", "c": [null, {"d": 1.50}]}');
my $directory = $node->basedir;
append_to_file("$directory/with_headers", "1\t$one\n2\t\\N\n");
append_to_file("$directory/plain", "2\n");
for my $case (
	[ 'none', "SELECT publish('s', '1')", '-' ],
	[ 'NULL', "SELECT publish('s', '1', headers => NULL)", '-' ],
	[ 'an empty object', "SELECT publish('s', '1', headers => '{}')", '-' ],
	[ 'an untyped literal', "SELECT publish('s', '1', headers => '$two')", $two ],
	[ 'by position', "SELECT publish('s', '1', 'k', 'id', '$one')", $one ],
	[ 'jsonb', "SELECT publish('s', '1'::jsonb, 7, headers => jsonb_build_object('a', 1))", $one ],
	[ 'json', "SELECT publish('s', '1', headers => json_build_object('a', 1))", $one ],
	[ 'text', "SELECT publish('s', '1', headers => '$one'::text)", $one ],
	[ 'a repeated name', q{SELECT publish('s', '1', headers => '{"a": 0, "a": 1}')}, $one ],
	[ 'one object for a batch', "SELECT publish_batch('s', '[1, 2]', headers => '$one')", "$one $one" ],
	[ 'a JSON array', "SELECT publish_batch('s', '[1, 2, 3]', headers => '[$one, null, $two]')", "$one - $two" ],
	[ 'an SQL array', "SELECT publish_batch('s', '[1, 2, 3]', headers => ARRAY['$one', NULL, '$two']::jsonb[])", "$one - $two" ],
	[ 'a batch that drops a repeat', "SELECT publish_batch('s', '[1, 2]', dedupe_ids => '{id,new}', headers => '[$one, $two]')", $two ],
	[ 'INSERT', "INSERT INTO streams.s (payload, headers) VALUES ('1', '$one'), ('2', NULL)", "$one -" ],
	[ 'COPY', "COPY streams.s (payload, headers) FROM '$directory/with_headers'", "$one -" ])
{
	my ($name, $sql, $expected) = @{$case};
	is(headers_of($sql), $expected, "headers given as $name");
}
is(headers_of("SELECT publish('words', 'a', headers => '$one')", 'words'), $one, 'on a memory-only text stream');
is(headers_of("SELECT publish_bytea('bytes', '', headers => '$one')", 'bytes'), $one, 'on an empty bytea payload');

for my $bad ('[]', '"a"', '1', 'true', '{', '', "[$one]")
{
	like(headers_of("SELECT publish('s', '1', headers => '$bad')"), qr/^22/, "publish refuses '$bad'");
	like(headers_of("INSERT INTO streams.s (payload, headers) VALUES ('1', '$bad')"), qr/^22/, 'and so does INSERT');
	like($main->sqlstate("SET stream_ring.headers = '$bad'"), qr/^22/, 'and the setting') if $bad ne '';
}
like(headers_of("SELECT publish_batch('s', '[1, 2]', headers => '$_')"), qr/^22/, "a batch of two refuses '$_'")
  for "[$one]", "[$one, $one, $one]", "[$one, 1]", "[$one, []]", '1';

my $large = "jsonb_build_object('a', repeat('x', 1000000))";
is(headers_of("SELECT publish('s', '1', headers => $large)"), '54000', 'headers have a size limit');
like($main->stderr, qr/\d+ (?:bytes|kB)/, 'which the error states');
is(headers_of("INSERT INTO streams.s (payload, headers) VALUES ('1', $large)"), '54000', 'also for INSERT');
$main->query('ROLLBACK');

my $trace = '{"a": 0, "trace": "t1"}';
my $set = "SET LOCAL stream_ring.headers = '$trace'";
my $publish = "SELECT publish('s', '1')";
for my $case (
	[ 'adds to later events only', "$publish; $set; $publish", "- $trace" ],
	[ "lets an event's own members win", "$set; SELECT publish('s', '1', headers => '$one')", '{"a": 1, "trace": "t1"}' ],
	[ 'merges with each of a batch', "$set; SELECT publish_batch('s', '[1, 2]', headers => '[null, $one]')", qq($trace {"a": 1, "trace": "t1"}) ],
	[ 'applies to INSERT and COPY', "$set; INSERT INTO streams.s (payload) VALUES ('1'); COPY streams.s (payload) FROM '$directory/plain'", "$trace $trace" ],
	[ 'applies to captured rows', "INSERT INTO captured VALUES (1); $set; INSERT INTO captured VALUES (2), (3)", "- $trace $trace" ],
	[ 'may change', "$set; INSERT INTO captured VALUES (4); SELECT set_config('stream_ring.headers', '$one', true); INSERT INTO captured VALUES (5)", "$trace $one" ],
	[ 'may be emptied', "$set; $publish; SET LOCAL stream_ring.headers = ''; $publish", "$trace -" ],
	[ 'follows savepoints', "SAVEPOINT a; $set; $publish; ROLLBACK TO a; $publish", '-' ],
	[ 'ends with its transaction', "$set; $publish; COMMIT; BEGIN; $publish", "$trace -" ])
{
	my ($name, $sql, $expected) = @{$case};
	is(headers_of("BEGIN; $sql; COMMIT"), $expected, "the setting $name");
}
$main->query("CREATE ROLE writer; GRANT INSERT ON streams.s TO writer");
is(headers_of("BEGIN; SET LOCAL ROLE writer; $set; $publish; COMMIT"), $trace, 'any role may use it');

$main->query(
	qq{SELECT create_stream('out'), create_stream('dead'), create_consumer('out', 'solo');
	SELECT create_consumer('out', 'pool', partitions => 1, max_attempts => 1, dead_letter => 'dead');
	SELECT publish_batch('out', '[1, 2]', headers => '[$two, null]')});
for my $source ('streams.out', map({ "$_('out')" } qw(read read_text)), map({ "$_('out', 'solo')" } qw(consume consume_text)), "claim('out', 'pool')")
{
	is($main->query("BEGIN; SELECT $shown FROM $source; ROLLBACK"), "$two -", "$source returns them");
	like($main->query("BEGIN; SELECT row_to_json(e) FROM $source e; ROLLBACK"), qr/"headers":null,"txn":1,"last_in_txn":true\}$/, 'among its last three columns');
}
is($main->query("SELECT $shown FROM read_bytea('bytes')"), $one, 'and so does read_bytea');

$main->query("SELECT nack('out', 'pool', lease, 0) FROM claim('out', 'pool', 1); SELECT count(*) FROM claim('out', 'pool', 1)");
is($main->query("SELECT headers @> '$two' FROM streams.dead"), 't', 'a dead letter keeps them');

$main->query("GRANT SELECT (seq, payload) ON streams.out TO writer");
is($main->sqlstate('BEGIN; SET LOCAL ROLE writer; SELECT headers FROM streams.out'), '42501', 'a column privilege does not cover them');
$main->query('ROLLBACK');

my $all = "SELECT $shown FROM streams.s";
my $expected = ask($node, $all);
is(ask(new_standby($node, 'standby'), $all), $expected, 'a standby has them');
for my $form ([ 'copied', [] ], [ 'inserted', ['--inserts'] ])
{
	my ($target, $options) = @{$form};
	ask($node, "CREATE DATABASE $target; ALTER DATABASE $target SET stream_ring.headers = '$trace'");
	dump_and_restore($node, $target, dump => $options);
	is(ask($node, $all, $target), $expected, "$target: a restore brings them back, and adds none from the setting");
}
crash_and_restart($node);
is(ask($node, $all), $expected, 'they survive a crash');

done_testing();
