-- Who may do and see what.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

CREATE ROLE regress_owner;
CREATE ROLE regress_reader;
CREATE ROLE regress_writer;
CREATE ROLE regress_monitor IN ROLE pg_monitor;
CREATE ROLE regress_stranger;
GRANT CREATE ON SCHEMA streams TO regress_owner;

SET ROLE regress_owner;
SELECT create_stream('acl'), create_stream('acl_reject', on_full => 'reject'), create_stream('acl_dead');
GRANT SELECT ON streams.acl, streams.acl_reject TO regress_reader;
GRANT INSERT ON streams.acl TO regress_writer;
SELECT create_consumer('acl', 'owners'), create_consumer('acl', 'readers', owner => 'regress_reader'),
       create_consumer('acl', 'shared', owner => 'regress_reader', partitions => 1, max_attempts => 1);
SELECT publish_batch('acl', '["secret", "secret"]', '{secret,secret}');
SELECT nack('acl', 'shared', lease, error => 'secret') FROM claim('acl', 'shared', 1);
SELECT create_consumer('acl', 'leased', owner => 'regress_reader', partitions => 1);
SELECT min(lease) AS lease FROM claim('acl', 'leased') \gset
SELECT create_consumer('acl_dead', 'c'), publish('acl_dead', '1');
TRUNCATE streams.acl_dead;
RESET ROLE;

CREATE FUNCTION pg_temp.may(role text, command text) RETURNS text LANGUAGE sql
RETURN replace(pg_temp.sqlstate(format('SET LOCAL ROLE %I; %s', 'regress_' || role, command)), '42501', '.');
CREATE TEMP TABLE commands AS SELECT * FROM string_to_table(
$$SELECT create_stream('acl_new')
SELECT alter_stream('acl', 60)
SELECT trim_stream('acl', 1)
SELECT drop_stream('acl')
SELECT drop_stream('acl', true)
ALTER TABLE streams.acl SET (max_events = 1)
TRUNCATE streams.acl
SELECT publish('acl', '1')
SELECT publish_batch('acl', '[]')
SELECT publish_bytea('acl', '1')
INSERT INTO streams.acl (payload) VALUES ('1')
INSERT INTO streams.acl VALUES (100, now(), NULL, '1')
SELECT * FROM streams.acl
SELECT read('acl')
SELECT read_text('acl')
SELECT read_bytea('acl')
SELECT read_batch('acl')
SELECT verify_stream('acl')
SELECT wait('acl', 0, 0)
SELECT wait_any('{acl}', '{0}', 0)
SELECT last_seq('acl')
SELECT last_published_seq('acl')
SELECT advise('acl', 60)
SELECT create_consumer('acl', 'new')
SELECT create_consumer('acl', 'new', owner => 'regress_owner')
SELECT create_consumer('acl', 'new', partitions => 1, dead_letter => 'acl_dead')
SELECT create_consumer('acl_reject', 'new')
SELECT consume('acl', 'readers')
SELECT consume('acl', 'owners')
SELECT ack('acl', 'readers', 1)
SELECT ack('acl', 'owners', 1)
SELECT seek('acl', 'readers', 1)
SELECT seek('acl', 'owners', 1)
SELECT wait_for('acl', 'readers', 0)
SELECT alter_consumer('acl', 'readers', 'skip')
SELECT alter_consumer('acl', 'owners', owner => 'regress_reader')
SELECT drop_consumer('acl', 'readers')
SELECT drop_consumer('acl', 'owners')
SELECT claim('acl', 'shared')
SELECT ack_lease('acl', 'leased', LEASE)
SELECT nack('acl', 'leased', LEASE)
SELECT extend_lease('acl', 'leased', LEASE)
SELECT release('acl', 'leased', LEASE)
SELECT retry_now('acl', 'shared')
SELECT skip_event('acl', 'shared', 1)
SELECT * FROM stream_ring._held
SELECT * FROM stream_ring._consumer
DELETE FROM _consumer
SELECT stream_ring_internal.save_consumers('streams.acl'::regclass)
SELECT stream_ring_internal.save_numbering('streams.acl'::regclass, true)$$, E'\n') command;

-- A dot is "permission denied".  42804 is a payload of the wrong type, and 25006 a write in a read-only transaction.
SELECT command, pg_temp.may('owner', c) AS owner, pg_temp.may('reader', c) AS reader, pg_temp.may('writer', c) AS writer,
       pg_temp.may('monitor', c) AS monitor, pg_temp.may('stranger', c) AS stranger,
       pg_temp.may('owner', 'SET LOCAL transaction_read_only = on; ' || c) AS read_only
FROM commands, replace(command, 'LEASE', :'lease') c;

-- Of all the relations that a role can read: which mention the stream, and which its secrets.
CREATE FUNCTION pg_temp.mentions(role text, pattern text) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
  relation text;
  found boolean;
BEGIN
  PERFORM set_config('role', 'regress_' || role, true);
  FOR relation IN
    SELECT oid::regclass::text FROM pg_class
    WHERE (relnamespace = 'stream_ring'::regnamespace OR relname = '_saved_state')
      AND relkind IN ('r', 'v') AND has_table_privilege(oid, 'SELECT') ORDER BY 1
  LOOP
    EXECUTE format('SELECT bool_or(r::text ~ $1) FROM %s r', relation) INTO found USING pattern;
    IF found THEN RETURN NEXT relation; END IF;
  END LOOP;
  RESET ROLE;
END $$;

-- The catalog shows names to all, as _stream does; depth_history waits for a sample.
SELECT role, ARRAY(SELECT m FROM pg_temp.mentions(role, '^\(acl') m WHERE m NOT IN ('_stream', 'depth_history')) AS stream,
       ARRAY(SELECT pg_temp.mentions(role, 'secret')) AS secret
FROM unnest('{owner,reader,writer,monitor,stranger}'::text[]) role \g (format=unaligned)

-- A column grant opens those columns of the relation, and no function.
GRANT SELECT (seq), INSERT (key) ON streams.acl TO regress_stranger;
SELECT command, pg_temp.may('stranger', command) FROM string_to_table(
$$SELECT seq FROM streams.acl ORDER BY seq
SELECT payload FROM streams.acl
SELECT seq FROM streams.acl WHERE key = 'secret'
SELECT seq FROM read('acl')
INSERT INTO streams.acl (payload) VALUES ('1')
SELECT publish('acl', '1')$$, E'\n') command;
SELECT pg_temp.mentions('stranger', 'secret');

-- Naming a mightier role as a consumer's owner gives no right to the dead-letter stream.
SELECT create_stream('acl_target');
GRANT INSERT ON streams.acl_target TO regress_owner;
SET ROLE regress_owner;
SELECT create_consumer('acl_reject', 'w', owner => session_user, partitions => 1, max_attempts => 1, dead_letter => 'acl_target');
RESET ROLE;
REVOKE INSERT ON streams.acl_target FROM regress_owner;
SET ROLE regress_owner;
SELECT publish('acl_reject', '1');
SELECT nack('acl_reject', 'w', lease) FROM claim('acl_reject', 'w');
RESET ROLE;
SELECT parked, last_seq('acl_target') FROM held_keys WHERE stream = 'acl_reject';
DROP TABLE streams.acl_target CASCADE;

-- A REVOKE reaches prepared statements and whatever the session has cached.
GRANT SELECT, INSERT ON streams.acl TO regress_stranger;
SET ROLE regress_stranger;
SELECT create_consumer('acl', 'strangers');
PREPARE reading AS SELECT count(*) FROM read('acl');
PREPARE consuming AS SELECT count(*) FROM consume('acl', 'strangers');
PREPARE publishing AS SELECT publish('acl', '1');
EXECUTE reading;
EXECUTE consuming;
EXECUTE publishing;
RESET ROLE;
REVOKE ALL ON streams.acl FROM regress_stranger;
SET ROLE regress_stranger;
EXECUTE reading;
EXECUTE consuming;
EXECUTE publishing;
RESET ROLE;

-- So do a change of membership and a change of owner.
GRANT regress_reader TO regress_stranger;
SELECT pg_temp.may('stranger', $$SELECT ack('acl', 'readers', 1)$$);
REVOKE regress_reader FROM regress_stranger;
SELECT pg_temp.may('stranger', $$SELECT ack('acl', 'readers', 1)$$);
ALTER TABLE streams.acl_dead OWNER TO regress_stranger;
SELECT pg_temp.may(role, $$SELECT alter_stream('acl_dead', 60), read('acl_dead')$$) FROM unnest('{owner,stranger}'::text[]) role;

-- No function or view depends on search_path: only the control, 1 + 1, is trapped.
CREATE SCHEMA acl_trap;
GRANT USAGE ON SCHEMA acl_trap TO PUBLIC;
DO $$
DECLARE
  o record;
BEGIN
  FOR o IN
    SELECT oprname, oprleft::regtype AS l, oprright::regtype AS r, oprresult::regtype AS result FROM pg_operator
    WHERE oprleft = ANY ('{oid,text,name,int4,int8,float8,jsonb,interval}'::regtype[]) AND oprnamespace = 'pg_catalog'::regnamespace
      AND oprright = oprleft AND oprname IN ('=', '<>', '<', '>', '+', '-', '*', '||')
  LOOP
    EXECUTE format('CREATE OR REPLACE FUNCTION acl_trap.%I(%s, %2$s) RETURNS %s LANGUAGE plpgsql AS %L',
                   o.oprname, o.l, o.result, 'BEGIN RAISE ''trapped''; END');
    EXECUTE format('CREATE OPERATOR acl_trap.%s (LEFTARG = %s, RIGHTARG = %2$s, FUNCTION = acl_trap.%1$I)', o.oprname, o.l);
  END LOOP;
END $$;
CREATE DOMAIN acl_trap.text AS int;
CREATE DOMAIN acl_trap.json AS int;
CREATE TABLE acl_trap.pg_class ();
CREATE TABLE acl_trap._consumer ();
CREATE TABLE acl_trap.streams ();
INSERT INTO commands
SELECT 'SELECT r FROM stream_ring.' || relname || ' r' FROM pg_class WHERE relnamespace = 'stream_ring'::regnamespace AND relkind IN ('r', 'v');
SELECT command, trapped
FROM (SELECT command, pg_temp.may('owner', c) AS plain,
             pg_temp.may('owner', 'SET LOCAL search_path = acl_trap, pg_catalog, stream_ring; ' || c) AS trapped
      FROM (TABLE commands UNION ALL VALUES ('SELECT 1 + 1')) c (command), replace(command, 'LEASE', :'lease') c2 (c)) r
WHERE plain <> trapped;
SET client_min_messages = warning;
DROP SCHEMA acl_trap CASCADE;
RESET client_min_messages;

-- One role cannot take the whole pool unless allowed, nor allow itself.
SELECT format('SELECT create_stream(''acl_%s'', max_bytes => %s, durable => false)', 'a', pool_bytes * 2 / 5) AS first,
       format('SELECT create_stream(''acl_%s'', max_bytes => %s, durable => false)', 'b', pool_bytes * 2 / 5) AS second
FROM memory \gset
SELECT pg_temp.may('owner', :'first') AS one, pg_temp.may('owner', :'first' || ';' || :'second') AS two,
       pg_temp.may('owner', 'SET stream_ring.role_share_percent = 100') AS raise_share,
       pg_temp.may('owner', 'SET stream_ring.require_declared_budget = off') AS lift_budget;
SET stream_ring.role_share_percent = 100;
SELECT pg_temp.may('owner', :'first' || ';' || :'second') AS two;

DROP OWNED BY regress_owner, regress_reader, regress_writer, regress_stranger;
DROP ROLE regress_owner, regress_reader, regress_writer, regress_monitor, regress_stranger;
SELECT count(*) FROM streams WHERE stream ^@ 'acl';
