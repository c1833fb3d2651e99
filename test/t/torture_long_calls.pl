# More roles than there are workers have calls of over a minute, and all of them finish.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => 'takes minutes, so only "make torture" runs it' unless is_long_run();

my $node = ledger_node('main');
ask($node, <<'END');
GRANT CREATE ON SCHEMA streams TO PUBLIC;
CREATE TABLE done (key text);
GRANT INSERT ON done TO PUBLIC;
CREATE FUNCTION slow(events event[]) RETURNS void LANGUAGE sql
  AS 'SELECT pg_sleep(70); INSERT INTO public.done SELECT key FROM unnest(events)';
END
ask(
	$node, "CREATE ROLE team$_; SET ROLE team$_; SELECT create_stream('jobs$_');
	SELECT create_consumer('jobs$_', 'h', handler => 'slow', handler_timeout_seconds => 600, max_attempts => 1)") for 1 .. 5;
ask($node, "SELECT publish('jobs' || n, '1', n::text) FROM generate_series(1, 5) n");

# Each wait has its own time limit.
ok($node->poll_query_until('postgres', "SELECT count(*) >= $_ FROM done"), "call $_ finishes") for 1 .. 5;
is(ask($node, "SELECT string_agg(key, '' ORDER BY key) FROM done"), '12345', 'each of them once');

done_testing();
