
-- A consumer's policy depends on its handler, so a drop of the function would
-- take the consumer along; see write_policy in src/consumer/definition.c.

DELETE FROM pg_depend d USING pg_depend marker
WHERE marker.classid = 'pg_policy'::regclass AND marker.refclassid = 'pg_proc'::regclass
  AND marker.refobjid = to_regprocedure('stream_ring_internal.consumer(text, regclass, regprocedure)')
  AND (d.classid, d.objid, d.refclassid) = (marker.classid, marker.objid, marker.refclassid) AND d.refobjid <> marker.refobjid
  AND d.objid IN (SELECT p.oid FROM pg_policy p JOIN stream_ring_update.streams s ON s.relid = p.polrelid);
