# Databases that are not in UTF8.

use strict;
use warnings;

use PostgreSQL::Test::Utils;
use StreamRing::Ledger;
use StreamRing::Test;
use Test::More;

my $node = ledger_node('main');

# This file is in UTF8, so the server converts for LATIN1 and not for SQL_ASCII.
local $ENV{PGCLIENTENCODING} = 'UTF8';
my $events = q{SELECT key, payload->>'é' FROM read('café'); SELECT payload FROM read_text('thé');
	SELECT consumer, acked_seq FROM consumers; SELECT payload->'new'->>'clé' FROM read('changes')};
my $expected = "clé|déjà vu\nclé|à\ncrème\nconsommé|1\nbrûlée";

for my $encoding (qw(latin1 sql_ascii))
{
	ask($node, "CREATE DATABASE $_ ENCODING '$encoding' TEMPLATE template0") for $encoding, "${encoding}_copy";
	ask(
		$node, q{
		CREATE EXTENSION stream_ring;
		SELECT create_stream('café', dedupe_ids => 10), create_stream('thé', payload_type => 'text'), create_stream('changes');
		SELECT publish('café', '{"é": "déjà vu"}', 'clé', 'é'), publish('thé', 'crème');
		SELECT publish_batch('café', '[{"é": "repeated"}, {"é": "à"}]', '{clé,clé}', '{é,è}');
		SELECT create_consumer('café', 'consommé'); SELECT ack('café', 'consommé', 1);
		CREATE TABLE desserts ("clé" text PRIMARY KEY);
		CREATE TRIGGER to_stream AFTER INSERT ON desserts FOR EACH ROW EXECUTE FUNCTION capture('changes');
		INSERT INTO desserts VALUES ('brûlée')}, $encoding);
	is(ask($node, $events, $encoding), $expected, "$encoding: names, keys and payloads");

	# What the server's own operator cannot read must not get in.
	my $session = session($node, dbname => $encoding);
	for my $escape ('\u0041', '\u00e9', '\u20ac', '\ud83d\ude00', '\u0000')
	{
		my $readable = $session->sqlstate(qq{SELECT '["$escape"]'::json->>0}) eq '00000';
		my $accepted = $session->sqlstate(qq{BEGIN; SELECT publish('café', '["$escape"]'); ROLLBACK}) eq '00000';
		is($accepted, $readable, "$encoding: $escape is taken only if ->> can read it");
	}
	dump_and_restore($node, "${encoding}_copy", from => $encoding);
	is(ask($node, $events, "${encoding}_copy"), $expected, "$encoding: after a restore");
}

# The first event of each of ten keys is leased at the dump.
my $lease = ask(
	$node, q{
	SELECT create_stream('jobs'), create_consumer('jobs', 'pool', partitions => 2);
	SELECT count(publish('jobs', '1', 'clé' || n % 20 || repeat('é', n % 2))) FROM generate_series(1, 40) n \gset
	SELECT max(lease) FROM claim('jobs', 'pool', 10, 3600, max_per_key => 1)}, 'latin1');
my $work = q{SELECT ack_lease('jobs', 'pool', lease), string_agg(seq::text, ' ') FROM claim('jobs', 'pool') GROUP BY lease;};
my $drain = sub { join ' ', sort { $a <=> $b } ask($node, $work x 20, 'converted') =~ /(\d+)/g };

dump_and_restore($node, 'converted', from => 'latin1');
is($drain->(), join(' ', 11 .. 20, 31 .. 40), 'in another encoding, a lease still holds its keys back');
ask($node, "SELECT ack_lease('jobs', 'pool', $lease)", 'converted');
is($drain->(), join(' ', 21 .. 30), 'until it ends');
ask($node, "SELECT drop_stream('jobs')", 'converted');
is(ask($node, $events, 'converted'), $expected, 'a restore converts LATIN1 to UTF8');
is(ask($node, "SELECT octet_length(payload) FROM read_text('thé')", 'latin1'), 5, 'events are stored in the encoding of their database');
is(ask($node, q{SELECT publish('thé', E'\xff\xfe'); SELECT md5(payload) = md5('\xfffe'::bytea) FROM read_text('thé', 1)}, 'sql_ascii'),
	't', 'SQL_ASCII takes any bytes');

done_testing();
