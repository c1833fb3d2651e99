-- Consumers, one at a time, as a dump of 1.0.0 would bring them.

SELECT count(stream_ring_internal.restore_consumers_1(o.stream, o.rows))
FROM (SELECT stream, jsonb_agg(to_jsonb(r) || jsonb_build_object('owner', pg_get_userbyid(r.owner))) AS rows
      FROM stream_ring_1_0._consumer r
      WHERE stream IN (SELECT relid FROM _stream)
      GROUP BY stream, consumer) o;

