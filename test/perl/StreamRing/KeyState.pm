
=pod

=head1 NAME

StreamRing::KeyState - what each transaction knows of a shared consumer

=head1 DESCRIPTION

The state of the model in F<test/t/torture_keys.pl>.  It is a set of named facts,
each a hash that is never changed, only replaced.  A transaction sees its own
facts over the committed ones.  Where a method takes a transaction, C<undef> sees
only the committed facts.

An event's fact is named by its seq, and has:

  key, line   events with no key have a line each
  fate        done, skipped, dead or lost; none while it is to do
  lease       the number of the lease that has it
  attempts    that it has used
  verdict     failed or snoozed, once it has been set aside
  delayed     it waits for an hour
  parked      it is out of attempts
  expired     its last lease expired with other events
  copied      the hold has it
  missed      what it last came with

Where the manual leaves it open, C<delayed>, C<parked> and C<expired> are 0.5 until
the server has shown its choice.

=cut

package StreamRing::KeyState;

use strict;
use warnings;

use Carp;
use List::Util qw(any min);

sub new
{
	my ($class, %settings) = @_;
	return bless { %settings, facts => {}, undone => {}, open => [], tail => 0, trimmed => 0, commits => 0 }, $class;
}

# Transactions.  One keeps the lines that it has changed, and may keep those that it may have done chores for.

sub begin
{
	my ($self, %options) = @_;
	my $tx = { facts => {}, keeps => {}, may_keep => {}, unpublished => [], savepoints => [], told => 0, %options };
	push @{ $self->{open} }, $tx;
	return $tx;
}

sub savepoint
{
	my ($self, $tx) = @_;
	my %saved = map { $_ => $tx->{$_} } qw(told lease letters redrives);
	$saved{$_} = { %{ $tx->{$_} } } for qw(facts keeps may_keep);
	$saved{unpublished} = [ @{ $tx->{unpublished} } ];
	push @{ $tx->{savepoints} }, \%saved;
	return;
}

# Goes back to the latest savepoint, and forgets that.
sub roll_back_to
{
	my ($self, $tx) = @_;
	my $saved = pop @{ $tx->{savepoints} };
	@{$tx}{ keys %{$saved} } = values %{$saved};
	return;
}

sub roll_back
{
	my ($self, $tx) = @_;
	$self->{open} = [ $self->others($tx) ];
	return;
}

sub commit
{
	my ($self, $tx) = @_;
	$self->roll_back($tx);
	$self->{commits}++ if $tx->{has_called};
	$self->{told} += $tx->{told};
	while (my ($name, $fact) = each %{ $tx->{facts} })
	{
		$self->{facts}{$name} = $fact;
		next unless defined $fact->{seq};
		if   ($fact->{fate}) { delete $self->{undone}{$name} }
		else                 { $self->{undone}{$name} = 1 }
		$self->{done_at}{ $fact->{line} } = $self->{commits} if ($fact->{fate} // '') eq 'done';
	}
	return;
}

sub others
{
	my ($self, $tx) = @_;
	return grep { !$tx || $_ != $tx } @{ $self->{open} };
}

# The other transactions that may have changed anything.
sub rivals
{
	my ($self, $tx) = @_;
	return grep { $_->{has_called} } $self->others($tx);
}

# What there would be if all open transactions committed.
sub merged
{
	my ($self) = @_;
	return { facts => { map { %{ $_->{facts} } } @{ $self->{open} } } };
}

# Under REPEATABLE READ: has another transaction used the consumer since the snapshot?
sub is_stale
{
	my ($self, $tx) = @_;
	return defined $tx->{snapshot} && $tx->{snapshot} < $self->{commits};
}

# Facts.

sub fact
{
	my ($self, $tx, $name) = @_;
	return $tx && $tx->{facts}{$name} || $self->{facts}{$name} || {};
}

sub change
{
	my ($self, $tx, $name, %changes) = @_;
	return $tx->{facts}{$name} = { %{ $self->fact($tx, $name) }, %changes };
}

sub is_changed_by_other
{
	my ($self, $tx, @names) = @_;
	for my $other ($self->others($tx))
	{
		return 1 if any { $other->{facts}{$_} } @names;
	}
	return 0;
}

sub change_event
{
	my ($self, $tx, $event, %changes) = @_;
	croak "two open transactions have changed event $event->{seq}" if $self->is_changed_by_other($tx, $event->{seq});
	$tx->{keeps}{ $event->{line} } = 1;

	# Where two have ended events of one key, neither may get more of it before its own end.
	my @sharers = grep { $_->{keeps}{ $event->{line} } } $self->others($tx);
	$_->{shares}{ $event->{line} } = 1 for @sharers ? ($tx, @sharers) : ();
	return $tx->{facts}{ $event->{seq} } = { %{$event}, %changes };
}

sub add_event
{
	my ($self, $seq, $event) = @_;
	$self->{facts}{$seq} =
	  { %{$event}, seq => $seq, line => $event->{key} // "-$seq", attempts => 0, delayed => 0, parked => 0, expired => 0, missed => 0 };
	$self->{undone}{$seq} = 1;
	$self->{last_seq} = $seq;
	$self->{published}++;
	return;
}

sub lease
{
	my ($self, $tx, $number) = @_;
	return $self->fact($tx, "lease $number");
}

# An event whose lease a claim has taken over has failed.  It is untended until some call has seen to that.
sub event
{
	my ($self, $tx, $seq) = @_;
	my $event = $self->fact($tx, $seq);
	my $lease = $event->{lease} && $self->lease($tx, $event->{lease});
	return $event unless $lease && $lease->{closed};

	my $alone = $self->is_on_trial($event) ? 1 : $lease->{alone};
	my $delayed = $lease->{firsts} ? $self->{backoff} * ($lease->{firsts}{$seq} // 0.5) : 0.5;
	return { %{$event}, $self->failure($event, $alone, $delayed), expired => 1 - $alone, untended => $event->{lease} };
}

# A lease takes one such event at a time, which has the blame if it expires.
sub is_on_trial
{
	my ($self, $event) = @_;
	return $event->{expired} && $event->{attempts} + 1 >= $self->{max_attempts};
}

# The changes to an event that fails, alone or not.
sub failure
{
	my ($self, $event, $alone, $delayed) = @_;
	my $attempts = $event->{attempts} + 1;
	my $parked = $attempts >= $self->{max_attempts} ? $alone : 0;
	return (
		lease => undef,
		verdict => 'failed',
		attempts => $attempts,
		delayed => min($delayed, 1 - $parked),
		parked => $parked,
		expired => 0);
}

# The events that have no fate yet, in order.
sub undone
{
	my ($self, $tx) = @_;
	my %seqs = (%{ $self->{undone} }, map { $_ => 1 } grep { /^\d/ } keys %{ $tx ? $tx->{facts} : {} });
	return grep { !$_->{fate} } map { $self->event($tx, $_) } sort { $a <=> $b } keys %seqs;
}

sub leased
{
	my ($self, $tx, $number) = @_;
	return grep { ($_->{lease} // 0) == $number } $self->undone($tx);
}

# The numbers of the leases that have events, as a hash.
sub busy_leases
{
	my ($self, $tx) = @_;
	return map { $_->{lease} ? ($_->{lease} => 1) : () } $self->undone($tx);
}

# Has neither the stream nor the hold a right to it any more?
sub is_evicted
{
	my ($self, $event) = @_;
	return $event->{copied} ? $event->{seq} <= $self->{trimmed} && !$event->{redriven} : $event->{seq} < $self->{tail};
}

# Is it lost, whether or not the consumer has noticed?
sub is_gone
{
	my ($self, $event) = @_;
	return !$event->{fate} && !$event->{lease} && $self->is_evicted($event);
}

# A hash of lines, each with its events that are to do and those that are gone.
sub lines
{
	my ($self, $tx) = @_;
	my %lines;
	for my $event ($self->undone($tx))
	{
		my $line = $lines{ $event->{line} } //= { name => $event->{line}, events => [], gone => [] };
		push @{ $line->{ $self->is_gone($event) ? 'gone' : 'events' } }, $event;
	}
	return \%lines;
}

sub is_snoozed
{
	my ($self, $tx, $name) = @_;
	return $self->fact($tx, "key $name")->{snoozed};
}

# 1 if another transaction keeps the line, and 0.5 if one may.
sub is_kept
{
	my ($self, $tx, $name) = @_;
	my @others = $self->others($tx);
	return 1 if any { $_->{keeps}{$name} } @others;
	return $tx && $tx->{shares}{$name} || (any { $_->{may_keep}{$name} } @others) ? 0.5 : 0;
}

# Has the line a loss or an expired lease that some call must see to?
sub needs_chore
{
	my ($self, $tx, $line) = @_;
	my @all = (@{ $line->{events} }, @{ $line->{gone} });
	return 1 if any { $_->{untended} } @all;
	return @{ $line->{gone} }
	  && (!$self->{skips_gaps} || $self->is_snoozed($tx, $line->{name}) || any { $_->{verdict} || $_->{copied} } @all);
}

# 1 if an earlier loss of its key stops an event, and 0.5 if skip_gap may have ended that.
sub is_behind_loss
{
	my ($self, $tx, $line, $event) = @_;
	my @earlier = grep { $_->{seq} < $event->{seq} } @{ $line->{gone} };
	return 0 if $self->{skips_gaps} || !@earlier;
	return (any { !$self->fact($tx, "excuse $_->{seq}")->{given} } @earlier) ? 1 : 0.5;
}

# The rule: 1 if the line's first event is ready, 0 if it is not, and 0.5 if that is open.
sub readiness
{
	my ($self, $tx, $line) = @_;
	my ($first) = @{ $line->{events} } or return 0;
	return 0 if $self->is_snoozed($tx, $line->{name}) || any { $_->{lease} } @{ $line->{events} };
	return min(
		map { 1 - $_ } $first->{delayed},
		$first->{parked},
		$self->is_kept($tx, $line->{name}),
		$self->is_behind_loss($tx, $line, $first),
		defined $tx->{snapshot} && $first->{seq} > $tx->{last_seq} ? 0.5 : 0);
}

# The least and the most workers that are busy, as a claim with a lease of that number, or none, must count them.
sub busy_workers
{
	my ($self, $tx, $own) = @_;
	my $merged = $self->merged;
	my %merged = $self->busy_leases($merged);
	my %committed = $self->busy_leases(undef);
	my %least = %merged;
	my %most = (%merged, $self->busy_leases($tx));
	for my $other ($self->others($tx))
	{
		# A transaction counts for the last lease that it has worked on, even if a savepoint has undone that.
		my $latest = $other->{lease} // 0;
		$least{$latest} = 1 if $committed{$latest} && $latest != ($own // 0) && "@{ $other->{last_leases} }" eq $latest;
		$most{$other} = 1 if any { $_ && (!$merged{$_} || $_ == ($own // 0)) } $other->{lease}, @{ $other->{last_leases} // [] };
	}
	my @unexpired = grep { !$self->lease($merged, $_)->{expired} && !$self->lease($tx, $_)->{expired} } keys %least;
	return (scalar @unexpired, scalar keys %most);
}

1;
