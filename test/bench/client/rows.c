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

#define DEDUPE \
	{ \
		RING(ring_deduping, ring_publish_deduped, .shape = {.dedupe_ids = 100000}), \
		{"without_ids", ROLE_BASELINE, &postgres, &ring, &ring_publish_json}, \
		CEILING(noop_publish_deduped), \
	}

#define CAPTURE_ROW(row, column_count) \
	{ \
		row, {.batch = 1000, .columns = (column_count)}, \
		{ \
			RING(captured_by_ring, captured_insert), \
			{"no_trigger", ROLE_BASELINE, &postgres, &uncaptured, &captured_insert}, \
			{"outbox", ROLE_PEER, &postgres, &captured_by_outbox, &captured_insert}, \
			{"pgq", ROLE_PEER, &postgres_with_pgq, &captured_by_pgq, &captured_insert}, \
			{"ceiling", ROLE_CEILING, &postgres, &captured_by_noop, &captured_insert}, \
		}, \
		{{"capture, added per row, " #column_count " columns", METRIC_EVENT_TIME, ROLE_PEER, 0.25, true}}, \
		.time_share = 0.6, \
	}

/* A stream's first call after a restart, against one 256 times smaller. */
#define AFTER_RESTART(row, title, call) \
	{ \
		row, {.restart = 1, .scatter = 1, .events = 100, .max_bytes = 256 * MB}, \
		{ \
			RING(ring, call), \
			{"small_stream", ROLE_BASELINE, &postgres, &ring, &(call), .shape = {.max_bytes = MB}}, \
		}, \
		{{title " after a restart, 256 MB stream against 1 MB", METRIC_CALL_TIME, ROLE_BASELINE, 2}}, \
	}

#define VIEW(view) {view, ROLE_SUBJECT, &postgres, &ring, VIEW_CALL(view)}
#define VIEWS \
	{ \
		VIEW("streams"), VIEW("depth"), VIEW("delivery_age"), VIEW("eviction_gaps"), \
		VIEW("memory"), VIEW("consumers"), VIEW("partitions"), VIEW("depth_history"), \
		VIEW("alerts"), VIEW("audit"), CEILING(noop_ask), \
	}

#define RING_FILE_BYTES "pg_total_relation_size('streams.s0')"
#define WAL_BYTES "SELECT pg_current_wal_insert_lsn() - '0/0'"
#define SPACE(ring_call) \
	{ \
		RING(ring_empty, ring_call, .gauge = "SELECT bytes FROM stream_ring.depth"), \
		{"stream_ring_file", ROLE_REPORTED, &postgres, &ring_empty, &(ring_call), \
		 .gauge = "SELECT " RING_FILE_BYTES}, \
		{"table", ROLE_REPORTED, &postgres, &table, &table_insert, \
		 .gauge = "SELECT pg_total_relation_size('work.events')"}, \
		REDIS(ROLE_REPORTED, , redis_empty, redis_add, .gauge = "MEMORY USAGE s0 SAMPLES 0"), \
	}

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
		{{"memory-only JSON, batches of 100, 8 clients", METRIC_RATE, ROLE_PEER, 3}},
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
		{{"durable JSON, batches of 100, 8 clients", METRIC_RATE, ROLE_PEER, 3}},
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
		{RING(ring, ring_read), CEILING(noop_read), REDIS(ROLE_PEER, , redis_stream, redis_range)},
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
	{
		"workers", {.clients = 8, .fill = 400000, .max_bytes = 128 * MB},
		{
			RING(ring_shared, ring_claim), CEILING(noop_consume),
			{"skip_locked", ROLE_PEER, &postgres, &table_queue, &table_claim},
			REDIS(ROLE_PEER, _fsync, redis_group, redis_claim),
		},
		{{"8 durable workers claim and ack batches of 100", METRIC_RATE, ROLE_PEER, 2}},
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
	CAPTURE_ROW("capture-3", 3),
	CAPTURE_ROW("capture-10", 10),
	CAPTURE_ROW("capture-50", 50),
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
		{{"space, batches of 100", METRIC_GROWTH, ROLE_NONE, 1.024}},
		.exact = true,
	},
	{
		"space-single", {.events = 20000, .batch = 1, .async_commit = 1}, SPACE(ring_publish),
		{{"framing of a lone event", METRIC_FRAMING, ROLE_NONE, 48}},
		.exact = true,
	},
	{
		"wal", {.events = 200000},
		{
			RING(ring, ring_publish_json, .gauge = WAL_BYTES),
			{"table_copy", ROLE_REPORTED, &postgres, &table, &table_copy, .gauge = WAL_BYTES},
			{"pgq_copy", ROLE_REPORTED, &postgres_with_pgq, &pgq, &pgq_copy, .gauge = WAL_BYTES},
		},
		{{"WAL, batches of 100", METRIC_GROWTH, ROLE_NONE, 1.05}},
		.exact = true,
	},
	{
		"disk", {.max_bytes = 4 * MB, .events = 1750000, .old_snapshot = 1, .async_commit = 1},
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
		"views-events", {.max_bytes = 256 * MB, .consumers = 1}, VIEWS,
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
