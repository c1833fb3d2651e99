
-- The step from 1.0.0 to 1.1.0.  Every stream gains columns.

INSERT INTO stream_ring_update.to_lock SELECT relid FROM stream_ring_update.streams;
