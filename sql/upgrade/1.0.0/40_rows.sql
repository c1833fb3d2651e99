
-- Stages, soaks and logged alerts.  The old rows have the old composite types,
-- so they go by the names of their fields.  A stream that was dropped since the
-- restart has left its rows behind.

INSERT INTO _budget
SELECT n.* FROM stream_ring_1_0._budget o, jsonb_populate_record(NULL::_budget, to_jsonb(o)) n
WHERE o.stream IN (SELECT relid FROM stream_ring_update.streams);

INSERT INTO _logged_alert (stream, consumer, alert, since)
SELECT stream, consumer, alert, since FROM stream_ring_1_0._logged_alert
WHERE stream IN (SELECT relid FROM stream_ring_update.streams);
