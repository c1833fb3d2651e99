\echo Use "CREATE EXTENSION stream_ring" or "ALTER EXTENSION stream_ring UPDATE" to load this file. \quit

-- These scripts run as a superuser with the schema stream_ring on their search
-- path, and the server takes a schema of that name whoever made it.  A function
-- or an operator there can be a closer match than the one that we mean.  So
-- before any name is looked up in it, make sure that only superusers can have
-- put anything there.  Other roles may create in the schema streams, but its
-- owner could drop everyone's streams.

SET LOCAL search_path = pg_catalog, pg_temp;

DO $$
DECLARE
  fault record;
BEGIN
  WITH schemas AS (
    SELECT * FROM pg_namespace WHERE nspname IN ('stream_ring', 'stream_ring_internal', 'streams')
  ), superusers AS (
    SELECT oid FROM pg_roles WHERE rolsuper
  )
  SELECT * INTO fault FROM (
    SELECT 1, nspname, format('It belongs to role %s, which is no superuser.', nspowner::regrole),
           'Drop or rename the schema. Or check what is in it, and give it to a superuser with ALTER SCHEMA ... OWNER TO.'
    FROM schemas WHERE nspowner NOT IN (TABLE superusers)
    UNION ALL
    SELECT 2, nspname, format('%s may create objects in it.', coalesce('Role ' || nullif(grantee, 0)::regrole::text, 'Every role')),
           format('Run REVOKE CREATE ON SCHEMA %I FROM %s. If default privileges give that right, create the schema yourself first.',
                  nspname, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
    FROM schemas, aclexplode(nspacl)
    WHERE nspname <> 'streams' AND privilege_type = 'CREATE' AND grantee NOT IN (TABLE superusers)
    UNION ALL
    SELECT 3, nspname, format('It has %s, which belongs to role %s.', pg_describe_object(classid, objid, 0), owner::regrole),
           'Drop that object, or move it to another schema.'
    FROM schemas s JOIN (SELECT tableoid, oid, pronamespace, proowner FROM pg_proc
                         UNION ALL SELECT tableoid, oid, oprnamespace, oprowner FROM pg_operator
                         UNION ALL SELECT tableoid, oid, typnamespace, typowner FROM pg_type
                        ) o (classid, objid, schema, owner) ON o.schema = s.oid
    WHERE nspname <> 'streams' AND owner NOT IN (TABLE superusers)
    UNION ALL
    SELECT 4, 'stream_ring', 'It has been renamed.', 'Give it back its name.'
    WHERE NOT EXISTS (SELECT FROM schemas s JOIN pg_extension e ON (e.extnamespace, e.extname) = (s.oid, s.nspname))
  ) faults (rank, schema, detail, hint) ORDER BY rank LIMIT 1;

  IF FOUND THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('schema "%s" is not safe for extension stream_ring', fault.schema), DETAIL = fault.detail, HINT = fault.hint;
  END IF;
END
$$;

SET LOCAL search_path = stream_ring, pg_temp;

