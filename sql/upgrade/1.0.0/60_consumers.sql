
-- Consumers, one at a time, as a dump of 1.0.0 would bring them.

SELECT count(stream_ring_internal.restore(o.stream, jsonb_build_object('format', 1, 'consumers', o.rows)::text))
FROM (SELECT s.stream, jsonb_agg(to_jsonb(r) || jsonb_build_object('owner', pg_get_userbyid(r.owner))) AS rows
      FROM stream_ring_1_0._consumer r JOIN stream_ring_update.streams s ON s.relid = r.stream
      GROUP BY s.stream, r.consumer) o;
