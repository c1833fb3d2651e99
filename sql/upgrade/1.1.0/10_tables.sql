-- The update from 1.1.0.  test/tools/upgrade-script joins these parts:
--
--   [0-4]* of this folder   change tables, and drop what has gone
--   sql/install/*           only to replace every function, view and comment in place
--   [5-9]* of this folder   set the rights on what is new, and convert what is stored
--
-- So users' grants, and their objects that use ours, are not touched.

