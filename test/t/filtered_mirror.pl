# Mirrors that read captured tables through header filters, under seeded changes.
# Each must end equal to its rows of the table, and never be shown another's.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $node = ledger_node('main', conf => ['fsync = off']);
my $user = session($node);

sub pick { my (@options) = @_; return $options[ rand @options ]; }

# A row's note names its tenant, so that a value which leaks can be recognised.
my $columns = 'id int NOT NULL, tenant int NOT NULL, region text, note text, n int DEFAULT 0';
my $triggers = sub {
	my ($table) = @_;
	return join ';', map { "CREATE TRIGGER on_$_->[0] AFTER $_->[0] ON $table $_->[1] EXECUTE FUNCTION capture('$table', 'headers=tenant,region', 'key=id')" }
	  [ insert => 'REFERENCING NEW TABLE n' ], [ update => 'REFERENCING OLD TABLE o NEW TABLE n' ], [ delete => 'REFERENCING OLD TABLE o' ], [ truncate => '' ];
};
my $managed = sub {
	my ($options) = @_;
	return sub { "SELECT capture_table('$_[0]', '$_[0]', headers => '{tenant,region}', key => '{id}' $options)" };
};
my %tables = (
	plain => { capture => $managed->('') },
	narrow => { capture => $managed->(', only_changed => true') },
	hidden => { capture => $managed->(", columns => '{id,note,n}', skip_unchanged => true") },
	statements => { capture => $triggers },
	parts => { capture => $managed->(''), partitioned => 1 },
	part_statements => { capture => $triggers, partitioned => 1 });
my @names = sort keys %tables;

for my $name (@names)
{
	$user->query(
		$tables{$name}{partitioned}
		? "CREATE TABLE $name ($columns, PRIMARY KEY (id, tenant)) PARTITION BY LIST (tenant);
		   CREATE TABLE ${name}_1 PARTITION OF $name FOR VALUES IN (1); CREATE TABLE ${name}_2 PARTITION OF $name FOR VALUES IN (2, 3);
		   CREATE TABLE ${name}_3 PARTITION OF $name DEFAULT"
		: "CREATE TABLE $name ($columns, PRIMARY KEY (id))");
	$user->query("SELECT create_stream('$name', max_bytes => '16MB'); " . $tables{$name}{capture}->($name));
}

# The mirror is strict: an INSERT's row must be new to it, and an UPDATE's or a DELETE's known.
$user->query(<<'SQL');
CREATE SEQUENCE ids;
CREATE UNLOGGED TABLE mirror (key text PRIMARY KEY, r jsonb, headers jsonb);
CREATE FUNCTION fault(name text, filter jsonb) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  e record;
  differences bigint;
BEGIN
  DELETE FROM mirror;
  FOR e IN SELECT seq, key, payload::jsonb AS p, payload->>'op' AS op, headers FROM read(name, 0, 1000000, headers => filter) LOOP
    IF e.key IS NOT NULL AND (e.headers @> filter IS NOT TRUE OR (filter ? 'tenant' AND e.p::text ~ ('of [^' || (filter->>'tenant') || ']'))
                              OR EXISTS (SELECT FROM mirror WHERE key = e.key) = (e.op = 'INSERT')) THEN
      RETURN format('%s with %s got %s', name, filter, e);
    ELSIF e.op = 'INSERT' THEN
      INSERT INTO mirror VALUES (e.key, e.p->'new', e.headers);
    ELSIF e.op = 'UPDATE' THEN
      UPDATE mirror SET r = r || (e.p->'new'), headers = e.headers WHERE key = e.key;
    ELSIF e.op = 'DELETE' THEN
      DELETE FROM mirror WHERE key = e.key;
    ELSIF e.op = 'TRUNCATE' THEN
      EXECUTE format('DELETE FROM mirror WHERE (SELECT %s FROM jsonb_populate_record(NULL::%I, r))', coalesce(e.p->>'condition', 'true'), name);
    END IF;
  END LOOP;
  EXECUTE format('SELECT count(*) FROM (SELECT to_jsonb(t) AS r FROM %I t WHERE to_jsonb(t) @> $1) t
                  FULL JOIN (SELECT headers || r AS r FROM mirror) m ON t.r = m.r - ''user'' WHERE t.r IS NULL OR m.r IS NULL', name)
  INTO differences USING filter;
  RETURN CASE WHEN differences > 0 THEN format('%s with %s differs in %s rows', name, filter, differences) END;
END $$;
SQL

sub random_change
{
	my ($name) = @_;
	my ($tenant, $region) = (1 + int rand 5, pick("'n'", "'s'", 'NULL'));
	my $some = pick('id % 3 = ' . int rand 3, 'id % 17 = ' . int rand 17, 'id = (SELECT max(id) FROM ' . "$name)");
	my $insert = "INSERT INTO $name SELECT nextval('ids'), $tenant, $region, 'of $tenant' FROM generate_series(1, " . pick(1, 1, 6) . ')';
	my $move = "UPDATE $name SET tenant = $tenant, note = 'of $tenant'";
	return pick("TRUNCATE $name", $name eq 'parts' ? map { "TRUNCATE parts_$_" } 1 .. 3 : ()) if rand() < ($name eq 'parts' ? 0.08 : 0.02);

	# Other events fill batches and spans that a filter can skip.
	return pick(
		$insert, $insert, $insert, "$move WHERE $some", "$move, region = $region WHERE $some", "$move, id = nextval('ids') WHERE $some",
		"UPDATE $name SET region = $region WHERE $some", "UPDATE $name SET n = n + 1 WHERE $some", "DELETE FROM $name WHERE $some",
		"SELECT publish('$name', json_agg(md5(random()::text)), 'other', headers => '{\"tenant\": 0}') FROM generate_series(1, 1500)");
}

sub random_transaction
{
	my ($name) = @_;
	return join '; ', 'BEGIN', (rand() < 0.2 ? q(SET LOCAL stream_ring.headers = '{"user": "ana", "tenant": 1}') : ()),
	  (map { random_change($name) } 1 .. pick(1, 1, 1, 4)), (rand() < 0.05 ? 'ROLLBACK' : 'COMMIT');
}

my $filters = join ',', map { "'$_'" } (map { qq({"tenant": $_}) } 1, 2, 4), '{"region": "n"}', '{"region": null}', '{"tenant": 3, "region": "s"}';
my $faults = "SELECT string_agg(fault(name, filter), E'\\n') FROM unnest('{@{[ join ',', @names ]}}'::text[]) name, unnest(ARRAY[$filters]::jsonb[]) filter";
for my $round (1 .. (is_long_run() ? 20 : 2))
{
	for my $name (@names)
	{
		$user->query(join '; ', map { random_transaction($name) } 1 .. 30);
	}
	is($user->query($faults), '', "round $round: every mirror equals its rows");
}

# Each stream ends with events that a copy without the facts would get wrong.
$user->query("TRUNCATE $_; INSERT INTO $_ VALUES (0, 2, 'n', 'of 2'); UPDATE $_ SET tenant = 3, note = 'of 3', region = 's'") for @names;
my $unfiltered = join ' UNION ALL ', map { "SELECT md5(string_agg(row(seq, payload, headers)::text, '' ORDER BY seq)) FROM streams.$_" } @names;
for my $form ([ 'copied', [] ], [ 'inserted', ['--rows-per-insert=1000'] ])
{
	my ($target, $options) = @{$form};
	dump_and_restore($node, $target, dump => $options);
	is(ask($node, $faults, $target), '', "$target: so does each after a restore");
	is(ask($node, $unfiltered, $target), ask($node, $unfiltered), "$target: where other readers see what they saw");
}

dump_and_restore($node, 'moved', dump => ['--exclude-table-data=streams.*', '--exclude-table-data=stream_ring.*']);
my $source = $node->connstr('postgres');
ask($node, 'CREATE EXTENSION dblink; SELECT start_following(stream) FROM streams', 'moved');
ask($node, "SELECT take_over(stream, \$\$$source\$\$) FROM streams", 'moved');
is(ask($node, $faults, 'moved'), '', 'and after a move');

# A waiter is woken for a row that leaves its filter, and for the whole table.
my ($writer, $waiter) = map { session($node, dbname => 'moved') } 1, 2;
for my $case (
	[ q(headers => '{"tenant": 7}'), 'UPDATE plain SET tenant = 8', 'DELETE' ],
	[ q(headers => '{"tenant": 7, "region": "n"}'), 'TRUNCATE plain', 'TRUNCATE' ],
	[ "keys => '{absent}'", 'TRUNCATE plain', 'TRUNCATE' ])
{
	my ($filter, $change, $op) = @{$case};
	for my $form (
		[ "SELECT wait('plain', %d, 600, $filter)", 't' ],
		[ "SELECT wait_any('{plain}', '{%d}', 600, $filter)", 't' ],
		[ "SELECT wait_ready('{plain}', '{%d}', 600, $filter)", '{plain}' ],
		[ "SELECT payload->>'op' FROM read('plain', %d, wait_seconds => 600, $filter)", $op ],
		[ "SELECT payloads->0->>'op' FROM read_batch('plain', %d, wait_seconds => 600, $filter)", $op ])
	{
		my ($call, $expected) = @{$form};
		$writer->query("DELETE FROM plain; INSERT INTO plain VALUES (1, 7, 'n')");
		$waiter->start(sprintf $call, $writer->query("SELECT last_seq('plain')"));
		$waiter->await_blocked('Extension');
		$writer->query($change);
		is($waiter->result, $expected, ($call =~ /(\w+)[(]/)[0] . " with $filter wakes for $change");
	}
}

done_testing();
