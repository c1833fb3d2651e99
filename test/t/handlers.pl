# What a handler is given, whom it runs as, and what becomes of its errors.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

# With so long a period, nothing here can be the work of a sampler.
my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 3600' ]);
my $db = session($node);

sub await
{
	my ($query, $expected, $name) = @_;
	return ok($node->poll_query_until('postgres', $query, $expected), $name);
}

# Makes the stream $name, the function $name with that body, and a consumer "h".
sub handled
{
	my ($name, $body, @options) = @_;
	my $options = join '', map { ", $_" } @options;
	return $db->query(<<"END");
CREATE FUNCTION $name(events event[]) RETURNS void LANGUAGE plpgsql AS \$\$ BEGIN $body; END \$\$;
SELECT create_stream('$name', if_not_exists => true);
GRANT SELECT ON streams.$name TO app;
SELECT create_consumer('$name', 'h', handler => '$name' $options);
END
}

# Publishes the numbers, each under a key of its own.
sub publishing
{
	my ($stream, $from, $to) = @_;
	return "SELECT publish_batch('$stream', array_agg(to_json(n)), array_agg(n)) FROM generate_series($from, $to) n;";
}

sub done
{
	my ($stream) = @_;
	return "SELECT count(*), count(DISTINCT n) FROM done WHERE stream = '$stream'";
}

sub noting
{
	my ($stream) = @_;
	return "INSERT INTO public.done SELECT '$stream', payload::text::integer FROM unnest(events)";
}

$db->query(<<'END');
CREATE ROLE app;
CREATE ROLE other;
CREATE TABLE done (stream text, n integer, turn bigint GENERATED ALWAYS AS IDENTITY);
CREATE TABLE seen OF event;
CREATE TABLE facts (fact text);
GRANT ALL ON done, facts TO app, other;
SELECT create_stream('dead');
END
my @bury = ('max_attempts => 1', "dead_letter => 'dead'");

sub letters
{
	my ($stream) = @_;
	return "SELECT string_agg(concat_ws(' ', payload->>'payload', payload->>'attempts', payload->>'error'), ',' ORDER BY seq)
		FROM read('dead') WHERE payload->>'stream' = '$stream'";
}

handled('plain', 'INSERT INTO public.seen SELECT * FROM unnest(events)');
$db->query(<<'END');
BEGIN; SELECT publish('plain', '"undone"'); ROLLBACK;
BEGIN; SELECT publish('plain', '{"a":  1}', 'k', headers => '{"h": 1}'), publish('plain', '2'); COMMIT;
END
await('SELECT count(*) FROM seen', 2, 'a commit has the handler called');
is( $db->query('SELECT * FROM seen ORDER BY seq'),
	$db->query("SELECT * FROM read('plain')"),
	'with the rows that read returns');
is($db->query("SELECT lag_events FROM delivery_age WHERE stream = 'plain' AND consumer = 'h'"), 0, 'which are acknowledged');

$db->query("SELECT create_stream('bytes', payload_type => 'bytea')");
handled('bytes', "INSERT INTO public.facts SELECT (payload #>> '{}')::bytea = '\\x00ff22' FROM unnest(events)");
$db->query("SELECT publish_bytea('bytes', '\\x00ff22')");
await('TABLE facts', 'true', 'a payload that is not JSON comes as a string');

$db->query("SELECT create_stream('ordered');" . publishing('ordered', 1, 25_000));
handled('ordered', noting('ordered'));
await(done('ordered'), '25000|25000', 'a new handler works off the backlog');
is($db->query("SELECT bool_and(n = place) FROM (SELECT n, row_number() OVER (ORDER BY turn) AS place FROM done) d"),
	't', 'in order');

# Errors.

handled('poison', noting('poison') . "; PERFORM 1 / (payload::text::integer % 700) FROM unnest(events)", @bury);
$db->query(publishing('poison', 1, 1500));
await(done('poison'), '1498|1498', 'an error costs no other event, even with one attempt allowed');
await(letters('poison'), '700 1 division by zero,1400 1 division by zero', 'the events at fault are dead letters');

$db->query('CREATE TABLE once (n integer UNIQUE DEFERRABLE INITIALLY DEFERRED); INSERT INTO once VALUES (33)');
handled('late', 'INSERT INTO public.once SELECT payload::text::integer FROM unnest(events)', @bury);
$db->query(publishing('late', 1, 100));
await("SELECT count(*) = 100 AND (" . letters('late') . ") LIKE '33 1 duplicate key%' FROM once",
	't', 'an error at commit is traced to its event too');

$db->query('CREATE TABLE outage AS SELECT true AS down');
handled('retried',
	"IF (TABLE public.outage) AND 'a' IN (SELECT key FROM unnest(events)) THEN RAISE 'a is down'; END IF;" . noting('retried'));
$db->query("SELECT publish_batch('retried', '[1, 2, 3, 4]', '{a,b,a,b}')");
my $order = "SELECT string_agg(n::text, ',' ORDER BY turn) FROM done WHERE stream = 'retried'";
await($order, '2,4', 'a failing key holds up only itself');
like($db->query("SELECT last_error FROM consumers WHERE stream = 'retried'"), qr/a is down/, 'its error is shown');
$db->query('UPDATE outage SET down = false');
await($order, '2,4,1,3', 'and it is retried, in order, with no commit to wake it');

# A sequence counts the calls, since a rollback does not undo that.
for my $conflict (qw(serialization_failure deadlock_detected))
{
	$db->query("CREATE SEQUENCE ${conflict}_calls");
	handled($conflict, noting($conflict) . "; IF nextval('public.${conflict}_calls') <= 6 THEN RAISE $conflict; END IF", @bury);
	$db->query(publishing($conflict, 1, 4));
	await(done($conflict), '4|4', "$conflict uses no attempts");
}

my $hang_on_3 = "IF '3' IN (SELECT key FROM unnest(events)) THEN";
handled('hangs', noting('hangs') . "; $hang_on_3 PERFORM pg_sleep(600); END IF", @bury, 'handler_timeout_seconds => 0.5');
handled('stubborn', noting('stubborn')
	  . "; $hang_on_3 LOOP BEGIN PERFORM pg_sleep(600); EXCEPTION WHEN query_canceled THEN END; END LOOP; END IF",
	@bury, 'handler_timeout_seconds => 0.5');
handled('quits', noting('quits') . "; $hang_on_3 PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(600); END IF", @bury);
$db->query(publishing($_, 1, 6)) for qw(hangs stubborn quits);
await(letters('hangs'), '3 1 the handler timed out after 0.5 s', 'a handler that hangs is timed out');
await(letters('stubborn'), '3 1 the handler timed out after 0.5 s', 'even if it catches the cancel');
await(letters('quits'), "3 1 the handler's worker was terminated", 'an event that ends the worker uses up its attempts');
await(done($_), '5|5', "and the other events of \"$_\" are handled once") for qw(hangs stubborn quits);

# A gap is no event's fault.
handled('lapped', noting('lapped'));
$db->query("SELECT alter_consumer('lapped', 'h', paused => true);" . publishing('lapped', 1, 2));
$db->query("SELECT trim_stream('lapped', 2);" . publishing('lapped', 3, 4) . "SELECT alter_consumer('lapped', 'h', paused => false)");
$node->wait_for_log(qr/WARNING: .*handler of consumer "h" of stream "lapped" cannot run/);
is($db->query(done('lapped')), '0|0', 'a handler is not called while paused, or past a gap');
$db->query("SELECT skip_gap('lapped', 'h')");
await(done('lapped'), '2|2', 'and resumes when the gap is skipped');

# Rights and settings.

$db->query(<<'END');
TRUNCATE facts;
ALTER ROLE app SET work_mem = '7MB';
ALTER ROLE app SET temp_file_limit = '9MB';
ALTER ROLE app SET search_path = public;
ALTER ROLE CURRENT_USER SET app.secret = 'hidden';
END
handled(
	'whoami', q{
	INSERT INTO public.facts VALUES (concat_ws('|', current_user, session_user, current_setting('is_superuser'),
		current_setting('search_path'), current_setting('work_mem'), current_setting('temp_file_limit'),
		nullif(current_setting('app.secret', true), '')));
	SET search_path = public; SET work_mem = '1MB'; PERFORM pg_advisory_lock(77)}, "owner => 'app'");
for my $call (1, 2)
{
	$db->query("SELECT publish('whoami', '1')");
	await('SELECT count(*) FROM facts', $call, "call $call of a role that cannot log in");
}
is( $db->query('SELECT DISTINCT fact FROM facts'),
	'app|app|off|pg_catalog, pg_temp|7MB|9MB',
	'each runs as the owner, with its settings and a fixed path');
await('SELECT pg_try_advisory_xact_lock(77)', 't', 'and leaves no lock behind');

$db->query("TRUNCATE facts; GRANT SELECT ON streams.whoami TO other; SELECT alter_consumer('whoami', 'h', owner => 'other')");
$db->query("SELECT publish('whoami', '1')");
await("SELECT split_part(fact, '|', 1) FROM facts", 'other', 'a new owner takes over');

SKIP:
{
	my ($libraries) = run_command([ 'pg_config', '--pkglibdir' ]);
	skip 'auto_explain is not installed', 3 unless -e "$libraries/auto_explain.so";
	$db->query(<<'END');
TRUNCATE facts;
CREATE ROLE watched IN ROLE pg_read_all_data, app;
ALTER ROLE watched SET session_preload_libraries = auto_explain;
ALTER ROLE watched SET auto_explain.log_min_duration = 0;
CREATE ROLE unwatched IN ROLE pg_read_all_data, app;
ALTER ROLE unwatched SET session_preload_libraries = absent;
END
	for my $role (qw(watched unwatched))
	{
		handled($role, "INSERT INTO public.facts VALUES ('$role')", "owner => '$role'");
		$db->query(publishing($role, 1, 1));
	}
	await('TABLE facts', 'watched', 'an owner with session_preload_libraries has its handler called');
	like(slurp_file($node->logfile), qr/Query Text: INSERT INTO public.facts/, 'with those loaded');
	$node->wait_for_log(qr/stream "unwatched" cannot run: .*"absent"/);
	is($db->query('TABLE facts'), 'watched', 'and not if one is missing');
	$db->query("SELECT drop_stream('unwatched')");
}

my $superuser = $db->query('SELECT quote_ident(current_user)');
$db->query(<<"END");
CREATE TABLE secret (n integer);
CREATE TABLE later (n integer);
GRANT INSERT ON later TO app;
CREATE FUNCTION switch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN SET SESSION AUTHORIZATION $superuser; RETURN NULL; END';
CREATE CONSTRAINT TRIGGER switch AFTER INSERT ON later INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION switch();
END
my %refused = (
	reads => [ 'PERFORM FROM public.secret', 'permission denied' ],
	switches => [ "SET SESSION AUTHORIZATION $superuser", 'cannot set parameter' ],
	sets_role => [ "SET ROLE $superuser", 'cannot set parameter' ],
	defers => [ 'INSERT INTO public.later VALUES (1)', 'cannot set parameter' ]);
for my $name (sort keys %refused)
{
	my ($body, $error) = @{ $refused{$name} };
	handled($name, $body, @bury, "owner => 'app'");
	$db->query(publishing($name, 1, 1));
	await('SELECT (' . letters($name) . ") LIKE '1 1 $error%'", 't', "a handler has no more than its owner's rights: $name");
}

$db->query("SELECT create_stream('theirs'); ALTER TABLE streams.theirs OWNER TO other; GRANT SELECT ON streams.theirs TO app");
is(sqlstate($node, "SET ROLE other; SELECT create_consumer('theirs', 'h', handler => 'plain', owner => 'app')"),
	'42501', "owning the stream does not allow running a function as another role");

$db->query("CREATE ROLE hasty; ALTER ROLE hasty SET statement_timeout = '200ms'; GRANT pg_read_all_data TO hasty");
handled('limited', 'PERFORM pg_sleep(600)', @bury, "owner => 'hasty'");
$db->query(publishing('limited', 1, 1));
await(letters('limited'), '1 1 the handler timed out after 0.2 s', "the owner's statement_timeout holds");

# A handler that is removed, and given again.
$db->query("SELECT alter_consumer('plain', 'h', handler => ''); SELECT publish('plain', '3')");
is($db->query("SELECT ack_lease('plain', 'h', lease), payload FROM claim('plain', 'h')"), '|3', 'without it, workers can claim');
$db->query("SELECT publish('plain', '4'); SELECT alter_consumer('plain', 'h', handler => 'plain')");
await("SELECT string_agg(payload::text, ',') FROM seen WHERE seq > 2", '4', 'with it again, it goes on from there');

done_testing();
