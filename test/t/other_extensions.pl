# The main paths work beside the extensions that servers commonly preload, in either
# order, with each of them logging or tracking all that it can.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my ($libraries) = run_command([ 'pg_config', '--pkglibdir' ]);
my @others = grep { -e "$libraries/$_.so" } qw(pgaudit pg_stat_statements auto_explain pg_cron);
my %has = map { $_ => 1 } @others;
plan skip_all => 'no other extension is installed for this server' unless @others;
note "beside @others";

# pgaudit takes another path when it counts rows, so one of the orders has that.
for my $order ([ first => 'off', 'stream_ring', @others ], [ last => 'on', @others, 'stream_ring' ])
{
	my ($place, $log_rows, @preloaded) = @{$order};
	my $node = new_node($place, start => 0);
	my $socket_directory = $node->host;
	$node->append_conf('postgresql.conf', <<"END");
shared_preload_libraries = '@{[ join ', ', @preloaded ]}'
search_path = 'public, stream_ring'
max_worker_processes = 12
stream_ring.sample_seconds = 1
pgaudit.log = all
pgaudit.log_relation = on
pgaudit.log_parameter = on
pgaudit.log_rows = $log_rows
pg_stat_statements.track = all
pg_stat_statements.track_planning = on
auto_explain.log_min_duration = 0
auto_explain.log_nested_statements = on
auto_explain.log_analyze = on
auto_explain.log_verbose = on
auto_explain.log_triggers = on
cron.use_background_workers = on
cron.host = '$socket_directory'
END
	$node->start;
	ask($node, join '', map { "CREATE EXTENSION $_;" } grep { $_ ne 'auto_explain' } @preloaded);

	my $gives = sub {
		my ($sql, $expected, $name, $database) = @_;
		local $Test::Builder::Level = $Test::Builder::Level + 1;
		return is(ask($node, $sql, $database), $expected, "$place: $name");
	};
	my $comes_to = sub {
		my ($sql, $expected, $name, $database) = @_;
		local $Test::Builder::Level = $Test::Builder::Level + 1;
		return ok($node->poll_query_until($database // 'postgres', $sql, $expected), "$place: $name");
	};

	# What pgaudit logs on these tables for some SQL, as "INSERT streams.orders".
	my $audited = sub {
		my ($sql, $tables) = @_;
		my $messages = error_of($node, "SET pgaudit.log_client = on; SET pgaudit.log_level = notice; $sql");
		return join ', ', map { tr/,/ /r =~ s/TABLE //r } $messages =~ /AUDIT: SESSION,\d+,\d+,\w+,(\w+,TABLE,(?:$tables)),/g;
	};

	ask($node, <<'END');
SELECT create_stream('orders', dedupe_ids => 100), create_stream('bytes', payload_type => 'bytea'),
       create_stream('changes'), create_stream('jobs'), create_stream('dead'), create_stream('echo');
SELECT create_consumer('orders', 'billing'), create_consumer('orders', 'crew', partitions => 1);

-- A lone expression in a deferred trigger runs in no statement.
CREATE TABLE later (n integer);
CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE n bigint;
BEGIN
  n := publish_batch('orders', ARRAY[to_json(NEW.n)]);
  RETURN NULL;
END $$;
CREATE CONSTRAINT TRIGGER announce AFTER INSERT ON later INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION announce();
CREATE PROCEDURE in_steps() LANGUAGE plpgsql AS $$
DECLARE n bigint;
BEGIN
  COMMIT;
  n := publish_batch('orders', '[7]');
END $$;

SELECT publish('orders', '1', 'private', dedupe_id => 'once'), publish('orders', '1', dedupe_id => 'once'), publish_bytea('bytes', '\x00ff');
SELECT publish_batch('orders', '[2, 3]');
PREPARE sending(json) AS SELECT publish('orders', $1);
EXECUTE sending('4');
INSERT INTO later VALUES (5);
BEGIN; INSERT INTO later VALUES (6); COMMIT;
CALL in_steps();
BEGIN; SELECT publish('orders', '0'); ROLLBACK;
END
	my $payloads = "SELECT string_agg(payload::text, '' ORDER BY seq) FROM";
	$gives->("$payloads $_", '1234567', "what was published by each route is in $_")
	  for 'streams.orders', "read('orders')", "consume('orders', 'billing', auto_ack => true)";
	$gives->('SELECT payload FROM streams.bytes', '\x00ff', 'and so are bytes');
	$gives->("SELECT events FROM read_batch('orders')", 7, 'read_batch');
	$gives->(
		"SELECT count(*) AS events, max(lease) AS lease FROM claim('orders', 'crew') \\gset
		SELECT ack_lease('orders', 'crew', :lease);
		SELECT :events, sum(lag_events) FROM delivery_age WHERE stream = 'orders' AND consumer IS NOT NULL",
		'7|0', 'a claim, and its acknowledgement');

	my $waiter = session($node);
	$waiter->start("SELECT payload FROM read('orders', 7, wait_seconds => 600)");
	$waiter->await_blocked('Extension');
	ask($node, "SELECT publish('orders', '8')");
	is($waiter->result, 8, "$place: a commit ends a wait");
	$waiter->quit;
	$gives->("SELECT erase('orders', 'private')", 1, 'erase');
	$gives->("$payloads streams.orders", '2345678', 'which leaves the other events');

	ask($node, <<'END');
CREATE FUNCTION relay(events event[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE n bigint;
BEGIN
  PERFORM 1 / payload::text::integer FROM unnest(events);
  n := stream_ring.publish_batch('echo', ARRAY(SELECT payload FROM unnest(events)));
END $$;
SELECT create_consumer('jobs', 'h', handler => 'relay', max_attempts => 1, dead_letter => 'dead');
SELECT publish_batch('jobs', '[1, 0, 2]', '{a,b,c}');
END
	$comes_to->("SELECT ($payloads streams.echo), payload->>'error' FROM streams.dead",
		'12|division by zero', 'a handler publishes, and fails on one event');

	ask($node, <<'END');
CREATE TABLE items (id integer PRIMARY KEY);
INSERT INTO items VALUES (1);
SELECT capture_table('items', 'changes');
CALL backfill('items', 'changes');
COPY items FROM STDIN;
2
\.
UPDATE items SET id = id WHERE id = 2;
ALTER TABLE items ADD note text;
DELETE FROM items WHERE id = 1;
TRUNCATE items;
END
	my $changes = "SELECT string_agg(payload->>'op', ' ' ORDER BY seq) FROM streams.changes WHERE payload->>'op' !~ 'BACKFILL'";
	$gives->($changes, 'READ INSERT UPDATE ALTER DELETE TRUNCATE', 'a backfill, capture and a migration');

	ask($node, "CREATE TABLE loaded (id int PRIMARY KEY); INSERT INTO loaded VALUES (1);
		SELECT create_stream('served'), capture_table('loaded', 'served', auto_backfill => true), schedule('served', '0', now())");
	$comes_to->('SELECT count(*) FROM streams.served', 4, 'the server runs a backfill and publishes a timer');
	$gives->("SELECT erase('served', 1)", 1, 'an erasure');

	$gives->(
		"SELECT count(*) AS n FROM (TABLE $_) v, LATERAL (SELECT v::text) t \\gset\nSELECT :n > 0", 't', "the view $_")
	  for qw(streams depth consumers delivery_age captures audit memory);
	$comes_to->("SELECT count(*) > 0 FROM depth_history WHERE stream = 'orders'", 't', 'the sampler measures');
	$comes_to->("SELECT count(*) FROM alerts JOIN _logged_alert USING (alert) WHERE alert = 'dead_letters'", 1, 'and logs alerts');

	dump_and_restore($node, 'copy', dump => [ '--exclude-schema=cron', '--extension=stream_ring' ], restore => []);
	$gives->("$payloads streams.orders", '2345678', 'the copy has the events', 'copy');
	ask($node, "SELECT publish('jobs', '3'); INSERT INTO items VALUES (3)", 'copy');
	$comes_to->("$payloads streams.echo", '123', 'and its handler runs', 'copy');

	if ($has{pgaudit})
	{
		is($audited->('INSERT INTO later VALUES (9)', 'streams[.]\w+'),
			'INSERT streams.orders', "$place: pgaudit logs a deferred trigger's publishing");
		is( join(', ', sort split /, /, $audited->("SELECT publish('echo', '1') FROM later, read('orders')", 'streams[.]\w+|public[.]later')),
			'INSERT streams.echo, SELECT public.later, SELECT streams.orders',
			"$place: and each stream of a statement once, beside its tables");
		like(slurp_file($node->logfile), qr/WRITE,INSERT,TABLE,streams[.]echo,"?handler relay of/, "$place: and a handler's publishing");
	}
	if ($has{pg_stat_statements})
	{
		$gives->("SELECT count(*) > 0 FROM pg_stat_statements WHERE query ~ 'FROM unnest.events'",
			't', "pg_stat_statements counts a handler's statements");
	}
	if ($has{pg_cron})
	{
		# Any other schedule would take up to a minute.
		ask($node, q{SELECT cron.schedule('@reboot', $$SELECT stream_ring.publish('jobs', '9')$$)});
		$node->restart;
		$comes_to->("SELECT count(*) FROM streams.echo WHERE payload::text = '9'", 1, 'a job of pg_cron publishes to a handler');
	}

	$node->stop;
	is_deeply([ grep { /terminated by signal|PANIC|TRAP|cannot run|ERROR: +pgaudit/ } grep { /^\d{4}-/ && !/AUDIT:/ } split /\n/, slurp_file($node->logfile) ],
		[], "$place: nothing crashed");
}

done_testing();
