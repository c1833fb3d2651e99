
-- Define users' objects again, as their owners, so that they use the new functions.

DO $$
DECLARE
  stuck text;
  f stream_ring_1_0.definitions;
BEGIN
  FOR f IN
    SELECT * FROM stream_ring_1_0.definitions
    WHERE (classid, objid) IN (SELECT classid, objid FROM stream_ring_1_0.dependents WHERE needed_schema = 'stream_ring_1_0')
  LOOP
    -- Parsing can run the owner's code, so no stronger role may stand in.
    BEGIN
      PERFORM stream_ring_1_0.run_outside_extension(f.owner, f.command);
    EXCEPTION WHEN insufficient_privilege THEN
      RAISE insufficient_privilege USING
        MESSAGE = format('cannot update stream_ring, because role %s may not define its %s again',
                         f.owner::regrole, pg_describe_object(f.classid, f.objid, 0)),
        DETAIL = SQLERRM,
        HINT = 'Grant the role that right, update the extension and revoke it, all in one transaction.';
    END;
  END LOOP;

  SELECT string_agg(pg_describe_object(classid, objid, 0), ', ') INTO stuck
  FROM stream_ring_1_0.dependents WHERE needed_schema = 'stream_ring_1_0';
  IF stuck IS NOT NULL THEN
    RAISE dependent_objects_still_exist USING
      MESSAGE = 'cannot update stream_ring, because some objects cannot be moved to its new functions',
      DETAIL = format('They are: %s.', stuck),
      HINT = 'Drop them, update the extension and create them again, all in one transaction.';
  END IF;
END
$$;
