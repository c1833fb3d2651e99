# Capture across connections, server versions, encodings, dumps and upgrades,
# and its memory over many rows.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => 'log_statement = none');
my $writer = session($node);

# The member "new" of the latest event.
sub latest_row
{
	my ($server, $dbname) = @_;
	return $server->safe_psql($dbname // 'postgres',
		q{SELECT payload->'new' FROM streams.changes ORDER BY seq DESC LIMIT 1});
}

$node->safe_psql(
	'postgres', q{
	SELECT stream_ring.create_stream('changes');
	CREATE ROLE regress_writer;
	CREATE TABLE orders (id int, secret text) PARTITION BY RANGE (id);
	CREATE TABLE early PARTITION OF orders DEFAULT;
	GRANT INSERT ON orders TO regress_writer;
	CREATE TRIGGER to_stream AFTER INSERT ON orders
		FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'key=id', 'exclude=secret')});

$writer->query('INSERT INTO orders VALUES (1)');
$node->safe_psql('postgres', 'ALTER TABLE orders ADD item text');
$writer->query(q{INSERT INTO orders VALUES (2, 'hidden', 'tea')});
is(latest_row($node), '{"id":2,"item":"tea"}', "another connection's new column is captured");

$node->safe_psql('postgres', 'ALTER TABLE orders RENAME secret TO password');
$writer->query(q{INSERT INTO orders VALUES (3, 'hidden', 'milk')});
is(latest_row($node), '{"id":3,"item":"milk"}', 'a column that another connection has renamed stays excluded');
$node->safe_psql('postgres', 'ALTER TABLE orders RENAME password TO secret');

# The events of the stream "family" since the last call.
sub family_events
{
	return $writer->query(
		q{
		SELECT string_agg(concat_ws(' ', payload->>'op', payload->>'table', key), ', ' ORDER BY seq) FROM streams.family;
		TRUNCATE streams.family});
}

# Before 19 each check of a foreign key is a statement, and takes a command id.
$writer->query(
	q{
	SELECT stream_ring.create_stream('family');
	CREATE TABLE parent (id int PRIMARY KEY);
	CREATE TABLE child (id int PRIMARY KEY, parent int REFERENCES parent ON UPDATE CASCADE ON DELETE CASCADE DEFERRABLE);
	CREATE FUNCTION adopt(id int) RETURNS int LANGUAGE sql AS 'INSERT INTO parent VALUES (id) RETURNING id';
	SELECT stream_ring.capture_table('parent', 'family');
	CREATE TRIGGER added AFTER INSERT ON child REFERENCING NEW TABLE AS n
		EXECUTE FUNCTION stream_ring.capture('family', 'key=id');
	CREATE TRIGGER changed AFTER UPDATE OR DELETE ON child
		FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('family', 'key=id');
	INSERT INTO child VALUES (1, adopt(10)), (2, adopt(20))});
is(family_events(), 'INSERT parent 10, INSERT parent 20, INSERT child 1, INSERT child 2', 'a parent comes before the row that made it');
$writer->query(
	q{
	BEGIN;
	SET CONSTRAINTS ALL DEFERRED;
	INSERT INTO child VALUES (3, 30);
	INSERT INTO parent VALUES (30);
	SET CONSTRAINTS ALL IMMEDIATE;
	UPDATE child SET parent = 30 WHERE id = 1;
	DELETE FROM parent WHERE id = 30;
	INSERT INTO child VALUES (3, adopt(30));
	COMMIT});
is( family_events(),
	'INSERT child 3, INSERT parent 30, UPDATE child 1, DELETE parent 30, DELETE child 3, DELETE child 1, INSERT parent 30, INSERT child 3',
	'checks of a foreign key, early or late, leave the changes in the order of their commands');

SKIP:
{
	skip 'ON CONFLICT DO SELECT needs PostgreSQL 19', 2 if $node->pg_version->major < 19;

	$writer->query(
		q{
		INSERT INTO parent VALUES (10), (40) ON CONFLICT (id) DO SELECT FOR UPDATE RETURNING id;
		INSERT INTO child VALUES (2, 10), (4, 40) ON CONFLICT (id) DO SELECT RETURNING id});
	is(family_events(), 'INSERT parent 40, INSERT child 4', 'a row that ON CONFLICT only selects is no change');
	is($writer->sqlstate(q{INSERT INTO streams.family (payload) VALUES ('1') ON CONFLICT (seq) DO SELECT RETURNING seq}),
		'42P10', 'a stream has no key to conflict on');
}

SKIP:
{
	skip 'virtual generated columns need PostgreSQL 18', 6 if $node->pg_version < 18;

	$writer->query(
		q{
		CREATE TABLE computed (n float8, shown text GENERATED ALWAYS AS (n::text) VIRTUAL,
			inverse float8 GENERATED ALWAYS AS (1 / n) VIRTUAL);
		CREATE TRIGGER by_row AFTER INSERT ON computed
			FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'exclude=inverse');
		CREATE TRIGGER by_statement AFTER UPDATE ON computed REFERENCING OLD TABLE AS o NEW TABLE AS n
			EXECUTE FUNCTION stream_ring.capture('changes', 'key=inverse', 'columns=shown');
		SET extra_float_digits = -15;
		INSERT INTO computed VALUES (0.125)});
	is(latest_row($node), '{"n":0.125,"shown":"0.125"}', 'a virtual column is computed, with all its digits');

	is( $writer->query(
			q{
			UPDATE computed SET n = 4;
			SELECT key, payload->'old', payload->'new' FROM streams.changes ORDER BY seq DESC LIMIT 2}),
		qq(0.25||{"shown":"4"}\n8|{"shown":"0.125"}|),
		'virtual columns work in transition tables and as keys');
	is($writer->sqlstate('INSERT INTO computed VALUES (0)'), '00000', 'an excluded virtual column is not computed');
	is( $writer->query(
			q{
			SELECT FROM stream_ring.create_stream('every'), stream_ring.capture_table('computed', 'every');
			INSERT INTO computed VALUES (0);
			SELECT payload->'new', payload->'new_failed' FROM streams.every}),
		'{"n":0,"shown":"0","inverse":null}|["inverse"]',
		'a virtual column that cannot be computed fails no write');
	is( $writer->query(
			q{
			ALTER TABLE computed ADD twice float8 GENERATED ALWAYS AS (2 * n) VIRTUAL;
			ALTER TABLE computed ALTER twice SET EXPRESSION AS (n + n + 1);
			ALTER TABLE computed RENAME twice TO more;
			SELECT string_agg(payload->>'rows_changed', ' ' ORDER BY seq) FROM streams.every}),
		'true true false',
		'a new expression changes the rows, though nothing is rewritten');
	$writer->query(
		q{
		CREATE ROLE outsider;
		CREATE TABLE hashed (t text, sum text GENERATED ALWAYS AS (left(md5(t), 4)) VIRTUAL);
		GRANT INSERT ON hashed TO outsider;
		REVOKE EXECUTE ON FUNCTION md5(text) FROM PUBLIC;
		TRUNCATE streams.every;
		SELECT stream_ring.capture_table('hashed', 'every')});
	$writer->query("SET ROLE $_; INSERT INTO hashed VALUES ('a')") for qw(outsider NONE outsider NONE);
	is( $writer->query(q{SELECT string_agg(coalesce(payload->'new'->>'sum', payload->>'new_failed'), ' ' ORDER BY seq) FROM streams.every}),
		'["sum"] 0cc1 ["sum"] 0cc1',
		'a virtual column is computed with the rights of each writer');
	$writer->query('DROP TABLE streams.every, computed, hashed CASCADE; GRANT EXECUTE ON FUNCTION md5(text) TO PUBLIC');
}

my %stringified = (LATIN1 => '["euro","emoji"]', SQL_ASCII => '["accent","euro","emoji"]');
for my $encoding (sort keys %stringified)
{
	$node->safe_psql('postgres', "CREATE DATABASE encoded TEMPLATE template0 ENCODING '$encoding'");
	is( $node->safe_psql(
			'encoded', q{
			CREATE EXTENSION stream_ring;
			SELECT FROM stream_ring.create_stream('changes');
			CREATE TABLE escapes (plain json, accent json, euro json, emoji json);
			CREATE TRIGGER to_stream AFTER INSERT ON escapes
				FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
			INSERT INTO escapes VALUES ('"\u0041"', '"\u00e9"', '"\u20ac"', '"\ud83d\ude00"');
			SELECT payload->>'new_stringified' FROM streams.changes}),
		$stringified{$encoding},
		"escapes that $encoding lacks are stringified");
	$node->safe_psql('postgres', 'DROP DATABASE encoded');
}

# A cast to json reports the backend's memory from the middle of a capture.
$writer->query(
	q{
	SELECT stream_ring.create_stream('bulk', max_bytes => 1000000, durable => false);
	CREATE UNLOGGED TABLE measured (id int PRIMARY KEY, price numeric, tags text[], seen interval);
	CREATE TRIGGER capture AFTER INSERT ON measured REFERENCING NEW TABLE AS new_rows
		EXECUTE FUNCTION stream_ring.capture('bulk');
	CREATE FUNCTION memory_used() RETURNS numeric
		BEGIN ATOMIC SELECT sum(total_bytes) FROM pg_backend_memory_contexts; END;
	CREATE TYPE probe AS ENUM ('idle', 'measure');
	CREATE FUNCTION probe_json(probe) RETURNS json
		RETURN CASE WHEN $1 = 'measure' THEN to_json(memory_used()) ELSE '0' END;
	CREATE CAST (probe AS json) WITH FUNCTION probe_json;
	ALTER TABLE measured ADD memory probe;
	SET work_mem = '64kB'});

# The backend's memory as the last of so many rows is captured.
sub memory_at_row
{
	my ($rows) = @_;
	return $writer->query(
		qq{
		TRUNCATE measured;
		INSERT INTO measured
		SELECT n, n / 7.0, ARRAY[n::text], n * interval '1s', CASE WHEN n = $rows THEN probe 'measure' END
		FROM generate_series(1, $rows) n;
		SELECT payload->'new'->>'memory' FROM stream_ring.read('bulk', stream_ring.last_seq('bulk') - 1)});
}
my $few = memory_at_row(50_000);
cmp_ok(memory_at_row(is_long_run() ? 10_000_000 : 300_000),
	'<', $few + 1_000_000, 'memory does not grow with the rows of a statement');

my $before = $writer->query('SELECT memory_used()');
$writer->query(
	q{
	DO $$ BEGIN
		FOR n IN 1..1000 LOOP
			ALTER TABLE measured SET (fillfactor = 90);
			INSERT INTO measured VALUES (-n);
			COMMIT;
		END LOOP;
	END $$});
cmp_ok($writer->query('SELECT memory_used()'), '<', $before + 1_000_000, 'stale plans are freed');
$writer->query(q{DROP TABLE measured; SELECT stream_ring.drop_stream('bulk')});
$writer->quit;

# A copy of the database must have a working trigger that holds its stream.
sub check_copy
{
	my ($server, $dbname, $how) = @_;
	$server->safe_psql($dbname, qq{SET ROLE regress_writer; INSERT INTO orders VALUES (9, 'hidden', '$how')});
	is(latest_row($server, $dbname), qq({"id":9,"item":"$how"}), "$how: the trigger publishes");
	is($server->safe_psql($dbname, q{SELECT count(*) FROM streams.changes WHERE key = '2'}),
		1, "$how: copied rows are not captured again");
	is(sqlstate($server, q{SELECT stream_ring.drop_stream('changes')}, dbname => $dbname),
		'2BP01', "$how: the stream cannot be dropped");
	return;
}

my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
$node->command_ok([ 'pg_dump', '--format=custom', "--file=$dump", 'postgres' ], 'pg_dump');
$node->safe_psql('postgres', 'CREATE DATABASE restored');
$node->command_ok([ 'pg_restore', '--jobs=2', '--dbname=restored', $dump ], 'pg_restore');
check_copy($node, 'restored', 'restore');
$node->command_ok([ 'pg_restore', '--clean', '--dbname=restored', $dump ], 'pg_restore --clean');
check_copy($node, 'restored', 'clean restore');
$node->safe_psql('postgres', 'DROP DATABASE restored');
$node->stop;

my $upgraded = new_node('upgraded', start => 0, install_path => upgrade_install());
pg_upgrade_ok($node, $upgraded, 'pg_upgrade');
$upgraded->start;
check_copy($upgraded, 'postgres', 'upgrade');

done_testing();
