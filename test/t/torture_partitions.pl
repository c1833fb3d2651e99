# A seeded model of partitions that come and go, and of backfills of one
# partition or for one consumer, among writers, erasures, cancels and crashes.
#
# In turn, a round's backfills are those that the events ask for, those that the
# view asks for, and the server's own.  Every kind of reader keeps a mirror, in a
# stream smaller than the table.  Now and then one loses its rows and has a
# backfill to itself.  The others must get none of that, and all of the rest.

use strict;
use warnings;

use JSON::PP;
use List::Util qw(any max shuffle);
use StreamRing::Mirror;
use StreamRing::Test;
use Test::More;

my $seed = seed();
my $node = new_node(
	'main',
	conf => [
		'log_statement = none', 'client_min_messages = error',
		'deadlock_timeout = 50ms', 'stream_ring.sample_seconds = 1'
	]);
my ($session, $filler, $writer, $mode, $filling, $position, $handled);
my (%mirrors, %got, %addressee, %attached, %done, @orders, @failures, @script);

my @consumers = qw(plain shared filtered);
my @readers = (@consumers, qw(handler reader));

# A partition's parent is its name less the last letter.
my %layout = (
	ta  => { bound => 'FROM (MINVALUE) TO (300)', test => 'id < 300' },
	tb  => { bound => 'FROM (300) TO (700)', test => 'id >= 300 AND id < 700', by => 'RANGE' },
	tba => { bound => 'FROM (MINVALUE) TO (500)', test => 'id < 500' },
	tbb => { bound => 'FROM (500) TO (MAXVALUE)', test => 'id >= 500' },
	tc  => { bound => 'FROM (700) TO (900)', test => 'id >= 700 AND id < 900', by => 'LIST' },
	tca => { bound => 'IN (700, 750, 899)', test => 'id IN (700, 750, 899)' },
	tcz => {},
	td  => { bound => 'FROM (900) TO (1100)', test => 'id >= 900 AND id < 1100', by => 'HASH' },
	tda => { bound => 'WITH (MODULUS 2, REMAINDER 0)', test => q{satisfies_hash_partition('td'::regclass, 2, 0, id)} },
	tdb => { bound => 'WITH (MODULUS 2, REMAINDER 1)', test => q{satisfies_hash_partition('td'::regclass, 2, 1, id)} },
	tz  => {});

sub pick
{
	my (@choices) = @_;
	return $choices[ rand @choices ];
}

sub parent_of
{
	my ($name) = @_;
	return substr $name, 0, -1;
}

sub children_of
{
	my ($name) = @_;
	return grep { parent_of($_) eq $name } sort keys %layout;
}

sub belongs
{
	my ($name) = @_;
	return $name eq 't' || $attached{$name} && belongs(parent_of($name));
}

sub bound_of
{
	my ($name) = @_;
	return $layout{$name}{bound} ? "FOR VALUES $layout{$name}{bound}" : 'DEFAULT';
}

# The test that a partition's rows must meet, as the table is now.
sub test_of
{
	my ($name) = @_;
	return 'true' if $name eq 't';
	my @others = map { "NOT ($layout{$_}{test})" } grep { $attached{$_} && $_ ne $name } children_of(parent_of($name));
	return join ' AND ', test_of(parent_of($name)), $layout{$name}{test} // @others;
}

sub connect_all
{
	($session, $filler, $writer) = map { session($node) } 1 .. 3;
	$filling = undef;
	return;
}

# Returns whether it succeeded.  It may lose a deadlock, or meet a row in a default partition.
sub attempt
{
	my ($sql) = @_;
	my $state = $session->sqlstate($sql);

	push @script, "$sql -- $state";
	push @failures, $session->stderr if $state !~ /^(?:00000|40P01|23514)$/;
	return $state eq '00000';
}

# A table that was detached comes back with other rows, and its old OID.
sub attach
{
	my ($name, $filled) = @_;
	my ($parent, $by) = (parent_of($name), $layout{$name}{by});
	my $test = test_of($name);

	$session->query("DROP TABLE IF EXISTS $name") if $by;
	$session->query("CREATE TABLE IF NOT EXISTS $name (LIKE t)" . ($by ? " PARTITION BY $by (id)" : ''));
	for my $child (children_of($name))
	{
		$session->query("DROP TABLE IF EXISTS $child; CREATE TABLE $child PARTITION OF $name " . bound_of($child));
		$attached{$child} = 1;
	}
	$session->query("TRUNCATE $name; INSERT INTO $name SELECT id, NULL, " . int(rand 1000)
		  . " FROM generate_series(1, 1300) id WHERE $test AND id % 7 <> " . int(rand 7) . ' AND ' . ($filled // pick(qw(true true true false))));

	# PostgreSQL can fail a writer with "expected partdefid" while a default partition is attached.
	my $lock = $layout{$name}{bound} ? '' : 'LOCK t; ';
	$attached{$name} = attempt("DO \$\$ BEGIN ${lock}DELETE FROM t WHERE $test; ALTER TABLE $parent ATTACH PARTITION $name " . bound_of($name) . '; END $$');
	$done{attach} += $attached{$name};
	return;
}

sub remove
{
	my ($name, $way) = @_;
	my $parent = parent_of($name);
	my $detach = "ALTER TABLE $parent DETACH PARTITION $name";
	$way //= pick('drop', 'detach', $attached{"${parent}z"} ? () : ('concurrently') x 2);
	my $gone = attempt({ drop => "DROP TABLE $name", detach => $detach, concurrently => "$detach CONCURRENTLY" }->{$way});

	$gone = attempt("$detach FINALIZE")
	  while !$gone && !@failures && $session->query("SELECT inhdetachpending FROM pg_inherits WHERE inhrelid = '$name'::regclass") eq 't';
	$attached{$name} = !$gone;
	$done{$way} += $gone;
	return;
}

# Favours the partition that is being backfilled, and those that are missing.
sub maintain
{
	my @names = grep { belongs(parent_of($_)) } sort keys %layout;
	my $name = pick(@names, (grep { !$attached{$_} } @names) x 3, (grep { $filling && $_ eq $filling->{table} } @names) x 6);

	return attach($name) unless $attached{$name};
	remove($name);
	attach($name) if !$attached{$name} && rand() < 0.4;
	return;
}

sub set_up
{
	my $options = join ', ', 'only_changed => ' . pick(qw(true false)), 'old_columns => ' . pick('NULL', q{'{}'}, q{'{version}'}),
	  'auto_backfill => ' . ($mode eq 'server' ? 'true' : 'false');

	(%attached, %got, %addressee, @orders, @failures, @script) = ();
	($position, $handled) = (0, 0);
	$session->query('CREATE TABLE t (id int PRIMARY KEY, version bigint, n int) PARTITION BY RANGE (id); TRUNCATE handled');
	attach($_) for grep { $_ ne 'tz' || rand() < 0.5 } children_of('t');
	$session->query(
		qq{SELECT stream_ring.create_stream('s', max_events => 1000);
		SELECT stream_ring.create_consumer('s', 'plain'), stream_ring.create_consumer('s', 'shared', partitions => 3),
			stream_ring.create_consumer('s', 'filtered', tables => '{t}'::text[]),
			stream_ring.create_consumer('s', 'handler', handler => 'handle');
		SELECT stream_ring.capture_table('t', 's', $options)});
	%mirrors = map { $_ => StreamRing::Mirror->new(partial => 1, /plain|reader/ ? (sql => sub { $session->query(@_) }) : ()) } @readers;
	@orders = ({ table => 't' }) if $mode ne 'server';
	return;
}

# Takes lines of seq, key and payload.  Only a deleted row's events are erased.
sub receive
{
	my ($reader, @lines) = @_;

	for my $line (@lines)
	{
		my ($seq, $key, $payload) = split /\|/, $line, 3;

		push @failures, "$reader got $seq twice" if $got{$seq}{$reader}++;
		if ($payload eq '')
		{
			$mirrors{$reader}->forget('t', $key);
			$addressee{$seq} //= '?';
			next;
		}
		$mirrors{$reader}->apply($payload, $seq);
		$addressee{$seq} = $payload =~ /"consumer":"(\w+)"/ ? $1 : '';
		next if $reader ne 'plain' || $payload !~ /"rows_changed":true/;

		my $partition = decode_json($payload)->{partition};
		push @script, "-- $seq asks for a backfill of " . ($partition ? $partition->{table} : 't');
		push @orders, { table => $partition ? $partition->{table} : 't' } if $mode eq 'events';
	}
	return scalar @lines;
}

sub lines
{
	my ($sql) = @_;
	return split /\n/, $session->query($sql);
}

# Nothing waits for a reader without a consumer, so it reads often.
sub read_on
{
	my @lines = lines("SELECT seq, key, payload FROM stream_ring.read('s', $position, 10000)");
	$position = max(@lines ? $lines[-1] =~ /^(\d+)/ : 0, $session->query(q{SELECT stream_ring.read_position('s')}));
	return receive('reader', @lines);
}

sub work_off
{
	my (@leases, $events);

	while (@leases < 3)
	{
		my @lines = lines(q{SELECT lease, seq, key, payload FROM stream_ring.claim('s', 'shared', 300, 3600)}) or last;
		push @leases, \@lines;
	}
	for my $lease (shuffle @leases)
	{
		$events += receive('shared', map { s/^\d+\|//r } @{$lease});
		$session->query("SELECT stream_ring.ack_lease('s', 'shared', " . ($lease->[0] =~ s/\|.*//r) . ')');
	}
	return $events // 0;
}

# Returns how many events there were.
sub drain
{
	my $events = read_on() + work_off();

	# One turn passes only one event about the whole table, and a step can make several.
	while ($session->query(q{SELECT lag_events > 200 FROM stream_ring.delivery_age WHERE consumer = 'shared'}) eq 't')
	{
		my $more = work_off() or last;
		$events += $more + read_on();
	}

	for my $consumer (qw(plain filtered))
	{
		$events += read_on()
		  + receive($consumer, lines("SELECT seq, key, payload FROM stream_ring.consume('s', '$consumer', 10000, auto_ack => true)"));
	}
	my $new = receive('handler', lines("SELECT seq, key, payload FROM handled ORDER BY n OFFSET $handled"));
	$handled += $new;
	return $events + $new + read_on();
}

sub lose_rows
{
	my $consumer = pick(@consumers);

	push @script, "-- $consumer loses its rows";
	$mirrors{$consumer}->forget('t');
	return $session->query("SELECT stream_ring.request_backfill('s', '$consumer')") if $mode eq 'server';
	return push @orders, { table => 't', consumer => $consumer };
}

sub erase
{
	my $id = $session->query('SELECT min(id) FROM t WHERE id >= ' . int rand 1000) or return;

	$session->query("DELETE FROM t WHERE id = $id");
	$done{erase} += $session->query("SELECT stream_ring.erase('s', '$id')") > 0;
	push @script, "-- $id is erased";
	push @failures, "$id is not erased" if $session->query("SELECT count(payload) FROM streams.s WHERE key = '$id'");
	return;
}

# A call that was cancelled, or cut off by a crash, is made again.
sub tend_filler
{
	if ($filling && !$filler->is_running)
	{
		my $state = $filler->finish;

		# A partition may have left just before the call, and may be back before its first step.
		push @script, "-- the backfill ends with $state";
		push @failures, $filler->stderr if $state !~ /^(?:00000|57014)$/ && $filling->{table} eq 't';
		push @failures, $filler->stderr if $state !~ /^(?:00000|57014|42P01|55000|42809|40P01)$/;
		shift @orders if $state eq '00000';
		$filling = undef;
	}
	return if $filling;
	shift @orders while @orders && !belongs($orders[0]{table});
	push @orders, map { +{ table => s/^public\.//r } }
	  lines('SELECT coalesce(needed_partitions[1], table_name) FROM stream_ring.captures WHERE needs_backfill')
	  if $mode eq 'view' && !@orders;
	$filling = $orders[0] or return;

	# One call answers all that has been asked of it so far.
	@orders = ($filling, grep { $_->{consumer} || $_->{table} ne $filling->{table} } @orders) unless $filling->{consumer};
	push @script, "CALL stream_ring.backfill('$filling->{table}', 's'" . ($filling->{consumer} ? ", consumer => '$filling->{consumer}')" : ')');
	return $filler->start($script[-1]);
}

sub cancel
{
	return $session->query('SELECT pg_cancel_backend(backfill_pid) FROM stream_ring.captures');
}

sub replace
{
	my ($name) = @_;

	remove($name, 'detach') if $attached{$name};
	attach($name, 'true') unless $attached{$name};
	return drain();
}

# A backlog holds up a partition's backfill half way, and the partition is replaced meanwhile.
sub replace_during_backfill
{
	settle();
	replace('ta');
	$session->query('UPDATE t SET n = n + 1 WHERE id IN (SELECT id FROM t ORDER BY id DESC LIMIT 300)');
	tend_filler();
	$session->query('SELECT pg_sleep(0.1)');
	cancel();
	return replace('ta');
}

sub step
{
	my $luck = rand;

	tend_filler();
	$writer->start('CALL churn(' . rand() . ')');
	maintain() if $luck < 0.7;
	push @failures, $writer->stderr if $writer->finish ne '00000';

	$luck = rand;
	if    ($luck < 0.12) { lose_rows() }
	elsif ($luck < 0.24) { erase() }
	elsif ($luck < 0.34) { cancel() }
	drain();
	return;
}

sub crash
{
	push @script, '-- crash';
	crash_and_restart($node);
	return connect_all();
}

sub is_at_rest
{
	return !$filling && !@orders && $session->query(
		q{SELECT NOT EXISTS (SELECT FROM stream_ring.captures WHERE auto_backfill AND backfill_state <> 'done'
				AND (needs_backfill OR waiting_consumers IS NOT NULL))
			AND NOT EXISTS (SELECT FROM stream_ring.delivery_age WHERE lag_events > 0)}) eq 't';
}

sub settle
{
	my $deadline = time + $PostgreSQL::Test::Utils::timeout_default;

	while (time < $deadline)
	{
		tend_filler();
		my $at_rest = is_at_rest();
		next if drain();
		return if $at_rest;
		$session->query('SELECT pg_sleep(0.02)');
	}
	die join "\n", 'the backfills never end', @failures, @script,
	  $session->query('TABLE stream_ring.captures; TABLE stream_ring.delivery_age');
}

# An event reaches all readers or, if it is addressed, that one.  Once erased, it does not say which.
sub misdelivered
{
	my @faults;

	for my $seq (sort { $a <=> $b } keys %got)
	{
		my $to = $addressee{$seq};
		my $got = join ' ', grep { $got{$seq}{$_} } @readers;

		$done{addressed}++ if $to =~ /\w/;
		push @faults, "$seq for '$to' went to $got" unless any { $got eq $_ } $to eq '?' ? ("@readers", @consumers) : $to || "@readers";
	}
	return join "\n", grep { defined } @faults[ 0 .. 9 ];
}

connect_all();
$session->query(
	q{CREATE SEQUENCE versions;
	CREATE TABLE handled (n serial, seq bigint, key text, payload text);
	CREATE FUNCTION handle(events stream_ring.event[]) RETURNS void LANGUAGE sql AS
		'INSERT INTO public.handled (seq, key, payload) SELECT seq, key, payload::text FROM unnest(events)';

	CREATE PROCEDURE churn(seed float8) LANGUAGE plpgsql AS $$
	DECLARE
		k int;
		luck float8;
	BEGIN
		PERFORM setseed(seed);
		FOR i IN 1 .. 15 LOOP
			k := 1 + 1300 * random();
			luck := random();
			BEGIN
				IF luck < 0.2 THEN
					DELETE FROM t WHERE id = k;
				ELSIF luck < 0.4 THEN
					INSERT INTO t VALUES (k, nextval('versions'), 0) ON CONFLICT DO NOTHING;
				ELSIF luck < 0.5 THEN
					UPDATE t SET version = nextval('versions'), id = 1301 - k WHERE id = k;
				ELSE
					UPDATE t SET version = nextval('versions'), n = n + i % 2 WHERE id = k;
				END IF;
			EXCEPTION WHEN check_violation OR unique_violation OR deadlock_detected THEN
			END;
			PERFORM pg_sleep(0.001);
			IF random() < 0.1 THEN ROLLBACK; ELSE COMMIT; END IF;
		END LOOP;
	END $$});

my $steps = is_long_run() ? 30 : 12;
for my $round (1 .. $ENV{ROUNDS} // (is_long_run() ? 90 : 3))
{
	$mode = (qw(server events view))[ $round % 3 ];
	my $name = "SEED=$seed, round $round, by the $mode";
	my $crash_at = $mode eq 'server' || is_long_run() ? 1 + int rand $steps : 0;

	set_up();
	for my $step (1 .. $steps)
	{
		lose_rows() if $step == $steps / 2;
		step();
		crash() if $step == $crash_at;
	}
	replace_during_backfill() if $round == 1 || is_long_run() && rand() < 0.3;
	settle();

	my @passed = (
		(map { is($mirrors{$_}->difference($session, 't'), '', "$name: the mirror of '$_' equals the table") } @readers),
		is(misdelivered(), '', "$name: each event went to those that it was for"),
		is("@failures", '', "$name: no writer, migration or backfill failed"),
		is($session->query('SELECT needs_backfill, waiting_consumers FROM stream_ring.captures'), 'f|', "$name: no backfill is owed"),
		is($session->query(q{SELECT sum(lost_events) FROM stream_ring.delivery_age}), 0, "$name: no consumer missed an event"));
	note join "\n", @script if any { !$_ } @passed;
	$session->query('DROP TABLE IF EXISTS t, ' . join(', ', sort keys %layout) . q{; SELECT stream_ring.drop_stream('s')});
}
note join ', ', map { "$_ $done{$_}" } sort keys %done;
cmp_ok($done{addressed}, '>', 0, 'some events were for one consumer');

done_testing();
