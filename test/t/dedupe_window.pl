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

done_testing();
