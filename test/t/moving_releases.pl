# A stream moves from an earlier release to this one.  A move that cannot work is
# refused while the old stream is still open, and the error says which side to update.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => "releases are built from git's history, which is not here" unless released_install('1.1.0');

my %nodes = (
	first => ledger_node('first', install_path => released_install('1.0.0')),
	earlier => ledger_node('earlier', install_path => released_install('1.1.0')),
	current => ledger_node('current'));
my ($first, $earlier, $current) = @nodes{qw(first earlier current)};
for my $node ($earlier, $current)
{
	ask($node, 'CREATE EXTENSION dblink');
	ask($node, sprintf "CREATE SERVER $_ FOREIGN DATA WRAPPER dblink_fdw OPTIONS (host '%s', port '%s', dbname 'postgres');
		CREATE USER MAPPING FOR CURRENT_USER SERVER $_", $nodes{$_}->host, $nodes{$_}->port)
	  for keys %nodes;
	ask($node, "SELECT create_stream('orders', dedupe_ids => 10), create_stream('jobs'), create_stream('dead'),
		create_stream('changes', compression => 'none')");
}
ask(
	$earlier, q{
	SELECT create_consumer('orders', 'billing'), create_consumer('jobs', 'workers', partitions => 1, max_attempts => 2, dead_letter => 'dead');
	SELECT publish('orders', to_json(i), i, i) FROM generate_series(1, 10) i;
	SELECT ack('orders', 'billing', 4), declare_stage('orders', 'kafka', 1000);
	SELECT publish('jobs', to_json(k), k, headers => '{"tenant": 7}') FROM unnest('{dead,held,leased,free}'::text[]) k;
	SELECT nack('jobs', 'workers', lease, 0, 'no good', seq) FROM claim('jobs', 'workers', 1);
	SELECT nack('jobs', 'workers', lease, 0, 'no good', seq) FROM claim('jobs', 'workers', 1);
	SELECT nack('jobs', 'workers', lease, 3600, 'the target is down', seq) FROM claim('jobs', 'workers', 1);
	CREATE TABLE items (id integer PRIMARY KEY);
	SELECT capture_table('items', 'changes'); INSERT INTO items VALUES (1); TRUNCATE items});
my $lease = ask($earlier, "SELECT lease FROM claim('jobs', 'workers', 1, 3600)");

ask($current, 'SELECT start_following(stream) FROM streams');
ask($first, "SELECT create_stream('orders')");
like(error_of($current, "SELECT $_('orders', 'first')"), qr/^55000 .*other server.* 1[.]0[.]0.*Update stream_ring on the other server/s,
	"$_ from 1.0.0 names the server to update")
  for qw(follow take_over);

is(ask($current, "SELECT follow('orders', 'earlier')"), 10, 'a stream of 1.1.0 can be followed');
ask($earlier, "SELECT publish('orders', '11')");
ask($current, "SELECT take_over(stream, 'earlier') FROM streams");
is(sqlstate($earlier, "SELECT publish('orders', '12')"), '55000', 'and taken over');
my @state = map { [ grep { /^\w+[|](orders|jobs|dead|changes)[|]/ && !/^(settings|capture|leased)/ } @{ inventory($_) } ] } $current, $earlier;
same_inventory(@state, 'with its events, numbers and consumers');
ask($current, "SELECT ack_lease('jobs', 'workers', $lease)");
is(ask($current, "SELECT retry_now('jobs', 'workers'), redrive('jobs', 'workers')"), '1|1', 'its lease, held event and dead letter are good');
is( ask($current, "SELECT publish('orders', '0', dedupe_id => i) FROM unnest('{10,12}'::integer[]) i;
		SELECT count(*) FROM consume('orders', 'billing')"),
	8, 'and so are its position and dedupe ids');

# The manual's steps, which begin with a copy of the schema.
ask($_, 'CREATE DATABASE shop') for $earlier, $current;
ask(
	$earlier, q{
	CREATE EXTENSION stream_ring; CREATE EXTENSION dblink;
	CREATE TABLE items (id integer PRIMARY KEY); CREATE TABLE seen (op text);
	CREATE FUNCTION note(events stream_ring.event[]) RETURNS void LANGUAGE sql
		AS $$INSERT INTO public.seen SELECT payload->>'op' FROM unnest(events)$$;
	SELECT create_stream('changes'), capture_table('items', 'changes');
	SELECT create_consumer('changes', 'notes', handler => 'note'), create_consumer('changes', 'workers', partitions => 4);
	INSERT INTO items VALUES (1); TRUNCATE items; INSERT INTO items VALUES (2)}, 'shop');
$earlier->poll_query_until('shop', "SELECT lag_events = 0 FROM delivery_age WHERE consumer = 'notes'") or die 'the handler did not run';
my ($schema) = run_command([ 'pg_dump', '--schema-only', $earlier->connstr('shop') ]);
ask($current, $schema, 'shop');
ask($current, "SELECT start_following('changes')", 'shop');
ask($current, sprintf(q{SELECT take_over('changes', $$%s$$); INSERT INTO items VALUES (3)}, $earlier->connstr('shop')), 'shop');
$current->poll_query_until('shop', "SELECT lag_events = 0 FROM delivery_age WHERE consumer = 'notes'");
is(ask($current, 'TABLE seen', 'shop'), 'INSERT', 'after a move with the schema of 1.1.0, capture and a handler go on where they were');
is( join(' ',
		map { ask($current, "SELECT string_agg(payload->>'op', ','), ack_lease('changes', 'workers', max(lease)) FROM claim('changes', 'workers')", 'shop') }
		  1 .. 2),
	'INSERT| TRUNCATE|', 'and a captured TRUNCATE still keeps its place among the workers');

ask($_, "SELECT create_stream('back')") for $earlier, $current;
ask($earlier, "SELECT start_following('back')");
like(error_of($earlier, "SELECT $_('back', 'current')"), qr/^55000 .*earlier release.*Update stream_ring on the server that follows/s,
	"$_ by 1.1.0 names the server to update")
  for qw(follow take_over);
is(sqlstate($current, "SELECT publish('back', '1')"), '00000', 'and leaves the stream open');

ask($_, "SELECT create_stream('late')") for $earlier, $current;
ask($current, "SELECT start_following('late')");
$earlier->stop;
use_install($earlier, undef);
$earlier->start;
like(error_of($current, "SELECT $_('late', 'earlier')"), qr/^55000 [^\n]*other server.*ALTER EXTENSION stream_ring UPDATE/s,
	"$_ says so if the other server has yet to run its update")
  for qw(follow take_over);
ask($earlier, "SELECT publish('late', '1'); ALTER EXTENSION stream_ring UPDATE");
is(ask($current, "SELECT take_over('late', 'earlier')") . ask($earlier, "SELECT take_over('back', 'current')"),
	'11', 'after the update, both moves go on');

done_testing();
