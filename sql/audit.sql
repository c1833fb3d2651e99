-- The audit, and a team's own stages
\set SHOW_CONTEXT never
SET search_path = '';

SELECT stream_ring.create_stream('defaulted', max_bytes => 1048576);
SELECT stream_ring.create_stream('chosen', retention_seconds => 3600, max_bytes => 1048576, max_events => 1000,
                                 on_full => 'reject', max_delivery_seconds => 60, dedupe_ids => 100, compression => 'none');
SELECT stream_ring.create_consumer('chosen', 'single'), stream_ring.create_consumer('chosen', 'shared', partitions => 4);
SELECT stream_ring.publish('chosen', '{}', dedupe_id => 'first');

SELECT point, kind, bound, unit, when_full, declared, verdict FROM stream_ring.audit WHERE stream = 'chosen';
SELECT point, in_use FROM stream_ring.audit WHERE stream = 'chosen' AND point IN ('dedupe window', 'consumer rows');
SELECT a.in_use = d.bytes AND d.bytes > 0 AS ring_in_use
FROM stream_ring.audit a JOIN stream_ring.depth d USING (stream) WHERE stream = 'chosen' AND point = 'ring';
SELECT point AS over_its_bound FROM stream_ring.audit WHERE kind = 'hold' AND in_use > bound;

-- Choosing a default value counts as choosing.
SELECT point, declared, verdict, detail FROM stream_ring.audit WHERE stream = 'defaulted' AND verdict <> 'pass';
SELECT stream_ring.alter_stream('defaulted', retention_seconds => 86400, on_full => 'drop_oldest');
SELECT declared, verdict, detail FROM stream_ring.audit WHERE stream = 'defaulted' AND point = 'ring';

SET stream_ring.require_declared_budget = on;
SELECT stream_ring.create_stream('undeclared', max_bytes => 1048576);
RESET stream_ring.require_declared_budget;

-- Capacity over drain rate, against max_delivery_seconds
CREATE TEMP VIEW delivery AS
SELECT bound, verdict, regexp_replace(detail, '(takes|at) [0-9.]+', '\1 N', 'g') AS detail
FROM stream_ring.audit WHERE stream = 'chosen' AND point = 'delivery age';
TABLE pg_temp.delivery;
SELECT stream_ring.drop_consumer('chosen', 'shared');
SELECT stream_ring.publish_batch('chosen', array_fill('{}'::text, ARRAY[900]));
SELECT count(*) FROM stream_ring.consume('chosen', 'single', 400, auto_ack => true);
SELECT count(*) FROM stream_ring.consume('chosen', 'single', 400, auto_ack => true);
TABLE pg_temp.delivery;
SELECT stream_ring.alter_stream('chosen', max_delivery_seconds => 0.001);
TABLE pg_temp.delivery;

-- The age bound caps delivery age, except under reject.
SELECT stream_ring.drop_consumer('chosen', 'single');
SELECT stream_ring.alter_stream('chosen', retention_seconds => 30, max_delivery_seconds => 30);
TABLE pg_temp.delivery;
SELECT stream_ring.alter_stream('chosen', on_full => 'drop_oldest');
TABLE pg_temp.delivery;

-- Stages
CREATE TEMP VIEW stages AS
SELECT point, bound, unit, when_full, declared, verdict, detail FROM stream_ring.audit WHERE kind = 'stage' ORDER BY 1;
GRANT SELECT ON pg_temp.stages TO PUBLIC;
SELECT stream_ring.declare_stage('chosen', 'hand-off queue', 1000, when_full => 'blocks the reader'),
       stream_ring.declare_stage('chosen', 'retry list'),
       stream_ring.declare_stage('chosen', 'window', 60, 'seconds', 'drops the oldest'),
       stream_ring.declare_stage('chosen', 'fan-out', 65536, 'bytes', 'disconnects', grows_with_rate => true),
       stream_ring.declare_stage('chosen', 'it''s a cache', 500);
TABLE pg_temp.stages;
SELECT stream_ring.declare_stage('chosen', 'window', 100000, 'events', 'drops the oldest'),
       stream_ring.drop_stage('chosen', 'retry list'), stream_ring.drop_stage('chosen', 'it''s a cache'),
       stream_ring.drop_stage('chosen', 'fan-out'), stream_ring.drop_stage('chosen', 'missing', if_exists => true);
TABLE pg_temp.stages;

SELECT stream_ring.declare_stage('missing', 'queue', 1);
SELECT stream_ring.declare_stage('chosen', NULL, 1);
SELECT stream_ring.declare_stage('chosen', repeat('x', 64), 1);
SELECT stream_ring.declare_stage('chosen', 'ring', 1);
SELECT stream_ring.declare_stage('chosen', 'queue', 0);
SELECT stream_ring.declare_stage('chosen', 'queue', 1, 'furlongs');
SELECT stream_ring.declare_stage('chosen', 'queue', 1, when_full => repeat('x', 2000));
SELECT count(stream_ring.declare_stage('chosen', 'stage ' || i, 1)) FROM generate_series(1, 99) i;
SELECT stream_ring.drop_stage('chosen', 'ring');

-- A role sees the streams that it has rights on, and only an owner changes stages.
CREATE ROLE regress_auditor;
SET ROLE regress_auditor;
SELECT count(*) AS audited FROM stream_ring.audit;
SELECT count(*) AS dumped FROM jsonb_array_elements(stream_ring_internal.save_budget('streams.chosen'::regclass));
RESET ROLE;
GRANT SELECT ON streams.chosen TO regress_auditor;
SET ROLE regress_auditor;
SELECT stream, count(*) FROM stream_ring.audit GROUP BY 1;
SELECT stream_ring.declare_stage('chosen', 'queue', 1);
SELECT stream_ring.drop_stage('chosen', 'window');
INSERT INTO stream_ring._budget_entry VALUES ('chosen', 'window', NULL);
RESET ROLE;
GRANT pg_monitor TO regress_auditor;
ALTER TABLE streams.chosen OWNER TO regress_auditor;
SET ROLE regress_auditor;
SELECT stream, count(*) FROM stream_ring.audit GROUP BY 1 ORDER BY 1;
SELECT stream_ring.drop_stage('chosen', 'window');
SELECT point FROM pg_temp.stages;
RESET ROLE;

-- Stages go with their stream.
SELECT stream_ring.drop_stream('chosen'), stream_ring.drop_stream('defaulted');
SELECT count(*) FROM stream_ring._budget;
DROP ROLE regress_auditor;
