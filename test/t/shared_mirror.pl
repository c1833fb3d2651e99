# A mirror that a shared consumer feeds, while two of its keys are held across an
# added column and two backfills.  torture_backfill.pl does the like at random.

use strict;
use warnings;

use StreamRing::Mirror;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'client_min_messages = error' ]);
my $session = session($node);
my $mirror = StreamRing::Mirror->new(partial => 1);

# Works until no event comes, failing those of the keys.  Returns what it has done.
sub work_off
{
	my (@failing) = @_;
	my @done;

	while (my $event = $session->query("SELECT lease, seq, key, payload->>'op', payload FROM claim('s', 'mirror', 1)"))
	{
		my ($lease, $seq, $key, $op, $payload) = split /\|/, $event, 5;
		if (grep { $_ eq $key } @failing)
		{
			$session->query("SELECT nack('s', 'mirror', $lease, 3600)");
			next;
		}

		# The mirror misses every DELETE, so that the backfills have something to cure.
		$mirror->apply($payload, $seq) if $op ne 'DELETE';
		$session->query("SELECT ack_lease('s', 'mirror', $lease)");
		push @done, $op . $key;
	}
	return "@done";
}

$session->query(
	"CREATE TABLE t (id int PRIMARY KEY, n int);
	SELECT create_stream('s', max_events => 100, on_full => 'reject'),
		create_consumer('s', 'mirror', partitions => 4), capture_table('t', 's');
	INSERT INTO t SELECT generate_series(1, 5), 0");
is(work_off(1, 2), 'INSERT3 INSERT4 INSERT5', 'two keys fail');

$session->query('ALTER TABLE t ADD note text; UPDATE t SET n = 1 WHERE id IN (1, 3)');
is(work_off(1, 2), 'ALTER UPDATE3', 'an added column passes them');

# Row 2 has yet to reach the mirror when it goes, and row 4 is there.
$session->query("DELETE FROM t WHERE id IN (2, 4); CALL backfill('t', 's'); INSERT INTO t VALUES (6, 0)");
is(work_off(1, 2), 'DELETE4 BACKFILL_START READ3 READ5 INSERT6',
	'so does a start mark; the end mark waits, and holds nothing back');

$session->query("DELETE FROM t WHERE id = 5; CALL backfill('t', 's')");
is(work_off(1, 2), 'DELETE5 BACKFILL_START READ3 READ6', 'not even the next backfill');

my $turn = "SELECT publish('s', '0', 'other'); SELECT ack_lease('s', 'mirror', lease) FROM claim('s', 'mirror', 1);";
is($session->sqlstate($turn x 150), '00000', 'nor publishers, since the end marks wait in the hold');

$session->query('ALTER TABLE t RENAME n TO m; UPDATE t SET m = 2 WHERE id = 3');
is(work_off(1, 2), '', 'any other migration waits for the keys, and holds the table back');

$session->query("SELECT retry_now('s', 'mirror', '1')");
is(work_off(2), 'INSERT1 UPDATE1 READ1 READ1', 'one key is mended');
$session->query("SELECT retry_now('s', 'mirror', '2')");
is(work_off(), 'INSERT2 DELETE2 BACKFILL_END BACKFILL_END ALTER UPDATE3', 'and then the other');
is($mirror->difference($session, 't'), '', 'the mirror equals the table');

done_testing();
