-- The end of a round: every follower catches up, and what it got is compared
-- with what committed.

SET search_path = torture, stream_ring;

CREATE PROCEDURE drain(target text) LANGUAGE plpgsql AS $$
DECLARE
  deadline timestamptz := clock_timestamp() + interval '60 s';
BEGIN
  LOOP
    CONTINUE WHEN take(target, 'reader', 10000) + take(target, 'plain', 10000) + take(target, 'shared', 10000) > 0
      AND clock_timestamp() < deadline;
    EXIT WHEN NOT EXISTS (SELECT FROM delivery_age WHERE stream = target AND consumer IS NOT NULL AND lag_events > 0);
    PERFORM require(clock_timestamp() < deadline, format('stuck: %s shows lag that nobody can get', target));
    COMMIT;
    PERFORM pg_sleep(0.005);
  END LOOP;
END $$;

-- A loss is reported on the next event, so each stream gets a last one.  Age
-- may take that too, and then there is another.
CREATE PROCEDURE catch_up(INOUT txn bigint) LANGUAGE plpgsql AS $$
DECLARE
  target text;
BEGIN
  FOREACH target IN ARRAY ARRAY(SELECT name FROM stream ORDER BY name) LOOP
    CALL drain(target);
    COMMIT;
    FOR attempt IN 1..101 LOOP
      PERFORM require(attempt <= 100, format('stuck: %s delivers no new event', target));
      txn := txn + 1;
      PERFORM put(target, txn, 0, 1, 0);
      COMMIT;
      CALL drain(target);
      COMMIT;
      EXIT WHEN (SELECT count(*) FROM delivery WHERE id / 100000 = txn) >= 3;
    END LOOP;
    PERFORM observe(target), verify_stream(target);
  END LOOP;
END $$;

CREATE VIEW tally AS
WITH published AS (
  SELECT stream, count(*) FILTER (WHERE dedupe_id IS NULL) +
                 count(DISTINCT dedupe_id) FILTER (WHERE used_id IS NULL) AS published
  FROM event LEFT JOIN used_id USING (stream, dedupe_id) GROUP BY stream),
delivered AS (
  SELECT stream, follower, count(*) AS delivered, sum(missed) AS missed, max(seq) AS reached
  FROM delivery GROUP BY stream, follower)
SELECT d.*, published, s.durable, s.on_full, reached - s.last_seq AS numbers,
       CASE d.follower WHEN 'reader' THEN missed ELSE a.lost_events - f.lost_before END AS lost
FROM delivered d
JOIN published USING (stream)
JOIN stream s ON s.name = d.stream
JOIN follower f ON (f.stream, f.name) = (d.stream, d.follower)
LEFT JOIN delivery_age a ON (a.stream, a.consumer) = (d.stream, d.follower);

CREATE FUNCTION is_unknown_position(target text, seq bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  PERFORM read_text(target, seq, 1, on_gap => 'skip');
  RETURN false;
EXCEPTION WHEN SQLSTATE 'SR002' THEN
  RETURN true;
END $$;

-- kind is calm, storm, crash or failover.  Only in a calm round does no COMMIT
-- fail, so only there must the counts be exact.
CREATE FUNCTION violations(kind text, first_txn bigint) RETURNS SETOF text
LANGUAGE sql SET enable_nestloop = off AS $$
  WITH got AS MATERIALIZED (
    SELECT d.*, e.txn, e.key, e.account, e.version, e.dedupe_id FROM delivery d LEFT JOIN event e USING (stream, id)),
  numbered AS MATERIALIZED (
    SELECT DISTINCT stream, seq, published_at, id, txn, account, version, dedupe_id FROM got),
  seen AS (SELECT stream, seq, id FROM numbered UNION TABLE sighting),
  counts AS MATERIALIZED (TABLE tally)

  SELECT format('uncommitted: %s gave event %s at %s', stream, id, seq) FROM numbered WHERE txn IS NULL
  UNION ALL
  SELECT format('duplicated: %s gave event %s to %s %s times', stream, id, follower, count(*))
  FROM got GROUP BY stream, follower, id HAVING count(*) > 1
  UNION ALL
  SELECT format('duplicated: %s kept dedupe id %s twice', stream, dedupe_id)
  FROM numbered LEFT JOIN used_id USING (stream, dedupe_id) WHERE dedupe_id IS NOT NULL
  GROUP BY stream, dedupe_id HAVING count(*) + count(used_id.stream) > 1
  UNION ALL
  SELECT format('renumbered: %s gave number %s to events %s', stream, seq, array_agg(id))
  FROM seen GROUP BY stream, seq HAVING count(*) > 1
  UNION ALL
  SELECT format('renumbered: %s gave event %s numbers %s', stream, id, array_agg(seq))
  FROM seen GROUP BY stream, id HAVING count(*) > 1
  UNION ALL
  SELECT format('renumbered: %s is at %s, but a client saw %s', stream, reached, max(seq))
  FROM sighting JOIN counts USING (stream) WHERE follower = 'reader'
  GROUP BY stream, reached HAVING max(seq) > reached

  UNION ALL
  SELECT format('reordered: %s gave %s to %s after %s', stream, seq, follower, before)
  FROM (SELECT *, lag(seq) OVER (PARTITION BY stream, follower, CASE follower WHEN 'shared' THEN key END
                                 ORDER BY turn) AS before FROM got) g
  JOIN stream s ON s.name = g.stream WHERE seq <= coalesce(before, s.last_seq)
  UNION ALL
  SELECT format('reordered: the time of %s goes back at %s', stream, seq)
  FROM (SELECT *, lag(published_at) OVER (PARTITION BY stream ORDER BY seq) AS before FROM numbered) n
  JOIN stream s ON s.name = n.stream WHERE published_at < coalesce(before, s.last_time)
  UNION ALL
  SELECT format('reordered: %s has version %s of account %s after %s', stream, version, account, before)
  FROM (SELECT *, lag(version) OVER (PARTITION BY stream, account ORDER BY seq) AS before FROM numbered) n
  WHERE version < before
  UNION ALL
  SELECT format('reordered: %s splits or shuffles transaction %s at %s', stream, txn, seq)
  FROM (SELECT *, lag(id) OVER own AS id_before, lag(published_at) OVER own AS time_before,
               lag(txn) OVER (PARTITION BY stream ORDER BY seq) AS txn_before
        FROM numbered WINDOW own AS (PARTITION BY stream, txn ORDER BY seq)) n
  WHERE id_before IS NOT NULL AND (id < id_before OR published_at <> time_before OR txn <> txn_before)

  UNION ALL
  SELECT format('%s: %s of %s got %s of %s events; missed %s, lost_events %s, numbers used %s',
                fault, follower, stream, delivered, published, missed, lost, numbers)
  FROM counts, LATERAL (SELECT CASE
    -- A worker that abandons its lease takes the report of a loss with it.
    WHEN delivered + CASE follower WHEN 'shared' THEN lost ELSE least(lost, missed) END < published
      THEN 'lost silently'
    WHEN on_full = 'reject' AND follower <> 'reader' AND (durable OR kind IN ('calm', 'storm'))
         AND (delivered <> published OR missed <> 0 OR lost <> 0) THEN 'lost under reject'
    WHEN kind = 'calm' AND (delivered + missed <> published OR lost <> missed OR numbers <> published)
      THEN 'miscounted'
    WHEN follower <> 'shared' AND delivered + greatest(lost, missed) > numbers THEN 'miscounted'
    END) f (fault)
  WHERE fault IS NOT NULL

  UNION ALL
  SELECT format('not durable: a client saw event %s of %s at %s', g.id, g.stream, g.seq)
  FROM (SELECT DISTINCT g.* FROM sighting g JOIN stream s ON s.name = g.stream LEFT JOIN event e USING (id)
        WHERE e.id IS NULL AND g.id / 100000 >= first_txn AND (s.durable OR kind IN ('calm', 'storm'))
        OFFSET 0) g
  WHERE kind <> 'failover' OR NOT is_unknown_position(g.stream, g.seq)
  UNION ALL
  SELECT format('stuck: %s is held up by transaction %s', stream, blocking_xid) FROM depth WHERE blocking_xid IS NOT NULL
$$;

CREATE PROCEDURE close_round() LANGUAGE sql AS $$
  UPDATE stream SET (last_seq, last_time) =
    (SELECT max(seq), max(published_at) FROM delivery d WHERE d.stream = name);
  UPDATE follower f SET lost_before = a.lost_events
  FROM delivery_age a WHERE (a.stream, a.consumer) = (f.stream, f.name);
  DELETE FROM used_id WHERE dedupe_id < (SELECT min(dedupe_id) - 1000 FROM event);
  INSERT INTO used_id SELECT stream, dedupe_id FROM event WHERE dedupe_id IS NOT NULL ON CONFLICT DO NOTHING;
  TRUNCATE event, delivery, sighting;
$$;
