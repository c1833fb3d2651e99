-- What the libraries in clients/ have in common.  Each call is one round trip,
-- and keeps no state in its backend, so that it works through a pooler.
--
-- Events come in one form, whatever the stream's payload_type, which is their
-- kind.  Every value is a string or a number, and a bytea payload is in hex.

CREATE FUNCTION stream_ring_internal.payload_kind(stream text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN (SELECT a.atttypid::regtype::text FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
          WHERE c.relnamespace = 'streams'::regnamespace AND c.relname = stream::name AND a.attname = 'payload');
END
$$;
COMMENT ON FUNCTION stream_ring_internal.payload_kind IS 'internal: a stream''s payload_type, or NULL if there is no such stream';

CREATE FUNCTION client_string(stream text, string text) RETURNS text
LANGUAGE sql STABLE
RETURN CASE stream_ring_internal.payload_kind(stream) WHEN 'json' THEN to_json(string)::text ELSE string END;
COMMENT ON FUNCTION client_string IS 'for the client libraries: a string as a payload of the stream';

CREATE FUNCTION client_wait(streams text[], consumers text[], timeout_seconds seconds_arg, leases text[])
RETURNS text AS 'MODULE_PATHNAME', 'sr_client_wait' LANGUAGE C;
COMMENT ON FUNCTION client_wait IS 'for the client libraries: wait_for, with a lease or 0 for each consumer; returns a digit for each, 1 if it has work';

-- An exception's message may have a NUL, or a character that the database lacks.
CREATE FUNCTION stream_ring_internal.error_text(utf8 bytea) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN convert_from(utf8, 'UTF8');
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
  RETURN encode(utf8, 'escape');
END
$$;
COMMENT ON FUNCTION stream_ring_internal.error_text IS 'internal: any bytes, as text that can be stored';

CREATE FUNCTION stream_ring_internal.leased_keys(stream text, consumer text, lease bigint) RETURNS TABLE (seq bigint, key text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF stream_ring_internal.payload_kind(stream) = 'bytea' THEN
    RETURN QUERY SELECT e.seq, e.key FROM stream_ring.leased_bytea(stream, consumer, lease) e;
  ELSE
    RETURN QUERY SELECT e.seq, e.key FROM stream_ring.leased_text(stream, consumer, lease) e;
  END IF;
END
$$;
COMMENT ON FUNCTION stream_ring_internal.leased_keys IS 'internal: the events that a lease has';

-- A worker tells how its jobs have ended, and gets up to max_events more.  With 0 its
-- lease is only extended, and with -1 it ends.  failures is an array of objects.
--
-- After a lost reply the worker cannot know what was done.  It then repeats its news, and
-- gives all the other events that it has as in_hand.  News that is stale is passed over,
-- and events that the worker does not know of go back, with no attempt used.
CREATE FUNCTION client_exchange(
  stream text, consumer text, worker text, own_lease bigint, lease_seconds double precision,
  done bigint[], failures json, in_hand bigint[], max_events integer, max_per_key integer)
RETURNS TABLE (seq bigint, published_at double precision, key text, kind text, payload text, headers text, missed bigint,
               txn bigint, last_in_txn boolean, attempt integer, lease bigint)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  stream_kind CONSTANT text := stream_ring_internal.payload_kind(stream);
  present bigint[];
  news record;
BEGIN
  IF in_hand IS NOT NULL AND own_lease IS NULL THEN
    PERFORM stream_ring.release(l.stream, l.consumer, l.lease) FROM stream_ring.leases l
    WHERE l.stream = client_exchange.stream AND l.consumer = client_exchange.consumer AND l.worker = client_exchange.worker;
  ELSIF in_hand IS NOT NULL THEN
    present := ARRAY(SELECT e.seq FROM stream_ring_internal.leased_keys(stream, consumer, own_lease) e);
    done := ARRAY(SELECT unnest(done) INTERSECT SELECT unnest(present));
  END IF;

  IF done <> '{}' THEN
    PERFORM stream_ring.ack_events(stream, consumer, own_lease, done);
  END IF;
  IF failures IS NOT NULL THEN
    FOR news IN SELECT * FROM json_to_recordset(failures) f (seq bigint, error text, seconds double precision, final boolean)
                WHERE present IS NULL OR f.seq = ANY (present) ORDER BY f.seq DESC
    LOOP
      IF news.error IS NULL THEN
        PERFORM stream_ring.snooze_event(stream, consumer, own_lease, news.seq, news.seconds);
      ELSE
        PERFORM stream_ring.nack_event(stream, consumer, own_lease, news.seq,
                                       stream_ring_internal.error_text(decode(news.error, 'hex')), news.seconds, news.final);
      END IF;
    END LOOP;
  END IF;

  IF max_events < 0 THEN
    PERFORM stream_ring.release(stream, consumer, own_lease);
    RETURN;
  ELSIF present IS NOT NULL AND EXISTS (SELECT unnest(present) EXCEPT SELECT unnest(in_hand || done)) THEN
    -- An event takes the later ones of its key along.
    FOR news IN SELECT min(e.seq) AS seq FROM stream_ring_internal.leased_keys(stream, consumer, own_lease) e
                WHERE e.seq NOT IN (SELECT unnest(in_hand)) GROUP BY e.key, CASE WHEN e.key IS NULL THEN e.seq END ORDER BY 1 DESC
    LOOP
      PERFORM stream_ring.snooze_event(stream, consumer, own_lease, news.seq, 0);
    END LOOP;
  END IF;

  IF max_events = 0 THEN
    PERFORM stream_ring.extend_lease(stream, consumer, own_lease, lease_seconds) WHERE own_lease IS NOT NULL;
  ELSIF stream_kind = 'bytea' THEN
    RETURN QUERY SELECT e.seq, date_part('epoch', e.published_at), e.key, stream_kind, encode(e.payload, 'hex'), e.headers::text, e.missed,
                        e.txn, e.last_in_txn, e.attempt, e.lease
    FROM stream_ring.claim_bytea(stream, consumer, max_events, lease_seconds, own_lease, worker, max_per_key) e;
  ELSE
    RETURN QUERY SELECT e.seq, date_part('epoch', e.published_at), e.key, stream_kind, e.payload, e.headers::text, e.missed,
                        e.txn, e.last_in_txn, e.attempt, e.lease
    FROM stream_ring.claim_text(stream, consumer, max_events, lease_seconds, own_lease, worker, max_per_key) e;
  END IF;
END
$$;
COMMENT ON FUNCTION client_exchange IS 'for the client libraries: ends some events of a lease, and claims more';

-- While a worker's function runs in a transaction, that has a cursor WITH HOLD on this.  A commit would fetch it, and so
-- fails.  The worker closes it before it acknowledges, which fails if the function has rolled the transaction back.
CREATE FUNCTION client_refuse_commit() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  RAISE invalid_transaction_termination USING MESSAGE = 'a worker''s function cannot commit the transaction that acknowledges its event',
    HINT = 'Return, and the worker commits.  Within the function, use savepoints.';
END
$$;
COMMENT ON FUNCTION client_refuse_commit IS 'for the client libraries: raises an error';

-- The last row is no event, and its seq is the next position.  Its kind is "end", or else
-- "gap" with the error's message as payload and its SQLSTATE as key.
CREATE FUNCTION client_read(stream text, after_seq bigint, since timestamptz, keys text, header_filter text, max_events integer)
RETURNS TABLE (seq bigint, published_at double precision, key text, kind text, payload text, headers text, missed bigint,
               txn bigint, last_in_txn boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  stream_kind CONSTANT text := stream_ring_internal.payload_kind(stream);
  hint text;
BEGIN
  IF stream_kind = 'bytea' THEN
    RETURN QUERY SELECT e.seq, date_part('epoch', e.published_at), e.key, stream_kind, encode(e.payload, 'hex'), e.headers::text, e.missed, e.txn, e.last_in_txn
    FROM stream_ring.read_bytea(stream, after_seq, max_events, since => since, keys => keys::json, headers => header_filter::jsonb) e;
  ELSE
    RETURN QUERY SELECT e.seq, date_part('epoch', e.published_at), e.key, stream_kind, e.payload, e.headers::text, e.missed, e.txn, e.last_in_txn
    FROM stream_ring.read_text(stream, after_seq, max_events, since => since, keys => keys::json, headers => header_filter::jsonb) e;
  END IF;
  kind := 'end';
  seq := greatest(after_seq, stream_ring.read_position(stream));
  RETURN NEXT;
EXCEPTION WHEN SQLSTATE 'SR001' OR SQLSTATE 'SR002' THEN
  GET STACKED DIAGNOSTICS key = RETURNED_SQLSTATE, payload = MESSAGE_TEXT, hint = PG_EXCEPTION_HINT;
  kind := 'gap';
  missed := substring(payload FROM '^reader lost (\d+)');
  seq := CASE key WHEN 'SR001' THEN substring(hint FROM '^Resume with after_seq => (\d+)')::bigint ELSE stream_ring.last_seq(stream) END;
  RETURN NEXT;
END
$$;
COMMENT ON FUNCTION client_read IS 'for the client libraries: reads some events, and then the position or a gap';

CREATE FUNCTION stream_ring_internal.pending_text(stream text, consumer text)
RETURNS TABLE (seq bigint, published_at timestamptz, key text, payload text, missed bigint, headers jsonb, txn bigint, last_in_txn boolean)
AS 'MODULE_PATHNAME', 'sr_pending' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.pending_text IS 'internal: pending_text, through a consumer''s filter';

CREATE FUNCTION stream_ring_internal.pending_bytea(stream text, consumer text)
RETURNS TABLE (seq bigint, published_at timestamptz, key text, payload bytea, missed bigint, headers jsonb, txn bigint, last_in_txn boolean)
AS 'MODULE_PATHNAME', 'sr_pending' LANGUAGE C;
COMMENT ON FUNCTION stream_ring_internal.pending_bytea IS 'internal: pending_bytea, through a consumer''s filter';

-- With a consumer, it returns each of that consumer's events only once.  The count
-- is kept in a setting, which a rollback takes back along with the events.
CREATE FUNCTION client_pending(stream text, consumer text)
RETURNS TABLE (seq bigint, published_at double precision, key text, kind text, payload text, headers text, missed bigint,
               txn bigint, last_in_txn boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  stream_kind CONSTANT text := stream_ring_internal.payload_kind(stream);
  counter CONSTANT text := 'stream_ring_handled.c' || encode(sha224(convert_to(to_json(ARRAY[stream, consumer])::text, 'UTF8')), 'hex');
  handled CONSTANT bigint := CASE WHEN consumer IS NULL THEN 0 ELSE coalesce(nullif(current_setting(counter, true), ''), '0')::bigint END;
  fresh bigint;
BEGIN
  RETURN QUERY
  SELECT e.ordinality, date_part('epoch', now()), e.key, stream_kind, e.payload, e.headers::text, 0::bigint, 1::bigint, e.last_in_txn
  FROM (SELECT b.ordinality, b.key, encode(b.payload, 'hex') AS payload, b.headers, b.last_in_txn
        FROM stream_ring_internal.pending_bytea(stream, consumer) WITH ORDINALITY b WHERE stream_kind = 'bytea'
        UNION ALL
        SELECT t.ordinality, t.key, t.payload, t.headers, t.last_in_txn
        FROM stream_ring_internal.pending_text(stream, consumer) WITH ORDINALITY t WHERE stream_kind IS DISTINCT FROM 'bytea') e
  WHERE e.ordinality > handled ORDER BY 1;
  GET DIAGNOSTICS fresh = ROW_COUNT;
  PERFORM set_config(counter, (handled + fresh)::text, true) WHERE consumer IS NOT NULL;
END
$$;
COMMENT ON FUNCTION client_pending IS 'for the client libraries: what this transaction has published, numbered from 1';
