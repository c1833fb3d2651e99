# Anti-wraparound vacuum passes streams, which then need none of their old
# transaction ids.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => [ 'autovacuum_naptime = 1', 'vacuum_freeze_min_age = 0', 'vacuum_freeze_table_age = 0' ]);
ask(
	$node, q{
	SELECT create_stream('orders'), create_stream('ids', dedupe_ids => 10), create_stream('unused'),
		create_stream('ticks', durable => false, max_bytes => 65536);
	ALTER DATABASE template0 ALLOW_CONNECTIONS true});

# Moves the next transaction id into a segment of the commit log.
sub jump_to_segment
{
	my ($segment, $epoch, $libraries, $offset) = @_;
	my $oldest = ask($node, 'SELECT datfrozenxid FROM pg_database ORDER BY age(datfrozenxid) DESC LIMIT 1');
	$node->stop;
	$node->append_conf('postgresql.conf', "shared_preload_libraries = '$libraries'");
	append_to_file(sprintf('%s/pg_xact/%04X', $node->data_dir, $segment), "\0" x 262_144);
	system_or_bail('pg_resetwal', '-x', $segment * 2**20 + ($offset // 0), '-u', $oldest, '-e', $epoch, $node->data_dir);
	$node->start;
	return;
}

# Three steps take the ids all the way round.
my $round = 0;
for my $step ([ 1500, 0, 'stream_ring' ], [ 3000, 0, '' ], [ 400, 1, 'stream_ring' ])
{
	$round++;
	ask($node, "SELECT post('orders', 10), publish('ticks', '1'), publish('ids', '1', dedupe_id => 'kept $round')");
	fail_in_commit($node, "SELECT post('orders', 5), publish('ids', '0', dedupe_id => 'failed $round')");

	jump_to_segment(@{$step});
	await($node, 'SELECT max(age(datfrozenxid)) < 1000 FROM pg_database');
	my $segment = sprintf '%04X', $step->[0];
	await($node, "SELECT array_agg(name) = '{$segment}' FROM pg_ls_dir('pg_xact') name") if $round < 3;
	$node->append_conf('postgresql.conf', "shared_preload_libraries = 'stream_ring'");
	ask($node, 'INSERT INTO write_skew VALUES (0)');
	crash_and_restart($node);

	is(discrepancies($node, 'orders'), '', "step $round: committed events stay, and aborted ones stay away");
	is( ask($node,
			"SELECT last_seq('ids') AS last \\gset
			SELECT publish('ids', to_json(id), dedupe_id => id || ' $round') FROM unnest('{kept,failed}'::text[]) id;
			SELECT payload FROM read('ids', :last)"),
		'"failed"', "step $round: so do dedupe ids");
}
is(ask($node, "SELECT post('orders'); SELECT count(*) FROM streams.orders"), 31, 'events of both epochs are visible');

# A cursor opens before the batches of a large transaction are settled.
$node->append_conf('postgresql.conf', "autovacuum = off\nstream_ring.sample_seconds = 3600");
jump_to_segment(401, 1, 'stream_ring', 2**20 - 100);
ask(
	$node, q{
	SELECT create_stream('large', payload_type => 'text');
	SELECT publish_batch('large', array_fill(repeat('x', 10000), '{100}'))});
ask($node, 'SELECT pg_current_xact_id();' x 100);
my $cursor = session($node);
$cursor->query('BEGIN; DECLARE events CURSOR FOR SELECT seq FROM streams.large; FETCH events');
ask($node, 'VACUUM FREEZE', $_) for qw(postgres template0 template1);
ok(!-e $node->data_dir . '/pg_xact/0191', 'the commit log forgets that transaction');

# A backend remembers the last transaction that it asked about.
ask($node, 'INSERT INTO write_skew VALUES (0)');
$cursor->query('TABLE write_skew');
is($cursor->query('FETCH ALL events'), join("\n", 2 .. 100), 'and the cursor still gets its events');
is($cursor->stderr, '', 'with no warning of a loss');

done_testing();
