
-- Nothing outside this schema needs what is in it any more.

DROP SCHEMA stream_ring_1_0 CASCADE;
