-- Shared consumers: leases, order per key, retries and dead letters.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('sh'), create_stream('sh_dead', max_events => 1, on_full => 'drop_newest');
SELECT create_consumer('sh', 'w', partitions => 2, max_attempts => 3, dead_letter => 'sh_dead', backoff_seconds => 0);
CREATE TEMP VIEW keys AS SELECT key, events, attempts, last_error, parked FROM held_keys WHERE stream = 'sh' ORDER BY 1;
CREATE TEMP VIEW lag AS SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'sh' AND consumer = 'w';
\set claim 'SELECT min(lease) AS lease, format(''%s attempt %s'', array_agg(seq), min(attempt)) AS got FROM claim'

-- The oldest work goes first, and a leased key is given to nobody else.
SELECT publish_batch('sh', '[1, 2, 3, 4, 5, 6]', ARRAY['odd', 'even', 'odd', 'even', 'odd', 'odd']);
:claim('sh', 'w', 3) \gset first_
:claim('sh', 'w') \gset second_
SELECT :'first_got' AS first, :'second_got' AS second, wait_for('sh', 'w', 0.01), (SELECT count(*) FROM claim('sh', 'w'));
SELECT oldest_key, events, leased_until > clock_timestamp() AS live FROM leases WHERE stream = 'sh' ORDER BY 1;
SELECT pg_temp.sqlstate(format('SELECT ack_lease(''sh'', ''w'', %s, 6)', :first_lease)) AS beyond_lease;
SELECT ack_lease('sh', 'w', :first_lease, 1), ack_lease('sh', 'w', :second_lease), wait_for('sh', 'w');
TABLE lag;
SELECT pg_temp.sqlstate(format('SELECT %s(''sh'', ''w'', %s)', f, :first_lease)) AS ended
FROM unnest('{ack_lease,nack,extend_lease}'::text[]) f;

-- A failed batch comes back an event at a time, and only the poison is set aside.
:claim('sh', 'w') \gset
SELECT :'got' AS got, nack('sh', 'w', :lease, error => 'batch failed');
TABLE keys;
:claim('sh', 'w') \gset
SELECT :'got' AS got, ack_lease('sh', 'w', :lease);
:claim('sh', 'w') \gset
SELECT :'got' AS got, nack('sh', 'w', :lease);
:claim('sh', 'w') \gset
BEGIN;
SELECT :'got' AS got, nack('sh', 'w', :lease, error => 'rolled back');
ROLLBACK;
SELECT nack('sh', 'w', :lease, error => 'bad "five"');
SELECT key = 'odd' AS same_key, jsonb_pretty(payload::jsonb - 'key') FROM read('sh_dead');

-- The dead-letter stream is now full, so the next poison parks its key alone.
:claim('sh', 'w') \gset
SELECT :'got' AS got, nack('sh', 'w', :lease);
:claim('sh', 'w') \gset
SELECT :'got' AS got, nack('sh', 'w', :lease, error => 'bad six');
SELECT publish_batch('sh', '[7, 8]', ARRAY['odd', 'even']);
:claim('sh', 'w') \gset
SELECT :'got' AS got, ack_lease('sh', 'w', :lease), wait_for('sh', 'w', 0.01);
TABLE keys;
SELECT consumer, alert FROM alerts WHERE stream = 'sh' AND alert = 'parked';
TRUNCATE streams.sh_dead;
SELECT wait_for('sh', 'w');
:claim('sh', 'w') \gset
SELECT :'got' AS got, ack_lease('sh', 'w', :lease), (SELECT array_agg(payload->>'error') FROM read('sh_dead')) AS dead;
TABLE lag;

-- A lease that expires is superseded, and its late ack takes the worker's writes with it.
SELECT alter_consumer('sh', 'w', max_attempts => 2, dead_letter => ''), publish('sh', '9', 'even');
:claim('sh', 'w', lease_seconds => 0.01) \gset late_
SELECT wait_for('sh', 'w', 60);
:claim('sh', 'w', lease_seconds => 0.01) \gset
SELECT :'got' AS got, extend_lease('sh', 'w', :lease, 3600), pg_sleep(0.02), wait_for('sh', 'w', 0);
CREATE TEMP TABLE effects (seq bigint);
\set VERBOSITY sqlstate
INSERT INTO effects SELECT 9 FROM ack_lease('sh', 'w', :late_lease);
\set VERBOSITY default
TABLE effects;

-- With no dead-letter stream it parks.  More attempts release it, and a retry can be put off.
SELECT nack('sh', 'w', :lease, error => 'bad nine');
TABLE keys;
SELECT alter_consumer('sh', 'w', max_attempts => 9);
:claim('sh', 'w') \gset
SELECT :'got' AS got, nack('sh', 'w', :lease, retry_seconds => 3600), wait_for('sh', 'w', 0.01), (SELECT count(*) FROM claim('sh', 'w'));

-- A seek ends every delay and lease.
SELECT seek('sh', 'w', 7);
:claim('sh', 'w') \gset
SELECT :'got' AS got, seek('sh', 'w', start_at => 'latest'), pg_temp.sqlstate(format('SELECT ack_lease(''sh'', ''w'', %s)', :lease));

-- Of evicted events, only those not yet done are lost.
SELECT publish_batch('sh', '[10, 11, 12, 13, 14]', ARRAY['odd', 'even', 'odd', 'even', 'odd']);
:claim('sh', 'w') \gset
SELECT :'got' AS got, ack_lease('sh', 'w', :lease), trim_stream('sh', 14), publish('sh', '15', 'odd');
TABLE lag;
SELECT pg_temp.sqlstate($$SELECT claim('sh', 'w')$$), alter_consumer('sh', 'w', on_gap => 'skip');
SELECT seq, missed, ack_lease('sh', 'w', lease) FROM claim('sh', 'w');
TABLE lag;
SELECT events, reason FROM eviction_gaps WHERE stream = 'sh';

SELECT pg_temp.try('SELECT ' || call) FROM string_to_table(
$$consume('sh', 'w')
ack('sh', 'w', 1)
claim('sh', 'w', 0)
claim('sh', 'w', 1, 0)
ack_lease('sh', 'w', NULL)
ack_lease('sh', 'w', -1)
nack('sh', 'w', NULL)
alter_consumer('sh', 'w', max_attempts => 0)
alter_consumer('sh', 'w', dead_letter => 'sh')
alter_consumer('sh', 'w', dead_letter => 'sh_none')$$, E'\n') call;
SELECT drop_stream('sh');
DELETE FROM _dropped_stream;  -- so that its numbers start at 1 again

-- Three leases at a time, some failed and some half done: each event takes effect once, in order per key.
SELECT create_stream('sh'), create_consumer('sh', 'w', partitions => 8, max_attempts => 1000, backoff_seconds => 0);
SELECT count(publish('sh', '0', CASE WHEN i % 3 > 0 THEN i * i % 37 END)) FROM generate_series(1, 2400) i;
CREATE TEMP TABLE done (turn serial, seq bigint, key text);
DO $$
DECLARE
  work record;
  leases int = 0;
BEGIN
  WHILE wait_for('sh', 'w', 0) LOOP
    FOR work IN
      SELECT lease, array_agg(seq ORDER BY seq) AS seqs, array_agg(key ORDER BY seq) AS keys
      FROM generate_series(20, 22) size, claim('sh', 'w', size) GROUP BY lease ORDER BY min(seq) DESC
    LOOP
      leases = leases + 1;
      IF leases % 29 = 0 THEN
        PERFORM nack('sh', 'w', work.lease);
      ELSE
        INSERT INTO done (seq, key) SELECT * FROM unnest(work.seqs, work.keys) LIMIT 10 + leases % 20;
        PERFORM ack_lease('sh', 'w', work.lease, work.seqs[least(10 + leases % 20, cardinality(work.seqs))]);
      END IF;
    END LOOP;
    COMMIT;
  END LOOP;
END $$;
SELECT count(*), count(DISTINCT seq), count(*) FILTER (WHERE key IS NOT NULL AND seq < previous) AS out_of_order
FROM (SELECT *, lag(seq) OVER (PARTITION BY key ORDER BY turn) AS previous FROM done) d;
TABLE lag;

-- Events with no key spread evenly.
SELECT pg_temp.fill('sh', 800);
SELECT count(*) AS leases, min(events) >= 70 AND max(events) <= 130 AS even
FROM (SELECT count(*) AS events FROM generate_series(1000, 1009) size, claim('sh', 'w', size) GROUP BY lease) l;
SELECT drop_stream('sh');
DELETE FROM _dropped_stream;  -- so that its numbers start at 1 again

-- Workers that are not needed hold nothing back, and lose nothing.
SELECT create_stream('sh', max_events => 10, on_full => 'reject'), create_consumer('sh', 'w', partitions => 16);
DO $$
BEGIN
  FOR i IN 1 .. 20 LOOP
    PERFORM publish('sh', '0', 'one key') FROM generate_series(1, 10);
    COMMIT;
    PERFORM ack_lease('sh', 'w', min(lease)) FROM claim('sh', 'w');
    COMMIT;
  END LOOP;
END $$;
SELECT last_seq('sh'), * FROM lag;

DROP TABLE streams.sh, streams.sh_dead;
DELETE FROM _dropped_stream;  -- so that its numbers start at 1 again

-- A dead letter is deeper than its event, and must still be one that a stream takes.
SELECT create_stream('sh'), create_stream('sh_dead');
SELECT create_consumer('sh', 'w', partitions => 1, max_attempts => 1, dead_letter => 'sh_dead');
SELECT count(publish('sh', repeat('[', depth) || repeat(']', depth))) FROM generate_series(999, 1000) depth;
SELECT nack('sh', 'w', lease) FROM claim('sh', 'w', 1);
SELECT nack('sh', 'w', lease) FROM claim('sh', 'w', 1);
SELECT json_typeof(payload->'payload'), length(payload->>'payload'), payload->'payload_stringified' AS stringified,
       publish('sh', payload)
FROM read('sh_dead');
DROP TABLE streams.sh, streams.sh_dead;
