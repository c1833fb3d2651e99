-- The update from 1.0.0.  test/tools/upgrade-script joins these parts:
--
--   [0-4]* of this folder   move the objects of 1.0.0 to schema stream_ring_1_0
--   sql/install/*           create today's objects, as a new installation does
--   [5-9]* of this folder   carry rows, grants and users' objects over, and drop that schema
--
-- So no object is defined twice.  Views and a few functions stay where they
-- are, and the install scripts replace them in place.

CREATE SCHEMA stream_ring_1_0;

CREATE VIEW stream_ring_1_0.members AS
SELECT d.classid, d.objid
FROM pg_depend d JOIN pg_extension e ON (d.refclassid, d.refobjid) = (e.tableoid, e.oid)
WHERE d.deptype = 'e' AND e.extname = 'stream_ring';

CREATE FUNCTION stream_ring_1_0.run_outside_extension(role oid, command text) RETURNS void
AS 'MODULE_PATHNAME', 'sr_run_outside_extension' LANGUAGE C STRICT;

-- Every stream gains columns, which takes an exclusive lock, while applications
-- go on publishing.  Holding some locks and waiting for others could end one of
-- their transactions in a deadlock.  So an attempt that does not get them all
-- well within deadlock_timeout lets go, and gives the queue time to drain.
DO $$
DECLARE
  callers_timeout CONSTANT text := current_setting('lock_timeout');
  give_up_at CONSTANT timestamptz := clock_timestamp() + nullif(callers_timeout::interval, '0');
  patience CONSTANT interval := current_setting('deadlock_timeout')::interval / 4;
  waited interval;
  asked_at timestamptz;
  relation regclass;
BEGIN
  LOOP
    BEGIN
      waited := '0';
      FOR relation IN
        SELECT relid FROM stream_ring._stream
        UNION ALL
        SELECT objid FROM stream_ring_1_0.members m JOIN pg_class c ON (c.tableoid, c.oid) = (m.classid, m.objid)
        WHERE c.relkind = 'r'
      LOOP
        PERFORM set_config('lock_timeout', greatest(1, extract(epoch FROM patience - waited) * 1000)::integer::text, true);
        asked_at := clock_timestamp();
        EXECUTE format('LOCK TABLE %s', relation);
        waited := waited + (clock_timestamp() - asked_at);
      END LOOP;
      EXIT;
    EXCEPTION WHEN lock_not_available THEN
      IF clock_timestamp() > give_up_at THEN
        RAISE;
      END IF;
      PERFORM pg_sleep_for(patience * 2);
    END;
  END LOOP;
  PERFORM set_config('lock_timeout', callers_timeout, true);
END
$$;
