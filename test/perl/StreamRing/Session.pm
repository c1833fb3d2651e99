
=pod

=head1 NAME

StreamRing::Session - a connection that stays open between statements

=head1 SYNOPSIS

  my $reader = session($node);
  $reader->start("SELECT stream_ring.wait('orders', 0)");
  $reader->await_blocked;
  $node->safe_psql('postgres', "SELECT stream_ring.publish('orders', '{}')");
  is($reader->result, 't');

=head1 DESCRIPTION

PostgreSQL's own background psql differs between versions, and cannot leave a
statement running.  An error ends neither this session nor the test, unless a
method says that it dies.  Output is unaligned, with no headers.

=over

=cut

package StreamRing::Session;

use strict;
use warnings;

use Carp;
use IO::Select;
use IPC::Open3;
use PostgreSQL::Test::Utils;
use Symbol qw(gensym);

sub new
{
	my ($class, $node, %options) = @_;
	my $self = bless { node => $node, unsent => '' }, $class;
	my %pipes = map { $_ => gensym } qw(in out err);

	$self->{psql} = open3(
		@pipes{qw(in out err)}, $node->installed_command('psql'),
		'-XAtq', '-d', $node->connstr($options{dbname} // 'postgres'),
		defined $options{user} ? ('-U', $options{user}) : ());
	$pipes{in}->blocking(0);
	$self->{pipes} = \%pipes;
	$self->{pid} = $self->query('SELECT pg_backend_pid()');
	return $self;
}

=item $session->query($sql)

Runs the statements and returns their output.  Dies if any fails.

=cut

sub query
{
	my ($self, $sql) = @_;
	$self->start($sql);
	return $self->result;
}

=item $session->sqlstate($sql)

Runs the statements and returns the SQLSTATE of the last that failed: 00000 if
none did, and 08006 if the connection was lost.

=cut

sub sqlstate
{
	my ($self, $sql) = @_;
	$self->start($sql);
	return $self->finish;
}

=item $session->start($sql)

Sends the statements and returns at once.  Follow it with C<result> or
C<finish>.

=cut

sub start
{
	my ($self, $sql) = @_;
	croak 'the session is still running a statement' if defined $self->{sql};

	@{$self}{qw(sql out err)} = ($sql, '', '');
	$self->{unsent} = "\\set LAST_ERROR_SQLSTATE 00000\n$sql\n;\n"
	  . "\\echo <done> :LAST_ERROR_SQLSTATE\n\\warn <done>\n";
	utf8::encode($self->{unsent}) if utf8::is_utf8($self->{unsent});
	$self->_pump_until(sub { $self->{unsent} eq '' });
	return;
}

=item $session->finish

Waits for what C<start> sent, and returns what C<sqlstate> would.

=cut

sub finish
{
	my ($self) = @_;
	$self->_pump_until(sub { $self->_answered });
	delete $self->{sql};

	# An error that did not come from the server has no SQLSTATE.
	my $sqlstate = $self->{out} =~ s/<done> (\w*)\n\z// && $1 || '08006';
	$self->{err} =~ s/<done>\n\z//;
	chomp($self->{out}, $self->{err});
	return $sqlstate;
}

=item $session->result

Waits for what C<start> sent, and returns what C<query> would.

=cut

sub result
{
	my ($self) = @_;
	my $sql = $self->{sql};
	croak "$self->{err}\nwhile running: $sql" if $self->finish ne '00000';
	return $self->{out};
}

=item $session->is_running

Whether what C<start> sent has yet to finish.

=cut

sub is_running
{
	my ($self) = @_;
	return 0 unless defined $self->{sql};
	1 while $self->_connected && $self->_pump(0);
	return $self->_connected && !$self->_answered;
}

=item $session->await_blocked($wait_event_type)

Returns once the backend sleeps in the middle of a statement.  The wait's type
in pg_stat_activity, such as C<Lock>, is optional.

=cut

sub await_blocked
{
	my ($self, $type) = @_;
	my $test = defined $type ? "= '$type'" : "NOT IN ('Client', 'IO', 'LWLock')";
	$self->{node}->poll_query_until('postgres',
		"SELECT wait_event_type $test FROM pg_stat_activity WHERE pid = $self->{pid}"
	) or croak "the session never blocked in: $self->{sql}";
	return;
}

=item $session->pid, $session->stdout, $session->stderr

The backend's process id, and the output and messages of the latest statements.

=cut

sub pid    { my ($self) = @_; return $self->{pid}; }
sub stdout { my ($self) = @_; return $self->{out}; }
sub stderr { my ($self) = @_; return $self->{err}; }

=item $session->quit

Disconnects.  This is safe after the server has gone.

=cut

sub quit
{
	my ($self) = @_;
	my $psql = delete $self->{psql} or return;
	$self->{pipes} = {};
	kill 'TERM', $psql if defined $self->{sql};
	waitpid $psql, 0;
	return;
}

sub DESTROY
{
	my ($self) = @_;

	# Reaping psql must not change the test's exit status.
	local $? = 0;
	$self->quit;
	return;
}

sub _answered
{
	my ($self) = @_;
	return substr($self->{out}, -13) =~ /<done> \w*\n\z/
	  && $self->{err} =~ /<done>\n\z/;
}

# psql exits, and so closes its pipes, when it loses its connection.
sub _connected
{
	my ($self) = @_;
	return defined($self->{pipes}{out} // $self->{pipes}{err});
}

sub _pump_until
{
	my ($self, $condition) = @_;
	my $deadline = time + $PostgreSQL::Test::Utils::timeout_default;
	while ($self->_connected && !$condition->())
	{
		croak "timed out in: $self->{sql}" if time > $deadline;
		$self->_pump(1);
	}
	return;
}

# Moves what is ready through the pipes, and returns whether anything was.
sub _pump
{
	my ($self, $seconds) = @_;
	my $pipes = $self->{pipes};
	my @outputs = grep { $pipes->{$_} } qw(out err);
	my ($readable, $writable) = IO::Select->select(
		IO::Select->new(@{$pipes}{@outputs}),
		IO::Select->new($self->{unsent} eq '' ? () : $pipes->{in}),
		undef, $seconds) or return 0;

	if (@{$writable})
	{
		my $sent = syswrite $pipes->{in}, $self->{unsent};
		substr $self->{unsent}, 0, $sent // length $self->{unsent}, '';
	}
	for my $name (@outputs)
	{
		next unless grep { $_ == $pipes->{$name} } @{$readable};
		sysread $pipes->{$name}, $self->{$name}, 65_536, length $self->{$name}
		  or delete $pipes->{$name};
	}
	return 1;
}

=back

=cut

1;
