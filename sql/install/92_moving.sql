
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

-- dblink takes the name of any foreign server whose options are libpq's, or a
-- connection string.  That may hold a password, and an error shows and logs the
-- text of its query, so the server is the parameter $1.  A cancel does not reach
-- the other server, which therefore gets the caller's lock_timeout.
CREATE FUNCTION stream_ring_internal.remote_rows(query text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  schema CONSTANT regnamespace := (SELECT extnamespace FROM pg_extension WHERE extname = 'dblink');
BEGIN
  IF schema IS NULL THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = 'moving a stream needs the extension dblink',
      HINT = 'Run CREATE EXTENSION dblink in this database.';
  END IF;
  RETURN format('%s.dblink($1::text, %L::text)', schema,
                format('SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL DateStyle = ISO; SET LOCAL lock_timeout = %L; %s',
                       current_setting('lock_timeout'), query));
END
$$;
COMMENT ON FUNCTION stream_ring_internal.remote_rows IS 'internal: the FROM item that runs a query on another server';

CREATE FUNCTION stream_ring_internal.remote_value(server text, query text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  answer text;
BEGIN
  EXECUTE format('SELECT * FROM %s AS r (answer text)', stream_ring_internal.remote_rows(query)) INTO answer USING server;
  RETURN answer;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.remote_value IS 'internal: the one value of a query on another server';

CREATE FUNCTION stream_ring_internal.chosen_settings(stream text) RETURNS jsonb
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT jsonb_build_object('payload_type', a.atttypid::regtype::text)
         || (SELECT coalesce(jsonb_object_agg(option_name, option_value), '{}') FROM pg_options_to_table(c.reloptions))
  FROM stream_ring_internal.find_stream(stream, as_owner => true) relid
       JOIN pg_class c ON c.oid = relid
       JOIN pg_attribute a ON (a.attrelid, a.attname) = (relid, 'payload')
$$;
COMMENT ON FUNCTION stream_ring_internal.chosen_settings IS 'internal: a stream''s options as they were typed';

-- A follower calls this first, on the old server.  One that could not read all that
-- it will be sent must learn so before it closes the stream.  Release 1.1.0 gives
-- no format.  Followers of later releases call this and the other functions that
-- this file runs remotely, so those keep their names and arguments.
CREATE FUNCTION stream_ring_internal.moving_settings(stream text, followers_format integer DEFAULT 2) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF followers_format < stream_ring_internal.dump_format() THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" cannot move to an earlier release of stream_ring', stream),
      DETAIL = format('Its server writes format %s, and the follower reads formats up to %s.',
                      stream_ring_internal.dump_format(), followers_format),
      HINT = 'Update stream_ring on the server that follows.';
  END IF;
  RETURN stream_ring_internal.chosen_settings(stream);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.moving_settings IS 'internal: a stream''s settings, for a follower that can read it';

-- The other server's errors say "this database", so one about its state gets a
-- message that says where it comes from.
CREATE FUNCTION stream_ring_internal.source_settings(stream text, server text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  release CONSTANT text := stream_ring_internal.remote_value(server, 'SELECT extversion FROM pg_extension WHERE extname = ''stream_ring''');
  cause text;
  hint text;
BEGIN
  IF release IS NULL OR release = '1.0.0' THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('cannot follow stream "%s" on the other server', stream),
      DETAIL = format('That database has %s.', coalesce('release ' || release || ' of stream_ring', 'no extension stream_ring')),
      HINT = CASE WHEN release IS NULL THEN 'Check the server''s dbname.' ELSE 'Update stream_ring on the other server.' END;
  END IF;
  BEGIN
    -- last_seq fails if that server has restarted with a later release, and has yet to run the update.
    RETURN stream_ring_internal.remote_value(server, format(
      'SELECT stream_ring_internal.moving_settings(%L%s) FROM stream_ring.last_seq(%1$L)',
      stream, CASE WHEN release <> '1.1.0' THEN ', ' || stream_ring_internal.dump_format() END));
  EXCEPTION WHEN object_not_in_prerequisite_state THEN
    GET STACKED DIAGNOSTICS cause = MESSAGE_TEXT, hint = PG_EXCEPTION_HINT;
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('the other server, at release %s, reports: %s', release, cause), HINT = hint;
  END;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.source_settings IS 'internal: a stream''s settings on another server, if its release can be followed';

-- The other server may run another release, so its options are read here.
CREATE FUNCTION stream_ring_internal.comparable_settings(stream text, chosen jsonb) RETURNS jsonb
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT to_jsonb(stream_ring_internal.parse_settings(stream, ARRAY(SELECT key || '=' || value FROM jsonb_each_text(chosen))))
         || jsonb_build_object('payload_type', chosen->'payload_type')
$$;
COMMENT ON FUNCTION stream_ring_internal.comparable_settings IS 'internal: what a value of chosen_settings means';

-- The first event after a take-over jumps at least this far.  A memory-only
-- follower that has restarted is ahead too, but only by its lease of numbers.
CREATE FUNCTION stream_ring_internal.is_ahead_of_source(stream text, server text) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT stream_ring.last_seq(stream) - (1::bigint << 40) >=
         stream_ring_internal.remote_value(server, format('SELECT stream_ring.last_seq(%L)', stream))::bigint
$$;
COMMENT ON FUNCTION stream_ring_internal.is_ahead_of_source IS 'internal: whether a stream has taken events since it took its namesake over';

-- With smaller bounds, the copy would lose events that the old stream still has.
CREATE FUNCTION stream_ring_internal.check_source(stream text, server text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  own CONSTANT text[] := '{following,moved,two_phase}';
  here CONSTANT jsonb := stream_ring_internal.comparable_settings(stream, stream_ring_internal.chosen_settings(stream));
  there CONSTANT jsonb := stream_ring_internal.comparable_settings(stream, stream_ring_internal.source_settings(stream, server));
BEGIN
  IF (there->>'following')::boolean THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" on the other server is itself following another', stream),
      HINT = 'Name the server that takes its events.';
  ELSIF (there->>'moved')::boolean AND (here->>'following')::boolean IS NOT TRUE THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" has been taken over already', stream),
      HINT = 'If this server took it over, the move is done.';
  ELSIF (there->>'moved')::boolean AND stream_ring_internal.is_ahead_of_source(stream, server) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" has been taken over already, and copying it again would discard the events since', stream),
      HINT = format('Put it back into service with ALTER TABLE streams.%I RESET (following).', stream);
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
  payload_type CONSTANT text := stream_ring_internal.chosen_settings(stream)->>'payload_type';
  numbering CONSTANT stream_ring._numbering := stream_ring_internal.remote_value(server,
    format('SELECT stream_ring_internal.save_numbering(%L::regclass, for_dump => false)', relation))::stream_ring._numbering;
  source CONSTANT text := stream_ring_internal.remote_rows(format(
    'SET LOCAL stream_ring_internal.with_facts = on;
     SELECT seq, published_at, key, payload, headers, txn, last_in_txn
     FROM stream_ring.%I(%L, %L::bigint, max_events => %s, max_bytes => %s, on_gap => ''skip'', whole_transactions => true)
     WHERE seq <= %s',
    CASE payload_type WHEN 'bytea' THEN 'read_bytea' ELSE 'read_text' END,
    stream, nullif(after_seq, 0), max_events, 1::bigint << 41, numbering.last_seq));
  last_copied bigint;
BEGIN
  EXECUTE format(
    'WITH copied AS (
       INSERT INTO %s (seq, published_at, key, payload, headers, txn, last_in_txn)
       SELECT * FROM %s AS r (seq bigint, published_at timestamptz, key text, payload %s,
                              headers jsonb, txn bigint, last_in_txn boolean)
       RETURNING seq)
     SELECT count(*), max(seq) FROM copied', relation, source, payload_type)
  INTO events, last_copied USING server;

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
  slots jsonb;
  worst record;
BEGIN
  LOOP
    -- Each slot of that database, and whether it has been sent everything.
    slots := stream_ring_internal.remote_value(server, format(
      'SELECT jsonb_object_agg(slot_name, confirmed_flush_lsn >= %L) FROM pg_replication_slots WHERE database = current_database()', goal));
    SELECT s.subname, s.subenabled, (slots->>s.subslotname)::boolean AS caught_up,
           EXISTS (SELECT FROM pg_subscription_rel r WHERE r.srsubid = s.oid AND r.srsubstate <> 'r') AS copying
    INTO worst
    FROM pg_subscription s JOIN pg_database d ON d.oid = s.subdbid
    WHERE d.datname = current_database() AND slots ? s.subslotname
    ORDER BY s.subenabled, copying DESC, caught_up NULLS FIRST LIMIT 1;
    IF NOT worst.subenabled THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('cannot take a stream over while subscription "%s" is disabled', worst.subname),
        HINT = 'Enable it, or drop it if its rows are not wanted.';
    ELSIF worst.copying THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = 'cannot take a stream over while a subscription is still copying tables',
        HINT = 'Wait until every row of pg_subscription_rel has the state "r".';
    END IF;
    EXIT WHEN NOT FOUND OR worst.caught_up;
    PERFORM pg_sleep(0.05);
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.await_subscriptions IS 'internal: waits until this database has what another server has committed';

-- The lock waits for the publishers and consumers in flight.  The commit is flushed
-- whatever that server's habit: else a crash would open the stream again, and
-- subscriptions would seem to have caught up with its last transactions.
CREATE FUNCTION stream_ring_internal.close_source(relation regclass, server text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT stream_ring_internal.remote_value(server, format(
    'LOCK TABLE %s; ALTER TABLE %1$s SET (moved = true);
     SELECT set_config(''synchronous_commit'', ''on'', true) WHERE current_setting(''synchronous_commit'') = ''off''', relation))
$$;
COMMENT ON FUNCTION stream_ring_internal.close_source IS 'internal: ends publishing and consuming on another server, at once';

CREATE FUNCTION stream_ring_internal.require_kept(relid oid, seq bigint) RETURNS void
AS 'MODULE_PATHNAME', 'sr_require_kept' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.require_kept IS 'internal: makes the commit fail if a follower has evicted that event';

-- The consumers become those of the other server.  The schema may have been
-- copied before one was dropped there, and a handler would start afresh here.
-- Whoever controls that server must not choose a function to run as another
-- role here, so only a copy of the schema can bring such a handler.
CREATE FUNCTION stream_ring_internal.take_belongings(stream text, relation regclass, server text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  theirs CONSTANT text[] := stream_ring_internal.remote_value(server,
    format('SELECT ARRAY(SELECT consumer FROM stream_ring_internal.saved_definitions(%L::regclass))', relation));
  ours CONSTANT text[] := ARRAY(SELECT (consumer, owner, handler)::text FROM stream_ring_internal.saved_definitions(relation));
  set_role CONSTANT text := CASE WHEN current_setting('server_version_num')::integer < 160000 THEN 'MEMBER' ELSE 'SET' END;
  name text;
BEGIN
  FOR name IN SELECT consumer FROM stream_ring_internal.saved_definitions(relation) WHERE consumer <> ALL (theirs) LOOP
    RAISE WARNING 'dropping consumer "%" of stream "%", which the other server does not have', name, stream;
    PERFORM stream_ring.drop_consumer(stream, name);
  END LOOP;
  EXECUTE format('SELECT count(*) FROM %s AS r (state text), stream_ring_internal.restore($2, state)',
                 stream_ring_internal.remote_rows(
                   format('SELECT * FROM stream_ring_internal.save_belongings(%L::regclass)', relation)))
  USING server, stream;
  FOR name IN SELECT consumer FROM stream_ring_internal.saved_definitions(relation)
              WHERE CASE WHEN (consumer, owner, handler)::text <> ALL (ours)
                         THEN NOT pg_has_role((SELECT proowner FROM pg_proc WHERE oid = handler::regprocedure), owner, set_role) END LOOP
    RAISE WARNING 'taking over consumer "%" of stream "%" without its handler', name, stream USING
      DETAIL = 'The function''s owner cannot SET ROLE to the consumer''s.',
      HINT = 'If it is wanted, set it with stream_ring.alter_consumer.';
    PERFORM stream_ring.alter_consumer(stream, name, handler => '');
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.take_belongings IS 'internal: brings consumers, dedupe ids and stages from another server';

-- NULL unless the stream is under reject, which promises to keep that event.
CREATE FUNCTION stream_ring_internal.oldest_promised(stream text) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  relation CONSTANT regclass := stream_ring_internal.find_stream(stream, as_owner => true);
  acked_seq CONSTANT bigint := (SELECT min(c.acked_seq) FROM stream_ring_internal.consumer_status(relation) c WHERE c.holds_publishers);
  oldest bigint;
BEGIN
  IF (SELECT o.on_full = 'reject' FROM pg_class r, stream_ring_internal.parse_settings(r.relname, r.reloptions) o WHERE r.oid = relation) THEN
    SET LOCAL stream_ring_internal.with_facts = on;
    EXECUTE format('SELECT seq FROM %s WHERE seq >= $1 ORDER BY seq LIMIT 1', relation) INTO oldest USING acked_seq + 1;
    SET LOCAL stream_ring_internal.with_facts = off;
  END IF;
  RETURN oldest;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.oldest_promised IS 'internal: the oldest event that a stream holds for a consumer';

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

  PERFORM stream_ring_internal.close_source(relation, server);
  PERFORM stream_ring_internal.await_subscriptions(server);

  LOOP
    SELECT * INTO last_seq, events FROM stream_ring_internal.copy_events(stream, server, 100000, last_seq);
    EXIT WHEN events = 0;
  END LOOP;

  -- What the old stream has trimmed or evicted since it was copied goes here too.
  -- with_facts shows the events that are addressed to one consumer.
  PERFORM stream_ring.trim_stream(stream, least(stream_ring.last_seq(stream), stream_ring_internal.remote_value(server,
    format('SET LOCAL stream_ring_internal.with_facts = on;
            SELECT min(seq) - 1 FROM (SELECT seq FROM %s ORDER BY seq LIMIT 1) oldest', relation))::bigint));
  PERFORM stream_ring_internal.require_kept(relation, stream_ring_internal.remote_value(server,
    format('SELECT stream_ring_internal.oldest_promised(%L)', stream))::bigint);
  EXECUTE format('ALTER TABLE %s RESET (following)', relation);
  PERFORM stream_ring_internal.take_belongings(stream, relation, server);
  RETURN last_seq;
END
$$;
COMMENT ON FUNCTION take_over IS
  'close a stream on another server, and carry on here with its events, consumers and dedupe ids; returns its last number';

CREATE FUNCTION stream_ring_internal.replication_alerts(relid oid, stream text)
RETURNS SETOF _alert_row LANGUAGE plpgsql ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  options text[];
  settings record;
  detail text;
  hint text := format('To move it, run stream_ring.start_following(%L) on the subscriber.  '
                      'If it is to stay, list the publication''s tables by name.', stream);
BEGIN
  SELECT reloptions INTO options FROM pg_class WHERE oid = relid;
  settings := stream_ring_internal.parse_settings(stream, options);
  IF settings.following THEN
    detail := 'The stream has only the events that stream_ring.follow has copied, and takes no others.';
    hint := format('Finish the move with stream_ring.take_over(%L, ...).', stream);
  ELSIF settings.moved THEN
    detail := 'Another server has begun to take the stream over, so it refuses publishers and consumers here.';
    hint := format('If stream_ring.take_over failed there, run it again, or give it up with ALTER TABLE %s RESET (moved).', relid::regclass);
  ELSIF EXISTS (SELECT FROM pg_subscription_rel WHERE srrelid = relid) THEN
    detail := 'A subscription lists the stream, but brings neither its events nor its consumers'' positions.';
    hint := hint || '  If it has been moved, drop the subscription.';
  ELSIF NOT EXISTS (SELECT FROM pg_publication) THEN
    RETURN;
  -- A publication of all tables lists only those that it leaves out.
  ELSIF EXISTS (SELECT FROM pg_publication p WHERE p.puballtables
                AND NOT EXISTS (SELECT FROM pg_publication_rel r WHERE (r.prpubid, r.prrelid) = (p.oid, relid)))
        OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnnspid = 'streams'::regnamespace) THEN
    detail := 'A publication includes the stream, but subscribers get neither its events nor its consumers'' positions.';
  END IF;

  -- The caller may have no right to see the stream.
  IF detail IS NOT NULL AND EXISTS (SELECT FROM stream_ring_internal.stream_status(relid)) THEN
    RETURN NEXT ROW(NULL, 'not_replicated', NULL, detail, hint)::stream_ring._alert_row;
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.replication_alerts IS 'internal: the alert for a stream that logical replication leaves behind';
