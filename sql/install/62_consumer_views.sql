-- The views about consumers.

CREATE FUNCTION stream_ring_internal.consumer_status(relid oid)
RETURNS TABLE (
  consumer text, owner name, acked_seq bigint, on_gap text, last_ack_at timestamptz,
  partitions integer, max_attempts integer, dead_letter text,
  lag_events bigint, lag_bytes bigint, delivery_age interval, drain_rate double precision,
  time_to_loss interval, lost_events bigint,
  paused boolean, backoff_seconds double precision, max_backoff_seconds double precision, hold_bytes bigint,
  handler text, handler_timeout_seconds double precision, holds_publishers boolean, filter text,
  state text, unattended_since timestamptz, worker_pid integer, working_since timestamptz,
  -- See ConsumerState in consumer_state.h.
  transaction_pid integer, transaction_since timestamptz, oldest_lease bigint, leased_since timestamptz,
  silent_lease bigint, silent_since timestamptz, extended_at timestamptz,
  -- See Waits in consumer_keys.h.  Keys are null unless the caller may read the stream.
  ready_age interval, held_age interval, awake_events bigint, awake_age interval, awake_key text,
  failing_keys bigint, failing_key text, failing_since timestamptz, failing_events bigint, parked_keys bigint, parked_key text,
  lost_keys bigint, lost_key text, overflow_since timestamptz, overflow_key text,
  blocked_seq bigint, blocked_op text, blocked_since timestamptz, blocked_by text, blocked_key text, snoozed_key text,
  last_error text, held_events bigint, held_bytes bigint, dead_letters bigint, gap_seq bigint,
  share_needed double precision, leased_events bigint, step_bytes bigint)
AS 'MODULE_PATHNAME', 'sr_consumer_status' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION stream_ring_internal.consumer_status IS 'internal: rows of the views consumers and delivery_age';

-- How long a consumer may rest before it is absent, and a gap stays news.
CREATE FUNCTION stream_ring_internal.alert_patience() RETURNS interval
LANGUAGE sql STABLE PARALLEL SAFE
RETURN current_setting('stream_ring.sample_seconds')::interval * current_setting('stream_ring.recovery_periods')::integer;
COMMENT ON FUNCTION stream_ring_internal.alert_patience IS 'internal: the length of recovery_periods sampling periods';

CREATE VIEW consumers AS
SELECT s.stream, f.consumer, f.owner, f.acked_seq, f.on_gap, f.last_ack_at,
       f.partitions, f.max_attempts, f.dead_letter,
       CASE WHEN f.unattended_since < pg_catalog.clock_timestamp() - stream_ring_internal.alert_patience() THEN 'absent'
            ELSE f.state END AS state,
       f.worker_pid, f.working_since, f.last_error, f.held_events, f.dead_letters,
       f.paused, f.backoff_seconds, f.max_backoff_seconds, f.hold_bytes, f.handler, f.handler_timeout_seconds,
       f.holds_publishers, f.filter::jsonb AS filter
FROM _stream s, stream_ring_internal.consumer_status(s.relid) f
WHERE f.consumer IS NOT NULL;
COMMENT ON VIEW consumers IS 'each consumer''s settings and position, and what it is doing';

CREATE VIEW delivery_age AS
SELECT s.stream, f.consumer, f.lag_events, f.lag_bytes, f.delivery_age, f.drain_rate,
       f.time_to_loss, f.lost_events, f.ready_age, f.held_age
FROM _stream s, stream_ring_internal.consumer_status(s.relid) f;
COMMENT ON VIEW delivery_age IS 'each consumer''s lag, loss and the age of its oldest unacknowledged event';

CREATE FUNCTION stream_ring_internal.lease_status(relid oid)
RETURNS TABLE (
  consumer text, lease bigint, worker text, worker_pid integer, events bigint, age interval,
  leased_at timestamptz, leased_until timestamptz, extended_at timestamptz, in_transaction boolean,
  oldest_seq bigint, oldest_key text)
AS 'MODULE_PATHNAME', 'sr_lease_status' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION stream_ring_internal.lease_status IS 'internal: rows of the view leases';

CREATE VIEW leases AS
SELECT s.stream, f.* FROM _stream s, stream_ring_internal.lease_status(s.relid) f;
COMMENT ON VIEW leases IS 'the leases of each shared consumer, each with the event that it has had for longest';

CREATE FUNCTION stream_ring_internal.held_keys(relid oid)
RETURNS TABLE (
  consumer text, key text, events bigint, seq bigint, published_at timestamptz,
  attempts integer, retry_at timestamptz, parked boolean, last_error text, snoozed boolean)
AS 'MODULE_PATHNAME', 'sr_held_keys' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION stream_ring_internal.held_keys IS 'internal: rows of the view held_keys';

CREATE VIEW held_keys AS
SELECT s.stream, f.* FROM _stream s, stream_ring_internal.held_keys(s.relid) f;
COMMENT ON VIEW held_keys IS 'the keys that wait in a shared consumer''s hold, each with its first event';

CREATE FUNCTION stream_ring_internal.stream_gaps(relid oid)
RETURNS TABLE (
  consumer text, first_seq bigint, last_seq bigint, events bigint, reason text,
  first_published_at timestamptz, last_published_at timestamptz, detected_at timestamptz)
AS 'MODULE_PATHNAME', 'sr_stream_gaps' LANGUAGE C STRICT ROWS 2;
COMMENT ON FUNCTION stream_ring_internal.stream_gaps IS 'internal: rows of the view eviction_gaps';

CREATE VIEW eviction_gaps AS
SELECT s.stream, f.* FROM _stream s, stream_ring_internal.stream_gaps(s.relid) f;
COMMENT ON VIEW eviction_gaps IS 'the ranges of events that each consumer lost, and why';
