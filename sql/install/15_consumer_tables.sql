-- Where consumers are kept.

-- The columns before consumer are the C struct ConsumerRow.
CREATE TABLE _consumer (
  stream oid NOT NULL,
  part integer NOT NULL,
  acked_seq bigint NOT NULL,
  done_events bigint NOT NULL,
  lost_events bigint NOT NULL,
  counted_through bigint NOT NULL,
  created_at timestamptz NOT NULL,
  unread_since timestamptz NOT NULL,
  last_ack_at timestamptz NOT NULL,
  drain_rate double precision NOT NULL,
  lease bigint NOT NULL,
  leased_until timestamptz NOT NULL,
  lease_last_seq bigint NOT NULL,
  retry_through bigint NOT NULL,
  lease_events integer NOT NULL,
  attempts integer NOT NULL,
  partitions integer NOT NULL,
  max_attempts integer NOT NULL,
  owner oid NOT NULL,
  skip_gaps boolean NOT NULL,
  bury_as_owner boolean NOT NULL,
  consumer text COLLATE "C" NOT NULL,
  dead_letter text,
  last_error text,
  gaps bigint[]
) USING heap;
COMMENT ON TABLE _consumer IS 'internal: consumer positions; see the view consumers';

-- Not unique: under an old snapshot a uniqueness check visits every dead
-- version of the row.  The consumer's lock keeps rows unique.
CREATE INDEX _consumer_index ON _consumer (stream, consumer, part);
ALTER TABLE _consumer REPLICA IDENTITY FULL;

CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _consumer
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _consumer ENABLE REPLICA TRIGGER skip_replicated;
