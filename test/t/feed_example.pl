# The Server-Sent Events server in docs/examples, with 500 clients.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my $node = new_node('main');
$node->safe_psql('postgres', StreamRing::Manual->new('docs/recipes.md')->sql('browser_setup'));
local @ENV{qw(PGHOST PGPORT PGUSER PGDATABASE)} = ($node->host, $node->port, $node->safe_psql('postgres', 'SELECT current_user'), 'postgres');

my ($announced, $complaints) = ('', '');
my $server = IPC::Run::start([qw(env PORT=0 HEARTBEAT_MS=500 PGAPPNAME=feed node docs/examples/feed.js)], \undef, \$announced, \$complaints);
$server->pump while $announced !~ /\n/ && $server->pumpable;
my ($port) = $announced =~ /port (\d+)/ or BAIL_OUT("the server did not start: $complaints");

ok(IPC::Run::run([ 'node', 'test/drivers/feed_clients.js', $port ], \undef, \my $checks, \my $errors), 'the clients run to the end');
diag $errors if $errors;
for my $line (split /\n/, $checks)
{
	my ($name, $got, $expected) = split /\t/, $line;
	is($got, $expected, $name);
}

$server->pump_nb;
$server->kill_kill;
is($complaints, '', 'the server met no error');

done_testing();
