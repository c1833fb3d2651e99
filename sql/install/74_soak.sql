-- The soak: a sustained deficit on a scratch copy of a stream.
--
-- Load follows a schedule of ticks, each one transaction that drains and then
-- publishes what is due.  A tick that runs late is followed at once by the
-- next, so the two rates keep their ratio.  The verdict rests on the last
-- quarter of the run, which is called the window here.

CREATE TYPE _soak_sample AS (
  seconds double precision, scheduled_seconds double precision, memory_bytes bigint,
  backlog_events bigint, age_seconds double precision, lost_events bigint, refused_events bigint,
  within_bounds boolean);
COMMENT ON TYPE _soak_sample IS 'internal: one look at a soak''s scratch stream';

CREATE TYPE _soak_run AS (
  stream text, scratch text, settings text, on_full text, max_delivery_seconds double precision,
  dedupe boolean, publish_rate double precision, drain_rate double precision, event_bytes integer,
  capacity bigint, predicted_seconds double precision, settle_seconds double precision,
  seconds double precision, tick_seconds double precision,
  started_at timestamptz, ticks bigint, samples _soak_sample[], done boolean);
COMMENT ON TYPE _soak_run IS 'internal: the plan and progress of a soak';

CREATE FUNCTION stream_ring_internal.soak_settings(
  retention_seconds double precision, max_bytes bigint, max_events bigint, on_full text, durable boolean,
  max_delivery_seconds double precision, dedupe_ids bigint, compression text)
RETURNS text LANGUAGE sql STABLE PARALLEL SAFE
RETURN ROW(retention_seconds::numeric, max_bytes, max_events, on_full, durable,
           max_delivery_seconds::numeric, dedupe_ids)::text || CASE compression WHEN 'none' THEN '' ELSE compression END;
COMMENT ON FUNCTION stream_ring_internal.soak_settings IS 'internal: the settings that a soak''s verdict depends on, as one value';

-- A scratch stream's name says which statement made it, so nothing else need
-- be recorded to find one that was left behind.
CREATE FUNCTION stream_ring_internal.scratch_name(pid integer, statement_start timestamptz) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN format('_soak_%s_%s', pid, (extract(epoch FROM statement_start) * 1000000)::bigint);
COMMENT ON FUNCTION stream_ring_internal.scratch_name IS 'internal: the name of the scratch stream of a CALL of soak';

CREATE FUNCTION stream_ring_internal.is_scratch(stream text) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN stream COLLATE "C" ~ '^_soak_[0-9]+_[0-9]{16}$';
COMMENT ON FUNCTION stream_ring_internal.is_scratch IS 'internal: whether a stream is the scratch copy of a soak';

CREATE FUNCTION stream_ring_internal.drop_abandoned_scratch(after oid, through oid) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  scratch text;
BEGIN
  FOR scratch IN
    SELECT s.stream FROM stream_ring._stream s
    WHERE stream_ring_internal.is_scratch(s.stream) AND s.relid > after AND s.relid <= through
  LOOP
    -- With track_activities off, only the end of the connection can be seen.
    CONTINUE WHEN EXISTS (
      SELECT FROM pg_stat_activity a
      WHERE a.state = 'active' AND stream_ring_internal.scratch_name(a.pid, a.query_start) = scratch
         OR a.state = 'disabled' AND a.pid::text = split_part(scratch, '_', 3));
    BEGIN
      EXECUTE format('LOCK streams.%I NOWAIT', scratch);
      PERFORM stream_ring.drop_stream(scratch);
      RAISE LOG 'stream_ring: dropped stream "%", which an interrupted soak left behind', scratch;
    EXCEPTION WHEN lock_not_available OR undefined_table THEN
      NULL;  -- in use, so the next period tries again; or dropped just now
    WHEN OTHERS THEN
      RAISE LOG 'stream_ring: could not drop stream "%", which an interrupted soak left behind: %', scratch, SQLERRM;
    END;
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.drop_abandoned_scratch IS 'internal: drops the scratch streams of soaks that no longer run';
REVOKE ALL ON FUNCTION stream_ring_internal.drop_abandoned_scratch FROM PUBLIC;

-- Checks the arguments, predicts the outcome and creates the scratch stream.
CREATE FUNCTION stream_ring_internal.soak_start(
  stream text, publish_rate double precision, drain_rate double precision,
  seconds double precision, event_bytes bigint)
RETURNS _soak_run LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  max_tick_bytes CONSTANT integer := 4 * 1024 * 1024;
  relid CONSTANT oid := stream_ring_internal.find_stream(stream, as_owner => true);
  s record := stream_ring_internal.stream_status(relid);
  m record := stream_ring_internal.stream_internals(relid);
  deficit CONSTANT double precision := CASE WHEN publish_rate > drain_rate THEN publish_rate - drain_rate END;
  age_limit double precision := CASE WHEN s.on_full <> 'reject' THEN s.retention_seconds END;
  batch_events bigint;
  run stream_ring._soak_run;
BEGIN
  -- Made-up events would not compress as the real ones do, so the copy stores
  -- them as they are, at the size that the real ones take.
  run.event_bytes := coalesce(ceil(event_bytes / CASE WHEN s.compression = 'none' THEN 1 ELSE coalesce(s.compression_ratio, 1) END),
                              m.measured_bytes / nullif(m.measured_events, 0),
                              s.stored_bytes / nullif(s.published_events, 0), 240);
  PERFORM stream_ring_internal.check_range('publish_per_second', publish_rate, 0.001, 1e9),
          stream_ring_internal.check_range('drain_per_second', drain_rate, 0.001, 1e9),
          stream_ring_internal.check_range('seconds', coalesce(seconds, 1), 0.1, 1e9),
          stream_ring_internal.check_range('event_bytes', run.event_bytes, 1, least(s.max_bytes / 2, 1e9));
  IF seconds IS NULL AND deficit IS NULL THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('a soak of stream "%s" would never reach its bound', stream),
      HINT = 'Make publish_per_second greater than drain_per_second.';
  END IF;

  -- A tick is a small part of the capacity and of the age, so as to blur neither.
  run.capacity := least(s.max_events, s.max_bytes / run.event_bytes);
  run.tick_seconds := greatest(0.0005, least(0.05, age_limit / 50, run.capacity / publish_rate / 50,
                                             max_tick_bytes / publish_rate / run.event_bytes));
  run.tick_seconds := least(run.tick_seconds, greatest(max_tick_bytes / run.event_bytes, 1) / publish_rate);
  batch_events := greatest(1, round(publish_rate * run.tick_seconds));
  run.capacity := least(s.max_events,
                        floor(s.max_bytes / stream_ring_internal.batch_bytes(run.event_bytes, batch_events) * batch_events));

  -- An event's age at delivery grows by deficit / publish_rate each second,
  -- until it meets the age bound or the age that a full stream imposes.
  run.predicted_seconds := least(age_limit,
    run.capacity / CASE s.on_full WHEN 'drop_oldest' THEN publish_rate ELSE drain_rate END);
  run.settle_seconds := run.predicted_seconds * publish_rate / deficit;
  run.seconds := coalesce(seconds, ceil(run.settle_seconds * 1.5) + 2);

  run.stream := stream;
  run.scratch := stream_ring_internal.scratch_name(pg_backend_pid(), statement_timestamp());
  run.settings := stream_ring_internal.soak_settings(s.retention_seconds, s.max_bytes, s.max_events, s.on_full,
                                             s.durable, s.max_delivery_seconds, s.dedupe_ids, s.compression);
  run.on_full := s.on_full;
  run.max_delivery_seconds := s.max_delivery_seconds;
  run.dedupe := s.dedupe_ids > 0;
  run.publish_rate := publish_rate;
  run.drain_rate := drain_rate;
  run.ticks := 0;
  run.samples := '{}';

  -- The copy reserves no more of the pool than max_events lets it use.
  IF s.max_events * (run.event_bytes + 64.0) * 2 < s.max_bytes THEN
    s.max_bytes := greatest(s.max_events * (run.event_bytes + 64) * 2, 65536);
  END IF;
  PERFORM stream_ring.create_stream(run.scratch, retention_seconds => s.retention_seconds,
    max_bytes => s.max_bytes, max_events => s.max_events, on_full => s.on_full, payload_type => 'text',
    durable => s.durable, dedupe_ids => s.dedupe_ids, compression => 'none');
  PERFORM stream_ring.create_consumer(run.scratch, 'soak', on_gap => 'skip');
  RAISE NOTICE 'soaking a copy of stream "%" for % s: it holds % events of % bytes, and delivery age should level off at % s',
    stream, run.seconds::numeric, run.capacity, run.event_bytes, round(run.predicted_seconds::numeric, 2);
  RETURN run;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.soak_start IS 'internal: plans a soak and creates its scratch stream';

CREATE FUNCTION stream_ring_internal.soak_measure(run _soak_run, seconds double precision, age_seconds double precision)
RETURNS _soak_sample LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  sample stream_ring._soak_sample;
BEGIN
  SELECT seconds, run.ticks * run.tick_seconds, d.resident_bytes, d.backlog_events, age_seconds, c.lost_events,
         s.dropped_events + s.rejected_events, d.bytes <= s.max_bytes AND d.events <= coalesce(s.max_events, d.events)
  INTO STRICT sample
  FROM stream_ring._stream r, stream_ring_internal.stream_status(r.relid) s, stream_ring_internal.stream_depth(r.relid) d,
       stream_ring_internal.consumer_status(r.relid) c
  WHERE r.stream = run.scratch AND c.consumer = 'soak';

  IF pg_has_role('pg_read_all_stats', 'USAGE') THEN
    sample.memory_bytes := sample.memory_bytes + (SELECT sum(total_bytes) FROM pg_backend_memory_contexts);
  END IF;
  RETURN sample;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.soak_measure IS 'internal: measures a soak''s scratch stream';

CREATE FUNCTION stream_ring_internal.soak_tick(run _soak_run)
RETURNS _soak_run LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  max_samples CONSTANT integer := 120;
  samples_per_notice CONSTANT integer := 12;
  tick_start CONSTANT double precision := run.ticks * run.tick_seconds;
  tick_end CONSTANT double precision := (run.ticks + 1) * run.tick_seconds;
  offered CONSTANT bigint := floor(run.publish_rate * tick_start);
  to_publish CONSTANT integer := floor(run.publish_rate * tick_end) - offered;
  to_drain CONSTANT bigint := floor(run.drain_rate * tick_end) - floor(run.drain_rate * tick_start);
  elapsed double precision;
  age double precision;
  sample stream_ring._soak_sample;
BEGIN
  run.started_at := coalesce(run.started_at, clock_timestamp());
  PERFORM pg_sleep_until(run.started_at + make_interval(secs => tick_start));
  elapsed := extract(epoch FROM clock_timestamp() - run.started_at);
  run.done := elapsed >= run.seconds;

  IF to_drain > 0 THEN
    SELECT extract(epoch FROM clock_timestamp() - min(e.published_at)) INTO age
    FROM stream_ring.consume_text(run.scratch, 'soak', to_drain, auto_ack => true,
                                  max_bytes => greatest(least(to_drain, run.capacity), 1) * (run.event_bytes + 64)) e;
  END IF;

  IF run.done OR (to_drain > 0 AND elapsed >= run.seconds * (cardinality(run.samples) + 1) / max_samples) THEN
    sample := stream_ring_internal.soak_measure(run, elapsed, age);
    run.samples := run.samples || sample;
    IF cardinality(run.samples) % samples_per_notice = 0 THEN
      RAISE NOTICE '% of % s: backlog % events, delivery age % s, memory %, % events lost or refused',
        round(elapsed::numeric, 1), run.seconds::numeric, sample.backlog_events, round(coalesce(age, 0)::numeric, 2),
        pg_size_pretty(sample.memory_bytes), greatest(sample.lost_events, sample.refused_events);
    END IF;
  END IF;

  IF to_publish > 0 THEN
    BEGIN
      PERFORM stream_ring.publish_batch(run.scratch, array_fill(repeat('x', run.event_bytes), ARRAY[to_publish]),
        dedupe_ids => CASE WHEN run.dedupe THEN ARRAY(SELECT generate_series(offered + 1, offered + to_publish)) END);
    EXCEPTION WHEN SQLSTATE 'SR003' THEN
      NULL;  -- The stream counts the rejection, and the publisher sheds the load.
    END;
  END IF;

  run.ticks := run.ticks + 1;
  RETURN run;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.soak_tick IS 'internal: drains and publishes one tick of a soak';

CREATE FUNCTION stream_ring_internal.soak_judge(
  run _soak_run,
  OUT verdict text, OUT measured_seconds double precision, OUT backlog_events bigint,
  OUT memory_growth_bytes bigint, OUT shed_events bigint, OUT detail text)
LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  age_tolerance CONSTANT double precision := 0.1;
  pace_tolerance CONSTANT double precision := 0.05;
  window_start CONSTANT double precision := run.seconds * 3 / 4;
  window_middle CONSTANT double precision := run.seconds * 7 / 8;
  predicted CONSTANT numeric := round(run.predicted_seconds::numeric, 2);
  w record;
BEGIN
  SELECT count(s.age_seconds) AS ages,
         (max(s.scheduled_seconds) - min(s.scheduled_seconds)) / nullif(max(s.seconds) - min(s.seconds), 0) AS pace,
         percentile_cont(0.5) WITHIN GROUP (ORDER BY s.age_seconds) AS age,
         percentile_cont(0.5) WITHIN GROUP (ORDER BY s.age_seconds) FILTER (WHERE s.seconds < window_middle) AS early_age,
         percentile_cont(0.5) WITHIN GROUP (ORDER BY s.age_seconds) FILTER (WHERE s.seconds >= window_middle) AS late_age,
         (array_agg(s.memory_bytes ORDER BY s.seconds))[1] AS first_memory,
         max(s.memory_bytes) AS most_memory,
         max(s.backlog_events) AS backlog,
         max(s.lost_events) AS lost,
         max(s.refused_events) AS refused,
         max(s.lost_events + s.refused_events) > min(s.lost_events + s.refused_events) AS policy_fired
  INTO w
  FROM unnest(run.samples) s
  WHERE s.seconds >= window_start;

  measured_seconds := round(w.age::numeric, 3);
  backlog_events := w.backlog;
  memory_growth_bytes := w.most_memory - w.first_memory;
  shed_events := greatest(w.lost, w.refused);

  -- The first case that applies decides.
  SELECT c.verdict, c.detail INTO verdict, detail
  FROM (VALUES
    (1, false IN (SELECT s.within_bounds FROM unnest(run.samples) s), 'fail',
     'The stream held more than its bounds allow.'),
    (2, run.on_full = 'reject' AND w.lost > 0, 'fail',
     format('The consumer lost %s events, though the policy is reject.', w.lost)),
    (3, run.settle_seconds IS NULL, 'inconclusive',
     'The run never reached the bound, since the consumer drains as fast as events arrive.'),
    (4, run.settle_seconds > window_start, 'inconclusive',
     format('The run ended before delivery age could level off at the bound: give it %s s.',
            ceil(run.settle_seconds * 1.5) + 2)),
    (5, abs(w.pace - 1) > pace_tolerance, 'inconclusive',
     format('The server ran the load at %s%% of the rates asked for: try lower ones.', round(100 * w.pace))),
    (6, w.ages < 6 OR w.early_age IS NULL OR w.late_age IS NULL, 'inconclusive',
     'Too few events were delivered in the last quarter of the run: give it longer.'),
    (7, NOT w.policy_fired, 'fail',
     format('The policy %s did not fire in the last quarter of the run.', run.on_full)),
    (8, memory_growth_bytes > w.first_memory / 20 + 1024 * 1024, 'fail',
     format('Memory grew by %s in the last quarter of the run.', pg_size_pretty(memory_growth_bytes))),
    (9, greatest(abs(w.early_age / run.predicted_seconds - 1), abs(w.late_age / run.predicted_seconds - 1))
        > age_tolerance, 'fail',
     format('Delivery age went from %s s to %s s, where it should have stayed at %s s.',
            round(w.early_age::numeric, 2), round(w.late_age::numeric, 2), predicted)),
    (10, predicted > run.max_delivery_seconds, 'fail',
     format('Delivery age levelled off at %s s, but max_delivery_seconds is %s.',
            round(w.age::numeric, 2), run.max_delivery_seconds::numeric)),
    (11, true, 'pass',
     format('Memory stayed flat, %s fired, and delivery age levelled off at %s s against a predicted %s s.',
            run.on_full, round(w.age::numeric, 2), predicted))) c (rank, applies, verdict, detail)
  WHERE c.applies
  ORDER BY c.rank
  LIMIT 1;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.soak_judge IS 'internal: the verdict on a soak''s samples';

-- A procedure that commits can have no SET clause, so this one uses no operator
-- and qualifies every name.
CREATE PROCEDURE soak(
  stream text,
  publish_per_second double precision,
  drain_per_second double precision,
  seconds seconds_arg DEFAULT NULL,
  event_bytes bytes_arg DEFAULT NULL,
  INOUT verdict text DEFAULT NULL,
  INOUT predicted_age_seconds double precision DEFAULT NULL,
  INOUT measured_age_seconds double precision DEFAULT NULL,
  INOUT capacity bigint DEFAULT NULL,
  INOUT backlog_events bigint DEFAULT NULL,
  INOUT memory_growth_bytes bigint DEFAULT NULL,
  INOUT shed_events bigint DEFAULT NULL,
  INOUT detail text DEFAULT NULL)
LANGUAGE plpgsql AS $$
DECLARE
  run stream_ring._soak_run;
BEGIN
  run := stream_ring_internal.soak_start(stream, publish_per_second, drain_per_second, seconds, event_bytes);
  LOOP
    COMMIT;
    -- An interruption that misses this block is left to stream_ring_internal.drop_abandoned_scratch.
    BEGIN
      run := stream_ring_internal.soak_tick(run);
    EXCEPTION WHEN query_canceled OR OTHERS THEN
      PERFORM stream_ring.drop_stream(run.scratch, if_exists => true);
      COMMIT;
      RAISE;
    END;
    EXIT WHEN run.done;
  END LOOP;
  COMMIT;
  PERFORM stream_ring.drop_stream(run.scratch);
  COMMIT;

  SELECT * INTO verdict, measured_age_seconds, backlog_events, memory_growth_bytes, shed_events, detail
  FROM stream_ring_internal.soak_judge(run);
  predicted_age_seconds := pg_catalog.round(run.predicted_seconds::numeric, 3);
  capacity := run.capacity;
  PERFORM stream_ring_internal.soak_record(run, verdict, detail);
END
$$;
COMMENT ON PROCEDURE soak IS 'try a stream''s settings on a scratch copy, under a sustained deficit';

CREATE FUNCTION stream_ring_internal.soak_record(run _soak_run, verdict text, detail text) RETURNS void LANGUAGE sql
BEGIN ATOMIC
  INSERT INTO _budget_entry
  SELECT (run).stream, NULL,
         to_jsonb(ROW((run).settings, verdict = 'pass', (run).drain_rate, detail, clock_timestamp())::_soak_result)
  WHERE verdict <> 'inconclusive';
END;
COMMENT ON FUNCTION stream_ring_internal.soak_record IS 'internal: keeps a soak''s verdict for the audit';
