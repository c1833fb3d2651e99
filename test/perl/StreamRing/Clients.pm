
=pod

=head1 NAME

StreamRing::Clients - scripts that run at once, and carry on after errors

=head1 SYNOPSIS

  my $clients = StreamRing::Clients->new;
  $clients->start($node, "publisher$_", $script) for 1 .. 4;
  $clients->finish;
  is_deeply([ $clients->errors_except('SR003') ], []);

=head1 DESCRIPTION

Each client is a psql, whose C<application_name> is the client's name.  Unlike
pgbench's clients, it outlives an error, and what it printed outlives a crash.

=over

=cut

package StreamRing::Clients;

use strict;
use warnings;

use Carp;
use File::Temp;
use POSIX qw(WNOHANG _exit);
use PostgreSQL::Test::Utils;
use Time::HiRes qw(sleep);

sub new
{
	my ($class) = @_;
	my $directory = File::Temp->newdir(DIR => $PostgreSQL::Test::Utils::tmp_check);
	return bless { directory => $directory, names => [], pids => {} }, $class;
}

=item $clients->start($node, $name, $script)

=cut

sub start
{
	my ($self, $node, $name, $script) = @_;
	my $path = "$self->{directory}/$name";
	append_to_file("$path.sql", $script);

	my $pid = fork // croak "could not fork: $!";
	if ($pid == 0)
	{
		open STDOUT, '>', "$path.out" or _exit(1);
		open STDERR, '>', "$path.err" or _exit(1);
		exec(
			$node->installed_command('psql'),
			qw(-XAtq -v VERBOSITY=verbose),
			'-d', $node->connstr('postgres') . " application_name=$name",
			'-f', "$path.sql") or _exit(1);
	}
	push @{ $self->{names} }, $name;
	$self->{pids}{$name} = $pid;
	return;
}

=item $clients->finish(@names)

Waits until these clients, by default all, have ended or lost their connections.

=cut

sub finish
{
	my ($self, @names) = @_;
	my $deadline = time + $PostgreSQL::Test::Utils::timeout_default;
	for my $name (@names ? @names : keys %{ $self->{pids} })
	{
		while (waitpid($self->{pids}{$name}, WNOHANG) == 0)
		{
			croak "stuck: client $name never finished" if time > $deadline;
			sleep 0.005;
		}
		delete $self->{pids}{$name};
	}
	return;
}

=item $clients->output

The lines that the clients printed, without empty ones.

=cut

sub output
{
	my ($self) = @_;
	return grep { length } $self->_lines('out');
}

=item $clients->errors

The errors that the server sent, each as C<SQLSTATE: message>.

=cut

sub errors
{
	my ($self) = @_;
	return map { /(?:ERROR|FATAL|PANIC):  (\w{5}: .*)/ } $self->_lines('err');
}

=item $clients->errors_except(@prefixes)

=cut

sub errors_except
{
	my ($self, @prefixes) = @_;
	return grep {
		my $error = $_;
		!grep { index($error, $_) == 0 } @prefixes
	} $self->errors;
}

sub _lines
{
	my ($self, $suffix) = @_;
	return map { split /\n/, slurp_file("$self->{directory}/$_.$suffix") } @{ $self->{names} };
}

=back

=cut

1;
