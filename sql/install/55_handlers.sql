-- Handlers: functions that the server calls with a consumer's events.

CREATE TYPE event AS (
  seq bigint, published_at timestamptz, key text, payload json, missed bigint,
  headers jsonb, txn bigint, last_in_txn boolean);
COMMENT ON TYPE event IS 'an event as read returns it; a handler takes an array of these';
