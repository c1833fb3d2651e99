-- The format of a stream's saved state; see sql/install/90_dump.sql.  If this test
-- changes after a release, the format needs a new number.
SET search_path = public, stream_ring;
\pset format unaligned
\pset tuples_only on

CREATE TEMP VIEW saved AS
SELECT stream, state::jsonb FROM (TABLE _saved_state UNION ALL TABLE streams._saved_state) s;

SELECT create_stream('df_events', dedupe_ids => 10);
SELECT publish('df_events', to_json(i), dedupe_id => i % 2) FROM generate_series(1, 5) i;
SELECT state FROM saved WHERE stream = 'df_events' ORDER BY state::text;

-- Each member has a value of its own, so a restore that mixes two up is seen.
CREATE ROLE regress_df_owner;
SELECT create_stream('df'), create_stream('df_dead');
CREATE TEMP TABLE samples (n serial, state jsonb);
INSERT INTO samples (state) VALUES
('{"format": 3, "budget": [
    {"stage": "queue", "entry": {"bound": 1, "unit": "bytes", "when_full": "blocks", "grows_with_rate": true}},
    {"stage": null, "entry": {"settings": "a", "passed": true, "drain_per_second": 2.5, "detail": "b",
                              "finished_at": "2020-01-01T00:00:00+00:00"}}]}'),
('{"format": 3, "capture": {"captured_name": "public.a", "last_name": "public.b", "ended": true, "since": 1600000000,
    "needs_backfill": true, "cause": "c"}}'),
('{"format": 3, "consumer": {"kind": "consumer", "consumer": "c", "settings": "partitions=2 max_attempts=9",
    "owner": "regress_df_owner", "dead_letter": "streams.df_dead", "handler": null, "position": {
    "acked_seq": 3, "lost_events": 4, "counted_through": 5, "created_at": "2020-01-01T00:00:00+00:00",
    "unread_since": "2020-01-02T00:00:00+00:00", "last_ack_at": "2020-01-03T00:00:00+00:00", "drain_rate": 6.5,
    "buried_events": 7, "redriven_events": 8, "redriven_seq": 9}}}'),
('{"format": 3, "consumer": {"kind": "step", "consumer": "c", "step": 1, "through": null, "folded": true,
    "at": "2020-01-01T00:00:00+00:00", "lease": 2, "until": "2020-01-02T00:00:00+00:00", "missed": 3, "lost_events": 4,
    "buried_events": 5, "untold_events": -6, "last_ack_at": "2020-01-03T00:00:00+00:00", "drain_rate": 7.5,
    "failed_at": "2020-01-04T00:00:00+00:00", "error": "a", "worker": "b", "seqs": [8, 9], "lines": [11, -9], "tables": [12, 0],
    "passed": "\\x0102"}}'),
('{"format": 3, "consumer": {"kind": "gap", "consumer": "c", "first_seq": 5, "last_seq": 9, "events": 4, "reason": 1,
    "first_published_at": "2020-01-01T00:00:00+00:00", "last_published_at": "2020-01-02T00:00:00+00:00",
    "detected_at": "2020-01-03T00:00:00+00:00"}}'),
('{"format": 3, "consumer": {"kind": "held", "consumer": "c", "seq": 2, "verdict": 3, "attempts": 5,
    "retry_at": "2020-01-01T00:00:00+00:00", "stored_at": "2020-01-03T00:00:00+00:00", "error": "a",
    "redriven": false, "trimmed": true, "copied": true, "line": null, "tables": null,
    "published_at": "2020-01-02T00:00:00+00:00", "txn": 6, "last_in_txn": true, "key": "c", "headers": {"h": 7},
    "text_payload": "8", "bytea_payload": null, "missed": 9}}'),
('{"format": 3, "consumer": {"kind": "held", "consumer": "c", "seq": 10, "verdict": 1, "attempts": 0,
    "retry_at": "2020-01-01T00:00:00+00:00", "stored_at": "2020-01-03T00:00:00+00:00", "error": null,
    "redriven": false, "trimmed": false, "copied": false, "line": 12, "tables": 13,
    "published_at": "2020-01-02T00:00:00+00:00", "txn": 6, "last_in_txn": false, "key": null, "headers": null,
    "text_payload": null, "bytea_payload": null, "missed": 0}}'),
('{"format": 3, "consumer": {"kind": "letter", "consumer": "c", "number": 1, "seq": 2, "sent_at": "2020-01-01T00:00:00+00:00",
    "key_hash": 3, "returned": true,
    "digest": "\\x000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"}}'),
('{"format": 3, "consumer": {"kind": "consumer", "consumer": "p", "settings": "",
    "owner": "regress_df_owner", "dead_letter": null, "handler": null, "position": {
    "acked_seq": 0, "lost_events": 0, "counted_through": 0, "created_at": "2020-01-01T00:00:00+00:00",
    "unread_since": "-infinity", "last_ack_at": "2000-01-01T00:00:00+00:00", "drain_rate": 0,
    "buried_events": 0, "redriven_events": 0, "redriven_seq": 0}}}'),
('{"format": 3, "consumer": {"kind": "step", "consumer": "p", "step": 6, "through": 3, "folded": false,
    "at": "2020-01-01T00:00:00+00:00", "lease": 0, "until": "2000-01-01T00:00:00+00:00", "missed": 0, "lost_events": 0,
    "buried_events": 0, "untold_events": 0, "last_ack_at": "2000-01-01T00:00:00+00:00", "drain_rate": 0,
    "failed_at": "2000-01-01T00:00:00+00:00", "error": null, "worker": null, "seqs": null, "lines": null, "tables": null,
    "passed": "\\x0102"}}');
INSERT INTO _saved_state SELECT 'df', state FROM samples ORDER BY n;

SET timezone = 'UTC';
SELECT 'lost', state FROM samples EXCEPT SELECT 'lost', state FROM saved WHERE stream = 'df';
SELECT 'added', state FROM saved WHERE stream = 'df' AND NOT state ? 'numbering' EXCEPT SELECT 'added', state FROM samples;

-- The partitions of format 2 are saved as they were restored, until the consumer is used.
INSERT INTO _saved_state VALUES
('df_events', '{"format": 2, "consumer": {"kind": "consumer", "consumer": "old", "settings": "partitions=2",
    "position": {"partitions": 2, "earlier_layouts": [1, 10]}}}'),
('df_events', '{"format": 2, "consumer": {"kind": "partition", "consumer": "old", "part": 1, "acked_seq": 2, "floor_seq": 3,
    "passed_events": 4, "last_ack_at": "2020-01-01T00:00:00+00:00", "drain_rate": 5.5, "lease": 6, "lease_attempt": 7,
    "leased_at": "2020-01-02T00:00:00+00:00", "leased_until": "2020-01-03T00:00:00+00:00", "lease_through": 8, "lease_events": 9,
    "lease_line": 10, "lease_barrier": false, "lease_seqs": "\\x0102", "barrier_leases": 11, "buried_events": 12, "counted_seq": 13,
    "counted_events": 14, "lost_events": 15, "lost_through": 16, "unreported_events": 17, "unreported_after": 18, "retry_seq": 19,
    "retry_through": 20, "attempts": 21, "retry_at": "2020-01-04T00:00:00+00:00", "letter_bytes": 22, "error": "a",
    "waiting_seq": 23, "waiting_bytes": 24, "failed_at": "2020-01-05T00:00:00+00:00", "failed_attempts": 25, "failed_error": "b"}}');
SELECT state->'consumer' FROM saved WHERE stream = 'df_events' AND state#>>'{consumer,kind}' = 'step';

SELECT drop_stream('df'), drop_stream('df_dead'), drop_stream('df_events');
SELECT state FROM saved WHERE stream = 'df_events';
DROP ROLE regress_df_owner;
