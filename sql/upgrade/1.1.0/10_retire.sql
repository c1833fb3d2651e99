
-- The step from 1.1.0 to 1.2.0.  These go, or change their arguments or columns.

CALL stream_ring_update.retire('stream_ring_1_1', '{stream_ring_internal.moving_settings}');
