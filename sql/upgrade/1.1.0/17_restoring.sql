
CREATE TABLE _restore (stream oid NOT NULL) USING heap;
CREATE INDEX _restore_index ON _restore (stream);
ALTER TABLE _restore REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _restore
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _restore ENABLE REPLICA TRIGGER skip_replicated;

CREATE MATERIALIZED VIEW _end_of_dump USING heap AS SELECT WHERE false;
SELECT pg_catalog.pg_extension_config_dump('_end_of_dump', '');
