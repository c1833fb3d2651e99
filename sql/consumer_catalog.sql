-- Consumers among roles, cleaners and hostile dumps.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\pset format unaligned
\pset tuples_only on

CREATE ROLE regress_guest;
CREATE ROLE regress_heir;
CREATE ROLE regress_keeper;
GRANT CREATE ON SCHEMA streams TO regress_keeper;
SET ROLE regress_keeper;
SELECT create_stream('cat', max_events => 2), create_consumer('cat', 'own');
GRANT SELECT ON streams.cat TO regress_guest, regress_heir;
RESET ROLE;
CREATE TEMP VIEW list AS SELECT consumer, owner, holds_publishers FROM consumers WHERE stream = 'cat' ORDER BY 1;

-- What a reader can create is bounded.
SET ROLE regress_guest;
SELECT pg_temp.sqlstate(format('SELECT create_consumer(''cat'', ''c'' || n, partitions => %s) FROM generate_series(1, %s) n', p, n))
FROM (VALUES ('10000', 20), ('NULL', 1000), ('NULL', 1001)) v (p, n);
SELECT pg_temp.sqlstate($$SELECT create_consumer('cat', 'c', partitions => 1, hold_bytes => 1e12::bigint)$$);
SELECT create_consumer('cat', 'guest');
RESET ROLE;

-- Its consumer holds no publisher back, until the stream's owner says that it may.
SELECT alter_stream('cat', on_full => 'reject');
SELECT pg_temp.fill('cat', 2);
SELECT ack('cat', 'own', 2);
SELECT pg_temp.fill('cat', 2);
SELECT ack('cat', 'own', 4);
TABLE list;
SELECT alter_consumer('cat', 'guest', owner => 'regress_guest');
SELECT pg_temp.sqlstate($$SELECT pg_temp.fill('cat', 2)$$);

-- A consumer is among what its role owns.
REVOKE ALL ON streams.cat FROM regress_guest;
DROP ROLE regress_guest;
REASSIGN OWNED BY regress_guest TO regress_heir;
DROP ROLE regress_guest;
TABLE list;
SET ROLE regress_heir;
SELECT skip_gap('cat', 'guest');
RESET ROLE;
REVOKE ALL ON streams.cat FROM regress_heir;
SET ROLE regress_heir;
BEGIN;
DROP OWNED BY regress_heir;
SELECT DISTINCT mode FROM pg_locks WHERE relation = 'streams.cat'::regclass AND mode ~ 'Access.*Exclusive';
COMMIT;
RESET ROLE;
TABLE list;

-- Only the extension writes a stream's policies.  Dropping one drops its consumer.
SELECT create_consumer('cat', 'policy', partitions => 2);
ALTER POLICY policy ON streams.cat TO regress_heir;
ALTER POLICY policy ON streams.cat RENAME TO other;
DROP POLICY policy ON streams.cat;
SELECT count(*) FROM _step WHERE stream = 'streams.cat'::regclass AND consumer = 'policy';

-- Emptying every table leaves the consumers, and they start afresh.
SELECT alter_stream('cat', on_full => 'drop_oldest'), create_consumer('cat', 'pool', partitions => 2, max_attempts => 7);
SELECT count(nack('cat', 'pool', lease)) FROM claim('cat', 'pool');
TRUNCATE streams.cat, _consumer, _step, _gap, _held;
SELECT consumer, max_attempts, lag_events, lost_events FROM consumers JOIN delivery_age USING (stream, consumer) WHERE stream = 'cat';
SELECT pg_temp.fill('cat', 1);
SELECT seq, missed, ack_lease('cat', 'pool', lease) FROM claim('cat', 'pool');

-- What is evicted before such a consumer is first used is still reported.
SELECT pg_temp.fill('cat', 2);
SELECT pg_temp.try($$SELECT consume('cat', 'own')$$);

-- A saved value that is out of range is refused, and any other breaks no view and no drop.
SELECT alter_consumer('cat', 'pool', on_gap => 'skip'), pg_temp.fill('cat', 2);
SELECT count(nack('cat', 'pool', lease, 3600)) FROM claim('cat', 'pool');
SELECT count(*) FROM claim('cat', 'pool');
CREATE TEMP TABLE items AS
SELECT * FROM stream_ring_internal.save_consumers('streams.cat'::regclass) WITH ORDINALITY i (item, n) WHERE item->>'consumer' = 'pool';
SELECT string_agg(item->>'kind', ' ' ORDER BY n) FROM items;
CREATE FUNCTION pg_temp.tamper(victim bigint, path text[], value jsonb) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  BEGIN
    PERFORM stream_ring_internal.restore_consumer('streams.cat'::regclass, CASE n WHEN victim THEN jsonb_set(item, path, value) ELSE item END)
    FROM (SELECT * FROM items ORDER BY n) i;
  EXCEPTION WHEN data_corrupted OR data_exception OR undefined_object THEN
    RETURN 'refused';
  END;
  PERFORM pg_temp.try($c$SELECT nack('cat', 'pool', min(lease)) FROM claim('cat', 'pool')$c$);
  PERFORM FROM consumers, delivery_age, (SELECT count(*) FROM leases) p, (SELECT count(*) FROM held_keys) h,
               (SELECT count(*) FROM eviction_gaps) g, (SELECT count(*) FROM stream_ring_internal.save_consumers('streams.cat'::regclass)) s;
  ASSERT NOT EXISTS (SELECT FROM alerts WHERE stream = 'cat' AND alert = 'unobserved'), format('%s = %s', path, value);
  PERFORM drop_consumer('cat', 'pool');
  RETURN 'survived';
END $$;
SELECT pg_temp.tamper(n, path, value) AS outcome, count(*) > 100
FROM items,
     LATERAL (SELECT ARRAY[k], v FROM jsonb_each(item) e (k, v) WHERE k NOT IN ('position', 'kind', 'consumer', 'owner', 'dead_letter', 'handler')
              UNION ALL SELECT ARRAY['position', k], v FROM jsonb_each(item->'position') e (k, v)) f (path, old),
     jsonb_array_elements(CASE jsonb_typeof(old)
       WHEN 'number' THEN '[-4611686018427387904, 0, 1, 255, 2147483647, 9007199254740992, 9223372036854775807]'
       ELSE '[null, "infinity", "-infinity", "294276-01-01", "\\xffffffff", "{1,-1}", [1, -1], true]' END::jsonb) value
GROUP BY 1 ORDER BY 1;

-- A dump gives no role a handler that runs as another.
CREATE FUNCTION cat_handler(events event[]) RETURNS void LANGUAGE sql AS '';
SET ROLE regress_keeper;
SELECT pg_temp.sqlstate(format($$CREATE POLICY h ON streams.cat TO %I
  USING (stream_ring_internal.consumer('partitions=1', NULL, 'public.cat_handler(stream_ring.event[])'))$$, owner))
FROM unnest('{regress_keeper,regress_heir}'::text[]) owner;
SELECT pg_temp.sqlstate($$SELECT create_consumer('cat', 'h', owner => 'regress_heir', handler => 'cat_handler')$$);
RESET ROLE;

-- A pointer that a rollback leaves behind may lead past the end of the table.
SELECT create_stream('cat_vacuum', max_events => 100), create_consumer('cat_vacuum', 'w', partitions => 46, on_gap => 'skip');
SELECT count(publish('cat_vacuum', to_json(i))) FROM generate_series(1, 50) i;
BEGIN;
SELECT count(*) FROM generate_series(1, 400) g, LATERAL (SELECT release('cat_vacuum', 'w', lease) FROM claim('cat_vacuum', 'w', 1 + g * 0)) r;
ROLLBACK;
VACUUM _consumer, _step;
SELECT count(publish('cat_vacuum', to_json(i))) FROM generate_series(1, 80) i;
SELECT seq, missed FROM claim('cat_vacuum', 'w', 1);

-- However many consumers there are, none loses what it was handed.
SELECT count(create_consumer('cat_vacuum', 'c' || n)) FROM generate_series(1, 500) n;
SELECT count(*) FROM generate_series(1, 500) n, consume('cat_vacuum', 'c' || n);
TRUNCATE streams.cat_vacuum;
SELECT count(ack('cat_vacuum', 'c' || n, 130)) FROM generate_series(1, 500) n;
SELECT sum(lost_events) FROM delivery_age WHERE stream = 'cat_vacuum' AND consumer <> 'w';

DROP VIEW list;
DROP FUNCTION cat_handler;
DROP TABLE streams.cat_vacuum;

-- A stream can have more consumers than the lock table has room for, so they go without a lock each.
SET ROLE regress_keeper;
SELECT count(create_consumer('cat', 'c' || n)) FROM generate_series(1, 50) n;
RESET ROLE;
BEGIN;
DROP OWNED BY regress_keeper;
SELECT count(*) < 50 FROM pg_locks WHERE pid = pg_backend_pid();
COMMIT;
DROP ROLE regress_keeper, regress_heir;
