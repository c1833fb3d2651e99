\echo Use "CREATE EXTENSION stream_ring" to load this file. \quit

-- Where streams and their consumers are kept.

GRANT USAGE ON SCHEMA stream_ring TO PUBLIC;

CREATE SCHEMA streams;
GRANT USAGE ON SCHEMA streams TO PUBLIC;
COMMENT ON SCHEMA streams IS 'one relation per stream; CREATE here allows create_stream';

CREATE FUNCTION _stream_handler(internal) RETURNS table_am_handler
  AS 'MODULE_PATHNAME', 'sr_stream_handler' LANGUAGE C;
COMMENT ON FUNCTION _stream_handler IS 'internal: table access method of streams';
CREATE ACCESS METHOD stream_ring TYPE TABLE HANDLER _stream_handler;
COMMENT ON ACCESS METHOD stream_ring IS 'event stream with bounded retention';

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

-- Rows that logical replication brings name another server's streams.
CREATE FUNCTION _skip_row() RETURNS trigger
  LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
COMMENT ON FUNCTION _skip_row IS 'internal: keeps replicated rows out of the extension''s tables';
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _consumer
  FOR EACH ROW EXECUTE FUNCTION _skip_row();
ALTER TABLE _consumer ENABLE REPLICA TRIGGER skip_replicated;
