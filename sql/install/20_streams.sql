
-- Creating and changing streams.

CREATE FUNCTION create_stream(
  stream text,
  retention_seconds double precision DEFAULT NULL,
  max_bytes bigint DEFAULT NULL,
  max_events bigint DEFAULT NULL,
  on_full text DEFAULT NULL,
  payload_type text DEFAULT NULL,
  durable boolean DEFAULT NULL,
  max_delivery_seconds double precision DEFAULT NULL,
  dedupe_ids bigint DEFAULT NULL,
  if_not_exists boolean DEFAULT false,
  compression text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_create_stream' LANGUAGE C;
COMMENT ON FUNCTION create_stream IS 'create a stream, bounded by age and size';

CREATE FUNCTION alter_stream(
  stream text,
  retention_seconds double precision DEFAULT NULL,
  max_bytes bigint DEFAULT NULL,
  max_events bigint DEFAULT NULL,
  on_full text DEFAULT NULL,
  max_delivery_seconds double precision DEFAULT NULL,
  dedupe_ids bigint DEFAULT NULL,
  reset text[] DEFAULT NULL,
  compression text DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_alter_stream' LANGUAGE C;
COMMENT ON FUNCTION alter_stream IS 'change the bounds or policy of a stream; reset names settings to return to their defaults';

CREATE FUNCTION trim_stream(stream text, through_seq bigint)
RETURNS void AS 'MODULE_PATHNAME', 'sr_trim_stream' LANGUAGE C;
COMMENT ON FUNCTION trim_stream IS 'evict every event up to and including through_seq';

CREATE FUNCTION drop_stream(stream text, if_exists boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'sr_drop_stream' LANGUAGE C;
COMMENT ON FUNCTION drop_stream IS 'drop a stream with its events and consumers';

CREATE FUNCTION verify_stream(stream text, OUT pages bigint, OUT batches bigint, OUT events bigint)
AS 'MODULE_PATHNAME', 'sr_verify_stream' LANGUAGE C;
COMMENT ON FUNCTION verify_stream IS 'check every retained page of a stream; raises an error at the first fault';
