-- Capture: a row's JSON is to_json's, byte for byte, for every built-in type
-- and its array, whatever the writer's settings.

\pset format unaligned
SELECT stream_ring.create_stream('typed');
CREATE SCHEMA typed;
SET search_path = typed;
SET datestyle = ISO;
SELECT setseed(0.42);

CREATE FUNCTION pick(VARIADIC choices text[]) RETURNS text
  RETURN choices[1 + floor(random() * cardinality(choices))];
CREATE FUNCTION whole(bits int) RETURNS bigint RETURN floor(2 ^ (random() * bits)) - 1;
CREATE FUNCTION signed(bits int) RETURNS bigint RETURN whole(bits) * pick('1', '-1')::int;
CREATE FUNCTION fraction(digits int) RETURNS float8 RETURN (random() - 0.5) * 10 ^ ((random() * 2 - 1) * digits);
CREATE FUNCTION spot() RETURNS point RETURN point(fraction(3), fraction(3));
CREATE FUNCTION hex(digits int) RETURNS text RETURN left(md5(random()::text), digits);
CREATE FUNCTION moment() RETURNS timestamptz RETURN to_timestamp(signed(37) + random());
CREATE FUNCTION words() RETURNS text RETURN (
  SELECT coalesce(string_agg(chr(CASE WHEN random() < 0.8 THEN 32 + (random() * 95)::int
                                      WHEN random() < 0.5 THEN 1 + (random() * 30)::int
                                      ELSE 128 + whole(15)::int END), ''), '')
  FROM generate_series(1, whole(6)));

CREATE TYPE mood AS ENUM ('glad', 'so "so"');
CREATE DOMAIN positive AS numeric CHECK (VALUE > 0);
CREATE DOMAIN days AS date[];
CREATE TYPE span AS (gone int, "from" timestamptz, length interval, weights float8[], notes json);
ALTER TYPE span DROP ATTRIBUTE gone;
CREATE TYPE nothing AS ();
CREATE TYPE floatrange AS RANGE (subtype = float8);
CREATE TYPE bytearange AS RANGE (subtype = bytea);

-- An expression for a random value of each type, and the type's extremes.
CREATE TABLE samples (type regtype, random text, extremes text[]);
INSERT INTO samples VALUES
  ('bool', 'random() < 0.5', NULL),
  ('int2', 'signed(15)', '{-32768,32767}'),
  ('int4', 'signed(31)', '{-2147483648,2147483647}'),
  ('int8', 'signed(62)', '{-9223372036854775808,9223372036854775807}'),
  ('float4', 'fraction(25)', '{NaN,Infinity,-Infinity,-0,1e-45,-3.4028235e38}'),
  ('float8', 'fraction(290)', '{NaN,Infinity,-Infinity,-0,5e-324,-1.7976931348623157e308}'),
  ('numeric', 'round(fraction(70)::numeric, whole(7)::int - 5)',
   '{NaN,Infinity,-Infinity,0,0.000,1e200,1e255,1e256,1e-63,1e-64,-0.0001,0.00001,9999,10000,10000.00001}'),
  ('money', 'signed(62) / 100.0', '{0,-0.01,1000,-92233720368547758.08,92233720368547758.07}'),
  ('text', 'words()', NULL), ('varchar', 'words()', NULL), ('bpchar', $$words() || '  '$$, NULL),
  ('name', 'words()', NULL), ('refcursor', 'words()', NULL), ('"char"', 'signed(7)::int::"char"', NULL),
  ('bytea', $$convert_to(words(), 'UTF8')$$, ARRAY['\x00ff']),
  ('uuid', 'hex(32)', NULL),
  ('date', 'moment()::date', '{infinity,-infinity,4713-01-01 BC,5874897-12-31}'),
  ('timestamp', 'moment()::timestamp', '{infinity,-infinity,4713-01-01 BC,294276-12-31 23:59:59.999999}'),
  ('timestamptz', 'moment()', '{infinity,-infinity,4713-01-01 BC,1800-01-01}'),
  ('time', 'moment()::time', '{24:00}'), ('timetz', 'moment()::timetz', NULL),
  ('interval', 'make_interval(months => signed(10)::int, days => signed(10)::int, secs => fraction(6))', '{0}'),
  ('json', $$json_build_object(words(), ARRAY[words()])$$, ARRAY[' { "a" : 1,"a":1e400 } ', 'null']),
  ('jsonb', $$jsonb_build_object(words(), ARRAY[fraction(9)], 'b', words())$$,
   ARRAY['null', '"a"', '[]', '{}', '1.50', '[true, false, {"a": {}, "": [[], null]}]', '1e300',
         (SELECT jsonb_object_agg(n, jsonb_build_array(n / 7.0, repeat('x', n % 5))) FROM generate_series(1, 99) n)::text,
         repeat('[{"a": ', 50) || '1' || repeat('}]', 50)]),
  ('jsonpath', $$'$.' || to_json(words())$$, NULL),
  ('point', 'spot()', NULL), ('lseg', 'lseg(spot(), spot())', NULL), ('box', 'box(spot(), spot())', NULL),
  ('line', 'line(spot(), spot())', NULL), ('circle', 'circle(spot(), random())', NULL),
  ('path', 'path(polygon(box(spot(), spot())))', NULL), ('polygon', 'polygon(box(spot(), spot()))', NULL),
  ('inet', $$'::'::inet + whole(60)$$, '{10.1.2.3/8}'), ('cidr', $$'0.0.0.0'::inet + whole(31)$$, NULL),
  ('macaddr', 'hex(12)', NULL), ('macaddr8', 'hex(16)', NULL),
  ('"bit"', 'whole(9)::bit(9)', NULL), ('varbit', 'whole(40)::bit(40)', '{""}'),
  ('tsvector', $$to_tsvector('simple', words())$$, NULL), ('tsquery', $$hex(3) || ' & !' || hex(3)$$, NULL),
  ('oid', 'whole(32)', NULL), ('xid', 'whole(32)', NULL), ('xid8', 'whole(62)', NULL), ('cid', 'whole(32)', NULL),
  ('tid', 'ROW(whole(31), whole(15))', NULL), ('pg_lsn', $$hex(4) || '/' || hex(8)$$, NULL),
  ('pg_snapshot', $$'1:9:3,5'$$, NULL), ('txid_snapshot', $$'1:9:'$$, NULL),
  ('int2vector', $$whole(9) || ' 1'$$, '{""}'), ('oidvector', $$whole(9) || ' 1'$$, '{""}'),
  ('aclitem', $$makeaclitem(0, 10, 'SELECT', false)$$, NULL),
  ('regclass', $$pick('pg_class', 'samples')$$, NULL), ('regtype', $$pick('int4', 'mood')$$, NULL),
  ('regproc', $$pick('now', 'words')$$, NULL), ('regprocedure', $$'hex(int)'$$, NULL),
  ('regoper', $$'||/'$$, NULL), ('regoperator', $$'+(int,int)'$$, NULL),
  ('regconfig', $$'simple'$$, NULL), ('regdictionary', $$'simple'$$, NULL), ('regcollation', $$'"C"'$$, NULL),
  ('regnamespace', $$'typed'$$, NULL), ('regrole', $$'pg_monitor'$$, NULL),
  ('int4range', 'int4range(-1, whole(30)::int)', '{empty}'), ('int8range', 'int8range(NULL, signed(60))', NULL),
  ('numrange', 'numrange(fraction(9)::numeric, NULL)', NULL), ('daterange', 'daterange(moment()::date, NULL)', NULL),
  ('tsrange', 'tsrange(moment()::timestamp, NULL)', NULL), ('tstzrange', 'tstzrange(NULL, moment())', NULL),
  ('mood', $$pick('glad', 'so "so"')$$, NULL), ('positive', '1 + random()', NULL),
  ('days', 'ARRAY[[moment()::date], [NULL::date]]', ARRAY['[5:6]={2020-01-01,infinity}']),
  ('span', 'ROW(moment(), moment() - moment(), ARRAY[fraction(9)], to_json(words()))', ARRAY['(,,,)']),
  ('nothing', $$'()'$$, NULL),
  ('floatrange', 'floatrange(fraction(9), NULL)', NULL),
  ('bytearange', $$bytearange(decode(hex(8), 'hex'), NULL)$$, NULL);
-- These came with PostgreSQL 19.
INSERT INTO samples
SELECT to_regtype(type), random, NULL
FROM (VALUES ('oid8', 'whole(62)'), ('regdatabase', $$'template1'$$)) newer (type, random)
WHERE to_regtype(type) IS NOT NULL;
INSERT INTO samples
SELECT rngmultitypid, format('multirange(%s)', random), '{"{}"}' FROM samples JOIN pg_range ON rngtypid = type;

-- Left over: types that accept no input, and xml, which a server may lack.
SELECT string_agg(typname, ' ' ORDER BY typname) AS untested
FROM pg_type
WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype IN ('b', 'r', 'm') AND typname !~ '^_'
  AND oid NOT IN (SELECT type FROM samples);
DO $$
BEGIN
  PERFORM '<a/>'::xml;
  INSERT INTO samples VALUES ('xml', 'xmlelement(name a, xmlattributes(hex(4) AS b), hex(9))', NULL);
EXCEPTION WHEN feature_not_supported THEN
END $$;

-- One table has a column for each type and one for its array.
CREATE FUNCTION value_sql(s samples) RETURNS text RETURN format(
  '(CASE WHEN random() < 0.1 THEN NULL WHEN random() < 0.3 THEN coalesce(pick(VARIADIC %L::text[]), (%2$s)::text)
    ELSE (%2$s)::text END)::%3$s', s.extremes, s.random, format_type(s.type, -1));
SELECT format('CREATE TABLE source AS SELECT id, %s FROM generate_series(1, 200) id', string_agg(format(
  '%1$s AS %2$I, CASE WHEN id %% 9 = 0 THEN %4$L ELSE ARRAY[%1$s, %1$s] END AS %3$I',
  value_sql(s), type, type || '[]', '{}'), ', ' ORDER BY type::text)) AS create_source
FROM samples s \gset
:create_source;
CREATE TABLE captured (LIKE source);
CREATE TRIGGER by_row AFTER INSERT ON captured FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('typed');
CREATE TRIGGER by_statement AFTER INSERT ON captured REFERENCING NEW TABLE AS new_rows
  EXECUTE FUNCTION stream_ring.capture('typed');

-- A writer with default settings, then two whose settings lose information.
SET timezone = 'Europe/Amsterdam';
SET intervalstyle = postgres;
INSERT INTO captured TABLE source;
SET datestyle = 'SQL, DMY';
SET intervalstyle = sql_standard;
SET extra_float_digits = -15;
SET bytea_output = escape;
INSERT INTO captured TABLE source;
SET datestyle = German;
SET intervalstyle = iso_8601;
SET extra_float_digits = 0;
INSERT INTO captured TABLE source;

-- The writer keeps its settings, also within the transaction.
BEGIN;
INSERT INTO captured SELECT * FROM source LIMIT 5;
SELECT current_setting(name)
FROM unnest('{datestyle,intervalstyle,extra_float_digits,bytea_output,search_path}'::text[]) name;
ROLLBACK;

SET datestyle = ISO;
SET intervalstyle = postgres;
SET lc_monetary = 'C';
RESET extra_float_digits;
RESET bytea_output;
SET search_path = pg_catalog;
CREATE TABLE typed.compared AS
SELECT payload->'new' AS got, to_json(s) AS wanted
FROM stream_ring.read('typed', max_events => 10000, max_bytes => 100000000)
JOIN typed.source s ON s.id = (payload->'new'->>'id')::int;
SELECT count(*) AS events, count(*) FILTER (WHERE got::text = wanted::text) AS equal FROM typed.compared;
SELECT DISTINCT ON (key) key, value AS wanted, got->key AS got
FROM typed.compared, json_each(wanted)
WHERE got::text <> wanted::text AND value::text IS DISTINCT FROM (got->key)::text;

-- Timestamps in every zone: anywhere, and either side of a change of the clocks.
CREATE TABLE typed.times (id serial, zoned timestamptz, plain timestamp);
CREATE TABLE typed.wanted_times (id int, wanted json);
CREATE TRIGGER by_row AFTER INSERT ON typed.times FOR EACH ROW EXECUTE FUNCTION stream_ring.capture('typed');
TRUNCATE streams.typed;
DO $$
DECLARE
  zone text;
BEGIN
  FOR zone IN SELECT name FROM pg_timezone_names WHERE name !~ '^(posix|right)/'
              UNION ALL VALUES ('-167'), ('15.999'), ('AAA3BBB,M3.2.0,M11.1.0')
  LOOP
    PERFORM set_config('timezone', zone, true);
    WITH moments (moment) AS (
      SELECT to_timestamp(round((random() * 2 ^ (20 + random() * 18))::numeric, n % 7)) FROM generate_series(1, 40) n
      UNION ALL
      SELECT change + step
      FROM unnest('{2025-03-30 01:00Z,2025-11-02 06:00Z,2500-03-28 01:00Z}'::timestamptz[]) change,
           unnest('{-0.000001 s,0 s}'::interval[]) step),
    added AS (INSERT INTO typed.times (zoned, plain) SELECT moment, moment FROM moments RETURNING *)
    INSERT INTO typed.wanted_times SELECT id, to_json(added) FROM added;
  END LOOP;
END
$$;
SELECT count(*) > 20000 AS many, min(wanted::text) FILTER (WHERE (payload->'new')::text <> wanted::text) AS differing
FROM streams.typed JOIN typed.wanted_times ON id = (payload->'new'->>'id')::int;

SET client_min_messages = warning;
DROP SCHEMA typed CASCADE;
SELECT stream_ring.drop_stream('typed');
