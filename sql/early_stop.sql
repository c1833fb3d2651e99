-- No way of stopping early acknowledges an event that the caller was not given.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('stops'), create_consumer('stops', 'c'), create_consumer('stops', 'w', partitions => 1);
SELECT pg_temp.fill('stops', 100);
CREATE TEMP VIEW acked AS SELECT acked_seq FROM consumers WHERE stream = 'stops' AND consumer = 'c';
CREATE TEMP TABLE kept (seq bigint);
CREATE FUNCTION pg_temp.first() RETURNS bigint LANGUAGE sql AS $$SELECT seq FROM consume('stops', 'c', auto_ack => true)$$;
CREATE FUNCTION pg_temp.wrapper(events int) RETURNS SETOF bigint LANGUAGE plpgsql AS
  $$BEGIN RETURN QUERY SELECT seq FROM consume('stops', 'c', events, auto_ack => true); END$$;
CREATE FUNCTION pg_temp.outer_wrapper() RETURNS SETOF bigint LANGUAGE sql AS 'SELECT * FROM pg_temp.wrapper(3)';

-- Runs a command and undoes it.  Returns how far it moved the consumer, or its SQLSTATE.
CREATE FUNCTION pg_temp.moves(command text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE replace(command, '@', $c$consume('stops', 'c', auto_ack => true)$c$);
  RAISE SQLSTATE 'UNDO0' USING MESSAGE = (TABLE acked);
EXCEPTION
  WHEN SQLSTATE 'UNDO0' THEN RETURN SQLERRM;
  WHEN OTHERS THEN RETURN 'error ' || SQLSTATE;
END $$;
SELECT pg_temp.moves(command), command FROM string_to_table(
$$SELECT seq FROM @
SELECT seq FROM @ LIMIT 2
SELECT seq FROM @ LIMIT 0
SELECT seq FROM @ LIMIT 500
SELECT seq FROM @ ORDER BY seq LIMIT 3
SELECT @ LIMIT 4
SELECT count(*) FROM (SELECT seq FROM @ FETCH FIRST 5 ROWS ONLY) s
WITH c AS MATERIALIZED (SELECT seq FROM @) SELECT * FROM c LIMIT 6
INSERT INTO kept SELECT seq FROM @ LIMIT 7
SELECT * FROM generate_series(8, 9) n, LATERAL (SELECT seq FROM @ LIMIT n) s
SELECT seq FROM @ LIMIT 2 OFFSET 2
SELECT seq FROM @, generate_series(1, 2) LIMIT 2
SELECT EXISTS (SELECT FROM @)
SELECT seq FROM consume('stops', 'c', 2, auto_ack => true, whole_transactions => true)
SELECT seq FROM consume('stops', 'c', auto_ack => true, whole_transactions => true) LIMIT 2
SELECT pg_temp.first()
SELECT * FROM pg_temp.wrapper(2) LIMIT 2
SELECT * FROM pg_temp.wrapper(3) LIMIT 2
SELECT * FROM pg_temp.outer_wrapper()
SELECT * FROM pg_temp.outer_wrapper() LIMIT 2
DO $d$ DECLARE s bigint; BEGIN SELECT seq INTO s FROM @; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @ LOOP EXIT; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @ ORDER BY seq LOOP NULL; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @ LIMIT 5 LOOP EXIT; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @ LOOP EXIT WHEN r.seq = 99; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT * FROM pg_temp.wrapper(3) LOOP RETURN; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @, generate_series(1, 2) LOOP EXIT WHEN r.seq = 100; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @, generate_series(1, 2) LOOP NULL; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @ LIMIT 1 LOOP EXIT; END LOOP; END $d$
DO $d$ DECLARE r record; BEGIN FOR r IN SELECT seq FROM @ LIMIT 10 LOOP NULL; END LOOP; END $d$
DO $d$ DECLARE s bigint; BEGIN SELECT count(*) INTO s FROM @; END $d$
DO $d$ DECLARE s bigint[]; BEGIN s := ARRAY(SELECT seq FROM @); END $d$
SELECT seq FROM @ WHERE seq = 50
SELECT seq FROM @ WHERE seq = 4 LIMIT 1
SELECT seq FROM @ WHERE seq = 4 LIMIT 100
SELECT seq FROM @ ORDER BY seq DESC LIMIT 1
SELECT seq FROM @ ORDER BY payload::text LIMIT 1
SELECT DISTINCT key FROM @ LIMIT 1
DO $d$ DECLARE s bigint; BEGIN SELECT seq INTO s FROM @ WHERE seq = 4; END $d$
DO $d$ DECLARE s bigint; BEGIN SELECT seq INTO s FROM @ ORDER BY seq; END $d$
SELECT max(seq) FROM @ LIMIT 1
WITH c AS (SELECT seq FROM @), i AS (INSERT INTO kept TABLE c) SELECT * FROM c LIMIT 1$$, E'\n') command \g (format=unaligned)

-- A cursor must be read to its end, even if its error is caught.
BEGIN;
DECLARE c CURSOR FOR SELECT seq FROM consume('stops', 'c', 3, auto_ack => true);
FETCH 2 FROM c;
COMMIT;
BEGIN;
DECLARE c CURSOR FOR SELECT seq FROM consume('stops', 'c', 3, auto_ack => true);
FETCH 2 FROM c;
SAVEPOINT s;
CLOSE c;
ROLLBACK TO s;
COMMIT;
DECLARE held CURSOR WITH HOLD FOR SELECT seq FROM consume('stops', 'c', 3, auto_ack => true);
TABLE acked;
BEGIN;
DECLARE c CURSOR FOR SELECT seq FROM consume('stops', 'c', 3, auto_ack => true);
FETCH 2 FROM c;
FETCH 1 FROM c;
COMMIT;
TABLE acked;

-- A lease covers only what its query takes, unless that is just the lease.
SELECT seq, lease AS lease FROM claim('stops', 'w') LIMIT 1 \gset
SELECT ack_lease('stops', 'w', :lease);
SELECT lag_events FROM delivery_age WHERE stream = 'stops' AND consumer = 'w';
SELECT lease FROM claim('stops', 'w', 9) LIMIT 1 \gset
SELECT ack_lease('stops', 'w', :lease);
SELECT lag_events FROM delivery_age WHERE stream = 'stops' AND consumer = 'w';

DROP VIEW acked;
DROP TABLE streams.stops;
