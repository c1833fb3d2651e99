# What someone on call sees of a shared consumer's keys and leases: alerts name
# the key, tell a hang from a heartbeat, and say nothing of a snooze.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(sleep time);

my $node = new_node(
	'main',
	allows_streaming => 1,
	conf => [
		"search_path = 'public, stream_ring'",
		'stream_ring.sample_seconds = 1',
		'stream_ring.recovery_periods = 2',
		'max_prepared_transactions = 1'
	]);
my $standby = new_standby($node, 'standby');
my $db = session($node);
$db->query('CREATE ROLE monitor LOGIN IN ROLE pg_monitor');
my $monitor = session($node, user => 'monitor');

# Each case has a stream of its own, with the consumer "w".
sub create
{
	my ($stream, @settings) = @_;
	my ($of_stream, $of_consumer) = map { $_ ? ", $_" : '' } @settings[ 0, 1 ];
	$db->query("SELECT create_stream('$stream'$of_stream); SELECT create_consumer('$stream', 'w', partitions => 4$of_consumer)");
	return;
}

sub send_events
{
	my ($stream, $key, $count) = @_;
	return $db->query("SELECT count(publish('$stream', '0', '$key')) FROM generate_series(1, $count)");
}

# A backlog of failed or leased events is beside the point in most cases.
sub alerts_of
{
	my ($stream) = @_;
	return $db->query(
		"SELECT string_agg(alert, ',' ORDER BY alert) FROM alerts
		WHERE stream = '$stream' AND alert NOT IN ('backlog_not_recovering', 'bounds_disagree')");
}

sub alert
{
	my ($stream, $alert) = @_;
	await($node, "SELECT count(*) = 1 FROM alerts WHERE stream = '$stream' AND alert = '$alert'");
	return $db->query("SELECT detail, hint FROM alerts WHERE stream = '$stream' AND alert = '$alert'");
}

# Does all the work that is ready, and returns the numbers of its events.
sub work
{
	my ($stream) = @_;
	return $db->query(
		"WITH c AS MATERIALIZED (SELECT lease, seq FROM claim('$stream', 'w'))
		SELECT (SELECT string_agg(seq::text, ',' ORDER BY seq) FROM c) FROM (SELECT DISTINCT lease FROM c) l, ack_lease('$stream', 'w', lease)");
}

# Most alerts take time.  So the cases first cause their trouble, and then wait together.

# Snoozes of an event, of a key whose events no claim has seen, and of a key with no events.
create('snoozed', 'max_delivery_seconds => 1');
send_events('snoozed', 'limited', 1);
$db->query(
	"SELECT snooze_event('snoozed', 'w', lease, seq, 3600) FROM claim('snoozed', 'w');
	SELECT snooze_key('snoozed', 'w', key, 3600) FROM unnest('{away,quiet}'::text[]) key");

# Two keys fail, a third is snoozed, and a fourth is healthy.
create('failing');
for my $key ([ 'small', 1 ], [ 'secret big', 5 ])
{
	send_events('failing', @{$key});
	$db->query("SELECT nack_event('failing', 'w', lease, seq, 'down', 3600) FROM claim('failing', 'w', 1)");
}
send_events('failing', 'healthy', 1);
is(work('failing'), 7, 'a healthy key goes on');
send_events('failing', 'away', 3);
$db->query("SELECT snooze_event('failing', 'w', lease, seq, 3600) FROM claim('failing', 'w', 1)");
work('failing');

# A dead key with no dead letters leaves more in the stream than the views will read.
create('full', '', 'hold_bytes => 65536');
$db->query("SELECT publish_batch('full', array_fill('0'::text, ARRAY[25000]), keys => array_fill('secret dead'::text, ARRAY[25000]))");
$db->query("SELECT nack_event('full', 'w', lease, seq, 'down', 3600) FROM claim('full', 'w', 1)");
send_events('full', 'healthy', 1);
await($node, "SELECT count(ack_lease('full', 'w', lease)) = 1 FROM claim('full', 'w')");
like(alert('full', 'hold_full'), qr/The key is "secret dead"/, 'hold_full names the key');
is( $db->query("SELECT state, lag_events, ready_age FROM consumers JOIN delivery_age USING (stream, consumer) WHERE stream = 'full'"),
	'backing off|25000|00:00:00', 'and its events are not taken for healthy ones');

# A held event expires.
create('expired');
send_events('expired', 'secret lost', 1);
$db->query(
	"SELECT nack_event('expired', 'w', lease, seq, 'down', 3600) FROM claim('expired', 'w');
	SELECT trim_stream('expired', 1)");
like(alert('expired', 'gap'), qr/^1 events .*The key is "secret lost".*skip_gap/, 'a lost held event raises gap, with its key');
send_events('expired', $_, 1) for 'secret lost', 'healthy';
is(work('expired'), 3, 'other keys go on');

# A parked event outlives the stream's copy.
create('parked', 'max_events => 5', 'max_attempts => 1');
$db->query(q{SELECT publish('parked', '"poison"', 'secret parked'); SELECT nack('parked', 'w', lease, error => 'bad') FROM claim('parked', 'w')});
for (1 .. 3)
{
	send_events('parked', 'healthy', 4);
	work('parked');
}
like(alert('parked', 'parked'), qr/The key is "secret parked"/, 'parked names the key');
is( $db->query("SELECT (SELECT first_seq > 1 FROM depth WHERE stream = 'parked'), seq, error, payload FROM held('parked', 'w', 'secret parked')"),
	't|1|bad|"poison"', 'whose payload can be read after the stream has evicted it');

# An event about a whole table waits for a failing row, and the table's later rows wait for that.
create('table');
$db->query(
	"CREATE TABLE things (id int PRIMARY KEY); SELECT capture_table('things', 'table');
	SELECT seek('table', 'w', start_at => 'latest'); INSERT INTO things VALUES (1);
	SELECT nack_event('table', 'w', lease, seq, 'down', 3600) FROM claim('table', 'w');
	TRUNCATE things; INSERT INTO things VALUES (2)");
is(work('table'), '', 'a failing row holds a TRUNCATE back');

# Captures the tables a and b of a schema that is named after the stream, and runs some SQL there.
sub capture
{
	my ($stream, $sql) = @_;
	create($stream);
	$db->query("CREATE SCHEMA $stream; SET search_path = $stream, stream_ring");
	$db->query("CREATE TABLE $_ (id int PRIMARY KEY); SELECT capture_table('$_', '$stream')") for qw(a b);
	$db->query($_) for $sql, 'RESET search_path';
	return;
}

# Table a's row 2 waits for table b's, and that for the TRUNCATE.  An added column waits for row 2, and row 4 for the column.
my %stop = (
	chain_failed => "nack_event('chain_failed', 'w', lease, seq, 'down', 3600)",
	chain_snoozed => "snooze_event('chain_snoozed', 'w', lease, seq, 3600)");
for my $stream (sort keys %stop)
{
	capture(
		$stream, "INSERT INTO b VALUES (1); SELECT $stop{$stream} FROM claim('$stream', 'w');
		TRUNCATE b; INSERT INTO b VALUES (2); INSERT INTO a VALUES (2), (3); ALTER TABLE a ADD note text; INSERT INTO a VALUES (4)");
	is(work($stream) . work($stream), 5, "$stream: only the row that waits for nothing comes");
}

# No claim has seen this snoozed row, and more events wait than the views will read.
capture('unseen', "SELECT snooze_key('unseen', 'w', '1', 3600); INSERT INTO a VALUES (1); TRUNCATE a; INSERT INTO a SELECT generate_series(2, 21000)");

# An end mark holds nothing back.  A TRUNCATE after it waits for the same key.
for my $stream (qw(marked truncated))
{
	capture($stream, "INSERT INTO a VALUES (1); SELECT snooze_event('$stream', 'w', lease, seq, 3600) FROM claim('$stream', 'w')");
	$db->query("CALL backfill('$stream.a', '$stream')");
	work($stream) for 1 .. 2;
}
$db->query('TRUNCATE truncated.a');

# A snoozed key's events fill a stream.
create('filling', "on_full => 'reject', max_events => 10");
send_events('filling', 'secret away', 9);
unlike(alert('filling', 'nearly_full'), qr/snooze/, 'nearly_full blames no snooze while there is none');
$db->query("SELECT snooze_key('filling', 'w', 'secret away', 3600)");
like(alert('filling', 'nearly_full'), qr/snoozed key[.]  The key is "secret away".*retry_now/, 'and names the key that holds the stream');

# A long job with heartbeats, a worker that has gone silent, and one that keeps an old lease busy.
create($_) for qw(beating silent busy);
send_events($_, 'secret job', 1) for qw(beating silent busy);
my %lease = map { $_ => $db->query("SELECT lease FROM claim('$_', 'w', lease_seconds => 3600, worker => 'sender')") } qw(beating silent busy);

# The alert slow takes 20 s, so the leases begin that long ago.
$db->query("UPDATE _step SET at = at - interval '20 s' WHERE worker = 'sender'");

my %seen;
my $rounds = 0;
my $end = time + 3;
while (time < $end)
{
	$rounds++;
	send_events('snoozed', 'away', 20);
	send_events('busy', "key $rounds", 1);

	# Heartbeats and the look at the alerts are one message, so that little time can pass between them.
	$seen{$_}++ for split /\n/, $db->query(
		"SELECT FROM extend_lease('beating', 'w', $lease{beating}, 3600);
		SELECT FROM ack_events('busy', 'w', $lease{busy}, ARRAY[$rounds]);
		SELECT FROM claim('busy', 'w', lease_seconds => 3600, lease => $lease{busy});
		SELECT stream || ' ' || alert FROM alerts WHERE stream = 'snoozed' OR alert IN ('hung', 'stalled', 'slow')");
	sleep 0.2;
}
is_deeply([ sort grep { $_ } keys %seen ], [ 'beating slow', 'silent hung' ], 'only the silent worker is hung, and a snooze raises nothing');

$db->query("SELECT extend_lease('beating', 'w', $lease{beating}, 3600)");
my $slow = alert('beating', 'slow');
like($slow, qr/"sender".* event 1 .*The key is "secret job"/, 'slow names the worker and the key');
unlike($slow, qr/stop|release|terminate/i, 'and does not say to stop the worker');
like(alert('silent', 'hung'), qr/without calling extend_lease.*The key is "secret job".*release[(]'silent', 'w', $lease{silent}\)/, 'hung names the key and the lease');
is(alerts_of('silent'), 'hung', 'a hung worker is not also slow or stalled');
is( $db->query("SELECT stream, events, age > '20 s', leased_at < now() - '20 s'::interval, extended_at IS NOT NULL, oldest_seq
		FROM leases WHERE worker = 'sender' ORDER BY 1"),
	"beating|1|t|t|t|1\nbusy|1|f|t|f|" . ($rounds + 1) . "\nsilent|1|t|t|f|1",
	'a lease is as old as its oldest event');

is( $db->query("SELECT key, events, attempts, snoozed, retry_at > now() + '50 min' FROM held_keys WHERE stream = 'snoozed' AND key <> 'away' ORDER BY 1"),
	"limited|1|0|t|t\nquiet|0|0|t|t", 'snoozed keys show, with events or without');
is( $db->query("SELECT state, lag_events, ready_age, held_age > '3 s' FROM consumers JOIN delivery_age USING (stream, consumer) WHERE stream = 'snoozed'"),
	'idle|' . (1 + 20 * $rounds) . '|00:00:00|t', 'their events are lag, and their consumer is not absent');
is(work('snoozed') . $db->query("SELECT retry_now('snoozed', 'w')") . work('snoozed'), '0', 'retry_now of all keys leaves snoozes alone');
is($db->query("SELECT count(*) FROM alerts WHERE stream = 'snoozed'"), 0, 'snoozed events raise nothing from the hold either');
send_events('snoozed', 'awake', 1);

# The cases above have now waited long enough.
like(alert('failing', 'failing'), qr/^2 keys .* 6 events held.  The key is "secret big"/, 'failing counts only their events, and names the key that holds most');
send_events('failing', $_, 1) for qw(small healthy);
is( $db->query("SELECT held_age = delivery_age, ready_age BETWEEN '1 us' AND held_age - '1 s' FROM delivery_age WHERE stream = 'failing'"),
	't|t', "the healthy key's delay is apart from the held ones'");
work('failing');

await($node, "SELECT max(detected_at) < now() - '3 s'::interval FROM eviction_gaps WHERE stream = 'expired'");
is(alerts_of('expired'), 'gap', 'the alert gap stays, and is the only one');
is( $db->query("SELECT state, acked_seq, lost_events, key, retry_at, parked
		FROM consumers JOIN delivery_age USING (stream, consumer) JOIN held_keys USING (stream, consumer) WHERE stream = 'expired'"),
	'parked|0|1|secret lost||f', 'while the key waits');
$db->query("SELECT skip_gap('expired', 'w')");
is(work('expired'), 2, 'skip_gap lets it go on');
is(alerts_of('expired'), '', 'and ends the alert');

await($node, "SELECT held_age > '3 s' FROM delivery_age WHERE stream = 'table'");
is(alerts_of('table'), 'blocked,failing', 'a TRUNCATE that waits is not blamed on the workers');
like(alert('table', 'failing'), qr/^1 key waits .* 1 event held/, 'failing counts only the row');
is(alerts_of('chain_failed'), 'blocked,failing', "nor are another table's rows that wait by way of their key");
like(alert('chain_failed', 'blocked'), qr/^TRUNCATE [(]seq 2[)] .* a failing key.*The key is "1".*last_error/, 'blocked names the event and the key');
for my $stream (qw(chain_snoozed unseen truncated))
{
	like(alert($stream, 'blocked'), qr/^TRUNCATE .* a snoozed key.*The key is "1".*End the snooze/, "$stream: a snooze that stops a table raises blocked");
	is(alerts_of($stream), 'blocked', "$stream: and nothing else");
	is($db->query("SELECT state, ready_age > '2 s' FROM consumers JOIN delivery_age USING (stream, consumer) WHERE stream = '$stream'"),
		'blocked|t', "$stream: the state and ready_age show it");
}
is(alerts_of('marked') . $db->query("SELECT state FROM consumers WHERE stream = 'marked'"), 'idle', 'an end mark that waits raises nothing');
$db->query("SELECT retry_now('chain_snoozed', 'w', '1')");
work('chain_snoozed') for 1 .. 8;
is(alerts_of('chain_snoozed') . $db->query("SELECT lag_events FROM delivery_age WHERE stream = 'chain_snoozed'"), '0', 'the hint gets the tables going');

# Only what matches a filter is lag.
create('filtered', '', q{headers => '{"tenant": "a"}'});
$db->query(
	q{SELECT create_consumer('filtered', 'plain', headers => '{"tenant": "a"}');
	SELECT publish('filtered', '0', 'other', headers => '{"tenant": "b"}')});
my $lag = "SELECT lag_events, delivery_age > '0', state = 'idle', filter FROM consumers JOIN delivery_age USING (stream, consumer)
	WHERE stream = 'filtered'";
is($db->query($lag), join("\n", ('0|f|t|{"headers": {"tenant": "a"}}') x 2), 'an event that does not match is not lag');
$db->query(q{SELECT publish('filtered', '0', 'k', headers => jsonb_build_object('tenant', t)) FROM unnest('{a,b,a,b}'::text[]) t});
is($db->query($lag), join("\n", ('2|t|f|{"headers": {"tenant": "a"}}') x 2), 'one that matches is');

# Leases that are empty, or have not committed.
create('open');
send_events('open', 'first', 1);
my $empty = $db->query("SELECT lease FROM claim('open', 'w', lease_seconds => 3600, worker => 'empty')");
$db->query("SELECT ack_events('open', 'w', $empty, '{1}')");
send_events('open', 'secret open', 2);
my $worker = session($node);
$worker->query("BEGIN; SAVEPOINT s; SELECT FROM claim('open', 'w', worker => 'uncommitted')");
is( $db->query("SELECT worker, worker_pid, events, age IS NULL, in_transaction, oldest_seq, oldest_key FROM leases WHERE stream = 'open' ORDER BY 1"),
	'empty|' . $db->pid . "|0|t|f||\nuncommitted|" . $worker->pid . '|2|f|t|2|secret open',
	'leases has empty leases, and those of open transactions');
like(alert('open', 'hung'), qr/The key is "secret open".*pg_terminate_backend[(]${\ $worker->pid}\)/, 'an open transaction hangs');
$worker->query("PREPARE TRANSACTION 'p'");
like(alert('open', 'hung'), qr/^A worker has kept.*pg_prepared_xacts/, 'once it is prepared, its process is not to blame');
$worker->query("ROLLBACK PREPARED 'p'");

# By now the event that was sent beside the snoozed keys is late.
like(alert('snoozed', 'delivery_age'), qr/oldest of 1 .*The key is "awake"/, 'a key that is awake still raises alerts');
like(alert('snoozed', 'stalled'), qr/^1 event is waiting/, 'and is missed if no worker takes it');

# The events that an open transaction has trimmed, and counted as lost, may yet come back.
create('trimmed', '', "on_gap => 'skip'");
send_events('trimmed', 'k', 1) for 1 .. 2;
send_events('trimmed', 'other', 1);
$worker->query("BEGIN; SELECT trim_stream('trimmed', 3); SELECT FROM claim('trimmed', 'w')");
send_events('trimmed', 'k', 1);
is(work('trimmed'), '', "a key's later event does not overtake them");
$worker->query('ROLLBACK');
is(work('trimmed'), '1,2,4', 'and comes after them once the trim is undone');

# Who learns of keys.
is( $monitor->query(
		"SELECT count(*) > 5, count(*) FILTER (WHERE detail || hint ~ 'secret|The key') FROM alerts;
		SELECT count(*) > 2, count(oldest_key) FROM leases; SELECT count(*) FROM held_keys"),
	"t|0\nt|0\n0", 'a role that may not read the stream gets no keys');
$node->wait_for_log(qr/alert $_->[0] on stream "$_->[1]".* fired/)
  for [qw(hung silent)], [qw(failing failing)], [qw(hold_full full)], [qw(gap expired)], [qw(parked parked)];
is_deeply([ grep { /(?:DETAIL|HINT): .*secret/ } split /\n/, slurp_file($node->logfile) ], [], 'nor does the server log');

my $everything = "SELECT stream, lease, worker, events, oldest_key FROM leases ORDER BY 1, 2;
	SELECT stream, key, events, parked, snoozed FROM held_keys ORDER BY 1, 2;
	SELECT stream, lag_events, lost_events, ready_age > '0', held_age > '0' FROM delivery_age ORDER BY 1";
catch_up($node, $standby);
is(ask($standby, $everything), ask($node, $everything), 'a standby shows the same');

# A held key's events and another's are evicted together, and a waiter is the first to look.
create('mixed', 'max_events => 6', "on_gap => 'skip', hold_bytes => '64kB'");
send_events('mixed', 'held', 1);
$db->query($_)
  for "SELECT nack('mixed', 'w', lease, 3600) FROM claim('mixed', 'w')",
  "SELECT count(publish('mixed', to_json(repeat('x', 70000)), k)) FROM unnest('{held,held,held,other,held}'::text[]) k",
  "SELECT wait_for('mixed', 'w', 0)";
send_events('mixed', 'later', 6);
$db->query("SELECT wait_for('mixed', 'w', 0)");
is($db->query("SELECT sum(missed) FROM claim('mixed', 'w')"), 5, 'a claim reports the loss of both keys');

done_testing();
