-- The update from 1.1.0.  test/tools/upgrade-script joins these parts:
--
--   [0-4]* of this folder   change tables, and drop what has gone
--   sql/install/*           only to replace every function, view and comment in place
--   [5-9]* of this folder   set the rights on what is new, and convert what is stored
--
-- So users' grants, and their objects that use ours, are not touched.

CREATE VIEW stream_ring_internal.members AS
SELECT d.classid, d.objid
FROM pg_depend d JOIN pg_extension e ON (d.refclassid, d.refobjid) = (e.tableoid, e.oid)
WHERE d.deptype = 'e' AND e.extname = 'stream_ring';
CREATE UNLOGGED TABLE stream_ring_internal.old_members USING heap AS TABLE stream_ring_internal.members;
