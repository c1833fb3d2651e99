/*
 * rows.c
 *	  The comparison: each kind of work, who does it, and the target.
 */
#include "systems.h"

/* clang-format off */

#define RING(fixture, call, ...) \
	{"stream_ring", ROLE_SUBJECT, &postgres, &(fixture), &(call), __VA_ARGS__}
#define CEILING(call) {"ceiling", ROLE_CEILING, &postgres, &nothing, &(call)}

/* What durability alone costs: the payload is logged and flushed, and not kept. */
#define WAL_ONLY(call) {"wal_only", ROLE_REPORTED, &postgres, &nothing, &(call)}

/*
 * Redis and Valkey; `suffix` is _fsync for the servers that flush every write.
 */
#define REDIS(role, suffix, fixture, call, ...) \
	{"redis" #suffix, role, &redis##suffix, &(fixture), &(call), __VA_ARGS__}, \
	{"valkey" #suffix, role, &valkey##suffix, &(fixture), &(call), __VA_ARGS__}

#define TABLES \
	{"table_insert", ROLE_PEER, &postgres, &table, &table_insert}, \
	{"table_copy", ROLE_PEER, &postgres, &table, &table_copy}

/* NATS has no Unix socket, so it runs only where every system uses TCP. */
#define MEMORY_BATCHES(ring_call, noop_call) \
	{ \
		RING(ring, ring_call), CEILING(noop_call), TABLES, \
		REDIS(ROLE_PEER, , redis_stream, redis_add), \
		{"nats", ROLE_PEER, &nats, &nats_stream, &nats_publish}, \
	}

#define DURABLE_BATCHES \
	{ \
		RING(ring, ring_publish_json), CEILING(noop_publish_json), TABLES, \
		WAL_ONLY(noop_log_json), \
		{"pgq_insert", ROLE_PEER, &postgres_with_pgq, &pgq, &pgq_insert}, \
		{"pgq_copy", ROLE_PEER, &postgres_with_pgq, &pgq, &pgq_copy}, \
		REDIS(ROLE_PEER, _fsync, redis_stream, redis_add_atomic), \
	}

#define SINGLES(suffix, ...) \
	{ \
		RING(ring, ring_publish), CEILING(noop_publish), \
		{"table", ROLE_PEER, &postgres, &table, &table_insert_one}, \
		REDIS(ROLE_REPORTED, suffix, redis_stream, redis_add_one), __VA_ARGS__ \
	}

#define PREPARED(count, title) \
	{ \
		"prepared-" #count, {.batch = 1, .clients = (count)}, \
		{RING(ring, ring_publish_prepared), {"table", ROLE_PEER, &postgres, &table, &table_insert_prepared}}, \
		{{"durable single events, committed in two phases, " title, METRIC_RATE, ROLE_PEER, 1}}, \
	}

#define DEDUPE \
	{ \
		RING(ring_deduping, ring_publish_deduped, .shape = {.dedupe_ids = 100000}), \
		{"without_ids", ROLE_BASELINE, &postgres, &ring, &ring_publish_json}, \
		CEILING(noop_publish_deduped), \
	}

#define CAPTURE_ROW(row, title, target, ...) \
	{ \
		row, {.batch = 1000, __VA_ARGS__}, \
		{ \
			RING(captured_by_ring, captured_insert), \
			{"no_trigger", ROLE_BASELINE, &postgres, &uncaptured, &captured_insert}, \
			{"outbox", ROLE_PEER, &postgres, &captured_by_outbox, &captured_insert}, \
			{"pgq", ROLE_PEER, &postgres_with_pgq, &captured_by_pgq, &captured_insert}, \
			{"ceiling", ROLE_CEILING, &postgres, &captured_by_noop, &captured_insert}, \
		}, \
		{{"capture, added per row, " title, METRIC_EVENT_TIME, ROLE_PEER, target, true}}, \
		.time_share = 0.6, \
	}

/* A stream's first call after a restart, against one 256 times smaller. */
#define AFTER_RESTART(row, title, call) \
	{ \
		row, {.restart = 1, .scatter = 1, .events = 100, .max_bytes = 256 * MB, .noise = 1}, \
		{ \
			RING(ring, call), \
			{"small_stream", ROLE_BASELINE, &postgres, &ring, &(call), .shape = {.max_bytes = MB}}, \
		}, \
		{{title " after a restart, 256 MB stream against 1 MB", METRIC_CALL_TIME, ROLE_BASELINE, 2}}, \
	}

/* A statement that publishes, against the same statement on a table. */
#define STATEMENT(row, title, ring_call, table_call) \
	{ \
		row, {.clients = 8}, \
		{RING(ring, ring_call), {"table", ROLE_PEER, &postgres, &table_of_json, &(table_call)}}, \
		{{title " of 100 durable JSON events, 8 clients", METRIC_RATE, ROLE_PEER, 2}}, \
	}

#define FIND_RARE(label, role, fixture, source) \
	{label, role, &postgres, &(fixture), ASK_CALL("SELECT bench.expect(count(payload), 10) FROM " source)}
#define FILTER_ROW(row, title, fixture) \
	{ \
		row, {.fill = 2000}, \
		{ \
			FIND_RARE("keys", ROLE_SUBJECT, fixture, "stream_ring.read('tenants', 0, keys => ARRAY['rare'])"), \
			FIND_RARE("select", ROLE_SUBJECT, fixture, "streams.tenants WHERE key = 'rare'"), \
			FIND_RARE("headers", ROLE_REPORTED, fixture, \
					  "stream_ring.read('tenants', 0, headers => jsonb_build_object('tenant', 'rare'))"), \
			FIND_RARE("full_scan", ROLE_BASELINE, fixture, "streams.tenants WHERE key LIKE '%rare'"), \
		}, \
		{ \
			{"ten events of one key among a million, " title, METRIC_CALL_TIME, ROLE_NONE, 4.8}, \
			{"the same, against a full scan", METRIC_CALL_TIME, ROLE_BASELINE, 0.1}, \
		}, \
		.shared = true, .time_share = 0.5, \
	}

#define WAITERS_ROW(row, title, call) \
	{ \
		row, {.memory_only = 1, .batch = 1, .max_bytes = 8 * MB}, \
		{ \
			RING(ring, call, &ring_follow_key, .shape = {.followers = 500}), \
			{"no_waiters", ROLE_BASELINE, &postgres, &ring, &(call)}, \
		}, \
		{{"a publisher beside 500 waiters with a key each, " title, METRIC_RATE, ROLE_BASELINE, 0.8}}, \
	}

/* A call's cost with a hot key's backlog of two million events, against 50,000. */
#define AT_ANY_BACKLOG(row, title, fixture, call) \
	{ \
		row, {.partitions = 256, .event_bytes = 16, .fill = 2000000, .max_bytes = 128 * MB}, \
		{ \
			{"stream_ring", ROLE_SUBJECT, &postgres, &(fixture), call}, \
			{"small_backlog", ROLE_BASELINE, &postgres, &(fixture), call, .shape = {.fill = 50000}}, \
		}, \
		{{title ", a backlog of 2,000,000 against 50,000", METRIC_CALL_TIME, ROLE_BASELINE, 1.25}}, \
		.time_share = 0.5, \
	}

/* Each worker makes one call, which counts as its eighth of the events. */
#define FEW_KEYS(count) \
	{ \
		"few-keys-" #count, {.clients = 8, .keys = (count), .fill = 4000, .events = 4000, .batch = 500}, \
		{RING(ring_slow_jobs, ring_work_slowly)}, \
		{{"8 workers that use only 1.1.0's calls, " #count " keys, 10 ms an event", METRIC_RATE, ROLE_NONE}}, \
	}

/* One call drains the whole hold.  If that is linear, an event costs the same in both. */
#define HOLD_OF(count) .shape = {.fill = (count), .batch = (count), .events = (count)}
#define DRAIN_HOLD(row, title, key_count, large) \
	{ \
		row, {.keys = (key_count), .old_snapshot = 1, .async_commit = 1}, \
		{ \
			RING(ring_held, ring_drain_hold, HOLD_OF(large)), \
			{"a_tenth", ROLE_BASELINE, &postgres, &ring_held, &ring_drain_hold, HOLD_OF((large) / 10)}, \
		}, \
		{{"an event's time in draining a hold under one snapshot, " title, METRIC_EVENT_TIME, ROLE_BASELINE, 1.25}}, \
	}

/* Commits are asynchronous, lest the flush hide a slower call. */
#define CANCEL_UNDER_SNAPSHOT(row, title, earlier, ring_call, table_call) \
	{ \
		row, {.batch = 1, .fill = 1000000, .warm_events = (earlier), .async_commit = 1}, \
		{ \
			RING(ring_timers_to_cancel, ring_call, .shape = {.old_snapshot = 1}), \
			{"no_snapshot", ROLE_BASELINE, &postgres, &ring_timers_to_cancel, &(ring_call)}, \
			{"table", ROLE_REPORTED, &postgres, &table_timers, &(table_call), .shape = {.old_snapshot = 1}}, \
			{"table_no_snapshot", ROLE_REPORTED, &postgres, &table_timers, &(table_call)}, \
		}, \
		{{"schedule and cancel under one snapshot, " title, METRIC_RATE, ROLE_BASELINE, 0.9}}, \
		.time_share = 5, \
	}

#define VIEW(view) {view, ROLE_SUBJECT, &postgres, &ring, VIEW_CALL(view)}
#define VIEWS \
	{ \
		VIEW("streams"), VIEW("depth"), VIEW("delivery_age"), VIEW("eviction_gaps"), \
		VIEW("memory"), VIEW("consumers"), VIEW("leases"), VIEW("held_keys"), \
		VIEW("depth_history"), VIEW("alerts"), VIEW("audit"), CEILING(noop_ask), \
	}

#define RING_BYTES "SELECT bytes FROM stream_ring.depth"
#define RING_FILE_BYTES "pg_total_relation_size('streams.s0')"
#define WAL_BYTES "SELECT pg_current_wal_insert_lsn() - '0/0'"
#define SPACE(ring_call) \
	{ \
		RING(ring_empty, ring_call, .gauge = RING_BYTES), \
		{"stream_ring_file", ROLE_REPORTED, &postgres, &ring_empty, &(ring_call), \
		 .gauge = "SELECT " RING_FILE_BYTES}, \
		{"table", ROLE_REPORTED, &postgres, &table, &table_insert, \
		 .gauge = "SELECT pg_total_relation_size('work.events')"}, \
		REDIS(ROLE_REPORTED, , redis_empty, redis_add, .gauge = "MEMORY USAGE s0 SAMPLES 0"), \
	}

#define WAL \
	{ \
		RING(ring, ring_publish_json, .gauge = WAL_BYTES), \
		{"table_copy", ROLE_REPORTED, &postgres, &table, &table_copy, .gauge = WAL_BYTES}, \
		{"pgq_copy", ROLE_REPORTED, &postgres_with_pgq, &pgq, &pgq_copy, .gauge = WAL_BYTES}, \
	}

#define ZSTD 3

const Row comparison_rows[] = {
	{
		"batch-text-1", {.memory_only = 1, .text = 1},
		MEMORY_BATCHES(ring_publish_text, noop_publish_text),
		{{"memory-only text, batches of 100, 1 client", METRIC_RATE, ROLE_PEER, 2}},
	},
	{
		"batch-text-8", {.memory_only = 1, .text = 1, .clients = 8},
		MEMORY_BATCHES(ring_publish_text, noop_publish_text),
		{{"memory-only text, batches of 100, 8 clients", METRIC_RATE, ROLE_PEER, 4}},
	},
	{
		"batch-json-8", {.memory_only = 1, .clients = 8},
		MEMORY_BATCHES(ring_publish_json, noop_publish_json),
		{{"memory-only JSON, batches of 100, 8 clients", METRIC_RATE, ROLE_PEER, 3.5}},
	},
	{
		"batch-tcp-1", {.memory_only = 1, .text = 1, .tcp = 1},
		MEMORY_BATCHES(ring_publish_text, noop_publish_text),
		{{"memory-only text, batches of 100, 1 client, TCP", METRIC_RATE, ROLE_PEER, 2}},
	},
	{
		"batch-tcp-8", {.memory_only = 1, .text = 1, .tcp = 1, .clients = 8},
		MEMORY_BATCHES(ring_publish_text, noop_publish_text),
		{{"memory-only text, batches of 100, 8 clients, TCP", METRIC_RATE, ROLE_PEER, 4}},
	},
	{
		"batch-durable-1", {.clients = 1}, DURABLE_BATCHES,
		{{"durable JSON, batches of 100, 1 client", METRIC_RATE, ROLE_PEER}},
		.time_share = 0.6,
	},
	{
		"batch-durable-8", {.clients = 8}, DURABLE_BATCHES,
		{{"durable JSON, batches of 100, 8 clients", METRIC_RATE, ROLE_PEER, 2.8}},
	},
	{
		"batch-noise-8", {.clients = 8, .noise = 1}, DURABLE_BATCHES,
		{{"durable JSON that does not compress, batches of 100, 8 clients", METRIC_RATE, ROLE_PEER}},
		.time_share = 0.6,
	},
	{
		"batch-slow-wal", {.clients = 8, .wal_rate = 25},
		{
			RING(ring, ring_publish_json), TABLES,
			{"zstd", ROLE_REPORTED, &postgres, &ring, &ring_publish_json, .shape = {.codec = ZSTD, .max_bytes = 16 * MB}},
		},
		{{"durable JSON, batches of 100, 8 clients, WAL device of 25 MB/s", METRIC_RATE, ROLE_PEER, 5}},
	},
	STATEMENT("insert", "INSERT", ring_insert, table_insert_json),
	STATEMENT("copy", "COPY", ring_copy, table_copy),
	{
		"many-streams", {.batch = 10000, .warm_events = 20000, .async_commit = 1},
		{
			RING(ring_empty, ring_commit_in_turn, .shape = {.streams = 10000, .max_bytes = MB}),
			{"one_stream", ROLE_BASELINE, &postgres, &ring_empty, &ring_commit_in_turn, .shape = {.max_bytes = 10000 * MB}},
		},
		{{"a publish among 10,000 streams, against one", METRIC_EVENT_TIME, ROLE_BASELINE, 1.5}},
	},
	{
		"lone-publish", {.batch = 1000, .async_commit = 1},
		{
			RING(ring, ring_commit_each),
			{"commit_only", ROLE_BASELINE, &postgres, &nothing, &commit_each},
			{"table", ROLE_PEER, &postgres, &table, &table_commit_each},
			WAL_ONLY(noop_commit_each),
		},
		{{"time added by one durable publish in a transaction", METRIC_EVENT_TIME, ROLE_PEER, 0.667, true}},
		.time_share = 0.6,
	},
	{
		"lone-capture", {.batch = 1000, .async_commit = 1},
		{
			RING(accounts_by_ring, account_update_each),
			{"no_trigger", ROLE_BASELINE, &postgres, &accounts_uncaptured, &account_update_each},
			{"outbox", ROLE_PEER, &postgres, &accounts_by_outbox, &account_update_each},
			{"ceiling", ROLE_CEILING, &postgres, &accounts_by_noop, &account_update_each},
		},
		{{"time added by capturing one UPDATE in a transaction", METRIC_EVENT_TIME, ROLE_PEER, 0.333, true}},
		.time_share = 0.6,
	},
	{
		"lone-wal", {.batch = 1000, .events = 100000, .async_commit = 1},
		{
			RING(ring, ring_commit_each, .gauge = WAL_BYTES),
			{"table", ROLE_PEER, &postgres, &table, &table_commit_each, .gauge = WAL_BYTES},
		},
		{{"WAL, one event in a transaction, with its commit", METRIC_GROWTH, ROLE_PEER, 1}},
		.exact = true,
	},
	{
		"single-memory-1", {.memory_only = 1, .batch = 1}, SINGLES(, ),
		{{"memory-only single events, 1 client", METRIC_RATE, ROLE_PEER}},
		.time_share = 0.6,
	},
	{
		"single-memory-8", {.memory_only = 1, .batch = 1, .clients = 8}, SINGLES(, ),
		{
			{"memory-only single events, 8 clients", METRIC_RATE, ROLE_PEER, 1.5},
			{"the same, against the ceiling", METRIC_RATE, ROLE_CEILING, 0.85},
		},
	},
	{
		"single-durable-1", {.batch = 1}, SINGLES(_fsync, WAL_ONLY(noop_log)),
		{{"durable single events, 1 client", METRIC_RATE, ROLE_PEER}},
		.time_share = 0.6,
	},
	{
		"single-durable-8", {.batch = 1, .clients = 8}, SINGLES(_fsync, WAL_ONLY(noop_log)),
		{{"durable single events, 8 clients", METRIC_RATE, ROLE_PEER, 1}},
	},
	PREPARED(1, "1 client"),
	PREPARED(8, "8 clients"),
	{
		"dedupe-memory", {.memory_only = 1, .clients = 8}, DEDUPE,
		{{"memory-only JSON batches with dedupe ids, 8 clients", METRIC_RATE, ROLE_BASELINE, 0.8}},
	},
	{
		"dedupe-durable", {.clients = 8}, DEDUPE,
		{{"durable JSON batches with dedupe ids, 8 clients", METRIC_RATE, ROLE_BASELINE, 0.8}},
	},
	{
		"read-rows", {.batch = 1000},
		{
			RING(ring, ring_read), CEILING(noop_read), REDIS(ROLE_PEER, , redis_stream, redis_range),
			{"zstd", ROLE_REPORTED, &postgres, &ring, &ring_read, .shape = {.codec = ZSTD, .max_bytes = 16 * MB}},
		},
		{{"read, 1,000 rows a call", METRIC_RATE, ROLE_PEER, 2}},
	},
	{
		"read-batch", {.batch = 1000},
		{
			RING(ring, ring_read_batch), CEILING(noop_read_batch),
			REDIS(ROLE_PEER, , redis_stream, redis_range),
		},
		{{"read_batch, 1,000 events a call", METRIC_RATE, ROLE_PEER, 5}},
	},
	FILTER_ROW("filter-single", "in batches of 1", ring_tenants_singly),
	FILTER_ROW("filter-batch", "in batches of 100", ring_tenants_in_batches),
	{
		"filter-all", {.batch = 1000, .fill = 200000},
		{RING(ring_one_key, ring_read_filtered), {"no_filter", ROLE_BASELINE, &postgres, &ring_one_key, &ring_read}},
		{{"read with a filter that matches everything", METRIC_RATE, ROLE_BASELINE, 0.9}},
	},
	WAITERS_ROW("waiters-few", "one event in 100 wanted", ring_publish_to_few),
	WAITERS_ROW("waiters-each", "every event wanted by one", ring_publish_to_each),
	{
		"workers", {.clients = 8, .fill = 400000, .max_bytes = 512 * MB},
		{
			RING(ring_shared, ring_claim), CEILING(noop_consume),
			{"skip_locked", ROLE_PEER, &postgres, &table_queue, &table_claim},
			REDIS(ROLE_PEER, _fsync, redis_group, redis_claim),
		},
		{{"8 durable workers claim and ack batches of 100", METRIC_RATE, ROLE_PEER, 2.3}},
	},
	{
		"workers-keys", {.clients = 8, .fill = 400000, .max_bytes = 512 * MB},
		{RING(ring_many_keys, ring_claim), CEILING(noop_consume), REDIS(ROLE_PEER, _fsync, redis_group, redis_claim)},
		{{"8 durable workers claim and ack batches of 100, 2,000 keys", METRIC_RATE, ROLE_PEER, 3}},
	},
	{
		"workers-failing", {.clients = 8, .fill = 400000, .max_bytes = 512 * MB},
		{
			RING(ring_many_keys, ring_work_or_fail, .shape = {.failing_keys = 100}),
			{"none_failing", ROLE_BASELINE, &postgres, &ring_many_keys, &ring_work_or_fail},
		},
		{{"8 workers, healthy events while 100 of 2,000 keys fail", METRIC_RATE, ROLE_BASELINE, 0.9}},
		.time_share = 2.5,
	},
	FEW_KEYS(16),
	FEW_KEYS(50),
	{
		"webhooks", {.batch = 1, .pace = 70, .followers = 1},
		{
			RING(ring_webhooks, webhook_publish, &webhook_send,
				 .p50 = "SELECT bench.healthy_wait(0.5)", .p99 = "SELECT bench.healthy_wait(0.99)"),
		},
		{
			{"healthy keys' wait among slow, failing and hot ones, p50", METRIC_P50, ROLE_NONE},
			{"healthy keys' wait among slow, failing and hot ones, p99", METRIC_P99, ROLE_NONE, 100000},
		},
		.time_share = 35,
	},
	{
		"keys-in-hand", {.batch = 10, .keys = 50000, .fill = 400000, .max_bytes = 512 * MB, .async_commit = 1},
		{
			RING(ring_many_keys, ring_swap_in_hand, .shape = {.in_hand = 10000}),
			{"100_keys", ROLE_BASELINE, &postgres, &ring_many_keys, &ring_swap_in_hand, .shape = {.in_hand = 100}},
		},
		{{"claim and ack an event, 10,000 keys in hand against 100", METRIC_EVENT_TIME, ROLE_BASELINE, 1.25}},
		.time_share = 2.5,
	},
	{
		"behind-first", {.batch = 1, .events = 1, .event_bytes = 16, .fill = 1000000},
		{RING(ring_behind_backlog, ring_pass_backlog)},
		{{"the first claims, until they reach a key behind another's million events", METRIC_CALL_TIME, ROLE_NONE, 1000}},
	},
	{
		"behind-later", {.batch = 1, .pace = 500, .followers = 1, .event_bytes = 16, .fill = 1000000},
		{
			RING(ring_behind_backlog, ring_publish_behind_backlog, &ring_work_behind_backlog),
			{"no_backlog", ROLE_BASELINE, &postgres, &ring_behind_backlog, &ring_publish_behind_backlog,
			 &ring_work_behind_backlog, .shape = {.fill = 100}},
		},
		{
			{"other keys' wait behind one key's million events, p50", METRIC_P50, ROLE_BASELINE, 1.25},
			{"other keys' wait behind one key's million events, p99", METRIC_P99, ROLE_BASELINE},
		},
		.time_share = 2.5,
	},
	DRAIN_HOLD("hold-keys", "10,000 keys against 1,000", 10000, 10000),
	DRAIN_HOLD("hold-one-key", "100,000 events of one key against 10,000", 1, 100000),
	{
		"claim-partitions", {.batch = 10, .fill = 200000, .async_commit = 1},
		{
			RING(ring_many_keys, ring_claim, .shape = {.partitions = 256}),
			{"16_partitions", ROLE_BASELINE, &postgres, &ring_many_keys, &ring_claim},
		},
		{{"claim and ack 10 events, 256 partitions against 16", METRIC_CALL_TIME, ROLE_BASELINE, 1.25}},
	},
	AT_ANY_BACKLOG("backlog-claim", "an empty claim beside a hot key's", ring_hot_key, &ring_claim_nothing),
	AT_ANY_BACKLOG("backlog-views", "five views after a gap", ring_hot_key_after_gap,
				   ASK_CALL("SELECT count(v) FROM (SELECT v::text FROM stream_ring.delivery_age v "
							"UNION ALL SELECT v::text FROM stream_ring.depth v "
							"UNION ALL SELECT v::text FROM stream_ring.consumers v "
							"UNION ALL SELECT v::text FROM stream_ring.eviction_gaps v "
							"UNION ALL SELECT v::text FROM stream_ring.alerts v) views")),

	/* With events of 240 bytes, the fill ends at exactly one call's batch. */
	{
		"handler-rollup", {.event_bytes = 240, .fill = 300000, .batch = 300000, .events = 300000, .max_bytes = 128 * MB},
		{
			RING(ring_to_roll_up, rollup_by_handler),
			{"consume_loop", ROLE_PEER, &postgres, &ring_to_roll_up, &rollup_by_loop},
		},
		{{"a rollup by handler", METRIC_RATE, ROLE_PEER, 0.9}},
	},
	{
		"handler-latency", {.batch = 1, .pace = 200},
		{RING(ring_timed_by_handler, ring_publish, .gauge = "SELECT bench.median_delay()")},
		{{"milliseconds from before a commit until its handler starts, p50", METRIC_GAUGE, ROLE_NONE, 1}},
		.time_share = 1.5,
	},
	{
		"handlers-idle", {.batch = 1, .pace = 200},
		{
			RING(ring_timed_by_handler, ring_publish, .gauge = "SELECT bench.median_delay()", .shape = {.consumers = 900}),
			{"alone", ROLE_BASELINE, &postgres, &ring_timed_by_handler, &ring_publish, .gauge = "SELECT bench.median_delay()"},
		},
		{{"the same beside 900 idle handlers, against none", METRIC_GAUGE, ROLE_BASELINE}},
	},

	/*
	 * What a snapshot costs depends on the acks made under it, not on the
	 * clock, so the 300,000 events of 60 s at 5,000 a second are consumed
	 * unpaced.  Commits are asynchronous, lest the flush hide a slower ack.
	 */
	{
		"old-snapshot",
		{.clients = 4, .batch = 10, .fill = 450000, .warm_events = 4 * 300000, .max_bytes = 128 * MB, .async_commit = 1},
		{
			RING(ring, ring_consume, .shape = {.old_snapshot = 1}),
			{"no_snapshot", ROLE_BASELINE, &postgres, &ring, &ring_consume},
			{"ceiling", ROLE_CEILING, &postgres, &nothing, &noop_consume, .shape = {.warm_events = 1000}},
		},
		{{"4 consumers, each after 300,000 events under one snapshot", METRIC_RATE, ROLE_BASELINE, 0.95}},
	},
	{
		"timers-lateness", {.batch = 1, .pace = 1000, .followers = 1, .fill = 1000000, .delay_ms = 250},
		{
			RING(ring_timers, ring_schedule, &ring_follow),
			{"skip_locked", ROLE_PEER, &postgres, &table_timers, &table_schedule, &table_poll},
		},
		{
			{"lateness of 1,000 timers a second, a million waiting, p99", METRIC_P99, ROLE_NONE, 20000},
			{"the same, against a polled table", METRIC_P99, ROLE_PEER},
		},
		.time_share = 10,
	},

	/* The delay must outlast the fill, which ends at exactly the timed events. */
	{
		"timers-burst",
		{.clients = 8, .event_bytes = 240, .fill = 1000000, .events = 1000000, .max_bytes = 512 * MB, .delay_ms = 40000},
		{RING(ring_burst, ring_claim_burst), {"skip_locked", ROLE_PEER, &postgres, &table_burst, &table_take_burst}},
		{{"a million timers due at once, 8 workers, batches of 100", METRIC_RATE, ROLE_PEER, 2}},
	},
	{
		"timers-cancel", {.clients = 8, .batch = 1, .fill = 1000000},
		{RING(ring_timers_to_cancel, ring_cancel), {"table", ROLE_PEER, &postgres, &table_timers, &table_cancel}},
		{{"schedule and cancel, a million waiting, 8 clients", METRIC_RATE, ROLE_PEER, 1}},
		.time_share = 5,
	},
	CANCEL_UNDER_SNAPSHOT("timers-cancel-old-snapshot", "after 50,000 fresh ids", 50000, ring_cancel, table_cancel),
	CANCEL_UNDER_SNAPSHOT("timers-cancel-old-snapshot-one-id", "after 10,000 of one id", 10000,
						  ring_cancel_one_id, table_cancel_one_id),
	CAPTURE_ROW("capture-3", "3 columns", 0.25, .columns = 3),
	CAPTURE_ROW("capture-10", "10 columns", 0.25, .columns = 10),
	CAPTURE_ROW("capture-50", "50 columns", 0.25, .columns = 50),
	CAPTURE_ROW("capture-types", "10 columns with uuid, numeric, arrays and jsonb", 0.2, .rich_types = 1),
	{
		"capture-wide", {.batch = 1000, .max_bytes = 512 * MB},
		{
			RING(wide_only_changed, wide_update),
			{"no_trigger", ROLE_BASELINE, &postgres, &wide_uncaptured, &wide_update},
			{"old_is_key", ROLE_REPORTED, &postgres, &wide_old_key, &wide_update},
			{"whole_rows", ROLE_REPORTED, &postgres, &wide_whole, &wide_update},
		},
		{{"setting a counter beside 20 kB, with only_changed", METRIC_EVENT_TIME, ROLE_BASELINE}},
		.time_share = 0.6,
	},
	{
		"capture-statement", {.batch = 1000},
		{
			RING(captured_by_ring_statement, captured_insert),
			{"no_trigger", ROLE_BASELINE, &postgres, &uncaptured, &captured_insert},
			{"outbox", ROLE_PEER, &postgres, &captured_by_outbox_statement, &captured_insert},
		},
		{{"capture by statement, added per row, 10 columns", METRIC_EVENT_TIME, ROLE_PEER, 0, true}},
		.time_share = 0.6,
	},
	{
		"backfill", {.batch = 200000, .events = 200000, .max_bytes = 256 * MB},
		{
			RING(filled_for_ring, backfill_ring),
			{"copy_to_json", ROLE_BASELINE, &postgres, &filled_for_copy, &backfill_copy},
			{"outbox", ROLE_PEER, &postgres, &filled_for_outbox, &backfill_outbox},
		},
		{
			{"backfill of 200,000 rows, against a copy into an outbox", METRIC_RATE, ROLE_PEER, 3},
			{"backfill of 200,000 rows, against COPY of their JSON", METRIC_RATE, ROLE_BASELINE, 0.5},
		},
	},
	{
		"pgbench", {.clients = 8, .batch = 1},
		{
			RING(pgbench_by_ring, pgbench),
			{"no_trigger", ROLE_BASELINE, &postgres, &pgbench_uncaptured, &pgbench},
			{"outbox", ROLE_REPORTED, &postgres, &pgbench_by_outbox, &pgbench},
			{"ceiling", ROLE_CEILING, &postgres, &pgbench_by_noop, &pgbench},
		},
		{{"pgbench with its accounts captured, 8 clients", METRIC_RATE, ROLE_BASELINE, 0.9}},
	},
	{
		"latency-memory", {.memory_only = 1, .batch = 1, .pace = 1000, .followers = 1},
		{
			RING(ring, ring_publish, &ring_follow), CEILING(noop_publish),
			{"wait_then_read", ROLE_REPORTED, &postgres, &ring, &ring_publish, &ring_wait_then_read},
			{"notify", ROLE_PEER, &postgres, &nothing, &notify, &notify_follow},
			REDIS(ROLE_REPORTED, , redis_stream, redis_add_one, &redis_follow),
		},
		{
			{"memory-only publish to delivery, p50", METRIC_P50, ROLE_PEER, 1},
			{"memory-only publish to delivery, p99", METRIC_P99, ROLE_PEER, 1},
		},
		.time_share = 1.5,
	},
	{
		"latency-durable", {.batch = 1, .pace = 1000, .followers = 1},
		{
			RING(ring, ring_publish, &ring_follow), CEILING(noop_publish),
			{"wait_then_read", ROLE_REPORTED, &postgres, &ring, &ring_publish, &ring_wait_then_read},
			{"table_notify", ROLE_PEER, &postgres, &table, &table_notify, &table_follow},
			REDIS(ROLE_REPORTED, _fsync, redis_stream, redis_add_one, &redis_follow),
		},
		{
			{"durable publish to delivery, p50", METRIC_P50, ROLE_PEER, 1},
			{"durable publish to delivery, p99", METRIC_P99, ROLE_PEER, 1},
		},
		.time_share = 1.5,
	},
	{
		"space-batch", {.events = 200000, .async_commit = 1}, SPACE(ring_publish_json),
		{{"space, batches of 100", METRIC_GROWTH, ROLE_NONE, 0.25}},
		.exact = true,
	},
	{
		"space-zstd", {.events = 200000, .async_commit = 1, .codec = ZSTD},
		{RING(ring_empty, ring_publish_json, .gauge = RING_BYTES)},
		{{"space, batches of 100, zstd", METRIC_GROWTH, ROLE_NONE, 0.15}},
		.exact = true,
	},
	{
		"space-noise", {.events = 200000, .async_commit = 1, .noise = 1}, SPACE(ring_publish_json),
		{{"space, batches of 100 that do not compress", METRIC_GROWTH, ROLE_NONE, 1.024}},
		.exact = true,
	},
	{
		"space-single", {.events = 20000, .batch = 1, .async_commit = 1, .noise = 1}, SPACE(ring_publish),
		{{"framing of a lone event", METRIC_FRAMING, ROLE_NONE, 48}},
		.exact = true,
	},
	{
		"wal", {.events = 200000}, WAL,
		{{"WAL, batches of 100", METRIC_GROWTH, ROLE_NONE, 0.3}},
		.exact = true,
	},
	{
		"wal-noise", {.events = 200000, .noise = 1}, WAL,
		{{"WAL, batches of 100 that do not compress", METRIC_GROWTH, ROLE_NONE, 1.05}},
		.exact = true,
	},
	{
		"disk", {.max_bytes = 4 * MB, .events = 1750000, .noise = 1, .old_snapshot = 1, .async_commit = 1},
		{
			RING(ring_empty, ring_publish_json,
				 .gauge = "SELECT " RING_FILE_BYTES " / ({max_bytes} * 1.02 + 1048576)"),
		},
		{{"disk over max_bytes + 2% + 1 MB, 100 laps under one snapshot", METRIC_GAUGE, ROLE_NONE, 1}},
		.exact = true,
	},
	AFTER_RESTART("restart-publish", "first publish", ring_publish_json),
	AFTER_RESTART("restart-read", "first read", ring_read),
	{
		"views-events", {.max_bytes = 256 * MB, .noise = 1, .consumers = 1}, VIEWS,
		{{"slowest view, a stream of a million events", METRIC_CALL_TIME, ROLE_NONE, 1}},
		.shared = true, .time_share = 0.1,
	},
	{
		"views-streams", {.streams = 1000, .max_bytes = MB, .fill = 100, .consumers = 1}, VIEWS,
		{{"slowest view, 1,000 streams", METRIC_CALL_TIME, ROLE_NONE, 100}},
		.shared = true, .time_share = 0.1,
	},
	{0},
};

/* clang-format on */
