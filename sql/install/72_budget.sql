-- What a team records about a stream: its own stages, and its latest soak.

CREATE TYPE _stage AS (
  stage text, bound bigint, unit text, when_full text, grows_with_rate boolean);
COMMENT ON TYPE _stage IS 'internal: the arguments of declare_stage';

CREATE TYPE _soak_result AS (
  settings text, passed boolean, drain_per_second double precision, detail text, finished_at timestamptz);
COMMENT ON TYPE _soak_result IS 'internal: what the audit keeps of a soak';

CREATE TABLE _budget (
  stream oid PRIMARY KEY,
  stages _stage[] NOT NULL DEFAULT '{}',
  soak _soak_result CHECK ((soak).drain_per_second BETWEEN 0.001 AND 1e9)
) USING heap;
COMMENT ON TABLE _budget IS 'internal: each stream''s declared stages and latest soak; see the view audit';
-- This bars REPACK (CONCURRENTLY), which would hide the rows from a running dump.
ALTER TABLE _budget REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _budget
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _budget ENABLE REPLICA TRIGGER skip_replicated;

-- _budget is private and keyed by OID.  The only way in, for the functions here
-- and for a restore alike, is to insert into _budget_entry, which stays empty:
-- one trigger checks the caller's rights as the caller, and the next files the
-- entry as the extension's owner.  A null stage means the soak, and a null
-- entry removes a stage.
CREATE TABLE _budget_entry (stream text, stage text, entry jsonb) USING heap;
COMMENT ON TABLE _budget_entry IS 'internal: the way into _budget; always empty';
ALTER TABLE _budget_entry REPLICA IDENTITY FULL;

CREATE FUNCTION stream_ring_internal.check_budget_entry() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.find_stream(NEW.stream, as_owner => true);
  RETURN NEW;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.check_budget_entry IS 'internal: lets only a stream''s owner change its budget';

CREATE FUNCTION stream_ring_internal.check_stage(stage text, bound bigint, unit text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.check_range('bound', coalesce(bound, 1), 1, 1e18);
  IF (octet_length(stage) BETWEEN 1 AND 63) IS NOT TRUE THEN
    RAISE invalid_parameter_value USING MESSAGE = 'stage must be a name of 1 to 63 bytes';
  ELSIF (unit IN ('events', 'bytes', 'seconds')) IS NOT TRUE THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('invalid unit %L', unit),
      HINT = 'The units are events, bytes and seconds.';
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.check_stage IS 'internal: refuses a stage that makes no sense';

CREATE FUNCTION stream_ring_internal.file_budget_entry() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  max_stages CONSTANT integer := 100;
  max_entry_bytes CONSTANT integer := 2000;
  relid CONSTANT oid := stream_ring_internal.find_stream(NEW.stream, as_owner => false);
  total integer;
BEGIN
  IF octet_length(concat(NEW.stage, NEW.entry->>'when_full', NEW.entry->>'settings', NEW.entry->>'detail')) > max_entry_bytes THEN
    RAISE program_limit_exceeded USING
      MESSAGE = format('an audit entry of stream "%s" is longer than %s bytes', NEW.stream, max_entry_bytes);
  ELSIF NEW.stage IS NOT NULL AND NEW.entry IS NOT NULL THEN
    PERFORM stream_ring_internal.check_stage(NEW.stage, (NEW.entry->>'bound')::bigint, NEW.entry->>'unit');
  END IF;

  INSERT INTO stream_ring._budget (stream) VALUES (relid) ON CONFLICT DO NOTHING;
  IF NEW.stage IS NULL THEN
    UPDATE stream_ring._budget
    SET soak = (SELECT ROW(e.*)::stream_ring._soak_result FROM jsonb_to_record(NEW.entry) AS e (
                  settings text, passed boolean, drain_per_second double precision, detail text, finished_at timestamptz)
                WHERE NEW.entry IS NOT NULL)
    WHERE stream = relid;
    RETURN NULL;
  END IF;

  UPDATE stream_ring._budget
  SET stages = ARRAY(SELECT g FROM unnest(stages) g WHERE g.stage <> NEW.stage
                     UNION ALL
                     SELECT ROW(NEW.stage, e.*)::stream_ring._stage
                     FROM jsonb_to_record(NEW.entry) AS e (bound bigint, unit text, when_full text, grows_with_rate boolean)
                     WHERE NEW.entry IS NOT NULL)
  WHERE stream = relid
  RETURNING cardinality(stages) INTO total;
  IF total > max_stages THEN
    RAISE program_limit_exceeded USING
      MESSAGE = format('stream "%s" cannot have more than %s stages', NEW.stream, max_stages),
      HINT = 'Remove one with stream_ring.drop_stage.';
  END IF;
  RETURN NULL;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.file_budget_entry IS 'internal: applies a row of _budget_entry to _budget';
REVOKE ALL ON FUNCTION stream_ring_internal.file_budget_entry FROM PUBLIC;

-- Triggers fire in the order of their names.
CREATE TRIGGER check_entry BEFORE INSERT ON _budget_entry
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.check_budget_entry();
CREATE TRIGGER file_entry BEFORE INSERT ON _budget_entry
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.file_budget_entry();
-- A restore may set session_replication_role.  No row is ever stored, so none is replicated.
ALTER TABLE _budget_entry ENABLE ALWAYS TRIGGER check_entry, ENABLE ALWAYS TRIGGER file_entry;

-- pg_dump may use neither views nor row security, so this runs as the
-- extension's owner and asks which role the connection acts as.
CREATE FUNCTION stream_ring_internal.save_budget(relid oid) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT jsonb_agg(e ORDER BY e.stage)
  FROM stream_ring._budget b,
       LATERAL (SELECT g.stage, jsonb_build_object('bound', g.bound, 'unit', g.unit, 'when_full', g.when_full,
                                                   'grows_with_rate', g.grows_with_rate)
                FROM unnest(b.stages) g
                UNION ALL
                SELECT NULL, jsonb_build_object('settings', k.settings, 'passed', k.passed, 'drain_per_second', k.drain_per_second,
                                                'detail', k.detail, 'finished_at', k.finished_at)
                FROM unnest(ARRAY[b.soak]) k WHERE k.passed IS NOT NULL) e (stage, entry)
  WHERE b.stream = relid
    AND has_table_privilege(coalesce(nullif(current_setting('role'), 'none'), session_user), relid, 'SELECT')
$$;
COMMENT ON FUNCTION stream_ring_internal.save_budget IS 'internal: a stream''s stages and soak, for pg_dump';

CREATE FUNCTION declare_stage(
  stream text,
  stage text,
  bound bytes_arg DEFAULT NULL,
  unit text DEFAULT 'events',
  when_full text DEFAULT NULL,
  grows_with_rate boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.find_stream(stream, as_owner => true),
          stream_ring_internal.check_stage(stage, bound::bigint, unit);
  IF EXISTS (SELECT FROM stream_ring.audit a
             WHERE a.stream = declare_stage.stream AND a.point = stage AND a.kind <> 'stage') THEN
    RAISE reserved_name USING MESSAGE = format('"%s" is already a point in the audit of stream "%s"', stage, stream);
  END IF;

  INSERT INTO stream_ring._budget_entry
  VALUES (stream, stage, jsonb_build_object('bound', bound::bigint, 'unit', unit, 'when_full', nullif(when_full, ''),
                                            'grows_with_rate', grows_with_rate));
END
$$;
COMMENT ON FUNCTION declare_stage IS 'add a stage of your own pipeline to a stream''s audit, or replace it';

CREATE FUNCTION drop_stage(stream text, stage text, if_exists boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM stream_ring_internal.find_stream(stream, as_owner => true);
  IF EXISTS (SELECT FROM stream_ring.audit a
             WHERE a.stream = drop_stage.stream AND a.point = stage AND a.kind = 'stage') THEN
    INSERT INTO stream_ring._budget_entry VALUES (stream, stage, NULL);
  ELSIF if_exists IS NOT TRUE THEN
    RAISE undefined_object USING MESSAGE = format('stream "%s" has no stage "%s"', stream, stage);
  END IF;
END
$$;
COMMENT ON FUNCTION drop_stage IS 'remove a stage from a stream''s audit';
