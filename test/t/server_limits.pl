# A server with too few slots or too small a pool for its streams.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main', conf => [ 'stream_ring.max_streams = 4', 'stream_ring.max_memory = 16MB' ]);

sub restart_with
{
	my ($setting) = @_;
	$node->append_conf('postgresql.conf', "stream_ring.$setting");
	$node->restart;
	return;
}

ask($node, "SELECT create_stream('s' || n), post('s' || n, 10) FROM generate_series(1, 4) n");
my $too_many = qr/^53400 .*stream_ring[.]max_streams/s;
like(error_of($node, "SELECT create_stream('s5')"), $too_many, 'a stream beyond max_streams is refused');
is(ask($node, 'SELECT count(*) FROM streams'), 4, 'and leaves nothing');
is(sqlstate($node, "SELECT alter_stream('s1', max_bytes => 100000); VACUUM FULL streams.s2"), '00000', 'streams are altered and rewritten at the limit');
is(sqlstate($node, "SELECT drop_stream('s4'); BEGIN; SELECT create_stream('undone'); ROLLBACK; SELECT create_stream('s5')"),
	'00000', 'a drop and a rollback each free a slot');
ask($node, "SELECT post('s5', 10)");
my $expected = inventory($node);

restart_with('max_streams = 2');
my @streams = qw(s1 s2 s3 s5);
my @refused = grep { error_of($node, "SELECT read('$_')") =~ $too_many } @streams;
is(scalar @refused, 2, 'under a lower limit, the streams beyond it say why they cannot be opened');
like(error_of($node, 'TABLE depth'), qr/^00000 WARNING: (?=.*"$refused[0]")(?=.*"$refused[1]")/s, 'the views warn of them, and carry on');
is(error_of($node, "VACUUM FREEZE streams.$refused[0]; VACUUM FULL streams.$refused[1]"), '00000 ', 'vacuum needs no slot');
is(sqlstate($node, "BEGIN; SELECT drop_stream('$refused[0]'); ROLLBACK"), '00000', 'nor does a drop');
restart_with('max_streams = 10');
same_inventory(inventory($node), $expected, 'all return under a higher limit');

# The window grows while the ring still has its old size.
ask(
	$node, q{
	SELECT create_stream('full', durable => false, max_bytes => 15000000, dedupe_ids => 1000);
	SELECT count(publish('full', to_json(repeat('x', 1000)), dedupe_id => n)) FROM generate_series(1, 15000) n});
my $repeat = "SELECT publish_batch('full', '[1]', dedupe_ids => '{15000}')";
is(sqlstate($node, "SELECT alter_stream('full', max_bytes => 4000000, dedupe_ids => 50000)"),
	'SR004', 'trading ring for ids in one step needs room for both');
is(ask($node, $repeat), 0, 'and the refusal forgets no id');
ask($node, "SELECT alter_stream('full', max_bytes => 4000000); SELECT alter_stream('full', dedupe_ids => 50000)");
is(ask($node, $repeat), 0, 'two steps need no more');
is(sqlstate($node, "SELECT alter_stream('full', max_bytes => 15000000, dedupe_ids => 1000)"), 'SR004', 'trading ids for ring in one step needs room for both');

# A view would run upkeep, which also frees memory, so the pool is probed with a stream.
my $probe = "BEGIN; SELECT create_stream('probe', durable => false, max_bytes => 11000000); ROLLBACK";
my $three = "SELECT publish_batch('full', '[1, 2, 3]', dedupe_ids => '{14998, 14999, 15000}')";
fail_in_commit($node, "SELECT alter_stream('full', dedupe_ids => 1); SELECT publish('full', '1', dedupe_id => 'failed')");
is(sqlstate($node, $probe) . ' ' . ask($node, $three), 'SR004 0', 'a smaller window that fails to commit forgets no id');
ask($node, "BEGIN; SELECT alter_stream('full', dedupe_ids => 2); SELECT publish('full', '1', dedupe_id => 'own'); COMMIT");
is(sqlstate($node, $probe), '00000', 'one that commits frees its memory at once');
is(ask($node, "SELECT publish_batch('full', '[1]', dedupe_ids => '{own}'); $three; SELECT drop_stream('full')"),
	"0\n2", 'and keeps the latest ids');

# The window outlives the rollback until upkeep, and the ring has yet to grow.
ask($node, "SELECT create_stream('a', durable => false, max_bytes => 5000000)");
my $alterer = session($node);
my $create_b = "SELECT create_stream('b', durable => false, max_bytes => 11000000)";
$alterer->query("BEGIN; SELECT alter_stream('a', dedupe_ids => 50000)");
is(sqlstate($node, $create_b), 'SR004', 'a window that is not yet committed has its memory');
$alterer->query("SELECT publish('a', '1', dedupe_id => 1); ROLLBACK");
my $fill = "SELECT count(publish(s, to_json(repeat('x', 1000)))) FROM unnest('{a, b}'::text[]) s, generate_series(1, 11000)";
like(sqlstate($node, $create_b) eq '00000' ? sqlstate($node, $fill) : 'refused',
	qr/^(refused|00000)$/, 'a window that was rolled back does not overrun the pool');
ask($node, "TABLE depth; SELECT drop_stream('b', true); $create_b");
is(sqlstate($node, "$fill; SELECT drop_stream('a'), drop_stream('b')"), '00000', 'and upkeep frees it');

ask(
	$node, q{
	SELECT create_stream('large', durable => false, max_bytes => 8000000), create_stream('small', durable => false, max_bytes => 65536),
		create_stream('ids', dedupe_ids => 50000);
	SELECT publish('large', '1'), publish('ids', '1', dedupe_id => 1), post('s2', 4000, 1000)});
restart_with('max_memory = 1MB');
my $no_room = qr/^SR004 .*stream_ring[.]max_memory/s;
like(error_of($node, "SELECT publish('large', '2')"), $no_room, 'a memory-only stream that no longer fits the pool says so');
like(error_of($node, "SELECT publish('ids', '2', dedupe_id => 2)"), $no_room, 'as does a dedupe window');
is(ask($node, "SELECT count(*) FROM read('ids')"), 1, 'whose events can still be read');
is(ask($node, "SELECT publish('small', '1'); SELECT count(*) FROM read('small')"), 1, 'one that fits works');
is(ask($node, "SELECT post('s2', 2000, 1000)") . discrepancies($node, 's2'), '', 'a durable stream does without the memory');
is(ask($node, 'SELECT count(*) FROM depth; SELECT reserved_bytes <= pool_bytes AND used_bytes <= pool_bytes FROM memory'),
	"7\nt", 'the views answer, and the pool holds its bound');
is( ask(
		$node, q{
		SELECT alter_stream('large', max_bytes => 65536), alter_stream('ids', dedupe_ids => 10);
		SELECT publish('large', '2'), publish('ids', '1', dedupe_id => 1), publish('ids', '2', dedupe_id => 2);
		SELECT seq > 1 FROM read('large'); SELECT count(*) FROM read('ids')}),
	"t\n2", 'shrinking brings both back into use');

restart_with('max_memory = 16MB');
ask($node, "SELECT alter_stream('large', max_bytes => 8000000)");
restart_with('max_memory = 1MB');
my $shrink = "SELECT alter_stream('large', max_bytes => 65536, dedupe_ids => 10)";
like(error_of($node, "BEGIN; $shrink; SELECT publish('large', '3')"), $no_room, 'a shrink makes no room until it commits');
is(sqlstate($node, "BEGIN; $shrink; ROLLBACK"), '00000', 'but needs none for the old size, even if it adds a window');
is(sqlstate($node, "$shrink; SELECT publish('large', '3', dedupe_id => 3)"), '00000', 'and then at once');

done_testing();
