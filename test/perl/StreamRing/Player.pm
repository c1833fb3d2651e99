
=pod

=head1 NAME

StreamRing::Player - a process that uses one of the client libraries

=head1 SYNOPSIS

  for my $library (StreamRing::Player::libraries())
  {
      my $worker = StreamRing::Player->new($library, 'worker', nodes => [[$node]], handlers => [...]);
      $worker->await(end => 100);
      is($worker->stop, 0);
  }

=head1 DESCRIPTION

test/clients/play.js and play.py take the same options, and print the same lines
of JSON, so a scenario is written once.  A player ends with its object.

=over

=cut

package StreamRing::Player;

use strict;
use warnings;

use Carp;
use IPC::Run;
use JSON::PP;
use PostgreSQL::Test::Utils;
use Scalar::Util qw(weaken);
use StreamRing::Test;
use Time::HiRes qw(time usleep);

# Debian's modules belong to Debian's Python, which need not be first in PATH.
my %commands = (
	node    => [qw(node test/clients/play.js)],
	python  => [qw(/usr/bin/python3 test/clients/play.py blocking)],
	asyncio => [qw(/usr/bin/python3 test/clients/play.py asyncio)],
	proxy   => [qw(node test/clients/proxy.js)]);
my $directory;
my @players;

# By the time that Perl destroys a global, its process may be out of reach.
END { $_->DESTROY for grep { defined } @players }

=item libraries()

=cut

sub libraries
{
	return split q{ }, $ENV{LIBRARIES} // 'node python asyncio';
}

=item new($library, $role, %options)

C<nodes> has a list of servers for each node: anything with a C<host> and a
C<port>.  The library C<proxy> is such a server too.

=cut

sub new
{
	my ($class, $library, $role, %options) = @_;
	my $user = getpwuid $>;

	$directory //= PostgreSQL::Test::Utils::tempdir_short();
	my $self = bless { path => "$directory/" . @players, lines => [], read => 0 }, $class;
	push @players, $self;
	weaken $players[-1];
	$options{nodes} = [ map { [ map { +{ host => $_->host, port => 0 + $_->port } } @{$_} ] } @{ $options{nodes} } ];
	$self->{port} = $options{nodes}[0][0]{port};
	mkdir $self->host or croak "mkdir: $!";
	$self->{process} = IPC::Run::start(
		[ @{ $commands{$library} }, $role, encode_json({ user => $user, dbname => 'postgres', directory => $self->host, %options }) ],
		\undef, '>', "$self->{path}.out", '2>', "$self->{path}.err");
	$self->await(ready => 1);
	return $self;
}

sub host
{
	my ($self) = @_;
	return "$self->{path}.d";
}

sub port
{
	my ($self) = @_;
	return $self->{port};
}

=item $player->lines(@kinds)

What it has printed so far, of those kinds or of all, as hashes.

=cut

sub lines
{
	my ($self, @kinds) = @_;
	my %wanted = map { $_ => 1 } @kinds;
	my $news = slurp_file("$self->{path}.out", $self->{read}) =~ s/[^\n]*\z//r;

	$self->{read} += length $news;
	push @{ $self->{lines} }, map { decode_json($_) } split /\n/, $news;
	return grep { !@kinds || $wanted{ $_->{kind} } } @{ $self->{lines} };
}

=item $player->await($kind, $count), $player->await($test)

Returns once it has printed so many lines of the kind, or the function gives true.

=cut

sub await
{
	my ($self, $kind, $count) = @_;
	my $deadline = time + $PostgreSQL::Test::Utils::timeout_default;

	until (ref $kind ? $kind->() : $self->lines($kind) >= $count)
	{
		my @last = grep { defined } (reverse $self->lines)[ 0 .. 5 ];
		$self->{process}->reap_nb;
		croak join "\n", 'the player did not get there', slurp_file("$self->{path}.err"), map { encode_json($_) } reverse @last
		  if time > $deadline || !$self->{process}->pumpable;
		usleep 20_000;
	}
	return;
}

=item $player->signal($name), $player->stop

C<stop> sends SIGTERM, and returns the exit status followed by any error output.

=cut

sub signal
{
	my ($self, $name) = @_;
	return $self->{process}->signal($name);
}

sub stop
{
	my ($self) = @_;
	$self->signal('TERM');
	return $self->finish;
}

sub finish
{
	my ($self) = @_;
	my $process = delete $self->{process};
	$process->finish;
	return ($process->full_result(0) // 0) . slurp_file("$self->{path}.err");
}

sub DESTROY
{
	my ($self) = @_;
	return kill_harness(delete $self->{process});
}

=back

=cut

1;
