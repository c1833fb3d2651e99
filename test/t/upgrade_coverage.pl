# Release 1.1.0 captures tables whose rows it cannot all see.  Such captures
# outlast an update and a dump, and are shown for what they are.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Test;
use Test::More;

plan skip_all => "release 1.1.0 is built from git's history, which is not here" unless released_install('1.1.0');

my $node = new_node('main', install_path => released_install('1.1.0'), conf => "search_path = 'public, stream_ring'");
$node->safe_psql(
	'postgres', q{
	SELECT create_stream('s');
	CREATE FOREIGN DATA WRAPPER nowhere; CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
	CREATE TABLE plain (id int); CREATE TABLE later (id int);
	CREATE UNLOGGED TABLE fleeting (id int);
	CREATE TABLE parent (id int); CREATE TABLE child () INHERITS (parent);
	CREATE TABLE spread (id int) PARTITION BY LIST (id); CREATE FOREIGN TABLE away PARTITION OF spread DEFAULT SERVER far;
	SELECT capture_table(t, 's') FROM unnest('{plain,later,fleeting,parent,spread}'::regclass[]) t;
	CREATE TRIGGER by_hand AFTER INSERT ON away FOR EACH ROW EXECUTE FUNCTION capture('s')});
my $dump = PostgreSQL::Test::Utils::tempdir() . '/dump';
$node->command_ok([ 'pg_dump', '--format=custom', "--file=$dump", $node->connstr('postgres') ], 'release 1.1.0 makes a dump');

$node->stop;
use_install($node, undef);
$node->start;
is( sqlstate(
		$node, q{
		INSERT INTO parent VALUES (1); INSERT INTO fleeting VALUES (1);
		ALTER TABLE later SET UNLOGGED; DROP TABLE later}),
	'00000', 'before the update, capture works');
$node->safe_psql('postgres', 'ALTER EXTENSION stream_ring UPDATE; CREATE DATABASE restored');
$node->command_ok([ 'pg_restore', '--exit-on-error', '--jobs=2', '--dbname=' . $node->connstr('restored'), $dump ], 'the dump restores');

for my $database (qw(postgres restored))
{
	is( $node->safe_psql($database, 'SELECT substr(table_name, 8), state, needs_backfill FROM captures WHERE table_name !~ $$later$$ ORDER BY 1'),
		"away|ended|f\nfleeting|capturing|t\nparent|ended|f\nplain|capturing|f\nspread|ended|f",
		"$database: the view tells which captures are not right");
	is($node->safe_psql($database, "SELECT string_agg(alert, ' ' ORDER BY alert) FROM alerts WHERE alert ~ 'capture|backfill'"),
		'backfill_needed capture_ended', "$database: and so do the alerts");
}

done_testing();
