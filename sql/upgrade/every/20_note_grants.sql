
-- Note how users have changed the rights on our objects, and undo that for now.
-- The server takes whatever rights an object has after a GRANT in this script
-- for the extension's own, and pg_dump would no longer save the users' part.

CREATE TABLE stream_ring_update.changed_rights USING heap AS
WITH objects (classid, objid, column_number, kind, schema, name, argument_types, column_name, owner, acl, default_acl) AS (
  SELECT tableoid, oid, 0, 'ROUTINE', pronamespace, proname, proargtypes::text, NULL::name, proowner, proacl, acldefault('f', proowner)
  FROM pg_proc
  UNION ALL
  SELECT tableoid, oid, 0, 'TABLE', relnamespace, relname, NULL, NULL, relowner, relacl, acldefault('r', relowner)
  FROM pg_class
  UNION ALL
  SELECT c.tableoid, c.oid, attnum, 'TABLE', relnamespace, relname, NULL, attname, relowner, attacl, NULL
  FROM pg_class c JOIN pg_attribute ON attrelid = c.oid WHERE attacl IS NOT NULL
  UNION ALL
  SELECT tableoid, oid, 0, 'SCHEMA', NULL, nspname, NULL, NULL, nspowner, nspacl, acldefault('n', nspowner)
  FROM pg_namespace
), lists AS (
  SELECT o.*, coalesce(o.acl, o.default_acl) AS present, coalesce(i.initprivs, o.default_acl) AS initial
  FROM objects o
       LEFT JOIN pg_init_privs i ON (i.classoid, i.objoid, i.objsubid) = (o.classid, o.objid, o.column_number)
  WHERE (o.classid, o.objid) IN (TABLE stream_ring_update.members) OR (o.kind, o.name) = ('SCHEMA', 'stream_ring')
)
SELECT l.objid, l.kind, l.schema, l.name, l.argument_types, l.column_name, l.owner,
       (pg_identify_object(l.classid, l.objid, 0)).identity, c.*
FROM lists l, LATERAL (
  WITH present AS (
    SELECT * FROM aclexplode(l.present) WITH ORDINALITY WHERE grantee <> l.owner
  ), initial AS (
    -- Before PostgreSQL 17, pg_init_privs goes on naming former owners and dropped roles.
    SELECT l.owner AS grantor, grantee, privilege_type, is_grantable, ordinality FROM aclexplode(l.initial) WITH ORDINALITY
    WHERE grantee NOT IN (grantor, l.owner) AND (grantee = 0 OR grantee IN (SELECT oid FROM pg_roles))
  )
  SELECT true AS granted, * FROM present
  WHERE (grantor, grantee, privilege_type, is_grantable) NOT IN (SELECT grantor, grantee, privilege_type, is_grantable FROM initial)
  UNION ALL
  SELECT false, * FROM initial
  WHERE (grantor, grantee, privilege_type, is_grantable) NOT IN (SELECT grantor, grantee, privilege_type, is_grantable FROM present)) c;

-- Gives or takes one noted right on an object, as the role that first gave it.
CREATE FUNCTION stream_ring_update.set_right(r stream_ring_update.changed_rights, object text, give boolean) RETURNS void
LANGUAGE sql AS $$
  SELECT stream_ring_update.run_outside_extension(
    CASE WHEN r.grantor <> r.owner THEN r.grantor ELSE (SELECT oid FROM pg_roles WHERE rolname = current_user) END,
    format(CASE WHEN give THEN 'GRANT %s %s ON %s %s TO %s %s' ELSE 'REVOKE %s %s ON %s %s FROM %s CASCADE' END,
           r.privilege_type, '(' || quote_ident(r.column_name) || ')', r.kind, object,
           CASE WHEN r.grantee = 0 THEN 'PUBLIC' ELSE r.grantee::regrole::text END,
           CASE WHEN r.is_grantable THEN 'WITH GRANT OPTION' END))
$$;

-- What a user passed on goes with the grant that the user had from the owner.
DO $$
DECLARE
  r stream_ring_update.changed_rights;
BEGIN
  FOR r IN SELECT * FROM stream_ring_update.changed_rights WHERE grantor = owner ORDER BY granted DESC LOOP
    PERFORM stream_ring_update.set_right(r, r.identity, NOT r.granted);
  END LOOP;
END
$$;
