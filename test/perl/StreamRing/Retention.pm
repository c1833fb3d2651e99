
=pod

=head1 NAME

StreamRing::Retention - a plain model of what one stream must still hold

=head1 SYNOPSIS

  my $model = StreamRing::Retention->new($settings);
  my $draft = $model->draft;
  push @{ $draft->{events} }, { id => 1, bytes => 100, headers => '' };
  $model->commit($draft);
  my @problems = $model->compare(@rows_read);

=head1 DESCRIPTION

The model knows the manual, and nothing of pages or batches.  So it cannot say
exactly where eviction stops.  It gives each event a fate instead: it must
remain, may be gone, or must be gone.  C<compare> holds a reading against these
fates, and then takes the reading as the new state, in which all must remain.

Room is counted in whole transactions, at a size that is never too small.

=over

=cut

package StreamRing::Retention;

use strict;
use warnings;

use List::Util qw(any first max min sum0);

my $event_framing_bytes = 48;
my $transaction_framing_bytes = 256;
my $page_bytes = 8192;

=item new($settings, $last_seq)

An empty stream.  The settings are C<create_stream>'s, by name, with 0 for no
C<max_events>.  Its numbers must be above C<$last_seq>.

=cut

sub new
{
	my ($class, $settings, $last_seq) = @_;
	return bless {
		settings => { %{$settings} },
		transactions => [],
		ids => [],
		acked_seq => 0,
		last_seq => $last_seq // 0,
		lost_events => 0,
		largest => { %{$settings} },
	}, $class;
}

=item $model->settings, $model->events, $model->last_seq

The committed settings, the events held, and the highest number seen.

=cut

sub settings { my ($self) = @_; return $self->{settings}; }
sub last_seq { my ($self) = @_; return $self->{last_seq}; }

sub events
{
	my ($self) = @_;
	return map { @{ $_->{events} } } @{ $self->{transactions} };
}

=item $model->draft

What a transaction has done to the stream so far, for the caller to fill in.

  settings   as the transaction now sees them
  events     what it has published: id, bytes, headers, and maybe dedupe_id
  repeats    what it has published under ids that are known
  trim_seq   the highest number that it has trimmed
  acked_seq  the highest that it has acknowledged
  created    whether it has dropped the stream and created it again

=cut

sub draft
{
	my ($self) = @_;
	return { settings => { %{ $self->{settings} } }, events => [], repeats => [], trim_seq => 0, acked_seq => 0, created => 0 };
}

=item $model->may_refuse($draft)

Whether SR003 would be a fair answer to the transaction as it stands.

=cut

sub may_refuse
{
	my ($self, $draft) = @_;
	my $stream = $draft->{created} ? ref($self)->new($draft->{settings}) : $self;
	my @offered = map { @{ $draft->{$_} } } qw(events repeats);
	return any { $_->{on_full} eq 'reject' && !$stream->_has_room($_, \@offered) } $stream->{settings}, $draft->{settings};
}

=item $model->commit($draft)

The events meet the old settings.  Then the rest takes effect.

=cut

sub commit
{
	my ($self, $draft) = @_;
	%{$self} = %{ ref($self)->new($draft->{settings}, $self->{last_seq}) } if $draft->{created};
	my ($old, $new) = ($self->{settings}, { %{ $draft->{settings} } });

	delete $self->{revocable} if @{ $draft->{events} };
	$self->_append(map { +{ %{$_}, fate => 'stays' } } @{ $draft->{events} });
	push @{ $self->{ids} }, grep { defined $_->{dedupe_id} && !$_->{seq} } $self->events;
	splice @{ $self->{ids} }, 0, max(0, @{ $self->{ids} } - min($old->{dedupe_ids}, $new->{dedupe_ids}));

	$self->{settings} = $new;
	$self->{acked_seq} = max($self->{acked_seq}, $draft->{acked_seq});
	$self->{largest}{$_} = max($self->{largest}{$_}, $new->{$_}) for qw(max_bytes dedupe_ids);
	$self->_evict($new->{on_full} eq 'reject')
	  if _expires_at_once($new) || $new->{max_bytes} < $old->{max_bytes} || _count_bound($new) < _count_bound($old);
	$_->{fate} = 'goes'
	  for grep { ($_->{seq} && $_->{seq} <= $draft->{trim_seq}) || (_expires_at_once($new) && $new->{on_full} ne 'reject') }
	  $self->events;
	return;
}

=item $model->fail_after_storing($draft)

A COMMIT failed once its events may have been stored.  They take room as
committed ones would, and nothing else that it did has any effect.  It flushed
no WAL, so until the next event commits, a crash may undo what it evicted.

=cut

sub fail_after_storing
{
	my ($self, $draft) = @_;
	return if !@{ $draft->{events} } || $draft->{created};
	$self->_append(map { +{ %{$_} } } @{ $draft->{events} });
	$self->{transactions}[-1]{events} = [];
	$self->{revocable} //= [];
	return;
}

=item $model->restart

A memory-only stream loses its events and ids, and cannot say how many.  A
durable one may get back what a failed COMMIT evicted.

=cut

sub restart
{
	my ($self) = @_;
	my @revocable = @{ delete $self->{revocable} // [] };
	if ($self->{settings}{durable})
	{
		$_->{fate} = 'may go' for @revocable;
		$self->{lost_events} -= @revocable;
		unshift @{ $self->{transactions} }, _transaction(@revocable) if @revocable;
		return;
	}
	$_->{fate} = 'goes' for $self->events;
	@{$self}{qw(ids restarted)} = ([], 1);
	return;
}

=item $model->remembered_ids($newer)

The dedupe ids that must still be known after that many more.

=cut

sub remembered_ids
{
	my ($self, $newer) = @_;
	my @ids = @{ $self->{ids} };
	splice @ids, 0, max(0, @ids + $newer - $self->{settings}{dedupe_ids});
	return map { $_->{dedupe_id} } grep { $_->{seq} || !$_->{may_be_dropped} } @ids;
}

=item $model->file_bound, $model->vacuumed

The most that the file may take.  Until VACUUM, that goes by the largest
settings that the stream has had.

=cut

sub file_bound
{
	my ($self) = @_;
	return $self->{largest}{max_bytes} * 1.02 + 2**20 + $self->{largest}{dedupe_ids} * 64;
}

sub vacuumed
{
	my ($self) = @_;
	$self->{largest} = { %{ $self->{settings} } };
	return;
}

=item $model->compare($last_seq, @rows)

Returns what is wrong with a reading from position 0.  A row has id, seq, missed
and intact, and where the server gives them, headers, txn and last_in_txn.

=cut

sub compare
{
	my ($self, $last_seq, @rows) = @_;
	my %rows = map { $_->{id} => $_ } @rows;
	my @held = grep { $rows{ $_->{id} } } $self->events;
	my @problems = $self->_check_fates(\%rows);

	push @problems, 'events are held that should not be, or twice, or out of order: ' . _ids(@rows)
	  if _ids(@held) ne _ids(@rows);
	push @problems, 'it holds more than max_events' if @rows > _count_bound($self->{settings});

	# Until its first event, a stream's position is 0, whatever its numbers will be.
	$last_seq ||= $self->{last_seq} if !$self->{has_numbers};
	$self->{has_numbers} = 1 if @rows;
	push @problems, "last_seq went back to $last_seq" if $last_seq < max($self->{last_seq}, map { $_->{seq} } @rows);
	push @problems, $self->_check_losses(\%rows), map { $self->_check_values($_, \%rows) } @{ $self->{transactions} };

	push @{ $self->{revocable} }, grep { !$rows{ $_->{id} } && $_->{fate} eq 'may go' } $self->events if $self->{revocable};
	$self->{lost_events} += $self->events - @held;
	$self->{last_seq} = $last_seq;
	$_->{events} = [ grep { $rows{ $_->{id} } } @{ $_->{events} } ] for @{ $self->{transactions} };
	shift @{ $self->{transactions} } while @{ $self->{transactions} } && !@{ $self->{transactions}[0]{events} };
	%{$_} = (%{$_}, %{ $rows{ $_->{id} } }, fate => 'stays', may_be_dropped => 0) for @held;
	return @problems;
}

sub _ids
{
	my (@events) = @_;
	return join ' ', map { $_->{id} } @events;
}

sub _count_bound     { my ($settings) = @_; return $settings->{max_events} || 2**32; }
sub _expires_at_once { my ($settings) = @_; return $settings->{retention_seconds} < 1; }

sub _transaction
{
	my (@events) = @_;
	my $bytes = sum0(map { $_->{bytes} + 4 * length($_->{headers}) + $event_framing_bytes } @events);
	return { events => \@events, count => scalar @events, bytes => @events ? $bytes * 1.02 + $transaction_framing_bytes : 0 };
}

# Whether the bounds surely hold all these transactions.
sub _fit
{
	my ($settings, @transactions) = @_;
	return sum0(map { $_->{count} } @transactions) <= _count_bound($settings)
	  && sum0(map { $_->{bytes} } @transactions) <= $settings->{max_bytes} - $page_bytes;
}

sub _is_acked
{
	my ($self, $event) = @_;
	return $event->{seq} && $event->{seq} <= $self->{acked_seq};
}

# Whether the events surely fit without evicting an unacknowledged one.
sub _has_room
{
	my ($self, $settings, $events) = @_;
	my @needed = @{ $self->{transactions} };
	shift @needed while @needed && !any { !$self->_is_acked($_) } @{ $needed[0]{events} };
	return _fit($settings, @needed, _transaction(@{$events}));
}

sub _append
{
	my ($self, @events) = @_;
	my $policy = $self->{settings}{on_full};
	return if !@events;
	if ($policy eq 'drop_newest' && !$self->_has_room($self->{settings}, \@events))
	{
		@{$_}{qw(fate may_be_dropped)} = ('may go', 1) for @events;
	}
	push @{ $self->{transactions} }, _transaction(@events);
	$self->_evict($policy ne 'drop_oldest');
	return;
}

# Lets go of what has expired, and of all but the newest transactions that surely fit.
sub _evict
{
	my ($self, $spare_unacked) = @_;
	my $settings = $self->{settings};
	my $newest = { count => 0, bytes => 0 };
	$spare_unacked = $settings->{on_full} eq 'reject' if _expires_at_once($settings);

	for my $transaction (reverse @{ $self->{transactions} })
	{
		$newest->{$_} += $transaction->{$_} for qw(count bytes);
		next if _fit($settings, $newest) && !_expires_at_once($settings);
		$_->{fate} = 'may go' for grep { !$spare_unacked || $self->_is_acked($_) } @{ $transaction->{events} };
	}
	return;
}

sub _check_fates
{
	my ($self, $rows) = @_;
	my (%wrong, $older_is_held);
	for my $event ($self->events)
	{
		my $held = $rows->{ $event->{id} };
		my $problem =
			$held && $event->{fate} eq 'goes' ? 'events are held that must be gone'
		  : !$held && $event->{fate} eq 'stays' ? 'events are gone that must remain'
		  : !$held && $older_is_held && !$event->{may_be_dropped} ? 'events went before older ones'
		  :                                                         undef;
		push @{ $wrong{$problem} }, $event if $problem;
		$older_is_held ||= $held;
	}
	return map { "$_: " . _ids(@{ $wrong{$_} }) } sort keys %wrong;
}

# A reader learns of a loss with the next event, so only losses before the last one held count.
sub _check_losses
{
	my ($self, $rows) = @_;
	my @events = $self->events;
	my $missed = sum0(map { $_->{missed} } values %{$rows});
	my $absent = grep { !$rows->{ $_->{id} } } @events;
	my $newest = first { $rows->{ $_->{id} } } reverse @events or return;

	return "$missed events are reported lost, and none is" if $missed && !$absent && !$self->{lost_events} && !$self->{restarted};
	pop @events while $events[-1] != $newest;
	my $lost = grep { !$rows->{ $_->{id} } } @events;
	$lost += $self->{lost_events} if !$newest->{seq};
	return $missed < $lost ? "$lost events are lost, and $missed reported" : ();
}

# An event never changes.  A new one has a new number, and the marks of its transaction.
sub _check_values
{
	my ($self, $transaction, $rows) = @_;
	my @held = grep { $rows->{ $_->{id} } } @{ $transaction->{events} } or return;
	my $first = $rows->{ $held[0]{id} };
	my @problems;

	for my $event (@held)
	{
		my $row = $rows->{ $event->{id} };
		my %wanted = (intact => 't', map { $_ => $event->{$_} } qw(seq bytes headers txn last_in_txn));
		if (!$event->{seq})
		{
			$wanted{txn} = $held[0] == $transaction->{events}[0] ? $first->{seq} : $first->{txn};
			$wanted{last_in_txn} = $event == $held[-1] ? 't' : 'f';
			push @problems, "event $event->{id} has the used number $row->{seq}" if $row->{seq} <= $self->{last_seq};
		}
		push @problems, map { "event $event->{id} has $_ $row->{$_}, not $wanted{$_}" }
		  grep { defined $wanted{$_} && defined $row->{$_} && $row->{$_} ne $wanted{$_} } sort keys %wanted;
	}
	return @problems;
}

=back

=cut

1;
