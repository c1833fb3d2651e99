
-- Streams gain their new columns.  Their files stay as they are.

CREATE FUNCTION stream_ring_1_0.add_missing_columns(relid oid) RETURNS void
AS 'MODULE_PATHNAME', 'sr_add_missing_columns' LANGUAGE C STRICT;

SELECT stream_ring_1_0.add_missing_columns(relid) FROM _stream;

-- 1.0.0 left relminmxid unset, which mxid_age shows as the greatest possible age.
-- A stream holds no multixacts, so the value of a table just created is right.
UPDATE pg_class
SET relminmxid = (SELECT relminmxid FROM pg_class WHERE oid = 'stream_ring._budget'::regclass)
WHERE oid IN (SELECT relid FROM _stream) AND relminmxid = '0';

-- A subscription that was made without a first copy left its streams looking current.
CREATE FUNCTION stream_ring_1_0.note_subscribed(relid oid) RETURNS void
AS 'MODULE_PATHNAME', 'sr_note_subscribed' LANGUAGE C STRICT;

SELECT stream_ring_1_0.note_subscribed(relid) FROM _stream WHERE relid IN (SELECT srrelid FROM pg_subscription_rel);
