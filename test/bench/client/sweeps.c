/*
 * sweeps.c
 *	  The wide mode: one field of the shape varies, and a cliff shows as a jump.
 *
 * The cells of one value share a fixture and run in order, so those that read
 * come before those that publish.
 */
#include "systems.h"

/* clang-format off */

#define CELL_ON(fixture, label, call, ...) {label, ROLE_SUBJECT, &postgres, &(fixture), call, __VA_ARGS__}
#define CELL(...) CELL_ON(ring, __VA_ARGS__)
#define VIEW(view) CELL(view, VIEW_CALL(view))
#define CEILING {"ceiling", ROLE_CEILING, &postgres, &ring, &noop_publish_json}

#define READ CELL("read", &ring_read)
#define CONSUME CELL("consume_ack", &ring_consume)
#define READS READ, CELL("read_batch", &ring_read_batch), CELL("select", &ring_select), CONSUME
#define PUBLISH CELL("publish", &ring_publish, .shape = {.batch = 1})
#define PUBLISH_BATCH CELL("publish_batch", &ring_publish_json)
#define BATCH_WRITES \
	PUBLISH_BATCH, CELL("publish_text_array", &ring_publish_text), \
	CELL("insert", &ring_insert), CELL("copy", &ring_copy)
#define MAIN_VIEWS VIEW("depth"), VIEW("delivery_age"), VIEW("eviction_gaps")

/* The calls that move no events.  A pair undoes itself, so it can be repeated. */
#define ASK(label, sql) CELL_ON(ring_attended, label, ASK_CALL(sql))
#define CALL(function, arguments) "SELECT * FROM stream_ring." #function "(" arguments ")"
#define FUNCTION(function, arguments) ASK(#function, CALL(function, arguments))
#define PAIR(first, first_arguments, second, second_arguments) \
	ASK(#first " + " #second, CALL(first, first_arguments) ";" CALL(second, second_arguments))
#define CLAIM_AND(label, calls) \
	ASK("claim + " label, "SELECT " calls " FROM stream_ring.claim('s0', 'shared', 1)")
#define NACK "stream_ring.nack('s0', 'shared', lease, 0)"
#define SHARED_CALLS \
	CLAIM_AND("nack", NACK), \
	CLAIM_AND("extend_lease + nack", "stream_ring.extend_lease('s0', 'shared', lease), " NACK), \
	ASK("wait_for shared", CALL(wait_for, "'s0', 'shared'")), \
	ASK("seek shared", CALL(seek, "'s0', 'shared', start_at => 'earliest'"))
#define OTHER_CALLS \
	FUNCTION(last_seq, "'s0'"), FUNCTION(last_published_seq, "'s0'"), \
	ASK("read since", CALL(read, "'s0', max_events => 1, since => now()")), \
	FUNCTION(wait, "'s0'"), FUNCTION(wait_for, "'s0', 'c0'"), \
	FUNCTION(wait_any, "ARRAY['s0'], NULL"), FUNCTION(wait_ready, "ARRAY['s0'], NULL"), \
	FUNCTION(seek, "'s0', 'c0', start_at => 'earliest'"), FUNCTION(skip_gap, "'s0', 'c0'"), \
	FUNCTION(alter_consumer, "'s0', 'c0', 'skip'"), SHARED_CALLS, \
	PAIR(create_consumer, "'s0', 'new'", drop_consumer, "'s0', 'new'"), \
	PAIR(create_stream, "'new'", drop_stream, "'new'"), \
	PAIR(declare_stage, "'s0', 'new'", drop_stage, "'s0', 'new'"), \
	FUNCTION(advise, "'s0'"), \
	FUNCTION(size_retention, "@seq, 100, 8"), FUNCTION(size_capacity, "240, @seq, 100, 60"), \
	FUNCTION(verify_stream, "'s0'"), FUNCTION(alter_stream, "'s0', 3600"), \
	FUNCTION(trim_stream, "'s0', 1"), \
	VIEW("streams"), VIEW("consumers"), VIEW("leases"), VIEW("held_keys"), MAIN_VIEWS, \
	VIEW("depth_history"), VIEW("alerts"), VIEW("audit"), VIEW("memory"), \
	ASK("depth of one stream", "SELECT * FROM stream_ring.depth WHERE stream = 's0'")

#define SWEEP(field, ...) .shared = true, .axis = #field, .values = {__VA_ARGS__}

const Row sweep_rows[] = {
	{
		"event", {.memory_only = 1, .batch = 10, .max_bytes = 128 * MB},
		{READS, PUBLISH, BATCH_WRITES, CEILING},
		SWEEP(event_bytes, 16, 240, 4 * KB, MB),
	},
	{
		"event-durable", {.batch = 10, .max_bytes = 128 * MB},
		{READ, PUBLISH, PUBLISH_BATCH},
		SWEEP(event_bytes, 16, 240, 4 * KB, MB),
	},
	{
		"forms", {.memory_only = 1},
		{
			READS, CELL("read_text", &ring_read_text), CELL("read in a subquery", &ring_read_nested),
			CELL("copy_out", &ring_copy_out), BATCH_WRITES,
			CELL("publish_array_literal", &ring_publish_literal),
			CELL("publish_jsonb", &ring_publish_jsonb), CELL("publish_keyed", &ring_publish_keyed),
			CELL("publish_each_row", &ring_publish_each), CEILING,
		},
		SWEEP(event_bytes, 16, 240, 4 * KB),
	},
	{
		"text", {.memory_only = 1, .text = 1},
		{
			CELL("read_text", &ring_read_text), CELL("read_batch", &ring_read_batch),
			CELL("publish_text_array", &ring_publish_text),
			CELL("publish_array_literal", &ring_publish_literal),
		},
		SWEEP(event_bytes, 16, 240, 4 * KB),
	},
	{
		"bytea", {.memory_only = 1, .batch = 10, .max_bytes = 128 * MB},
		{
			CELL_ON(ring_bytea, "read_bytea", &ring_read_bytea),
			CELL_ON(ring_bytea, "read_batch", &ring_read_batch),
			CELL_ON(ring_bytea, "publish_bytea", &ring_publish_bytea, .shape = {.batch = 1}),
		},
		SWEEP(event_bytes, 16, 240, 4 * KB, MB),
	},
	{
		"batch", {.memory_only = 1, .max_bytes = 128 * MB},
		{READS, BATCH_WRITES, CEILING},
		SWEEP(batch, 1, 10, 100, 1000, 10000, 100000),
	},
	{
		"batch-durable", {.max_bytes = 128 * MB},
		{CONSUME, PUBLISH_BATCH},
		SWEEP(batch, 1, 100, 10000, 100000),
	},
	{
		"clients", {.memory_only = 1},
		{READS, PUBLISH, BATCH_WRITES, CEILING},
		SWEEP(clients, 1, 4, 16, 64),
	},
	{
		"clients-durable", {0},
		{CONSUME, PUBLISH, PUBLISH_BATCH},
		SWEEP(clients, 1, 4, 16, 64),
	},
	{
		"streams", {.batch = 10, .fill = 100, .max_bytes = MB, .async_commit = 1},
		{READ, PUBLISH, PUBLISH_BATCH},
		SWEEP(streams, 1, 100, 1000, 10000),
	},
	{
		"consumers", {.memory_only = 1},
		{CONSUME, PUBLISH, PUBLISH_BATCH},
		SWEEP(consumers, 1, 10, 100, 1000),
	},
	{
		"partitions", {.consumers = 1, .async_commit = 1},
		{SHARED_CALLS, VIEW("leases"), VIEW("delivery_age")},
		SWEEP(partitions, 1, 16, 256, 10000),
	},
	{
		"calls-size", {.consumers = 1, .noise = 1, .async_commit = 1}, {OTHER_CALLS},
		SWEEP(max_bytes, MB, GB), .time_share = 0.5,
	},
	{
		"calls-streams", {.consumers = 1, .fill = 100, .max_bytes = MB, .async_commit = 1}, {OTHER_CALLS},
		SWEEP(streams, 100, 10000), .time_share = 0.5,
	},
	{
		"calls-consumers", {.max_bytes = MB, .async_commit = 1}, {OTHER_CALLS},
		SWEEP(consumers, 100, 1000), .time_share = 0.5,
	},
	{
		"waiters", {.memory_only = 1, .batch = 1, .max_bytes = 8 * MB},
		{
			CELL("delivery", &ring_publish, &ring_follow, .shape = {.pace = 200}),
			CELL("delivery_to_one_worker", &ring_publish, &ring_work, .shape = {.pace = 200, .async_commit = 1}),
			CELL("publish_followed", &ring_publish, &ring_follow),
			CELL("publish_batch_followed", &ring_publish_json, &ring_follow, .shape = {.batch = 100}),
			CELL("publish_beside_idle", &ring_publish, &ring_wait_elsewhere),
		},
		SWEEP(followers, 1, 16, 64, 256),
	},
	{
		"size", {.scatter = 1, .noise = 1},
		{
			READ, CELL("select", &ring_select), VIEW("depth"), PUBLISH_BATCH,
			CELL("first_read_after_restart", &ring_read, .shape = {.restart = 1, .events = 100}),
			CELL("read_after_restart", &ring_read),
			CELL("select_after_restart", &ring_select),
			CELL("depth_after_restart", VIEW_CALL("depth")),
			CELL("publish_batch_after_restart", &ring_publish_json),
		},
		SWEEP(max_bytes, MB, 64 * MB, 512 * MB, 4 * GB),
	},
	{0},
};

/* clang-format on */
