-- The view captures, its alerts, and what a dump carries of it.

CREATE FUNCTION stream_ring_internal.trigger_options(trigger oid, OUT managed boolean,
  OUT key text[], OUT columns text[], OUT exclude text[], OUT headers text[], OUT old_columns text[],
  OUT skip_unchanged boolean, OUT only_changed boolean, OUT exact_text boolean, OUT backfill_role text,
  OUT stream text, OUT distributed text)
AS 'MODULE_PATHNAME', 'sr_trigger_options' LANGUAGE C STABLE STRICT;
COMMENT ON FUNCTION stream_ring_internal.trigger_options IS 'internal: the options of a capture trigger';

CREATE FUNCTION stream_ring_internal.unseen_rows(stream oid, relid oid) RETURNS text
AS 'MODULE_PATHNAME', 'sr_unseen_rows' LANGUAGE C STABLE STRICT;
COMMENT ON FUNCTION stream_ring_internal.unseen_rows IS 'internal: why triggers cannot see every row of a table, or NULL';

CREATE FUNCTION stream_ring_internal.vanished_rows(stream oid, relid oid) RETURNS text
AS 'MODULE_PATHNAME', 'sr_vanished_rows' LANGUAGE C STABLE STRICT;
COMMENT ON FUNCTION stream_ring_internal.vanished_rows IS 'internal: why rows may have left a table unrecorded, or NULL';

-- Whoever may see a stream in the other views may see what feeds it.
CREATE FUNCTION stream_ring_internal.may_see_capture(stream oid, relid oid) RETURNS boolean
LANGUAGE sql STABLE
RETURN has_table_privilege(stream, 'SELECT, INSERT') OR pg_has_role('pg_monitor', 'USAGE')
    OR EXISTS (SELECT FROM pg_class c WHERE c.oid IN (stream, relid) AND pg_has_role(c.relowner, 'USAGE'));
COMMENT ON FUNCTION stream_ring_internal.may_see_capture IS 'internal: who sees a row of the view captures';

CREATE VIEW _capture_state WITH (security_barrier) AS
SELECT c.stream, c.relid, c.captured_name, c.last_name, c.ended,
       CASE WHEN b.lapses_cured < 0 THEN 'a backfill was left unfinished' ELSE c.cause END AS cause, c.since,
       NOT c.ended AND c.lapses > coalesce(b.lapses_cured, 0) AS needs_backfill, c.failure,
       n.partitions, n.partitions_since, n.consumers, n.since AS needed_since
FROM (SELECT stream, relid, ended, sum(lapses) AS lapses, max(failure) AS failure,
             (array_agg(captured_name ORDER BY captured_name = last_name, since))[1] AS captured_name,
             (array_agg(last_name ORDER BY since DESC))[1] AS last_name,
             (array_agg(cause ORDER BY cause IS NULL, since DESC))[1] AS cause,
             (array_agg(since ORDER BY cause IS NULL, since DESC))[1] AS since
      FROM _capture GROUP BY stream, relid, ended, CASE WHEN ended THEN ctid END) c
     LEFT JOIN _backfill b ON (b.stream, b.relid) = (c.stream, c.relid)
     CROSS JOIN LATERAL (
       SELECT array_agg(DISTINCT format('%I.%I', s.nspname, p.relname)) FILTER (WHERE p.oid IS NOT NULL), min(n.since) FILTER (WHERE p.oid IS NOT NULL),
              array_agg(DISTINCT n.consumer) FILTER (WHERE n.consumer IS NOT NULL), min(n.since)
       FROM _backfill_need n LEFT JOIN (pg_catalog.pg_class p JOIN pg_catalog.pg_namespace s ON s.oid = p.relnamespace) ON p.oid = n.partition
       WHERE (n.stream, n.relid) = (c.stream, c.relid) AND NOT c.ended
         AND (n.consumer IS NULL OR EXISTS (SELECT FROM pg_catalog.pg_policy y WHERE (y.polrelid, y.polname) = (n.stream, n.consumer::name)))) n (partitions, partitions_since, consumers, since)
WHERE stream_ring_internal.may_see_capture(c.stream, c.relid);
COMMENT ON VIEW _capture_state IS 'internal: the rows of _capture that the user may see';

CREATE VIEW _backfill_state WITH (security_barrier) AS
SELECT stream, relid, rows, waiting_for, finished_at,
       CASE WHEN finished_at IS NOT NULL THEN 1
            ELSE least(scanned::double precision / greatest(estimated_rows, 1), 0.99) END AS progress,
       consumer, by_server, moved_at, finished_at IS NULL AND condition IS NULL AND consumer IS NULL AS whole_underway,
       consumer_id <> 0 AND NOT EXISTS (SELECT FROM pg_catalog.pg_policy p WHERE p.oid = consumer_id) OR
       for_partition <> 0 AND NOT EXISTS (SELECT FROM pg_catalog.pg_inherits i WHERE i.inhrelid = for_partition) AS moot
FROM _backfill
WHERE stream_ring_internal.may_see_capture(stream, relid);
COMMENT ON VIEW _backfill_state IS 'internal: the rows of _backfill that the user may see';

-- A trigger depends on its stream, and so does each partition's copy of it.
-- The bits of tgtype are 1 FOR EACH ROW, 4 INSERT, 8 DELETE, 16 UPDATE and 32
-- TRUNCATE.
CREATE FUNCTION stream_ring_internal.captured_tables(stream oid)
RETURNS TABLE (relid oid, table_name text, trigger oid, disabled boolean, misses text[])
LANGUAGE sql STABLE ROWS 2
BEGIN ATOMIC
  WITH RECURSIVE triggers AS (
    SELECT t.oid, t.tgrelid, t.tgparentid, t.tgtype::integer AS kind, t.tgenabled, t.tgoldtable,
           t.tgqual IS NOT NULL OR cardinality(t.tgattr) > 0 AS filtered
    FROM pg_depend d JOIN pg_trigger t ON t.oid = d.objid
    WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = stream AND d.classid = 'pg_trigger'::regclass
      AND t.tgfoid = 'stream_ring.capture()'::regprocedure
  ), family AS (
    SELECT t.tgrelid AS top, t.* FROM triggers t WHERE t.tgparentid = 0
    UNION ALL
    SELECT f.top, t.* FROM family f JOIN triggers t ON t.tgparentid = f.oid
  ), facts AS (
    SELECT f.top, (array_agg(f.oid ORDER BY f.tgparentid, f.kind & 4 DESC, f.kind & 32, f.oid))[1] AS trigger,
           coalesce(bit_or(f.kind) FILTER (WHERE f.tgparentid = 0 AND f.tgenabled <> 'D'), 0) AS fires,
           bool_or(f.tgenabled = 'D') AS disabled,
           bool_or(f.tgenabled = 'D' AND f.tgparentid <> 0) AS partition_disabled,
           bool_or(f.tgenabled = 'O') AS origin_only, bool_or(f.tgenabled = 'R') AS replica_only,
           bool_or(f.filtered) AS filtered, bool_or(f.kind & 1 = 0 AND f.kind & 28 <> 0) AS by_statement,
           bool_or(f.kind & 17 = 16 AND f.tgoldtable IS NULL) AS lacks_old
    FROM family f GROUP BY f.top
  )
  SELECT f.top, format('%I.%I', n.nspname, c.relname), f.trigger, f.disabled,
         ARRAY(SELECT m.what FROM (VALUES
           ('INSERT', f.fires & 4 = 0), ('UPDATE', f.fires & 16 = 0), ('DELETE', f.fires & 8 = 0),
           ('TRUNCATE', CASE WHEN o.managed THEN f.fires = 0 ELSE f.fires & 32 = 0 END),
           ('changes of key', f.lacks_old),
           ('rows that WHEN or UPDATE OF leaves out', f.filtered),
           ('replica sessions', f.origin_only OR f.by_statement),
           ('ordinary sessions', f.replica_only),
           ('partitions whose trigger is disabled', f.partition_disabled AND f.fires <> 0),
           ('writes that name a partition', c.relkind = 'p' AND f.by_statement),
           ('writes that name a parent', f.by_statement AND EXISTS (SELECT FROM pg_inherits i WHERE i.inhrelid = c.oid)),
           ('TRUNCATE of a partition', c.relkind = 'p' AND NOT o.managed),
           ('inheritance children', c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits i WHERE i.inhparent = c.oid)),
           ('rows that a crash takes from an unlogged table', EXISTS (
              SELECT FROM pg_class u WHERE u.relkind = 'r' AND u.relpersistence = 'u' AND u.oid IN (
                SELECT c.oid UNION ALL SELECT m.tgrelid FROM family m WHERE m.top = f.top))),
           ('migrations', NOT o.managed)) AS m (what, missed) WHERE m.missed)
  FROM facts f JOIN pg_class c ON c.oid = f.top JOIN pg_namespace n ON n.oid = c.relnamespace,
       stream_ring_internal.trigger_options(f.trigger) o;
END;
COMMENT ON FUNCTION stream_ring_internal.captured_tables IS 'internal: the tables whose triggers feed a stream';

-- A capture has also ended if its table was renamed, and another that is not
-- captured has taken the name; or if its trigger went while the library was not
-- loaded to take note; or if the table has come to have rows that no trigger sees.
CREATE FUNCTION stream_ring_internal.stream_captures(stream oid)
RETURNS TABLE (
  table_name text, method text, state text, misses text[], needs_backfill boolean, cause text, since timestamptz,
  key text[], columns text[], exclude text[], headers text[],
  skip_unchanged boolean, only_changed boolean, exact_text boolean,
  backfill_state text, backfill_rows bigint, backfill_progress double precision, backfill_waiting_for text,
  backfill_pid integer, backfilled_at timestamptz,
  old_columns text[], auto_backfill boolean, backfill_role text, backfill_consumer text, backfill_error text, backfill_stuck boolean,
  needed_partitions text[], waiting_consumers text[])
LANGUAGE plpgsql STABLE ROWS 2 SET search_path = pg_catalog, pg_temp SET jit = off AS $$
#variable_conflict use_variable
BEGIN
  IF NOT EXISTS (SELECT FROM pg_depend d WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = stream
                                           AND d.classid = 'pg_trigger'::regclass)
     AND NOT EXISTS (SELECT FROM stream_ring._capture_state s WHERE s.stream = stream) THEN
    RETURN;
  END IF;

  RETURN QUERY
  WITH tables AS MATERIALIZED (
    SELECT * FROM stream_ring_internal.captured_tables(stream) t WHERE stream_ring_internal.may_see_capture(stream, t.relid)
  ), states AS MATERIALIZED (
    SELECT * FROM stream_ring._capture_state s WHERE s.stream = stream
  )
  SELECT t.table_name, CASE WHEN o.managed THEN 'capture_table' ELSE 'trigger' END,
         CASE WHEN r.unseen IS NOT NULL THEN 'ended' WHEN t.disabled THEN 'disabled' ELSE 'capturing' END,
         CASE WHEN r.unseen IS NOT NULL THEN t.misses || '{rows that pass no trigger}' ELSE t.misses END,
         d.whole OR s.partitions IS NOT NULL,
         coalesce(r.unseen, r.vanished, CASE WHEN s.needs_backfill THEN s.cause WHEN s.partitions IS NOT NULL THEN 'a partition was attached' END),
         CASE WHEN s.needs_backfill THEN s.since ELSE s.partitions_since END,
         coalesce(o.key, CASE WHEN o.managed AND pk.names && o.exclude THEN '{}' ELSE pk.names END),
         o.columns, o.exclude, o.headers, o.skip_unchanged, o.only_changed, o.exact_text,
         CASE WHEN d.owed AND s.failure IS NOT NULL THEN 'failed'
              WHEN a.active AND b.waiting_for IS NOT NULL THEN 'waiting'
              WHEN a.active THEN 'running'
              WHEN d.owed THEN 'queued'
              WHEN b.finished_at IS NOT NULL THEN 'done'
              WHEN NOT (b.by_server OR b.moot) OR b.whole_underway THEN 'interrupted' END,
         CASE WHEN a.active OR NOT d.owed THEN b.rows END, CASE WHEN a.active OR NOT d.owed THEN b.progress END,
         CASE WHEN a.active THEN b.waiting_for END, l.pid, b.finished_at,
         o.old_columns, o.backfill_role IS NOT NULL, r.role, b.consumer, CASE WHEN d.owed THEN s.failure END,
         d.owed AND (s.failure IS NOT NULL OR greatest(b.moved_at, least(CASE WHEN s.needs_backfill THEN s.since END, s.needed_since))
                                              < clock_timestamp() - stream_ring_internal.alert_patience()) IS TRUE,
         CASE WHEN NOT d.whole THEN s.partitions END, s.consumers
  FROM tables t
       CROSS JOIN stream_ring_internal.trigger_options(t.trigger) o
       CROSS JOIN LATERAL (SELECT CASE WHEN o.distributed IS NULL THEN stream_ring_internal.unseen_rows(stream, t.relid) END,
                                  CASE WHEN o.managed AND o.distributed IS NULL THEN stream_ring_internal.vanished_rows(stream, t.relid) END,
                                  CASE WHEN o.distributed IS NULL THEN o.backfill_role END
                           OFFSET 0) r (unseen, vanished, role)
       CROSS JOIN LATERAL (SELECT ARRAY(
         SELECT a.attname::text COLLATE "default"
         FROM pg_constraint p, unnest(p.conkey) WITH ORDINALITY k (attnum, place), pg_attribute a
         WHERE p.conrelid = t.relid AND p.contype = 'p' AND (a.attrelid, a.attnum) = (t.relid, k.attnum)
         ORDER BY k.place)) pk (names)
       LEFT JOIN states s ON s.relid = t.relid AND NOT s.ended
       LEFT JOIN stream_ring._backfill_state b ON (b.stream, b.relid) = (stream, t.relid)
       CROSS JOIN LATERAL (SELECT CASE WHEN b.relid IS NOT NULL AND b.finished_at IS NULL THEN (
         SELECT min(k.pid) FROM pg_locks k JOIN pg_database d ON d.oid = k.database
         WHERE k.locktype = 'object' AND d.datname = current_database() AND (k.classid, k.objid) = (stream, t.relid)) END
         OFFSET 0) l (pid)
       CROSS JOIN LATERAL (SELECT s.needs_backfill IS TRUE OR r.vanished IS NOT NULL,
         r.role IS NOT NULL AND (s.needs_backfill OR s.needed_since IS NOT NULL OR b.whole_underway) IS TRUE) d (whole, owed)
       -- Between its turns, a backfill by the server has no process.
       CROSS JOIN LATERAL (SELECT l.pid IS NOT NULL OR d.owed AND b.by_server AND b.finished_at IS NULL) a (active)
  UNION ALL
  SELECT CASE WHEN s.ended OR t.relid IS NULL THEN s.last_name ELSE s.captured_name END,
         'capture_table', 'ended', '{everything}', false,
         CASE WHEN s.ended THEN s.cause
              WHEN t.relid IS NULL THEN 'its trigger is missing'
              ELSE format('the captured table was renamed to %s', s.last_name) END,
         CASE WHEN s.ended THEN s.since END,
         NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
  FROM states s LEFT JOIN tables t ON t.relid = s.relid
  WHERE s.ended OR t.relid IS NULL OR s.captured_name <> s.last_name AND EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = (parse_ident(s.captured_name))[1]::name AND c.relname = (parse_ident(s.captured_name))[2]::name
      AND c.relkind IN ('r', 'p') AND c.oid NOT IN (SELECT other.relid FROM tables other));
END
$$;
COMMENT ON FUNCTION stream_ring_internal.stream_captures IS 'internal: rows of the view captures';

CREATE VIEW captures AS
SELECT s.relname::text COLLATE "default" AS stream, f.*
FROM pg_catalog.pg_class s, stream_ring_internal.stream_captures(s.oid) f
WHERE s.relkind = 'r' AND s.relam = (SELECT a.oid FROM pg_catalog.pg_am a WHERE a.amname = 'stream_ring');
COMMENT ON VIEW captures IS 'each captured table, what its capture would miss, and its backfill';

-- A stream has one alert of each kind, for however many tables.
CREATE FUNCTION stream_ring_internal.capture_alerts(relid oid, stream text)
RETURNS TABLE (consumer text, alert text, since timestamptz, detail text, hint text)
LANGUAGE sql STABLE ROWS 1
BEGIN ATOMIC
  SELECT NULL::text, a.alert, min(c.since), string_agg(a.detail, '  ' ORDER BY c.table_name),
         (array_agg(a.hint ORDER BY c.table_name))[1]
  FROM stream_ring_internal.stream_captures(relid) c, LATERAL (VALUES
    ('capture_disabled', c.state = 'disabled',
     format('A capture trigger of table %s, or of a partition, is disabled.', c.table_name),
     format('Run ALTER TABLE %s ENABLE TRIGGER USER, and then CALL stream_ring.backfill(%L, %L).',
            c.table_name, c.table_name, stream)),
    ('capture_ended', c.state = 'ended',
     format('Table %s is no longer captured: %s.', c.table_name, c.cause),
     CASE WHEN starts_with(c.cause, 'the shard has left') THEN 'On the coordinator, run stream_ring.backfill for the whole table.'
          ELSE format('Run stream_ring.capture_table(%1$L, %2$L) with its options or, if that was meant, stream_ring.drop_capture(%1$L, %2$L).',
                      c.table_name, stream) END),
    ('backfill_needed', c.backfill_state = 'interrupted' OR c.cause = 'a partition is half detached' OR
                        c.backfill_role IS NULL AND (c.needs_backfill OR c.waiting_consumers IS NOT NULL AND c.backfill_pid IS NULL),
     CASE WHEN c.needs_backfill THEN format('Rows of table %s have changed without events: %s.', c.table_name, c.cause)
          ELSE format('The backfill of table %s was interrupted.', c.table_name) END,
     CASE WHEN c.cause = 'a partition is half detached' THEN format('Run ALTER TABLE %s DETACH PARTITION ... FINALIZE.', c.table_name)
          ELSE format('Run CALL stream_ring.backfill(%L, %L%s).', coalesce(c.needed_partitions[1], c.table_name), stream,
                      CASE WHEN NOT c.needs_backfill
                           THEN ', consumer => ' || quote_literal(coalesce(c.waiting_consumers[1], c.backfill_consumer)) END) END),
    ('backfill_needed', c.backfill_stuck,
     format('The server''s backfill of table %s is stuck: %s.', c.table_name,
            coalesce(c.backfill_error, 'it is waiting for ' || c.backfill_waiting_for, 'it has had no turn')),
     CASE WHEN c.backfill_role NOT IN (SELECT rolname FROM pg_roles) THEN 'Repeat your call of stream_ring.capture_table, with all its options.'
          WHEN coalesce(c.backfill_error, c.backfill_waiting_for) IS NOT NULL THEN 'Mend that, and it goes on by itself.'
          ELSE 'Look in the server log for the error.  If it has none, raise max_worker_processes.' END)
  ) AS a (alert, fires, detail, hint)
  WHERE a.fires
  GROUP BY a.alert;
END;
COMMENT ON FUNCTION stream_ring_internal.capture_alerts IS 'internal: the alerts about the tables that feed a stream';

-- pg_dump's sessions may read no view, and its user may not read the tables.
CREATE FUNCTION stream_ring_internal.saved_captures(relid oid) RETURNS json
AS 'MODULE_PATHNAME', 'sr_saved_captures' LANGUAGE C STABLE STRICT;
COMMENT ON FUNCTION stream_ring_internal.saved_captures IS 'internal: the values of save_captures, as one array';

CREATE FUNCTION stream_ring_internal.save_captures(relid oid) RETURNS SETOF jsonb
LANGUAGE sql STABLE
BEGIN ATOMIC
  SELECT jsonb_array_elements(stream_ring_internal.saved_captures(relid)::jsonb);
END;
COMMENT ON FUNCTION stream_ring_internal.save_captures IS 'internal: what a stream''s triggers do not say of its captures, for pg_dump';

CREATE FUNCTION stream_ring_internal.restore_capture(relid oid, item jsonb) RETURNS void
AS 'MODULE_PATHNAME', 'sr_restore_capture' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.restore_capture IS 'internal: applies a value of save_captures';
