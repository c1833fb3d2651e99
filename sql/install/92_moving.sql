
-- Moving a stream to another server.  There it follows the old one, as a restore
-- that goes on in steps, and at the end takes over the rest of its saved state.
-- The option "following" keeps publishers and consumers off the new stream until
-- then, and "moved" keeps them off the old one from then on.

CREATE FUNCTION stream_ring_internal.restart_following(relid oid) RETURNS void
AS 'MODULE_PATHNAME', 'sr_restart_following' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.restart_following IS
  'internal: waits for the stream''s users, and makes its next copy start from nothing';

CREATE FUNCTION stream_ring_internal.resume_following(relid oid) RETURNS bigint
AS 'MODULE_PATHNAME', 'sr_resume_following' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.resume_following IS
  'internal: keeps other callers out, and returns the position from which to copy';

CREATE FUNCTION start_following(stream text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  relation CONSTANT regclass := stream_ring_internal.find_stream(stream, as_owner => true);
BEGIN
  PERFORM stream_ring_internal.restart_following(relation);
  EXECUTE format('ALTER TABLE %s SET (following = true), RESET (moved)', relation);
END
$$;
COMMENT ON FUNCTION start_following IS 'give a stream up to be a copy of its namesake on another server';

-- dblink takes the name of any foreign server whose options are libpq's.
CREATE FUNCTION stream_ring_internal.remote_rows(server text, query text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  schema CONSTANT regnamespace := (SELECT extnamespace FROM pg_extension WHERE extname = 'dblink');
BEGIN
  IF schema IS NULL THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = 'moving a stream needs the extension dblink',
      HINT = 'Run CREATE EXTENSION dblink in this database.';
  END IF;
  RETURN format('%s.dblink(%L::text, %L::text)', schema, server,
                'SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL DateStyle = ISO; ' || query);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.remote_rows IS 'internal: the FROM item that runs a query on another server';

CREATE FUNCTION stream_ring_internal.remote_value(server text, query text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  answer text;
BEGIN
  EXECUTE format('SELECT * FROM %s AS r (answer text)', stream_ring_internal.remote_rows(server, query)) INTO answer;
  RETURN answer;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.remote_value IS 'internal: the one value of a query on another server';

CREATE FUNCTION stream_ring_internal.moving_settings(stream text) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT jsonb_build_object('payload_type', a.atttypid::regtype::text)
         || (SELECT coalesce(jsonb_object_agg(option_name, option_value), '{}') FROM pg_options_to_table(c.reloptions))
  FROM stream_ring_internal.find_stream(stream, as_owner => true) relid
       JOIN pg_class c ON c.oid = relid
       JOIN pg_attribute a ON (a.attrelid, a.attname) = (relid, 'payload')
$$;
COMMENT ON FUNCTION stream_ring_internal.moving_settings IS 'internal: what was chosen for a stream, to compare it with another';

-- With smaller bounds, the copy would lose events that the old stream still has.
CREATE FUNCTION stream_ring_internal.check_source(stream text, server text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  own CONSTANT text[] := '{following,moved,trimmed_through,reset_through}';
  here CONSTANT jsonb := stream_ring_internal.moving_settings(stream);
  there CONSTANT jsonb :=
    stream_ring_internal.remote_value(server, format('SELECT stream_ring_internal.moving_settings(%L)', stream));
BEGIN
  IF (there->>'following')::boolean THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" on the other server is itself following another', stream),
      HINT = 'Name the server that takes its events.';
  ELSIF here - own <> there - own THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" has other settings on the other server', stream),
      DETAIL = format('It has %s there, and %s here.', there - own, here - own),
      HINT = 'Make them the same with stream_ring.alter_stream until the move is over.';
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.check_source IS 'internal: refuses to follow a stream that cannot be copied whole';

-- Copies whole transactions after a position.  The numbering is fetched first,
-- and no event beyond it is taken, so each number that the events skip is known
-- to be unused or lost by the time that anyone here can see them.
CREATE FUNCTION stream_ring_internal.copy_events(stream text, server text, max_events bigint,
                                                 INOUT after_seq bigint, OUT events bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  relation CONSTANT regclass := stream_ring_internal.find_stream(stream, as_owner => true);
  payload_type CONSTANT text := stream_ring_internal.moving_settings(stream)->>'payload_type';
  numbering CONSTANT stream_ring._numbering := stream_ring_internal.remote_value(server,
    format('SELECT stream_ring_internal.save_numbering(%L::regclass, for_dump => false)', relation))::stream_ring._numbering;
  source CONSTANT text := stream_ring_internal.remote_rows(server, format(
    'SELECT seq, published_at, key, payload, headers, txn, last_in_txn
     FROM stream_ring.%I(%L, %s, max_events => %s, max_bytes => %s, on_gap => ''skip'', whole_transactions => true)
     WHERE seq <= %s',
    CASE payload_type WHEN 'bytea' THEN 'read_bytea' ELSE 'read_text' END,
    stream, after_seq, max_events, 1::bigint << 41, numbering.last_seq));
  last_copied bigint;
BEGIN
  EXECUTE format(
    'WITH copied AS (
       INSERT INTO %s (seq, published_at, key, payload, headers, txn, last_in_txn)
       SELECT * FROM %s AS r (seq bigint, published_at timestamptz, key text, payload %s,
                              headers jsonb, txn bigint, last_in_txn boolean)
       RETURNING seq)
     SELECT count(*), max(seq) FROM copied', relation, source, payload_type)
  INTO events, last_copied;

  -- If no event is left, the numbers up to the old stream's last one were lost.
  PERFORM stream_ring_internal.follow_numbering(relation, numbering, reached => events = 0 AND numbering.last_seq > after_seq);
  after_seq := coalesce(last_copied, numbering.last_seq);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.copy_events IS 'internal: one step of following a stream';

CREATE FUNCTION stream_ring_internal.follow_numbering(relid oid, numbering _numbering, reached boolean) RETURNS void
AS 'MODULE_PATHNAME', 'sr_follow_numbering' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.follow_numbering IS 'internal: tells a following stream what became of the numbers that it lacks';

CREATE FUNCTION follow(stream text, server text, max_events count_arg DEFAULT 100000) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  relation CONSTANT regclass := stream_ring_internal.find_stream(stream, as_owner => true);
BEGIN
  PERFORM stream_ring_internal.check_source(stream, server);
  RETURN (stream_ring_internal.copy_events(stream, server, coalesce(max_events::bigint, 100000),
                                           stream_ring_internal.resume_following(relation))).events;
END
$$;
COMMENT ON FUNCTION follow IS 'copy the next events of a stream from another server, with their numbers; returns how many';

-- A row that a subscription brought after the take-over would be captured here,
-- although its event has come from the old stream already.
CREATE FUNCTION stream_ring_internal.await_subscriptions(server text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  goal CONSTANT pg_lsn := stream_ring_internal.remote_value(server, 'SELECT pg_current_wal_flush_lsn()');
  slots name[];
  copying boolean;
BEGIN
  LOOP
    SELECT array_agg(s.subslotname),
           bool_or(EXISTS (SELECT FROM pg_subscription_rel r WHERE r.srsubid = s.oid AND r.srsubstate <> 'r'))
    INTO slots, copying
    FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
    WHERE d.datname = current_database() AND s.subenabled;
    IF copying THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'cannot take a stream over while a subscription is still copying tables',
        HINT = 'Wait until every row of pg_subscription_rel has the state "r".';
    END IF;
    EXIT WHEN stream_ring_internal.remote_value(server, format(
      'SELECT count(*) FROM pg_replication_slots
       WHERE database = current_database() AND slot_name = ANY (%L::name[]) AND confirmed_flush_lsn < %L', slots, goal)) = '0';
    PERFORM pg_sleep(0.05);
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.await_subscriptions IS 'internal: waits until this database has what another server has committed';

CREATE FUNCTION take_over(stream text, server text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  relation CONSTANT regclass := stream_ring_internal.find_stream(stream, as_owner => true);
  last_seq bigint;
  events bigint;
BEGIN
  -- Whatever can be refused is refused while the old stream still works.
  PERFORM stream_ring_internal.check_source(stream, server);
  last_seq := stream_ring_internal.resume_following(relation);
  PERFORM stream_ring_internal.await_subscriptions(server);

  -- The lock waits for the publishers and consumers in flight.  This commits at once.
  PERFORM stream_ring_internal.remote_value(server,
    format('LOCK TABLE %s; ALTER TABLE %1$s SET (moved = true); SELECT 1', relation));
  PERFORM stream_ring_internal.await_subscriptions(server);

  LOOP
    SELECT * INTO last_seq, events FROM stream_ring_internal.copy_events(stream, server, 100000, last_seq);
    EXIT WHEN events = 0;
  END LOOP;

  -- What the old stream has trimmed or evicted since it was copied goes here too.
  PERFORM stream_ring.trim_stream(stream, least(stream_ring.last_seq(stream), stream_ring_internal.remote_value(server,
    format('SELECT min(seq) - 1 FROM (SELECT seq FROM %s ORDER BY seq LIMIT 1) oldest', relation))::bigint));
  EXECUTE format('ALTER TABLE %s RESET (following)', relation);
  EXECUTE format('SELECT count(*) FROM %s AS r (state text), stream_ring_internal.restore($1, state)',
                 stream_ring_internal.remote_rows(server,
                   format('SELECT * FROM stream_ring_internal.save_belongings(%L::regclass)', relation)))
  USING stream;
  RETURN last_seq;
END
$$;
COMMENT ON FUNCTION take_over IS
  'close a stream on another server, and carry on here with its events, consumers and dedupe ids; returns its last number';

CREATE FUNCTION stream_ring_internal.replication_alerts(relid oid, stream text)
RETURNS SETOF _alert_row LANGUAGE plpgsql ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  options CONSTANT text[] := (SELECT reloptions FROM pg_class WHERE oid = relid);
  detail text;
  hint text := format('To move it, run stream_ring.start_following(%L) on the subscriber.  '
                      'If it is to stay, list the publication''s tables by name.', stream);
BEGIN
  IF 'following=true' = ANY (options) THEN
    detail := 'The stream has only the events that stream_ring.follow has copied, and takes no others.';
    hint := format('Finish the move with stream_ring.take_over(%L, ...).', stream);
  ELSIF EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = relid) THEN
    detail := 'A subscription lists the stream, but brings neither its events nor its consumers'' positions.';
    hint := hint || '  If it has been moved, drop the subscription.';
  ELSIF ('moved=true' = ANY (options)) IS NOT TRUE
        AND (EXISTS (SELECT FROM pg_publication WHERE puballtables)
             OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnnspid = 'streams'::regnamespace)) THEN
    detail := 'A publication includes the stream, but subscribers get neither its events nor its consumers'' positions.';
  END IF;

  -- The caller may have no right to see the stream.
  IF detail IS NOT NULL AND EXISTS (SELECT FROM stream_ring_internal.stream_status(relid)) THEN
    RETURN NEXT ROW(NULL, 'not_replicated', NULL, detail, hint)::stream_ring._alert_row;
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.replication_alerts IS 'internal: the alert for a stream that logical replication leaves behind';
