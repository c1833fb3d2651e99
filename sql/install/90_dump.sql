
-- What pg_dump must carry besides a stream's events: its numbering, counters,
-- consumers and budget.  _saved_state stores nothing.  Scanning it calls stream_ring_internal.save,
-- and inserting into it calls stream_ring_internal.restore, so the rows name streams and roles
-- instead of their OIDs, and a dump may leave any stream out.

CREATE FUNCTION stream_ring_internal.save_numbering(relid oid, OUT last_seq bigint, OUT counters bigint[],
  OUT unused bigint[], OUT forks bigint[], OUT evictions bigint[], OUT drops bigint[])
AS 'MODULE_PATHNAME', 'sr_save_numbering' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.save_numbering IS 'internal: a stream''s numbering, for pg_dump';

CREATE FUNCTION stream_ring_internal.save() RETURNS TABLE (stream text, state text)
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 AS $$
  SELECT c.relname::text, jsonb_build_object(
    'format', 1,
    'budget', stream_ring_internal.save_budget(c.oid),
    'numbering', to_jsonb(stream_ring_internal.save_numbering(c.oid)),
    'captures', (SELECT jsonb_agg(i) FROM stream_ring_internal.save_captures(c.oid) i),
    'consumer_items', (SELECT jsonb_agg(i) FROM stream_ring_internal.save_consumers(c.oid) i))::text
  FROM pg_class c
  WHERE c.relkind = 'r' AND c.relam = (SELECT a.oid FROM pg_am a WHERE a.amname = 'stream_ring')
    AND has_table_privilege(c.oid, 'SELECT')
  ORDER BY c.relname
$$;
COMMENT ON FUNCTION stream_ring_internal.save IS 'internal: the rows of _saved_state';

CREATE FUNCTION stream_ring_internal.restore_stream(relid oid, last_seq bigint, counters bigint[],
  unused bigint[], forks bigint[], evictions bigint[], drops bigint[])
RETURNS void AS 'MODULE_PATHNAME', 'sr_restore_stream' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.restore_stream IS 'internal: gives a new stream its saved numbering';

CREATE FUNCTION stream_ring_internal.check_format(stream text, format jsonb) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF format IS DISTINCT FROM '1' THEN
    RAISE feature_not_supported USING
      MESSAGE = format('saved state of stream "%s" has format %s, and this release reads format 1',
                       stream, coalesce(format, 'null')),
      HINT = 'Restore it with the release of stream_ring that dumped it, or a later one.';
  END IF;
END $$;
COMMENT ON FUNCTION stream_ring_internal.check_format IS 'internal: refuses saved state that this release would misread';

CREATE FUNCTION stream_ring_internal.restore(stream text, state text) RETURNS SETOF void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT stream_ring_internal.check_format(stream, state::jsonb->'format');

  INSERT INTO stream_ring._budget_entry
  SELECT restore.stream, e.stage, e.entry
  FROM jsonb_to_recordset(nullif(state::jsonb->'budget', 'null')) AS e (stage text, entry jsonb)
  WHERE EXISTS (SELECT FROM stream_ring._stream s WHERE s.stream = restore.stream);

  SELECT stream_ring_internal.restore_stream(c.oid, n.last_seq, n.counters, n.unused, n.forks, n.evictions, n.drops),
         stream_ring_internal.restore_consumers_1(c.oid, state::jsonb->'consumers'),
         (SELECT count(stream_ring_internal.restore_consumer(c.oid, i))
          FROM jsonb_array_elements(nullif(state::jsonb->'consumer_items', 'null')) i),
         (SELECT count(stream_ring_internal.restore_capture(c.oid, i))
          FROM jsonb_array_elements(nullif(state::jsonb->'captures', 'null')) i)
  FROM pg_class c,
       jsonb_to_record(state::jsonb->'numbering') AS n (last_seq bigint, counters bigint[],
         unused bigint[], forks bigint[], evictions bigint[], drops bigint[])
  WHERE c.relkind = 'r' AND c.relam = (SELECT a.oid FROM pg_am a WHERE a.amname = 'stream_ring') AND c.relname = stream
$$;
COMMENT ON FUNCTION stream_ring_internal.restore IS 'internal: applies a row of _saved_state';

CREATE FUNCTION stream_ring_internal.saved_state_handler(internal) RETURNS table_am_handler
  AS 'MODULE_PATHNAME', 'sr_saved_state_handler' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.saved_state_handler IS 'internal: table access method of _saved_state';
CREATE ACCESS METHOD stream_ring_saved_state TYPE TABLE HANDLER stream_ring_internal.saved_state_handler;
COMMENT ON ACCESS METHOD stream_ring_saved_state IS 'internal: carries streams'' state through pg_dump';

CREATE TABLE _saved_state (stream text, state text) USING stream_ring_saved_state WITH (parallel_workers = 0);
COMMENT ON TABLE _saved_state IS 'internal: carries streams'' numbering and consumers through pg_dump';
GRANT SELECT, INSERT ON _saved_state TO PUBLIC;
SELECT pg_catalog.pg_extension_config_dump('_saved_state', '');
