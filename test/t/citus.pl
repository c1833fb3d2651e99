# Streams and capture on a coordinator and its workers.

use strict;
use warnings;

use JSON::PP;
use List::Util qw(uniq);
use StreamRing::Citus;
use StreamRing::Ledger;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my @nodes = citus_cluster();
my ($coordinator, $first, $second) = @nodes;
my $db = session($coordinator);

# The new events of all nodes, each with the name of its node.
sub events
{
	my @events;
	for my $node (@nodes)
	{
		push @events, map { +{ %{ decode_json($_) }, node => $node->name } }
		  split /\n/, ask($node, "SELECT payload FROM consume('s', 'c', 100000, auto_ack => true)");
	}
	return @events;
}

# How many events have each combination of these members.
sub summary
{
	my ($events, @members) = @_;
	my %count;
	$count{ join ' ', map { $_ // '-' } @{$_}{@members} }++ for @{$events};
	return join ', ', map { "$count{$_} $_" } sort keys %count;
}

sub gives
{
	my ($sql, $expected, $name) = @_;
	$db->query($sql);
	my @events = events();
	is(summary(\@events, qw(op table)), $expected, $name);
	return @events;
}

sub refuses
{
	my ($sql, $message, $name) = @_;
	$db->sqlstate($sql);
	return like($db->stderr, qr/ERROR: .*$message/s, $name);
}

sub everywhere
{
	my ($query) = @_;
	return join ' ', uniq split /\n/, $db->query("SELECT result->>'v' FROM on_nodes(\$q\$$query\$q\$)");
}

sub shard_on
{
	my ($node, $table) = @_;
	return $db->query("SELECT min(shardid) FROM citus_shards WHERE table_name = '$table'::regclass AND nodeport = " . $node->port);
}

sub place
{
	my ($node) = @_;
	return sprintf "'%s', %d", $node->host, $node->port;
}

my $alerts = 'SELECT string_agg(DISTINCT alerts::text, \' \') FROM cluster_status WHERE alerts && \'{capture_ended,backfill_needed,unreachable}\'';

note 'the manual';
for my $block (grep { $_->{on} =~ /coordinator/ } StreamRing::Manual->new('docs/scaling.md')->sql_blocks)
{
	StreamRing::Manual::run(session($_), $block) for grep { index($block->{on}, $_->name) >= 0 } @nodes;
}
$db->query(q{DROP TABLE orders});
$db->query(q{SELECT create_consumer('orders', 'late', 'latest')});
refuses("SELECT distribute_stream('orders')", 'give start_at', 'a new consumer is not started at a guess');
is($db->query("SELECT distribute_stream('orders', 'latest'); SELECT sum(lag_events) FROM cluster_status WHERE consumer = 'late'"), "\n0", 'but where it is told');
$db->query(q{SELECT on_nodes($$SELECT drop_stream('orders')$$)});

note 'distributing a stream';
$db->query(
	"CREATE ROLE app LOGIN; CREATE ROLE guest; GRANT CREATE ON SCHEMA public TO app;
	 SELECT create_stream('s', max_bytes => '16MB', max_events => 100000), create_stream('dead'), create_consumer('s', 'c');
	 SELECT create_consumer('s', 'w', partitions => 2, dead_letter => 'dead', headers => '{\"a\": 1}');
	 GRANT SELECT ON streams.s TO guest; SELECT distribute_stream('s')");
my $definition = q{SELECT concat_ws(',', s.owner = 'app', max_bytes, max_events, two_phase, has_table_privilege('guest', 'streams.s', 'SELECT'),
	partitions, dead_letter, filter->'headers'->'a') AS v FROM streams s, consumers WHERE s.stream = 's' AND consumer = 'w'};
is(everywhere($definition), 'f,16777216,100000,t,t,2,dead,1', 'every node has the stream, its consumers and its rights');
$db->query(
	"SELECT alter_stream('s', reset => '{max_events}'), alter_consumer('s', 'w', partitions => 3, dead_letter => '');
	 REVOKE SELECT ON streams.s FROM guest; ALTER TABLE streams.s OWNER TO app; SELECT distribute_stream('s')");
is(everywhere($definition), 't,16777216,t,f,3,1', 'and follows a change');
$db->query("SELECT drop_consumer('s', 'w')");
refuses("SELECT distribute_stream('s')", 'consumer "w" is not on the coordinator', 'a consumer is not dropped unasked');
$db->query(q{SELECT on_nodes($$SELECT drop_consumer('s', 'w', if_exists => true)$$)});
is(sqlstate($first, "SELECT distribute_stream('s')"), '55000', 'a worker distributes nothing');

note 'a distributed table';
$db = session($coordinator, user => 'app');
$db->query(
	"CREATE TABLE t (id int PRIMARY KEY, v text, secret text); SELECT create_distributed_table('t', 'id');
	 INSERT INTO t SELECT generate_series(1, 20); SELECT capture_table('t', 's', exclude => '{secret}')");
my @events = gives("INSERT INTO t SELECT generate_series(21, 40), 'a'", '20 INSERT t', 'each row is published once, under the name of its table');
is( join(',', sort map { "$_->{new}{id} $_->{shard}" } @events),
	join(',', sort split /\n/, $db->query("SELECT id || ' ' || get_shard_id_for_distribution_column('t', id) FROM t WHERE id > 20")),
	'with its shard');
is(ask($first, "UPDATE t SET v = 'b' WHERE id <= 10") . summary([ events() ], 'op'), '10 UPDATE', 'also when a worker takes the query');
gives("BEGIN; UPDATE t SET v = 'c'; ROLLBACK", '', 'a rollback publishes nowhere');

@events = gives("CALL backfill('t', 's')", '4 BACKFILL_END t, 4 BACKFILL_START t, 40 READ t', 'a backfill has marks for each shard');
is( join(' ', map { $db->query("SELECT count(*) FROM generate_series(1, 40) id WHERE $_->{condition}") } grep { $_->{op} eq 'BACKFILL_END' } @events),
	join(' ', map { $_->{rows} } grep { $_->{op} eq 'BACKFILL_END' } @events),
	'whose conditions pick out its rows');
gives("CALL backfill('t', 's', 't.id <= 5 -- a few', consumer => 'c')", '4 BACKFILL_END t, 4 BACKFILL_START t, 5 READ t', 'it takes a condition and a consumer');

my $holder = session($coordinator);
$holder->query('BEGIN; UPDATE t SET v = v WHERE false; LOCK t IN ROW EXCLUSIVE MODE');
gives("SET lock_timeout = '1s'; SELECT capture_table('t', 's', exclude => '{secret}'); RESET lock_timeout", '', 'repeating capture_table stops no writer');
$holder->query('COMMIT');

note 'migrations';
gives('ALTER TABLE t ADD n int DEFAULT 7', '4 ALTER t', 'each shard announces one');
is($db->query("SELECT DISTINCT hint FROM cluster_status WHERE alerts = '{backfill_needed}'"), "Run CALL stream_ring.backfill('public.t', 's').", 'the coordinator sees the alert of the workers');
gives("CALL backfill('t', 's')", '4 BACKFILL_END t, 4 BACKFILL_START t, 40 READ t', 'a backfill follows');
is($db->query($alerts), '', 'and clears it');
$db->query('ALTER TABLE t RENAME id TO k; ALTER TABLE t RENAME secret TO pan; ALTER TABLE t RENAME TO u');
@events = events();
is(join(' ', uniq map { $_->{renamed_from}{table} // () } @events), 't', 'a rename has the names of the table');
like($events[-1]{condition}, qr/ROW\(k\)/, 'and a condition those of its columns');
refuses('ALTER TABLE u RENAME TO ' . 'u' x 60, 'too long', 'a name that shards would lose is refused');

note 'moving';
for my $mode (qw(force_logical block_writes))
{
	my $shard = shard_on($first, 'u');
	my $key = $db->query("SELECT min(k) FROM u WHERE get_shard_id_for_distribution_column('u', k) = $shard");
	gives("SELECT citus_move_shard_placement($shard, " . place($first) . ', ' . place($second) . ", '$mode'); CALL citus_cleanup_orphaned_resources()",
		'', "$mode publishes nothing");
	$db->query("UPDATE u SET pan = '4242', v = '$mode' WHERE k = $key");
	@events = events();
	is(summary(\@events, qw(op node shard)) . ' ' . join(',', sort keys %{ $events[0]{new} }), "1 UPDATE second $shard k,n,v", 'the new node goes on, with the same options');
}
is($db->query($alerts), '', 'no alert is left');

my $shard = shard_on($second, 'u');
$db->query("UPDATE u SET v = 'unread'");
refuses("SELECT move_shard($shard, " . place($first) . ', 0.1)', 'waiting for consumer "c"', 'move_shard waits for consumers');
is(shard_on($first, 'u'), '', 'and does not move the shard if they are behind');
$db->query('ALTER TABLE u ADD m int DEFAULT 1');
events();
refuses("SELECT move_shard($shard, " . place($first) . ', 0.1)', 'waiting for a backfill', 'or if it is owed a backfill');
my $plain_move = 'SELECT citus_move_shard_placement(%d, ' . place($second) . ', ' . place($first) . ')';
$db->query(sprintf "$plain_move; CALL citus_cleanup_orphaned_resources()", $shard);
like(ask($second, "SELECT cause FROM captures WHERE state = 'ended'"), qr/still needs a backfill/, 'moved all the same, it leaves an alert');
$db->query(sprintf $plain_move, shard_on($second, 'u'));
gives("CALL backfill('u', 's'); CALL citus_cleanup_orphaned_resources()", '4 BACKFILL_END u, 4 BACKFILL_START u, 40 READ u', 'a backfill finds the shards');
is($db->query($alerts), '', 'and clears that, before or after the old copy is dropped');
gives("SELECT move_shard($shard, " . place($first) . ')', '', 'a shard that is there already stays');

note 'what is refused';
$db = session($coordinator);
$db->query("CREATE ROLE stranger LOGIN; GRANT CREATE ON SCHEMA public TO stranger");
is( sqlstate($coordinator, "CREATE TABLE own$_->[0] (id int); CREATE TRIGGER x AFTER INSERT ON own$_->[0] FOR EACH ROW EXECUTE FUNCTION capture('s', $_->[1])", user => 'stranger'),
	$_->[2], "a trigger with the options $_->[1] gets past no check")
  for [ 1, "'distributed='", 42501 ], [ 2, "'distributed=1', 'distributed=2'", 22023 ];
my $node_id = $db->query('SELECT max(nodeid) FROM pg_dist_node');
refuses("SELECT citus_split_shard_by_split_points($shard, ARRAY[(shardminvalue::int + 9)::text], '{$node_id,$node_id}', 'block_writes') FROM pg_dist_shard WHERE shardid = $shard",
	'cannot change how a captured table is distributed', 'a split');
refuses("SELECT undistribute_table('u')", 'cannot change how', 'undistribute_table');
refuses("SET citus.enable_unsafe_triggers = on; SELECT alter_distributed_table('u', shard_count => 2)", 'cannot change how', 'alter_distributed_table');
$db->query("CREATE TABLE early (id int PRIMARY KEY); SELECT capture_table('early', 's')");
refuses("SELECT create_distributed_table('early', 'id')", 'cannot change how', 'distributing a table that is captured');
refuses("CREATE TRIGGER own AFTER INSERT ON u FOR EACH ROW EXECUTE FUNCTION capture('dead')", 'cannot capture every row', 'a trigger written by hand');
$db->query("RESET citus.enable_unsafe_triggers; SELECT drop_capture('early', 's'), create_stream('local'); GRANT INSERT ON streams.local TO app");
refuses("SELECT capture_table('u', 'local')", 'has not been distributed', 'a stream that the workers lack');
refuses("SELECT capture_table('u', 'dead')", 'could not move its shards', 'one to which the owner may not publish');
refuses("SELECT drop_stream('s')", 'is captured into it', 'dropping the stream');
$db->query("SET citus.shard_replication_factor = 2; SELECT create_distributed_table('early', 'id'); RESET citus.shard_replication_factor");
refuses("SELECT capture_table('early', 's')", 'replicated shards', 'replicated shards');
gives('DROP TABLE early; CALL citus_cleanup_orphaned_resources()', '', 'none of that has published anything');

note 'all or none';
$db->query("SELECT create_stream('small', max_events => 2, on_full => 'reject'); GRANT INSERT ON streams.small TO app");
$db->query("SELECT distribute_stream('small'); SELECT capture_table('u', 'small')");
gives("SELECT move_shard($shard, " . place($second) . '); CALL citus_cleanup_orphaned_resources()', '', 'a stream with no consumer holds up no move');
refuses("UPDATE u SET v = 'many'", 'too small', 'one node refuses its events');
is(summary([ events() ]), '', 'and no node publishes any');
gives("SELECT drop_capture('u', 'small')", '', 'drop_capture');
is($db->query($alerts) . everywhere("SELECT count(*) AS v FROM captures WHERE stream = 'small'"), '0', 'ends it on every node');

note 'partitions';
$db->query(
	"CREATE TABLE p (id int, day int, PRIMARY KEY (id, day)) PARTITION BY RANGE (day); CREATE TABLE p1 PARTITION OF p FOR VALUES FROM (0) TO (10);
	 SELECT create_distributed_table('p', 'id', colocate_with => 'none'); SELECT capture_table('p', 's')");
gives('CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20); INSERT INTO p SELECT n, n FROM generate_series(0, 19) n', '4 ALTER p, 20 INSERT p', 'a new partition is captured');
gives("SELECT citus_move_shard_placement(" . shard_on($first, 'p') . ', ' . place($first) . ', ' . place($second) . '); CALL citus_cleanup_orphaned_resources()',
	'', 'moving its shards publishes nothing');
gives("CALL backfill('p2', 's')", '4 BACKFILL_END p, 4 BACKFILL_START p, 10 READ p', 'it can be backfilled alone');
@events = gives('DROP TABLE p2', '4 TRUNCATE p', 'dropping it truncates each shard');
is( join(' ', uniq map { $_->{partition}{table} } @events) . ' '
	  . $db->query('SELECT count(*) FROM generate_series(0, 19) id, LATERAL (SELECT id) d (day) WHERE ' . join ' OR ', map { "($_->{condition})" } @events),
	'p2 10', 'by just its rows');
gives('DROP TABLE p', '4 DROP p', 'each shard announces a drop');
is($db->query($alerts), '{capture_ended}', 'which raises the alert, as for any table');
is($db->query("SELECT drop_capture('p', 's'); $alerts"), "t\n", 'until it is said to be meant');

note 'captures that end';
my $spread = "CREATE TABLE %1\$s (id int PRIMARY KEY); SELECT create_distributed_table('%1\$s', 'id', colocate_with => 'none')";
$db->query("SELECT create_stream('e'); SELECT distribute_stream('e')");
$db->query("BEGIN; SET LOCAL citus.multi_shard_modify_mode = 'sequential'; " . sprintf($spread, 'e') . "; SELECT capture_table('e', 'e'); COMMIT");
for my $case (
	[ 'its trigger is dropped', sub { $db->query('SET citus.enable_unsafe_triggers = on; DROP TRIGGER capture_e_to_e ON e; RESET citus.enable_unsafe_triggers') } ],
	[ 'it is swapped', sub { $db->query(sprintf($spread, 'n') . '; DROP TABLE e; ALTER TABLE n RENAME TO e') } ],
	[ 'a worker loses the stream', sub { ask($first, 'DROP TABLE streams.e CASCADE'); $db->query("SELECT distribute_stream('e')") } ])
{
	my ($what, $action) = @{$case};
	$action->();
	is($db->query($alerts), '{capture_ended}', "an alert fires if $what");
	$db->query("SELECT capture_table('e', 'e')");
	is($db->query($alerts), '{backfill_needed}', 'capturing it again asks for a backfill');
	$db->query("CALL backfill('e', 'e')");
	$db->query(q{SELECT on_nodes($$SELECT reset_stream('e')$$); INSERT INTO e SELECT n FROM generate_series(1, 20) n; DELETE FROM e});
	is($db->query(q{SELECT sum((result->>'count')::int) FROM on_nodes('SELECT count(*) FROM streams.e')}) . $db->query($alerts), 40, 'and all is published again');
}
$db->query("SELECT drop_capture('e', 'e')");

note 'backfills by the server';
$db->query("CREATE TABLE a (id int PRIMARY KEY); SELECT create_distributed_table('a', 'id', colocate_with => 'none'); INSERT INTO a SELECT generate_series(1, 9)");
$db->query("SELECT capture_table('a', 's', auto_backfill => true)");
my $done = "SELECT count(*) FILTER (WHERE result->>'backfill_state' = 'done') = 4 FROM on_nodes('TABLE captures') WHERE result->>'table_name' ~ 'a_'";
await($coordinator, $done);
is(summary([ events() ], 'op'), '4 BACKFILL_END, 4 BACKFILL_START, 9 READ', 'each node loads its shards');
is(ask($coordinator, "SELECT request_backfill('s', 'c', 'a')") . ask($first, "SELECT request_backfill('s', 'c', 'a')"), '02', 'and a consumer can ask its node for them');
await($coordinator, $done);
is(summary([ grep { $_->{op} ne 'READ' } events() ], qw(op consumer)), '2 BACKFILL_END c, 2 BACKFILL_START c', 'which it gets');
gives('TRUNCATE a', '4 TRUNCATE a', 'each shard announces a TRUNCATE');

$db->query('CREATE SCHEMA private; ' . sprintf($spread, 'private.a') . "; SELECT capture_table('private.a', 's', auto_backfill => true)");
$db->query('CREATE ROLE watcher LOGIN IN ROLE pg_monitor');
is(sqlstate($first, 'TABLE alerts', user => 'watcher'), '00000', 'a monitor needs no right to the schema of a table');
$db->query(sprintf($spread, 'private.b') . "; SELECT capture_table('private.b', 's', auto_backfill => true); DROP TABLE private.a; ALTER TABLE private.b RENAME TO a");
is($db->query($alerts), '{backfill_needed}', 'no node knows of a swap, so the coordinator asks for its backfill');
await($coordinator, $done =~ s/= 4/= 8/r);
is($db->query("CALL backfill('private.a', 's'); $alerts"), '', 'until it has had it');
$db->query("SELECT drop_capture('private.a', 's')");
events();

note 'reference tables';
$db->query("CREATE TABLE r (id int PRIMARY KEY); SELECT create_reference_table('r'); SELECT capture_table('r', 's')");
@events = gives('INSERT INTO r VALUES (1), (2)', '2 INSERT r', 'a change is published once');
ask($second, 'INSERT INTO r VALUES (3)');
is(summary([ @events, events() ], 'node'), '3 coordinator', 'on one node, whichever takes the query');
gives('ALTER TABLE r ADD v int DEFAULT 1', '1 ALTER r', 'so is a migration');
is($db->query($alerts), '{backfill_needed}', 'which needs a backfill');
gives("CALL backfill('r', 's')", '1 BACKFILL_END r, 1 BACKFILL_START r, 3 READ r', 'and gets one');

$db->query('SELECT citus_remove_node(' . place($coordinator) . ')');
is($db->query($alerts), '{capture_ended}', 'an alert fires if that node leaves');
@events = gives("SELECT capture_table('r', 's')", '1 ALTER r', 'capture_table chooses another');
is(summary(\@events, qw(node rows_changed)), '1 first 1', 'which says that changes were missed');
gives("CALL backfill('r', 's'); TRUNCATE r", '1 BACKFILL_END r, 1 BACKFILL_START r, 3 READ r, 1 TRUNCATE r', 'and goes on');

note 'a new node';
my $third = citus_node('third');
add_worker($coordinator, $third);
gives('SELECT replicate_reference_tables()', '', 'copying reference tables to it publishes nothing');
my $move = 'SELECT move_shard(' . shard_on($second, 'u') . ', ' . place($third) . ')';
is($db->query('SELECT DISTINCT alerts FROM cluster_status WHERE node ~ \'' . $third->port . "\$'"), '{undistributed}', 'the status says that it lacks the stream');
refuses($move, 'has not been distributed', 'no shard moves there before its stream has');
$db->query("SELECT distribute_stream('s')");
push @nodes, $third;
gives($move, '', 'afterwards one does');
$db->query("UPDATE u SET v = 'last'; INSERT INTO r VALUES (1)");
@events = events();
is(summary(\@events, 'table') . ', ' . join(' ', uniq map { $_->{node} } @events), '1 r, 40 u, first second third', 'and the node publishes its part');

$db->query("UPDATE u SET v = 'unread'");
$third->stop;
is($db->query("SELECT count(DISTINCT node) FROM cluster_status WHERE lag_events > 0") . $db->query($alerts), '2{unreachable}', 'the status has the nodes that answer, and names the rest');
$third->start;
$db = session($coordinator);
$db->query('SELECT citus_drain_node(' . place($first) . ", 'block_writes'); CALL citus_cleanup_orphaned_resources()");
$db->query('SELECT citus_disable_node(' . place($first) . ', synchronous => true)');
like($db->query($alerts), qr/capture_ended.*unreachable/, 'a node that is disabled publishes no reference table');
$db->query('SELECT citus_activate_node(' . place($first) . ')');

note 'a dump';
my $plain = new_node('plain', extension => 0, conf => "search_path = 'public, stream_ring'");
ask($plain, "CREATE ROLE app; CREATE EXTENSION stream_ring; SELECT create_stream('s')");
$coordinator->command_ok([ 'pg_dump', '--table=u', '--file=' . $plain->basedir . '/u.sql', 'postgres' ], 'of a distributed table');
ask($plain, '\i ' . $plain->basedir . '/u.sql');
is(ask($plain, "UPDATE u SET v = 'x' WHERE k = 1; SELECT payload->>'table', payload->'shard', payload->'new'->'pan' FROM streams.s"), 'u||', 'is captured as a plain one without Citus');

done_testing();
