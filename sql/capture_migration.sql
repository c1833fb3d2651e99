-- Migrations after which a mirror could be wrong with nothing to say so.

\pset format unaligned
\pset tuples_only on
SELECT stream_ring.create_stream('changes'), stream_ring.create_consumer('changes', 'test');
CREATE TEMP VIEW news AS
  SELECT concat_ws(' ', payload->>'op', payload->>'table', payload->>'new', payload->>'condition', payload->>'rows_changed')
  FROM stream_ring.consume('changes', 'test', auto_ack => true);
CREATE SCHEMA shop;
SET search_path = shop, stream_ring;

-- A column that one command drops and adds has lost its values.
CREATE TABLE people (id int NOT NULL, phone text, card text);
INSERT INTO people VALUES (1, '555', '4242');
SELECT capture_table('people', 'changes', exclude => '{card}');
ALTER TABLE people DROP card, ADD card text;
TABLE news;
ALTER TABLE people DROP phone, ADD phone text;
TABLE news;
SELECT cause FROM captures;

-- This setting alone does not make a session a restore.
SET check_function_bodies = off;
ALTER TABLE people ADD PRIMARY KEY (id);
RESET check_function_bodies;
TABLE news;

-- What an event trigger writes has the new shape, so it follows the ALTER.
CREATE FUNCTION log_command() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO people VALUES (2); END';
CREATE EVENT TRIGGER log_command ON ddl_command_end EXECUTE FUNCTION log_command();
ALTER TABLE people ADD age int;
DROP EVENT TRIGGER log_command;
TABLE news;

-- A mirror cannot pick out the rows of a hash partition, or of one by a column
-- that it lacks, whose values must not show either.
CREATE TABLE hashed (id int PRIMARY KEY) PARTITION BY HASH (id);
CREATE TABLE half PARTITION OF hashed FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE listed (id int, secret text) PARTITION BY LIST (secret);
CREATE TABLE one PARTITION OF listed FOR VALUES IN ('hush');
SELECT capture_table('hashed', 'changes'), capture_table('listed', 'changes', exclude => '{secret}');
TRUNCATE half, one;
TABLE news;
SELECT table_name, needs_backfill, cause FROM captures WHERE table_name <> 'shop.people' ORDER BY 1;

-- An empty table has no rows to change.  One with rows in any partition has.
CREATE TABLE fresh (id int PRIMARY KEY) PARTITION BY LIST (id);
CREATE TABLE fresh_one PARTITION OF fresh FOR VALUES IN (1);
CREATE TABLE fresh_two PARTITION OF fresh FOR VALUES IN (2);
SELECT capture_table('fresh', 'changes');
ALTER TABLE fresh ADD a int DEFAULT 1;
SELECT needs_backfill FROM captures WHERE table_name = 'shop.fresh';
INSERT INTO fresh VALUES (2);
ALTER TABLE fresh ADD b int DEFAULT 1;
TABLE news;
SELECT drop_stream('changes');

SET client_min_messages = warning;
DROP SCHEMA shop CASCADE;
SELECT stream_ring.drop_stream('changes');
