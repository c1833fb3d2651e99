# A stream's file shrinks after max_bytes is lowered.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 1' ]);
my $db = session($node);

for my $name (qw(rewritten vacuumed s))
{
	$db->query(qq{SELECT create_stream('$name', payload_type => 'text', compression => 'none', max_bytes => '8MB')});
	$db->query(qq{SELECT count(publish('$name', repeat('x', 10000))) FROM generate_series(1, 100)}) for 1 .. 6;
	cmp_ok($db->query("SELECT pg_relation_size('streams.$name')"), '>', 5_000_000, "the file of $name has grown");
}

$db->query(q{SELECT alter_stream('rewritten', max_bytes => '1MB'); VACUUM FULL streams.rewritten});
cmp_ok($db->query(q{SELECT pg_relation_size('streams.rewritten')}), '<', 1_300_000, 'VACUUM FULL copies only what the new bound holds');

my $reader = session($node);
$reader->query('BEGIN; LOCK streams.vacuumed IN ACCESS SHARE MODE');
$db->query(q{SELECT alter_stream('vacuumed', max_bytes => '1MB')});
$db->start('VACUUM streams.vacuumed');
$db->await_blocked('Extension');
$reader->query('COMMIT');
$db->result;
cmp_ok($db->query(q{SELECT pg_relation_size('streams.vacuumed')}), '<', 2_100_000, 'VACUUM outwaits a short user of the stream');

# The sampler queues for the exclusive lock to shorten the file.  If it held a
# weaker lock meanwhile, a user who reads the stream and then needs the
# exclusive lock too would keep it out for ever, or deadlock with it.
is( $db->sqlstate(
		q{DO $$
		BEGIN
		  PERFORM alter_stream('s', max_bytes => '1MB');
		  COMMIT;
		  WHILE pg_relation_size('streams.s') > 2000000 LOOP
		    PERFORM FROM streams.s LIMIT 1;
		    PERFORM pg_sleep(0.01);
		    LOCK TABLE streams.s;
		    COMMIT;
		  END LOOP;
		END $$}),
	'00000',
	'the file shrinks while a user keeps raising their lock, and the user sees no deadlock');

done_testing();
