# The webhook sender of docs/examples, against a local endpoint that is down for
# some tenants: the others are served meanwhile, and nobody loses or reorders.

use strict;
use warnings;

use IO::Socket::INET;
use IPC::Run;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my ($tenants, $events) = (40, 400);

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my $sql = session($node);
my $listener = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 16, Timeout => 60) or BAIL_OUT("listen: $@");
my $port = $listener->sockport;

$sql->query(StreamRing::Manual->new('docs/consumers.md')->sql('webhook_setup'));
$sql->query(<<"END");
SELECT alter_consumer('webhooks', 'sender', backoff_seconds => 3600, max_backoff_seconds => 3600);
INSERT INTO endpoints SELECT n, 'http://127.0.0.1:$port/' || n FROM generate_series(0, $tenants - 1) n;
SELECT count(publish('webhooks', to_json(n), n % $tenants)) FROM generate_series(1, $events) n;
END

local @ENV{qw(PGHOST PGPORT PGUSER PGDATABASE no_proxy)} =
  ($node->host, $node->port, $sql->query('SELECT current_user'), 'postgres', '127.0.0.1');
my @workers = map { IPC::Run::start([ '/usr/bin/python3', 'docs/examples/webhooks.py' ]) } 1 .. 2;

END
{
	local $? = 0 + $?;
	$_->kill_kill for @workers;
}

my %received;
my %down = map { $_ => 1 } 3, 17, 29, 30;

# Answers requests until it has accepted so many events, and refused so many.
sub serve
{
	my ($accept, $refuse) = @_;
	while ($accept > 0 || $refuse > 0)
	{
		my $client = $listener->accept or BAIL_OUT('no request came');
		my $head = do { local $/ = "\r\n\r\n"; <$client> };
		my ($tenant, $length) = $head =~ m{^POST /(\d+) .*^Content-Length: (\d+)}ms;
		read $client, my $body, $length;
		print {$client} 'HTTP/1.0 ', $down{$tenant} ? '503 Down' : '204 Fine', "\r\n\r\n";
		close $client;
		$down{$tenant} ? $refuse-- : $accept--;
		push @{ $received{$tenant} }, $body unless $down{$tenant};
	}
	return;
}

my $delayed = $events / $tenants * keys %down;
serve($events - $delayed, scalar keys %down);
ok($node->poll_query_until('postgres', "SELECT held_events = $delayed AND state = 'backing off' FROM consumers"),
	'healthy tenants are served while the others are held');
is( $sql->query('SELECT key, attempts, last_error FROM held_keys ORDER BY key::integer'),
	join("\n", map { "$_|1|HTTP Error 503: Down" } sort { $a <=> $b } keys %down),
	'each dead endpoint was tried once');

%down = ();
$sql->query("SELECT retry_now('webhooks', 'sender')");
serve($delayed, 0);

my %sent;
push @{ $sent{ $_ % $tenants } }, $_ for 1 .. $events;
is_deeply(\%received, \%sent, 'every tenant gets its events once, in order');
ok($node->poll_query_until('postgres', 'SELECT lag_events = 0 AND lost_events = 0 FROM delivery_age'), 'and nothing is left');

done_testing();
