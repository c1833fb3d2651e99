# Real soaks: each policy, the ways to fail, and interruptions.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => 'stream_ring.sample_seconds = 1');
my $db = session($node);
my $scratch = q{SELECT stream FROM stream_ring.streams WHERE stream LIKE '\_soak%'};

$db->query('CREATE ROLE team LOGIN; GRANT CREATE ON SCHEMA streams TO team');

# Starts a soak on a new stream, as an ordinary role with no search_path.
sub start_soak
{
	my ($stream, $settings, $arguments) = @_;
	my $session = session($node, user => 'team');
	$session->query("SET search_path = ''; SELECT stream_ring.create_stream('$stream', $settings)");
	$session->start("CALL stream_ring.soak('$stream', $arguments)");
	return $session;
}

sub outcome
{
	my ($session) = @_;
	my %outcome;
	@outcome{qw(verdict predicted measured capacity backlog growth shed detail)} = split /[|]/, $session->result;
	note $session->stdout;
	return \%outcome;
}

sub audited
{
	my ($stream, $point) = @_;
	return $db->query("SELECT verdict FROM stream_ring.audit WHERE stream = '$stream' AND point = '$point'");
}

sub scratch_of
{
	my ($session) = @_;
	my $query = $scratch . " AND stream LIKE '\\_soak\\_" . $session->pid . "\\_%'";
	$node->poll_query_until('postgres', "SELECT EXISTS ($query AND published_events > 0)") or BAIL_OUT('no soak began');
	return $db->query($query);
}

# Events arrive at 3,000 a second and leave at 1,000.  The pool has no room for
# a second "newest" at its full size.
my $small = 'max_bytes => 1048576';
my %cases = (
	oldest => [ "$small, max_events => 3000", 1 ],
	newest => [ "max_events => 2000, on_full => 'drop_newest', durable => false", 2 ],
	reject => [ "$small, max_events => 2000, on_full => 'reject', retention_seconds => 1, max_delivery_seconds => 2", 2 ],
	aged => [ "$small, retention_seconds => 1, on_full => 'drop_newest', dedupe_ids => 100", 1 ],
	bytes => [ "$small, durable => false", 1048576 / 244 / 3000 ]);
my %soaks = map { $_ => start_soak($_, $cases{$_}[0], '3000, 1000') } keys %cases;
my $stale = start_soak('stale', "$small, max_events => 2000, on_full => 'reject', max_delivery_seconds => 1", '3000, 1000');

# Someone else takes half of the events, so the drain rate is not the one stated.
my $disturbed = start_soak('disturbed', "$small, max_events => 2000, on_full => 'reject'", '3000, 1000');
my $helper = session($node);
my $disturbed_scratch = scratch_of($disturbed);
$helper->start("SELECT count(*) FROM stream_ring.consume_text('$disturbed_scratch', 'soak', 50, auto_ack => true); SELECT pg_sleep(0.05);" x 160);
is($db->query("SELECT count(*) FROM stream_ring.audit WHERE stream = '$disturbed_scratch'"), 0, 'a scratch stream is not audited');

for my $name (sort keys %cases)
{
	my $outcome = outcome($soaks{$name});
	is($outcome->{verdict}, 'pass', "$name passes");
	cmp_ok(abs($outcome->{measured} / $cases{$name}[1] - 1), '<', 0.1, "$name levels off where theory says");
	cmp_ok($outcome->{shed}, '>', 0, "$name sheds events");
	is(audited($name, 'soak'), 'pass', "$name shows in the audit");
}
like($soaks{oldest}->stderr, qr/NOTICE: +[\d.]+ of \d+ s: backlog \d+ events/, 'a soak shows its progress');

like(
	join(': ', @{ outcome($stale) }{qw(verdict detail)}),
	qr/^fail: .* max_delivery_seconds is 1/,
	'a capacity too large for max_delivery_seconds fails');
like(
	join(': ', @{ outcome($disturbed) }{qw(verdict detail)}),
	qr/^fail: .* should have stayed at 2/,
	'a delivery age that misses the prediction fails');
$helper->finish;

is(audited('stale', 'soak'), 'fail', 'the audit shows a failure');
is(audited('stale', 'delivery age') . audited('reject', 'delivery age'), 'failpass', "the audit uses a soak's drain rate");
$db->query("SELECT stream_ring.alter_stream('oldest', max_events => 4000)");
is(audited('oldest', 'soak'), 'unknown', 'a pass does not cover other settings');
$db->query("SELECT stream_ring.alter_stream('oldest', max_events => 3000)");
$db->query("CALL stream_ring.soak('oldest', 3000, 1000, 0.1)");
is(audited('oldest', 'soak'), 'pass', 'an inconclusive run does not erase a pass');

is($db->query($scratch), '', 'finished soaks leave no stream');
is($db->query('SELECT sum(published_events) FROM stream_ring.streams'), 0, 'the real streams are untouched');
unlike(PostgreSQL::Test::Utils::slurp_file($node->logfile), qr/stream_ring: alert/, 'scratch streams raise no alerts');

my $reserved = 'SELECT reserved_bytes FROM stream_ring.memory';
$db->query('SELECT stream_ring.drop_stream(stream) FROM stream_ring.streams');

# The worker is held off, to show that a cancelled soak cleans up by itself.
$db->query('ALTER SYSTEM SET stream_ring.sample_seconds = 3600; SELECT pg_reload_conf()');
my $cancelled = start_soak('cancelled', "$small, durable => false", '30, 10, 600');
scratch_of($cancelled);
$node->poll_query_until('postgres',
	"SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND pid = " . $cancelled->pid);
is($cancelled->finish, '57014', 'a cancelled soak reports the cancellation');
is($db->query($scratch), '', 'and has dropped its scratch stream');
$db->query('ALTER SYSTEM RESET stream_ring.sample_seconds; SELECT pg_reload_conf()');

my $terminated = start_soak('terminated', "$small, durable => false", '30, 10, 600');
scratch_of($terminated);
$db->query('SELECT pg_terminate_backend(' . $terminated->pid . ')');
ok($node->poll_query_until('postgres', "SELECT NOT EXISTS ($scratch)"), 'the worker cleans up after a terminated soak');

$db->query('SELECT stream_ring.drop_stream(stream) FROM stream_ring.streams');
ok($node->poll_query_until('postgres', $reserved, '0'), 'all the memory is back in the pool');

done_testing();
