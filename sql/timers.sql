-- Events that are published later.  Nothing here is due, so the server publishes none; test/t/timers.pl has that.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset footer off
SET timezone = 'UTC';
SET datestyle = ISO;
SELECT create_stream('later');

-- They wait in the order of their times, and then of scheduling.
SELECT schedule('later', '{"n": 1}', '2200-01-02', key => 7, headers => '{"tenant": "a"}');
SELECT schedule('later', '{"n": 2}'::jsonb, '2200-01-01', id => 'b');
SELECT schedule('later', '{"n": 3}'::json, '2200-01-02', 'k', 42);
SELECT id, due_at, key, payload, headers, scheduled_at <= now() AS is_past, scheduled_by = current_user AS is_mine FROM scheduled('later');
SELECT payload FROM scheduled('later', '42');
SELECT count(*) AS published FROM streams.later;

-- An id names one event.
SELECT schedule('later', '{"n": 4}', '2200-01-03', id => 'b');
SELECT schedule('later', '{"n": 5}', '2200-01-04', id => 'b', replace => false);
SELECT unschedule('later', 42), unschedule('later', '42'), unschedule('later', 'nobody');
SELECT id, due_at, payload FROM scheduled('later');

-- All of it goes with its transaction, or its savepoint.
BEGIN;
SELECT unschedule('later', 'b'), schedule('later', '6', '2200-01-01', id => 'c');
SAVEPOINT s;
SELECT schedule('later', '7', '2200-01-01', id => 'b', replace => false), schedule('later', '8', '2200-01-01', id => 'c');
ROLLBACK TO s;
SELECT id, payload FROM scheduled('later');
SELECT unschedule('later', 'b');
ROLLBACK;
SELECT id, payload FROM scheduled('later');

-- An event gets the headers of the session that schedules it, and not of the one that publishes it.
BEGIN;
SET LOCAL stream_ring.headers = '{"user": "ana"}';
SELECT schedule('later', '9', '2200-01-01');
SET LOCAL stream_ring.headers = '{"user": "bo", "test": true}';
SELECT publish_scheduled('later', '2200-01-02');
SELECT key, payload, headers FROM pending('later');
ROLLBACK;
SELECT publish_scheduled('later');
SELECT seq, key, payload, headers FROM streams.later;
SELECT count(*) FROM scheduled('later');

-- Bad input.
SELECT schedule('later', '{', '2200-01-01');
SELECT schedule('later', NULL, '2200-01-01');
SELECT schedule('later', '1', NULL);
SELECT schedule('later', '1', 'infinity');
SELECT schedule('later', '1', '2200-01-01', id => repeat('x', 1025));
SELECT schedule('later', '1', '2200-01-01', id => true);
SELECT schedule('later', '1', '2200-01-01', headers => '[]');
SELECT schedule('later', to_json(repeat('x', 34000000)), '2200-01-01');
SELECT schedule('missing', '1', '2200-01-01');
SELECT unschedule('later', NULL);
BEGIN READ ONLY;
SELECT schedule('later', '1', '2200-01-01');
ROLLBACK;

-- The other payload types.
SELECT create_stream('later_bytes', payload_type => 'bytea', max_bytes => '64kB');
SELECT schedule_bytea('later_bytes', '\x00ff', '2200-01-01'), schedule('later_bytes', '', '2200-01-01', key => '');
SELECT key, payload FROM scheduled_bytea('later_bytes');
SELECT * FROM scheduled('later_bytes');
SELECT schedule('later_bytes', repeat('x', 70000), '2200-01-01');
SELECT stream, item->'timer'->'payload' AS payload
FROM streams._saved_state, CAST(state AS jsonb) item WHERE stream = 'later_bytes';

-- The bound.  Each of these counts for 203 bytes.
SELECT alter_stream('later', max_scheduled_bytes => 609);
CREATE VIEW later_audit AS SELECT bound, in_use, declared FROM audit WHERE (stream, point) = ('later', 'scheduled events');
SELECT count(schedule('later', '1', '2200-01-01', id => i)) FROM generate_series(1, 4) i;
TABLE later_audit;
SELECT count(schedule('later', '1', '2200-01-01', id => i)) FROM generate_series(1, 3) i;
SELECT schedule('later', '2', '2200-01-01', id => 1), schedule('later', '2', '2200-01-01', id => 2, replace => false);
BEGIN;
SELECT unschedule('later', 3);
SAVEPOINT s;
SELECT schedule('later', '3', '2200-01-01', id => 4);
ROLLBACK TO s;
SELECT schedule('later', '3', '2200-01-01', id => 5);
SELECT schedule('later', '3', '2200-01-01', id => 6);
ROLLBACK;
TABLE later_audit;
BEGIN;
SELECT alter_stream('later', reset => '{max_scheduled_bytes}');
SELECT schedule('later', '4', '2200-01-01', key => 'ana');
COMMIT;
SELECT max_scheduled_bytes FROM streams WHERE stream = 'later';

-- Rights.
CREATE ROLE regress_early;
CREATE ROLE regress_late;
SET ROLE regress_early;
SELECT schedule('later', '1', '2200-01-01');
SELECT unschedule('later', 1);
RESET ROLE;
GRANT INSERT ON streams.later TO regress_early, regress_late;
SET ROLE regress_early;
SELECT schedule('later', '"early"', '2200-01-01', id => 'e');
SELECT * FROM scheduled('later');
SELECT count(*) FROM stream_ring_internal.timer_rows('streams.later'::regclass);
SELECT publish_scheduled('later');
SELECT stream_ring_internal.restore_timer('later', '1', '2200-01-01', NULL, NULL, NULL, now(), NULL);
SET ROLE regress_late;
SELECT unschedule('later', 'e');
SELECT schedule('later', '"late"', '2200-01-01', id => 'e');
SELECT schedule('later', '"late"', '2200-01-01', id => 'e', replace => false);
RESET ROLE;
REVOKE ALL ON streams.later FROM regress_early, regress_late;
DROP ROLE regress_early, regress_late;
SELECT payload, scheduled_by FROM scheduled('later', 'e');
SELECT unschedule('later', 'e');

-- erase, reset_stream and drop_stream cover them.  TRUNCATE is about events that have been published.
SELECT erase('later', 'ana');
TRUNCATE streams.later;
SELECT id, payload FROM scheduled('later');
SELECT reset_stream('later');
SELECT count(*) FROM scheduled('later');
TABLE later_audit;
DROP VIEW later_audit;
SELECT drop_stream('later'), drop_stream('later_bytes');
SELECT count(*) FROM _timer WHERE stream NOT IN (SELECT relid FROM _stream);
