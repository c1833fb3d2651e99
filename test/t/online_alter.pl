# alter_stream neither waits for nor blocks publishers, consumers or views.
# Growing copies nothing, and shrinking gives the disk back.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $node = ledger_node('main', allows_streaming => 1, conf => [ 'stream_ring.sample_seconds = 1', 'wal_consistency_checking = generic' ]);
my ($owner, $user) = map { session($node) } 1 .. 2;

# Any wait for a lock is a failure.  The limit only keeps a failure short.
$_->query("SET lock_timeout = '5s'") for $owner, $user;

my @changes = (
	'retention_seconds => 7200', 'max_bytes => 4000000', 'max_bytes => 200000', 'max_events => 100000',
	"on_full => 'reject'", "on_full => 'drop_oldest'", 'max_delivery_seconds => 60', 'dedupe_ids => 20000',
	'dedupe_ids => 100', "compression => '@{[ codec('zstd') ]}'", "reset => '{max_events,max_delivery_seconds,compression}'");
my @uses = (
	"SELECT publish('s', '1', dedupe_id => gen_random_uuid())",
	"INSERT INTO streams.s (payload) VALUES ('1')",
	'INSERT INTO captured SELECT coalesce(max(id), 0) + 1 FROM captured',
	"SELECT count(*) FROM read('s')", 'SELECT count(*) FROM streams.s', "SELECT wait('s', NULL, 0)",
	"SELECT count(*) FROM consume('s', 'solo', auto_ack => true)",
	"SELECT ack_lease('s', 'pool', min(lease)) FROM claim('s', 'pool') HAVING count(*) > 0",
	map { "TABLE $_" } qw(streams depth delivery_age eviction_gaps consumers leases held_keys depth_history alerts audit memory));

sub failures
{
	my ($session, @statements) = @_;
	return [ map { $session->sqlstate($_) eq '00000' && $session->stderr eq '' ? () : "$_: " . $session->stderr } @statements ];
}

for my $durable (qw(true false))
{
	$owner->query(
		qq{DROP TABLE IF EXISTS captured; SELECT drop_stream('s', true);
		SELECT create_stream('s', durable => $durable, max_bytes => 1000000, dedupe_ids => 1000);
		SELECT create_consumer('s', 'solo'), create_consumer('s', 'pool', partitions => 2), publish('s', '0');
		CREATE TABLE captured (id int PRIMARY KEY);
		CREATE TRIGGER to_stream AFTER INSERT ON captured FOR EACH ROW EXECUTE FUNCTION capture('s')});
	for my $change (@changes)
	{
		$owner->query("BEGIN; SELECT alter_stream('s', $change)");
		is_deeply(failures($user, @uses), [], "durable $durable: an open $change blocks nobody");
		$owner->query('ROLLBACK');

		my $events = $owner->query('SELECT count(*) FROM streams.s');
		$user->query(join ';', 'BEGIN', @uses, 'DECLARE c CURSOR FOR SELECT seq FROM streams.s', 'FETCH 1 FROM c');
		is_deeply(failures($owner, "SELECT alter_stream('s', $change)"), [], "durable $durable: $change waits for no open transaction");
		is($user->query('MOVE ALL IN c; \echo :ROW_COUNT' . "\nCOMMIT; SELECT count(*) FROM streams.s"),
			($events - 1) . "\n" . ($events + 3), "durable $durable: whose cursor and events are unharmed");
	}
	is($owner->query("SELECT sum(lost_events) FROM delivery_age WHERE stream = 's'"), 0, "durable $durable: no consumer lost an event");
}

$user->start("SELECT wait('s', last_seq('s'), 600)");
$user->await_blocked('Extension');
$owner->query("SELECT alter_stream('s', max_bytes => 500000); SELECT publish('s', '1')");
is($user->result, 't', 'a waiter sleeps through a change');

my $standby = new_standby($node, 'standby');
my $size = "SELECT pg_total_relation_size('streams.wrapped')";
my $digest = "SELECT count(*), md5(string_agg(seq || payload::text, '' ORDER BY seq)) FROM streams.wrapped";

sub pour
{
	my ($megabytes) = @_;
	return $owner->query("SELECT post('wrapped', 25, 10000);" x (4 * $megabytes));
}

$owner->query("SELECT create_stream('wrapped', max_bytes => 8000000, compression => 'none')");
pour(13);
my $held = ask($node, $digest);
my ($file, $lsn) = split /[|]/, ask($node, "SELECT pg_relation_filepath('streams.wrapped'), pg_current_wal_insert_lsn()");
$owner->query("SELECT alter_stream('wrapped', max_bytes => 16000000)");
is(ask($node, "SELECT pg_relation_filepath('streams.wrapped'), pg_current_wal_insert_lsn() - '$lsn' < 400000"),
	"$file|t", 'growing a wrapped stream keeps its file, and logs next to nothing');
is(ask($node, $digest), $held, 'it keeps every event');
my $first_seq = "SELECT first_seq FROM depth WHERE stream = 'wrapped'";
my $oldest = ask($node, $first_seq);
pour(7);
is(ask($node, $first_seq), $oldest, 'and the new room is there at once');
pour(12);
is(discrepancies($node, 'wrapped', evicts => 1), '', 'the larger stream wraps');
cmp_ok(ask($node, $size), '<=', 16_000_000 * 1.02 + 2**20, 'within its bound');

# Nothing is published after this change, and a snapshot stays open.
$user->query('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT count(*) FROM ledger');
$owner->query("SELECT alter_stream('wrapped', max_bytes => 2000000)");
is(ask($node, "SELECT bytes BETWEEN 1800000 AND 2000000 FROM depth WHERE stream = 'wrapped'"), 't', 'shrinking keeps the newest events that fit');
$held = ask($node, $digest);
ok($node->poll_query_until('postgres', "$size <= 2000000 * 1.02 + 1048576"), 'the disk comes back by itself');
is(ask($node, $digest), $held, 'with the same events');
$user->query('COMMIT');
catch_up($node, $standby);
is(ask($standby, $digest), $held, 'also on a standby');
cmp_ok(ask($standby, $size), '<=', 2_000_000 * 1.02 + 2**20, 'whose disk comes back too');

my $writers = start_writers($node, 'wrapped');
for (1 .. 12)
{
	$owner->query("SELECT alter_stream('wrapped', max_bytes => " . (200_000 + int rand 5_000_000) . ')');
	pour(1);
	$owner->query('VACUUM streams.wrapped') if rand() < 0.5;
}
$node->stop('immediate');
$writers->kill_kill;
$node->start;
is(discrepancies($node, 'wrapped', evicts => 1), '', 'a stream that is resized under load survives a crash');
catch_up($node, $standby);
is(ask($standby, $digest), ask($node, $digest), 'and its standby agrees');

done_testing();
