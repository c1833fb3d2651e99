
-- The views.  Each calls a function once per stream, so that a condition on
-- the stream's name spares the others.  The functions return no row for a
-- stream that the caller has no rights on.

CREATE VIEW _stream AS
SELECT c.oid AS relid, c.relname::text COLLATE "default" AS stream, c.relowner
FROM pg_catalog.pg_class c
WHERE c.relkind = 'r' AND c.relam = (SELECT a.oid FROM pg_catalog.pg_am a WHERE a.amname = 'stream_ring');
COMMENT ON VIEW _stream IS 'internal: the relations that are streams';

CREATE FUNCTION stream_ring_internal.stream_status(relid oid)
RETURNS TABLE (
  retention_seconds double precision, max_bytes bigint, max_events bigint, on_full text,
  payload_type text, durable boolean, max_delivery_seconds double precision, dedupe_ids bigint,
  declared text[],
  published_events bigint, published_bytes bigint, published_batches bigint,
  evicted_by_age bigint, evicted_by_size bigint, trimmed_events bigint,
  dropped_events bigint, rejected_events bigint, duplicate_events bigint,
  compression text, stored_bytes bigint, compression_ratio double precision, max_scheduled_bytes bigint, two_phase boolean)
AS 'MODULE_PATHNAME', 'sr_stream_status' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION stream_ring_internal.stream_status IS 'internal: a row of the view streams';

CREATE VIEW streams AS
SELECT s.stream, pg_catalog.pg_get_userbyid(s.relowner) AS owner, f.*
FROM _stream s, stream_ring_internal.stream_status(s.relid) f;
COMMENT ON VIEW streams IS 'each stream''s settings and counters';

CREATE FUNCTION stream_ring_internal.stream_depth(relid oid)
RETURNS TABLE (
  first_seq bigint, last_seq bigint, events bigint, bytes bigint, resident_bytes bigint,
  fill_ratio double precision, oldest_age interval, backlog_events bigint, backlog_bytes bigint,
  publish_rate double precision, peak_bytes_per_second bigint, peak_events_per_second bigint,
  effective_retention interval, binding_bound text, blocking_pid integer, raw_bytes bigint, blocking_xid xid)
AS 'MODULE_PATHNAME', 'sr_stream_depth' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION stream_ring_internal.stream_depth IS 'internal: a row of the view depth';

CREATE VIEW depth AS
SELECT s.stream, f.*,
       CASE WHEN f.blocking_xid IS NOT NULL AND f.blocking_pid IS NULL
         THEN (SELECT p.gid FROM pg_catalog.pg_prepared_xacts p WHERE p.transaction = f.blocking_xid) END AS blocking_gid
FROM _stream s, stream_ring_internal.stream_depth(s.relid) f;
COMMENT ON VIEW depth IS 'what each stream holds, and the backlog of its slowest consumer';

CREATE FUNCTION stream_ring_internal.stream_internals(relid oid)
RETURNS TABLE (
  active_seconds bigint, measured_events bigint, measured_batches bigint, measured_bytes bigint,
  peak_bytes_per_second bigint, peak_events_per_second bigint,
  reserved_bytes bigint, journal_bytes bigint, journal_limit_bytes bigint,
  dedupe_bytes bigint, dedupe_in_use bigint, gap_entries integer, history_entries integer,
  not_recovering_since timestamptz, backlog_baseline bigint)
AS 'MODULE_PATHNAME', 'sr_stream_internals' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION stream_ring_internal.stream_internals IS 'internal: the measurements behind advise, audit and alerts';

CREATE FUNCTION stream_ring_internal.stream_history(relid oid)
RETURNS TABLE (
  period_start timestamptz, min_backlog bigint, max_backlog bigint, published bigint, drained bigint)
AS 'MODULE_PATHNAME', 'sr_stream_history' LANGUAGE C STRICT ROWS 10;
COMMENT ON FUNCTION stream_ring_internal.stream_history IS 'internal: rows of the view depth_history';

CREATE VIEW depth_history AS
SELECT s.stream, f.* FROM _stream s, stream_ring_internal.stream_history(s.relid) f;
COMMENT ON VIEW depth_history IS 'each stream''s backlog and traffic over its last 60 sampling periods';

CREATE FUNCTION stream_ring_internal.memory(OUT pool_bytes bigint, OUT reserved_bytes bigint, OUT used_bytes bigint,
                        OUT open_streams integer)
AS 'MODULE_PATHNAME', 'sr_memory' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.memory IS 'internal: the row of the view memory';

CREATE VIEW memory AS SELECT * FROM stream_ring_internal.memory();
COMMENT ON VIEW memory IS 'the shared-memory pool of the whole server';

CREATE FUNCTION stream_ring_internal.batch_bytes(event_bytes bigint, batch_events bigint, compression_ratio double precision DEFAULT 1)
RETURNS double precision AS 'MODULE_PATHNAME', 'sr_batch_bytes' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION stream_ring_internal.batch_bytes IS 'internal: what one transaction''s events take in a ring, with all framing';
