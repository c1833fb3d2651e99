# docs/testing.md and docs/migrations.md: their Django and Alembic projects under
# the real tools, and what the pages promise of cleaners and schema files.

use strict;
use warnings;

use IPC::Run;
use PostgreSQL::Test::RecursiveCopy;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', extension => 0);
my $page = StreamRing::Manual->new('docs/testing.md');

# The projects run as a role that is no superuser, set up as the pages say.
ask($node, 'CREATE ROLE app LOGIN CREATEDB; CREATE EXTENSION stream_ring; GRANT CREATE ON SCHEMA streams TO app', 'template1');

# Django 5 hangs in --parallel under the way of starting processes that Python 3.14 prefers.
my $launcher = q{import multiprocessing, runpy, sys
multiprocessing.set_start_method('fork')
runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)};

# Runs a module of Debian's Python, which need not be first in PATH, and returns what it printed.
sub python
{
	my ($name, @arguments) = @_;
	local @ENV{qw(PGHOST PGPORT PGUSER PYTHONDONTWRITEBYTECODE)} = ($node->host, $node->port, 'app', 1);
	my $output = '';
	ok(IPC::Run::run([ '/usr/bin/python3', '-c', $launcher, @arguments ], \undef, '&>', \$output), $name) or diag $output;
	return $output;
}

sub django
{
	my (@command) = @_;
	return python("django-admin @command", 'django', @command, qw(--pythonpath docs/examples/django_app --settings settings));
}

sub new_shop
{
	return ask($node, 'SET client_min_messages = warning; DROP DATABASE IF EXISTS shop; CREATE DATABASE shop OWNER app');
}

# Each event that the consumer has yet to see: its op, and its row or whether rows changed.
sub news
{
	my ($database) = @_;
	return ask(
		$node, q{SELECT concat_ws(' ', payload->>'op', payload->'new', payload->'rows_changed')
		FROM stream_ring.consume('orders', 'search', auto_ack => true)}, $database // 'shop') =~ s/\n/, /gr;
}

sub alerts
{
	return ask($node, 'SELECT alert FROM stream_ring.alerts', 'shop');
}

new_shop();
django(qw(migrate shop 0002));
ask($node, "INSERT INTO shop_order (item, card) VALUES ('tea', '4242')", 'shop');
django(qw(migrate shop 0003));
is(news(), 'INSERT {"id":1,"item":"tea"}, ALTER false, ALTER true', "Django's changes to captured columns are announced");
is(alerts(), 'backfill_needed', 'a field with a default asks for a backfill');
django('migrate');
is(news() . alerts(), 'BACKFILL_START, READ {"id":1,"product":"tea","paid":false}, BACKFILL_END', 'which a migration can run');
django(qw(makemigrations --check --dry-run));
django(qw(flush --no-input));
is(news(), 'TRUNCATE', 'flush keeps the consumer, and tells it');
like(django(qw(test shop --no-input), @{$_}), qr/Ran 3 tests/, 'all the tests ran') for [], [qw(--parallel 2)];

# Going back would drop the extension, which is not this role's.
ask($node, 'ALTER ROLE app SUPERUSER');
django(qw(migrate shop zero));
ask($node, 'ALTER ROLE app NOSUPERUSER');

my $project = PostgreSQL::Test::Utils::tempdir() . '/alembic_app';
PostgreSQL::Test::RecursiveCopy::copypath('docs/examples/alembic_app', $project);

sub alembic
{
	my (@command) = @_;
	return python("alembic @command", 'alembic.config', '--config', "$project/alembic.ini", @command);
}

# The upgrade that --autogenerate writes.
sub generated
{
	alembic(qw(revision --autogenerate --rev-id 3 --message next));
	my ($upgrade) = slurp_file("$project/versions/3_next.py") =~ /def upgrade(.*)def downgrade/s;
	unlink "$project/versions/3_next.py";
	return $upgrade;
}

new_shop();
alembic(qw(upgrade 1));
ask($node, "INSERT INTO orders (item) VALUES ('tea')", 'shop');
alembic(qw(upgrade head));
is( news() . alerts(),
	'INSERT {"id":1,"item":"tea"}, ALTER true, BACKFILL_START, READ {"id":1,"item":"tea","paid":false}, BACKFILL_END',
	"Alembic's migration is announced and backfilled");
unlike(generated(), qr/op[.]/, 'with the filter, --autogenerate finds nothing to change');
my $unfiltered = slurp_file("$project/env.py") =~ s/, include_name=include_name//r;
unlink "$project/env.py";
append_to_file("$project/env.py", $unfiltered);
like(generated(), qr/drop_table[(]'orders', schema='streams'[)]/, 'without it, it would drop the stream');
alembic(qw(downgrade base));
is(ask($node, 'SELECT count(*) FROM stream_ring.streams', 'shop'), 0, 'the downgrade leaves no stream');

# Cleaners, with a consumer that lags and another that has a failed event.
new_shop();
ask($node, $page->sql('setup') . "SELECT stream_ring.create_consumer('orders', 'team', partitions => 2)", 'shop');
my $every_table = q{SELECT format('%I.%I', schemaname, tablename) AS name FROM pg_tables
	WHERE schemaname NOT IN ('pg_catalog', 'information_schema')};
my $fresh = q{INSERT INTO orders VALUES (1, 'fresh');
	SELECT attempt, missed, payload->'new'->>'item' FROM stream_ring.claim('orders', 'team')};
for my $cleaner (
	[ 'one TRUNCATE', "SELECT 'TRUNCATE ' || string_agg(name, ', ') || ' RESTART IDENTITY CASCADE' FROM ($every_table) t" ],
	[ 'a TRUNCATE for each table', "SELECT 'TRUNCATE ' || name || ' CASCADE' FROM ($every_table) t ORDER BY name DESC" ],
	[   'TRUNCATE in a replica session',
		"SET session_replication_role = replica; SELECT 'TRUNCATE ' || name FROM ($every_table) t ORDER BY name"
	])
{
	my ($name, $commands) = @{$cleaner};
	ask($node, "INSERT INTO orders VALUES (2, 'stale'), (3, 'stale');
		SELECT stream_ring.nack('orders', 'team', lease, 3600) FROM stream_ring.claim('orders', 'team', 1)", 'shop');
	is(sqlstate($node, "$commands \\gexec\n" . $page->sql('reset'), dbname => 'shop'), '00000', "$name of every table runs");
	is(ask($node, $fresh, 'shop') . ' ' . news() . alerts(),
		'1|0|fresh INSERT {"id":1,"item":"fresh"}', 'consumers and capture survive it, and see only the next test');
}

ask($node, 'CREATE DATABASE from_schema TEMPLATE template0');
dump_and_restore($node, 'from_schema', from => 'shop', dump => [qw(--schema-only --no-owner --no-privileges)]);
is(ask($node, $fresh, 'from_schema') . ' ' . news('from_schema'),
	'1|0|fresh INSERT {"id":1,"item":"fresh"}', 'a schema file carries the stream, its consumers and its capture');

done_testing();
