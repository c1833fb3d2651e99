
=pod

=head1 NAME

StreamRing::Mirror - a copy of some tables, built from captured events alone

=head1 SYNOPSIS

  my $mirror = StreamRing::Mirror->new(keyless => ['log']);
  $mirror->apply($_) for split /\n/, $session->query("SELECT payload FROM ...");
  is($mirror->difference($session, 'orders'), '');

=head1 DESCRIPTION

A row is known by the number in its column C<id>, and not by its event's key.
A partition whose name ends in C<_low> has the rows with C<id> under 3.

=over

=cut

package StreamRing::Mirror;

use strict;
use warnings;

use JSON::PP;

my $json = JSON::PP->new->canonical;

=item new(%options)

  keyless  names of the tables that have no key
  partial  the mirror may lack rows, or have stale ones, until a backfill ends

Unless it is partial, every old row must be the one that the mirror has.  If
rows have a column C<version>, it must never fall.

=cut

sub new
{
	my ($class, %options) = @_;
	return bless {
		keyless => { map { $_ => 1 } @{ $options{keyless} // [] } },
		partial => $options{partial},
		tables  => {},
		faults  => [],
	}, $class;
}

sub _text
{
	my ($row) = @_;
	return join ',', map { "$_=" . ($row->{$_} // 'null') } sort keys %{$row};
}

sub _fault
{
	my ($self, $what, $event) = @_;
	push @{ $self->{faults} }, "$what: " . $json->encode($event);
	return;
}

sub _change_keyless
{
	my ($self, $rows, $event) = @_;

	if ($event->{old})
	{
		my $old = _text($event->{old});
		my ($place) = grep { _text($rows->{$_}) eq $old } keys %{$rows};
		defined $place ? delete $rows->{$place} : $self->_fault('no such row', $event);
	}
	$rows->{ ++$self->{serial} } = $event->{new} if $event->{new};
	return;
}

sub _change_keyed
{
	my ($self, $rows, $event) = @_;
	my ($old, $new) = @{$event}{qw(old new)};
	my $id = 0 + ($new // $old)->{id};
	my $row = $rows->{$id};

	if (!$self->{partial})
	{
		$self->_fault('the key is taken', $event) if $row && !$old;
		$self->_fault('not the old row', $event) if $old && (!$row || _text({ %{$row}, %{$old} }) ne _text($row));
	}
	my $version = ($new // $old)->{version};
	if (defined $version)
	{
		$self->_fault('an older row follows a newer', $event)
		  if $version < ($self->{versions}{$id} // 0) + ($event->{op} eq 'READ' && $self->{deleted}{$id} ? 1 : 0);
		$self->{versions}{$id} = $version;
		$self->{deleted}{$id} = !$new;
	}

	delete $self->{unheard}{ $event->{table} }{$id};
	if (!$new) { delete $rows->{$id} }
	else       { $rows->{$id} = $event->{op} eq 'UPDATE' ? { %{ $row // {} }, %{$new} } : $new }
	return;
}

sub _truncate
{
	my ($self, $rows, $event) = @_;
	my $low = $event->{partition} && $event->{partition}{table} =~ /_low$/;

	delete @{$rows}{ grep { !$event->{partition} || !($low xor $rows->{$_}{id} < 3) } keys %{$rows} };
	return;
}

sub _alter
{
	my ($self, $rows, $event) = @_;
	my %old_name = reverse %{ $event->{renamed_columns} // {} };
	my @names = map { $_->{name} } @{ $event->{columns} };

	for my $row (values %{$rows})
	{
		%{$row} = map { $_ => $row->{ $old_name{$_} // $_ } } @names;
	}
	$self->{stale} = 1 if $event->{rows_changed};
	return;
}

sub _begin_backfill
{
	my ($self, $rows, $event) = @_;
	$self->{unheard}{ $event->{table} } = { map { $_ => 1 } keys %{$rows} };
	$self->{stale} = 0;
	return;
}

sub _end_backfill
{
	my ($self, $rows, $event) = @_;
	delete @{$rows}{ keys %{ delete $self->{unheard}{ $event->{table} } } };
	return;
}

my %handlers = (
	TRUNCATE       => \&_truncate,
	ALTER          => \&_alter,
	BACKFILL_START => \&_begin_backfill,
	BACKFILL_END   => \&_end_backfill);

=item $mirror->apply($payload)

=cut

sub apply
{
	my ($self, $payload) = @_;
	my $event = $json->decode($payload);
	my $rows = $self->{tables}{ $event->{table} } //= {};
	my $handler = $handlers{ $event->{op} }
	  // ($self->{keyless}{ $event->{table} } ? \&_change_keyless : \&_change_keyed);

	$self->{last_read} = $event->{new}{id} if $event->{op} eq 'READ';
	$self->$handler($rows, $event);
	return;
}

=item $mirror->is_stale, $mirror->last_read

Whether rows have changed without events since the last backfill began, and the
C<id> of the latest row from a backfill.

=cut

sub is_stale
{
	my ($self) = @_;
	return $self->{stale};
}

sub last_read
{
	my ($self) = @_;
	return $self->{last_read} // 0;
}

=item $mirror->difference($session, @tables)

What is wrong with the mirror, or with the events so far, or an empty string.

=cut

sub difference
{
	my ($self, $session, @tables) = @_;
	my @faults = @{ $self->{faults} };

	for my $table (@tables)
	{
		my %balance;
		$balance{ _text($json->decode($_)) }++ for split /\n/, $session->query("SELECT to_json(t) FROM $table t");
		$balance{ _text($_) }-- for values %{ $self->{tables}{$table} };
		push @faults, map { "$table " . ($balance{$_} > 0 ? 'lacks' : 'has a stray') . " $_" }
		  grep { $balance{$_} } sort keys %balance;
	}
	return join "\n", grep { defined } @faults[ 0 .. 9 ];
}

=back

=cut

1;
