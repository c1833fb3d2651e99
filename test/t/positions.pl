# Positions that are worked out for a reader pass over no event in silence, and
# a standby reports no loss that did not happen.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', allows_streaming => 1, conf => "search_path = 'public, stream_ring'");
my ($admin, $reader) = map { session($node) } 1 .. 2;

sub publish
{
	my ($stream, $count, $key) = @_;
	$admin->query(sprintf "SELECT publish('%s', '1', '%s');" x $count, ($stream, $key // 'x') x $count);
	return;
}

# What snapshot_seq says in a snapshot that was taken before the work was done.
sub seq_before
{
	my ($stream, $work) = @_;
	$reader->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
	$work->();
	my $state = $reader->sqlstate("SELECT snapshot_seq('$stream')");
	my $answer = $state eq '00000' ? $reader->stdout =~ s/\s//gr : $state;
	$reader->query('ROLLBACK');
	return $answer;
}

$admin->query("SELECT create_stream('full', max_events => 2, on_full => 'drop_newest')");
publish('full', 2);
is(seq_before('full', sub { publish('full', 1) }), '40001', 'snapshot_seq does not pass a later event that was dropped');
is(seq_before('full', sub { }), 3, 'it passes one that was dropped before the snapshot');

$admin->query("SELECT create_stream('gone')");
publish('gone', 2);
is(seq_before('gone', sub { publish('gone', 1) }), 2, 'it stops before a later event');
is(seq_before('gone', sub { publish('gone', 1); $admin->query("SELECT trim_stream('gone', 4)") }),
	'40001', 'it does not pass a later event that has left the stream');
is(seq_before('gone', sub { }), 4, 'it passes those that left before the snapshot');

# Events 1 and 2 are unwanted, 3 is wanted but dropped, and 4 is wanted.
$admin->query("SELECT create_stream('keyed', max_events => 2, on_full => 'drop_newest')");
publish('keyed', 2);
publish('keyed', 1, 'mine');
$admin->query("SELECT alter_stream('keyed', max_events => 10)");
publish('keyed', 1, 'mine');
is($reader->query("SELECT seq, missed FROM read('keyed', keys => '{mine}', on_gap => 'skip')"),
	'4|1', 'a filtered read from the oldest event reports a gap before its first match');
is($reader->sqlstate("SELECT read('keyed', keys => '{mine}')"), 'SR001', 'as an error, by default');
is($reader->sqlstate("SELECT read('keyed', 0, keys => '{mine}')"), 'SR001', 'and the connection does not take the gap for quiet');

# A shrink moves the pages under a poll, which must then look at the stream anew.
$admin->query("SELECT create_stream('moved', max_bytes => 1000000, compression => 'none');"
	  . "SELECT publish('moved', to_json(repeat('x', 1000))) FROM generate_series(1, 900)");
$node->restart;
($admin, $reader) = map { session($node) } 1 .. 2;
$reader->query("BEGIN; DECLARE poll CURSOR FOR SELECT seq FROM streams.moved WHERE seq > 890 AND key = 'mine' ORDER BY seq");
$admin->query("SELECT alter_stream('moved', max_bytes => 200000); VACUUM streams.moved");
publish('moved', 2);
is($reader->sqlstate('FETCH ALL poll'), '00000', 'a poll does not take the events after its end for lost');
$reader->query('ROLLBACK');

$admin->query("SELECT create_stream('grown', max_events => 2)");
publish('grown', 2);
my $standby = new_standby($node, 'standby');
my $remote = session($standby);
my $poll = "SELECT count(*), sum(missed) FROM stream_ring.read('grown', 2, on_gap => 'skip')";

# With everything cached, nothing makes the backend look for invalidations.
$remote->query("BEGIN; $poll; $poll");
$admin->query("SELECT alter_stream('grown', max_events => 100)");
publish('grown', 5);
$node->wait_for_catchup($standby);
is($remote->query($poll),
	'5|0', 'an open transaction on a standby goes by a bound that was raised meanwhile');

done_testing();
