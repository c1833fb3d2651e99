# Compression: defaults, what the bounds count, mixed codecs, and damage.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => 'the server was built without compression' if !has_codecs();
seed();

# Without the server's checksums, damage must be found by the extension.
my $node = ledger_node('main', allows_streaming => 1, checksums => 0);
my $session = session($node);

$session->query("SELECT create_stream('plain'), create_stream('memory', durable => false, max_bytes => 1000000), create_stream('chosen', compression => 'zstd')");
my $codecs = 'SELECT string_agg(compression, \' \' ORDER BY stream) FROM streams';
is($session->query($codecs), 'zstd none lz4', 'a durable stream defaults to lz4, and a memory-only one to none');
$session->query("SELECT alter_stream('chosen', reset => '{compression}'), alter_stream('memory', compression => 'lz4'), alter_stream('plain', compression => 'none')");
is($session->query($codecs), 'lz4 lz4 none', 'alter_stream changes and resets it');
is($session->sqlstate("SELECT $_, compression => 'gzip')"), '22023', 'an unknown codec is refused') for "create_stream('bad'", "alter_stream('plain'";
like($session->stderr, qr/lz4/, 'and the known ones are named');

sub bytes_of { my ($stream) = @_; return $session->query("SELECT bytes FROM depth WHERE stream = '$stream'"); }

# Each holds 1,000 events of about 1,000 bytes.
my %bytes;
for my $codec (qw(none lz4 zstd))
{
	$session->query("SELECT create_stream('$codec', compression => '$codec'), create_stream('noise_$codec', compression => '$codec', payload_type => 'bytea')");
	my $lsn = $session->query('SELECT pg_current_wal_insert_lsn()');
	$session->query("SELECT publish_batch('$codec', array_agg(to_json(rpad('', 1000, md5(n::text))))) FROM generate_series(1, 100) n;" x 10);
	$bytes{$codec} = bytes_of($codec);
	cmp_ok($session->query("SELECT pg_current_wal_insert_lsn() - '$lsn'"), '<', 250_000, "$codec: the WAL shrinks") if $codec ne 'none';

	$session->query("SELECT publish('noise_$codec', string_agg(sha256(int4send(n)), '')) FROM generate_series(1, 1000) n;");
	is(bytes_of("noise_$codec"), bytes_of('noise_none'), "$codec: a batch that does not shrink takes no more");
	is($session->query("SELECT count(*) FROM read('$codec', 0, 1000, 50500)"), 50, "$codec: a read's limit counts raw bytes");
	is($session->query("SELECT events FROM read_batch('$codec', 0, 1000, 50500)"), 50, "$codec: as does read_batch's");
	is($session->query("SELECT published_bytes > 1000000 FROM streams WHERE stream = '$codec'"), 't', "$codec: and published_bytes");
}
ok($bytes{none} > 1_000_000 && $bytes{lz4} < 150_000 && $bytes{zstd} < $bytes{lz4}, 'depth.bytes is what is stored') or diag explain \%bytes;

for my $durable (qw(true false))
{
	for my $policy (qw(drop_oldest drop_newest reject))
	{
		my $stream = "${policy}_$durable";
		$session->query("SELECT create_stream('$stream', max_bytes => 300000, on_full => '$policy', durable => $durable, compression => 'lz4');"
			  . "SELECT create_consumer('$stream', 'c');" . "SELECT post('$stream', 100, 1000);" x 10);
		is(discrepancies($node, $stream), '', "$stream: max_bytes counts stored bytes, so it holds three times as much");
	}
}
is($session->sqlstate("SELECT post('reject_true', 400, 1000)"), '00000', 'a transaction that fits only when compressed is taken');

$session->query("SELECT create_stream('large'); SELECT post('large', 1, 1000000); SELECT post('large', 3, 0)");
cmp_ok(bytes_of('large'), '<', 50_000, 'an event that is larger than a batch is compressed too');
$session->query("SELECT post('large', 1, 20000000)");
is(discrepancies($node, 'large'), '', 'it comes back whole, as does one of 20 MB');

$session->query("SELECT create_stream('mixed', max_bytes => 400000), create_consumer('mixed', 'c', on_gap => 'skip')");
for (1 .. 60)
{
	my ($codec, $events, $bytes) = (qw(none lz4 zstd)[ rand 3 ], 1 + int rand 100, int 3000 * rand()**3);
	$session->query("BEGIN; SELECT post('mixed', 1); SELECT alter_stream('mixed', compression => '$codec'); SELECT post('mixed', $events, $bytes); COMMIT");
}
$session->query("SELECT trim_stream('mixed', first_seq) FROM depth WHERE stream = 'mixed'");
is(discrepancies($node, 'mixed', evicts => 1), '', 'a stream holds batches of each kind');
my $digest = "SELECT count(*), md5(string_agg(seq || payload::text, '' ORDER BY seq)) FROM";
my $expected = $session->query("$digest streams.mixed");
is($session->query("$digest $_->[0]"), $expected, $_->[1])
  for [ '(SELECT * FROM streams.mixed ORDER BY seq DESC OFFSET 0) s', 'they can be read backwards' ],
  [ "(SELECT seq - 1 FROM streams.mixed) s (position), read('mixed', position, 1)", 'and from any position' ],
  [ "consume('mixed', 'c', 1000000)", 'and consumed' ];

my $standby = new_standby($node, 'standby');
is(ask($standby, "$digest streams.mixed"), $expected, 'a standby reads them');
$standby->stop;
$session->query('VACUUM FULL streams.mixed');
crash_and_restart($node);
is(ask($node, "$digest streams.mixed"), $expected, 'they survive VACUUM FULL and a crash');

# These hold more raw bytes than max_bytes, so a restore must compress to keep them.
ask($node, "SELECT create_stream('retired', max_bytes => 300000);" . "SELECT post('retired', 100, 1000);" x 10 . "SELECT alter_stream('retired', compression => 'none')");
ask($node, "SELECT alter_stream('mixed', compression => 'zstd')");
my $inventory = inventory($node);
for my $form ([ 'copied', [] ], [ 'inserted', ['--inserts'] ])
{
	my ($target, $options) = @{$form};
	dump_and_restore($node, $target, dump => [ @{$options}, '--exclude-table-data=ledger' ]);
	same_inventory(inventory($node, $target), $inventory, "$target: a restore keeps every event");
	is(ask($node, "$codecs WHERE stream IN ('none', 'lz4', 'zstd')", $target), 'lz4 none zstd', "$target: and the codecs");
}

# The stream is full of batches that its present codec would make larger.
my $fill = "SELECT publish_batch('s', array_agg(to_json(rpad('', 600, md5(random()::text))))) FROM generate_series(1, 100);" x 60;
for my $codec (qw(lz4 none))
{
	ask($node, "CREATE DATABASE to_$codec");
	ask($node, "CREATE EXTENSION stream_ring; SELECT create_stream('s', max_bytes => 65536, compression => 'zstd'); $fill"
		  . "SELECT alter_stream('s', compression => '$codec')", "to_$codec");
	dump_and_restore($node, "from_$codec", from => "to_$codec", dump => ['--rows-per-insert=30']);

	is(ask($node, "$digest streams.s", "from_$codec"), ask($node, "$digest streams.s", "to_$codec"),
		"a restore keeps every event of a full stream that was changed to a weaker codec, $codec");
}

$session = session($node);
my (%files, %digests);
for my $stream (map { ("lz4_$_", "zstd_$_") } 1 .. 12)
{
	$session->query("SELECT create_stream('$stream', compression => '" . $stream =~ s/_.*//r . "');" . "SELECT post('$stream', 100, 300);" x 8);
	($files{$stream}, $digests{$stream}) = split /\n/, $session->query("SELECT pg_relation_filepath('streams.$stream'); $digest streams.$stream");
}
$node->stop;
for my $stream (sort keys %files)
{
	my $file = $node->data_dir . "/$files{$stream}";
	my $bytes = slurp_file($file);

	# The last page but one is full of batches.  Its first bytes are headers.
	my ($last_page) = grep { substr($bytes, $_ * 8192 + 200, 1000) =~ /[^\0]/ } reverse 0 .. length($bytes) / 8192 - 1;
	substr($bytes, ($last_page - 1) * 8192 + 200 + int rand 7900, 1) ^= chr(1 << int rand 8);
	truncate $file, 0 or die "could not truncate: $!";
	append_to_file($file, $bytes);
}
$node->start;
$session = session($node);
for my $stream (sort keys %files)
{
	my @answers = map { $session->sqlstate("$digest $_") eq '00000' && $session->stdout eq $digests{$stream} ? 'right' : $session->stderr =~ /HINT/ ? 'error' : 'wrong' }
	  "read('$stream')", "streams.$stream";
	like($session->sqlstate("SELECT verify_stream('$stream')") . " @answers", qr/^XX001(?: error| right){2}$/, "$stream: damage is a clear error, and no wrong event");
}
unlike(slurp_file($node->logfile), qr/PANIC|terminated by signal/, 'the server never crashed');

done_testing();
