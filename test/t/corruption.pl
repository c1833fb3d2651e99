# A damaged file gives a clear error, never a crash or a wrong event, and
# verify_stream finds it.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

seed();
my $block = 8192;

sub damage
{
	my ($file, $change) = @_;
	my $bytes = slurp_file($file);
	$change->($bytes);
	truncate $file, 0 or die "could not truncate: $!";
	append_to_file($file, $bytes);
	return;
}

sub flip
{
	my ($offset) = @_;
	return sub { substr($_[0], $offset, 1) ^= chr(1 << int rand 8) };
}

sub put
{
	my ($number, $source) = @_;
	return sub { substr $_[0], $number * $block, $block, $source->($_[0]) };
}

# Block 0 is the meta page.  A page's own header is bytes 24 to 63, and the
# first batch's header follows it.
my %damage = (
	'meta page header' => flip(33),
	'meta page contents' => flip(90),
	'meta page zeroed' => put(0, sub { "\0" x $block }),
	'page header' => flip(3 * $block + 24 + int rand 40),
	'batch state' => flip($block + 64),
	'batch header' => flip($block + 65 + int rand 39),
	'event length' => flip($block + 104),
	'page zeroed' => put(3, sub { "\0" x $block }),
	'page of noise' => put(3, sub { pack 'C*', map { rand 256 } 1 .. $block }),
	'page misplaced' => put(3, sub { substr $_[0], 2 * $block, $block }),
	'page torn' => sub { substr $_[0], 3.5 * $block, $block / 2, "\0" x ($block / 2) },
	'last page zeroed' => sub { substr $_[0], -$block, $block, "\0" x $block },
	'file cut short' => sub { $_[0] = substr $_[0], 0, 4 * $block },
	map { ("random bit $_" => flip((1 + int rand 6) * $block + 24 + int rand $block - 24)) } 1 .. 12);
my @names = sort keys %damage;

# Each stream gets enough batches of 50 events to fill the pages that are damaged.
for my $case ([ 1, 'none', 10 ], [ 0, 'none', 10 ], has_codecs() ? [ 0, 'lz4', 30 ] : ())
{
	my ($checksums, $compression, $batches) = @{$case};
	my $kind = "checksums $checksums, compression $compression";
	my $published = 50 * $batches;
	my $node = ledger_node("checksums_${checksums}_$compression", checksums => $checksums);
	my $session = session($node);
	my (%files, %events);
	my $read = sub { "SELECT seq, published_at, key, md5(payload) FROM read_text('$_[0]', 0, $published)" };
	for my $stream (map({ "s$_" } 0 .. $#names), 'intact')
	{
		$session->query("SELECT create_stream('$stream', compression => '$compression');" . "SELECT post('$stream', 50);" x $batches);
		$events{$stream} = $session->query($read->($stream));
		$files{$stream} = $node->data_dir . '/' . $session->query("SELECT pg_relation_filepath('streams.$stream')");
	}
	my @id_streams = qw(settled unsettled);
	$session->query("SELECT create_stream('$_', dedupe_ids => 10); SELECT publish('$_', '1', dedupe_id => 1)") for @id_streams;
	$session->query('VACUUM streams.settled');
	my @id_files = map { stream_file($node, $_) } @id_streams;
	$node->stop;
	damage($_, flip($block + 33)) for @id_files;
	damage($files{"s$_"}, $damage{ $names[$_] }) for 0 .. $#names;
	$node->start;

	$session = session($node);
	for my $i (0 .. $#names)
	{
		my ($stream, $name) = ("s$i", "$kind, $names[$i]");
		is($session->sqlstate("SELECT verify_stream('$stream')"), 'XX001', "$name: verify_stream finds it");

		# Some damage lies where a read has no need to look.
		my $state = $session->sqlstate($read->($stream));
		ok($state eq 'XX001' || $state eq '00000' && $session->stdout eq $events{$stream}, "$name: no wrong event")
		  or diag $state, ' ', $session->stderr;
		$session->sqlstate("SELECT post('$stream'); TABLE streams.$stream; VACUUM streams.$stream; VACUUM FULL streams.$stream");
	}
	for my $ids (@id_streams)
	{
		is($session->sqlstate("SELECT $_"), 'XX001', "$kind, page of $ids dedupe ids: $_")
		  for "verify_stream('$ids')", "publish('$ids', '1', dedupe_id => 1)";
		like($session->stderr, qr/HINT: .*dedupe_ids to 0/, 'whose hint is to forget them') if !$checksums;
		$session->query("SELECT alter_stream('$ids', dedupe_ids => $_)") for 0, 10;
		is($session->query("SELECT publish_batch('$ids', '[2]', dedupe_ids => '{2}'); SELECT events FROM verify_stream('$ids')"),
			"1\n2", 'which mends it, and keeps the events');
	}
	is($session->query("SELECT array_agg(stream) @> '{intact}' FROM depth"), 't', 'the views still show healthy streams');
	like($session->stderr, qr/WARNING: .*leaving out stream "s\d+"/, 'and name those that they leave out');
	is($session->sqlstate('TABLE alerts; TABLE delivery_age; TABLE eviction_gaps; TABLE audit'), '00000', 'and alerts go on');
	is($session->query($read->('intact')), $events{intact}, 'other streams are unharmed');

	# The hint for a damaged page of events is TRUNCATE.
	for my $i (grep { $names[$_] !~ /^(meta|random)/ } 0 .. $#names)
	{
		$session->sqlstate("TRUNCATE streams.s$i; SELECT post('s$i', 200) \\gset
			SELECT count(*), min(seq) > $published, sum(missed) >= $published FROM read('s$i', 0, on_gap => 'skip')");
		is($session->stdout . $session->stderr,
			'200|t|t', "$kind, $names[$i]: TRUNCATE mends it, and readers are told of the loss");
	}
	is($session->sqlstate("SELECT drop_stream('s' || n) FROM generate_series(0, $#names) n"), '00000', 'any damaged stream can be dropped');
	unlike(slurp_file($node->logfile), qr/PANIC|terminated by signal/, 'the server never crashed');
	$node->stop;
}

done_testing();
