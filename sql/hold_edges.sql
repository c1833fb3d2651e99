-- The hold, where two features meet.
\set VERBOSITY terse
SET search_path = public, stream_ring;
\pset tuples_only on
\pset format unaligned

-- An event that the hold has no room for stays in the stream, and keeps no other key waiting.
SELECT create_stream('he_room'), create_consumer('he_room', 'w', partitions => 1, hold_bytes => 65536);
SELECT publish_batch('he_room', '[1, 2]', keys => '{down,big}');
SELECT nack('he_room', 'w', lease, 3600) FROM claim('he_room', 'w', 1);
SELECT nack('he_room', 'w', lease, 3600) FROM claim('he_room', 'w', 1);
SELECT publish('he_room', to_json(repeat('x', 100000)), 'big');
SELECT publish('he_room', '4', 'other');
SELECT seq AS four, ack_lease('he_room', 'w', lease) FROM claim('he_room', 'w');
SELECT count(*) AS waiting FROM claim('he_room', 'w');
SELECT retry_now('he_room', 'w', 'big');
SELECT seq, ack_lease('he_room', 'w', lease) FROM claim('he_room', 'w');
SELECT string_agg(seq::text, ',') AS three FROM claim('he_room', 'w');

-- After a seek back, an event may have two letters, or be on its way already.  It is held once.
SELECT create_stream('he_twice'), create_stream('he_dead');
SELECT create_consumer('he_twice', 'w', partitions => 1, max_attempts => 1, dead_letter => 'he_dead');
SELECT publish_batch('he_twice', '[1, 2]', keys => '{a,b}');
SELECT nack('he_twice', 'w', lease) FROM claim('he_twice', 'w', 1);
SELECT nack('he_twice', 'w', lease) FROM claim('he_twice', 'w', 1);
SELECT seek('he_twice', 'w', 0);
SELECT nack('he_twice', 'w', lease) FROM claim('he_twice', 'w', 1);
SELECT count(*) AS three_letters FROM streams.he_dead;
SELECT alter_consumer('he_twice', 'w', max_attempts => 5);
SELECT redrive('he_twice', 'w');
SELECT seq, nack('he_twice', 'w', lease, 0) FROM claim('he_twice', 'w', 1);
SELECT seq, nack('he_twice', 'w', lease, 0) FROM claim('he_twice', 'w', 1);
SELECT seq, attempt, ack_lease('he_twice', 'w', lease) FROM claim('he_twice', 'w', 1);
SELECT seq, attempt, ack_lease('he_twice', 'w', lease) FROM claim('he_twice', 'w', 1);
SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'he_twice';

-- A held event that is counted lost can no longer be acknowledged by a late worker.
SELECT create_stream('he_late'), create_consumer('he_late', 'w', partitions => 1, on_gap => 'skip');
SELECT publish('he_late', '1', 'k');
SELECT nack('he_late', 'w', lease, 0) FROM claim('he_late', 'w');
SELECT lease FROM claim('he_late', 'w', 1, 0.001) \gset
SELECT pg_sleep(0.01), trim_stream('he_late', 1);
SELECT count(*) AS taken_over FROM claim('he_late', 'w');
\set VERBOSITY sqlstate
SELECT ack_lease('he_late', 'w', :lease);
\set VERBOSITY terse
SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'he_late';

-- A reader's own dead-letter stream does not keep the owner from erasing.
CREATE ROLE regress_he_owner;
CREATE ROLE regress_he_reader;
SELECT create_stream('he_source'), create_stream('he_theirs');
ALTER TABLE streams.he_source OWNER TO regress_he_owner;
ALTER TABLE streams.he_theirs OWNER TO regress_he_reader;
GRANT SELECT ON streams.he_source TO regress_he_reader;
SELECT publish('he_source', '"secret"', 'k');
SET ROLE regress_he_reader;
SELECT create_consumer('he_source', 'w', partitions => 1, dead_letter => 'he_theirs');
SET ROLE regress_he_owner;
SELECT erase('he_source', 'k');

-- A handler that went with its session would take the consumer along.
SET ROLE regress_he_reader;
CREATE FUNCTION pg_temp.fleeting(event[]) RETURNS integer RETURN 0;
SELECT create_consumer('he_source', 'fleeting', handler => 'pg_temp.fleeting', paused => true);
RESET ROLE;
DISCARD TEMP;

-- A dead-letter stream that goes with its owner takes no other role's consumer along.
SELECT create_consumer('he_source', 'kept', partitions => 1, dead_letter => 'he_theirs');
DROP OWNED BY regress_he_reader;
DROP OWNED BY regress_he_reader CASCADE;
SELECT consumer, dead_letter FROM consumers WHERE stream = 'he_source';

SELECT count(drop_stream(name)) FROM unnest('{he_room,he_twice,he_dead,he_late,he_source}'::text[]) name;
DROP ROLE regress_he_owner, regress_he_reader;
