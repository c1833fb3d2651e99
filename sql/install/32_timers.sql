-- Events that wait to be published.  src/timer/timers.h explains the columns.

CREATE TABLE _timer (
  stream oid NOT NULL,
  id text COLLATE "C",
  due_at timestamptz NOT NULL,
  number bigint NOT NULL,
  scheduled_at timestamptz NOT NULL,
  bytes bigint NOT NULL,
  owner oid NOT NULL,
  restored boolean NOT NULL,
  key text,
  headers jsonb,
  payload bytea NOT NULL
) USING heap;
COMMENT ON TABLE _timer IS 'internal: events that wait to be published; see the function scheduled';
CREATE INDEX _timer_by_time ON _timer (stream, due_at, number);
CREATE INDEX _timer_by_id ON _timer (stream, id, number);

-- The id of a deleted row is still read, when its other values may be gone.
ALTER TABLE _timer ALTER id SET STORAGE PLAIN;
ALTER TABLE _timer REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _timer
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _timer ENABLE REPLICA TRIGGER skip_replicated;

-- The types of the arguments are as for publish.
DO $$
DECLARE
  f record;
BEGIN
  FOR f IN
    SELECT *
    FROM (VALUES ('schedule', 'text'), ('schedule', '"any"'), ('schedule_bytea', 'bytea')) AS payloads (name, payload_type),
         (VALUES ('text', 'DEFAULT NULL'), ('"any"', '')) AS keys (key_type, key_default)
  LOOP
    EXECUTE format($sql$
      CREATE FUNCTION stream_ring.%1$s(stream text, payload %2$s, due_at timestamptz, key %3$s %4$s,
        id anycompatible DEFAULT NULL::text, headers stream_ring.argument DEFAULT NULL, replace boolean DEFAULT true)
      RETURNS boolean AS 'MODULE_PATHNAME', 'sr_schedule' LANGUAGE C;
      COMMENT ON FUNCTION stream_ring.%1$s(text, %2$s, timestamptz, %3$s, anycompatible, stream_ring.argument, boolean) IS
        'publish an event at a later time; returns false if an earlier one with its id stays instead';
    $sql$, f.name, f.payload_type, f.key_type, f.key_default);
  END LOOP;

  FOR f IN SELECT * FROM (VALUES ('', 'json'), ('_text', 'text'), ('_bytea', 'bytea')) AS forms (suffix, type)
  LOOP
    EXECUTE format($sql$
      CREATE FUNCTION stream_ring.scheduled%1$s(stream text, id anycompatible DEFAULT NULL::text)
      RETURNS TABLE (id text, due_at timestamptz, key text, payload %2$s, headers jsonb, scheduled_at timestamptz, scheduled_by text)
      AS 'MODULE_PATHNAME', 'sr_scheduled' LANGUAGE C;
      COMMENT ON FUNCTION stream_ring.scheduled%1$s IS 'the events that wait to be published, in order, with %2$s payloads';
    $sql$, f.suffix, f.type);
  END LOOP;
END
$$;

CREATE FUNCTION unschedule(stream text, id anycompatible)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_unschedule' LANGUAGE C;
COMMENT ON FUNCTION unschedule IS 'cancel a scheduled event; returns whether it was still waiting';

CREATE FUNCTION publish_scheduled(stream text, through timestamptz DEFAULT NULL)
RETURNS bigint AS 'MODULE_PATHNAME', 'sr_publish_scheduled' LANGUAGE C;
COMMENT ON FUNCTION publish_scheduled IS 'publish now the events that are scheduled up to a time, or all; returns how many';

CREATE FUNCTION stream_ring_internal.scheduled_bytes(relid oid) RETURNS TABLE (bytes bigint)
AS 'MODULE_PATHNAME', 'sr_scheduled_bytes' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION stream_ring_internal.scheduled_bytes IS 'internal: what counts against max_scheduled_bytes';

CREATE FUNCTION stream_ring_internal.overdue(relid oid) RETURNS TABLE (since timestamptz, cause text)
AS 'MODULE_PATHNAME', 'sr_overdue' LANGUAGE C STRICT ROWS 1;
COMMENT ON FUNCTION stream_ring_internal.overdue IS 'internal: since when a scheduled event has been due, and why it waits';

CREATE FUNCTION stream_ring_internal.timer_rows(relid oid)
RETURNS TABLE (id text, due_at timestamptz, key text, payload bytea, headers jsonb, scheduled_at timestamptz, scheduled_by text)
AS 'MODULE_PATHNAME', 'sr_save_timers' LANGUAGE C STABLE STRICT;
COMMENT ON FUNCTION stream_ring_internal.timer_rows IS 'internal: a stream''s scheduled events, in order';

CREATE FUNCTION stream_ring_internal.save_timers(relid oid) RETURNS SETOF jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT jsonb_build_object(
    'id', id, 'due_at', due_at, 'key', key, 'headers', headers, 'scheduled_at', scheduled_at, 'scheduled_by', scheduled_by,
    'payload', CASE WHEN (SELECT atttypid = 'bytea'::regtype FROM pg_attribute WHERE (attrelid, attname) = (relid, 'payload'))
                    THEN E'\\x' || encode(payload, 'hex') ELSE convert_from(payload, getdatabaseencoding()) END)
  FROM stream_ring_internal.timer_rows(relid)
$$;
COMMENT ON FUNCTION stream_ring_internal.save_timers IS 'internal: a stream''s scheduled events, as saved state';

CREATE FUNCTION stream_ring_internal.restore_timer(
  stream text, payload text, due_at timestamptz, key text, id text, headers argument, scheduled_at timestamptz, scheduled_by text)
RETURNS void AS 'MODULE_PATHNAME', 'sr_restore_timer' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.restore_timer IS 'internal: gives a stream a saved scheduled event';
