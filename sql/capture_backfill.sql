-- backfill, where no other session is needed.

\pset format unaligned
\pset tuples_only on
SET client_min_messages = warning;
SELECT stream_ring.create_stream('changes');
CREATE SCHEMA shop;
SET search_path = shop, stream_ring;

CREATE TABLE orders (id int PRIMARY KEY, item text, card text);
INSERT INTO orders VALUES (2, 'milk', '0000'), (1, 'tea', '4242');
CALL backfill('orders', 'changes');
SELECT capture_table('orders', 'changes', exclude => '{card}', headers => '{item}');
CALL backfill('orders', 'changes');
CALL backfill('orders', 'changes', $$orders.item = 'tea' -- a comment$$);
SELECT key, payload, headers FROM streams.changes ORDER BY seq;
SELECT backfill_state, backfill_rows, backfill_progress, backfilled_at IS NOT NULL FROM captures;
TRUNCATE streams.changes;

-- Misuse publishes nothing.
CALL backfill('orders', 'changes', 'nmae = 1');
CALL backfill('orders', 'changes', 'true; DROP TABLE orders');
CALL backfill('orders', 'changes', 'true FROM orders');
CALL backfill('orders', 'changes', 'id IN (SELECT 1)');
BEGIN;
CALL backfill('orders', 'changes');
ROLLBACK;
CREATE TABLE log (id int UNIQUE);
SELECT capture_table('log', 'changes');
CALL backfill('log', 'changes');
SELECT count(*) FROM streams.changes;
SELECT drop_capture('log', 'changes'), drop_capture('orders', 'changes');

-- Rows that a trigger's WHEN keeps out of the stream are not published unasked.
CREATE TRIGGER tea AFTER INSERT ON orders FOR EACH ROW WHEN (new.item = 'tea') EXECUTE FUNCTION capture('changes');
CALL backfill('orders', 'changes');
CALL backfill('orders', 'changes', $$item = 'tea'$$);
SELECT key FROM streams.changes WHERE payload->>'op' = 'READ';
DROP TRIGGER tea ON orders;
TRUNCATE streams.changes;

-- Keys of several columns, in either direction, over many chunks and
-- partitions.  A trigger written by hand will do.
CREATE TABLE sales (region text NOT NULL, day int NOT NULL, n numeric NOT NULL) PARTITION BY RANGE (day);
CREATE UNIQUE INDEX ON sales (region, day DESC, n);
CREATE TABLE early PARTITION OF sales FOR VALUES FROM (0) TO (1);
CREATE TABLE never PARTITION OF sales FOR VALUES FROM (-9) TO (0);
CREATE TABLE late (n numeric NOT NULL, day int NOT NULL, region text NOT NULL);
ALTER TABLE sales ATTACH PARTITION late DEFAULT;
INSERT INTO sales SELECT r, d, n FROM unnest('{a,b,c}'::text[]) r, generate_series(0, 6) d, generate_series(1, 1000) n;
CREATE TRIGGER inserts AFTER INSERT ON sales REFERENCING NEW TABLE n
  EXECUTE FUNCTION capture('changes', 'key=region,day,n');
SET default_transaction_isolation = serializable;
CALL backfill('sales', 'changes');
RESET default_transaction_isolation;
SELECT count(*), count(DISTINCT key), count(s)
FROM streams.changes e LEFT JOIN sales s ON to_json(s)::text = e.payload->>'new' WHERE e.payload->>'op' = 'READ';
TRUNCATE streams.changes;

-- A backfill that fails is shown, and the same call goes on from there.
CREATE FUNCTION passes(day int) RETURNS boolean LANGUAGE sql RETURN 1 / (day - 1) IS NOT NULL;
\set VERBOSITY terse
CALL backfill('sales', 'changes', $$region <> 'c' OR passes(day)$$);
\set VERBOSITY default
SELECT backfill_state, backfill_rows BETWEEN 1 AND 20999, backfill_progress < 1 FROM captures;
SELECT alert FROM alerts WHERE alert ~ 'backfill';
CREATE OR REPLACE FUNCTION passes(day int) RETURNS boolean LANGUAGE sql RETURN true;
CALL backfill('sales', 'changes', $$region <> 'c' OR passes(day)$$);
SELECT payload->>'op', count(*), count(DISTINCT key) FROM streams.changes GROUP BY 1 ORDER BY 1;

-- With no consumer there is nobody to wait for.
SELECT create_stream('small', max_events => 100);
SELECT capture_table('sales', 'small', key => '{region,day,n}');
CALL backfill('sales', 'small');

-- A partition is a condition, so it takes no other.
CALL backfill('early', 'small', 'n > 1');

DROP SCHEMA shop CASCADE;
SELECT stream_ring.drop_stream('changes'), stream_ring.drop_stream('small');
