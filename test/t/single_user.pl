# The extension can be created in single-user mode, where objects get lower OIDs
# than a running server gives.

use strict;
use warnings;

use IPC::Run;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => ["search_path = 'public, stream_ring'"], start => 0);
my $commands = <<'END';
CREATE EXTENSION stream_ring
SELECT create_stream('orders', max_bytes => '1MB', retention_seconds => '1 hour')
SELECT publish_batch('orders', '[1, 2, 3]')
END
IPC::Run::run([ 'postgres', '--single', '-D', $node->data_dir, 'postgres' ], '<', \$commands, '>', \my $output, '2>', \my $errors);
unlike($errors, qr/ERROR|FATAL/, 'a stream is created and published to');

$node->start;
is($node->safe_psql('postgres', "SELECT oid < 16384 FROM pg_am WHERE amname = 'stream_ring'"), 't', 'with such OIDs');
is($node->safe_psql('postgres', "SELECT trim_stream('orders', 2); SELECT payload FROM streams.orders"), "\n3", 'a server reads it');
is(sqlstate($node, 'SELECT FROM streams.orders WHERE seq > 1 ORDER BY seq'), 'SR001', 'and reports its gaps');

done_testing();
