# A seeded model of backfills, among writers, migrations, cancels and crashes.
# The mirror must end equal to the table, meet no gap in a stream much smaller
# than the table, and never get a row older than one that it has seen.
# So must a second, which a shared consumer feeds while some of its keys fail.

use strict;
use warnings;

use StreamRing::Mirror;
use StreamRing::Test;
use Test::More;

seed();
my $node = new_node('main', conf => [ 'log_statement = none', 'client_min_messages = warning' ]);
my ($reader, $filler, @writers, $mirror, $shared, $filling, $columns, @failures);

sub connect_all
{
	($reader, $filler, @writers) = map { session($node) } 1 .. 4;
	$filling = 0;
	return;
}

# Each change takes a higher version while it has the row locked.  Nothing here
# can fail or deadlock by itself: a transaction locks one row.
sub set_up
{
	my $partitioned = rand() < 0.5;
	my $options = join ', ', map { "$_ => " . (rand() < 0.3 ? 'true' : 'false') } qw(only_changed exact_text);

	$reader->query(
		q{CREATE SEQUENCE versions; CREATE TABLE t (id int PRIMARY KEY, version bigint, n int DEFAULT 0, s slow DEFAULT 'x')}
		  . ($partitioned
			? q{ PARTITION BY HASH (id);
			CREATE TABLE t0 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
			CREATE TABLE t1 PARTITION OF t FOR VALUES WITH (MODULUS 2, REMAINDER 1)} : ''));
	$reader->query(
		qq{
		INSERT INTO t SELECT generate_series(1, 2500), 0;
		SELECT stream_ring.create_stream('s', max_events => 1000), stream_ring.create_consumer('s', 'mirror');
		SELECT stream_ring.create_consumer('s', 'shared', partitions => 3, max_attempts => 1000000);
		SELECT stream_ring.capture_table('t', 's', $options)});
	($mirror, $shared) = map { StreamRing::Mirror->new(partial => 1) } 1 .. 2;
	$columns = 0;
	return;
}

sub migrate
{
	my $column = 'c' . ++$columns;
	my @migrations = (
		"ALTER TABLE t ADD $column int",
		"ALTER TABLE t ADD $column int DEFAULT 7",
		"ALTER TABLE t ADD $column int DEFAULT 1; ALTER TABLE t RENAME $column TO ${column}r",
		"ALTER TABLE t ADD $column int; ALTER TABLE t DROP $column",
		'ALTER TABLE t ALTER n TYPE bigint USING n + 1',
		"BEGIN; LOCK t; ALTER TABLE t DISABLE TRIGGER USER; DELETE FROM t WHERE id % 50 = $columns;"
		  . 'ALTER TABLE t ENABLE TRIGGER USER; COMMIT',
		'VACUUM FULL t');

	push @failures, $reader->stderr if $reader->sqlstate($migrations[ rand @migrations ]) ne '00000';
	return;
}

sub drain
{
	my @payloads = split /\n/,
	  $reader->query(q{SELECT payload FROM stream_ring.consume('s', 'mirror', 10000, auto_ack => true)});
	$mirror->apply($_) for @payloads;
	return scalar @payloads;
}

# Takes all that the shared consumer will give, in leases that end in any order.
# An event fails with that probability, and its key is then held until retry_now.
sub work_off
{
	my ($failing) = @_;
	my @leases;

	while (1)
	{
		my @claimed = map { [ split /\|/, $_, 3 ] }
		  split /\n/, $reader->query(q{SELECT lease, seq, payload FROM stream_ring.claim('s', 'shared', 200, 3600)});
		push @leases, \@claimed if @claimed;
		last unless @leases;
		next if @claimed && rand() < 0.7;

		my $lease = splice @leases, rand @leases, 1;
		my $end = "ack_lease('s', 'shared', $lease->[0][0])";
		for my $event (@{$lease})
		{
			my ($id, $seq, $payload) = @{$event};
			if (rand() < $failing)
			{
				$end = "nack('s', 'shared', $id, 3600, seq => $seq)";
				last;
			}
			$shared->apply($payload, $seq);
		}
		$reader->query("SELECT stream_ring.$end");
	}
	return;
}

sub mend_keys
{
	$reader->query(q{SELECT stream_ring.retry_now('s', 'shared')});
	return work_off(0);
}

# Keys stay held for many steps, unless they keep a migration, and so all later events, in the stream.
sub work_with_failures
{
	work_off(0.01);
	mend_keys()
	  if rand() < 0.05
	  || $reader->query(
		q{SELECT lag_events - held_events > 100 FROM stream_ring.delivery_age
		JOIN stream_ring.consumers USING (stream, consumer) WHERE consumer = 'shared'}) eq 't';
	return;
}

sub stop_filling
{
	my $state = $filler->finish;
	push @failures, $filler->stderr if $state !~ /^(?:00000|57014)$/;
	$filling = 0;
	return;
}

sub wants_backfill
{
	return $reader->query(q{SELECT needs_backfill OR backfill_state IS DISTINCT FROM 'done' FROM stream_ring.captures}) eq 't';
}

# The backfill runs while the writers do, on the rows that it is reading.
sub step
{
	my ($disturb) = @_;

	stop_filling() if $filling && !$filler->is_running;
	if (!$filling && wants_backfill())
	{
		$filler->start(q{CALL stream_ring.backfill('t', 's')});
		$filling = 1;
	}
	drain();
	work_with_failures();
	$_->start('CALL churn(' . rand() . ', ' . $mirror->last_read . ')') for @writers;
	push @failures, $_->stderr for grep { $_->finish ne '00000' } @writers;
	return unless $disturb;

	my $luck = rand;
	if ($luck < 0.1) { migrate() }
	elsif ($luck < 0.2 && $filling)
	{
		$reader->query('SELECT pg_cancel_backend(backfill_pid) FROM stream_ring.captures');
	}
	elsif ($luck < 0.24)
	{
		crash_and_restart($node);
		connect_all();
	}
	return;
}

connect_all();
$reader->query(
	q{
	-- Writing this as JSON now and then takes the backfill long enough for a writer to get in.
	CREATE TYPE slow AS ENUM ('x');
	CREATE FUNCTION slow_json(slow) RETURNS json BEGIN ATOMIC
		SELECT pg_sleep(0.003) WHERE current_query() LIKE '%stream_ring.backfill%' AND random() < 0.02;
		SELECT '"x"'::json;
	END;
	CREATE CAST (slow AS json) WITH FUNCTION slow_json;

	CREATE PROCEDURE churn(seed float8, near int) LANGUAGE plpgsql AS $$
	DECLARE
		k int;
		luck float8;
	BEGIN
		PERFORM setseed(seed);
		FOR i IN 1 .. 40 LOOP
			k := CASE WHEN random() < 0.3 THEN 3000 * random() ELSE near + 400 * random() END;
			luck := random();
			PERFORM pg_advisory_xact_lock(k + 1);
			IF luck < 0.2 THEN
				DELETE FROM t WHERE id = k;
			ELSIF luck < 0.4 THEN
				INSERT INTO t VALUES (k, nextval('versions')) ON CONFLICT DO NOTHING;
			ELSE
				UPDATE t SET version = nextval('versions'), n = n + i % 2 WHERE id = k;
			END IF;
			PERFORM pg_sleep(0.001);
			IF random() < 0.1 THEN ROLLBACK; ELSE COMMIT; END IF;
		END LOOP;
	END $$});

for my $round (1 .. (is_long_run() ? 150 : 2))
{
	set_up();
	step(1) for 1 .. 25;
	step(0) while $filling || wants_backfill();
	1 while drain();
	mend_keys();

	is($mirror->difference($reader, 't'), '', "round $round: the mirror equals the table");
	is($shared->difference($reader, 't'), '', "round $round: and so does the one with failing keys");
	note $shared->late_events, ' held events were passed by a migration or a start mark';
	ok(!$mirror->is_stale && !$shared->is_stale, "round $round: a backfill has followed each rewrite");
	is("@failures", '', "round $round: no writer, migration or backfill failed");
	is($reader->query(q{SELECT count(*) FROM stream_ring.alerts WHERE alert ~ 'backfill|capture|gap'}),
		0, "round $round: no alert is left");
	$reader->query(q{DROP TABLE t; DROP SEQUENCE versions; SELECT stream_ring.drop_stream('s')});
}

done_testing();
