-- Consumers in a dump.  Each of their rows is one JSON item, which names its
-- kind.  A consumer's own item comes before the others, and has its definition
-- too.  The members that save_consumers and restore_consumer list are part of the
-- format of 90_dump.sql, and stay as they are when a table's columns change.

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
       LEFT JOIN (SELECT consumer, partitions, acked_seq, lost_events, counted_through, created_at, unread_since, last_ack_at,
                         drain_rate, buried_events, redriven_events, redriven_seq, earlier_layouts
                  FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._consumer)) c ON c.consumer = d.consumer
  UNION ALL
  SELECT item
  FROM (SELECT i.consumer, to_jsonb(i) FROM (
          SELECT 'partition' AS kind, consumer, part, acked_seq, floor_seq, passed_events, last_ack_at, drain_rate,
                 lease, lease_attempt, leased_at, leased_until, lease_through, lease_events, lease_line, lease_barrier, lease_seqs,
                 barrier_leases, buried_events, counted_seq, counted_events, lost_events, lost_through,
                 unreported_events, unreported_after, retry_seq, retry_through, attempts, retry_at, letter_bytes, error,
                 waiting_seq, waiting_bytes, failed_at, failed_attempts, failed_error, missed, stored_at
          FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._partition)) i
        UNION ALL
        SELECT i.consumer, to_jsonb(i) FROM (
          SELECT 'gap' AS kind, consumer, first_seq, last_seq, events, reason, first_published_at, last_published_at, detected_at
          FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._gap)) i
        UNION ALL
        SELECT i.consumer, to_jsonb(i) FROM (
          SELECT 'held' AS kind, consumer, seq, attempts, retry_at, letter_bytes, error, diverted_by, redriven,
                 published_at, txn, last_in_txn, key, headers, text_payload, bytea_payload, missed
          FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._held)) i
        UNION ALL
        SELECT i.consumer, to_jsonb(i) FROM (
          SELECT 'letter' AS kind, consumer, number, seq, sent_at, key_hash, digest
          FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._letter)) i) r (consumer, item)
  WHERE r.consumer IN (
    SELECT c.consumer FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._consumer) c
    WHERE c.consumer IN (SELECT d.consumer FROM stream_ring_internal.saved_definitions(relid) d))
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
           partitions integer, acked_seq bigint, lost_events bigint, counted_through bigint, created_at timestamptz,
           unread_since timestamptz, last_ack_at timestamptz, drain_rate double precision, buried_events bigint,
           redriven_events bigint, redriven_seq bigint, earlier_layouts bigint[])
         WHERE item->'position' <> 'null'));
    WHEN 'partition' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(
        NULL, consumer, part, acked_seq, floor_seq, passed_events, last_ack_at, drain_rate,
        lease, lease_attempt, NULL, leased_at, leased_until, lease_through, lease_events, lease_line, lease_barrier, lease_seqs,
        barrier_leases, buried_events, counted_seq, counted_events, lost_events, lost_through,
        unreported_events, unreported_after, retry_seq, retry_through, attempts, retry_at, letter_bytes, error,
        waiting_seq, waiting_bytes, failed_at, failed_attempts, failed_error,
        NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, missed, stored_at)::stream_ring._partition)
      FROM jsonb_to_record(item) AS (
        consumer text, part integer, acked_seq bigint, floor_seq bigint, passed_events bigint, last_ack_at timestamptz,
        drain_rate double precision, lease bigint, lease_attempt integer, leased_at timestamptz, leased_until timestamptz,
        lease_through bigint, lease_events bigint, lease_line bigint, lease_barrier boolean, lease_seqs bytea,
        barrier_leases bigint, buried_events bigint, counted_seq bigint, counted_events bigint, lost_events bigint,
        lost_through bigint, unreported_events bigint, unreported_after bigint, retry_seq bigint, retry_through bigint,
        attempts integer, retry_at timestamptz, letter_bytes bigint, error text, waiting_seq bigint, waiting_bytes bigint,
        failed_at timestamptz, failed_attempts integer, failed_error text, missed bigint, stored_at timestamptz);
    WHEN 'gap' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(NULL, i.*)::stream_ring._gap)
      FROM jsonb_to_record(item) AS i (
        consumer text, first_seq bigint, last_seq bigint, events bigint, reason bigint,
        first_published_at timestamptz, last_published_at timestamptz, detected_at timestamptz);
    WHEN 'held' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(
        NULL, consumer, NULL, NULL, NULL, seq, NULL, attempts, retry_at, letter_bytes, error, diverted_by, redriven, NULL,
        published_at, txn, last_in_txn, key, headers, text_payload, bytea_payload, missed)::stream_ring._held)
      FROM jsonb_to_record(item) AS (
        consumer text, seq bigint, attempts integer, retry_at timestamptz, letter_bytes bigint, error text,
        diverted_by bigint, redriven boolean, published_at timestamptz, txn bigint, last_in_txn boolean, key text,
        headers jsonb, text_payload text, bytea_payload bytea, missed bigint);
    WHEN 'letter' THEN
      PERFORM stream_ring_internal.restore_row(relid, ROW(NULL, i.*)::stream_ring._letter)
      FROM jsonb_to_record(item) AS i (consumer text, number bigint, seq bigint, sent_at timestamptz, key_hash bigint, digest bytea);
    ELSE
      RAISE data_corrupted USING MESSAGE = format('saved consumer has an item of unknown kind %s', item->'kind');
  END CASE;
END $$;
COMMENT ON FUNCTION stream_ring_internal.restore_consumer IS 'internal: applies one item of save_consumers';

-- Format 2 has no record of letters, so all that were sent until now count as real.
CREATE FUNCTION stream_ring_internal.restore_consumer_2(relid oid, item jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.restore_consumer(relid, item);
  IF item->>'kind' = 'consumer' AND (item#>>'{position,partitions}')::integer > 0 THEN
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

