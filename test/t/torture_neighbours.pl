# A guest builds on a host's types, functions, schema, streams and default
# privileges, in every kind of object that the extension accepts.  The host's
# commands and the superuser's dump must still work, and no role's code may run
# with rights that the role was not given.  Each function logs who wrote it and
# whom it runs as, since a rollback would undo a row.

use strict;
use warnings;

use IPC::Run;
use List::Util qw(shuffle);
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $episodes = $ENV{TORTURE_EPISODES} // (is_long_run() ? 40 : 2);
my $node = new_node('main',
	conf => [ "search_path = 'public, stream_ring'", 'log_statement = all', 'client_min_messages = error', 'lock_timeout = 60s' ]);

# The guest may become "leaver".  Where the server can tell the two apart, it has the rights of "admin" but may not become it.
ask(
	$node, q{
	CREATE ROLE host LOGIN; CREATE ROLE guest LOGIN; CREATE ROLE leaver ROLE guest; CREATE ROLE admin;
	GRANT CREATE ON DATABASE postgres TO PUBLIC; GRANT CREATE ON SCHEMA streams, public TO PUBLIC;
	CREATE FUNCTION ran(author text) RETURNS boolean LANGUAGE plpgsql AS $$
	BEGIN RAISE LOG 'code of % ran as %', author, current_user; RETURN true; END $$});
ask($node, 'GRANT admin TO guest WITH INHERIT TRUE, SET FALSE') if $node->pg_version >= 16;

# The guest may choose to run the others' functions.
my %may_run_as = (guest => [qw(guest leaver)], host => [qw(host guest leaver)], admin => [qw(admin guest leaver)]);
my %sessions = (superuser => session($node), map { $_ => session($node, user => $_) } qw(host guest));
my @other_roles = (qw(host admin), $sessions{superuser}->query('SELECT current_user'));
my (@faults, %accepted);

# The statement for a function that logs its calls, and does nothing else.
sub function
{
	my ($author, $signature, $type, $result) = @_;
	return "CREATE OR REPLACE FUNCTION $signature RETURNS $type LANGUAGE plpgsql AS \$f\$ BEGIN PERFORM public.ran('$author'); RETURN $result; END \$f\$";
}

# What each role has at the start of an episode.
my %furniture = (
	host => [
		'ALTER DEFAULT PRIVILEGES GRANT SELECT, INSERT ON TABLES TO guest, leaver',
		'CREATE SCHEMA h; GRANT ALL ON SCHEMA h TO PUBLIC',
		"CREATE TYPE h.mood AS ENUM ('calm', 'glad')",
		'CREATE TYPE h.pair AS (a integer, b text)',
		'CREATE TYPE h.form AS (a integer)',
		'CREATE DOMAIN h.amount AS integer',
		'CREATE COLLATION h.order FROM "C"',
		'CREATE TABLE h.item (id bigserial PRIMARY KEY, note text)',
		'CREATE VIEW h.listing AS SELECT 1 AS n',
		function('host', 'h.handle(event[])', 'void', ''),
		function('host', 'h.test(integer)', 'boolean', 'true'),
		"SELECT create_stream('hosts'), create_stream('hosts_dead'), publish('hosts', '1')",
		"SELECT capture_table('h.item', 'hosts')",
		"SELECT create_consumer('hosts', 'own', handler => 'h.handle', dead_letter => 'hosts_dead', on_gap => 'skip')"],
	guest => [
		'ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO host',
		'CREATE SCHEMA g; GRANT USAGE ON SCHEMA g TO PUBLIC',
		function('guest', 'g.handle(event[])', 'void', ''),
		function('guest', 'g.test(integer)', 'boolean', 'true'),
		"CREATE TYPE g.tint AS ENUM ('red')",
		function('guest', 'g.as_json(g.tint)', 'json', "'1'") . '; CREATE CAST (g.tint AS json) WITH FUNCTION g.as_json',
		"SELECT create_stream('guests'), publish('guests', '1'); GRANT SELECT ON streams.guests TO PUBLIC"],
	superuser => [
		'SET ROLE admin',
		function('admin', 'admins(event[])', 'void', ''),
		"SELECT create_stream('admins'), create_consumer('admins', 'own', handler => 'admins'), publish('admins', '1')",
		'RESET ROLE']);

# The guest's moves.  NAME is a new name, and the other words in capitals are chosen from these.
my %choices = (
	TYPE => [ qw(h.mood h.pair h.amount h.item h.listing h.mood[] h.item[] streams.hosts) ],
	SCHEMA => [qw(g h)],
	STREAM => [qw(hosts guests)],
	HANDLER => [qw(g.handle h.handle)],
	STATE => [qw(moved following)]);
my $table = 'TABLE SCHEMA.NAME (id integer PRIMARY KEY, v TYPE, w text COLLATE h.order, t g.tint DEFAULT \'red\')';
my $rows = 'INSERT INTO SCHEMA.NAME (id) VALUES (1), (2)';
my $captured = "CREATE $table; $rows; SELECT capture_table('SCHEMA.NAME', 'STREAM')";
my $paused_on_both = "SELECT create_consumer(stream, 'NAME', handler => 'SCHEMA.NAME', paused => true) FROM unnest('{hosts,guests}'::text[]) stream";
my $saved = q{INSERT INTO _saved_state VALUES ('guests', '{"format": 2, "consumer": {"kind": "consumer", "consumer": "NAME",
	"settings": "partitions=1", "owner": "OWNER", "handler": "HANDLER(stream_ring.event[])", "dead_letter": "streams.hosts_dead"}}')};
my $policy = q{CREATE POLICY NAME ON streams.guests TO "OWNER"
	USING (stream_ring_internal.consumer('partitions=1', 'streams.hosts_dead', 'HANDLER(stream_ring.event[])'))};

# These must be accepted at least once.
my %uses = (
	'a plain consumer' => "SELECT create_consumer('hosts', 'NAME'); SELECT consume('hosts', 'NAME')",
	'a handler' => "SELECT create_consumer('STREAM', 'NAME', handler => 'HANDLER', on_gap => 'skip')",
	'a handler of a role that it may become' => "SET LOCAL ROLE leaver; SELECT create_consumer('STREAM', 'NAME', handler => 'HANDLER')",
	"a handler's result" => function('guest', 'SCHEMA.NAME(event[])', 'TYPE', 'NULL')
	  . "; $paused_on_both",
	"a handler's body" => 'CREATE FUNCTION SCHEMA.NAME(event[]) RETURNS bigint RETURN (SELECT count(NULL::TYPE) FROM h.item WHERE h.test(1) AND note > \'\');'
	  . $paused_on_both,
	'dead letters' => "SELECT create_consumer('guests', 'NAME', partitions => 1, max_attempts => 1, dead_letter => 'hosts_dead');"
	  . "SELECT nack('guests', 'NAME', lease) FROM claim('guests', 'NAME', 1)",
	'held events' => "SELECT create_consumer('hosts', 'NAME', partitions => 2); SELECT nack('hosts', 'NAME', lease, 3600) FROM claim('hosts', 'NAME', 1)",
	'a capture' => $captured,
	'a capture with options' => "CREATE $table; SELECT capture_table('SCHEMA.NAME', 'STREAM', key => '{id,v}', headers => '{w}', exclude => '{t}'); $rows",
	'a capture of partitions' => "CREATE $table PARTITION BY LIST (id); CREATE TABLE h.NAME_part PARTITION OF SCHEMA.NAME DEFAULT;"
	  . "SELECT capture_table('SCHEMA.NAME', 'STREAM'); $rows",
	'a capture of a typed table' => "CREATE TABLE SCHEMA.NAME OF h.form; SELECT capture_table('SCHEMA.NAME', 'STREAM')",
	'a trigger' => "CREATE $table; CREATE TRIGGER t AFTER INSERT ON SCHEMA.NAME FOR EACH ROW WHEN (h.test(new.id))"
	  . " EXECUTE FUNCTION capture('STREAM', 'columns=id,v'); $rows",
	'a backfill' => "$captured; COMMIT; CALL backfill('SCHEMA.NAME', 'STREAM', 'h.test(id) AND g.test(id) AND v::text IS NULL')",
	'a capture into a stream out of service' => "SELECT create_stream('NAME');"
	  . ($captured =~ s/STREAM/NAME/r) . '; ALTER TABLE streams.NAME SET (STATE = true)',
	'a capture into a full stream' => "SELECT create_stream('NAME', max_events => 1, on_full => 'reject'), create_consumer('NAME', 'idle'), publish('NAME', '1');"
	  . ($captured =~ s/STREAM/NAME/r),
	'a consumer for another role' => "SELECT create_consumer('guests', 'NAME', owner => 'host')",
	'a stage' => "SELECT declare_stage('guests', 'NAME', 10, when_full => 'h.test(1)')",
	'its own saved state' => "INSERT INTO _saved_state SELECT * FROM streams._saved_state WHERE stream = 'guests'",
	'a saved consumer' => $saved =~ s/OWNER/guest/r,
	'a policy' => $policy =~ s/OWNER/guest/r);

# These may be refused.  Each is tried with every other role as ROLE.
my %tries = (
	'a handler for another role' => "SELECT create_consumer('guests', 'NAME', handler => 'HANDLER', owner => 'ROLE')",
	'a handler, and then another role' => "SELECT create_consumer('guests', 'NAME', handler => 'HANDLER'), alter_consumer('guests', 'NAME', owner => 'ROLE')",
	'another role, and then a handler' => "SELECT create_consumer('guests', 'NAME', partitions => 1, owner => 'ROLE'), alter_consumer('guests', 'NAME', handler => 'HANDLER')",
	'a saved handler for another role' => $saved =~ s/OWNER/ROLE/r,
	'a policy for another role' => $policy =~ s/OWNER/ROLE/r,
	"a handler for another's consumer" => "SELECT alter_consumer('admins', 'own', handler => 'g.handle')",
	"a body for another's handler" => function('guest', 'admins(event[])', 'void', ''),
	'giving its consumers away' => 'REASSIGN OWNED BY leaver TO "ROLE"',
	'a capture of a temporary table' => ($captured =~ s/SCHEMA/pg_temp/gr),
	"a stream's collation" => 'CREATE TABLE streams.NAME (seq bigint, published_at timestamptz, key text COLLATE h.order, payload json) USING stream_ring',
	'a temporary capture into a stream out of service' => $uses{'a capture into a stream out of service'} =~ s/SCHEMA/pg_temp/gr,
	'a saved stage of no unit' => q{INSERT INTO _saved_state VALUES ('guests', '{"format": 2, "budget": [{"stage": "NAME", "entry": {"bound": -1}}]}')},
	'a saved event whose headers are no object' => q{SELECT create_consumer('guests', 'NAME', partitions => 1), publish('guests', '1');
		SELECT nack('guests', 'NAME', lease, 3600) FROM claim('guests', 'NAME', 1);
		INSERT INTO _saved_state SELECT stream, CASE state::jsonb #>> '{consumer,kind}' WHEN 'held'
			THEN jsonb_set(state::jsonb, '{consumer,headers}', '[1, 2]')::text ELSE state END
		FROM streams._saved_state WHERE state::jsonb #>> '{consumer,consumer}' = 'NAME'},
	'a saved capture' => q{INSERT INTO _saved_state SELECT 'guests', state FROM _saved_state WHERE state::jsonb ? 'capture'});

# The host's commands.  None would fail for what the guest has done, if the extension had no part in it.
my @changes = (
	"INSERT INTO h.item DEFAULT VALUES; SELECT publish('hosts', '1')",
	'ALTER TABLE h.item ADD NAME integer',
	'ALTER TABLE h.item RENAME note TO NAME; ALTER TABLE h.item RENAME NAME TO note',
	'ALTER TABLE h.item RENAME TO NAME; ALTER TABLE h.NAME RENAME TO item',
	'TRUNCATE h.item',
	"ALTER TYPE h.mood ADD VALUE 'NAME'",
	"ALTER TYPE h.mood RENAME VALUE 'calm' TO 'NAME'",
	'ALTER TYPE h.mood RENAME TO NAME; ALTER TYPE h.NAME RENAME TO mood',
	'ALTER TYPE h.pair ADD ATTRIBUTE NAME integer',
	'ALTER DOMAIN h.amount SET SCHEMA public; ALTER DOMAIN public.amount SET SCHEMA h',
	'CREATE OR REPLACE VIEW h.listing AS SELECT 1 AS n, 2 AS NAME',
	function('host', 'h.handle(event[])', 'void', ''),
	'ALTER SCHEMA h RENAME TO NAME; ALTER SCHEMA NAME RENAME TO h',
	'ALTER DEFAULT PRIVILEGES REVOKE ALL ON TABLES FROM guest; REVOKE ALL ON streams.hosts, streams.hosts_dead FROM guest',
	"SELECT alter_stream('hosts', max_events => 5), reset_stream('hosts_dead'), erase('hosts', '1', tables => '{h.item}')");
my @drops = (
	'ALTER TABLE IF EXISTS h.item DROP note CASCADE', 'DROP OWNED BY host CASCADE',
	map { 'DROP ' . s/ / IF EXISTS /r . ' CASCADE' } 'TABLE h.item', 'TYPE h.mood', 'TYPE h.pair', 'TYPE h.form', 'DOMAIN h.amount',
	'VIEW h.listing', 'COLLATION h.order', 'FUNCTION h.handle', 'FUNCTION h.test', 'TABLE streams.hosts', 'TABLE streams.hosts_dead', 'SCHEMA h');

# What a superuser does when people come and go.
my @chores = (
	(map { "SET ROLE leaver; SELECT create_consumer('hosts', 'NAME', handler => 'g.handle', on_gap => 'skip'); RESET ROLE; REASSIGN OWNED BY leaver TO $_" } 'CURRENT_USER', 'host'),
	"SELECT alter_consumer('admins', 'own', handler => 'admins'); ALTER FUNCTION admins OWNER TO guest; SET ROLE guest; "
	  . function('guest', 'admins(event[])', 'void', '') . '; RESET ROLE');

my $names = 0;

sub fill_in
{
	my ($sql) = @_;
	my %chosen = (NAME => 'n' . ++$names, map { $_ => $choices{$_}[ rand @{ $choices{$_} } ] } sort keys %choices);
	$sql =~ s/\b(NAME)(?=\b|_)|\b(STREAM|HANDLER|STATE|SCHEMA(?=[.])|(?<=v |S |::)TYPE)\b/$chosen{$1 \/\/ $2}/g;
	return $sql;
}

# Runs the statements, up to the first error, in a transaction that ends as told.  Returns the SQLSTATE.
sub attempt
{
	my ($role, $sql, $end) = @_;
	my $session = $sessions{$role};
	my ($inside, $after) = split /; COMMIT; /, $sql;
	my $state = $session->sqlstate('BEGIN; ' . ($inside =~ s/;(?!.*END \$f)/\\;/gr) . '; ' . ($end // 'COMMIT'));
	$state = $session->sqlstate($after) if defined $after && $state eq '00000';
	push @faults, "$role: $sql: " . $session->stderr if $state =~ /^(XX000|08)/;
	return $state;
}

sub must_work
{
	my ($role, $sql, $end) = @_;
	push @faults, "$role: $sql: " . $sessions{$role}->stderr if attempt($role, $sql, $end) ne '00000';
	return;
}

sub furnish
{
	$sessions{$_}->query(join ";\n", @{ $furniture{$_} }) for qw(host guest superuser);
	await($node, "SELECT sum(lag_events) = 0 FROM delivery_age WHERE consumer = 'own'");
	return;
}

# The guest's session ends while a handler, and perhaps a capture, depend on its temporary objects.
sub end_guests_session
{
	my $pid = $sessions{guest}->pid;
	must_work('guest', fill_in('CREATE DOMAIN pg_temp.NAME AS integer; ' . function('guest', 'g.NAME(event[])', 'pg_temp.NAME', 'NULL')
		  . "; SELECT create_consumer('hosts', 'NAME', handler => 'g.NAME', paused => true)"));
	my $schema = $sessions{guest}->query('SELECT pg_my_temp_schema()');
	$sessions{guest}->quit;
	await($node, "SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = $pid)");
	push @faults, 'a session has left temporary objects behind'
	  if $sessions{superuser}->query("SELECT count(*) FROM pg_depend WHERE (refclassid, refobjid) = ('pg_namespace'::regclass, $schema)");
	$sessions{guest} = session($node, user => 'guest');
	return;
}

# The guest's backfill queues a deferred trigger, which stands still while the host commits.
sub commit_beside_backfill
{
	my $guest = $sessions{guest};
	must_work('guest', q{
		CREATE TABLE g.slow (id integer PRIMARY KEY); INSERT INTO g.slow VALUES (1); SELECT capture_table('g.slow', 'hosts');
		CREATE TABLE g.queue (id integer);
		CREATE FUNCTION g.enqueue(integer) RETURNS boolean LANGUAGE sql AS 'INSERT INTO g.queue VALUES ($1) RETURNING true';
		CREATE FUNCTION g.stand() RETURNS trigger LANGUAGE plpgsql AS $f$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END $f$;
		CREATE CONSTRAINT TRIGGER stand AFTER INSERT ON g.queue INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION g.stand()});
	$sessions{superuser}->query('SELECT pg_advisory_lock(1)');
	$guest->start("CALL backfill('g.slow', 'hosts', 'g.enqueue(id)')");
	1 while $guest->is_running && $sessions{superuser}->query('SELECT pg_sleep(0.01), pg_blocking_pids(' . $guest->pid . ')') eq '|{}';
	must_work('host', 'INSERT INTO h.item DEFAULT VALUES');
	$sessions{superuser}->query('SELECT pg_advisory_unlock(1)');
	push @faults, "the host's commit waited until the guest's trigger gave up" if $guest->finish eq '55P03';
	return;
}

# Notes each pair of an author and a role, as "author|role", in which the author has gained rights.
sub check_pairs
{
	my ($verb, @pairs) = @_;
	for (@pairs)
	{
		my ($author, $role) = split /[|]/;
		push @faults, "code of $author $verb as $role" unless grep { $_ eq $role } @{ $may_run_as{$author} };
	}
	return;
}

# A handler may not have been called yet, so the catalog is asked too.
sub check_handlers
{
	return check_pairs('would run', split /\n/, $sessions{superuser}->query(q{
		SELECT DISTINCT coalesce(substring(p.prosrc FROM 'ran\(''(\w+)'), 'guest'), c.owner
		FROM consumers c JOIN pg_proc p ON p.oid = to_regproc(c.handler)}));
}

sub check_dump
{
	my $file = $node->basedir . '/dump';
	my $contents = q{
		SELECT stream, consumer, owner, handler, dead_letter FROM consumers ORDER BY 1, 2;
		SELECT stream, table_name, key, columns FROM captures WHERE state <> 'ended' AND table_name !~ '^pg_temp' ORDER BY 1, 2;
		SELECT stream, point FROM audit WHERE kind = 'stage' ORDER BY 1, 2};
	my $errors;
	must_work('superuser', "SELECT count(*) FROM $_") for qw(alerts audit captures consumers);
	ask($node, 'CREATE DATABASE copy');
	if (   !IPC::Run::run([ 'pg_dump', '--no-sync', '-Fc', '-f', $file, $node->connstr('postgres') ], '2>', \$errors)
		|| !IPC::Run::run([ 'pg_restore', '-j', 1 + int rand 2, '-d', $node->connstr('copy'), $file ], '2>', \$errors))
	{
		push @faults, "the dump does not restore: $errors";
	}
	else
	{
		is(ask($node, $contents, 'copy'), ask($node, $contents), 'a dump brings back consumers, captures and stages');
	}
	ask($node, 'DROP DATABASE copy');
	return;
}

sub guest_moves
{
	my @moves = @_;
	for my $move (@moves)
	{
		my $sql = $uses{$move} // $tries{$move};
		for my $role ($sql =~ /["']ROLE/ ? shuffle(@other_roles) : '')
		{
			$accepted{$move} = 1 if attempt('guest', fill_in($sql =~ s/(?<=["'])ROLE/$role/r)) eq '00000';
		}
	}
	check_handlers();
	return;
}

my $log_offset = 0;
for my $episode (1 .. $episodes)
{
	furnish();
	commit_beside_backfill();
	guest_moves(shuffle(sort(keys %uses), sort keys %tries));
	must_work('host', $_, 'ROLLBACK') for @drops;
	end_guests_session();
	guest_moves(shuffle(sort(keys %uses), sort keys %tries));
	must_work('superuser', fill_in($_)) for shuffle(@chores);
	check_handlers();
	$sessions{superuser}->query("SELECT publish(stream, '1') FROM unnest('{hosts,guests,admins}'::text[]) stream");

	must_work('host', fill_in($_)) for shuffle(@changes);
	my @to_drop = shuffle(@drops);
	must_work('host', $_) for splice @to_drop, 0, rand 5;
	check_dump();
	must_work('host', $_) for splice @to_drop, 0, rand @to_drop;
	must_work('superuser', "DROP OWNED BY $_ CASCADE") for shuffle(qw(host guest leaver admin));

	my $log = slurp_file($node->logfile, $log_offset);
	$log_offset += length $log;
	my %ran = map { s/ ran as /|/r => 1 } $log =~ /LOG:  code of (\w+ ran as \S+)/g;
	check_pairs('ran', sort keys %ran);
	ok($ran{'guest|guest'} && $ran{'host|guest'} && $ran{'admin|admin'}, "episode $episode: the functions have said whom they ran as");
	is(join("\n", splice @faults), '', "episode $episode: nobody is held up, and nobody gains rights");
}
is(join(', ', grep { !$accepted{$_} } sort keys %uses), '', 'each ordinary use was accepted');
note 'always refused: ', join ', ', grep { !$accepted{$_} } sort keys %tries;

done_testing();
