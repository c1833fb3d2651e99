-- Keeps search_index equal to the captured table products; see "Recovering from a
-- gap" in ../recipes.md.  Each call of index_products applies a batch of events.
--
-- It follows one table, and search_index has the columns that a partition's or a
-- backfill's condition may test.  The stream keeps only ten events, to show a gap.

CREATE TABLE products (id int PRIMARY KEY, name text);
CREATE TABLE search_index (id int PRIMARY KEY, name text, seq bigint);
SELECT stream_ring.create_stream('products', max_events => 10);
SELECT stream_ring.create_consumer('products', 'indexer');
SELECT stream_ring.capture_table('products', 'products');

CREATE TABLE start_marks (seq bigint);
CREATE PROCEDURE index_products() LANGUAGE plpgsql AS $$
DECLARE
  e record;
  meant text;
BEGIN
  FOR e IN SELECT * FROM stream_ring.consume('products', 'indexer', auto_ack => true) LOOP
    meant := coalesce(e.payload->>'condition', 'true');
    CASE coalesce(e.payload->>'op', 'erased')
      WHEN 'INSERT', 'UPDATE', 'READ' THEN
        INSERT INTO search_index VALUES (e.key::int, e.payload->'new'->>'name', e.seq)
        ON CONFLICT (id) DO UPDATE SET name = excluded.name, seq = excluded.seq;
      WHEN 'DELETE', 'erased' THEN DELETE FROM search_index WHERE id = e.key::int;
      WHEN 'TRUNCATE' THEN EXECUTE format('DELETE FROM search_index WHERE %s', meant);
      WHEN 'BACKFILL_START' THEN INSERT INTO start_marks VALUES (e.seq);
      WHEN 'BACKFILL_END' THEN
        EXECUTE format('DELETE FROM search_index WHERE seq < $1 AND (%s)', meant)
        USING (SELECT max(seq) FROM start_marks WHERE seq < e.seq);
      ELSE NULL;
    END CASE;
  END LOOP;
END $$;
