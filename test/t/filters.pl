# Filters by key and by header: seeded streams and filters against brute force,
# positions that move past unwanted events, and waiters.

use strict;
use warnings;

use List::Util qw(all any max uniq);
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(usleep);

seed();
my $node = ledger_node('main', allows_streaming => 1);
my $user = session($node);

sub pick { my (@options) = @_; return $options[ rand @options ]; }

# A few keys are common and most are rare.  Some differ only slightly.
my @keys = ('', 'a', 'A', 'a ', 'é', 'NULL', 'x' x 300, 'x' x 301, 1 .. 200);
sub random_key { return rand() < 0.1 ? undef : $keys[ @keys * rand()**4 ]; }

# Each JSON value with the value that it equals.
my %values = ('1' => 1, '1.0' => 1, '1e0' => 1, '"1"' => 'text 1', 'null' => 'null', 'true' => 'true', '"\\u00e9"' => 'é', '"é"' => 'é',
	map { (qq("t$_") => "t$_") } 1 .. 12);

sub random_headers
{
	my ($share) = @_;
	return { map { $_ => pick(sort keys %values) } grep { rand() < $share } qw(tenant type t) };
}

sub json_object
{
	my ($headers) = @_;
	return '{' . join(',', map { qq("$_": $headers->{$_}) } sort keys %{$headers}) . '}';
}

sub text_array
{
	my (@texts) = @_;
	return 'ARRAY[' . join(',', map { defined ? "'$_'" : 'NULL' } @texts) . ']::text[]';
}

# Publishes transactions of all sizes, and returns the events.  An event's payload starts with its number.
sub fill
{
	my ($stream) = @_;
	my @events;
	while (@events < 3000)
	{
		my $pad = pick(0, 0, 100, 3000);
		my @batch = map { { seq => @events + $_, key => random_key(), headers => random_headers(0.4) } } 1 .. pick((1) x 20, 2, 5, 30, 200);
		$user->query("SELECT publish_batch('$stream', ARRAY(SELECT rpad(n::text, 5 + $pad) FROM generate_series($batch[0]{seq}, $batch[-1]{seq}) n), "
			  . text_array(map { $_->{key} } @batch) . ", headers => '[" . join(',', map { json_object($_->{headers}) } @batch) . "]')");
		$user->query("SELECT alter_stream('$stream', compression => '" . codec(pick(qw(none lz4 zstd))) . "')") if rand() < 0.05;
		push @events, @batch;
	}
	return \@events;
}

sub random_filter
{
	my $kind = pick(qw(keys keys headers both));
	return {
		$kind ne 'headers' ? (keys => [ map { pick(random_key() // 'absent', pick(@keys)) } 1 .. pick(1, 1, 1, 2, 5, 150) ]) : (),
		$kind ne 'keys' ? (headers => random_headers(0.5)) : ()
	};
}

sub arguments
{
	my ($filter) = @_;
	return join ', ', $filter->{keys} ? 'keys => ' . text_array(@{ $filter->{keys} }) : (),
	  $filter->{headers} ? "headers => '" . json_object($filter->{headers}) . "'" : ();
}

sub matches
{
	my ($filter, $event) = @_;
	my ($wanted, $has) = ($filter->{headers} // {}, $event->{headers});
	return (!$filter->{keys} || (defined $event->{key} && any { $_ eq $event->{key} } @{ $filter->{keys} }))
	  && all { defined $has->{$_} && $values{ $has->{$_} } eq $values{ $wanted->{$_} } } keys %{$wanted};
}

# Repeats a call until its position reaches the end, and returns the numbers in the payloads.
sub follow
{
	my ($session, $call, $position, $end) = @_;
	my @got;
	while ($position < $end)
	{
		my ($payloads, @positions) = split /[|\n]/, $session->query($call =~ s/POSITION/$position/r);
		my $next = max(grep { length } @positions);
		return "stuck at $position" if $next <= $position;
		push @got, $payloads =~ /\d+/g;
		$position = $next;
	}
	return "@got";
}

# Tries one filter through each interface, and returns those that disagree with brute force.
sub try_filter
{
	my ($session, $stream, $events) = @_;
	my ($filter, $start, $end) = (random_filter(), pick(0, int rand @{$events}), scalar @{$events});
	my @wanted = map { $_->{seq} } grep { $_->{seq} > $start && matches($filter, $_) } @{$events};
	my $arguments = arguments($filter);
	my $limits = "'$stream', POSITION, " . (1 + int(@wanted / pick(1, 3, 7))) . ', ' . pick(100_000, 16_000_000);
	my $payloads = "SELECT string_agg(rtrim(payload::text), ' ')";
	my %got = (
		read => follow($session, "$payloads, max(seq) FROM read($limits, $arguments); SELECT read_position('$stream')", $start, $end),
		read_batch => follow($session, "SELECT payloads, last_seq FROM read_batch($limits, $arguments)", $start, $end));

	my $last = $wanted[-1] // $start;
	$got{wait} = $session->query("SELECT wait('$stream', $last - 1, 0, $arguments), wait('$stream', $last, 0, $arguments)") eq 't|f' ? "@wanted" : 'wrong'
	  if @wanted;
	if (!$filter->{headers})
	{
		my @set = @{ $filter->{keys} };
		my $condition = "seq > $start AND key = " . (@set == 1 ? "'$set[0]'" : 'ANY (' . text_array(@set, undef) . ')');
		$got{relation} = $session->query("$payloads FROM streams.$stream WHERE $condition");
		$got{backwards} = join ' ', reverse split /\n/, $session->query("SELECT seq FROM streams.$stream WHERE $condition ORDER BY seq DESC");
	}
	return map { substr "$_ after $start with $arguments", 0, 300 } grep { $got{$_} ne "@wanted" } sort keys %got;
}

sub try_filters
{
	my ($session, $stream, $events, $name) = @_;
	return is_deeply([ map { try_filter($session, $stream, $events) } 1 .. (is_long_run() ? 2000 : 25) ], [], "$name: filters agree with brute force");
}

$user->query("SELECT create_stream('durable'), create_stream('memory', durable => false, max_bytes => 30000000)");
my %events = map { $_ => fill($_) } qw(durable memory);
try_filters($user, $_, $events{$_}, $_) for qw(durable memory);
try_filters(session(new_standby($node, 'standby')), 'durable', $events{durable}, 'a standby');
crash_and_restart($node);
$user = session($node);
try_filters($user, 'durable', $events{durable}, 'after a crash');

is( $user->query("SELECT sum((SELECT count(*) FROM streams.durable WHERE key = k)) FROM unnest('{a,A,absent,NULL}'::text[]) k"),
	scalar(grep { ($_->{key} // '') =~ /^a$/i } @{ $events{durable} }),
	'a scan that is repeated takes each new key');
is($user->query("SELECT count(*) FROM read('durable', 0, 5, $_->[0])"), $_->[1], "$_->[0] matches " . ($_->[1] ? 'all' : 'none'))
  for [ "keys => '{}'", 0 ], [ 'keys => NULL, headers => NULL', 5 ], [ "headers => '{}'", 5 ];
like($user->sqlstate("SELECT read('durable', headers => '$_')"), qr/^22/, "a filter of '$_' is refused") for '[]', '1', '{';

SKIP:
{
	skip 'the server has no ICU', 1
	  if $user->sqlstate("CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)") ne '00000';
	is( $user->query("SELECT count(*) FROM streams.durable WHERE key = 'a' COLLATE caseless"),
		scalar(grep { ($_->{key} // '') =~ /^a$/i } @{ $events{durable} }),
		'a comparison that is not byte for byte skips nothing');
}

# The stream turns over ten times while one key stays quiet.
my $noise = "SELECT publish_batch('busy', '[1, 2, 3, 4, 5]', '{x,x,y,y,z}')";
$user->query("SELECT create_stream('busy', max_events => 10)");
for my $call ("SELECT count(*) FROM read('busy', %d, keys => '{quiet}')", "SELECT wait('busy', %d, 0, keys => '{quiet}')::int")
{
	my $position = $user->query("SELECT last_seq('busy')");
	my @answers;
	for (1 .. 20)
	{
		$user->query($noise);
		(my $answer, $position) = split /\n/, $user->query(sprintf "$call; SELECT read_position('busy')", $position);
		push @answers, $answer;
	}
	is(join(' ', uniq(@answers), $position), $user->query("SELECT '0 ' || last_seq('busy')"), 'a quiet key keeps up, and meets no gap: ' . $call =~ s/[(]'.*//r);
}

# That connection knows that it wanted none of the lost events.  A new one does not.
$user = session($node);
is($user->sqlstate("SELECT read('busy', 1, keys => '{quiet}')"), 'SR001', 'a reader that stayed away is told of the gap');
is($user->query("SELECT wait('busy', 1, 0, keys => '{quiet}')"), 't', 'which also ends its wait');
is($user->query("SELECT missed > 0, events FROM read_batch('busy', 1, on_gap => 'skip', keys => '{quiet}')"), 't|0', 'read_batch counts it when nothing matches');
is($user->query("SELECT count(*) FROM alerts WHERE stream = 'busy' AND alert = 'gap'"), 0, 'a stale position pages nobody');
cmp_ok($user->query("SELECT count(*) FROM eviction_gaps WHERE stream = 'busy'"), '>', 0, 'but is counted');

# With 'skip', the count must reach the reader before its position passes the gap.
my $position = $user->query("SELECT count(*) AS n FROM read('busy', 1, on_gap => 'skip', keys => '{quiet}') \\gset\nSELECT read_position('busy')");
is($user->query("SELECT publish('busy', '1', 'quiet') \\gset\nSELECT missed > 0 FROM read('busy', $position, on_gap => 'skip', keys => '{quiet}')"),
	't', 'a gap that no row could report is reported with the next match');

# A reader that stops early has not looked past what it was given.
my $first = $user->query("SELECT seq FROM read('durable', 0, keys => '{a}') LIMIT 1");
is($user->query("SELECT min(seq) FROM read('durable', greatest($first, read_position('durable')), keys => '{a}')"),
	(grep { $_ > $first } map { $_->{seq} } grep { ($_->{key} // '') eq 'a' } @{ $events{durable} })[0],
	'read_position after a LIMIT passes over no match');

sub sleeps_of
{
	my ($session) = @_;
	return (slurp_file('/proc/' . $session->pid . '/status') =~ /^voluntary_ctxt_switches:\s*(\d+)/m)[0];
}

my $waiter = session($node);
$user->query("SELECT create_stream('waited'), create_stream('idle')");
for my $filter ("keys => '{mine}'", q(headers => '{"tenant": "7"}'))
{
	for my $form (
		[ "SELECT wait('waited', %d, 600, $filter)", 't' ],
		[ "SELECT wait_any('{idle,waited}', '{0,%d}', 600, $filter)", 't' ],
		[ "SELECT wait_ready('{idle,waited}', '{0,%d}', 600, $filter)", '{waited}' ],
		[ "SELECT payload FROM read('waited', %d, wait_seconds => 600, $filter)", '"wanted"' ],
		[ "SELECT payloads FROM read_batch('waited', %d, wait_seconds => 600, $filter)", '["wanted"]' ])
	{
		my ($call, $expected) = @{$form};
		my $name = ($call =~ /(\w+)[(]/)[0] . " with $filter";
		$waiter->start(sprintf $call, $user->query("SELECT last_seq('waited')"));
		$waiter->await_blocked('Extension');
		my $sleeps = sleeps_of($waiter);
		$user->query(qq{SELECT publish('waited', '0', 'other$_', headers => '{"tenant": "other$_"}')}) for 1 .. 100;
		ok($waiter->is_running, "$name waits on through other events");
		cmp_ok(sleeps_of($waiter) - $sleeps, '<', 20, 'and is seldom woken');
		$user->query(q{SELECT publish('waited', '"wanted"', 'mine', headers => '{"tenant": "7", "more": 1}')});
		is($waiter->result, $expected, 'until its own comes');
	}
}

# While it sleeps, the stream turns over.  None of the evicted events was wanted.
# Like any reader it needs the processor once in a lap, so the publisher lets it finish whenever it runs.
$user->query("SELECT alter_stream('busy', max_events => 100)");
$waiter->start("SELECT payload, missed FROM read('busy', " . $user->query("SELECT last_seq('busy')") . ", wait_seconds => 600, keys => '{quiet}')");
$waiter->await_blocked('Extension');
for (1 .. 60)
{
	$user->query($noise);
	usleep(1000) while slurp_file('/proc/' . $waiter->pid . '/status') =~ /^State:\s*[RD]/m;
}
$user->query("SELECT publish('busy', '7', 'quiet')");
is($waiter->finish . ' ' . $waiter->stdout, '00000 7|0', 'a waiter that sleeps through unwanted events meets no false gap');

SKIP:
{
	skip 'the build has no fault points', 2 if !has_fault_points();
	my $slow = session($node);
	for my $fate (qw(commits fails))
	{
		$waiter->start("SELECT wait('waited', last_seq('waited'), 600, keys => '{mine}')");
		$waiter->await_blocked('Extension');
		$user->query('SELECT pg_advisory_lock(0)');
		$slow->start(at_fault('before_commit', 'hold') . "SELECT publish('waited', '0', 'other')");
		$slow->await_blocked('Lock');
		$user->query("SELECT publish('waited', '1', 'mine')");
		$user->query($fate eq 'fails' ? 'SELECT pg_cancel_backend(' . $slow->pid . ')' : 'SELECT pg_advisory_unlock(0)');
		$slow->finish;
		$user->query('SELECT pg_advisory_unlock_all()');
		is($waiter->result, 't', "a match behind another key's commit wakes its waiter when that $fate");
	}
}

done_testing();
