
=pod

=head1 NAME

StreamRing::Ledger - checking streams against rows written with their events

=head1 SYNOPSIS

  my $node = ledger_node('main');
  ask($node, "SELECT create_stream('orders'), post('orders', 100)");
  crash_and_restart($node);
  is(discrepancies($node, 'orders'), '');

=head1 DESCRIPTION

The SQL function C<post(stream, events, bytes)> publishes events and inserts
the same into the table C<ledger>.  Whatever then happens to the server, the two
must agree.  The helpers that take a database default to C<postgres>.

=over

=cut

package StreamRing::Ledger;

use strict;
use warnings;

use Carp;
use Exporter 'import';
use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

## no critic (ProhibitAutomaticExportation)
our @EXPORT = qw(ledger_node create_ledger ask await error_of discrepancies
  inventory same_inventory fail_in_commit has_fault_points at_fault
  start_writers await_writes catch_up dump_and_restore stream_file);
## use critic

=item ledger_node($name, %options)

Like C<new_node>, with a ledger, and with C<stream_ring> on the search path.

=cut

sub ledger_node
{
	my ($name, %options) = @_;
	my @conf = ("search_path = 'public, stream_ring'", @{ $options{conf} // [] });
	my $node = new_node($name, %options, conf => \@conf);
	create_ledger($node) if $options{start} // 1;
	return $node;
}

=item create_ledger($node, $database)

Creates the table and the function.

=cut

sub create_ledger
{
	my ($node, $database) = @_;
	ask(
		$node, q{
		CREATE TABLE ledger (id bigserial, stream text, key text, payload text);
		CREATE TABLE write_skew (n integer);
		CREATE FUNCTION post(stream text, events integer DEFAULT 1, bytes integer DEFAULT 100)
		RETURNS void LANGUAGE sql AS $$
			WITH written AS (
				INSERT INTO public.ledger
				SELECT id, stream, pg_backend_pid(), format('{"id": %s, "pad": "%s"}', id, rpad('', bytes, md5(id::text)))
				FROM (SELECT nextval('public.ledger_id_seq') AS id FROM generate_series(1, events)) ids
				RETURNING *)
			SELECT ''::void FROM stream_ring.publish_batch(stream,
				ARRAY(SELECT payload FROM written ORDER BY id), ARRAY(SELECT key FROM written ORDER BY id))
		$$}, $database);
	return;
}

=item ask($node, $sql, $database)

Runs the statements, and returns their output without the empty results of
functions that return nothing.

=cut

sub ask
{
	my ($node, $sql, $database) = @_;
	return join "\n", grep { /[^|]/ } split /\n/, $node->safe_psql($database // 'postgres', $sql);
}

=item await($node, $sql, $database)

Returns once the query gives true.

=cut

sub await
{
	my ($node, $sql, $database) = @_;
	$node->poll_query_until($database // 'postgres', $sql) or croak "never true: $sql";
	return;
}

=item error_of($node, $sql, $database)

The SQLSTATE of the last statement that failed, and then all messages.

=cut

sub error_of
{
	my ($node, $sql, $database) = @_;
	my $session = session($node, dbname => $database);
	return $session->sqlstate($sql) . ' ' . $session->stderr;
}

=item discrepancies($node, $stream, evicts => ..., dbname => ...)

Says how the stream differs from the ledger, or returns the empty string.  With
C<evicts>, each writer's oldest events may be gone if a reader is told so.

=cut

sub discrepancies
{
	my ($node, $stream, %options) = @_;
	my $evicts = $options{evicts} ? 'true' : 'false';
	return ask(
		$node, qq{
		BEGIN ISOLATION LEVEL REPEATABLE READ;
		WITH events AS (SELECT *, (payload::json->>'id')::bigint AS id
		                FROM read_text('$stream', 0, 100000000, 1000000000, 'skip')),
		rows AS (SELECT id, key, payload FROM ledger WHERE stream = '$stream'),
		absent AS (TABLE rows EXCEPT ALL SELECT id, key, payload FROM events)
		SELECT n || ' ' || problem FROM (VALUES
			('events have no row', (SELECT count(*) FROM (SELECT id, key, payload FROM events EXCEPT ALL TABLE rows) e)),
			('rows have no event', (SELECT count(*) FROM absent WHERE NOT $evicts)),
			('events went before older ones', (
				SELECT count(*) FROM absent JOIN (SELECT key, min(id) AS oldest FROM events GROUP BY 1) e USING (key)
				WHERE id > oldest)),
			('events are lost silently', (SELECT count(*) FROM absent) - (SELECT coalesce(sum(missed), 0) FROM events)),
			('events are falsely reported lost', (SELECT sum(missed) FROM events WHERE NOT $evicts)),
			('events are out of order', (
				SELECT count(*) FROM (
					SELECT id <= lag(id) OVER (PARTITION BY key ORDER BY seq)
						OR seq <= lag(seq) OVER w OR published_at < lag(published_at) OVER w AS wrong
					FROM events WINDOW w AS (ORDER BY seq)) e WHERE wrong)),
			('events differ between read and the relation', (
				SELECT count(*) FROM events e FULL JOIN streams."$stream" s USING (seq)
				WHERE e.payload IS DISTINCT FROM s.payload::text)),
			('events are miscounted by verify_stream', abs((verify_stream('$stream')).events - (SELECT count(*) FROM events))),
			('events are miscounted by depth', (
				SELECT abs(events - (SELECT count(*) FROM events)) FROM depth WHERE stream = '$stream')),
			('bytes are beyond the bound', (
				SELECT bytes - max_bytes FROM depth JOIN streams USING (stream) WHERE stream = '$stream'))
		) checks (problem, n) WHERE n > 0;
		COMMIT}, $options{dbname});
}

=item inventory($node, $database)

Lines that describe every durable stream's events, and all that a user has set
up around streams.  Release 1.1.0 has no lines that begin with C<leased>.

=cut

sub inventory
{
	my ($node, $database) = @_;
	my $lines = ask(
		$node, q{
		SET timezone = 'UTC';
		SELECT 'settings', stream, owner, retention_seconds, max_bytes, max_events, on_full, payload_type,
			durable, max_delivery_seconds, dedupe_ids, declared FROM streams ORDER BY 2;
		SELECT 'rights', relname, obj_description(oid, 'pg_class'),
			ARRAY(SELECT (grantee::regrole, privilege_type) FROM aclexplode(relacl) WHERE grantee <> relowner)::text
			FROM pg_class WHERE relam = (SELECT oid FROM pg_am WHERE amname = 'stream_ring') ORDER BY 2;
		SELECT format('SELECT ''events'', %L, count(*), min(seq), max(seq), md5(string_agg(s::text, '''' ORDER BY seq)) FROM streams.%1$I s', stream)
			FROM streams WHERE durable ORDER BY stream \gexec
		SELECT 'end', stream, last_seq(stream), events FROM depth JOIN streams USING (stream) WHERE durable ORDER BY 2;
		SELECT 'consumer', stream, consumer, owner, acked_seq, on_gap, last_ack_at, partitions, max_attempts, dead_letter,
			last_error, held_events, dead_letters, paused, backoff_seconds, max_backoff_seconds, hold_bytes, handler,
			handler_timeout_seconds, holds_publishers FROM consumers ORDER BY 2, 3;
		SELECT format('SELECT ''lease'', stream, consumer, leased_until FROM %s WHERE leased_until > now() ORDER BY 2, 3, 4',
			coalesce(to_regclass('leases'), to_regclass('partitions'))) \gexec
		SELECT format('SELECT ''leased'', stream, consumer, lease, worker, events, leased_at, leased_until, oldest_seq, oldest_key FROM %s ORDER BY 2, 3, 4', v)
			FROM to_regclass('leases') v WHERE v IS NOT NULL \gexec
		SELECT 'held', stream, consumer, key, events, seq, published_at, attempts, retry_at, parked, last_error
			FROM held_keys ORDER BY stream, consumer, seq;
		SELECT 'lag', stream, consumer, lag_events, lost_events FROM delivery_age JOIN streams USING (stream)
			WHERE durable AND consumer IS NOT NULL ORDER BY 2, 3;
		SELECT 'gap', stream, consumer, first_seq, last_seq, events, reason FROM eviction_gaps JOIN streams USING (stream)
			WHERE durable AND consumer IS NOT NULL ORDER BY 2, 3, 4;
		SELECT 'trigger', pg_get_triggerdef(oid) FROM pg_trigger WHERE tgfoid = 'capture'::regproc ORDER BY 2},
		$database);
	return [ split /\n/, $lines ];
}

=item same_inventory($got, $expected, $name)

A test that shows only the lines that differ.

=cut

sub same_inventory
{
	my ($got, $expected, $name) = @_;
	my %got = map { $_ => 1 } @{$got};
	my %expected = map { $_ => 1 } @{$expected};
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return is(join("\n", grep { !$expected{$_} } @{$got}), join("\n", grep { !$got{$_} } @{$expected}), $name);
}

=item fail_in_commit($node, $sql, $database)

Runs the statements in a transaction that fails inside COMMIT, once its events
have their numbers.  That takes a fault point; without those it is a serialization
failure, which only release 1.0.0 meets so late.

=cut

sub fail_in_commit
{
	my ($node, $sql, $database) = @_;
	my ($winner, $loser) = map { session($node, dbname => $database) } 1 .. 2;
	if ($loser->query("SELECT count(*) FROM pg_settings WHERE name = 'stream_ring.fault_point'"))
	{
		$loser->query(at_fault('before_commit', 'error') . "BEGIN; $sql");
		$loser->sqlstate('COMMIT') eq 'XX000' or croak 'the commit did not fail';
		return;
	}
	$_->query('BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO write_skew SELECT count(*) FROM write_skew')
	  for $winner, $loser;
	$loser->query($sql);
	$winner->query('COMMIT');
	$loser->sqlstate('COMMIT') eq '40001' or croak 'the commit did not fail';
	return;
}

=item has_fault_points(), at_fault($point, $action, $countdown)

Whether the build has fault points, and the statements that arm one.

=cut

sub has_fault_points
{
	return ($ENV{STREAM_RING_BUILD} // 'release') ne 'release';
}

sub at_fault
{
	my ($point, $action, $countdown) = @_;
	return "SET stream_ring.fault_point = '$point'; SET stream_ring.fault_action = '$action';"
	  . 'SET stream_ring.fault_countdown = ' . ($countdown // 1) . ';';
}

=item start_writers($node, @streams), await_writes($node, $rows)

Starts four clients that post to the streams, and roll some of it back, until
the server stops or the returned IPC::Run harness is killed.  C<await_writes>
returns once that many more rows have been attempted.

=cut

sub start_writers
{
	my ($node, @streams) = @_;
	my $script = PostgreSQL::Test::Utils::tempdir() . '/writer.sql';
	my $posts = join ', ', map { "post('$_', :events, :bytes)" } @streams;
	append_to_file(
		$script, qq{
		\\set events random(1, 20)
		\\set bytes random_exponential(0, 2000, 8)
		BEGIN;
		SELECT $posts;
		SAVEPOINT undone;
		SELECT $posts;
		ROLLBACK TO undone;
		\\if :events % 7 = 0
		ROLLBACK;
		\\else
		COMMIT;
		\\endif
	});
	return IPC::Run::start(
		[
			'pgbench', '--no-vacuum', '--client=4', '--rate=400', '--random-seed=' . int rand 2**30,
			"--time=$PostgreSQL::Test::Utils::timeout_default", "--file=$script", $node->connstr('postgres')
		],
		'&>', "$script.log");
}

sub await_writes
{
	my ($node, $rows) = @_;
	my $target = ask($node, "SELECT last_value + $rows FROM ledger_id_seq");
	return await($node, "SELECT last_value >= $target FROM ledger_id_seq");
}

=item catch_up($primary, $standby)

Returns once the standby has replayed what the primary has flushed.

=cut

sub catch_up
{
	my ($primary, $standby) = @_;
	my $lsn = $primary->lsn('flush');
	return await($standby, "SELECT pg_last_wal_replay_lsn() >= '$lsn'");
}

=item dump_and_restore($node, $target, dump => [...], restore => [...], from => ..., source => ...)

Dumps the database C<from> of the node C<source> into C<$target>, which it creates
unless it exists.  With C<restore>, the dump is in the custom format.  It is a
test that all succeeds, and without a warning.

=cut

sub dump_and_restore
{
	my ($node, $target, %options) = @_;
	my $file = PostgreSQL::Test::Utils::tempdir() . '/dump';
	my $messages = '';
	ask($node, "SELECT 'CREATE DATABASE $target' WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = '$target') \\gexec");

	my @dump = (
		'pg_dump', '--no-sync', "--file=$file", $options{restore} ? '--format=custom' : (),
		@{ $options{dump} // [] }, ($options{source} // $node)->connstr($options{from} // 'postgres'));
	my @restore =
	  $options{restore}
	  ? ('pg_restore', '--exit-on-error', @{ $options{restore} }, '--dbname=' . $node->connstr($target), $file)
	  : ('psql', '-Xq', '--set=ON_ERROR_STOP=1', "--file=$file", "--output=$file.out", $node->connstr($target));
	for my $command (\@dump, \@restore)
	{
		IPC::Run::run($command, '2>', \my $stderr) or $messages .= "$command->[0] failed\n";
		$messages .= $stderr;
	}
	local $Test::Builder::Level = $Test::Builder::Level + 1;
	return like($messages, $options{messages}, "$target: dumped and restored") if $options{messages};
	return is($messages, '', "$target: dumped and restored");
}

=item stream_file($node, $stream, $database)

The path of the stream's relation file.

=cut

sub stream_file
{
	my ($node, $stream, $database) = @_;
	return $node->data_dir . '/' . ask($node, "SELECT pg_relation_filepath('streams.$stream')", $database);
}

=back

=cut

1;
