
-- The tables and row types of 1.1.0.  Their triggers and access method need these
-- functions now; they get their bodies with all the others, after the last step.

CREATE FUNCTION stream_ring_internal.skip_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION stream_ring_internal.check_budget_entry() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION stream_ring_internal.file_budget_entry() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN END';
CREATE FUNCTION stream_ring_internal.saved_state_handler(internal) RETURNS table_am_handler
  AS 'MODULE_PATHNAME', 'sr_saved_state_handler' LANGUAGE C;

CREATE TABLE _consumer (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  run bigint NOT NULL,
  partitions integer NOT NULL,
  acked_seq bigint NOT NULL,
  lost_events bigint NOT NULL,
  counted_through bigint NOT NULL,
  created_at timestamptz NOT NULL,
  unread_since timestamptz NOT NULL,
  last_ack_at timestamptz NOT NULL,
  drain_rate double precision NOT NULL,
  buried_events bigint NOT NULL,
  redriven_events bigint NOT NULL,
  redriven_seq bigint NOT NULL,
  earlier_layouts bigint[]
) USING heap;
CREATE INDEX _consumer_index ON _consumer (stream, consumer);

CREATE TABLE _partition (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  part integer NOT NULL,
  acked_seq bigint NOT NULL,
  floor_seq bigint NOT NULL,
  passed_events bigint NOT NULL,
  last_ack_at timestamptz NOT NULL,
  drain_rate double precision NOT NULL,
  lease bigint NOT NULL,
  lease_attempt integer NOT NULL,
  leased_by integer NOT NULL,
  leased_at timestamptz NOT NULL,
  leased_until timestamptz NOT NULL,
  lease_through bigint NOT NULL,
  lease_events bigint NOT NULL,
  lease_line bigint NOT NULL,
  lease_barrier boolean NOT NULL,
  lease_seqs bytea,
  barrier_leases bigint NOT NULL,
  buried_events bigint NOT NULL,
  counted_seq bigint NOT NULL,
  counted_events bigint NOT NULL,
  lost_events bigint NOT NULL,
  lost_through bigint NOT NULL,
  unreported_events bigint NOT NULL,
  unreported_after bigint NOT NULL,
  retry_seq bigint NOT NULL,
  retry_through bigint NOT NULL,
  attempts integer NOT NULL,
  retry_at timestamptz NOT NULL,
  letter_bytes bigint NOT NULL,
  error text,
  waiting_seq bigint NOT NULL,
  waiting_bytes bigint NOT NULL,
  failed_at timestamptz NOT NULL,
  failed_attempts integer NOT NULL,
  failed_error text,
  held_events bigint NOT NULL,
  held_bytes bigint NOT NULL,
  held_keys bigint NOT NULL,
  parked_keys bigint NOT NULL,
  parked_attempts integer NOT NULL,
  held_due_at timestamptz NOT NULL,
  held_since timestamptz NOT NULL,
  held_first_seq bigint NOT NULL
) USING heap WITH (fillfactor = 50);
CREATE INDEX _partition_index ON _partition (stream, consumer, part);

CREATE TABLE _gap (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  first_seq bigint NOT NULL,
  last_seq bigint NOT NULL,
  events bigint NOT NULL,
  reason bigint NOT NULL,
  first_published_at timestamptz NOT NULL,
  last_published_at timestamptz NOT NULL,
  detected_at timestamptz NOT NULL
) USING heap;
CREATE INDEX _gap_index ON _gap (stream, consumer, last_seq);

CREATE TABLE _held (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  part integer NOT NULL,
  shelf bigint NOT NULL,
  line bigint NOT NULL,
  seq bigint NOT NULL,
  place integer NOT NULL,
  attempts integer NOT NULL,
  retry_at timestamptz NOT NULL,
  letter_bytes bigint NOT NULL,
  error text,
  diverted_by bigint NOT NULL,
  redriven boolean NOT NULL,
  bytes bigint NOT NULL,
  published_at timestamptz NOT NULL,
  txn bigint NOT NULL,
  last_in_txn boolean NOT NULL,
  key text,
  headers jsonb,
  text_payload text,
  bytea_payload bytea
) USING heap;
CREATE INDEX _held_by_key ON _held (stream, consumer, part, line, seq);
CREATE INDEX _held_by_retry ON _held (shelf, place, retry_at, seq) WHERE place <> 2;
CREATE INDEX _held_by_seq ON _held (shelf, redriven, seq);

DO $$
DECLARE
  name text;
BEGIN
  FOREACH name IN ARRAY '{_consumer, _partition, _gap, _held}'::text[] LOOP
    EXECUTE format($sql$
      ALTER TABLE stream_ring.%1$s REPLICA IDENTITY FULL;
      CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON stream_ring.%1$s
        FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
      ALTER TABLE stream_ring.%1$s ENABLE REPLICA TRIGGER skip_replicated;
    $sql$, name);
  END LOOP;
END
$$;

CREATE TABLE _dropped_stream (
  stream text COLLATE "C" NOT NULL,
  last_seq bigint NOT NULL CHECK (last_seq BETWEEN 1 AND 1::bigint << 55)
) USING heap;
CREATE INDEX _dropped_stream_index ON _dropped_stream (stream, last_seq);
ALTER TABLE _dropped_stream REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _dropped_stream
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _dropped_stream ENABLE REPLICA TRIGGER skip_replicated;

CREATE TABLE _capture (
  stream oid NOT NULL,
  relid oid,
  captured_name text NOT NULL,
  last_name text NOT NULL,
  ended boolean NOT NULL DEFAULT false,
  lapses bigint NOT NULL DEFAULT 0,
  cause text,
  since timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp()
) USING heap;
CREATE INDEX _capture_index ON _capture (stream, relid);

CREATE TABLE _backfill (
  stream oid NOT NULL,
  relid oid NOT NULL,
  condition text,
  partition oid NOT NULL DEFAULT 0,
  position bytea,
  rows bigint NOT NULL DEFAULT 0,
  scanned bigint NOT NULL DEFAULT 0,
  estimated_rows bigint NOT NULL,
  waiting_for text,
  finished_at timestamptz,
  lapses_seen bigint NOT NULL,
  lapses_cured bigint NOT NULL
) USING heap;
CREATE INDEX _backfill_index ON _backfill (stream, relid);
ALTER TABLE _capture REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _capture
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _capture ENABLE REPLICA TRIGGER skip_replicated;
ALTER TABLE _backfill REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _backfill
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _backfill ENABLE REPLICA TRIGGER skip_replicated;

CREATE TYPE event AS (
  seq bigint, published_at timestamptz, key text, payload json, missed bigint,
  headers jsonb, txn bigint, last_in_txn boolean);

CREATE TYPE _stage AS (
  stage text, bound bigint, unit text, when_full text, grows_with_rate boolean);

CREATE TYPE _soak_result AS (
  settings text, passed boolean, drain_per_second double precision, detail text, finished_at timestamptz);

CREATE TABLE _budget (
  stream oid PRIMARY KEY,
  stages _stage[] NOT NULL DEFAULT '{}',
  soak _soak_result CHECK ((soak).drain_per_second BETWEEN 0.001 AND 1e9)
) USING heap;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _budget
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _budget ENABLE REPLICA TRIGGER skip_replicated;

CREATE TABLE _budget_entry (stream text, stage text, entry jsonb) USING heap;
ALTER TABLE _budget_entry REPLICA IDENTITY FULL;
CREATE TRIGGER check_entry BEFORE INSERT ON _budget_entry
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.check_budget_entry();
CREATE TRIGGER file_entry BEFORE INSERT ON _budget_entry
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.file_budget_entry();
ALTER TABLE _budget_entry ENABLE ALWAYS TRIGGER check_entry, ENABLE ALWAYS TRIGGER file_entry;

CREATE TYPE _soak_sample AS (
  seconds double precision, scheduled_seconds double precision, memory_bytes bigint,
  backlog_events bigint, age_seconds double precision, lost_events bigint, refused_events bigint,
  within_bounds boolean);

CREATE TYPE _soak_run AS (
  stream text, scratch text, settings text, on_full text, max_delivery_seconds double precision,
  dedupe boolean, publish_rate double precision, drain_rate double precision, event_bytes integer,
  capacity bigint, predicted_seconds double precision, settle_seconds double precision,
  seconds double precision, tick_seconds double precision,
  started_at timestamptz, ticks bigint, samples _soak_sample[], done boolean);

CREATE TYPE _audit_row AS (
  point text, kind text, bound bigint, in_use bigint, unit text, when_full text,
  declared boolean, verdict text, detail text);

CREATE TABLE _logged_alert (
  stream oid,
  consumer text COLLATE "C",
  alert text COLLATE "C",
  since timestamptz NOT NULL,
  PRIMARY KEY (stream, consumer, alert)
) USING heap;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _logged_alert
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _logged_alert ENABLE REPLICA TRIGGER skip_replicated;

CREATE TYPE _alert_row AS (consumer text, alert text, since timestamptz, detail text, hint text);

CREATE TYPE _position AS (
  consumer text, acked_seq bigint, last_ack_at timestamptz, lag_events bigint, stops_at_gaps boolean,
  may_stall boolean, has_handler boolean);

CREATE TYPE _numbering AS (
  last_seq bigint, counters bigint[], unused bigint[], forks bigint[], evictions bigint[], drops bigint[]);

CREATE ACCESS METHOD stream_ring_saved_state TYPE TABLE HANDLER stream_ring_internal.saved_state_handler;

CREATE TABLE _saved_state (stream text, state text) USING stream_ring_saved_state WITH (parallel_workers = 0);
SELECT pg_catalog.pg_extension_config_dump('_saved_state', '');
