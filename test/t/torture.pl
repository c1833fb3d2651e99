# The six guarantees, under concurrent work, failures, crashes and failovers.
# test/torture/README.md describes the rounds and the record that judges them.

use strict;
use warnings;

use File::Path qw(rmtree);
use List::Util qw(shuffle);
use PostgreSQL::Test::Utils;
use StreamRing::Clients;
use StreamRing::Test;
use Test::More;
use Time::HiRes qw(sleep);

my $seed = seed();
my %rounds = (
	calm     => $ENV{TORTURE_CALMS}     // (is_long_run() ? 25  : 2),
	storm    => $ENV{TORTURE_STORMS}    // (is_long_run() ? 25  : 2),
	crash    => $ENV{TORTURE_CRASHES}   // (is_long_run() ? 500 : 6),
	failover => $ENV{TORTURE_FAILOVERS} // (is_long_run() ? 50  : 1));

my @streams;
for my $durable (1, 0)
{
	my $prefix = $durable ? 'durable' : 'memory';
	push @streams,
	  map { { durable => $durable, on_full => 'drop_oldest', kb => 64, %{$_}, name => "${prefix}_$_->{name}" } } (
		{ name => 'oldest' },
		{ name => 'newest', on_full    => 'drop_newest' },
		{ name => 'reject', on_full    => 'reject', kb => 128 },
		{ name => 'ids',    dedupe_ids => 2000, on_full => $durable ? 'reject' : 'drop_oldest' },
		{ name => 'brief',  max_events => 100, seconds => 0.25, recreated => 1 });
}

# Larger than the pool, so that rings give up chunks and reads go to the journal.
push @streams, { name => 'durable_large', durable => 1, on_full => 'drop_oldest', kb => 2048 };
my @lossy = grep { $_->{on_full} ne 'reject' } @streams;
my @lasting = grep { !$_->{recreated} } @streams;

my $node = new_node(
	'primary',
	allows_streaming => 1,
	conf             => [
		'stream_ring.max_memory = 2MB',
		'stream_ring.max_streams = 100',
		'stream_ring.sample_seconds = 1',
		"search_path = 'torture, stream_ring'",
		'deadlock_timeout = 50ms',
		'max_prepared_transactions = 50',
		'max_standby_streaming_delay = 100ms',
		'wal_retrieve_retry_interval = 20ms',
		'wal_writer_delay = 10s',
		'jit = off',
		'log_statement = none',
		'log_min_error_statement = panic',
		'log_error_verbosity = terse',
	]);
$node->safe_psql('postgres', slurp_file("test/torture/$_.sql")) for qw(workload check);
$node->safe_psql(
	'postgres',
	join '',
	map {
		sprintf "INSERT INTO stream VALUES ('%s', '%s', '%s', %d, %s, %s, %d, '%s'); CALL make('%1\$s');\n",
		  @{$_}{qw(name durable on_full)}, $_->{kb} * 1024, $_->{max_events} // 'NULL',
		  $_->{seconds} // 86_400, $_->{dedupe_ids} // 0, $_->{name} =~ /^durable_(ids|brief|large)/ ? codec('lz4') : 'none'
	} @streams);
my $has_faults =
  $node->safe_psql('postgres', "SELECT count(*) FROM pg_settings WHERE name = 'stream_ring.fault_action'");

my ($round, $txn, $gid) = (0, 0, 0);
my (%errors, %totals);

sub pick   { my @choices = @_; return $choices[ rand @choices ]; }
sub chance { my ($p) = @_; return rand() < $p; }

sub put
{
	my ($stream, $part, $account) = @_;
	my ($events, $size) =
		chance(0.03) ? (300 + int rand 300, 400)
	  : chance(0.15) ? (1 + int rand 3, 30_000)
	  : chance(0.3)  ? (1, int rand 400)
	  :                (1 + int rand 30, int rand 1200);

	# A durable stream meets the previous round's ids again, after any crash.
	my $dedupe_id =
	  !$stream->{dedupe_ids} ? 'NULL' : $round * ($stream->{durable} ? 150 : 400) + int rand 300;
	return "SELECT put('$stream->{name}', $txn, $part, $events, $size, $account, $dedupe_id);";
}

# A prepared transaction is ended by its own client, or left to the resolver or a crash.
sub ending
{
	my ($calm, $may_time_out) = @_;
	my $outcome = $calm ? 'COMMIT' : pick(qw(COMMIT COMMIT ROLLBACK));

	return 'ROLLBACK;' if chance(0.1);
	return 'COMMIT;' if chance(0.75) || $calm && $may_time_out;
	$gid++;
	return "PREPARE TRANSACTION '$outcome $gid';" . (chance(0.8) ? "$outcome PREPARED '$outcome $gid';" : '');
}

sub resolving
{
	my ($age) = @_;
	return "SELECT format('%s PREPARED %L', split_part(gid, ' ', 1), gid) FROM pg_prepared_xacts"
	  . " WHERE prepared <= now() - interval '$age' \\gexec\n";
}

sub publishing
{
	my ($calm) = @_;
	my $account = chance(0.5) ? int rand 8 : 'NULL';
	my $parts = pick(1, 1, 2, 3);

	# SR003 from one stream would fail a COMMIT that has reached another.
	my @targets = !$calm ? @streams : chance(0.3) ? pick(@streams) : @lossy;
	$txn++;

	# A cancel may hit BEGIN itself, and the rest must not run outside a transaction.
	my $sql = "BEGIN;\n\\if :ERROR\nBEGIN;\n\\endif\n";
	if (!$calm && chance(0.4))
	{
		# Write skew, which often shows only inside COMMIT.
		$account = int rand 8;
		$sql .= 'SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT FROM account WHERE version < 0;';
	}
	$sql .= 'SET LOCAL synchronous_commit = off;' if chance(0.3);
	for my $part (1 .. $parts)
	{
		my $put = put(pick(@targets), $part, $account);
		$sql .= chance(0.3) ? "SAVEPOINT s; $put " . pick('ROLLBACK TO s;', 'RELEASE s;', '') : $put;
	}
	$sql .= 'SELECT pg_sleep(0.005);' if chance(0.1);

	# So would a PREPARE that waits too long for a dedupe id.
	return $sql . ending($calm, @targets > 1 && scalar $sql =~ /put\('\w+_ids'/);
}

sub following
{
	my ($calm) = @_;
	my $stream = pick(@streams);
	my $events = pick(1, 7, 20, 51, 200);

	# What shared memory knows of a consumer can be rebuilt, whatever transactions are open.
	return "BEGIN; SET LOCAL stream_ring.forget_boards = on; SELECT FROM wait_for('$stream->{name}', 'shared', 0); COMMIT;"
	  if $has_faults && chance(0.05);
	return sprintf "CALL take_leased('%s', %d, '%s');", $stream->{name}, $events,
	  pick(qw(ack ack part name name nack release abandon))
	  if !$calm && !$stream->{recreated} && chance(0.3);
	return sprintf "CALL take_singly('%s', %d, %d);", $stream->{name}, pick(1, 3, 7), int rand 1000
	  if !$calm && !$stream->{recreated} && chance(0.15);
	return sprintf "BEGIN ISOLATION LEVEL %s; SELECT FROM take('%s', '%s', %d); %s",
	  $stream->{recreated} || chance(0.7) ? 'READ COMMITTED' : pick('REPEATABLE READ', 'SERIALIZABLE'),
	  $stream->{name}, pick(qw(reader plain shared)), $events, ending($calm);
}

sub managing
{
	my ($calm) = @_;
	my $stream = pick(@streams);
	my $change = pick(
		(sprintf "resize('%s', %d)", $stream->{name}, $stream->{kb} * (1024 + int rand 1024)) x 3,
		"toggle_grant('$stream->{name}')",
		sprintf("repartition('%s', %d, %s)", pick(@lasting)->{name}, 1 + int rand 6, pick(qw(true false))),
		"FROM retry_now('$stream->{name}', 'shared')",
		sprintf("FROM snooze_key('%s', 'shared', 'k%d', 0.05)", pick(@lasting)->{name}, int rand 7),
		sprintf("trim_half('%s')", pick(@lossy)->{name}),
		sprintf("recreate('%s')",  pick(grep { $_->{recreated} } @streams)->{name}));
	my $sql = "SELECT pg_sleep(0.01); BEGIN; SELECT $change;" . (chance(0.2) ? 'ROLLBACK;' : 'COMMIT;');
	$sql .= 'CHECKPOINT;' if chance(0.03);
	$sql .= sprintf 'SELECT FROM pg_advisory_lock(1, 1); VACUUM (%s) streams.%s; SELECT FROM pg_advisory_unlock_all();',
	  pick(qw(FREEZE FULL)), pick(@lasting)->{name}
	  if chance(0.1);
	return $sql if $calm;
	return $sql
	  . sprintf "SELECT FROM pg_stat_activity WHERE CASE application_name WHEN '%s%d' THEN pg_%s_backend(pid) END;",
	  pick(qw(publisher follower)), 1 + int rand 3, chance(0.1) ? 'terminate' : 'cancel';
}

sub glimpsing
{
	my @targets = @_;
	return sprintf "SELECT * FROM glimpse('%s');", pick(@targets)->{name};
}

sub observing
{
	return sprintf "SELECT observe('%s'); %s", pick(@streams)->{name}, glimpsing(@lasting);
}

sub fault
{
	return '' unless $has_faults && chance(0.08);
	return sprintf 'SET stream_ring.fault_countdown = %d;', 1 + int rand 8;
}

# One client stops between numbering its batch and committing it.  Meanwhile
# another commits to the same stream, and the followers read as far as they can.
sub start_overtaking
{
	my ($clients) = @_;
	my @targets = map { pick(grep { !$_->{dedupe_ids} } @lasting) } 1 .. 8;
	my ($slow, $fast) = ("SET stream_ring.fault_point = before_commit; SET stream_ring.fault_action = hold;\n", '');

	for my $name (map { $_->{name} } @targets)
	{
		$txn += 2;
		$slow .= "SET stream_ring.fault_countdown = 1; SELECT put('$name', $txn - 1, 0, 2, 50);\n";
		$fast .= "SELECT await_straggler(); SELECT put('$name', $txn, 0, 2, 50);"
		  . join('', map { "SELECT FROM take('$name', '$_', 10000);" } qw(reader plain shared))
		  . "SELECT FROM pg_advisory_unlock(0); SELECT pg_advisory_lock(0);\n";
	}
	$clients->start($node, 'overtaker', "SELECT pg_advisory_lock(0);\n$fast");
	$clients->start($node, 'straggler', $slow);
	return;
}

sub start_clients
{
	my ($kind) = @_;
	my $calm = $kind eq 'calm';
	my $steps = $calm || $kind eq 'storm' ? 60 : 150;
	my $clients = StreamRing::Clients->new;
	my $setup = $round % 4 == 0 ? "SET wal_consistency_checking = generic;\n" : '';

	# With nobody flushing, a crash takes back the latest commits.
	$setup .= "SET synchronous_commit = off;\n" if chance(0.35);

	my $start = sub {
		my ($name, $count, $step) = @_;
		$clients->start($node, $name,
			$setup . join '', map { ($calm ? '' : fault()) . $step->($calm) . "\n" } 1 .. $count);
	};

	start_overtaking($clients) if $has_faults && !$calm;
	$start->("publisher$_", $steps,     \&publishing) for 1 .. 3;
	$start->("follower$_",  2 * $steps, \&following)  for 1 .. 3;
	$start->('manager',     $steps / 4, \&managing);
	$start->('observer',    $steps,     \&observing);

	# A crash comes when this one ends: after so much work, not so much time.
	$start->('pacer', 5 + int rand 15, \&publishing);

	# It stays while any client, not counting the victim of a crash, may be waiting for it.
	my $turn = resolving('15 ms')
	  . "SELECT count(*) = 0 AS alone, pg_sleep(0.01) FROM pg_stat_activity WHERE application_name ~ '^(pub|fol|man|obs|pac|str|ove|las)' \\gset\n"
	  . "\\if :alone\n\\q\n\\endif\n";
	$clients->start($node, 'resolver', "\\o /dev/null\nSELECT FROM pg_sleep(0.1);\n" . $turn x 10_000);
	return $clients;
}

sub crash
{
	my ($clients) = @_;
	my $offset = -s $node->logfile;
	my $how = pick('stop', 'kill', 'lull', $has_faults ? ('fault') x 2 : ());

	$clients->finish('pacer');
	if ($how eq 'lull')
	{
		# With the others gone, only reading can flush these last commits.
		my $script = "SELECT FROM pg_stat_activity WHERE CASE WHEN backend_type = 'client backend'"
		  . " AND pid <> pg_backend_pid() AND application_name <> 'resolver' THEN pg_terminate_backend(pid) END; SET synchronous_commit = off;\n";
		for my $stream (map { pick(@lasting) } 1 .. 8)
		{
			$txn++;
			$script .= "SELECT put('$stream->{name}', $txn, 0, 1, 50);" . glimpsing($stream) . "\n";
		}
		$clients->start($node, 'last_words', $script);
		$clients->finish('last_words');
	}
	if ($how eq 'stop')
	{
		$node->stop('immediate');
		$clients->finish;
		$node->start;
		return;
	}

	my $victim = session($node);
	if ($how eq 'fault')
	{
		$victim->sqlstate(
			sprintf "SET stream_ring.fault_action = crash; SET stream_ring.fault_countdown = %d;\n%s",
			1 + int rand 20, join "\n", map { chance(0.2) ? managing(1) : publishing(0) } 1 .. 10);
	}
	kill 'KILL', $victim->pid if $victim->sqlstate('SELECT') ne '08006';
	$clients->finish;
	for (1 .. 100 * $PostgreSQL::Test::Utils::timeout_default)
	{
		return if slurp_file($node->logfile, $offset) =~ /reinitializing.*ready to accept/s;
		sleep 0.01;
	}
	die "the server did not recover\n";
}

# The standby stops receiving first, so that clients see a history that is lost.
sub fail_over
{
	my ($clients, $standby) = @_;
	$clients->start($standby, 'standby_reader',
		join "\n", map { glimpsing(grep { $_->{durable} } @lasting) } 1 .. 100);
	$clients->finish('pacer');

	# Not by SQL, which a recovery conflict could cancel.
	$standby->append_conf('postgresql.auto.conf', "primary_conninfo = ''");
	$standby->reload;
	$clients->start($node, 'last_words', join "\n", map { publishing(0) . glimpsing(@lasting) } 1 .. 10);
	$clients->finish('last_words');
	$node->stop('immediate');
	$standby->promote;
	$standby->safe_psql('postgres', 'ALTER SYSTEM RESET primary_conninfo');
	$clients->finish;
	rmtree([ $node->data_dir, $node->backup_dir ]);
	$node = $standby;
	return;
}

# Deadlocks, serialization failures, full streams and lost leases are part of
# the work, as is a prepared transaction that another has ended.  Only a rough round may add cancels, terminations and faults.
sub unexpected_errors
{
	my ($clients, $kind) = @_;
	$errors{ substr $_, 0, 5 }++ for $clients->errors;
	return $clients->errors_except(qw(40P01 40001 25P02 3B001 SR003), '42704: prepared transaction', '55000: prepared transaction',
		$kind eq 'calm' ? () : (qw(SR005 57014 57P01 57P03), 'XX000: fault at point'));
}

sub play
{
	my ($kind) = @_;
	my $first_txn = $txn + 1;
	my $standby = $kind eq 'failover' ? new_standby($node, "standby$round") : undef;
	my $offset = -s $node->logfile;
	my $clients = start_clients($kind);

	crash($clients) if $kind eq 'crash';
	if ($standby)
	{
		fail_over($clients, $standby);
		$offset = 0;
	}
	$clients->finish;

	my @found = unexpected_errors($clients, $kind);
	my $judge = session($node);

	# After a failover the outcome may differ from the one that clients have seen.
	for my $name (split /\n/, $judge->query('SELECT gid FROM pg_prepared_xacts ORDER BY gid'))
	{
		$totals{"prepared after a $kind"}++;
		$judge->query(($kind eq 'failover' ? pick(qw(COMMIT ROLLBACK)) : $name =~ s/ .*//r) . " PREPARED '$name'");
	}
	$judge->query(
		sprintf "INSERT INTO sighting SELECT * FROM unnest('{%s}'::sighting[])",
		join ',', map { '"(' . tr/|/,/r . ')"' } $clients->output);
	if ($judge->sqlstate("CALL catch_up($txn)") eq '00000')
	{
		push @found, split /\n/, $judge->query("SELECT violations('$kind', $first_txn) LIMIT 20");
		my @sums = split /\|/,
		  $judge->query("SELECT sum(published), sum(delivered), sum(missed) FROM tally WHERE follower = 'plain'");
		$totals{$_} += shift @sums for qw(published delivered missed);
		$judge->query('CALL close_round()') unless @found;
	}
	else
	{
		push @found, $judge->stderr;
		push @found, $judge->query("SELECT to_json(v) FROM stream_ring.$_") for 'delivery_age v WHERE lag_events > 0', 'leases v', 'held_keys v';
	}

	# Room for the events of catch_up, whose number must not change later scripts.
	$txn += 100 * @streams;
	return @found,
	  slurp_file($node->logfile, $offset) =~
	  /^.*(?:PANIC|TRAP|inconsistent page|by signal (?!9:)|WARNING: .*(?:leak|not closed)).*$/mg;
}

for my $kind (shuffle map { ($_) x $rounds{$_} } sort keys %rounds)
{
	$round++;
	my @found = play($kind);
	next if ok(!@found, "round $round ($kind) keeps every guarantee");
	diag join "\n", @found[ 0 .. (@found > 20 ? 19 : $#found) ], "SEED=$seed";
	done_testing();
	exit;
}

note join ', ', map { "$_ $totals{$_}" } sort keys %totals;
note 'errors met: ', join ', ', map { "$_ $errors{$_}" } sort keys %errors;
cmp_ok($totals{$_}, '>', 0, "some events were $_") for qw(delivered missed);

done_testing();
