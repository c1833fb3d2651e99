
CALL stream_ring_update.retire('stream_ring_1_1', '{stream_ring_internal.stream_depth}');
