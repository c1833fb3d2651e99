-- Tables with rows that no trigger sees are refused, or their capture ends.

\pset format unaligned
\pset tuples_only on
SELECT stream_ring.create_stream('changes'), stream_ring.create_stream('other');
CREATE SCHEMA shop;
SET search_path = shop, stream_ring;
CREATE VIEW status AS
  SELECT table_name, state, needs_backfill, cause,
         ARRAY(SELECT alert FROM alerts WHERE stream = 'changes' AND alert ~ 'capture|backfill' AND strpos(detail, table_name) > 0 ORDER BY 1)
  FROM captures WHERE stream = 'changes' ORDER BY 1;
CREATE PROCEDURE by_hand(t regclass) LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format($q$CREATE TRIGGER to_stream AFTER INSERT OR UPDATE OR DELETE ON %s
                    FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes')$q$, t);
END $$;
CREATE PROCEDURE clean(t text) LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
  PERFORM drop_capture(table_name, stream) FROM captures WHERE method = 'capture_table';
  EXECUTE format('DROP TABLE %s CASCADE', t);
END $$;
\set SHOW_CONTEXT never

-- An inheritance parent is whole once each child is captured into its stream.
CREATE TABLE animal (id int PRIMARY KEY);
CREATE TABLE dog (PRIMARY KEY (id)) INHERITS (animal);
SELECT capture_table('animal', 'changes');
\echo :SQLSTATE
CALL by_hand('animal');
SELECT capture_table('dog', 'other');
SELECT capture_table('animal', 'changes');
SELECT capture_table('dog', 'changes'), capture_table('animal', 'changes');
TABLE status;

-- A later child, at any depth, ends that until it is captured too.
CREATE TABLE puppy () INHERITS (dog);
TABLE status;
SELECT misses FROM captures WHERE table_name = 'shop.animal';
CALL backfill('animal', 'changes');
SELECT capture_table('animal', 'changes');
SELECT capture_table('puppy', 'changes');
TABLE status;
CALL clean('animal');

-- Foreign tables, by themselves, as partitions and as children.
CREATE FOREIGN DATA WRAPPER nowhere;
CREATE SERVER far FOREIGN DATA WRAPPER nowhere;
CREATE TABLE sale (id int) PARTITION BY LIST (id);
CREATE TABLE sale_rest PARTITION OF sale DEFAULT PARTITION BY LIST (id);
CREATE FOREIGN TABLE sale_far PARTITION OF sale_rest FOR VALUES IN (1) SERVER far;
SELECT capture_table('sale', 'changes');
CALL by_hand('sale_far');
CREATE TRIGGER to_stream AFTER INSERT ON sale REFERENCING NEW TABLE n EXECUTE FUNCTION capture('changes');
ALTER TABLE sale_rest DETACH PARTITION sale_far;
SELECT capture_table('sale', 'changes');
ALTER TABLE sale_rest ATTACH PARTITION sale_far FOR VALUES IN (1);
CREATE FOREIGN TABLE sale_farther PARTITION OF sale FOR VALUES IN (2) SERVER far;
CREATE TABLE plain (id int);
SELECT capture_table('plain', 'changes');
ALTER TABLE sale_far INHERIT plain;
TABLE status;
CALL clean('plain');

-- A dump that has such a capture restores, and shows it as ended.
CREATE FOREIGN TABLE sale_far PARTITION OF sale_rest FOR VALUES IN (1) SERVER far;
SELECT drop_stream('changes');
CREATE TABLE streams.changes (seq bigint, published_at timestamptz, key text, payload json) USING stream_ring;
SELECT pg_catalog.set_config('search_path', '', false);
CREATE TRIGGER restored AFTER INSERT OR DELETE OR UPDATE ON shop.sale FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes', 'managed');
REFRESH MATERIALIZED VIEW stream_ring._end_of_dump;
SET search_path = shop, stream_ring;
TABLE status;
CALL backfill('sale', 'changes');
DROP FOREIGN TABLE sale_far;
TABLE status;
CALL clean('sale');

-- Temporary tables lose their rows at a commit, or with their session.
CREATE TEMP TABLE brief (id int) ON COMMIT DELETE ROWS;
SELECT capture_table('brief', 'changes');
CALL by_hand('brief');
CREATE TEMP TABLE briefer (id int) PARTITION BY LIST (id);
SELECT capture_table('briefer', 'changes');
DROP TABLE brief, briefer;

-- The heap is captured under any name.  The catalog is then made to give that
-- name another handler.
CREATE ACCESS METHOD pile TYPE TABLE HANDLER heap_tableam_handler;
CREATE TABLE piled (id int PRIMARY KEY);
SELECT capture_table('piled', 'changes');
ALTER TABLE piled SET ACCESS METHOD pile;
TABLE status;
UPDATE pg_am SET amhandler = (SELECT amhandler FROM pg_am WHERE amname = 'stream_ring_saved_state') WHERE amname = 'pile';
TABLE status;
SELECT capture_table('piled', 'other');
UPDATE pg_am SET amhandler = 'heap_tableam_handler'::regproc WHERE amname = 'pile';
CALL clean('piled');
DROP ACCESS METHOD pile;

-- Citus makes a table that it distributes depend on its extension.
CREATE TABLE spread (id int PRIMARY KEY);
SELECT capture_table('spread', 'changes');
INSERT INTO pg_depend SELECT 'pg_class'::regclass, 'spread'::regclass, 0, tableoid, oid, 0, 'n' FROM pg_extension WHERE extname = 'plpgsql';
TABLE status;
CALL backfill('spread', 'changes');
SELECT drop_capture('spread', 'changes');
SELECT capture_table('spread', 'changes');
CALL by_hand('spread');
CALL clean('spread');

-- TimescaleDB lists a hypertable in its catalog, before it has any chunk.  A list
-- that is not a superuser's counts for nothing.
CREATE ROLE regress_impostor;
CREATE SCHEMA _timescaledb_catalog;
CREATE TABLE _timescaledb_catalog.hypertable (id int, schema_name name, table_name name);
ALTER TABLE _timescaledb_catalog.hypertable OWNER TO regress_impostor;
INSERT INTO _timescaledb_catalog.hypertable VALUES (1, 'shop', 'metric'), (2, 'elsewhere', 'plain');
CREATE TABLE metric (id int PRIMARY KEY);
CREATE TABLE plain (id int);
SELECT capture_table('metric', 'changes'), capture_table('plain', 'changes');
TABLE status;
ALTER TABLE _timescaledb_catalog.hypertable OWNER TO CURRENT_USER;
TABLE status;
CALL backfill('metric', 'changes');

-- It copies triggers to a new chunk, in the middle of an INSERT that must go on.
CREATE TABLE chunk () INHERITS (metric);
CALL by_hand('chunk');
TABLE status;
DROP TRIGGER to_stream ON chunk;
SELECT drop_capture('metric', 'changes');
SELECT capture_table('metric', 'changes');
CALL by_hand('metric');
CALL by_hand('chunk');
CALL clean('metric, plain');

-- The view's snapshot may still have a table that has been dropped.
SELECT stream_ring_internal.unseen_rows('streams.changes'::regclass, 4000000000) IS NULL,
       stream_ring_internal.vanished_rows('streams.changes'::regclass, 4000000000) IS NULL;

-- No refused backfill has told a mirror to remove its rows.
SELECT count(*) FROM streams.changes WHERE payload->>'op' ~ 'BACKFILL';

SET client_min_messages = warning;
DROP SCHEMA shop, _timescaledb_catalog CASCADE;
DROP FOREIGN DATA WRAPPER nowhere CASCADE;
DROP ROLE regress_impostor;
SELECT stream_ring.drop_stream('changes'), stream_ring.drop_stream('other');
