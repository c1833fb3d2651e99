# Shared consumers of release 1.1.0 are caught in mid-lease.  After an update or
# a restore they do each event once, in the order of its key, and count
# as lost exactly those that nobody did.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => "release 1.1.0 is built from git's history, which is not here" unless released_install('1.1.0');

my $seed = seed();
my $node = ledger_node('main', install_path => released_install('1.1.0'));

# Each stream has one consumer, c.  An event's payload is its number.
ask(
	$node, q{
	CREATE TABLE done (id serial, stream text, seq bigint, key text, attempt integer);
	CREATE TABLE in_hand (stream text, lease bigint, seq bigint, key text, attempt integer);
	CREATE TABLE told (stream text, missed bigint);
	CREATE FUNCTION fill(s text, keys text[]) RETURNS void LANGUAGE sql AS $$
		SELECT count(publish(s, to_json(last_seq(s) + n), k)) FROM unnest(keys) WITH ORDINALITY u (k, n) $$;
	CREATE FUNCTION take(s text, events integer) RETURNS bigint LANGUAGE sql AS $$
		WITH got AS (SELECT * FROM claim(s, 'c', events, 3600)),
			kept AS (INSERT INTO in_hand SELECT s, lease, seq, key, attempt FROM got),
			noted AS (INSERT INTO told SELECT s, missed FROM got WHERE missed > 0)
		SELECT max(lease) FROM got $$;
	CREATE FUNCTION settle(s text, l bigint, through bigint) RETURNS void LANGUAGE sql AS $$
		WITH ended AS (DELETE FROM in_hand WHERE (stream, lease) = (s, l) RETURNING *)
		INSERT INTO done (stream, seq, key, attempt) SELECT s, seq, key, attempt FROM ended WHERE seq <= through ORDER BY seq $$;
	CREATE FUNCTION finish(s text, l bigint, through bigint = 9223372036854775807) RETURNS void LANGUAGE sql STRICT AS $$
		SELECT ack_lease(s, 'c', l, least(through, max(seq))) FROM in_hand WHERE (stream, lease) = (s, l);
		SELECT settle(s, l, through) $$;
	CREATE FUNCTION fail(s text, l bigint, seconds integer, failed bigint = NULL) RETURNS void LANGUAGE sql AS $$
		SELECT nack(s, 'c', l, seconds, 'no good', failed); SELECT settle(s, l, failed - 1) $$;
	CREATE FUNCTION drain(s text) RETURNS void LANGUAGE plpgsql AS $$
	DECLARE
		l bigint;
	BEGIN
		FOR l IN SELECT DISTINCT lease FROM in_hand WHERE stream = s LOOP
			PERFORM finish(s, l);
		END LOOP;
		PERFORM retry_now(s, 'c');
		LOOP
			l := take(s, 20);
			EXIT WHEN l IS NULL;
			PERFORM finish(s, l);
		END LOOP;
	END $$;

	-- What a worker or an operator might do next.
	CREATE FUNCTION act(s text) RETURNS void LANGUAGE plpgsql AS $$
	DECLARE
		e CONSTANT in_hand := (SELECT h FROM in_hand h WHERE stream = s ORDER BY random() LIMIT 1);
		dice CONSTANT double precision := random();
	BEGIN
		IF dice < 0.2 THEN
			PERFORM fill(s, ARRAY(SELECT 'k' || nullif(floor(random() * 12), 0) FROM generate_series(1, 12)));
		ELSIF dice < 0.6 OR e IS NULL THEN
			PERFORM take(s, 1 + (random() * 8)::integer);
		ELSIF dice < 0.8 THEN
			PERFORM finish(s, e.lease);
		ELSIF dice < 0.86 THEN
			PERFORM finish(s, e.lease, e.seq);
		ELSIF dice < 0.93 THEN
			PERFORM fail(s, e.lease, (random() < 0.5)::integer * 3600, e.seq);
		ELSIF dice < 0.98 THEN
			PERFORM fail(s, e.lease, 0);
		ELSE
			PERFORM alter_consumer(s, 'c', partitions => partitions % 5 + 2) FROM consumers WHERE stream = s;
			DELETE FROM in_hand WHERE stream = s;
		END IF;
	END $$});

ask(
	$node, q{
	-- Partitions at different places, two layouts behind them, and two leases.
	SELECT create_stream('spread', max_events => 600, on_full => 'reject'), create_consumer('spread', 'c', partitions => 3);
	SELECT format('SELECT fill(''spread'', ARRAY[%L])', 'k' || nullif(i % 17, 0)) FROM generate_series(1, 600) i \gexec
	SELECT finish('spread', take('spread', 50)), alter_consumer('spread', 'c', partitions => 5);
	SELECT finish('spread', take('spread', 30)), alter_consumer('spread', 'c', partitions => 2);
	SELECT take('spread', 210), take('spread', 5);

	-- The lease on 3 and 5 has put 4 into the hold, and event 1 is leased from the hold.
	SELECT create_stream('holding'), create_consumer('holding', 'c', partitions => 1), fill('holding', '{a,a,b,a,b,a}');
	SELECT fail('holding', take('holding', 1), 3600, 1);
	SELECT take('holding', 2);
	SELECT create_stream('retrying'), create_consumer('retrying', 'c', partitions => 1), fill('retrying', '{a,a,b}');
	SELECT fail('retrying', take('retrying', 1), 0, 1);
	SELECT take('retrying', 1);

	-- The hold has no room for event 2, which fails twice.
	SELECT create_stream('in_place'), create_consumer('in_place', 'c', partitions => 1, hold_bytes => 65536);
	SELECT publish('in_place', '1', 'b'), publish('in_place', to_json(repeat('x', 70000)), 'a'), publish('in_place', '3', 'a'), publish('in_place', '4', 'b');
	SELECT fail('in_place', take('in_place', 2), 0, 2);
	SELECT fail('in_place', take('in_place', 2), 3600, 2);

	-- Of the evicted events some are done, some leased and some lost.
	SELECT create_stream('evicting'), create_consumer('evicting', 'c', partitions => 4, on_gap => 'skip');
	SELECT fill('evicting', ARRAY(SELECT 'k' || i % 16 FROM generate_series(1, 100) i));
	SELECT finish('evicting', take('evicting', 20)), take('evicting', 18);
	SELECT trim_stream('evicting', 60);

	-- The same after a change of partitions, which began a run at event 11.
	SELECT create_stream('changed'), create_consumer('changed', 'c', partitions => 1, on_gap => 'skip');
	SELECT fill('changed', array_fill(NULL::text, '{30}'));
	SELECT finish('changed', take('changed', 10)), alter_consumer('changed', 'c', partitions => 2);
	SELECT finish('changed', take('changed', 8));
	SELECT trim_stream('changed', 20);

	-- A loss is on record, and no worker has been told of it.
	SELECT create_stream('untold'), create_consumer('untold', 'c', partitions => 1, on_gap => 'skip'), fill('untold', '{a,b,c}');
	SELECT trim_stream('untold', 3);
	SELECT take('untold', 1);

	-- A plain consumer was handed events that are gone now.
	SELECT create_stream('plain'), create_consumer('plain', 'c'), fill('plain', '{a,b,c}');
	SELECT count(*) FROM consume('plain', 'c', 2);
	SELECT trim_stream('plain', 2)});

for my $n (1 .. (is_long_run() ? 100 : 12))
{
	my $bound = $n % 2 ? 'max_events => 60' : 'max_events => 10000';
	ask(
		$node, qq{
		SELECT setseed((($seed + $n) % 1000) / 1000.0);
		SELECT create_stream('random$n', $bound), create_consumer('random$n', 'c', partitions => 3, on_gap => 'skip', max_attempts => 1000);
		SELECT 'SELECT act(''random$n'')' FROM generate_series(1, 150) \\gexec});
}

# Each stream gets one more event at the end.
ask($node, 'CREATE TABLE published AS SELECT stream, last_seq(stream) + 1 AS events FROM streams');
my $progress = q{
	SELECT stream, lag_events, lost_events, held_events, last_error FROM delivery_age JOIN consumers USING (stream, consumer)
	WHERE stream <> 'in_place' ORDER BY 1};
my @before = split /\n/, ask($node, $progress);
my $first_to_do = ask($node, "SELECT min(seq) FROM streams.spread WHERE seq NOT IN (SELECT seq FROM done WHERE stream = 'spread')");
my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
$node->command_ok([ 'pg_dump', '--format=custom', "--file=$dump", $node->connstr('postgres') ], 'release 1.1.0 makes a dump');

$node->stop;
use_install($node, undef);
$node->start;
ask($node, "CREATE DATABASE $_ TEMPLATE postgres", 'template1') for qw(before during);
my $overfill = "SELECT publish_batch('spread', (SELECT json_agg(i) FROM generate_series(1, $first_to_do) i))";
my $fill = $overfill =~ s/series[(]1/series(2/r;
is(join(' ', map { sqlstate($node, $_, dbname => 'before') } $overfill, $fill),
	'SR003 00000', 'before the update, a full stream gives up all before the oldest event to do');

# The update replaces the tables from which a publisher learns what is acknowledged.
my ($updater, $publisher) = map { session($node, dbname => 'during') } 1, 2;
$updater->query('BEGIN; ALTER EXTENSION stream_ring UPDATE');
$publisher->start($fill);
await($node, 'SELECT count(*) > 0 FROM pg_locks WHERE NOT granted');
$updater->query('COMMIT');
is($publisher->finish, '00000', 'and so it does during the update') or diag $publisher->stderr;

ask($node, 'ALTER EXTENSION stream_ring UPDATE; CREATE DATABASE restored');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--jobs=2', '--dbname=' . $node->connstr('restored'), $dump ], 'the dump restores');
dump_and_restore($node, 'again', from => 'restored');

my $old_steps = 'SELECT count(*) > 0 FROM _step WHERE kind = 7';
is(join(' ', map { ask($node, $old_steps, $_) } qw(postgres restored again)), 'f t t', 'only the update converts at once');

for my $database (qw(postgres restored again))
{
	my $ask = sub { ask($node, shift, $database) };
	same_inventory([ split /\n/, $ask->($progress) ], \@before, "$database: lag, loss and holds are as they were");
	$ask->("BEGIN; SELECT drain(stream) FROM consumers WHERE partitions > 0; ROLLBACK");
	same_inventory([ split /\n/, $ask->($progress) ], \@before, "$database: a rollback changes nothing");

	is($ask->("SELECT count(*) FROM claim('holding', 'c')"), 0, "$database: nothing passes a lease or a held key");
	is($ask->("SELECT take('in_place', 10) > 0; SELECT seq FROM in_hand WHERE stream = 'in_place'"),
		"t\n4", "$database: an event that had kept its place delays only its key");
	is($ask->("SELECT key, seq, attempts, last_error, retry_at > now() + '50 min' FROM held_keys WHERE stream = 'in_place'"),
		'a|2|2|no good|t', "$database: it has its attempts, error and delay");
	is( $ask->(q{
			SELECT fail('retrying', lease, 0, seq) FROM in_hand WHERE stream = 'retrying';
			SELECT attempts FROM held_keys WHERE stream = 'retrying'}),
		2, "$database: a lease on the hold can fail again");
	is($ask->("SELECT ack('plain', 'c', 2); SELECT lost_events FROM delivery_age WHERE stream = 'plain'"),
		0, "$database: a plain consumer's last delivery is no loss");

	# One more event brings the news of any loss.
	$ask->("SELECT $_ FROM consumers WHERE partitions > 0") for 'drain(stream)', "fill(stream, '{last}')", 'drain(stream)';
	is($ask->('SELECT stream, seq FROM done GROUP BY 1, 2 HAVING count(*) > 1'), '', "$database: no event is done twice");
	is($ask->('SELECT stream, seq FROM (SELECT *, lag(seq) OVER (PARTITION BY stream, key ORDER BY id) FROM done) d WHERE key > $$$$ AND lag > seq'),
		'', "$database: each key's are done in order");
	is( $ask->(q{
			SELECT stream, lag_events, lost_events, p.events, d.events
			FROM delivery_age a JOIN published p USING (stream), LATERAL (SELECT count(*) FROM done WHERE stream = a.stream) d (events)
			WHERE stream <> 'plain' AND (lag_events > 0 OR lost_events <> p.events - d.events)}),
		'', "$database: every other event is counted as lost");
	is($ask->("SELECT string_agg(stream || ' ' || lost_events, ', ' ORDER BY stream) FROM delivery_age WHERE lost_events > 0 AND stream !~ 'random'"),
		$ask->("SELECT string_agg(stream || ' ' || sum, ', ' ORDER BY stream) FROM (SELECT stream, sum(missed) FROM told GROUP BY 1) t WHERE stream !~ 'random'"),
		"$database: and workers are told of it");
	is($ask->("SELECT string_agg(attempt::text, ' ' ORDER BY stream) FROM done WHERE (stream, seq) IN (('holding', 1), ('in_place', 2), ('retrying', 1))"),
		'2 3 3', "$database: attempts go on counting");
	is($ask->($old_steps), 'f', "$database: no partition is left");
}

# A dump may bring the consumer first.  Its first partition has done event 2.
my $restorer = session($node);
$restorer->query(
	q{SELECT create_stream('late');
	INSERT INTO _saved_state VALUES
		('late', '{"format": 2, "numbering": {"last_seq": 3, "counters": [0, 0, 0, 0, 0, 0, 0, 0, 0], "unused": [], "forks": [], "evictions": [], "drops": []}}'),
		('late', '{"format": 2, "consumer": {"kind": "consumer", "consumer": "c", "settings": "partitions=2 skip_gaps=1", "position": {"partitions": 2}}}'),
		('late', '{"format": 2, "consumer": {"kind": "partition", "consumer": "c", "part": 0, "acked_seq": 2, "passed_events": 1}}')});
is(sqlstate($node, "SELECT claim('late', 'c')"), '55000', 'a claim does not convert a consumer whose events are yet to come');
$restorer->query("INSERT INTO streams.late (seq, published_at, payload) SELECT i, now(), '1' FROM generate_series(1, 3) i");
is(ask($node, "SELECT drain('late'); SELECT seq FROM done WHERE stream = 'late' ORDER BY 1"), "1\n3", 'but does once they have');

done_testing();
