
-- A capture trigger now depends on each partition of its table, so that a
-- parallel restore loads them first.

WITH RECURSIVE family AS (
  SELECT t.oid AS top, t.oid, t.tgrelid FROM pg_catalog.pg_trigger t
  WHERE t.tgfoid = 'stream_ring.capture()'::regprocedure AND t.tgparentid = 0
  UNION ALL
  SELECT f.top, t.oid, t.tgrelid FROM family f JOIN pg_catalog.pg_trigger t ON t.tgparentid = f.oid
)
INSERT INTO pg_catalog.pg_depend
SELECT 'pg_trigger'::regclass::oid, f.top, 0, 'pg_class'::regclass::oid, f.tgrelid, 0, 'n'::"char"
FROM family f JOIN pg_catalog.pg_class c ON c.oid = f.tgrelid
WHERE f.oid <> f.top AND c.relkind = 'r'
EXCEPT
SELECT * FROM pg_catalog.pg_depend;
