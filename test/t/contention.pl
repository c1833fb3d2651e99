# Publishers that race each other and their readers, on the smallest streams.

use strict;
use warnings;

use StreamRing::Clients;
use StreamRing::Test;
use Test::More;

seed();
my $node = new_node('main',
	conf => [ "search_path = 'public, stream_ring'", 'log_min_error_statement = panic', 'jit = off' ]);
my $sql = session($node);

$sql->query(<<'END');
CREATE TABLE sent (id bigint GENERATED ALWAYS AS IDENTITY, stream text);
CREATE TABLE got (stream text, seq bigint, id bigint, missed bigint, whole boolean);

CREATE FUNCTION payload(id bigint) RETURNS text LANGUAGE sql IMMUTABLE
RETURN rpad(id::text, (ARRAY[20, 100, 240, 240, 1000, 100, 20, 9000])[1 + id % 8], ' ' || md5(id::text));

CREATE PROCEDURE send(target text, events integer) LANGUAGE sql AS $$
  WITH new AS (INSERT INTO sent (stream) SELECT target FROM generate_series(1, events) RETURNING id)
  SELECT publish_batch(target, array_agg(payload(id)), array_agg(id)) FROM new
$$;

CREATE PROCEDURE read_some(target text, events integer) LANGUAGE sql AS $$
  INSERT INTO got SELECT target, seq, key::bigint, missed, payload = payload(key::bigint)
  FROM read_text(target, (SELECT coalesce(max(seq), 0) FROM got WHERE stream = target), events, on_gap => 'skip')
$$;

CREATE PROCEDURE consume_some(target text, events integer) LANGUAGE sql AS $$
  INSERT INTO got SELECT target, seq, key::bigint, missed, payload = payload(key::bigint)
  FROM consume_text(target, 'slow', events, auto_ack => true)
$$;
END

# Four publishers send over ten times the capacity, and look at the depth after
# each commit.  Returns their clients, finished.
sub flood
{
	my ($stream, $take) = @_;
	my $clients = StreamRing::Clients->new;
	$clients->start(
		$node,
		"publisher$_",
		join '',
		map {
			sprintf "CALL send('%s', %d); SELECT bytes FROM depth WHERE stream = '%1\$s';\n", $stream,
			  1 + int rand 12
		} 1 .. 100) for 1 .. 4;
	$clients->start($node, 'reader', "CALL $take('$stream', 3); SELECT FROM pg_sleep(0.002);\n" x 60);
	$clients->finish;

	# A loss at the very end is reported on the event after it.
	$sql->query("CALL $take('$stream', 10000); CALL send('$stream', 1); CALL $take('$stream', 10000)");
	return $clients;
}

sub check_accounts
{
	my ($stream) = @_;
	is( $sql->query(
			"SELECT count(*) + sum(missed), count(*) = count(DISTINCT sent.id), bool_and(whole)
			 FROM got LEFT JOIN sent USING (stream, id) WHERE stream = '$stream'"),
		$sql->query("SELECT count(*), true, true FROM sent WHERE stream = '$stream'"),
		"$stream: delivered plus missed equals published; nothing is repeated or torn");
	return $sql->query("SELECT sum(missed) FROM got WHERE stream = '$stream'");
}

for my $durable (qw(true false))
{
	my $kind = $durable eq 'true' ? 'durable' : 'memory';
	my $options = "max_bytes => 65536, payload_type => 'text', durable => $durable";

	$sql->query("SELECT create_stream('${kind}_lapped', $options)");
	is_deeply([ flood("${kind}_lapped", 'read_some')->errors ], [], "${kind}_lapped: nobody fails");
	cmp_ok(check_accounts("${kind}_lapped"), '>', 1000, "${kind}_lapped: the reader was lapped many times");

	for my $policy (qw(drop_oldest drop_newest reject))
	{
		my $stream = "${kind}_$policy";
		$sql->query("SELECT create_stream('$stream', $options, on_full => '$policy'),"
			  . " create_consumer('$stream', 'slow', on_gap => 'skip')");
		my $clients = flood($stream, 'consume_some');
		my ($fullest) = sort { $b <=> $a } $clients->output;
		my $missed = check_accounts($stream);
		my ($lost, $dropped, $rejected) = split /\|/,
		  $sql->query("SELECT lost_events, dropped_events, rejected_events"
			  . " FROM streams JOIN delivery_age USING (stream) WHERE stream = '$stream' AND consumer = 'slow'");

		ok($fullest > 32_768 && $fullest <= 65_536, "$stream: fills, and never passes max_bytes")
		  or diag "it reached $fullest bytes";
		is($lost, $missed, "$stream: lost_events is what the consumer was told");
		is_deeply([ $clients->errors_except($policy eq 'reject' ? 'SR003' : ()) ],
			[], "$stream: no other error");
		if ($policy eq 'reject')
		{
			is($missed, 0, "$stream: nothing is lost");
			ok($clients->errors && $rejected >= $clients->errors, "$stream: refusals are counted");
		}
		else
		{
			cmp_ok($missed, '>', 0, "$stream: the policy fired");
			is($dropped, $policy eq 'drop_newest' ? $missed : 0, "$stream: dropped_events is exact");
		}
	}

	# Everyone publishes the same ids at once.  Each attempt may roll back, and
	# some sleep so that others find the id pending.
	my $stream = "${kind}_ids";
	my $clients = StreamRing::Clients->new;
	my (%committed, $attempts);
	$sql->query("SELECT create_stream('$stream', max_bytes => 1000000, dedupe_ids => 10000, durable => $durable)");
	for my $client (1 .. 6)
	{
		my $script = "SELECT FROM pg_advisory_xact_lock_shared(1);\n";
		for my $step (1 .. 150)
		{
			my @ids = map { 3 * $step + int rand 6 } 0 .. rand 3;
			my $ids = join ',', @ids;
			my $commits = rand() < 0.6;
			$script .= sprintf "BEGIN; SELECT FROM publish_batch('%s', '[%s]', NULL, '{%2\$s}'::text[]); %s %s;\n",
			  $stream, $ids, rand() < 0.1 ? 'SELECT FROM pg_sleep(0.002);' : '', $commits ? 'COMMIT' : 'ROLLBACK';
			next unless $commits;
			$committed{$_} = 1 for @ids;
			$attempts += @ids;
		}
		$sql->query('SELECT pg_advisory_lock(1)') if $client == 1;
		$clients->start($node, "racer$client", $script);
	}
	$sql->query('SELECT pg_advisory_unlock(1)');
	$clients->finish;
	is_deeply([ $clients->errors ], [], "$stream: no racer fails");
	is( $sql->query("SELECT payload FROM read('$stream', 0, 10000) ORDER BY payload::text::integer"),
		join("\n", sort { $a <=> $b } keys %committed),
		"$stream: each id that committed is there once");
	is( $sql->query("SELECT duplicate_events FROM streams WHERE stream = '$stream'"),
		$attempts - keys %committed,
		"$stream: every repeat is counted");
}

# A claim moves its consumer over the dropped event 3, which must not keep
# publishers from noticing the ack that follows.
is( $sql->query(<<'END'), "5\n7", 'room that a worker frees is there for the next publisher');
SELECT FROM create_stream('tight', max_events => 2, on_full => 'drop_newest');
SELECT FROM create_consumer('tight', 'pool', on_gap => 'skip', partitions => 1);
SELECT format('SELECT FROM publish(''tight'', ''%s'')', n) FROM generate_series(1, 3) n \gexec
SELECT ack_lease('tight', 'pool', max(lease)) FROM claim('tight', 'pool') \gset
SELECT format('SELECT FROM publish(''tight'', ''%s'')', n) FROM generate_series(4, 5) n \gexec
SELECT max(lease) AS lease FROM claim('tight', 'pool') \gset
SELECT FROM publish('tight', '6');
SELECT FROM ack_lease('tight', 'pool', :lease);
SELECT FROM publish('tight', '7');
SELECT payload FROM streams.tight
END

# An open transaction whose claim has found nothing holds the floor back
# for no longer than it lasts.
my $idler = session($node);
my $send = "SELECT FROM publish_batch('idle', array_fill(0, '{1500}')::text[], array_fill('a'::text, '{1500}'));";
my $claim = "SELECT max(lease) AS lease FROM claim('idle', 'pool', 1500) \\gset\n";
my $ack = "SELECT FROM ack_lease('idle', 'pool', :lease);";
$sql->query("SELECT create_stream('idle', max_events => 3000, on_full => 'reject');"
	  . "SELECT create_consumer('idle', 'pool', partitions => 2); $send $claim");
$idler->query("BEGIN; SELECT FROM claim('idle', 'pool')");
$sql->sqlstate("$ack $send $claim $ack $send $claim $send");
$idler->query('COMMIT');
is($sql->sqlstate("$ack $send"), '00000', 'an idle worker holds no room back once it has committed');

# Events that are evicted in the hands of an uncommitted claim are not lost,
# and do not make up for others that are.
my $claim_held = "SELECT sum(missed) FROM claim('held', 'pool', 1)";
$sql->query("SELECT create_stream('held'); SELECT create_consumer('held', 'pool', on_gap => 'skip', partitions => 2);"
	  . "SELECT publish_batch('held', '[1, 2, 3, 4]')");
$idler->query("BEGIN; SELECT max(lease) AS lease FROM claim('held', 'pool') \\gset\n");
$sql->query("SELECT trim_stream('held', 4); SELECT publish_batch('held', '[5, 6]')");
is($sql->query($claim_held), 2, 'only the events that it left are missed');
$idler->query("SELECT ack_lease('held', 'pool', :lease); COMMIT");
$sql->query("SELECT trim_stream('held', 6); SELECT publish('held', '7')");
is($sql->query($claim_held), 1, 'and a later loss is reported in full');

done_testing();
