
-- Consumers, as a dump of 1.1.0 would bring them.  One that was dropped since the
-- restart has left its rows behind.  The events are here, so the partitions are
-- converted at once.

CREATE FUNCTION stream_ring_update.convert_consumer(relid oid, consumer text) RETURNS void
AS 'MODULE_PATHNAME', 'sr_convert_consumer' LANGUAGE C STRICT;

DO $$
DECLARE
  c record;
BEGIN
  FOR c IN
    SELECT s.relid, s.stream, d.consumer, to_jsonb(d) || jsonb_build_object('kind', 'consumer', 'position', to_jsonb(o)) AS item
    FROM (SELECT * FROM stream_ring_update.streams WHERE relid IN (SELECT stream FROM stream_ring_1_1._consumer) OFFSET 0) s
         CROSS JOIN stream_ring_internal.saved_definitions(s.relid) d
         JOIN stream_ring_1_1._consumer o ON (o.stream, o.consumer) = (s.relid, d.consumer)
  LOOP
    PERFORM stream_ring_internal.restore(c.stream, jsonb_build_object('format', 2, 'consumer', item)::text)
    FROM (SELECT c.item
          UNION ALL
          SELECT to_jsonb(r) || '{"kind": "partition"}' FROM stream_ring_1_1._partition r WHERE (r.stream, r.consumer) = (c.relid, c.consumer)
          UNION ALL
          SELECT to_jsonb(r) || '{"kind": "gap"}' FROM stream_ring_1_1._gap r WHERE (r.stream, r.consumer) = (c.relid, c.consumer)
          UNION ALL
          SELECT to_jsonb(r) || '{"kind": "held"}' FROM stream_ring_1_1._held r WHERE (r.stream, r.consumer) = (c.relid, c.consumer)) i (item);
  END LOOP;
END
$$;

-- These include the consumers that an earlier step has brought.
SELECT count(stream_ring_update.convert_consumer(polrelid, polname::text))
FROM pg_policy WHERE polrelid IN (SELECT relid FROM stream_ring_update.streams);
