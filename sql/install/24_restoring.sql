-- Whether a dump is being restored into a stream; see src/catalog/restoring.c.

-- A stream has at most one row for each stage and each job of a restore.
CREATE TABLE _restore (stream oid NOT NULL, stage integer NOT NULL) USING heap;
COMMENT ON TABLE _restore IS 'internal: the streams whose restore has not ended; see the view alerts';
CREATE INDEX _restore_index ON _restore (stream);
ALTER TABLE _restore REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _restore
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _restore ENABLE REPLICA TRIGGER skip_replicated;

CREATE MATERIALIZED VIEW _end_of_dump USING heap AS SELECT WHERE false;
COMMENT ON MATERIALIZED VIEW _end_of_dump IS 'internal: a dump refreshes this last, which ends its restore';
SELECT pg_catalog.pg_extension_config_dump('_end_of_dump', '');

CREATE FUNCTION stream_ring_internal.marks_end(state text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN state::jsonb->'format' NOT IN ('1', '2');
COMMENT ON FUNCTION stream_ring_internal.marks_end IS 'internal: whether a row of saved state is of a release that has _end_of_dump';

CREATE FUNCTION stream_ring_internal.has_unfinished_restore(relid oid) RETURNS boolean
AS 'MODULE_PATHNAME', 'sr_has_unfinished_restore' LANGUAGE C STRICT;
COMMENT ON FUNCTION stream_ring_internal.has_unfinished_restore IS 'internal: whether a restore has brought data and has not ended';

CREATE FUNCTION finish_restore(stream text)
RETURNS void AS 'MODULE_PATHNAME', 'sr_finish_restore' LANGUAGE C;
COMMENT ON FUNCTION finish_restore IS 'declare a stream''s restore complete, so that its handlers run';
