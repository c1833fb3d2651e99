-- Sizes, counts and durations as people type them: '64MB', 1e6, '90 minutes' or
-- an interval.  Each type is a bigint or a double precision with another input
-- function, and a value of any suitable type is cast to it unasked.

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
COMMENT ON TYPE bytes_arg IS 'a size: a number of bytes, or with a unit, as in 64MB';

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
COMMENT ON TYPE count_arg IS 'a whole number, as in 1000 or 1e6';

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
COMMENT ON TYPE seconds_arg IS 'a duration: a number of seconds, or an interval';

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
    -- The server's own conversions, declared again with this type as their result.
    -- Otherwise each cast would rely on another, which pg_upgrade may create later.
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
