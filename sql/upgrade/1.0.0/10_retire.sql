
-- Only the views of 1.0.0 and three of its functions stay.  The access method of
-- streams, users' capture triggers and users' indexes hold those functions' OIDs.

-- This table stores nothing.  Leaving the extension takes it off pg_dump's list.
ALTER EXTENSION stream_ring DROP TABLE _saved_state;
DROP TABLE _saved_state;
DROP ACCESS METHOD stream_ring_saved_state;

CREATE SCHEMA stream_ring_internal;
ALTER FUNCTION _stream_handler SET SCHEMA stream_ring_internal;
ALTER FUNCTION stream_ring_internal._stream_handler RENAME TO stream_handler;

-- The new schema is for the same roles as the one that had its functions.
INSERT INTO stream_ring_update.changed_rights (
  kind, identity, owner, granted, grantor, grantee, privilege_type, is_grantable, ordinality)
SELECT kind, 'stream_ring_internal', owner, granted, grantor, grantee, privilege_type, is_grantable, ordinality
FROM stream_ring_update.changed_rights WHERE (kind, name, privilege_type) = ('SCHEMA', 'stream_ring', 'USAGE');

DO $$
DECLARE
  names CONSTANT text[] := ARRAY(
    SELECT split_part(o.identity, '(', 1)
    FROM stream_ring_update.members m, pg_identify_object(m.classid, m.objid, 0) o
    WHERE o.schema = 'stream_ring'
    EXCEPT SELECT 'stream_ring.' || viewname FROM pg_views WHERE schemaname = 'stream_ring'
    EXCEPT VALUES ('stream_ring.capture'), ('stream_ring.partition_of'));
BEGIN
  CALL stream_ring_update.retire('stream_ring_1_0', names);
END
$$;
