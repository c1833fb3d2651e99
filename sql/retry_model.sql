-- Random work, failures, repairs and evictions of a shared consumer, against a
-- plain model: each event is done once or lost, and in order per key.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\getenv seed SEED
\if :{?seed}
\else
  \set seed 1
\endif
SELECT FROM setseed(:seed % 1000000 / 1e6);

CREATE TEMP TABLE event (seq bigint PRIMARY KEY, key text, barrier boolean, done boolean NOT NULL DEFAULT false);
CREATE TEMP TABLE lease (id bigint, seqs bigint[]);
CREATE TEMP TABLE told (seq bigint PRIMARY KEY, missed bigint);
CREATE FUNCTION pg_temp.below(n int) RETURNS int LANGUAGE sql RETURN floor(random() * n);

CREATE FUNCTION pg_temp.finish(seqs bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  ASSERT NOT EXISTS (SELECT FROM event WHERE seq = ANY (seqs) AND done), format('done twice: %s', seqs);
  UPDATE event SET done = true WHERE seq = ANY (seqs);
END $$;

-- Claims, and checks that nothing later of a key, or beyond a barrier, has been done or is under lease.
CREATE FUNCTION pg_temp.take(lossless boolean) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  got record;
BEGIN
  SELECT min(c.lease) AS id, array_agg(c.seq) AS seqs, sum(c.missed) AS missed, bool_and(c.payload::text ~ (c.seq || '}+$')) AS whole
  INTO got FROM claim('model', 'w', 1 + pg_temp.below(12), 3600) c;
  IF got.id IS NULL THEN
    RETURN false;
  END IF;
  ASSERT got.whole, 'torn';
  ASSERT NOT EXISTS (
    SELECT FROM event e JOIN event other ON e.key = other.key OR e.barrier OR other.barrier
    WHERE e.seq = ANY (got.seqs)
      AND CASE WHEN other.seq = ANY (got.seqs) THEN other.seq <> e.seq AND e.barrier
               WHEN other.seq > e.seq THEN other.done
               ELSE lossless AND NOT other.done END), format('out of order: %s', got.seqs);
  INSERT INTO lease VALUES (got.id, got.seqs);
  INSERT INTO told VALUES (got.seqs[1], got.missed) ON CONFLICT (seq) DO UPDATE SET missed = excluded.missed;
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

CREATE FUNCTION pg_temp.put(events int) RETURNS void LANGUAGE sql AS $$
  WITH new AS (
    INSERT INTO event
    SELECT seq, CASE WHEN chance > 0.1 THEN 'k' || pg_temp.below(9) END, chance < 0.01
    FROM (SELECT n + (SELECT count(*) FROM event), random() FROM generate_series(1, events) n) r (seq, chance) RETURNING *)
  SELECT count(CASE WHEN barrier THEN pg_temp.barrier('model', seq, pad)
                    ELSE publish('model', format('{"op":"ALTER","schema":"%s","n":%s}', pad, seq), key) END)
  FROM (SELECT *, repeat('x', 12000 * (seq % 4 = 0)::int) AS pad FROM new ORDER BY seq) ordered
$$;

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
    DELETE FROM told WHERE seq = held;
  ELSIF dice < 99 THEN
    PERFORM alter_consumer('model', 'w', partitions => partitions % 5 + 1) FROM consumers WHERE stream = 'model';
    DELETE FROM lease;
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
  COMMIT;
  FOR i IN 1 .. steps LOOP
    IF pg_temp.below(CASE WHEN i % 200 < 40 THEN 3 ELSE 20 END) = 0 THEN
      PERFORM pg_temp.put(1 + pg_temp.below(10));
      COMMIT;
    END IF;
    BEGIN
      PERFORM pg_temp.step(lossless) FROM generate_series(0, pg_temp.below(3));
    EXCEPTION WHEN program_limit_exceeded THEN
    END;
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
  PERFORM drop_stream('model');
END $$;

SET synchronous_commit = off;
CALL pg_temp.run(NULL, 'reject', 600);
CALL pg_temp.run(20, 'drop_oldest', 600);
CALL pg_temp.run(20, 'drop_newest', 600);
