-- The audit: every place that holds a stream's data, with its bound.
--
-- The rows come from a function, whose plans are cached, because planning them
-- as one query would take longer than the rest of the view's work.

CREATE TYPE _audit_row AS (
  point text, kind text, bound bigint, in_use bigint, unit text, when_full text,
  declared boolean, verdict text, detail text);
COMMENT ON TYPE _audit_row IS 'internal: a row of the view audit';

CREATE FUNCTION stream_ring_internal.audit_delivery(
  capacity bigint, drain_rate double precision, age_limit double precision, max_delivery_seconds double precision)
RETURNS _audit_row LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  drain double precision := CASE WHEN drain_rate >= 0.001 THEN drain_rate END;
  worst double precision := least(capacity / drain, age_limit);
  result stream_ring._audit_row := ROW('delivery age', 'check', ceil(max_delivery_seconds), ceil(least(worst, 1e18)),
                                       'seconds', NULL, true, 'pass', NULL);
BEGIN
  IF worst = age_limit AND worst <= max_delivery_seconds THEN
    result.detail := format('No event is served after %s s.', age_limit::numeric);
  ELSIF capacity / drain IS NULL THEN
    result.in_use := NULL;
    result.verdict := 'unknown';
    result.detail := CASE WHEN drain IS NULL THEN 'No drain rate is known: run a consumer or a soak.'
                          ELSE 'No event size is known: publish some events or set max_events.' END;
  ELSE
    result.verdict := CASE WHEN worst <= max_delivery_seconds THEN 'pass' ELSE 'fail' END;
    result.detail := format('A full stream of %s events takes %s s to drain at %s a second.',
                            capacity, round((capacity / drain)::numeric, 1), round(drain::numeric, 1));
  END IF;
  RETURN result;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.audit_delivery IS 'internal: whether capacity over drain rate meets max_delivery_seconds';

CREATE FUNCTION stream_ring_internal.stream_audit(relid oid, stages _stage[], soak _soak_result)
RETURNS SETOF _audit_row LANGUAGE plpgsql ROWS 10 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  s record;
  g stream_ring._stage;
  chosen boolean;
  soak_applies boolean;
  fault text;
BEGIN
  SELECT t.retention_seconds, t.max_bytes, t.max_events, t.on_full, t.durable, t.max_delivery_seconds,
         t.dedupe_ids, t.declared, t.compression, t.stored_bytes, t.published_events, t.max_scheduled_bytes, m.measured_bytes, m.measured_events,
         m.journal_bytes, m.journal_limit_bytes, m.dedupe_bytes, m.dedupe_in_use, m.gap_entries, m.history_entries,
         d.bytes, d.events, c.*
  INTO s
  FROM stream_ring_internal.stream_status(relid) t, stream_ring_internal.stream_internals(relid) m, stream_ring_internal.stream_depth(relid) d,
       (SELECT count(*) AS readers,
               count(consumer) AS consumer_rows, count(partitions) AS shared, sum(partitions) AS partitions,
               sum(leased_events) AS leased_events, sum(step_bytes) AS step_bytes,
               sum(hold_bytes) AS hold_bytes, sum(held_bytes) AS held_bytes,
               count(dead_letter) AS senders, bool_or(lost_events > 0) AS any_loss,
               min(drain_rate) AS drain_rate,
               min(drain_rate) FILTER (WHERE delivery_age >= interval '1 second') AS lagging_drain_rate
        FROM stream_ring_internal.consumer_status(relid)) c;
  IF NOT FOUND THEN
    RETURN;
  ELSIF s.any_loss THEN
    s.gap_entries := s.gap_entries + (SELECT count(*) FROM stream_ring_internal.stream_gaps(relid));
  END IF;

  chosen := s.declared @> '{retention_seconds,max_bytes,on_full}';
  RETURN NEXT ROW('ring', 'hold', s.max_bytes, s.bytes, 'bytes', s.on_full,
    chosen, CASE WHEN chosen THEN 'pass' ELSE 'fail' END,
    CASE WHEN chosen THEN concat('Also bounded by retention_seconds ', s.retention_seconds::numeric,
                                 ' and max_events ' || s.max_events, '.')
         ELSE 'Left to its default: ' || concat_ws(', ',
           CASE WHEN 'retention_seconds' <> ALL (s.declared) THEN 'retention_seconds' END,
           CASE WHEN 'max_bytes' <> ALL (s.declared) THEN 'max_bytes' END,
           CASE WHEN 'on_full' <> ALL (s.declared) THEN 'on_full' END) || '.  Choose with stream_ring.alter_stream.'
    END)::stream_ring._audit_row;
  RETURN NEXT ROW('journal', 'hold', s.journal_limit_bytes, s.journal_bytes, 'bytes', 'reuses the pages of evicted events',
    'max_bytes' = ANY (s.declared), 'pass',
    CASE WHEN s.durable THEN 'The stream''s file; its bound follows from max_bytes.'
         ELSE 'The stream is memory-only, so its file holds no events.' END)::stream_ring._audit_row;
  RETURN NEXT ROW('pending transaction', 'hold',
    CASE WHEN s.on_full = 'reject' AND s.compression = 'none' THEN s.max_bytes
         ELSE greatest(2 * s.max_bytes, 1::bigint << 36) END, NULL, 'bytes',
    'raises an error', NULL, 'pass',
    'Per transaction: work_mem in memory (twice that over all streams), the rest in a temporary file under temp_file_limit.'
    )::stream_ring._audit_row;
  RETURN NEXT ROW('dedupe window', 'hold', s.dedupe_ids, s.dedupe_in_use, 'ids', 'forgets the oldest id',
    CASE WHEN s.dedupe_ids > 0 THEN true END, 'pass',
    CASE WHEN s.dedupe_ids > 0 THEN format('Takes %s of the pool.', pg_size_pretty(s.dedupe_bytes))
         ELSE 'The stream keeps no ids.' END)::stream_ring._audit_row;
  RETURN NEXT ROW('scheduled events', 'hold', s.max_scheduled_bytes, (SELECT bytes FROM stream_ring_internal.scheduled_bytes(relid)),
    'bytes', 'raises an error', CASE WHEN 'max_scheduled_bytes' = ANY (s.declared) THEN true END, 'pass',
    'Each counts for its content and 200 bytes, and leaves a dead row until the next vacuum.')::stream_ring._audit_row;
  RETURN NEXT ROW('consumer rows', 'hold', 10000, s.consumer_rows, 'rows', 'refuses a new consumer',
    NULL, 'pass',
    'One for each consumer.  Each ack also leaves a dead row of up to 400 bytes until the oldest snapshot ends.'
    )::stream_ring._audit_row;
  IF s.shared > 0 THEN
    -- An event takes at least 2 bytes of the stream, unless it is compressed.
    RETURN NEXT ROW('steps', 'hold',
      least(s.shared * (2::numeric * coalesce(s.max_events, greatest(s.events, s.max_bytes / 2)) + 600 * 10000) +
            600 * (s.partitions + s.leased_events), 1e18), s.step_bytes, 'bytes', 'ends the empty leases that expire first', NULL, 'pass',
      'For each shared consumer, about 2 bytes for each retained event, and 600 for each event in hand and each of 10000 empty leases.'
      )::stream_ring._audit_row;
    RETURN NEXT ROW('consumer memory', 'hold', pg_size_bytes(current_setting('stream_ring.consumer_memory')), NULL, 'bytes',
      'a consumer looks no further ahead', NULL, 'pass',
      'stream_ring.consumer_memory, for the whole server.  One consumer may use three quarters.')::stream_ring._audit_row;
    RETURN NEXT ROW('held events', 'hold', s.hold_bytes, s.held_bytes, 'bytes', 'sends dead letters, or leaves events in the stream',
      NULL, 'pass', 'The hold_bytes of its shared consumers, for failed and snoozed events and later ones of their keys.  '
                    'The failing key that holds most gives up its oldest.')::stream_ring._audit_row;
  END IF;
  IF s.senders > 0 THEN
    RETURN NEXT ROW('letter digests', 'hold', 100000 * s.senders, NULL, 'rows', 'forgets the oldest', NULL, 'pass',
      'For redrive.  Besides these, a consumer keeps one for each event that its dead-letter stream has.')::stream_ring._audit_row;
  END IF;
  RETURN QUERY
  SELECT 'ended captures', 'hold', 100::bigint, count(*) FILTER (WHERE c.ended), 'rows', 'forgets the oldest', NULL::boolean,
         'pass', 'Besides these, each captured table has one row of state, one for its backfill, and one for each unlogged part.  '
                 'Each partition and consumer that waits for a backfill has one more, or two while one runs.'
  FROM stream_ring._capture_state c WHERE c.stream = stream_audit.relid HAVING count(*) > 0;
  RETURN NEXT ROW('gap list', 'hold', 33 + 16 * s.readers, s.gap_entries, 'entries', 'merges the oldest entries',
    NULL, 'pass', '33 entries for the stream, and 16 per consumer.')::stream_ring._audit_row;
  RETURN NEXT ROW('history', 'hold', 60, s.history_entries, 'periods', 'overwrites the oldest period',
    NULL, 'pass', 'The rows of stream_ring.depth_history.')::stream_ring._audit_row;
  RETURN NEXT ROW('dropped names', 'hold', 100000, NULL, 'rows', 'merges the lowest numbers',
    NULL, 'pass', 'The last numbers of dropped streams, for the whole database.')::stream_ring._audit_row;
  RETURN NEXT ROW('read buffers', 'hold', 16 * 1024 * 1024 + 64 * 1024, NULL, 'bytes', 'ends the call',
    NULL, 'pass', 'Per call: its max_bytes argument (16 MB by default) plus one batch.')::stream_ring._audit_row;

  IF soak.passed IS NOT NULL THEN
    soak_applies := soak.settings = stream_ring_internal.soak_settings(s.retention_seconds, s.max_bytes, s.max_events,
      s.on_full, s.durable, s.max_delivery_seconds, s.dedupe_ids, s.compression);
  END IF;
  -- A consumer that keeps up drains only as fast as events arrive, so the rate
  -- stated for the soak stands unless a lagging consumer shows a lower one.
  IF soak_applies THEN
    s.drain_rate := least(s.lagging_drain_rate, greatest(s.drain_rate, soak.drain_per_second));
  END IF;
  IF s.max_delivery_seconds IS NULL THEN
    RETURN NEXT ROW('delivery age', 'check', NULL, NULL, 'seconds', NULL, false, 'unknown',
      'Set max_delivery_seconds to the delivery age that consumers need.')::stream_ring._audit_row;
  ELSE
    RETURN NEXT stream_ring_internal.audit_delivery(
      least(s.max_events, s.max_bytes / coalesce(s.measured_bytes::double precision / nullif(s.measured_events, 0),
                                                 nullif(s.stored_bytes / nullif(s.published_events, 0), 0)))::bigint,
      s.drain_rate, CASE WHEN s.on_full <> 'reject' THEN s.retention_seconds END, s.max_delivery_seconds);
  END IF;
  RETURN NEXT ROW('soak', 'check', NULL, NULL, NULL, NULL, NULL,
    CASE WHEN soak_applies IS NOT TRUE THEN 'unknown' WHEN soak.passed THEN 'pass' ELSE 'fail' END,
    CASE WHEN soak_applies THEN concat(to_char(soak.finished_at AT TIME ZONE 'UTC', 'YYYY-MM-DD: '), soak.detail)
         WHEN NOT soak_applies THEN 'The settings have changed since the last soak.'
         ELSE 'No soak has reached the bound: CALL stream_ring.soak.' END)::stream_ring._audit_row;

  FOREACH g IN ARRAY coalesce(stages, '{}') LOOP
    fault := CASE WHEN g.bound IS NULL THEN 'It has no bound.'
                  WHEN g.unit = 'seconds' THEN 'A bound in time alone grows with the input rate.'
                  WHEN g.grows_with_rate THEN 'Its bound grows with the input rate.'
                  WHEN g.when_full IS NULL THEN 'It does not say what happens when it is full.' END;
    RETURN NEXT ROW(g.stage, 'stage', g.bound, NULL, g.unit, g.when_full, g.bound IS NOT NULL AND g.when_full IS NOT NULL,
      CASE WHEN fault IS NULL THEN 'pass' ELSE 'fail' END, fault)::stream_ring._audit_row;
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.stream_audit IS 'internal: rows of the view audit';

CREATE VIEW audit AS
SELECT s.stream, f.*
FROM _stream s LEFT JOIN _budget b ON b.stream = s.relid, stream_ring_internal.stream_audit(s.relid, b.stages, b.soak) f
WHERE NOT stream_ring_internal.is_scratch(s.stream);
COMMENT ON VIEW audit IS 'every place that holds a stream''s data, its bound, and whether the budget holds';
