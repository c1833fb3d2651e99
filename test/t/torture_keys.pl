# Several sessions use one shared consumer, a step at a time, against a model that
# knows what each call must answer: StreamRing::KeyModel.  Their transactions stay
# open across each other's steps, and meanwhile the server crashes, fails over, or
# is dumped and carries on from the dump.
#
# Every delay is 0 or an hour, and the background worker is kept away, so a seed
# repeats exactly.  Each episode has a stream and settings of its own, and a seed
# of its own: TORTURE_FIRST=7 TORTURE_EPISODES=1 runs only the seventh.  After a
# failure the test's log has the episode's statements.

use strict;
use warnings;

use Carp;
use List::Util qw(any first min sum0);
use PostgreSQL::Test::Utils;
use StreamRing::KeyModel;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(sleep);

my $seed = seed();
my $first_episode = $ENV{TORTURE_FIRST} // 1;
my $episodes = $ENV{TORTURE_EPISODES} // (is_long_run() ? 200 : 8);
my $steps = is_long_run() ? 600 : 150;

my $HOUR = 3600;
my $MAX_STEP_ROWS = 400;

# Where the work goes on.  A failover changes the one, and a restore the other.
my $node = new_node(
	'main',
	allows_streaming => 1,
	extension => 0,
	conf => [
		"search_path = 'public, stream_ring'",
		'client_min_messages = error',
		'max_prepared_transactions = 10',
		'autovacuum = off',
		"statement_timeout = '30s'",
		"stream_ring.sample_seconds = $HOUR"
	]);
my $database = 'original';
ask($node, "CREATE DATABASE $database");
ask($node, 'CREATE EXTENSION stream_ring; CREATE TABLE done (seq bigint)', $database);

# Each worker has a session, and a transaction while one is open.  Only the observer sees just what has committed.
my (@workers, $observer, @prepared);
my ($model, $stream, $consumer, $its_rows, @trace);
my (@lease_ids, %lease_numbers, %known_letters, %counts);

sub pick
{
	my (@choices) = @_;
	return $choices[ rand @choices ];
}

sub chance
{
	my ($fraction) = @_;
	return rand() < $fraction ? 1 : 0;
}

sub connect_all
{
	@workers = map { { name => "w$_", session => session($node, dbname => $database) } } 1 .. 4;
	$observer = { name => 'observer', session => session($node, dbname => $database) };
	return;
}

# Runs a statement, and returns its rows.  For one of the errors that it may give, returns that SQLSTATE instead.
# With a query to follow it in the same transaction, the last element is the list of that one's rows.
sub run_before
{
	my ($worker, $sql, $query, @errors) = @_;
	my $session = $worker->{session};
	my $state = $session->sqlstate($query ? "$sql \\; SELECT '<and>' \\; $query" : $sql);
	my ($answer, $more) = split /<and>\n?/, $session->stdout, -1;
	push @trace, "$worker->{name}: $sql -- " . ($state eq '00000' ? ($answer // '') =~ tr/\n/ /r : $state);
	return [ rows_of($answer), $query ? [ rows_of($more) ] : () ] if $state eq '00000';
	croak $session->stderr unless any { $_ eq $state } @errors;
	$counts{$state}++;
	return $state;
}

sub run
{
	my ($worker, $sql, @errors) = @_;
	return run_before($worker, $sql, undef, @errors);
}

sub rows_of
{
	my ($text) = @_;
	return map { [ split /\|/, $_, -1 ] } split /\n/, $text // '';
}

sub look
{
	my ($worker, $sql) = @_;
	return rows_of($worker->{session}->query($sql));
}

# Transactions.

sub see_tail
{
	my ($row) = look($observer, "SELECT coalesce(min(seq), last_seq('$stream') + 1), last_seq('$stream') FROM streams.$stream");
	($model->{tail}, my $last_seq) = @{$row};
	return $last_seq;
}

# A commit may do chores, and so may a trim.
sub see_chores
{
	my $tx = $model->begin(has_called => 1);
	$model->see($tx, digest(look($observer, observation($tx))));
	return $model->commit($tx);
}

sub committed
{
	my ($tx) = @_;
	$model->commit($tx);
	see_chores() if $tx->{has_called};
	my @events = @{ $tx->{unpublished} } or return;
	my $last_seq = see_tail();
	$model->add_event($last_seq - $#events + $_, $events[$_]) for 0 .. $#events;
	push @trace, '-- up to ' . $last_seq . ", and the stream starts at $model->{tail}";
	return unless $model->{on_full} eq 'reject';
	my $evicted = first { !$_->{copied} && $_->{seq} > $model->{trimmed} && $model->is_evicted($_) } $model->undone(undef);
	croak "a stream that rejects has evicted event $evicted->{seq}" if $evicted;
	return;
}

# A stream that rejects may be full only while the consumer has yet to pass an event in its oldest batches.
# Until a redrive commits, the consumer's position stands still.
sub errors_of_publishing
{
	my ($events) = @_;
	return () unless $events && $model->{on_full} eq 'reject';
	return 'SR003' if any { $_->{redrives} } $model->others(undef);
	my $oldest = first { !$_->{copied} } $model->undone(undef);
	return $oldest && $model->{published} - $oldest->{place} + $events + 22 >= $model->{max_events} ? 'SR003' : ();
}

sub begin
{
	my ($worker) = @_;
	if (chance(0.2))
	{
		run($worker, 'BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT');
		$worker->{tx} = $model->begin(snapshot => $model->{commits}, last_seq => $model->{last_seq} // 0);
		return;
	}
	run($worker, 'BEGIN');
	$worker->{tx} = $model->begin;
	return;
}

sub roll_back
{
	my ($worker) = @_;
	if (@{ $worker->{tx}{savepoints} } && chance(0.8))
	{
		run($worker, 'ROLLBACK TO s; RELEASE s');
		return $model->roll_back_to($worker->{tx});
	}
	run($worker, 'ROLLBACK');
	return $model->roll_back(delete $worker->{tx});
}

sub commit
{
	my ($worker) = @_;
	my $tx = delete $worker->{tx};
	return ref run($worker, 'COMMIT', errors_of_publishing(scalar @{ $tx->{unpublished} })) ? committed($tx) : $model->roll_back($tx);
}

# A transaction that has published cannot be prepared, and a letter is published.
sub prepare
{
	my ($worker) = @_;
	return commit($worker) if @prepared > 1 || $worker->{tx}{letters} || @{ $worker->{tx}{unpublished} };
	my $tx = delete $worker->{tx};
	$tx->{name} = 'p' . ++$counts{prepared};
	run($worker, "PREPARE TRANSACTION '$tx->{name}'");
	push @prepared, $tx;
	return;
}

sub end_prepared
{
	my $tx = splice(@prepared, rand @prepared, 1) or return;
	my $commits = chance(0.7);
	run($observer, ($commits ? 'COMMIT' : 'ROLLBACK') . " PREPARED '$tx->{name}'");
	return $commits ? committed($tx) : $model->roll_back($tx);
}

sub steer
{
	my ($worker) = @_;
	my $tx = $worker->{tx} or return begin($worker);
	my $dice = rand;
	return commit($worker) if $dice < 0.42;
	return roll_back($worker) if $dice < 0.65;
	return prepare($worker) if $dice < 0.73;
	if ($dice < 0.78 && @{ $tx->{savepoints} })
	{
		run($worker, 'RELEASE s');
		pop @{ $tx->{savepoints} };
		return;
	}
	run($worker, 'SAVEPOINT s');
	return $model->savepoint($tx);
}

# Calls.

# A query for what a call has left in the consumer's tables.  An old snapshot is asked only for the transaction's own rows.
sub observation
{
	my ($tx) = @_;
	my $rows = $its_rows . (defined $tx->{snapshot} ? ' AND age(xmin) <= 0' : '');
	return "SELECT 'row', seq, (ARRAY['', 'snoozed', 'failed', 'failed', 'failed', 'lost', 'failed'])[verdict + 1], attempts,
			(retry_at > now() + '10 minutes')::int, (verdict = 4 OR verdict = 3 AND attempts >= $model->{max_attempts})::int,
			(verdict = 6)::int, copied::int, bytes FROM _held WHERE $rows AND seq > 0 \\;
		SELECT 'letter', seq, sent_at FROM _letter WHERE $rows AND NOT returned \\;
		SELECT 'closed', lease FROM _step WHERE $rows AND kind IN (4, 9)";
}

# Turns that query's rows into what the model is shown.
sub digest
{
	my (@rows) = @_;
	my %seen = (rows => [], letters => [], closed => []);
	my $bytes = 0;
	for (@rows)
	{
		my ($kind, @values) = @{$_};
		my %row;
		@row{qw(seq verdict attempts delayed parked expired copied bytes)} = @values;
		$bytes += $row{bytes} // 0;
		push @{ $seen{rows} }, \%row if $kind eq 'row';
		push @{ $seen{letters} }, $values[0] if $kind eq 'letter' && !$known_letters{"@values"}++;
		push @{ $seen{closed} }, $lease_numbers{ $values[0] } if $kind eq 'closed';
	}
	$seen{bytes} = $bytes;
	push @trace, "-- letters for @{ $seen{letters} }" if @{ $seen{letters} };
	my @taken_over = grep { !$model->lease(undef, $_)->{closed} } @{ $seen{closed} };
	push @trace, "-- these leases are closed: @taken_over" if @taken_over;
	return \%seen;
}

# Makes a call of the consumer, in the worker's transaction or in one of its own.
#
#   answers   the SQLSTATEs that it may give; by default it must succeed
#   waits     it may have to wait for another transaction, and then gives up
#   chores    it may do chores for any key
#   change    tells the model of the call, before the model sees the chores
#   check     does so afterwards
sub call
{
	my ($worker, $sql, %call) = @_;
	my $tx = $worker->{tx} // $model->begin;
	my @answers = @{ $call{answers} // ['00000'] };
	push @answers, '40001' if $model->is_stale($tx);
	$sql = "SET lock_timeout = '5ms'; $sql" if $call{waits};

	my $rows = run_before($worker, $sql, observation($tx), @answers, $call{waits} ? '55P03' : ());
	if (ref $rows)
	{
		croak "the call should have given @answers" unless any { $_ eq '00000' } @answers;
		$tx->{has_called} = 1;
		my $seen = digest(@{ pop @{$rows} });
		$model->allow_chores($tx) if $call{chores};
		$call{change}->($tx, $rows, $seen) if $call{change};
		$model->see($tx, { %{$seen}, may_do_chores => $call{chores} });
		$call{check}->($tx, $rows) if $call{check};

		my @finished = @{ delete $tx->{finished} // [] };
		look($worker, 'INSERT INTO done VALUES (' . join('), (', @finished) . ')') if @finished;
		committed($tx) unless $worker->{tx};
	}
	elsif ($worker->{tx}) { roll_back($worker) }
	else                  { $model->roll_back($tx) }
	look($worker, 'RESET lock_timeout') if $call{waits};
	return $rows;
}

# A lease for a worker to use: mostly one that it sees with events, and sometimes an empty one, or one that has ended.
sub pick_lease
{
	my ($tx) = @_;
	my %busy = $model->busy_leases($tx);
	my @known = grep { $model->lease($tx, $_)->{number} } 1 .. $model->{leases} // 0;
	my @open = grep { !$model->lease($tx, $_)->{closed} } @known;
	return pick(@known) if chance(0.03);
	return pick(@open) if chance(0.15);
	my @busy = grep { $busy{$_} } @open;
	return pick(@busy) if chance(0.15);
	return pick(grep { !$model->is_changed_by_other($tx, "lease $_") } @busy);
}

# The answers and waits of a call that uses a lease.  It needs those of the events, and with_lease the lease itself.
sub lease_rules
{
	my ($tx, $number, $with_lease, @seqs) = @_;
	my $lease = $model->lease($tx, $number);

	# A lease that has expired and is empty may be forgotten at any time.
	my $is_doomed = $lease->{expired} && !$model->leased($model->merged, $number);
	my $is_ending = any { $model->lease($_, $number)->{closed} } $model->others($tx);
	return (
		answers => [ $lease->{closed} ? 'SR005' : $is_doomed ? ('00000', 'SR005') : '00000' ],
		waits => ($is_doomed || $lease->{closed}) && $model->rivals($tx)
		  || $model->is_changed_by_other($tx, @seqs, $with_lease || $is_ending ? "lease $number" : ()));
}

my $event_columns = "lease, seq, attempt, missed, concat(key, ':', left(payload::text, 8), length(payload::text))";

sub events_of
{
	my ($rows) = @_;
	return map { { lease => $_->[0], seq => $_->[1], attempt => $_->[2], missed => $_->[3], text => $_->[4] } } @{$rows};
}

# Returns the rows, or the SQLSTATE.
sub claim
{
	my ($worker, %request) = @_;
	my $tx = $worker->{tx};
	my %rules = $request{lease} ? lease_rules($tx, $request{lease}, 1) : (answers => ['00000']);
	my $sql = "SELECT $event_columns FROM claim($consumer, $request{max_events}, $HOUR";
	$sql .= ", lease => $lease_ids[$request{lease}]" if $request{lease};
	$sql .= ", max_per_key => $request{max_per_key}" if $request{max_per_key};

	# Taking an expired lease over can reveal a loss.
	push @{ $rules{answers} }, 'SR001'
	  if $model->has_gap($tx)
	  || !$model->{skips_gaps} && any { $_->{lease} && $model->lease($tx, $_->{lease})->{expired} && $model->is_evicted($_) }
	  $model->undone($tx);
	return call(
		$worker, "$sql)", %rules,
		chores => 1,
		change => sub { $model->extend_lease($_[0], $request{lease}, 0) if $request{lease} },
		check => sub {
			my @got = events_of($_[1]);
			my $number = $model->claim($_[0], \%request, @got);
			return unless @got;
			$lease_ids[$number] //= $got[0]{lease};
			$lease_numbers{ $got[0]{lease} } //= $number;
			croak 'the claim has another lease' if any { $_->{lease} != $lease_ids[$number] } @got;
			push @trace, "-- that is lease $number";
		});
}

sub random_claim
{
	my ($worker) = @_;
	return claim(
		$worker,
		max_events => pick(1, 1, 2, 3, 5, 10, 100),
		max_per_key => pick(undef, undef, undef, 1, 2),
		lease => chance(0.3) ? pick_lease($worker->{tx}) : undef);
}

# wait_for may be true for the sake of a chore, but not again once a claim has found nothing to do.
sub wait_and_claim
{
	my ($worker) = @_;
	return if $worker->{tx};
	my $number = chance(0.3) ? pick_lease(undef) : undef;
	my $lease = $model->lease(undef, $number // 0);
	$number = undef if $lease->{closed} || $lease->{expired} || $number && $model->is_changed_by_other(undef, "lease $number");
	my $wait = sub { run($worker, "SELECT wait_for($consumer, 0" . ($number ? ", $lease_ids[$number])" : ')'))->[0][0] eq 't' };
	my $has_work = $wait->();
	my $rows = claim($worker, max_events => pick(1, 5), lease => $number);
	my $is_empty = ref $rows && !@{$rows};
	croak 'wait_for has said that there is no work' unless $has_work || $is_empty;
	croak 'wait_for says that there is work' if $is_empty && $wait->();
	return;
}

sub end_lease
{
	my ($worker, $number, $how) = @_;
	$number //= pick_lease($worker->{tx}) // return;
	$how //= pick(('ack') x 6, 'ack some', 'nack', 'nack', 'nack one', 'nack one', 'ack none', 'release');
	my @seqs = map { $_->{seq} } $model->leased($worker->{tx}, $number);
	my $seq = pick(grep { !$model->is_changed_by_other($worker->{tx}, $_) } @seqs);
	my $delayed = chance(0.4);
	my ($lease, $seconds) = ("$consumer, $lease_ids[$number]", $delayed * $HOUR);
	$how = 'ack' unless $seq;

	my %calls = (
		'ack' => [ "ack_lease($lease)", through => $seqs[-1] ],
		'ack some' => [ "ack_lease($lease, SEQ)", through => $seq ],
		'ack none' => [ "ack_lease($lease, NULL)", failed => \@seqs, delayed => $model->{backoff} ],
		'nack' => [ "nack($lease, $seconds)", failed => \@seqs, delayed => $delayed ],
		'nack one' => [ "nack($lease, $seconds, seq => SEQ)", through => $seq, failed => [$seq], delayed => $delayed ],
		'release' => ["release($lease)"]);
	my ($sql, @effect) = @{ $calls{$how} };
	return call(
		$worker, 'SELECT ' . $sql =~ s/SEQ/$seq/r,
		lease_rules($worker->{tx}, $number, 1, @seqs),
		change => sub { $model->end_lease($_[0], $number, @effect) });
}

sub extend_lease
{
	my ($worker) = @_;
	my $number = pick_lease($worker->{tx}) // return;
	my $expires = chance(0.7);
	call(
		$worker, "SELECT extend_lease($consumer, $lease_ids[$number], " . ($expires ? 0.001 : $HOUR) . ')',
		lease_rules($worker->{tx}, $number, 1),
		change => sub { $model->extend_lease($_[0], $number, $expires) });
	sleep 0.002;
	return;
}

# The rules of a call that names events, of which some may not be under the lease.
sub event_rules
{
	my ($tx, $number, $is_ack, @seqs) = @_;
	my %rules = lease_rules($tx, $number, 0, @seqs);
	for my $seq (grep { ($model->event($tx, $_)->{lease} // 0) != $number } @seqs)
	{
		my @answers = $model->answers_to_repeat($tx, $number, $seq, $is_ack);
		$rules{answers} = [ map { $_ eq '00000' ? @answers : $_ } @{ $rules{answers} } ];
	}
	return %rules;
}

# Ends single events.  The call is sometimes repeated, and sometimes names an event that the lease never had.
sub end_events
{
	my ($worker) = @_;
	my $number = pick_lease($worker->{tx}) // return;
	my $how = pick(('ack') x 5, 'nack', 'nack', 'final', 'snooze');
	my $delayed = chance(0.4);
	my %seen;

	# A key's events are mostly ended in order.
	my @seqs = map { $_->{seq} } grep { !$seen{ $_->{line} }++ || chance(0.1) } $model->leased($worker->{tx}, $number);
	@seqs = ($model->{last_seq} - int(rand 30) + 1) if !@seqs || chance(0.04);
	@seqs = $how eq 'ack' ? (pick(@seqs), grep { chance(0.6) } @seqs) : pick(@seqs);

	my ($lease, $seconds) = ("$consumer, $lease_ids[$number]", $delayed * $HOUR);
	my %calls = (
		ack => "ack_events($lease, '{" . join(',', @seqs) . "}')",
		nack => "nack_event($lease, $seqs[0], 'failed', $seconds)",
		final => "nack_event($lease, $seqs[0], 'failed', $seconds, true)",
		snooze => "snooze_event($lease, $seqs[0], $seconds)");
	for (0 .. chance(0.2))
	{
		my $rows = call(
			$worker, "SELECT $calls{$how}",
			event_rules($worker->{tx}, $number, $how eq 'ack', @seqs),
			change => sub {
				return $model->end_event($_[0], $number, $seqs[0], $how => 1, delayed => $delayed) if $how ne 'ack';
				my $count = $model->ack_events($_[0], $number, @seqs);
				croak "ack_events should have counted $count" if $_[1][0][0] != $count;
			});
		last unless ref $rows;
	}
	return;
}

sub list_lease
{
	my ($worker) = @_;
	my $number = pick_lease($worker->{tx}) // return;
	my @events = $model->leased($worker->{tx}, $number);
	return call(
		$worker, "SELECT $event_columns FROM leased($consumer, $lease_ids[$number])",
		lease_rules($worker->{tx}, $number, 1, map { $_->{seq} } @events),
		check => sub {
			my %got = map { $_->{seq} => $_ } events_of($_[1]);
			for my $event (@events)
			{
				my $row = delete $got{ $event->{seq} };
				next if !$row && $model->is_changed_by_other($_[0], $event->{seq});
				croak "leased has left out event $event->{seq}" unless $row;
				croak "leased has another attempt or missed for event $event->{seq}"
				  if $row->{attempt} != $event->{attempts} + 1 || $row->{missed} != $event->{missed};
				croak "leased has another payload for event $event->{seq}"
				  if $row->{text} ne $event->{text} && !$model->is_evicted($event) && !$model->is_stale($_[0]);
			}
			croak 'leased has other events too' if %got;
		});
}

sub list_hold
{
	my $key = chance(0.5) ? pick_key() : undef;
	my $rows = run($observer, "SELECT seq, attempts, concat(key, ':', left(payload::text, 8), length(payload::text))
		FROM held($consumer" . (defined $key ? ", '$key')" : ')'));
	my %got = map { $_->[0] => $_ } @{$rows};
	for my $event (grep { !defined $key || $_->{line} eq $key } $model->undone(undef))
	{
		my $row = delete $got{ $event->{seq} };
		next if $model->is_evicted($event) || $event->{untended};
		croak "held has left out event $event->{seq}" if !$row && $event->{copied};
		croak "held is wrong about event $event->{seq}" if $row && ($row->[1] != $event->{attempts} || $row->[2] ne $event->{text});
	}
	croak 'held has other events too' if %got;
	return;
}

# Repairs.

sub pick_key
{
	my @keys = grep { defined } map { $_->{key} } $model->undone(undef);
	return @keys && chance(0.9) ? pick(@keys) : 'k' . int rand 4;
}

sub retry_now
{
	my ($worker, $key) = @_;
	return call(
		$worker, "SELECT retry_now($consumer" . (defined $key ? ", '$key')" : ')'),
		waits => defined $key && $model->is_kept($worker->{tx}, $key),
		change => sub { $model->retry_now($_[0], $key, $_[1][0][0]) });
}

sub snooze_key
{
	my ($worker) = @_;
	my ($key, $snoozes) = (pick_key(), chance(0.5));
	return call(
		$worker, "SELECT snooze_key($consumer, '$key', " . $snoozes * $HOUR . ')',
		waits => $model->is_kept($worker->{tx}, $key),
		change => sub { $model->snooze_key($_[0], $key, $snoozes) });
}

sub skip_key
{
	my ($worker) = @_;
	my $key = pick_key();
	return if !$model->{dead_letter} && any { $_->{line} eq $key && $_->{copied} && $model->is_gone($_) } $model->undone($worker->{tx});
	return call(
		$worker, "SELECT skip_key($consumer, '$key')",
		answers => [ '00000', $model->has_gap($worker->{tx}) ? 'SR001' : () ],
		chores => 1,
		waits => $model->is_kept($worker->{tx}, $key),
		change => sub { $model->skip_key($_[0], $key, $_[1][0][0], @{ $_[2]{letters} }) });
}

sub skip_event
{
	my ($worker, $event) = @_;
	my $tx = $worker->{tx};
	my @events = grep { !$model->is_gone($_) } $model->undone($tx) or return;
	$event //= $events[ rand() * rand @events ];
	my $number = $event->{lease} // $event->{untended};
	return call(
		$worker, "SELECT skip_event($consumer, $event->{seq})",
		answers => [ $model->answers_to_skip($tx, $event->{seq}) ],
		chores => 1,
		waits => $model->is_kept($tx, $event->{line}) || $number && scalar $model->rivals($tx),
		change => sub { $model->skip_event($_[0], $event->{seq}) });
}

sub skip_gap
{
	my ($worker) = @_;
	return call($worker, "SELECT skip_gap($consumer)", chores => 1, check => sub { $model->skip_gap($_[0], $_[1][0][0]) });
}

sub redrive
{
	my ($worker, %request) = @_;
	return unless $model->{dead_letter};
	my $tx = $worker->{tx};
	return call(
		$worker, "SELECT redrive($consumer, $request{max_events}" . (defined $request{key} ? ", '$request{key}')" : ')'),
		waits => (any { $_->{redrives} || $_->{letters} } $model->others($tx))
		  || (any { $model->is_kept($tx, $_->{line}) } $model->letters($tx, $request{key})),
		change => sub { $model->redrive($_[0], \%request, $_[1][0][0], $_[2]{rows}) });
}

# The stream.

sub new_key
{
	my $mix = $model->{mix};
	return
		chance($mix->{none}) ? undef
	  : chance($mix->{hot})  ? 'k0'
	  :                        'k' . int rand $mix->{keys};
}

sub new_event
{
	my $bytes = $model->{has_small_hold} ? pick(10, 3000, 6000, 12_000, chance(0.1) ? 70_000 : 10) : 10;
	my $key = new_key();
	my $id = sprintf '%07d', ++$counts{events};
	return {
		key => $key,
		bytes => $bytes,
		place => $model->{published} // 0,
		text => ($key // '') . qq{:"$id} . ($bytes + 2),
		sql => "to_json(rpad('$id', $bytes, 'x'))::text"
	};
}

sub publish
{
	my ($worker, $count) = @_;
	my $tx = $worker->{tx} // $model->begin;
	my @events = map { new_event() } 1 .. $count;
	my $rows = run(
		$worker,
		"SELECT publish_batch('$stream', ARRAY[" . join(', ', map { $_->{sql} } @events) . "], keys => '{"
		  . join(',', map { $_->{key} // 'NULL' } @events) . "}')",
		errors_of_publishing($count + @{ $tx->{unpublished} }));
	push @{ $tx->{unpublished} }, @events;
	return ref $rows ? ()             : roll_back($worker) if $worker->{tx};
	return ref $rows ? committed($tx) : $model->roll_back($tx);
}

sub random_publish
{
	my ($worker) = @_;
	return if $model->undone(undef) > 120 || $worker->{tx} && (chance(0.7) || @{ $worker->{tx}{unpublished} } > 10);
	return publish($worker, 1 + int rand 12);
}

sub trim
{
	my @events = grep { $_->{seq} > $model->{trimmed} } $model->undone(undef);
	return if !$model->{trims} || !@events;
	$model->{trimmed} = $events[ rand min(6, scalar @events) ]{seq};
	run($observer, "SELECT trim_stream('$stream', $model->{trimmed})");
	see_tail();
	return see_chores();
}

sub change_partitions
{
	$model->{partitions} = pick(1, 2, 3, 5, 8, 20);
	$model->{commits}++;
	return run($observer, "SELECT alter_consumer($consumer, partitions => $model->{partitions})");
}

# The cache in shared memory must make no difference.
sub toggle_cache
{
	my ($worker) = @_;
	return unless has_fault_points() && $model->{forgets};
	return run($worker, 'SET stream_ring.forget_boards = ' . pick('on', 'off'));
}

sub check_standing
{
	my ($row) = look(
		$observer, "SELECT lag_events, lost_events, (SELECT count(*) FROM _step WHERE $its_rows)
			FROM delivery_age WHERE stream = '$stream'");
	my ($lag, $lost, $step_rows) = @{$row};
	$model->check_standing($lag, $lost);
	croak "_step has $step_rows rows" if $step_rows > $MAX_STEP_ROWS;
	return ($lag, $lost);
}

# Upheavals.  They end every session, but a prepared transaction outlives a crash and a failover.

sub reconnect
{
	$model->roll_back($_->{tx}) for grep { $_->{tx} } @workers;
	connect_all();
	$counts{upheavals}++;
	return;
}

sub crash
{
	push @trace, '-- crash';
	crash_and_restart($node);
	return reconnect();
}

sub fail_over
{
	push @trace, '-- failover';
	my $standby = $model->{standby};
	catch_up($node, $standby);
	$node->teardown_node;
	$node->clean_node;
	$standby->promote;
	$node = $standby;
	return reconnect();
}

sub move_by_dump
{
	push @trace, '-- dump and restore';
	my $target = "after_$stream";
	dump_and_restore($node, $target, from => $database);
	for my $tx (splice @prepared)
	{
		run($observer, "ROLLBACK PREPARED '$tx->{name}'");
		$model->roll_back($tx);
	}
	ask($node, "DROP DATABASE $database WITH (FORCE)");
	$database = $target;
	return reconnect();
}

# Episodes.

my @actions = map { ($_->[1]) x $_->[0] } (
	[ 22, \&random_claim ],
	[ 4, \&wait_and_claim ],
	[ 14, \&end_lease ],
	[ 14, \&end_events ],
	[ 4, \&extend_lease ],
	[ 2, \&list_lease ],
	[ 1, \&list_hold ],
	[ 10, \&random_publish ],
	[ 1, sub { random_publish($observer) for 1 .. 5 } ],
	[ 16, \&steer ],
	[ 3, \&end_prepared ],
	[ 4, sub { retry_now($_[0], chance(0.5) ? pick_key() : undef) } ],
	[ 2, \&snooze_key ],
	[ 1, \&skip_key ],
	[ 1, \&skip_event ],
	[ 4, sub { skip_gap($_[0]) if $model->has_gap($_[0]{tx}) || chance(0.2) } ],
	[ 2, sub { redrive($_[0], max_events => pick(1, 3, 100), key => chance(0.4) ? pick_key() : undef) } ],
	[ 1, \&trim ],
	[ 1, \&change_partitions ],
	[ 3, \&toggle_cache ]);

# The first few episodes have each kind of stream, hold and gap between them.
sub begin_episode
{
	my ($episode) = @_;
	srand($seed * 1000 + $episode);
	my $has_small_hold = $episode % 2 == 0;
	$model = StreamRing::KeyModel->new(
		max_events => $episode % 3 == 1 ? 100_000 : pick(30, 30, 60),
		on_full => $episode % 3 == 0 && chance(0.6) ? 'reject' : 'drop_oldest',
		trims => $episode % 3 != 1 && chance(0.7),
		skips_gaps => $episode % 4 < 2,
		has_small_hold => $has_small_hold,
		hold_bytes => $has_small_hold ? 65_536 : 100_000_000,
		dead_letter => $episode % 5 != 4,
		partitions => pick(1, 2, 4, 8, 20),
		max_attempts => pick(1, 2, 3, 5),
		backoff => chance(0.3),
		forgets => chance(0.7),
		mix => pick(
			{ keys => 3, hot => 0, none => 0 },
			{ keys => 8, hot => 0.6, none => 0.1 },
			{ keys => 10, hot => 0, none => 0.1 },
			{ keys => 60, hot => 0.1, none => 0.1 },
			{ keys => 4, hot => 0, none => 0.7 }),
		counts => \%counts);
	($stream, $consumer) = ("s$episode", "'s$episode', 'w'");

	# Under an old snapshot an index finds one version of a row, which need not be the transaction's own.
	$its_rows = "stream::bigint = 'streams.$stream'::regclass::bigint";
	@trace = @lease_ids = %lease_numbers = %known_letters = ();

	if (has_fault_points()) { look($_, 'RESET stream_ring.forget_boards') for @workers }
	my $backoff = $model->{backoff} * $HOUR;
	run($observer,
			"TRUNCATE done; SELECT create_stream('$stream', max_events => $model->{max_events}, on_full => '$model->{on_full}'), "
		  . "create_stream('dead_$stream'), create_consumer($consumer, partitions => $model->{partitions}, "
		  . "max_attempts => $model->{max_attempts}, hold_bytes => $model->{hold_bytes}, "
		  . "backoff_seconds => $backoff, max_backoff_seconds => $backoff, "
		  . ($model->{dead_letter} ? "dead_letter => 'dead_$stream', " : '')
		  . "on_gap => '" . ($model->{skips_gaps} ? 'skip' : 'error') . "')");
	return publish($observer, 10);
}

# Does all that is left, with one more event at the end to report any loss.
sub drain
{
	for my $worker (grep { $_->{tx} } @workers) { commit($worker) }
	end_prepared() while @prepared;
	my %busy = $model->busy_leases(undef);
	end_lease($observer, $_, 'ack') for sort { $a <=> $b } keys %busy;
	retry_now($observer, $_) for grep { $model->is_snoozed(undef, $_) } map { "k$_" } 0 .. 60;

	for my $is_last (0, 1)
	{
		publish($observer, 1) if $is_last;
		for (my $round = 0; $model->undone(undef); $round++)
		{
			croak 'the consumer does not catch up' if $round > 1000;
			my $rows = claim($observer, max_events => 100);
			if (ref $rows && @{$rows})
			{
				end_lease($observer, $lease_numbers{ $rows->[0][0] }, 'ack');
				next;
			}
			skip_gap($observer) unless $model->{skips_gaps};
			retry_now($observer);

			# That leaves a snooze, and only skip_event can end one that has no key.
			for my $event (grep { $_->{delayed} && $_->{verdict} eq 'snoozed' && !$model->is_gone($_) } $model->undone(undef))
			{
				if (defined $event->{key}) { retry_now($observer, $event->{key}) }
				else                       { skip_event($observer, $event) }
			}
		}
	}
	return;
}

sub end_episode
{
	drain();
	my ($lag, $lost) = check_standing();
	my %fates = map { $_ => [] } qw(done dead lost skipped);
	push @{ $fates{ $_->{fate} } }, $_->{seq} for grep { $_->{seq} } values %{ $model->{facts} };
	$counts{$_} += @{ $fates{$_} } for keys %fates;

	my @done = map { $_->[0] } look($observer, 'SELECT seq FROM done ORDER BY seq');
	croak 'the work that has committed is not what was acknowledged' if "@done" ne join ' ', sort { $a <=> $b } @{ $fates{done} };
	croak "$model->{told} of $lost lost events were reported" if $model->{told} != $lost;

	my ($row) = look($observer, "SELECT count(*) FROM streams.dead_$stream");
	my $letters = $row->[0] - sum0(map { $_->{redriven} // 0 } values %{ $model->{facts} });
	croak "$letters letters, " . @done . " done, $lost lost and $lag to do do not add up to $model->{published}"
	  if $letters + @done + @{ $fates{skipped} } + $lost + $lag != $model->{published};
	run($observer, "SELECT drop_stream('$stream'), drop_stream('dead_$stream'); VACUUM _step, _held, _letter");
	return;
}

sub episode
{
	my ($episode) = @_;
	my $upheaval = { 2 => \&crash, 3 => \&move_by_dump, 5 => \&fail_over }->{ $episode % 7 };
	begin_episode($episode);
	$model->{standby} = new_standby($node, "standby$episode") if ($upheaval // 0) == \&fail_over;
	for my $step (1 .. $steps)
	{
		# The first worker does without transactions.
		my $place = int rand @workers;
		my $action = pick(@actions);
		my $length = @trace;
		$action->($workers[$place]) unless $action == \&steer && $place == 0;
		$upheaval->() if $upheaval && $step == int($steps * 0.6);
		check_standing() if @trace > $length && chance(0.5);
	}
	end_episode();
	return 1;
}

# For the log: what the model and the server have as committed.
sub describe_state
{
	for my $event ($model->undone(undef))
	{
		push @trace, '-- ' . join ' ', map { "$_=$event->{$_}" } grep { $event->{$_} }
		  qw(seq key lease attempts verdict delayed parked copied untended marked);
	}
	$observer->{session}->sqlstate(
		"SELECT lease, events FROM leases WHERE stream = '$stream'; SELECT seq, key, verdict, copied FROM _held WHERE $its_rows");
	push @trace, '-- leases and hold: ' . $observer->{session}->stdout =~ tr/\n/ /r;
	return;
}

connect_all();
for my $episode ($first_episode .. $first_episode + $episodes - 1)
{
	my $agrees = eval { episode($episode) };
	my $problem = $@;
	next if ok($agrees, "episode $episode agrees with the model");
	diag "SEED=$seed, episode $episode: $problem";
	describe_state();
	print "# $episode $_\n" for @trace;
	connect_all();
	run($observer, "ROLLBACK PREPARED '$_->{name}'") for splice @prepared;
}
note join ', ', map { "$_: $counts{$_}" } sort keys %counts;

done_testing();
