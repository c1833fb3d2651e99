# A captured table whose partitions pg_partman makes and drops.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => ["search_path = 'public, stream_ring'"]);
my $version = ask($node, "SELECT default_version FROM pg_available_extensions WHERE name = 'pg_partman'");
plan skip_all => 'this server has no pg_partman' if $version eq q{};

my $interval = $version =~ /^4/ ? "p_type => 'native', p_interval => '10'" : "p_interval => '10'";
ask(
	$node, "CREATE EXTENSION pg_partman;
	CREATE TABLE t (id bigint PRIMARY KEY) PARTITION BY RANGE (id);
	CREATE TABLE copy (LIKE t);
	SELECT create_stream('s'), create_consumer('s', 'c'), capture_table('t', 's');
	SELECT create_parent('public.t', 'id', $interval, p_premake => 2);
	UPDATE part_config SET retention = '20'");

my $apply = q{DO $$ DECLARE e json; BEGIN
	FOR e IN SELECT payload FROM consume('s', 'c', 10000, auto_ack => true) LOOP
		CASE e->>'op' WHEN 'INSERT' THEN INSERT INTO copy VALUES ((e->'new'->>'id')::bigint);
			WHEN 'DELETE' THEN DELETE FROM copy WHERE id = (e->'old'->>'id')::bigint;
			WHEN 'TRUNCATE' THEN EXECUTE 'DELETE FROM copy WHERE ' || (e->>'condition');
			ELSE NULL;
		END CASE;
	END LOOP;
END $$};
my $next = 1;

# The rows run ahead of the partitions, so some must be moved out of the default one.
for my $keeps (qw(true false))
{
	ask(
		$node, "UPDATE part_config SET retention_keep_table = $keeps;
		INSERT INTO t SELECT generate_series($next, $next + 69);
		SELECT partition_data_id('public.t', 100);
		SELECT run_maintenance()");
	$next += 70;
	is( ask(
			$node, "$apply; SELECT min(id) > $next - 50, count(*) FILTER (WHERE t IS NULL OR copy IS NULL),
				(SELECT needs_backfill FROM captures) FROM t FULL JOIN copy USING (id)"),
		't|0|f',
		"old rows leave a mirror with no backfill, retention_keep_table $keeps");
}

done_testing();
