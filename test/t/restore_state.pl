# Handlers and capture heed a restore from its first command to its last, and take
# nothing else for one.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(sleep);

my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'stream_ring.max_handler_workers = 0' ]);
my $directory = PostgreSQL::Test::Utils::tempdir();

# The handler needs a right and a materialized view, which come last in a dump.
# It has one attempt, so a call that came too soon would park the events.
ask($node, <<'END');
CREATE ROLE app LOGIN; CREATE ROLE stranger LOGIN;
CREATE SCHEMA zone;
CREATE TABLE zone.applied (n bigint);
CREATE MATERIALIZED VIEW zone.rate AS SELECT 10 AS rate;
GRANT USAGE ON SCHEMA zone TO app; GRANT ALL ON zone.applied, zone.rate TO app; GRANT CREATE ON SCHEMA streams, public TO app;
SET ROLE app;
CREATE FUNCTION apply(events event[]) RETURNS void LANGUAGE sql
  AS 'INSERT INTO zone.applied SELECT payload::text::bigint * rate FROM unnest(events), zone.rate';
SELECT create_stream('jobs'), create_consumer('jobs', 'h', handler => 'apply', max_attempts => 1);
SELECT publish('jobs', to_json(n)) FROM generate_series(1, 3) n;
END
$node->command_ok([ 'pg_dump', "--format=$_", "--file=$directory/$_", 'postgres' ], "a $_ dump") for qw(plain custom);
$node->command_ok([ 'pg_dump', '--format=directory', "--file=$directory/directory", 'postgres' ], 'a directory dump');
$node->command_ok([ 'pg_dump', '--data-only', "--file=$directory/data", 'postgres' ], 'a dump of the data');
$node->command_ok([ 'pg_dump', '--schema-only', "--file=$directory/schema", 'postgres' ], 'a dump of the schema');
$node->command_ok([ 'pg_dump', '--format=custom', '--extension=stream_ring', '--schema=public|streams|zone', "--file=$directory/some", 'postgres' ],
	'a dump of some schemas');
$node->append_conf('postgresql.conf', 'stream_ring.max_handler_workers = 2');
$node->reload;

sub restore
{
	my ($database, @options) = @_;
	return $node->command_ok([ 'pg_restore', '--exit-on-error', "--dbname=$database", @options, "$directory/custom" ], "pg_restore @options");
}

sub waits
{
	my ($database, $name) = @_;
	sleep 1.2;
	return is(ask($node, "SELECT count(*), (SELECT sum(held_events) FROM consumers) FROM zone.applied", $database), '0|0', $name);
}

sub runs
{
	my ($database, $name) = @_;
	$node->poll_query_until($database, 'SELECT count(*) > 0 FROM zone.applied');
	return is(ask($node, 'SELECT sum(n) FROM zone.applied', $database), 60, $name);
}

ask($node, "CREATE DATABASE $_") for qw(pooled empty filtered halves discarded used single late never slow keys bare);

# A pooler keeps the connection, with the settings that the dump has left in it.
my $pooled = session($node, dbname => 'pooled');
$pooled->query("\\i $directory/plain\nSELECT");
runs('pooled', 'the handler starts while the connection that restored it stays open');

$pooled = session($node, dbname => 'empty');
$pooled->query("\\i $directory/schema\nREFRESH MATERIALIZED VIEW zone.rate");
is(ask($node, 'SELECT count(*) FROM _restore', 'empty'), 0, 'a dump of the schema has an end too');
ask($node, "SELECT publish('jobs', '6')", 'empty');
runs('empty', 'and its handler starts');

ask($node, 'CREATE EXTENSION stream_ring; CREATE SCHEMA zone; GRANT USAGE ON SCHEMA zone TO app', 'filtered');
restore('filtered', map { "--schema=$_" } qw(public streams zone));
runs('filtered', 'a restore that leaves the end out ends with its session');

restore('single', '--single-transaction');
runs('single', 'a restore in one transaction ends');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--clean', '--jobs=3', '--dbname=single', "$directory/directory" ], 'pg_restore --clean');
runs('single', 'and so does one over it');

my ($list) = run_command([ 'pg_restore', '--list', "$directory/some" ]);
like($list, qr/MATERIALIZED VIEW DATA stream_ring _end_of_dump/, 'a dump of some schemas has the end');

# The dump refreshes zone.rate after it has marked its end.
append_to_file("$directory/cut", slurp_file("$directory/plain") =~ s/^REFRESH MATERIALIZED VIEW zone.rate;$//mr);
$pooled = session($node, dbname => 'late');
$pooled->query("\\i $directory/cut\nSELECT");
waits('late', 'the handler waits for materialized views');
$pooled->query('REFRESH MATERIALIZED VIEW zone.rate');
runs('late', 'and starts with the last');

# A view that was dumped empty is never refreshed.
ask($node, 'CREATE MATERIALIZED VIEW unfilled AS SELECT 1 WITH NO DATA; ALTER TABLE unfilled OWNER TO stranger', 'never');
restore('never');
runs('never', "another role's empty view does not hold the handler back");

# Data alone has no end.
restore($_, '--schema-only') for qw(halves discarded used);
ask($node, 'REFRESH MATERIALIZED VIEW zone.rate', $_) for qw(halves discarded used);
restore('halves', '--data-only', '--jobs=2');
runs('halves', 'the handler starts after a restore of data alone');
$pooled = session($node, dbname => 'discarded');
$pooled->query("\\i $directory/data\nSELECT");
waits('discarded', 'but not while its session may have more to bring');
$pooled->query('DISCARD ALL');
runs('discarded', 'which a pooler denies when it resets the session');
$pooled = session($node, dbname => 'used');
$pooled->query("\\i $directory/data\nSELECT");
ask($node, "SELECT publish('jobs', '0')", 'used');
runs('used', 'and so does a new event');

my ($before_rights, $rest) = slurp_file("$directory/plain") =~ s/^\\(?:un)?restrict .*//mgr =~ /\A(.*?)(^GRANT ALL ON TABLE .*)/ms;
append_to_file("$directory/first", $before_rights);
append_to_file("$directory/rest", $rest);
my $slow = session($node, dbname => 'slow');
$slow->query("\\i $directory/first\nSELECT");
waits('slow', 'the handler waits for a restore that is half way');
is(sqlstate($node, 'REFRESH MATERIALIZED VIEW stream_ring._end_of_dump', dbname => 'slow', user => $_),
	'00000', "$_ can end a restore of its own")
  for 'app', ask($node, 'SELECT current_user');
waits('slow', "which does not end another session's");
$slow->query("\\i $directory/rest\nSELECT");
runs('slow', 'and the handler starts when that has ended');
is(ask($node, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = " . $slow->pid), 0, 'no lock is left');

# One owner's restore holds up no other's stream, and nobody can feign another's.
ask($node, 'CREATE DATABASE tenants');
restore('tenants', '--schema-only');
ask($node, "REFRESH MATERIALIZED VIEW zone.rate; SELECT create_stream('other' || n) FROM generate_series(1, 20) n", 'tenants');
ask($node, "SET ROLE app; SELECT create_stream('live'), publish('live', '1')", 'tenants');
my $owner = session($node, dbname => 'tenants', user => 'app');
isnt($owner->sqlstate("INSERT INTO streams.live VALUES (9, now(), NULL, '1')"), '00000', 'a live stream takes no dump');
$pooled = session($node, dbname => 'tenants');
$pooled->query("INSERT INTO streams.other$_ VALUES (1, now(), NULL, '1')") for 1 .. 20;
is(ask($node, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = " . $pooled->pid), 1, 'one lock serves many streams');
my $stranger = session($node, dbname => 'tenants', user => 'stranger');
$stranger->query(q{INSERT INTO stream_ring._saved_state VALUES ('jobs', '{"format": 2}')});
restore('tenants', '--data-only');
runs('tenants', "neither that attempt, another owner's restore nor a stranger's saved state holds the handler back");
is( ask($node, q{
		CREATE TABLE streams.made (seq bigint, published_at timestamptz, key text, payload json) USING stream_ring;
		SELECT count(*) FROM _restore WHERE stream::regclass::text ~ 'made|other';
		DROP TABLE streams.made;
		SELECT count(*) FROM _restore WHERE stream NOT IN (SELECT oid FROM pg_class)}, 'tenants'),
	"1\n0", 'create_stream begins no restore, and nothing is kept of a dropped stream');

# Where the extension is absent, its names are anyone's.
is( sqlstate(
		$node, q{
		CREATE SCHEMA stream_ring; CREATE VIEW stream_ring._restore AS SELECT 1;
		CREATE MATERIALIZED VIEW stream_ring._end_of_dump AS SELECT 1 WITH NO DATA;
		REFRESH MATERIALIZED VIEW stream_ring._end_of_dump; TABLE stream_ring._end_of_dump},
		dbname => 'bare'),
	'00000', 'objects that only have our names are left alone');

# What pg_dump sets makes no session a restore.
my ($settings) = slurp_file("$directory/plain") =~ /^(SET statement_timeout.*?)^--/ms;
like($settings, qr/search_path.*check_function_bodies/s, "pg_dump's settings");
ask(
	$node, q{
	CREATE EXTENSION stream_ring;
	CREATE TABLE keyed (id int NOT NULL); CREATE TABLE switched (id int); CREATE UNLOGGED TABLE brief (id int);
	CREATE TABLE parent (id int); CREATE TABLE child () INHERITS (parent);
	INSERT INTO keyed VALUES (1);
	SELECT create_stream('changes'), capture_table('keyed', 'changes'), capture_table('switched', 'changes')}, 'keys');
my $live = session($node, dbname => 'keys');
my $news = q{SELECT string_agg(concat_ws(' ', payload->>'table', payload->>'op', payload->>'rows_changed'), ', ' ORDER BY seq) FROM streams.changes};
my $stale = q{SELECT string_agg(table_name, ' ' ORDER BY table_name) FROM captures WHERE needs_backfill};
$live->query(
	qq{$settings
	ALTER TABLE public.keyed ADD PRIMARY KEY (id);
	ALTER TABLE public.switched DISABLE TRIGGER ALL; ALTER TABLE public.switched ENABLE TRIGGER ALL;
	SELECT stream_ring.capture_table('public.brief', 'changes')});
is(ask($node, $news, 'keys'), 'keyed ALTER true, switched ALTER true', 'a new key and an enabled trigger are announced');
is(ask($node, $stale, 'keys'), 'public.keyed public.switched', 'and only those tables need a backfill');
is( sqlstate(
		$node,
		"$settings CREATE TRIGGER c AFTER INSERT ON public.parent FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes')",
		dbname => 'keys'),
	'0A000',
	'a table with rows that no trigger sees is refused');

# A parallel restore may add the primary key after the trigger.
ask($node, "CALL backfill('keyed', 'changes'); TRUNCATE streams.changes", 'keys');
$node->command_ok([ 'pg_dump', '--format=custom', "--file=$directory/keys", 'keys' ], 'a dump of captures');
my @items = grep { !/^;/ } split /^/m, (run_command([ 'pg_restore', '--list', "$directory/keys" ]))[0] . "\n";
my ($key) = grep { / CONSTRAINT public keyed / } @items;
append_to_file("$directory/order", join '', map { / TRIGGER public keyed / ? $_ . $key : $_ } grep { $_ ne $key } @items);
ask($node, 'CREATE DATABASE reordered');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--dbname=reordered', "--use-list=$directory/order", "$directory/keys" ], 'the key comes last');
is(ask($node, $news, 'reordered'), '', 'a primary key that a restore adds is no migration');
ask($node, 'CREATE DATABASE sections');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--dbname=sections', "--section=$_", "--use-list=$directory/order", "$directory/keys" ], $_)
  for qw(pre-data data post-data);
is(ask($node, $news, 'sections'), '', 'nor is it in a restore by sections');
is(ask($node, $stale, 'reordered'), 'public.brief public.switched', 'an unlogged table needs a backfill after a restore');
ask($node, 'ALTER TABLE switched DISABLE TRIGGER ALL; ALTER TABLE switched ENABLE TRIGGER ALL', 'reordered');
is(ask($node, $news, 'reordered'), 'switched ALTER true', 'the first migration after it is announced');

done_testing();
