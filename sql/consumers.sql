-- Named consumers: positions, seeks, lag and loss.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql

SELECT create_stream('con');
CREATE TEMP VIEW progress AS
SELECT consumer, acked_seq, on_gap, last_ack_at IS NOT NULL AS has_acked, lag_events, lag_bytes > 0 AS lag_bytes,
       delivery_age > '0' AS aged, lost_events
FROM consumers JOIN delivery_age USING (stream, consumer) WHERE stream = 'con' ORDER BY 1;
CREATE TEMP VIEW gaps AS
SELECT consumer, first_seq, last_seq, events, reason FROM eviction_gaps WHERE stream = 'con' AND consumer IS NOT NULL ORDER BY 1, 2;

SELECT pg_temp.fill('con', 105);
SELECT create_consumer('con', 'a'), create_consumer('con', 'z', 'latest', 'skip');
SELECT create_consumer('con', 'a', 'latest', if_not_exists => true);
TABLE progress;

-- consume moves nothing; an ack of the last event read loses none after it.
SELECT min(seq), max(seq) FROM consume('con', 'a', 100);
SELECT min(seq), max(seq), ack('con', 'a', max(seq)) FROM consume('con', 'a', 100);
SELECT min(seq), max(seq) FROM consume('con', 'a', max_bytes => 16, auto_ack => true);
SELECT min(seq), max(seq) FROM consume_text('con', 'a');
SELECT ack('con', 'a', NULL), ack('con', 'a', 1), wait_for('con', 'a'), wait_for('con', 'z', 0.01);
TABLE progress;

-- Positions follow the transaction.
BEGIN;
SELECT ack('con', 'a', 103), drop_consumer('con', 'z'), create_consumer('con', 'new');
ROLLBACK;
BEGIN;
SELECT ack('con', 'a', 103);
SAVEPOINT s;
SELECT array_agg(seq) FROM consume('con', 'a', auto_ack => true);
ROLLBACK TO s;
SELECT array_agg(seq) FROM consume('con', 'a');
COMMIT;
TABLE progress;

SELECT publish('con', '106');
SELECT seek('con', 'a', 10), seek('con', 'a', start_at => 'latest'), seek('con', 'a', start_at => 'earliest'),
       seek('con', 'a', since => (SELECT published_at FROM streams.con WHERE seq = 106)), seek('con', 'a', 0);
SELECT pg_temp.try('SELECT ' || call) FROM string_to_table(
$$create_consumer('con', 'a')
create_consumer('con', NULL)
create_consumer('con', '')
create_consumer('con', 'b', 'middle')
create_consumer('con', 'b', on_gap => 'ignore')
create_consumer('con', 'b', owner => 'regress_nobody')
create_consumer('con', 'b', max_attempts => 3)
consume('con', 'A')
consume('con', 'a', 0)
consume_bytea('con', 'a')
claim('con', 'a')
ack('con', 'a', 107)
ack('con', 'b', NULL)
seek('con', 'a')
seek('con', 'a', 1, start_at => 'latest')
seek('con', 'a', 107)
seek('con', 'a', -1)
wait_for('con', 'b')
alter_consumer('con', 'b', 'skip')
drop_consumer('con', 'b')$$, E'\n') call;
SELECT drop_consumer('con', 'b', if_exists => true);
SELECT drop_stream('con');
DELETE FROM _dropped_stream;  -- so that its numbers start at 1 again
SELECT create_stream('con', compression => 'none');

-- Loss shows without a read, apart from lag, and with the times to backfill.
SELECT create_consumer('con', 'strict'), create_consumer('con', 'skips', on_gap => 'skip'), create_consumer('con', 'blind');
CALL pg_temp.batches('con', 5);
CREATE TEMP TABLE times AS SELECT seq, published_at FROM streams.con;
SELECT count(ack('con', consumer, 1)) FROM progress;
SELECT alter_stream('con', max_events => 1);
TABLE progress;
CREATE TEMP VIEW gap_times AS
SELECT consumer, reason, first_published_at <= f.published_at AND last_published_at >= l.published_at AS covers,
       detected_at BETWEEN l.published_at AND clock_timestamp() AS detected
FROM eviction_gaps g JOIN times f ON f.seq = first_seq JOIN times l ON l.seq = last_seq WHERE stream = 'con' ORDER BY 1;
TABLE gap_times;
SELECT * FROM consume('con', 'strict');
SELECT seq, missed FROM consume('con', 'skips', auto_ack => true);

-- Neither a seek nor an ack hides it, and going back does not count it twice.
SELECT seek('con', 'strict', start_at => 'earliest'), ack('con', 'blind', 5);
SELECT seq, missed FROM consume('con', 'strict', auto_ack => true);
TABLE progress;
TABLE gaps;
TABLE gap_times;
SELECT seek('con', 'skips', 1);
SELECT seq FROM consume('con', 'skips', auto_ack => true);
SELECT lost_events FROM progress WHERE consumer = 'skips';
SELECT drop_consumer('con', 'skips'), drop_consumer('con', 'blind');

-- Each reason has its own range; adjacent ranges of one reason merge.
CALL pg_temp.batches('con', 3);
SELECT trim_stream('con', 8), alter_stream('con', max_bytes => 65536, reset => '{max_events}');
CALL pg_temp.batches('con', 3, 1, 40000);
SELECT alter_stream('con', retention_seconds => 0.01), pg_sleep(0.02);
SELECT alter_stream('con', retention_seconds => 3600), alter_consumer('con', 'strict', on_gap => 'skip');
TABLE gaps;
SELECT publish('con', '12');
SELECT seq, missed FROM consume('con', 'strict', auto_ack => true);
TABLE gaps;
TABLE progress;

-- A new consumer has lost nothing, even under an old name.
SELECT drop_consumer('con', 'strict'), create_consumer('con', 'strict');
TABLE progress;
TABLE gaps;

-- What was delivered and then evicted before its ack is not lost.
SELECT alter_stream('con', max_events => 2);
SELECT array_agg(seq) FROM consume('con', 'strict');
SELECT pg_temp.fill('con', 2);
SELECT ack('con', 'strict', 12);
TABLE progress;
TABLE gaps;

-- The list of gaps is bounded, and the count stays exact.
SELECT alter_consumer('con', 'strict', on_gap => 'skip'), alter_stream('con', max_events => 1), ack('con', 'strict', 14);
SELECT lost_events AS lost FROM progress \gset
DO $$
BEGIN
  FOR i IN 1 .. 300 LOOP
    CALL pg_temp.batches('con', 2);
    PERFORM consume('con', 'strict', auto_ack => true);
  END LOOP;
END $$;
SELECT lost_events - :lost AS lost, (SELECT count(*) BETWEEN 1 AND 100 FROM gaps) AS bounded FROM progress;

DROP VIEW gaps, progress, gap_times;
SELECT 'streams.con'::regclass::oid AS relid \gset
DROP TABLE streams.con;
SELECT count(*) AS left_behind FROM _consumer WHERE stream = :relid;
