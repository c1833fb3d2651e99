/*
 * consumer_views.c
 *	  The functions behind the views about consumers.
 *
 * They show the latest committed positions, whatever the caller's snapshot,
 * since the stream that those are measured against has no past versions.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/lowest.h"
#include "consumer/tend.h"
#include "miscadmin.h"
#include "monitor/consumer_state.h"
#include "monitor/observe.h"
#include "stream/evict.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

PG_FUNCTION_INFO_V1(sr_consumer_status);
PG_FUNCTION_INFO_V1(sr_partition_status);
PG_FUNCTION_INFO_V1(sr_held_keys);
PG_FUNCTION_INFO_V1(sr_stream_gaps);

/* How long until a bound evicts the consumer's next event, if it stalls. */
static void
add_time_to_loss(Output *result, const StateCopy *copy, const Lag *lag)
{
	const StreamSettings *settings = &copy->stream->settings;
	Traffic traffic = measure_traffic(copy->stream);
	Space room = evict_room(settings, &copy->state, &LagHorizon(lag));
	double usecs = settings->retention_seconds * USECS_PER_SEC -
				   (double) (copy->now - lag->first_time);
	double event_rate;
	double byte_rate;

	stats_rates(&traffic, copy->now, &event_rate, &byte_rate);
	if (event_rate > 0)
		usecs =
			Min(usecs, USECS_PER_SEC *
						   Min((double) room.events / event_rate,
							   (double) page_framed_bytes(Max(0, room.bytes)) /
								   byte_rate));
	result_interval(result, lag->lost > 0 ? 0 : usecs,
					settings->on_full != ON_FULL_REJECT && lag->events > 0);
}

/* An integer for which zero stands for NULL. */
static void
result_int32(Output *result, int32 value)
{
	result_add(result, Int32GetDatum(value), value != 0);
}

/* Keys and workers' errors may quote what is in the stream. */
static bool
may_read(const Stream *stream)
{
	return stream_permits(stream->relid, STREAM_READ, GetUserId());
}

/* The settings that 1.0.0 did not have, all but paused null unless shared. */
static void
add_settings(Output *result, const Consumer *consumer)
{
	const Definition *def = &consumer->def;
	bool shared = consumer->row.partitions > 0;
	char *handler = get_func_name(def->handler);

	if (handler != NULL)
		handler = quote_qualified_identifier(
			get_namespace_name(get_func_namespace(def->handler)), handler);
	result_add(result, BoolGetDatum(def->paused), true);
	result_add(result, Float8GetDatum(def->backoff_seconds), shared);
	result_add(result, Float8GetDatum(def->max_backoff_seconds), shared);
	result_nonzero(result, shared ? hold_limit(consumer) : 0);
	result_text(result, handler);
	result_add(result, Float8GetDatum(def->handler_timeout_seconds),
			   handler != NULL);
	result_add(result, BoolGetDatum(lowest_holds_publishers(def)), true);
}

/* What the consumer is doing. */
static void
add_state(Output *result, StateCopy *copy, Consumer *consumer,
		  const Progress *progress)
{
	ConsumerState state;

	consumer_state(consumer, copy, progress, &state);
	result_text(result, state.name);
	result_nonzero(result, state.unattended_since);
	result_int32(result, state.holder.pid);
	result_nonzero(result, state.holder.since);
	result_nonzero(result, state.holder.lease);
	result_add(result, BoolGetDatum(state.holder.in_transaction), true);
	result_text(result, may_read(copy->stream) ? state.last_error : NULL);
	result_int64(result, progress->held_events);
	result_int64(result, progress->held_bytes);
	result_int64(result, state.failing_keys);
	result_int64(result, state.parked_keys);
	result_add(result, BoolGetDatum(state.hold_is_full), true);
	result_int64(result, Max(0, progress->buried_events -
									consumer->row.redriven_events));
}

/* The fraction of the stream's capacity that holds what the consumer needs. */
static double
share_needed(const StateCopy *copy, const Lag *lag)
{
	const StreamSettings *settings = &copy->stream->settings;
	Space capacity = evict_capacity(settings);
	Space room = evict_room(settings, &copy->state, &LagHorizon(lag));

	return 1 - Min((double) room.bytes / (double) capacity.bytes,
				   (double) room.events / (double) capacity.events);
}

/* A consumer's row of consumer_status. */
static void
status_row(StateCopy *copy, Consumer *consumer, const Progress *progress,
		   void *result)
{
	const Definition *def = &consumer->def;
	const Lag *lag = &progress->lag;
	const char *owner = GetUserNameFromId(def->owner, true);

	result_text(result, def->name);
	result_add(result,
			   DirectFunctionCall1(namein, CStringGetDatum(owner ? owner : "")),
			   owner != NULL);
	result_int64(result, progress->acked_seq);
	result_text(result, def->skip_gaps ? "skip" : "error");
	result_nonzero(result, progress->last_ack_at);
	result_int32(result, consumer->row.partitions);
	result_int32(result, def->partitions > 0 ? (int32) def->max_attempts : 0);
	result_text(result, get_rel_name(def->dead_letter));
	result_int64(result, lag->events);
	result_int64(result, lag->bytes);
	result_interval(
		result, lag->events > 0 ? (double) (copy->now - lag->first_time) : 0,
		true);
	result_add(result, Float8GetDatum(progress->drain_rate), true);
	add_time_to_loss(result, copy, lag);
	result_int64(result, progress->lost_events);
	add_settings(result, consumer);
	add_state(result, copy, consumer, progress);
	result_add(result, Float8GetDatum(share_needed(copy, lag)), true);
	result_end_row(result);
}

/* Add that many nulls. */
static void
result_nulls(Output *result, int count)
{
	while (count-- > 0)
		result_add(result, (Datum) 0, false);
}

/* What readers with no consumer have missed.  Returns the count. */
static int64
list_reader_gaps(const StateCopy *copy, LossList *gaps)
{
	Readers readers = measure_readers(copy->stream);
	int64 total = 0;

	gaps->length = 0;
	for (int i = 0; i < readers.gaps.length; i++)
	{
		const Range *range = &readers.gaps.ranges[i];
		int64 events = Min(range->count,
						   state_used(&copy->state, range->first, range->last));

		state_losses(&copy->state, range->first, range->last, events, gaps);
		total += events;
	}
	if (gaps->length > 0)
		gaps->losses[gaps->length - 1].detected_at = readers.last_gap_at;
	return total;
}

/* The consumers, and one row for the readers that have none. */
static void
status_rows(Output *result, StateCopy *copy)
{
	int64 age = measure_readers(copy->stream).age;
	LossList gaps;

	progress_of_each(copy, status_row, result);
	if (age == 0)
		return;

	result_nulls(result, 10);
	result_interval(result, (double) (age - 1), true);
	result_nulls(result, 2);
	result_int64(result, list_reader_gaps(copy, &gaps));
	result_nulls(result, result->desc->natts - result->columns);
	result_end_row(result);
}

Datum
sr_consumer_status(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, status_rows);
}

/* A partition's row of partition_status. */
static void
partition_row(Output *result, StateCopy *copy, Consumer *consumer,
			  const PartitionRow *row, int64 acked_seq)
{
	Holder holder = consumer_state_holder(consumer, copy, row);
	bool failing = row->held.events > 0 || row->retry_through > row->acked_seq;
	int32 attempts = failing ? row->failed_attempts : 0;

	result_text(result, consumer->def.name);
	result_add(result, Int32GetDatum(row->part), true);
	result_int64(result, Max(row->acked_seq, acked_seq));
	result_nonzero(result, row->lease.id != 0 && row->lease.until > copy->now
							   ? row->lease.until
							   : tend_delayed_until(copy, row));
	result_add(
		result,
		Int32GetDatum(row->lease.id != 0 ? row->lease.attempt : attempts),
		true);
	result_text(result,
				failing && may_read(copy->stream) ? row->failed_error : NULL);
	result_add(result,
			   BoolGetDatum(
				   (row->held.parked_keys > 0 &&
					row->held.parked_attempts >= consumer->def.max_attempts) ||
				   tend_is_parked_in_place(consumer, copy, row)),
			   true);
	result_int32(result, holder.pid);
	result_nonzero(result, holder.since);
	result_int64(result, row->held.events);
	result_nonzero(result,
				   row->retry_seq > row->acked_seq ? row->retry_seq : 0);
	result_end_row(result);
}

/* A consumer's rows of partition_status. */
static void
partition_rows(StateCopy *copy, Consumer *consumer, const Progress *progress,
			   void *result)
{
	for (int part = 0; part < consumer->row.partitions; part++)
		partition_row(result, copy, consumer, progress->parts[part],
					  progress->stream_seq);
}

/* A stream's. */
static void
all_partition_rows(Output *result, StateCopy *copy)
{
	progress_of_each(copy, partition_rows, result);
}

Datum
sr_partition_status(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, all_partition_rows);
}

/* A line's row of held_keys. */
static void
line_row(Output *result, const Consumer *consumer, const HeldRow *first,
		 int64 events)
{
	bool parked = retry_is_exhausted(consumer, &first->retry);

	result_text(result, consumer->def.name);
	result_text(result, first->key);
	result_add(result, Int32GetDatum(first->part), true);
	result_int64(result, events);
	result_int64(result, first->seq);
	result_int64(result, first->published_at);
	result_add(result, Int32GetDatum(first->retry.attempts), true);
	result_nonzero(result, parked ? 0 : first->retry.at);
	result_add(result, BoolGetDatum(parked), true);
	result_text(result, first->retry.error);
	result_end_row(result);
}

/* A consumer's rows of held_keys. */
static void
line_rows(Output *result, Consumer *consumer, TimestampTz now)
{
	HeldRow held = {.head = rows_head(consumer)};
	HeldRow *first = NULL;
	int64 events = 0;
	RowScan scan;

	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&held_table, NULL, &held, 2});
	while (row_scan_next(&scan, &held))
	{
		if (hold_is_expired(consumer, &held, now))
			continue;
		if (first == NULL || first->line != held.line)
		{
			if (first != NULL)
				line_row(result, consumer, first, events);
			held.headers = held.text = held.binary = (Datum) 0;
			first = row_copy(&held_table, &held);
			events = 0;
		}
		events++;
	}
	row_scan_end(&scan);
	if (first != NULL)
		line_row(result, consumer, first, events);
}

/* A stream's rows of held_keys, for a role that may read it. */
static void
all_line_rows(Output *result, StateCopy *copy)
{
	ListCell *cell;

	if (!may_read(copy->stream))
		return;
	foreach(cell, definition_list(copy->stream->relid, NULL))
	{
		Consumer consumer;

		consumer_attach(&consumer, copy->stream, lfirst(cell));
		if (consumer.row.partitions > 0)
			line_rows(result, &consumer, copy->now);
		consumer_close(&consumer);
	}
}

Datum
sr_held_keys(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, all_line_rows);
}

/* Rows of stream_gaps. */
static void
loss_rows(Output *result, const char *consumer, const LossList *gaps)
{
	for (int i = 0; i < gaps->length; i++)
	{
		const Loss *loss = &gaps->losses[i];

		result_text(result, consumer);
		result_int64(result, loss->range.first);
		result_int64(result, loss->range.last);
		result_int64(result, loss->range.count);
		result_text(result, loss_reason_names[loss->reason]);
		result_int64(result, loss->first_time);
		result_int64(result, loss->last_time);
		result_int64(result, loss->detected_at);
		result_end_row(result);
	}
}

/* A consumer's gaps: those on record, and those that it has yet to meet. */
static void
gap_rows(StateCopy *copy, Consumer *consumer, const Progress *progress,
		 void *result)
{
	LossList gaps = {0};

	if (progress->lost_events > progress->lag.lost)
		gaps_load(consumer, &gaps);
	for (int i = 0; i < progress->unrecorded.length; i++)
		loss_add(&gaps, &progress->unrecorded.losses[i]);
	loss_rows(result, consumer->def.name, &gaps);
}

/* A stream's gaps, with those of the readers that have no consumer. */
static void
all_gap_rows(Output *result, StateCopy *copy)
{
	LossList gaps;

	progress_of_each(copy, gap_rows, result);
	list_reader_gaps(copy, &gaps);
	loss_rows(result, NULL, &gaps);
}

Datum
sr_stream_gaps(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, all_gap_rows);
}
