# A window of dedupe ids takes its size late: when the stream is next used.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 3600', 'autovacuum = off' ]);

$node->safe_psql('postgres', <<'SQL');
SELECT create_stream('memory', durable => false, max_bytes => 65536, dedupe_ids => 10);
SELECT create_stream('unused', dedupe_ids => 10);
SQL
$node->append_conf('postgresql.conf', "shared_preload_libraries = ''");
$node->restart;
for my $command ('VACUUM', 'VACUUM FULL')
{
	is(sqlstate($node, "$command streams.$_"), '00000', "$command of stream $_ needs no memory pool") for qw(memory unused);
}

$node->append_conf('postgresql.conf', "shared_preload_libraries = 'stream_ring'");
$node->restart;
is( $node->safe_psql('postgres', "SELECT publish('$_', '1', dedupe_id => 'a'); SELECT publish('$_', '1', dedupe_id => 'a'); SELECT count(*) FROM streams.$_") =~ s/\s//gr,
	1, "stream $_ has its window afterwards")
  for qw(memory unused);

# Halving ends at a batch that is too large by one event, which is less than its summaries take.
my ($fits, $too_many, $forgotten) = (1500, 6000, 0);
while ($too_many - $fits > 1)
{
	my $count = int(($fits + $too_many) / 2);
	$node->safe_psql(
		'postgres', q{
		DROP TABLE IF EXISTS streams.edge;
		SELECT stream_ring.create_stream('edge', max_bytes => '128kB', on_full => 'reject', dedupe_ids => 10);
		SELECT stream_ring.publish('edge', '1', dedupe_id => 'kept')});
	my (undef, undef, $error) = $node->psql(
		'postgres', qq{
		SELECT stream_ring.publish_batch('edge', array_agg(to_json(md5(i::text) || repeat('x', 20))),
			keys => array_agg(i / 10), dedupe_ids => array_agg(i))
		FROM generate_series(1, $count) i});
	if ($error eq '') { $fits = $count; next; }
	$too_many = $count;
	$forgotten += $node->safe_psql('postgres', q{SELECT stream_ring.publish_batch('edge', '[1]', dedupe_ids => '{kept}')});
}
ok($fits > 1500 && $too_many < 6000, "the stream has room for $fits of those events");
is($forgotten, 0, 'a batch that is rejected by a hair pushes out no committed id');

done_testing();
