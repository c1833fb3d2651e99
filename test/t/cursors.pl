# A cursor that fails gives up its own locks, even in a later subtransaction.
# What its earlier rows did stands, and so must the locks that guard that.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my ($holder, $rival) = map { session($node) } 1 .. 2;
$rival->query('SET lock_timeout = 20');

sub new_stream
{
	my ($durable) = @_;
	$durable //= 'false';
	$holder->query(
		qq{SELECT drop_stream('s', true);
		DELETE FROM _dropped_stream; -- so that its numbers start at 1 again
		SELECT create_stream('s', max_bytes => 65536, durable => $durable);
		SELECT create_consumer('s', 'one'), create_consumer('s', 'many', partitions => 1);
		SELECT publish_batch('s', '[1, 2]')});
	return;
}

# Leaves $holder in a transaction where a cursor has run the query and failed.
sub fail_after
{
	my ($query, $durable) = @_;
	new_stream($durable);
	$holder->query("BEGIN; DECLARE c CURSOR FOR SELECT CASE n WHEN 1 THEN (SELECT count(q::text) FROM ($query) q) ELSE 1 / n END"
		  . ' FROM generate_series(1, 0, -1) n; FETCH c; SAVEPOINT p');
	$holder->sqlstate('FETCH c') eq '22012' or BAIL_OUT('the cursor did not fail');
	$holder->query('ROLLBACK TO p');
	return;
}

my @conflicts = (
	[ "publish('s', '3')", "drop_stream('s')" ],
	[ "drop_stream('s')", "publish('s', '3')" ],
	[ "alter_stream('s', max_bytes => 131072)", "alter_stream('s', max_events => 5)" ],
	[ "alter_stream('s', max_bytes => 131072)", "drop_stream('s')" ],
	[ "trim_stream('s', 1)", "drop_stream('s')" ],
	[ "consume('s', 'one')", "consume('s', 'one')" ],
	[ "ack('s', 'one', 1)", "consume('s', 'one')" ],
	[ "ack('s', 'one', 1)", "drop_stream('s')" ],
	[ "create_consumer('s', 'new')", "drop_stream('s')" ]);
for my $conflict (@conflicts)
{
	my ($first, $later) = @{$conflict};
	fail_after("SELECT $first");
	is($rival->sqlstate("SELECT $later"), '55P03', "$later waits for $first");
	$holder->query('ROLLBACK');
}

fail_after("SELECT alter_stream('s', max_bytes => 131072)");
is($rival->sqlstate("SELECT publish('s', '3')"), '00000', 'a publisher does not wait for alter_stream');
is($holder->query('COMMIT; SELECT max_bytes FROM streams'), 131_072, 'whose change stands');

for my $durable (qw(true false))
{
	fail_after("SELECT publish('s', '3', 'a')", $durable);
	is($rival->sqlstate('BEGIN; LOCK streams.s NOWAIT'), '55P03', "durable $durable: pending events keep their stream locked");
	$rival->query('ROLLBACK');
	is($holder->query("COMMIT; SELECT seq, key FROM read('s', 2)"), '3|a', "durable $durable: and are published");
}

fail_after("SELECT claim('s', 'many')");
is($rival->sqlstate("SELECT count(*) FROM claim('s', 'many')") . ' ' . $rival->stdout, '00000 0', 'claimed events are passed over');
$holder->query('ROLLBACK');

new_stream();
for my $ack (qw(false true))
{
	$holder->query("BEGIN; DECLARE c CURSOR FOR SELECT seq FROM consume('s', 'one', auto_ack => $ack);"
		  . 'SAVEPOINT p; FETCH c; ROLLBACK TO p');
	is($rival->sqlstate("SELECT consume('s', 'one')"), '55P03', "auto_ack $ack: a cursor that outlives a rollback keeps its consumer");
	$holder->query('ROLLBACK');
}
$holder->query("BEGIN; SAVEPOINT p; SELECT consume('s', 'one'); ROLLBACK TO p");
is($rival->query("SELECT count(*) FROM consume('s', 'one')"), 2, 'a statement that is rolled back does not');
$holder->query('ROLLBACK');

# The server itself refuses ALTER TABLE on a relation that a query has open.
new_stream();
$holder->query(
	q{CREATE TABLE commands (tag text, object text);
	CREATE FUNCTION note_command() RETURNS event_trigger LANGUAGE plpgsql AS
	  $$BEGIN INSERT INTO commands SELECT command_tag, object_identity FROM pg_event_trigger_ddl_commands(); END$$;
	CREATE EVENT TRIGGER note_command ON ddl_command_end EXECUTE FUNCTION note_command()});
$holder->query("SELECT alter_stream('s', max_events => count(*)) FROM streams.s");
is($holder->query('SELECT max_events FROM streams'), 2, 'a query that scans a stream may alter it');
is($holder->query('TABLE commands'), 'ALTER TABLE|streams.s', 'and event triggers see that');
for my $source ('streams.s', "read('s')", "consume('s', 'one')")
{
	$holder->query("BEGIN; DECLARE c CURSOR FOR SELECT seq FROM $source; FETCH c; SELECT alter_stream('s', reset => '{max_events}')");
	is($holder->query('FETCH c; SELECT max_events IS NULL FROM streams; ROLLBACK'), "2\nt", "a cursor over $source outlasts alter_stream");
}

done_testing();
