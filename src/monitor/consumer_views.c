/*
 * consumer_views.c
 *	  The functions behind the views about consumers.
 *
 * They show the latest committed positions, whatever the caller's snapshot,
 * since the stream that those are measured against has no past versions.
 */
#include "postgres.h"

#include "monitor/observe.h"
#include "miscadmin.h"
#include "log/evict.h"
#include "consumer/progress.h"
#include "utils/builtins.h"

PG_FUNCTION_INFO_V1(sr_consumer_status);
PG_FUNCTION_INFO_V1(sr_partition_status);
PG_FUNCTION_INFO_V1(sr_stream_gaps);

/* When the first bound takes the consumer's next event, if it stands still. */
static void
add_time_to_loss(Output *result, const StateCopy *copy, const Lag *lag)
{
	const StreamSettings *settings = &copy->stream->settings;
	Traffic traffic = measure_traffic(copy->stream);
	Space room =
		evict_room(settings, &copy->state, &(AckHorizon){true, lag->batch});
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

static void
status_row(StateCopy *copy, const Consumer *consumer, const Progress *progress,
		   void *result)
{
	const ConsumerRow *head = &consumer->head.f;
	const Lag *lag = &progress->lag;
	const char *owner = GetUserNameFromId(head->owner, true);

	result_text(result, consumer->head.name);
	result_add(result,
			   DirectFunctionCall1(namein, CStringGetDatum(owner ? owner : "")),
			   owner != NULL);
	result_int64(result, progress->acked_seq);
	result_text(result, head->skip_gaps ? "skip" : "error");
	result_nonzero(result, progress->last_ack_at);
	result_add(result, Int32GetDatum(head->partitions), head->partitions > 0);
	result_add(result, Int32GetDatum(head->max_attempts), head->partitions > 0);
	result_text(result, consumer->head.dead_letter);
	result_int64(result, lag->events);
	result_int64(result, lag->bytes);
	result_interval(
		result, lag->events > 0 ? (double) (copy->now - lag->first_time) : 0,
		true);
	result_add(result, Float8GetDatum(progress->drain_rate), true);
	add_time_to_loss(result, copy, lag);
	result_int64(result, progress->lost_events);
	result_end_row(result);
}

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
	result_end_row(result);
}

Datum
sr_consumer_status(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, status_rows);
}

static void
partition_rows(StateCopy *copy, const Consumer *consumer,
			   const Progress *progress, void *result)
{
	/* A worker's error may quote the payload. */
	bool may_read =
		stream_permits(copy->stream->relid, STREAM_READ, GetUserId());

	for (int part = 0; part < consumer->head.f.partitions; part++)
	{
		const Row *row = &consumer->parts[part];

		result_text(result, row->name);
		result_add(result, Int32GetDatum(part), true);
		result_int64(result, Max(row->f.acked_seq, progress->acked_seq));
		result_nonzero(
			result, row->f.leased_until > copy->now ? row->f.leased_until : 0);
		result_add(result, Int32GetDatum(row->f.attempts), true);
		result_text(result, may_read ? row->last_error : NULL);
		result_add(
			result,
			BoolGetDatum(partition_is_exhausted(copy, consumer, &row->f)),
			true);
		result_end_row(result);
	}
}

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

static void
gap_rows(StateCopy *copy, const Consumer *consumer, const Progress *progress,
		 void *result)
{
	LossList gaps = *consumer->gaps.gaps;

	if (progress->lag.lost > 0)
		progress_add_gaps(copy, &consumer->head, progress->loss_after + 1,
						  copy->last_seq, progress->lag.lost, &gaps);
	loss_rows(result, consumer->head.name, &gaps);
}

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
