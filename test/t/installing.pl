# Installing and updating run as a superuser, in a database that may be another role's.

use strict;
use warnings;

use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

# A closer match than the server's format() for calls that the scripts make.
my $trap = q{CREATE FUNCTION stream_ring.format(text, text, text) RETURNS text LANGUAGE plpgsql
	AS $$BEGIN RAISE 'trap ran as %', current_user; END$$};
my $unsafe = qr/^42501 .*schema "(\w+)" is not safe for extension stream_ring/s;
my $rights = q{
	SELECT string_agg(DISTINCT relnamespace::regnamespace || '.' || relname || ' ' || privilege, ', ')
	FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE,TRIGGER}'::text[]) privilege
	WHERE relnamespace::regnamespace::text ~ '^stream' AND has_table_privilege('tenant', oid, privilege);
	SELECT string_agg(DISTINCT proname, ', ') FROM pg_proc
	WHERE pronamespace::regnamespace::text ~ '^stream' AND NOT has_function_privilege('tenant', oid, 'EXECUTE')};

sub tenants_database
{
	my ($node, $name, $setup) = @_;
	ask($node, "CREATE DATABASE $name OWNER tenant");
	ask($node, $setup, $name);
	return;
}

my $node = ledger_node('main');
ask($node, 'CREATE ROLE tenant');
my $number = 0;
for my $case (
	[ 'a schema of another role', "SET ROLE tenant; CREATE SCHEMA stream_ring; $trap", qr/belongs to role tenant/ ],
	[ 'even an empty one', 'SET ROLE tenant; CREATE SCHEMA stream_ring', qr/belongs to role tenant/ ],
	[ "one of the database's owner", 'CREATE SCHEMA stream_ring AUTHORIZATION pg_database_owner', qr/pg_database_owner/ ],
	[ 'streams', 'SET ROLE tenant; CREATE SCHEMA streams', qr/"streams"/ ],
	[ 'stream_ring_internal', 'SET ROLE tenant; CREATE SCHEMA stream_ring_internal', qr/"stream_ring_internal"/ ],
	[ 'a schema that others may create in', 'CREATE SCHEMA stream_ring; GRANT CREATE ON SCHEMA stream_ring TO PUBLIC',
		qr/REVOKE CREATE ON SCHEMA stream_ring FROM PUBLIC/ ],
	[ 'one that was taken over with what was in it',
		"CREATE SCHEMA stream_ring AUTHORIZATION pg_database_owner; SET ROLE pg_database_owner; $trap; RESET ROLE; ALTER SCHEMA stream_ring OWNER TO CURRENT_USER",
		qr/It has function stream_ring[.]/ ])
{
	my ($name, $setup, $reason) = @{$case};
	my $database = 'case_' . ++$number;
	tenants_database($node, $database, $setup);
	my $error = error_of($node, 'CREATE EXTENSION stream_ring', $database);
	like($error, $unsafe, "refused: $name");
	like($error, $reason, 'with the reason');
}

tenants_database($node, 'prepared', 'CREATE SCHEMA stream_ring; ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO tenant, PUBLIC;
	ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO tenant, PUBLIC; CREATE EXTENSION stream_ring WITH SCHEMA stream_ring');
is( ask(
		$node, q{
		SELECT count(*) > 5, count(*) FILTER (WHERE has_table_privilege('tenant', oid, 'UPDATE, DELETE, TRIGGER')),
			has_table_privilege('tenant', '_held', 'SELECT'), has_table_privilege('tenant', 'depth', 'SELECT'),
			has_schema_privilege('tenant', 'stream_ring_internal', 'CREATE')
		FROM pg_class WHERE relnamespace = 'stream_ring'::regnamespace AND relkind IN ('r', 'v')}, 'prepared'),
	't|0|f|t|f', "a superuser's schema will do, and default privileges do not open our tables");
is(ask($node, 'DROP EXTENSION stream_ring; BEGIN; SET search_path = public; CREATE EXTENSION stream_ring; SHOW search_path; COMMIT', 'prepared'),
	'public', "the caller's search path is kept");

for my $release ([ '1.0.0', released_install('1.0.0') ], [ '1.1.0', released_install('1.1.0') ])
{
	my ($version, $install) = @{$release};
	next unless $install;
	my $old = new_node("old_$version" =~ tr/./_/r, install_path => $install, extension => 0);
	ask($old, 'CREATE ROLE tenant');
	tenants_database($old, 'shop', "SET ROLE tenant; CREATE SCHEMA stream_ring; RESET ROLE; CREATE EXTENSION stream_ring; SET ROLE tenant; $trap");
	$old->stop;
	use_install($old, undef);
	$old->start;

	my $update = 'ALTER EXTENSION stream_ring UPDATE';
	like(error_of($old, $update, 'shop'), $unsafe, "the update from $version is refused too");
	ask($old, 'ALTER SCHEMA stream_ring OWNER TO CURRENT_USER', 'shop');
	like(error_of($old, $update, 'shop'), $unsafe, "while the role's function is there");
	ask($old, 'ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO tenant, PUBLIC', 'shop');
	ask($old, 'ALTER DEFAULT PRIVILEGES REVOKE ALL ON FUNCTIONS FROM PUBLIC', 'shop');
	is(sqlstate($old, "DROP FUNCTION stream_ring.format; $update", dbname => 'shop'), '00000', 'and then goes through');
	is(ask($old, $rights, 'shop'), ask($node, $rights), 'default privileges neither add rights to what is new, nor take any');
	$old->stop;
}

done_testing();
