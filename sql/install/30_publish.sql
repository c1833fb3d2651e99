
-- Publishing.
--
-- A payload or key may be of several types, and an untyped literal or
-- parameter must still resolve.  So each comes as text, which the parser
-- prefers for unknown input, and as "any".  anycompatible does the same for
-- one argument of a function, and dedupe_id gets it.

DO $$
DECLARE
  f record;
BEGIN
  FOR f IN
    SELECT *
    FROM (VALUES ('publish', 'payload', 'key', 'dedupe_id', 'void',
                  'publish one event when the transaction commits'),
                 ('publish_batch', 'payloads', 'keys', 'dedupe_ids', 'integer',
                  'publish an array of events when the transaction commits; returns how many it took'))
           AS functions (name, payload, key, dedupe_id, result, description),
         (VALUES ('text'), ('"any"')) AS payloads (payload_type),
         (VALUES ('text', 'DEFAULT NULL'), ('"any"', '')) AS keys (key_type, key_default)
  LOOP
    EXECUTE format(
      'CREATE FUNCTION stream_ring.%s(stream text, %s %s, %s %s %s, %s anycompatible DEFAULT NULL::text,
                                      headers stream_ring.argument DEFAULT NULL)
       RETURNS %s AS %L, %L LANGUAGE C',
      f.name, f.payload, f.payload_type, f.key, f.key_type, f.key_default, f.dedupe_id,
      f.result, 'MODULE_PATHNAME', 'sr_' || f.name);
    EXECUTE format('COMMENT ON FUNCTION stream_ring.%s(text, %s, %s, anycompatible, stream_ring.argument) IS %L',
      f.name, f.payload_type, f.key_type, f.description);
  END LOOP;
END
$$;

CREATE FUNCTION publish_bytea(stream text, payload bytea, key text DEFAULT NULL,
                              dedupe_id anycompatible DEFAULT NULL::text, headers argument DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_publish' LANGUAGE C;
COMMENT ON FUNCTION publish_bytea(text, bytea, text, anycompatible, stream_ring.argument) IS
  'publish, for drivers that send binary parameters untyped';

CREATE FUNCTION publish_bytea(stream text, payload bytea, key "any",
                              dedupe_id anycompatible DEFAULT NULL::text, headers argument DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_publish' LANGUAGE C;
COMMENT ON FUNCTION publish_bytea(text, bytea, "any", anycompatible, stream_ring.argument) IS
  'publish, for drivers that send binary parameters untyped';

CREATE FUNCTION last_published_seq(stream text)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_last_published_seq' LANGUAGE C;
COMMENT ON FUNCTION last_published_seq IS 'the last number that this connection''s committed events got';
