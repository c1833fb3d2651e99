# The keys that a backfill can read by, and its place in them when they change.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => 'client_min_messages = error');
my $db = session($node);

$db->query(
	q{
	SELECT stream_ring.create_stream('s');
	CREATE FUNCTION passes(n int) RETURNS boolean LANGUAGE plpgsql AS $$
	BEGIN
		RETURN 1 / (n - current_setting('test.fail_at')::int) IS NOT NULL;
	END $$});

# Interrupts a backfill after its first chunk, migrates, and calls it again.  The trigger is written by hand, so
# nothing reports the migration.  Returns the number of start marks, and of rows after the last.
sub resumed_after
{
	my ($type, $key, $migration) = @_;
	my $call = q{CALL stream_ring.backfill('t', 's', 'passes(n)')};

	$db->query(
		qq{
		CREATE SCHEMA scratch;
		SET search_path = scratch, public;
		CREATE TYPE pair AS (a int, b int);
		CREATE DOMAIN pairs AS pair[];
		CREATE TYPE nest AS (inside pairs);
		CREATE TABLE t (k $type PRIMARY KEY, n int);
		INSERT INTO t SELECT $key, n FROM generate_series(1, 4200) n;
		CREATE TRIGGER c AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('s');
		SET test.fail_at = 4200});
	$db->sqlstate($call) eq '22012' or BAIL_OUT($db->stderr);
	$db->query("$migration; SET test.fail_at = 0");
	$db->query($call);
	return $db->query(
		q{
		WITH starts AS (SELECT seq FROM streams.s WHERE payload->>'op' = 'BACKFILL_START')
		SELECT (SELECT count(*) FROM starts), count(*), count(DISTINCT key) FROM streams.s
		WHERE payload->>'op' = 'READ' AND seq > (SELECT max(seq) FROM starts);
		DROP SCHEMA scratch CASCADE;
		TRUNCATE streams.s});
}

my $reorder = 'ALTER TYPE pair DROP ATTRIBUTE a; REINDEX TABLE t';
for my $case (
	[ 'pair', 'ROW(n, -n)::pair', $reorder, 'a composite key loses an attribute' ],
	[ 'nest', 'ROW(ARRAY[ROW(n, -n)::pair])::nest', $reorder, 'a type deep inside the key does' ],
	[ 'int', 'n', 'ALTER TABLE t ALTER k TYPE int USING -k', 'the key is rewritten as the same type' ],
	[ 'int', 'n', 'ALTER TABLE t ALTER k TYPE text', 'it has another type' ],
	[ 'text', 'n + 1000', 'ALTER TABLE t ALTER k TYPE text COLLATE "POSIX"', 'it has another collation' ])
{
	is(resumed_after(@$case), '2|4200|4200', "a backfill begins afresh after $case->[3]");
}
is( resumed_after('text', 'n + 1000', 'VACUUM FULL t; REINDEX TABLE CONCURRENTLY t; ALTER TABLE t RENAME k TO id'),
	'1|4200|4200',
	'and resumes after what leaves the order alone');

# The SQLSTATE of a backfill of a new table by its column k.
sub by_key
{
	my ($definition) = @_;
	$db->query("RESET search_path; DROP TABLE IF EXISTS t; $definition; SELECT stream_ring.capture_table('t', 's', key => '{k}')");
	return $db->sqlstate(q{CALL stream_ring.backfill('t', 's')});
}

my $table = 'CREATE TABLE t (k int NOT NULL); INSERT INTO t VALUES (1), (2)';
is(by_key("$table; ALTER TABLE t ADD UNIQUE (k) DEFERRABLE"), '00000', 'a deferrable constraint will do');
is(by_key("$table; CREATE UNIQUE INDEX ON t (k) WHERE k > 1"), '55000', 'a partial index will not');
is( by_key(
		'CREATE TABLE t (k int NOT NULL) PARTITION BY LIST (k); CREATE TABLE rest PARTITION OF t DEFAULT;
		 CREATE UNIQUE INDEX ON ONLY t (k)'),
	'55000',
	'nor an invalid one');
is(by_key('CREATE TABLE t (k int UNIQUE NULLS NOT DISTINCT); INSERT INTO t VALUES (1), (NULL)'),
	'55000', 'nor one that allows a single null');

SKIP:
{
	skip 'these constraints need PostgreSQL 18', 3 if $node->pg_version < 18;

	my $unchecked =
	  'CREATE TABLE t (k text UNIQUE); INSERT INTO t VALUES (1), (NULL); ALTER TABLE t ADD CONSTRAINT nn NOT NULL k NOT VALID';
	is(by_key($unchecked), '55000', 'a NOT NULL that is NOT VALID does not count');
	is(by_key("$unchecked; DELETE FROM t WHERE k IS NULL; ALTER TABLE t VALIDATE CONSTRAINT nn"),
		'00000', 'until it is validated');
	is(by_key('CREATE TABLE t (k int4range, during daterange, PRIMARY KEY (k, during WITHOUT OVERLAPS))'),
		'55000', 'a key WITHOUT OVERLAPS has no order to read by');
}

done_testing();
