-- The JSON scanner accepts exactly what the server's parser does when it unescapes.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('json_single'), create_stream('json_batch');

-- The server's own generator differs between versions.
CREATE FUNCTION pg_temp.pick(seed text, choices int) RETURNS int LANGUAGE sql IMMUTABLE
RETURN ('x' || left(md5(seed), 7))::bit(28)::int % choices;

CREATE FUNCTION pg_temp.mutate(document text, seed text) RETURNS text LANGUAGE sql IMMUTABLE AS $f$
  SELECT overlay(document PLACING pieces[1 + pg_temp.pick(seed || 'piece', cardinality(pieces))]
                 FROM 1 + pg_temp.pick(seed || 'place', length(document) + 1) FOR pg_temp.pick(seed || 'cut', 3))
  FROM (SELECT string_to_array('{ } [ ] , : " \ / - + . 0 1 9 e E u d D 8 c t f n a ! # _ é 😀 \" \\ \u \u0000 \u0041 \ud83d \ude00 \x null [] {} "":',
                               ' ') || ARRAY['', '', '', ' ', E'\t', E'\n', E'\r', E'\f', E'\x01', E'\x1f', E'\x7f'] AS pieces) p
$f$;

CREATE TEMP TABLE documents AS
WITH RECURSIVE generations (document, seed, generation) AS (
  SELECT document, document || i, 0
  FROM unnest(ARRAY['0', '-12.50e+3', 'true', '""', '[]', '{}', '[0, -0, 1E5, 0.1e-2, 10]', '[true,false,null]',
                    '{"a": {"b": [1, {"c": null}], "": []}, "d": {}}', ' [ [ ] , { } , [ [ "]" ] ] ] ',
                    '["\"\\\/\b\f\n\r\t", "\u00e9\uFFFF\u0001"]', '["\ud83d\ude00", {"\uDBFF\uDFFF": 1}]',
                    '["a plain string that spans several words, żółć 😀 !#[]"]']) document,
       generate_series(1, 500) i
  UNION ALL
  SELECT pg_temp.mutate(document, seed), md5(seed), generation + 1 FROM generations WHERE generation < 2)
SELECT DISTINCT document FROM generations
UNION
-- Each ASCII character at each place in a word, and after a backslash.
SELECT '["' || repeat('x', place) || before || chr(code) || repeat('y', 9) || '"]'
FROM generate_series(0, 8) place, generate_series(1, 127) code, unnest(ARRAY['', '\']) before;

-- json_strip_nulls unescapes as ->> does; jsonb would also refuse huge numbers.
CREATE FUNCTION pg_temp.parses(document text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  PERFORM json_strip_nulls(document::json);
  RETURN true;
EXCEPTION WHEN data_exception THEN RETURN false;
END $$;

-- Any other error, as when the scanner is the stricter, fails the test.
CREATE FUNCTION pg_temp.publishes(document text, batch boolean) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  IF batch THEN
    PERFORM publish_batch('json_batch', document);
  ELSE
    PERFORM publish('json_single', document);
  END IF;
  RETURN true;
EXCEPTION WHEN data_exception THEN RETURN false;
END $$;

CREATE TEMP TABLE verdicts AS
SELECT row_number() OVER () AS n, document, pg_temp.parses(document) AS parser, pg_temp.publishes(document, false) AS single,
       CASE WHEN document ~ '^[ \t\r\n]*\[' THEN pg_temp.publishes(document, true) END AS batch
FROM documents;
SELECT * FROM verdicts WHERE single <> parser OR batch <> parser;
SELECT parser, count(single) > 1500 AS many, count(batch) > 1000 AS many_arrays FROM verdicts GROUP BY 1 ORDER BY 1;

-- What was accepted is stored unchanged, and arrays are split where the parser splits them.
SELECT ARRAY(SELECT payload::text FROM streams.json_single ORDER BY seq)
     = ARRAY(SELECT document FROM verdicts WHERE parser ORDER BY n) AS unchanged,
       ARRAY(SELECT payload::text FROM streams.json_batch ORDER BY seq)
     = ARRAY(SELECT element::text
             FROM (SELECT * FROM verdicts WHERE batch OFFSET 0) v,
                  json_array_elements(document::json) WITH ORDINALITY e (element, place)
             ORDER BY n, place) AS split_alike;

DROP TABLE streams.json_single, streams.json_batch;
