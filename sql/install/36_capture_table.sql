-- Following a table: capture_table, backfill, and what is remembered of both.

-- Rows for each trigger that capture_table has made, which _capture_state adds up,
-- and a row for each of a stream's latest hundred that ended without
-- drop_capture.  A trigger has one, or one for each transaction that wrote at once.
CREATE TABLE _capture (
  stream oid NOT NULL,
  relid oid,                         -- NULL once the table is dropped
  captured_name text NOT NULL,       -- the table's name at the last capture_table
  last_name text NOT NULL,
  ended boolean NOT NULL DEFAULT false,
  lapses bigint NOT NULL DEFAULT 0,  -- how often rows have changed without events
  cause text,                        -- of the end, or else of the latest lapse
  since timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
  failure text                       -- of the server's last try at a backfill
) USING heap;
COMMENT ON TABLE _capture IS 'internal: what has befallen each captured table; see the view captures';
CREATE INDEX _capture_index ON _capture (stream, relid);

-- A row for the latest backfill of each captured table.
CREATE TABLE _backfill (
  stream oid NOT NULL,
  relid oid NOT NULL,
  condition text,
  partition oid NOT NULL DEFAULT 0,
  position bytea,
  rows bigint NOT NULL DEFAULT 0,
  scanned bigint NOT NULL DEFAULT 0,
  estimated_rows bigint NOT NULL,
  waiting_for text,
  finished_at timestamptz,
  lapses_seen bigint NOT NULL,       -- _capture.lapses when it began
  lapses_cured bigint NOT NULL,      -- the same for the last that ended and was whole; -1 if one is owed
  consumer text,
  consumer_id oid NOT NULL DEFAULT 0,
  for_partition oid NOT NULL DEFAULT 0,  -- whose condition it has
  by_server boolean NOT NULL DEFAULT false,
  moved_at timestamptz DEFAULT pg_catalog.clock_timestamp()
) USING heap;
COMMENT ON TABLE _backfill IS 'internal: where each backfill is; see the view captures';
CREATE INDEX _backfill_index ON _backfill (stream, relid);

-- A row for each attached partition, and each consumer, that waits for a backfill.
CREATE TABLE _backfill_need (
  stream oid NOT NULL,
  relid oid NOT NULL,
  partition oid NOT NULL,            -- 0: every row
  consumer text,                     -- NULL: every reader
  since timestamptz NOT NULL DEFAULT pg_catalog.clock_timestamp(),
  taken boolean NOT NULL DEFAULT false  -- by the latest backfill
) USING heap;
COMMENT ON TABLE _backfill_need IS 'internal: the partitions and consumers that wait for a backfill; see the view captures';
CREATE INDEX _backfill_need_index ON _backfill_need (stream, relid);
ALTER TABLE _backfill_need REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _backfill_need
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _backfill_need ENABLE REPLICA TRIGGER skip_replicated;

-- A row for each unlogged table or partition that capture_table covers.  Whatever
-- empties those tables without a command empties this one too.
CREATE UNLOGGED TABLE _intact (stream oid, relid oid, PRIMARY KEY (stream, relid)) USING heap;
COMMENT ON TABLE _intact IS 'internal: the captured unlogged tables that no crash has emptied; see the view captures';

ALTER TABLE _capture REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _capture
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _capture ENABLE REPLICA TRIGGER skip_replicated;
ALTER TABLE _backfill REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _backfill
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _backfill ENABLE REPLICA TRIGGER skip_replicated;

CREATE FUNCTION capture_table("table" regclass, stream text,
  columns text[] DEFAULT NULL, exclude text[] DEFAULT NULL, key text[] DEFAULT NULL, headers text[] DEFAULT NULL,
  skip_unchanged boolean DEFAULT NULL, only_changed boolean DEFAULT NULL, exact_text boolean DEFAULT NULL,
  old_columns text[] DEFAULT NULL, auto_backfill boolean DEFAULT NULL)
RETURNS void AS 'MODULE_PATHNAME', 'sr_capture_table' LANGUAGE C;
COMMENT ON FUNCTION capture_table IS 'publish every change to a table, and announce its migrations; safe to repeat';

-- The text form also takes the name of a table that has been dropped.
CREATE FUNCTION drop_capture("table" text, stream text)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_drop_capture' LANGUAGE C;
COMMENT ON FUNCTION drop_capture(text, text) IS 'undo capture_table; returns whether the table was captured';
CREATE FUNCTION drop_capture("table" regclass, stream text)
RETURNS boolean AS 'MODULE_PATHNAME', 'sr_drop_capture' LANGUAGE C;
COMMENT ON FUNCTION drop_capture(regclass, text) IS 'undo capture_table; returns whether the table was captured';

CREATE PROCEDURE backfill("table" regclass, stream text, condition text DEFAULT NULL, restart boolean DEFAULT NULL,
  consumer text DEFAULT NULL)
AS 'MODULE_PATHNAME', 'sr_backfill' LANGUAGE C;
COMMENT ON PROCEDURE backfill IS 'publish a captured table''s existing rows, at the pace of the stream''s consumers';

CREATE FUNCTION request_backfill(stream text, consumer text, "table" regclass DEFAULT NULL)
RETURNS integer AS 'MODULE_PATHNAME', 'sr_request_backfill' LANGUAGE C;
COMMENT ON FUNCTION request_backfill IS 'ask the server to backfill tables for one consumer; returns how many';

CREATE FUNCTION stream_ring_internal.forget_captures(dropped oid) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET session_replication_role = origin AS $$
  DELETE FROM stream_ring._capture WHERE stream = dropped;
  DELETE FROM stream_ring._backfill WHERE stream = dropped;
  DELETE FROM stream_ring._backfill_need WHERE stream = dropped;
  DELETE FROM stream_ring._intact WHERE stream = dropped;
$$;
COMMENT ON FUNCTION stream_ring_internal.forget_captures IS 'internal: removes what is remembered of a dropped stream''s tables';
REVOKE ALL ON FUNCTION stream_ring_internal.forget_captures FROM PUBLIC;
