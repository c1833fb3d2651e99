# Many sessions that wait at once, and reads that wait.

use strict;
use warnings;

use List::Util qw(any);
use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(usleep);

my $SIGURG = 23;

my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'max_connections = 30' ]);
my $main = session($node);
my @crowd = map { session($node) } 1 .. 12;

sub new_stream
{
	# The name is forgotten, so that the numbers start at 1 again.
	$main->query("SELECT drop_stream('s', true); DELETE FROM _dropped_stream;"
		  . "SELECT create_stream('s', max_bytes => 1048576), create_consumer('s', 'pool', partitions => 1)");
	return;
}

sub fall_asleep
{
	my ($sql, @sessions) = @_;
	for my $session (@sessions)
	{
		$session->start($sql);
		$session->await_blocked('Extension');
	}
	return;
}

sub results
{
	my (@sessions) = @_;
	return join '', map { $_->result } @sessions;
}

sub status_of
{
	my ($session, $field) = @_;
	my ($value) = slurp_file('/proc/' . $session->pid . '/status') =~ /^$field:\s*(\w+)/m;
	return $value;
}

sub sleeps_of
{
	my ($session) = @_;
	return status_of($session, 'voluntary_ctxt_switches');
}

# Setting a latch sends SIGURG, which stays pending in a stopped process.
sub is_signalled
{
	my ($session) = @_;
	return hex(substr status_of($session, 'ShdPnd'), -8) >> ($SIGURG - 1) & 1;
}

my $publish = "SELECT publish('s', '0')";
my $wait = "SELECT wait('s', 0, 600)";
my $wait_for = "SELECT wait_for('s', 'pool', 600)";

new_stream();
fall_asleep($wait, @crowd);
$main->query($publish);
is(results(@crowd), 't' x @crowd, 'one event wakes every reader');

# Whichever half comes first, those who have stopped waiting would pass nothing on.
for my $halves ([ @crowd[ 0 .. 5 ] ], [ @crowd[ 6 .. 11 ] ])
{
	my %gone = map { $_->pid => 1 } @{$halves};
	my @asleep = grep { !$gone{ $_->pid } } @crowd;

	new_stream();
	$_->query("SELECT wait('s', 0, 0)") for @{$halves};
	fall_asleep($wait, @asleep);
	kill 'STOP', map { $_->pid } @asleep;
	usleep(1000) while any { status_of($_, 'State') ne 'T' } @asleep;
	$main->query($publish);
	is(scalar(grep { is_signalled($_) } @asleep), 2, 'the publisher wakes two that still wait');
	kill 'CONT', map { $_->pid } @asleep;
	is(results(@asleep), 't' x @asleep, 'and they wake the rest');
}

new_stream();
$main->query("SELECT create_stream('locked')");
$crowd[0]->query('BEGIN; LOCK streams.locked');
$crowd[1]->start("SELECT wait_any('{s,locked}', '{0,0}', 600)");
$crowd[1]->await_blocked('Lock');
$main->query($publish);
$crowd[0]->query('COMMIT');
my $activity = 'FROM pg_stat_activity WHERE pid = ' . $crowd[1]->pid;
$node->poll_query_until('postgres', "SELECT state = 'idle' OR wait_event_type = 'Extension' $activity");
is($main->query("SELECT state $activity"), 'idle', 'a waiter that a lock held up does not sleep on an event');
$crowd[1]->result;

my @workers = @crowd[ 0 .. 3 ];
my ($first, @rest) = @workers;

new_stream();
fall_asleep($wait_for, @workers);
$main->query($publish);
is(results(@workers), 'tttt', 'work that nobody claims wakes one worker after another');

my $lease = $main->query("SELECT lease FROM claim('s', 'pool', 1, 600)");
fall_asleep($wait_for, @workers);
my @before = map { sleeps_of($_) } @rest;
$main->query("$publish, pg_sleep(0.002)") for 1 .. 100;
is(scalar(grep { sleeps_of($rest[$_]) - $before[$_] > 20 } 0 .. $#rest), 0, 'only the first idle worker looks at each event');
$main->query("SELECT extend_lease('s', 'pool', $lease, 0.05)");
is(results(@workers), 'tttt', 'a lease that expires reaches those behind it');

new_stream();
fall_asleep($wait_for, $first);
is($rest[0]->query("SELECT wait_for('s', 'pool', 0.05)"), 'f', 'a worker times out behind another');
$rest[0]->query("BEGIN; SELECT drop_consumer('s', 'pool'), create_consumer('s', 'pool', partitions => 1)");
fall_asleep($wait_for, $rest[0]);
$main->query('SELECT pg_cancel_backend(' . $rest[0]->pid . ')');
$rest[0]->finish;
$rest[0]->query('ROLLBACK');
$main->query($publish);
is($first->result, 't', 'neither disturbs the first');

for my $end (qw(cancel terminate))
{
	new_stream();
	fall_asleep($wait_for, $first, @rest);
	$main->query("SELECT pg_${end}_backend(" . $first->pid . ')');
	$first->finish;
	$main->query($publish);
	is(results(@rest), 'ttt', "after a $end of the first worker, the next watches");
}

new_stream();
fall_asleep($wait_for, @rest);
$main->query("SELECT drop_stream('s')");
is(join(' ', map { $_->finish } @rest), '42P01 42P01 42P01', 'a drop ends the wait of each');

my $reader = $rest[0];
my $read = "read('s', 0, wait_seconds => 600)";
my $holds = sprintf 'SELECT backend_xmin IS NOT NULL, EXISTS (SELECT FROM pg_locks WHERE pid = %1$d AND relation = %2$s)'
  . ' FROM pg_stat_activity WHERE pid = %1$d', $reader->pid, "'streams.s'::regclass";

for my $query (
	"SELECT seq FROM $read",
	"SELECT seq FROM $read ORDER BY seq LIMIT 1",
	"SELECT count(*) FROM $read",
	"SELECT last_seq FROM read_batch('s', wait_seconds => 600)",
	"SELECT seq FROM read_text('s', since => now(), wait_seconds => 600)")
{
	new_stream();
	fall_asleep($query, $reader);
	is($main->query($holds), 'f|f', "$query holds no snapshot or lock while asleep");
	$main->query($publish);
	is($reader->result, 1, 'and returns the event that woke it');
}

# The event's row is invisible to these, so the event must be too.
$main->query(<<"END");
CREATE TABLE orders (id int);
CREATE FUNCTION looped() RETURNS int STABLE LANGUAGE plpgsql AS \$\$
DECLARE e record; n int := 0;
BEGIN
  FOR e IN SELECT * FROM $read LOOP n := n + 1; END LOOP;
  RETURN n;
END \$\$
END
for my $query (
	"SELECT count(*) FROM $read LEFT JOIN orders ON id = seq",
	"SELECT count(*) FROM $read WHERE seq NOT IN (TABLE orders)",
	"INSERT INTO orders SELECT count(*) FROM $read RETURNING id",
	'SELECT looped()')
{
	new_stream();
	fall_asleep($query, $reader);
	$main->query("INSERT INTO orders VALUES (1); $publish");
	is($reader->result, 0, "$query wakes, and leaves the event to the next statement");
	$main->query('DELETE FROM orders');
}

$main->query("SELECT create_stream('m', max_bytes => 65536, durable => false)");
$rest[1]->query('BEGIN; INSERT INTO orders VALUES (1)');
$main->query('SELECT pg_current_xact_id()');
fall_asleep("SELECT count(*) FROM read('m', wait_seconds => 600) LEFT JOIN orders ON id = seq", $reader);
$rest[1]->query("COMMIT; SELECT publish('m', '0')");
is($reader->result, 0, 'likewise for a memory-only event that follows its row');

is($reader->query("SELECT count(*) FROM read('s', 1, wait_seconds => 0.01)"), 0, 'a read that times out is empty');
$main->query("SELECT trim_stream('s', 1)");
is($reader->sqlstate("SELECT * FROM $read"), 'SR001', 'a gap ends the wait of one who would get an error');
fall_asleep("SELECT seq, missed FROM read('s', 0, on_gap => 'skip', wait_seconds => 600)", $reader);
$main->query($publish);
is($reader->result, '2|1', 'and not of one who skips it');
is($reader->sqlstate("SELECT * FROM read('s', 3, wait_seconds => 600)"), 'SR002', 'an unknown position is an error at once');
is($reader->sqlstate("SELECT * FROM read('s', wait_seconds => -1)"), '22023', 'so is a negative wait');
is($reader->sqlstate("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM $read"), '25000', 'and a wait that could not help');

done_testing();
