# One mirror, fed by all nodes of a Citus cluster, under transactions that span
# shards, crashes between the two phases, backfills, and shards that move.
#
# The mirror is strict: each change must find the row as it was before, so one
# that overtakes another across a move is a fault.

use strict;
use warnings;

use IPC::Run;
use List::Util qw(shuffle);
use PostgreSQL::Test::Utils;
use StreamRing::Citus;
use StreamRing::Ledger;
use StreamRing::Mirror;
use StreamRing::Test;
use Test::More;

my @nodes = citus_cluster();
my $seed = seed();
my ($coordinator, @workers) = @nodes;
my ($db, $busy) = map { session($coordinator) } 1 .. 2;
my %sessions = map { $_->name => session($_) } @nodes;
my $mirror = StreamRing::Mirror->new(sql => sub { $db->query(@_) });
my $script = PostgreSQL::Test::Utils::tempdir() . '/writer';

$db->query(
	"SELECT create_stream('s', on_full => 'reject'), create_consumer('s', 'mirror'); SELECT distribute_stream('s');
	 CREATE TABLE t (id int PRIMARY KEY, n bigint NOT NULL); SELECT create_distributed_table('t', 'id', shard_count => 6);
	 CREATE TABLE r (id int PRIMARY KEY, n bigint NOT NULL); SELECT create_reference_table('r');
	 SELECT capture_table('t', 's'), capture_table('r', 's');
	 INSERT INTO t SELECT generate_series(1, 300), 0; INSERT INTO r VALUES (1, 0)");

# Every transaction leaves the sum of both tables at 0.  Rows are locked in order.
append_to_file($script, <<'SQL');
\set a random(1, 150)
\set b random(151, 300)
\set c random(301, 320)
\set fate random(1, 20)
BEGIN;
UPDATE t SET n = n + :fate WHERE id = :a;
\if :fate <= 3
	UPDATE r SET n = n - :fate;
\else
	UPDATE t SET n = n - :fate WHERE id = :b;
\endif
\if :fate % 4 = 0
	INSERT INTO t VALUES (:c, 0) ON CONFLICT DO NOTHING;
\elif :fate % 4 = 1
	DELETE FROM t WHERE id = :c;
\endif
\if :fate = 20
	ROLLBACK;
\else
	COMMIT;
\endif
SQL

# Each node's events wait a while, or the order across nodes would come by luck.
sub drain
{
	my ($chance) = @_;
	my $events = 0;

	for my $node (grep { rand() < $chance } shuffle @nodes)
	{
		my @payloads = split /\n/, $sessions{ $node->name }->query("SELECT payload FROM consume('s', 'mirror', 100000, auto_ack => true)");
		$mirror->apply($_) for @payloads;
		$events += @payloads;
	}
	return $events;
}

sub under_load
{
	my (@commands) = @_;
	my $output = '';
	my $writers = IPC::Run::start(
		[
			qw(pgbench --no-vacuum --client=3 --max-tries=0), '--random-seed=' . int rand 2**30,
			"--file=$script", "--time=$PostgreSQL::Test::Utils::timeout_default", $coordinator->connstr('postgres')
		],
		'&>', \$output);

	for my $command (@commands)
	{
		$busy->start("SELECT pg_sleep(0.2); $command");
		while ($busy->is_running)
		{
			drain(0.2);
			$db->query('SELECT pg_sleep(0.02)');
		}
		$busy->result;
	}
	$writers->kill_kill;
	await($coordinator, "SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE application_name = 'pgbench')");
	return;
}

sub is_in_step
{
	my ($name) = @_;

	drain(1);
	is($mirror->difference($db, qw(t r)), '', "SEED=$seed: $name");
	return;
}

# The coordinator's commit waits for a standby, after its workers have prepared.
sub crash_between_phases
{
	my ($victim) = @_;
	my $standbys = sub {
		$db->query("ALTER SYSTEM SET synchronous_standby_names = '$_[0]'; SELECT pg_reload_conf()");
		await($coordinator, "SELECT current_setting('synchronous_standby_names') = '$_[0]'");
		$db->query('CHECKPOINT');
	};

	$db->query('SET synchronous_commit = local');
	$standbys->('absent');
	$busy->start('UPDATE t SET n = -n WHERE n <> 0 OR id <= 100');
	$busy->await_blocked('IPC');
	is(drain(1), 0, 'no node publishes before the second phase');
	$victim->stop('immediate');
	$standbys->('');
	$busy->finish;
	$victim->start;
	$sessions{ $victim->name } = session($victim);
	like($sessions{ $victim->name }->query('SELECT blocking_gid FROM depth'), qr/^citus_/, 'the worker that crashed has its events in doubt');
	ok(drain(1), 'the other has published');
	($db, $busy) = map { session($coordinator) } 1 .. 2;
	$db->query('SELECT recover_prepared_transactions()');
	ok(drain(1), 'and so does that one, once Citus has recovered them');
	return $db->query('UPDATE r SET n = -n');
}

sub move
{
	my ($shard, $node) = @_;
	return sprintf "SELECT move_shard(%d, '%s', %d, 60, '%s')", $shard, $node->host, $node->port, (qw(auto block_writes))[ rand 2 ];
}

for my $round (1 .. $ENV{ROUNDS} // (is_long_run() ? 25 : 1))
{
	my ($from, $to) = shuffle @workers;

	under_load('');
	is_in_step("round $round: transactions over several shards");

	crash_between_phases($from);
	is_in_step("round $round: a crash between the two phases");

	my @shards = split /\n/, $db->query("SELECT shardid FROM citus_shards WHERE table_name = 't'::regclass AND nodeport = " . $from->port);
	under_load(map { move($_, $to) } @shards);
	my @plan = split /\n/, $db->query(
		"SELECT format('SELECT move_shard(%s, %L, %s, 60)', shardid, targetname, targetport)
		 FROM get_rebalance_table_shards_plan('t', rebalance_strategy => 'by_shard_count')");
	is(scalar @plan, 3, 'a rebalance has half of the shards to move');
	under_load(@plan, 'CALL citus_cleanup_orphaned_resources()');
	is_in_step("round $round: a rebalance under load");
	is($db->query('SELECT (SELECT sum(n) FROM t) + (SELECT sum(n) FROM r)'), 0, 'whole transactions have committed');
}

# This mirror starts with nothing, and shards move while their rows are read.
$mirror = StreamRing::Mirror->new(partial => 1, sql => sub { $db->query(@_) });
my $filler = session($coordinator);
$db->query('INSERT INTO t SELECT generate_series(1001, 30000), 0');
$sessions{ $_->name }->query("SELECT seek('s', 'mirror', start_at => 'latest')") for @nodes;
$db->query("SELECT alter_stream('s', max_events => 3000, on_full => 'drop_oldest'); SELECT distribute_stream('s')");
$filler->start("CALL backfill('t', 's'); CALL backfill('r', 's')");
under_load(map { move($_, $workers[1]) } split /\n/, $db->query("SELECT shardid FROM citus_shards WHERE table_name = 't'::regclass AND nodeport = " . $workers[0]->port));
drain(1) while $filler->is_running;
$filler->result;
is_in_step('a backfill among moves');
is($db->query('SELECT sum(lost_events) FROM cluster_status'), 0, 'no node has lost an event');

done_testing();
