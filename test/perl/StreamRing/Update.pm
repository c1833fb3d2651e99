
=pod

=head1 NAME

StreamRing::Update - what the tests of ALTER EXTENSION UPDATE share

=over

=cut

package StreamRing::Update;

use strict;
use warnings;

use Carp;
use Exporter 'import';
use IPC::Run;
use StreamRing::Ledger;

## no critic (ProhibitAutomaticExportation)
our @EXPORT = qw(catalog_is_new dumped_rights);
## use critic

# Every object of the extension in full, and the rights that it was born with.
my $catalog = q{
	SET search_path = pg_catalog;
	CREATE TEMP VIEW members AS
		SELECT classid, objid FROM pg_depend WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'stream_ring');
	SELECT extversion, ARRAY(SELECT c::regclass::text FROM unnest(extconfig) c ORDER BY 1), extcondition FROM pg_extension WHERE extname = 'stream_ring';
	SELECT nspname FROM pg_namespace WHERE nspname ~ '^stream';
	SELECT pg_describe_object(classid, objid, 0), obj_description(objid, classid::regclass::name) FROM members;
	SELECT pg_describe_object(classoid, objoid, objsubid), ARRAY(SELECT a::text FROM unnest(initprivs) a ORDER BY 1)
		FROM pg_init_privs WHERE privtype = 'e';
	SELECT oid::regprocedure, md5(pg_get_functiondef(oid)) FROM pg_proc WHERE (tableoid, oid) IN (TABLE members) AND prokind <> 'a';
	SELECT oid::regclass, relpersistence, relreplident, reloptions, relrowsecurity, md5(pg_get_viewdef(oid)) FROM pg_class WHERE relnamespace::regnamespace::text ~ '^stream_';
	SELECT attrelid::regclass, attnum, attname, format_type(atttypid, atttypmod), attnotnull, attcollation, pg_get_expr(adbin, adrelid)
		FROM pg_attribute JOIN pg_class c ON c.oid = attrelid LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
		WHERE attnum > 0 AND (relnamespace::regnamespace::text ~ '^stream_' OR relname IN ('unused', 'bytes'));
	SELECT oid::regtype, typtype, typinput, typoutput, typreceive, typsend, typlen, typbasetype::regtype,
		ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder)
		FROM pg_type t WHERE (tableoid, oid) IN (TABLE members);
	SELECT castsource::regtype, casttarget::regtype, castfunc::regprocedure, castcontext, castmethod
		FROM pg_cast WHERE (tableoid, oid) IN (TABLE members);
	SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid IN (SELECT objid FROM members);
	SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint WHERE conrelid IN (SELECT objid FROM members);
	SELECT pg_get_triggerdef(oid), tgenabled FROM pg_trigger WHERE tgrelid IN (SELECT objid FROM members) AND NOT tgisinternal;
	SELECT evtname, evtevent, evtfoid::regproc, evtenabled, evttags FROM pg_event_trigger;
	SELECT amname, amhandler FROM pg_am};

=item catalog_is_new($node)

Tests that the database C<postgres> has the catalog of a new installation.  It
must have a stream C<unused>, and a bytea stream C<bytes>.

=cut

sub catalog_is_new
{
	my ($node) = @_;
	ask($node, 'CREATE DATABASE fresh');
	ask($node, "CREATE EXTENSION stream_ring; SELECT create_stream('unused'), create_stream('bytes', payload_type => 'bytea')", 'fresh');
	return same_inventory((map { [ split /\n/, ask($node, $catalog, $_) ] } qw(postgres fresh)), 'the catalog is that of a new installation');
}

=item dumped_rights($node)

The users' own changes of rights, as pg_dump finds them.

=cut

sub dumped_rights
{
	my ($node) = @_;
	IPC::Run::run([ 'pg_dump', '--schema-only', $node->connstr('postgres') ], '>', \my $dump) or croak 'pg_dump failed';
	my %lines = map { s/(FUNCTION \S+)[(].*[)]/$1/r => 1 } $dump =~ /^((?:GRANT|REVOKE) .*)/mg;
	return [ sort keys %lines ];
}

=back

=cut

1;
