
-- The views.  Each calls a function once per stream, so that a condition on
-- the stream's name spares the others.  The functions return no row for a
-- stream that the caller has no rights on.

CREATE VIEW _stream AS
SELECT c.oid AS relid, c.relname::text COLLATE "default" AS stream, c.relowner
FROM pg_catalog.pg_class c
WHERE c.relkind = 'r' AND c.relam = (SELECT a.oid FROM pg_catalog.pg_am a WHERE a.amname = 'stream_ring');
COMMENT ON VIEW _stream IS 'internal: the relations that are streams';

CREATE FUNCTION _stream_status(relid oid)
RETURNS TABLE (
  retention_seconds double precision, max_bytes bigint, max_events bigint, on_full text,
  payload_type text, durable boolean, max_delivery_seconds double precision, dedupe_ids bigint,
  declared text[],
  published_events bigint, published_bytes bigint, published_batches bigint,
  evicted_by_age bigint, evicted_by_size bigint, trimmed_events bigint,
  dropped_events bigint, rejected_events bigint, duplicate_events bigint)
AS 'MODULE_PATHNAME', 'sr_stream_status' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION _stream_status IS 'internal: a row of the view streams';

CREATE VIEW streams AS
SELECT s.stream, pg_catalog.pg_get_userbyid(s.relowner) AS owner, f.*
FROM _stream s, _stream_status(s.relid) f;
COMMENT ON VIEW streams IS 'each stream''s settings and counters';

CREATE FUNCTION _stream_depth(relid oid)
RETURNS TABLE (
  first_seq bigint, last_seq bigint, events bigint, bytes bigint, resident_bytes bigint,
  fill_ratio double precision, oldest_age interval, backlog_events bigint, backlog_bytes bigint,
  publish_rate double precision, peak_bytes_per_second bigint, peak_events_per_second bigint,
  effective_retention interval, binding_bound text, blocking_pid integer)
AS 'MODULE_PATHNAME', 'sr_stream_depth' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION _stream_depth IS 'internal: a row of the view depth';

CREATE VIEW depth AS
SELECT s.stream, f.* FROM _stream s, _stream_depth(s.relid) f;
COMMENT ON VIEW depth IS 'what each stream holds, and the backlog of its slowest consumer';

CREATE FUNCTION _stream_internals(relid oid)
RETURNS TABLE (
  active_seconds bigint, measured_events bigint, measured_batches bigint, measured_bytes bigint,
  peak_bytes_per_second bigint, peak_events_per_second bigint,
  reserved_bytes bigint, journal_bytes bigint, journal_limit_bytes bigint,
  dedupe_bytes bigint, dedupe_in_use bigint, gap_entries integer, history_entries integer,
  not_recovering_since timestamptz, backlog_baseline bigint)
AS 'MODULE_PATHNAME', 'sr_stream_internals' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION _stream_internals IS 'internal: the measurements behind advise, audit and alerts';

CREATE FUNCTION _consumer_status(relid oid)
RETURNS TABLE (
  consumer text, owner name, acked_seq bigint, on_gap text, last_ack_at timestamptz,
  partitions integer, max_attempts integer, dead_letter text,
  lag_events bigint, lag_bytes bigint, delivery_age interval, drain_rate double precision,
  time_to_loss interval, lost_events bigint)
AS 'MODULE_PATHNAME', 'sr_consumer_status' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION _consumer_status IS 'internal: rows of the views consumers and delivery_age';

CREATE VIEW consumers AS
SELECT s.stream, f.consumer, f.owner, f.acked_seq, f.on_gap, f.last_ack_at,
       f.partitions, f.max_attempts, f.dead_letter
FROM _stream s, _consumer_status(s.relid) f
WHERE f.consumer IS NOT NULL;
COMMENT ON VIEW consumers IS 'each consumer''s settings and position';

CREATE VIEW delivery_age AS
SELECT s.stream, f.consumer, f.lag_events, f.lag_bytes, f.delivery_age, f.drain_rate,
       f.time_to_loss, f.lost_events
FROM _stream s, _consumer_status(s.relid) f;
COMMENT ON VIEW delivery_age IS 'each consumer''s lag, loss and the age of its oldest unacknowledged event';

CREATE FUNCTION _partition_status(relid oid)
RETURNS TABLE (
  consumer text, partition integer, acked_seq bigint, leased_until timestamptz,
  attempts integer, last_error text, parked boolean)
AS 'MODULE_PATHNAME', 'sr_partition_status' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION _partition_status IS 'internal: rows of the view partitions';

CREATE VIEW partitions AS
SELECT s.stream, f.* FROM _stream s, _partition_status(s.relid) f;
COMMENT ON VIEW partitions IS 'the partitions of each shared consumer';

CREATE FUNCTION _stream_gaps(relid oid)
RETURNS TABLE (
  consumer text, first_seq bigint, last_seq bigint, events bigint, reason text,
  first_published_at timestamptz, last_published_at timestamptz, detected_at timestamptz)
AS 'MODULE_PATHNAME', 'sr_stream_gaps' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION _stream_gaps IS 'internal: rows of the view eviction_gaps';

CREATE VIEW eviction_gaps AS
SELECT s.stream, f.* FROM _stream s, _stream_gaps(s.relid) f;
COMMENT ON VIEW eviction_gaps IS 'the ranges of events that each consumer lost, and why';

CREATE FUNCTION _stream_history(relid oid)
RETURNS TABLE (
  period_start timestamptz, min_backlog bigint, max_backlog bigint, published bigint, drained bigint)
AS 'MODULE_PATHNAME', 'sr_stream_history' LANGUAGE C STRICT ROWS 10;
COMMENT ON FUNCTION _stream_history IS 'internal: rows of the view depth_history';

CREATE VIEW depth_history AS
SELECT s.stream, f.* FROM _stream s, _stream_history(s.relid) f;
COMMENT ON VIEW depth_history IS 'each stream''s backlog and traffic over its last 60 sampling periods';

CREATE FUNCTION _memory(OUT pool_bytes bigint, OUT reserved_bytes bigint, OUT used_bytes bigint,
                        OUT open_streams integer)
AS 'MODULE_PATHNAME', 'sr_memory' LANGUAGE C;
COMMENT ON FUNCTION _memory IS 'internal: the row of the view memory';

CREATE VIEW memory AS SELECT * FROM _memory();
COMMENT ON VIEW memory IS 'the shared-memory pool of the whole server';

CREATE FUNCTION _batch_bytes(event_bytes bigint, batch_events bigint)
RETURNS double precision AS 'MODULE_PATHNAME', 'sr_batch_bytes' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
COMMENT ON FUNCTION _batch_bytes IS 'internal: what one transaction''s events take in a ring, with all framing';

GRANT SELECT ON _stream, streams, depth, consumers, delivery_age, partitions, eviction_gaps,
  depth_history, memory TO PUBLIC;
