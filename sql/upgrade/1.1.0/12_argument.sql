
-- For create_consumer's tables.

CREATE CAST (pg_catalog._regclass AS stream_ring.argument) WITH INOUT AS IMPLICIT;
COMMENT ON CAST (pg_catalog._regclass AS stream_ring.argument) IS 'passes the value as its text';
