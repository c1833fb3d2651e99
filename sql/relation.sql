-- A stream as a relation.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('rel'), create_stream('rel_memory', max_bytes => 1048576, payload_type => 'bytea', durable => false);
SELECT attname, atttypid::regtype FROM pg_attribute WHERE attrelid = 'streams.rel'::regclass AND attnum > 0 ORDER BY attnum;

INSERT INTO streams.rel (key, payload) VALUES ('a', '{"n":  1}'), (NULL, '2');
COPY streams.rel (key, payload) FROM stdin;
b	"three"
\N	[4]
\.
INSERT INTO streams.rel (key, payload) SELECT key, payload FROM streams.rel WHERE key = 'a' RETURNING key, payload;
INSERT INTO streams.rel_memory (payload) VALUES ('\x00ff');
COPY streams.rel (seq, key, payload) TO stdout;
COPY streams.rel_memory (seq, payload) TO stdout;

-- They check what publish checks.
INSERT INTO streams.rel (key) VALUES ('no payload');
SELECT pg_temp.sqlstate($$INSERT INTO streams.rel (payload) VALUES ('1'), ('"\u0000"')$$) AS bad_json;
INSERT INTO streams.rel (seq, published_at, payload) VALUES (1, now(), '"a used number"');
\set VERBOSITY sqlstate
COPY streams.rel (payload) FROM stdin;
1
"\ud800
\.
\set VERBOSITY default
SELECT last_seq('rel');

CALL pg_temp.batches('rel', 100, 100, 100);
SELECT trim_stream('rel', 50);
CREATE TEMP TABLE plain AS TABLE streams.rel;
SELECT published_at AS middle FROM plain WHERE seq = 5000 \gset

CREATE FUNCTION pg_temp.examine(query text, OUT rows int, OUT as_table boolean, OUT seeks boolean, OUT sorts boolean)
LANGUAGE plpgsql AS $$
DECLARE
  plan jsonb;
BEGIN
  EXECUTE format('SELECT cardinality(s), s = p FROM (SELECT ARRAY(SELECT seq FROM streams.rel %s) s, ARRAY(SELECT seq FROM plain %1$s) p) a', query)
  INTO rows, as_table;
  EXECUTE 'EXPLAIN (ANALYZE, FORMAT JSON) SELECT * FROM streams.rel ' || query INTO plan;
  seeks = NOT plan @? '$.** ? (@."Relation Name" == "rel" && @."Actual Rows" + @."Rows Removed by Filter" > 300)'
      AND NOT plan @? '$.** ? (@."Relation Name" == "rel" && @."Actual Rows" > 300)';
  sorts = plan @? '$.** ? (@."Node Type" == "Sort")';
END $$;
SELECT query, e.* FROM string_to_table(
$$WHERE seq = 5000
WHERE seq = 50
WHERE seq > 10000
WHERE 10000::smallint <= seq
WHERE seq < 53
WHERE seq BETWEEN 100 AND 110 AND seq <> 105
WHERE seq > 20 AND seq < 10
WHERE seq > 9223372036854775807
WHERE seq < -9223372036854775808
WHERE seq > (SELECT NULL::bigint)
WHERE seq = (SELECT 77)
WHERE published_at = MIDDLE
WHERE published_at > MIDDLE ORDER BY seq LIMIT 2
WHERE published_at < MIDDLE ORDER BY seq DESC LIMIT 2
WHERE published_at >= 'infinity'
ORDER BY seq LIMIT 3
ORDER BY seq DESC LIMIT 150
WHERE seq <= 60 ORDER BY seq DESC
WHERE seq % 1000 = 0 OR seq = 51$$, E'\n') query, pg_temp.examine(replace(query, 'MIDDLE', quote_literal(:'middle'))) e;
SELECT min(seq), max(seq), count(*) FROM streams.rel;

SET plan_cache_mode = force_generic_plan;
PREPARE page (bigint) AS SELECT array_agg(seq) FROM (SELECT seq FROM streams.rel WHERE seq > $1 ORDER BY seq LIMIT 2) s;
EXECUTE page(0);
EXECUTE page(10004);
RESET plan_cache_mode;

BEGIN;
DECLARE c SCROLL CURSOR FOR SELECT seq FROM streams.rel WHERE seq > 100 ORDER BY seq;
MOVE 5 IN c;
FETCH BACKWARD 2 FROM c;
COMMIT;

-- Joins of each kind, and as the source of a write.
CREATE TABLE rel_wanted AS SELECT seq::bigint, 0 AS bytes FROM unnest('{1,51,5000,10005,20000}'::int[]) seq;
ANALYZE rel_wanted;
CREATE TEMP VIEW joined AS SELECT array_agg(r.seq ORDER BY w.seq) FROM rel_wanted w LEFT JOIN streams.rel r USING (seq);
SET enable_hashjoin = off; SET enable_mergejoin = off;
TABLE joined;
SET enable_nestloop = off; RESET enable_mergejoin;
TABLE joined;
SELECT count(*) FROM streams.rel a JOIN streams.rel b ON a.seq = b.seq + 1;
SET enable_mergejoin = off; RESET enable_hashjoin;
TABLE joined;
RESET enable_nestloop; RESET enable_mergejoin;
UPDATE rel_wanted w SET bytes = length(r.payload::text) FROM streams.rel r WHERE r.seq = w.seq;
DELETE FROM rel_wanted w USING streams.rel r WHERE r.seq = w.seq AND r.seq > 10000;
MERGE INTO rel_wanted w USING streams.rel r ON r.seq = w.seq WHEN NOT MATCHED AND r.seq = 52 THEN INSERT VALUES (r.seq, -1);
SELECT w.* FROM rel_wanted w JOIN streams.rel r USING (seq) ORDER BY 1 FOR UPDATE OF w;

-- Where parallel plans are free.
SET parallel_setup_cost = 0; SET parallel_tuple_cost = 0; SET min_parallel_table_scan_size = 0;
SELECT count(*) FROM (SELECT seq FROM streams.rel UNION ALL SELECT seq FROM streams.rel_memory UNION ALL SELECT seq FROM rel_wanted) s;

DROP VIEW joined;
DROP TABLE streams.rel, streams.rel_memory, rel_wanted;
