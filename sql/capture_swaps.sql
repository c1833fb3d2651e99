-- A capture's options follow both a column and its name.

\pset format unaligned
\pset tuples_only on
SELECT stream_ring.create_stream('changes'), stream_ring.create_consumer('changes', 'test');
CREATE TEMP VIEW news AS
  SELECT concat_ws(' ', payload->>'op', payload->>'table', key, payload->>'new', CASE WHEN payload->>'new' > '' THEN headers END,
                   payload->>'rows_changed')
  FROM stream_ring.consume('changes', 'test', auto_ack => true);
CREATE SCHEMA shop;
SET search_path = shop, stream_ring;

-- Each usual way to change a column's type keeps it excluded.
CREATE TABLE people (id int PRIMARY KEY, card text);
SELECT capture_table('people', 'changes', exclude => '{card}');
ALTER TABLE people DROP card;
INSERT INTO people VALUES (1);
SELECT capture_table('people', 'changes', exclude => '{card}');
ALTER TABLE people ADD card bigint;
INSERT INTO people VALUES (2, 4242);
ALTER TABLE people RENAME card TO old_card;
ALTER TABLE people ADD card text;
INSERT INTO people VALUES (3, 4242, '4242');
ALTER TABLE people ADD new_card numeric;
ALTER TABLE people DROP card;
ALTER TABLE people RENAME new_card TO card;
INSERT INTO people VALUES (4, 4242, 4242);
TABLE news;

-- A call from before a rename would end the exclusion of the renamed column.
ALTER TABLE people RENAME card TO pan;
SELECT capture_table('people', 'changes', exclude => '{card}');
SELECT exclude, capture_table('people', 'changes', exclude => exclude) FROM captures;
TABLE news;
SELECT drop_capture('people', 'changes');

-- A name in columns or headers is taken up by the column that gets it.
CREATE TABLE orders (id int PRIMARY KEY, item text, tenant int, new_item text, new_tenant bigint);
SELECT capture_table('orders', 'changes', columns => '{id,item}', headers => '{tenant}');
ALTER TABLE orders DROP item, DROP tenant;
INSERT INTO orders VALUES (1, 'tea', 7);
ALTER TABLE orders RENAME new_item TO item;
ALTER TABLE orders RENAME new_tenant TO tenant;
INSERT INTO orders VALUES (2, 'tea', 7);
TABLE news;

-- An exclusion prevails over a header or a key that a rename brings together with it.
CREATE TABLE mixed (id int PRIMARY KEY, code text, tenant text, region text, a text, b text, c text);
SELECT capture_table('mixed', 'changes', key => '{code}', headers => '{tenant,region}', exclude => '{a,b,c}');
ALTER TABLE mixed DROP tenant, DROP b, DROP c;
ALTER TABLE mixed RENAME a TO tenant;
ALTER TABLE mixed RENAME region TO b;
ALTER TABLE mixed RENAME code TO c;
INSERT INTO mixed VALUES (1, 'secret', 'secret', 'secret');
TABLE news;

-- What an event trigger writes in the middle of a command obeys the options too.
CREATE TABLE audit (id serial PRIMARY KEY, code text DEFAULT 'k', secret text DEFAULT 'secret');
SELECT capture_table('audit', 'changes', key => '{code}', exclude => '{secret}');
CREATE FUNCTION log_command() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO audit DEFAULT VALUES; END';
CREATE EVENT TRIGGER at_end ON ddl_command_end EXECUTE FUNCTION log_command();
CREATE EVENT TRIGGER at_drop ON sql_drop EXECUTE FUNCTION log_command();
ALTER TABLE audit RENAME secret TO hidden;
ALTER TABLE audit RENAME code TO label;
ALTER TABLE audit DROP hidden, DROP label;
DROP EVENT TRIGGER at_end, at_drop;
TABLE news;

-- After any run of drops, adds and renames, no column that has ever been called
-- card is published, by either kind of trigger or from a partition of any age.
CREATE TABLE managed (id int PRIMARY KEY, card text DEFAULT 'secret', a text, b text) PARTITION BY LIST (id);
CREATE TABLE by_hand (LIKE managed INCLUDING ALL) PARTITION BY LIST (id);
CREATE TABLE managed_rest PARTITION OF managed DEFAULT;
CREATE TABLE by_hand_rest PARTITION OF by_hand DEFAULT;
SELECT capture_table('managed', 'changes', exclude => '{card}', headers => '{a}');
CREATE TRIGGER capture AFTER INSERT ON by_hand FOR EACH ROW
  EXECUTE FUNCTION capture('changes', 'columns=id,card,b', 'exclude=card');
DO $$
DECLARE
  names CONSTANT text[] := '{card,card,a,b,c,d,e,f}';
  one text;
  other text;
  t text;
BEGIN
  FOR i IN 1..150 LOOP
    one := names[1 + get_byte(sha256(i::text::bytea), 0) % 8];
    other := names[1 + get_byte(sha256(i::text::bytea), 1) % 8];
    FOREACH t IN ARRAY '{managed,by_hand}'::text[] LOOP
      BEGIN
        EXECUTE format('ALTER TABLE %I RENAME %I TO %I', t, one, other);
      EXCEPTION
        WHEN undefined_column THEN EXECUTE format('ALTER TABLE %I ADD %I text', t, one);
        WHEN duplicate_column THEN EXECUTE format('ALTER TABLE %I DROP %I', t, one);
      END;
      IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = t::regclass AND attname = 'card') THEN
        EXECUTE format('ALTER TABLE %I ALTER card SET DEFAULT ''secret''', t);
      END IF;
      IF i % 10 = 0 THEN
        EXECUTE format('CREATE TABLE %I PARTITION OF %I FOR VALUES IN (%s)', t || i, t, i);
      END IF;
      EXECUTE format('INSERT INTO %I (id) VALUES (%s)', t, i);
    END LOOP;
  END LOOP;
END
$$;
SELECT count(*) AS events, count(*) FILTER (WHERE concat(key, headers, payload) ~ 'secret') AS leaks
FROM streams.changes WHERE payload->>'op' = 'INSERT' AND payload->>'table' IN ('managed', 'by_hand');

SET client_min_messages = warning;
DROP SCHEMA shop CASCADE;
SELECT stream_ring.drop_stream('changes');
