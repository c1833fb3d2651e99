-- Where streams are kept.

GRANT USAGE ON SCHEMA stream_ring TO PUBLIC;

CREATE SCHEMA stream_ring_internal;
GRANT USAGE ON SCHEMA stream_ring_internal TO PUBLIC;
COMMENT ON SCHEMA stream_ring_internal IS 'internal: the functions behind those of stream_ring';

CREATE SCHEMA streams;
GRANT USAGE ON SCHEMA streams TO PUBLIC;
COMMENT ON SCHEMA streams IS 'one relation per stream; CREATE here allows create_stream';

CREATE FUNCTION stream_ring_internal.stream_handler(internal) RETURNS table_am_handler
  AS 'MODULE_PATHNAME', 'sr_stream_handler' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.stream_handler IS 'internal: table access method of streams';
CREATE ACCESS METHOD stream_ring TYPE TABLE HANDLER stream_ring_internal.stream_handler;
COMMENT ON ACCESS METHOD stream_ring IS 'event stream with bounded retention';

-- Rows that logical replication brings name another server's streams.
CREATE FUNCTION stream_ring_internal.skip_row() RETURNS trigger
  AS 'MODULE_PATHNAME', 'sr_skip_row' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.skip_row IS 'internal: keeps replicated rows out of the extension''s tables';
