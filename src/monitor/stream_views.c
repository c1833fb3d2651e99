/*
 * stream_views.c
 *	  The functions behind the views about streams and memory.
 *
 * None reads events: the figures come from the stream's state and a few seeks.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/pg_type.h"
#include "catalog/visit.h"
#include "miscadmin.h"
#include "monitor/observe.h"
#include "storage/bufmgr.h"
#include "storage/pool.h"
#include "storage/procarray.h"
#include "stream/file.h"
#include "stream/upkeep.h"
#include "utils/array.h"
#include "utils/builtins.h"
#include "value/payload.h"
#include "worker/sample.h"

PG_FUNCTION_INFO_V1(sr_stream_status);
PG_FUNCTION_INFO_V1(sr_stream_depth);
PG_FUNCTION_INFO_V1(sr_stream_internals);
PG_FUNCTION_INFO_V1(sr_stream_history);
PG_FUNCTION_INFO_V1(sr_memory);
PG_FUNCTION_INFO_V1(sr_batch_bytes);

/* The settings that were given.  compression is stored even if it was not. */
static Datum
declared_settings(Oid relid)
{
	static const char *const chosen[] = {
		"retention_seconds", "max_bytes",
		"max_events",		 "on_full",
		"durable",			 "max_delivery_seconds",
		"dedupe_ids",		 "max_scheduled_bytes"};
	ArrayBuildState *names =
		initArrayResult(TEXTOID, CurrentMemoryContext, false);
	ListCell *cell;

	foreach(cell, settings_fetch_options(relid))
		for (int i = 0; i < lengthof(chosen); i++)
			if (strcmp(lfirst_node(DefElem, cell)->defname, chosen[i]) == 0)
				accumArrayResult(names, CStringGetTextDatum(chosen[i]), false,
								 TEXTOID, CurrentMemoryContext);
	return makeArrayResult(names, CurrentMemoryContext);
}

/* Raw bytes for each stored byte, over all that has been published. */
static double
compression_ratio(const StateHot *hot)
{
	return hot->stored_bytes > 0
			   ? Max(1, (double) hot->counters[COUNT_PUBLISHED_BYTES] /
							(double) hot->stored_bytes)
			   : 1;
}

static void
status_row(Output *result, StateCopy *copy)
{
	/* The transaction is shown what it has altered, as with any catalog. */
	StreamSettings declared = settings_of_relation(copy->stream->rel);
	const StreamSettings *settings = &declared;

	copy_find_end(copy);
	result_add(result, Float8GetDatum(settings->retention_seconds), true);
	result_int64(result, settings->max_bytes);
	result_nonzero(result, settings->max_events);
	result_text(result, full_policy_names[settings->on_full]);
	result_text(result, payload_type_name(settings->payload_type));
	result_add(result, BoolGetDatum(settings->durable), true);
	result_add(result, Float8GetDatum(settings->max_delivery_seconds),
			   settings->max_delivery_seconds > 0);
	result_int64(result, settings->dedupe_ids);
	result_add(result, declared_settings(copy->stream->relid), true);
	for (int i = 0; i < COUNTERS; i++)
		result_int64(result, copy->state.hot.counters[i]);
	result_text(result, codec_names[settings->compression]);
	result_int64(result, copy->state.hot.stored_bytes);
	result_add(result, Float8GetDatum(compression_ratio(&copy->state.hot)),
			   true);
	result_int64(result, settings->max_scheduled_bytes);
	result_add(result, BoolGetDatum(settings->two_phase), true);
	result_end_row(result);
}

Datum
sr_stream_status(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, status_row);
}

/*
 * How much history the stream holds.  One that is evicting for room shows it;
 * for one that is still filling, the rate so far is carried forward.
 */
static void
add_effective_retention(Output *result, const StateCopy *copy,
						double oldest_usecs, double size_ratio,
						double count_ratio)
{
	const StateHot *hot = &copy->state.hot;
	double age_bound = copy->stream->settings.retention_seconds * USECS_PER_SEC;
	double ratio = Max(size_ratio, count_ratio);
	bool evicting = hot->evicting.range.last + 1 == hot->tail.seq &&
					(hot->evicting.reason == LOSS_SIZE ||
					 hot->evicting.reason == LOSS_COUNT);
	double usecs = ratio == 0 ? age_bound
				   : evicting && ratio > 0.5
					   ? oldest_usecs
					   : Max(oldest_usecs, USECS_PER_SEC) / ratio;

	result_interval(result, Min(usecs, age_bound), true);
	result_text(result,
				loss_reason_names[usecs >= age_bound		 ? LOSS_AGE
								  : count_ratio > size_ratio ? LOSS_COUNT
															 : LOSS_SIZE]);
}

/* Bytes saved by compression for each stored byte, headers included. */
static double
saved_share(const StateHot *hot)
{
	int64 saved = hot->counters[COUNT_PUBLISHED_BYTES] - hot->stored_bytes;

	return saved > 0 ? (double) saved /
						   (double) page_framed_bytes(Max(1, hot->head.pos))
					 : 0;
}

static void
depth_row(Output *result, StateCopy *copy)
{
	const Stream *stream = copy->stream;
	const StateHot *hot = &copy->state.hot;
	Traffic traffic = measure_traffic(stream);
	Flow peak = stats_peak(&traffic, copy->now);
	Slowest slowest;
	Lag all;
	int64 bytes;
	double size_ratio;
	double count_ratio;
	double oldest_usecs;
	double event_rate;
	double byte_rate;
	int blocking_pid;

	sample_slowest(copy, &slowest);
	copy_measure(copy, 0, &all);
	bytes = page_framed_bytes(hot->head.pos - hot->tail.pos);
	size_ratio = (double) bytes / (double) stream->settings.max_bytes;
	count_ratio =
		stream->settings.max_events > 0
			? (double) all.events / (double) stream->settings.max_events
			: 0;
	oldest_usecs = all.events > 0 ? (double) (copy->now - all.first_time) : 0;
	stats_rates(&traffic, copy->now, &event_rate, &byte_rate);
	blocking_pid = BackendXidGetPid(copy->blocking_xid);

	result_nonzero(result, all.first_seq);
	result_int64(result, copy->last_seq);
	result_int64(result, all.events);
	result_int64(result, bytes);
	result_int64(result, Min(bytes, measure_pool_use(stream).ring_bytes));
	result_add(result, Float8GetDatum(Max(size_ratio, count_ratio)), true);
	result_interval(result, oldest_usecs, all.events > 0);
	result_int64(result, slowest.lag.events);
	result_int64(result, slowest.lag.bytes);
	result_add(result, Float8GetDatum(event_rate), true);
	result_int64(result, peak.bytes);
	result_int64(result, peak.events);
	add_effective_retention(result, copy, oldest_usecs, size_ratio,
							count_ratio);
	result_add(result, Int32GetDatum(blocking_pid), blocking_pid != 0);
	result_int64(result, bytes + (int64) ((double) bytes * saved_share(hot)));
	result_add(result, TransactionIdGetDatum(copy->blocking_xid),
			   TransactionIdIsValid(copy->blocking_xid));
	result_end_row(result);
}

Datum
sr_stream_depth(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, depth_row);
}

static void
internals_row(Output *result, StateCopy *copy)
{
	Stream *stream = copy->stream;
	Backlog backlog = measure_backlog(stream);
	PoolUse use = measure_pool_use(stream);
	const StateCold *cold = &copy->state.cold;
	Traffic traffic = measure_traffic(stream);
	Flow peak = stats_peak(&traffic, copy->now);

	result_int64(result, traffic.active_seconds);
	result_int64(result, traffic.measured.events);
	result_int64(result, traffic.batches);
	result_int64(result, traffic.measured.bytes);
	result_int64(result, peak.bytes);
	result_int64(result, peak.events);
	result_int64(result, use.reserved_bytes);
	result_int64(result,
				 (int64) RelationGetNumberOfBlocks(stream->rel) * BLCKSZ);
	result_int64(result, file_limit_bytes(stream));
	result_int64(result, use.dedupe_bytes);
	result_int64(result, copy->state.hot.ids.live);
	result_add(
		result,
		Int32GetDatum((int32) (cold->evictions.length + cold->drops.length) +
					  (copy->state.hot.evicting.range.first > 0)),
		true);
	result_add(result,
			   Int32GetDatum((int32) Min(backlog.periods, HISTORY_PERIODS)),
			   true);
	result_nonzero(result, backlog.firing_since);
	result_int64(result, backlog.trend.baseline);
	result_end_row(result);
}

Datum
sr_stream_internals(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, internals_row);
}

static void
history_rows(Output *result, StateCopy *copy)
{
	Backlog backlog = measure_backlog(copy->stream);

	for (int64 i = Max(0, backlog.periods - HISTORY_PERIODS);
		 i < backlog.periods; i++)
	{
		const Period *period = &backlog.history[i % HISTORY_PERIODS];

		result_int64(result, period->start);
		result_int64(result, period->min_backlog);
		result_int64(result, period->max_backlog);
		result_int64(result, period->published);
		result_int64(result, period->drained);
		result_end_row(result);
	}
}

Datum
sr_stream_history(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, history_rows);
}

static void
free_expired(Stream *stream, void *arg)
{
	upkeep_stream(stream, false);
}

Datum
sr_memory(PG_FUNCTION_ARGS)
{
	Output result;
	int64 reserved;
	int64 used;
	ListCell *cell;

	/* So that this view agrees with the others about what has expired. */
	registry_require();
	foreach(cell, registry_list(MyDatabaseId))
		visit_stream(lfirst_oid(cell), false, free_expired, NULL);

	pool_usage(&reserved, &used);
	result_begin_row(&result, fcinfo);
	result_int64(&result, pool_total_chunks() * (int64) CHUNK_BYTES);
	result_int64(&result, reserved * (int64) CHUNK_BYTES);
	result_int64(&result, used * (int64) CHUNK_BYTES);
	result_add(&result, Int32GetDatum(registry_count()), true);
	return result_end_row(&result);
}

/* For sizing.  Assumes no keys, and a stream of more than two batches. */
Datum
sr_batch_bytes(PG_FUNCTION_ARGS)
{
	Event event = {.payload_bytes =
					   (uint32) arg_in_range(PG_GETARG_INT64(0), "event_bytes",
											 0, MAX_PAYLOAD_BYTES)};
	double events = (double) arg_in_range(PG_GETARG_INT64(1), "batch_events", 1,
										  PG_INT64_MAX);
	double ratio = PG_GETARG_FLOAT8(2);
	size_t bytes = event_bytes(&event);
	int header_bytes = ratio > 1 ? LONG_HEADER_BYTES : SHORT_HEADER_BYTES;
	size_t per_batch =
		Min(MAX_BATCH_EVENTS, Max(1, BATCH_TARGET_BYTES / bytes));

	PG_RETURN_FLOAT8((events * (double) bytes / ratio +
					  ceil(events / (double) per_batch) * header_bytes) *
					 BLCKSZ / PAGE_DATA_BYTES);
}
