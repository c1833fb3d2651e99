# docs/examples/search.py keeps its index, also through its own death.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my $node = new_node('main');
my $file = PostgreSQL::Test::Utils::tempdir() . '/index.db';
local @ENV{qw(PGHOST PGPORT PGUSER PGDATABASE)} = ($node->host, $node->port, ask($node, 'SELECT current_user'), 'postgres');

# Runs it until it has done all, and returns the rows that have the word.
sub search
{
	my ($word) = @_;
	my $mirror = IPC::Run::start([ '/usr/bin/python3', 'docs/examples/search.py', $file ], \undef, '>&', \my $errors);

	await($node, "SELECT to_regclass('changes_search_ledger') IS NOT NULL");
	await($node, "SELECT bool_and(backfill_state = 'done') FROM stream_ring.captures");
	await($node, 'SELECT lag_events = 0 FROM stream_ring.delivery_age');
	await($node, 'SELECT count(due) = 0 FROM changes_search_ledger');
	$mirror->signal('KILL');
	$mirror->finish;
	my ($query) = slurp_file('docs/examples/search.py') =~ /(SELECT source, key .* MATCH)/;
	my ($rows) = run_command(
		[ '/usr/bin/python3', '-c', 'import sqlite3, sys; print(*sorted(map(" ".join, sqlite3.connect(sys.argv[1]).execute(sys.argv[2]))), sep=", ")', $file, "$query '$word'" ]);
	return $errors . $rows;
}

ask($node, StreamRing::Manual->new('docs/libraries.md')->sql('mirror_setup'));
ask($node, "INSERT INTO products VALUES (1, 'green tea'), (2, 'coffee'), (3, 'black tea')");
is(search('tea'), 'public.products 1, public.products 3', 'rows are found by their words');
ask($node, "DELETE FROM products WHERE id = 1; UPDATE products SET name = 'iced tea' WHERE id = 2");
is(search('tea'), 'public.products 2, public.products 3', 'changes follow');
ask($node, 'ALTER TABLE products DROP CONSTRAINT products_pkey, ADD region int DEFAULT 7, ADD PRIMARY KEY (region, id)');
is(search('tea'), 'public.products [7,2], public.products [7,3]', 'as does a wider key');

done_testing();
