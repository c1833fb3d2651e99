-- The record and the checks of the fault-point test.

CREATE TABLE event (id bigint GENERATED ALWAYS AS IDENTITY, stream text, size integer);

CREATE FUNCTION payload(id bigint, size integer) RETURNS text LANGUAGE sql IMMUTABLE
RETURN '"' || rpad(id::text, size, md5(id::text)) || '"';

-- Dedupe ids count the stream's events, so a retry repeats those of a failure.
CREATE PROCEDURE put(target text, events integer, size integer) LANGUAGE sql AS $$
  WITH new AS (INSERT INTO event (stream, size) SELECT target, size FROM generate_series(1, events) RETURNING id),
  counted AS (SELECT id, row_number() OVER (ORDER BY id) + (SELECT count(*) FROM event WHERE stream = target) AS n FROM new)
  SELECT publish_batch(target, array_agg(payload(id, size)), array_agg(id),
                       CASE WHEN (SELECT reloptions::text ~ 'dedupe_ids=[1-9]' FROM pg_class
                                  WHERE oid = ('streams.' || target)::regclass)
                       THEN array_agg(n) END)
  FROM counted
$$;

-- A stream that evicts holds the newest committed events, and one that forgets
-- may hold none.  Whatever is absent must be reported.
CREATE FUNCTION leftovers(victim integer, evicts boolean, forgets boolean) RETURNS SETOF text LANGUAGE sql AS $$
  SELECT format('%s lock in %s', locktype, mode) FROM pg_locks WHERE pid = victim
  UNION ALL
  SELECT 'temporary file ' || name FROM pg_ls_tmpdir()
  UNION ALL
  SELECT format('%s: %s', d.stream, problem)
  FROM depth d
  JOIN streams s USING (stream),
  verify_stream(d.stream) v,
  LATERAL (SELECT coalesce(array_agg(payload ORDER BY seq), '{}') AS payloads, count(*) AS events, sum(missed) AS missed
           FROM read_text(d.stream, 0, 100000, on_gap => 'skip')) held,
  LATERAL (SELECT coalesce(array_agg(payload(id, size) ORDER BY id), '{}') AS payloads, count(*) AS events
           FROM event e WHERE e.stream = d.stream) committed,
  LATERAL (VALUES
    (d.blocking_pid IS NOT NULL, 'a batch is in flight'),
    (d.bytes > s.max_bytes, 'over its bound'),
    (v.events <> held.events, format('verify_stream counts %s events of %s', v.events, held.events)),
    (d.events <> held.events, format('depth counts %s events of %s', d.events, held.events)),
    (held.payloads <> committed.payloads[committed.events - held.events + 1:], 'holds other events than committed'),
    (held.events < committed.events AND NOT forgets AND (NOT evicts OR held.events = 0),
     format('holds %s events of %s', held.events, committed.events)),
    (held.events + held.missed < committed.events, 'lost events silently'),
    (held.missed > 0 AND NOT evicts AND NOT forgets, 'reports a gap where nothing was lost')
  ) checks (failed, problem)
  WHERE failed
$$;
