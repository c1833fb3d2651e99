# Streams that earlier releases stored and dumped still open.  test/formats/save
# made them, and says what they hold.

use strict;
use warnings;

use Config;
use File::Basename qw(basename);
use IO::Uncompress::Gunzip qw(gunzip);
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my @formats = grep { -d } glob 'test/formats/*';
ok(scalar @formats, 'there are saved formats');

# As pg_upgrade would, put the files' WAL positions and transactions in the past.
my $node = ledger_node('main', start => 0, checksums => 0);
system_or_bail('pg_resetwal', '--next-wal-file=000000010000001000000000', '--epoch=1', $node->data_dir);
$node->start;
local $ENV{PGCLIENTENCODING} = 'UTF8';

sub check_saved
{
	my ($database, $version) = @_;
	my ($first, $events) = split /[|]/, ask($node, "SELECT first_seq, events FROM depth WHERE stream = 'saved'", $database);
	ok($first > 400 && $first < 480, "$database: the stream has wrapped around");
	is( ask(
			$node, q{
			SELECT string_agg(seq::text, ' ') FROM read_text('saved')
			WHERE payload = format('{"n": %s, "pad": "%s"}', seq, repeat('é', seq::integer % 10 * 100))
				AND key IS NOT DISTINCT FROM CASE WHEN seq % 3 > 0 THEN 'key ' || seq END}, $database),
		join(' ', $first .. 490, 496 .. 500), "$database: it has its events, and not the void ones");
	is( ask(
			$node, q{
			SELECT string_agg(seq::text, ' ') FROM streams.saved
			WHERE headers IS DISTINCT FROM CASE WHEN seq % 4 = 0 THEN jsonb_build_object('trace', seq::text) END
				OR txn <> seq - (seq - 1) % 5 OR last_in_txn <> (seq % 5 = 0)}, $database),
		'', "$database: they have their headers and transactions")
	  if $version >= 2;
	is(ask($node, "SELECT seq FROM streams.saved WHERE key = 'key 484'", $database), 484, "$database: a filter finds an event");
	is(ask($node, "SELECT events FROM verify_stream('saved')", $database), $events, "$database: its pages verify");
	is(ask($node, "SELECT missed FROM read('saved', 0, 1, on_gap => 'skip')", $database), $first - 1, "$database: it knows what it evicted");
	is(ask($node, "SELECT publish('saved', '0'); SELECT count(*), sum(missed) FROM read('saved', 490)", $database),
		'6|0', "$database: it takes a new event");
	return ask($node, "SELECT md5(string_agg(s::text, '')) FROM streams.saved s WHERE seq BETWEEN 480 AND 500", $database);
}

sub check_origins
{
	my ($database) = @_;
	my $head = '{"op":"INSERT","schema":"public","table":"t"';
	is( ask(
			$node, q{
			SET stream_ring_internal.with_facts = on;
			SELECT string_agg(headers->>1, ' ') FROM read('origins')}, $database),
		"capture $head capture publish capture capture $head", "$database: events have their origins, erased ones too");
	is( ask(
			$node, q{
			SELECT FROM create_consumer('origins', 'w', partitions => 1) \gset
			SELECT string_agg(seq::text, ' '), min(lease) AS lease FROM claim('origins', 'w') \gset
			SELECT FROM ack_lease('origins', 'w', :lease) \gset
			SELECT min(lease) AS lease FROM claim('origins', 'w') \gset
			SELECT FROM ack_lease('origins', 'w', :lease) \gset
			SELECT :'string_agg', string_agg(seq::text, ' ') FROM claim('origins', 'w')}, $database),
		'1 2|4 5 6 7', "$database: only the captured TRUNCATE is a barrier");
	return;
}

for my $format (@formats)
{
	my $version = basename($format);
	next if $version >= 2 && !has_codecs();    # its sample has compressed batches
	my ($dumped, $stored) = map { $_ . $version } qw(dump_ file_);
	ask($node, "CREATE DATABASE $_") for $dumped, $stored;

	gunzip("$format/dump.sql.gz", \my $dump) or die "could not read $format";
	ask($node, $dump, $dumped);
	is(ask($node, 'SELECT consumer, acked_seq, on_gap, partitions FROM consumers ORDER BY 1', $dumped),
		"behind|0|skip|\ncurrent|480|error|\nworkers|500|error|2", "$dumped: the consumers are back");
	my $events = check_saved($dumped, $version);
	is(ask($node, "SELECT count(*) FROM consume('saved', 'current')", $dumped), 16, "$dumped: a consumer carries on");
	check_origins($dumped) if $version >= 3;

  SKIP:
	{
		skip 'the file is from a 64-bit little-endian server with 8 kB pages', 1
		  unless $Config{byteorder} eq '12345678' && ask($node, 'SHOW block_size') == 8192;
		ask($node, "CREATE EXTENSION stream_ring; SELECT create_stream('saved', 3e9, 65536, dedupe_ids => 50)", $stored);
		my %files = ('relation.gz' => stream_file($node, 'saved', $stored));
		if ($version >= 3)
		{
			ask($node, "SELECT create_stream('origins', 3e9, 65536)", $stored);
			$files{'origins.gz'} = stream_file($node, 'origins', $stored);
		}
		$node->stop;
		gunzip("$format/$_", $files{$_}) or die "could not read $format/$_" for keys %files;
		$node->start;
		check_origins($stored) if $version >= 3;

		is(check_saved($stored, $version), $events, "$stored: the file and the dump agree, also on times");
		crash_and_restart($node);
		is( ask($node,
				"SELECT publish('saved', to_json(id), dedupe_id => id) FROM unnest('{500,470,493,100}'::integer[]) id;
				SELECT string_agg(payload::text, ' ') FROM read('saved', 500)", $stored),
			'0 493 100', "$stored: it remembers the latest committed dedupe ids");
	}
}

done_testing();
