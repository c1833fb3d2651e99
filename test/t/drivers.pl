# psycopg 3, asyncpg, node-postgres and JDBC: the calls in test/drivers with each
# driver's own types, and the Java worker in docs/examples.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

# JDBC has no Unix sockets.
my $node = new_node('main', conf => [ "listen_addresses = '127.0.0.1'", 'max_prepared_transactions = 2' ]);
my $user = $node->safe_psql('postgres', 'SELECT current_user');
my $recipes = StreamRing::Manual->new('docs/recipes.md');

local @ENV{qw(PGHOST PGPORT PGUSER)} = ($node->host, $node->port, $user);

sub check_calls
{
	my ($driver, $command) = @_;
	my ($out, $err);

	ok(IPC::Run::run($command, \undef, \$out, \$err) && $out ne '', "$driver: the calls run to the end")
	  or diag $err;
	for my $line (split /\n/, $out)
	{
		my ($name, $got, $expected) = split /\t/, $line, -1;
		is($got, $expected, "$driver: $name");
	}
	return;
}

sub check_worker
{
	my ($driver, $command) = @_;
	my $database = $ENV{PGDATABASE};
	my $session = session($node, dbname => $database);
	my $asleep = qq{SELECT count(*) = 1 FROM pg_stat_activity, stream_ring.delivery_age
		WHERE datname = '$database' AND query LIKE '%wait_for%' AND wait_event_type = 'Extension'
		  AND backend_xmin IS NULL AND stream = 'emails' AND lag_events = 0};
	my ($out, $err) = ('', '');

	$session->query($recipes->sql('outbox_setup'));
	my $worker = IPC::Run::start($command, \undef, \$out, \$err);
	for my $batch ('["a", "b"]', '["c"]')
	{
		$session->query("SELECT stream_ring.publish_batch('emails', '$batch')");
		ok($node->poll_query_until($database, $asleep), "$driver: the worker acknowledges $batch and sleeps with no snapshot");
	}

	$session->query(q{SELECT stream_ring.drop_stream('emails')});
	ok(!$worker->finish, "$driver: an error ends the worker");
	like($err, qr/stream "emails" does not exist/, "$driver: with its message");
	is($out, qq{1 "a"\n2 "b"\n3 "c"\n}, "$driver: it sent each event once");
	return;
}

# Debian's modules belong to Debian's Python, which need not be first in PATH.
my @python = ('/usr/bin/python3');
my @java = qw(java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Dfile.encoding=UTF-8 -cp /usr/share/java/postgresql.jar);
my $url = 'jdbc:postgresql://127.0.0.1:' . $node->port . "/jdbc?user=$user";

for my $driver (
	[ 'psycopg', [ @python, 'test/drivers/calls.py' ] ],
	[ 'asyncpg', [ @python, 'test/drivers/calls_asyncpg.py' ] ],
	[ 'node', [ 'node', 'test/drivers/calls.js' ] ],
	[ 'jdbc', [ @java, 'test/drivers/Calls.java', $url ], [ @java, 'docs/examples/Worker.java', $url ] ])
{
	my ($name, $calls, $worker) = @{$driver};
	local $ENV{PGDATABASE} = $name;

	$node->safe_psql('postgres', "CREATE DATABASE $name");
	$node->safe_psql($name, 'CREATE EXTENSION stream_ring');
	check_calls($name, $calls);
	check_worker($name, $worker) if $worker;
}
check_calls('jdbc with XA', [ @java, 'test/drivers/Xa.java', $url ]);

done_testing();
