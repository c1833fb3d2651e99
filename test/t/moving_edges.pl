# Moving streams that are full, old or were in use, and moves that go wrong.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my @conf = ("search_path = 'public, stream_ring'", 'wal_receiver_status_interval = 1');
my $old = new_node('old', allows_streaming => 'logical', conf => [ @conf, 'synchronous_commit = off', 'wal_writer_delay = 10s' ]);
my $new = new_node('new', conf => \@conf);
my ($host, $port) = ($old->host, $old->port);
ask(
	$new, qq{
	CREATE EXTENSION dblink;
	CREATE SERVER old FOREIGN DATA WRAPPER dblink_fdw OPTIONS (host '$host', port '$port', dbname 'postgres');
	CREATE USER MAPPING FOR CURRENT_USER SERVER old});

sub on_both
{
	my ($sql) = @_;
	ask($_, $sql) for $old, $new;
	return;
}

# Publishes one event to a transaction, until the stream refuses.
sub fill
{
	my ($stream, $payload) = @_;
	sqlstate($old, "DO \$\$ BEGIN FOR i IN 1 .. 100000 LOOP PERFORM publish('$stream', to_json($payload), i % 3); COMMIT; END LOOP; END \$\$") eq 'SR003'
	  or die "$stream is not full";
	return;
}

on_both("SELECT create_stream('kept', on_full => 'reject', retention_seconds => 0.05)");
ask($old, "SELECT create_consumer('kept', 'late'); SELECT publish('kept', '1'); SELECT pg_sleep(0.1)");
ask($new, "SELECT start_following('kept'); SELECT follow('kept', 'old'); SELECT scrub_stream('kept'); SELECT take_over('kept', 'old')");
is(sqlstate($new, "SELECT consume('kept', 'late')") . ask($new, 'SELECT count(*) FROM streams.kept'), '000001',
	'under reject, an unacknowledged event that is past its age comes along');
like(error_of($new, "SELECT $_('kept', 'old')"), qr/^55000 .*taken over already/s, "a late $_ does not advise to start again") for qw(follow take_over);
ask($new, "SELECT publish('kept', '2'); SELECT start_following('kept')");
like(error_of($new, "SELECT take_over('kept', 'old')"), qr/^55000 .*RESET [(]following[)]/s, 'nor is a second move let discard newer events');
is(ask($new, "ALTER TABLE streams.kept RESET (following); SELECT count(*) FROM consume('kept', 'late')"), 2, 'which are still there');
crash_and_restart($old);
is(sqlstate($old, "SELECT publish('kept', '2')"), '55000', 'the old stream stays closed through a crash, though commits are asynchronous');
is(ask($old, "SELECT alert FROM alerts WHERE stream = 'kept'"), 'not_replicated', 'and one alert says so');

on_both(
	q{
	CREATE ROLE author; CREATE FUNCTION theirs(event[]) RETURNS integer RETURN 0; ALTER FUNCTION theirs OWNER TO author;
	SELECT create_stream('handled'), create_consumer('handled', 'copied', handler => 'theirs', paused => true)});
ask(
	$old, q{
	SELECT create_consumer('handled', 'own', handler => 'theirs', owner => 'author', paused => true),
		create_consumer('handled', 'raised', handler => 'theirs', paused => true), create_consumer('handled', 'plain')});
ask($new, "SELECT start_following('handled'); SET client_min_messages = error; SELECT take_over('handled', 'old')");
is(ask($new, "SELECT string_agg(consumer, ' ' ORDER BY consumer) FROM consumers WHERE stream = 'handled' AND handler IS NOT NULL"),
	'copied own', "the old server cannot have one role's function run as another here");

on_both("SELECT create_stream('full', on_full => 'reject', max_bytes => '128kB'), create_consumer('full', 'c')");
ask($new, "SELECT start_following('full')");
for (1 .. 3)
{
	ask($old, "SELECT count(*) FROM consume('full', 'c', 400, auto_ack => true)");
	fill('full', 'repeat(md5(i::text), 3)');
	ask($new, "SELECT follow('full', 'old')");
}
is(ask($new, "SELECT alert FROM alerts WHERE stream = 'full'"), 'not_replicated', "a follower's idle consumers raise no alert");
ask($new, "SELECT take_over('full', 'old')");
my $backlog = "SELECT lag_events, lost_events FROM delivery_age WHERE (stream, consumer) = ('full', 'c')";
is(ask($new, $backlog), ask($old, $backlog), 'a full stream of short batches fits its copy');

# This copy has lost an event to bounds that were lower for a moment.
on_both("SELECT create_stream('packed', on_full => 'reject', max_events => 10), create_consumer('packed', 'c')");
ask($old, "SELECT publish('packed', '1');" x 3);
ask($new, "SELECT start_following('packed'); SELECT follow('packed', 'old');
	SELECT alter_stream('packed', on_full => 'drop_oldest', max_events => 1); SELECT alter_stream('packed', on_full => 'reject', max_events => 10)");
like(error_of($new, "SELECT take_over('packed', 'old')"), qr/^SR003 .*do not fit the copy/s, 'a take-over that would cost a promised event fails');
ask($new, "SELECT start_following('packed'); SELECT take_over('packed', 'old')");
is(ask($new, "SELECT seq FROM consume('packed', 'c', 1)"), 1, 'and a fresh copy mends it');

on_both("SELECT create_stream('used'), create_consumer('used', 'gone'), create_consumer('used', 'stays')");
ask($old, "SELECT drop_consumer('used', 'gone'), publish('used', '1', 'wanted');" . "SELECT publish('used', '1', 'other');" x 5);
ask($new, "SELECT publish('used', '1', 'other');" x 3);
my $reader = session($new);
my $wanted = "SELECT count(*) FROM read('used', 0, keys => '{wanted}')";
$reader->query($wanted);
ask($new, "SELECT start_following('used'); SELECT follow('used', 'old')");
is($reader->query($wanted), 1, 'a filtered reader forgets what it knew of the numbers before the copy');

my $failure = error_of($new, "SELECT follow('used', 'host=$host port=$port dbname=missing password=' || reverse('terces'))");
like($failure, qr/^08001 /, 'a connection fails');
unlike($failure . slurp_file($new->logfile), qr/secret/, 'and its password is neither shown nor logged');

my $idler = session($old);
$idler->query('BEGIN; TABLE streams.used');
is(sqlstate($new, "SET lock_timeout = '50ms'; SELECT take_over('used', 'old')"), '55P03', 'lock_timeout bounds the wait on the old server');
$idler->query('COMMIT');
is(ask($new, "SET client_min_messages = error; SELECT FROM take_over('used', 'old'); SELECT consumer FROM consumers WHERE stream = 'used'"),
	'stays', 'a consumer that was dropped during the move does not come back');

on_both("SELECT create_stream('wrapped', max_events => 1)");
ask($old, "SELECT publish('wrapped', '1');" x 3);
ask($new, "SELECT start_following('wrapped'); SELECT follow('wrapped', 'old')");
is(ask($old, "SELECT count(*) FROM eviction_gaps WHERE stream = 'wrapped'"), 0, "what went before the copy began is no reader's loss");

on_both("SELECT create_stream('lapped', max_events => 5), create_consumer('lapped', 'c')");
my $five = "SELECT publish_batch('lapped', '[1, 2, 3, 4, 5]');";
ask($old, $five);
ask($new, "SELECT start_following('lapped'); SELECT follow('lapped', 'old')");
ask($old, $five x 2);
ask($new, "SELECT take_over('lapped', 'old'); $five");
is(ask($new, "SELECT min(first_seq), max(last_seq), sum(events), bool_and(events = last_seq - first_seq + 1) FROM eviction_gaps WHERE stream = 'lapped'"),
	'1|15|15|t', 'gaps from before and after the move do not overlap');

on_both("SELECT create_stream('ticks', durable => false, max_bytes => 65536)");
ask($old, "SELECT publish('ticks', '1')");
ask($new, "SELECT start_following('ticks'); SELECT follow('ticks', 'old'); BEGIN; SELECT take_over('ticks', 'old'); ROLLBACK");
$new->restart;
is(ask($new, "SELECT take_over('ticks', 'old'); SELECT count(*) FROM streams.ticks"), "1\n1", 'a memory-only follower that restarts can try again');

# The first copy is take_over's own, and a row is still on its way.
on_both(
	q{SELECT create_stream('changes'); CREATE TABLE items (id integer PRIMARY KEY);
	CREATE TRIGGER to_stream AFTER INSERT ON items FOR EACH ROW EXECUTE FUNCTION capture('changes');
	ALTER TABLE items ENABLE ALWAYS TRIGGER to_stream});
ask($old, 'ALTER SYSTEM SET synchronous_commit = on; SELECT pg_reload_conf(); CREATE PUBLICATION items FOR TABLE items');
ask($new, "SELECT start_following('changes'); CREATE SUBSCRIPTION items CONNECTION \$\$" . $old->connstr('postgres') . '$$ PUBLICATION items');
await($new, "SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel");
is(sqlstate($new, "BEGIN; ALTER SUBSCRIPTION items DISABLE; SELECT take_over('changes', 'old')"), '55000',
	'take_over refuses while a subscription to the old server is disabled');
ask($new, "SELECT start_following('changes')");
my ($obstacle, $mover) = (session($new), session($new));
$obstacle->query('BEGIN; LOCK items');
ask($old, 'INSERT INTO items VALUES (1)');
$mover->start("SET statement_timeout = '${PostgreSQL::Test::Utils::timeout_default}s'; SELECT take_over('changes', 'old')");
await($new, "SELECT wait_event = 'PgSleep' FROM pg_stat_activity WHERE pid = " . $mover->pid);
$obstacle->query('COMMIT');
is($mover->finish, '00000', 'take_over does not lock out the subscription that it waits for');
is(ask($new, 'SELECT count(*) FROM streams.changes'), 1, 'and the row has one event');

done_testing();
