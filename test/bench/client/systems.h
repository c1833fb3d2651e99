/*
 * systems.h
 *	  The servers, fixtures and calls from which rows and sweeps are made.
 */
#ifndef BENCH_SYSTEMS_H
#define BENCH_SYSTEMS_H

#include "plan.h"

extern const Server postgres, postgres_with_pgq, redis, redis_fsync, valkey,
	valkey_fsync, nats;

extern const Fixture ring, ring_empty, ring_bytea, ring_deduping, ring_shared,
	ring_attended;
extern const Call ring_publish_prepared, table_insert_prepared;
extern const Call ring_publish, ring_publish_text, ring_publish_json,
	ring_publish_deduped;
extern const Call ring_publish_literal, ring_publish_jsonb, ring_publish_keyed,
	ring_publish_each, ring_publish_bytea;
extern const Call ring_insert, ring_copy, ring_copy_out;
extern const Call ring_read_text, ring_read_bytea, ring_read_nested;
extern const Call ring_read, ring_read_batch, ring_select, ring_follow,
	ring_wait_then_read, ring_work, ring_wait_elsewhere;
extern const Call ring_consume, ring_claim;

extern const Fixture ring_one_key, ring_tenants_singly, ring_tenants_in_batches;
extern const Call ring_read_filtered, ring_publish_to_each, ring_publish_to_few,
	ring_follow_key;

extern const Fixture ring_many_keys, ring_hot_key, ring_hot_key_after_gap,
	ring_to_roll_up, ring_timed_by_handler;
extern const Call ring_work_or_fail, ring_claim_nothing, rollup_by_handler,
	rollup_by_loop;

extern const Fixture ring_webhooks, ring_behind_backlog, ring_slow_jobs,
	ring_held;
extern const Call webhook_publish, webhook_send, ring_swap_in_hand,
	ring_pass_backlog, ring_publish_behind_backlog, ring_work_behind_backlog,
	ring_work_slowly, ring_drain_hold;

extern const Fixture nothing;
extern const Call noop_publish, noop_publish_text, noop_publish_json,
	noop_publish_deduped;
extern const Call noop_log, noop_log_json;
extern const Call noop_read, noop_read_batch, noop_consume, noop_ask;

extern const Fixture table, table_of_json, table_queue, pgq;
extern const Call table_insert_one, table_insert, table_insert_json, table_copy,
	table_claim, pgq_insert, pgq_copy;
extern const Call notify, notify_follow, table_notify, table_follow;

extern const Fixture redis_stream, redis_empty, redis_group, nats_stream;
extern const Call redis_add_one, redis_add, redis_add_atomic;
extern const Call redis_range, redis_follow, redis_claim, nats_publish;

extern const Fixture wide_uncaptured, wide_whole, wide_old_key,
	wide_only_changed;
extern const Call wide_update;

extern const Fixture accounts_uncaptured, accounts_by_ring, accounts_by_outbox,
	accounts_by_noop;
extern const Call commit_each, ring_commit_each, table_commit_each,
	noop_commit_each, ring_commit_in_turn, account_update_each;

extern const Fixture ring_timers, ring_timers_to_cancel, ring_burst,
	table_timers, table_burst;
extern const Call ring_schedule, ring_cancel, ring_cancel_one_id,
	ring_claim_burst;
extern const Call table_schedule, table_poll, table_cancel, table_cancel_one_id,
	table_take_burst;

extern const Fixture uncaptured, captured_by_ring, captured_by_outbox,
	captured_by_pgq, captured_by_noop, captured_by_ring_statement,
	captured_by_outbox_statement;
extern const Call captured_insert;

extern const Fixture filled_for_ring, filled_for_outbox, filled_for_copy;
extern const Call backfill_ring, backfill_outbox, backfill_copy;

extern const Fixture pgbench_uncaptured, pgbench_by_ring, pgbench_by_outbox,
	pgbench_by_noop;
extern const Call pgbench;

/* A call that moves no events. */
#define ASK_CALL(sql) (&(const Call){CALL_ASKS, .request = (sql)})

/* A call that fetches every row and column of one of the extension's views. */
#define VIEW_CALL(view) ASK_CALL("TABLE stream_ring." view)

#endif /* BENCH_SYSTEMS_H */
