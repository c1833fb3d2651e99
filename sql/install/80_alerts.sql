-- Alerts.  The view works each condition out afresh; the table only remembers
-- which alerts have been logged, and since when they have fired.

CREATE TABLE _logged_alert (
  stream oid,
  consumer text COLLATE "C",  -- empty for an alert that names no consumer
  alert text COLLATE "C",
  since timestamptz NOT NULL,
  PRIMARY KEY (stream, consumer, alert)
) USING heap;
COMMENT ON TABLE _logged_alert IS 'internal: the alerts logged as firing; see the view alerts';
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _logged_alert
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _logged_alert ENABLE REPLICA TRIGGER skip_replicated;

CREATE TYPE _alert_row AS (consumer text, alert text, since timestamptz, detail text, hint text);
COMMENT ON TYPE _alert_row IS 'internal: a firing alert';

CREATE TYPE _position AS (
  consumer text, acked_seq bigint, last_ack_at timestamptz, lag_events bigint, stops_at_gaps boolean,
  may_stall boolean, has_handler boolean);
COMMENT ON TYPE _position IS 'internal: what the gap alert needs to know of a consumer';

CREATE FUNCTION stream_ring_internal.seconds(span interval) RETURNS numeric
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN round(extract(epoch FROM span), 1);
COMMENT ON FUNCTION stream_ring_internal.seconds IS 'internal: an interval in seconds, for messages';

CREATE FUNCTION stream_ring_internal.counted(number numeric, one text, many text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN number::text || ' ' || CASE number WHEN 1 THEN one ELSE many END;
COMMENT ON FUNCTION stream_ring_internal.counted IS 'internal: a number with its singular or plural, for messages';

-- The server log has other readers than the stream, and no retention or erase
-- reaches it.  So a key is only ever the last sentence of an alert's detail,
-- which log_alerts leaves out.
CREATE FUNCTION stream_ring_internal.key_sentence(key text) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN coalesce('  The key is ' || to_json(key)::text || '.', '');
COMMENT ON FUNCTION stream_ring_internal.key_sentence IS 'internal: how an alert names a key';

CREATE FUNCTION stream_ring_internal.stalled_alert(
  stream text, consumer text, has_handler boolean, lag_events bigint,
  idle_since timestamptz, rest interval, moment timestamptz)
RETURNS _alert_row LANGUAGE sql STABLE PARALLEL SAFE
RETURN ROW(consumer, 'stalled', idle_since + rest,
  format('%s waiting, and none has been acknowledged for %s s.', stream_ring_internal.counted(lag_events, 'event is', 'events are'),
         stream_ring_internal.seconds(moment - idle_since)),
  CASE WHEN has_handler
    THEN 'Look in the server log for why the handler cannot run.  If it says nothing, '
         'raise stream_ring.max_handler_workers, or disconnect the session that restored the consumer.'
    ELSE format('Restart the consumer or, if it is no longer needed, run stream_ring.drop_consumer(%L, %L).', stream, consumer)
  END
  )::_alert_row;
COMMENT ON FUNCTION stream_ring_internal.stalled_alert IS 'internal: the alert for a consumer that has rested too long';

CREATE FUNCTION stream_ring_internal.blocked_alert(
  stream text, consumer text, op text, seq bigint, cause text, key text, waited interval, since timestamptz)
RETURNS _alert_row LANGUAGE sql STABLE PARALLEL SAFE
RETURN ROW(consumer, 'blocked', since,
  format('%s (seq %s) has waited %s s for %s, and holds back the later events of its table.%s',
         coalesce(op, 'An event about a whole table'), seq, stream_ring_internal.seconds(waited),
         CASE cause WHEN 'lost' THEN 'a key that has lost events' ELSE 'a ' || cause || ' key' END,
         stream_ring_internal.key_sentence(key)),
  format(CASE cause
           WHEN 'lost' THEN 'Let the key go on with stream_ring.skip_gap(%L, %L)'
           WHEN 'snoozed' THEN 'End the snooze with stream_ring.retry_now(%L, %L, key)'
           ELSE 'Mend the key''s last_error in stream_ring.held_keys, then run stream_ring.retry_now(%L, %L)'
         END, stream, consumer) || '.  To give its events up, use skip_key.'
  )::_alert_row;
COMMENT ON FUNCTION stream_ring_internal.blocked_alert IS 'internal: the alert for a table whose events wait for one key';

-- No row if the lease has ended meanwhile.
CREATE FUNCTION stream_ring_internal.lease_alert(
  relid oid, stream text, consumer text, lease bigint, alert text, since timestamptz)
RETURNS SETOF _alert_row LANGUAGE sql ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
  SELECT l.consumer, alert, since,
         format('Worker %s(process %s) has had event %s for %s s, and %s.%s', to_json(l.worker)::text || ' ', l.worker_pid,
                l.oldest_seq, stream_ring_internal.seconds(l.age),
                CASE alert WHEN 'hung' THEN 'has kept its lease without calling extend_lease' ELSE 'still calls extend_lease' END,
                stream_ring_internal.key_sentence(l.oldest_key)),
         CASE alert
           WHEN 'hung' THEN format('Stop the worker, and hand its events on with stream_ring.release(%L, %L, %s).',
                                   stream, l.consumer, l.lease)
           ELSE 'Find out why the job takes so long; see stream_ring.leases.  If that is usual, raise max_delivery_seconds.' END
  FROM stream_ring_internal.lease_status(relid) l
  WHERE l.consumer = lease_alert.consumer AND l.lease = lease_alert.lease AND l.events > 0
$$;
COMMENT ON FUNCTION stream_ring_internal.lease_alert IS 'internal: the alert hung or slow for a lease';

-- A dead-letter stream that has a consumer gets alerts of its own.  In any
-- other, nothing says that a letter was read, but a trim.
CREATE FUNCTION stream_ring_internal.dead_letter_alert(stream text, consumer text, target text, letters bigint)
RETURNS SETOF _alert_row LANGUAGE sql ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
  SELECT consumer, 'dead_letters', NULL::timestamptz,
         format('%s gone to stream %s, which has no consumer.%s',
                stream_ring_internal.counted(letters, 'dead letter has', 'dead letters have'), to_json(target),
                '  It has evicted ' || stream_ring_internal.counted(nullif(t.evicted_by_age + t.evicted_by_size, 0), 'event', 'events') ||
                ' unread.'),
         format('Mend their error and run stream_ring.redrive(%L, %L), or give that stream a consumer.  '
                'Redriven events come out of order, so for a mirror call stream_ring.backfill instead.',
                dead_letter_alert.stream, consumer)
  FROM stream_ring._stream s
       LEFT JOIN stream_ring_internal.stream_status(s.relid) t ON true
       LEFT JOIN stream_ring_internal.stream_depth(s.relid) d ON true
  WHERE s.stream = target AND NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = s.relid)
    AND coalesce(d.events + t.evicted_by_age + t.evicted_by_size, 1) > 0
$$;
COMMENT ON FUNCTION stream_ring_internal.dead_letter_alert IS 'internal: the alert for dead letters that nobody reads';

CREATE FUNCTION stream_ring_internal.left_out(relid oid) RETURNS TABLE (reason text, hint text)
AS 'MODULE_PATHNAME', 'sr_left_out' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION stream_ring_internal.left_out IS 'internal: why the functions just called returned nothing for a stream';

CREATE FUNCTION stream_ring_internal.scrub_error(relid oid) RETURNS TABLE (code text)
AS 'MODULE_PATHNAME', 'sr_scrub_error' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION stream_ring_internal.scrub_error IS 'internal: the SQLSTATE of a stream''s last scrub, if that failed';

CREATE FUNCTION stream_ring_internal.stream_alerts(relid oid, stream text)
RETURNS SETOF _alert_row LANGUAGE plpgsql ROWS 2 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  moment CONSTANT timestamptz := clock_timestamp();
  patience CONSTANT interval := stream_ring_internal.alert_patience();
  s record;
  c record;
  needed interval;
  rest interval;
  lasts double precision;
  backlog bigint := 0;
  slowest text;
  awake_backlog bigint := 0;
  slowest_awake text;
  idle_since timestamptz;
  resting boolean;
  hung boolean;
  may_stall boolean;
  fullest double precision;
  fullest_consumer text;
  snoozed_key text;
  with_loss stream_ring._position[];
  any_loss boolean;
  lost_keys jsonb := '{}';
  options text[];
  settings record;
BEGIN
  SELECT t.retention_seconds, t.max_bytes, t.max_events, t.max_delivery_seconds, t.on_full, t.evicted_by_size,
         t.dropped_events, t.rejected_events, m.active_seconds, m.measured_events, m.peak_bytes_per_second,
         m.peak_events_per_second, m.not_recovering_since, m.backlog_baseline
  INTO s FROM stream_ring_internal.stream_status(relid) t, stream_ring_internal.stream_internals(relid) m;
  IF NOT FOUND THEN
    RETURN;
  END IF;
  -- A stream that a move has out of service cannot be consumed, and has not_replicated to say so.
  SELECT reloptions INTO options FROM pg_class WHERE oid = relid;
  settings := stream_ring_internal.parse_settings(stream, options);
  IF settings.following OR settings.moved THEN
    RETURN;
  END IF;
  needed := make_interval(secs => s.max_delivery_seconds);
  rest := greatest(patience, needed);

  FOR c IN SELECT * FROM stream_ring_internal.consumer_status(relid) LOOP
    -- A plain reader with a stale position, such as a browser back from sleep, is nobody's incident.
    CONTINUE WHEN c.consumer IS NULL;
    any_loss := any_loss OR c.lost_events > 0;

    -- A snooze raises no alert, so these go by the events that are awake.
    idle_since := greatest(c.last_ack_at, moment - c.awake_age);
    resting := c.awake_events > 0 AND moment - idle_since > rest;
    hung := coalesce(least(c.transaction_since, c.silent_since) < moment - rest, false);
    may_stall := NOT c.paused AND c.silent_since IS NULL AND c.transaction_since IS NULL AND c.transaction_pid IS NULL AND
                 coalesce(c.extended_at < moment - rest, true) AND
                 ((c.failing_keys + c.parked_keys + c.lost_keys = 0 AND c.blocked_seq IS NULL) OR
                  coalesce(c.unattended_since < moment - rest, false));
    IF c.lost_events > 0 THEN
      with_loss := array_append(with_loss, ROW(c.consumer, c.gap_seq, c.last_ack_at, c.awake_events,
                                         c.on_gap = 'error', may_stall AND NOT resting AND c.lost_keys = 0,
                                         c.handler IS NOT NULL)::stream_ring._position);
    END IF;
    IF c.lost_key IS NOT NULL THEN
      lost_keys := lost_keys || jsonb_build_object(c.consumer, c.lost_key);
    END IF;
    IF c.holds_publishers AND (fullest IS NULL OR c.share_needed > fullest) THEN
      fullest := c.share_needed;
      fullest_consumer := c.consumer;
      snoozed_key := c.snoozed_key;
    END IF;
    IF c.lag_events > backlog THEN
      backlog := c.lag_events;
      slowest := c.consumer;
    END IF;
    IF c.awake_events > awake_backlog THEN
      awake_backlog := c.awake_events;
      slowest_awake := c.consumer;
    END IF;
    IF c.awake_age > needed THEN
      RETURN NEXT ROW(c.consumer, 'delivery_age', moment - (c.awake_age - needed),
        format('The oldest of %s unacknowledged events is %s s old, and max_delivery_seconds is %s.%s%s',
               c.awake_events, stream_ring_internal.seconds(c.awake_age), s.max_delivery_seconds::numeric,
               CASE WHEN c.held_age > '0' THEN format('  Keys that are not held have waited %s s.',
                                                      stream_ring_internal.seconds(c.ready_age)) END,
               stream_ring_internal.key_sentence(c.awake_key)),
        format('Speed the consumer up, or cap the backlog as stream_ring.advise(%L) shows.', stream))::stream_ring._alert_row;
    END IF;
    IF resting AND may_stall THEN
      RETURN NEXT stream_ring_internal.stalled_alert(stream, c.consumer, c.handler IS NOT NULL, c.awake_events,
                                                     idle_since, rest, moment);
    ELSIF c.state = 'crashed' THEN
      RETURN NEXT ROW(c.consumer, 'crashed', NULL,
        format('Its handler was running in two crashes of the server, and is stopped.  %s waiting.',
               stream_ring_internal.counted(c.lag_events, 'event is', 'events are')),
        format('Find the cause in the server log, and mend it.  Then run stream_ring.alter_consumer(%L, %L, paused => false).',
               stream, c.consumer))::stream_ring._alert_row;
    ELSIF resting AND c.paused THEN
      RETURN NEXT ROW(c.consumer, 'paused', idle_since + rest,
        format('%s waiting while the consumer is paused.', stream_ring_internal.counted(c.lag_events, 'event is', 'events are')),
        format('Resume it with stream_ring.alter_consumer(%L, %L, paused => false).', stream, c.consumer)
        )::stream_ring._alert_row;
    END IF;
    IF c.transaction_since < moment - rest THEN
      RETURN NEXT ROW(c.consumer, 'hung', c.transaction_since + rest,
        format('A worker%s has kept its transaction open for %s s.%s', ' (process ' || c.transaction_pid || ')',
               stream_ring_internal.seconds(moment - c.transaction_since),
               stream_ring_internal.key_sentence((
                 SELECT l.oldest_key FROM stream_ring_internal.lease_status(relid) l
                 WHERE l.consumer = c.consumer AND l.worker_pid = c.transaction_pid AND l.in_transaction AND l.events > 0
                 ORDER BY l.age DESC LIMIT 1))),
        coalesce('End it with pg_terminate_backend(' || c.transaction_pid || '); its events come again.',
                 'Find it in pg_prepared_xacts, and commit it or roll it back.'))::stream_ring._alert_row;
    ELSIF hung THEN
      RETURN QUERY SELECT * FROM stream_ring_internal.lease_alert(relid, stream, c.consumer, c.silent_lease,
                                                                  'hung', c.silent_since + rest);
    END IF;
    CONTINUE WHEN c.partitions IS NULL;

    IF c.leased_since < moment - 10 * rest AND NOT (hung AND c.oldest_lease = c.silent_lease) THEN
      RETURN QUERY SELECT * FROM stream_ring_internal.lease_alert(relid, stream, c.consumer, c.oldest_lease,
                                                                  'slow', c.leased_since + 10 * rest);
    END IF;
    IF c.failing_since < moment - rest THEN
      RETURN NEXT ROW(c.consumer, 'failing', c.failing_since + rest,
        format('%s for another attempt, with %s held.%s', stream_ring_internal.counted(c.failing_keys, 'key waits', 'keys wait'),
               stream_ring_internal.counted(c.failing_events, 'event', 'events'),
               stream_ring_internal.key_sentence(c.failing_key)),
        format('Mend the last_error in stream_ring.held_keys, then run stream_ring.retry_now(%L, %L).', stream, c.consumer)
        )::stream_ring._alert_row;
    END IF;
    IF c.blocked_since < moment - rest THEN
      RETURN NEXT stream_ring_internal.blocked_alert(stream, c.consumer, c.blocked_op, c.blocked_seq, c.blocked_by, c.blocked_key,
                                                     moment - c.blocked_since, c.blocked_since + rest);
    END IF;
    IF c.parked_keys > 0 THEN
      RETURN NEXT ROW(c.consumer, 'parked', NULL,
        format('%s of its events are out of attempts, and %s.%s', c.parked_keys,
               coalesce('stream ' || to_json(c.dead_letter) || ' cannot take them', 'there is no dead_letter stream'),
               stream_ring_internal.key_sentence(c.parked_key)),
        format('Mend the last_error in stream_ring.held_keys, then run stream_ring.retry_now(%L, %L).  '
               'To give an event up, use skip_event, or a dead_letter stream that has room.', stream, c.consumer)
        )::stream_ring._alert_row;
    END IF;
    -- With dead letters, a full hold is usual: the next claim makes room, if they have some.
    IF c.overflow_since IS NOT NULL AND (c.dead_letter IS NULL OR c.overflow_since < moment - patience) THEN
      RETURN NEXT ROW(c.consumer, 'hold_full', NULL,
        format('A failing key''s events stay in the stream, because they do not fit the hold of %s.%s',
               pg_size_pretty(c.hold_bytes), stream_ring_internal.key_sentence(c.overflow_key)),
        format('Mend the failure, or make room with stream_ring.alter_consumer(%L, %L, hold_bytes => %s).  '
               'To give the key up, use skip_key, or a dead_letter stream that has room.',
               stream, c.consumer, least(2 * c.hold_bytes, 1::bigint << 40)))::stream_ring._alert_row;
    END IF;
    IF c.dead_letters > 0 AND c.dead_letter IS NOT NULL THEN
      RETURN QUERY SELECT * FROM stream_ring_internal.dead_letter_alert(stream, c.consumer, c.dead_letter, c.dead_letters);
    END IF;
  END LOOP;

  IF s.on_full = 'reject' THEN
    IF fullest IS NULL THEN
      fullest := (SELECT d.fill_ratio FROM stream_ring_internal.stream_depth(relid) d WHERE d.backlog_events > 0 OR
                  NOT EXISTS (SELECT FROM pg_policy p WHERE p.polrelid = relid));
    END IF;
    IF fullest >= 0.8 THEN
      RETURN NEXT ROW(NULL, 'nearly_full', NULL,
        format('Unacknowledged events take %s%% of the stream%s.  At 100%% publishers get SR003.%s',
               floor(100 * fullest), ' (consumer "' || coalesce(fullest_consumer, slowest) || '")',
               CASE WHEN snoozed_key IS NOT NULL
                 THEN '  The oldest waits for a snoozed key.' || stream_ring_internal.key_sentence(snoozed_key) END),
        format('%s, or gain time with stream_ring.alter_stream(%L, max_bytes => %s%s).',
               CASE WHEN snoozed_key IS NULL THEN 'Get its consumers going' ELSE 'End the snooze with retry_now' END,
               stream, least(2 * s.max_bytes, 1::bigint << 40), ', max_events => ' || 2 * s.max_events)
        )::stream_ring._alert_row;
    END IF;
  END IF;

  -- The sampler leaves snoozed events out of the backlog only once they are in the hold.
  IF s.not_recovering_since IS NOT NULL AND (awake_backlog = backlog OR awake_backlog > s.backlog_baseline + 16) THEN
    RETURN NEXT ROW(NULL, 'backlog_not_recovering', s.not_recovering_since,
      format('The backlog is %s events%s and has not returned to its baseline of %s.',
             awake_backlog, ' (consumer "' || slowest_awake || '")', s.backlog_baseline),
      'Drain faster or publish less: a larger stream only postpones the loss.  See stream_ring.depth_history.'
      )::stream_ring._alert_row;
  END IF;

  lasts := stream_ring_internal.seconds_at_peak(s.max_bytes, s.max_events, s.peak_bytes_per_second, s.peak_events_per_second);
  IF s.on_full <> 'reject' AND lasts < s.retention_seconds AND stream_ring_internal.enough_traffic(
       s.active_seconds, s.measured_events, s.evicted_by_size + s.dropped_events + s.rejected_events) THEN
    RETURN NEXT ROW(NULL, 'bounds_disagree', NULL,
      format('At its peak of %s events and %s a second the stream is full in %s s, but retention_seconds is %s.',
             s.peak_events_per_second, pg_size_pretty(s.peak_bytes_per_second),
             stream_ring_internal.round_seconds(lasts::numeric), s.retention_seconds::numeric),
      format('Enlarge the stream or shorten its retention: stream_ring.advise(%L) gives both commands.', stream)
      )::stream_ring._alert_row;
  END IF;

  IF any_loss THEN
    FOR c IN
      SELECT l.consumer, nullif(min(l.detected_at), '-infinity') AS since, sum(l.events) AS events,
             min(l.first_seq) AS first_seq, max(l.last_seq) AS last_seq, string_agg(DISTINCT l.reason, ', ') AS reasons,
             bool_or(l.last_seq > r.acked_seq AND r.stops_at_gaps) AS stopped,
             min(greatest(l.first_published_at, r.last_ack_at)) FILTER (WHERE l.last_seq > r.acked_seq) AS idle_since,
             min(r.lag_events) AS lag_events, bool_or(r.may_stall) AS may_stall, bool_or(r.has_handler) AS has_handler
      FROM stream_ring_internal.stream_gaps(relid) l LEFT JOIN unnest(with_loss) r ON r.consumer = l.consumer
      WHERE l.consumer IS NOT NULL AND (l.last_seq > r.acked_seq OR l.detected_at > moment - patience)
      GROUP BY l.consumer
    LOOP
      RETURN NEXT ROW(c.consumer, 'gap', c.since,
        format('%s events between seq %s and %s were lost (%s).%s', c.events, c.first_seq, c.last_seq, c.reasons,
               stream_ring_internal.key_sentence(lost_keys ->> c.consumer)),
        CASE WHEN c.stopped IS NOT TRUE
          THEN format('Call stream_ring.backfill for any captured table, with consumer => %L, and see stream_ring.advise(%L).', c.consumer, stream)
          ELSE format('Resume with stream_ring.skip_gap(%1$L, %2$L), then call stream_ring.backfill for any captured table, with consumer => %2$L.',
                      stream, c.consumer) END)::stream_ring._alert_row;
      -- Eviction keeps a dead consumer's oldest event young, so its lost events count too.
      IF c.may_stall AND c.lag_events > 0 AND isfinite(c.idle_since) AND c.idle_since < moment - rest THEN
        RETURN NEXT stream_ring_internal.stalled_alert(stream, c.consumer, c.has_handler, c.lag_events,
                                                       c.idle_since, rest, moment);
      END IF;
    END LOOP;
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.stream_alerts IS 'internal: the alerts that are firing on a stream';

CREATE FUNCTION stream_ring_internal.patience_of(stream text) RETURNS interval
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT least(stream_ring_internal.alert_patience(), o.max_delivery_seconds * interval '1 second')
  FROM pg_class c, stream_ring_internal.parse_settings(stream, c.reloptions) o
  WHERE (c.relnamespace, c.relname) = ('streams'::regnamespace, stream::name)
$$;
COMMENT ON FUNCTION stream_ring_internal.patience_of IS 'internal: how long an event may be held up before an alert fires';

-- An event waits for a moment whenever it is due, so only a full stream fires this at once.
CREATE FUNCTION stream_ring_internal.overdue_alert(stream text, since timestamptz, cause text)
RETURNS SETOF _alert_row LANGUAGE sql ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
  SELECT NULL, 'overdue', since,
         format('A scheduled event has been due for %s s%s.', stream_ring_internal.seconds(clock_timestamp() - since),
                CASE cause WHEN 'full' THEN ', and the stream is full' WHEN 'locked' THEN ', and an open transaction has it locked'
                           WHEN 'too large' THEN ', and is larger than the stream'
                           WHEN 'move' THEN ', and the stream is being moved' WHEN 'restore' THEN ', and the stream is being restored' END),
         CASE cause
           WHEN 'full' THEN format('Get its consumers going, or see stream_ring.advise(%L).', stream)
           WHEN 'too large' THEN format('Raise max_bytes with stream_ring.alter_stream(%L, ...).', stream)
           WHEN 'locked' THEN 'End that transaction; see pg_stat_activity and pg_prepared_xacts.'
           WHEN 'move' THEN 'It is published on the server that takes the stream over.'
           WHEN 'restore' THEN 'If the restore is over, run REFRESH MATERIALIZED VIEW stream_ring._end_of_dump.'
           ELSE 'Look in the server log for the error.  If it has none, raise max_worker_processes.' END
  WHERE cause IN ('full', 'too large') OR since < clock_timestamp() - stream_ring_internal.patience_of(stream)
$$;
COMMENT ON FUNCTION stream_ring_internal.overdue_alert IS 'internal: the alert for a scheduled event that is late';

-- Consumers have no lag behind such a transaction, so no other alert need fire.
CREATE FUNCTION stream_ring_internal.prepared_alert(relid oid, stream text)
RETURNS SETOF _alert_row LANGUAGE plpgsql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN QUERY
  SELECT NULL::text, 'prepared', p.prepared + r.rest,
         format('Transaction %s has been prepared for %s s, and readers stop at its events.',
                to_json(p.gid), stream_ring_internal.seconds(clock_timestamp() - p.prepared)),
         format('Learn its outcome from its transaction manager, and as role %I run COMMIT PREPARED %2$L or ROLLBACK PREPARED %2$L.', p.owner, p.gid)
  FROM stream_ring_internal.stream_depth(relid) d JOIN pg_prepared_xacts p ON p.transaction = d.blocking_xid,
       LATERAL (SELECT stream_ring_internal.patience_of(stream)) r (rest)
  WHERE p.prepared < clock_timestamp() - r.rest;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.prepared_alert IS 'internal: the alert for a prepared transaction that holds readers back';

-- A stream that the others could not look at has an alert for that, so left_out
-- comes last.  This is STABLE so as to be inlined: setting up its queries anew
-- for each stream would cost more than running them.
CREATE FUNCTION stream_ring_internal.firing_alerts(relid oid, stream text)
RETURNS SETOF _alert_row LANGUAGE sql STABLE ROWS 2 AS $$
  SELECT * FROM stream_ring_internal.stream_alerts(relid, stream)
  UNION ALL SELECT * FROM stream_ring_internal.replication_alerts(relid, stream)
  UNION ALL SELECT * FROM stream_ring_internal.capture_alerts(relid, stream)
  UNION ALL SELECT * FROM stream_ring_internal.citus_alerts(relid, stream) WHERE stream_ring_internal.has_citus()
  UNION ALL SELECT a.* FROM stream_ring_internal.overdue(relid) o, stream_ring_internal.overdue_alert(stream, o.since, o.cause) a
  UNION ALL SELECT * FROM stream_ring_internal.prepared_alert(relid, stream) WHERE EXISTS (SELECT FROM pg_catalog.pg_prepared_xact())
  UNION ALL
  SELECT NULL, 'scrub_failing', NULL,
         pg_catalog.format('Expired or trimmed events are still in the file: wiping them failed with SQLSTATE %s.', e.code),
         pg_catalog.format('Mend the cause, which the server log has, and run stream_ring.scrub_stream(%L).', stream)
  FROM stream_ring_internal.scrub_error(relid) e
  UNION ALL
  SELECT NULL, 'unobserved', NULL, pg_catalog.format('The views leave the stream out: %s.', l.reason),
         coalesce(l.hint, pg_catalog.format('Run stream_ring.verify_stream(%L).', stream))
  FROM stream_ring_internal.left_out(relid) l
$$;
COMMENT ON FUNCTION stream_ring_internal.firing_alerts IS 'internal: a stream''s rows of the view alerts';

CREATE VIEW alerts AS
SELECT s.stream, f.consumer, f.alert, coalesce(l.since, f.since, pg_catalog.statement_timestamp()) AS since,
       f.detail, f.hint, pg_catalog.obj_description(s.relid, 'pg_class') COLLATE "default" AS responder
FROM _stream s
     CROSS JOIN stream_ring_internal.firing_alerts(s.relid, s.stream) f
     LEFT JOIN _logged_alert l ON (l.stream, l.consumer, l.alert) = (s.relid, coalesce(f.consumer, ''), f.alert)
WHERE NOT stream_ring_internal.is_scratch(s.stream);
COMMENT ON VIEW alerts IS 'the alerts that are firing, what to do about each, and who responds';

CREATE FUNCTION stream_ring_internal.alert_subject(alert text, stream text, consumer text) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN format('alert %s on stream %s%s of database %s', alert, to_json(stream),
              ', consumer ' || to_json(nullif(consumer, '')) || ',', to_json(current_database()::text));
COMMENT ON FUNCTION stream_ring_internal.alert_subject IS 'internal: how the server log names an alert, on one line';

-- The sampler calls this once a period for each range of streams.  The alerts
-- of an unobserved stream stay as they are.  An open transaction that drops a
-- stream has deleted its rows, and this must not wait for it.
CREATE FUNCTION stream_ring_internal.log_alerts(after oid, through oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  change record;
BEGIN
  PERFORM stream_ring_internal.drop_abandoned_scratch(after, through);

  FOR change IN
    WITH firing AS MATERIALIZED (
      SELECT s.relid AS stream, coalesce(f.consumer, '') AS consumer, f.alert, f.since, f.detail, f.hint
      FROM stream_ring._stream s, stream_ring_internal.firing_alerts(s.relid, s.stream) f
      WHERE s.relid > after AND s.relid <= through AND NOT stream_ring_internal.is_scratch(s.stream)
    ), fired AS (
      INSERT INTO stream_ring._logged_alert
      SELECT f.stream, f.consumer, f.alert, coalesce(f.since, clock_timestamp()) FROM firing f
      WHERE NOT EXISTS (SELECT FROM stream_ring._logged_alert l
                        WHERE (l.stream, l.consumer, l.alert) = (f.stream, f.consumer, f.alert))
      ON CONFLICT DO NOTHING
      RETURNING *
    ), cleared AS (
      DELETE FROM stream_ring._logged_alert
      WHERE ctid = ANY (ARRAY(
        SELECT l.ctid FROM stream_ring._logged_alert l
        WHERE l.stream > after AND l.stream <= through
          AND l.stream NOT IN (SELECT f.stream FROM firing f WHERE f.alert = 'unobserved')
          AND (l.stream, l.consumer, l.alert) NOT IN (SELECT f.stream, f.consumer, f.alert FROM firing f)
        FOR UPDATE SKIP LOCKED))
      RETURNING *
    )
    SELECT stream_ring_internal.alert_subject(l.alert, coalesce(s.stream, l.stream::text), l.consumer) AS subject,
           l.since, f.detail, f.hint, obj_description(l.stream, 'pg_class') AS responder
    FROM (TABLE fired UNION ALL TABLE cleared) l
         LEFT JOIN firing f ON (f.stream, f.consumer, f.alert) = (l.stream, l.consumer, l.alert)
         LEFT JOIN stream_ring._stream s ON s.relid = l.stream
    ORDER BY 1
  LOOP
    IF change.detail IS NULL THEN
      RAISE LOG 'stream_ring: % cleared after % s', change.subject, stream_ring_internal.seconds(clock_timestamp() - change.since);
    ELSE
      RAISE LOG 'stream_ring: % fired', change.subject
        USING DETAIL = split_part(change.detail, '  The key is ', 1),
              HINT = concat(change.hint, '  Responder: ' || change.responder);
    END IF;
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.log_alerts IS 'internal: logs the alerts that have fired or cleared since the last call';
REVOKE ALL ON FUNCTION stream_ring_internal.log_alerts FROM PUBLIC;

CREATE FUNCTION stream_ring_internal.forget_stream(relid oid, stream text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  cleared record;
BEGIN
  DELETE FROM stream_ring._budget b WHERE b.stream = relid;
  PERFORM stream_ring_internal.forget_captures(relid);
  FOR cleared IN DELETE FROM stream_ring._logged_alert l WHERE l.stream = relid RETURNING l.* LOOP
    RAISE LOG 'stream_ring: % cleared, as the stream is being dropped',
      stream_ring_internal.alert_subject(cleared.alert, stream, cleared.consumer);
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.forget_stream IS 'internal: removes a dropped stream''s stages, soak and alerts';
REVOKE ALL ON FUNCTION stream_ring_internal.forget_stream FROM PUBLIC;
