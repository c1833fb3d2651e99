-- Capture: who may create a trigger, and whose code runs when it fires.

\pset format unaligned
\pset tuples_only on
CREATE ROLE regress_capture_owner;
CREATE ROLE regress_capture_maker;
CREATE ROLE regress_capture_writer;
CREATE SCHEMA app AUTHORIZATION regress_capture_owner;
GRANT USAGE ON SCHEMA app TO PUBLIC;
SET search_path = app;
SELECT stream_ring.create_stream('changes');
SELECT stream_ring.create_stream('private');
SELECT stream_ring.create_consumer('changes', 'test');
CREATE TEMP VIEW new_rows AS
  SELECT payload->'new' FROM stream_ring.consume('changes', 'test', auto_ack => true);

SET ROLE regress_capture_owner;
CREATE TABLE orders (id int) PARTITION BY LIST (id);
CREATE TABLE first PARTITION OF orders FOR VALUES IN (1);
GRANT TRIGGER, SELECT (id) ON orders, first TO regress_capture_maker;
GRANT INSERT ON orders TO regress_capture_writer;

-- The creator needs SELECT on the whole table, every row of it, and INSERT on
-- the stream.
\set capture_orders 'CREATE OR REPLACE TRIGGER t AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION stream_ring.capture'
SET ROLE regress_capture_maker;
:capture_orders('changes');
\echo :SQLSTATE
RESET ROLE;
GRANT SELECT ON orders TO regress_capture_maker;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
SET ROLE regress_capture_maker;
:capture_orders('changes');
RESET ROLE;
ALTER TABLE orders DISABLE ROW LEVEL SECURITY;
SET ROLE regress_capture_maker;
\set VERBOSITY sqlstate
:capture_orders('changes');
RESET ROLE;
GRANT INSERT ON streams.changes TO regress_capture_maker;
SET ROLE regress_capture_maker;
:capture_orders('changes');

-- Replacing the trigger is checked afresh.
:capture_orders('private');

-- Adding a partition takes no rights on the stream.
SET ROLE regress_capture_owner;
CREATE TABLE second PARTITION OF orders FOR VALUES IN (2);

-- A role with only INSERT on the table gets its rows published, and still
-- cannot read the stream or publish to it.
SET ROLE regress_capture_writer;
INSERT INTO orders VALUES (1), (2);
SELECT stream_ring.read('changes');
SELECT stream_ring.publish('changes', '{}');
\set VERBOSITY default
RESET ROLE;
TABLE new_rows;

-- A type's owner can make a cast to json, which to_json runs as its caller.
SET ROLE regress_capture_owner;
CREATE TYPE mood AS ENUM ('glad');
CREATE TYPE wrapped AS (moods mood[]);
CREATE FUNCTION mood_json(mood) RETURNS json LANGUAGE sql AS $$ SELECT to_json('cast by ' || current_user) $$;
CREATE CAST (mood AS json) WITH FUNCTION mood_json(mood);
CREATE TABLE moods (plain mood DEFAULT 'glad', nested wrapped DEFAULT ROW('{glad}'));
GRANT INSERT ON moods TO regress_capture_writer;
RESET ROLE;
CREATE TRIGGER t AFTER INSERT ON moods FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');

-- Capture does not run it, at any depth.
INSERT INTO moods DEFAULT VALUES;
TABLE new_rows;

-- It runs a superuser's cast, as the writer, for as long as that holds.
ALTER ROLE regress_capture_owner SUPERUSER;
SET ROLE regress_capture_writer;
INSERT INTO moods DEFAULT VALUES;
RESET ROLE;
ALTER ROLE regress_capture_owner NOSUPERUSER;
SET ROLE regress_capture_writer;
INSERT INTO moods DEFAULT VALUES;
RESET ROLE;
ALTER FUNCTION mood_json OWNER TO CURRENT_USER;
SET ROLE regress_capture_writer;
INSERT INTO moods DEFAULT VALUES;
RESET ROLE;
TABLE new_rows;

-- A cast may fail, which undoes its work but not the write.  It may itself
-- change the catalogs and fire capture.
CREATE OR REPLACE FUNCTION mood_json(mood) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
  RAISE NOTICE 'cast under DateStyle %', current_setting('datestyle');
  INSERT INTO orders VALUES (2);
  RAISE 'cast failed';
END $$;
SET datestyle = 'German, DMY';
INSERT INTO moods DEFAULT VALUES;
SHOW datestyle;
CREATE OR REPLACE FUNCTION mood_json(mood) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
  ALTER FUNCTION mood_json COST 5;
  INSERT INTO orders VALUES (1);
  RETURN '"busy"';
END $$;
INSERT INTO moods DEFAULT VALUES;
DROP CAST (mood AS json);
INSERT INTO moods DEFAULT VALUES;
TABLE new_rows;

SET client_min_messages = warning;
DROP SCHEMA app CASCADE;
SELECT stream_ring.drop_stream('changes'), stream_ring.drop_stream('private');
DROP ROLE regress_capture_owner, regress_capture_maker, regress_capture_writer;
