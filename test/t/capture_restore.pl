# What migrations have left in a capture comes through a dump, in any order of
# its parts; and what only later servers can do to a column is announced.

use strict;
use warnings;

use StreamRing::Test;
use Test::More;

my $node = new_node('main');
my $admin = session($node);
my $dump = $node->basedir . '/dump';

$admin->query(
	q{SET search_path = public, stream_ring;
	  CREATE TABLE t (id int PRIMARY KEY, card text, item text, tenant int) PARTITION BY LIST (id);
	  CREATE TABLE part PARTITION OF t DEFAULT;
	  INSERT INTO t VALUES (1);
	  SELECT create_stream('s'), create_stream('by_hand'), capture_table('t', 's', exclude => '{card}', headers => '{tenant}');
	  CREATE TRIGGER by_hand AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION capture('by_hand', 'columns=id,card,item', 'exclude=card');
	  ALTER TABLE t RENAME card TO pan;
	  ALTER TABLE t DROP item, DROP tenant, ADD paid boolean DEFAULT true});
$node->command_ok([ 'pg_dump', '-Fc', '-f', $dump, 'postgres' ], 'dump');

$admin->query('CREATE DATABASE copy');
$node->command_ok([ 'pg_restore', '-j4', '--exit-on-error', '-d', 'copy', $dump ], 'restore');
is( $node->safe_psql(
		'copy', q{ALTER TABLE t ADD card text, ADD item text, ADD tenant int;
		  INSERT INTO t VALUES (2, 'secret', true, 'secret', 'tea', 7);
		  SELECT payload->'new', headers->'tenant' FROM (TABLE streams.s UNION ALL TABLE streams.by_hand) e WHERE key = '2'}),
	qq({"id":2,"paid":true,"item":"tea","tenant":7}|7\n{"id":2,"item":"tea"}|),
	'names that no column had in the dump keep their meaning');

# Two jobs of a parallel restore, of which neither sees the other's work.
my $saved = $admin->query(q{SELECT stream_ring_internal.save_captures('streams.s'::regclass)});
my $job = session($node);
my @jobs = (
	q{CREATE TRIGGER c AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('s', 'managed')},
	"SELECT stream_ring_internal.restore_capture('streams.s'::regclass, '$saved')");
for my $first (0, 1)
{
	$admin->query(q{SELECT drop_capture('t', 's')});
	$job->query("BEGIN; $jobs[$first]");
	$admin->query($jobs[ 1 - $first ]);
	$job->query('COMMIT');

	my $state = q{SELECT state, needs_backfill, cause FROM captures WHERE stream = 's'};
	is($admin->query($state), 'capturing|t|a column was added with a value', 'a capture that two jobs restore at once is listed once');
	is($admin->query(q{SELECT count(*) FROM stream_ring_internal.save_captures('streams.s'::regclass)}), 1, 'and dumped once');
	$admin->query(q{CALL backfill('t', 's')});
	is($admin->query($state), 'capturing|f|', 'a backfill clears its alert');
}

SKIP:
{
	skip 'NOT NULL cannot be NOT VALID before 18', 1 if $admin->query('SHOW server_version_num') < 180_000;
	$admin->query(
		q{TRUNCATE streams.s;
		  ALTER TABLE t ADD CONSTRAINT nn NOT NULL paid NOT VALID;
		  ALTER TABLE t ADD x int;
		  ALTER TABLE t VALIDATE CONSTRAINT nn;
		  ALTER TABLE t DROP CONSTRAINT nn;
		  ALTER TABLE t ADD CONSTRAINT nn NOT NULL paid NOT VALID;
		  ALTER TABLE t ALTER paid SET NOT NULL});
	is($admin->query(q{SELECT string_agg(payload->'columns'->2->>'not_null', ' ') FROM streams.s}),
		'false true false true', 'not_null is true only while the constraint is valid');
}

done_testing();
