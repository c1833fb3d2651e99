-- Sizing: the arithmetic of a retention budget, and advise, which applies it
-- to a stream's measured traffic.

CREATE FUNCTION stream_ring_internal.check_range(argument text, value double precision, low double precision, high double precision)
RETURNS void LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF (value BETWEEN low AND high) IS NOT TRUE THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('%s must be between %s and %s', argument, low::numeric, high::numeric),
      DETAIL = format('It is %s.', coalesce(value::text, 'null'));
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.check_range IS 'internal: raises an error for an argument that is null or out of range';

CREATE FUNCTION stream_ring_internal.find_stream(stream text, as_owner boolean)
RETURNS oid LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  s record;
BEGIN
  IF stream IS NULL THEN
    RAISE null_value_not_allowed USING MESSAGE = 'stream must not be null';
  END IF;
  SELECT * INTO s FROM stream_ring._stream x WHERE x.stream = find_stream.stream;
  IF NOT FOUND THEN
    RAISE undefined_table USING
      MESSAGE = format('stream "%s" does not exist', stream),
      HINT = 'The view stream_ring.streams lists the streams.';
  ELSIF as_owner AND NOT pg_has_role(s.relowner, 'USAGE') THEN
    RAISE insufficient_privilege USING MESSAGE = format('must be owner of stream "%s"', stream);
  ELSIF NOT EXISTS (SELECT FROM stream_ring_internal.stream_status(s.relid)) THEN
    IF NOT EXISTS (SELECT FROM stream_ring_internal.left_out(s.relid)) THEN
      RAISE insufficient_privilege USING MESSAGE = format('permission denied for stream "%s"', stream);
    END IF;
    -- The views pass over a stream that is locked or damaged.  This waits for it, or raises its error.
    PERFORM stream_ring.last_seq(stream);
  END IF;
  RETURN s.relid;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.find_stream IS 'internal: the relation of a stream that the caller may see, or owns';

CREATE FUNCTION stream_ring_internal.round_seconds(seconds numeric) RETURNS numeric
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN trim_scale(trunc(seconds, CASE WHEN seconds >= 100 THEN 0 WHEN seconds >= 1 THEN 2 ELSE 4 END));
COMMENT ON FUNCTION stream_ring_internal.round_seconds IS 'internal: a duration rounded down for display';

-- A stream that has overflowed is too small, however short its traffic was.
CREATE FUNCTION stream_ring_internal.enough_traffic(active_seconds bigint, events bigint, shed_events bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN active_seconds >= 3 AND events >= 100 OR events > 0 AND shed_events > 0;
COMMENT ON FUNCTION stream_ring_internal.enough_traffic IS 'internal: whether a stream has seen enough traffic to be sized by it';

CREATE FUNCTION stream_ring_internal.seconds_at_peak(max_bytes bigint, max_events bigint, peak_bytes bigint, peak_events bigint)
RETURNS double precision LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN least(max_bytes::double precision / nullif(peak_bytes, 0), max_events::double precision / nullif(peak_events, 0));
COMMENT ON FUNCTION stream_ring_internal.seconds_at_peak IS 'internal: how long the size and count bounds last at the peak rate';

CREATE FUNCTION size_retention(
  event_bytes double precision,
  batch_events double precision,
  peak_batches_per_second double precision,
  retention_seconds seconds_arg DEFAULT 86400,
  max_bytes bytes_arg DEFAULT 268435456,
  framing_bytes double precision DEFAULT NULL,
  compression_ratio double precision DEFAULT 1,
  OUT batch_bytes double precision,
  OUT needed_bytes bigint,
  OUT effective_retention_seconds double precision,
  OUT bounds_agree boolean)
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  retention CONSTANT double precision := retention_seconds;
  bound CONSTANT bigint := max_bytes;
  bytes_per_second numeric;
BEGIN
  PERFORM stream_ring_internal.check_range('event_bytes', event_bytes, 0, 2 ^ 30),
          stream_ring_internal.check_range('batch_events', batch_events, 1, 1e9),
          stream_ring_internal.check_range('peak_batches_per_second', peak_batches_per_second, 0, 1e9),
          stream_ring_internal.check_range('retention_seconds', retention, 0.001, 3155760000),
          stream_ring_internal.check_range('max_bytes', bound, 1, 1e18),
          stream_ring_internal.check_range('framing_bytes', coalesce(framing_bytes, 0), 0, 1e12),
          stream_ring_internal.check_range('compression_ratio', compression_ratio, 1, 1e6);

  batch_bytes := round(coalesce(event_bytes * batch_events / compression_ratio + framing_bytes,
    stream_ring_internal.batch_bytes(ceil(event_bytes)::bigint, ceil(batch_events)::bigint, compression_ratio))::numeric, 2);
  bytes_per_second := batch_bytes::numeric * peak_batches_per_second::numeric;
  needed_bytes := ceil(bytes_per_second * retention::numeric);
  bounds_agree := needed_bytes <= bound;
  effective_retention_seconds := CASE WHEN bounds_agree THEN retention
    ELSE stream_ring_internal.round_seconds(bound::numeric / bytes_per_second) END;
END
$$;
COMMENT ON FUNCTION size_retention IS 'the bytes that a retention needs at the peak rate, and how long max_bytes lasts';

CREATE FUNCTION size_capacity(
  item_bytes double precision,
  spare_bytes bytes_arg,
  drain_per_second double precision,
  delivery_age_seconds seconds_arg,
  OUT memory_bound bigint,
  OUT age_bound bigint,
  OUT capacity bigint,
  OUT binding_bound text)
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.check_range('item_bytes', item_bytes, 1, 1e12),
          stream_ring_internal.check_range('spare_bytes', spare_bytes::bigint, 0, 1e18),
          stream_ring_internal.check_range('drain_per_second', drain_per_second, 0, 1e9),
          stream_ring_internal.check_range('delivery_age_seconds', delivery_age_seconds, 0, 3155760000);

  memory_bound := div(spare_bytes::bigint, item_bytes::numeric);
  age_bound := floor(drain_per_second::numeric * delivery_age_seconds::double precision::numeric);
  capacity := least(memory_bound, age_bound);
  binding_bound := CASE WHEN memory_bound < age_bound THEN 'memory' ELSE 'age' END;
END
$$;
COMMENT ON FUNCTION size_capacity IS 'the max_events that both spare memory and the needed delivery age allow';

CREATE FUNCTION advise(
  stream text,
  outage_seconds seconds_arg DEFAULT NULL,
  margin double precision DEFAULT 0.5,
  OUT verdict text,
  OUT event_bytes bigint,
  OUT peak_bytes_per_second bigint,
  OUT needed_retention_seconds double precision,
  OUT needed_bytes bigint,
  OUT effective_retention_seconds double precision,
  OUT capacity bigint,
  OUT more_bytes text,
  OUT shorter_retention text,
  OUT limit_backlog text,
  OUT summary text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  megabyte CONSTANT bigint := 1024 * 1024;
  largest_stream CONSTANT bigint := megabyte * megabyte;
  relid CONSTANT oid := stream_ring_internal.find_stream(stream, as_owner => false);
  outage CONSTANT numeric := outage_seconds::double precision;
  command CONSTANT text := 'SELECT stream_ring.alter_stream(%L, %s);';
  s record := stream_ring_internal.stream_status(relid);
  m record := stream_ring_internal.stream_internals(relid);
  lasts numeric := stream_ring_internal.seconds_at_peak(s.max_bytes, s.max_events,
                                                m.peak_bytes_per_second, m.peak_events_per_second);
  retention numeric := s.retention_seconds;
  wanted numeric := retention;
  drain double precision := (SELECT min(c.drain_rate) FROM stream_ring_internal.consumer_status(relid) c);
  new_bytes bigint;
  new_events bigint;
  pool_free bigint;
  lines text[];
BEGIN
  PERFORM stream_ring_internal.check_range('margin', margin, 0, 10);
  IF outage IS NOT NULL THEN
    PERFORM stream_ring_internal.check_range('outage_seconds', outage, 0.001, 1e8);
    wanted := ceil(outage * (1 + margin::numeric));
  END IF;
  needed_retention_seconds := wanted;

  IF lasts IS NULL OR NOT stream_ring_internal.enough_traffic(m.active_seconds, m.measured_events,
                                                              s.evicted_by_size + s.dropped_events + s.rejected_events) THEN
    verdict := 'too little traffic';
    summary := format(E'Stream "%s" has had too little traffic to judge: %s events in %s different seconds.\n'
                      'It takes 100 events in 3, since the server started, and some within the last day.\n'
                      'Until then, give your own estimates to stream_ring.size_retention.',
                      stream, m.measured_events, m.active_seconds);
    RETURN;
  END IF;

  event_bytes := ceil(m.measured_bytes::numeric / m.measured_events);
  peak_bytes_per_second := m.peak_bytes_per_second;
  needed_bytes := ceil(peak_bytes_per_second * wanted);
  effective_retention_seconds := least(retention, stream_ring_internal.round_seconds(lasts));
  verdict := CASE WHEN least(lasts, retention) >= wanted THEN 'fits' ELSE 'too small' END;
  lines := ARRAY[
    format('Stream "%s" peaks at %s events and %s a second; an event takes %s bytes%s.',
           stream, m.peak_events_per_second, pg_size_pretty(peak_bytes_per_second), event_bytes,
           CASE WHEN s.compression <> 'none' THEN ' once compressed' END),
    CASE WHEN outage IS NULL
      THEN format('Its retention of %s s needs %s at that rate.', wanted, pg_size_pretty(needed_bytes))
      ELSE format('An outage of %s s plus %s%% needs a retention of %s s, and %s at that rate.',
                  outage, trim_scale(100 * margin::numeric), wanted, pg_size_pretty(needed_bytes)) END,
    format('With retention_seconds %s and max_bytes %s%s it keeps %s s, which is %s.',
           retention, pg_size_pretty(s.max_bytes), ' and max_events ' || s.max_events,
           effective_retention_seconds::numeric, CASE verdict WHEN 'fits' THEN 'enough' ELSE 'too little' END)];

  IF verdict = 'too small' AND needed_bytes > largest_stream THEN
    lines := lines || 'No stream can be that large: spread the events over several.'::text;
  ELSIF verdict = 'too small' THEN
    new_bytes := CASE WHEN needed_bytes > s.max_bytes THEN ceil(needed_bytes::numeric / megabyte) * megabyte END;
    new_events := CASE WHEN m.peak_events_per_second * wanted > s.max_events
                       THEN ceil(m.peak_events_per_second * wanted) END;
    more_bytes := format(command, stream, concat_ws(', ', 'retention_seconds => ' || wanted,
                                                    'max_bytes => ' || new_bytes, 'max_events => ' || new_events));
    lines := lines || ARRAY['To keep that much:', '  ' || more_bytes];

    SELECT p.pool_bytes - p.reserved_bytes INTO pool_free FROM stream_ring.memory p;
    IF NOT s.durable AND new_bytes - s.max_bytes > pool_free THEN
      lines := lines || format('The pool has only %s unreserved, so raise stream_ring.max_memory first.',
                               pg_size_pretty(pool_free));
    END IF;
  END IF;

  IF lasts < greatest(wanted, retention) THEN
    shorter_retention := format(command, stream,
                                'retention_seconds => ' || greatest(stream_ring_internal.round_seconds(lasts), 0.001));
    lines := lines || ARRAY['To promise only what the present size holds:', '  ' || shorter_retention];
  END IF;

  IF s.max_delivery_seconds IS NOT NULL AND drain * s.max_delivery_seconds >= 1 THEN
    capacity := (stream_ring.size_capacity(event_bytes, s.max_bytes, drain, s.max_delivery_seconds)).capacity;
    lines := lines || format('The slowest consumer drains %s events a second, so max_bytes and delivery within %s s allow %s events.',
                             round(drain::numeric, 1), s.max_delivery_seconds::numeric, capacity);
    IF capacity < least(s.max_events, s.max_bytes / event_bytes) THEN
      limit_backlog := format(command, stream, 'max_events => ' || capacity);
      lines := lines || ARRAY['To put freshness before history:', '  ' || limit_backlog];
    END IF;
  END IF;

  summary := array_to_string(lines, E'\n');
END
$$;
COMMENT ON FUNCTION advise IS 'size a stream from its measured peak traffic, with each remedy as a command';
