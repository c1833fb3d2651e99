-- Whose function a handler is, whom it runs as, and what becomes of it when either changes.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset tuples_only on

CREATE ROLE regress_ho_admin;
CREATE ROLE regress_ho_author;
CREATE ROLE regress_ho_leaver;
CREATE ROLE regress_ho_heir;
CREATE SCHEMA ho;
GRANT ALL ON SCHEMA ho TO PUBLIC;
GRANT CREATE ON SCHEMA streams TO regress_ho_author;
SET ROLE regress_ho_author;
SELECT create_stream('ho'), pg_temp.fill('ho', 3);
GRANT SELECT ON streams.ho TO PUBLIC;
CREATE FUNCTION ho.authors(event[]) RETURNS integer RETURN 0;
SET ROLE regress_ho_leaver;
CREATE FUNCTION ho.leavers(event[]) RETURNS integer RETURN 0;
RESET ROLE;
CREATE FUNCTION ho.superusers(event[]) RETURNS integer RETURN 0;
CREATE TEMP VIEW list AS SELECT consumer, owner, handler FROM consumers WHERE stream = 'ho' ORDER BY 1;
GRANT SELECT ON list TO PUBLIC;

-- A consumer keeps its handler under a new owner only if the function's owner gains nothing by that.
SET ROLE regress_ho_leaver;
SELECT count(create_consumer('ho', f, handler => 'ho.' || f, paused => true)) FROM unnest('{authors,leavers,superusers}'::text[]) f;
RESET ROLE;
REASSIGN OWNED BY regress_ho_leaver TO regress_ho_leaver;
SELECT alter_consumer('ho', 'authors', owner => 'regress_ho_admin');
BEGIN;
SELECT alter_consumer('ho', 'authors', owner => 'regress_ho_admin', handler => 'ho.authors'),
       alter_consumer('ho', 'superusers', owner => 'regress_ho_admin');
TABLE list;
ROLLBACK;
REASSIGN OWNED BY regress_ho_leaver TO regress_ho_heir;
TABLE list;

-- So it is when the function gets a new owner.
SELECT alter_consumer('ho', 'authors', handler => 'ho.authors');
ALTER FUNCTION ho.authors OWNER TO regress_ho_author;
ALTER FUNCTION ho.superusers OWNER TO regress_ho_heir;
ALTER ROUTINE ho.leavers OWNER TO regress_ho_author;
TABLE list;
BEGIN;
REASSIGN OWNED BY regress_ho_author TO regress_ho_leaver;
TABLE list;
ROLLBACK;

-- An author who was chosen by name may go on changing the function.
SET ROLE regress_ho_author;
CREATE OR REPLACE FUNCTION ho.authors(event[]) RETURNS integer RETURN 1;
TABLE list;

-- Restored data keeps a handler that is there already, and brings none that runs as another role.
CREATE TEMP TABLE saved AS SELECT * FROM streams._saved_state WHERE stream = 'ho' AND state::jsonb ? 'consumer';
INSERT INTO _saved_state TABLE saved;
INSERT INTO _saved_state SELECT stream, replace(state, 'ho.superusers', 'ho.leavers') FROM saved;
TABLE list;
RESET ROLE;

-- Nor does a dump attach a consumer to a function that its role could not name.
REVOKE EXECUTE ON FUNCTION ho.superusers FROM PUBLIC;
SET ROLE regress_ho_author;
CREATE POLICY denied ON streams.ho TO regress_ho_author
USING (stream_ring_internal.consumer('partitions=1', NULL, 'ho.superusers(stream_ring.event[])'));
CREATE POLICY numbered ON streams.ho TO regress_ho_author USING (stream_ring_internal.consumer('partitions=1', NULL, '1'));
RESET ROLE;
SELECT count(drop_consumer('ho', consumer)) FROM list;

-- Whatever takes a handler's function along leaves the consumer where it was, and the stream unlocked.
SET ROLE regress_ho_admin;
CREATE TABLE ho.totals (n integer);
CREATE TYPE ho.mood AS ENUM ('calm');
CREATE FUNCTION ho.helper() RETURNS integer RETURN 0;
GRANT ALL ON ho.totals TO PUBLIC;
SET ROLE regress_ho_heir;
CREATE DOMAIN pg_temp.fleeting AS integer;
CREATE FUNCTION ho.row_type(event[]) RETURNS ho.totals RETURN NULL::ho.totals;
CREATE FUNCTION ho.reads_column(event[]) RETURNS integer RETURN (SELECT n FROM ho.totals);
CREATE FUNCTION ho.enum_type(event[]) RETURNS ho.mood RETURN 'calm'::ho.mood;
CREATE FUNCTION ho.calls(event[]) RETURNS integer RETURN ho.helper();
SET client_min_messages = warning;  -- PostgreSQL 19 remarks on the temporary type
CREATE FUNCTION ho.temp_type(event[]) RETURNS pg_temp.fleeting LANGUAGE sql AS 'SELECT 1';
RESET client_min_messages;
SELECT count(create_consumer('ho', f, start_at => 'latest', handler => 'ho.' || f, paused => true))
FROM unnest('{row_type,reads_column,enum_type,calls,temp_type}'::text[]) f;
DROP FUNCTION ho.calls;
SET ROLE regress_ho_admin;
BEGIN;
ALTER TABLE ho.totals DROP COLUMN n CASCADE;
DROP TABLE ho.totals CASCADE;
DROP TYPE ho.mood CASCADE;
DROP OWNED BY regress_ho_admin CASCADE;
SELECT count(*) FROM pg_locks WHERE relation = 'streams.ho'::regclass AND mode = 'AccessExclusiveLock';
COMMIT;
RESET ROLE;
DISCARD TEMP;
SELECT consumer, handler, acked_seq FROM consumers WHERE stream = 'ho' ORDER BY 1;

-- Event triggers hear of a consumer's policy, whether or not the consumer is new.
CREATE FUNCTION ho.tell() RETURNS event_trigger LANGUAGE plpgsql AS $$
BEGIN
  IF tg_event = 'ddl_command_start' THEN
    RAISE NOTICE 'starting %', tg_tag;
  ELSE
    RAISE NOTICE 'ended %', (SELECT string_agg(command_tag || ' ' || object_identity, ', ') FROM pg_event_trigger_ddl_commands());
  END IF;
END $$;
CREATE EVENT TRIGGER ho_start ON ddl_command_start WHEN tag IN ('CREATE POLICY') EXECUTE FUNCTION ho.tell();
CREATE EVENT TRIGGER ho_end ON ddl_command_end WHEN tag IN ('CREATE POLICY') EXECUTE FUNCTION ho.tell();
CREATE POLICY fresh ON streams.ho FOR SELECT TO regress_ho_heir USING (stream_ring_internal.consumer('partitions=2', NULL, NULL));
CREATE POLICY calls ON streams.ho FOR SELECT TO regress_ho_heir USING (stream_ring_internal.consumer('partitions=2', NULL, NULL));
SELECT consumer, partitions, acked_seq FROM consumers WHERE stream = 'ho' AND consumer IN ('fresh', 'calls') ORDER BY 1;
SELECT count(*) FROM pg_policy WHERE polrelid = 'streams.ho'::regclass;
DROP EVENT TRIGGER ho_start, ho_end;

-- A policy supplies a handler that the dump had not yet created when its data came.
CREATE POLICY calls ON streams.ho TO regress_ho_heir USING (stream_ring_internal.consumer('partitions=1', NULL, 'ho.authors(stream_ring.event[])'));
CREATE POLICY fresh ON streams.ho TO regress_ho_admin USING (stream_ring_internal.consumer('partitions=1', NULL, 'ho.authors(stream_ring.event[])'));
SELECT consumer, handler, acked_seq FROM consumers WHERE stream = 'ho' AND consumer IN ('fresh', 'calls') ORDER BY 1;

SET client_min_messages = warning;
DROP SCHEMA ho CASCADE;
DROP OWNED BY regress_ho_admin, regress_ho_author, regress_ho_leaver, regress_ho_heir;
DROP ROLE regress_ho_admin, regress_ho_author, regress_ho_leaver, regress_ho_heir;
