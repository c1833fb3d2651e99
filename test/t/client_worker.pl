# The worker and the reader of each client library, through the same scenarios.

use strict;
use warnings;

use JSON::PP;
use List::Util qw(max uniq);
use StreamRing::Ledger;
use StreamRing::Player;
use StreamRing::Test;
use Test::More;

my ($node, $other) = map { new_node($_, conf => [ "search_path = 'public, stream_ring'", 'log_statement = none' ]) } qw(main other);
my $db = session($node);
my $library;

ask($other, 'CREATE ROLE awkward SUPERUSER LOGIN');

# The libraries must work under a role's awkward defaults.
$db->query(
	"CREATE TABLE effects (id serial, key text, n int); CREATE ROLE awkward SUPERUSER LOGIN;
	 ALTER ROLE awkward SET default_transaction_isolation = 'repeatable read'; ALTER ROLE awkward SET statement_timeout = '3s';
	 ALTER ROLE awkward SET search_path = public; ALTER ROLE awkward SET bytea_output = escape; ALTER ROLE awkward SET DateStyle = German");

sub fresh
{
	my ($options, $stream_options) = @_;
	$db->query(
		"SET client_min_messages = warning; SELECT drop_stream('s', true), drop_stream('dead', true); TRUNCATE effects;
		 SELECT create_stream('s'" . ($stream_options // '') . "), create_stream('dead');
		 SELECT create_consumer('s', 'c', partitions => 4, dead_letter => 'dead', backoff_seconds => 0.01" . ($options // '') . ')');
	return;
}

sub worker
{
	my ($handler, %options) = @_;
	return StreamRing::Player->new($library, 'worker', user => 'awkward', nodes => [ [$node] ],
		handlers => [ { stream => 's', consumer => 'c', %{$handler} } ], %options);
}

# Publishes pairs of a key and a payload.
sub post
{
	my (@pairs) = @_;
	my @calls;
	while (my ($key, $payload) = splice @pairs, 0, 2)
	{
		push @calls, sprintf "publish('s', '%s', %s)", encode_json($payload), defined $key ? "'$key'" : 'NULL';
	}
	return $db->query('SELECT ' . join ', ', @calls);
}

sub drained
{
	return await($node, 'SELECT bool_and(lag_events = 0) FROM delivery_age WHERE consumer IS NOT NULL');
}

# Each key's jobs in turn, as "n" for one that ended, or else with its outcome.
sub history
{
	my (@lines) = @_;
	my %jobs;
	push @{ $jobs{ $_->{key} // '-' } }, $_->{payload}{n} . ($_->{kind} eq 'end' ? '' : " $_->{kind}")
	  for grep { $_->{kind} =~ /^(?:end|failed|cancelled)$/ } @lines;
	return join '; ', map { "$_: " . join ', ', @{ $jobs{$_} } } sort keys %jobs;
}

sub outcomes
{
	fresh(', max_attempts => 3');
	post(a => { n => 1, fail => 2 }, a => { n => 2 }, b => { n => 1, snooze => 0.2 }, b => { n => 2 },
		c => { n => 1, giveup => 1 }, c => { n => 2 }, d => { n => 1, fail => 9 }, e => { n => 1 }, e => { n => 2 }, undef, { n => 1 });
	$db->query("SELECT erase('s', 'e')");
	my $worker = worker({ concurrency => 3 });
	drained();
	is(history($worker->lines), '-: 1; a: 1 failed, 1 failed, 1, 2; b: 1 failed, 1, 2; c: 1 failed, 2; d: 1 failed, 1 failed, 1 failed',
		'jobs end, fail, are snoozed and give up, each key in order, and erased events are passed over');
	is(join(' ', map { $_->{attempt} } grep { ($_->{key} // '') eq 'b' } $worker->lines('start')), '1 1 1', 'a snooze uses no attempt');
	like($db->query("SELECT key, payload->'attempts', payload->>'error' FROM streams.dead ORDER BY 1"),
		qr/^c\|1\|.*GiveUp: hopeless\nd\|3\|.*nul \\000, arrow .*, half/, 'letters have the errors, whatever their bytes');
	is(scalar $worker->lines('error'), 6, 'each failure is reported, and nothing else');

	$db->query(q{SELECT publish('s', '{"n": 9007199254740993, "x": [0.1, 1.00000000000000000001, "12345678901234567890"]}', 'z',
		headers => '{"h": 9007199254740995}')});
	drained();
	is($worker->stop . $db->query('SELECT count(*) FROM leases'), '00', 'it stops at SIGTERM, and leaves no lease');
	my $exact = JSON::PP->new->allow_bignum;
	my ($line) = grep { /"key":"z"/ } split /\n/, PostgreSQL::Test::Utils::slurp_file("$worker->{path}.out");
	my $got = $exact->decode($line);
	is("$got->{headers}{h} $got->{payload}{n} @{ $got->{payload}{x} }",
		'9007199254740995 9007199254740993 0.1 1.00000000000000000001 12345678901234567890', 'numbers stay exact');
	return;
}

sub slots
{
	fresh();
	my $worker = worker({ concurrency => 20 }, grace => 0.2);
	$db->query(q{SELECT count(publish('s', json_build_object('n', n), 'hot')) FROM generate_series(1, 500) n});
	$worker->await(end => 500);
	$db->query(q{SELECT count(publish('s', json_build_object('n', n, 'sleep', 1000), key)) FROM generate_series(1, 30) key, generate_series(1, 50) n});
	$worker->await(start => 520);
	await($node, 'SELECT sum(events) <= 20 * 50 FROM leases');

	my $second = worker({ concurrency => 20 }, grace => 0.2);
	$second->await(start => 10);
	is(scalar(uniq map { $_->{key} } map { $_->lines('start') } $worker, $second), 31, 'long lines leave no slot empty, and what waits for one goes to another worker');
	is(scalar $worker->lines('start'), 520, 'no more jobs run than there are slots');
	is($worker->stop . $second->stop . $db->query('SELECT count(*) FROM leases'), '000', 'jobs that outlast the grace are handed back');
	is($db->query("SELECT count(*), max(attempt) FROM claim('s', 'c', 10000, max_per_key => 1) WHERE payload->>'n' = '1'") =~ s/^[1-9]\d*//r, '|1', 'with no attempt used');

	fresh();
	post(a => { n => 1, sleep => 1.5 }, a => { n => 2 });
	$worker = worker({});
	$worker->await(start => 1);
	is($worker->stop . history($worker->lines) . $db->query("SELECT lag_events FROM delivery_age WHERE stream = 's'"), '0a: 11', 'one within it ends first, and no other begins');
	return;
}

sub leases
{
	fresh();
	post(a => { n => 1, sleep => 1000 });
	my $worker = worker({}, lease => 3);
	$worker->await(start => 1);
	await($node, "SELECT leased_until > leased_at + interval '3.5 s' AND age > '1 s' OR age > '3.5 s' FROM leases");
	is($db->query("SELECT count(*) FROM claim('s', 'c')"), 0, 'a long job keeps its lease');

	post(a => { n => 2 });
	$db->query("SELECT skip_event('s', 'c', oldest_seq) FROM leases");
	$worker->await(end => 1);
	is(history($worker->lines) . ($worker->lines('error'))[0]{sqlstate}, 'a: 1 cancelled, 2SR005', 'a job whose lease is lost is cancelled, before its key goes on');

	post(b => { n => 1, sleep => 1000 });
	$worker->await(start => 3);
	$node->stop('immediate');
	$worker->await(cancelled => 2);
	pass('so is one whose lease cannot be extended');
	$node->start;
	$db = session($node);
	return;
}

sub batches
{
	fresh(', max_attempts => 1');
	$db->query("SELECT create_consumer('dead', 'next', partitions => 1)");
	post(map { ($_ % 3, { n => $_, $_ == 7 ? (fail => 1) : () }) } 1 .. 30);
	my $worker = worker({ size => 10, transaction => JSON::PP::true });
	await($node, "SELECT lag_events = 0 FROM delivery_age WHERE stream = 's'");
	is(max(map { $_->{size} } $worker->lines('start')), 10, 'a function can take batches');
	is($db->query("SELECT string_agg(n::text, ' ' ORDER BY key, id) FROM effects"),
		join(' ', sort { $a % 3 <=> $b % 3 || $a <=> $b } grep { $_ != 7 } 1 .. 30), 'its writes commit with their events, once, and one bad event fails alone');

	$db->query(q{SELECT publish('s', '{"n": 31, "forward": "dead"}', headers => '{"traceparent": "00-ab-cd-01", "other": 1}')});
	await($node, 'SELECT count(*) = 2 FROM streams.dead');
	post(a => { n => 32, forward => 'dead' });
	await($node, 'SELECT count(*) = 3 FROM streams.dead');
	is($db->query("SELECT headers FROM streams.dead WHERE payload->'forward' IS NOT NULL"), qq({"traceparent": "00-ab-cd-01"}\n), 'what it publishes has the trace of its event, and of no other');

	$db->query("TRUNCATE effects; SELECT alter_consumer('s', 'c', max_attempts => 2)");
	for my $command (qw(COMMIT ROLLBACK))
	{
		post($command => { n => 1, ends => $command });
		await($node, "SELECT lag_events = 0 FROM delivery_age WHERE stream = 's'");
	}
	is($db->query('SELECT key FROM effects ORDER BY id'), "COMMIT\nROLLBACK", 'a function that ends its transaction fails, and neither repeats nor loses a write');
	return;
}

sub many
{
	my @handlers = map { +{ stream => "it's \"$_\"", consumer => 'c\\' } } 1 .. 12;
	my $each = q{FROM generate_series(1, 12) n, format('it''s "%s"', n) name};
	for my $server ($node, $other)
	{
		ask($server, "SELECT create_stream(name, payload_type => ('{json,text,bytea}'::text[])[1 + n % 3]), create_consumer(name, 'c\\', partitions => 1) $each");
	}
	fresh('', ', max_events => 2');
	post(a => { n => 1 }, a => { n => 2 }, a => { n => 3 });
	my $worker = worker({}, nodes => [ [$node], [$other] ], handlers => [ @handlers, { stream => 's', consumer => 'c' } ]);
	$worker->await(sub { grep { $_->{sqlstate} eq 'SR001' } $worker->lines('error') });
	ask($_, "SELECT publish(name, '12') $each") for $node, $other;
	$worker->await(end => 24);
	is(join(' ', uniq sort map { $_->{payload} } $worker->lines('end')), '12 3132', 'many consumers on two nodes are served, beside one that is at a gap on one and missing on the other');
	is(ask($other, "SELECT count(*) FROM pg_stat_activity WHERE usename = 'awkward'") =~ s/^[123]$/few/r, 'few', 'over a few connections');
	$db->query("SELECT alter_consumer('s', 'c', on_gap => 'skip')");
	$worker->await(end => 26);
	is(join(' ', map { $_->{missed} } grep { $_->{consumer} eq 'c' } $worker->lines('end')), '1 0', 'a gap that is skipped is counted');
	is($worker->stop, 0, 'it stops all the same');
	ask($_, "SELECT drop_stream(name) $each") for $node, $other;
	return;
}

sub lost_replies
{
	for my $transaction (JSON::PP::false, JSON::PP::true)
	{
		fresh();
		$db->query(q{SELECT count(publish('s', json_build_object('n', n, 'fail', (n % 97 = 0)::int), n % 7)) FROM generate_series(1, 300) n});
		my $proxy = StreamRing::Player->new('proxy', '', nodes => [ [$node] ], $transaction ? (losing => 'client_exchange|COMMIT', every => 29) : (losing => 'client_exchange', every => 3));
		my $worker = worker({ concurrency => 3, transaction => $transaction }, nodes => [ [$proxy] ], lease => 3000);
		drained();
		ok(scalar $proxy->lines('lost'), 'replies are lost');
		my $done = $transaction ? $db->query("SELECT string_agg(n::text, ' ' ORDER BY key, id) FROM effects")
		  : join ' ', map { $_->{payload}{n} } sort { $a->{key} <=> $b->{key} } $worker->lines('end');
		is($done, join(' ', sort { $a % 7 <=> $b % 7 || $a <=> $b } 1 .. 300), 'and yet each event is done once, in order, with no wait for a lease');
	}
	return;
}

sub silence
{
	fresh();
	post(a => { n => 1 });
	my $proxy = StreamRing::Player->new('proxy', '', nodes => [ [$node] ], losing => 'client_exchange', every => 1, silently => 1);
	my $worker = worker({}, nodes => [ [$proxy] ], grace => 0.1, timeout => 3000);
	$proxy->await(lost => 1);
	is($worker->stop, 0, 'a server that says nothing does not keep it from stopping');

	for my $statement (qw(DECLARE ack_events))
	{
		fresh($statement eq 'DECLARE' ? ', max_attempts => 1' : '');
		post(a => { n => 1 }, a => { n => 2 });
		$proxy = StreamRing::Player->new('proxy', '', nodes => [ [$node] ], losing => $statement, every => 2, silently => 1);
		$worker = worker({ transaction => JSON::PP::true }, nodes => [ [$proxy] ], timeout => 2);
		drained();
		is(!!$proxy->lines('lost') . '; ' . $db->query("SELECT string_agg(n::text, ' ' ORDER BY id) FROM effects"),
			'1; 1 2', "a transaction whose $statement gets no answer is tried again");
	}

	fresh();
	post(a => { n => 1 });
	$proxy = StreamRing::Player->new('proxy', '', nodes => [ [$node] ], losing => 'ack_events', every => 1, silently => 1);
	$worker = worker({ transaction => JSON::PP::true }, nodes => [ [$proxy] ], grace => 0.1, timeout => 3000, lease => 1);
	$proxy->await(lost => 1);
	await($node, "SELECT count(*) = 0 FROM pg_stat_activity WHERE usename = 'awkward' AND query ~ 'ack_events'");
	return is($db->query('SELECT count(*) FROM effects'), 0, 'the server ends a transaction that stops after its acknowledgement');
}

sub reader
{
	my (%options) = @_;
	return StreamRing::Player->new($library, 'reader', user => 'awkward', nodes => [ [$node] ], stream => 's', %options);
}

sub readers
{
	fresh('', ', max_events => 3000');
	my $waiting = "SELECT count(*) = %d FROM pg_stat_activity WHERE usename = 'awkward' AND wait_event_type = 'Extension' AND backend_xmin IS NULL AND query ~ 'client_read' AND query_start > '%s'";
	my $began = $db->query('SELECT now()');
	my $load = q{SELECT count(publish('s', to_json(n), n, headers => json_build_object('odd', n % 2))) FROM generate_series(1, 2500) n};
	$db->query($load);
	my ($all, $some, $quiet, $late) = (reader(), reader(keys => [ 1, '2', 2499 ], headers => { odd => 1 }), reader(keys => ['none']), reader(after => 'latest'));
	await($node, sprintf $waiting, 4, $began);
	$db->query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'awkward'; SELECT publish('s', '0', 1, headers => '{\"odd\": 1}')");
	$_->[0]->await(event => $_->[1]) for [ $all, 2501 ], [ $some, 3 ], [ $late, 1 ];
	is(join('', map { $_->stop } $all, $some, $quiet, $late), '0000', 'readers stop');
	is(join('|', map { join ' ', map { $_->{payload} } $_->lines('event') } $all, $some, $late), join(' ', 1 .. 2500, 0) . '|1 2499 0|0',
		'each has had its events once, through the loss of its connection');
	my $position = ($all->lines('position'))[0]{position};
	cmp_ok(($quiet->lines('position'))[0]{position}, '>=', $position - 1, 'a position moves past unwanted events');

	$db->query($load) for 1, 2;
	my $lost = $db->query("SELECT missed FROM read('s', $position, 1, on_gap => 'skip')");
	my ($strict, $lenient, $stranger, $missing) =
	  (reader(after => $position), reader(after => $position, skip => 1), reader(after => 1e12, skip => 1), reader(stream => 'none'));
	is(join(' ', map { $_->finish . ($_->lines('error'))[0]{sqlstate} } $strict, $missing), '0SR001 042P01', 'a gap is raised, as is an error that would last');
	$lenient->await(event => 5000 - $lost);
	$stranger->await(gap => 1);
	is(join(' ', map { join ' ', $_->{sqlstate}, $_->{missed} // () } map { $_->lines('gap') } $lenient, $stranger), "SR001 $lost SR002", 'or else told');
	my $since = $db->query(q{SELECT pg_sleep(0.01); SELECT to_char(now() AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.MS"Z"')}) =~ s/\n//r;
	my $timed = reader(since => $since);
	$db->query("SELECT publish('s', '-1')");
	$_->await(event => 1) for $stranger, $timed;
	is(join(' ', map { $_->{payload} } map { $_->lines('event') } $stranger, $timed), '-1 -1', 'and the reader goes on, as does one from a time');
	return;
}

for my $name (StreamRing::Player::libraries())
{
	$library = $name;
	note $library;
	$_->() for \&outcomes, \&slots, \&leases, \&batches, \&many, \&lost_replies, \&silence, \&readers;
}

done_testing();
