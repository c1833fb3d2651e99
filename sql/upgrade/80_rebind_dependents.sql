
-- Define users' objects again, as their owners, so that they use the new functions.

DO $$
DECLARE
  stuck text;
BEGIN
  PERFORM stream_ring_1_0.run_outside_extension(f.owner, f.command)
  FROM stream_ring_1_0.definitions f
  WHERE (f.classid, f.objid) IN (SELECT classid, objid FROM stream_ring_1_0.dependents WHERE needed_schema = 'stream_ring_1_0');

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
