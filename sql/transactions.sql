-- Events appear if their transaction and savepoint commit, at one moment, in order.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('tx'), create_stream('tx_memory', max_bytes => 16777216, durable => false);
CREATE FUNCTION pg_temp.both(label text, events int DEFAULT 1, bytes int DEFAULT 0) RETURNS bigint LANGUAGE sql AS $$
  SELECT count(publish(stream, to_json(repeat('x', bytes)), label))
  FROM generate_series(1, events), unnest('{tx,tx_memory}'::text[]) stream
$$;
CREATE FUNCTION pg_temp.after(seq bigint) RETURNS TABLE (stream text, key text, first bigint, last bigint, events bigint)
LANGUAGE sql AS $$
  SELECT stream, key, min(r.seq), max(r.seq), count(*)
  FROM unnest('{tx,tx_memory}'::text[]) stream, read(stream, $1, 1000000) r GROUP BY 1, 2 ORDER BY 1, 3
$$;

-- A rollback uses no numbers, and neither does a statement that fails midway.
BEGIN;
SELECT pg_temp.both('rolled back');
ROLLBACK;
SELECT publish('tx', (1 / (3 - i))::text) FROM generate_series(1, 3) i;
BEGIN;
SELECT pg_temp.both('kept', 2);
SELECT pg_temp.held('tx'), last_published_seq('tx'), clock_timestamp() AS before_commit \gset
\echo :held :{?last_published_seq}
COMMIT;
SELECT * FROM pg_temp.after(0);
SELECT count(DISTINCT published_at), bool_and(published_at BETWEEN :'before_commit' AND clock_timestamp()) AS at_commit
FROM read('tx');

BEGIN;
SELECT pg_temp.both('a');
SAVEPOINT one;
SELECT pg_temp.both('undone');
SAVEPOINT two;
SELECT pg_temp.both('released, then undone');
RELEASE two;
ROLLBACK TO one;
SELECT pg_temp.both('b');
SAVEPOINT two;
SAVEPOINT three;
SELECT pg_temp.both('undone');
ROLLBACK TO two;
SELECT pg_temp.both('c');
COMMIT;
SELECT * FROM pg_temp.after(2);

-- Past work_mem, events wait in a file, which must outlive the savepoint that made it.
BEGIN;
SET LOCAL work_mem = '1MB';
SELECT pg_temp.both('in memory', 10, 1000);
SAVEPOINT one;
SELECT pg_temp.both('undone', 3000, 1000);
ROLLBACK TO one;
SELECT pg_temp.both('spilled', 1500, 1000);
RELEASE one;
SAVEPOINT two;
SELECT pg_temp.both('undone', 1500, 999);
SAVEPOINT three;
SELECT pg_temp.both('undone', 1, 2000000);
ROLLBACK TO two;
SELECT pg_temp.both('last', 5, 1000);
COMMIT;
SELECT * FROM pg_temp.after(5);
SELECT count(*) AS damaged FROM streams.tx WHERE seq > 5 AND payload::text <> to_json(repeat('x', 1000))::text;

-- Exception blocks nest, and a batch that fails midway leaves none of its events.
CREATE FUNCTION pg_temp.descend(depth int) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM publish('tx', depth::text);
  IF depth < 100 THEN PERFORM pg_temp.descend(depth + 1); END IF;
  IF depth = 4 THEN PERFORM publish_batch('tx', ARRAY['0', 'oops']); END IF;
  PERFORM publish('tx', (-depth)::text);
EXCEPTION WHEN invalid_text_representation THEN
END $$;
SELECT pg_temp.descend(1);
SELECT payloads FROM read_batch('tx', 1520);

-- The only publish is undone.
BEGIN;
SAVEPOINT one;
SELECT pg_temp.both('undone');
ROLLBACK TO one;
COMMIT;
SELECT last_seq('tx'), last_published_seq('tx'), last_seq('tx_memory'), last_published_seq('tx_memory');

-- A deferred constraint fails the commit before any number is given.
CREATE TABLE tx_unique (id int UNIQUE INITIALLY DEFERRED);
INSERT INTO tx_unique SELECT 1 FROM pg_temp.both('failed'), generate_series(1, 2);
BEGIN;
SELECT pg_temp.both('prepared');
PREPARE TRANSACTION 'regress_tx';
SELECT pg_temp.both('next');
SELECT last_seq('tx'), last_seq('tx_memory');

-- A huge transaction is read a piece at a time.
SELECT pg_temp.fill('tx', 100000);
SELECT count(*), min(seq), max(seq) FROM read('tx', 50000, 100);
SELECT count(DISTINCT published_at) FROM streams.tx WHERE seq > 1527;
SELECT count(*) AS backwards
FROM (SELECT published_at < lag(published_at) OVER (ORDER BY seq) AS back FROM streams.tx) s WHERE back;

-- In a seeded tree of savepoints, the streams keep what a table keeps.
TRUNCATE streams.tx, streams.tx_memory;
CREATE TEMP TABLE kept (turn serial, stream text, path text);
CREATE FUNCTION pg_temp.branch(path text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  dice bytea = sha256(path::bytea);
  stream text;
BEGIN
  FOR i IN 1 .. 3 LOOP
    stream = CASE WHEN get_byte(dice, i) < 128 THEN 'tx' ELSE 'tx_memory' END;
    IF get_byte(dice, 10 + i) < 150 AND length(path) < 9 THEN
      PERFORM pg_temp.branch(path || i);
    ELSE
      PERFORM publish(stream, to_json(repeat('x', 100 * get_byte(dice, 20 + i))), path || i);
      INSERT INTO kept (stream, path) VALUES (stream, path || i);
    END IF;
  END LOOP;
  IF get_byte(dice, 0) < 64 THEN RAISE SQLSTATE 'UNDO0'; END IF;
EXCEPTION WHEN SQLSTATE 'UNDO0' THEN
END $$;
SELECT count(pg_temp.branch(i::text)) FROM generate_series(10, 29) i;
SELECT stream, count(*), array_agg(path ORDER BY turn) = ARRAY(SELECT key FROM read(stream, NULL, 100000)) AS same
FROM kept GROUP BY 1 ORDER BY 1;

DROP TABLE streams.tx, streams.tx_memory, tx_unique;
