-- Where consumers are kept.  src/consumer/rows.h explains the columns.
--
-- No index is unique: under an old snapshot a uniqueness check visits every
-- dead version of a row.  The consumer's locks keep rows unique.

-- A consumer's definition is a policy on its stream that calls this function.
CREATE FUNCTION stream_ring_internal.consumer(settings text, dead_letter regclass, handler regprocedure)
RETURNS boolean LANGUAGE sql STABLE PARALLEL SAFE RETURN false;
COMMENT ON FUNCTION stream_ring_internal.consumer IS 'internal: marks a policy as the definition of a consumer';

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
COMMENT ON TABLE _consumer IS 'internal: consumer positions; see the view consumers';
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
  held_first_seq bigint NOT NULL,
  missed bigint NOT NULL DEFAULT 0,
  stored_at timestamptz NOT NULL DEFAULT '2000-01-01 UTC'
) USING heap WITH (fillfactor = 50);
COMMENT ON TABLE _partition IS 'internal: partitions and their leases; see the view partitions';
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
COMMENT ON TABLE _gap IS 'internal: what consumers have lost; see the view eviction_gaps';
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
  bytea_payload bytea,
  missed bigint NOT NULL DEFAULT 0
) USING heap;
COMMENT ON TABLE _held IS 'internal: events that wait for a retry; see the view held_keys';
CREATE INDEX _held_by_key ON _held (stream, consumer, part, line, seq);
CREATE INDEX _held_by_retry ON _held (shelf, place, retry_at, seq) WHERE place <> 2;
CREATE INDEX _held_by_seq ON _held (shelf, redriven, seq);

CREATE TABLE _letter (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  number bigint NOT NULL,
  seq bigint NOT NULL,
  sent_at timestamptz NOT NULL,
  key_hash bigint NOT NULL,
  digest bytea
) USING heap;
COMMENT ON TABLE _letter IS 'internal: the dead letters that redrive may give back';
CREATE INDEX _letter_by_seq ON _letter (stream, consumer, seq);
CREATE INDEX _letter_by_number ON _letter (stream, consumer, number);

DO $$
DECLARE
  name text;
BEGIN
  FOREACH name IN ARRAY '{_consumer, _partition, _gap, _held, _letter}'::text[] LOOP
    EXECUTE format($sql$
      ALTER TABLE stream_ring.%1$s REPLICA IDENTITY FULL;
      CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON stream_ring.%1$s
        FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
      ALTER TABLE stream_ring.%1$s ENABLE REPLICA TRIGGER skip_replicated;
    $sql$, name);
  END LOOP;
END
$$;

