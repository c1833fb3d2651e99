
-- The updating role's default privileges must not close the new functions, which
-- users' old views and pg_dump call.  Those that the scripts close on purpose
-- have a row in pg_init_privs.  Those that users had closed are closed again below.

SELECT count(stream_ring_update.run_outside_extension(
         p.proowner, format('GRANT EXECUTE ON ROUTINE %s TO PUBLIC', (pg_identify_object(p.tableoid, p.oid, 0)).identity)))
FROM pg_proc p
WHERE (p.tableoid, p.oid) IN (TABLE stream_ring_update.members)
  AND NOT has_function_privilege('public', p.oid, 'EXECUTE')
  AND (p.tableoid, p.oid) NOT IN (SELECT classoid, objoid FROM pg_init_privs);
