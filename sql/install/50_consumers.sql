
-- Consumers.

DO $$
DECLARE
  f record;
  key text;
  keys CONSTANT text[] := ARRAY['text DEFAULT NULL', '"any"'];
BEGIN
  FOR f IN SELECT * FROM (VALUES ('', 'json'), ('_text', 'text'), ('_bytea', 'bytea')) AS forms (suffix, type)
  LOOP
    EXECUTE format($sql$
      CREATE FUNCTION stream_ring.consume%1$s(
        stream text,
        consumer text,
        max_events stream_ring.count_arg DEFAULT 1000,
        max_bytes stream_ring.bytes_arg DEFAULT 16777216,
        auto_ack boolean DEFAULT false,
        whole_transactions boolean DEFAULT false)
      RETURNS TABLE (seq bigint, published_at timestamptz, key text, payload %2$s, missed bigint,
                     headers jsonb, txn bigint, last_in_txn boolean)
      AS 'MODULE_PATHNAME', 'sr_consume' LANGUAGE C;
      COMMENT ON FUNCTION stream_ring.consume%1$s IS
        'events after a consumer''s position, with %2$s payloads; holds the consumer until the transaction ends';

      CREATE FUNCTION stream_ring.claim%1$s(
        stream text,
        consumer text,
        max_events stream_ring.count_arg DEFAULT 100,
        lease_seconds stream_ring.seconds_arg DEFAULT 30,
        lease bigint DEFAULT NULL,
        worker text DEFAULT NULL,
        max_per_key stream_ring.count_arg DEFAULT NULL)
      RETURNS TABLE (lease bigint, attempt integer,
                     seq bigint, published_at timestamptz, key text, payload %2$s, missed bigint,
                     headers jsonb, txn bigint, last_in_txn boolean)
      AS 'MODULE_PATHNAME', 'sr_claim' LANGUAGE C ROWS 100;
      COMMENT ON FUNCTION stream_ring.claim%1$s IS
        'lease the oldest events that wait for no other and return them, with %2$s payloads';

      CREATE FUNCTION stream_ring.leased%1$s(stream text, consumer text, lease bigint)
      RETURNS TABLE (lease bigint, attempt integer,
                     seq bigint, published_at timestamptz, key text, payload %2$s, missed bigint,
                     headers jsonb, txn bigint, last_in_txn boolean)
      AS 'MODULE_PATHNAME', 'sr_leased' LANGUAGE C ROWS 100;
      COMMENT ON FUNCTION stream_ring.leased%1$s IS 'the events that a lease has, with %2$s payloads';
    $sql$, f.suffix, f.type);

    FOREACH key IN ARRAY keys LOOP
      EXECUTE format($sql$
        CREATE FUNCTION stream_ring.held%1$s(stream text, consumer text, key %3$s)
        RETURNS TABLE (attempts integer, retry_at timestamptz, error text,
                       seq bigint, published_at timestamptz, key text, payload %2$s, missed bigint,
                       headers jsonb, txn bigint, last_in_txn boolean)
        AS 'MODULE_PATHNAME', 'sr_held' LANGUAGE C ROWS 100;
        COMMENT ON FUNCTION stream_ring.held%1$s(text, text, %4$s) IS 'the events in a consumer''s hold, with %2$s payloads';
      $sql$, f.suffix, f.type, key, split_part(key, ' ', 1));
    END LOOP;
  END LOOP;
END
$$;

CREATE FUNCTION create_consumer(
  stream text,
  consumer text,
  start_at text DEFAULT 'earliest',
  on_gap text DEFAULT 'error',
  if_not_exists boolean DEFAULT false,
  owner text DEFAULT NULL,
  partitions count_arg DEFAULT NULL,
  max_attempts count_arg DEFAULT NULL,
  dead_letter text DEFAULT NULL,
  paused boolean DEFAULT NULL,
  backoff_seconds seconds_arg DEFAULT NULL,
  max_backoff_seconds seconds_arg DEFAULT NULL,
  hold_bytes bytes_arg DEFAULT NULL,
  handler text DEFAULT NULL,
  handler_timeout_seconds seconds_arg DEFAULT NULL,
  headers argument DEFAULT NULL,
  tables argument DEFAULT NULL,
  ops text[] DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_create_consumer' LANGUAGE C;
COMMENT ON FUNCTION create_consumer IS 'create a named position in a stream; with partitions, one that workers share';

CREATE FUNCTION alter_consumer(
  stream text,
  consumer text,
  on_gap text DEFAULT NULL,
  owner text DEFAULT NULL,
  max_attempts count_arg DEFAULT NULL,
  dead_letter text DEFAULT NULL,
  partitions count_arg DEFAULT NULL,
  paused boolean DEFAULT NULL,
  backoff_seconds seconds_arg DEFAULT NULL,
  max_backoff_seconds seconds_arg DEFAULT NULL,
  hold_bytes bytes_arg DEFAULT NULL,
  handler text DEFAULT NULL,
  handler_timeout_seconds seconds_arg DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_alter_consumer' LANGUAGE C;
COMMENT ON FUNCTION alter_consumer IS 'change a consumer''s settings; an empty dead_letter or handler removes it';

CREATE FUNCTION drop_consumer(stream text, consumer text, if_exists boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'sr_drop_consumer' LANGUAGE C;
COMMENT ON FUNCTION drop_consumer IS 'drop a consumer';

CREATE FUNCTION seek(stream text, consumer text, after_seq bigint DEFAULT NULL,
                     since timestamptz DEFAULT NULL, start_at text DEFAULT NULL)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_seek' LANGUAGE C;
COMMENT ON FUNCTION seek IS 'move a consumer to a position, a time, earliest or latest; returns the old position';

CREATE FUNCTION skip_gap(stream text, consumer text)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_skip_gap' LANGUAGE C;
COMMENT ON FUNCTION skip_gap IS 'move a consumer past the gap that it has met, and no further; returns the events lost';

CREATE FUNCTION ack(stream text, consumer text, seq bigint)
RETURNS void AS 'MODULE_PATHNAME', 'sr_ack' LANGUAGE C;
COMMENT ON FUNCTION ack IS 'move a consumer''s position up to seq, with the calling transaction';

CREATE FUNCTION wait_for(stream text, consumer text, timeout_seconds seconds_arg DEFAULT 10)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_wait_for' LANGUAGE C;
COMMENT ON FUNCTION wait_for(text, text, seconds_arg) IS
  'sleep until a consumer has something to consume or claim; returns whether it has';
CREATE FUNCTION wait_for(stream text, consumer text, timeout_seconds seconds_arg, lease bigint)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_wait_for' LANGUAGE C;
COMMENT ON FUNCTION wait_for(text, text, seconds_arg, bigint) IS 'sleep until a claim could add to that lease; returns whether it could';
CREATE FUNCTION wait_for(stream text, consumers text[], timeout_seconds seconds_arg DEFAULT 10)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_wait_for_consumers' LANGUAGE C;
COMMENT ON FUNCTION wait_for(text, text[], seconds_arg) IS 'wait on several consumers of a stream; returns whether any has work';
CREATE FUNCTION wait_for(streams text[], consumers text[], timeout_seconds seconds_arg DEFAULT 10)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_wait_for_streams' LANGUAGE C;
COMMENT ON FUNCTION wait_for(text[], text[], seconds_arg) IS
  'wait on several consumers, each of the stream at its place; returns whether any has work';

-- A NULL seq is the last of no events, so the default must be something else.
CREATE FUNCTION ack_lease(stream text, consumer text, lease bigint, seq bigint DEFAULT 9223372036854775807)
RETURNS void AS 'MODULE_PATHNAME', 'sr_ack_lease' LANGUAGE C;
COMMENT ON FUNCTION ack_lease IS 'end a lease, acknowledging its events up to seq (by default, all of them)';

CREATE FUNCTION nack(stream text, consumer text, lease bigint,
                     retry_seconds seconds_arg DEFAULT NULL, error text DEFAULT NULL, seq bigint DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_nack' LANGUAGE C;
COMMENT ON FUNCTION nack IS 'end a lease as failed; with seq, only that event failed and those before it are acknowledged';

CREATE FUNCTION release(stream text, consumer text, lease bigint)
RETURNS void AS 'MODULE_PATHNAME', 'sr_release' LANGUAGE C;
COMMENT ON FUNCTION release IS 'hand a lease back without using an attempt';

CREATE FUNCTION extend_lease(stream text, consumer text, lease bigint, lease_seconds seconds_arg DEFAULT 30)
RETURNS void AS 'MODULE_PATHNAME', 'sr_extend_lease' LANGUAGE C;
COMMENT ON FUNCTION extend_lease IS 'make a lease last lease_seconds from now';

CREATE FUNCTION ack_events(stream text, consumer text, lease bigint, seqs bigint[])
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_ack_events' LANGUAGE C;
COMMENT ON FUNCTION ack_events IS 'acknowledge some of a lease''s events, and leave it open; returns how many were not done already';

CREATE FUNCTION nack_event(stream text, consumer text, lease bigint, seq bigint,
                           error text DEFAULT NULL, retry_seconds seconds_arg DEFAULT NULL, final boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'sr_nack_event' LANGUAGE C;
COMMENT ON FUNCTION nack_event IS 'fail one of a lease''s events, and leave it open; with final, the event is out of attempts';

CREATE FUNCTION snooze_event(stream text, consumer text, lease bigint, seq bigint, seconds seconds_arg)
RETURNS void AS 'MODULE_PATHNAME', 'sr_snooze_event' LANGUAGE C;
COMMENT ON FUNCTION snooze_event IS 'put one of a lease''s events off, using no attempt, and leave the lease open';

CREATE FUNCTION retry_now(stream text, consumer text, key text DEFAULT NULL)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_retry_now' LANGUAGE C;
COMMENT ON FUNCTION retry_now(text, text, text) IS
  'end the delay of a failed or parked key (by default, of all); returns how many keys';
CREATE FUNCTION retry_now(stream text, consumer text, key "any")
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_retry_now' LANGUAGE C;
COMMENT ON FUNCTION retry_now(text, text, "any") IS 'end the delay of a failed or parked key; returns how many keys';

CREATE FUNCTION skip_event(stream text, consumer text, seq bigint)
RETURNS void AS 'MODULE_PATHNAME', 'sr_skip_event' LANGUAGE C;
COMMENT ON FUNCTION skip_event IS 'acknowledge one event that is held, or is next in line, without doing it';

CREATE FUNCTION snooze_key(stream text, consumer text, key text, seconds seconds_arg)
RETURNS void AS 'MODULE_PATHNAME', 'sr_snooze_key' LANGUAGE C;
COMMENT ON FUNCTION snooze_key(text, text, text, seconds_arg) IS 'hand out no event of a key for that long';
CREATE FUNCTION snooze_key(stream text, consumer text, key "any", seconds seconds_arg)
RETURNS void AS 'MODULE_PATHNAME', 'sr_snooze_key' LANGUAGE C;
COMMENT ON FUNCTION snooze_key(text, text, "any", seconds_arg) IS 'hand out no event of a key for that long';

CREATE FUNCTION skip_key(stream text, consumer text, key text)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_skip_key' LANGUAGE C;
COMMENT ON FUNCTION skip_key(text, text, text) IS 'give up a key''s events, to the dead letters if there are any; returns how many';
CREATE FUNCTION skip_key(stream text, consumer text, key "any")
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_skip_key' LANGUAGE C;
COMMENT ON FUNCTION skip_key(text, text, "any") IS 'give up a key''s events, to the dead letters if there are any; returns how many';

CREATE FUNCTION redrive(stream text, consumer text, max_events count_arg DEFAULT NULL, key anycompatible DEFAULT NULL::text)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_redrive' LANGUAGE C;
COMMENT ON FUNCTION redrive IS 'give a consumer its dead letters back, or those of one key; returns how many';
