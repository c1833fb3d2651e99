# A backfill beside other sessions: each race, held at the point where it is decided.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', allows_streaming => 1);
my ($admin, $filler, $writer) = map { session($node) } 1 .. 3;
my $call = q{CALL stream_ring.backfill('t', 's')};

$admin->query(
	q{
	CREATE TABLE t (id int PRIMARY KEY, v text);
	INSERT INTO t SELECT generate_series(1, 4), 'old';
	SELECT stream_ring.create_stream('s'), stream_ring.capture_table('t', 's')});

# The events since the last call.
sub events
{
	return $admin->query(
		q{
		SELECT string_agg(concat(payload->>'op', ' ' || key, ':' || (payload->'new'->>'v')), ', ' ORDER BY seq) FROM streams.s;
		TRUNCATE streams.s}) =~ s/BACKFILL_//gr;
}

# Starts a statement, and returns once it has stopped at the nth such point.
sub hold_at
{
	my ($session, $point, $nth, $sql) = @_;
	$admin->query('SELECT pg_advisory_lock(0)');
	$session->query("SET stream_ring.fault_point = $point; SET stream_ring.fault_action = hold; SET stream_ring.fault_countdown = $nth");
	$session->start($sql);
	$session->await_blocked('Lock');
	return;
}

sub let_go { return $admin->query('SELECT pg_advisory_unlock(0)') }

sub is_waiting_for
{
	my ($what, $name) = @_;
	return ok(
		$node->poll_query_until(
			'postgres', 'SELECT backfill_state, backfill_waiting_for, backfill_pid FROM stream_ring.captures',
			"waiting|$what|" . $filler->pid),
		$name);
}

# What a stream's consumer has lost, once every backfill has ended or is held up.
sub lost_once_at_rest
{
	my ($stream) = @_;
	$node->poll_query_until('postgres',
		"SELECT bool_and(backfill_state IN ('waiting', 'done') IS TRUE) FROM stream_ring.captures WHERE stream = '$stream'");
	return $admin->query("SELECT lost_events FROM stream_ring.delivery_age WHERE stream = '$stream'");
}

hold_at($filler, 'backfill_read', 1, $call);
$writer->query(q{SET lock_timeout = 1; UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2});
$writer->query(q{BEGIN; UPDATE t SET v = 'late' WHERE id = 3});
is(sqlstate($node, $call), '55006', 'a second backfill of the table is refused');
let_go();
$filler->result;
$writer->query('COMMIT; RESET lock_timeout');
is( events(),
	'START, UPDATE 1:new, DELETE 2, READ 1:new, READ 3:old, READ 4:old, END, UPDATE 3:late',
	'rows that changed after they were read are read again, and an open transaction holds nothing up');

hold_at($filler, 'backfill_checked', 1, $call);
$writer->start(q{UPDATE t SET v = 'newer' WHERE id = 1});
$writer->await_blocked('Lock');
let_go();
is($writer->finish, '00000', 'a writer waits at the gate');
$filler->result;
like(events(), qr/^START, READ 1:new, READ 3:late, READ 4:old, .*UPDATE 1:newer/, 'and comes after the row that it changed');

hold_at($writer, 'before_commit', 1, q{INSERT INTO t VALUES (0, 'slow')});
$filler->start($call);
is_waiting_for('a commit that has stalled', 'a backfill waits for a commit ahead of its start mark');
let_go();
$_->result for $writer, $filler;
like(events(), qr/^INSERT 0:slow, START, READ 0:slow/, 'a row whose commit is ahead of the start mark is read');

# This writer has stored its event, and waits for a standby that is not there.
$admin->query(q{ALTER SYSTEM SET synchronous_standby_names = 'absent'; SELECT pg_reload_conf()});
$_->query('SET synchronous_commit = local') for $admin, $filler;
$node->poll_query_until('postgres', q{SELECT current_setting('synchronous_standby_names') = 'absent'});
$admin->query('CHECKPOINT');
hold_at($filler, 'backfill_read', 1, $call);
$writer->start(q{UPDATE t SET v = 'stalled' WHERE id = 4});
$writer->await_blocked('IPC');
let_go();
is_waiting_for('a commit that has stalled', 'a stalled commit on one of its rows holds it up');
$admin->query('ALTER SYSTEM RESET synchronous_standby_names; SELECT pg_reload_conf()');
$_->result for $writer, $filler;
like(events(), qr/^START, UPDATE 4:stalled, .*READ 4:stalled, END$/, 'until its outcome is known');

$writer->query('BEGIN; LOCK t');
$filler->start($call);
$filler->await_blocked('Extension');
$writer->query(q{ALTER TABLE t ALTER v TYPE text USING 'rewritten'; COMMIT});
$filler->result;
like(events(), qr/^ALTER, START, READ 0:rewritten/, 'it does not queue behind a migration');

# The table is a hundred times the ring.
$admin->query(
	q{
	TRUNCATE t;
	SELECT stream_ring.drop_capture('t', 's'), stream_ring.drop_stream('s');
	INSERT INTO t SELECT n, (SELECT string_agg(md5((n * i)::text), '') FROM generate_series(1, 20) i) FROM generate_series(1, 10000) n;
	SELECT stream_ring.create_stream('s', max_bytes => 65536), stream_ring.capture_table('t', 's');
	SELECT stream_ring.create_consumer('s', 'index');
	CREATE TABLE arrived (op text, id int);
	CREATE PROCEDURE drain() LANGUAGE plpgsql AS $$
	DECLARE
		done boolean;
	BEGIN
		WHILE done IS NOT TRUE LOOP
			PERFORM stream_ring.wait_for('s', 'index');
			WITH got AS (INSERT INTO arrived SELECT payload->>'op', key::int
			             FROM stream_ring.consume('s', 'index', auto_ack => true) RETURNING op)
			SELECT bool_or(op = 'BACKFILL_END') INTO done FROM got;
			COMMIT;
		END LOOP;
	END $$});
$filler->start($call);
is_waiting_for('consumer "index"', 'a consumer that has stopped holds it up');
ok( $node->poll_query_until(
		'postgres', 'SELECT backend_xmin IS NULL AND backend_xid IS NULL FROM pg_stat_activity WHERE pid = ' . $filler->pid),
	'it sleeps with no snapshot');
$admin->query('SELECT pg_sleep(2.5); SELECT pg_cancel_backend(' . $filler->pid . ')');
is($filler->finish, '57014', 'it can be cancelled');
like($filler->stderr, qr/backfill of table "t" is waiting for consumer "index"/, 'having told its caller of the wait');
is($admin->query('SELECT backfill_state FROM stream_ring.captures'), 'interrupted', 'which the view shows');

crash_and_restart($node);
($admin, $filler) = map { session($node) } 1 .. 2;
$filler->start($call);
$admin->query('CALL drain()');
$filler->result;
is( $admin->query('SELECT op, count(*), count(DISTINCT id) FROM arrived GROUP BY op ORDER BY op'),
	"BACKFILL_END|1|0\nBACKFILL_START|1|0\nREAD|10000|10000",
	'after a crash it resumes, and the table arrives whole with no gap');

# Each of these measures the backlog before any has added to it.
$admin->query(
	q{SELECT stream_ring.create_stream('many', max_events => 80), stream_ring.create_consumer('many', 'index')});
my @fillers = map { session($node) } 0 .. 9;
for my $i (0 .. $#fillers)
{
	$admin->query(
		"CREATE TABLE t$i (id int PRIMARY KEY); INSERT INTO t$i SELECT generate_series(1, 10);
		 SELECT stream_ring.capture_table('t$i', 'many')");
	hold_at($fillers[$i], 'backfill_read', 1, "CALL stream_ring.backfill('t$i', 'many')");
}
let_go() for @fillers;
is(lost_once_at_rest('many'), 0, 'backfills of several tables share the room in one stream');

# A batch is evicted whole, so one unfinished event holds the room of all 40.
$admin->query(
	q{
	SELECT stream_ring.create_stream('part', max_events => 100), stream_ring.create_consumer('part', 'index');
	CREATE TABLE part (id int PRIMARY KEY);
	SELECT stream_ring.capture_table('part', 'part');
	INSERT INTO part SELECT generate_series(1, 40);
	SELECT stream_ring.ack('part', 'index', max(seq)) FROM stream_ring.consume('part', 'index', 39)});
my $behind_batch = session($node);
$behind_batch->start(q{CALL stream_ring.backfill('part', 'part')});
lost_once_at_rest('part');
$admin->query('INSERT INTO part SELECT generate_series(41, 90)');
is(lost_once_at_rest('part'), 0, 'half of the stream is left to writers, though the consumer is in the middle of a batch');
$admin->query('SELECT pg_cancel_backend(' . $behind_batch->pid . ')');
$behind_batch->finish;

$admin->query(
	q{
	SELECT stream_ring.create_stream('wide', max_bytes => 262144, compression => 'none');
	SELECT stream_ring.create_consumer('wide', 'index');
	CREATE TABLE wide (id int PRIMARY KEY, v text);
	INSERT INTO wide VALUES (1, repeat('x', 80000)), (2, repeat('x', 200000));
	SELECT stream_ring.capture_table('wide', 'wide')});
$filler->start(q{CALL stream_ring.backfill('wide', 'wide')});
is(lost_once_at_rest('wide'), 0, 'a row that takes most of the stream waits for the room');
my $consume = q{SELECT string_agg(key, ',') FROM stream_ring.consume('wide', 'index', auto_ack => true)};
is($admin->query($consume), '1', 'behind the rows before it');
$admin->query(q{SELECT stream_ring.wait_for('wide', 'index')});

$admin->query('SELECT pg_cancel_backend(' . $filler->pid . ')');
$filler->finish;
is($admin->query($consume), '2', 'and goes once they are consumed');
$filler->query(q{CALL stream_ring.backfill('wide', 'wide', 'id = 0')});
is( $admin->query(q{SELECT needs_backfill, cause FROM stream_ring.captures WHERE stream = 'wide'}),
	't|a backfill was left unfinished',
	'a backfill of some rows does not make up for an unfinished one of every row');

# It is read by id, so a row can move to where the reading has been without changing its events' key.
$admin->query(
	q{CREATE TABLE users (id int PRIMARY KEY, mail text UNIQUE, name text);
	  INSERT INTO users VALUES (1, 'a@b', 'Al');
	  SELECT stream_ring.create_stream('users')});
for my $case (
	[ q{key => '{mail}', only_changed => true}, 'only_changed' ],
	[ q{key => '{mail}', skip_unchanged => true, exclude => '{id}'}, 'skip_unchanged' ],
	[ q{key => '{mail}', skip_unchanged => true}, undef ],
	[ q{key => '{mail,id}', only_changed => true}, undef ],
	[ q{key => '{mail}', exclude => '{id}'}, undef ])
{
	my ($options, $refused) = @$case;
	$admin->query("SELECT stream_ring.capture_table('users', 'users', $options)");
	my (undef, undef, $error) = $node->psql('postgres', q{CALL stream_ring.backfill('users', 'users')});
	like(
		$error,
		$refused ? qr/cannot backfill table "users" with $refused/ : qr/^$/,
		"a backfill with $options is " . ($refused ? 'refused, since it could miss a row' : 'allowed'));
}

done_testing();
