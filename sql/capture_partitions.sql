-- What a mirror is told when partitions come and go, and what it then needs.

\pset format unaligned
\pset tuples_only on
SET client_min_messages = warning;
SET TimeZone = UTC;
CREATE SCHEMA shop;
SET search_path = shop, stream_ring;
SELECT create_stream('changes'), create_consumer('changes', 'test');
CREATE TEMP VIEW news AS
  SELECT concat_ws(' ', payload->>'op', payload->'partition'->>'table', key, payload->>'rows_changed', payload->>'bounds')
  FROM consume('changes', 'test', auto_ack => true);
CREATE TEMP VIEW skipped AS SELECT count(*) FROM consume('changes', 'test', auto_ack => true);
CREATE TEMP VIEW status AS
  SELECT needs_backfill, cause, needed_partitions, (SELECT hint FROM alerts WHERE alert = 'backfill_needed') FROM captures;

CREATE TABLE sales (day date, region text, n int, PRIMARY KEY (day, region, n)) PARTITION BY RANGE (day);
CREATE TABLE past PARTITION OF sales FOR VALUES FROM (MINVALUE) TO ('2025-01-01');
CREATE TABLE y25 PARTITION OF sales FOR VALUES FROM ('2025-01-01') TO ('2026-01-01') PARTITION BY LIST (region);
CREATE TABLE y25_eu PARTITION OF y25 FOR VALUES IN ('de', 'f"r', NULL);
CREATE TABLE y25_us PARTITION OF y25 FOR VALUES IN ('us');
CREATE TABLE y25_rest PARTITION OF y25 DEFAULT;
INSERT INTO sales VALUES ('2020-01-01', 'de', 1), ('2025-01-01', 'de', 2), ('2025-01-01', 'us', 3), ('2025-01-01', 'jp', 4);
SELECT capture_table('sales', 'changes');

-- A partition that leaves is one TRUNCATE, whatever is below it.
SET DateStyle = German;
DROP TABLE y25_rest;
SELECT payload->>'condition' FROM read('changes');
ALTER TABLE y25 DETACH PARTITION y25_eu;
ALTER TABLE sales DETACH PARTITION y25 CONCURRENTLY;
RESET DateStyle;
TABLE news;
TABLE status;

-- One that comes needs a backfill of its own rows, which reads no others.
ALTER TABLE sales ATTACH PARTITION y25 FOR VALUES FROM ('2025-01-01') TO ('2026-01-01');
ALTER TABLE y25 DROP CONSTRAINT IF EXISTS y25_day_check;
ALTER TABLE y25 ATTACH PARTITION y25_eu FOR VALUES IN ('de');
TABLE news;
TABLE status;
CALL backfill('y25_us', 'changes');
TABLE news;
TABLE status;
CALL backfill('sales', 'changes', $$day >= '2025-01-01' AND region = 'de'$$);
SELECT rows, scanned FROM _backfill;
TABLE status;
CALL backfill('y25', 'changes', consumer => 'test');
TABLE status;
CALL backfill('y25', 'changes');
TABLE status;
TABLE skipped;

-- It is no longer needed once the partition has left again, and a whole backfill covers it.
ALTER TABLE sales DETACH PARTITION past;
ALTER TABLE sales ATTACH PARTITION past FOR VALUES FROM (MINVALUE) TO ('2025-01-01');
BEGIN;
DROP TABLE past;
TABLE status;
ROLLBACK;
TABLE status;
CALL backfill('sales', 'changes');
TABLE status;
TABLE skipped;

-- A mirror cannot pick out the rows of a hash partition.
CREATE TABLE y26 PARTITION OF sales FOR VALUES FROM ('2026-01-01') TO ('2027-01-01') PARTITION BY HASH (n);
CREATE TABLE y26_all PARTITION OF y26 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
INSERT INTO sales VALUES ('2026-01-01', 'de', 5);
CALL backfill('y26_all', 'changes');
ALTER TABLE y26 DETACH PARTITION y26_all;
TABLE news;
TABLE status;
CALL backfill('sales', 'changes');
TABLE skipped;
ALTER TABLE y26 ATTACH PARTITION y26_all FOR VALUES WITH (MODULUS 1, REMAINDER 0);
TABLE status;
DROP TABLE y26, past;
TABLE news;
SELECT drop_capture('sales', 'changes');

-- Bounds of several columns, as rows have them.  An expression has only its SQL.
CREATE TABLE grid (a int, b timestamptz, secret int, PRIMARY KEY (a, b)) PARTITION BY RANGE (a, b);
CREATE TABLE g1 PARTITION OF grid FOR VALUES FROM (1, MAXVALUE) TO (5, '2025-01-01');
CREATE TABLE g2 PARTITION OF grid FOR VALUES FROM (6, MINVALUE) TO (MAXVALUE, MAXVALUE);
CREATE TABLE words (w text, secret int) PARTITION BY LIST (lower(w));
CREATE TABLE w1 PARTITION OF words FOR VALUES IN ('a');
CREATE TABLE hidden (w text, secret int) PARTITION BY LIST (secret);
CREATE TABLE h1 PARTITION OF hidden FOR VALUES IN (1);
INSERT INTO hidden VALUES ('x', 1);
SELECT capture_table(t, 'changes', exclude => '{secret}', exact_text => true) FROM unnest('{grid,words,hidden}'::regclass[]) t;
DROP TABLE g1, g2, w1, h1;
TABLE news;
SELECT table_name FROM captures WHERE needs_backfill;

DROP SCHEMA shop CASCADE;
DROP VIEW news, skipped, status;
SELECT drop_stream('changes');
SELECT count(*) FROM _backfill_need;
