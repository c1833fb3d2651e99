# However the server stops under load, streams hold exactly the committed events.
# A standby replays it all, and compares each page with the primary's.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $node = ledger_node('main', allows_streaming => 1, conf => [ 'wal_consistency_checking = all', 'wal_keep_size = 1GB' ]);
ask($node, "SELECT create_stream('whole'), create_stream('ring', max_bytes => 200000)");
my $standby = new_standby($node, 'standby');

my %stops = (
	'restart' => sub { $node->restart },
	'immediate stop' => sub { crash_and_restart($node) },
	'SIGKILL' => sub {
		kill_and_recover($node, ask($node, "SELECT min(pid) FROM pg_stat_activity WHERE application_name = 'pgbench'"));
	});
my $events = 'SELECT count(*), md5(string_agg(w::text, chr(10) ORDER BY seq)) FROM streams.whole w';
local $ENV{PGAPPNAME} = 'pgbench';

for my $synchronous (qw(on off))
{
	ask($node, "ALTER DATABASE postgres SET synchronous_commit = $synchronous");
	for my $how (sort keys %stops)
	{
		my $writers = start_writers($node, 'whole', 'ring');
		local $ENV{PGAPPNAME} = 'test';
		await_writes($node, 600);
		ask($node, 'CHECKPOINT');
		await_writes($node, 600);
		my ($position, $seen) = split /\n/,
		  ask($node, "SELECT last_seq('whole') AS last \\gset\nSELECT :last; $events WHERE seq <= :last");
		$stops{$how}->();
		$writers->finish;

		my $name = "$how, synchronous_commit $synchronous";
		is(discrepancies($node, 'whole'), '', "$name: exactly the committed events");
		is(discrepancies($node, 'ring', evicts => 1), '', "$name: a full stream has the newest of them");
		is(ask($node, "$events WHERE seq <= $position"), $seen, "$name: what a reader saw is unchanged");
	}
}
is(ask($node, "SELECT published_bytes > 2 * max_bytes AND fill_ratio > 0.5 FROM streams JOIN depth USING (stream) WHERE stream = 'ring'"),
	't', 'the small stream wrapped around');

ask($node, "SET synchronous_commit = on; SELECT post('whole'), post('ring'); CHECKPOINT");
$standby->restart;
catch_up($node, $standby);
same_inventory(inventory($standby), inventory($node), 'the standby has the same events');
is(discrepancies($standby, 'whole'), '', 'and agrees with its own rows');

# Checksums are verified only as pages are read from disk.
$_->stop for $standby, $node;
command_ok([ 'pg_checksums', '--check', $_->data_dir ], $_->name . ': every page has a valid checksum') for $node, $standby;

done_testing();
