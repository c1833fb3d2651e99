/*
 * consumer_views.c
 *	  The functions behind the views about consumers.
 *
 * They show the latest committed positions, whatever the caller's snapshot,
 * since the stream that those are measured against has no past versions.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "consumer/hold.h"
#include "consumer/lowest.h"
#include "format/origin.h"
#include "miscadmin.h"
#include "monitor/consumer_leases.h"
#include "monitor/consumer_state.h"
#include "monitor/observe.h"
#include "stream/evict.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"

/* About what a step takes without its lists of numbers. */
#define STEP_ROW_BYTES 200

PG_FUNCTION_INFO_V1(sr_consumer_status);
PG_FUNCTION_INFO_V1(sr_lease_status);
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
	bool shared = def->partitions > 0;
	char *handler = get_func_name(def->handler);
	const char *filter = def->filter;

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
	result_text(result, filter);
}

/* The time since then, or zero if that is 0. */
static void
result_age(Output *result, const StateCopy *copy, TimestampTz since)
{
	result_interval(result, since != 0 ? (double) Max(0, copy->now - since) : 0,
					true);
}

/* Who is working for the consumer. */
static void
add_workers(Output *result, const ConsumerState *state)
{
	result_int32(result, state->holder.pid);
	result_nonzero(result, state->holder.since);
	result_int32(result, state->transaction.pid);
	result_nonzero(result, state->transaction.since);
	result_nonzero(result, state->leaseholder.lease);
	result_nonzero(result, state->leaseholder.since);
	result_nonzero(result, state->silent.lease);
	result_nonzero(result, state->silent.since);
	result_nonzero(result, state->extended_at);
}

/* How many keys have a trouble, and which of them holds most. */
static void
add_trouble(Output *result, const Trouble *trouble, bool readable)
{
	result_int64(result, trouble->keys);
	result_text(result,
				readable && trouble->worst ? trouble->worst->key : NULL);
}

/* Why a stopped key is so, for the alert blocked. */
static const char *
name_stop(const HeldKey *key, TimestampTz now)
{
	if (key->waits_for_skip_gap)
		return "lost";
	if (key->snoozed_until > now)
		return "snoozed";
	return "failing";
}

/* The barrier that waits for a stopped key, or nulls. */
static void
add_blockage(Output *result, const Blockage *blocked, TimestampTz now,
			 bool readable)
{
	bool any = blocked->seq != 0;

	result_nonzero(result, blocked->seq);
	result_text(result, any && readable && blocked->op != OP_UNKNOWN
							? origin_op_name(blocked->op)
							: NULL);
	result_nonzero(result, blocked->since);
	result_text(result, any ? name_stop(blocked->key, now) : NULL);
	result_text(result, any && readable ? blocked->key->key : NULL);
}

/* What its events are waiting for. */
static void
add_waits(Output *result, const StateCopy *copy, const Waits *waits,
		  bool readable)
{
	result_age(result, copy, waits->ready_since);
	result_age(result, copy, waits->held_since);
	result_int64(result, waits->awake_events);
	result_age(result, copy, waits->awake_since);
	result_text(result, readable ? waits->awake_key : NULL);
	add_trouble(result, &waits->failing, readable);
	result_nonzero(result, waits->failing.since);
	result_int64(result, waits->failing.events);
	add_trouble(result, &waits->parked, readable);
	add_trouble(result, &waits->lost, readable);
	result_nonzero(result, waits->overflow_since);
	result_text(result, readable ? waits->overflow_key : NULL);
	add_blockage(result, &waits->blocked, copy->now, readable);
	result_text(result, readable ? waits->snoozed_key : NULL);
}

/* What the consumer is doing. */
static void
add_state(Output *result, StateCopy *copy, Consumer *consumer,
		  const Progress *progress)
{
	bool readable = may_read(copy->stream);
	ConsumerState state;

	consumer_state(consumer, copy, progress, &state);
	result_text(result, state.name);
	result_nonzero(result, state.unattended_since);
	add_workers(result, &state);
	add_waits(result, copy, &state.waits, readable);
	result_text(result, readable ? progress->ledger.tally.error : NULL);
	result_int64(result, progress->held_events);
	result_int64(result, progress->held_bytes);
	result_int64(result, Max(0, progress->buried_events -
									consumer->row.redriven_events));
	result_int64(result, progress->gap_seq);
}

/* The length of a value that may be toasted, or 0. */
static int64
value_bytes(Datum value)
{
	return value != (Datum) 0 ? (int64) toast_raw_datum_size(value) : 0;
}

/* About how much room the steps that are in use take. */
static int64
step_bytes(const Ledger *ledger)
{
	int64 bytes = 0;
	ListCell *cell;

	foreach(cell, ledger->slots)
	{
		const StepRow *step = lfirst(cell);

		if (step->kind != STEP_FREE)
			bytes += STEP_ROW_BYTES + value_bytes(step->seqs) +
					 value_bytes(step->lines) + value_bytes(step->tables) +
					 value_bytes(step->passed);
	}
	return bytes;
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
	result_int32(result, (int32) def->partitions);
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
	result_int64(result, list_length(progress->ledger.events));
	result_int64(result, step_bytes(&progress->ledger));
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

/* A lease's row of lease_status. */
static void
lease_row(Output *result, StateCopy *copy, const Progress *progress,
		  const LeaseState *lease)
{
	bool has_key = lease->events > 0 && may_read(copy->stream);

	result_int64(result, lease->id);
	result_text(result, lease->worker);
	result_int32(result, lease->pid);
	result_int64(result, lease->events);
	result_interval(result, (double) Max(0, copy->now - lease->oldest_since),
					lease->events > 0);
	result_nonzero(result, lease->leased_at);
	result_nonzero(result, lease->until);
	result_nonzero(result, lease->extended_at);
	result_add(result, BoolGetDatum(lease->in_transaction), true);
	result_nonzero(result, lease->oldest.seq);
	result_text(result,
				has_key ? key_of_event(copy, progress, &lease->oldest) : NULL);
	result_end_row(result);
}

/* A consumer's rows of lease_status. */
static void
lease_rows(StateCopy *copy, Consumer *consumer, const Progress *progress,
		   void *result)
{
	ListCell *cell;

	foreach(cell, leases_list(&progress->ledger, copy->now))
	{
		result_text(result, consumer->def.name);
		lease_row(result, copy, progress, lfirst(cell));
	}
}

/* A stream's rows of lease_status. */
static void
all_lease_rows(Output *result, StateCopy *copy)
{
	progress_of_each(copy, lease_rows, result);
}

Datum
sr_lease_status(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, all_lease_rows);
}

/* Why a key is held.  Progress keeps no errors, since they can be long. */
static const char *
key_error(Consumer *consumer, const HeldKey *key)
{
	const HeldRow *first;

	if (key->waits_for_skip_gap)
		return "it has lost events, and waits for skip_gap";
	if (key->events == 0)
		return NULL;
	first = hold_find(consumer, key->order.line, key->seq);
	return first ? first->error : NULL;
}

/* A key's row of held_keys. */
static void
key_row(Output *result, Consumer *consumer, const HeldKey *key, TimestampTz now)
{
	bool parked = key_is_parked(consumer, key);

	result_text(result, consumer->def.name);
	result_text(result, key->key);
	result_int64(result, key->events);
	result_nonzero(result, key->seq);
	result_nonzero(result, key->published_at);
	result_add(result, Int32GetDatum(key->retry.attempts), true);
	result_nonzero(result, parked || key->waits_for_skip_gap
							   ? 0
							   : Max(key->retry.at, key->snoozed_until));
	result_add(result, BoolGetDatum(parked), true);
	result_text(result, key_error(consumer, key));
	result_add(result, BoolGetDatum(key->snoozed_until > now), true);
	result_end_row(result);
}

/* A consumer's rows of held_keys. */
static void
key_rows(StateCopy *copy, Consumer *consumer, const Progress *progress,
		 void *result)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring held key", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	ListCell *cell;

	foreach(cell, progress->keys)
	{
		if (key_is_held(lfirst(cell), copy->now))
			key_row(result, consumer, lfirst(cell), copy->now);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
}

/* A stream's rows of held_keys, for a role that may read it. */
static void
all_key_rows(Output *result, StateCopy *copy)
{
	if (may_read(copy->stream))
		progress_of_each(copy, key_rows, result);
}

Datum
sr_held_keys(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, all_key_rows);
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
