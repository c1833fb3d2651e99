
-- Nothing outside these schemas needs what is in them any more.

DO $$
DECLARE
  schema name;
BEGIN
  FOR schema IN TABLE stream_ring_update.retired_schemas LOOP
    EXECUTE format('DROP SCHEMA %I CASCADE', schema);
  END LOOP;
END
$$;

DROP SCHEMA stream_ring_update CASCADE;
