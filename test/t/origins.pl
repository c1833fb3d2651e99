# What made an event survives a crash, a standby, a dump and a move.  Events of
# release 1.1.0, which did not store that, are barriers if they were barriers
# there, and take no more room.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => "release 1.1.0 is built from git's history, which is not here" unless released_install('1.1.0');

# The stream gets a TRUNCATE as event 2, and a publisher's imitation of one as 4.
my $events = q{
	INSERT INTO t VALUES (1);
	TRUNCATE t;
	INSERT INTO t VALUES (2);
	SELECT publish('s', '{"op":"resize","schema":"v2"}');
	INSERT INTO t VALUES (3);};

# The events that each claim of a new consumer gets.  A barrier comes alone.
my $claims = q{
	BEGIN;
	SELECT FROM create_consumer('s', 'new', partitions => 1) \gset
	CREATE TEMP TABLE got (seqs bigint[]);
	DO $$ BEGIN FOR i IN 1 .. 10 LOOP
		WITH c AS (SELECT min(lease) AS lease, array_agg(seq) AS seqs FROM claim('s', 'new') HAVING count(*) > 0)
		INSERT INTO got SELECT seqs FROM c WHERE ack_lease('s', 'new', lease)::text IS NOT NULL;
	END LOOP; END $$;
	SELECT string_agg(seqs::text, ' ') FROM got;
	ROLLBACK};
my $marks = "SET stream_ring_internal.with_facts = on; SELECT string_agg(concat(seq, ':', headers->>1), ' ') FROM read('s')";
my $held = "SELECT string_agg(concat(seq, ':', headers->>1), ' ' ORDER BY seq) FROM stream_ring._held";

my $node = ledger_node('main', allows_streaming => 1, install_path => released_install('1.1.0'));
ask(
	$node, qq{
	SELECT create_stream('s'), create_stream('dead'), create_consumer('s', 'w', partitions => 1, max_attempts => 1, dead_letter => 'dead');
	CREATE TABLE t (id integer PRIMARY KEY);
	SELECT capture_table('t', 's');
	$events
	SELECT nack('s', 'w', lease, 0) FROM claim('s', 'w', 1)});
my $old_claims = '{1} {2} {3} {4} {5}';
is(ask($node, $claims), $old_claims, '1.1.0 goes by the payload');

# With a few bytes more for each captured event, this stream would overflow.
ask(
	$node, q{
	SELECT create_stream('full', max_bytes => 65536, compression => 'none');
	CREATE TABLE filler (id integer PRIMARY KEY);
	SELECT capture_table('filler', 'full');
	DO $$ BEGIN FOR i IN 1 .. 300 LOOP
		PERFORM publish('full', '0');
		INSERT INTO filler VALUES (2 * i), (2 * i + 1), (-i);
		COMMIT;
	END LOOP; END $$});
my $full = q{SELECT count(*), min(seq) FROM streams."full"};
my $was_full = ask($node, $full);
cmp_ok((split /[|]/, $was_full)[1], '>', 1, 'a stream of 1.1.0 is full');

my $new = ledger_node('new');
dump_and_restore($new, 'from_old', source => $node);
is(ask($new, $claims, 'from_old'), $old_claims, 'its dump behaves as it did');
is(ask($new, $full, 'from_old'), $was_full, 'and its full stream fits');

$node->stop;
use_install($node, undef);
$node->start;
my $standby = new_standby($node, 'standby');
ask(
	$node, qq{
	ALTER EXTENSION stream_ring UPDATE;
	$events
	SELECT erase('s', '3'), skip_event('s', 'w', 2), skip_event('s', 'w', 3), skip_event('s', 'w', 4), skip_event('s', 'w', 5);
	SELECT nack('s', 'w', lease, 0) FROM claim('s', 'w', 1);
	SELECT redrive('s', 'w')});
crash_and_restart($node);

# Events 6 to 10 are those of this release, on the same page as the old ones.
my $both_claims = '{1} {2} {3} {4} {5,6} {7} {8,9,10}';
my $both_marks = '1: 2: 3: 4: 5: 6:capture 7:capture 8:capture 9:publish '
  . '10:{"op":"INSERT","schema":"public","table":"t"';

sub check
{
	my ($server, $database) = @_;
	is(ask($server, $claims, $database), $both_claims, "$database: old barriers stay, and only capture makes new ones");
	is(ask($server, $marks, $database), $both_marks, "$database: each event has its origin, also an erased one");
	is(ask($server, $held, $database), '1: 6:capture', "$database: so have dead letters that are back in the hold");
	is(ask($server, $full, $database), $was_full, "$database: the full stream has all its old events");
	return;
}

check($node, 'postgres');
$node->wait_for_catchup($standby);
is(ask($standby, $marks), $both_marks, 'a standby has the origins');
$standby->promote;
check($standby, 'postgres');
$standby->stop;

for my $form ([ 'copied', [] ], [ 'inserted', ['--inserts'] ])
{
	dump_and_restore($new, $form->[0], source => $node, dump => $form->[1]);
	check($new, $form->[0]);
}

dump_and_restore($new, 'moved', source => $node, dump => [ '--exclude-table-data=streams.*', '--exclude-table-data=stream_ring.*' ]);
my $source = $node->connstr('postgres');
ask($new, "CREATE EXTENSION dblink", 'moved');
ask($new, "SELECT start_following('$_'); SELECT take_over('$_', \$\$$source\$\$)", 'moved') for qw(s full);
check($new, 'moved');

done_testing();
