# What a stream's owner restores cannot harm other roles, and what it creates
# cannot make a dump run out of memory.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $node = ledger_node('main');
ask(
	$node, q{
	CREATE ROLE tenant LOGIN; CREATE ROLE other LOGIN; GRANT CREATE ON SCHEMA streams TO tenant;
	SET ROLE tenant;
	SELECT create_stream('model', max_events => 4, dedupe_ids => 5, max_delivery_seconds => 1),
		create_consumer('model', 'plain', on_gap => 'skip'), create_consumer('model', 'crew', on_gap => 'skip', partitions => 2);
	SELECT format('SELECT publish(%L, %L, %2$L, %2$L)', 'model', i) FROM generate_series(1, 10) i \gexec
	SELECT count(*) FROM consume('model', 'plain', 1, auto_ack => true);
	SELECT nack('model', 'crew', max(lease), 60, 'failed') FROM claim('model', 'crew', 1);
	SELECT create_stream('dead'), alter_consumer('model', 'crew', max_attempts => 1, dead_letter => 'dead');
	SELECT nack('model', 'crew', max(lease)) FROM claim('model', 'crew', 1);
	SELECT alter_consumer('model', 'crew', max_attempts => 5);
	SELECT count(*) FROM claim('model', 'crew', 1, 3600, worker => 'w');
	SELECT snooze_key('model', 'crew', '10', 60), count(*) FROM consume('model', 'plain');
	SELECT declare_stage('model', 'queue', 10)});
my $saved = '(TABLE _saved_state UNION ALL TABLE streams._saved_state) saved';
my @rows = split /\n/, ask($node, "SELECT state FROM $saved WHERE stream = 'model'");
is(sqlstate($node, "INSERT INTO _saved_state VALUES ('model', \$\$$_\$\$)", user => 'other'), '42501', 'only the owner restores: ' . substr $_, 0, 16)
  for grep { !/"consumer"/ || $_ eq $rows[-1] } @rows;

# A shared consumer of release 1.1.0, with a lease, a retry in place and a held event.
push @rows, map { sprintf '{"format": 2, "consumer": {"consumer": "old", %s}}', $_ =~ s/\s+/ /gr } (
	'"kind": "consumer", "settings": "partitions=2 skip_gaps=1", "position": {"partitions": 2, "acked_seq": 1, "earlier_layouts": [1, 2]}',
	'"kind": "partition", "part": 1, "acked_seq": 4, "floor_seq": 1, "passed_events": 2, "counted_seq": 1, "counted_events": 0,
		"lost_through": 0, "unreported_events": 0, "lease": 257, "leased_until": "2500-01-01", "lease_through": 9, "lease_events": 2,
		"lease_line": 0, "lease_seqs": null, "retry_seq": 8, "retry_through": 9, "attempts": 2, "letter_bytes": 1',
	'"kind": "held", "seq": 3, "attempts": 1, "letter_bytes": 1, "key": "3", "text_payload": "3"');

# Every number and string of every row, in turn, takes values at the edges.
my @edges = qw(9223372036854775807 -9223372036854775808 4611686018427387903 -4611686018427387904 36028797018963968 2147483647 -1 0 null
  18014398509481983 1e300 "NaN" "infinity" "-infinity" "294276-01-01T00:00:00+00:00" "" "x" [] {});
my $events = "INSERT INTO streams.hostile (seq, published_at, key, payload) SELECT i, now(), i, to_json(i) FROM generate_series(7, 10) i";
my @cases;
for my $at (0 .. $#rows)
{
	while ($rows[$at] =~ /(?<=[[ ])(-?[\d.]+|"[^"]*"|null)(?=[],}])/g)
	{
		my ($start, $length) = ($-[1], $+[1] - $-[1]);
		for my $edge (is_long_run() ? @edges : @edges[ rand 5, rand @edges ])
		{
			my @state = @rows;
			substr $state[$at], $start, $length, $edge;
			push @cases, [ $state[$at], "$events; INSERT INTO _saved_state VALUES " . join ', ', map { "('hostile', \$\$$_\$\$)" } @state ];
		}
	}
}

# Restored events bring numbers and times of their own, too.
for my $seq (1, map { ("(1::bigint << $_) - 2", "1::bigint << $_") } 55, 56, 62)
{
	for my $time ('now', 'infinity', '-infinity', '294276-01-01', '4713-01-01 BC')
	{
		my $sql = "INSERT INTO streams.hostile (seq, published_at, payload) VALUES ($seq, '$time', '1')";
		push @cases, [ $sql, "SELECT create_consumer('hostile', 'plain', on_gap => 'skip'), create_consumer('hostile', 'late'); $sql" ];
	}
}

sub work
{
	my ($consumer) = @_;
	return "SELECT retry_now('hostile', '$consumer'); SELECT nack('hostile', '$consumer', max(lease), 0) FROM claim('hostile', '$consumer') HAVING count(*) > 0",
	  "SELECT ack_lease(stream, consumer, lease) FROM leases WHERE consumer = '$consumer'; SELECT claim('hostile', '$consumer')";
}

my ($tenant, $superuser) = (session($node, user => 'tenant'), session($node));
my $views = ask($node, "SELECT string_agg(format('SELECT count(v::text) FROM %s v;', oid::regclass), ' ') FROM pg_class
	WHERE relnamespace = 'stream_ring'::regnamespace AND relkind = 'v'");
my $restore_again = "BEGIN; SELECT create_stream('again', dedupe_ids => 5);
	INSERT INTO _saved_state SELECT 'again', state FROM $saved WHERE stream = 'hostile'; INSERT INTO streams.again TABLE streams.hostile";
my (@faults, %outcomes);
ask($node, "SELECT drop_stream('model')");
for my $case (@cases)
{
	my ($changed, $restore) = @{$case};
	$tenant->query("SELECT create_stream('hostile', dedupe_ids => 5, max_delivery_seconds => 1)");
	my $restored = $tenant->sqlstate($restore);
	push @faults, "$changed: " . $tenant->stderr if $restored =~ /^(XX000|08)/;
	$outcomes{ $restored eq '00000' ? 'taken' : 'refused' }++;
	if ($restored eq '00000')
	{
		push @faults, "$changed: " . $superuser->stderr if $superuser->sqlstate("$views SELECT * FROM $saved") ne '00000';
		for my $sql ("SELECT publish('hostile', '1', 1, 1)", "SELECT consume('hostile', 'plain', auto_ack => true)", map { work($_) } qw(crew old))
		{
			push @faults, "$changed: " . $tenant->stderr if $tenant->sqlstate($sql) =~ /^(XX000|08)/;
		}
		push @faults, "$changed: " . $superuser->stderr if $superuser->sqlstate("$views $restore_again") ne '00000';
		$superuser->query('ROLLBACK');
	}
	$superuser->query('DROP TABLE streams.hostile; DELETE FROM _dropped_stream');
}
is(join("\n", @faults), '', 'no saved state breaks the views, a dump, its restore or a drop');
ok($outcomes{taken} > 10 && $outcomes{refused} > 10, "$outcomes{taken} were taken, and $outcomes{refused} refused");

# A held event passes the checks of a published one.
my ($held) = grep { /"kind": "held"/ && /"copied": true/ } @rows;
$tenant->query("SELECT create_stream('checked'), create_consumer('checked', 'crew', partitions => 2)");
my $restore_item = sub {
	my ($row, $members) = @_;
	return $tenant->sqlstate("INSERT INTO _saved_state SELECT 'checked', jsonb_set(r, '{consumer}', r->'consumer' || $members) FROM CAST(\$\$$row\$\$ AS jsonb) r");
};
for my $case (
	[ '22023', 'headers', "'[1, 2]'::jsonb" ],
	[ '54000', 'headers', "jsonb_build_object('a', repeat('x', 9000))" ],
	[ '54000', 'key', "repeat('x', 70000)" ],
	[ '22P02', 'text_payload', "'{'" ])
{
	my ($state, $member, $value) = @{$case};
	my $publish = sprintf "SELECT publish('checked', %s, %s, headers => %s::text)", map { $_ eq $member ? $value : $_ eq 'headers' ? 'NULL' : "'1'" } qw(text_payload key headers);
	is($tenant->sqlstate($publish) . ' ' . $restore_item->($held, "jsonb_build_object('$member', $value)"), "$state $state", "$member of $value is refused by both");
}
my $huge_numbers = q{('{"a": [' || repeat('1e131071, ', 9000) || '1]}')};
is($tenant->sqlstate("INSERT INTO _saved_state VALUES ('checked', regexp_replace(\$\$$held\$\$, '\"headers\": null', '\"headers\": ' || $huge_numbers))"),
	'54000', 'and so are headers that would be gigabytes as text');
is($tenant->sqlstate(q{INSERT INTO streams.checked (seq, published_at, payload, headers) VALUES (1, now(), '1', '{"a": 1e1000}')}),
	'00000', 'one long number is taken');
is($restore_item->($held, "jsonb_build_object('error', repeat('x', 100000))"), '00000', 'a long error is taken');
is($tenant->query("SELECT length(last_error) FROM held_keys WHERE stream = 'checked'"), 1000, 'and cut short');
is($restore_item->($held, "'{}'"), 'XX001', 'an event is held once');
is($restore_item->($held, "'{\"seq\": 99, $_}'"), 'XX001', "a held event with $_ is refused") for '"verdict": 7', '"verdict": 5', '"copied": false';

my ($grant) = grep { /"step": 1,/ && /"worker": "w"/ } @rows;
is($restore_item->($grant, "'{}'"), '00000', 'a grant is taken');
for my $members (
	"'step', 0", "'step', 6", "'step', 7", "'step', 10", "'lease', 0", "'worker', repeat('x', 64)", "'untold_events', -1e18",
	"'seqs', '{-1}'::bigint[]", "'seqs', '{NULL}'::bigint[]", "'seqs', '{{1}}'::bigint[]", "'seqs', '{1,2}'::bigint[]",
	"'lines', NULL", "'lines', '{0}'::bigint[]", "'lines', '{-99}'::bigint[]", "'tables', '{4,4}'::bigint[]",
	"'seqs', array_fill(1, '{201}'), 'lines', array_fill(1, '{201}')",
	q{'passed', '\\x0100'::bytea || decode(repeat('00', 100000), 'hex')}, q{'passed', '\\xffffffffffffff7f01'::bytea})
{
	is($restore_item->($grant, "jsonb_build_object($members)"), 'XX001', "and not with $members");
}
is($tenant->sqlstate(q{INSERT INTO _saved_state VALUES ('checked', '{"format": 2, "budget": [{"stage": "queue", "entry": {"unit": "furlongs"}}]}')}),
	'22023', 'a stage passes the checks of declare_stage');
is($tenant->sqlstate('CREATE TABLE streams.pg_temp_1 (stream text, state text) USING stream_ring_saved_state'),
	'0A000', 'no role adds a table of saved state to the dump');

SKIP:
{
	skip "needs Linux's /proc, and no sanitizer", 2 if !-e '/proc/self/status' || $ENV{STREAM_RING_BUILD} eq 'sanitize';
	$tenant->query("SELECT create_stream('crowded'); SELECT count(create_consumer('crowded', 'c' || i, partitions => 256)) FROM generate_series(1, 100) i");
	$tenant->query("SELECT count(publish('crowded', '1', i)) FROM generate_series(1, 256) i");
	$tenant->query("SELECT format('SELECT count(*) FROM generate_series(1, 256) n, claim(''crowded'', %L, least(n, 1), 3600)', 'c' || i)
		FROM generate_series(1, 100) i \\gexec\n");

	# Shared buffers count too, once they are touched.
	my $dumper = session($node);
	my $peak_mb = sub { (slurp_file('/proc/' . $dumper->pid . '/status') =~ /VmHWM:\s*(\d+)/)[0] / 1024 };
	my $before = $peak_mb->();
	cmp_ok($dumper->query('SELECT max(length(state)) FROM streams._saved_state'), '<', 100_000, 'many consumers make many small rows');
	cmp_ok($peak_mb->() - $before, '<', 70, 'in bounded memory');
}
is(sqlstate($node, 'DROP OWNED BY tenant; DROP ROLE tenant'), '00000', "a superuser drops all that was the tenant's");

done_testing();
