SELECT coalesce(d.last_seq, 0), d.events, round(100 * d.fill_ratio) || '%', d.backlog_events,
       a.lag_events, round(extract(epoch FROM a.delivery_age), 1) || 's',
       g.gaps, g.events
FROM stream_ring.depth d
JOIN stream_ring.delivery_age a USING (stream),
LATERAL (SELECT count(*) AS gaps, coalesce(sum(e.events), 0) AS events
         FROM stream_ring.eviction_gaps e
         WHERE (e.stream, e.consumer) = (a.stream, a.consumer)) g
WHERE (a.stream, a.consumer) = ('accounts', 'slow');
