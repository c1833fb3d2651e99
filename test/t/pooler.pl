# Through PgBouncer in transaction mode, where each call may get another backend.

use strict;
use warnings;

use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use StreamRing::Pooler;
use StreamRing::Test;
use Test::More;

my $node = new_node('main');
my $user = $node->safe_psql('postgres', 'SELECT current_user');
my $port = $node->port;
my $pooler = StreamRing::Pooler->new($node);
my $directory = $pooler->host;

sub pooled_session
{
	my $session = session($node);
	$session->query("\\connect postgres $user $directory $port");
	return $session;
}

my $client = pooled_session();
my (@holders, @backends);

# Sends one transaction.  finish() then parks its backend in another client's
# open transaction, so that the pooler never gives it out again.
sub start
{
	my ($sql) = @_;
	$client->start("BEGIN; SELECT pg_backend_pid(); $sql; COMMIT");
	return;
}

sub finish
{
	my ($backend, $result) = split /\n/, $client->result, 2;
	push @backends, $backend;
	do { push @holders, pooled_session() }
	  until $holders[-1]->query('BEGIN; SELECT pg_backend_pid()') == $backend;
	return $result;
}

sub call
{
	my ($sql) = @_;
	start($sql);
	return finish();
}

$node->safe_psql(
	'postgres', q{
	SELECT stream_ring.create_stream('orders');
	SELECT stream_ring.create_consumer('orders', 'billing');
	SELECT stream_ring.create_consumer('orders', 'team', partitions => 1);
});
my $consume = q{SELECT seq, payload FROM stream_ring.consume('orders', 'billing')};
my $wait_for = q{SELECT stream_ring.wait_for('orders', 'billing', 0)};

call(q{SELECT stream_ring.publish_batch('orders', '["a", "b"]')});
is(call($wait_for), 't', 'wait_for sees what another backend published');
is(call($consume), qq{1|"a"\n2|"b"}, 'consume delivers it');
call(q{SELECT stream_ring.ack('orders', 'billing', 1)});
is(call($consume), '2|"b"', 'and goes on from an ack made elsewhere');

$node->safe_psql('postgres', q{SELECT stream_ring.trim_stream('orders', 2)});
call(q{SELECT stream_ring.ack('orders', 'billing', 2)});
is(call(q{SELECT lag_events, lost_events FROM stream_ring.delivery_age WHERE consumer = 'billing'}),
	'0|0', 'an event evicted between its delivery and its ack is not lost');
is(call($wait_for), 'f', 'nothing is left');

start(q{SELECT stream_ring.wait('orders', 2, 600)});
$node->poll_query_until('postgres',
	q{SELECT count(*) = 1 FROM pg_stat_activity WHERE backend_type = 'client backend' AND wait_event_type = 'Extension'}
) or die 'the client never waited';
pooled_session()->query(q{SELECT stream_ring.publish('orders', '"c"')});
is(finish(), 't', 'a pooled publisher wakes a pooled waiter');
is(call(q{SELECT payload FROM stream_ring.read('orders', 2)}), '"c"', 'which reads the event');

call(q{SELECT stream_ring.seek('orders', 'team', after_seq => 2)});
my $lease = call(q{SELECT lease FROM stream_ring.claim('orders', 'team')});
call("SELECT stream_ring.extend_lease('orders', 'team', $lease, 600)");
call("SELECT stream_ring.ack_lease('orders', 'team', $lease)");
is(call(q{SELECT acked_seq FROM stream_ring.consumers WHERE consumer = 'team'}), 3, 'a lease outlives its backend');

my %distinct = map { $_ => 1 } @backends;
is(scalar keys %distinct, scalar @backends, 'each call ran on a backend of its own');

done_testing();
