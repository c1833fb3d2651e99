# A seeded model of the client libraries' mirror.  Among writes come migrations,
# swaps, erasures, gaps, kills, crashes and lost replies.  Whenever the mirror has
# nothing left to do, its store must equal the captured tables.

use strict;
use warnings;

use JSON::PP;
use List::Util qw(shuffle uniq);
use StreamRing::Ledger;
use StreamRing::Player;
use StreamRing::Test;
use Test::More;

seed();
my $json = JSON::PP->new->canonical;
my $node = new_node('main', allows_streaming => 1,
	conf => [ "search_path = 'public, stream_ring'", 'log_statement = none', 'client_min_messages = warning', 'stream_ring.sample_seconds = 1' ]);
my ($db, $library, $mirror, $proxy, @servers, %store, @errors, $serial);
my $applied = 0;

sub start
{
	my (%options) = @_;
	$applied = 0;
	$mirror = StreamRing::Player->new($library, 'mirror', nodes => [ \@servers ], stream => 's', consumer => 'm', user => 'app', %options);
	return;
}

# Brings the store up to what the mirror has told it.
sub listen_in
{
	my @lines = $mirror->lines;
	for my $line (@lines[ $applied .. $#lines ])
	{
		$store{ $line->{table} }{ $line->{key} } = $line->{row} if $line->{kind} eq 'upsert';
		delete $store{ $line->{table} }{ $line->{key} } if $line->{kind} eq 'delete';

		# It outlasts trouble with its connection, and a table that is dropped as it asks for a backfill.
		push @errors, $line->{message} =~ s/\n.*//sr
		  if $line->{kind} eq 'error' && ($line->{sqlstate} // '08') !~ /^(?:08|57|40|E)/ && $line->{message} !~ /^the server does not backfill/;
	}
	$applied = @lines;
	return;
}

sub kill_mirror
{
	$mirror->signal('KILL');
	$mirror->finish;
	return listen_in();
}

# A column that has been added as NULL may be absent.
sub text_of
{
	my ($table, $row) = @_;
	return "$table " . $json->encode({ map { $_ => $row->{$_} } grep { defined $row->{$_} } keys %{$row} });
}

sub tables
{
	return split /\n/, $db->query("SELECT table_name FROM captures WHERE state <> 'ended' ORDER BY 1");
}

sub difference
{
	my $idle = "SELECT (SELECT lag_events = 0 AND acked_seq >= coalesce(first_seq - 1, last_seq)
			FROM delivery_age JOIN consumers USING (stream, consumer) JOIN depth USING (stream) WHERE consumer = 'm')
		AND NOT EXISTS (SELECT FROM s_m_ledger WHERE due IS NOT NULL AND error IS NULL)
		AND NOT EXISTS (SELECT FROM captures WHERE needs_backfill OR backfill_state <> 'done')";
	my %balance;

	# The views are not of one moment, so the stream must also have stood still.
	$mirror->await(sub { $db->query("SELECT last_seq('s'); $idle; $idle; SELECT last_seq('s')") =~ /^(\d+)\nt\nt\n\1$/ });
	listen_in();
	for my $table (tables())
	{
		$balance{ text_of($table, decode_json($_)) }++ for split /\n/, $db->query("SELECT to_json(r) FROM $table r");
	}
	for my $table (keys %store)
	{
		$balance{ text_of($table, $_) }-- for values %{ $store{$table} };
	}
	my @faults = (splice(@errors), map { ($balance{$_} > 0 ? 'lacks' : 'has a stray') . " $_" } grep { $balance{$_} } sort keys %balance);
	return join "\n", splice @faults, 0, 8;
}

sub create
{
	my ($name) = @_;
	return "CREATE TABLE $name (id int PRIMARY KEY, part int NOT NULL DEFAULT 0, v text); INSERT INTO $name SELECT n, n % 3, 'new' FROM generate_series(1, 60, 1 + " . int(rand 3) . ') n;';
}

sub capture
{
	my ($name, $options) = @_;
	return "SELECT capture_table('$name', 's', auto_backfill => true" . ($options // '') . ');';
}

sub write_some
{
	for my $table (tables())
	{
		my ($id, $v) = (1 + int rand 60, ++$serial);
		$db->query(
			"INSERT INTO $table (id, part, v) SELECT n, n % 3, 'i$v' FROM generate_series($id, $id + 5) n ON CONFLICT DO NOTHING;
			 UPDATE $table SET v = 'u$v' WHERE id % 7 = $v % 7; DELETE FROM $table WHERE id % 11 = $v % 11;
			 UPDATE $table SET id = id + 10000 * $v WHERE id = $id");
	}
	return;
}

sub plain_table
{
	return (shuffle grep { $_ ne 'public.p' } tables())[0];
}

my %steps = (
	'a new column'     => sub { $db->query('ALTER TABLE ' . plain_table() . ' ADD c' . ++$serial . ' int' . (rand() < 0.5 ? ' DEFAULT 7' : '')) },
	'a dropped column' => sub { my ($t, $c) = (plain_table(), 'c' . ++$serial); $db->query("ALTER TABLE $t ADD $c int; UPDATE $t SET $c = 1; ALTER TABLE $t DROP $c") },
	'a renamed column' => sub { my ($t, $c) = (plain_table(), 'c' . ++$serial); $db->query("ALTER TABLE $t ADD $c int; UPDATE $t SET $c = 1; ALTER TABLE $t RENAME $c TO r$c") },
	'another key'      => sub {
		my $table = plain_table();
		my $old = $db->query("SELECT quote_ident(conname) FROM pg_constraint WHERE conrelid = '$table'::regclass AND contype = 'p'");
		$db->query("BEGIN; ALTER TABLE $table DROP CONSTRAINT $old; UPDATE $table SET v = 'keyless' WHERE id < 9;
			ALTER TABLE $table ADD PRIMARY KEY (" . (shuffle 'id, part', 'part, id')[0] . '); COMMIT');
	},
	'a rename' => sub { $db->query('ALTER TABLE ' . plain_table() . ' RENAME TO "T ' . ++$serial . '"') },
	'a swap'   => sub {
		my $table = plain_table();
		my ($schema, $name) = split /[.]/, $table;
		my ($new, $old, $early) = ('new' . ++$serial, "old$serial", rand() < 0.5);
		$db->query(create("$schema.$new") . ($early ? capture("$schema.$new") : '') . "BEGIN; ALTER TABLE $table RENAME TO $old; ALTER TABLE $schema.$new RENAME TO $name;"
			  . capture($table) . "COMMIT; DROP TABLE $schema.$old");
	},
	'a drop'     => sub { $db->query('DROP TABLE ' . plain_table() . ';' . create('n' . ++$serial) . capture("n$serial")) },
	'a TRUNCATE' => sub { $db->query('TRUNCATE ' . (shuffle plain_table(), 'p', 'p_rest')[0]) },
	'a partition' => sub {
		$db->query("ALTER TABLE p DETACH PARTITION p_low; DELETE FROM p_low WHERE id % 2 = 0; ALTER TABLE p ATTACH PARTITION p_low FOR VALUES FROM (MINVALUE) TO (20)");
	},
	'a pause' => sub {
		my $table = plain_table();
		$db->query("ALTER TABLE $table DISABLE TRIGGER USER; DELETE FROM $table WHERE id % 5 = 0; ALTER TABLE $table ENABLE TRIGGER USER");
	},
	'a backfill of some rows' => sub { $db->sqlstate("CALL backfill('p', 's', 'id % 2 = 0')") },
	'an erasure'              => sub {
		my $table = plain_table();
		kill_mirror();
		$db->query("UPDATE $table SET v = 'secret'; DELETE FROM $table WHERE id % 2 = 0");
		$db->query("SELECT erase('s', keys => ARRAY(SELECT key FROM streams.s WHERE payload->'new'->>'v' = 'secret' UNION SELECT '0'), tables => ARRAY['$table'], keep_key => random() < 0.7)");
		start();
	},
	'a kill'  => sub { kill_mirror(); start() },
	'a crash' => sub { crash_and_restart($node); $db = session($node, user => 'app') });

my @migrations = grep { !/erasure|kill|crash/ } sort keys %steps;
$steps{'a gap'} = sub {
	kill_mirror();
	write_some();
	$steps{$_}->() for (shuffle @migrations)[ 0, 1 ];
	$db->query("SELECT trim_stream('s', last_seq('s'))");
	start();
};

sub set_up
{
	$node->safe_psql('postgres', "DROP OWNED BY app CASCADE; GRANT CREATE ON DATABASE postgres TO app; GRANT CREATE ON SCHEMA public, streams TO app");
	$db = session($node, user => 'app');
	%store = ();
	$db->query("SELECT create_stream('s'); CREATE SCHEMA other;" . create('t') . create('other.t')
		  . 'CREATE TABLE p (id int, part int, v text, PRIMARY KEY (part, id)) PARTITION BY RANGE (id); CREATE TABLE p_rest PARTITION OF p DEFAULT;
			CREATE TABLE p_low PARTITION OF p FOR VALUES FROM (MINVALUE) TO (20); CREATE TABLE p_mid PARTITION OF p FOR VALUES FROM (20) TO (40);
			INSERT INTO p SELECT n, 0 FROM generate_series(1, 2500) n;' . capture('t') . capture('p') . "SELECT capture_table('other.t', 's')");
	return;
}

sub particulars
{
	@servers = ($node);
	start();
	$mirror->await(error => 1);
	like(($mirror->lines('error'))[0]{message}, qr/cannot mirror table other.t, which is captured without auto_backfill/, 'a table that it could not keep right is refused');
	$db->query(capture('other.t'));
	$mirror->await(flush => 1);
	is(difference() =~ s/^(?:cannot mirror.*\n?)*//r, '', 'the first load keeps two tables of one name apart');

	kill_mirror();
	$db->query(q{DELETE FROM t WHERE id = 1; SELECT publish('s', '{"op": "TRUNCATE", "schema": "public", "table": "t"}'), publish('s', '7')});
	$db->query("SELECT erase('s', 1, tables => '{t}'); TRUNCATE p_mid; TRUNCATE other.t; ALTER TABLE t ADD added int");
	start();
	is(difference() . scalar $mirror->lines('upsert'), 0, 'an erased DELETE, a TRUNCATE of a partition and a new column take no backfill, and published events are none of its business');

	$db->query("INSERT INTO t (id, v) VALUES (-1, 'poison'), (-2, 'fine')");
	like(difference() . $db->query('SELECT max(error) FROM s_m_ledger'), qr/^lacks public.t \{"id":-1,[^\n]*poison \\000$/, 'a row that the store refuses holds up no other');
	$db->query("UPDATE t SET v = 'cured' WHERE id = -1");
	is(difference(), '', 'and a later change takes its place');

	$db->query(capture('t', ', only_changed => true') . "UPDATE t SET v = 'partial';" . capture('t'));
	is(difference() =~ s/^(?:cannot mirror.*\n?)*//r, '', 'a partial row is not taken for a whole one');

	# A second copy takes over from one that is stopped in a batch and has lost its connection.
	$db->query("INSERT INTO t (id, v) VALUES (-3, 'stall')");
	$mirror->await(stalled => 1);
	$db->query("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE state = 'idle in transaction'; DELETE FROM t WHERE id = -3");
	my ($stalled, $stalled_at) = ($mirror, $applied);
	start(brisk => 1);
	is(difference() . $mirror->stop, 0, 'a second copy takes over');
	($mirror, $applied) = ($stalled, $stalled_at);
	my $before = $mirror->lines('upsert');
	$mirror->signal('CONT');
	$mirror->await(upsert => $before + 2);
	is(difference(), '', 'and what the first then writes is put right');
	is($mirror->stop, 0, 'it stops at SIGTERM');

	$db->query("INSERT INTO t (id) VALUES (-4)");
	start(unflushable => 2);
	is(difference() . $mirror->lines('upsert') . $mirror->stop, 30, 'a flush that fails has its rows again, and no backfill');
	$db->query("INSERT INTO t (id) SELECT generate_series(-12, -10)");
	start(slow => 1.1);
	is(difference() . ($mirror->lines('flush') > 1) . $mirror->stop, 10, 'a slow store gets a batch in parts');

	my %narrow = (nodes => [ [$node] ], stream => 's', consumer => 'narrow', user => 'app');
	my $narrow = StreamRing::Player->new($library, 'mirror', %narrow, tables => ['t']);
	$narrow->await(upsert => $db->query('SELECT count(*) FROM t'));
	is($narrow->stop . join(' ', uniq map { $_->{table} } $narrow->lines('upsert')), '0public.t', 'a mirror can have only some tables');
	$narrow = StreamRing::Player->new($library, 'mirror', %narrow, tables => ['other.t']);
	$narrow->await(error => 1);
	like(($narrow->lines('error'))[0]{message}, qr/not that of a mirror with these tables/, 'and does not take its consumer for one of others');
	$db->query("SELECT drop_consumer('s', 'narrow')");
	return;
}

sub fail_over
{
	my $standby = new_standby($node, 'standby' . ++$serial);
	kill_mirror();
	@servers = ($standby, $node);
	start();
	catch_up($node, $standby);
	$standby->stop;
	$library eq 'python' ? $db->query('TRUNCATE p') : write_some();
	difference();
	$node->stop('immediate');
	$standby->start;
	$standby->promote;
	$node = $standby;
	$db = session($node, user => 'app');
	$mirror->await(sub { $db->query("SELECT count(*) > 0 FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND query ~ 'wait_for'") eq 't' });
	return is(difference(), '', 'what a failover has undone leaves the store');
}

my @share = shuffle sort keys %steps;
$node->safe_psql('postgres', 'CREATE ROLE app LOGIN');
for my $name (StreamRing::Player::libraries())
{
	$library = $name;
	note $library;
	set_up();
	particulars();

	$proxy = StreamRing::Player->new('proxy', '', nodes => [ [$node] ], losing => 'client_mirror_(due|advance)', every => 23);
	@servers = ($proxy);
	start();
	my @names = map { shuffle sort keys %steps } 1 .. (is_long_run() ? 20 : 1);

	# The server takes these steps, so in the quick form the libraries share them.
	@names = splice @share, 0, 6 unless is_long_run();
	while (my @round = splice @names, 0, 3)
	{
		for my $step (@round)
		{
			write_some();
			$steps{$step}->();
		}
		write_some() if rand() < 0.5;
		is(difference(), '', 'after ' . join ', ', @round) or BAIL_OUT('later rounds would say the same');
	}
	fail_over();
	is($mirror->stop, 0, 'it stops');
}

done_testing();
