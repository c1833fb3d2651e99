/*
 * shape.h
 *	  The numbers that describe a workload, whichever system runs it.
 *
 * A shape is built in layers: the defaults, the row, the row's entry, a sweep's
 * axis, then --set.  In the tables, a field left at zero keeps the value below.
 */
#ifndef BENCH_SHAPE_H
#define BENCH_SHAPE_H

#include <stdio.h>

#include "util.h"

/* X(name, default, meaning) */
#define SHAPE_FIELDS(X) \
	X(clients, 1, "connections that make the timed call") \
	X(followers, 0, "connections that wait or read beside them") \
	X(batch, 100, "events in a call") \
	X(event_bytes, 0, "size of an event, from 16; 0: as in EVENTS, or 240") \
	X(noise, 0, "1: events that do not compress") \
	X(codec, 0, "compression; 0: the default, 1: none, 2: lz4, 3: zstd") \
	X(streams, 1, "streams, used in turn") \
	X(consumers, 0, "consumers of each stream") \
	X(partitions, 16, "leases that a shared consumer has out at once") \
	X(keys, 2000, "keys, where events have many") \
	X(in_hand, 0, "keys that a worker keeps under its one lease") \
	X(max_bytes, 64 * MB, "size bound of each stream") \
	X(memory_only, 0, "1: memory-only streams and unlogged tables") \
	X(text, 0, "1: text streams; 0: JSON streams") \
	X(dedupe_ids, 0, "size of the dedupe window") \
	X(columns, 10, "columns of a captured table") \
	X(rich_types, 0, "1: they include uuid, array and jsonb") \
	X(failing_keys, 0, "keys whose events a worker fails") \
	X(fill, 0, "events put in each stream beforehand; 0: until it wraps") \
	X(warm_events, 0, \
	  "events moved before timing starts; 0: a short time's worth") \
	X(events, 0, "events to time; 0: as many as the time allows") \
	X(pace, 0, "calls a second; 0: as fast as possible") \
	X(delay_ms, 0, "milliseconds until timers are due") \
	X(scatter, 0, "1: read at random positions; 0: in order") \
	X(tcp, 0, "1: loopback TCP, which NATS needs; 0: Unix sockets") \
	X(restart, 0, "1: restart PostgreSQL before the first call") \
	X(old_snapshot, 0, "1: hold a snapshot throughout") \
	X(wal_rate, 0, "MB a second that the WAL's device takes; 0: no limit") \
	X(async_commit, 0, "1: turn synchronous_commit off")

typedef struct Shape
{
#define DECLARE_FIELD(name, initial, meaning) int64_t name;
	SHAPE_FIELDS(DECLARE_FIELD)
#undef DECLARE_FIELD
	bool from_file; /* the events are a file's, and event_bytes their mean */
} Shape;

extern const Shape default_shape;

extern void shape_overlay(Shape *shape, const Shape *layer);
extern int64_t *shape_field(Shape *shape, const char *name, size_t name_length);
extern void shape_assign(Shape *shape, const char *assignment);
extern char *shape_expand(const Shape *shape, const char *template);
extern void shape_print_help(FILE *out);

#endif /* BENCH_SHAPE_H */
