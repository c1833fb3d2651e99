
-- A consumer's policy depends on its handler, so a drop of the function would
-- take the consumer along; see write_policy in src/consumer/definition.c.

DELETE FROM pg_depend d USING pg_depend marker
WHERE marker.classid = 'pg_policy'::regclass AND marker.refclassid = 'pg_proc'::regclass
  AND marker.refobjid = 'stream_ring_internal.consumer(text, regclass, regprocedure)'::regprocedure
  AND (d.classid, d.objid, d.refclassid) = (marker.classid, marker.objid, marker.refclassid) AND d.refobjid <> marker.refobjid
  AND d.objid IN (SELECT p.oid FROM pg_policy p JOIN pg_class c ON c.oid = p.polrelid JOIN pg_am a ON a.oid = c.relam
                  WHERE a.amname = 'stream_ring');
