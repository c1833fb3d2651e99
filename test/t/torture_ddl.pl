# Random DDL among publishes, savepoints, cursors, failed commits and crashes.
# After each transaction, StreamRing::Retention says what the streams must hold.
#
# An episode has two new streams, and ends at its first problem.  The statements
# that led to it are left beside the logs.  SEED repeats a run, and
# with TORTURE_EPISODE, one episode of it.

use strict;
use warnings;

use List::Util qw(max min sum0);
use PostgreSQL::Test::Utils;
use Storable qw(dclone);
use StreamRing::Ledger;
use StreamRing::Retention;
use StreamRing::Test;
use Test::More;

my $seed = seed();
my $episodes = $ENV{TORTURE_EPISODES} // (is_long_run() ? 400 : 8);
my $transactions = is_long_run() ? 150 : 50;

my $node = ledger_node('main', conf => [ 'log_statement = none', 'jit = off', 'stream_ring.sample_seconds = 1' ]);
ask($node, slurp_file('test/torture/ddl.sql'));

# Release 1.0.0 is this model's known bad case.  It has no headers, no compression and no online alter_stream.
my $is_current = ask($node, "SELECT bool_or('compression' = ANY (proargnames)) FROM pg_proc WHERE proname = 'create_stream'") eq 't';

my %choices = (
	max_bytes => [ 65_536, 65_536, 100_000, 300_000, 1_200_000, 3_000_000 ],
	max_events => [ 0, 0, 0, 10, 40, 200 ],
	on_full => [qw(drop_oldest drop_oldest drop_oldest reject reject drop_newest)],
	retention_seconds => [ (3600, 86_400) x 4, 0.001 ],
	max_delivery_seconds => [ 10, 60 ],
	dedupe_ids => [ 0, 5, 50, 300, 5000 ],
	$is_current ? (compression => [ map { codec($_) } qw(none none lz4 zstd) ]) : ());

my (%sessions, %models, @history, @unused_ids, %reached);
my ($cursor, $crashes_left, $last_id, $last_transaction) = (undef, 0, 0, 0);

sub pick { my (@options) = @_; return $options[ rand @options ]; }
sub chance { my ($share) = @_; return rand() < $share; }

# Calls one of the functions, each of which follows its weight.
sub one_of
{
	my (@weighted) = @_;
	my $roll = rand sum0(grep { !ref } @weighted);
	while (my ($weight, $function) = splice @weighted, 0, 2)
	{
		return $function->() if ($roll -= $weight) < 0;
	}
	return;
}

sub connect_all
{
	%sessions = map { $_ => session($node) } qw(main other rival cursor judge);
	$_->query("SET lock_timeout = '60s'") for values %sessions;
	undef $cursor;
	return;
}

# Returns the SQLSTATE.
sub attempt
{
	my ($who, $sql) = @_;
	my $sqlstate = $sessions{$who}->sqlstate($sql);
	push @history, "$who: $sql;" . ($sqlstate eq '00000' ? '' : " -- $sqlstate");
	return $sqlstate;
}

sub run
{
	my ($who, $sql) = @_;
	attempt($who, $sql) eq '00000' or die 'a statement failed: ' . $sessions{$who}->stderr . "\n";
	return $sessions{$who}->stdout;
}

sub check_stream
{
	my ($name) = @_;
	my $model = $models{$name};
	my @columns = (qw(id bytes intact seq missed), $is_current ? qw(headers txn last_in_txn) : ());
	my $list = join ', ', @columns;
	$sessions{judge}->query('SELECT pg_sleep(0.003)') if $model->settings->{retention_seconds} < 1;
	my ($summary, @lines) = split /\n/, $sessions{judge}->query(
		qq{SELECT last_seq('$name'), pg_total_relation_size('streams.$name');
		SELECT $list FROM read_text('$name', 0, 1000000, 1000000000, 'skip'), CAST(key AS integer) id,
			octet_length(payload) bytes, LATERAL (SELECT payload = body(id, bytes)) i (intact) ORDER BY seq});
	my ($last_seq, $file_bytes) = split /[|]/, $summary;
	my @rows = map { my %row; @row{@columns} = split /[|]/; \%row } @lines;

	my @problems = $model->compare($last_seq, @rows);
	push @problems, "its file has $file_bytes bytes" if $file_bytes > $model->file_bound;
	push @problems, check_other_ways($name, @rows) if chance(0.2) && $model->settings->{retention_seconds} >= 1;
	die map { "$name: $_\n" } @problems if @problems;
	push @history, "-- $name holds " . @rows . (@rows ? " events, ids $rows[0]{id} to $rows[-1]{id}, seq $rows[0]{seq} to $rows[-1]{seq}" : '');
	return;
}

# Not at each step, since a view may finish work that would otherwise be left for later.
sub check_other_ways
{
	my ($name, @rows) = @_;
	my $wanted = join '|', join(' ', map { $_->{seq} } @rows), (scalar @rows) x 2, 't';
	my $got = $sessions{judge}->query(
		qq{SELECT (SELECT string_agg(seq::text, ' ') FROM streams.$name), (verify_stream('$name')).events, events, bytes <= max_bytes
		FROM depth JOIN streams USING (stream) WHERE stream = '$name'});
	return $got eq $wanted ? () : "the relation, verify_stream and depth give $got, not $wanted";
}

sub check_streams
{
	check_stream($_) for sort keys %models;
	return;
}

# A cursor in another session, which stays open while the stream changes.
sub open_cursor
{
	my ($name) = @_;
	my $order = pick(qw(ASC DESC));
	my @ids = map { $_->{id} } $models{$name}->events;
	return if $cursor || !@ids || $models{$name}->settings->{retention_seconds} < 1;
	$cursor = { name => $name, ids => [ $order eq 'ASC' ? @ids : reverse @ids ] };
	$cursor->{first} = run('cursor', "BEGIN; DECLARE c CURSOR FOR SELECT key FROM streams.$name ORDER BY seq $order; FETCH 1 FROM c");
	return;
}

# It must give what its snapshot saw, but for evicted events, and warn if it leaves any out.
sub finish_cursor
{
	return if !$cursor;
	my ($name, $ids, $first) = @{$cursor}{qw(name ids first)};
	undef $cursor;
	my @got = ($first, split /\n/, run('cursor', 'FETCH ALL FROM c; COMMIT'));
	my %allowed = map { $_ => 1 } @got, map { $_->{id} } $models{$name}->events;
	my @wanted = grep { $allowed{$_} } @{$ids};

	die "$name: a cursor gave @got, not @wanted\n" if "@got" ne "@wanted";
	return if @got == @{$ids};
	die "$name: a cursor left events out with no warning\n" if $sessions{cursor}->stderr !~ /WARNING/;
	$reached{'an overtaken cursor'}++;
	return;
}

sub arguments
{
	my ($settings) = @_;
	return join ', ', map { $_ eq 'max_events' && !$settings->{$_} ? "reset => '{$_}'" : "$_ => '$settings->{$_}'" } sort keys %{$settings};
}

# Returns random settings, and the statement that creates a stream with them.
sub creation
{
	my ($name) = @_;
	my %settings = (map({ $_ => pick(@{ $choices{$_} }) } sort keys %choices), durable => $name =~ /^durable/ ? 1 : 0);
	my %given = map { $_ => $settings{$_} } grep { $settings{$_} || $_ ne 'max_events' } keys %settings;
	return (\%settings,
		"SELECT create_stream('$name', payload_type => 'text', @{[ arguments(\%given) ]}), create_consumer('$name', 'c', on_gap => 'skip')");
}

# Runs a statement of the transaction, whose draft already has its effect.  A refusal ends the transaction.
sub step
{
	my ($txn, $name, $sql) = @_;
	my $sqlstate = attempt($txn->{who}, $sql);
	return if $sqlstate eq '00000';
	die 'a statement failed: ' . $sessions{ $txn->{who} }->stderr . "\n"
	  if $sqlstate ne 'SR003' || !$models{$name}->may_refuse($txn->{drafts}{$name});
	$txn->{refused} = ++$reached{'a refusal'};
	return;
}

# Makes up events, and adds to the draft those that the stream must not drop as repeats.
sub add_events
{
	my ($txn, $name, $count, %may_have) = @_;
	my ($model, $draft) = ($models{$name}, $txn->{drafts}{$name});
	my $settings = $draft->{created} ? $draft->{settings} : $model->settings;
	my $bytes = min(30_000, $settings->{max_bytes} / pick(12, 40, 40, 400));
	my $with_ids = $may_have{ids} && $settings->{dedupe_ids} && $draft->{settings}{dedupe_ids};
	my @repeats = $with_ids && !$draft->{created} && !$txn->{altered}{$name} ? $model->remembered_ids(@{ $draft->{events} } + $count) : ();
	my $own_headers = $may_have{headers} && $is_current && chance(0.4);
	my @events;

	$txn->{published}{$name} = 1;
	for (1 .. $count)
	{
		my $event = { id => ++$last_id, bytes => 16 + int rand $bytes };
		my %headers = (%{ $txn->{headers} }, $own_headers && chance(0.7) ? (a => $last_id) : ());
		$event->{own_headers} = $headers{a} ? qq({"a": $last_id}) : 'null';
		$event->{headers} = %headers ? '{' . join(', ', map { qq("$_": $headers{$_}) } sort keys %headers) . '}' : '';
		push @events, $event;

		# The oldest id that must be known is the likeliest to be forgotten.  One from a failure must not be known.
		if (@repeats && !$txn->{interrupted} && chance(0.2))
		{
			$event->{dedupe_id} = pick($repeats[0], pick(@repeats));
			$txn->{repeats} = ++$reached{'a repeated id'};
			push @{ $draft->{repeats} }, $event;
			next;
		}
		$event->{dedupe_id} = (chance(0.2) && pop @unused_ids) || $last_id if $with_ids;
		push @{ $draft->{events} }, $event;
		push @{ $txn->{new_ids} }, $event->{dedupe_id} // ();
	}
	return @events;
}

sub event_rows
{
	my (@events) = @_;
	my @arrays = map { my $field = $_; "'{" . join(',', map { $_->{$field} // 'NULL' } @events) . "}'::int[]" } qw(id bytes dedupe_id);
	return 'unnest(' . join(', ', @arrays) . ') e (id, bytes, dedupe_id)';
}

sub publish_batch
{
	my ($txn, $name) = @_;
	my @events = add_events($txn, $name, pick(1, 2, 3, 5, 8, 12, 30), ids => 1, headers => 1);
	my $ids = defined $events[0]{dedupe_id} ? ', array_agg(dedupe_id)' : '';
	my @headers = map { $_->{own_headers} } @events;
	my $headers = grep({ $_ ne 'null' } @headers) ? ", headers => '[" . join(',', @headers) . "]'" : '';
	return step($txn, $name, "SELECT publish_batch('$name', array_agg(body(id, bytes)), array_agg(id)$ids$headers) FROM " . event_rows(@events));
}

sub insert
{
	my ($txn, $name) = @_;
	my $rows = event_rows(add_events($txn, $name, pick(1, 4, 10)));
	return step($txn, $name, "INSERT INTO streams.$name (key, payload) SELECT id, body(id, bytes) FROM $rows");
}

# A cursor publishes a row at each fetch, and the savepoint around one fetch is rolled back.
sub publish_by_cursor
{
	my ($txn, $name) = @_;
	my @events = add_events($txn, $name, 3);
	for my $sql ("DECLARE p CURSOR FOR SELECT publish('$name', body(id, bytes), id) FROM " . event_rows(@events),
		'FETCH 1 FROM p', 'SAVEPOINT f', 'FETCH 1 FROM p')
	{
		step($txn, $name, $sql);
		return if $txn->{refused};
	}
	splice @{ $txn->{drafts}{$name}{events} }, -2, 1;
	step($txn, $name, 'ROLLBACK TO f; RELEASE f; FETCH ALL FROM p');
	return $txn->{refused} || step($txn, $name, 'CLOSE p');
}

sub alter
{
	my ($txn, $name) = @_;
	my $settings = $txn->{drafts}{$name}{settings};
	my %changes = map { $_ => pick(@{ $choices{$_} }) } map { pick('max_bytes', sort keys %choices) } 0 .. rand 3;

	# The window cannot change once the transaction has published to the stream.
	$changes{max_delivery_seconds} = 30 if $txn->{published}{$name} && defined delete $changes{dedupe_ids};
	$changes{retention_seconds} = 3600 if $settings->{retention_seconds} < 1;
	lock_out_others($txn, $name) if !$is_current;
	%{$settings} = (%{$settings}, %changes);
	$txn->{altered}{$name} ||= exists $changes{dedupe_ids};
	return step($txn, $name, "SELECT alter_stream('$name', @{[ arguments(\%changes) ]})");
}

# Trims or acknowledges through one of the events held.
sub move_mark
{
	my ($txn, $name, $mark, $call) = @_;
	my $draft = $txn->{drafts}{$name};
	my @events = $draft->{created} ? () : $models{$name}->events or return;
	my $seq = pick(pick(@events), $events[ $mark eq 'acked_seq' ? -1 : 0 ])->{seq};
	$draft->{$mark} = max($draft->{$mark}, $seq);
	return step($txn, $name, sprintf $call, $name, $seq);
}

sub lock_out_others
{
	my ($txn, $name) = @_;
	finish_cursor() if $cursor && $cursor->{name} eq $name;
	$txn->{exclusive}{$name} = 1;
	return;
}

sub truncate_stream
{
	my ($txn, $name) = @_;
	lock_out_others($txn, $name);
	@{ $txn->{drafts}{$name} }{qw(events trim_seq)} = ([], $models{$name}->last_seq);
	return step($txn, $name, "TRUNCATE streams.$name");
}

sub create_again
{
	my ($txn, $name) = @_;
	my ($settings, $create) = creation($name);
	lock_out_others($txn, $name);
	$txn->{drafts}{$name} = { %{ $models{$name}->draft }, settings => $settings, created => 1 };
	return step($txn, $name, "SELECT drop_stream('$name'); $create");
}

sub set_headers
{
	my ($txn) = @_;
	$txn->{headers} = { a => 0, t => $txn->{number} };
	return run($txn->{who}, qq(SET LOCAL stream_ring.headers = '{"a": 0, "t": $txn->{number}}'));
}

sub savepoint
{
	my ($txn) = @_;
	push @{ $txn->{savepoints} }, dclone([ @{$txn}{qw(drafts headers)} ]);
	return run($txn->{who}, 'SAVEPOINT s');
}

sub end_savepoint
{
	my ($txn) = @_;
	my $saved = pop @{ $txn->{savepoints} } or return;
	return run($txn->{who}, 'RELEASE s') if chance(0.3);
	@{$txn}{qw(drafts headers)} = @{$saved};
	return run($txn->{who}, 'ROLLBACK TO s; RELEASE s');
}

# Another session publishes while the transaction is open, and meets the committed settings.
sub interrupt
{
	my ($txn, $name) = @_;
	return if $txn->{exclusive}{$name} || $txn->{repeats};
	my $other = begin('other');
	publish_batch($other, $name);
	$other->{refused} ? roll_back($other) : commit($other);
	$txn->{interrupted} = ++$reached{'a publish during another transaction'};
	return check_stream($name);
}

sub begin
{
	my ($who, $isolation) = @_;
	run($who, 'BEGIN' . ($isolation // '') . (chance(0.2) ? "; SET LOCAL work_mem = '64kB'" : ''));
	return {
		who => $who,
		number => ++$last_transaction,
		drafts => { map { $_ => $models{$_}->draft } keys %models },
		headers => {},
		savepoints => [],
		new_ids => []
	};
}

sub take_random_steps
{
	my ($txn) = @_;
	my @names = sort keys %models;
	my $usual = pick(@names);
	my $ddl = pick(0, 1, 3);
	for (0 .. rand 7)
	{
		my $name = chance(0.8) ? $usual : pick(@names);
		one_of(
			30 => sub { publish_batch($txn, $name) },
			6 => sub { insert($txn, $name) },
			3 => sub { publish_by_cursor($txn, $name) },
			10 => sub { move_mark($txn, $name, 'acked_seq', "SELECT ack('%s', 'c', %s)") },
			3 * $is_current => sub { set_headers($txn) },
			8 => sub { savepoint($txn) },
			20 * @{ $txn->{savepoints} } => sub { end_savepoint($txn) },
			3 * $ddl => sub { interrupt($txn, $name) },
			12 * $ddl => sub { alter($txn, $name) },
			3 * $ddl => sub { move_mark($txn, $name, 'trim_seq', "SELECT trim_stream('%s', %s)") },
			1 * $ddl => sub { truncate_stream($txn, $name) },
			0.4 * $ddl => sub { create_again($txn, $name) });
		last if $txn->{refused};
	}
	return;
}

sub take_effect
{
	my ($txn) = @_;
	for my $name (sort keys %models)
	{
		my ($model, $draft) = ($models{$name}, $txn->{drafts}{$name});
		my ($old_event) = $model->events;
		my $growth = $draft->{settings}{max_bytes} <=> $model->settings->{max_bytes};
		$reached{ ($growth > 0 ? 'growing' : 'shrinking') . ' a stream that has evicted' }++
		  if $growth && $old_event && $old_event->{missed};
		$model->commit($draft);
		die "$name: a position in the dropped stream is accepted\n"
		  if $draft->{created} && $old_event && attempt('judge', "SELECT count(*) FROM read_text('$name', $old_event->{seq})") ne 'SR002';
	}
	return;
}

sub take_no_effect
{
	my ($txn, %how) = @_;
	push @unused_ids, @{ $txn->{new_ids} };
	$models{$_}->fail_after_storing($txn->{drafts}{$_}) for $how{stored} ? keys %models : ();
	return;
}

sub roll_back
{
	my ($txn) = @_;
	run($txn->{who}, 'ROLLBACK');
	return take_no_effect($txn);
}

# Whether COMMIT's SR003 is fair.  One stream may refuse after the other has stored its events.
sub commit_was_refused
{
	my ($txn, $sqlstate) = @_;
	return $sqlstate eq 'SR003' && grep { $models{$_}->may_refuse($txn->{drafts}{$_}) } keys %models;
}

sub commit
{
	my ($txn, $fault) = @_;
	my $sqlstate = attempt($txn->{who}, ($fault // '') . 'COMMIT');
	my $message = $sessions{ $txn->{who} }->stderr;
	return take_effect($txn) if $sqlstate eq '00000';
	die "COMMIT failed: $message\n" if !commit_was_refused($txn, $sqlstate) && $message !~ /fault at point/;
	$reached{'a failure inside COMMIT'}++;
	return take_no_effect($txn, stored => 1);
}

sub random_fault
{
	my ($action) = @_;
	return (chance(0.5) ? at_fault('before_commit', $action) : at_fault('', $action, 1 + int rand 5)) =~ s/SET /SET LOCAL /gr;
}

# Crashes the server inside COMMIT, or just after it.  A row says which it was.
sub crash_in_commit
{
	my ($txn) = @_;
	my $offset = -s $node->logfile;
	my $fault = has_fault_points() && chance(0.6) ? random_fault('crash') : '';
	my $crashed = attempt('main', "INSERT INTO committed VALUES ($txn->{number}); $fault COMMIT") eq '08006';
	$crashed ? $node->wait_for_log(qr/by signal 9:.*ready to accept/s, $offset) : crash_and_restart($node);
	push @history, '-- crash';
	connect_all();
	$sessions{judge}->query("SELECT count(*) FROM committed WHERE transaction = $txn->{number}")
	  ? take_effect($txn)
	  : take_no_effect($txn, stored => 1);
	$_->restart for values %models;
	$crashes_left--;
	$reached{'a crash'}++;
	return;
}

sub random_transaction
{
	my $txn = begin('main');
	take_random_steps($txn);
	return roll_back($txn) if $txn->{refused};
	return one_of(
		75 => sub { commit($txn) },
		8 => sub { roll_back($txn) },
		12 * has_fault_points() => sub { commit($txn, random_fault('error')) },
		5 * ($crashes_left > 0) => sub { crash_in_commit($txn) });
}

# Write skew with a rival dooms the transaction.  Its COMMIT must store nothing, and so evict nothing.
sub doomed_transaction
{
	my $skew = 'INSERT INTO write_skew SELECT count(*) FROM write_skew';
	my $txn = begin('main', ' ISOLATION LEVEL SERIALIZABLE');
	run('main', $skew);
	run('rival', "BEGIN ISOLATION LEVEL SERIALIZABLE; $skew");
	take_random_steps($txn);
	run('rival', 'COMMIT');
	return roll_back($txn) if $txn->{refused};
	my $sqlstate = attempt('main', 'COMMIT');
	die "a doomed COMMIT gave $sqlstate\n" if $sqlstate ne '40001' && !commit_was_refused($txn, $sqlstate);
	$reached{'a serialization failure'}++;
	return take_no_effect($txn);
}

sub vacuum
{
	my ($name) = @_;
	finish_cursor();
	run('main', 'VACUUM ' . pick('', '', 'FREEZE ', 'FULL ') . "streams.$name");
	return $models{$name}->vacuumed;
}

sub episode
{
	my ($number) = @_;
	my @names = map { "${_}_$number" } qw(durable memory);
	for my $name (@names)
	{
		my ($settings, $create) = creation($name);
		run('main', $create);
		$models{$name} = StreamRing::Retention->new($settings);
	}
	for (1 .. $transactions)
	{
		one_of(
			75 => \&random_transaction,
			7 => \&doomed_transaction,
			6 => sub { vacuum(pick(@names)) },
			1 => sub { run('main', 'CHECKPOINT') },
			11 => sub { $cursor ? finish_cursor() : open_cursor(pick(@names)) });
		check_streams();
	}
	return finish_cursor();
}

sub show_history
{
	my ($number) = @_;
	my $file = "$PostgreSQL::Test::Utils::log_path/ddl_episode_$number.sql";
	append_to_file($file, join '', map { "$_\n" } @history);
	return diag "Its statements are in $file";
}

for my $number ($ENV{TORTURE_EPISODE} ? $ENV{TORTURE_EPISODE} : 1 .. $episodes)
{
	srand $seed + $number;
	(%models, @history, @unused_ids) = ();
	($last_id, $crashes_left) = (0, is_long_run() ? 3 : $number % 4 == 0);
	connect_all();

	my $problem = eval { episode($number); 1 } ? '' : $@;
	is(substr($problem, 0, 600), '', "episode $number")
	  or show_history($number);
	%sessions = ();
	ask($node, 'SELECT drop_stream(stream) FROM streams; TRUNCATE write_skew');
}

note "$reached{$_} times: $_" for sort keys %reached;
is(ask($node, 'SELECT reserved_bytes, used_bytes FROM memory'), '0|0', 'the dropped streams have left the pool');
unlike(slurp_file($node->logfile), qr/PANIC|TRAP|by signal (?!9)|WARNING: .*(?:leak|not closed)/, 'the server reports no leak and no damage');

done_testing();
