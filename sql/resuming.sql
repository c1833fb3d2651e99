-- Getting past a gap costs no event, repeats none, and erases no loss.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\set VERBOSITY default

-- A delivery that was rolled back does not make its events any less lost.
SELECT FROM create_stream('undone', max_events => 2), create_consumer('undone', 'c');
SELECT FROM publish_batch('undone', '[1, 2]');
BEGIN;
SELECT count(*) FROM consume('undone', 'c');
ROLLBACK;
SELECT FROM publish_batch('undone', '[3, 4]');
SELECT skip_gap('undone', 'c') AS lost, skip_gap('undone', 'c') AS again;
SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'undone';

-- One key parks and loses its event, and stops there.  The other's work stays done.
SELECT FROM create_stream('parked'), create_consumer('parked', 'c', partitions => 2, max_attempts => 1);
SELECT FROM publish_batch('parked', '[1, 2]', '{a, b}');
SELECT FROM nack('parked', 'c', (SELECT lease FROM claim('parked', 'c')));
SELECT ack_lease('parked', 'c', lease), seq FROM claim('parked', 'c');
SELECT FROM trim_stream('parked', 1), publish_batch('parked', '[3, 4]', '{a, b}');
SELECT ack_lease('parked', 'c', lease), seq FROM claim('parked', 'c');
SELECT count(*) FROM claim('parked', 'c');
SELECT skip_gap('parked', 'c');
SELECT seq, missed FROM claim('parked', 'c');
SELECT count(*) FROM claim('parked', 'c');

-- A claim meets a gap while another key still has events before it.
SELECT FROM create_stream('delayed', max_events => 4, on_full => 'drop_newest'),
            create_consumer('delayed', 'c', partitions => 2);
SELECT FROM publish_batch('delayed', '[1, 2, 3, 4, 5, 6]', '{a, b, a, b, a, b}');
SELECT nack('delayed', 'c', max(lease), 60), array_agg(seq) FROM claim('delayed', 'c');
SELECT ack_lease('delayed', 'c', max(lease)), array_agg(seq) FROM claim('delayed', 'c');
SELECT seq FROM claim('delayed', 'c');
SELECT skip_gap('delayed', 'c');
SELECT count(*) FROM claim('delayed', 'c');
SELECT lag_events, lost_events FROM delivery_age WHERE stream = 'delayed';

-- Evicted events that were done are no gap, and a later loss waits its turn.
SELECT FROM create_stream('early', max_events => 2, on_full => 'drop_newest'),
            create_consumer('early', 'c', partitions => 2);
SELECT FROM publish_batch('early', '[1, 2]', '{k, k}');
SELECT FROM ack_lease('early', 'c', (SELECT max(lease) FROM claim('early', 'c')));
SELECT FROM publish_batch('early', '[3, 4, 5]', '{k, k, k}');
SELECT ack_lease('early', 'c', max(lease)), array_agg(seq) FROM claim('early', 'c');
SELECT seq FROM claim('early', 'c');

-- Acknowledging none of a lease is a failed attempt.
SELECT FROM create_stream('stuck'), create_consumer('stuck', 'c', partitions => 1, max_attempts => 2, backoff_seconds => 0);
SELECT FROM publish('stuck', '1');
SELECT ack_lease('stuck', 'c', lease, seq - 1), attempt FROM claim('stuck', 'c');
SELECT ack_lease('stuck', 'c', lease, seq - 1), attempt FROM claim('stuck', 'c');
SELECT parked FROM held_keys WHERE stream = 'stuck';

-- Dead letters do not follow a name to an owner who may not read them.
CREATE ROLE regress_squatter;
SELECT FROM create_stream('letters');
SELECT FROM alter_consumer('stuck', 'c', dead_letter => 'letters');
ALTER TABLE streams.letters OWNER TO regress_squatter;
SELECT count(*) FROM claim('stuck', 'c');
SELECT count(*) AS letters FROM streams.letters;
GRANT SELECT ON streams.stuck TO regress_squatter;
SELECT count(*) FROM claim('stuck', 'c');
SELECT count(*) AS letters FROM streams.letters;

SELECT FROM unnest('{undone, parked, delayed, early, stuck, letters}'::text[]) AS name, drop_stream(name);
DROP ROLE regress_squatter;
