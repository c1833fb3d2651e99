-- What old holds, and which TOASTed values are fetched.

\pset format unaligned
\pset tuples_only on
SET client_min_messages = warning;
CREATE SCHEMA shop;
SET search_path = shop, stream_ring;
SELECT create_stream('changes'), create_consumer('changes', 'test');
CREATE TEMP VIEW news AS
  SELECT payload->>'op' AS op, payload->'old' AS old, payload->'changed' AS changed FROM consume('changes', 'test', auto_ack => true);

CREATE TABLE docs (id int PRIMARY KEY, tenant int, hits int, body text);
ALTER TABLE docs ALTER body SET STORAGE EXTERNAL;
INSERT INTO docs SELECT n, 7, 0, repeat('x', 20000) FROM generate_series(1, 9) n;

-- The key is always there, and the list follows a rename.
SELECT capture_table('docs', 'changes', old_columns => '{}');
UPDATE docs SET hits = 1 WHERE id = 1;
UPDATE docs SET id = 10 WHERE id = 1;
TABLE news;
SELECT capture_table('docs', 'changes', old_columns => '{hits}', headers => '{tenant}');
ALTER TABLE docs RENAME hits TO views;
UPDATE docs SET tenant = 8 WHERE id = 2;
SELECT payload->>'op', payload->'old' FROM read('changes', headers => '{"tenant": 7}') WHERE key = '2';
DELETE FROM docs WHERE id = 2;
TABLE news;
SELECT capture_table('docs', 'changes', old_columns => '{views}', only_changed => true);
UPDATE docs SET views = 2, tenant = 9 WHERE id = 3;
UPDATE docs SET body = repeat('x', 20000) WHERE id = 3;
UPDATE docs SET body = repeat('y', 20000) WHERE id = 3;
TABLE news;
SELECT capture_table('docs', 'changes', old_columns => '{view}');

-- Only the whole row says which row is meant where there is no key.
CREATE TABLE log (line text, n int);
SELECT capture_table('log', 'changes', old_columns => '{}');
INSERT INTO log VALUES ('a', 1);
DELETE FROM log;
TABLE news;

CREATE FUNCTION fetches(command text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  toast oid := (SELECT reltoastrelid FROM pg_class WHERE oid = 'docs'::regclass);
  before bigint := pg_stat_get_xact_blocks_fetched(toast);
BEGIN
  EXECUTE command;
  RETURN pg_stat_get_xact_blocks_fetched(toast) > before;
END $$;
SELECT capture_table('docs', 'changes', only_changed => true);
SELECT fetches('UPDATE docs SET views = views + 1');
SELECT capture_table('docs', 'changes');
SELECT fetches('UPDATE docs SET views = views + 1');

-- Calls that may leave a secret in the stream say so.
RESET client_min_messages;
SELECT erase('changes', 'no such key');
BEGIN;
DELETE FROM docs WHERE id = 4;
SELECT erase('changes', 4, tables => '{docs}') > 0;
SELECT capture_table('docs', 'changes', exclude => '{body}');
SELECT capture_table('docs', 'changes', auto_backfill => true);
ROLLBACK;
SET client_min_messages = warning;

DROP SCHEMA shop CASCADE;
DROP VIEW news;
SELECT drop_stream('changes');
