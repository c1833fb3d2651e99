# The files in docs/monitoring, under the real exporter and promtool.

use strict;
use warnings;

use Cwd;
use HTTP::Tiny;
use IPC::Run;
use JSON::PP;
use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(sleep);

my $node = new_node('main', conf => [ 'stream_ring.sample_seconds = 1', 'stream_ring.recovery_periods = 1' ]);
my $directory = PostgreSQL::Test::Utils::tempdir();
my $rules = getcwd() . '/docs/monitoring/rules.yml';

# "orders" is in every kind of trouble, and "calm" in none.
$node->safe_psql(
	'postgres', q{
	CREATE ROLE stream_monitor LOGIN IN ROLE pg_monitor;
	SELECT stream_ring.create_stream('calm');
	SELECT stream_ring.create_consumer('calm', 'idle');
	SELECT stream_ring.create_stream('orders', max_events => 100, max_delivery_seconds => 0.5);
	COMMENT ON TABLE streams.orders IS 'the "orders" team';
	SELECT stream_ring.create_consumer('orders', 'billing');
	SELECT stream_ring.publish_batch('orders', array_fill('{}'::text, ARRAY[60]));
	SELECT stream_ring.publish_batch('orders', array_fill('{}'::text, ARRAY[70]));
	SELECT stream_ring.create_consumer('orders', 'workers', partitions => 1, max_attempts => 1);
	SELECT stream_ring.nack('orders', 'workers', lease) FROM stream_ring.claim('orders', 'workers', 1);
	SELECT count(*) FROM stream_ring.claim('orders', 'workers', lease_seconds => 3600);
	SELECT count(*) FROM stream_ring.read('orders')});
ok($node->poll_query_until('postgres', 'SELECT count(DISTINCT alert) = 7 FROM stream_ring.alerts'), 'every alert fires');

my $config = slurp_file('docs/monitoring/sql_exporter.yml');
my $server = 'host=' . $node->host . '&port=' . $node->port;
$config =~ s{\@localhost/postgres[?]}{\@/postgres?$server&} or BAIL_OUT('the connection has changed');
$config =~ s/interval: \w+/interval: 200ms/;
$config =~ s/lock_timeout=\w+/lock_timeout=1s/;
append_to_file("$directory/exporter.yml", $config);

my $address = '127.0.0.1:' . PostgreSQL::Test::Cluster::get_free_port();
my $exporter = do
{
	local %ENV = (PATH => $ENV{PATH}, LOGLEVEL => 'warn');
	IPC::Run::start(
		[ 'prometheus-sql-exporter', '-config.file', "$directory/exporter.yml", '-web.listen-address', $address ],
		'&>', "$directory/exporter.log");
};

END
{
	local $? = 0 + $?;
	$exporter->kill_kill if $exporter;
}

# Returns the exporter's series, as a hash of values, once $ready accepts its page.
sub scrape
{
	my ($ready) = @_;
	my $http = HTTP::Tiny->new(proxy => undef, http_proxy => undef);
	for (1 .. 10 * $PostgreSQL::Test::Utils::timeout_default)
	{
		local $_ = $http->get("http://$address/metrics")->{content};
		return /^(sql_\w+[{].*[}]) (\S+)$/mg if $ready->();
		sleep 0.1;
	}
	return BAIL_OUT('the exporter did not answer: ' . slurp_file("$directory/exporter.log"));
}

my %series = scrape(sub { /^sql_stream_ring_memory/m });

sub series
{
	my ($metric, @labels) = @_;
	my @found = grep { /^sql_stream_ring_$metric[{]/ } keys %series;
	for my $label (@labels)
	{
		@found = grep { /[{,]\Q$label\E[,}]/ } @found;
	}
	return @found == 1 ? $found[0] : BAIL_OUT("$metric @labels matches: @found");
}

my @billing = ('stream="orders"', 'consumer="billing"');
is($series{ series('depth', 'stream="orders"', 'col="backlog_events"') }, 70, 'depth is exported');
is($series{ series('consumer', @billing, 'col="lost_events"') }, 60, 'loss is exported');
cmp_ok($series{ series('consumer', @billing, 'col="delivery_age_seconds"') }, '>', 0.5, 'delivery age is exported');
like(series('alert', @billing, 'alert="gap"'), qr/responder="the \\"orders\\" team"/, 'an alert names its responder');
unlike(slurp_file("$directory/exporter.log"), qr/"level":"(?:warn|error)"/, 'the exporter has no complaint');

command_ok([ 'promtool', 'check', 'rules', '--lint-fatal', $rules ], 'the rules are valid');

# Replays series for ten minutes, and checks which rules then fire.  A value is
# a start and a step, in promtool's notation.
sub rules_fire
{
	my ($name, $values, @expected) = @_;
	my @input = map { +{ series => $_, values => $values->{$_} =~ s/^([^+]+(?:e[+]\d+)?)$/$1+0/r . 'x10' } }
	  grep { $values->{$_} ne 'NaN' } keys %{$values};
	my $check = {
		expr => 'group by (alertname) (ALERTS{alertstate="firing"})',
		eval_time => '10m',
		exp_samples => [ map { +{ labels => "{alertname=\"Stream$_\"}", value => 1 } } @expected ],
	};
	my $file = "$directory/" . ($name =~ s/\W/_/gr);
	append_to_file($file,
		encode_json({ rule_files => [$rules], tests => [ { interval => '1m', input_series => \@input, promql_expr_test => [$check] } ] }));
	return command_ok([ 'promtool', 'test', 'rules', $file ], $name);
}

rules_fire('each alert has a rule',
	\%series, qw(BacklogNotRecovering DeliveryAge ConsumerStalled Gap EventParked WorkerHung BoundsDisagree));

my $owner = session($node);
$owner->query('BEGIN; DROP TABLE streams.orders');
rules_fire('a locked stream is noticed, and stops no query',
	{ scrape(sub { /alert="unobserved"/ && !/^sql_stream_ring_[^a].*stream="orders"/m }) }, 'Unobserved');
$owner->query('COMMIT');
%series = scrape(sub { /stream="calm"/ && !/stream="orders"/ });
rules_fire('a healthy server fires nothing', \%series);

my %trouble = (
	LossImminent => { series('consumer', 'col="time_to_loss_seconds"') => 100, series('consumer', 'col="delivery_age_seconds"') => 200 },
	RefusingEvents => { map { series('stream', "col=\"${_}_events\"") => '0+5' } qw(dropped rejected) },
	Gap => { series('consumer', 'col="lost_events"') => '0+5' },
	CommitStuck => { series('depth', 'col="blocked"') => 1 },
	PoolNearlyReserved => { series('memory', 'col="reserved_bytes"') => $series{ series('memory', 'col="pool_bytes"') } });
rules_fire("$_ fires", { %series, %{ $trouble{$_} } }, $_) for sort keys %trouble;
rules_fire('commits that flow are not stuck',
	{ %series, %{ $trouble{CommitStuck} }, series('stream', 'col="published_events"') => '0+5' });

$owner->query('BEGIN; LOCK stream_ring.memory');
$node->safe_psql('postgres', "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'stream_monitor'");
ok($node->wait_for_log(qr/canceling statement due to lock timeout/), 'a new connection of the exporter has its timeouts');
$owner->query('COMMIT');
scrape(sub { !/^sql_exporter_last_scrape_failed.* 1$/m });

$node->safe_psql('postgres', 'REVOKE SELECT ON stream_ring.depth FROM PUBLIC');
rules_fire('failing queries are noticed', { scrape(sub { /^sql_exporter_last_scrape_failed.* 1$/m }) }, 'MetricsMissing');

done_testing();
