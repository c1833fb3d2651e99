# Workers of every client library share one consumer, through PgBouncer and lost
# replies, while workers, the pooler and the server are killed, and a standby takes
# over.  The table "posted" is the ledger of what has been published.

use strict;
use warnings;

use JSON::PP;
use List::Util qw(shuffle);
use StreamRing::Ledger;
use StreamRing::Player;
use StreamRing::Pooler;
use StreamRing::Test;
use Test::More;

seed();
my $node = new_node('main', allows_streaming => 1, conf => [ "search_path = 'public, stream_ring'", 'log_statement = none' ]);
my @libraries = StreamRing::Player::libraries();
my ($db, $pooler, $proxy, $standby, @workers, @gone);
my $standbys = 0;

ask($node, q{
	CREATE TABLE posted (key text, n serial); CREATE TABLE effects (id serial, key text, n int);
	SELECT create_stream('s', on_full => 'reject');
	SELECT create_consumer('s', name, partitions => 8, max_attempts => 1000, backoff_seconds => 0.01, max_backoff_seconds => 0.05)
	FROM unnest('{outside,inside}'::text[]) name});

sub start
{
	my ($library) = @_;
	my @handlers = (
		{ stream => 's', consumer => 'outside', concurrency => 1 + int rand 8 },
		{ stream => 's', consumer => 'inside', concurrency => 2, transaction => JSON::PP::true });

	$_->{size} = 5 for grep { rand() < 0.3 } @handlers;
	return StreamRing::Player->new($library, 'worker', nodes => [ [ $standby, (shuffle $pooler, $proxy)[0] ] ], handlers => \@handlers, lease => 2);
}

sub post
{
	return $db->query(q{
		WITH made AS (INSERT INTO posted (key) SELECT floor(random() ^ 2 * 30) FROM generate_series(1, 100) RETURNING *)
		SELECT count(publish('s', json_build_object('n', n, 'sleep', (random() < 0.3)::int * 0.02, 'fail', (random() < 0.03)::int,
		                                            'snooze', (random() < 0.02)::int * 0.01), key)) FROM (TABLE made ORDER BY n) m});
}

sub replace
{
	my ($signal) = @_;
	my $place = int rand @workers;

	$workers[$place]->signal($signal);
	my $status = $workers[$place]->finish;
	is($status, 0, 'a worker ends cleanly') if $signal eq 'TERM';
	push @gone, $workers[$place];
	$workers[$place] = start($libraries[$place]);
	return;
}

my %troubles = (
	kill   => sub { replace('KILL') },
	stop   => sub { replace('TERM') },
	pooler => sub { $pooler->restart },
	crash  => sub { crash_and_restart($node); $db = session($node) },
	freeze => sub {
		my $worker = (shuffle @workers)[0];
		$worker->signal('STOP');
		await($node, 'SELECT bool_and(lag_events = 0) FROM delivery_age WHERE consumer IS NOT NULL') if @workers > 1;
		$worker->signal('CONT');
	});

# What the ledger says is wrong with the jobs outside transactions.
sub faults
{
	my (%previous, %last, %ended, @faults);
	for my $row (split /\n/, $db->query('SELECT key, n FROM posted ORDER BY n'))
	{
		my ($key, $n) = split /\|/, $row;
		$previous{"$key $n"} = $last{$key};
		$last{$key} = "$key $n";
	}

	my @jobs;
	for my $worker (@gone, @workers)
	{
		my (%busy, %began);
		for my $line (grep { $_->{consumer} eq 'outside' } $worker->lines(qw(start end failed cancelled)))
		{
			my $job = "$line->{key} $line->{payload}{n}";
			if ($line->{kind} eq 'start')
			{
				my $before = $previous{$job};
				push @faults, "$job began beside another of its key" if $line->{size} == 1 && $busy{ $line->{key} };
				push @jobs, [ $job, $line->{time} ] unless $line->{size} > 1 && $before && $began{$before};
				$busy{ $line->{key} }++;
				$began{$job} = 1;
				next;
			}
			$busy{ $line->{key} }--;
			delete $began{$job};
			$ended{$job} = $line->{time} if $line->{kind} eq 'end' && $line->{time} < ($ended{$job} // 9e99);
		}
	}
	push @faults, map { "$_ was never done" } grep { !$ended{$_} } sort keys %previous;
	push @faults, map { "$_->[0] began before $previous{ $_->[0] } had ended" }
	  grep { $previous{ $_->[0] } && ($ended{ $previous{ $_->[0] } } // 9e99) > $_->[1] + 0.001 } @jobs;
	return join "\n", splice @faults, 0, 10;
}

for my $episode (1 .. (is_long_run() ? 8 : 1))
{
	$db = session($node);
	$db->query('SELECT setseed(' . rand() . '); TRUNCATE posted, effects');
	$standby = new_standby($node, 'standby' . ++$standbys);
	$pooler = StreamRing::Pooler->new($node);
	$proxy = StreamRing::Player->new('proxy', '', nodes => [ [$pooler] ], losing => 'client_|COMMIT', every => 41);
	@gone = ();
	@workers = map { start($_) } @libraries;

	for my $trouble (shuffle((sort keys %troubles) x 2))
	{
		my $before = $db->query('SELECT count(*) FROM effects');
		post();
		await($node, "SELECT count(*) > $before FROM effects");
		$troubles{$trouble}->();
	}
	post();
	catch_up($node, $standby);
	post();
	$node->stop('immediate');
	$standby->promote;
	$node = $standby;
	$db = session($node);
	post();

	await($node, 'SELECT bool_and(lag_events = 0) FROM delivery_age WHERE consumer IS NOT NULL');
	is(join('', map { $_->stop } @workers), 0 x @workers, 'the workers have outlasted it all');
	is(faults(), '', 'each event was done, after the one before it');
	is($db->query('SELECT key, n FROM effects ORDER BY key, id'), $db->query('SELECT key, n FROM posted ORDER BY key, n'), 'and in a transaction, exactly once');
}

done_testing();
