-- Each of the two access methods serves only the tables that it was made for.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset tuples_only on

CREATE TABLE am_heap (a integer, b integer);
INSERT INTO am_heap VALUES (1, 2);
CREATE MATERIALIZED VIEW am_view AS TABLE am_heap;
CREATE TABLE am_parent (a integer) PARTITION BY LIST (a);
CREATE TYPE am_pair AS (stream text, state text);

SELECT command, array_agg(pg_temp.sqlstate(format(command, method)) ORDER BY method)
FROM unnest('{stream_ring,stream_ring_saved_state}'::text[]) method, unnest(ARRAY[
  'CREATE TABLE am_new (a integer, b integer) USING %s',
  'CREATE TABLE am_new () USING %s',
  'CREATE TABLE am_new OF am_pair USING %s',
  'CREATE TABLE stream_ring.am_new (LIKE _saved_state) USING %s',
  'CREATE TEMP TABLE _saved_state (stream text, state text) USING %s',
  'CREATE TABLE am_new USING %s AS TABLE am_heap',
  'CREATE TABLE am_new PARTITION OF am_parent DEFAULT USING %s',
  'CREATE MATERIALIZED VIEW am_new USING %s AS TABLE am_heap',
  'ALTER TABLE am_heap SET ACCESS METHOD %s',
  'ALTER MATERIALIZED VIEW am_view SET ACCESS METHOD %s',
  'SET LOCAL default_table_access_method = %s; CREATE TABLE am_new (a integer)',
  'SET LOCAL default_table_access_method = %s; CREATE TABLE am_new AS TABLE am_heap',
  'SET LOCAL default_table_access_method = %s; CREATE SCHEMA am_new CREATE TABLE t (a integer)']) WITH ORDINALITY c (command, n)
GROUP BY n, command ORDER BY n;

-- The table of saved state can be rewritten, but is of no use in another shape.
VACUUM FULL _saved_state;
SELECT change, pg_temp.sqlstate(format('ALTER TABLE _saved_state %s; %s', change, use))
FROM unnest(ARRAY['ADD COLUMN more integer', 'DROP COLUMN stream', 'ALTER stream TYPE integer USING 1']) change,
     unnest(ARRAY['INSERT INTO _saved_state (state) VALUES (''{}'')', 'TABLE _saved_state']) use;

-- A collation that somebody can drop would take a stream's column along.
CREATE COLLATION pg_temp.am_order FROM "C";
CREATE TABLE streams.am_new (seq bigint, published_at timestamptz, key text COLLATE pg_temp.am_order, payload json) USING stream_ring;

DROP MATERIALIZED VIEW am_view;
DROP TABLE am_heap, am_parent;
DROP TYPE am_pair;
