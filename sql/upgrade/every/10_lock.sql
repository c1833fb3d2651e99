
-- The update needs exclusive locks, while applications go on publishing.  Holding
-- some locks and waiting for others could end one of their transactions in a
-- deadlock.  So an attempt that does not get them all well within
-- deadlock_timeout lets go, and gives the queue time to drain.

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
      FOR relation IN SELECT DISTINCT relid FROM stream_ring_update.to_lock JOIN pg_class ON oid = relid LOOP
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
