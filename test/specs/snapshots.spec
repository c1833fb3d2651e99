# A reader never gets an event whose transaction its snapshot cannot see.

setup
{
  SELECT stream_ring.create_stream('disk'), stream_ring.create_stream('memory', max_bytes => 65536, durable => false);
  SELECT stream_ring.create_consumer('disk', 'c'), stream_ring.create_consumer('memory', 'c', partitions => 1);
  CREATE TABLE orders (id int);
}
teardown { DROP TABLE streams.disk, streams.memory, orders; }

session writer
step begin { BEGIN; }
step write { INSERT INTO orders SELECT 1 FROM stream_ring.publish('disk', '1') a, stream_ring.publish('memory', '1') b; }
step commit { COMMIT; }

# This one takes no transaction id.
step publish { SELECT FROM stream_ring.publish('memory', '2'); }

session reader
step later_commit { SELECT FROM pg_current_xact_id(); }
step read_committed { BEGIN ISOLATION LEVEL READ COMMITTED; }
step repeatable_read { BEGIN ISOLATION LEVEL REPEATABLE READ; }
step serializable { BEGIN ISOLATION LEVEL SERIALIZABLE; }
step look
{
  SELECT (SELECT count(*) FROM orders) AS orders,
         (SELECT count(*) FROM stream_ring.read('disk')) AS read, (SELECT count(*) FROM streams.disk) AS scan,
         (SELECT count(*) FROM stream_ring.consume('disk', 'c')) AS consume,
         (stream_ring.read_batch('memory')).events AS memory, (SELECT count(*) FROM streams.memory) AS memory_scan;
}
step claim { SELECT count(*) FROM stream_ring.claim('memory', 'c'); }
step snapshot { SELECT FROM orders; }
step end { COMMIT; }

permutation write read_committed look write publish look claim end
permutation write repeatable_read look write publish look claim end look
permutation write serializable look write publish look claim end look
permutation publish repeatable_read snapshot publish look end look

# The writer is among the transactions that the snapshot lists as running.
permutation begin write later_commit repeatable_read look commit look end look
