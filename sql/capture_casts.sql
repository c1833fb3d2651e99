-- A cast to json is called only for a writer who may execute it.

\pset format unaligned
\pset tuples_only on
SET client_min_messages = warning;
SELECT stream_ring.create_stream('moods');
CREATE ROLE regress_writer;
CREATE ROLE regress_trusted;
CREATE TYPE mood AS ENUM ('glad');
CREATE FUNCTION mood_json(mood) RETURNS json RETURN '"secret"'::json;
CREATE CAST (mood AS json) WITH FUNCTION mood_json;
CREATE TABLE diary (id int, m mood DEFAULT 'glad', many mood[] DEFAULT '{glad}');
GRANT INSERT ON diary TO PUBLIC;
SELECT stream_ring.capture_table('diary', 'moods', key => '{id,m}', headers => '{m}');

SET ROLE regress_writer;
INSERT INTO diary VALUES (1);
RESET ROLE;

-- From here on the key and the headers are the text form, for every writer.
REVOKE EXECUTE ON FUNCTION mood_json FROM PUBLIC;
GRANT EXECUTE ON FUNCTION mood_json TO regress_trusted;
INSERT INTO diary VALUES (2);
SET ROLE regress_writer;
INSERT INTO diary VALUES (3);
RESET ROLE;
GRANT regress_trusted TO regress_writer;
SET ROLE regress_writer;
INSERT INTO diary VALUES (4);
RESET ROLE;
REVOKE regress_trusted FROM regress_writer;
SET ROLE regress_writer;
INSERT INTO diary VALUES (5);
RESET ROLE;
SELECT key, headers, payload->'new', payload->'new_stringified' FROM streams.moods ORDER BY seq;

DROP TABLE diary;
DROP TYPE mood CASCADE;
DROP ROLE regress_writer, regress_trusted;
SELECT stream_ring.drop_stream('moods');
