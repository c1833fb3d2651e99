-- The last numbers of dropped streams, so that a new stream of the same name
-- carries on above them.  A row with an empty name stands for every name.

CREATE TABLE _dropped_stream (
  stream text COLLATE "C" NOT NULL,
  last_seq bigint NOT NULL CHECK (last_seq BETWEEN 1 AND 1::bigint << 55)
) USING heap;
COMMENT ON TABLE _dropped_stream IS 'internal: the last numbers of dropped streams';
CREATE INDEX _dropped_stream_index ON _dropped_stream (stream, last_seq);
ALTER TABLE _dropped_stream REPLICA IDENTITY FULL;
CREATE TRIGGER skip_replicated BEFORE INSERT OR UPDATE OR DELETE ON _dropped_stream
  FOR EACH ROW EXECUTE FUNCTION stream_ring_internal.skip_row();
ALTER TABLE _dropped_stream ENABLE REPLICA TRIGGER skip_replicated;

CREATE FUNCTION stream_ring_internal.last_seq_of_dropped(name text) RETURNS bigint
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT greatest((SELECT max(last_seq) FROM stream_ring._dropped_stream WHERE stream = name COLLATE "C"),
                  (SELECT max(last_seq) FROM stream_ring._dropped_stream WHERE stream = ''))
$$;
COMMENT ON FUNCTION stream_ring_internal.last_seq_of_dropped IS 'internal: the number above which a stream of that name starts';
REVOKE ALL ON FUNCTION stream_ring_internal.last_seq_of_dropped FROM PUBLIC;

-- One drop never waits for another's rows.  Past the bound,
-- the half with the lowest numbers becomes one row for every name.
CREATE FUNCTION stream_ring_internal.remember_dropped(name text, seq bigint) RETURNS bigint
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  max_rows CONSTANT integer := 100000;
BEGIN
  DELETE FROM stream_ring._dropped_stream
  WHERE ctid = ANY (ARRAY(SELECT ctid FROM stream_ring._dropped_stream
                          WHERE stream = name COLLATE "C" AND last_seq <= seq FOR UPDATE SKIP LOCKED));
  -- Only a forged restore gets this far, and the name's next stream needs numbers too.
  INSERT INTO stream_ring._dropped_stream VALUES (name, least(seq, 1::bigint << 52));

  IF pg_relation_size('stream_ring._dropped_stream') > 40 * max_rows THEN
    IF (SELECT count(*) FROM stream_ring._dropped_stream) > max_rows THEN
      WITH folded AS (
        DELETE FROM stream_ring._dropped_stream
        WHERE ctid = ANY (ARRAY(SELECT ctid FROM stream_ring._dropped_stream
                                ORDER BY last_seq LIMIT max_rows / 2 FOR UPDATE SKIP LOCKED))
        RETURNING last_seq)
      INSERT INTO stream_ring._dropped_stream SELECT '', max(last_seq) FROM folded HAVING count(*) > 0;
    END IF;
  END IF;
  RETURN seq;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.remember_dropped IS 'internal: records the last number of a dropped stream';
REVOKE ALL ON FUNCTION stream_ring_internal.remember_dropped FROM PUBLIC;
