# However many transactions fail inside COMMIT, counts are exact among retained
# events, and a stream that has lost nothing reports no loss.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

plan skip_all => 'this build has no fault points' if ($ENV{STREAM_RING_BUILD} // 'release') eq 'release';

seed();
my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'fsync = off' ]);
my $db = session($node);
my $failing = session($node);
$failing->query("SET stream_ring.fault_point = 'before_commit'");

sub publish_sql
{
	my ($stream, $events) = @_;
	return "SELECT publish('$stream', '1', (random() * 9)::int) FROM generate_series(1, $events)";
}

sub fail_commit
{
	my ($stream, $events) = @_;
	$failing->query('SET stream_ring.fault_countdown = 1');
	my $state = $failing->sqlstate(publish_sql($stream, $events));
	die "the commit ended with $state" if $state =~ /^(00000|SR003)$/;
	return;
}

# Returns how many events committed.
sub alternate
{
	my ($stream, $rounds, $largest) = @_;
	my $committed = 0;
	for (1 .. $rounds)
	{
		my $events = 1 + int rand($largest // 2);
		fail_commit($stream, 1 + int rand 3) for 0 .. rand 1.5;
		$db->query(publish_sql($stream, $events));
		$committed += $events;
	}
	return $committed;
}

sub lags
{
	my ($on, $stream) = @_;
	return $on->query("SELECT string_agg(lag_events || '/' || lost_events, ' ' ORDER BY consumer) FROM delivery_age WHERE stream = '$stream'");
}

# Both consumers do that many events.
sub work
{
	my ($on, $stream, $events) = @_;
	my $done = $on->query("SELECT count(*) FROM consume('$stream', 'plain', max_events => $events, auto_ack => true)");
	my $lease = $on->query("SELECT min(lease) FROM claim('$stream', 'shared', max_events => $done)");
	$on->query("SELECT ack_lease('$stream', 'shared', '$lease')");
	return $done;
}

# Returns the lags that were wrong on the way.
sub drain
{
	my ($on, $stream, $lag, $between) = @_;
	my @wrong;
	while ($lag > 0 && !@wrong)
	{
		my $done = work($on, $stream, 1 + int rand 7);
		$lag -= $done;
		$between->($done) if $between;
		my $lags = lags($on, $stream);
		push @wrong, "$lags for $lag" if $lags ne "$lag/0 $lag/0";
	}
	return "@wrong";
}

sub create
{
	my ($stream, $options) = @_;
	$db->query("SELECT create_stream('$stream', $options), create_consumer('$stream', 'plain'), create_consumer('$stream', 'shared', partitions => 1)");
	return;
}

sub restored
{
	my ($from, $to) = @_;
	my $file = $node->basedir . "/$to.sql";
	$node->safe_psql('postgres', "CREATE DATABASE $to");
	$node->command_ok([ 'pg_dump', '--no-sync', '--file' => $file, $node->connstr($from) ], "$to: the dump succeeds");
	$node->safe_psql($to, "\\i $file");
	return session($node, dbname => $to);
}

note 'behind a lagging consumer';
create('s', "on_full => 'reject'");
my $lag = alternate('s', 90);
is(lags($db, 's'), "$lag/0 $lag/0", 'lag counts the committed events');
$lag -= work($db, 's', 11);
$db->query("SELECT trim_stream('s', (SELECT max(acked_seq) FROM _consumer))");
is(lags($db, 's'), "$lag/0 $lag/0", 'and so it does after a trim');

my $copy = restored('postgres', 'copy');
my $copy_of_copy = restored('copy', 'copy_of_copy');
crash_and_restart($node);
($db, $failing, $copy, $copy_of_copy) = map { session($node, dbname => $_) } qw(postgres postgres copy copy_of_copy);
$failing->query("SET stream_ring.fault_point = 'before_commit'");

is(drain($db, 's', $lag), q{}, 'and at every position, after a crash');
is(drain($copy, 's', $lag), q{}, 'and in a restored stream');
my $trim = sub { $copy_of_copy->query("SELECT trim_stream('s', (SELECT max(acked_seq) FROM _consumer))") };
is(drain($copy_of_copy, 's', $lag, $trim), q{}, 'and in one restored from that, while its tail follows the consumers');

note 'in one long merged range';
create('long', "on_full => 'reject'");
$lag = 0;
for my $events (reverse 1 .. 60)
{
	fail_commit('long', 1 + int rand 3);
	$db->query(publish_sql('long', $events < 30 ? 1 : 12));
	$lag += $events < 30 ? 1 : 12;
}
$lag += alternate('long', 60, 1);
my $steps = 0;
my $now_and_then = sub {
	$db->query("SELECT trim_stream('long', (SELECT max(acked_seq) FROM _consumer WHERE stream = 'streams.long'::regclass) - 2)") if ++$steps % 25 == 0;
	fail_commit('long', 1) if $steps % 3 == 0;
};
is(drain($db, 'long', $lag, $now_and_then), q{}, 'a connection that builds on its earlier counts is exact too');

note 'max_events';
create('full', "on_full => 'reject', max_events => 200");
$lag = alternate('full', 120, 1);
$db->query(publish_sql('full', 1)) for $lag + 1 .. 200;
is($db->sqlstate(publish_sql('full', 1)), 'SR003', 'a stream takes max_events committed events, and no more');

# Each event that is done makes room for one, and what precedes it is evicted.
my @wrong;
for (1 .. 90)
{
	my $done = work($db, 'full', 2);
	fail_commit('full', 1);
	$db->query(publish_sql('full', 1)) for 1 .. $done;
	push @wrong, grep { $_ ne '200/0 200/0' } lags($db, 'full');
	push @wrong, grep { $_ ne 'SR003' } $db->sqlstate(publish_sql('full', 1));
}
is("@wrong", q{}, 'it stays exactly full, with no gap, while void events are evicted');

create('latest', 'max_events => 100');
alternate('latest', 120);
$db->query(publish_sql('latest', 1)) for 1 .. 3;
like($db->query("SELECT count(*) FROM streams.latest"), qr/^(99|100)$/, 'drop_oldest keeps max_events, to within a batch');
is($db->query("SELECT lag_events = (SELECT count(*) FROM streams.latest) FROM delivery_age WHERE (stream, consumer) = ('latest', 'plain')"),
	't', 'and counts them');

note 'void events expire ahead of a consumer';
create('aged', "on_full => 'reject', retention_seconds => '1 ms'");
$lag = alternate('aged', 70);
is(drain($db, 'aged', $lag), q{}, 'which is no gap');

note 'a shared consumer that starts among failures';
$db->query("SELECT create_stream('late', on_full => 'reject')");
alternate('late', 25);
$db->query("SELECT create_consumer('late', 'shared', partitions => 3, start_at => 'latest')");
my $work_off = "SELECT ack_lease('late', 'shared', min(lease)) FROM claim('late', 'shared', max_events => 5) HAVING count(*) > 0";
for my $rounds (5, 60, 60)
{
	alternate('late', $rounds);
	$db->query($work_off) while lags($db, 'late') !~ m{^0/};
	$db->query("SELECT trim_stream('late', last_seq('late'))");
}
$db->query(publish_sql('late', 7));
$db->query("SELECT trim_stream('late', last_seq('late') - 4)");
is(lags($db, 'late'), '4/3', 'loses just what it had not done, once they are all evicted');

note 'behind a commit in flight that fails too';
create('stalled', "on_full => 'reject'");
my $slow = session($node);
$lag = alternate('stalled', 20);
$db->query('SELECT pg_advisory_lock(0)');
$slow->query("SET stream_ring.fault_point = 'before_commit'; SET stream_ring.fault_action = 'hold'; SET stream_ring.fault_countdown = 1");
$db->query(publish_sql('stalled', 1));
$slow->start(publish_sql('stalled', 1));
$slow->await_blocked('Lock');
$db->query(publish_sql('stalled', 1));
$lag += 2 + alternate('stalled', 80);
$db->query('SELECT pg_cancel_backend(' . $slow->pid . ')');
$slow->finish;
is(drain($db, 'stalled', $lag), q{}, 'every failure is counted');

done_testing();
