/*
 * sweeps.c
 *	  The wide mode: one field of the shape varies, and a cliff shows as a jump.
 *
 * The cells of one value share a fixture and run in order, so those that read
 * come before those that publish.
 */
#include "systems.h"

/* clang-format off */

#define CELL(label, call, ...) {label, ROLE_SUBJECT, &postgres, &ring, call, __VA_ARGS__}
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
		{READ, PUBLISH, PUBLISH_BATCH, VIEW("streams"), MAIN_VIEWS, VIEW("memory")},
		SWEEP(streams, 1, 100, 1000, 10000),
	},
	{
		"consumers", {.memory_only = 1},
		{CONSUME, PUBLISH, PUBLISH_BATCH, VIEW("consumers"), MAIN_VIEWS},
		SWEEP(consumers, 1, 10, 100, 1000),
	},
	{
		"waiters", {.memory_only = 1, .batch = 1, .max_bytes = 8 * MB},
		{
			CELL("delivery", &ring_publish, &ring_follow, .shape = {.pace = 200}),
			CELL("publish_followed", &ring_publish, &ring_follow),
			CELL("publish_batch_followed", &ring_publish_json, &ring_follow, .shape = {.batch = 100}),
			CELL("publish_beside_idle", &ring_publish, &ring_wait_elsewhere),
		},
		SWEEP(followers, 1, 16, 64, 256),
	},
	{
		"size", {.scatter = 1},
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
