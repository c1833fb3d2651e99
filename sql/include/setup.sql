\set ECHO none
-- Settings and helpers for the pg_regress files.  All end with the session.
SET search_path = public, stream_ring;
\pset null '-'

-- Runs the command, undoes it, and returns 'ok' or the SQLSTATE and message.
CREATE FUNCTION pg_temp.try(command text) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE command;
  RAISE SQLSTATE 'UNDO0';
EXCEPTION
  WHEN SQLSTATE 'UNDO0' THEN RETURN 'ok';
  WHEN OTHERS THEN RETURN SQLSTATE || ' ' || SQLERRM;
END $$;

-- Likewise, for messages that vary with the server's version or the time.
CREATE FUNCTION pg_temp.sqlstate(command text) RETURNS text LANGUAGE sql
RETURN split_part(pg_temp.try(command), ' ', 1);

-- Publishes JSON strings of exactly so many bytes, and returns how many it took.
CREATE FUNCTION pg_temp.fill(stream text, events int, bytes int DEFAULT 8) RETURNS int LANGUAGE sql
RETURN stream_ring.publish_batch(stream, array_fill('"' || repeat('x', bytes - 2) || '"', ARRAY[events]));

-- Does so in each of several transactions.
CREATE PROCEDURE pg_temp.batches(stream text, batches int, events int DEFAULT 1, bytes int DEFAULT 8)
LANGUAGE plpgsql AS $$
BEGIN
  FOR i IN 1 .. batches LOOP
    PERFORM pg_temp.fill(stream, events, bytes);
    COMMIT;
  END LOOP;
END $$;

-- Publishes a barrier, the DELETE of a row with no key, whose payload ends with n.
CREATE FUNCTION pg_temp.barrier(stream text, n bigint DEFAULT 0, pad text DEFAULT '') RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  CREATE TABLE public.barrier AS SELECT pad, n;
  EXECUTE format('CREATE TRIGGER t AFTER DELETE ON public.barrier FOR EACH ROW EXECUTE FUNCTION stream_ring.capture(%L)', stream);
  DELETE FROM public.barrier;
  DROP TABLE public.barrier;
END $$;

-- The numbers that a reader gets from a stream, as in '1-3, 7-7'.
CREATE FUNCTION pg_temp.held(stream text) RETURNS text LANGUAGE sql AS $$
  SELECT coalesce(string_agg(lower(r) || '-' || upper(r) - 1, ', '), 'nothing')
  FROM unnest((SELECT range_agg(int8range(seq, seq + 1))
               FROM stream_ring.read_text(stream, NULL, 1e9::bigint, 1e9::bigint, 'skip'))) r
$$;

-- Waits for what the background worker does in its own time.
CREATE FUNCTION pg_temp.eventually(condition text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  holds boolean;
BEGIN
  FOR i IN 1 .. 1200 LOOP
    EXECUTE 'SELECT ' || condition INTO holds;
    EXIT WHEN holds;
    PERFORM pg_sleep(0.05);
  END LOOP;
  RETURN holds;
END $$;
\set ECHO all
