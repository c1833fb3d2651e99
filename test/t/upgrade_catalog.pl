# Each earlier release updates to the catalog of a new installation.  If this fails
# after a change to sql/install, the change needs a step; see test/tools/README.md.

use strict;
use warnings;

use File::Basename qw(basename);
use StreamRing::Ledger;
use StreamRing::Test;
use StreamRing::Update;
use Test::More;

my @releases = map { basename($_) } glob 'sql/upgrade/[0-9]*';
plan skip_all => "releases are built from git's history, which is not here" unless released_install($releases[0]);

for my $release (@releases)
{
	my $node = new_node("from_$release" =~ tr/./_/r,
		install_path => released_install($release), extension => 0, conf => "search_path = 'public, stream_ring'");

	# The server's record of the extension's own rights goes on naming this role.
	ask(
		$node, q{
		CREATE ROLE founder SUPERUSER; SET ROLE founder; CREATE EXTENSION stream_ring; RESET ROLE;
		REASSIGN OWNED BY founder TO CURRENT_USER; DROP OWNED BY founder; DROP ROLE founder;
		SELECT create_stream('unused'), create_stream('bytes', payload_type => 'bytea')});
	$node->stop;
	use_install($node, undef);
	$node->start;
	is(error_of($node, 'ALTER EXTENSION stream_ring UPDATE'), '00000 ', "release $release is updated");
	catalog_is_new($node);
	$node->stop;
}

done_testing();
