# What an open transaction does to commands, snapshots and dumps beside it.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my ($db, $first, $other) = map { session($node) } 1 .. 3;

# The SQLSTATE of a command that has had to wait for an open one.
sub beside
{
	my ($open, $command) = @_;
	$first->query("BEGIN; $open");
	$other->start($command);
	$other->await_blocked('Lock');
	$first->query('COMMIT');
	return $other->finish;
}

note 'a stream\'s catalog row';
$db->query("CREATE ROLE reader; SELECT create_stream('s')");
my $grant = 'GRANT SELECT ON streams.s TO reader';
my $can_read = "SELECT has_table_privilege('reader', 'streams.s', 'SELECT')";
for my $command (
	"SELECT trim_stream('s', last_seq('s'))", "SELECT alter_stream('s', max_events => 77)",
	"SELECT reset_stream('s')", 'TRUNCATE streams.s', 'ALTER TABLE streams.s SET (moved = false)')
{
	$db->query("SELECT publish('s', '1'); REVOKE ALL ON streams.s FROM reader");
	is(beside($grant, $command) . $db->query($can_read), '00000t', "$command waits for a GRANT, and keeps it");
	$db->query("SELECT publish('s', '1')");
	is(beside($command, 'REVOKE ALL ON ALL TABLES IN SCHEMA streams FROM reader') . $db->query($can_read), '00000f', 'and a REVOKE waits for it');
}
is(beside("SELECT alter_stream('s', max_events => 78)", $grant) . $db->query("SELECT reloptions \@> '{max_events=78}' FROM pg_class WHERE oid = 'streams.s'::regclass"),
	'00000t', 'a GRANT that has waited keeps the new settings');
is(beside('GRANT INSERT ON streams.s TO reader', "SELECT drop_stream('s')"), '00000', 'drop_stream waits too');

note 'dedupe ids that are published during a dump';
sub publish_ids
{
	my ($on, $from, $to) = @_;
	return $on->query("SELECT publish_batch('ids', array_agg(to_json(n)), dedupe_ids => array_agg(n)) FROM generate_series($from, $to) n");
}

# Returns its warnings, and which of the ids 1 to 1500 the restored stream knows.
my $dumps = 0;
sub dump_during
{
	my ($later, $locks) = @_;
	my $dump = session($node);
	$db->query("SELECT drop_stream('ids', true); SELECT create_stream('ids', dedupe_ids => 1000, durable => $dumps % 2 = 0)");
	$dumps++;
	publish_ids($db, 1, 1500);
	$dump->query('BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1');
	$dump->query('LOCK TABLE streams.ids IN ACCESS SHARE MODE') if $locks;
	publish_ids($db, 2001 + 100 * $_, 2100 + 100 * $_) for 0 .. $later / 100 - 1;
	$db->query('SELECT count(*) FROM depth');
	my @rows = split /\n/, $dump->query("SELECT state FROM streams._saved_state WHERE state::jsonb ? 'ids'");
	my $warned = $dump->stderr =~ /may lack dedupe ids/ ? 'warned' : 'quiet';
	$dump->query('COMMIT');
	$db->query("SELECT drop_stream('ids'); SELECT create_stream('ids', dedupe_ids => 1000)");
	$db->query("INSERT INTO streams._saved_state VALUES ('ids', '$_')") for @rows;
	return "$warned " . publish_ids($db, 501, 1500) . q{ } . publish_ids($db, 2001, 2100);
}
is(dump_during(5000, 1), 'quiet 0 100', 'a dump that has locked the stream has the ids of its snapshot, and no others') for 1 .. 2;
is(dump_during(1200, 0), 'quiet 0 100', 'so has one that has not, while the spare room lasts') for 1 .. 2;
is(dump_during(5000, 0), 'warned 1000 100', 'after that it warns') for 1 .. 2;

note 'snapshot_seq';
sub seq_in_snapshot
{
	my ($stream, $snapshot) = @_;
	$other->query('BEGIN ISOLATION LEVEL REPEATABLE READ' . ($snapshot ? "; SET TRANSACTION SNAPSHOT '$snapshot'" : q{}));
	my $state = $other->sqlstate("SELECT snapshot_seq('$stream')");
	my $result = $state eq '00000' ? $other->query("SELECT snapshot_seq('$stream')") : $state;
	$other->query('ROLLBACK');
	return $result;
}
$db->query("SELECT create_stream('old', max_events => 2)");
my $snapshot = $first->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT pg_export_snapshot()');
$db->query("SELECT publish('old', '1')") for 1 .. 4;
is(seq_in_snapshot('old', $snapshot), '40001', 'an imported snapshot has no position once later events are evicted');
$first->query('COMMIT');
is(seq_in_snapshot('old'), 4, 'a new one has');

SKIP:
{
	skip 'this build has no fault points', 4 if ($ENV{STREAM_RING_BUILD} // 'release') eq 'release';
	$db->query("SELECT create_stream('evicted', max_events => 2), create_stream('dropped', max_events => 2, on_full => 'drop_newest')");
	$db->query("SELECT create_consumer('dropped', 'c'), publish_batch('dropped', '[1, 2]')");
	for my $stream (qw(evicted dropped))
	{
		$db->query('SELECT pg_advisory_lock(0)');
		$first->query("SET stream_ring.fault_point = 'before_commit'; SET stream_ring.fault_action = 'hold'; SET stream_ring.fault_countdown = 1");
		$first->start("SELECT publish('$stream', '1')");
		$first->await_blocked('Lock');
		$db->query("SELECT publish('$stream', '1')") for 1 .. 3;
		is(seq_in_snapshot($stream), '40001', "nor has one that misses a commit in flight whose event was $stream");
		$db->query('SELECT pg_advisory_unlock(0)');
		$first->result;
		is(seq_in_snapshot($stream), $db->query("SELECT last_seq('$stream')"), 'until that has ended');
	}
}

done_testing();
