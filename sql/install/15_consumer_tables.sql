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
  acked_seq bigint NOT NULL,
  lost_events bigint NOT NULL,
  counted_through bigint NOT NULL,
  created_at timestamptz NOT NULL,
  unread_since timestamptz NOT NULL,
  last_ack_at timestamptz NOT NULL,
  drain_rate double precision NOT NULL,
  buried_events bigint NOT NULL,
  redriven_events bigint NOT NULL,
  redriven_seq bigint NOT NULL
) USING heap;
COMMENT ON TABLE _consumer IS 'internal: consumer positions; see the view consumers';
CREATE INDEX _consumer_index ON _consumer (stream, consumer);

-- A step is written over an earlier one.  With room on its page, that adds no index
-- entry, and the old version goes without a vacuum.
CREATE TABLE _step (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  slot integer NOT NULL,
  run bigint NOT NULL,
  number bigint NOT NULL,
  kind integer NOT NULL,
  folded boolean NOT NULL,
  at timestamptz NOT NULL,
  pid integer NOT NULL,
  lease bigint NOT NULL,
  until timestamptz NOT NULL,
  missed bigint NOT NULL,
  lost_events bigint NOT NULL,
  buried_events bigint NOT NULL,
  untold_events bigint NOT NULL,
  last_ack_at timestamptz NOT NULL,
  drain_rate double precision NOT NULL,
  failed_at timestamptz NOT NULL,
  error text,
  worker text,
  seqs bigint[],
  lines bigint[],
  tables bigint[],
  passed bytea
) USING heap WITH (fillfactor = 50, toast_tuple_target = 8160);
COMMENT ON TABLE _step IS 'internal: what has been leased and done; see the view leases';
CREATE INDEX _step_index ON _step (stream, consumer, slot);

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
  line bigint NOT NULL,
  seq bigint NOT NULL,
  tables bigint NOT NULL,
  verdict integer NOT NULL,
  attempts integer NOT NULL,
  retry_at timestamptz NOT NULL,
  stored_at timestamptz NOT NULL,
  missed bigint NOT NULL,
  bytes bigint NOT NULL,
  published_at timestamptz NOT NULL,
  txn bigint NOT NULL,
  last_in_txn boolean NOT NULL,
  redriven boolean NOT NULL,
  trimmed boolean NOT NULL,
  copied boolean NOT NULL,
  error text,
  key text,
  headers jsonb,
  text_payload text,
  bytea_payload bytea
) USING heap;
COMMENT ON TABLE _held IS 'internal: events that wait for a retry; see the view held_keys';
CREATE INDEX _held_by_key ON _held (stream, consumer, line, seq);

CREATE TABLE _letter (
  stream oid NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  number bigint NOT NULL,
  seq bigint NOT NULL,
  sent_at timestamptz NOT NULL,
  key_hash bigint NOT NULL,
  digest bytea,
  returned boolean NOT NULL
) USING heap;
COMMENT ON TABLE _letter IS 'internal: the dead letters that redrive may give back';
CREATE INDEX _letter_by_seq ON _letter (stream, consumer, seq);
CREATE INDEX _letter_by_number ON _letter (stream, consumer, number);

DO $$
DECLARE
  name text;
BEGIN
  FOREACH name IN ARRAY '{_consumer, _step, _gap, _held, _letter}'::text[] LOOP
    EXECUTE format($sql$
      ALTER TABLE stream_ring.%1$s REPLICA IDENTITY FULL;
      CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON stream_ring.%1$s
        FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
      ALTER TABLE stream_ring.%1$s ENABLE REPLICA TRIGGER skip_replicated;
    $sql$, name);
  END LOOP;
END
$$;

