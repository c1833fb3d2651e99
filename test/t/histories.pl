# A position from another history is an error: from a stream that had the same
# name, or from another copy of the same server.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', allows_streaming => 1);
my $five = "'[1, 2, 3, 4, 5]'";

sub refuses
{
	my ($server, $stream, $seq, $name, $database) = @_;
	my $session = session($server, dbname => $database);
	my @calls = ("read('$stream', $seq)", "read('$stream', $seq, on_gap => 'skip')", "read_batch('$stream', $seq)", "wait('$stream', $seq, 0)");
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is(join(' ', map { $session->sqlstate("SELECT * FROM $_") } @calls), 'SR002 SR002 SR002 SR002', $name);
}

my %ways = (
	function => sub { ask($node, "SELECT drop_stream('$_[0]')") },
	command => sub { ask($node, "DROP TABLE streams.$_[0]") },
	owner => sub { ask($node, "CREATE ROLE leaver; ALTER TABLE streams.$_[0] OWNER TO leaver; DROP OWNED BY leaver; DROP ROLE leaver") },
	twice => sub { ask($node, "SELECT drop_stream('$_[0]'); SELECT create_stream('$_[0]'); SELECT drop_stream('$_[0]')") },
	crash => sub { ask($node, "SELECT drop_stream('$_[0]')"); crash_and_restart($node) },
	unopened => sub { $node->restart; ask($node, "DROP TABLE streams.$_[0]") });
for my $durable (qw(true false))
{
	for my $way (sort keys %ways)
	{
		my $stream = "${way}_$durable";
		is(ask($node, "SELECT create_stream('$stream', durable => $durable, max_bytes => 1000000); SELECT publish_batch('$stream', $five) \\gset\nSELECT min(seq) FROM read('$stream')"),
			1, "$stream: a name that was never used starts at 1");
		$ways{$way}->($stream);
		ask($node, "SELECT create_stream('$stream', durable => $durable, max_bytes => 1000000)");
		refuses($node, $stream, 3, "$stream: a position in the dropped stream is refused");
		ask($node, "SELECT publish_batch('$stream', $five)") for 1, 2;
		refuses($node, $stream, $_, "$stream: position $_ is refused once the new stream has events") for 3, 5;
		is(ask($node, "SELECT count(*), sum(missed), min(seq) > 5 FROM read('$stream', 0)"), '10|0|t', "$stream: from 0, a reader gets all and misses none");
	}
}

ask($node, "SELECT create_stream('s'); SELECT publish_batch('s', $five)");
ask($node, "BEGIN; SELECT drop_stream('s'); SELECT create_stream('s'); ROLLBACK");
is(ask($node, "SELECT publish('s', '6'); SELECT string_agg(seq::text, ' ') FROM read('s', 3)"), '4 5 6', 'a drop that is rolled back changes no number');

my $start = ask($node, "BEGIN; SELECT drop_stream('s'); SELECT create_stream('s'), create_consumer('s', 'c'); COMMIT; SELECT last_seq('s')");
ask($node, "SELECT publish_batch('s', $five)");
refuses($node, 's', 3, 'a stream dropped and created in one transaction refuses old positions');
is(ask($node, "SELECT count(*), sum(missed) FROM read('s', $start)"), '5|0', 'last_seq of the new, empty stream is a good position');
is(sqlstate($node, "SELECT seek('s', 'c', 3)"), 'SR002', 'seek refuses an old one');
is(ask($node, "SELECT lag_events, lost_events FROM delivery_age WHERE stream = 's' AND consumer = 'c'"), '5|0', 'a consumer counts only the new events');
is(ask($node, "SELECT published_events, evicted_by_age + evicted_by_size + trimmed_events FROM streams WHERE stream = 's'"), '5|0', 'and so do the views');

ask($node, "SELECT create_stream('gone'); SELECT publish_batch('gone', $five); SELECT drop_stream('gone')");
dump_and_restore($node, 'restored');
refuses($node, 's', 3, 'a restored stream still refuses them', 'restored');
ask($node, "SELECT create_stream('gone'); SELECT publish_batch('gone', $five)", 'restored');
refuses($node, 'gone', 3, 'as does one that was dropped before the dump and is created after it', 'restored');

# Two copies of one stopped server are promoted onto the same timeline.
ask($node, "SELECT create_stream('copied'), create_stream('copied_memory', durable => false, max_bytes => 1000000); SELECT publish('copied', '0'), publish('copied_memory', '0')");
$node->stop;
$node->backup_fs_cold('stopped');
my @copies = map { PostgreSQL::Test::Cluster->new($_) } qw(left right);
for my $copy (@copies)
{
	$copy->init_from_backup($node, 'stopped');
	$copy->set_standby_mode;
	$copy->start;
	$copy->promote;
}
is(ask($copies[0], 'SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)'),
	ask($copies[1], 'SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)'), 'the copies have one timeline');
for my $stream (qw(copied copied_memory))
{
	my @seqs = map { ask($_, "SELECT publish_batch('$stream', $five) \\gset\nSELECT last_seq('$stream')") } @copies;
	isnt($seqs[0], $seqs[1], "$stream: they give different events different numbers");
	cmp_ok($_, '<', 2**53, "$stream: which JavaScript can hold") for @seqs;
	refuses($copies[$_], $stream, $seqs[ 1 - $_ ], "$stream: each refuses the other's position") for 0, 1;
}
is(ask($_, "SELECT count(*), sum(missed) FROM read('copied', 1)"), '5|0', 'and accepts the one that they share') for @copies;

done_testing();
