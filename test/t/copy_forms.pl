# The forms of COPY that came with PostgreSQL 19, on a stream and a captured table.

use strict;
use warnings;

use PostgreSQL::Test::Cluster;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

plan skip_all => 'these forms need PostgreSQL 19' if PostgreSQL::Test::Cluster->new('probe')->pg_version->major < 19;

my $node = ledger_node('main');
ask(
	$node, q{
	CREATE TABLE t (id int PRIMARY KEY, n int);
	SELECT create_stream('s'), create_stream('changes'), capture_table('t', 'changes')});

sub copy_in
{
	my ($target, $rows) = @_;
	my $file = PostgreSQL::Test::Utils::tempdir() . '/rows.csv';
	append_to_file($file, "first heading\nsecond heading\n$rows\n");
	return sqlstate($node, "COPY $target FROM '$file' (FORMAT csv, HEADER 2, ON_ERROR set_null)");
}

is(copy_in('streams.s (key, payload)', "a,1\nb,2"), '00000', 'COPY publishes');
is(copy_in('streams.s (key, payload)', "c,3\nd,{"), '22004', 'a bad payload that becomes null is refused');
is( ask($node, 'COPY streams.s (seq, key, payload) TO STDOUT (FORMAT json)'),
	qq({"seq":1,"key":"a","payload":1}\n{"seq":2,"key":"b","payload":2}),
	'a stream is copied out as JSON');

copy_in('t', "1,10\n2,many");
is( ask($node, q{SELECT string_agg((payload->'new')::text, ' ' ORDER BY seq) FROM streams.changes}),
	'{"id":1,"n":10} {"id":2,"n":null}', 'capture publishes the null that was stored');

done_testing();
