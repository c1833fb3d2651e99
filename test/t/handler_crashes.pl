# A handler that was running in two crashes stays stopped, and no other does.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => [ "search_path = 'public, stream_ring'", 'stream_ring.sample_seconds = 3600' ]);

# The function hangs on an event whose key is in the table "hanging".
ask($node, <<'END');
CREATE TABLE hanging (key text);
CREATE TABLE done (key text);
CREATE FUNCTION work(events event[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  WHILE EXISTS (SELECT FROM public.hanging JOIN unnest(events) USING (key)) LOOP
    PERFORM pg_sleep(0.05);
  END LOOP;
  INSERT INTO public.done SELECT key FROM unnest(events);
END $$;
SELECT create_stream(s), create_consumer(s, 'h', handler => 'work', handler_timeout_seconds => 600, max_attempts => 1)
FROM unnest('{guilty,beside}'::text[]) s;
END

sub hang
{
	my ($stream) = @_;
	return ask($node, "INSERT INTO hanging VALUES ('$stream'); SELECT publish('$stream', '1', '$stream')");
}

# The process of the stream's handler, once that is in its call.
sub worker
{
	my ($stream) = @_;
	my $from = "FROM pg_stat_activity WHERE backend_type = 'stream_ring handler' AND query ~ '$stream' AND state = 'active'";
	await($node, "SELECT count(*) = 1 $from");
	return ask($node, "SELECT pid $from");
}

sub finishes
{
	my ($stream, $events, $name) = @_;
	ask($node, "DELETE FROM hanging WHERE key = '$stream'");
	return ok($node->poll_query_until('postgres', "SELECT count(*) FROM done WHERE key = '$stream'", $events), $name);
}

sub is_stopped
{
	my ($stream, $name) = @_;
	return ok(
		$node->poll_query_until(
			'postgres', "SELECT c.stream, c.state, c.paused, a.alert FROM consumers c JOIN alerts a USING (stream, consumer)",
			"$stream|crashed|t|crashed"),
		$name);
}

hang($_) for qw(guilty beside);
for (1, 2)
{
	worker($_) for qw(guilty beside);
	$node->restart;
}
for (1, 2)
{
	worker('beside');
	kill_and_recover($node, worker('guilty'));
}
is_stopped('guilty', 'a handler whose worker has died twice is stopped, with an alert');
finishes('beside', 1, 'one that ran beside it, and through two clean restarts, goes on');
like(slurp_file($node->logfile), qr/WARNING: +handler of consumer "h" of stream "guilty" is stopped/, 'the log says so');

$node->restart;
is_stopped('guilty', 'it stays stopped after a restart');
dump_and_restore($node, 'copy');
is(ask($node, "SELECT state FROM consumers WHERE stream = 'guilty'", 'copy'), 'crashed', 'and in a dump');
ask($node, 'DROP DATABASE copy');

ask($node, "SELECT hint FROM alerts WHERE alert = 'crashed'") =~ /(stream_ring[.]alter_consumer.*)[.]$/ or BAIL_OUT('no command in the hint');
ask($node, "SELECT $1");
kill_and_recover($node, worker('guilty'));
finishes('guilty', 1, "the alert's command starts it afresh, and the crashes have used no attempts");

hang('guilty');
kill_and_recover($node, worker('guilty'));
is_stopped('guilty', 'its own crashes count even if calls succeed between them');
ask($node, "SELECT drop_consumer('guilty', 'h')");

for my $events (2, 3)
{
	hang('beside');
	worker('beside');
	crash_and_restart($node);
	finishes('beside', $events, 'a crash of the whole server is forgotten once a call ends');
}
hang('beside');
for (1, 2)
{
	worker('beside');
	crash_and_restart($node);
}
is_stopped('beside', 'two in a row stop the handler');

done_testing();
