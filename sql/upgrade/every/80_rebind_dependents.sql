
-- Users' objects that need a retired one are defined again, as their owners, so that
-- they use what now has its name.  If any cannot be, the update fails and names them.

DO $$
DECLARE
  stuck text;
  f stream_ring_update.definitions;
BEGIN
  FOR f IN
    SELECT * FROM stream_ring_update.definitions
    WHERE (classid, objid) IN (SELECT classid, objid FROM stream_ring_update.dependents
                               WHERE needed_schema IN (TABLE stream_ring_update.retired_schemas))
  LOOP
    -- Parsing can run the owner's code, so no stronger role may stand in.
    BEGIN
      PERFORM stream_ring_update.run_outside_extension(f.owner, f.command);
    EXCEPTION WHEN insufficient_privilege THEN
      RAISE insufficient_privilege USING
        MESSAGE = format('cannot update stream_ring, because role %s may not define its %s again',
                         f.owner::regrole, pg_describe_object(f.classid, f.objid, 0)),
        DETAIL = SQLERRM,
        HINT = 'Grant the role that right, update the extension and revoke it, all in one transaction.';
    WHEN syntax_error_or_access_rule_violation THEN
      -- What it needs is gone, or no longer fits.  It is reported below.
      NULL;
    END;
  END LOOP;

  SELECT string_agg(pg_describe_object(classid, objid, 0), ', ') INTO stuck
  FROM stream_ring_update.dependents WHERE needed_schema IN (TABLE stream_ring_update.retired_schemas);
  IF stuck IS NOT NULL THEN
    RAISE dependent_objects_still_exist USING
      MESSAGE = 'cannot update stream_ring, because some objects need functions or views that have changed or gone',
      DETAIL = format('They are: %s.', stuck),
      HINT = 'Drop them, update the extension and create them again, all in one transaction.  The changelog says what has changed.';
  END IF;
END
$$;
