# docs/examples/mirror.py keeps a second database in step, through a backfill,
# migrations, its own death and a gap, and never shows half a transaction.

use strict;
use warnings;

use IPC::Run;
use StreamRing::Test;
use Test::More;

my $node = new_node('main');
my $source = session($node);
$node->safe_psql('postgres', 'CREATE DATABASE reports');
my $target = session($node, dbname => 'reports');
my ($mirror, $errors);

sub start_mirror
{
	$mirror = IPC::Run::start(
		[ '/usr/bin/python3', 'docs/examples/mirror.py', $node->connstr('postgres'), $node->connstr('reports'), 'changes' ],
		\undef, '>&', \$errors);
	return;
}

sub is_in_step
{
	my ($name) = @_;
	my $rows = q{SELECT md5(string_agg((r - 'mirrored_seq')::text, ',' ORDER BY r - 'mirrored_seq'))
		FROM (SELECT to_jsonb(a) FROM accounts a UNION ALL SELECT to_jsonb(t) FROM transfers t) s (r)};

	ok($node->poll_query_until('reports', $rows, $source->query($rows)), $name) or diag $errors;
	ok( $node->poll_query_until(
			'postgres', q{SELECT bool_and(backfill_state = 'done' AND NOT needs_backfill AND coalesce(lag_events, 0) = 0)
				FROM stream_ring.captures, stream_ring.delivery_age}),
		"$name, with no backfill left to do");
	return;
}

$source->query(
	q{
	CREATE TABLE accounts (id bigint PRIMARY KEY, balance int NOT NULL, tags jsonb DEFAULT 'null');
	CREATE TABLE transfers (id serial PRIMARY KEY, amount int);
	INSERT INTO accounts SELECT 9007199254740992 + n, 0 FROM generate_series(1, 1000) n;
	SELECT stream_ring.create_stream('changes', max_events => 4000), stream_ring.create_consumer('changes', 'mirror');
	SELECT stream_ring.capture_table(t, 'changes', exact_text => true) FROM unnest('{accounts,transfers}'::regclass[]) t;
	CREATE PROCEDURE transfer(times int) LANGUAGE plpgsql AS $$
	BEGIN
		FOR n IN 1 .. times LOOP
			UPDATE accounts SET balance = balance + n WHERE id % 100 = n % 100;
			INSERT INTO transfers (amount) VALUES (10 * n);
			COMMIT;
		END LOOP;
	END $$});
$target->query(
	q{
	CREATE TABLE accounts (id bigint PRIMARY KEY, balance int, tags jsonb, mirrored_seq bigint);
	CREATE TABLE transfers (id int PRIMARY KEY, amount int, mirrored_seq bigint)});

start_mirror();
$source->query("CALL stream_ring.backfill('$_', 'changes')") for qw(accounts transfers);
is_in_step('the first load arrives');

# The target checks every one of its commits.
$mirror->kill_kill;
$target->query(
	q{
	CREATE FUNCTION balanced() RETURNS trigger LANGUAGE plpgsql AS $$
	BEGIN
		ASSERT (SELECT sum(balance) FROM accounts) = (SELECT coalesce(sum(amount), 0) FROM transfers);
		RETURN NULL;
	END $$;
	CREATE CONSTRAINT TRIGGER balanced AFTER UPDATE ON mirror_position INITIALLY DEFERRED
		FOR EACH ROW EXECUTE FUNCTION balanced()});
$source->query('CALL transfer(250)');
start_mirror();
$node->poll_query_until('reports', 'SELECT count(*) > 0 FROM transfers');
$mirror->signal('KILL');
$mirror->finish;
start_mirror();
is_in_step('transactions arrive whole and once, though the mirror is killed');
$target->query('DROP FUNCTION balanced CASCADE');

$source->query(
	q{
	ALTER TABLE accounts ADD currency text DEFAULT 'EUR';
	ALTER TABLE accounts RENAME tags TO labels;
	ALTER TABLE accounts ALTER balance TYPE numeric USING balance / 100.0;
	ALTER TABLE transfers DROP amount;
	UPDATE accounts SET id = -id WHERE id % 100 = 1});
is_in_step('migrations are followed');

$mirror->kill_kill;
$source->query(q{DELETE FROM accounts WHERE id % 2 = 0; TRUNCATE transfers; INSERT INTO transfers DEFAULT VALUES});
$source->query('ALTER TABLE accounts ADD note text; ALTER TABLE accounts RENAME currency TO unit');
$source->query('UPDATE accounts SET balance = balance + 1') for 1 .. 9;
start_mirror();
is_in_step('a gap is cured, deletes and migrations included');
cmp_ok($source->query('SELECT lost_events FROM stream_ring.delivery_age'), '>', 0, 'there was a gap');

$source->query(q{UPDATE accounts SET note = repeat('x', 2000000) WHERE id < 0});
is_in_step('a transaction of 20 MB arrives');

$mirror->kill_kill;
$source->query(q{DELETE FROM accounts WHERE id < 0; UPDATE transfers SET id = -1});
$source->query(q{SELECT stream_ring.erase('changes', '-1', tables => '{accounts,transfers}')});
start_mirror();
is_in_step('an erased event is taken for a gap');

$mirror->kill_kill;
my $before = $source->query(q{SELECT stream_ring.last_seq('changes')});
$source->query(q{UPDATE transfers SET id = id WHERE id = -1; DELETE FROM transfers WHERE id = -1});
is($source->query(q{SELECT stream_ring.erase('changes', '-1', tables => '{transfers}') > 0}), 't', 'a deleted row is erased');
start_mirror();
is_in_step('an erased DELETE is applied');
is($source->query("SELECT count(payload) FROM streams.changes WHERE seq > $before"), 0, 'with no backfill');
$mirror->kill_kill;
is($errors // '', '', 'the mirror met no error');

done_testing();
