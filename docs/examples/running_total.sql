-- Keeps each customer's total of a captured table; see "A running total" in ../recipes.md.
--
-- Adding up changes takes an exact start, so rebuild_totals counts the table and
-- moves the consumer under one snapshot, which stops no writer.  update_totals
-- calls it after whatever cannot be added up: a TRUNCATE, a migration, a partition
-- that comes or goes, an erased event or a gap.
--
-- Each event must have both columns, so do not add only_changed.  A READ repeats a
-- row that has been counted, so it is left out, and a backfill doubles nothing.
-- Its start mark brings a rebuild, so the totals also come right if someone
-- follows the hint of the alert "gap".

CREATE TABLE invoices (id int PRIMARY KEY, customer int NOT NULL, amount numeric NOT NULL);
INSERT INTO invoices VALUES (1, 7, 10), (2, 8, 5);
CREATE TABLE totals (customer int PRIMARY KEY, total numeric NOT NULL);
SELECT stream_ring.create_stream('invoices');
SELECT stream_ring.create_consumer('invoices', 'totals');
SELECT stream_ring.capture_table('invoices', 'invoices', old_columns => '{customer,amount}');

CREATE PROCEDURE rebuild_totals() LANGUAGE plpgsql AS $$
DECLARE
  exact_seq bigint;
BEGIN
  -- These locks come before the snapshot, so that no other run and no TRUNCATE is under way.
  LOCK totals IN EXCLUSIVE MODE;
  LOCK invoices IN ACCESS SHARE MODE;
  LOOP
    BEGIN
      DELETE FROM totals;
      WITH counted AS (INSERT INTO totals SELECT customer, sum(amount) FROM invoices GROUP BY 1)
      SELECT stream_ring.snapshot_seq('invoices') INTO exact_seq;
      EXIT;
    EXCEPTION WHEN serialization_failure THEN
      PERFORM pg_sleep(0.01);
    END;
  END LOOP;
  PERFORM stream_ring.seek('invoices', 'totals', exact_seq);
END $$;

CREATE PROCEDURE update_totals() LANGUAGE plpgsql AS $$
DECLARE
  stale boolean;
BEGIN
  LOCK totals IN EXCLUSIVE MODE;
  BEGIN
    WITH batch AS (
      SELECT payload, payload->>'op' AS op FROM stream_ring.consume('invoices', 'totals', 10000, auto_ack => true)
    ), added AS (
      INSERT INTO totals
      SELECT (side.value->>'customer')::int, sum(side.sign * (side.value->>'amount')::numeric)
      FROM batch, LATERAL (VALUES (payload->'new', 1), (payload->'old', -1)) side (value, sign)
      WHERE op IN ('INSERT', 'UPDATE', 'DELETE') AND side.value IS NOT NULL
      GROUP BY 1
      ON CONFLICT (customer) DO UPDATE SET total = totals.total + excluded.total)
    SELECT bool_or(op IS NULL OR op NOT IN ('INSERT', 'UPDATE', 'DELETE', 'READ', 'BACKFILL_END')) INTO stale FROM batch;
  EXCEPTION WHEN SQLSTATE 'SR001' THEN
    stale := true;
  END;
  IF stale THEN
    CALL rebuild_totals();
  END IF;
END $$;

CALL rebuild_totals();
