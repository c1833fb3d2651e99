
=pod

=head1 NAME

StreamRing::Mirror - a copy of some tables, built from captured events alone

=head1 SYNOPSIS

  my $mirror = StreamRing::Mirror->new(keyless => ['log']);
  $mirror->apply($_) for split /\n/, $session->query("SELECT payload FROM ...");
  is($mirror->difference($session, 'orders'), '');

=head1 DESCRIPTION

A row is known by the number in its column C<id>, and not by its event's key.
An event about some rows picks them out by its C<bounds>, or by its C<condition>,
which may test only C<id>.  A hand-made trigger gives neither: a partition whose
name ends in C<_low> then has the rows with C<id> under 3.

Events may come in any order that a shared consumer allows, if each is given with
its C<seq>.  An event about a whole table that is out of its place is a fault.

=over

=cut

package StreamRing::Mirror;

use strict;
use warnings;

use JSON::PP;
use List::Util qw(all any max);

my $json = JSON::PP->new->canonical;

=item new(%options)

  keyless  names of the tables that have no key
  partial  the mirror may lack rows, or have stale ones, until a backfill ends
  sql      a function that runs a query, to go by conditions instead of bounds

Unless it is partial, every old row must be the one that the mirror has.  If
rows have a column C<version>, it must never fall.

=cut

sub new
{
	my ($class, %options) = @_;
	return bless {
		keyless => { map { $_ => 1 } @{ $options{keyless} // [] } },
		partial => $options{partial},
		sql     => $options{sql},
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

	$self->{written}{ $event->{table} }{$id} = $event->{seq};
	if (!$new) { delete $rows->{$id} }
	else       { $rows->{$id} = $event->{op} eq 'UPDATE' ? { %{ $row // {} }, %{$new} } : $new }
	return;
}

# Compares a row with an end of a range, which may leave out its last columns.
sub _compare
{
	my ($row, $columns, $end) = @_;
	my ($order) = grep { $_ } map { $row->{$_} <=> $end->{$_} } grep { exists $end->{$_} } @{$columns};
	return $order // 0;
}

sub _is_within
{
	my ($row, $columns, $bound) = @_;

	return !any { _is_within($row, $columns, $_) } @{ $bound->{except} } if $bound->{except};
	return any { !_compare($row, $columns, $_) } @{ $bound->{in} } if $bound->{in};
	return (_compare($row, $columns, $bound->{from}) || ($bound->{from_inclusive} ? 1 : -1)) > 0
	  && (_compare($row, $columns, $bound->{to}) || ($bound->{to_inclusive} ? -1 : 1)) < 0;
}

# The places of the rows that an event is about.
sub _concerned
{
	my ($self, $rows, $event) = @_;
	my @places = keys %{$rows};

	if (defined $event->{condition} && $self->{sql})
	{
		my $ids = join ',', map { $rows->{$_}{id} } @places;
		my %met = map { $_ => 1 } split /\n/,
		  $self->{sql}->("SELECT id FROM unnest('{$ids}'::int[]) id WHERE $event->{condition}");
		return grep { $met{ $rows->{$_}{id} } } @places;
	}
	if (defined $event->{condition})
	{
		$self->_fault('no bounds', $event) unless $event->{bounds};
		return grep {
			my $row = $rows->{$_};
			all { _is_within($row, $_->{columns}, $_) } @{ $event->{bounds} // [] }
		} @places;
	}
	return @places unless $event->{partition};
	my $low = $event->{partition}{table} =~ /_low$/;
	return grep { !($low xor $rows->{$_}{id} < 3) } @places;
}

sub _truncate
{
	my ($self, $rows, $event) = @_;
	delete @{$rows}{ $self->_concerned($rows, $event) };
	return;
}

sub _alter
{
	my ($self, $rows, $event) = @_;
	my %old_name = reverse %{ $event->{renamed_columns} // {} };
	my @names = map { $_->{name} } @{ $event->{columns} };

	for my $row ($event->{shard} ? @{$rows}{ $self->_concerned($rows, $event) } : values %{$rows})
	{
		%{$row} = map { $_ => $row->{ $old_name{$_} // $_ } } @names;
	}
	$self->{altered}{ $event->{table} } = { seq => $event->{seq}, names => \@names };
	$self->{stale} = 1 if $event->{rows_changed};
	return;
}

sub _begin_backfill
{
	my ($self, $rows, $event) = @_;
	push @{ $self->{starts}{ $event->{table} }{ $event->{shard} // '' } }, $event->{seq};
	$self->{stale} = 0;
	return;
}

# Later events may have come already, even the start of another backfill.
sub _end_backfill
{
	my ($self, $rows, $event) = @_;
	my $start = max grep { $_ < $event->{seq} } @{ $self->{starts}{ $event->{table} }{ $event->{shard} // '' } };
	my $written = $self->{written}{ $event->{table} };

	return $self->_fault('no start mark', $event) unless defined $start;
	delete @{$rows}{ grep { $written->{$_} < $start } $self->_concerned($rows, $event) };
	return;
}

my %handlers = (
	TRUNCATE       => \&_truncate,
	ALTER          => \&_alter,
	BACKFILL_START => \&_begin_backfill,
	BACKFILL_END   => \&_end_backfill);

sub _check_order
{
	my ($self, $event) = @_;
	my ($op, $seq) = @{$event}{qw(op seq)};
	my $order = $self->{order}{ $event->{table} } //= { highest => 0, whole => 0, complete => 0 };
	my $passes_keys = $op eq 'BACKFILL_START' || $event->{only_adds_columns};

	$self->_fault('overtaken by an event that must wait for it', $event) if $seq < $order->{complete};
	$self->_fault('overtaken by an event that it must hold back', $event)
	  if $handlers{$op} && $op ne 'BACKFILL_END' && $seq < $order->{highest};

	$self->{late}++ if $seq < $order->{whole};
	$order->{highest} = max($order->{highest}, $seq);
	$order->{whole} = max($order->{whole}, $seq) if $handlers{$op};
	$order->{complete} = $seq if $handlers{$op} && !$passes_keys;
	return;
}

=item $mirror->apply($payload, $seq)

Without C<$seq>, events must come in the stream's order.

=cut

sub apply
{
	my ($self, $payload, $seq) = @_;
	my $event = { %{ $json->decode($payload) }, seq => $seq // ++$self->{applied} };
	my $rows = $self->{tables}{ $event->{table} } //= {};
	my $handler = $handlers{ $event->{op} }
	  // ($self->{keyless}{ $event->{table} } ? \&_change_keyless : \&_change_keyed);

	$self->{last_read} = $event->{new}{id} if $event->{op} eq 'READ';
	$self->_check_order($event);

	# A held row may be from before some columns were added.  An UPDATE leaves them as they are.
	my $altered = $self->{altered}{ $event->{table} };
	$event->{new} = { (map { $_ => undef } @{ $altered->{names} }), %{ $event->{new} } }
	  if $altered && $event->{seq} < $altered->{seq} && $event->{op} =~ /^(?:INSERT|READ)$/;
	$self->$handler($rows, $event);
	return;
}

=item $mirror->forget($table, @ids)

Removes those rows, or else all that it has of the table.

=cut

sub forget
{
	my ($self, $table, @ids) = @_;
	my $rows = $self->{tables}{$table} //= {};
	delete @{$rows}{ @ids ? @ids : keys %{$rows} };
	return;
}

=item $mirror->late_events

How many events came after a later one about their whole table.

=cut

sub late_events
{
	my ($self) = @_;
	return $self->{late} // 0;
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
