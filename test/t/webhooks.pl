# The webhook sender of docs/examples, against a local endpoint that is down for
# some tenants: the others are served meanwhile, and nobody loses or reorders.

use strict;
use warnings;

use Digest::SHA qw(hmac_sha256_base64);
use IO::Socket::INET;
use IPC::Run;
use POSIX qw(strftime);
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my ($tenants, $events) = (40, 400);

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my $sql = session($node);
my $listener = IO::Socket::INET->new(LocalAddr => '127.0.0.1', Listen => 128, Timeout => 60) or BAIL_OUT("listen: $@");
my $port = $listener->sockport;

$sql->query(StreamRing::Manual->new('docs/libraries.md')->sql('webhook_setup'));
$sql->query(<<"END");
SELECT alter_consumer('webhooks', 'sender', backoff_seconds => 3600, max_backoff_seconds => 3600);
INSERT INTO endpoints SELECT n, 'http://127.0.0.1:$port/' || n, 'secret' || n FROM generate_series(0, $tenants - 1) n;
SELECT count(publish('webhooks', to_json(n), n % $tenants)) FROM generate_series(1, $events) n;
SELECT publish('webhooks', '0', 'erased'), publish('webhooks', '0', 'unknown');
SELECT erase('webhooks', 'erased');
END

local @ENV{qw(PGHOST PGPORT PGUSER PGDATABASE no_proxy)} =
  ($node->host, $node->port, $sql->query('SELECT current_user'), 'postgres', '127.0.0.1');
my @workers = map { IPC::Run::start([ '/usr/bin/python3', 'docs/examples/webhooks.py' ]) } 1 .. 2;

END
{
	local $? = 0 + $?;
	$_->kill_kill for @workers;
}

my (%received, @forged);
my %down = (
	3  => '503 Down',
	17 => "302 Found\r\nLocation: /18",
	29 => "500 With a \0",
	30 => "429 Later\r\nRetry-After: 7200",
	31 => "503 Later\r\nRetry-After: " . strftime('%a, %d %b %Y %H:%M:%S GMT', gmtime time + 7200));

# Answers requests until it has accepted so many events, and refused so many.
sub serve
{
	my ($accept, $refuse) = @_;
	while ($accept > 0 || $refuse > 0)
	{
		my $client = $listener->accept or BAIL_OUT('no request came');
		my $head = do { local $/ = "\r\n\r\n"; <$client> };
		my ($tenant) = $head =~ m{^POST /(\d+) };
		my %header = $head =~ /^([\w-]+): (.*)\r$/mg;
		read $client, my $body, $header{'Content-Length'};
		print {$client} 'HTTP/1.0 ', $down{$tenant} // '204 Fine', "\r\n\r\n";
		close $client;
		$down{$tenant} ? $refuse-- : $accept--;
		push @{ $received{$tenant} }, $body unless $down{$tenant};
		push @forged, $body
		  if $header{'webhook-signature'} ne 'v1,' . hmac_sha256_base64("$header{'webhook-id'}.$header{'webhook-timestamp'}.$body", "secret$tenant") . '=';
	}
	return;
}

my $delayed = $events / $tenants * keys %down;
serve($events - $delayed, scalar keys %down);
ok($node->poll_query_until('postgres', "SELECT held_events = $delayed AND (SELECT count(*) = 1 FROM streams.failed_webhooks) FROM consumers"),
	'healthy tenants are served while the others are held, and one with no endpoint is given up');
is( $sql->query("SELECT key, attempts, snoozed AND retry_at BETWEEN now() + '1 hour' AND now() + '2 hours' FROM held_keys ORDER BY key::integer"),
	"3|1|f\n17|1|f\n29|1|f\n30|0|t\n31|0|t", 'an error or a redirect is a failure, and Retry-After a snooze');

my @held = keys %down;
%down = ();
$sql->query("SELECT retry_now('webhooks', 'sender', '$_')") for @held;
serve($delayed, 0);

my %sent;
push @{ $sent{ $_ % $tenants } }, $_ for 1 .. $events;
is_deeply(\%received, \%sent, 'every tenant gets its events once, in order');
is("@forged", '', 'and signed');
ok($node->poll_query_until('postgres', "SELECT lag_events = 0 AND lost_events = 0 FROM delivery_age WHERE consumer = 'sender'"), 'nothing is left');

done_testing();
