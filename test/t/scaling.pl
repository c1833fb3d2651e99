# docs/scaling.md on real servers: a router, two shards, and a standby of the first.
# citus.pl runs the part about Citus.

use strict;
use warnings;

use List::Util qw(sum);
use PostgreSQL::Test::Utils;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my @shards = (
	new_node('shard0', allows_streaming => 1, conf => 'log_statement = mod'),
	new_node('shard1', conf => 'log_statement = mod'));
my $router = new_node('router', extension => 0, conf => "shared_preload_libraries = ''");
my $standby = new_standby($shards[0], 'standby', conf => 'max_standby_streaming_delay = -1');
my $page = StreamRing::Manual->new('docs/scaling.md');

for my $block ($page->sql_blocks)
{
	$block->{body} =~ s/host 'shard(\d)'/sprintf "host '%s', port '%d'", $shards[$1]->host, $shards[$1]->port/ge;
	die "$block->{where} names a host that this test does not have" if $block->{body} =~ /host '[^\/]/;
}

sub on_shards
{
	my ($sql) = @_;
	return map { $_->safe_psql('postgres', $sql) } @shards;
}

# How many events with this tag each shard has.
sub tagged
{
	my ($tag) = @_;
	return [ on_shards("SELECT count(*) FROM streams.orders WHERE payload->>'tag' = '$tag'") ];
}

# Runs each block on the servers that it names.
sub run_blocks
{
	my (@blocks) = @_;
	my %nodes = (primary => $shards[0], standby => $standby, router => $router, map { $_->name => $_ } @shards);
	for my $block (@blocks)
	{
		$shards[0]->wait_for_catchup($standby) if $block->{on} eq 'standby';
		StreamRing::Manual::run(session($nodes{$_}), $block) for split ' ', $block->{on};
	}
	return;
}

run_blocks(grep { !$_->{name} && $_->{on} !~ /coordinator/ } $page->sql_blocks);

note 'standbys';

$shards[0]->safe_psql('postgres', 'CREATE TABLE churn AS SELECT generate_series(1, 1000) AS n');
$shards[0]->wait_for_catchup($standby);

my $reader = session($standby);
$reader->start(q{SELECT stream_ring.wait('prices', 1, 600); SELECT seq FROM stream_ring.read('prices', 1)});
$reader->await_blocked('Extension');
$shards[0]->safe_psql(
	'postgres', q{
	UPDATE churn SET n = n + 1;
	VACUUM churn;
	SELECT stream_ring.create_stream('hints', durable => false);
	SELECT stream_ring.create_consumer('prices', 'remote');
	SELECT stream_ring.create_consumer('prices', 'team', partitions => 2);
	SELECT stream_ring.ack('prices', 'remote', 1);
	SELECT stream_ring.publish('prices', '{}');
});
is($reader->result, "t\n2", "the primary's commit wakes a standby's reader, who holds up no replay");
is( $reader->query(q{SELECT r.seq FROM stream_ring.consumers c, stream_ring.read(c.stream, c.acked_seq) r
		WHERE c.consumer = 'remote'}),
	2, "it can read from a consumer's position");
is( $reader->query(q{SELECT stream_ring.last_seq('prices'), stream_ring.wait_any('{prices}', '{1}'),
		(SELECT events FROM stream_ring.read_batch('prices')), (SELECT count(*) FROM streams.prices)}),
	'2|t|2|2', 'the other reads work');
is($reader->sqlstate("SELECT stream_ring.$_"), '25006', "$_ fails on a standby")
  for q{publish('prices', '{}')}, q{ack('prices', 'remote', 2)}, q{claim('prices', 'team')};
is($reader->sqlstate(q{SELECT stream_ring.read('hints')}), '55000', 'so does reading a memory-only stream');

$reader->query('SELECT pg_wal_replay_pause()');
$standby->poll_query_until('postgres', q{SELECT pg_get_wal_replay_pause_state() = 'paused'})
  or die 'replay never paused';
$shards[0]->safe_psql('postgres', q{SELECT stream_ring.publish('prices', '{}')});
is($reader->sqlstate(q{SELECT stream_ring.read('prices', 3)}), 'SR002', 'a lagging standby refuses a later position');
like($reader->stderr, qr/lagging/, 'and says why');
is($reader->sqlstate(q{SELECT stream_ring.wait('prices', 3, 0.01)}), 'SR002', 'as does a wait that times out');
$reader->start(q{SELECT stream_ring.wait('prices', 3, 600)});
$reader->await_blocked('Extension');
$standby->safe_psql('postgres', 'SELECT pg_wal_replay_resume()');
$shards[0]->safe_psql('postgres', q{SELECT stream_ring.publish('prices', '{}')});
is($reader->result, 't', 'a longer wait outlasts the lag');
$standby->stop;

note 'routing';

my @counts = on_shards('SELECT count(*) FROM streams.orders');
is(sum(@counts), 1000, 'every event reaches a shard');
is_deeply([ on_shards('SELECT min(seq), max(seq) FROM streams.orders') ],
	[ map { "1|$_" } @counts ], 'each shard has some, numbered from 1');
is(sum(on_shards('SELECT count(DISTINCT key) FROM streams.orders')), 10, 'a key has one shard');
is_deeply(
	[ map { scalar(() = slurp_file($_->logfile) =~ /execute \w+: INSERT INTO streams\.orders/g) } @shards ],
	[ map { $_ / 100 } @counts ], 'inserts travel 100 rows at a time');

my @keys = on_shards('SELECT min(key) FROM streams.orders');
my $client = session($router);

# One event for each shard given.
sub insert
{
	my ($tag, @to) = @_;
	return 'INSERT INTO orders VALUES ' . join(', ', map { qq{('$keys[$_]', '{"tag": "$tag"}')} } @to) . ';';
}

$client->query(q{INSERT INTO orders VALUES (NULL, '{"tag": "keyless"}')});
is_deeply(tagged('keyless'), [ 1, 0 ], 'an event with no key goes to the first shard');
$client->query('BEGIN;' . insert('undone', 0, 1) . 'ROLLBACK');
is_deeply(tagged('undone'), [ 0, 0 ], 'a rollback publishes nowhere');

# Writers that take turns on a row of the router's.
$client->query('CREATE TABLE counter AS SELECT 1000 AS n');
my @writers = map { session($router) } 1 .. 3;
$_->start(q{WITH turn AS (UPDATE counter SET n = n + 1 RETURNING n)
	INSERT INTO orders SELECT 'customer ' || c, json_build_object('n', n) FROM turn, generate_series(0, 9) c;} x 10)
  for @writers;
$_->result for @writers;
is_deeply(
	[   on_shards(q{SELECT bool_and(n > previous), max(n) FROM (
			SELECT (payload->>'n')::int AS n, lag((payload->>'n')::int) OVER (PARTITION BY key ORDER BY seq) AS previous
			FROM streams.orders) e}) ],
	[ 't|1030', 't|1030' ], 'order holds per key, with concurrent writers');

note 'a shard stops';

$client->query(insert('before', 0, 1));
$shards[1]->stop('immediate');
like($client->sqlstate(insert('both', 0, 1)), qr/^08/, 'a transaction that needs a stopped shard fails');
is($client->sqlstate(insert('during', 0)), '00000', 'one that does not goes on');
$shards[1]->start;
$client->query(insert('after', 0, 1));
is_deeply(
	[ map { tagged($_) } qw(before both during after) ],
	[ [ 1, 1 ], [ 0, 0 ], [ 1, 0 ], [ 1, 1 ] ],
	'the router reconnects, and the shards hold just what committed');

$shards[1]->safe_psql('postgres',
	q{SELECT stream_ring.alter_stream('orders', max_events => count(*)) FROM streams.orders});
is($client->sqlstate(insert('full', 0, 1)), 'SR003', "a full shard's error reaches the publisher");
is_deeply(tagged('full'), [ 0, 0 ], 'and nothing is published');
$shards[1]->safe_psql('postgres', q{SELECT stream_ring.alter_stream('orders', reset => '{max_events}')});

note 'a commit fails halfway';

run_blocks(grep { $_->{name} } $page->sql_blocks);

# The router chooses which shard commits first, so cut off each in turn.
my @published;
for my $victim (0, 1)
{
	my $tag = "cut $victim";
	my $transaction = qq{BEGIN; UPDATE counter SET n = 0;
		INSERT INTO orders SELECT key, '{"tag": "$tag"}', '$tag ' || n
		FROM unnest(ARRAY['$keys[0]', '$keys[1]']) key, generate_series(1, 150) n;};

	$client->query("UPDATE counter SET n = 1; $transaction");
	$shards[$victim]->safe_psql('postgres',
		q{SELECT pg_terminate_backend(pid, 600000) FROM pg_stat_activity WHERE usename = 'router'});
	isnt($client->sqlstate('COMMIT'), '00000', "COMMIT fails without shard$victim");
	is($client->query('TABLE counter'), 1, "the router's own write is undone");
	push @published, sum(@{ tagged($tag) });

	$client->query("$transaction COMMIT");
	is_deeply(tagged($tag), [ 150, 150 ], 'a retry with ids leaves each event once');
}
is_deeply([ sort @published ], [ 0, 150 ], 'a failed COMMIT can leave one shard with all of its events');

done_testing();
