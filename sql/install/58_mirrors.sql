-- The mirror of the libraries in clients/.  Its store can only upsert and delete by key,
-- so to empty or sweep a table somebody must know which keys it has.  That is the ledger,
-- a table of the user's, with a row for each mirrored row.
--
-- Events are applied to the ledger, in the transaction that acknowledges them.  A row that
-- has changed is then due, with its value, until the client says that the store has it.  So
-- the ledger has every key before the store does, wherever the client fails.
--
--   state    the row
--   head     is the ledger's own, and its lock keeps other clients out.  Its value names the consumer, its
--            seq is the consumer's position, and its source the client that last stored rows
--   table    is about a table: its value lists the columns, and its seq is that of a backfill's start mark
--   upsert   is due, and so is one whose state is delete
--   doubt    had an event that is erased or partial.  Unless a later one settles it, its table is backfilled
--   NULL     is as the store has it
--
-- An event's condition is SQL that another role may have written, so it is never run.

CREATE FUNCTION stream_ring_internal.mirror_id(source text, key text) RETURNS bytea
LANGUAGE sql STABLE
RETURN sha224(convert_to(source || coalesce(' ' || key, ''), 'UTF8'));
COMMENT ON FUNCTION stream_ring_internal.mirror_id IS 'internal: the key of a ledger''s row, since an event''s may be too long for an index';

-- The condition is on the column key.
CREATE FUNCTION stream_ring_internal.mirror_remove(ledger regclass, source text, condition text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  EXECUTE format($sql$UPDATE %s SET state = 'delete', value = NULL, due = '-infinity' WHERE source = $1 AND CASE WHEN key IS NOT NULL THEN %s END$sql$,
                 ledger, condition) USING source;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.mirror_remove IS 'internal: has some rows of a table deleted from the store';

-- The one cure for whatever events cannot say.  A table that is captured is
-- backfilled, and one that is not is emptied.  NULL stands for all tables.
CREATE FUNCTION stream_ring_internal.mirror_reload(stream text, consumer text, ledger regclass, sources text[]) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  wanted CONSTANT jsonb := (SELECT c.filter->'tables' FROM stream_ring.consumers c
                            WHERE c.stream = mirror_reload.stream AND c.consumer = mirror_reload.consumer);
  captured text[] := '{}';
  capture record;
  source text;
BEGIN
  FOR capture IN SELECT * FROM stream_ring.captures c, parse_ident(c.table_name) name
                 WHERE c.stream = mirror_reload.stream AND c.state <> 'ended' AND (sources IS NULL OR c.table_name = ANY (sources))
                   AND c.only_changed IS NOT NULL -- or else it has just been dropped
                   AND (wanted IS NULL OR wanted @> jsonb_build_array(jsonb_build_object('schema', name[1], 'table', name[2])))
  LOOP
    IF capture.backfill_role IS NULL OR capture.only_changed OR capture.key = '{}' THEN
      RAISE object_not_in_prerequisite_state USING
        MESSAGE = format('cannot mirror table %s, which %s', capture.table_name, CASE
          WHEN NOT capture.auto_backfill THEN 'is captured without auto_backfill' WHEN capture.only_changed THEN 'is captured with only_changed'
          WHEN capture.key = '{}' THEN 'has no key' ELSE 'is distributed' END),
        HINT = 'A mirror needs whole rows, a key, and capture_table(..., auto_backfill => true).  Or list the tables that it is to have.';
    END IF;
    PERFORM stream_ring.request_backfill(stream, consumer, c.oid::regclass) FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = capture.name[1]::name AND c.relname = capture.name[2]::name;
    captured := captured || capture.table_name;
  END LOOP;

  -- A backfill that is under way may have lost rows, so it must sweep none.
  EXECUTE format($sql$DELETE FROM %s WHERE state = 'table' AND ($1 IS NULL OR source = ANY ($1))$sql$, ledger) USING sources;
  FOR source IN EXECUTE format('SELECT DISTINCT source FROM %s WHERE key IS NOT NULL AND ($1 IS NULL OR source = ANY ($1)) AND source <> ALL ($2)', ledger)
                USING sources, captured
  LOOP
    PERFORM stream_ring_internal.mirror_remove(ledger, source, 'true');
  END LOOP;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.mirror_reload IS 'internal: brings some tables of a mirror right';

-- A partition's bounds as a condition on the column key, or NULL if keys cannot tell.
CREATE FUNCTION stream_ring_internal.mirror_bounds(stream text, source text, bounds json) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  names CONSTANT text[] := (SELECT c.key FROM stream_ring.captures c WHERE c.stream = mirror_bounds.stream AND c.table_name = source AND c.state <> 'ended');
  tests text[];
  level json;
  own text;
  name text;
  type regtype;
BEGIN
  FOR level IN SELECT json_array_elements(bounds) LOOP
    name := level->'columns'->>0;
    SELECT a.atttypid INTO type FROM pg_namespace n JOIN pg_class c ON c.relnamespace = n.oid JOIN pg_attribute a ON a.attrelid = c.oid
    WHERE n.nspname = (parse_ident(source))[1]::name AND c.relname = (parse_ident(source))[2]::name AND a.attname = ANY (names) AND a.attname = name
      AND (a.atttypid = ANY ('{int2, int4, int8, numeric, date, timestamp, timestamptz, uuid}'::regtype[])
           OR a.atttypid = ANY ('{text, varchar}'::regtype[]) AND a.attcollation::regcollation = '"default"'::regcollation AND level->'in' IS NOT NULL);
    IF NOT FOUND OR json_array_length(level->'columns') > 1 OR level->'except' IS NOT NULL THEN
      RETURN NULL;
    END IF;
    own := format('(%s)::%s', CASE cardinality(names) WHEN 1 THEN 'key' ELSE 'key::json->>' || array_position(names, name) - 1 END, type);
    tests := tests || CASE WHEN level->'in' IS NOT NULL
      THEN ARRAY[format('%s = ANY (%L)', own, ARRAY(SELECT value->>name FROM json_array_elements(level->'in')))]
      ELSE ARRAY(SELECT format('%s %s%s %L', own, sign, CASE WHEN (level->>(side || '_inclusive'))::boolean THEN '=' END, level->side->>name)
                 FROM (VALUES ('from', '>'), ('to', '<')) ends (side, sign) WHERE level->side->>name IS NOT NULL) END;
  END LOOP;
  RETURN nullif(array_to_string(tests, ' AND '), '');
END
$$;
COMMENT ON FUNCTION stream_ring_internal.mirror_bounds IS 'internal: which keys a partition has';

-- The event is NULL if it has been erased.
CREATE FUNCTION stream_ring_internal.mirror_table_event(stream text, consumer text, ledger regclass, seq bigint, source text, event json)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  op CONSTANT text := event->>'op';
  whole CONSTANT boolean := event->'condition' IS NULL;
  own_id CONSTANT bytea := stream_ring_internal.mirror_id(source, NULL);
  columns CONSTANT jsonb := (SELECT jsonb_agg(c->'name') FROM json_array_elements(event->'columns') c);
  old_columns jsonb;
  began bigint;
  condition text;
BEGIN
  EXECUTE format('SELECT value, seq FROM %s WHERE id = $1', ledger) INTO old_columns, began USING own_id;
  IF op = 'TRUNCATE' THEN
    condition := CASE WHEN whole THEN 'true' ELSE stream_ring_internal.mirror_bounds(stream, source, event->'bounds') END;
    IF condition IS NOT NULL THEN
      BEGIN
        PERFORM stream_ring_internal.mirror_remove(ledger, source, condition);
        RETURN;
      EXCEPTION WHEN data_exception THEN
        NULL; -- some keys are from before a migration
      END;
    END IF;
  ELSIF op = 'BACKFILL_END' THEN
    PERFORM stream_ring_internal.mirror_remove(ledger, source, 'seq < ' || began) WHERE whole AND began IS NOT NULL;
    RETURN;
  ELSIF op = 'BACKFILL_START' OR op = 'ALTER' AND event->'renamed_from' IS NULL AND event->'renamed_columns' IS NULL AND (
    -- The server backfills rows that have changed.  A new column that is NULL needs no telling.
    columns @> old_columns OR whole AND (event->>'rows_changed')::boolean)
  THEN
    EXECUTE format($sql$INSERT INTO %s VALUES ($1, $2, NULL, $3, 'table', NULL, $4) ON CONFLICT (id) DO UPDATE SET seq = $3, value = $4$sql$, ledger)
    USING own_id, source, CASE WHEN op = 'ALTER' THEN began WHEN whole THEN seq END, columns::json;
    RETURN;
  END IF;
  PERFORM stream_ring_internal.mirror_reload(stream, consumer, ledger, ARRAY[source] || ARRAY(
    SELECT format('%I.%I', old->>'schema', old->>'table') FROM (SELECT event->'renamed_from') r (old) WHERE old IS NOT NULL));
END
$$;
COMMENT ON FUNCTION stream_ring_internal.mirror_table_event IS 'internal: applies an event about a whole table to a ledger';

-- Applies the consumer's next events to the ledger, and returns how many there were.
CREATE FUNCTION stream_ring_internal.mirror_consume(stream text, consumer text, ledger regclass) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  part record;
  events bigint := 0;
BEGIN
  -- Each part has some rows' events, and then at most one of another kind.
  FOR part IN
    WITH event AS (
      SELECT e.seq, e.key, e.missed, e.payload, p.new, coalesce(p.op, e.headers->>'op') AS op,
             format('%I.%I', coalesce(p.schema, e.headers->>'schema'), coalesce(p."table", e.headers->>'table')) AS source
      FROM stream_ring.consume_text(stream, consumer, 2000) e
           LEFT JOIN json_to_record(e.payload::json) p (op text, schema text, "table" text, new json) ON true
    ), kinds AS (
      SELECT *, op IN ('INSERT', 'UPDATE', 'READ', 'DELETE') AND key IS NOT NULL AS of_row FROM event
    ), parts AS (
      SELECT *, count(*) FILTER (WHERE NOT of_row) OVER (ORDER BY seq ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS number FROM kinds)
    SELECT count(*) AS events, max(seq) AS last_seq, sum(missed) > 0 AS has_gap,
           array_agg(seq) FILTER (WHERE of_row) AS seqs, array_agg(source) FILTER (WHERE of_row) AS sources,
           array_agg(key) FILTER (WHERE of_row) AS keys, array_agg(op) FILTER (WHERE of_row) AS ops, array_agg(new) FILTER (WHERE of_row) AS news,
           min(source) FILTER (WHERE NOT of_row) AS source, min(payload) FILTER (WHERE NOT of_row) AS event
    FROM parts GROUP BY number ORDER BY number
  LOOP
    PERFORM stream_ring_internal.mirror_reload(stream, consumer, ledger, NULL) WHERE part.has_gap;
    EXECUTE format($sql$
      INSERT INTO %1$s
      SELECT stream_ring_internal.mirror_id(source, key), source, key, seq, state,
             CASE state WHEN 'doubt' THEN 'infinity' ELSE '-infinity' END::timestamptz, CASE state WHEN 'upsert' THEN new END
      FROM (SELECT DISTINCT ON (source, key) * FROM unnest($1, $2, $3, $4, $5) e (seq, source, key, op, new) ORDER BY source, key, seq DESC) e,
           LATERAL (SELECT CASE WHEN op = 'DELETE' THEN 'delete' WHEN new IS NULL THEN 'doubt'
             WHEN op = 'UPDATE' AND (SELECT count(*) FROM json_object_keys(new)) <
               (SELECT json_array_length(t.value) FROM %1$s t WHERE t.id = stream_ring_internal.mirror_id(e.source, NULL)) THEN 'doubt'
             ELSE 'upsert' END OFFSET 0) s (state)
      ON CONFLICT (id) DO UPDATE SET (seq, state, due, value, error) = (excluded.seq, excluded.state, excluded.due, excluded.value, NULL)$sql$, ledger)
    USING part.seqs, part.sources COLLATE "C", part.keys COLLATE "C", part.ops, part.news;

    -- A row with no key is of a table that is between two keys.  The new one brings a backfill.
    PERFORM stream_ring_internal.mirror_table_event(stream, consumer, ledger, part.last_seq, part.source, part.event::json)
    WHERE part.source IS NOT NULL AND (part.event IS NULL OR part.event::json->>'op' NOT IN ('INSERT', 'UPDATE', 'READ', 'DELETE'));
    events := events + part.events;
  END LOOP;
  IF events > 0 THEN
    PERFORM stream_ring.ack(stream, consumer, part.last_seq);
    EXECUTE format($sql$UPDATE %s SET seq = $1 WHERE id = ''$sql$, ledger) USING part.last_seq;
  END IF;
  RETURN events;
EXCEPTION WHEN SQLSTATE 'SR001' THEN
  PERFORM stream_ring.skip_gap(stream, consumer), stream_ring_internal.mirror_reload(stream, consumer, ledger, NULL);
  EXECUTE format($sql$UPDATE %s SET seq = $1 WHERE id = ''$sql$, ledger) USING stream_ring.last_seq(stream);
  RETURN 1;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.mirror_consume IS 'internal: applies a consumer''s next events to a ledger';

-- Creates the consumer and the ledger if need be, and returns the ledger's full name.  Names are the
-- caller's, so it keeps the caller's search_path.
--
-- A failover may have undone changes that the store has.  So a client gives the highest seq that it has applied,
-- and its latest rows as [source, key].  If it lost its connection during a batch, it also gives its name as
-- unsure: another client may have gone ahead, and had its rows overwritten.
CREATE FUNCTION client_mirror_open(stream text, consumer text, ledger_name text, tables json, applied_seq bigint, recent json, unsure text)
RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  head CONSTANT json := pg_catalog.json_build_array(stream, consumer);
  ops CONSTANT text[] := '{INSERT, UPDATE, DELETE, READ, TRUNCATE, ALTER, DROP, BACKFILL_START, BACKFILL_END}';
  parts CONSTANT text[] := coalesce(pg_catalog.parse_ident(ledger_name), ARRAY[stream || '_' || consumer || '_ledger']);
  name CONSTANT text := (SELECT pg_catalog.string_agg(pg_catalog.quote_ident(p), '.') FROM pg_catalog.unnest(parts) p);
  ledger regclass := pg_catalog.to_regclass(name);
  present record;
  stale boolean := false;
  own boolean;
  undone boolean;
BEGIN
  IF stream_ring_internal.payload_kind(stream) <> 'json' THEN
    RAISE wrong_object_type USING MESSAGE = pg_catalog.format('cannot mirror stream "%s", whose payloads are not json', stream),
      HINT = 'Capture the tables into a json stream.';
  END IF;
  SELECT * INTO present FROM stream_ring.consumers c WHERE c.stream = client_mirror_open.stream AND c.consumer = client_mirror_open.consumer;
  IF NOT FOUND THEN
    PERFORM stream_ring.create_consumer(stream, consumer, 'latest', ops => ops,
                                        tables => (SELECT pg_catalog.array_agg(t) FROM pg_catalog.json_array_elements_text(tables) t));
    stale := true;
  ELSIF present.partitions IS NOT NULL OR (present.filter->'ops' ?& ops) IS NOT TRUE OR
        coalesce(pg_catalog.jsonb_array_length(present.filter->'tables'), 0) <> coalesce(pg_catalog.json_array_length(tables), 0) OR EXISTS (
          SELECT FROM pg_catalog.json_array_elements_text(tables) t, pg_catalog.pg_identify_object_as_address('pg_class'::regclass, pg_catalog.to_regclass(t), 0) a
          WHERE a.object_names IS NOT NULL AND NOT present.filter->'tables' @> pg_catalog.jsonb_build_array(
            pg_catalog.jsonb_build_object('schema', a.object_names[1], 'table', a.object_names[2]))) THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = pg_catalog.format('consumer "%s" of stream "%s" is not that of a mirror with these tables', consumer, stream),
      HINT = pg_catalog.format('Drop it, and the mirror creates it again.  It is a plain consumer with ops => %L.', ops);
  END IF;

  IF ledger IS NULL THEN
    EXECUTE pg_catalog.format('CREATE TABLE %1$s (id bytea PRIMARY KEY, source text COLLATE "C", key text COLLATE "C", seq bigint,
                                                  state text, due timestamptz, value json, error text);
                               CREATE INDEX ON %1$s (due, seq) WHERE due IS NOT NULL;
                               INSERT INTO %1$s (id, state, value) VALUES ('''', ''head'', %2$L)', name, head);
    ledger := name;
    stale := true;
  END IF;
  EXECUTE pg_catalog.format('SELECT value::jsonb = $1, source <> $2 FROM %s WHERE id = '''' FOR UPDATE', ledger)
  INTO own, undone USING head::jsonb, unsure;
  IF own IS NOT TRUE THEN
    RAISE duplicate_table USING MESSAGE = pg_catalog.format('table %s is not the ledger of this mirror', ledger),
      HINT = 'Give the mirror another ledger.  If this one has been emptied, drop it and empty the store.';
  END IF;

  BEGIN
    PERFORM stream_ring.wait(stream, applied_seq, 0) WHERE applied_seq > 0;
  EXCEPTION WHEN SQLSTATE 'SR002' THEN
    undone := true;
  END;
  IF undone THEN
    EXECUTE pg_catalog.format('INSERT INTO %s SELECT stream_ring_internal.mirror_id(r->>0, r->>1), r->>0, r->>1, 0
                               FROM pg_catalog.json_array_elements($1) r ON CONFLICT DO NOTHING', ledger) USING recent;
    stale := true;
  END IF;
  PERFORM stream_ring_internal.mirror_reload(stream, consumer, ledger, NULL) WHERE stale;
  RETURN (pg_catalog.pg_identify_object('pg_class'::regclass, ledger, 0)).identity;
END
$$;
COMMENT ON FUNCTION client_mirror_open IS 'for the client libraries: sets a mirror up, or takes it up again';

-- The client applies these rows, and calls client_mirror_advance in the same transaction.  A NULL value is a delete.
-- Every row has the ledger's position as its seq.
CREATE FUNCTION client_mirror_due(ledger regclass) RETURNS TABLE (id text, seq bigint, source text, key text, value text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM set_config('idle_in_transaction_session_timeout', current_setting('statement_timeout'), true);
  EXECUTE format($sql$SELECT coalesce(seq, 0) FROM %s WHERE id = '' FOR UPDATE$sql$, ledger) INTO seq;
  RETURN QUERY EXECUTE format($sql$SELECT encode(id, 'hex'), $1, source COLLATE "default", key COLLATE "default", value::text
                                   FROM %s WHERE due <= now() ORDER BY due, seq LIMIT 2000$sql$, ledger) USING seq;
END
$$;
COMMENT ON FUNCTION client_mirror_due IS 'for the client libraries: the next rows for a mirror''s store';

-- outcomes has a member for each id: null, or an error in hex.  A row that has failed is tried again, and holds
-- up no other until 10,000 are due.  Returns what the client is to do next: "go", "wait" for the consumer, or "sleep".
CREATE FUNCTION client_mirror_advance(stream text, consumer text, ledger regclass, client text, outcomes json) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  done CONSTANT bytea[] := ARRAY(SELECT decode(key, 'hex') FROM json_each_text(outcomes) WHERE value IS NULL);
  waiting bigint;
  first_due timestamptz;
  events bigint := 0;
  doubtful text[];
BEGIN
  EXECUTE format($sql$
    WITH gone AS (DELETE FROM %1$s WHERE id = ANY ($1) AND state = 'delete'),
         signed AS (UPDATE %1$s SET source = $3 WHERE id = '' AND $1 <> '{}' AND source IS DISTINCT FROM $3),
         stored AS (UPDATE %1$s SET (state, due, value, error) = (NULL, NULL, NULL, NULL) WHERE id = ANY ($1) AND state = 'upsert')
    UPDATE %1$s SET due = clock_timestamp() + interval '5 seconds', error = stream_ring_internal.error_text(decode(o.value, 'hex'))
    FROM json_each_text($2) o WHERE o.value IS NOT NULL AND id = decode(o.key, 'hex')$sql$, ledger) USING done, outcomes, client;

  EXECUTE format($sql$SELECT count(*), min(due) FROM (SELECT due FROM %s WHERE due < 'infinity' ORDER BY due LIMIT 10000) d$sql$, ledger)
  INTO waiting, first_due;
  IF first_due = '-infinity' OR waiting = 10000 AND first_due <= now() THEN
    RETURN 'go';
  ELSIF waiting = 10000 THEN
    RETURN 'sleep';
  END IF;

  events := stream_ring_internal.mirror_consume(stream, consumer, ledger);
  IF events < 2000 THEN
    EXECUTE format($sql$WITH settled AS (UPDATE %s SET (state, due) = (NULL, NULL) WHERE due = 'infinity' RETURNING source)
                        SELECT array_agg(DISTINCT source) FROM settled$sql$, ledger) INTO doubtful;
    PERFORM stream_ring_internal.mirror_reload(stream, consumer, ledger, doubtful COLLATE "default") WHERE doubtful IS NOT NULL;
  END IF;
  RETURN CASE WHEN events > 0 OR first_due <= now() THEN 'go' ELSE 'wait' END;
END
$$;
COMMENT ON FUNCTION client_mirror_advance IS 'for the client libraries: records what a mirror''s store has taken, and applies more events to its ledger';
