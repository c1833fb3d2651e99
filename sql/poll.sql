-- A poll reports a gap whatever else it asks, and no other query does.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

-- Events 1 to 5 are trimmed from one stream.  The other has dropped 6 and 7.
SELECT create_stream('trimmed'), create_stream('holed', max_events => 5, on_full => 'drop_newest');
SELECT pg_temp.fill('trimmed', 10), pg_temp.fill('holed', 7);
SELECT trim_stream('trimmed', 5), alter_stream('holed', max_events => 100);
SELECT pg_temp.fill('holed', 3);
CREATE TEMP TABLE wanted AS SELECT 9::bigint AS n;
CREATE TEMP VIEW events AS SELECT seq, key FROM streams.trimmed;

CREATE FUNCTION pg_temp.gives(query text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  result text;
BEGIN
  EXECUTE format('SELECT ARRAY(%s)', query) INTO result;
  RETURN result;
EXCEPTION WHEN OTHERS THEN
  RETURN SQLSTATE;
END $$;

CREATE TEMP VIEW results AS SELECT pg_temp.gives(query), query FROM string_to_table(
$$SELECT seq FROM streams.trimmed WHERE seq > 2 ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND published_at > '2000-01-01' ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND published_at > now() ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND published_at < '2000-01-01' ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND seq <= 8 ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND seq >= 8 ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND key = 'none' ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND seq IN (TABLE wanted) ORDER BY seq
SELECT seq FROM events WHERE seq > 2 ORDER BY seq, key
SELECT seq FROM streams.trimmed WHERE seq > 5 AND seq >= 9 ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 5 AND seq >= 1000 ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 1000 AND published_at > '2000-01-01' ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 0 AND seq >= 3 AND seq < 8 ORDER BY seq
SELECT min(seq) FROM streams.trimmed WHERE seq > 2
SELECT max(seq) FROM streams.trimmed WHERE seq > 2
SELECT (SELECT min(seq) FROM streams.trimmed WHERE seq > 2)
SELECT max(n) FROM wanted WHERE n > (SELECT seq FROM streams.trimmed WHERE seq > 2 ORDER BY seq LIMIT 1)
SELECT seq FROM streams.trimmed WHERE seq > 2 ORDER BY seq DESC LIMIT 1
SELECT seq FROM streams.trimmed JOIN wanted ON seq > n - 7 ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 AND seq = 9 ORDER BY seq
SELECT seq FROM streams.trimmed WHERE seq > 2 ORDER BY seq NULLS FIRST
SELECT seq FROM streams.trimmed WHERE seq > 2 AND published_at = now() ORDER BY published_at
SELECT seq FROM streams.trimmed WHERE seq > 0 ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 0 ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 0 AND seq >= 9 ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 2 ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 5 ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 2 AND seq >= 9 ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 2 AND seq <= 5 AND key = 'none' ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 2 AND seq IN (TABLE wanted) ORDER BY seq
SELECT seq FROM streams.holed WHERE seq > 7 AND seq IN (TABLE wanted) ORDER BY seq$$, E'\n') query;
TABLE results \g (format=unaligned)

-- The kind of join changes nothing.
CREATE TEMP TABLE usual AS TABLE results;
SET enable_nestloop = off;
TABLE results EXCEPT TABLE usual;
RESET enable_nestloop;
SET enable_hashjoin = off;
SET enable_mergejoin = off;
TABLE results EXCEPT TABLE usual;

DROP VIEW events;
DROP TABLE streams.trimmed, streams.holed;
