
-- The step from 1.1.0 to 1.2.0.  These go, or change their arguments or columns.

CALL stream_ring_update.retire('stream_ring_1_1', '{stream_ring_internal.moving_settings}');
CALL stream_ring_update.retire('stream_ring_1_1', '{
  stream_ring.claim, stream_ring.claim_text, stream_ring.claim_bytea, stream_ring.redrive, stream_ring.partition_of,
  stream_ring.partitions, stream_ring.held_keys, stream_ring_internal.held_keys,
  stream_ring_internal.consumer_status, stream_ring_internal.partition_status, stream_ring_internal.restore_definition,
  stream_ring._consumer, stream_ring._partition, stream_ring._gap, stream_ring._held}');
CALL stream_ring_update.retire('stream_ring_1_1', '{stream_ring.create_consumer}');
