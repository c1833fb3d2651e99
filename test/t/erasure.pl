# What has expired, been trimmed or been erased leaves the stream's file and the
# memory pool, and nothing else does.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $seed = seed();
my $node = new_node(
	'main',
	allows_streaming => 1,
	conf => [
		"search_path = 'public, stream_ring'",
		'stream_ring.max_memory = 16MB',
		'stream_ring.max_streams = 50',
		'stream_ring.sample_seconds = 1',
		'wal_consistency_checking = generic'
	]);
my $db = session($node);

sub sql
{
	my ($sql) = @_;
	return $node->safe_psql('postgres', $sql);
}

sub file_has
{
	my ($stream, $word) = @_;
	my $path = sql("SELECT pg_relation_filepath('streams.$stream')");
	return index(slurp_file($node->data_dir . "/$path"), $word) >= 0 ? 1 : 0;
}

# Each word is a batch of its own, or with $together all are one.
sub publish_words
{
	my ($stream, $together, @words) = @_;
	sql(($together ? 'BEGIN;' : q{})
		  . join(q{}, map { "SELECT publish('$stream', to_json('$_' || repeat('.', 300)));" } @words)
		  . ($together ? 'COMMIT' : q{}));
	return;
}

note 'expired and trimmed bytes';
sql("SELECT create_stream('quiet', compression => 'none'), create_stream('cut', compression => 'none')");
publish_words('quiet', 0, map { "old$_" } 1 .. 100);
publish_words('quiet', 0, 'young');
publish_words('cut', 1, 'first', 'second', 'third');
sql('CHECKPOINT');
ok(file_has('quiet', 'old1.') && file_has('quiet', 'old100') && file_has('cut', 'first'), 'the files have the events');

sql("SELECT trim_stream('quiet', 100), trim_stream('cut', 2)");
sql("SELECT scrub_stream('quiet'), scrub_stream('cut')");
is(file_has('quiet', 'old') . file_has('quiet', 'young'), '01', 'scrub_stream blanks whole pages, and the start of the tail page');
is(file_has('cut', 'first') . file_has('cut', 'second') . file_has('cut', 'third'), '001', 'and trimmed events inside a batch');
is(sql("SELECT seq, left(payload #>> '{}', 5) FROM streams.quiet UNION ALL SELECT seq, left(payload #>> '{}', 5) FROM streams.cut"),
	"101|young\n3|third", 'the rest can be read');

sql("SELECT alter_stream('quiet', retention_seconds => '10 ms')");
my $tries = 0;
sleep 1 while file_has('quiet', 'young') && $tries++ < $PostgreSQL::Test::Utils::timeout_default;
ok(!file_has('quiet', 'young'), 'the sampler blanks what has expired, unasked');

note 'erase, against a model';
my @streams = qw(plain lz4 zstd memory);
sql("SELECT create_stream('plain', compression => 'none'), create_stream('lz4'), create_stream('zstd', compression => '@{[ codec('zstd') ]}'),
            create_stream('memory', durable => false, max_bytes => '4MB')");
$db->query("SELECT setseed(($seed % 1000) / 1000.0)");
$db->query(q{CREATE TABLE model AS
  SELECT n::bigint AS seq, batch, key,
         CASE WHEN random() < 0.2 THEN '1'
              ELSE to_json('said-by-' || key || '-' || repeat(md5(n::text), (random() ^ 8 * 400)::int))::text END AS payload,
         CASE WHEN random() < 0.3 THEN jsonb_build_object('who', 'said-by-' || key || '-') END AS headers
  FROM (SELECT n, CASE WHEN n < 100 THEN n ELSE 100 + n / 90 END AS batch, 'k' || (random() * 9)::int AS key
        FROM generate_series(1, 900) n) e});
for my $stream (@streams)
{
	$db->query(
		"DO \$\$ BEGIN FOR b IN 1 .. 110 LOOP
		   INSERT INTO streams.$stream (key, payload, headers) SELECT key, payload::json, headers FROM model WHERE batch = b ORDER BY seq;
		   COMMIT; END LOOP; END \$\$");
}

sub differences
{
	my ($server, $stream) = @_;
	return $server->safe_psql(
		'postgres', "SELECT count(*) FROM model m FULL JOIN read('$stream', 0, 1e6, '1GB') s USING (seq)
		 WHERE (m.key, m.payload, m.headers, 0) IS DISTINCT FROM (s.key, s.payload::text, s.headers, s.missed)");
}

my $standby = new_standby($node, 'standby');
sql("BEGIN; SELECT erase('plain', 'k1'); ROLLBACK");
is(differences($node, 'plain'), 0, 'an erase that rolls back changes nothing');

for my $key (qw(k3 k7))
{
	my $count = sql("WITH e AS (UPDATE model SET payload = NULL, headers = NULL WHERE key = '$key' RETURNING 1) SELECT count(*) FROM e");
	for my $stream (@streams)
	{
		is(sql("SELECT erase('$stream', '$key')"), $count, "$stream: erase counts the events of $key");
		is(differences($node, $stream), 0, "$stream: they keep their numbers and keys, and no other changes");
	}
}
my $keyless = sql("WITH e AS (UPDATE model SET key = NULL, payload = NULL, headers = NULL WHERE key IN ('k7', 'k8') RETURNING 1) SELECT count(*) FROM e");
for my $stream (@streams)
{
	is(sql("SELECT erase('$stream', keys => '{k7,k8}', keep_key => false)"), $keyless, "$stream: keys go too, also of erased events");
	is(differences($node, $stream), 0, "$stream: and no other changes");
}
is(file_has('plain', 'k8"said') . file_has('plain', 'k9"said'), '01', 'the file has lost the key');
is(sql("SELECT erase('lz4', 'k3')"), 0, 'a second erase finds nothing');
is(file_has('plain', 'said-by-k3') . file_has('plain', 'said-by-k7'), '00', 'the file has lost them at once');
sql('CHECKPOINT');
is(file_has('plain', 'said-by-k4'), 1, 'and has the others');

$node->wait_for_catchup($standby);
is(differences($standby, $_), 0, "$_: so has the standby") for qw(plain lz4 zstd);
$standby->stop;

SKIP:
{
	skip 'this build has no fault points', 6 if ($ENV{STREAM_RING_BUILD} // 'release') eq 'release';
	$db->sqlstate("SET stream_ring.fault_point = 'erase'; SET stream_ring.fault_countdown = 25; SELECT erase('plain', 'k5')");
	crash_and_restart($node);
	is(sql("SELECT events FROM verify_stream('plain')"), 900, 'a failure halfway through a batch, and a crash, leave it whole');
	sql("SELECT erase('plain', 'k5')");
	is(file_has('plain', 'said-by-k5'), 0, 'and erasing again leaves no copy behind');

	for my $ending (qw(error crash))
	{
		sql("SELECT create_stream('$ending', compression => 'none'), publish('$ending', '1')");
		sql("SELECT scrub_stream('$ending')");
		session($node)->sqlstate("SET stream_ring.fault_point = 'journal_page'; SET stream_ring.fault_countdown = 7;
		                          SELECT publish('$ending', to_json(repeat('unfinished', 6000)), 'k')");
		sql('CHECKPOINT');
		crash_and_restart($node) if $ending eq 'crash';
		is(file_has($ending, 'unfinished'), 1, "$ending: an append that is cut short leaves bytes beyond the head");
		is(sql("SELECT erase('$ending', 'k'); SELECT events FROM verify_stream('$ending')") . file_has($ending, 'unfinished'),
			"0\n10", "$ending: which erase removes");
	}
}

# A restored row joins its batch by way of a copy of the page.
my $now = sql('SELECT now()');
sql("SELECT create_stream('joined', compression => 'none');
     INSERT INTO streams.joined VALUES (1, '$now', 'k', '\"said-by-k\"', NULL, 1, false);
     INSERT INTO streams.joined VALUES (2, '$now', 'other', '2', NULL, 1, true);
     SELECT erase('joined', 'k'); CHECKPOINT");
is(file_has('joined', 'said-by-k'), 0, 'no copy of a page outlasts an erase, though the stream has evicted nothing');

# Events that all say the same take more room once some are erased.
for my $codec (has_codecs() ? qw(lz4 zstd) : ())
{
	is( sql("SELECT create_stream('same_$codec', compression => '$codec');
	         SELECT count(publish('same_$codec', to_json(repeat('a', 80)), (random() * 9)::int)) FROM generate_series(1, 1000);
	         SELECT erase('same_$codec', 1) > 0;
	         SELECT count(*) FILTER (WHERE (key = '1') <> (payload IS NULL)) FROM streams.same_$codec"),
		"\n1000\nt\n0", "$codec: a batch of equal events can be erased in");
}

sql("SELECT create_stream('leased'), create_consumer('leased', 'w', partitions => 2), publish('leased', '1', 'ann');
     SELECT nack('leased', 'w', lease, 0) FROM claim('leased', 'w')");
my $lease = sql("SELECT lease FROM claim('leased', 'w')");
sql("SELECT erase('leased', 'ann', keep_key => false)");

my $dump = $node->basedir . '/dump.sql';
$node->command_ok([ 'pg_dump', '-f', $dump, 'postgres' ], 'a dump is taken');
sql('CREATE DATABASE restored');
$node->command_ok([ 'psql', '-Xq', '-v', 'ON_ERROR_STOP=1', '-f', $dump, '-o', '/dev/null', 'restored' ], 'and restored');
is( $node->safe_psql('restored', 'SELECT count(*) FILTER (WHERE payload IS NULL), count(*) FROM streams.zstd'),
	sql('SELECT count(*) FILTER (WHERE payload IS NULL), count(*) FROM model'),
	'erased events are still erased');
is( $node->safe_psql('restored', "SELECT FROM ack_lease('leased', 'w', $lease); SELECT count(*) FROM _held"),
	0, 'a held event that has lost its key is still under its lease');

SKIP:
{
	skip 'this needs fault points', 2 unless has_fault_points();

	# The trim frees lower blocks, so the second erasure puts its copy elsewhere.
	sql("SELECT create_stream('retried', payload_type => 'text', compression => 'none');
	     SELECT publish('retried', repeat('x', 30000)); SELECT publish('retried', 'Wombat', 'k'); SELECT scrub_stream('retried')");
	is(sqlstate($node, at_fault('erase_copied', 'error') . "SELECT erase('retried', 'k')"), 'XX000', 'an erasure fails while it copies pages');
	sql("SELECT trim_stream('retried', 1); SELECT erase('retried', 'k'); CHECKPOINT");
	is(file_has('retried', 'Wombat'), 0, 'the next one blanks those copies');
}

done_testing();
