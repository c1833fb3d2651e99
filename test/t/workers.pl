# Eight workers share a consumer.  Two are killed, one stalls past its lease,
# and one event is poison.  Then they, and a waiter on a thousand streams, idle.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Clients;
use StreamRing::Test;
use Test::More;

my ($events, $poison, $max_attempts) = (3000, 1500, 10);

my $node = new_node('main',
	conf => [ "search_path = 'public, stream_ring'", 'log_statement = none', 'autovacuum = off' ]);
my $sql = session($node);

$sql->query(<<"END");
SELECT create_stream('jobs'), create_stream('dead');
SELECT create_consumer('jobs', 'pool', partitions => 16, max_attempts => $max_attempts, dead_letter => 'dead',
                       backoff_seconds => 0.001);
CREATE TABLE effect (turn bigint GENERATED ALWAYS AS IDENTITY, job integer, key text, worker integer);

-- A worker stalls, with its writes made, while anyone holds its advisory lock.
CREATE PROCEDURE work(worker integer) LANGUAGE plpgsql AS \$\$
DECLARE
  held bigint;
  jobs integer[];
  keys text[];
BEGIN
  LOOP
    SELECT max(lease), array_agg(payload::text::integer ORDER BY seq), array_agg(key ORDER BY seq)
    INTO held, jobs, keys FROM claim('jobs', 'pool', 10, lease_seconds => 1);
    COMMIT;
    BEGIN
      IF held IS NULL THEN
        PERFORM wait_for('jobs', 'pool', 600);
      ELSIF $poison = ANY (jobs) THEN
        PERFORM nack('jobs', 'pool', held, error => 'poison');
      ELSE
        INSERT INTO effect (job, key, worker) SELECT *, worker FROM unnest(jobs, keys);
        PERFORM pg_advisory_xact_lock(worker);
        PERFORM ack_lease('jobs', 'pool', held);
      END IF;
    EXCEPTION WHEN SQLSTATE 'SR005' THEN
      RAISE WARNING 'worker % lost its lease', worker;
    END;
    COMMIT;
  END LOOP;
END \$\$;
END

sub publishing
{
	my (@jobs) = @_;
	return join '', map { "SELECT FROM publish('jobs', '$_', $_ % 50);\n" } @jobs;
}

# Passes if the processes neither wake nor compute, give or take a stray signal.
sub is_asleep
{
	my ($pids, $name) = @_;
	my $usage = sub {
		my ($wakeups, $ticks) = (0, 0);
		for my $pid (@{$pids})
		{
			my @stat = split ' ', slurp_file("/proc/$pid/stat") =~ s/.*\) //sr;
			$ticks += $stat[11] + $stat[12];
			$wakeups += (slurp_file("/proc/$pid/status") =~ /^voluntary_ctxt_switches:\s*(\d+)/m)[0];
		}
		return ($wakeups, $ticks);
	};

  SKIP:
	{
		skip 'needs /proc', 1 unless -r "/proc/$pids->[0]/status";
		my @before = $usage->();
		sleep 2;
		my ($wakeups, $ticks) = map { $_ - shift @before } $usage->();
		ok($wakeups <= 5 * @{$pids} && $ticks <= 20, $name) or diag "$wakeups wake-ups, $ticks ticks";
	}
	return;
}

my %worker = map { $_ => session($node) } 1 .. 8;
$sql->query(publishing(1 .. 500) . 'SELECT pg_advisory_lock(generate_series(1, 3))');
for my $number (1 .. 3)
{
	$worker{$number}->start("CALL work($number)");
	$worker{$number}->await_blocked('Lock');
}
$worker{$_}->start("CALL work($_)") for 4 .. 8;

# Each key has one publisher, so its jobs are published in rising order.
my $publishers = StreamRing::Clients->new;
for my $half (0, 1)
{
	$publishers->start($node, "publisher$half", publishing(grep { $_ % 2 == $half } 501 .. $events));
}
$sql->query('SELECT pg_terminate_backend(' . delete($worker{$_})->pid . ')') for 1, 2;
$publishers->finish;
ok($node->poll_query_until('postgres', "SELECT lag_events = 0 FROM delivery_age WHERE consumer = 'pool'"),
	'the others finish the work while one is stalled');

my $offset = -s $node->logfile;
$sql->query('SELECT pg_advisory_unlock_all()');
$node->wait_for_log(qr/worker 3 lost its lease/, $offset);
is($sql->query('SELECT count(*) FROM effect WHERE worker <= 3'),
	0, 'the late ack is refused, and no write of a stalled or killed worker stays');

is( $sql->query('SELECT job FROM effect ORDER BY job'),
	join("\n", grep { $_ != $poison } 1 .. $events),
	'every other event takes effect once');
is( $sql->query(
		'SELECT count(*) FROM (SELECT job, lag(job) OVER (PARTITION BY key ORDER BY turn) AS before FROM effect) e
		 WHERE job < before'),
	0,
	'in order per key');
is( $sql->query("SELECT payload->>'payload', payload->>'attempts' FROM read('dead')"),
	"$poison|$max_attempts",
	'only the poison is dead-lettered, at max_attempts');
is( $sql->query(
		"SELECT lost_events, (SELECT count(*) FROM held_keys WHERE parked) FROM delivery_age WHERE consumer = 'pool'"),
	'0|0',
	'nothing is lost or parked');

$_->await_blocked('Extension') for values %worker;
is_asleep([ map { $_->pid } values %worker ], 'idle workers sleep');
$sql->query(publishing($events + 1));
ok($node->poll_query_until('postgres', "SELECT count(*) = 1 FROM effect WHERE job > $events"),
	'and wake for new work');
$sql->query('SELECT pg_terminate_backend(' . $_->pid . ')') for values %worker;

$sql->query("SELECT create_stream('s' || n, max_bytes => 65536, durable => n % 2 = 0) FROM generate_series(1, 1000) n");
my $waiter = session($node);
$waiter->start("SELECT wait_ready(array_agg('s' || n), array_agg(0::bigint), 600) FROM generate_series(1, 1000) n");
$waiter->await_blocked('Extension');
my $launcher = $sql->query("SELECT pid FROM pg_stat_activity WHERE backend_type = 'stream_ring launcher'");
is_asleep([ $waiter->pid, $launcher || () ], 'a thousand idle streams with a waiter cost no CPU');
$sql->query("SELECT publish('s777', '1')");
is($waiter->result, '{s777}', 'one event among them ends the wait');

done_testing();
