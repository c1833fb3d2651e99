-- All that is particular to Citus.  Each node has a stream of its own under one
-- name, and each shard is captured on its node; see src/capture/shard.c.
--
-- Citus has its tables and functions in pg_catalog, where only a superuser can
-- put any.  They are named only in PL/pgSQL, so all of this installs without it.

CREATE FUNCTION stream_ring_internal.has_citus() RETURNS boolean
LANGUAGE sql STABLE
RETURN to_regclass('pg_catalog.pg_dist_node') IS NOT NULL;
COMMENT ON FUNCTION stream_ring_internal.has_citus IS 'internal: whether the database has Citus';

CREATE FUNCTION stream_ring_internal.require_coordinator(what text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT stream_ring_internal.has_citus() THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('%s needs Citus', what), HINT = 'On a single server, streams need no distributing.';
  ELSIF (SELECT groupid <> 0 FROM pg_dist_local_group) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('%s cannot run on a worker', what), HINT = 'Run it on the coordinator.';
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.require_coordinator IS 'internal: raises an error anywhere but on the coordinator';

-- Citus hides shards from a client's queries of pg_class.
ALTER FUNCTION stream_ring_internal.stream_captures SET citus.override_table_visibility = off;

-- Nodes

-- The coordinator need not be in pg_dist_node.  Its number is 0 either way.
CREATE FUNCTION stream_ring_internal.nodes() RETURNS TABLE (number integer, host text, port integer)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN QUERY
  SELECT DISTINCT ON (1) n.groupid, n.nodename, n.nodeport FROM (
    SELECT groupid, nodename, nodeport, 1 AS choice FROM pg_dist_node
    WHERE isactive AND noderole = 'primary' AND nodecluster = current_setting('citus.cluster_name')
    UNION ALL
    SELECT groupid, current_setting('citus.local_hostname'), current_setting('port')::integer, 2 FROM pg_dist_local_group
  ) n ORDER BY 1, n.choice;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.nodes IS 'internal: the nodes that take writes';

-- Each command runs as the caller, beside the others, in a transaction of its own.
CREATE FUNCTION stream_ring_internal.run_on(numbers integer[], commands text[])
RETURNS TABLE (number integer, node text, success boolean, result text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN QUERY
  WITH target AS MATERIALIZED (
    SELECT n.*, coalesce(commands[array_position(numbers, n.number)], commands[1]) AS command
    FROM stream_ring_internal.nodes() n WHERE numbers IS NULL OR n.number = ANY (numbers))
  SELECT t.number, t.host || ':' || t.port, r.success, regexp_replace(r.result, CASE WHEN r.success THEN '^' ELSE '^ERROR: +' END, '')
  FROM (SELECT array_agg(host), array_agg(port), array_agg(command) FROM target HAVING count(*) > 0) a (hosts, ports, texts),
       master_run_on_worker(a.hosts, a.ports, a.texts, true) r
       JOIN target t ON (t.host, t.port) = (r.node_name, r.node_port)
  ORDER BY 1;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.run_on IS 'internal: runs a command on some nodes, or with NULL on all';

-- Citus passes on a worker's message, but not its SQLSTATE.
CREATE FUNCTION stream_ring_internal.report_node(node text, message text, hint text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RAISE external_routine_exception USING MESSAGE = format('node %s reports: %s', node, message), HINT = hint;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.report_node IS 'internal: raises the error of another node';

CREATE FUNCTION on_nodes(query text) RETURNS TABLE (node text, result jsonb)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  reply record;
BEGIN
  PERFORM stream_ring_internal.require_coordinator('on_nodes');
  FOR reply IN SELECT * FROM stream_ring_internal.run_on(NULL, ARRAY[format(
    E'SELECT coalesce(pg_catalog.jsonb_agg(_row), ''[]'') FROM (%s\n) _row', rtrim(query, E'; \t\r\n'))])
  LOOP
    PERFORM stream_ring_internal.report_node(reply.node, reply.result, 'The query may have taken effect on the other nodes.')
    WHERE NOT reply.success;
    RETURN QUERY SELECT reply.node, jsonb_array_elements(reply.result::jsonb);
  END LOOP;
END
$$;
COMMENT ON FUNCTION on_nodes IS 'run a query on every node of a Citus cluster, and return its rows as JSON';

-- The hints are for the coordinator, which knows tables and not their shards.
CREATE FUNCTION stream_ring_internal.node_status() RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN (
    WITH alerts AS (
      SELECT stream, consumer, alert, detail,
             CASE WHEN alert = 'prepared' AND starts_with(detail, 'Transaction "citus_') THEN 'Run SELECT recover_prepared_transactions().'
                  WHEN alert IN ('backfill_needed', 'capture_disabled') AND stream_ring_internal.has_citus()
                    THEN regexp_replace(hint, '_\d{6,}("?['' ])', '\1', 'g')
                  ELSE hint END AS hint
      FROM stream_ring.alerts
      UNION ALL
      SELECT DISTINCT c.stream, NULL::text, 'undistributed', 'This node lacks the stream.', format('Run stream_ring.distribute_stream(%L).', c.stream)
      FROM stream_ring_internal.distributed_captures() c WHERE c.stream NOT IN (SELECT stream FROM stream_ring._stream))
    SELECT coalesce(jsonb_agg(s), '[]') FROM (
      SELECT stream, nullif(consumer, '') AS consumer, lag_events, extract(epoch FROM delivery_age) AS age, lost_events, a.alerts, detail, hint
      FROM (SELECT * FROM stream_ring.delivery_age WHERE consumer IS NOT NULL) d
           FULL JOIN (SELECT stream, coalesce(consumer, '') AS consumer, array_agg(alert ORDER BY alert) AS alerts,
                             string_agg(detail, '  ' ORDER BY alert) AS detail, string_agg(hint, '  ' ORDER BY alert) AS hint
                      FROM alerts GROUP BY 1, 2) a USING (stream, consumer)) s);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.node_status IS 'internal: this node''s rows of the view cluster_status';

CREATE FUNCTION stream_ring_internal.cluster_status()
RETURNS TABLE (node text, stream text, consumer text, lag_events bigint, delivery_age interval, lost_events bigint,
               alerts text[], detail text, hint text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  replies jsonb;
BEGIN
  IF stream_ring_internal.has_citus() THEN
    SELECT jsonb_object_agg(r.node, CASE WHEN r.success THEN r.result::jsonb ELSE jsonb_build_array(jsonb_build_object(
             'alerts', ARRAY['unreachable'], 'detail', r.result, 'hint', 'Bring the node back; its streams are not being watched.')) END)
    INTO replies
    FROM (SELECT r.node, r.success, r.result FROM stream_ring_internal.run_on(NULL, '{SELECT stream_ring_internal.node_status()}') r
          UNION ALL SELECT nodename || ':' || nodeport, false, 'It is disabled.' FROM pg_dist_node WHERE NOT isactive AND noderole = 'primary') r;
  ELSE
    replies := jsonb_build_object('', stream_ring_internal.node_status());
  END IF;
  RETURN QUERY
  SELECT nullif(r.key, ''), s.stream, s.consumer, s.lag_events, make_interval(secs => s.age), s.lost_events, s.alerts, s.detail, s.hint
  FROM jsonb_each(replies) r, jsonb_to_recordset(r.value)
       AS s (stream text, consumer text, lag_events bigint, age double precision, lost_events bigint, alerts text[], detail text, hint text);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.cluster_status IS 'internal: rows of the view cluster_status';

CREATE VIEW cluster_status AS SELECT * FROM stream_ring_internal.cluster_status();
COMMENT ON VIEW cluster_status IS 'the lag of each consumer, and the alerts, on every node of a Citus cluster';

-- Streams

CREATE FUNCTION stream_ring_internal.stream_definition(stream text) RETURNS jsonb
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  relid CONSTANT oid := stream_ring_internal.find_stream(stream, as_owner => true);
BEGIN
  RETURN (
    SELECT jsonb_build_object(
      'settings', stream_ring_internal.chosen_settings(stream) || jsonb_build_object('durable', o.durable, 'compression', o.compression),
      'owner', pg_get_userbyid(c.relowner), 'comment', obj_description(relid, 'pg_class'),
      'grants', ARRAY(
        SELECT jsonb_build_object('privilege', a.privilege_type, 'grantable', a.is_grantable,
                                  'role', coalesce(nullif(a.grantee, 0)::regrole::text, 'PUBLIC'))
        FROM aclexplode(c.relacl) a WHERE a.grantee <> c.relowner),
      'consumers', (SELECT coalesce(jsonb_object_agg(k.consumer, to_jsonb(k)), '{}') FROM stream_ring.consumers k
                    WHERE k.stream = stream_definition.stream))
    FROM pg_class c, stream_ring_internal.parse_settings(stream, c.reloptions) o WHERE c.oid = relid);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.stream_definition IS 'internal: all that distribute_stream copies of a stream';

CREATE FUNCTION stream_ring_internal.named_arguments(given jsonb, names text[]) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN (SELECT string_agg(format(', %I => %L', name, given->>name), '') FROM unnest(names) name WHERE given->>name IS NOT NULL);
COMMENT ON FUNCTION stream_ring_internal.named_arguments IS 'internal: some members of an object, as further arguments of a call';

CREATE FUNCTION stream_ring_internal.adopt_consumer(stream text, wanted jsonb, present jsonb, start_at text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  shared CONSTANT boolean := wanted->>'partitions' IS NOT NULL;
  names CONSTANT text[] := '{on_gap, owner, paused}'::text[] || CASE WHEN shared THEN
    '{partitions, max_attempts, dead_letter, backoff_seconds, max_backoff_seconds, hold_bytes, handler, handler_timeout_seconds}'::text[] END;
  arguments CONSTANT text := stream_ring_internal.named_arguments(wanted, names);
BEGIN
  IF present IS NULL AND start_at IS NULL AND EXISTS (SELECT FROM stream_ring.depth d WHERE d.stream = adopt_consumer.stream AND d.events > 0) THEN
    RAISE invalid_parameter_value USING MESSAGE = format(
      'consumer "%s" is new and the stream has events, so give start_at => ''earliest'' or ''latest''', wanted->>'consumer');
  ELSIF present IS NULL THEN
    EXECUTE format('SELECT stream_ring.create_consumer($1, $2, $6, headers => $3, tables => $4, ops => $5%s)', arguments)
    USING stream, wanted->>'consumer', wanted->'filter'->'headers',
          (SELECT array_agg(format('%I.%I', t->>'schema', t->>'table')) FROM jsonb_array_elements(wanted->'filter'->'tables') t),
          (SELECT array_agg(op) FROM jsonb_array_elements_text(wanted->'filter'->'ops') op), start_at;
  ELSIF present->'filter' <> wanted->'filter' OR (present->>'partitions' IS NOT NULL) <> shared THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('consumer "%s" is of another kind or has another filter, so drop it there first', wanted->>'consumer');
  ELSIF arguments <> stream_ring_internal.named_arguments(present, names) THEN
    EXECUTE format('SELECT stream_ring.alter_consumer($1, $2%s)', stream_ring_internal.named_arguments(
      '{"dead_letter": "", "handler": ""}' || jsonb_strip_nulls(wanted), names)) USING stream, wanted->>'consumer';
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.adopt_consumer IS 'internal: makes a consumer as the coordinator''s is';

-- A consumer that the coordinator lacks has a position that somebody may need.
CREATE FUNCTION stream_ring_internal.adopt_stream(stream text, wanted jsonb, start_at text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  names CONSTANT text[] :=
    '{retention_seconds, max_bytes, max_events, on_full, max_delivery_seconds, dedupe_ids, compression, max_scheduled_bytes, two_phase}';
  arguments CONSTANT text := stream_ring_internal.named_arguments(wanted->'settings', names);
  fixed CONSTANT text := stream_ring_internal.named_arguments(wanted->'settings', '{payload_type, durable}');
  present jsonb;
  item jsonb;
BEGIN
  EXECUTE format('SELECT stream_ring.create_stream($1, if_not_exists => true%s%s)', fixed, arguments) USING stream;
  present := stream_ring_internal.stream_definition(stream);
  IF fixed <> stream_ring_internal.named_arguments(present->'settings', '{payload_type, durable}') THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" has another payload_type or durability, so drop it there first', stream);
  END IF;
  FOR item IN SELECT value FROM jsonb_each(present->'consumers') WHERE NOT wanted->'consumers' ? key LOOP
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('consumer "%s" is not on the coordinator, so drop it or create it there', item->>'consumer');
  END LOOP;

  IF arguments <> stream_ring_internal.named_arguments(present->'settings', names) THEN
    EXECUTE format('SELECT stream_ring.alter_stream($1, reset => $2%s)', arguments)
    USING stream, ARRAY(SELECT name FROM unnest(names) name WHERE NOT wanted->'settings' ? name);
  END IF;
  IF present->'owner' <> wanted->'owner' THEN
    EXECUTE format('ALTER TABLE streams.%I OWNER TO %I', stream, wanted->>'owner');
  END IF;
  IF present->'grants' <> wanted->'grants' THEN
    FOR item IN SELECT value FROM jsonb_array_elements(present->'grants') WHERE value->>'role' <> quote_ident(wanted->>'owner') LOOP
      EXECUTE format('REVOKE ALL ON streams.%I FROM %s CASCADE', stream, item->>'role');
    END LOOP;
    FOR item IN SELECT value FROM jsonb_array_elements(wanted->'grants') LOOP
      EXECUTE format('GRANT %s ON streams.%I TO %s%s', item->>'privilege', stream, item->>'role',
                     CASE WHEN (item->'grantable')::boolean THEN ' WITH GRANT OPTION' END);
    END LOOP;
  END IF;
  EXECUTE format('COMMENT ON TABLE streams.%I IS %L', stream, wanted->>'comment');
  PERFORM stream_ring_internal.adopt_consumer(stream, value, present->'consumers'->key, start_at) FROM jsonb_each(wanted->'consumers');
END
$$;
COMMENT ON FUNCTION stream_ring_internal.adopt_stream IS 'internal: makes a stream as the coordinator''s is';

-- Dead-letter streams may name each other, so all of them come before any consumer.
CREATE FUNCTION distribute_stream(stream text, start_at text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  names CONSTANT text[] := ARRAY(
    WITH RECURSIVE needed (name) AS (
      SELECT stream UNION SELECT c.dead_letter FROM needed JOIN stream_ring.consumers c ON c.stream = name WHERE c.dead_letter IS NOT NULL)
    TABLE needed);
  name text;
  definitions jsonb := '{}';
BEGIN
  PERFORM stream_ring_internal.require_coordinator('distribute_stream');
  FOREACH name IN ARRAY names LOOP
    IF (stream_ring_internal.stream_definition(name)->'settings'->>'two_phase')::boolean IS NOT TRUE THEN
      PERFORM stream_ring.alter_stream(name, two_phase => true);
    END IF;
    definitions := definitions || jsonb_build_object(name, stream_ring_internal.stream_definition(name));
  END LOOP;
  PERFORM stream_ring_internal.report_node(r.node, r.result, CASE WHEN r.result LIKE '%schema streams'
    THEN format('Have a superuser call run_command_on_all_nodes(%L).', format('GRANT CREATE ON SCHEMA streams TO %I', current_user))
    ELSE 'Mend that, and call distribute_stream again.' END)
  FROM stream_ring_internal.run_on(ARRAY(SELECT number FROM stream_ring_internal.nodes() WHERE number <> 0),
                                   ARRAY[format('SELECT stream_ring_internal.adopt_streams(%L, %L)', definitions, start_at)]) r
  WHERE NOT r.success;
END
$$;
COMMENT ON FUNCTION distribute_stream IS 'make a stream and its consumers the same on every node of a Citus cluster; safe to repeat';

CREATE FUNCTION stream_ring_internal.adopt_streams(definitions jsonb, start_at text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT stream_ring_internal.adopt_stream(key, value || '{"consumers": {}}', NULL) FROM jsonb_each(definitions)
  WHERE key NOT IN (SELECT stream FROM stream_ring._stream);
  SELECT stream_ring_internal.adopt_stream(key, value, start_at) FROM jsonb_each(definitions);
$$;
COMMENT ON FUNCTION stream_ring_internal.adopt_streams IS 'internal: what distribute_stream runs on each worker';

-- Capture

-- Citus calls triggers on its tables unsafe, since they run on each shard.
CREATE FUNCTION stream_ring_internal.run_trigger_command(command text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET citus.enable_unsafe_triggers = on AS $$
BEGIN
  EXECUTE command;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.run_trigger_command IS 'internal: creates or drops a trigger on all shards of a table';

-- node is empty if each shard has one placement, which publishes.
CREATE FUNCTION stream_ring_internal.distributed_captures() RETURNS TABLE (relid regclass, stream text, node text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT t.tgrelid, o.stream, o.distributed FROM pg_trigger t, stream_ring_internal.trigger_options(t.oid) o
  WHERE t.tgfoid = 'stream_ring.capture()'::regprocedure AND t.tgparentid = 0 AND o.distributed IS NOT NULL
$$;
COMMENT ON FUNCTION stream_ring_internal.distributed_captures IS 'internal: the tables whose shards are captured';

-- A disabled node's copy of a reference table gets no more changes.
CREATE FUNCTION stream_ring_internal.placements(relid regclass) RETURNS TABLE (shard bigint, name text, node integer)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN QUERY SELECT shardid, shard_name(logicalrelid, shardid, false), groupid
  FROM pg_dist_shard JOIN pg_dist_placement USING (shardid) JOIN pg_dist_node USING (groupid)
  WHERE logicalrelid = relid AND noderole = 'primary' AND (isactive OR NOT EXISTS (
    SELECT FROM pg_dist_partition t WHERE t.logicalrelid = relid AND t.repmodel = 't'));
END
$$;
COMMENT ON FUNCTION stream_ring_internal.placements IS 'internal: where a table''s shards are';

-- Returns NULL for a table that is not Citus's.  A reference table keeps its node
-- while that has it.  Citus creates a moved shard's trigger as the table's owner.
CREATE FUNCTION stream_ring_internal.publishing_node(relid oid, stream text, backfill_role text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  owner CONSTANT oid := (SELECT relowner FROM pg_class WHERE oid = relid);
  spread record;
BEGIN
  IF NOT stream_ring_internal.has_citus() THEN
    RETURN NULL;
  END IF;
  SELECT * INTO spread FROM pg_dist_partition WHERE logicalrelid = relid;
  IF NOT FOUND THEN
    RETURN NULL;
  END IF;
  PERFORM stream_ring_internal.require_coordinator('capture_table for a distributed table');
  IF spread.partmethod NOT IN ('h', 'n') OR spread.repmodel <> 't' AND EXISTS (
    SELECT FROM stream_ring_internal.placements(relid) GROUP BY shard HAVING count(*) > 1) THEN
    RAISE feature_not_supported USING
      MESSAGE = format('cannot capture table %s, which is not distributed by hash or has replicated shards', relid::regclass),
      HINT = 'Distribute it by hash, with citus.shard_replication_factor at 1.';
  ELSIF NOT has_table_privilege(owner, format('streams.%I', stream), 'INSERT') OR NOT pg_has_role(owner, backfill_role, 'MEMBER') THEN
    RAISE insufficient_privilege USING
      MESSAGE = format('the owner of table %s could not move its shards once they are captured', relid::regclass),
      HINT = format('Run GRANT INSERT ON streams.%I TO %s, and distribute_stream.  For auto_backfill, call capture_table as that role.',
                    stream, owner::regrole);
  ELSIF spread.repmodel <> 't' THEN
    RETURN '';
  END IF;
  RETURN (SELECT p.node FROM stream_ring_internal.placements(relid) p
          ORDER BY (relid, stream, p.node::text) NOT IN (SELECT c.relid::oid, c.stream, c.node FROM stream_ring_internal.distributed_captures() c),
                   p.node LIMIT 1);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.publishing_node IS 'internal: checks a table for capture_table, and says which node is to publish';

-- A shard that the metadata has lost is that of a table which this distributed
-- transaction is dropping, or else a copy that Citus is only now cleaning up.
CREATE FUNCTION stream_ring_internal.shard_place(shard bigint, keep boolean) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  here CONSTANT integer := (SELECT groupid FROM pg_dist_local_group);
BEGIN
  IF keep THEN
    PERFORM FROM pg_dist_placement WHERE (shardid, groupid) = (shard, here) FOR SHARE SKIP LOCKED;
    IF FOUND THEN
      RETURN 'here';
    END IF;
  END IF;
  IF EXISTS (SELECT FROM pg_dist_placement WHERE (shardid, groupid) = (shard, here)) THEN
    RETURN CASE WHEN keep THEN 'moving' ELSE 'here' END;
  ELSIF keep OR EXISTS (SELECT FROM pg_dist_placement WHERE shardid = shard) THEN
    RETURN 'elsewhere';
  END IF;
  RETURN (SELECT CASE transaction_number WHEN 0 THEN 'elsewhere' ELSE 'here' END FROM get_current_transaction_id());
END
$$;
COMMENT ON FUNCTION stream_ring_internal.shard_place IS 'internal: whether a shard is on this node, and with keep makes it stay.  Keeping takes a superuser';

CREATE FUNCTION stream_ring_internal.refuse_new_shards(relid regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RAISE feature_not_supported USING
    MESSAGE = 'cannot change how a captured table is distributed',
    DETAIL = format('Citus would copy its trigger to %s, which is not one of the shards that mirrors know.', relid),
    HINT = 'Call stream_ring.drop_capture first, and capture_table afterwards.  '
           'To distribute a table and capture it in one transaction, begin with SET LOCAL citus.multi_shard_modify_mode = ''sequential''.';
END
$$;
COMMENT ON FUNCTION stream_ring_internal.refuse_new_shards IS 'internal: the error for a split, or a change of distribution';

-- Called for every capture trigger that is created.  Returns its arguments.  Unless
-- a client or capture_table has asked for it, Citus is remaking a table or a shard.
CREATE FUNCTION stream_ring_internal.place_trigger(relid oid, arguments text[], asked boolean) RETURNS text[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET citus.override_table_visibility = off AS $$
DECLARE
  stream CONSTANT text := arguments[1];
  options CONSTANT text[] := ARRAY(SELECT a FROM unnest(arguments[2:]) a WHERE a !~ '^shard(_column|_hashes)?=');
  spread CONSTANT text := (SELECT min(a) FROM unnest(options) a WHERE starts_with(a, 'distributed='));
  active CONSTANT text[] := stream || array_replace(options, spread, 'managed');
  shard record;
BEGIN
  IF NOT stream_ring_internal.has_citus() THEN
    RETURN active;
  ELSIF EXISTS (SELECT FROM pg_dist_partition WHERE logicalrelid = relid) THEN
    PERFORM stream_ring_internal.refuse_new_shards(relid) WHERE spread IS NOT NULL AND NOT asked;
    RETURN stream || options;
  END IF;

  SELECT s.*, p.partkey, p.repmodel INTO shard
  FROM pg_class c JOIN pg_dist_shard s ON s.shardid::numeric = substring(c.relname FROM '_(\d+)$')::numeric
       JOIN pg_dist_partition p USING (logicalrelid) JOIN pg_class whole ON (whole.oid, whole.relowner) = (logicalrelid, c.relowner)
  WHERE c.oid = relid AND to_regclass(shard_name(logicalrelid, shardid, false)) = relid;
  IF NOT FOUND THEN
    -- A new node gets a table and its triggers before it is told that the table is distributed.
    IF NOT starts_with(current_setting('application_name'), 'citus_') THEN
      PERFORM stream_ring_internal.refuse_new_shards(relid) WHERE spread IS NOT NULL AND NOT asked;
      RETURN active;
    ELSIF spread IS NOT NULL AND asked AND NOT current_setting('citus.enable_ddl_propagation')::boolean THEN
      RETURN stream || options;
    ELSIF spread IS NULL AND starts_with(current_setting('application_name'), 'citus_run_command') THEN
      RETURN active;
    END IF;
    PERFORM stream_ring_internal.refuse_new_shards(relid);
  END IF;

  PERFORM stream_ring_internal.refuse_new_shards(relid) WHERE spread IS NULL;
  IF spread NOT IN ('distributed=', (SELECT 'distributed=' || groupid FROM pg_dist_local_group)) THEN
    RETURN stream || options;
  ELSIF spread <> 'distributed=' AND stream_ring_internal.shard_place(shard.shardid, false) <> 'here' THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('this node published the changes to reference table %s, and has missed some', shard.logicalrelid),
      HINT = 'Repeat your call of stream_ring.capture_table, which chooses another node.';
  ELSIF NOT EXISTS (SELECT FROM pg_class c, stream_ring_internal.parse_settings(stream, c.reloptions) o
                    WHERE c.oid = to_regclass(format('streams.%I', stream)) AND o.two_phase) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('stream "%s" has not been distributed to the node of shard %s', stream, shard.shardid),
      HINT = format('Run stream_ring.distribute_stream(%L) on the coordinator, and commit.', stream);
  END IF;
  RETURN active || array_remove(ARRAY['shard=' || shard.shardid,
    'shard_column=' || column_to_column_name(shard.logicalrelid, shard.partkey),
    'shard_hashes=' || shard.shardminvalue || ' AND ' || shard.shardmaxvalue], NULL);
END
$$;
COMMENT ON FUNCTION stream_ring_internal.place_trigger IS 'internal: the options of a capture trigger, for its table''s part in a cluster';

-- A shard loses its trigger if its node's stream is dropped with CASCADE.
-- The caller need not have the right to use the table's schema.
CREATE FUNCTION stream_ring_internal.uncaptured_here(stream text) RETURNS SETOF regclass
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET citus.override_table_visibility = off AS $$
DECLARE
  here CONSTANT integer := (SELECT groupid FROM pg_dist_local_group);
BEGIN
  RETURN QUERY
  SELECT c.relid FROM stream_ring_internal.distributed_captures() c
  WHERE c.stream = uncaptured_here.stream AND CASE
    WHEN here = 0 AND c.node <> '' AND c.node NOT IN (SELECT p.node::text FROM stream_ring_internal.placements(c.relid) p) THEN true
    ELSE EXISTS (
      SELECT FROM stream_ring_internal.placements(c.relid) p
      WHERE p.node = here AND c.node IN ('', here::text) AND NOT EXISTS (
        SELECT FROM pg_class whole JOIN pg_class part USING (relnamespace) JOIN pg_trigger t ON t.tgrelid = part.oid,
             stream_ring_internal.trigger_options(t.oid) o
        WHERE whole.oid = c.relid AND part.relname = (parse_ident(p.name))[cardinality(parse_ident(p.name))]::name
          AND NOT t.tgisinternal AND o.stream = c.stream AND o.distributed IS NULL)) END;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.uncaptured_here IS 'internal: the captured tables of which this node knows that some rows are not';

CREATE FUNCTION stream_ring_internal.shards_are_captured(relid oid, stream text) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
  SELECT bool_and(CASE WHEN success THEN result = 'f'
                       ELSE stream_ring_internal.report_node(node, result, 'Mend that, and call capture_table again.') IS NULL END)
  FROM stream_ring_internal.run_on(NULL, ARRAY[format(
    'SELECT EXISTS (SELECT FROM stream_ring_internal.uncaptured_here(%L) t WHERE t = pg_catalog.to_regclass(%L))', stream, relid::regclass)])
$$;
COMMENT ON FUNCTION stream_ring_internal.shards_are_captured IS 'internal: whether no node finds a shard of the table uncaptured';

CREATE FUNCTION stream_ring_internal.citus_alerts(relid oid, stream text)
RETURNS TABLE (consumer text, alert text, since timestamptz, detail text, hint text)
LANGUAGE sql STABLE ROWS 1 SET search_path = pg_catalog, pg_temp AS $$
  SELECT NULL::text, 'capture_ended', NULL::timestamptz,
         format('A shard of %s has lost its trigger, or the node that published it has left.', string_agg(t::text, ', ')),
         'On the coordinator, repeat your call of stream_ring.capture_table, and then backfill.'
  FROM stream_ring_internal.uncaptured_here(stream) t WHERE stream_ring_internal.may_see_capture(relid, t)
  HAVING count(*) > 0
$$;
COMMENT ON FUNCTION stream_ring_internal.citus_alerts IS 'internal: the alert for rows of a distributed table that no node publishes';

-- One round of a backfill: a shard on each node that has one left.  Returns the
-- shards that are done, or NULL once all are.  A shard that has moved meanwhile
-- begins again where it is.  In the end no node is owed the backfill of one that
-- has left it.
CREATE FUNCTION stream_ring_internal.backfill_shards(
  relid oid, stream text, condition text, restart boolean, consumer text, done bigint[])
RETURNS bigint[] LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  publisher CONSTANT text := (SELECT max(c.node) FROM stream_ring_internal.distributed_captures() c
                              WHERE (c.relid, c.stream) = (backfill_shards.relid, backfill_shards.stream));
  shards bigint[];
  numbers integer[];
  commands text[];
  reply record;
  next bigint;
BEGIN
  PERFORM stream_ring_internal.require_coordinator('backfill of a distributed table');
  SELECT array_agg(p.shard), array_agg(p.node),
         array_agg(format('CALL stream_ring.backfill(%L, %L, %L, %L, %L)', p.name, stream, condition, restart, consumer))
  INTO shards, numbers, commands
  FROM (SELECT DISTINCT ON (node) * FROM stream_ring_internal.placements(relid)
        WHERE shard <> ALL (done) AND coalesce(publisher, '') IN ('', node::text) ORDER BY node, shard) p;

  IF shards IS NOT NULL THEN
    FOR reply IN SELECT * FROM stream_ring_internal.run_on(numbers, commands) LOOP
      next := shards[array_position(numbers, reply.number)];
      numbers[array_position(numbers, reply.number)] := NULL;
      IF reply.success THEN
        done := done || next;
      ELSIF EXISTS (SELECT FROM pg_dist_placement WHERE (shardid, groupid) = (next, reply.number)) THEN
        PERFORM stream_ring_internal.report_node(reply.node, reply.result, 'Mend that, and call backfill again.');
      END IF;
    END LOOP;
    IF array_remove(numbers, NULL) = '{}' THEN
      RETURN done;
    END IF;
  END IF;
  IF shards IS NOT NULL OR done = '{}' THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('a node that publishes the rows of table %s is not active', relid::regclass),
      HINT = 'Activate it.  For a reference table, stream_ring.capture_table chooses another.';
  END IF;
  PERFORM FROM stream_ring_internal.run_on(NULL, ARRAY[format(
    'SELECT stream_ring_internal.forget_departed(%L, %L)', relid::regclass, stream)]) WHERE condition IS NULL AND consumer IS NULL;
  RETURN NULL;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.backfill_shards IS 'internal: backfills some more of a table''s shards';

CREATE FUNCTION stream_ring_internal.forget_departed(relid regclass, stream text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring.drop_capture(c.table_name, c.stream)
  FROM stream_ring.captures c JOIN stream_ring_internal.placements(relid) p ON parse_ident(p.name) = parse_ident(c.table_name)
  WHERE c.stream = forget_departed.stream AND (c.state = 'ended' OR c.needs_backfill) -- unlike a copy that is arriving
    AND stream_ring_internal.shard_place(p.shard, false) = 'elsewhere';
END
$$;
COMMENT ON FUNCTION stream_ring_internal.forget_departed IS 'internal: clears the alerts about shards that left while they needed a backfill';

-- Moving

-- Events of before the call may lie behind a commit in flight, which began before it too.
-- A backfill that a shard is owed would stay behind, so that is waited for as well.
CREATE FUNCTION stream_ring_internal.await_consumers(names text[], shards bigint[], seconds double precision) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  deadline CONSTANT timestamptz := clock_timestamp() + make_interval(secs => seconds);
  own CONSTANT xid := pg_current_xact_id()::xid;
  name text;
  target bigint;
  slow text;
BEGIN
  FOREACH name IN ARRAY names LOOP
    PERFORM stream_ring_internal.find_stream(name, as_owner => false);
    target := NULL;
    LOOP
      target := coalesce(target, (SELECT last_seq FROM stream_ring.depth WHERE stream = name AND (age(blocking_xid) > age(own)) IS NOT TRUE));
      slow := CASE WHEN target IS NULL THEN 'a transaction that has yet to end' ELSE (
        SELECT coalesce(min(format('consumer "%s"', c.consumer)) FILTER (WHERE c.acked_seq < target AND c.lag_events > 0),
                        CASE WHEN count(*) = 0 AND EXISTS (SELECT FROM pg_policy WHERE polrelid = stream_ring_internal.find_stream(name, false))
                          THEN 'a lock' END)
        FROM stream_ring._stream s, stream_ring_internal.consumer_status(s.relid) c WHERE s.stream = name) END;
      slow := coalesce(slow, (SELECT 'a backfill of ' || min(c.table_name) FROM stream_ring.captures c
                              WHERE c.stream = name AND substring(c.table_name FROM '_(\d+)"?$') = ANY (shards::text[]) AND c.state <> 'ended'
                                AND (c.needs_backfill OR c.auto_backfill AND c.backfill_state <> 'done')));
      EXIT WHEN slow IS NULL;
      IF clock_timestamp() > deadline THEN
        RAISE object_not_in_prerequisite_state USING MESSAGE = format('events of stream "%s" are still waiting for %s', name, slow);
      END IF;
      PERFORM pg_sleep(0.01);
    END LOOP;
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.await_consumers IS 'internal: waits until the events so far are acknowledged';

-- Citus keeps a moved shard's writers waiting until the transaction ends.  The
-- first wait only spares them, and the copying, if a consumer is far behind.
CREATE FUNCTION move_shard(shard bigint, node_name text, node_port integer, timeout_seconds seconds_arg DEFAULT 10,
                           shard_transfer_mode text DEFAULT 'auto') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  hint CONSTANT text := 'The shard has not moved.  Mend that, or raise timeout_seconds.';
  source record;
  wait text;
BEGIN
  PERFORM stream_ring_internal.require_coordinator('move_shard');
  SELECT n.*, t.colocationid, shardminvalue INTO source
  FROM pg_dist_shard JOIN pg_dist_partition t USING (logicalrelid) JOIN pg_dist_placement USING (shardid)
       JOIN stream_ring_internal.nodes() n ON n.number = groupid WHERE shardid = shard;
  IF NOT FOUND THEN
    RAISE undefined_object USING MESSAGE = format('no active node has shard %s', shard), HINT = 'The view citus_shards lists them.';
  ELSIF (source.host, source.port) = (node_name, node_port) THEN
    RETURN;
  END IF;
  wait := format('SELECT stream_ring_internal.await_consumers(%L, %L, %L)', ARRAY(
    SELECT DISTINCT c.stream FROM stream_ring_internal.distributed_captures() c JOIN pg_dist_partition t ON t.logicalrelid = c.relid
    WHERE t.colocationid = source.colocationid), ARRAY(
    SELECT shardid FROM pg_dist_shard JOIN pg_dist_partition USING (logicalrelid)
    WHERE colocationid = source.colocationid AND shardminvalue IS NOT DISTINCT FROM source.shardminvalue), coalesce(timeout_seconds::text, '10'));

  PERFORM stream_ring_internal.report_node(r.node, r.result, hint) FROM stream_ring_internal.run_on(ARRAY[source.number], ARRAY[wait]) r WHERE NOT r.success;
  EXECUTE format('SELECT citus_move_shard_placement($1, $2, $3, $4, $5, %L)', coalesce(shard_transfer_mode, 'auto'))
  USING shard, source.host, source.port, node_name, node_port;
  PERFORM stream_ring_internal.report_node(r.node, r.result, hint) FROM stream_ring_internal.run_on(ARRAY[source.number], ARRAY[wait]) r WHERE NOT r.success;
END
$$;
COMMENT ON FUNCTION move_shard IS 'move a Citus shard once its captured changes are acknowledged, so that each key stays in order';
