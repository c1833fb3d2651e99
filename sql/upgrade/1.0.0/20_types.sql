
-- The types that 1.1.0 has for arguments.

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

DO $$
DECLARE
  source text;
BEGIN
  FOREACH source IN ARRAY '{text,varchar,json,jsonb,_json,_jsonb,_text,_varchar,_int2,_int4,_int8,_numeric,_uuid}'::text[] LOOP
    EXECUTE format('CREATE CAST (pg_catalog.%s AS stream_ring.argument) %s AS IMPLICIT', source,
                   CASE WHEN source IN ('text', 'varchar', 'json') THEN 'WITHOUT FUNCTION' ELSE 'WITH INOUT' END);
    EXECUTE format('COMMENT ON CAST (pg_catalog.%s AS stream_ring.argument) IS %L', source, 'passes the value as its text');
  END LOOP;
END
$$;

CREATE TYPE bytes_arg;
CREATE FUNCTION stream_ring_internal.bytes_in(cstring) RETURNS bytes_arg
  AS 'MODULE_PATHNAME', 'sr_bytes_in' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.bytes_out(bytes_arg) RETURNS cstring
  AS 'int8out' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.bytes_recv(internal) RETURNS bytes_arg
  AS 'int8recv' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.bytes_send(bytes_arg) RETURNS bytea
  AS 'int8send' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE bytes_arg (
  INPUT = stream_ring_internal.bytes_in, OUTPUT = stream_ring_internal.bytes_out,
  RECEIVE = stream_ring_internal.bytes_recv, SEND = stream_ring_internal.bytes_send,
  LIKE = int8);

CREATE TYPE count_arg;
CREATE FUNCTION stream_ring_internal.count_in(cstring) RETURNS count_arg
  AS 'MODULE_PATHNAME', 'sr_count_in' LANGUAGE C IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.count_out(count_arg) RETURNS cstring
  AS 'int8out' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.count_recv(internal) RETURNS count_arg
  AS 'int8recv' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.count_send(count_arg) RETURNS bytea
  AS 'int8send' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE count_arg (
  INPUT = stream_ring_internal.count_in, OUTPUT = stream_ring_internal.count_out,
  RECEIVE = stream_ring_internal.count_recv, SEND = stream_ring_internal.count_send,
  LIKE = int8);

CREATE TYPE seconds_arg;
CREATE FUNCTION stream_ring_internal.seconds_in(cstring) RETURNS seconds_arg
  AS 'MODULE_PATHNAME', 'sr_seconds_in' LANGUAGE C STABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.seconds_out(seconds_arg) RETURNS cstring
  AS 'float8out' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.seconds_recv(internal) RETURNS seconds_arg
  AS 'float8recv' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE FUNCTION stream_ring_internal.seconds_send(seconds_arg) RETURNS bytea
  AS 'float8send' LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE;
CREATE TYPE seconds_arg (
  INPUT = stream_ring_internal.seconds_in, OUTPUT = stream_ring_internal.seconds_out,
  RECEIVE = stream_ring_internal.seconds_recv, SEND = stream_ring_internal.seconds_send,
  LIKE = float8);

DO $$
DECLARE
  t record;
  c record;
BEGIN
  FOR t IN
    SELECT * FROM (VALUES ('bytes', 'int8', '{int2,int4}'::text[], '{numeric,float4,float8,text,varchar}'::text[]),
                          ('count', 'int8', '{int2,int4}', '{numeric,float4,float8,text,varchar}'),
                          ('seconds', 'float8', '{int2,int4,int8,numeric,float4}', '{interval,text,varchar}'))
                  AS types (name, base, widened, parsed)
  LOOP
    FOR c IN
      SELECT format('stream_ring_internal.to_%s(pg_catalog.%s)', t.name, s) AS signature, p.prosrc
      FROM unnest(t.widened) s JOIN pg_proc p ON p.oid = format('pg_catalog.%s(pg_catalog.%s)', t.base, s)::regprocedure
    LOOP
      EXECUTE format('CREATE FUNCTION %s RETURNS stream_ring.%s_arg AS %L LANGUAGE internal IMMUTABLE STRICT PARALLEL SAFE',
                     c.signature, t.name, c.prosrc);
      EXECUTE format('COMMENT ON FUNCTION %s IS %L', c.signature, format('internal: serves the type %s_arg', t.name));
    END LOOP;
    FOR c IN
      SELECT 1 AS step, 'pg_catalog.' || t.base AS source, format('stream_ring.%s_arg', t.name) AS target, 'WITHOUT FUNCTION' AS how
      UNION ALL SELECT 1, format('stream_ring.%s_arg', t.name), 'pg_catalog.' || t.base, 'WITHOUT FUNCTION'
      UNION ALL SELECT 2, 'pg_catalog.' || s, format('stream_ring.%s_arg', t.name),
                       format('WITH FUNCTION stream_ring_internal.to_%s(pg_catalog.%s)', t.name, s) FROM unnest(t.widened) s
      UNION ALL SELECT 2, 'pg_catalog.' || s, format('stream_ring.%s_arg', t.name), 'WITH INOUT' FROM unnest(t.parsed) s
      ORDER BY 1
    LOOP
      EXECUTE format('CREATE CAST (%s AS %s) %s AS IMPLICIT', c.source, c.target, c.how);
      EXECUTE format('COMMENT ON CAST (%s AS %s) IS %L', c.source, c.target, 'passes a size, count or duration');
    END LOOP;
    FOR c IN SELECT unnest('{in,out,recv,send}'::text[]) AS job LOOP
      EXECUTE format('COMMENT ON FUNCTION stream_ring_internal.%s_%s IS %L', t.name, c.job,
                     format('internal: serves the type %s_arg', t.name));
    END LOOP;
  END LOOP;
END
$$;
