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
	SELECT declare_stage('model', 'queue', 10)});
my $saved = '(TABLE _saved_state UNION ALL TABLE streams._saved_state) saved';
my @rows = split /\n/, ask($node, "SELECT state FROM $saved WHERE stream = 'model'");
is(sqlstate($node, "INSERT INTO _saved_state VALUES ('model', \$\$$_\$\$)", user => 'other'), '42501', 'only the owner restores: ' . substr $_, 0, 16)
  for grep { !/"consumer"/ || $_ eq $rows[-1] } @rows;

# Every number and string of every row, in turn, takes values at the edges.
my @edges = qw(9223372036854775807 -9223372036854775808 4611686018427387903 -4611686018427387904 36028797018963968 2147483647 -1 0 null
  18014398509481983 1e300 "NaN" "infinity" "-infinity" "294276-01-01T00:00:00+00:00" "" "x" [] {});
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
			push @cases, [ $state[$at], 'INSERT INTO _saved_state VALUES ' . join ', ', map { "('hostile', \$\$$_\$\$)" } @state ];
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
		$tenant->sqlstate("SELECT publish('hostile', '1', 1, 1); SELECT consume('hostile', 'plain', auto_ack => true); SELECT claim('hostile', 'crew')");
		push @faults, "$changed: " . $superuser->stderr if $superuser->sqlstate("$views $restore_again") ne '00000';
		$superuser->query('ROLLBACK');
	}
	$superuser->query('DROP TABLE streams.hostile; DELETE FROM _dropped_stream');
}
is(join("\n", @faults), '', 'no saved state breaks the views, a dump, its restore or a drop');
ok($outcomes{taken} > 10 && $outcomes{refused} > 10, "$outcomes{taken} were taken, and $outcomes{refused} refused");

# A held event passes the checks of a published one.
my ($held) = grep { /"kind": "held"/ } @rows;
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
is($restore_item->((grep { /"kind": "partition"/ && /"crew"/ } @rows)[0], "jsonb_build_object('lease', 256, 'lease_seqs', repeat('x', 100000))"),
	'XX001', "a lease's list is no longer than its events need");
is($tenant->sqlstate(q{INSERT INTO _saved_state VALUES ('checked', '{"format": 2, "budget": [{"stage": "queue", "entry": {"unit": "furlongs"}}]}')}),
	'22023', 'a stage passes the checks of declare_stage');
is($tenant->sqlstate('CREATE TABLE streams.pg_temp_1 (stream text, state text) USING stream_ring_saved_state'),
	'0A000', 'no role adds a table of saved state to the dump');

SKIP:
{
	skip "needs Linux's /proc, and no sanitizer", 2 if !-e '/proc/self/status' || $ENV{STREAM_RING_BUILD} eq 'sanitize';
	$tenant->query("SELECT create_stream('crowded'); SELECT count(create_consumer('crowded', 'c' || i, partitions => 256)) FROM generate_series(1, 100) i");

	# Shared buffers count too, once they are touched.
	my $dumper = session($node);
	my $peak_mb = sub { (slurp_file('/proc/' . $dumper->pid . '/status') =~ /VmHWM:\s*(\d+)/)[0] / 1024 };
	my $before = $peak_mb->();
	cmp_ok($dumper->query('SELECT max(length(state)) FROM streams._saved_state'), '<', 100_000, 'many consumers make many small rows');
	cmp_ok($peak_mb->() - $before, '<', 70, 'in bounded memory');
}
is(sqlstate($node, 'DROP OWNED BY tenant; DROP ROLE tenant'), '00000', "a superuser drops all that was the tenant's");

done_testing();
