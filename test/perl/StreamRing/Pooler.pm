
=pod

=head1 NAME

StreamRing::Pooler - PgBouncer in transaction mode, before a node

=head1 DESCRIPTION

It has the node's port, in a socket directory of its own, and ends with its object.

=over

=cut

package StreamRing::Pooler;

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Time::HiRes qw(usleep);

sub new
{
	my ($class, $node) = @_;
	my $self = bless { node => $node, host => PostgreSQL::Test::Utils::tempdir_short() }, $class;
	my ($host, $port, $user) = ($node->host, $node->port, $node->safe_psql('postgres', 'SELECT current_user'));

	append_to_file("$self->{host}/users", qq{"$user" ""\n});
	append_to_file(
		"$self->{host}/pgbouncer.ini", qq{
[databases]
* = host=$host port=$port
[pgbouncer]
unix_socket_dir = $self->{host}
listen_port = $port
auth_type = trust
auth_file = $self->{host}/users
pool_mode = transaction
default_pool_size = 30
server_login_retry = 0.1
});
	$self->restart;
	return $self;
}

=item $pooler->host, $pooler->port

=cut

sub host
{
	my ($self) = @_;
	return $self->{host};
}

sub port
{
	my ($self) = @_;
	return $self->{node}->port;
}

=item $pooler->restart

Kills it, and starts it again.

=cut

sub restart
{
	my ($self) = @_;

	kill_harness(delete $self->{process});
	$self->{process} = IPC::Run::start([ 'pgbouncer', "$self->{host}/pgbouncer.ini" ], \undef);
	for (1 .. 50 * $PostgreSQL::Test::Utils::timeout_default)
	{
		last if IPC::Run::run([ $self->{node}->installed_command('pg_isready'), '-q', '-h', $self->host, '-p', $self->port ]);
		usleep 20_000;
	}
	return;
}

sub DESTROY
{
	my ($self) = @_;
	return kill_harness(delete $self->{process});
}

=back

=cut

1;
