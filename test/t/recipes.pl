# What docs/recipes.md claims for its recipes, tried on the page's own SQL.

use strict;
use warnings;

use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my $page = StreamRing::Manual->new('docs/recipes.md');
my $node = new_node('main');

sub sql
{
	my ($sql) = @_;
	return $node->safe_psql('postgres', $sql);
}

# A round of a loop, as its wait and the rest.
sub round
{
	my ($name) = @_;
	return split /\n/, $page->sql($name), 2;
}

# Whether the wait finds nothing to do, so that its loop would sleep.
sub sleeps
{
	my ($session, $wait) = @_;
	return $session->query($wait =~ s/\);$/, timeout_seconds => 0);/r) eq 'f';
}

# Starts a round on an idle stream, with time to spare on a busy machine.
sub start_idle_round
{
	my ($session, $wait, $rest) = @_;
	$session->start(($wait =~ s/\);$/, timeout_seconds => 600);/r) . "\n$rest");
	$session->await_blocked('Extension');
	return;
}

subtest 'outbox' => sub {
	my ($wait, $work) = round('outbox_round');
	my $uncommitted = $work =~ s/COMMIT;//r;
	my $email = '1|{"welcome" : "ada@example.com"}';
	my ($one, $two) = map { session($node) } 1 .. 2;

	sql($page->sql('outbox_setup'));
	sql($page->sql('outbox_write') =~ s/COMMIT/ROLLBACK/r);
	ok(sleeps($one, $wait), 'a write that rolls back sends nothing');

	start_idle_round($one, $wait, $uncommitted);
	sql($page->sql('outbox_write'));
	is($one->result, "t\n$email", 'a commit wakes the worker, which gets the event');

	$two->start($work);
	$two->await_blocked('Lock');
	$one->quit;
	is($two->result, $email, 'a second worker takes over the batch of one that dies');
	ok(sleeps($two, $wait), 'and then sleeps');

	sql(q{SELECT stream_ring.alter_stream('emails', max_events => 1);
		  SELECT stream_ring.publish('emails', '{}')});
	is(sqlstate($node, $page->sql('outbox_write') =~ s/ada/bob/gr), 'SR003', 'a full outbox fails the writer');
	is(sql('SELECT count(*) FROM users'), 1, 'whose change is undone');
};

subtest 'rollup' => sub {
	my ($wait, $work) = round('rollup_round');
	my $visit = q{SELECT stream_ring.publish_batch('visits', '[{"page": "/"}, {"page": "/docs"}]');};
	my $counts = q{SELECT string_agg(views::text, ' ' ORDER BY page) FROM page_views};
	my @copies = map { session($node) } 1 .. 3;
	my ($one, $two) = @copies;

	sql($page->sql('rollup_setup'));
	$one->query("BEGIN; $work");
	sql($visit);
	$two->start($work);
	$two->await_blocked('Lock');
	$one->query('COMMIT');
	$two->result;
	is(sql($counts), '3 2', 'overlapping runs count each event once');

	$_->start("$visit $work" x 50) for @copies;
	$_->result for @copies;
	is(sql($counts), '153 152', 'so do racing ones');

	sql($visit);
	$one->query("BEGIN; $work");
	crash_and_restart($node);
	sql($work x 2);
	is(sql($counts), '154 153', 'a run that a crash cuts short is repeated, and no other');
	ok(sleeps(session($node), $wait), 'the loop then sleeps');
};

subtest 'feed' => sub {
	my ($wait, $read) = round('feed_round');
	my ($prepare) = $page->sql('feed_setup') =~ /(PREPARE.*)/s;
	my $client = session($node);

	$client->query($page->sql('feed_setup', 'feed_start'));
	is($client->query($read), '2|[{"id": 1, "team": "db"}]', 'only matches are sent');

	sql(q{SELECT count(stream_ring.publish('tickets', '{"team": "web"}')) FROM generate_series(1, 1500)});
	is($client->query("\\set position 2\n$read"), '1002|[]', 'the position moves when nothing matches');
	is($client->query("\\set position 1002\n$read"), '1502|[]', 'up to the end');
	is($client->query("\\set position 1502\n$read"), '1502|[]', 'where it stays');
	ok(sleeps($client, $wait), 'and the loop sleeps');

	$client->quit;
	sql(q{SELECT stream_ring.publish('tickets', '{"id": 3, "team": "db"}')});
	$client = session($node);
	is($client->query("$prepare\\set position 1502\n$wait $read"),
		qq{t\n1503|[{"id": 3, "team": "db"}]}, 'a client that reconnects gets what it missed');

	$client->start(q{SELECT count(seq) FROM stream_ring.wait('tickets', 1503, 600) AS woke
		LEFT JOIN LATERAL stream_ring.read('tickets', CASE WHEN woke THEN 1503 END) ON true});
	$client->await_blocked('Extension');
	sql(q{SELECT stream_ring.publish('tickets', '{}')});
	is($client->result, 0, 'a read in the statement that waits misses the event');
	is(sqlstate($node, "\\set position 0\nBEGIN ISOLATION LEVEL REPEATABLE READ; $wait"),
		'25000', 'waiting under REPEATABLE READ is an error');

	sql(q{SELECT stream_ring.trim_stream('tickets', 1503)});
	is($client->sqlstate("\\set position 2\n$read"), 'SR001', 'a client that was away too long is told');
	is($client->sqlstate("\\set position 9999\n$read"), 'SR002', 'as is one from another history');
};

subtest 'LISTEN and NOTIFY' => sub {
	my $read = $page->sql('notify_round') =~ s/wait_seconds => 10/wait_seconds => 600/r;
	my $notify = q{SELECT stream_ring.publish('invalidations', repeat('x', 9000));};
	my $long = 'x' x 9000;
	my @listeners = map { session($node) } 1 .. 2;

	sql($page->sql('notify_setup'));
	for my $listener (@listeners)
	{
		$listener->query('\set position 1');
		$listener->start($read);
		$listener->await_blocked('Extension');
	}
	sql("BEGIN; $notify $notify COMMIT");
	ok($_->result eq "2|$long|0\n3|$long|0", 'each listener gets long and repeated payloads')
	  for @listeners;

	sql($notify);
	$node->restart;
	my $listener = session($node);
	$listener->query('\set position 3');
	is($listener->sqlstate($read =~ s/skip/error/r), 'SR001', 'a listener can learn of the gap at once');
	$listener->start($read);
	$listener->await_blocked('Extension');
	sql(q{SELECT stream_ring.publish('invalidations', 'user:7')});
	like($listener->result, qr/^\d+\|user:7\|[1-9]\d*$/, 'or with the next event');
};

subtest 'gap' => sub {
	my $differences = 'SELECT * FROM products p FULL JOIN search_index i USING (id, name) WHERE p IS NULL OR i IS NULL';
	my $status = q{SELECT lag_events, lost_events FROM stream_ring.delivery_age WHERE consumer = 'indexer'};

	sql($page->sql('gap_setup', 'gap_backfill'));
	is(sql($differences), '', 'the backfill covers what was lost, deletes included');
	is(sql($status), '0|1', 'the loss stays on record');

	sql('DELETE FROM products WHERE id = 2');
	sql("UPDATE products SET name = 'cocoa $_'") for 1 .. 10;
	like(sql($page->sql('gap_backfill')), qr/^7\|cocoa 10\z/m, 'it resumes after a second gap');
	is(sql($differences), '', 'which is cured too');

	sql(q{INSERT INTO products VALUES (8, 'mate'), (9, 'chai'); CALL index_products();
		DELETE FROM products WHERE id = 8; SELECT stream_ring.erase('products', 8);
		CALL stream_ring.backfill('products', 'products', 'id > 8'); CALL index_products()});
	is(sql($differences), '', 'it follows an erased DELETE, and a backfill of some rows');
};

subtest 'shared workers' => sub {
	my ($wait, $work) = round('shared_round');
	my @workers = map { session($node) } 1 .. 4;
	my ($slow, $fast) = @workers;
	my $lag = q{SELECT lag_events FROM stream_ring.delivery_age WHERE consumer = 'posting'};

	sql($page->sql('shared_setup'));
	sql(q{SELECT stream_ring.publish('payments',
			json_build_object('amount', CASE n WHEN 100 THEN 'ten' ELSE n::text END), key => n % 23)
		  FROM generate_series(1, 500) n});
	for (1 .. 200)
	{
		$_->start(($wait =~ s/\);$/, 0.02);/r . $work) x 5) for @workers;
		$_->result for @workers;
		last if sql($lag) == 0;
	}
	is(sql('SELECT count(*), count(DISTINCT seq), bool_and(amount = seq) FROM ledger'),
		'499|499|t', 'every good event is posted once');
	is( sql(q{SELECT bool_and(seq > previous)
			  FROM (SELECT seq, lag(seq) OVER (PARTITION BY account ORDER BY id) AS previous FROM ledger) l}),
		't', 'in order per key');
	is( sql(q{SELECT payload::jsonb - 'error' FROM stream_ring.read('failed_payments')}),
		'{"key": "8", "seq": 100, "stream": "payments", "payload": {"amount": "ten"}, "attempts": 3, "consumer": "posting"}',
		'only the bad one is a dead letter');
	ok(sleeps($fast, $wait), 'idle workers sleep');

	# One worker stalls in its INSERT until its lease has run out.
	my ($procedure) = $page->sql('shared_setup') =~ /CREATE (PROCEDURE.*)/s;
	sql('CREATE OR REPLACE ' . $procedure =~ s/lease_seconds => 30/lease_seconds => 0.01/r);
	sql(q{CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql
			AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END';
		  CREATE TRIGGER stall BEFORE INSERT ON ledger FOR EACH ROW EXECUTE FUNCTION stall();
		  SELECT stream_ring.publish('payments', '{"amount": 1}', 'late')});
	$fast->query('SELECT pg_advisory_lock(1)');
	$slow->start($work);
	$slow->await_blocked('Lock');
	$fast->query("$wait $work SELECT pg_advisory_unlock(1)");
	$slow->result;
	is(sql(q{SELECT count(*) FROM ledger WHERE account = 'late'}), 1, 'a worker that lost its lease posts nothing');
};

subtest 'a running total' => sub {
	my $wrong = 'SELECT count(*) FROM totals FULL JOIN (SELECT customer, sum(amount) FROM invoices GROUP BY 1) s USING (customer)
		WHERE coalesce(total, 0) <> coalesce(sum, 0)';
	my $flood = q{SELECT stream_ring.alter_stream('invoices', max_events => 100); DELETE FROM invoices;
		INSERT INTO invoices SELECT n, n % 7, n FROM generate_series(1, 300) n;
		SELECT stream_ring.alter_stream('invoices', max_events => 100000)};
	my @writers = map { session($node) } 1 .. 2;

	sql($page->sql('totals_setup'));
	$writers[$_]->start(
		"DO \$\$ BEGIN FOR n IN 1..1000 LOOP
			INSERT INTO invoices VALUES (n % 50 * 2 + $_, n % 7, n) ON CONFLICT (id) DO UPDATE SET customer = n % 5, amount = n;
			COMMIT;
		END LOOP; END \$\$") for 0, 1;
	sql('CALL rebuild_totals(); CALL update_totals();' x 20);
	$_->result for @writers;
	is(sql("CALL update_totals(); $wrong"), 0, 'it starts at an exact position while the table is written');

	my %upsets = (
		'a backfill' => q{CALL stream_ring.backfill('invoices', 'invoices')},
		'a TRUNCATE' => 'TRUNCATE invoices; INSERT INTO invoices VALUES (1, 1, 1)',
		'a rewrite' => 'ALTER TABLE invoices ALTER amount TYPE numeric USING amount * 2',
		'an erasure' => q{INSERT INTO invoices VALUES (999, 1, 1); SELECT stream_ring.erase('invoices', '999')},
		'a gap' => $flood,
		'the hint for a gap' => "$flood; SELECT stream_ring.skip_gap('invoices', 'totals');
			CALL stream_ring.backfill('invoices', 'invoices', consumer => 'totals')");
	for my $upset (sort keys %upsets)
	{
		sql($upsets{$upset});
		is(sql("CALL update_totals(); $wrong"), 0, "it is right after $upset");
	}
};

subtest 'idempotent publishing' => sub {
	my $retry = $page->sql('dedupe_retry');
	my $events = qq{1|{"paid": 1}\n2|{"paid": 2}};
	my $read = q{SELECT seq, payload FROM stream_ring.read('webhooks')};
	my ($one, $two) = map { session($node) } 1 .. 2;

	sql($page->sql('dedupe_setup'));
	$_->query("BEGIN; $retry") for $one, $two;
	$_->start('COMMIT') for $one, $two;
	$_->result for $one, $two;
	is(sql($read), $events, 'racing retries publish once');
	is(sql(q{SELECT duplicate_events FROM stream_ring.streams WHERE stream = 'webhooks'}),
		3, 'and the repeats are counted');

	crash_and_restart($node);
	sql($retry);
	is(sql($read), $events, 'a retry after a crash publishes nothing');
};

done_testing();
