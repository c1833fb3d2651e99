
=pod

=head1 NAME

StreamRing::KeyModel - what a shared consumer must answer

=head1 DESCRIPTION

The rules of F<docs/consumers.md>, over a StreamRing::KeyState.  A method named
after a call makes that call's changes, or checks its answer and croaks.

When a chore is done is up to the server.  So after each call the model is shown
the rows of the hold, the new letters and the leases that have ended.  It checks
that the manual allows each change, and then adopts it.

=cut

package StreamRing::KeyModel;

use strict;
use warnings;

use parent 'StreamRing::KeyState';

use Carp;
use List::Util qw(any first max min sum0 uniq);
use POSIX qw(ceil);

# What an event takes of the hold besides its payload is less than this.
my $ROW_BYTES = 320;

sub _seqs
{
	my (@events) = @_;
	return join ',', map { $_->{seq} } @events;
}

sub _is_failing
{
	my ($event) = @_;
	return ($event->{verdict} // '') eq 'failed';
}

# Chores.

# Call this before any call that may do chores.
sub allow_chores
{
	my ($self, $tx) = @_;
	$tx->{may_keep}{ $_->{name} } = 1
	  for grep { $self->needs_chore($tx, $_) && $self->is_kept($tx, $_->{name}) < 1 } values %{ $self->lines($tx) };
	return;
}

sub _see_takeover
{
	my ($self, $tx, $number) = @_;
	croak "lease $number was ended before its time" unless any { $self->lease($_, $number)->{expired} } $tx, $self->others($tx);

	my @events = $self->leased($tx, $number);
	my $unsure = $self->is_changed_by_other($tx, "lease $number", map { $_->{seq} } @events);
	my %firsts = map { $_->{line} => $_->{seq} } reverse @events;

	# A transaction that has made the lease expire stays its worker, since a rollback would revive the lease.
	push @{ $tx->{last_leases} }, $number if @events && $tx->{facts}{"lease $number"};
	$self->change(
		$tx, "lease $number",
		closed => 1,
		expired => 1,
		alone => $unsure ? 0.5 : @events == 1 ? 1 : 0,
		firsts => { map { $_ => 1 } values %firsts });
	return;
}

# A claim works out its share before its chores give events up.  It counts a key twice while that is still under a
# lease that was taken over.
sub _count_keys
{
	my ($self, $tx) = @_;
	my @views = ($tx, $self->others($tx));
	my $with_work = uniq map { keys %{ $self->lines($_) } } @views;
	my $expired = uniq map { $_->{line} } grep { $_->{untended} } map { $self->undone($_) } @views;
	$tx->{keys_to_share} = $with_work + $expired;
	return;
}

# Could the events that belong in the hold overflow it?
sub _is_hold_short
{
	my ($self, $tx) = @_;
	my %held;
	for my $view ($tx, $self->others($tx))
	{
		for my $line (values %{ $self->lines($view) })
		{
			my @all = (@{ $line->{events} }, @{ $line->{gone} });
			my $is_held = $self->is_snoozed($view, $line->{name}) || any { $_->{verdict} || $_->{marked} } @all;
			$held{ $_->{seq} } = $_->{bytes} + $ROW_BYTES for grep { $is_held || $_->{copied} } @all;
		}
	}

	# Room is kept for what a rollback to a savepoint could bring back.
	my @changed = grep { $_->{bytes} } map { values %{ $_->{facts} } } $self->others($tx);
	return sum0(values %held, map { $_->{bytes} + $ROW_BYTES } @changed) > $self->{hold_bytes};
}

# Returns the lines that have given events up for lack of room.
sub _see_letters
{
	my ($self, $tx, @seqs) = @_;
	return () unless @seqs;
	my $lines = $self->lines($tx);
	my $is_short = $self->_is_hold_short($tx);
	my %gave_up;

	for my $event (map { $self->event($tx, $_) } sort { $a <=> $b } @seqs)
	{
		croak "event $event->{seq} has a letter, but it is $event->{fate}" if $event->{fate};
		croak "event $event->{seq} has a letter, but it is leased" if $event->{lease};
		if (!$event->{parked} && !$event->{given_up})
		{
			my $line = $lines->{ $event->{line} };
			my @events = grep { !$self->event($tx, $_->{seq})->{fate} } @{ $line->{events} };
			croak "event $event->{seq} has a letter, though it has attempts and the hold has room" unless $is_short;
			croak "event $event->{seq} was given up, but its key is not failing"
			  unless $gave_up{ $line->{name} } || any { _is_failing($_) } @events[ 0 .. min(0, $#events) ], @{ $line->{gone} };
			croak "event $event->{seq} was given up before older ones"
			  if any { $_->{seq} < $event->{seq} && $_->{copied} && !$_->{lease} && !$_->{untended} } @events;
			$gave_up{ $line->{name} } = 1;
			$self->{counts}{'given up for room'}++;
		}
		$gave_up{ $event->{line} } = 1 if $is_short && $event->{parked} == 0.5;
		$self->change_event($tx, $event, fate => 'dead', untended => undef, given_up => undef);
		$tx->{letters}++;
	}
	return %gave_up;
}

sub _see_row
{
	my ($self, $tx, $row, $allowed) = @_;
	my $event = $self->event($tx, $row->{seq});
	my %changes;

	if ($row->{verdict} eq 'lost')
	{
		croak "event $row->{seq} is marked as lost" unless $self->is_gone($event);
		$self->change_event($tx, $event, marked => 1) unless $event->{marked};
		return;
	}
	croak "event $row->{seq} is held, but it is $event->{fate}" if $event->{fate};
	croak "the copy of event $row->{seq} has gone" if $event->{copied} && !$row->{copied};
	return if $event->{untended} && $row->{attempts} < $event->{attempts};

	$changes{copied} = 1 if $row->{copied} && !$event->{copied};
	$changes{untended} = undef if $event->{untended};
	%changes = (%changes, verdict => 'failed', delayed => $row->{delayed})
	  if $allowed->{gave_up}{ $event->{line} } && !$event->{verdict} && $row->{verdict} eq 'failed';
	$changes{delayed} = 1 if $allowed->{gave_up}{ $event->{line} } && $row->{verdict} eq 'failed' && $row->{delayed};
	for my $name (qw(delayed parked expired))
	{
		$changes{$name} = $row->{$name}
		  if $event->{$name} == 0.5 || $allowed->{hastened}{ $row->{seq} } && $row->{$name} < $event->{$name};
	}
	$event = $self->change_event($tx, $event, %changes) if %changes;
	for my $name (qw(attempts verdict delayed parked expired))
	{
		croak "event $row->{seq} has $name '$row->{$name}' in the hold, not '", $event->{$name} // '', "'"
		  if $row->{$name} ne ($event->{$name} // '');
	}
	return;
}

# Takes what a call has left: closed, a list of leases; letters, of seqs; and the hold's rows and bytes.
sub see
{
	my ($self, $tx, $seen) = @_;
	my %allowed = (hastened => delete $tx->{may_hasten});
	my @taken_over = grep { !$self->lease($tx, $_)->{closed} } uniq @{ $seen->{closed} };

	$self->_see_takeover($tx, $_) for @taken_over;
	$self->_count_keys($tx) if $seen->{may_do_chores};
	$self->allow_chores($tx) if $seen->{may_do_chores};
	$allowed{gave_up} = { $self->_see_letters($tx, @{ $seen->{letters} }) };
	$self->_see_row($tx, $_, \%allowed) for @{ $seen->{rows} };

	$self->check_hold($seen->{bytes});

	# Nothing stored says that a lease had one event when it was taken over, so that may be forgotten.
	$self->change($tx, "lease $_", alone => 0.5) for grep { $self->lease($tx, $_)->{alone} } @taken_over;

	for my $event (grep { !$_->{fate} } map { $self->event($tx, $_) } @{ delete $tx->{set_aside} // [] })
	{
		next if $self->is_gone($event);
		croak "event $event->{seq} has no letter" if $event->{given_up} || $event->{parked} && $self->{dead_letter};
		croak "event $event->{seq} is not in the hold" unless $event->{copied} || $self->_is_hold_short($tx);
	}
	return;
}

# Claims.

# No event is handed out twice, early, or ahead of an earlier one of its key.
sub _check_order
{
	my ($self, $tx, $lines, @got) = @_;
	my %taken;
	for my $row (@got)
	{
		my $event = $self->event($tx, $row->{seq});
		my $name = "event $row->{seq}";
		croak "$name was never published" unless $event->{seq};
		croak "$name came, but it is $event->{fate}" if $event->{fate};
		croak "$name is in two hands" if $event->{lease};
		croak "$name came, but it is lost" if $self->is_gone($event);

		my $line = $lines->{ $event->{line} };
		my $next = $line->{events}[ $taken{ $line->{name} }++ ];
		croak "$name came before event $next->{seq} of its key" if $next->{seq} != $event->{seq};
		croak "$name came, but its key is not ready" unless $self->readiness($tx, $line);
		croak "$name came before its time" if $event->{delayed} == 1 || $event->{parked} == 1;
		croak "$name came past a loss of its key" if $self->is_behind_loss($tx, $line, $event) == 1;
		croak "$name came to a snapshot that does not see the one before it done"
		  if defined $tx->{snapshot} && ($self->{done_at}{ $line->{name} } // 0) > $tx->{snapshot};
		croak "$name has attempt $row->{attempt} after $event->{attempts}" if $row->{attempt} != $event->{attempts} + 1;
		croak "$name has another's key or payload" if $row->{text} ne $event->{text};
	}
	return;
}

# Under on_gap => 'error' no event comes past a loss, unless a mark stops the key that had it.
sub _check_gap
{
	my ($self, $tx, $lines, @got) = @_;
	return if $self->{skips_gaps};
	my $newest = max(0, map { $_->{seq} } grep { !$self->event($tx, $_->{seq})->{copied} } @got);
	for my $line (grep { !$self->is_kept($tx, $_->{name}) } values %{$lines})
	{
		my @gone = @{ $line->{gone} };
		next if any { $_->{marked} || $_->{untended} || $_->{verdict} || $self->fact($tx, "excuse $_->{seq}")->{given} } @gone;
		my $lost = first { $_->{seq} < $newest && !$_->{copied} } @gone;
		croak "event $newest came with no SR001 for event $lost->{seq}" if $lost;
	}
	return;
}

sub _check_limits
{
	my ($self, $tx, $lines, $request, @got) = @_;
	my @events = map { $self->event($tx, $_->{seq}) } @got;
	my %taken;
	$taken{ $_->{line} }++ for @events;

	croak 'the claim has too many events' if @got > $request->{max_events};
	croak 'the claim has too many events of a key' if max(values %taken) > ($request->{max_per_key} // @got);
	croak 'a failed event did not come alone' if !$request->{lease} && @got > 1 && any { _is_failing($_) } @events;

	croak 'the lease has two events on trial'
	  if (any { $self->is_on_trial($_) } @events)
	  && 1 < grep { $self->is_on_trial($_) && !$self->is_changed_by_other($tx, $_->{seq}) } @events,
	  $request->{lease} ? $self->leased($tx, $request->{lease}) : ();

	my $sharers = $self->{partitions};
	if ($request->{lease})
	{
		my @open = grep { !$_->{closed} && !$_->{expired} && !$self->is_changed_by_other($tx, "lease $_->{number}") }
		  grep { $_->{number} } map { $self->lease($tx, $_) } 1 .. $self->{leases};
		$sharers = min($sharers, max(1, scalar @open));
	}
	my ($taken, $keys) = (scalar keys %taken, $tx->{keys_to_share});
	croak "the claim has $taken of $keys keys, which is more than one in $sharers" if $taken > ceil($keys / $sharers);
	return;
}

# A claim starts with the oldest ready event, and passes over none unless a limit makes it.
sub _check_oldest_first
{
	my ($self, $tx, $lines, $request, @got) = @_;
	my (%taken, $last_start);
	for my $event (map { $self->event($tx, $_->{seq}) } @got)
	{
		$last_start = $event->{seq} unless $taken{ $event->{line} }++;
	}
	croak 'the events of a claim are out of order: ', _seqs(@got) if _seqs(@got) ne _seqs(sort { $a->{seq} <=> $b->{seq} } @got);

	for my $line (grep { $self->readiness($tx, $_) == 1 } values %{$lines})
	{
		my $count = $taken{ $line->{name} } // 0;
		my $next = $line->{events}[$count] or next;
		next if @{ $line->{gone} } && $self->needs_chore($tx, $line) || $self->_is_given_back($tx, $line);
		if ($count == 0)
		{
			my $bound = $self->needs_chore($tx, $line) ? $got[0]{seq} : $self->{partitions} == 1 ? $got[-1]{seq} : $last_start;
			croak "event $next->{seq} is ready, and older than event $bound" if $next->{seq} < $bound;
		}
		elsif ($next->{seq} < $got[-1]{seq} && $count != ($request->{max_per_key} // 0))
		{
			croak "the claim has passed over event $next->{seq} of a key that it took"
			  unless any { $_->{verdict} } $next, $line->{events}[ $count - 1 ];
		}
	}
	return;
}

# Has a rollback given one of the line's events back to a lease which this transaction has ended?
# The line may then be put off until the transaction ends.
sub _is_given_back
{
	my ($self, $tx, $line) = @_;
	my @leases = (
		(map { $_->{untended} } @{ $line->{events} }),
		map { $_->{lease} } grep { $_->{line} eq $line->{name} && $self->is_evicted($_) } $self->undone(undef));
	return any { $tx->{facts}{"lease $_"}{closed} && !$self->lease($tx, $_)->{firsts} } grep { $_ && $tx->{facts}{"lease $_"} } @leases;
}

# A claim that finds nothing has left nothing ready, and no chore undone.
sub _check_empty
{
	my ($self, $tx, $lines, $has_place) = @_;
	for my $line (grep { !$self->is_kept($tx, $_->{name}) } values %{$lines})
	{
		my ($first) = @{ $line->{events} } or next;

		# The chores of a key that this transaction keeps may be put off until it ends.
		my $is_own = $tx->{keeps}{ $line->{name} };
		next if $is_own && $self->needs_chore($tx, $line);

		next if $self->_is_given_back($tx, $line);
		croak "the claim is empty, but event $first->{seq} is ready" if $has_place && $self->readiness($tx, $line) == 1;
		croak "nothing has come of the expiry of event $first->{seq}" if $first->{untended};
		next if $is_own || $first->{lease} || @{ $line->{gone} } || $self->is_snoozed($tx, $line->{name});
		croak "event $first->{seq} is still parked" if $first->{parked} && $self->{dead_letter};

		# The server finds a key's later events only as it looks for work.
		my $left_out = first { !$_->{copied} && !$_->{lease} } @{ $line->{events} };
		croak "event $left_out->{seq} has not followed its key into the hold"
		  if $left_out && $first->{verdict} && $has_place && !defined $tx->{snapshot} && !$self->_is_hold_short($tx);
	}
	return;
}

# The request has max_events, and perhaps max_per_key and lease.  Returns the number of the lease, if there is one.
sub claim
{
	my ($self, $tx, $request, @got) = @_;
	my $lines = $self->lines($tx);
	my $number = $request->{lease};
	my ($least, $most) = $self->busy_workers($tx, $number);
	my %busy = $self->busy_leases($tx);
	my @own = $number ? $self->leased($tx, $number) : ();
	my $has_place = $most < $self->{partitions} || any { !$self->is_changed_by_other($tx, $_->{seq}) } @own;

	for my $other (grep { $self->lease($tx, $_)->{expired} } sort keys %busy)
	{
		croak "lease $other has expired, and the claim has left it"
		  unless $self->is_changed_by_other($tx, "lease $other", map { $_->{seq} } $self->leased($tx, $other));
	}

	# With one event on trial, the lease is owed no other.
	my $owed = { %{$lines} };
	if (any { $self->is_on_trial($_) } @own, map { $self->event($tx, $_->{seq}) } $number ? @got : ())
	{
		delete $owed->{ $_->{name} } for grep { $self->is_on_trial($_->{events}[0] // {}) } values %{$lines};
	}
	if (!@got)
	{
		push @{ $tx->{last_leases} }, $number if $number;
		$self->_check_empty($tx, $owed, $has_place) unless $self->is_stale($tx);
		$self->{counts}{'empty claims with a free place'}++ if $has_place;
		$self->_settle_losses($tx, $tx->{keeps})
		  if $self->{skips_gaps} && $has_place && !$self->rivals($tx) && !defined $tx->{snapshot};
		return $number;
	}

	croak "$least workers are busy already" if !@own && $least >= $self->{partitions};
	$self->_check_order($tx, $lines, @got);
	$self->_check_limits($tx, $lines, $request, @got);
	unless ($self->is_stale($tx))
	{
		$self->_check_gap($tx, $lines, @got);
		$self->_check_oldest_first($tx, $owed, $request, @got);
	}

	$number //= ++$self->{leases};
	$self->extend_lease($tx, $number, 0);
	$self->_work_on($tx, $number);
	$self->change_event($tx, $self->event($tx, $_->{seq}), lease => $number, missed => $_->{missed}, ended_by => undef) for @got;
	$self->{counts}{'claims beside open transactions'}++ if $self->rivals($tx);
	$self->{counts}{retries} += grep { $_->{attempt} > 1 } @got;
	return $number;
}

# Could a claim raise SR001?  A key's own loss stops only that key.
sub has_gap
{
	my ($self, $tx) = @_;
	return !$self->{skips_gaps} && any { $self->is_gone($_) && !$_->{copied} && !$_->{marked} } $self->undone($tx);
}

# The consumer has counted all that is gone, but for the lines in a hash.
sub _settle_losses
{
	my ($self, $tx, $except) = @_;
	$tx->{facts}{ $_->{seq} } = { %{$_}, fate => 'lost', untended => undef }
	  for grep { $self->is_gone($_) && !$except->{ $_->{line} } } $self->undone($tx);
	return;
}

# Leases.

# The transaction is now the worker of that lease.
sub _work_on
{
	my ($self, $tx, $number) = @_;
	$tx->{lease} = $number;
	$tx->{last_leases} = [$number];
	return;
}

sub extend_lease
{
	my ($self, $tx, $number, $expired) = @_;
	croak "two open transactions have changed lease $number" if $self->is_changed_by_other($tx, "lease $number");
	$self->change($tx, "lease $number", number => $number, expired => $expired);
	return;
}

sub _finish
{
	my ($self, $tx, @events) = @_;
	$self->change_event($tx, $_, fate => 'done', lease => undef) for @events;
	$tx->{told} += sum0(map { $_->{missed} } @events);
	push @{ $tx->{finished} }, map { $_->{seq} } @events;
	return;
}

# One that the stream has evicted just leaves its lease, and is then gone.
sub _set_aside
{
	my ($self, $tx, $event, %changes) = @_;
	%changes = () if !$event->{copied} && $self->is_evicted($event);
	$self->change_event($tx, $event, %changes, lease => undef, ended_by => $event->{lease});
	push @{ $tx->{set_aside} }, $event->{seq};
	return;
}

# Ends a lease.  The events up to "through" are done, and those in "failed" fail with a delay or without.
sub end_lease
{
	my ($self, $tx, $number, %how) = @_;
	my %failed = map { $_ => 1 } grep { !$self->is_changed_by_other($tx, $_) } @{ $how{failed} // [] };
	my %has_failed;

	# An event that an open transaction has ended is left to that.  After a rollback its lease counts as expired.
	for my $event (grep { !$self->is_changed_by_other($tx, $_->{seq}) } $self->leased($tx, $number))
	{
		$self->_work_on($tx, $number);
		if ($failed{ $event->{seq} })
		{
			my $delayed = $has_failed{ $event->{line} }++ ? $how{delayed} / 2 : $how{delayed};
			$self->_set_aside($tx, $event, $self->failure($event, keys %failed == 1 ? 1 : 0, $delayed));
		}
		elsif ($event->{seq} <= ($how{through} // 0)) { $self->_finish($tx, $event) }
		else                                          { $self->change_event($tx, $event, lease => undef) }
	}
	$self->extend_lease($tx, $number, $self->lease($tx, $number)->{expired});
	$self->change($tx, "lease $number", closed => 1, alone => 0.5);
	return;
}

# The SQLSTATEs that a call may give for an event which is not under its lease.
sub answers_to_repeat
{
	my ($self, $tx, $number, $seq, $is_ack) = @_;
	my $event = $self->event($tx, $seq);
	return 'SR002' if $seq < 1 || $seq > $self->{last_seq};
	return '00000' if $is_ack ? ($event->{fate} // '') eq 'done' : ($event->{ended_by} // 0) == $number;
	return ('00000', 'SR002')
	  if !$event->{seq}
	  || $event->{fate}
	  || $self->is_evicted($event)
	  || $self->is_kept($tx, $event->{line})
	  || !$is_ack && ($event->{verdict} || $event->{copied});
	return 'SR002';
}

# Returns how many it acknowledges.
sub ack_events
{
	my ($self, $tx, $number, @seqs) = @_;
	my %named = map { $_ => 1 } @seqs;
	my @events = grep { $named{ $_->{seq} } } $self->leased($tx, $number);
	$self->_finish($tx, @events);
	$self->_work_on($tx, $number) if @events;
	return scalar @events;
}

# Fails an event, finally or not, or snoozes it.
sub end_event
{
	my ($self, $tx, $number, $seq, %how) = @_;
	my $event = $self->event($tx, $seq);
	return if ($event->{lease} // 0) != $number;

	$self->_work_on($tx, $number);
	$self->change_event($tx, $_, lease => undef)
	  for grep { $_->{line} eq $event->{line} && $_->{seq} > $seq && !$self->is_changed_by_other($tx, $_->{seq}) }
	  $self->leased($tx, $number);
	$self->_set_aside($tx, $event,
		$how{snooze}
		? (verdict => 'snoozed', expired => 0, delayed => $how{delayed})
		: ($self->failure($event, 1, $how{delayed}), $how{final} ? (parked => 1, delayed => 0) : ()));
	return;
}

# Repairs.  They leave an expired lease's events alone until those have been tended.

sub snooze_key
{
	my ($self, $tx, $key, $snoozed) = @_;
	croak "two open transactions have changed key $key" if $self->is_kept($tx, $key) == 1;
	$self->change($tx, "key $key", snoozed => $snoozed);
	$tx->{keeps}{$key} = 1;
	return;
}

sub retry_now
{
	my ($self, $tx, $key, $count) = @_;
	my $lines = $self->lines($tx);
	my (%least, %most);

	if (defined $key && $self->is_snoozed($tx, $key))
	{
		$self->snooze_key($tx, $key, 0);
		$least{$key} = $most{$key} = 1;
	}
	for my $line (grep { !defined $key || $_->{name} eq $key } values %{$lines})
	{
		my $name = $line->{name};
		my @waiting = grep { $_->{verdict} && !$_->{lease} && !$_->{untended} && (defined $key || _is_failing($_)) }
		  @{ $line->{gone} }, $line->{events}[0] // ();
		next if !@waiting || $self->is_kept($tx, $name) == 1;

		$most{$name} = 1;
		if (@{ $line->{gone} } || $self->is_kept($tx, $name) || $self->is_snoozed($tx, $name))
		{
			$tx->{may_hasten}{ $_->{seq} } = 1 for @waiting;
			$tx->{may_keep}{$name} = 1;
			next;
		}
		$self->change_event($tx, $waiting[0], delayed => 0, parked => 0, expired => 0);
		$least{$name} = 1;
	}
	croak "retry_now has counted $count keys" if $count < keys %least || $count > keys %most;
	return;
}

sub skip_key
{
	my ($self, $tx, $key, $count, @letters) = @_;
	my $line = $self->lines($tx)->{$key} // { events => [], gone => [] };
	my @events = grep { !$_->{lease} && !$_->{untended} } @{ $line->{events} };

	# A trimmed copy that nobody has counted as lost may be given up too.
	my %has_letter = map { $_ => 1 } @letters;
	push @events, grep { $has_letter{ $_->{seq} } } @{ $line->{gone} };
	croak "skip_key has counted $count events, not these: ", _seqs(@events) if $count != @events;
	$self->change_event($tx, $_, $self->{dead_letter} ? (given_up => 1) : (fate => 'skipped')) for @events;
	push @{ $tx->{set_aside} }, map { $_->{seq} } @events;
	return;
}

# The SQLSTATEs that skip_event may give.
sub answers_to_skip
{
	my ($self, $tx, $seq) = @_;
	my $event = $self->event($tx, $seq);
	return 'SR002' if $event->{fate};
	my $line = $self->lines($tx)->{ $event->{line} };
	my @gap = $self->has_gap($tx) ? 'SR001' : ();
	return ('00000', 'SR002', @gap) if $self->is_kept($tx, $line->{name});
	return '00000' if $event->{copied} || $event->{verdict} && !$event->{untended};
	return ('00000', 'SR002', @gap) if @{ $line->{gone} } || $event->{untended};
	return ($line->{events}[0]{seq} == $seq ? '00000' : 'SR002', @gap);
}

sub skip_event
{
	my ($self, $tx, $seq) = @_;
	my $number = $self->fact($tx, $seq)->{lease};
	$self->change_event($tx, $self->fact($tx, $seq), fate => 'skipped', lease => undef);
	return unless $number;
	$self->change_event($tx, $_, lease => undef)
	  for grep { ($_->{lease} // 0) == $number && !$self->is_changed_by_other($tx, $_->{seq}) }
	  map { $self->fact($tx, $_->{seq}) } $self->undone($tx);
	$self->change($tx, "lease $number", closed => 1, alone => 0.5);
	push @{ $tx->{last_leases} }, $number;
	return;
}

sub skip_gap
{
	my ($self, $tx, $count) = @_;
	$tx->{told} += $count;
	my %put_off = map { $_->{line} => 1 } grep { $_->{untended} && $tx->{keeps}{ $_->{line} } } $self->undone($tx);
	$self->_settle_losses($tx, \%put_off) unless $self->rivals($tx);
	$self->change($tx, "excuse $_->{seq}", given => 1) for grep { $self->is_gone($_) } $self->undone($tx);
	return;
}

# The events whose letters have committed, and have not come back.
sub letters
{
	my ($self, $tx, $key) = @_;
	my @dead = grep { ($_->{fate} // '') eq 'dead' && (!defined $key || ($_->{key} // '') eq $key) } values %{ $self->{facts} };
	return grep { $self->fact($tx, $_->{seq}) == $_ } @dead;
}

sub redrive
{
	my ($self, $tx, $request, $count, $rows) = @_;
	my %held = map { $_->{seq} => 1 } @{$rows};
	my @letters = $self->letters($tx, $request->{key});

	# A letter that has yet to commit can come back in the name of an earlier one that is just like it.
	my @twins = grep { ($_->{fate} // '') eq 'dead' && $_->{redriven} } values %{ $tx->{facts} };
	my @back = grep { $held{ $_->{seq} } } @letters, @twins;
	my $wanted = min(scalar @letters, $request->{max_events});

	croak "redrive has counted $count events, but these are back: ", _seqs(@back) if $count != @back || $count > $request->{max_events};
	$tx->{redrives} = 1;
	$self->change_event(
		$tx, $_,
		(map { $_ => undef } qw(fate verdict ended_by)),
		(map { $_ => 0 } qw(attempts delayed parked expired)),
		copied => 1,
		redriven => ($_->{redriven} // 0) + 1) for @back;
	$self->{counts}{redriven} += $count;

	local $self->{hold_bytes} = $self->{hold_bytes} - max(0, map { $_->{bytes} + $ROW_BYTES } @letters);
	croak "redrive has given back $count of $wanted letters"
	  if $count < $wanted && !$self->is_stale($tx) && !$self->_is_hold_short($tx);
	return;
}

# The hold keeps its bound, whichever open transactions fail.
sub check_hold
{
	my ($self, $bytes) = @_;
	my $limit = $self->{hold_bytes};

	# redrive gives an empty hold an event of any size.
	$limit += max(0, map { $_->{bytes} + $ROW_BYTES } grep { $_->{redriven} && $_->{bytes} > $self->{hold_bytes} }
		  map { $self->undone($_) } undef, $self->others(undef));
	croak "the hold has $bytes bytes" if $bytes > $limit;
	return;
}

# The view delivery_age.  Open transactions and expired leases can leave an evicted event's fate open.
sub check_standing
{
	my ($self, $lag, $lost) = @_;
	my @events = $self->undone(undef);
	my $settled = grep { ($_->{fate} // '') eq 'lost' } values %{ $self->{facts} };
	my ($least, $most) = ($settled, $settled);

	for my $event (grep { $self->is_evicted($_) } @events)
	{
		$least++ if $self->is_gone($event) && !$self->is_changed_by_other(undef, $event->{seq});
		$most++ if !$event->{lease} || $self->lease(undef, $event->{lease})->{expired};
	}
	croak "lost_events is $lost, and should be $least to $most" if $lost < $least || $lost > $most;
	croak "lag_events is $lag, and should be ", $settled + @events - $lost if $lag + $lost != $settled + @events;
	croak "$self->{told} events are reported as lost, but only $most are" if ($self->{told} // 0) > $most;
	return;
}

1;
