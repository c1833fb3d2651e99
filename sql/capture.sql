-- Capture: the events that each kind of change gives.

\pset format unaligned
\pset null '(none)'
SELECT stream_ring.create_stream('changes');
SELECT stream_ring.create_consumer('changes', 'test');
CREATE TEMP VIEW new_events AS
  SELECT key, payload FROM stream_ring.consume('changes', 'test', auto_ack => true);
CREATE SCHEMA shop;
SET search_path = shop;

-- Row triggers, and TRUNCATE.
CREATE TABLE orders (id int PRIMARY KEY, item text);
CREATE TRIGGER to_stream AFTER INSERT OR UPDATE OR DELETE ON orders
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER truncate_to_stream AFTER TRUNCATE ON orders
  EXECUTE FUNCTION stream_ring.capture('changes');
INSERT INTO orders VALUES (1, 'tea'), (2, NULL);
UPDATE orders SET id = 3, item = 'coffee' WHERE id = 1;
DELETE FROM orders WHERE id = 2;
INSERT INTO orders VALUES (3, 'milk') ON CONFLICT (id) DO UPDATE SET item = excluded.item;
COPY orders FROM stdin;
4	copied
\.
TRUNCATE orders;
TABLE new_events;

-- Only what commits is published.
BEGIN;
INSERT INTO orders VALUES (1, 'rolled back');
ROLLBACK;
BEGIN;
INSERT INTO orders VALUES (1, 'kept');
SAVEPOINT s;
INSERT INTO orders VALUES (2, 'rolled back');
ROLLBACK TO s;
COMMIT;
TABLE new_events;

-- A deferred trigger fires in time for the commit.
DROP TRIGGER to_stream ON orders;
CREATE CONSTRAINT TRIGGER to_stream AFTER INSERT ON orders INITIALLY DEFERRED
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
INSERT INTO orders VALUES (2, 'deferred');
TABLE new_events;
DROP TABLE orders;

-- Statement triggers give the same events.
CREATE TABLE orders (id int PRIMARY KEY, item text);
CREATE TRIGGER inserts AFTER INSERT ON orders REFERENCING NEW TABLE AS new_rows
  EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER updates AFTER UPDATE ON orders REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
  EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER deletes AFTER DELETE ON orders REFERENCING OLD TABLE AS old_rows
  EXECUTE FUNCTION stream_ring.capture('changes');
INSERT INTO orders VALUES (1, 'tea'), (2, 'coffee');
UPDATE orders SET id = 10 - id;
UPDATE orders SET item = 'none' WHERE false;
MERGE INTO orders USING (VALUES (9), (8), (7)) AS v (id) ON orders.id = v.id
  WHEN MATCHED AND v.id = 9 THEN DELETE
  WHEN MATCHED THEN UPDATE SET item = 'merged'
  WHEN NOT MATCHED THEN INSERT VALUES (v.id, 'new');
TABLE new_events;

-- Two triggers read one transition table; without OLD TABLE there is no "old".
CREATE TRIGGER updates_again AFTER UPDATE ON orders REFERENCING NEW TABLE AS new_rows
  EXECUTE FUNCTION stream_ring.capture('changes');
UPDATE orders SET item = 'twice' WHERE id = 7;
TABLE new_events;
DROP TABLE orders;

-- Rows stay paired when the transition tables spill to disk.
SELECT stream_ring.create_stream('bulk');
CREATE TABLE numbers AS SELECT n FROM generate_series(1, 20000) n;
CREATE TRIGGER updates AFTER UPDATE ON numbers REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
  EXECUTE FUNCTION stream_ring.capture('bulk');
SET work_mem = '64kB';
UPDATE numbers SET n = -n;
RESET work_mem;
SELECT count(*) FILTER (WHERE (payload->'new'->>'n')::int = -(payload->'old'->>'n')::int) AS paired, count(*)
FROM stream_ring.read('bulk', max_events => 100000);
DROP TABLE numbers;
SELECT stream_ring.drop_stream('bulk');

-- Keys: none, one column, several in the key's order, chosen, and null.
CREATE TABLE keyed (a text, b int, c timestamptz, d tstzrange);
CREATE TRIGGER to_stream AFTER INSERT ON keyed
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=');
SET timezone = 'Asia/Tokyo';
PREPARE add_row AS
  INSERT INTO keyed VALUES ('say "hi"', $1, '2024-01-02 03:04:05+00', '[2024-01-02 00:00+00,)');
EXECUTE add_row(1);
ALTER TABLE keyed ADD PRIMARY KEY (b) INCLUDE (a) DEFERRABLE;
EXECUTE add_row(2);
ALTER TABLE keyed DROP CONSTRAINT keyed_pkey, ADD PRIMARY KEY (c, b, a);
EXECUTE add_row(3);
CREATE OR REPLACE TRIGGER to_stream AFTER INSERT ON keyed
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=', 'key=a');
EXECUTE add_row(4);
CREATE OR REPLACE TRIGGER to_stream AFTER INSERT ON keyed
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=', 'key=');
EXECUTE add_row(5);
CREATE OR REPLACE TRIGGER to_stream AFTER INSERT ON keyed
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=', 'key=d');
EXECUTE add_row(6);
INSERT INTO keyed VALUES ('', 7, now(), NULL);
SHOW timezone;
RESET timezone;
SELECT key FROM new_events;
DEALLOCATE add_row;
DROP TABLE keyed;

-- columns= and exclude= take names as SQL does.
CREATE TABLE people (id int PRIMARY KEY, "Full, ""Name""" text, email text, secret text);
CREATE TRIGGER chosen AFTER INSERT ON people
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'columns=EMAIL, "Full, ""Name"""');
CREATE TRIGGER rest AFTER INSERT ON people
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'exclude=secret,email');
INSERT INTO people VALUES (1, 'Ann', 'ann@example.com', 'hidden');
TABLE new_events;
DROP TABLE people;

-- DDL is noticed within a transaction, and so is its rollback.  The old row
-- predates the added column, and shows its default.
CREATE TYPE size AS (width int);
CREATE TABLE things (id int PRIMARY KEY, gone text, size size, twice int GENERATED ALWAYS AS (id * 2) STORED);
CREATE TRIGGER to_stream AFTER INSERT OR UPDATE ON things
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
BEGIN;
INSERT INTO things VALUES (1, 'soon', ROW(5));
ALTER TABLE things DROP COLUMN gone, ADD COLUMN colour text DEFAULT 'red';
UPDATE things SET colour = 'blue';
ALTER TYPE size ADD ATTRIBUTE height int;
INSERT INTO things VALUES (2, ROW(6, 7));
SAVEPOINT s;
ALTER TABLE things RENAME colour TO shade;
INSERT INTO things VALUES (3);
ROLLBACK TO s;
INSERT INTO things VALUES (4);
ALTER TABLE things RENAME TO stuff;
ALTER TABLE stuff ALTER colour DROP DEFAULT, ALTER colour TYPE int USING length(colour);
INSERT INTO stuff (id, colour) VALUES (5, 9);
ALTER SCHEMA shop RENAME TO store;
INSERT INTO store.stuff VALUES (6);
ALTER SCHEMA store RENAME TO shop;
COMMIT;
TABLE new_events;
DROP TABLE stuff;
DROP TYPE size;

-- Partitions report their root, in its column order.
CREATE TABLE sales (id int, region text, amount int, PRIMARY KEY (region, id)) PARTITION BY LIST (region);
CREATE TRIGGER to_stream AFTER INSERT OR UPDATE OR DELETE ON sales
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TABLE north PARTITION OF sales FOR VALUES IN ('north') PARTITION BY RANGE (id);
CREATE TABLE north_low PARTITION OF north DEFAULT;
CREATE TABLE south (amount int, gone int, region text NOT NULL, id int NOT NULL);
ALTER TABLE south DROP COLUMN gone;
ALTER TABLE sales ATTACH PARTITION south FOR VALUES IN ('south');
INSERT INTO sales VALUES (1, 'north', 10);
INSERT INTO south VALUES (20, 'south', 2);
UPDATE sales SET region = 'south' WHERE id = 1;
ALTER TABLE sales RENAME TO takings;
INSERT INTO north_low VALUES (3, 'north', 30);
TABLE new_events;

-- A statement trigger pairs the two halves of a move between partitions, unless
-- a row is lost on the way.
DROP TRIGGER to_stream ON takings;
CREATE TRIGGER updates AFTER UPDATE ON takings REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows
  EXECUTE FUNCTION stream_ring.capture('changes');
UPDATE takings SET region = 'south' WHERE id = 3;
TABLE new_events;
CREATE FUNCTION skip_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
CREATE TRIGGER refuse BEFORE INSERT ON north_low FOR EACH ROW WHEN (NEW.id = 2) EXECUTE FUNCTION skip_row();
UPDATE takings SET region = 'north' WHERE id < 3;
TABLE new_events;

-- TRUNCATE of a partition says which; a detached table is its own root.
CREATE TRIGGER truncate_to_stream AFTER TRUNCATE ON north_low EXECUTE FUNCTION stream_ring.capture('changes');
TRUNCATE north_low;
ALTER TABLE takings DETACH PARTITION north;
TRUNCATE north_low;
TABLE new_events;
DROP TABLE takings, north;
DROP FUNCTION skip_row;

-- TOASTed values, compressed or not, are whole in both rows, changed or not.
CREATE TABLE documents (id int, packed text, plain bytea, tree jsonb, list int[]);
ALTER TABLE documents ALTER plain SET STORAGE EXTERNAL;
INSERT INTO documents
SELECT 1, repeat('a "line"' || chr(10), 50000), convert_to(repeat('xyz', 20000), 'UTF8'),
       jsonb_object_agg(n, md5(n::text)), array_agg(n)
FROM generate_series(1, 5000) n;
CREATE TABLE copies AS TABLE documents;
CREATE TRIGGER to_stream AFTER UPDATE OR DELETE ON documents
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
UPDATE documents SET id = id;
DELETE FROM documents;
SELECT payload->>'op' AS op, payload->>'new' = to_json(c)::text AS new, payload->>'old' = to_json(c)::text AS old
FROM new_events, copies c;
DROP TABLE documents, copies;

-- A json value that a JSON stream refuses becomes a string; a text stream
-- takes it as it is.
SELECT stream_ring.create_stream('raw', payload_type => 'text');
CREATE TABLE notes (a json, b json[], c jsonb);
CREATE TRIGGER to_stream AFTER INSERT OR UPDATE ON notes
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER to_raw AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('raw', 'columns=a');
INSERT INTO notes (a, b) VALUES
  ('{"nul": "\u0000"}', ARRAY['1', '"\ud83d"']::json[]),
  ('"\ude00"', NULL),
  ('"\ud83d\u0041"', NULL),
  ('["\ud83d\ude00", "\\u0000", "\u00e9\"["]', NULL);
UPDATE notes SET a = '{}' WHERE b IS NOT NULL;
SELECT payload, payload->'new'->>'a' AS a FROM new_events;
SELECT payload FROM stream_ring.read_text('raw') LIMIT 1;

-- So does one that would nest the event more than 1000 deep.
INSERT INTO notes (a, c)
SELECT nested::json, nested::jsonb
FROM generate_series(998, 999) depth, concat(repeat('[', depth), repeat(']', depth)) nested;
SELECT json_typeof(payload->'new'->'a') AS a, json_typeof(payload->'new'->'c') AS c, payload->'new_stringified' AS listed
FROM new_events;
DROP TABLE notes;
SELECT stream_ring.drop_stream('raw');

-- A row or key that is too large follows the stream's policy.
SELECT stream_ring.create_stream('lossy', max_bytes => 65536);
SELECT stream_ring.create_stream('lossless', max_bytes => 65536, on_full => 'reject');
CREATE TABLE wide (id text, body text);
CREATE TRIGGER to_stream AFTER INSERT ON wide
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('lossy', 'key=id', 'columns=body');
INSERT INTO wide VALUES ('before', '');
INSERT INTO wide VALUES ('large', repeat('x', 100000)), (repeat('k', 70000), '');
INSERT INTO wide VALUES ('after', '');
SELECT key, missed FROM stream_ring.read('lossy', 1, on_gap => 'skip');
CREATE OR REPLACE TRIGGER to_stream AFTER INSERT ON wide
  FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('lossless');
\set VERBOSITY sqlstate
INSERT INTO wide VALUES ('large', repeat('x', 100000));
\set VERBOSITY default
SELECT count(*) FROM wide;
DROP TABLE wide;
SELECT stream_ring.drop_stream('lossy'), stream_ring.drop_stream('lossless');

DROP SCHEMA shop;
SELECT stream_ring.drop_stream('changes');
