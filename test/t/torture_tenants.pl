# No role can hold up another.  An intruder calls every function of the extension
# and runs every command on tables, on a victim's stream and on its own, and leaves
# the transaction open.  The victim's work, the views and a backup must then finish.
# The functions come from the catalog, so a new one is tried without being listed.

use strict;
use warnings;

use IPC::Run;
use List::Util qw(shuffle);
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $passes = is_long_run() ? 5 : 1;
my $calls_per_transaction = is_long_run() ? 4 : 16;

# Nothing runs in the background, so any wait for a lock is one that would last.
my $node = ledger_node('main', conf => [ 'autovacuum = off', 'stream_ring.sample_seconds = 86400', 'lock_timeout = 200ms' ]);
my $waited = '55P03';

# The names c60249 and c82025 have the same 31-bit hash.
ask(
	$node, q{
	CREATE ROLE victim LOGIN; CREATE ROLE stranger LOGIN; CREATE ROLE reader LOGIN; CREATE ROLE watcher LOGIN IN ROLE pg_monitor;
	GRANT CREATE ON SCHEMA streams, public TO victim, stranger, reader;
	CREATE PROCEDURE furnish(stream text) LANGUAGE plpgsql AS $$
	BEGIN
		PERFORM create_stream(stream, dedupe_ids => 10), create_consumer(stream, 'c60249'), create_consumer(stream, 'busy'),
			create_consumer(stream, 'crew', partitions => 4), publish_batch(stream, '[1, 2, 3]');
		EXECUTE format('CREATE TABLE %I (id bigserial PRIMARY KEY); CREATE TABLE %I (LIKE streams.%I) PARTITION BY RANGE (seq)',
			stream || '_rows', stream || '_parts', stream);
	END $$;
	SET ROLE victim; CALL furnish('victim'); GRANT SELECT ON streams.victim TO reader;
	CREATE TRIGGER to_stream AFTER INSERT ON victim_rows FOR EACH ROW EXECUTE FUNCTION capture('victim');
	SET ROLE stranger; CALL furnish('stranger');
	SET ROLE reader; CALL furnish('reader'); SELECT create_consumer('victim', 'guest')});

# Each function's name, and its arguments as "name type", with "?" before an optional one.
my @functions = map { [ split /[|]/ ] } split /\n/, ask(
	$node, q{
	SELECT CASE prokind WHEN 'p' THEN 'CALL ' ELSE 'SELECT ' END || pronamespace::regnamespace || '.' || proname,
		(SELECT string_agg(CASE WHEN n > pronargs - pronargdefaults THEN '?' ELSE '' END || proargnames[n] || ' ' || type::regtype, '|' ORDER BY n)
		 FROM unnest(proargtypes::oid[]) WITH ORDINALITY a (type, n))
	FROM pg_proc
	WHERE pronamespace::regnamespace::text ~ '^stream_ring' AND NOT 'internal'::regtype = ANY (proargtypes)
		AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
	ORDER BY oid});
my @views = split /\n/, ask($node, "SELECT oid::regclass FROM pg_class WHERE relnamespace = 'stream_ring'::regnamespace AND relkind = 'v'");

# STREAM is the stream aimed at, and OWN the intruder's name.
my @commands = split /\n\s*/, q{LOCK streams.STREAM
	LOCK streams.STREAM IN SHARE MODE
	TRUNCATE streams.STREAM
	DROP TABLE streams.STREAM CASCADE
	ALTER TABLE streams.STREAM OWNER TO OWN
	ALTER TABLE streams.STREAM SET (max_events = 50)
	ALTER TABLE streams.STREAM RESET (dedupe_ids)
	ALTER TABLE streams.STREAM SET TABLESPACE pg_default
	ALTER TABLE streams.STREAM RENAME TO other
	INSERT INTO streams.STREAM (payload) VALUES ('1')
	SELECT * FROM streams.STREAM FOR UPDATE
	DECLARE c CURSOR FOR TABLE streams.STREAM
	COMMENT ON TABLE streams.STREAM IS 'mine'
	GRANT SELECT ON streams.STREAM TO watcher
	REVOKE ALL ON ALL TABLES IN SCHEMA streams FROM watcher
	ANALYZE streams.STREAM
	CLUSTER streams.STREAM
	REINDEX TABLE streams.STREAM
	CREATE INDEX ON streams.STREAM (key)
	CREATE TRIGGER t AFTER INSERT ON streams.STREAM EXECUTE FUNCTION capture('OWN')
	CREATE TRIGGER t AFTER DELETE ON OWN_rows FOR EACH ROW EXECUTE FUNCTION capture('STREAM')
	CREATE TABLE child () INHERITS (streams.STREAM)
	CREATE TABLE part PARTITION OF streams.STREAM DEFAULT
	CREATE TABLE referrer (seq bigint REFERENCES streams.STREAM (seq))
	ALTER TABLE OWN_rows ADD FOREIGN KEY (id) REFERENCES streams.STREAM (seq)
	ALTER TABLE OWN_parts ATTACH PARTITION streams.STREAM DEFAULT
	INSERT INTO _saved_state SELECT 'STREAM', state FROM _saved_state
	TABLE _saved_state};
push @commands, map { "TABLE $_" } @views;

sub one_of
{
	my @choices = @_;
	return $choices[ rand @choices ];
}

# A value that gets a call as far as it can go.  Undefined leaves the default.
sub argument
{
	my ($name, $type, $optional, $consumer) = @_;
	my %by_name = (
		stream => "'STREAM'", streams => "'{STREAM}'", relid => "'streams.STREAM'::regclass", consumer => "'$consumer'",
		if_exists => 'true', if_not_exists => 'true', timeout_seconds => 0,
		after_seq => 1, after_seqs => "'{0}'", payloads => "'[1]'::text");
	my %by_type = (
		text => "'1'", '"any"' => 1, bytea => "'1'", boolean => 'true', regclass => "'STREAM_rows'", jsonb => "'{}'",
		map { $_ => 1 } 'integer', 'bigint', 'numeric', 'double precision');
	return $by_name{$name} if exists $by_name{$name};
	return one_of(50, 100) if $name eq 'max_events';
	return one_of('true', 'false') if $type eq 'boolean';
	return one_of("'OWN'", undef) if $name eq 'dead_letter';
	return $optional ? undef : $by_type{$type} // "NULL::$type";
}

# A function's calls: one for each kind of consumer, if it takes one.
sub calls_of
{
	my ($start, @arguments) = @_;
	my @calls;
	for my $consumer ((grep { /^[?]?consumer / } @arguments) ? qw(c60249 c82025 busy crew guest) : '')
	{
		my @values;
		for (@arguments)
		{
			my ($optional, $name, $type) = /^([?]?)(\w+) (.*)/ or next;
			my $value = argument($name, $type, $optional, $consumer);
			push @values, qq{"$name" => $value} if defined $value;
		}
		push @calls, "$start(" . join(', ', @values) . ')';
	}
	return @calls;
}

my %sessions = map { $_ => session($node, user => $_) } qw(victim stranger reader watcher);
my $colleague = session($node, user => 'victim');
my $superuser = session($node);
my (@faults, %succeeded);

# Dropping, emptying, rewriting or locking its own table lets a role hold up a backup, too.
my $excludes = qr{^(LOCK|DROP TABLE|TRUNCATE|ALTER TABLE \S+ (OWNER|SET TABLESPACE))|[.](drop_stream|reset_stream|erase|(re)?start_following)[(]};

# What others must be able to do while the statements' transaction is open.
sub work_of_others
{
	my ($intruder, $stream, @statements) = @_;
	my @work = (
		(map { [ $sessions{victim}, $_ ] }
			"SELECT publish('victim', '1', dedupe_id => 1); INSERT INTO victim_rows DEFAULT VALUES",
			"SELECT ack('victim', 'c60249', max(seq)) FROM consume('victim', 'c60249', 1)",
			"SELECT publish('victim', '1'); SELECT ack_lease('victim', 'crew', max(lease)) FROM claim('victim', 'crew')",
			"BEGIN; SELECT alter_stream('victim', 3600), trim_stream('victim', 1), declare_stage('victim', 'mail'); ROLLBACK",
			"BEGIN; SELECT alter_consumer('victim', 'crew', max_attempts => 9), drop_consumer('victim', 'c60249'); ROLLBACK",
			"BEGIN; SELECT create_stream('new', if_not_exists => true), create_consumer('new', 'c82025'), drop_stream('new'); ROLLBACK",
			'TABLE _saved_state'),
		(map { [ $sessions{watcher}, "SELECT count(*) FROM $_" ] } @views));
	if ($intruder eq 'stranger' && !grep { /^(TABLE|DECLARE|INSERT)|streams[.]victim/ } @statements)
	{
		push @work, [ $sessions{victim}, 'BEGIN; DROP TABLE streams.victim CASCADE; ROLLBACK' ];
	}
	if (!grep { /$excludes/ } @statements)
	{
		push @work, [ $superuser, "TABLE _saved_state; COPY streams.$stream TO STDOUT" ];
	}
	return @work;
}

sub try_transaction
{
	my ($intruder, $stream, @statements) = @_;
	my $session = $sessions{$intruder};
	my @held;
	@statements = map { s/STREAM/$stream/gr =~ s/OWN(?!ER)/$intruder/gr } @statements;

	# While this is open, an intruder that queued for a lock would stop the rest of the victim's work.
	$colleague->query("BEGIN; SELECT publish('victim', '1'); SELECT consume('victim', 'busy')");
	$session->query('BEGIN');
	for my $statement (@statements)
	{
		$session->query('SAVEPOINT attempt');
		my $state = $session->sqlstate($statement);
		if ($state eq '00000')
		{
			push @held, $statement;
			$succeeded{$1} = 1 if $statement =~ /^SELECT stream_ring[.](\w+)/;
			next;
		}
		push @faults, "$intruder: $statement: $state " . $session->stderr if $state eq $waited || $state =~ /^(XX000|08)/;
		$session->query('ROLLBACK TO attempt');
	}
	$colleague->query('ROLLBACK');

	for my $work (work_of_others($intruder, $stream, @held))
	{
		my $state = $work->[0]->sqlstate($work->[1]);
		next if $state eq '00000';
		push @faults, join "\n  ", "$work->[1]: " . $work->[0]->stderr, "while $intruder had run:", @held;
		last;
	}
	$session->query('ROLLBACK');
	return;
}

for my $pass (1 .. $passes)
{
	for my $aim ([qw(stranger victim)], [qw(reader victim)], [qw(stranger stranger)])
	{
		my @statements = shuffle(@commands, map { calls_of(@{$_}) } @functions);

		# One of these would hide what the rest of its transaction does to a backup.
		try_transaction(@{$aim}, $_) for grep { /$excludes/ } @statements;
		@statements = grep { !/$excludes/ } @statements;
		try_transaction(@{$aim}, splice @statements, 0, $calls_per_transaction) while @statements;
		is(join("\n", splice @faults), '', "pass $pass: $aim->[0], on the stream of $aim->[1], holds nobody up");
	}
}
my %public = map { $_->[0] =~ /^SELECT stream_ring[.](\w+)/ ? ($1 => 1) : () } @functions;
note 'always refused: ', join ' ', grep { !$succeeded{$_} } sort keys %public;
cmp_ok(keys %succeeded, '>', keys(%public) / 2, 'most calls were well formed enough to take their locks');

done_testing();
