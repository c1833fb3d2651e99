-- Changes to a column's type are announced, and changes to a capture reach event triggers.

\pset format unaligned
\pset tuples_only on
SELECT stream_ring.create_stream('changes'), stream_ring.create_consumer('changes', 'test');
CREATE TEMP VIEW news AS
  SELECT concat_ws(' ', payload->>'op', payload->>'table', jsonb_path_query_array(payload::jsonb, '$.columns[1 to last].type'),
                   payload->>'key', payload->>'rows_changed')
  FROM stream_ring.consume('changes', 'test', auto_ack => true);
CREATE SCHEMA shop;
CREATE SCHEMA kinds;
SET search_path = shop, stream_ring;

CREATE TYPE mood AS ENUM ('sad');
CREATE DOMAIN moods AS mood[];
CREATE TABLE plain (id int PRIMARY KEY, m mood);
CREATE TABLE listed (id int PRIMARY KEY, m mood[]);
CREATE TABLE nested (id int PRIMARY KEY, m moods);
CREATE TABLE hidden (id int PRIMARY KEY, m mood);
INSERT INTO plain VALUES (1, 'sad');
SELECT capture_table('plain', 'changes'), capture_table('listed', 'changes'), capture_table('nested', 'changes'),
       capture_table('hidden', 'changes', exclude => '{m}');

-- A new name is news for the tables whose events name the type.
ALTER TYPE mood RENAME TO humour;
TABLE news;
ALTER TYPE humour SET SCHEMA kinds;
TABLE news;
ALTER SCHEMA kinds RENAME TO sorts;
TABLE news;
ALTER DOMAIN moods RENAME TO humours;
TABLE news;

-- A new value is news wherever it can appear.
ALTER TYPE sorts.humour ADD VALUE 'glad';
TABLE news;

-- These change nothing.
ALTER TYPE sorts.humour ADD VALUE IF NOT EXISTS 'glad';
ALTER TYPE sorts.humour SET SCHEMA sorts;
CREATE TYPE sorts._humour AS ENUM ();
TABLE news;
DROP TABLE listed, nested, hidden;
DROP DOMAIN humours;
TABLE news;

-- After the swap of an enum, the last event has the type's final name.
CREATE TYPE sorts.next AS ENUM ('sad');
ALTER TABLE plain ALTER m TYPE sorts.next USING m::text::sorts.next;
DROP TYPE sorts.humour;
ALTER TYPE sorts.next RENAME TO humour;
TABLE news;

-- A cast to json changes how values read.
CREATE FUNCTION as_json(sorts.humour) RETURNS json LANGUAGE sql RETURN '1'::json;
CREATE CAST (sorts.humour AS json) WITH FUNCTION as_json;
DROP CAST (sorts.humour AS json);
TABLE news;

-- Views and composite types are row types.
CREATE VIEW pair AS SELECT 1 AS a;
CREATE TYPE point3 AS (x int);
CREATE TABLE holder (id int PRIMARY KEY, p pair, q point3);
INSERT INTO holder VALUES (1, ROW(1), ROW(1));
SELECT capture_table('holder', 'changes');
CREATE OR REPLACE VIEW pair AS SELECT 2 AS a;
TABLE news;
CREATE OR REPLACE VIEW pair AS SELECT 1 AS a, 2 AS b;
TABLE news;
ALTER VIEW pair RENAME TO couple;
TABLE news;
ALTER TYPE point3 DROP ATTRIBUTE x, ADD ATTRIBUTE x int;
TABLE news;

-- A partition that is captured by itself gets its key from its parent.
CREATE TABLE whole (id int NOT NULL) PARTITION BY LIST (id);
CREATE TABLE part PARTITION OF whole DEFAULT;
SELECT capture_table('part', 'changes');
ALTER TABLE whole ADD PRIMARY KEY (id);
ALTER TABLE whole DROP CONSTRAINT whole_pkey;
TABLE news;

-- Event triggers see a capture begin, change and end, whoever ends it, and may refuse.
CREATE TABLE "Odd name" (id int PRIMARY KEY, "it's" text);
CREATE ROLE regress_capturer;
GRANT USAGE ON SCHEMA shop TO regress_capturer;
GRANT SELECT, TRIGGER ON "Odd name" TO regress_capturer;
GRANT INSERT ON streams.changes TO regress_capturer;
CREATE FUNCTION report() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
  IF tg_event = 'sql_drop' THEN
    RAISE INFO '% by %: %', tg_tag, current_user = session_user,
      ARRAY(SELECT object_identity FROM pg_event_trigger_dropped_objects() WHERE original);
  ELSIF tg_event = 'ddl_command_end' THEN
    RAISE INFO '% ends: %', tg_tag, ARRAY(SELECT object_identity FROM pg_event_trigger_ddl_commands());
  ELSIF current_setting('shop.frozen', true) = 'on' THEN
    RAISE 'no % today', tg_tag;
  END IF;
END
$$;
CREATE EVENT TRIGGER at_start ON ddl_command_start EXECUTE FUNCTION report();
CREATE EVENT TRIGGER at_drop ON sql_drop EXECUTE FUNCTION report();
CREATE EVENT TRIGGER at_end ON ddl_command_end EXECUTE FUNCTION report();
\set VERBOSITY terse
SELECT capture_table('"Odd name"', 'changes');
SELECT capture_table('"Odd name"', 'changes');
SELECT capture_table('"Odd name"', 'changes', exclude => '{it''s}');
SELECT drop_capture('"Odd name"', 'changes');
SET ROLE regress_capturer;
SELECT capture_table('"Odd name"', 'changes');
SET shop.frozen = on;
SELECT drop_capture('"Odd name"', 'changes');
SELECT capture_table('"Odd name"', 'changes', key => '{}');
RESET shop.frozen;
SELECT drop_capture('"Odd name"', 'changes');
RESET ROLE;
DROP EVENT TRIGGER at_start, at_drop, at_end;
SELECT count(*) FROM captures WHERE table_name ~ 'Odd';

SET client_min_messages = warning;
DROP SCHEMA shop, sorts CASCADE;
SELECT stream_ring.drop_stream('changes');
DROP ROLE regress_capturer;
