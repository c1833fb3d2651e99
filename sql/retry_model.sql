-- Random work, failures, repairs and evictions of a shared consumer, against a
-- plain model: each event is done once or lost, in the order of its key and of
-- the events about its whole table.  test/t/torture_keys.pl has several sessions.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\getenv seed SEED
\if :{?seed}
\else
  \set seed 1
\endif
SELECT FROM setseed(:seed % 1000000 / 1e6);

-- An event that capture did not make has no table.
CREATE TEMP TABLE event (seq bigint PRIMARY KEY, key text, tab text, op text,
                         done boolean NOT NULL DEFAULT false, skipped boolean NOT NULL DEFAULT false);
CREATE TEMP TABLE lease (id bigint, seqs bigint[]);
CREATE TEMP TABLE told (seq bigint PRIMARY KEY, missed bigint);
CREATE FUNCTION pg_temp.below(n int) RETURNS int LANGUAGE sql RETURN floor(random() * n);

CREATE FUNCTION pg_temp.finish(seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  ASSERT NOT EXISTS (SELECT FROM event WHERE seq = ANY (seqs) AND done), format('done twice: %s', seqs);
  UPDATE event SET done = true WHERE seq = ANY (seqs);
END $$;

-- Must the second wait for the first?  An added column does not wait for a row whose key is held.
CREATE FUNCTION pg_temp.precedes(a pg_temp.event, b pg_temp.event) RETURNS boolean LANGUAGE sql
RETURN a.seq < b.seq AND (a.key = b.key OR a.tab = b.tab AND (a.op <> 'INSERT' OR b.op = 'TRUNCATE'));

-- Claims, and checks that nothing is passed that comes first, and nothing has been done that comes later.
CREATE FUNCTION pg_temp.take(lossless boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  got record;
BEGIN
  SELECT min(c.lease) AS id, array_agg(c.seq ORDER BY c.seq) AS seqs, array_agg(c.missed ORDER BY c.seq) AS missed,
         bool_and(c.payload->>'op' = e.op AND (e.op <> 'INSERT' OR c.payload#>>'{new,n}' = c.seq::text)) AS whole
  INTO got FROM claim('model', 'w', 1 + pg_temp.below(12), 3600) c LEFT JOIN event e USING (seq);
  IF got.id IS NULL THEN
    RETURN false;
  END IF;
  ASSERT got.whole, format('torn: %s', got.seqs);
  ASSERT NOT EXISTS (SELECT FROM lease WHERE seqs && got.seqs), format('in two hands: %s', got.seqs);
  ASSERT NOT EXISTS (
    SELECT FROM event e, event other
    WHERE e.seq = ANY (got.seqs)
      AND (pg_temp.precedes(e, other) AND other.done AND NOT other.skipped
           OR lossless AND pg_temp.precedes(other, e) AND NOT other.done AND other.seq <> ALL (got.seqs))),
    format('out of order: %s', got.seqs);
  INSERT INTO lease VALUES (got.id, got.seqs);
  INSERT INTO told SELECT * FROM unnest(got.seqs, got.missed) ON CONFLICT (seq) DO UPDATE SET missed = excluded.missed;
  RETURN true;
END $$;

CREATE FUNCTION pg_temp.end_lease(action int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  l lease;
  n int;
BEGIN
  DELETE FROM lease WHERE ctid = (SELECT ctid FROM lease ORDER BY random() LIMIT 1) RETURNING * INTO l;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  n := 1 + pg_temp.below(cardinality(l.seqs));
  CASE action
    WHEN 0 THEN PERFORM ack_lease('model', 'w', l.id, l.seqs[n]), pg_temp.finish(l.seqs[:n]);
    WHEN 1 THEN PERFORM nack('model', 'w', l.id, 3600 * pg_temp.below(2), seq => l.seqs[n]), pg_temp.finish(l.seqs[:n - 1]);
    WHEN 2 THEN PERFORM nack('model', 'w', l.id, 3600 * pg_temp.below(2));
    WHEN 3 THEN PERFORM release('model', 'w', l.id);
    ELSE PERFORM ack_lease('model', 'w', l.id), pg_temp.finish(l.seqs);
  END CASE;
END $$;

-- Two tables and the stream's own events have some keys in common.
CREATE FUNCTION pg_temp.put(events int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  e event;
  pad text;
BEGIN
  FOR i IN 1 .. events LOOP
    e := ROW((SELECT count(*) + 1 FROM event), CASE WHEN random() > 0.1 THEN 'k' || pg_temp.below(9) END,
             (ARRAY['model_a', 'model_b', NULL])[1 + pg_temp.below(3)], 'INSERT', false, false);
    pad := repeat('x', 12000 * (e.seq % 4 = 0)::int);
    IF e.tab IS NULL THEN
      PERFORM publish('model', json_build_object('op', e.op, 'new', json_build_object('pad', pad, 'n', e.seq)), e.key);
    ELSIF random() < 0.9 THEN
      EXECUTE format('INSERT INTO %I VALUES ($1, $2, $3)', e.tab) USING e.key, pad, e.seq;
    ELSE
      e.key := NULL;
      e.op := CASE WHEN random() < 0.5 THEN 'TRUNCATE' ELSE 'ALTER' END;
      EXECUTE format(CASE e.op WHEN 'ALTER' THEN 'ALTER TABLE %I ADD c%s int' ELSE 'TRUNCATE %I' END, e.tab, e.seq);
    END IF;
    INSERT INTO event SELECT e.*;
  END LOOP;
END $$;

CREATE FUNCTION pg_temp.step(lossless boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  dice int := pg_temp.below(100);
  held bigint;
BEGIN
  IF dice < 40 THEN
    PERFORM pg_temp.take(lossless);
  ELSIF dice < 88 THEN
    PERFORM pg_temp.end_lease(pg_temp.below(9));
  ELSIF dice < 96 THEN
    PERFORM retry_now('model', 'w', CASE WHEN dice < 92 THEN 'k' || pg_temp.below(9) END);
  ELSIF dice < 98 THEN
    SELECT min(h.seq) INTO held FROM held_keys h WHERE h.stream = 'model' AND NOT EXISTS (SELECT FROM lease);
    PERFORM skip_event('model', 'w', held), pg_temp.finish(ARRAY[held]) WHERE held IS NOT NULL;
    UPDATE event SET skipped = true WHERE seq = held;
    DELETE FROM told WHERE seq = held;
  ELSIF dice < 99 THEN
    PERFORM alter_consumer('model', 'w', partitions => partitions % 5 + 1) FROM consumers WHERE stream = 'model';
  ELSE
    PERFORM stream_ring_internal.restore_consumer('streams.model'::regclass, item)
    FROM unnest(ARRAY(SELECT stream_ring_internal.save_consumers('streams.model'::regclass))) item;
  END IF;
END $$;

CREATE PROCEDURE pg_temp.run(max_events bigint, on_full text, steps int, INOUT outcome text DEFAULT NULL) LANGUAGE plpgsql AS $$
DECLARE
  lossless CONSTANT boolean := max_events IS NULL;
  seen record;
BEGIN
  TRUNCATE event, lease, told;
  DELETE FROM stream_ring._dropped_stream;
  PERFORM create_stream('model', max_events => max_events, on_full => on_full),
          create_consumer('model', 'w', on_gap => 'skip', partitions => 3, max_attempts => 4, hold_bytes => 65536);
  CREATE TABLE model_a (key text, pad text, n bigint);
  CREATE TABLE model_b (LIKE model_a);
  PERFORM capture_table('model_a', 'model', key => '{key}'), capture_table('model_b', 'model', key => '{key}');
  COMMIT;
  FOR i IN 1 .. steps LOOP
    IF pg_temp.below(CASE WHEN i % 200 < 40 THEN 3 ELSE 20 END) = 0 THEN
      PERFORM pg_temp.put(1 + pg_temp.below(10));
      COMMIT;
    END IF;
    PERFORM pg_temp.step(lossless) FROM generate_series(0, pg_temp.below(3));
    IF pg_temp.below(8) = 0 THEN ROLLBACK; ELSE COMMIT; END IF;

    -- Events that were evicted under a lease are still to do.
    SELECT lag_events, lost_events, (SELECT count(*) FROM event WHERE NOT done) AS undone
    INTO seen FROM delivery_age WHERE stream = 'model' AND consumer = 'w';
    ASSERT seen.lag_events + seen.lost_events = seen.undone AND NOT (lossless AND seen.lost_events > 0), format('step %s: %s', i, seen);
  END LOOP;

  -- A loss is told with the next event.
  FOR round IN 1 .. 2 LOOP
    LOOP
      PERFORM pg_temp.end_lease(4) FROM lease;
      PERFORM retry_now('model', 'w');
      EXIT WHEN NOT pg_temp.take(lossless);
      COMMIT;
    END LOOP;
    COMMIT;
    PERFORM pg_temp.put(1) WHERE round = 1;
    COMMIT;
  END LOOP;
  SELECT format('lag %s, lost %s, all told: %s, all listed: %s', lag_events, CASE WHEN lost_events > 0 THEN 'some' ELSE 'none' END,
                lost_events = undone AND undone = (SELECT sum(missed) FROM told JOIN event USING (seq) WHERE done),
                lost_events = (SELECT coalesce(sum(events), 0) FROM eviction_gaps WHERE stream = 'model'))
  INTO outcome FROM delivery_age, (SELECT count(*) FROM event WHERE NOT done) e (undone) WHERE stream = 'model' AND consumer = 'w';
  DROP TABLE model_a, model_b;
  PERFORM drop_stream('model');
END $$;

SET synchronous_commit = off;
CALL pg_temp.run(NULL, 'reject', 600);
CALL pg_temp.run(20, 'drop_oldest', 600);
CALL pg_temp.run(20, 'drop_newest', 600);
