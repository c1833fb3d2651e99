/*
 * consumer_state.c
 *	  What a consumer is doing, for someone on call.
 *
 * A worker that hangs has often committed nothing, so this also looks at the
 * rows that open transactions are writing, and at their locks.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/tend.h"
#include "format/clock.h"
#include "monitor/consumer_state.h"
#include "util/compat.h"
#include "utils/backend_status.h"

/* When a process began its transaction; 0 if the server does not track that. */
static TimestampTz
transaction_start(int pid)
{
	/* The server caches this until our transaction ends, so it may be stale. */
	pgstat_clear_backend_activity_snapshot();
	for (int i = pgstat_fetch_stat_numbackends(); i > 0; i--)
	{
		const PgBackendStatus *status = &compat_backend_at(i)->backendStatus;

		if (status->st_procpid == pid)
			return status->st_xact_start_timestamp;
	}
	return 0;
}

/*
 * A holder with no committed lease may have left no time in the rows, or they
 * may have that of earlier work.  It began no earlier than its transaction.
 */
static void
date_by_transaction(Holder *holder)
{
	TimestampTz start = transaction_start(holder->pid);

	holder->since = Max(holder->since, start);
}

/* Who has a partition of a shared consumer. */
Holder
consumer_state_holder(Consumer *consumer, const StateCopy *copy,
					  const PartitionRow *row)
{
	PartitionRow pending = *row;
	Holder holder = {0};

	row_peek(&consumer->tables, &partition_table, &pending);
	if (row->head.contended)
	{
		holder.pid = definition_lock_holder(&consumer->def, row->part);
		holder.present = holder.in_transaction = holder.pid != 0;
		if (holder.pid == pending.lease.pid || row->lease.id != 0)
			holder.since = pending.lease.since;
		if (holder.present && row->lease.id == 0)
			date_by_transaction(&holder);
	}
	if (!holder.present && row->lease.id != 0 && row->lease.until > copy->now)
		holder =
			(Holder){true, row->lease.pid, row->lease.since, row->lease.id};
	return holder;
}

/* Keep the holder who has been at it for longest. */
static void
note_holder(ConsumerState *state, Holder holder)
{
	if (holder.present &&
		(!state->holder.present || state->holder.since == 0 ||
		 (holder.since != 0 && holder.since < state->holder.since)))
		state->holder = holder;
}

/* Note that work has been waiting since then, and keep the earliest time. */
static void
note_ready(ConsumerState *state, TimestampTz since)
{
	if (state->unattended_since == 0 || since < state->unattended_since)
		state->unattended_since = since;
}

/* Add a partition.  Returns whether it can go on in the stream. */
static bool
note_partition(ConsumerState *state, Consumer *consumer, const StateCopy *copy,
			   const PartitionRow *row)
{
	Holder holder = consumer_state_holder(consumer, copy, row);
	bool parked = tend_is_parked_in_place(consumer, copy, row);
	bool delayed = tend_delayed_until(copy, row) != 0;
	bool waiting = tend_is_waiting_for_room(consumer, copy, row);

	note_holder(state, holder);
	state->parked_keys += parked;
	state->failing_keys += delayed && !parked;
	state->hold_is_full |=
		waiting || ((parked || delayed) && !row->lease.barrier &&
					!hold_has_room(consumer, row, row->waiting_bytes));
	if (holder.present)
		return false;
	if (row->lease.id != 0)
		note_ready(state, row->lease.until);
	else if (row->held.due_at != 0 && row->held.due_at <= copy->now)
		note_ready(state, row->held.due_at);
	return !parked && !delayed && !waiting && row->lease.id == 0;
}

/* Look at a shared consumer.  Returns when a worker last took a lease. */
static TimestampTz
look_at_shared(ConsumerState *state, Consumer *consumer, const StateCopy *copy,
			   const Progress *progress)
{
	TimestampTz leased_at = 0;
	TimestampTz failed_at = 0;

	state->parked_keys = progress->parked_keys;
	state->failing_keys = progress->held_keys - progress->parked_keys;
	for (int part = 0; part < consumer->row.partitions; part++)
	{
		const PartitionRow *row = progress->parts[part];

		if (note_partition(state, consumer, copy, row) &&
			part == progress->next_part &&
			!(progress->at_barrier && progress->held_events > 0))
			note_ready(state, progress->next_time);
		leased_at = Max(leased_at, row->lease.since);
		if (row->failed_at > failed_at)
			state->last_error = row->failed_error;
		failed_at = Max(failed_at, row->failed_at);
	}
	return leased_at;
}

/* Look at one that is not shared.  Returns when it was last handed events. */
static TimestampTz
look_at_plain(ConsumerState *state, Consumer *consumer,
			  const Progress *progress)
{
	Holder *holder = &state->holder;
	ConsumerRow acking = consumer->row;
	PartitionRow delivery;

	if (progress->lag.events == 0 && progress->lag.lost == 0)
		return 0;
	partition_fetch(consumer, 0, &delivery);
	holder->pid = definition_lock_holder(&consumer->def, LOCK_USE);
	holder->present = holder->in_transaction = holder->pid != 0;
	if (!holder->present)
		note_ready(state, progress->lag.events > 0 ? progress->lag.first_time
												   : DT_NOBEGIN);
	else if (delivery.head.contended)
	{
		row_peek(&consumer->tables, &partition_table, &delivery);
		holder->since = delivery.lease.since;
	}
	else if (acking.head.contended)
	{
		row_peek(&consumer->tables, &consumer_table, &acking);
		holder->since = acking.pace.last_ack_at;
	}
	if (holder->present)
		date_by_transaction(holder);
	return delivery.lease.since;
}

/* The word for a state. */
static const char *
name_state(const ConsumerState *state, const Consumer *consumer, const Lag *lag)
{
	if (consumer->def.crashed)
		return "crashed";
	if (consumer->def.paused)
		return "paused";
	if (state->holder.present)
		return "working";
	if (state->parked_keys > 0)
		return "parked";
	if (state->failing_keys > 0)
		return "backing off";
	return lag->events > 0 ? "working" : "idle";
}

/* progress is the consumer's, measured against the copy. */
void
consumer_state(Consumer *consumer, const StateCopy *copy,
			   const Progress *progress, ConsumerState *state)
{
	TimestampTz active_at;

	*state = (ConsumerState){0};
	if (consumer->row.partitions > 0)
		active_at = look_at_shared(state, consumer, copy, progress);
	else
		active_at = look_at_plain(state, consumer, progress);
	active_at = Max(active_at, progress->last_ack_at);
	if (clock_is_behind(copy->now, active_at))
		active_at = 0;
	state->name = name_state(state, consumer, &progress->lag);

	/* Work has waited since it was ready, or since a worker last came. */
	if (consumer->def.paused || state->holder.present)
		state->unattended_since = 0;
	else if (state->unattended_since != 0)
		state->unattended_since = active_at == 0
									  ? DT_NOBEGIN
									  : Max(state->unattended_since, active_at);
}
