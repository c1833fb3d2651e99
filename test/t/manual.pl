# Runs every example in README.md and docs/*.md.
#
# A page's ```sql blocks go through one psql, in order, as a superuser, in a new
# database.  The extension is there already, unless the page creates it.  Each
# block must succeed.
#
# A plain or ```text block directly after one is its result, and must match the
# end of what psql printed.  Spacing, rules and row counts are ignored.  "..."
# matches anything in a line, or alone on a line, any lines.  With prose between
# the two, it is an illustration and is not checked.
#
# Comments on the lines before a block, which readers do not see, mark it:
#
#   <!-- error SR001 -->         one statement must fail, with this SQLSTATE; the
#                                result is then lines of the message
#   <!-- file examples/x.py -->  the block, in any language, is quoted from this file
#   <!-- name rollup -->         another test fetches the block by this name
#   <!-- on shard0 shard1 -->    the servers to run it on; see scaling.pl
#
# SQL between a line "<!-- sql" and a line "-->" runs unseen.  A ```pgsql block
# is not run.  Relative links must lead to a file, and to a heading if they name one.

use strict;
use warnings;

use File::Basename;
use PostgreSQL::Test::Utils;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my $table = " a | b\n---+-----\n 1 | one\n 2 | two\n(2 rows)\n";
for my $case (
	[ 1, "a|b\n1 | one\n2 |   two", 'other spacing' ],
	[ 1, "a | b\n...\n2 | t...", 'wildcards' ],
	[ 0, "a | b\n1 | one", 'a missing row' ],
	[ 0, "a | b\n1 | one\n2 | tw", 'a cut value' ],
	[ 0, "a | b\n1 | one\n2 | t.o", 'a single dot' ])
{
	my ($matches, $shown, $name) = @{$case};
	is(0 + StreamRing::Manual::shows($shown, $table),
		$matches, ($matches ? 'a result may have ' : 'a result may not have ') . $name);
}

my $node = new_node('main', extension => 0);

sub check_references
{
	my ($path, $page) = @_;
	my $directory = dirname($path);

	for my $link ($page->links)
	{
		my ($file, $anchor) = split /#/, $link;
		my $target = $file eq '' ? $path : "$directory/$file";
		ok( -e $target
			  && (!$anchor || grep { $_ eq $anchor } StreamRing::Manual->new($target)->anchors),
			"$path links to $link");
	}
	for my $block (grep { $_->{file} } $page->blocks)
	{
		ok(index(slurp_file("$directory/$block->{file}"), $block->{body}) >= 0,
			"$block->{where} is quoted from $block->{file}");
	}
	return;
}

sub run_in_new_database
{
	my ($page) = @_;

	$node->safe_psql('postgres', 'CREATE DATABASE manual');
	my $session = session($node, dbname => 'manual');
	$session->query('CREATE EXTENSION stream_ring')
	  unless grep { $_->{body} =~ /CREATE EXTENSION stream_ring/ } $page->sql_blocks;
	StreamRing::Manual::run($session, $page->sql_blocks);
	$session->quit;

	$node->safe_psql(
		'postgres', q{
		DROP DATABASE manual WITH (FORCE);
		SELECT format('DROP OWNED BY %I', rolname), format('DROP ROLE %I', rolname)
		FROM pg_roles WHERE oid >= 16384 \gexec
	});
	return;
}

for my $path (glob 'README*.md docs/*.md clients/*/README.md')
{
	my $page = StreamRing::Manual->new($path);

	check_references($path, $page);

	# Those pages need several servers, or some trouble.  Tests of the same name run them.
	run_in_new_database($page) if $page->sql_blocks && $path !~ m{^docs/(?:runbook|scaling)[.]md$};
}

done_testing();
