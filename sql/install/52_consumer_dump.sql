-- Consumers in a dump.  Each of their rows is one JSON item, which names its
-- kind.  A consumer's own item comes before the others, and has its definition
-- too.  The members that save_consumers and restore_consumer list are part of the
-- format of 90_dump.sql, and stay as they are when a table's columns change.
-- Steps come in the order in which they happened, and a restore numbers them anew.

CREATE FUNCTION stream_ring_internal.saved_definitions(relid oid)
RETURNS TABLE (consumer text, settings text, owner text, dead_letter text, handler text)
AS 'MODULE_PATHNAME', 'sr_saved_definitions' LANGUAGE C STABLE STRICT;
COMMENT ON FUNCTION stream_ring_internal.saved_definitions IS 'internal: the definitions of a stream''s consumers';

CREATE FUNCTION stream_ring_internal.saved_rows(relid oid, kind anyelement) RETURNS SETOF anyelement
AS 'MODULE_PATHNAME', 'sr_saved_rows' LANGUAGE C STABLE;
COMMENT ON FUNCTION stream_ring_internal.saved_rows IS 'internal: a stream''s rows of one of the consumers'' tables';

CREATE FUNCTION stream_ring_internal.save_consumers(relid oid) RETURNS SETOF jsonb
LANGUAGE sql STABLE STRICT
SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 SET timezone = 'UTC' SET bytea_output = hex AS $$
  SELECT jsonb_build_object(
    'kind', 'consumer', 'consumer', d.consumer, 'settings', d.settings, 'owner', d.owner, 'dead_letter', d.dead_letter,
    'handler', d.handler, 'position', to_jsonb(c) - 'consumer')
  FROM stream_ring_internal.saved_definitions(relid) d
       LEFT JOIN (SELECT consumer, acked_seq, lost_events, counted_through, created_at, unread_since, last_ack_at,
                         drain_rate, buried_events, redriven_events, redriven_seq
                  FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._consumer)) c ON c.consumer = d.consumer
  UNION ALL
  SELECT item
  FROM (SELECT i.consumer, to_jsonb(i) FROM (
          SELECT 'gap' AS kind, consumer, first_seq, last_seq, events, reason, first_published_at, last_published_at, detected_at
          FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._gap)) i
        UNION ALL
        SELECT i.consumer, to_jsonb(i) FROM (
          SELECT 'held' AS kind, consumer, seq, verdict, attempts, retry_at, stored_at, missed, error, redriven, trimmed,
                 CASE WHEN has_order THEN line END AS line, CASE WHEN has_order THEN tables END AS tables,
                 copied, published_at, txn, last_in_txn, key, headers, text_payload, bytea_payload
          FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._held),
               -- A copy tells its own order, unless it may have lost its key to an erasure.
               LATERAL (SELECT NOT copied OR num_nonnulls(key, text_payload, bytea_payload) = 0) o (has_order)) i
        UNION ALL
        SELECT i.consumer, to_jsonb(i) FROM (
          SELECT 'letter' AS kind, consumer, number, seq, sent_at, key_hash, digest, returned
          FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._letter)) i) r (consumer, item)
  WHERE r.consumer IN (
    SELECT c.consumer FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._consumer) c
    WHERE c.consumer IN (SELECT d.consumer FROM stream_ring_internal.saved_definitions(relid) d))
  UNION ALL
  -- The kinds are those of StepKind: 0 is free, and 6 a plain consumer's delivery.
  SELECT to_jsonb(i) FROM (
    SELECT 'step' AS kind, consumer, s.kind AS step, CASE WHEN s.kind = 6 THEN number END AS through, folded, at, lease, until,
           missed, lost_events, buried_events, untold_events, last_ack_at, drain_rate, failed_at, error, worker,
           seqs, lines, tables, passed
    FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._step) s
    WHERE s.kind <> 0 AND (s.consumer, s.run) IN (
      SELECT c.consumer, c.run FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._consumer) c
      WHERE c.consumer IN (SELECT d.consumer FROM stream_ring_internal.saved_definitions(relid) d))
    ORDER BY s.consumer, s.number, s.slot) i
$$;
COMMENT ON FUNCTION stream_ring_internal.save_consumers IS 'internal: a stream''s consumers as small items, for pg_dump';

CREATE FUNCTION stream_ring_internal.restore_definition(
  relid oid, consumer text, settings text, owner text, dead_letter text, handler text, "position" _consumer)
RETURNS void AS 'MODULE_PATHNAME', 'sr_restore_definition' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.restore_definition IS 'internal: creates or replaces a saved consumer';

CREATE FUNCTION stream_ring_internal.restore_row(relid oid, saved anyelement) RETURNS void
AS 'MODULE_PATHNAME', 'sr_restore_row' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.restore_row IS 'internal: gives a restored consumer one more of its rows';

-- A missing member counts as zero.  The columns that are given as NULL are worked
-- out from the others, or mean nothing in another database.
CREATE FUNCTION stream_ring_internal.restore_consumer(relid oid, item jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  CASE item->>'kind'
    WHEN 'consumer' THEN
      PERFORM stream_ring_internal.restore_definition(
        relid, item->>'consumer', item->>'settings', item->>'owner', item->>'dead_letter', item->>'handler',
        (SELECT ROW(NULL, NULL, NULL, i.*)::stream_ring._consumer
         FROM jsonb_to_record(nullif(item->'position', 'null')) AS i (
           acked_seq bigint, lost_events bigint, counted_through bigint, created_at timestamptz, unread_since timestamptz,
           last_ack_at timestamptz, drain_rate double precision, buried_events bigint, redriven_events bigint, redriven_seq bigint)
         WHERE item->'position' <> 'null'));
    WHEN 'step' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(
        NULL, consumer, NULL, NULL, through, step, folded, at, NULL, lease, until, missed, lost_events, buried_events, untold_events,
        last_ack_at, drain_rate, failed_at, error, worker, seqs, lines, tables, passed)::stream_ring._step)
      FROM jsonb_to_record(item) AS (
        consumer text, step integer, through bigint, folded boolean, at timestamptz, lease bigint, until timestamptz,
        missed bigint, lost_events bigint, buried_events bigint, untold_events bigint, last_ack_at timestamptz,
        drain_rate double precision, failed_at timestamptz, error text, worker text,
        seqs bigint[], lines bigint[], tables bigint[], passed bytea);
    WHEN 'gap' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(NULL, i.*)::stream_ring._gap)
      FROM jsonb_to_record(item) AS i (
        consumer text, first_seq bigint, last_seq bigint, events bigint, reason bigint,
        first_published_at timestamptz, last_published_at timestamptz, detected_at timestamptz);
    WHEN 'held' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(
        NULL, consumer, line, seq, tables, verdict, attempts, retry_at, stored_at, missed, NULL,
        published_at, txn, last_in_txn, redriven, trimmed, copied, error, key, headers,
        text_payload, bytea_payload)::stream_ring._held)
      FROM jsonb_to_record(item) AS (
        consumer text, line bigint, seq bigint, tables bigint, verdict integer, attempts integer, retry_at timestamptz,
        stored_at timestamptz, missed bigint, published_at timestamptz, txn bigint, last_in_txn boolean,
        redriven boolean, trimmed boolean, copied boolean, error text, key text, headers jsonb, text_payload text, bytea_payload bytea);
    WHEN 'letter' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(NULL, i.*)::stream_ring._letter)
      FROM jsonb_to_record(item) AS i (
        consumer text, number bigint, seq bigint, sent_at timestamptz, key_hash bigint, digest bytea, returned boolean);
    ELSE
      RAISE data_corrupted USING MESSAGE = format('saved consumer has an item of unknown kind %s', item->'kind');
  END CASE;
END $$;
COMMENT ON FUNCTION stream_ring_internal.restore_consumer IS 'internal: applies one item of save_consumers';

-- Format 2 has partitions.  They become steps of the kind STEP_OLD, which is 7;
-- src/consumer/convert.c explains their numbers.  A plain consumer's one partition
-- has its last delivery, and restore_row keeps only that.
CREATE FUNCTION stream_ring_internal.restore_partition_2(relid oid, item jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  p record;
BEGIN
  SELECT * INTO p FROM jsonb_to_record(item) AS (
    part bigint, acked_seq bigint, floor_seq bigint, passed_events bigint, counted_seq bigint, counted_events bigint,
    lost_through bigint, lease_through bigint, lease_events bigint, lease_line bigint, lease_barrier boolean,
    retry_seq bigint, retry_through bigint, attempts bigint, letter_bytes bigint);
  PERFORM stream_ring_internal.restore_consumer(relid, jsonb_build_object(
    'kind', 'step', 'consumer', item->'consumer', 'step', 7, 'through', p.lease_through,
    'lease', item->'lease', 'at', item->'leased_at', 'until', item->'leased_until', 'passed', item->'lease_seqs',
    'lost_events', item->'lost_events', 'buried_events', item->'buried_events', 'untold_events', item->'unreported_events',
    'last_ack_at', item->'last_ack_at', 'drain_rate', item->'drain_rate', 'failed_at', item->'failed_at', 'error', item->'failed_error',
    'seqs', array_replace(ARRAY[0, p.part, p.acked_seq, p.floor_seq, p.passed_events, p.counted_seq, p.counted_events, p.lost_through,
                                p.lease_through, p.lease_events, (p.lease_line <> 0)::integer, p.lease_barrier::integer], NULL, 0)));
  IF greatest(p.retry_seq, p.retry_through) > p.acked_seq THEN
    PERFORM stream_ring_internal.restore_consumer(relid, jsonb_build_object(
      'kind', 'step', 'consumer', item->'consumer', 'step', 7, 'until', item->'retry_at', 'error', item->'error',
      'seqs', array_replace(ARRAY[1, p.part, p.retry_seq, p.retry_through, p.attempts, (p.letter_bytes > 0)::integer], NULL, 0)));
  END IF;
END $$;
COMMENT ON FUNCTION stream_ring_internal.restore_partition_2 IS 'internal: applies a partition of release 1.1.0';

-- There, letter_bytes was at least 1 for an event that had failed alone, which is
-- now verdict 3; see Verdict in src/board/event_order.h.  Format 2 has no record of
-- letters, so all that were sent until now count as real.
CREATE FUNCTION stream_ring_internal.restore_consumer_2(relid oid, item jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  CASE item->>'kind'
    WHEN 'partition' THEN
      PERFORM stream_ring_internal.restore_partition_2(relid, item);
    WHEN 'held' THEN
      PERFORM stream_ring_internal.restore_consumer(relid, item || jsonb_build_object(
        'copied', true, 'verdict', CASE WHEN h.letter_bytes > 0 THEN 3 WHEN h.attempts > 0 THEN 2 ELSE 0 END,
        'stored_at', least(h.retry_at, now())))
      FROM jsonb_to_record(item) AS h (attempts integer, letter_bytes bigint, retry_at timestamptz);
    ELSE
      PERFORM stream_ring_internal.restore_consumer(relid, item);
  END CASE;
  IF item->>'kind' = 'consumer' AND (item#>>'{position,partitions}')::integer > 0 THEN
    PERFORM stream_ring_internal.restore_consumer(relid, jsonb_build_object(
      'kind', 'step', 'consumer', item->'consumer', 'step', 7,
      'seqs', jsonb_build_array(2, item#>'{position,partitions}') || coalesce(nullif(item#>'{position,earlier_layouts}', 'null'), '[]')));
    PERFORM stream_ring_internal.restore_consumer(relid, jsonb_build_object(
      'kind', 'letter', 'consumer', item->'consumer', 'sent_at', clock_timestamp()));
  END IF;
END $$;
COMMENT ON FUNCTION stream_ring_internal.restore_consumer_2 IS 'internal: applies one item of release 1.1.0';

-- Release 1.0.0 had one table.  A consumer's head row had part -1, and its gaps
-- row part -2, with seven numbers for each gap.  A shared consumer's gaps row
-- also had the events reported lost (done_events), and the stream's count of
-- events (lost_events and counted_through) at the last report (acked_seq).
CREATE FUNCTION stream_ring_internal.consumer_items_1(rows jsonb, approved boolean) RETURNS SETOF jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET extra_float_digits = 1 SET timezone = 'UTC' AS $$
  WITH old AS (
    SELECT * FROM jsonb_to_recordset(nullif(rows, 'null')) AS r (
      consumer text, part integer, acked_seq bigint, done_events bigint, lost_events bigint, counted_through bigint,
      created_at timestamptz, unread_since timestamptz, last_ack_at timestamptz, drain_rate double precision,
      lease bigint, leased_until timestamptz, lease_last_seq bigint, retry_through bigint, lease_events integer,
      attempts integer, partitions integer, max_attempts integer, owner text, skip_gaps boolean, bury_as_owner boolean,
      dead_letter text, last_error text, gaps bigint[])
  ), items (rank, item) AS (
    SELECT 0, jsonb_build_object(
      'kind', 'consumer', 'consumer', h.consumer, 'owner', h.owner, 'dead_letter', 'streams.' || quote_ident(h.dead_letter),
      'settings', concat_ws(' ', 'partitions=' || nullif(h.partitions, 0),
                            CASE WHEN h.partitions > 0 THEN 'max_attempts=' || h.max_attempts END,
                            'skip_gaps=' || h.skip_gaps::integer, 'bury_as_owner=' || h.bury_as_owner::integer,
                            'approved=' || approved::integer),
      'position', to_jsonb(h))
    FROM old h WHERE h.part = -1
    UNION ALL
    SELECT 1, jsonb_build_object(
      'kind', 'partition', 'consumer', p.consumer, 'part', p.part, 'acked_seq', p.acked_seq,
      'passed_events', p.done_events + x.reported, 'lost_events', x.reported,
      'counted_seq', greatest(h.acked_seq, g.acked_seq), 'counted_events', g.lost_events + g.counted_through,
      'last_ack_at', p.last_ack_at, 'drain_rate', p.drain_rate,
      'lease', p.lease, 'lease_attempt', p.attempts, 'leased_until', p.leased_until,
      'leased_at', CASE WHEN p.lease <> 0 THEN least(now(), p.leased_until) END,
      'lease_through', p.lease_last_seq, 'lease_events', p.lease_events,
      'retry_through', p.retry_through, 'retry_seq', CASE WHEN p.lease_events = 1 THEN p.lease_last_seq END,
      'attempts', p.attempts - (p.lease <> 0)::integer, 'retry_at', CASE WHEN p.lease = 0 THEN p.leased_until END,
      'letter_bytes', (p.lease = 0 AND p.lease_events = 1)::integer, 'error', p.last_error,
      'failed_attempts', p.attempts, 'failed_error', p.last_error,
      'failed_at', CASE WHEN p.last_error IS NOT NULL THEN now() END)
    FROM old p JOIN old h ON (h.consumer, h.part) = (p.consumer, -1)
         LEFT JOIN old g ON (g.consumer, g.part) = (p.consumer, -2),
         LATERAL (SELECT CASE WHEN p.part = 0 THEN coalesce(g.done_events, 0) ELSE 0 END) x (reported)
    WHERE p.part >= 0
    UNION ALL
    SELECT 2, jsonb_build_object(
      'kind', 'gap', 'consumer', g.consumer, 'first_seq', g.gaps[i], 'last_seq', g.gaps[i + 1], 'events', g.gaps[i + 2],
      'reason', g.gaps[i + 3], 'first_published_at', t.times[1], 'last_published_at', t.times[2], 'detected_at', t.times[3])
    FROM old g, generate_series(1, cardinality(g.gaps), 7) i,
         LATERAL (SELECT array_agg(CASE WHEN usecs < -(1::bigint << 62) THEN '-infinity'
                                        ELSE timestamptz '2000-01-01 UTC' + (usecs || ' microseconds')::interval END ORDER BY n)
                  FROM unnest(g.gaps[i + 4 : i + 6]) WITH ORDINALITY u (usecs, n)) t (times)
    WHERE g.part = -2
  )
  SELECT item FROM items ORDER BY rank
$$;
COMMENT ON FUNCTION stream_ring_internal.consumer_items_1 IS 'internal: the rows of release 1.0.0 as items of format 2';

-- Consumers that could hold up a stream's publishers before still can.
CREATE FUNCTION stream_ring_internal.restore_consumers_1(relid oid, rows jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.restore_consumer_2(relid, item)
  FROM stream_ring_internal.consumer_items_1(rows, (
    SELECT o.on_full <> 'drop_oldest' FROM pg_class r, stream_ring_internal.parse_settings(r.relname, r.reloptions) o WHERE r.oid = relid)) item;
END $$;
COMMENT ON FUNCTION stream_ring_internal.restore_consumers_1 IS 'internal: restores consumers from the rows of release 1.0.0';

