
-- Reading by position, and waiting.

DO $$
DECLARE
  f record;
BEGIN
  FOR f IN SELECT * FROM (VALUES ('', 'json'), ('_text', 'text'), ('_bytea', 'bytea')) AS forms (suffix, type)
  LOOP
    EXECUTE format($sql$
      CREATE FUNCTION stream_ring.read%1$s(
        stream text,
        after_seq bigint DEFAULT NULL,
        max_events stream_ring.count_arg DEFAULT 1000,
        max_bytes stream_ring.bytes_arg DEFAULT 16777216,
        on_gap text DEFAULT 'error',
        since timestamptz DEFAULT NULL,
        wait_seconds stream_ring.seconds_arg DEFAULT 0,
        whole_transactions boolean DEFAULT false,
        keys stream_ring.argument DEFAULT NULL,
        headers stream_ring.argument DEFAULT NULL)
      RETURNS TABLE (seq bigint, published_at timestamptz, key text, payload %2$s, missed bigint,
                     headers jsonb, txn bigint, last_in_txn boolean)
      AS 'MODULE_PATHNAME', 'sr_read' LANGUAGE C;
      COMMENT ON FUNCTION stream_ring.read%1$s IS 'events after a position or since a time, with %2$s payloads';

      CREATE FUNCTION stream_ring.pending%1$s(stream text)
      RETURNS TABLE (seq bigint, published_at timestamptz, key text, payload %2$s, missed bigint,
                     headers jsonb, txn bigint, last_in_txn boolean)
      AS 'MODULE_PATHNAME', 'sr_pending' LANGUAGE C ROWS 10;
      COMMENT ON FUNCTION stream_ring.pending%1$s IS 'what this transaction has published so far, with %2$s payloads';
    $sql$, f.suffix, f.type);
  END LOOP;
END
$$;

CREATE FUNCTION read_batch(
  stream text,
  after_seq bigint DEFAULT NULL,
  max_events stream_ring.count_arg DEFAULT 1000,
  max_bytes stream_ring.bytes_arg DEFAULT 16777216,
  on_gap text DEFAULT 'error',
  since timestamptz DEFAULT NULL,
  wait_seconds stream_ring.seconds_arg DEFAULT 0,
  whole_transactions boolean DEFAULT false,
  keys argument DEFAULT NULL,
  headers argument DEFAULT NULL,
  OUT last_seq bigint, OUT events integer, OUT missed bigint, OUT payloads json)
AS 'MODULE_PATHNAME', 'sr_read_batch' LANGUAGE C;
COMMENT ON FUNCTION read_batch IS 'like read, as one row with the payloads in a JSON array';

CREATE FUNCTION last_seq(stream text)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_last_seq' LANGUAGE C;
COMMENT ON FUNCTION last_seq IS 'the position of "now": reading after it gives only later events';

CREATE FUNCTION snapshot_seq(stream text)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_snapshot_seq' LANGUAGE C;
COMMENT ON FUNCTION snapshot_seq IS 'the position that matches the snapshot: it has the changes of the events up to there, and of no others';

CREATE FUNCTION read_position(stream text)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_read_position' LANGUAGE C;
COMMENT ON FUNCTION read_position IS 'how far this connection''s latest read or filtered wait got without finding a wanted event';

CREATE FUNCTION wait(stream text, after_seq bigint DEFAULT NULL, timeout_seconds stream_ring.seconds_arg DEFAULT 10,
                     keys argument DEFAULT NULL, headers argument DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_wait' LANGUAGE C;
COMMENT ON FUNCTION wait IS 'sleep until there is an event after a position; returns whether there is';

CREATE FUNCTION wait_ready(streams text[], after_seqs bigint[], timeout_seconds stream_ring.seconds_arg DEFAULT 10,
                           keys argument DEFAULT NULL, headers argument DEFAULT NULL)
RETURNS text[] AS 'MODULE_PATHNAME', 'sr_wait_ready' LANGUAGE C;
COMMENT ON FUNCTION wait_ready IS 'wait on several streams; returns those that have something to read';

CREATE FUNCTION wait_any(streams text[], after_seqs bigint[], timeout_seconds stream_ring.seconds_arg DEFAULT 10,
                         keys argument DEFAULT NULL, headers argument DEFAULT NULL)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_wait_any' LANGUAGE C;
COMMENT ON FUNCTION wait_any IS 'wait on several streams; returns whether any has something to read';
