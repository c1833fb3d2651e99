-- Consumers do what their settings say, and errors say what to do.
SET search_path = public, stream_ring;
\pset tuples_only on
\pset format unaligned

-- An event that release 1.0.0 parked fills no hold, and moves there at the next claim.
SELECT create_stream('cc_old'), create_consumer('cc_old', 'w', partitions => 1);
SELECT publish_batch('cc_old', '[1, 2, 3]', keys => '{bad,good,bad}');
SELECT stream_ring_internal.restore_consumers_1('streams.cc_old'::regclass, jsonb_build_array(
  jsonb_build_object('consumer', 'w', 'part', -1, 'acked_seq', 0, 'partitions', 1, 'max_attempts', 1, 'owner', current_user),
  '{"consumer": "w", "part": 0, "acked_seq": 0, "done_events": 0, "lease": 0, "lease_last_seq": 1, "retry_through": 1,
    "lease_events": 1, "attempts": 1, "last_error": "no route"}'::jsonb));
SELECT seq, ack_lease('cc_old', 'w', lease) FROM claim('cc_old', 'w');
SELECT alert FROM alerts WHERE stream = 'cc_old';
SELECT key, events, seq, parked, last_error FROM held_keys WHERE stream = 'cc_old';
SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'cc_old';

-- So does one that did not fit, once it does.  Until then other keys go on, and nobody is woken for it.
SELECT create_stream('cc_big'), create_consumer('cc_big', 'w', partitions => 1, max_attempts => 1, hold_bytes => '64kB');
SELECT publish('cc_big', to_json(repeat('x', 100000)), 7), publish('cc_big', '2', 8);
SELECT nack('cc_big', 'w', lease) FROM claim('cc_big', 'w', 1);
SELECT alert FROM alerts WHERE stream = 'cc_big' ORDER BY 1;
SELECT seq, ack_lease('cc_big', 'w', lease) FROM claim('cc_big', 'w');
SELECT wait_for('cc_big', 'w', 0);
SELECT alter_consumer('cc_big', 'w', hold_bytes => '1MB');
SELECT wait_for('cc_big', 'w', 0), (SELECT count(*) FROM claim('cc_big', 'w'));
SELECT held_events FROM consumers WHERE stream = 'cc_big';

-- A key may be a number here too.
SELECT retry_now('cc_big', 'w', 7), retry_now('cc_big', 'w', 8), retry_now('cc_big', 'w', NULL);
SELECT retry_now('cc_big', 'w', true);

-- A long backoff raises the cap, and the hold is shown as it was set.
SELECT create_stream('cc'), create_consumer('cc', 'slow', partitions => 7, backoff_seconds => '1 hour', hold_bytes => '256MB');
SELECT backoff_seconds, max_backoff_seconds, hold_bytes FROM consumers WHERE stream = 'cc';
SELECT alter_consumer('cc', 'slow', backoff_seconds => '5 min', max_backoff_seconds => '1 min');
SELECT alter_consumer('cc', 'slow', max_attempts => '10k');
SELECT drop_consumer('cc', 'slow');

-- The alert's hint names the consumer's stream.  Letters from before a reset do not come back.
SELECT create_stream('cc_dead'), create_consumer('cc', 'w', partitions => 1, max_attempts => 1, dead_letter => 'cc_dead');
SELECT publish('cc', '"before"');
SELECT nack('cc', 'w', lease) FROM claim('cc', 'w');
SELECT hint FROM alerts WHERE stream = 'cc' AND alert = 'dead_letters';
SELECT reset_stream('cc');
SELECT publish('cc', '"after"');
SELECT nack('cc', 'w', lease) FROM claim('cc', 'w');
TRUNCATE streams.cc;
SELECT redrive('cc', 'w');
SELECT payload FROM claim('cc', 'w');

-- A function's owner can drop it, whoever has made it a handler, and the consumer stays.
CREATE ROLE regress_cc_author;
CREATE ROLE regress_cc_reader;
CREATE SCHEMA cc_a AUTHORIZATION regress_cc_author;
CREATE SCHEMA cc_b AUTHORIZATION regress_cc_author;
GRANT USAGE ON SCHEMA cc_a, cc_b TO regress_cc_reader;
GRANT SELECT ON streams.cc TO regress_cc_reader;
SET ROLE regress_cc_author;
CREATE FUNCTION cc_a.f(event[]) RETURNS integer RETURN 0;
CREATE FUNCTION cc_a.g(event[]) RETURNS integer RETURN 0;
CREATE FUNCTION cc_b.h(event[]) RETURNS integer RETURN 0;
SET ROLE regress_cc_reader;
SELECT create_consumer('cc', 'f', handler => 'cc_a.f(stream_ring.event[])', paused => true),
       create_consumer('cc', 'g', handler => 'cc_a.g', paused => true),
       create_consumer('cc', 'h', handler => 'cc_b.h', paused => true);
DROP FUNCTION cc_a.f CASCADE;
SELECT drop_consumer('cc', 'w');
SELECT create_stream('cc_mine');
SET ROLE regress_cc_author;
DROP FUNCTION cc_a.f;
DROP FUNCTION cc_a.f CASCADE;
DROP SCHEMA cc_b CASCADE;
DROP OWNED BY regress_cc_author CASCADE;
RESET ROLE;
SELECT consumer, handler FROM consumers WHERE stream = 'cc' ORDER BY 1;

SELECT count(drop_stream(name)) FROM unnest('{cc_old,cc_big,cc,cc_dead}'::text[]) name;
DROP ROLE regress_cc_author, regress_cc_reader;
