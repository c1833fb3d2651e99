
-- A user's view, rule, function body, default or policy refers to our functions
-- and views by OID, and a step may retire those.  Note the command that defines
-- each such object, while the names still lead to the old ones.

-- The objects of users that need one of the extension's.
CREATE VIEW stream_ring_update.dependents AS
WITH ours AS (
  TABLE stream_ring_update.members
  UNION
  SELECT d.classid, d.objid FROM pg_depend d
  WHERE d.deptype IN ('a', 'i') AND (d.refclassid, d.refobjid) IN (TABLE stream_ring_update.members)
)
SELECT DISTINCT d.classid, d.objid, (pg_identify_object(d.refclassid, d.refobjid, 0)).schema AS needed_schema
FROM pg_depend d
WHERE d.deptype = 'n' AND (d.refclassid, d.refobjid) IN (TABLE ours) AND (d.classid, d.objid) NOT IN (TABLE ours);

-- With this search path every name is written with its schema.
CREATE FUNCTION stream_ring_update.definition(classid oid, objid oid) RETURNS TABLE (owner oid, command text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT c.relowner, regexp_replace(pg_get_ruledef(r.oid), '^CREATE', 'CREATE OR REPLACE')
  FROM pg_rewrite r JOIN pg_class c ON c.oid = r.ev_class
  WHERE (r.tableoid, r.oid) = (classid, objid) AND c.relkind <> 'm'
  UNION ALL
  SELECT p.proowner, pg_get_functiondef(p.oid)
  FROM pg_proc p
  WHERE (p.tableoid, p.oid) = (classid, objid) AND p.prokind <> 'a'
  UNION ALL
  SELECT c.relowner, format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT %s', c.oid::regclass, a.attname, pg_get_expr(d.adbin, c.oid))
  FROM pg_attrdef d JOIN pg_class c ON c.oid = d.adrelid JOIN pg_attribute a ON (a.attrelid, a.attnum) = (c.oid, d.adnum)
  WHERE (d.tableoid, d.oid) = (classid, objid)
  UNION ALL
  SELECT c.relowner, format('ALTER POLICY %I ON %s %s %s', p.polname, c.oid::regclass,
                            'USING (' || pg_get_expr(p.polqual, c.oid) || ')',
                            'WITH CHECK (' || pg_get_expr(p.polwithcheck, c.oid) || ')')
  FROM pg_policy p JOIN pg_class c ON c.oid = p.polrelid
  WHERE (p.tableoid, p.oid) = (classid, objid)
$$;

CREATE TABLE stream_ring_update.definitions USING heap AS
SELECT d.classid, d.objid, f.*
FROM (SELECT DISTINCT classid, objid FROM stream_ring_update.dependents) d, stream_ring_update.definition(d.classid, d.objid) f;
