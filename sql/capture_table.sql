-- capture_table, drop_capture, announced migrations, and the view captures.

\pset format unaligned
\pset tuples_only on
SET client_min_messages = warning;
SELECT stream_ring.create_stream('changes');
SELECT stream_ring.create_consumer('changes', 'test');
CREATE TEMP VIEW new_events AS
  SELECT key, replace(payload::text, '"schema":"shop",', '') FROM stream_ring.consume('changes', 'test', auto_ack => true);
CREATE TEMP VIEW news AS
  SELECT concat_ws(' ', payload->>'op', payload->>'table', payload->'partition'->>'table', key, payload->>'rows_changed')
  FROM stream_ring.consume('changes', 'test', auto_ack => true);
CREATE TEMP VIEW status AS
  SELECT table_name, method, state, misses, needs_backfill, cause FROM stream_ring.captures ORDER BY 1;
CREATE TEMP VIEW capture_alerts AS
  SELECT alert, detail, hint FROM stream_ring.alerts WHERE alert ~ 'capture|backfill' ORDER BY 1;
CREATE SCHEMA shop;
SET search_path = shop, stream_ring;

-- It misses nothing, and a repeat changes nothing and stops no writer.
CREATE TABLE orders (id int PRIMARY KEY, item text, card text, tenant int);
SELECT capture_table('orders', 'changes', exclude => '{card}');
BEGIN;
SELECT capture_table('orders', 'changes', exclude => '{card}');
SELECT count(*) FROM pg_locks WHERE relation = 'orders'::regclass;
COMMIT;
INSERT INTO orders VALUES (1, 'tea', '4242', 7);
UPDATE orders SET item = 'milk', card = '0000';
SET session_replication_role = replica;
DELETE FROM orders;
TRUNCATE orders;
RESET session_replication_role;
TABLE new_events;
TABLE status;

-- Options.
SELECT capture_table('orders', 'changes', exclude => '{card}', skip_unchanged => true, only_changed => true,
                     headers => '{tenant,item}');
INSERT INTO orders VALUES (1, 'tea', '4242', 7);
UPDATE orders SET card = '0000';
UPDATE orders SET item = NULL;
UPDATE orders SET id = 2;
TABLE new_events;
SELECT headers FROM streams.changes ORDER BY seq DESC LIMIT 4;
SELECT key, columns, exclude, headers, skip_unchanged, only_changed, exact_text FROM captures;

CREATE TABLE exact (id bigint PRIMARY KEY, a jsonb, b jsonb, list int[], yes boolean, f float8, t interval);
SELECT capture_table('exact', 'changes', exact_text => true);
SET extra_float_digits = -10;
INSERT INTO exact VALUES (9007199254740993, 'null', NULL, '[0:1]={1,NULL}', true, 0.123456789012, '1 day');
RESET extra_float_digits;
TABLE new_events;
SELECT drop_capture('exact', 'changes'), drop_capture('exact'::regclass, 'changes');
TRUNCATE exact;
SELECT count(*) FROM pg_trigger WHERE tgrelid = 'exact'::regclass;

-- Misuse.
SELECT capture_table('exact', 'changes', columns => '{ID}');
SELECT capture_table('exact', 'changes', exclude => '{id}');
SELECT capture_table('exact', 'changes', exclude => '{a}', headers => '{a}');
SELECT capture_table('exact', 'changes', key => '{NULL}');
SELECT capture_table('status', 'changes');
SELECT capture_table('streams.changes', 'changes');
SELECT capture_table(NULL, 'changes');
CREATE TRIGGER by_hand AFTER INSERT ON exact FOR EACH ROW WHEN (new.yes) EXECUTE FUNCTION capture('changes');
SELECT capture_table('exact', 'changes');
TABLE status;
DROP TABLE exact;

-- An excluded column that becomes the primary key does not get out as the key.
CREATE TABLE people (id int, email text);
SELECT capture_table('people', 'changes', exclude => '{email}');
ALTER TABLE people ADD PRIMARY KEY (email);
INSERT INTO people VALUES (1, 'ann@example.com');
TABLE new_events;
SELECT key FROM captures WHERE table_name = 'shop.people';
SELECT drop_capture('people', 'changes');

-- Migrations are announced in order, and options follow their columns.
SELECT capture_table('orders', 'changes', exclude => '{card}');
BEGIN;
ALTER TABLE orders ADD note varchar(10);
INSERT INTO orders VALUES (3, 'tea', '4242', 7, 'new');
ALTER TABLE orders RENAME card TO "Card, ""No""";
ALTER TABLE orders RENAME item TO article;
INSERT INTO orders VALUES (4, 'tea', '4242');
COMMIT;
TABLE new_events;
SELECT exclude FROM captures;

-- These change nothing that events show.
ALTER TABLE orders ALTER "Card, ""No""" TYPE bytea USING '', ALTER note SET DEFAULT 'x', SET (fillfactor = 50);
ALTER TABLE orders DROP "Card, ""No""";
CREATE INDEX ON orders (tenant);
VACUUM FULL orders;
BEGIN;
ALTER TABLE orders ADD undone int DEFAULT 1;
ROLLBACK;
TABLE news;
SELECT exclude FROM captures;

-- These change no row.
ALTER TABLE orders ALTER note TYPE text;
ALTER TABLE orders DROP note;
ALTER SCHEMA shop RENAME TO store;
ALTER SCHEMA store RENAME TO shop;
TABLE news;
TABLE capture_alerts;

-- These do.
CREATE TYPE mood AS ENUM ('glad');
CREATE TYPE moods AS (each mood[]);
ALTER TABLE orders ADD paid boolean DEFAULT false, ADD moods moods;
ALTER TABLE orders ADD number serial;
ALTER TABLE orders ALTER tenant TYPE int USING tenant + 1;
ALTER TYPE mood RENAME VALUE 'glad' TO 'happy';
ALTER TYPE moods ADD ATTRIBUTE more int;
ALTER TABLE orders DROP CONSTRAINT orders_pkey, ADD PRIMARY KEY (number);
TABLE news;
TABLE capture_alerts;
DROP TYPE moods CASCADE;
CALL backfill('orders', 'changes');
TABLE news;
TABLE capture_alerts;

-- Disabling capture.
ALTER TABLE orders DISABLE TRIGGER USER;
TRUNCATE orders;
TABLE status;
TABLE capture_alerts;
ALTER TABLE orders ENABLE TRIGGER ALL;
SET session_replication_role = replica;
INSERT INTO orders VALUES (1);
TRUNCATE orders;
TABLE status;
CALL backfill('orders', 'changes');
RESET session_replication_role;
TABLE news;

-- A swap of tables does not end capture in silence.
CREATE TABLE orders_new (id int PRIMARY KEY);
ALTER TABLE orders RENAME TO orders_old;
TABLE status;
ALTER TABLE orders_new RENAME TO orders;
TABLE capture_alerts;
DROP TABLE orders_old;
TABLE status;
SELECT capture_table('orders', 'changes');
TABLE status;
TABLE news;
CREATE OR REPLACE TRIGGER capture_orders_to_changes BEFORE UPDATE ON orders
  FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
TABLE status;
DROP TRIGGER capture_orders_to_changes ON orders;
SELECT capture_table('orders', 'changes');
DROP TRIGGER capture_orders_to_changes ON orders;
TABLE status;
DROP TABLE orders;
SELECT drop_capture('orders', 'changes');
TABLE status;
TABLE news;

-- Partitions, also those added later.
CREATE TABLE sales (id int PRIMARY KEY, secret text) PARTITION BY RANGE (id);
CREATE TABLE low PARTITION OF sales FOR VALUES FROM (0) TO (10);
SELECT capture_table('sales', 'changes', exclude => '{secret}');
CREATE TABLE middle PARTITION OF sales FOR VALUES FROM (10) TO (20) PARTITION BY HASH (id);
CREATE TABLE middle_all PARTITION OF middle FOR VALUES WITH (MODULUS 1, REMAINDER 0);
ALTER TABLE sales RENAME secret TO hidden;
INSERT INTO middle_all VALUES (11, 'x');
UPDATE sales SET id = 1;
TRUNCATE middle;
TRUNCATE sales;
TABLE new_events;
SELECT capture_table('low', 'changes');

CREATE TABLE high (hidden text, id int PRIMARY KEY);
ALTER TABLE sales ATTACH PARTITION high FOR VALUES FROM (20) TO (30);
INSERT INTO high VALUES ('x', 21);
ALTER TABLE sales DETACH PARTITION high CONCURRENTLY;
TRUNCATE high;
INSERT INTO high VALUES ('x', 22);
ALTER TABLE sales ATTACH PARTITION high FOR VALUES FROM (20) TO (30);
ALTER TABLE sales ADD colour text DEFAULT 'red';
DROP TABLE high;
DROP TABLE middle CASCADE;
TABLE news;

-- However a partition is dropped, the rest of its table is still captured.
CREATE ROLE regress_capture_role;
CREATE SCHEMA archive;
CREATE TABLE archive.high PARTITION OF sales FOR VALUES FROM (20) TO (30);
CREATE TABLE middle PARTITION OF sales FOR VALUES FROM (10) TO (20);
ALTER TABLE middle OWNER TO regress_capture_role;
DROP SCHEMA archive CASCADE;
DROP OWNED BY regress_capture_role;
INSERT INTO sales VALUES (2);
TABLE news;
TABLE status;

-- Rights are those of CREATE TRIGGER, and are checked before any lock.
GRANT USAGE ON SCHEMA shop TO regress_capture_role;
GRANT SELECT ON status TO PUBLIC;
CREATE TABLE guarded (id int PRIMARY KEY);
INSERT INTO guarded VALUES (1);
\set VERBOSITY terse
SET ROLE regress_capture_role;
TABLE status;
SELECT capture_table('guarded', 'changes');
SELECT drop_capture('sales', 'changes');
CALL backfill('sales', 'changes');
RESET ROLE;
GRANT TRIGGER ON guarded TO regress_capture_role;
SET ROLE regress_capture_role;
SELECT capture_table('guarded', 'changes');
RESET ROLE;
GRANT SELECT ON guarded TO regress_capture_role;
SET ROLE regress_capture_role;
SELECT capture_table('guarded', 'changes');
RESET ROLE;
GRANT INSERT ON streams.changes TO regress_capture_role;
SET ROLE regress_capture_role;
SELECT capture_table('guarded', 'changes');
CALL backfill('guarded', 'changes');
RESET ROLE;
ALTER TABLE guarded OWNER TO regress_capture_role;
REVOKE INSERT ON streams.changes FROM regress_capture_role;
SET ROLE regress_capture_role;
ALTER TABLE guarded DISABLE TRIGGER ALL;
TRUNCATE guarded;
ALTER TABLE guarded ENABLE TRIGGER ALL;
SELECT drop_capture('guarded', 'changes');
RESET ROLE;
\set VERBOSITY default
TABLE news;

-- Dropping the table is announced, and dropping the stream forgets it all.
DROP SCHEMA shop CASCADE;
TABLE news;
TABLE capture_alerts;
SELECT stream_ring.drop_stream('changes');
SELECT (SELECT count(*) FROM stream_ring._capture), (SELECT count(*) FROM stream_ring._backfill);
DROP OWNED BY regress_capture_role;
DROP ROLE regress_capture_role;
