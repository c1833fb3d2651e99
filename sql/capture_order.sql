-- Capture: the order of a transaction's events, and what makes one key.

\pset format unaligned
\pset tuples_only on
SET client_min_messages = warning;
SELECT stream_ring.create_stream('changes');
SELECT stream_ring.create_consumer('changes', 'test');
CREATE TEMP VIEW new_events AS
  SELECT concat_ws(' ', payload->>'op', payload->>'table', key, payload->'old', payload->'new',
                   payload->'new_stringified', 'key_changed=' || (payload->>'key_changed'), payload->>'note')
  FROM stream_ring.consume('changes', 'test', auto_ack => true);
CREATE SCHEMA shop;
SET search_path = shop;

CREATE PROCEDURE by_row(t regclass, options text DEFAULT '') LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format($q$CREATE TRIGGER to_stream AFTER INSERT OR UPDATE OR DELETE ON %s
                    FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes' %s)$q$, t, options);
END $$;
CREATE PROCEDURE by_statement(t regclass) LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format($q$CREATE TRIGGER to_i AFTER INSERT ON %1$s REFERENCING NEW TABLE n %2$s;
                    CREATE TRIGGER to_u AFTER UPDATE ON %1$s REFERENCING OLD TABLE o NEW TABLE n %2$s;
                    CREATE TRIGGER to_d AFTER DELETE ON %1$s REFERENCING OLD TABLE o %2$s;
                    CREATE TRIGGER to_t AFTER TRUNCATE ON %1$s %2$s$q$,
                 t, $q$EXECUTE FUNCTION stream_ring.capture('changes')$q$);
END $$;
CREATE FUNCTION run() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE tg_argv[0] USING new.id;
  RETURN new;
END $$;

-- A write follows the write that caused it.  Plain events keep their places.
CREATE TABLE doc (id int PRIMARY KEY, slug text);
CREATE TRIGGER fill AFTER INSERT ON doc FOR EACH ROW
  EXECUTE FUNCTION run($$UPDATE doc SET slug = 'd-' || $1 WHERE id = $1$$);
CALL by_row('doc');
BEGIN;
SELECT stream_ring.publish('changes', '{"note": "first"}');
INSERT INTO doc VALUES (1, NULL), (2, NULL);
SELECT stream_ring.publish('changes', '{"note": "between"}');
DELETE FROM doc WHERE id = 2;
COMMIT;
TABLE new_events;

COPY doc FROM stdin;
9	\N
\.
TABLE new_events;

DROP TRIGGER fill ON doc;
CREATE FUNCTION touch(int) RETURNS void LANGUAGE sql AS $$UPDATE doc SET slug = 'touched' WHERE id = $1$$;
WITH x AS (INSERT INTO doc VALUES (3, NULL) RETURNING id) SELECT touch(id) FROM x;
INSERT INTO doc VALUES (4, NULL) RETURNING touch(id);
TABLE new_events;

-- A parent that a BEFORE trigger makes comes before its child, and a child that
-- an AFTER trigger makes comes after its parent.
CREATE TABLE line (id int PRIMARY KEY);
CREATE TABLE mark (id int PRIMARY KEY);
CREATE TRIGGER a BEFORE INSERT ON line FOR EACH ROW EXECUTE FUNCTION run('INSERT INTO doc VALUES ($1)');
CREATE TRIGGER b AFTER INSERT ON line FOR EACH ROW EXECUTE FUNCTION run('INSERT INTO mark VALUES ($1)');
CALL by_row('line');
CALL by_row('mark');
INSERT INTO line VALUES (5);
TABLE new_events;
DROP TABLE doc, line, mark;

-- A statement inside an INSERT deletes the row before it, or the row itself.
-- The images are the same in both cases.
CREATE TABLE swap (id int PRIMARY KEY);
INSERT INTO swap VALUES (1);
CALL by_statement('swap');
CREATE TRIGGER a BEFORE INSERT ON swap FOR EACH ROW EXECUTE FUNCTION run('DELETE FROM swap WHERE id = $1');
INSERT INTO swap VALUES (1);
CREATE OR REPLACE TRIGGER a AFTER INSERT ON swap FOR EACH ROW EXECUTE FUNCTION run('DELETE FROM swap WHERE id = $1');
INSERT INTO swap VALUES (2);
TABLE new_events;

-- The trigger for DELETE is deferred, so it fires after the INSERT's.  The row
-- that leaves is an old one, one of this transaction's, one that is updated on
-- its way out, and the new row itself.
CREATE TABLE late (id int PRIMARY KEY, v int);
INSERT INTO late VALUES (1, 0), (3, 0);
CREATE CONSTRAINT TRIGGER d AFTER DELETE ON late INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER i AFTER INSERT ON late FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
CREATE TRIGGER u AFTER UPDATE ON late REFERENCING OLD TABLE o NEW TABLE n EXECUTE FUNCTION stream_ring.capture('changes');
CREATE FUNCTION vacate(int) RETURNS int LANGUAGE sql AS 'DELETE FROM late WHERE id = $1; SELECT $1';
CREATE FUNCTION bump(int) RETURNS int LANGUAGE sql AS 'UPDATE late SET v = v + 1 WHERE id = $1; SELECT $1';
INSERT INTO late VALUES (vacate(1), 1);
BEGIN;
INSERT INTO late VALUES (2, 0);
INSERT INTO late VALUES (vacate(2), 1);
COMMIT;
INSERT INTO late VALUES (vacate(bump(3)), 0);
INSERT INTO late VALUES (4, 0) RETURNING vacate(bump(id));
TABLE new_events;
DROP TABLE late;

-- Rows that a TRUNCATE's other triggers write, before it and after it.
DROP TRIGGER a ON swap;
CREATE TRIGGER a BEFORE TRUNCATE ON swap EXECUTE FUNCTION run('INSERT INTO swap VALUES (7)');
CREATE TRIGGER b AFTER TRUNCATE ON swap EXECUTE FUNCTION run('INSERT INTO swap VALUES (8)');
TRUNCATE swap;
TABLE new_events;
DROP TABLE swap;

-- A partition is truncated in the middle of a write to its table.  The write's
-- events follow the TRUNCATE.  Where that cannot be made sure of, the table needs
-- a backfill.
CREATE TABLE ring (id int PRIMARY KEY) PARTITION BY LIST (id);
CREATE TABLE ring_1 PARTITION OF ring FOR VALUES IN (1);
CREATE TABLE ring_2 PARTITION OF ring FOR VALUES IN (2);
INSERT INTO ring VALUES (1), (2);
SELECT stream_ring.capture_table('ring', 'changes');
CREATE FUNCTION first(command text, id int) RETURNS int LANGUAGE plpgsql AS $$BEGIN EXECUTE command; RETURN id; END$$;
CREATE VIEW needs_backfill AS SELECT needs_backfill, cause FROM stream_ring.captures WHERE table_name = 'shop.ring';
INSERT INTO ring VALUES (first('TRUNCATE ring_1', 1));
TABLE new_events;
BEGIN;
INSERT INTO ring VALUES (first('DELETE FROM ring_1', 1));
INSERT INTO ring VALUES (first('TRUNCATE ring_1', 1));
COMMIT;
TABLE new_events;
TABLE needs_backfill;
BEGIN;
INSERT INTO ring VALUES (first('TRUNCATE ring_1; DELETE FROM ring_2', 2));
TABLE needs_backfill;
ROLLBACK;
BEGIN;
WITH x AS (INSERT INTO ring VALUES (first('TRUNCATE ring_1', 1))) SELECT;
TABLE needs_backfill;
ROLLBACK;

-- So does one whose rows share a deferrable key across a TRUNCATE or an ALTER,
-- and only if they do.
SELECT stream_ring.drop_capture('ring', 'changes');
ALTER TABLE ring DROP CONSTRAINT ring_pkey, ADD PRIMARY KEY (id) INITIALLY DEFERRED, ADD fresh boolean;
SELECT stream_ring.capture_table('ring', 'changes');
BEGIN;
DELETE FROM ring_2;
INSERT INTO ring VALUES (2);
TRUNCATE ring_1;
DELETE FROM ring_2;
TABLE needs_backfill;
ROLLBACK;
BEGIN;
INSERT INTO ring VALUES (2, true);
SAVEPOINT shared;
TRUNCATE ring_1;
DELETE FROM ring WHERE fresh IS NULL;
TABLE needs_backfill;
ROLLBACK TO shared;
ALTER TABLE ring RENAME fresh TO new;
SAVEPOINT renamed;
DELETE FROM ring WHERE new IS NULL;
ROLLBACK TO renamed;
DELETE FROM ring WHERE new IS NULL;
TABLE needs_backfill;
ROLLBACK;
SELECT stream_ring.drop_capture('ring', 'changes');
DROP TABLE ring;

-- Cascades share their statement's transition tables, whose triggers fire once.
-- Here a row is updated by one, then by a trigger, and then deleted by another.
CREATE TABLE owner (id int PRIMARY KEY);
CREATE TABLE pet (a int REFERENCES owner ON DELETE SET NULL,
                  b int REFERENCES owner ON DELETE CASCADE INITIALLY DEFERRED, fed boolean);
INSERT INTO owner VALUES (1), (2);
INSERT INTO pet VALUES (1, 2, false);
CALL by_statement('pet');
CREATE TRIGGER feed AFTER DELETE ON owner FOR EACH ROW EXECUTE FUNCTION run('UPDATE pet SET fed = true');
DELETE FROM owner;
TABLE new_events;
DROP TABLE owner, pet;

-- Keys pass from row to row.
CREATE TABLE seat (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, who text);
INSERT INTO seat VALUES (1, 'Ann'), (2, 'Bob');
CALL by_row('seat');
UPDATE seat SET id = 3 - id;
TABLE new_events;
BEGIN;
INSERT INTO seat VALUES (1, 'Cat');
DELETE FROM seat WHERE who = 'Bob';
COMMIT;
TABLE new_events;

-- A row that passes through a key which another keeps is not reported there.
BEGIN;
UPDATE seat SET id = 2 WHERE who = 'Cat';
UPDATE seat SET id = 3 WHERE who = 'Cat';
COMMIT;
TABLE new_events;
DROP TABLE seat;

-- A change that a WHEN condition hides does not turn the others round.
CREATE TABLE hidden (id int PRIMARY KEY DEFERRABLE, v int);
CREATE TRIGGER to_stream AFTER INSERT OR DELETE ON hidden FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('changes');
BEGIN;
INSERT INTO hidden VALUES (1, 0);
UPDATE hidden SET v = 1;
DELETE FROM hidden;
COMMIT;
TABLE new_events;
DROP TABLE hidden;

-- Arranging spills to disk.
SELECT stream_ring.create_stream('bulk');
CREATE TABLE ranks (id int PRIMARY KEY DEFERRABLE, pad text DEFAULT repeat('x', 100));
INSERT INTO ranks SELECT generate_series(1, 10000);
CREATE TRIGGER to_stream AFTER UPDATE ON ranks FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('bulk');
SET work_mem = '64kB';
UPDATE ranks SET id = id + 1;
RESET work_mem;
SELECT ops, count(*)
FROM (SELECT string_agg(payload->>'op', ',' ORDER BY seq) AS ops FROM streams.bulk GROUP BY key) k
GROUP BY ops ORDER BY ops;
DROP TABLE ranks;
SELECT stream_ring.drop_stream('bulk');

-- Values that are equal in the table are one key.
CREATE EXTENSION citext SCHEMA shop;
CREATE TYPE pair AS (n numeric, f float4[]);
CREATE PROCEDURE spell(type text, a text, b text) LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('CREATE TABLE spelt (id %s PRIMARY KEY)', type);
  CALL by_row('spelt', $q$, 'columns='$q$);
  EXECUTE format('INSERT INTO spelt VALUES (%L); UPDATE spelt SET id = %L; DROP TABLE spelt', a, b);
END $$;
CALL spell('numeric', '10.0', '10.00');
CALL spell('numeric(4, 2)', '1.5', '1.500');
CALL spell('float8', '-0', '0');
CALL spell('bpchar', 'a  ', 'a');
CALL spell('citext', 'Ann', 'ANN');
CALL spell('interval', '24 hours', '1 day');
CALL spell('jsonb', '{"v1.0": [1.50]}', '{"v1.0": [1.5]}');
CALL spell('numrange', '[1.0,2.50)', '[1,2.5)');
CALL spell('pair', '(1.0,{-0})', '(1,{0})');
TABLE new_events;
SELECT false AS one_key, EXISTS (SELECT FROM pg_collation WHERE collname = 'und-x-icu') AS has_icu \gset
\if :has_icu
CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CALL spell('text COLLATE blind', 'Ann', 'ANN');
SELECT count(*) = 2 AND count(DISTINCT key) = 1 AS one_key FROM stream_ring.consume('changes', 'test', auto_ack => true) \gset
\endif
SELECT NOT :'has_icu'::boolean OR :'one_key'::boolean;

-- A value that its type's cast fails on goes as text.
CREATE TYPE shape AS ENUM ('line', 'curve', 'nothing');
CREATE FUNCTION shape_json(shape) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
  IF $1 = 'curve' THEN RAISE 'not supported'; END IF;
  RETURN CASE WHEN $1 = 'line' THEN '{"type": "line"}' END;
END $$;
CREATE CAST (shape AS json) WITH FUNCTION shape_json;
CREATE TABLE drawn (id shape PRIMARY KEY, parts shape[]);
CALL by_row('drawn');
INSERT INTO drawn VALUES ('line', '{line,curve}'), ('curve', '{line}'), ('nothing', NULL);
DELETE FROM drawn WHERE id = 'curve';
TABLE new_events;

DROP SCHEMA shop CASCADE;
SELECT stream_ring.drop_stream('changes');

-- An UPDATE that is skipped stores a TOASTed value anew, while rows share a key.  The row with b stays.
RESET search_path;
CREATE TABLE retoasted (id int PRIMARY KEY DEFERRABLE INITIALLY DEFERRED, wide text);
ALTER TABLE retoasted ALTER wide SET STORAGE EXTERNAL;
INSERT INTO retoasted VALUES (1, repeat('a', 3000));
SELECT stream_ring.create_stream('retoasted');
SELECT stream_ring.capture_table('retoasted', 'retoasted', skip_unchanged => true, only_changed => true);
BEGIN;
INSERT INTO retoasted VALUES (1, repeat('b', 3000));
INSERT INTO retoasted VALUES (1, repeat('c', 3000));
UPDATE retoasted SET wide = wide || '' WHERE wide LIKE 'c%';
DELETE FROM retoasted WHERE wide NOT LIKE 'b%';
COMMIT;
SELECT payload->>'op' AS op, left(coalesce(payload->'new', payload->'old')->>'wide', 1) AS wide FROM streams.retoasted ORDER BY seq;

-- Likewise under a key that no index guards.  The row with x stays.
ALTER TABLE retoasted DROP CONSTRAINT retoasted_pkey;
SELECT stream_ring.capture_table('retoasted', 'retoasted', key => '{id}', skip_unchanged => true, only_changed => true);
BEGIN;
INSERT INTO retoasted VALUES (10, repeat('x', 3000));
INSERT INTO retoasted VALUES (10, repeat('y', 3000));
UPDATE retoasted SET wide = wide || '' WHERE wide LIKE 'y%';
UPDATE retoasted SET id = 11 WHERE wide LIKE 'y%';
COMMIT;
SELECT payload->>'op' AS op, left(coalesce(payload->'new', payload->'old')->>'wide', 1) AS wide FROM streams.retoasted WHERE key = '10' ORDER BY seq;
DROP TABLE retoasted;
SELECT stream_ring.drop_stream('retoasted');
