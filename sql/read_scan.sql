-- A SELECT from read or read_batch alone hands rows on without storing them.
-- It must give what the function gives, however the rows are fetched.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('direct');
SELECT publish_batch('direct', '[1, 2, 3, 4]', '{a, NULL, c, d}');

EXPLAIN (COSTS OFF) SELECT seq FROM read('direct') WHERE key > 'a';
SELECT seq, key, payload, missed FROM read('direct') WHERE key > 'a';
EXPLAIN (COSTS OFF) SELECT payloads FROM read_batch('direct', 1, 2);
SELECT * FROM read_batch('direct', 1, 2);
SELECT n, p FROM read_text(max_events => 2, stream => 'direct') AS r (n, t, k, p) ORDER BY n DESC;
SELECT max(seq), count(*) FROM read('direct', (SELECT 1));

-- These need the function itself.
EXPLAIN (COSTS OFF) SELECT r FROM read('direct') r;
SELECT to_jsonb(r) - 'published_at' AS whole FROM read('direct', 3) r;
SELECT ordinality, seq FROM read('direct', 2) WITH ORDINALITY;
SELECT n, seq FROM generate_series(2, 3) n, read('direct', n) ORDER BY 1, 2;

-- Cursors: backward, abandoned, and held past the commit.
BEGIN;
DECLARE scrolling SCROLL CURSOR FOR SELECT seq FROM read('direct');
FETCH 3 FROM scrolling;
FETCH BACKWARD 1 FROM scrolling;
DECLARE held NO SCROLL CURSOR WITH HOLD FOR SELECT seq FROM read('direct');
FETCH 1 FROM held;
SAVEPOINT s;
DECLARE abandoned CURSOR FOR SELECT seq FROM read('direct');
FETCH 1 FROM abandoned;
ROLLBACK TO s;
COMMIT;
FETCH ALL FROM held;
CLOSE held;

-- A loop may commit, publish and trim as it goes.
DO $$
DECLARE
  event record;
BEGIN
  FOR event IN SELECT seq FROM stream_ring.read('direct') LOOP
    PERFORM stream_ring.publish('direct', to_json(event.seq * 10)), stream_ring.trim_stream('direct', event.seq);
    COMMIT;
  END LOOP;
END $$;
SELECT seq, payload FROM read('direct');

-- EXECUTE on the function is still needed.
CREATE ROLE regress_direct;
GRANT SELECT ON streams.direct TO regress_direct;
BEGIN;
REVOKE EXECUTE ON FUNCTION read FROM PUBLIC;
SET ROLE regress_direct;
SELECT seq FROM read('direct');
ROLLBACK;

SELECT drop_stream('direct');
DROP ROLE regress_direct;
