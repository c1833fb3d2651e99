-- Capture: misuse, and the tie between a trigger and its stream.

\pset format unaligned
\pset tuples_only on
SELECT stream_ring.create_stream('changes');
SELECT stream_ring.create_stream('binary', payload_type => 'bytea');
CREATE TABLE people (id int PRIMARY KEY, name text, secret text);
CREATE VIEW people_view AS TABLE people;

-- The wrong kind of trigger.
CREATE TRIGGER t BEFORE INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
\echo :SQLSTATE
CREATE TRIGGER t INSTEAD OF INSERT ON people_view FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER t AFTER INSERT OR TRUNCATE ON people EXECUTE FUNCTION stream_ring.capture('changes');
\echo :SQLSTATE
CREATE TRIGGER t AFTER UPDATE ON people REFERENCING OLD TABLE AS old_rows
  EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER t AFTER DELETE ON people EXECUTE FUNCTION stream_ring.capture('changes');
SELECT stream_ring.capture();
\echo :SQLSTATE
DROP VIEW people_view;

-- The wrong stream.
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture();
\echo :SQLSTATE
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('missing');
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('binary');
\echo :SQLSTATE

-- The wrong options.
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'omit=secret');
\echo :SQLSTATE
CREATE TRIGGER t AFTER INSERT ON people
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'exclude=name', 'exclude=secret');
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=id,,name');
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=id,nmae');
\echo :SQLSTATE
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'key=ctid');
SELECT count(*) FROM pg_trigger WHERE tgrelid = 'people'::regclass;

-- Excluding a column does not take it out of the key.
CREATE TRIGGER t AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'exclude=id');

-- An excluded column stays so under a new name, and can be dropped.
CREATE OR REPLACE TRIGGER t AFTER INSERT ON people
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'exclude=secret');
INSERT INTO people VALUES (1, 'Ann', 'hidden');
ALTER TABLE people RENAME secret TO password;
INSERT INTO people VALUES (2, 'Bob', 'hidden');
ALTER TABLE people DROP password;
INSERT INTO people VALUES (3, 'Cat');

-- A trigger replaced in the middle of a statement holds from the next one.
CREATE FUNCTION hide_names() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  CREATE OR REPLACE TRIGGER t AFTER INSERT ON people
    FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=id');
  RETURN 'Dan';
END $$;
BEGIN;
INSERT INTO people VALUES (4, hide_names());
INSERT INTO people VALUES (5, 'Eve');
COMMIT;
DROP FUNCTION hide_names;
SELECT payload->'new' FROM stream_ring.read('changes');

-- A stream that a trigger feeds is dropped only with the trigger.
\set VERBOSITY sqlstate
SELECT stream_ring.drop_stream('changes');
\set VERBOSITY default
DROP TABLE streams.changes;

-- Replacing the trigger moves the tie, for its partitions too.
CREATE TABLE parts (id int) PARTITION BY LIST (id);
CREATE TABLE part PARTITION OF parts DEFAULT;
CREATE TRIGGER t AFTER INSERT ON parts FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
SELECT stream_ring.create_stream('other');
CREATE OR REPLACE TRIGGER t AFTER INSERT ON parts FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('other');
DROP TABLE streams.changes CASCADE;
INSERT INTO people VALUES (6);
INSERT INTO parts VALUES (1);
SELECT payload FROM stream_ring.read('other');

-- A trigger without the tie was never checked; nor is a new partition's copy.
DELETE FROM pg_depend WHERE classid = 'pg_trigger'::regclass AND refobjid = 'streams.other'::regclass;
CREATE TABLE part_two PARTITION OF parts FOR VALUES IN (2);
INSERT INTO parts VALUES (2);
\echo :SQLSTATE

DROP TABLE people, parts;
SELECT stream_ring.drop_stream('other'), stream_ring.drop_stream('binary');
