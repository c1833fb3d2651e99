-- Capturing a table's changes.  Rights are checked at CREATE TRIGGER.

CREATE FUNCTION capture() RETURNS trigger
AS 'MODULE_PATHNAME', 'sr_capture' LANGUAGE C;
COMMENT ON FUNCTION capture IS
  'AFTER trigger that publishes each changed row as JSON: capture(stream [, ''key=a,b''] [, ''columns=a,b''] [, ''exclude=a,b''] ...)';

