# The client libraries in an application's transaction, with each driver and ORM.
# Then each is built, installed outside the checkout, and runs its README.

use strict;
use warnings;

use Cwd;
use IPC::Run;
use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Manual;
use StreamRing::Test;
use Test::More;

my $node = new_node('main', conf => "search_path = 'public, stream_ring'");
my $scratch = PostgreSQL::Test::Utils::tempdir();
my ($built, $modules) = split /:/, $ENV{NODE_PATH};
my $python = '/usr/bin/python3';
local @ENV{qw(PGHOST PGPORT PGUSER PGDATABASE HOME)} = ($node->host, $node->port, ask($node, 'SELECT current_user'), 'postgres', $scratch);

sub shell
{
	my ($name, $command) = @_;
	my ($out, $err);
	ok(IPC::Run::run([ 'bash', '-ec', "cd '$scratch'; $command" ], \undef, \$out, \$err), $name) or diag $out, $err;
	return $out;
}

ask($node, q{
	SELECT create_stream(kind, payload_type => kind, dedupe_ids => 10) FROM unnest('{json,text,bytea}'::text[]) kind;
	SELECT create_stream('full', max_events => 1, on_full => 'reject'), create_consumer('text', 'all', partitions => 1);
	SELECT create_consumer('json', 'sevens', partitions => 1, headers => '{"tenant": 7}')});

# Prisma would fetch the engine of its migrations, which is not used here.
my $source = getcwd();
shell('Prisma generates its client', "ln -s '$modules' node_modules; cp '$source/test/clients/schema.prisma' .
	CHECKPOINT_DISABLE=1 PRISMA_SCHEMA_ENGINE_BINARY=/bin/true node node_modules/prisma/build/index.js generate");
for my $command ("node '$source/test/clients/calls.js' '$scratch/client'", "$python '$source/test/clients/calls.py'")
{
	for my $line (split /\n/, shell('the calls run to the end', $command))
	{
		my ($name, $got, $expected) = split /\t/, $line;
		is($got, $expected, $name);
	}
}
unlink "$scratch/node_modules";

sub runs_readme
{
	my ($library, $suffix, @command) = @_;
	my $readme = StreamRing::Manual->new("clients/$library/README.md");
	my ($out, $err) = ('', '');

	ask($node, "SET client_min_messages = warning; SELECT drop_stream('emails', true);" . join '', map { $_->{body} } $readme->sql_blocks);
	for my $block (grep { $_->{name} } $readme->blocks)
	{
		unlink my $path = "$scratch/app/$block->{name}.$suffix";
		append_to_file($path, $block->{body});
	}
	shell("$library publishes as its README says", "@command app/publish.$suffix");
	my $worker = IPC::Run::start([ @command, "$scratch/app/work.$suffix" ], \undef, \$out, \$err);
	$worker->pump while $out !~ /\n/ && $worker->pumpable;
	await($node, "SELECT lag_events = 0 FROM delivery_age WHERE consumer = 'mailer'") if $out;
	$worker->signal('TERM');
	return is(($worker->finish ? '' : 'failed') . $out . $err, "Welcome, ada\@example.com\n", 'and its worker gets the event, and stops');
}

# Nothing is fetched: the dependencies are Debian's, and those that the tests have from npm.
delete local @ENV{qw(NODE_PATH PYTHONPATH)};
shell('npm packs the library, and installs it', "cp -rL '$built/stream-ring' package; ln -s '$modules' package/node_modules; rm -r package/dist
	(cd package; npm pack --offline); mkdir app; cd app; echo '{}' >package.json
	npm install --offline --install-links=false --no-audit --no-fund --ignore-scripts ../package/*.tgz '$modules/pg' '$modules/\@types/pg'
	test -f node_modules/stream-ring/dist/index.d.ts");
runs_readme('node', 'mjs', 'node');

my $pip = '-m pip install --quiet --no-index --no-build-isolation';
shell('Python builds an archive, and installs it', "mkdir -p repository/clients; cp -r '$source/clients/python' repository/clients
	(cd repository; git init -q; git add .; git -c user.name=test -c user.email=test\@example.com commit -qm test)
	$python -m build --no-isolation --outdir dist repository/clients/python
	$python -m venv --system-site-packages --without-pip wheel; wheel/bin/python $pip dist/*.whl; test -f wheel/lib/*/site-packages/stream_ring/py.typed");
runs_readme('python', 'py', "$scratch/wheel/bin/python");
shell('it installs from a git URL too',
	"$python -m venv --system-site-packages --without-pip url; url/bin/python $pip 'git+file://$scratch/repository#subdirectory=clients/python'");
runs_readme('python', 'py', "$scratch/url/bin/python");

done_testing();
