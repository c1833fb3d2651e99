-- Consumers in a dump.  Each of their rows is one JSON item, which names its
-- kind and has the row's columns.  A consumer's own item comes before the
-- others, and has its definition too.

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
  SELECT to_jsonb(d) || jsonb_build_object('kind', 'consumer', 'records_letters', true,
                                           'position', to_jsonb(c) - '{stream,consumer,run}'::text[])
  FROM stream_ring_internal.saved_definitions(relid) d
       LEFT JOIN stream_ring_internal.saved_rows(relid, NULL::stream_ring._consumer) c ON c.consumer = d.consumer
  UNION ALL
  SELECT item - 'stream'
  FROM (SELECT r.consumer, to_jsonb(r) - ARRAY['held_events', 'held_bytes', 'held_keys', 'parked_keys', 'parked_attempts',
                                               'held_due_at', 'held_since', 'held_first_seq', 'leased_by']
                           || '{"kind": "partition"}'
        FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._partition) r
        UNION ALL
        SELECT r.consumer, to_jsonb(r) || '{"kind": "gap"}'
        FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._gap) r
        UNION ALL
        SELECT r.consumer, to_jsonb(r) - '{shelf,line,place,bytes}'::text[] || '{"kind": "held"}'
        FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._held) r
        UNION ALL
        SELECT r.consumer, to_jsonb(r) || '{"kind": "letter"}'
        FROM stream_ring_internal.saved_rows(relid, NULL::stream_ring._letter) r) r (consumer, item)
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

CREATE FUNCTION stream_ring_internal.restore_consumer(relid oid, item jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  CASE item->>'kind'
    WHEN 'consumer' THEN
      PERFORM stream_ring_internal.restore_definition(
        relid, item->>'consumer', item->>'settings', item->>'owner', item->>'dead_letter', item->>'handler',
        jsonb_populate_record(NULL::stream_ring._consumer, nullif(item->'position', 'null')));
      -- Releases before 1.2.0 kept no record of letters, so those sent until now count as real.
      IF NOT item ? 'records_letters' AND (item#>>'{position,partitions}')::integer > 0 THEN
        PERFORM stream_ring_internal.restore_consumer(relid, jsonb_build_object(
          'kind', 'letter', 'consumer', item->'consumer', 'sent_at', clock_timestamp()));
      END IF;
    WHEN 'partition' THEN
      PERFORM stream_ring_internal.restore_row(relid, jsonb_populate_record(NULL::stream_ring._partition, item));
    WHEN 'gap' THEN
      PERFORM stream_ring_internal.restore_row(relid, jsonb_populate_record(NULL::stream_ring._gap, item));
    WHEN 'held' THEN
      PERFORM stream_ring_internal.restore_row(relid, jsonb_populate_record(NULL::stream_ring._held, item));
    WHEN 'letter' THEN
      PERFORM stream_ring_internal.restore_row(relid, jsonb_populate_record(NULL::stream_ring._letter, item));
    ELSE
      RAISE data_corrupted USING MESSAGE = format('saved consumer has an item of unknown kind %s', item->'kind');
  END CASE;
END $$;
COMMENT ON FUNCTION stream_ring_internal.restore_consumer IS 'internal: applies one item of save_consumers';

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
COMMENT ON FUNCTION stream_ring_internal.consumer_items_1 IS 'internal: the rows of release 1.0.0 as items of save_consumers';

-- Consumers that could hold up a stream's publishers before still can.
CREATE FUNCTION stream_ring_internal.restore_consumers_1(relid oid, rows jsonb) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.restore_consumer(relid, item)
  FROM stream_ring_internal.consumer_items_1(rows, (
    SELECT o.on_full <> 'drop_oldest' FROM pg_class r, stream_ring_internal.parse_settings(r.relname, r.reloptions) o WHERE r.oid = relid)) item;
END $$;
COMMENT ON FUNCTION stream_ring_internal.restore_consumers_1 IS 'internal: restores consumers from the rows of release 1.0.0';

