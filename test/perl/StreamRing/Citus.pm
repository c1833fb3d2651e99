
=pod

=head1 NAME

StreamRing::Citus - a coordinator and its workers

=head1 DESCRIPTION

A test that uses this is skipped where the server lacks Citus.

=over

=cut

package StreamRing::Citus;

use strict;
use warnings;

use Exporter 'import';
use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

## no critic (ProhibitAutomaticExportation)
our @EXPORT = qw(citus_node citus_cluster add_worker);
## use critic

=item citus_node($name)

Starts a node that has Citus, and not yet the extension.

=cut

sub citus_node
{
	my ($name) = @_;
	my $node = new_node(
		$name,
		extension        => 0,
		allows_streaming => 'logical',
		conf             => [
			"shared_preload_libraries = 'citus, stream_ring'", "search_path = 'public, stream_ring'",
			'max_prepared_transactions = 100', 'max_worker_processes = 16',
			'citus.local_hostname = ' . "'$PostgreSQL::Test::Cluster::test_pghost'", "citus.node_conninfo = 'sslmode=prefer'",
			'citus.shard_count = 4', 'citus.recover_2pc_interval = -1',
			'citus.defer_shard_delete_interval = -1', 'wal_retrieve_retry_interval = 100ms',
			'client_min_messages = warning', 'stream_ring.sample_seconds = 1'
		]);

	$node->safe_psql('postgres', 'CREATE EXTENSION citus');
	return $node;
}

=item add_worker($coordinator, $worker)

=cut

sub add_worker
{
	my ($coordinator, $worker) = @_;
	return $coordinator->safe_psql('postgres', sprintf "SELECT citus_add_node('%s', %d)", $worker->host, $worker->port);
}

=item citus_cluster()

Returns a coordinator and two workers, with the extension.

=cut

sub citus_cluster
{
	my ($libraries) = run_command([ 'pg_config', '--pkglibdir' ]);
	plan skip_all => 'Citus is not installed for this server' unless -e "$libraries/citus.so";

	my ($coordinator, @workers) = map { citus_node($_) } qw(coordinator first second);
	$coordinator->safe_psql('postgres', sprintf "SELECT citus_set_coordinator_host('%s', %d)", $coordinator->host, $coordinator->port);
	add_worker($coordinator, $_) for @workers;
	$coordinator->safe_psql('postgres', 'CREATE EXTENSION stream_ring');
	return $coordinator, @workers;
}

=back

=cut

1;
