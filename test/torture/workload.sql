-- What the checker's workers run.  Every publish and every delivery is written
-- to an ordinary table in the same transaction, so PostgreSQL itself says what
-- committed.  A worker that sees a guarantee broken raises TT001.

CREATE SCHEMA torture;
SET search_path = torture, stream_ring;
CREATE ROLE guest;

CREATE TABLE stream (
  name text PRIMARY KEY,
  durable boolean NOT NULL,
  on_full text NOT NULL,
  max_bytes bigint NOT NULL,
  max_events bigint,
  retention_seconds double precision NOT NULL,
  dedupe_ids bigint NOT NULL,
  compression text NOT NULL,
  granted boolean NOT NULL DEFAULT false,
  -- Where the previous round ended.
  last_seq bigint NOT NULL DEFAULT 0,
  last_time timestamptz NOT NULL DEFAULT '-infinity');

-- 'reader' keeps its own position; 'plain' and 'shared' are named consumers.
CREATE TABLE follower (
  stream text, name text,
  after_seq bigint NOT NULL DEFAULT 0,
  lost_before bigint NOT NULL DEFAULT 0,
  PRIMARY KEY (stream, name));

CREATE TABLE account (id integer PRIMARY KEY, version bigint NOT NULL DEFAULT 0);
INSERT INTO account SELECT generate_series(0, 7);

-- Ids rise in the order that a transaction publishes.
CREATE TABLE event (
  id bigint PRIMARY KEY, txn bigint NOT NULL, stream text NOT NULL, key text NOT NULL,
  size integer NOT NULL, account integer, version bigint, dedupe_id bigint);

CREATE TABLE delivery (
  turn bigint GENERATED ALWAYS AS IDENTITY,
  stream text NOT NULL, follower text NOT NULL, seq bigint NOT NULL,
  published_at timestamptz NOT NULL, id bigint NOT NULL, missed bigint NOT NULL);

-- Dedupe ids that committed in earlier rounds.
CREATE TABLE used_id (stream text, dedupe_id bigint, PRIMARY KEY (stream, dedupe_id));

-- What clients printed: unlike a delivery, it outlives a crash in mid-transaction.
CREATE TABLE sighting (stream text, seq bigint, id bigint);

CREATE FUNCTION require(holds boolean, promise text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
  IF holds IS NOT TRUE THEN
    RAISE '%', promise USING ERRCODE = 'TT001';
  END IF;
  RETURN true;
END $$;

CREATE FUNCTION payload(id bigint, size integer) RETURNS text LANGUAGE sql IMMUTABLE
RETURN '[' || id::text || ',"' || left(repeat(md5(id::text), size / 32 + 1), size) || '"]';

CREATE FUNCTION id_of(payload text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN substr(split_part(payload, ',', 1), 2)::bigint;

CREATE PROCEDURE make(target text) LANGUAGE sql AS $$
  SELECT create_stream(name, retention_seconds, max_bytes, max_events, on_full,
                       durable => durable, dedupe_ids => dedupe_ids, compression => compression, two_phase => true)
  FROM stream WHERE name = target;
  SELECT create_consumer(target, 'plain', on_gap => 'skip');
  SELECT create_consumer(target, 'shared', on_gap => 'skip', partitions => 4, max_attempts => 1000000,
                         backoff_seconds => 0.002, max_backoff_seconds => 0.02);
  INSERT INTO follower VALUES (target, 'reader'), (target, 'plain'), (target, 'shared');
$$;

-- With an account, the transaction changes that row, which fixes its order.
CREATE FUNCTION put(target text, txn bigint, part integer, events integer, size integer,
                    account integer DEFAULT NULL, first_dedupe_id bigint DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  new_version bigint;
  batch event[];
BEGIN
  UPDATE account a SET version = version + 1 WHERE a.id = put.account RETURNING version INTO new_version;
  batch := ARRAY(
    SELECT (txn * 100000 + part * 10000 + n, txn, target, 'k' || (txn + n) % 7, size * (1 + n % 3) / 3,
            account, new_version, first_dedupe_id + n % 15)::event
    FROM generate_series(1, events) n);

  IF txn % 3 = 0 THEN
    PERFORM publish(target, payload(e.id, e.size), e.key, e.dedupe_id) FROM unnest(batch) e;
  ELSIF first_dedupe_id IS NOT NULL THEN
    PERFORM publish_batch(target, array_agg(payload(e.id, e.size)), array_agg(e.key), array_agg(e.dedupe_id))
    FROM unnest(batch) e;
  ELSIF txn % 3 = 1 THEN
    PERFORM publish_batch(target, array_agg(payload(e.id, e.size)), array_agg(e.key)) FROM unnest(batch) e;
  ELSE
    EXECUTE format('INSERT INTO streams.%I (key, payload) SELECT key, payload(id, size)::json FROM unnest($1)',
                   target) USING batch;
  END IF;
  INSERT INTO event SELECT * FROM unnest(batch);
END $$;

-- Stable, so that it looks for the event with the snapshot that read it.
CREATE FUNCTION accept(target text, seq bigint, key text, body text) RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
DECLARE
  e event;
BEGIN
  SELECT * INTO e FROM event WHERE id = id_of(body) AND stream = target;
  PERFORM require(FOUND, format('uncommitted: %s gave event %s at %s', target, id_of(body), seq));
  PERFORM require(key = e.key AND body = payload(e.id, e.size), format('torn: %s at %s', target, seq));
  RETURN e.id;
END $$;

-- A worker's transaction begins with this, so that none ends between a dump of its consumer and the restore.
CREATE FUNCTION keep_dumps_out(target text) RETURNS void LANGUAGE sql AS $$
  SELECT pg_advisory_xact_lock_shared(2, hashtext(target));
$$;

-- One step of a follower.  Returns how many events it got.
CREATE FUNCTION take(target text, who text, events integer) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
  reached bigint;
  held bigint;
  taken bigint;
BEGIN
  IF who = 'reader' THEN
    -- The stream's lock comes first, in case it is being replaced.
    PERFORM last_seq(target);
    SELECT after_seq INTO reached FROM follower WHERE (stream, name) = (target, who) FOR UPDATE;
    WITH got AS (
      INSERT INTO delivery (stream, follower, seq, published_at, id, missed)
      SELECT target, who, seq, published_at, accept(target, seq, key, payload), missed
      FROM read_text(target, reached, events, on_gap => 'skip') RETURNING seq)
    SELECT count(*), coalesce(max(seq), reached) INTO taken, reached FROM got;
    UPDATE follower SET after_seq = reached WHERE (stream, name) = (target, who);
  ELSIF who = 'plain' THEN
    WITH got AS (
      INSERT INTO delivery (stream, follower, seq, published_at, id, missed)
      SELECT target, who, seq, published_at, accept(target, seq, key, payload), missed
      FROM consume_text(target, who, events, auto_ack => events % 2 = 1) RETURNING seq)
    SELECT count(*), max(seq) INTO taken, reached FROM got;
    PERFORM ack(target, who, reached) WHERE events % 2 = 0;
  ELSE
    PERFORM keep_dumps_out(target);
    WITH claimed AS (SELECT * FROM claim_text(target, who, events)),
    got AS (
      INSERT INTO delivery (stream, follower, seq, published_at, id, missed)
      SELECT target, who, seq, published_at, accept(target, seq, key, payload), missed FROM claimed)
    SELECT count(*), max(lease) INTO taken, held FROM claimed;
    PERFORM ack_lease(target, who, held) WHERE taken > 0;
  END IF;
  RETURN taken;
END $$;

-- A worker that commits its claim first, under a lease short enough to lose.
CREATE PROCEDURE take_leased(target text, events integer, outcome text) LANGUAGE plpgsql AS $$
DECLARE
  held bigint;
  got delivery[];
  done integer;
BEGIN
  PERFORM keep_dumps_out(target);
  SELECT max(lease),
         array_agg((0, target, 'shared', seq, published_at, accept(target, seq, key, payload), missed)::delivery)
  INTO held, got FROM claim_text(target, 'shared', events, 0.01);
  COMMIT;
  IF held IS NULL OR outcome = 'abandon' THEN
    RETURN;
  END IF;
  PERFORM keep_dumps_out(target);
  done := CASE WHEN outcome = 'ack' THEN cardinality(got) WHEN outcome IN ('part', 'name') THEN cardinality(got) / 2 ELSE 0 END;
  INSERT INTO delivery (stream, follower, seq, published_at, id, missed)
  SELECT stream, follower, seq, published_at, id, missed FROM unnest(got[:done]);
  IF outcome = 'name' THEN
    PERFORM nack(target, 'shared', held, 0.1, 'failed', got[done + 1].seq);
  ELSIF outcome = 'nack' THEN
    PERFORM nack(target, 'shared', held);
  ELSIF done = 0 THEN
    PERFORM release(target, 'shared', held);
  ELSE
    PERFORM ack_lease(target, 'shared', held, got[done].seq);
  END IF;
END $$;

-- A worker that adds to its lease, and ends the events one by one, in no order.
-- Their keys all differ.  Those that it leaves are released, or expire.
CREATE PROCEDURE take_singly(target text, events integer, luck integer) LANGUAGE plpgsql AS $$
DECLARE
  held bigint;
  got delivery[];
  d delivery;
BEGIN
  FOR turn IN 1..2 LOOP
    PERFORM keep_dumps_out(target);
    SELECT coalesce(max(lease), held),
           got || array_agg((0, target, 'shared', seq, published_at, accept(target, seq, key, payload), missed)::delivery)
    INTO held, got FROM claim_text(target, 'shared', events, 0.05, held, max_per_key => 1);
    COMMIT;
  END LOOP;
  FOREACH d IN ARRAY ARRAY(SELECT g FROM unnest(got) g ORDER BY hashint8(g.seq + luck)) LOOP
    PERFORM keep_dumps_out(target);
    CASE (d.seq + luck) % 7
      WHEN 0 THEN PERFORM nack_event(target, 'shared', held, d.seq, 'failed');
      WHEN 1 THEN PERFORM snooze_event(target, 'shared', held, d.seq, 0.02);
      WHEN 2 THEN NULL;
      ELSE
        PERFORM require(ack_events(target, 'shared', held, ARRAY[d.seq]) = 1, format('duplicated: %s at %s', target, d.seq));
        INSERT INTO delivery (stream, follower, seq, published_at, id, missed)
        VALUES (d.stream, d.follower, d.seq, d.published_at, d.id, d.missed);
    END CASE;
    IF luck % 5 = 0 THEN ROLLBACK; ELSE COMMIT; END IF;
  END LOOP;
  PERFORM release(target, 'shared', held) WHERE held IS NOT NULL AND luck % 3 > 0;
END $$;

-- Changes the number of partitions, and perhaps passes the consumer through a dump.
CREATE FUNCTION repartition(target text, partitions integer, through_dump boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  relid CONSTANT oid := format('streams.%I', target)::regclass;
  items jsonb[];
BEGIN
  PERFORM pg_advisory_xact_lock(2, hashtext(target)) WHERE through_dump;
  PERFORM alter_consumer(target, 'shared', partitions => partitions);
  items := ARRAY(SELECT i FROM stream_ring_internal.save_consumers(relid) i WHERE through_dump AND i->>'consumer' = 'shared');
  PERFORM stream_ring_internal.restore_consumer(relid, item) FROM unnest(items) item;
END $$;

-- Gives a publisher a moment to stop at its fault point, behind advisory lock 0.
CREATE FUNCTION await_straggler() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  FOR attempt IN 1..20 LOOP
    EXIT WHEN EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND objid = 0 AND NOT granted);
    PERFORM pg_sleep(0.005);
  END LOOP;
END $$;

CREATE FUNCTION glimpse(target text) RETURNS SETOF sighting LANGUAGE sql AS $$
  SELECT target, seq, id_of(payload) FROM read_text(target, max_events => 100000, on_gap => 'skip')
  ORDER BY seq DESC LIMIT 8
$$;

-- Changes of settings take this lock, so an observer knows which ones apply.
CREATE FUNCTION settings(target text) RETURNS stream LANGUAGE sql AS $$
  SELECT pg_advisory_xact_lock(hashtext(target));
  SELECT * FROM stream WHERE name = target;
$$;

CREATE FUNCTION resize(target text, bytes bigint) RETURNS void LANGUAGE sql AS $$
  SELECT settings(target);
  SELECT alter_stream(target, max_bytes => bytes);
  UPDATE stream SET max_bytes = bytes WHERE name = target;
$$;

CREATE FUNCTION trim_half(target text) RETURNS void LANGUAGE sql AS $$
  SELECT settings(target);
  SELECT trim_stream(target, percentile_disc(0.5) WITHIN GROUP (ORDER BY seq))
  FROM read_text(target, on_gap => 'skip') HAVING count(*) > 0;
$$;

-- GRANT locks no table, so PostgreSQL fails a VACUUM FULL that meets one.  The
-- managers take turns at the two by an advisory lock.
CREATE FUNCTION toggle_grant(target text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM pg_advisory_xact_lock(1, 1);
  EXECUTE format(CASE WHEN (settings(target)).granted THEN 'REVOKE SELECT ON streams.%I FROM guest'
                      ELSE 'GRANT SELECT ON streams.%I TO guest' END, target);
  UPDATE stream SET granted = NOT granted WHERE name = target;
END $$;

CREATE FUNCTION recreate(target text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM settings(target);
  PERFORM drop_stream(target);
  DELETE FROM event WHERE stream = target;
  DELETE FROM delivery WHERE stream = target;
  DELETE FROM follower WHERE stream = target;
  -- The new stream's numbers go on from the old one's.
  UPDATE stream SET granted = DEFAULT, last_time = DEFAULT,
                    last_seq = coalesce(stream_ring_internal.last_seq_of_dropped(target), 0)
  WHERE name = target;
  CALL make(target);
END $$;

CREATE FUNCTION guest_may(command text) RETURNS boolean LANGUAGE plpgsql SET role = guest AS $$
BEGIN
  EXECUTE command;
  RETURN true;
EXCEPTION WHEN insufficient_privilege THEN
  RETURN false;
END $$;

-- The guarantees that must hold at every moment: the bounds, and privacy.
CREATE FUNCTION observe(target text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  s stream := settings(target);
  began timestamptz := clock_timestamp();
  held record;
BEGIN
  -- max_bytes counts stored bytes, which a reader can add up only if they are raw.
  SELECT count(*) AS events,
         coalesce(sum(octet_length(key) + octet_length(payload)) FILTER (WHERE s.compression = 'none'), 0) AS bytes,
         min(published_at) AS oldest
  INTO held FROM read_text(target, max_events => 1000000, on_gap => 'skip');
  PERFORM require(greatest(d.bytes, held.bytes) <= s.max_bytes,
                  format('unbounded: %s holds %s bytes of %s', target, greatest(d.bytes, held.bytes), s.max_bytes)),
          require(s.max_events IS NULL OR greatest(d.events, held.events) <= s.max_events,
                  format('unbounded: %s holds %s events', target, greatest(d.events, held.events)))
  FROM depth d WHERE d.stream = target;
  PERFORM require(held.oldest >= began - s.retention_seconds * interval '1 s',
                  format('unbounded: %s served an expired event', target))
  WHERE held.events > 0 AND s.on_full <> 'reject';
  PERFORM require(pg_relation_size(format('streams.%I', target)) <= s.max_bytes * 1.02 + 1024 * 1024,
                  format('unbounded: the file of %s', target));
  PERFORM require(greatest(used_bytes, reserved_bytes) <= pool_bytes, 'unbounded: the pool') FROM memory;

  PERFORM require(guest_may(format('SELECT stream_ring.read(%L, NULL, 1, on_gap => ''skip'')', target)) = s.granted,
                  format('not private: reading %s does not follow GRANT', target));
  PERFORM require(NOT guest_may(format('SELECT stream_ring.publish(%L, ''0'')', target)),
                  format('not private: anyone can publish to %s', target));
END $$;
