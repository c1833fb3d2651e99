
-- What pg_dump must carry besides a stream's events: its numbering, counters,
-- dedupe ids, consumers, timers and budget.  _saved_state stores nothing.  Scanning it
-- calls save, and inserting into it calls restore, so the rows name streams and
-- roles instead of their OIDs, and a dump may leave any stream out.
--
-- Dedupe ids, held events and errors tell what events said, so a dump without
-- the data of the schema streams must not have them.  Ids, consumers and timers
-- therefore travel in a second such table, which lies in that schema.  Either
-- table takes any row, and they may be restored in any order or at once.
--
-- A row is a small JSON object, so that no stream needs more memory than another.
-- Any owner of a stream can write such rows, so nothing in them is trusted.  Each
-- has the member format, and one of these:
--
--   numbering   the fields of _numbering
--   ids         a run of dedupe ids, in hex
--   budget      stages and the latest soak; see save_budget
--   capture     see sr_saved_captures
--   consumer    an item of save_consumers
--   timer       an item of save_timers
--   dropped     the last number of a dropped stream
--
-- Format 1, of release 1.0.0, had one row for each stream, with its table of
-- consumers.  Format 2, of 1.1.0, had partitions in place of steps, and lacked
-- consumers' letters, capture's facts and scheduled events.
-- The number also stands for the form of the events' rows, and a follower checks
-- it too.  sql/dump_format.sql has a sample of each row.  Once a format has been
-- released, any change needs a new number, and restore goes on reading the old.

CREATE FUNCTION stream_ring_internal.dump_format() RETURNS integer
LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN 3;
COMMENT ON FUNCTION stream_ring_internal.dump_format IS 'internal: the format in which this release saves streams';

-- Servers of different releases pass this to each other as text, so its fields
-- keep their order.  counters is in the order of Counter, in src/format/state.h.
CREATE TYPE _numbering AS (
  last_seq bigint, counters bigint[], unused bigint[], forks bigint[], evictions bigint[], drops bigint[]);
COMMENT ON TYPE _numbering IS 'internal: what became of the numbers that no retained event has';

CREATE FUNCTION stream_ring_internal.save_numbering(relid oid, for_dump boolean) RETURNS _numbering
AS 'MODULE_PATHNAME', 'sr_save_numbering' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.save_numbering IS
  'internal: a stream''s numbering, as a dump''s snapshot sees it or as far as read goes';

CREATE FUNCTION stream_ring_internal.restore_numbering(relid oid, numbering _numbering) RETURNS void
AS 'MODULE_PATHNAME', 'sr_restore_numbering' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.restore_numbering IS 'internal: gives a new stream its saved numbering';

CREATE FUNCTION stream_ring_internal.save_ids(relid oid) RETURNS SETOF bytea
AS 'MODULE_PATHNAME', 'sr_save_ids' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.save_ids IS 'internal: a stream''s dedupe ids, oldest first, in runs';

CREATE FUNCTION stream_ring_internal.restore_ids(relid oid, ids bytea) RETURNS void
AS 'MODULE_PATHNAME', 'sr_restore_ids' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.restore_ids IS 'internal: gives a new stream a run of its saved dedupe ids';

CREATE FUNCTION stream_ring_internal.saved_row(member text, value jsonb) RETURNS text
LANGUAGE sql STABLE STRICT
RETURN jsonb_build_object('format', stream_ring_internal.dump_format(), member, value)::text;
COMMENT ON FUNCTION stream_ring_internal.saved_row IS 'internal: a row of saved state';

CREATE FUNCTION stream_ring_internal.save_content(relid oid) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT stream_ring_internal.saved_row('ids', to_jsonb(encode(ids, 'hex'))) FROM stream_ring_internal.save_ids(relid) ids
  UNION ALL
  SELECT stream_ring_internal.saved_row('consumer', item) FROM stream_ring_internal.save_consumers(relid) item
  UNION ALL
  SELECT stream_ring_internal.saved_row('timer', item) FROM stream_ring_internal.save_timers(relid) item
$$;
COMMENT ON FUNCTION stream_ring_internal.save_content IS 'internal: a stream''s dedupe ids, consumers and timers, as saved state';

CREATE FUNCTION stream_ring_internal.save_notes(relid oid) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 AS $$
  SELECT stream_ring_internal.saved_row('budget', budget) FROM stream_ring_internal.save_budget(relid) budget WHERE budget IS NOT NULL
  UNION ALL
  SELECT stream_ring_internal.saved_row('capture', item) FROM stream_ring_internal.save_captures(relid) item
$$;
COMMENT ON FUNCTION stream_ring_internal.save_notes IS 'internal: a stream''s budget and captures, as saved state';

CREATE FUNCTION stream_ring_internal.save_belongings(relid oid) RETURNS SETOF text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT * FROM stream_ring_internal.save_notes(relid) UNION ALL SELECT * FROM stream_ring_internal.save_content(relid)
$$;
COMMENT ON FUNCTION stream_ring_internal.save_belongings IS 'internal: a stream''s saved state, but for its numbering';

-- A dropped stream has no owner, so only a dump of the whole database has these.
CREATE FUNCTION stream_ring_internal.save_dropped() RETURNS TABLE (stream text, state text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF has_table_privilege('stream_ring._dropped_stream', 'SELECT') THEN
    RETURN QUERY SELECT d.stream COLLATE "default", stream_ring_internal.saved_row('dropped', to_jsonb(max(d.last_seq)))
                 FROM stream_ring._dropped_stream d GROUP BY d.stream ORDER BY d.stream;
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.save_dropped IS 'internal: the last numbers of dropped streams, as saved state';

-- pg_dump allows no view here.  Both tables list the streams in one order, so
-- that two sessions which restore them do not deadlock.
CREATE FUNCTION stream_ring_internal.streams_to_save() RETURNS TABLE (relid oid, stream text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT oid, relname::text COLLATE "default" FROM pg_class
  WHERE relkind = 'r' AND relam = (SELECT oid FROM pg_am WHERE amname = 'stream_ring') AND has_table_privilege(oid, 'SELECT')
  ORDER BY relname
$$;
COMMENT ON FUNCTION stream_ring_internal.streams_to_save IS 'internal: the streams that the caller may dump';

CREATE FUNCTION stream_ring_internal.save_contents() RETURNS TABLE (stream text, state text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT s.stream, state FROM stream_ring_internal.streams_to_save() s, stream_ring_internal.save_content(s.relid) state
$$;
COMMENT ON FUNCTION stream_ring_internal.save_contents IS 'internal: the rows of streams._saved_state';

CREATE FUNCTION stream_ring_internal.save() RETURNS TABLE (stream text, state text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
  SELECT s.stream, r.state
  FROM stream_ring_internal.streams_to_save() s,
       LATERAL (SELECT stream_ring_internal.saved_row('numbering', to_jsonb(stream_ring_internal.save_numbering(s.relid, true)))
                UNION ALL
                SELECT * FROM stream_ring_internal.save_notes(s.relid)) r (state)
  UNION ALL
  SELECT * FROM stream_ring_internal.save_dropped()
$$;
COMMENT ON FUNCTION stream_ring_internal.save IS 'internal: the rows of _saved_state';

CREATE FUNCTION stream_ring_internal.restore(stream text, state text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  saved CONSTANT jsonb := state;
  relid CONSTANT oid := (SELECT c.oid FROM pg_class c
                         WHERE c.relnamespace = 'streams'::regnamespace AND c.relname = stream::name);
BEGIN
  IF NOT EXISTS (SELECT FROM generate_series(1, stream_ring_internal.dump_format()) known WHERE to_jsonb(known) = saved->'format') THEN
    RAISE feature_not_supported USING
      MESSAGE = format('saved state of stream "%s" has format %s, and this release reads formats 1 to %s',
                       stream, coalesce(saved->'format', 'null'), stream_ring_internal.dump_format()),
      HINT = 'Restore it with the release of stream_ring that dumped it, or a later one.';
  END IF;
  IF saved ? 'dropped' AND has_table_privilege('stream_ring._dropped_stream', 'INSERT') THEN
    PERFORM stream_ring_internal.remember_dropped(stream, (saved->'dropped')::bigint);
  END IF;

  -- The dump may have left the stream out.
  IF relid IS NULL THEN
    RETURN;
  END IF;

  IF saved ? 'budget' THEN
    INSERT INTO stream_ring._budget_entry
    SELECT stream, e.stage, e.entry FROM jsonb_to_recordset(nullif(saved->'budget', 'null')) AS e (stage text, entry jsonb);
  END IF;
  IF saved ? 'capture' THEN
    PERFORM stream_ring_internal.restore_capture(relid, saved->'capture');
  END IF;
  IF saved ? 'consumer' AND saved->'format' = '2' THEN
    PERFORM stream_ring_internal.restore_consumer_2(relid, saved->'consumer');
  ELSIF saved ? 'consumer' THEN
    PERFORM stream_ring_internal.restore_consumer(relid, saved->'consumer');
  END IF;
  IF saved ? 'consumers' THEN
    PERFORM stream_ring_internal.restore_consumers_1(relid, saved->'consumers');
  END IF;
  IF saved ? 'timer' THEN
    PERFORM stream_ring_internal.restore_timer(stream, t.payload, t.due_at, t.key, t.id, t.headers, t.scheduled_at, t.scheduled_by)
    FROM jsonb_to_record(saved->'timer')
      AS t (payload text, due_at timestamptz, key text, id text, headers jsonb, scheduled_at timestamptz, scheduled_by text);
  END IF;
  IF saved ? 'ids' THEN
    PERFORM stream_ring_internal.restore_ids(relid, decode(saved->>'ids', 'hex'));
  END IF;
  -- This comes last, as it is not undone by an error.
  IF saved ? 'numbering' THEN
    PERFORM stream_ring_internal.restore_numbering(relid, jsonb_populate_record(NULL::stream_ring._numbering, saved->'numbering'));
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.restore IS 'internal: applies a row of _saved_state';

CREATE FUNCTION stream_ring_internal.saved_state_handler(internal) RETURNS table_am_handler
  AS 'MODULE_PATHNAME', 'sr_saved_state_handler' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.saved_state_handler IS 'internal: table access method of _saved_state';
CREATE ACCESS METHOD stream_ring_saved_state TYPE TABLE HANDLER stream_ring_internal.saved_state_handler;
COMMENT ON ACCESS METHOD stream_ring_saved_state IS 'internal: carries streams'' state through pg_dump';

CREATE TABLE _saved_state (stream text, state text) USING stream_ring_saved_state WITH (parallel_workers = 0);
COMMENT ON TABLE _saved_state IS 'internal: carries streams'' numbering through pg_dump';
SELECT pg_catalog.pg_extension_config_dump('_saved_state', '');

CREATE TABLE streams._saved_state (stream text, state text) USING stream_ring_saved_state WITH (parallel_workers = 0);
COMMENT ON TABLE streams._saved_state IS 'internal: carries streams'' dedupe ids and consumers through pg_dump';
SELECT pg_catalog.pg_extension_config_dump('streams._saved_state', '');
