-- What a table takes and a stream does not, by the front door and the back.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('fixed');
SELECT pg_temp.fill('fixed', 3);
CREATE TABLE fixed_plain (LIKE streams.fixed);
CREATE TABLE fixed_parted (LIKE streams.fixed) PARTITION BY RANGE (seq);
CREATE TABLE fixed_keyed (id bigint PRIMARY KEY);
CREATE MATERIALIZED VIEW fixed_matview AS TABLE fixed_plain;
\pset format unaligned
\pset fieldsep '\n    '
\pset tuples_only on

SELECT command, pg_temp.try(command) FROM string_to_table(
$$UPDATE streams.fixed SET key = 'k'
DELETE FROM streams.fixed
DELETE FROM streams.fixed WHERE false
SELECT * FROM streams.fixed FOR UPDATE
SELECT * FROM streams.fixed TABLESAMPLE SYSTEM (100)
MERGE INTO streams.fixed USING (SELECT) s ON true WHEN MATCHED THEN DELETE
CREATE INDEX ON streams.fixed (key)
ALTER TABLE streams.fixed ADD COLUMN extra int
ALTER TABLE streams.fixed DROP COLUMN key
ALTER TABLE streams.fixed ALTER payload TYPE text
ALTER TABLE streams.fixed ALTER key SET DEFAULT 'k'
ALTER TABLE streams.fixed ADD CHECK (key <> '')
ALTER TABLE streams.fixed ADD PRIMARY KEY (seq)
ALTER TABLE streams.fixed SET UNLOGGED
ALTER TABLE streams.fixed SET (durable = false)
ALTER TABLE streams.fixed SET (max_bytes = 'many')
ALTER TABLE streams.fixed SET (unheard_of = 1)
ALTER TABLE streams.fixed RENAME TO other
ALTER TABLE streams.fixed RENAME key TO other
ALTER INDEX streams.fixed RENAME TO other
ALTER TABLE streams.fixed SET SCHEMA public
ALTER SCHEMA streams RENAME TO other
ALTER TABLE streams.fixed ENABLE ROW LEVEL SECURITY
CREATE POLICY p ON streams.fixed USING (false)
CREATE RULE r AS ON INSERT TO streams.fixed DO INSTEAD NOTHING
CREATE TRIGGER t BEFORE UPDATE ON streams.fixed FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()
CREATE PUBLICATION p FOR TABLE streams.fixed
ALTER TABLE streams.fixed SET ACCESS METHOD heap
ALTER TABLE fixed_plain SET ACCESS METHOD stream_ring
ALTER MATERIALIZED VIEW fixed_matview SET ACCESS METHOD stream_ring
ALTER TABLE streams.fixed INHERIT fixed_plain
ALTER TABLE fixed_plain INHERIT streams.fixed
ALTER TABLE fixed_parted ATTACH PARTITION streams.fixed DEFAULT
CREATE TABLE child () INHERITS (streams.fixed)
CREATE TABLE streams.other () INHERITS (fixed_plain) USING stream_ring
CREATE TABLE streams.other PARTITION OF fixed_parted DEFAULT USING stream_ring
CREATE TABLE streams.other USING stream_ring AS TABLE fixed_plain
CREATE MATERIALIZED VIEW streams.other USING stream_ring AS TABLE fixed_plain
CREATE TEMP TABLE other (LIKE fixed_plain) USING stream_ring
CREATE UNLOGGED TABLE streams.other (LIKE fixed_plain) USING stream_ring
CREATE TABLE public.other (LIKE fixed_plain) USING stream_ring
CREATE TABLE streams.other (a int) USING stream_ring
CREATE TABLE streams.other (LIKE fixed_plain, UNIQUE (seq)) USING stream_ring
SET default_table_access_method = stream_ring; SELECT * INTO streams.other FROM fixed_plain$$, E'\n') command;

-- Nothing that publish() would bypass can be put on a stream as it is made.
SELECT extra, pg_temp.sqlstate(format(
  'CREATE TABLE streams.other (seq bigint, published_at timestamptz, key text %s, payload json) USING stream_ring', extra))
FROM unnest(ARRAY['NULL', 'NOT NULL', 'CHECK (key <> '''')', 'DEFAULT ''k''', ', FOREIGN KEY (seq) REFERENCES fixed_keyed']) extra;

-- Maintenance is harmless.
VACUUM streams.fixed;
VACUUM (FREEZE, ANALYZE) streams.fixed;
VACUUM FULL streams.fixed;
REINDEX TABLE streams.fixed;
COMMENT ON TABLE streams.fixed IS 'ask the payments team';
SELECT publish('fixed', '4');
SELECT pg_temp.held('fixed');

DROP MATERIALIZED VIEW fixed_matview;
DROP TABLE streams.fixed, fixed_plain, fixed_parted, fixed_keyed;

-- A partitioned table can name an access method from PostgreSQL 17 on.
SELECT pg_temp.sqlstate('CREATE TEMP TABLE parted (a int) PARTITION BY RANGE (a) USING stream_ring');
