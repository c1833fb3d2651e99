-- redrive takes only letters that the consumer sent, and erase finds letters wherever they have gone.
\getenv srcdir PG_ABS_SRCDIR
\i :srcdir/sql/include/setup.sql
\set VERBOSITY terse
\pset tuples_only on
\pset format unaligned

-- Fails each event that a consumer has, and returns how many.
CREATE FUNCTION pg_temp.fail(stream text) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
  failed int := 0;
BEGIN
  LOOP
    PERFORM nack(stream, 'w', lease) FROM claim_text(stream, 'w', 1);
    EXIT WHEN NOT FOUND;
    failed := failed + 1;
  END LOOP;
  RETURN failed;
END $$;
SELECT create_stream('lt'), create_stream('lt_dead', payload_type => 'text'), create_stream('lt_deader');
SELECT create_consumer('lt', 'w', partitions => 1, max_attempts => 1, dead_letter => 'lt_dead');
SELECT stream, bound, verdict FROM audit WHERE stream ~ '^lt' AND point = 'letter digests';

-- A letter is repeated, and repeated with another payload, number, key and headers.
SELECT publish('lt', '"real"', 'a', headers => '{"h": 1.50}');
SELECT pg_temp.fail('lt');
SELECT count(publish('lt_dead', f.payload, f.key, headers => f.headers::text))
FROM streams.lt_dead l, LATERAL (VALUES (replace(l.payload, 'real', 'forged'), l.key, l.headers),
                                        (replace(l.payload, '"seq": 1', '"seq": 7'), l.key, l.headers),
                                        (l.payload, 'b', l.headers), (l.payload, l.key, '{"h": 2}')) f (payload, key, headers);
SELECT redrive('lt', 'w');
SELECT seq, key, payload, headers, ack_lease('lt', 'w', lease) FROM claim('lt', 'w');
SELECT publish('lt_dead', payload, key, headers => headers::text) FROM streams.lt_dead WHERE seq = 1;
SELECT redrive('lt', 'w');

-- Erased letters are not passed over in silence, and leave no digest.
SELECT publish_batch('lt', '["gone", "stays"]', keys => '{c,d}');
SELECT pg_temp.fail('lt');
SELECT erase('lt', 'c');
SELECT seq FROM _letter WHERE stream = 'streams.lt'::regclass;
SELECT redrive('lt', 'w');
SELECT seq, ack_lease('lt', 'w', lease) FROM claim('lt', 'w');

-- A dump of release 1.1.0 has no record of letters.  Those until its restore count, and no later ones.
SELECT publish('lt', '"old"', 'e');
SELECT pg_temp.fail('lt');
SELECT count(stream_ring_internal.restore_consumer_2('streams.lt'::regclass, item))
FROM unnest(ARRAY(SELECT jsonb_set(jsonb_set(i, '{position,partitions}', '1'), '{position,acked_seq}', '4')
                  FROM stream_ring_internal.save_consumers('streams.lt'::regclass) i WHERE i->>'kind' = 'consumer')) item;
SELECT publish('lt_dead', replace(payload, '"seq": 4', '"seq": 2'), key) FROM streams.lt_dead WHERE key = 'e';
SELECT redrive('lt', 'w');
SELECT seq, payload, ack_lease('lt', 'w', lease) FROM claim('lt', 'w');

-- The record is bounded.
SELECT publish_batch('lt', '["secret", "secret"]', keys => '{f,g}');
SELECT nack('lt', 'w', lease) FROM claim('lt', 'w', 1);
UPDATE _letter SET number = 200000 WHERE stream = 'streams.lt'::regclass AND seq = 5;
SELECT pg_temp.fail('lt');
SELECT seq, number FROM _letter WHERE stream = 'streams.lt'::regclass ORDER BY number;

-- The consumer is gone.  The letter of f has a letter of its own, and that of g is only in a hold.
SELECT drop_consumer('lt', 'w');
SELECT create_consumer('lt_dead', 'w', partitions => 1, max_attempts => 1, dead_letter => 'lt_deader');
SELECT seek('lt_dead', 'w', last_seq('lt_dead') - 2);
SELECT nack('lt_dead', 'w', lease) FROM claim_text('lt_dead', 'w', 1);
SELECT alter_consumer('lt_dead', 'w', max_attempts => 5), pg_temp.fail('lt_dead');
SELECT erase('lt', 'f');
SELECT key, payload IS NULL FROM streams.lt_dead WHERE key = 'f' UNION ALL SELECT key, payload IS NULL FROM streams.lt_deader;
SELECT alter_stream('lt_dead', max_events => 1), publish('lt_dead', 'newer');
SELECT erase('lt', 'g');
SELECT key, text_payload IS NULL FROM _held WHERE stream = 'streams.lt_dead'::regclass;

SELECT drop_stream('lt'), drop_stream('lt_dead'), drop_stream('lt_deader');
