# Filtered consumers beside the sampler and other sessions, and through dumps;
# and sleeping on several consumers.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 1' ]);
my ($waiter, $worker) = map { session($node) } 1 .. 2;

sub fall_asleep
{
	my ($arguments) = @_;
	$waiter->start("SELECT wait_for($arguments, 100)");
	$waiter->await_blocked('Extension');
	return;
}

sub publish_unwanted
{
	my ($stream, $events) = @_;
	return ask($node, "SELECT publish_batch('$stream', array_fill('0'::json, ARRAY[$events]))");
}

ask(
	$node, q{
	SELECT create_stream('s', max_events => 100, on_full => 'reject'),
		create_consumer('s', 'absent', ops => '{INSERT}'), create_consumer('s', 'busy', headers => '{"w": 1}')});
$worker->query("BEGIN; SELECT consume('s', 'busy')");
publish_unwanted('s', 24);
await($node, "SELECT acked_seq = 24 FROM consumers WHERE consumer = 'absent'");
is(ask($node, "SELECT acked_seq FROM consumers WHERE consumer = 'busy'"), 0, 'the sampler moves an absent consumer, and leaves one that is in use');

fall_asleep("'s', 'busy'");
publish_unwanted('s', 1);
is($waiter->result, 't', 'unwanted events end a wait when they take a quarter of max_events');
$worker->query('COMMIT');
await($node, 'SELECT min(acked_seq) = 25 FROM consumers');
is(publish_unwanted('s', 100), 100, 'events that were passed hold up no publisher');

ask($node, "SELECT create_stream('brief', retention_seconds => 2), create_consumer('brief', 'busy', ops => '{INSERT}')");
$worker->query("BEGIN; SELECT consume('brief', 'busy')");
fall_asleep("'brief', 'busy'");
publish_unwanted('brief', 1);
is($waiter->result, 't', 'they end it after a quarter of retention_seconds');
is($worker->query("SELECT count(*) FROM consume('brief', 'busy'); COMMIT"), 0, 'which is before they are lost');
ask($node, "SELECT drop_stream('brief')");

ask($node, "SELECT create_stream(s), create_consumer(s, 'crew', partitions => 2), create_consumer(s, 'picky', headers => '{\"w\": 1}') FROM unnest('{t,u}'::text[]) s");
$worker->start("SELECT wait_for('t', 'crew', 100)");
$worker->await_blocked('Extension');
fall_asleep("ARRAY['t', 'u'], ARRAY['crew', 'picky']");
ask($node, q{SELECT publish('u', '1', headers => '{"w": 1}')});
is($waiter->result, 't', 'a waiter on several consumers does not queue behind those of the first');
fall_asleep("'t', ARRAY['picky', 'crew']");
publish_unwanted('t', 1);
is($waiter->result . $worker->result, 'tt', 'work for any of the consumers ends the wait');

# The filter is long enough to be stored out of line, and has what could confuse the settings' syntax.
my $headers = q{jsonb_build_object('filter= ''x', U&'caf\00e9 paused=1', 'pad', (SELECT string_agg(md5(i::text), '') FROM generate_series(1, 230) i))};
ask(
	$node, qq{
	CREATE TABLE U&"t\\00e9" (id int PRIMARY KEY);
	SELECT create_stream('d', on_full => 'reject'), capture_table(U&'"t\\00e9"', 'd');
	SELECT create_consumer('d', 'long', headers => $headers), create_consumer('d', 'rows', tables => ARRAY[U&'"t\\00e9"'], ops => '{DELETE}')});
ask($node, "CREATE DATABASE latin ENCODING 'LATIN1' TEMPLATE template0");
dump_and_restore($node, 'latin');
dump_and_restore($node, 'bare', dump => ['--schema-only']);
for my $database (qw(postgres latin bare))
{
	ask($node, qq{INSERT INTO U&"t\\00e9" VALUES (1); DELETE FROM U&"t\\00e9"; SELECT publish('d', '7', headers => $headers)}, $database);
	is(ask($node, "SELECT payload FROM consume('d', 'long'); SELECT payload->>'op' FROM consume('d', 'rows')", $database),
		"7\nDELETE", "$database has the filters");
}

my $restore = "CREATE POLICY p ON streams.d FOR SELECT TO CURRENT_USER USING (stream_ring_internal.consumer('filter=%s', NULL, NULL))";
my %refused = ('{"ops":["UPSERT"]}' => '22023', '{"ops":[]}' => 'XX001', '{"tables":["t"]}' => 'XX001', '{"keys":["k"]}' => 'XX001',
	'{"headers":1}' => 'XX001', '[]' => 'XX001', '{' => '22P02', '{"headers":{"a":"' . 'x' x 8192 . '"}}' => '54000');
is(sqlstate($node, sprintf $restore, $_), $refused{$_}, 'a restore refuses ' . substr $_, 0, 20) for sort keys %refused;

done_testing();
