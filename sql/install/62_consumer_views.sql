-- The views about consumers.

CREATE FUNCTION stream_ring_internal.consumer_status(relid oid)
RETURNS TABLE (
  consumer text, owner name, acked_seq bigint, on_gap text, last_ack_at timestamptz,
  partitions integer, max_attempts integer, dead_letter text,
  lag_events bigint, lag_bytes bigint, delivery_age interval, drain_rate double precision,
  time_to_loss interval, lost_events bigint)
AS 'MODULE_PATHNAME', 'sr_consumer_status' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION stream_ring_internal.consumer_status IS 'internal: rows of the views consumers and delivery_age';

CREATE VIEW consumers AS
SELECT s.stream, f.consumer, f.owner, f.acked_seq, f.on_gap, f.last_ack_at,
       f.partitions, f.max_attempts, f.dead_letter
FROM _stream s, stream_ring_internal.consumer_status(s.relid) f
WHERE f.consumer IS NOT NULL;
COMMENT ON VIEW consumers IS 'each consumer''s settings and position';

CREATE VIEW delivery_age AS
SELECT s.stream, f.consumer, f.lag_events, f.lag_bytes, f.delivery_age, f.drain_rate,
       f.time_to_loss, f.lost_events
FROM _stream s, stream_ring_internal.consumer_status(s.relid) f;
COMMENT ON VIEW delivery_age IS 'each consumer''s lag, loss and the age of its oldest unacknowledged event';

CREATE FUNCTION stream_ring_internal.partition_status(relid oid)
RETURNS TABLE (
  consumer text, partition integer, acked_seq bigint, leased_until timestamptz,
  attempts integer, last_error text, parked boolean)
AS 'MODULE_PATHNAME', 'sr_partition_status' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION stream_ring_internal.partition_status IS 'internal: rows of the view partitions';

CREATE VIEW partitions AS
SELECT s.stream, f.* FROM _stream s, stream_ring_internal.partition_status(s.relid) f;
COMMENT ON VIEW partitions IS 'the partitions of each shared consumer';

CREATE FUNCTION stream_ring_internal.stream_gaps(relid oid)
RETURNS TABLE (
  consumer text, first_seq bigint, last_seq bigint, events bigint, reason text,
  first_published_at timestamptz, last_published_at timestamptz, detected_at timestamptz)
AS 'MODULE_PATHNAME', 'sr_stream_gaps' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION stream_ring_internal.stream_gaps IS 'internal: rows of the view eviction_gaps';

CREATE VIEW eviction_gaps AS
SELECT s.stream, f.* FROM _stream s, stream_ring_internal.stream_gaps(s.relid) f;
COMMENT ON VIEW eviction_gaps IS 'the ranges of events that each consumer lost, and why';

GRANT SELECT ON consumers, delivery_age, partitions, eviction_gaps TO PUBLIC;
