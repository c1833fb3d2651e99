
-- Streams gain their new columns.  Their files stay as they are.

CREATE FUNCTION stream_ring_update.add_missing_columns(relid oid) RETURNS void
AS 'MODULE_PATHNAME', 'sr_add_missing_columns' LANGUAGE C STRICT;

SELECT stream_ring_update.add_missing_columns(relid) FROM stream_ring_update.streams;

-- 1.0.0 left relminmxid unset, which mxid_age shows as the greatest possible age.
-- A stream holds no multixacts, so the value of a table just created is right.
UPDATE pg_class
SET relminmxid = (SELECT relminmxid FROM pg_class WHERE oid = 'stream_ring_update.to_lock'::regclass)
WHERE oid IN (SELECT relid FROM stream_ring_update.streams) AND relminmxid = '0';

-- A subscription that was made without a first copy left its streams looking current.
CREATE FUNCTION stream_ring_update.note_subscribed(relid oid) RETURNS void
AS 'MODULE_PATHNAME', 'sr_note_subscribed' LANGUAGE C STRICT;

SELECT stream_ring_update.note_subscribed(relid) FROM stream_ring_update.streams
WHERE relid IN (SELECT srrelid FROM pg_subscription_rel);
