
-- Creating and changing streams.

CREATE FUNCTION create_stream(
  stream text,
  retention_seconds seconds_arg DEFAULT NULL,
  max_bytes bytes_arg DEFAULT NULL,
  max_events count_arg DEFAULT NULL,
  on_full text DEFAULT NULL,
  payload_type text DEFAULT NULL,
  durable boolean DEFAULT NULL,
  max_delivery_seconds seconds_arg DEFAULT NULL,
  dedupe_ids count_arg DEFAULT NULL,
  if_not_exists boolean DEFAULT false,
  compression text DEFAULT NULL,
  max_scheduled_bytes bytes_arg DEFAULT NULL,
  two_phase boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_create_stream' LANGUAGE C;
COMMENT ON FUNCTION create_stream IS 'create a stream, bounded by age and size';

CREATE FUNCTION alter_stream(
  stream text,
  retention_seconds seconds_arg DEFAULT NULL,
  max_bytes bytes_arg DEFAULT NULL,
  max_events count_arg DEFAULT NULL,
  on_full text DEFAULT NULL,
  max_delivery_seconds seconds_arg DEFAULT NULL,
  dedupe_ids count_arg DEFAULT NULL,
  reset text[] DEFAULT NULL,
  compression text DEFAULT NULL,
  max_scheduled_bytes bytes_arg DEFAULT NULL,
  two_phase boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_alter_stream' LANGUAGE C;
COMMENT ON FUNCTION alter_stream IS 'change the bounds or policy of a stream; reset names settings to return to their defaults';

CREATE FUNCTION trim_stream(stream text, through_seq bigint)
RETURNS void AS 'MODULE_PATHNAME', 'sr_trim_stream' LANGUAGE C;
COMMENT ON FUNCTION trim_stream IS 'evict every event up to and including through_seq';

CREATE FUNCTION reset_stream(stream text)
RETURNS void AS 'MODULE_PATHNAME', 'sr_reset_stream' LANGUAGE C;
COMMENT ON FUNCTION reset_stream IS 'empty a stream, forget its ids, gaps, held and scheduled events, and leave its consumers caught up';

CREATE FUNCTION erase(stream text, key text DEFAULT NULL, keys argument DEFAULT NULL, headers argument DEFAULT NULL,
                      tables argument DEFAULT NULL, keep_key boolean DEFAULT true)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_erase' LANGUAGE C;
COMMENT ON FUNCTION erase(text, text, argument, argument, argument, boolean)
  IS 'remove the payloads and headers of the events with some keys or headers; returns how many';
CREATE FUNCTION erase(stream text, key "any", keys argument DEFAULT NULL, headers argument DEFAULT NULL,
                      tables argument DEFAULT NULL, keep_key boolean DEFAULT true)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_erase' LANGUAGE C;
COMMENT ON FUNCTION erase(text, "any", argument, argument, argument, boolean)
  IS 'remove the payloads and headers of the events with some keys or headers; returns how many';

CREATE FUNCTION scrub_stream(stream text)
RETURNS void AS 'MODULE_PATHNAME', 'sr_scrub_stream' LANGUAGE C;
COMMENT ON FUNCTION scrub_stream IS 'blank the bytes of expired and trimmed events now, in the file and in memory';

CREATE FUNCTION drop_stream(stream text, if_exists boolean DEFAULT false)
RETURNS void AS 'MODULE_PATHNAME', 'sr_drop_stream' LANGUAGE C;
COMMENT ON FUNCTION drop_stream IS 'drop a stream with its events and consumers';

CREATE FUNCTION verify_stream(stream text, OUT pages bigint, OUT batches bigint, OUT events bigint)
AS 'MODULE_PATHNAME', 'sr_verify_stream' LANGUAGE C;
COMMENT ON FUNCTION verify_stream IS 'check every retained page of a stream; raises an error at the first fault';

CREATE FUNCTION stream_ring_internal.parse_settings(stream text, options text[],
  OUT retention_seconds double precision, OUT max_bytes bigint, OUT max_events bigint, OUT on_full text, OUT durable boolean,
  OUT max_delivery_seconds double precision, OUT dedupe_ids bigint, OUT compression text, OUT following boolean, OUT moved boolean,
  OUT max_scheduled_bytes bigint, OUT two_phase boolean)
AS 'MODULE_PATHNAME', 'sr_parse_settings' LANGUAGE C STABLE;
COMMENT ON FUNCTION stream_ring_internal.parse_settings IS 'internal: what a stream''s options mean, with the defaults filled in';
