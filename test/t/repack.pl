# REPACK, on streams and on captured tables.  Unlike VACUUM FULL, it can rewrite
# a stream in the middle of a transaction, and a table while others write to it.

use strict;
use warnings;

use PostgreSQL::Test::Cluster;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => 'REPACK needs PostgreSQL 19' if PostgreSQL::Test::Cluster->new('probe')->pg_version->major < 19;

my $node = ledger_node('main', allows_streaming => 1, conf => ['max_prepared_transactions = 1']);
my $standby = new_standby($node, 'standby');
ask(
	$node, q{
	SELECT create_stream('orders', dedupe_ids => 10), create_stream('ring', max_bytes => 65536),
		create_stream('unused'), create_stream('ticks', durable => false, max_bytes => 1000000);
	SELECT create_consumer('orders', 'billing'), create_consumer('ring', 'slow');
	SELECT 'SELECT post(''ring'', 50), post(''orders'', 5)' FROM generate_series(1, 40) \gexec
	SELECT ack('orders', 'billing', 7), post('ticks')});
fail_in_commit($node, "SELECT post('orders', 5)");

sub problems
{
	my ($server) = @_;
	return discrepancies($server, 'orders') . discrepancies($server, 'ring', evicts => 1);
}

my $expected = inventory($node);
my $file = stream_file($node, 'orders');
for my $command ('REPACK streams.orders', 'REPACK (ANALYZE) streams.ring', 'REPACK streams.ticks', 'REPACK', 'REPACK USING INDEX')
{
	is(error_of($node, $command), '00000 ', $command);
	same_inventory(inventory($node), $expected, 'which keeps everything');
}
isnt(stream_file($node, 'orders'), $file, 'in a new file');

# A snapshot from before the concurrent form finds no rows, so a dump would lose
# them.  No dump has the alerts that were logged.
my $tables = q{
	SELECT oid::regclass FROM pg_class
	WHERE relkind = 'r' AND relnamespace::regnamespace::text ~ '^stream' AND relname <> '_logged_alert'};
is(join(' ', grep { sqlstate($node, "REPACK (CONCURRENTLY) $_") !~ /^(?:0A000|55000)$/ } split /\n/, ask($node, $tables)),
	'', "REPACK (CONCURRENTLY) refuses streams and the extension's tables");

ask($node, 'CREATE ROLE janitor; GRANT SELECT, INSERT ON streams.orders TO janitor');
is(sqlstate($node, 'SET ROLE janitor; REPACK streams.orders'), '42501', 'to read and publish is no right to REPACK');
ask($node, 'REVOKE ALL ON streams.orders FROM janitor; GRANT MAINTAIN ON streams.orders TO janitor');
is(sqlstate($node, 'SET ROLE janitor; REPACK streams.orders'), '00000', 'MAINTAIN is');

my $all = 'REPACK streams.orders; REPACK streams.ring; REPACK streams.ticks';
my $post = "SELECT post('orders', 5), post('ring', 50), post('ticks')";
for my $case (
	[ 'publishing before and after', "BEGIN; $post; $all; $post; COMMIT" ],
	[ 'a rollback', "BEGIN; $post; $all; $post; SELECT count(*) FROM streams.orders; ROLLBACK" ],
	[ 'a savepoint', "BEGIN; $all; SAVEPOINT s; $all; $post; ROLLBACK TO s; $post; COMMIT" ],
	[ 'a trim that is undone', "BEGIN; TRUNCATE streams.orders, streams.ticks; $all; ROLLBACK" ],
	[ 'a trim that is undone first', "BEGIN; SAVEPOINT s; TRUNCATE streams.orders, streams.ticks; $all; ROLLBACK TO s; COMMIT" ],
	[ 'a commit in two phases', "BEGIN; $all; PREPARE TRANSACTION 'p'; COMMIT PREPARED 'p'" ],
	[ 'a rollback in two phases', "BEGIN; $all; PREPARE TRANSACTION 'p'; ROLLBACK PREPARED 'p'" ],
	[ 'a larger dedupe window', "BEGIN; SELECT alter_stream('orders', dedupe_ids => 5000); $all; $post; COMMIT" ],
	[ 'a larger stream', "BEGIN; $all; SELECT alter_stream('ring', max_bytes => 200000); $all; $post; COMMIT" ],
	[ 'an erasure of nothing', "BEGIN; $all; SELECT erase('orders', 'no such key'); $all; COMMIT" ],
	[ 'a shrink that is undone', "BEGIN; SELECT alter_stream(s, max_events => 1) FROM unnest('{orders,ticks}'::text[]) s; $all; ROLLBACK" ])
{
	my ($name, $sql) = @$case;
	ask($node, "$sql; $post");
	is(problems($node) . discrepancies($node, 'ticks'), '', "REPACK shares a transaction with $name");
}
fail_in_commit($node, "$all; $post");
ask($node, $post);
is(problems($node) . discrepancies($node, 'ticks'), '', 'and with a failure inside COMMIT');

is( ask($node, q{
		BEGIN; SELECT FROM create_stream('fresh'), publish('fresh', '1'); REPACK streams.fresh; SELECT FROM publish('fresh', '2'); COMMIT;
		SELECT string_agg(seq || ':' || payload::text, ' ') FROM streams.fresh}),
	'1:1 2:2', 'a stream is repacked by the transaction that creates it');
is( ask($node, q{
		BEGIN; SELECT FROM trim_stream('fresh', 1); REPACK streams.fresh; COMMIT;
		SELECT string_agg(seq::text, ' ') FROM streams.fresh}),
	'2', 'a trim that commits with REPACK takes effect');
is( ask($node, q{
		BEGIN; INSERT INTO streams.unused (seq, published_at, payload) SELECT n, now(), '1' FROM generate_series(1, 5000) n;
		REPACK streams.unused; COMMIT;
		SELECT count(*), max(seq), (verify_stream('unused')).events FROM streams.unused}),
	'5000|5000|5000', 'so do restored rows');
is( ask($node, q{
		SELECT FROM publish('fresh', '3', 'gone') a, publish('fresh', '4', 'kept') b;
		BEGIN; REPACK streams.fresh; SELECT FROM erase('fresh', 'gone'); REPACK streams.fresh; COMMIT;
		SELECT string_agg(payload::text, ' ') FROM streams.fresh}),
	'2 4', 'and an erasure');

catch_up($node, $standby);
is(problems($standby), '', 'a standby follows all that');

my $last_tick = ask($node, "SELECT last_seq('ticks')");
my $interrupted = session($node);
$interrupted->query("BEGIN; $all; $post");
crash_and_restart($node);
ask($node, $post);
is(problems($node), '', 'a crash undoes an open REPACK');
cmp_ok(ask($node, 'SELECT min(seq) FROM streams.ticks'), '>', $last_tick, 'and gives out no number again');

my ($admin, $writer, $repacker, $filler) = map { session($node) } 1 .. 4;
$admin->query(
	q{
	CREATE TABLE t (id int PRIMARY KEY, v text);
	INSERT INTO t SELECT generate_series(4, 1, -1), 'old';
	SELECT create_stream('s'), capture_table('t', 's')});

# The events since the last call.
sub events
{
	return $admin->query(
		q{
		SELECT string_agg(concat(payload->>'op', ' ' || key, ':' || (payload->'new'->>'v')), ', ' ORDER BY seq) FROM streams.s;
		TRUNCATE streams.s}) =~ s/BACKFILL_//gr;
}

$admin->query($_) for 'REPACK t', 'REPACK (CONCURRENTLY) t';
is(events(), '', 'repacking a captured table publishes nothing');
$admin->query(q{BEGIN; UPDATE t SET v = 'a' WHERE id = 1; REPACK t; UPDATE t SET v = 'b' WHERE id = 1; COMMIT});
is(events(), 'UPDATE 1:a, UPDATE 1:b', 'and keeps the order of the changes around it');

# A reader's lock stops the command when it has copied the rows.  It replays the
# changes that it has missed, which must not fire the trigger again.
$writer->query('BEGIN; LOCK t IN ACCESS SHARE MODE');
$repacker->start('REPACK (CONCURRENTLY) t USING INDEX t_pkey');
await($node, "SELECT count(*) = 1 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted");
$writer->query(q{UPDATE t SET v = 'c' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (5, 'new'); COMMIT});
is($repacker->finish, '00000', 'REPACK (CONCURRENTLY) meets a writer');
is(events(), 'UPDATE 1:c, DELETE 2, INSERT 5:new', 'whose changes are published once');

# The copied rows are all new to a snapshot from before the command's end.
$writer->query('BEGIN; LOCK t IN ACCESS SHARE MODE');
$repacker->start('REPACK (CONCURRENTLY) t');
await($node, "SELECT count(*) = 1 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted");
$filler->start("SET default_transaction_isolation = 'repeatable read'; CALL backfill('t', 's')");
await($node, "SELECT count(*) = 1 FROM pg_stat_activity WHERE wait_event = 'StreamRingBackfill'");
$writer->query('COMMIT');
$_->result for $repacker, $filler;
is(events(), 'START, READ 1:c, READ 3:old, READ 4:old, READ 5:new, END', 'a backfill that waited for it reads every row');
is(ask($node, "SELECT count(*) FROM alerts WHERE stream = 's'"), 0, 'and no alert is raised');

# The manual's way to copy a table at a known position.
$writer->query("BEGIN ISOLATION LEVEL REPEATABLE READ; LOCK t IN ACCESS SHARE MODE; SELECT snapshot_seq('s')");
$repacker->start('REPACK (CONCURRENTLY) t');
await($node, "SELECT count(*) = 1 FROM pg_locks WHERE relation = 't'::regclass AND NOT granted");
is($writer->query('SELECT count(*) FROM t; COMMIT'), 4, 'a copy that locks the table before its snapshot has every row');
$repacker->result;

done_testing();
