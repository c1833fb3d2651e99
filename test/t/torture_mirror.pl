# A seeded model of capture's order.  Each round makes two random tables with
# random triggers, and runs random transactions on them.  A mirror built from
# the events, in order or through a shared consumer's workers, must equal them.
#
# Keys and values are few, so that rows meet.  Statements that fail are rolled
# back to a savepoint.  CAPTURE_BY_HAND=1 leaves capture_table out, to try a
# release that lacks it.
#
# Some tables have a TOASTed column, which capture_table may leave unread.  Between
# transactions, a partition may be detached and come back empty.
#
# In a seed's last rounds a function truncates a partition, in the middle of other
# statements.  A mirror may then go wrong, if the table is said to need a backfill.
# So it may if a partition is truncated while rows of another share a deferred key.
#
# A seed is good for 48 rounds.  The long form goes on through the next seeds on
# the same server, 75 in all or as many as SEEDS says.  A failure names its seed,
# which repeats it in the short form.

use strict;
use warnings;

use JSON::PP;
use List::Util qw(any shuffle);
use StreamRing::Mirror;
use StreamRing::Test;
use Test::More;

my $first_seed = seed();
my $node = new_node('main', conf => [ 'log_statement = none', 'client_min_messages = error' ]);
my $session;
my @tables = qw(parent child);
my (%shape, @script, $truncating);

sub pick
{
	my (@choices) = @_;
	return $choices[ rand @choices ];
}

sub chance
{
	my ($probability) = @_;
	return rand() < $probability;
}

sub run
{
	my ($sql) = @_;
	push @script, "$sql;";
	return $session->query($sql);
}

# A key, spelt in one of several ways.
sub id { return int(rand 5) . pick('', '', '.0', '.00') }

sub value { return int rand 2 }

sub row
{
	my ($id) = @_;
	return join ', ', $id // id(), value(), pick(id(), 'NULL', 'NULL'), pick(id(), 'NULL', 'NULL');
}

# $id is an expression that a trigger or a function would have at hand.
sub simple_statement
{
	my ($table, $id) = @_;
	$id = id() if !defined $id || chance(0.3);
	my $where = pick("id = $id", "id = $id", "id >= $id", "id = $id AND v = " . value(), 'true');

	return pick(
		"INSERT INTO $table VALUES (" . row($id) . ')',
		"INSERT INTO $table VALUES (" . row($id) . '), (' . row() . ')',
		"INSERT INTO $table SELECT n, " . value() . " FROM generate_series(0, 4) n WHERE n NOT IN (SELECT id FROM $table)",
		"UPDATE $table SET v = 1 - v WHERE $where",
		"UPDATE $table SET v = " . value() . " WHERE $where",
		"UPDATE $table SET id = " . pick('(id + 1) % 5', 'id - 1', '4 - id', 'id + 0.0', id()) . " WHERE $where",
		"UPDATE $table SET a = (SELECT max(id) FROM parent), b = (SELECT m" . pick('in', 'ax') . "(id) FROM parent) WHERE $where",
		$shape{$table}{wide} ? "UPDATE $table SET wide = " . pick('DEFAULT', "wide || ''") . ", id = 4 - id WHERE $where" : (),
		"DELETE FROM $table WHERE $where",
		"DELETE FROM $table WHERE id = $id");
}

sub statement
{
	my $table = pick(@tables);
	my $function = pick(qw(f0 f1 f2));
	my $source = '(VALUES (' . id() . '), (5)) s (id)';

	return simple_statement($table) if chance(0.45);
	return pick("TRUNCATE $table CASCADE", $shape{$table}{managed} ? "TRUNCATE ${table}_low CASCADE" : ())
	  if chance(0.06);
	return pick(
		'WITH x AS (' . simple_statement($table) . " RETURNING id) SELECT $function(id) FROM x",
		'WITH x AS (' . simple_statement($table) . ') ' . simple_statement(pick(@tables)),
		simple_statement($table) . " RETURNING $function(id)",
		"WITH x AS (DELETE FROM $table WHERE id >= " . id() . " RETURNING *) INSERT INTO $table SELECT * FROM x",
		"INSERT INTO $table VALUES (" . row("$function(" . id() . ')') . '), (' . row("$function(" . id() . ')') . ')',
		"UPDATE $table SET id = $function((id + 1) % 5) WHERE id = " . id(),
		"INSERT INTO $table VALUES (" . row() . ') ON CONFLICT (id) DO UPDATE SET v = excluded.v, id = ' . id(),
		"MERGE INTO $table t USING $source ON t.id = s.id WHEN MATCHED AND v = 0 THEN DELETE "
		  . 'WHEN MATCHED THEN UPDATE SET id = ' . id() . ' WHEN NOT MATCHED THEN INSERT VALUES (' . row() . ')');
}

sub create_table
{
	my ($table) = @_;
	my $key = pick('', '', '', 'DEFERRABLE', 'DEFERRABLE INITIALLY DEFERRED', undef);
	my $partitioned = chance(0.3) || $truncating;

	my $wide = chance(0.4) ? ', wide text' : '';

	$shape{$table} = { key => $key, partitioned => $partitioned, wide => $wide };
	run("CREATE TABLE $table (id numeric " . (defined $key ? "PRIMARY KEY $key" : '') . ", v int, a numeric, b numeric$wide)"
		  . ($partitioned ? ' PARTITION BY RANGE (id)' : ''));

	# Out of line, compressed or plain.  Equal values are stored apart.
	my $storage = pick(qw(EXTERNAL EXTENDED));
	run("ALTER TABLE $table ALTER wide SET STORAGE $storage, ALTER wide SET DEFAULT "
		  . q{repeat((currval('fuel') % 2)::text, } . pick(2100, 2100, 10) . ')')
	  if $wide;
	return unless $partitioned;
	run("CREATE TABLE ${table}_low PARTITION OF $table FOR VALUES FROM (MINVALUE) TO (3)");
	run("CREATE TABLE ${table}_high (b numeric, a numeric, v int$wide, id numeric NOT NULL)");
	run("ALTER TABLE ${table}_high ALTER wide SET STORAGE $storage") if $wide;
	run("ALTER TABLE $table ATTACH PARTITION ${table}_high DEFAULT");
	return;
}

sub add_foreign_keys
{
	return if ($shape{parent}{key} // 'none') ne '';
	for my $column ([qw(child a)], [qw(child b)], [qw(parent a)])
	{
		run("ALTER TABLE $column->[0] ADD FOREIGN KEY ($column->[1]) REFERENCES parent ON UPDATE "
			  . pick('CASCADE', 'SET NULL') . ' ON DELETE ' . pick('CASCADE', 'SET NULL'))
		  if chance(0.6);
	}
	return;
}

# Each operation may be captured in its own way.
sub capture
{
	my ($table) = @_;
	my %transitions = (INSERT => 'NEW TABLE n', UPDATE => 'OLD TABLE o NEW TABLE n', DELETE => 'OLD TABLE o');
	my $function = "EXECUTE FUNCTION stream_ring.capture('s')";
	my $way = pick(qw(row row statement statement deferred mixed), $ENV{CAPTURE_BY_HAND} ? () : qw(managed managed));

	if ($way eq 'managed' || $truncating)
	{
		my $old_columns = pick(undef, undef, '', 'v', $shape{$table}{wide} ? 'wide' : 'a,b');

		$shape{$table}{managed} = 1;
		$shape{$table}{old} = { map { $_ => 1 } 'id', split /,/, $old_columns }
		  if defined $old_columns && defined $shape{$table}{key};
		return run("SELECT stream_ring.capture_table('$table', 's', skip_unchanged => "
			  . pick(qw(true false)) . ', only_changed => ' . pick(qw(true false))
			  . (defined $old_columns ? ", old_columns => '{$old_columns}')" : ')'));
	}
	for my $op (sort keys %transitions)
	{
		my %triggers = (
			row       => "TRIGGER m_$op AFTER $op ON $table FOR EACH ROW",
			statement => "TRIGGER m_$op AFTER $op ON $table REFERENCING $transitions{$op}",
			deferred  => "CONSTRAINT TRIGGER m_$op AFTER $op ON $table INITIALLY DEFERRED FOR EACH ROW");

		# The kinds disagree on what a move between partitions is.
		my $mixable = $session->query("SELECT relkind FROM pg_class WHERE oid = '$table'::regclass") eq 'r';
		my $kind = $way ne 'mixed' ? $way : pick(qw(row deferred), $mixable ? 'statement' : ());
		run("CREATE $triggers{$kind} $function");
	}
	return run("CREATE TRIGGER m_truncate AFTER TRUNCATE ON $table $function");
}

# Triggers that write, and that fire before or after the capture trigger.
sub add_other_trigger
{
	my ($table, $number) = @_;
	my $op = pick(qw(INSERT INSERT UPDATE UPDATE DELETE TRUNCATE));
	my $each = $op eq 'TRUNCATE' ? 'STATEMENT' : pick(qw(ROW ROW ROW STATEMENT));
	my $row = $op eq 'DELETE' ? 'old' : 'new';
	my $when = pick(qw(BEFORE AFTER AFTER));
	my $deferred = $when eq 'AFTER' && $each eq 'ROW' && chance(0.2);
	my $name = pick(qw(A a z)) . "_${table}_$number";
	my $body = simple_statement(pick($table, $table, @tables), $each eq 'ROW' ? "$row.id" : undef);

	# The server would look for the rows of deferred triggers in the emptied table.
	$body .= '; SET CONSTRAINTS ALL IMMEDIATE' if "$when $op" eq 'BEFORE TRUNCATE';

	run(qq{CREATE FUNCTION "$name"() RETURNS trigger LANGUAGE plpgsql AS \$\$ BEGIN }
		  . "IF pg_trigger_depth() < 3 AND nextval('fuel') < 30 THEN BEGIN $body; "
		  . "EXCEPTION WHEN integrity_constraint_violation THEN END; END IF; RETURN $row; END \$\$");
	run('CREATE ' . ($deferred ? 'CONSTRAINT ' : '') . qq{TRIGGER "$name" $when $op ON $table }
		  . ($deferred ? 'INITIALLY DEFERRED ' : '') . qq{FOR EACH $each EXECUTE FUNCTION "$name"()});
	return;
}

sub set_up
{
	@script = ();
	run("CREATE SCHEMA model; SET search_path = model; SET work_mem = '" . pick(qw(64kB 4MB)) . "'");
	run(q{SELECT stream_ring.create_stream('s'), stream_ring.create_consumer('s', 'ordered'),
		stream_ring.create_consumer('s', 'shared', partitions => 8, max_attempts => 1000000)});
	run(q{CREATE SEQUENCE fuel; CREATE PROCEDURE try(command text) LANGUAGE plpgsql AS
		$$ BEGIN EXECUTE command; EXCEPTION WHEN OTHERS THEN IF SQLSTATE LIKE 'XX%' THEN RAISE; END IF; END $$});
	create_table($_) for @tables;
	add_foreign_keys();
	for my $function (qw(f0 f1 f2))
	{
		run("CREATE FUNCTION $function(k numeric) RETURNS numeric LANGUAGE plpgsql AS \$\$ BEGIN "
			  . join('', map { simple_statement(pick(@tables), 'k') . '; ' } 0 .. rand 2) . 'RETURN k; END $$');
	}
	run('CREATE OR REPLACE FUNCTION f0(k numeric) RETURNS numeric LANGUAGE plpgsql AS $$ BEGIN TRUNCATE '
		  . pick(@tables) . '_low CASCADE; RETURN k; END $$')
	  if $truncating;
	for my $table (@tables)
	{
		capture($table);
		add_other_trigger($table, $_) for 1 .. rand 4;
	}
	return;
}

# Rows that share a deferred key are thinned out, so that most commits succeed.
sub transaction
{
	my @statements = map { statement() } 0 .. rand 4;
	for my $table (grep { $shape{$_}{key} } @tables)
	{
		my $order = pick('<', '>');
		push @statements, "DELETE FROM $table x WHERE EXISTS (SELECT FROM $table y WHERE y.id = x.id AND y.ctid $order x.ctid)";
	}
	my $sql = join "\n", "BEGIN; SELECT setval('fuel', 1);", chance(0.5) ? 'SET CONSTRAINTS ALL DEFERRED;' : (),
	  (map { "CALL try(\$q\$$_\$q\$);" } @statements), 'COMMIT;';

	push @script, $sql;
	my $state = $session->sqlstate($sql);
	die "$sql\n" . $session->stderr if $state =~ /^(?:XX|08)/;
	return;
}

# A foreign key may forbid it.
sub replace_partition
{
	my ($table) = @_;
	my ($partition, $bound) = @{ pick([ "${table}_low", 'FOR VALUES FROM (MINVALUE) TO (3)' ], [ "${table}_high", 'DEFAULT' ]) };

	return run("CALL try('ALTER TABLE $table DETACH PARTITION $partition; SET LOCAL session_replication_role = replica; "
		  . "DELETE FROM $partition; RESET session_replication_role; ALTER TABLE $table ATTACH PARTITION $partition $bound')");
}

# The events whose old row has more than old_columns allows.
sub too_wide
{
	my (@payloads) = @_;
	return grep {
		my $event = decode_json($_);
		my $allowed = $shape{ $event->{table} }{old};
		$allowed && any { !$allowed->{$_} } keys %{ $event->{old} // {} }
	} @payloads;
}

# Workers hold several leases at once, and finish them in any order.  Some
# events fail, and their keys are then held, perhaps until nothing else is left.
sub work_off
{
	my ($mirror) = @_;
	my @leases;

	while (1)
	{
		my $most = 1 + int rand 20;
		my @claimed = map { [ split /\|/, $_, 3 ] }
		  split /\n/, $session->query("SELECT lease, seq, payload FROM stream_ring.claim('s', 'shared', $most, 3600)");
		push @leases, \@claimed if @claimed;
		if (!@leases)
		{
			next if $session->query("SELECT stream_ring.retry_now('s', 'shared')");
			last;
		}
		next if @claimed && chance(0.8);

		@leases = shuffle @leases;
		my $lease = shift @leases;
		my $id = $lease->[0][0];
		my $done = chance(0.15) ? int rand @{$lease} : @{$lease};
		my $failed = $lease->[$done];
		$mirror->apply($_->[2], $_->[1]) for @{$lease}[ 0 .. $done - 1 ];
		$session->query(
			$failed
			? "SELECT stream_ring.nack('s', 'shared', $id, " . pick(0, 3600) . ", seq => $failed->[1])"
			: "SELECT stream_ring.ack_lease('s', 'shared', $id)");
	}
	return;
}

# Whether a partition's TRUNCATE may have come inside a statement, or while two rows shared a deferred key.
sub may_lapse
{
	return $truncating || any { $shape{$_}{key} && "@script" =~ /TRUNCATE ${_}_low/ } @tables;
}

my $events = 0;

# Returns what went wrong, if anything did.
sub round
{
	set_up();
	my ($ordered, $shared) =
	  map { StreamRing::Mirror->new(keyless => [ grep { !defined $shape{$_}{key} } @tables ]) } 1 .. 2;
	my $fault = '';

	for my $step (1 .. 15)
	{
		transaction();
		replace_partition($_) for grep { $shape{$_}{managed} && $shape{$_}{partitioned} && chance(0.1) } @tables;
		my @payloads = split /\n/,
		  $session->query(q{SELECT payload FROM stream_ring.consume('s', 'ordered', 1000000, auto_ack => true)});
		push @script, map { "-- $_" } @payloads;
		$ordered->apply($_) for @payloads;
		$events += @payloads;
		last if $fault = $ordered->difference($session, @tables) || join "\n", too_wide(@payloads);
	}
	my $told = may_lapse() && $session->query('SELECT bool_or(needs_backfill) FROM stream_ring.captures') eq 't';
	if (!$fault && !$told)
	{
		work_off($shared);
		$fault = $shared->difference($session, @tables) =~ s/^(?=.)/through workers, /r;
	}
	$session->query(q{DROP SCHEMA model CASCADE; SELECT stream_ring.drop_stream('s')});
	return $told ? '' : $fault;
}

my $seeds = $ENV{SEEDS} // (is_long_run() ? 75 : 1);
my $rounds = $ENV{ROUNDS} // 48;
for my $seed ($first_seed .. $first_seed + $seeds - 1)
{
	# A connection keeps the plans of dropped functions, and gets slower for them.
	$session = session($node);
	srand $seed;
	for my $round (1 .. $rounds)
	{
		$truncating = $round > 40 && !$ENV{CAPTURE_BY_HAND};
		is(round(), '', "SEED=$seed, round $round: the mirrors equal the tables") or note join "\n", @script;
	}
}
cmp_ok($events, '>', 20 * $rounds * $seeds, 'the statements changed rows');

done_testing();
