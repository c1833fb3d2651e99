
=pod

=head1 NAME

StreamRing::Test - what the TAP tests share

=head1 SYNOPSIS

  use StreamRing::Test;
  use Test::More;

  my $node = new_node('main', conf => 'stream_ring.max_memory = 16MB');
  $node->safe_psql('postgres', "SELECT stream_ring.create_stream('orders')");
  crash_and_restart($node);
  is(sqlstate($node, "SELECT stream_ring.read('orders', 99)"), 'SR002');
  done_testing();

=head1 DESCRIPTION

Nodes are ordinary PostgreSQL::Test::Cluster objects.  Tests run in the root of
the source tree, which they may read but not write.

=over

=cut

package StreamRing::Test;

use strict;
use warnings;

use Carp;
use Cwd qw(getcwd);
use Exporter 'import';
use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use StreamRing::Session;
use Test::More;

## no critic (ProhibitAutomaticExportation)
our @EXPORT = qw(kill_harness new_node new_standby session sqlstate crash_and_restart
  kill_and_recover seed is_long_run upgrade_install released_install use_install
  has_codecs codec pg_upgrade_ok);
## use critic

# Dying runs the END block that stops the nodes; a bare signal would not.
use sigtrap qw(die INT TERM);

=item has_codecs(), codec($name)

Whether the server was built with LZ4 and Zstandard; and the name if so, or else
C<none>.  conda-forge's PostgreSQL 16 has neither.

=cut

sub has_codecs
{
	my ($options) = run_command([ 'pg_config', '--configure' ]);
	return $options =~ /--with-lz4/ && $options =~ /--with-zstd/;
}

sub codec
{
	my ($name) = @_;
	return has_codecs() ? $name : 'none';
}

=item new_node($name, %options)

Starts a node with the library preloaded and the extension created in the
database C<postgres>.  It is in UTF8 with the C locale, and has checksums on.

  conf          more lines for postgresql.conf: a string or a list of them
  checksums     0 turns them off
  extension     0 leaves the extension uncreated
  start         0 leaves the node stopped, and so the extension uncreated
  install_path  another installation, such as upgrade_install()

Other options (C<allows_streaming>, C<has_archiving>, and C<extra> for initdb's
arguments) go to the node's C<init>.

=cut

sub new_node
{
	my ($name, %options) = @_;
	my %own = (checksums => 1, extension => 1, start => 1);
	$own{$_} = delete $options{$_}
	  for grep { exists $options{$_} } qw(conf checksums extension start install_path);

	my $node = PostgreSQL::Test::Cluster->new($name, install_path => $own{install_path});
	my @checksums =
		$own{checksums}           ? '--data-checksums'
	  : $node->pg_version >= 18 ? '--no-data-checksums'
	  :                           ();
	$node->init(%options,
		extra => [ '--encoding=UTF8', '--locale=C', @checksums, @{ $options{extra} // [] } ]);

	# init() leaves a streaming node too small for concurrent tests, and logs
	# every statement of every load.
	_configure(
		$node,
		[
			"shared_preload_libraries = 'stream_ring'",
			'shared_buffers = 32MB',
			'max_connections = 100',
			'log_statement = ddl',
			'restart_after_crash = on',
		]);
	_configure($node, $own{conf});
	return $node unless $own{start};

	$node->start;
	$node->safe_psql('postgres', 'CREATE EXTENSION stream_ring') if $own{extension};
	return $node;
}

=item new_standby($primary, $name, conf => ...)

Starts a streaming standby from a new base backup.  The primary needs
C<allows_streaming>.

=cut

sub new_standby
{
	my ($primary, $name, %options) = @_;
	my $standby = PostgreSQL::Test::Cluster->new($name, install_path => $primary->install_path);
	$primary->backup($name);
	$standby->init_from_backup($primary, $name, has_streaming => 1);
	_configure($standby, $options{conf});
	$standby->start;
	return $standby;
}

=item session($node, dbname => ..., user => ...)

Opens a StreamRing::Session.

=cut

sub session
{
	my ($node, %options) = @_;
	return StreamRing::Session->new($node, %options);
}

=item sqlstate($node, $sql, dbname => ..., user => ...)

Runs the statements on a new connection, and returns the SQLSTATE of the last
that failed, or 00000.

=cut

sub sqlstate
{
	my ($node, $sql, %options) = @_;
	return session($node, %options)->sqlstate($sql);
}

=item crash_and_restart($node)

Stops the node with no checkpoint, and starts it again through recovery.

=cut

sub crash_and_restart
{
	my ($node) = @_;
	$node->stop('immediate');
	$node->start;
	return;
}

=item kill_and_recover($node, $pid)

Sends SIGKILL to one of the node's backends, by default a new idle one, and
waits until the postmaster has reset shared memory and recovered.

=cut

sub kill_and_recover
{
	my ($node, $pid) = @_;
	my $victim = defined $pid ? undef : session($node);
	my $offset = -s $node->logfile;

	kill 'KILL', $pid // $victim->pid or croak "could not kill the backend: $!";
	$node->wait_for_log(qr/reinitializing.*ready to accept/s, $offset);
	return;
}

=item kill_harness($harness)

Sends SIGKILL to what IPC::Run has started, if anything.  It is safe in a destructor.

=cut

sub kill_harness
{
	my ($harness) = @_;
	return unless $harness;
	local $? = 0;
	$harness->signal('KILL');
	$harness->finish if ${^GLOBAL_PHASE} ne 'DESTRUCT';
	return;
}

=item seed()

Seeds C<rand> from the environment's SEED, by default 1, and prints and returns
the seed.

=cut

sub seed
{
	my $seed = $ENV{SEED} // 1;
	srand $seed;
	note "SEED=$seed";
	return $seed;
}

=item is_long_run()

True under C<make torture>.

=cut

sub is_long_run
{
	return ($ENV{STREAM_RING_TORTURE} // '') eq 'long';
}

=item upgrade_install()

The C<install_path> to run pg_upgrade towards, with the extension installed: a
newer version if the run has one, and otherwise the version under test.

=cut

sub upgrade_install
{
	return $ENV{STREAM_RING_UPGRADE_INSTALL};
}

=item pg_upgrade_ok($old, $new, $test_name, @options)

Tests that pg_upgrade succeeds between two stopped nodes.

=cut

sub pg_upgrade_ok
{
	my ($old, $new, $test_name, @options) = @_;
	my $before = getcwd();

	# pg_upgrade writes to its working directory.
	chdir $new->basedir or croak "could not change directory: $!";
	$new->command_ok(
		[
			'pg_upgrade', '--no-sync',
			'--old-datadir' => $old->data_dir,
			'--new-datadir' => $new->data_dir,
			'--old-bindir'  => $old->config_data('--bindir'),
			'--new-bindir'  => $new->config_data('--bindir'),
			'--socketdir'   => $new->host,
			'--old-port'    => $old->port,
			'--new-port'    => $new->port,
			@options
		],
		$test_name);
	chdir $before or croak "could not return to $before: $!";
	return;
}

=item released_install('1.0.0')

The C<install_path> of an earlier release, or nothing if git's history is not
here.

=cut

sub released_install
{
	my ($release) = @_;
	return $ENV{ 'STREAM_RING_RELEASE_' . $release =~ tr/./_/r };
}

=item use_install($node, $install_path)

Moves a stopped node to another installation: with C<undef>, the one under test.

=cut

sub use_install
{
	my ($node, $install_path) = @_;
	$node->{_install_path} = $install_path;
	return;
}

sub _configure
{
	my ($node, $conf) = @_;
	return unless defined $conf;
	$node->append_conf('postgresql.conf', ref $conf ? join("\n", @{$conf}) : $conf);
	return;
}

=back

=cut

1;
