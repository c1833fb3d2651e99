-- Drivers send one and the same value under many types, or under none.  An
-- argument of this type takes them all, as text, for the function to parse.
-- Overloads could not: each such argument would double their number.

CREATE TYPE argument;
CREATE FUNCTION stream_ring_internal.argument_in(cstring) RETURNS argument
  AS 'textin' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.argument_out(argument) RETURNS cstring
  AS 'textout' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.argument_recv(internal) RETURNS argument
  AS 'textrecv' LANGUAGE internal STABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.argument_send(argument) RETURNS bytea
  AS 'textsend' LANGUAGE internal STABLE STRICT PARALLEL SAFE;
CREATE TYPE argument (
  INPUT = stream_ring_internal.argument_in, OUTPUT = stream_ring_internal.argument_out,
  RECEIVE = stream_ring_internal.argument_recv, SEND = stream_ring_internal.argument_send,
  LIKE = text);
COMMENT ON TYPE argument IS 'a function''s argument, given as a literal or as any of the types that suit it';
COMMENT ON FUNCTION stream_ring_internal.argument_in IS 'internal: input of the type argument';
COMMENT ON FUNCTION stream_ring_internal.argument_out IS 'internal: output of the type argument';
COMMENT ON FUNCTION stream_ring_internal.argument_recv IS 'internal: binary input of the type argument';
COMMENT ON FUNCTION stream_ring_internal.argument_send IS 'internal: binary output of the type argument';

DO $$
DECLARE
  source text;
BEGIN
  FOREACH source IN ARRAY '{text,varchar,json,jsonb,_json,_jsonb,_text,_varchar,_int2,_int4,_int8,_numeric,_uuid,_regclass}'::text[] LOOP
    EXECUTE format('CREATE CAST (pg_catalog.%s AS stream_ring.argument) %s AS IMPLICIT', source,
                   CASE WHEN source IN ('text', 'varchar', 'json') THEN 'WITHOUT FUNCTION' ELSE 'WITH INOUT' END);
    EXECUTE format('COMMENT ON CAST (pg_catalog.%s AS stream_ring.argument) IS %L', source, 'passes the value as its text');
  END LOOP;
END
$$;
