
-- Consumers.

INSERT INTO _consumer SELECT * FROM stream_ring_1_0._consumer;
