/*
 * consumer_state.c
 *	  What a consumer is doing, for someone on call.
 *
 * A worker that hangs has often committed nothing, so this also looks at the
 * rows that open transactions are writing, and at their locks.
 */
#include "postgres.h"

#include "format/clock.h"
#include "monitor/consumer_leases.h"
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

/* Keep the holder who has been at it for longest. */
static void
note_holder(Holder *longest, Holder holder)
{
	if (holder.present && (!longest->present || holder.since < longest->since))
		*longest = holder;
}

/* Note the worker who has an event. */
static void
note_leased(ConsumerState *state, const LedgerEvent *leased)
{
	const LedgerLease *lease = leased->lease;
	Holder holder = {true, leased->grant->pid, leased->grant->at, lease->id};

	note_holder(&state->leaseholder, holder);
	if (lease->heartbeat != NULL)
	{
		holder.since = Max(holder.since, lease->heartbeat->at);
		state->extended_at = Max(state->extended_at, lease->heartbeat->at);
	}
	note_holder(&state->silent, holder);
}

/* Look at a shared consumer.  Returns when a worker was last seen at it. */
static TimestampTz
look_at_shared(ConsumerState *state, const Ledger *ledger, TimestampTz now)
{
	TimestampTz active_at = ledger->leased_at;
	ListCell *cell;

	foreach(cell, ledger->events)
	{
		const LedgerEvent *leased = lfirst(cell);

		if (progress_lease_is_live(leased->lease, now))
			note_leased(state, leased);
		else if (!leased->lease->closed)
			active_at = Max(active_at, leased->lease->until);
	}
	foreach(cell, ledger->in_flight)
	{
		const StepRow *step = lfirst(cell);

		if (leases_step_is_open(step) && (!state->transaction.present ||
										  step->at < state->transaction.since))
			state->transaction =
				(Holder){true, leases_step_pid(step), step->at};
	}
	return active_at;
}

/* Look at one that is not shared.  Returns when it was last handed events. */
static TimestampTz
look_at_plain(ConsumerState *state, Consumer *consumer,
			  const Progress *progress)
{
	Holder *holder = &state->transaction;
	ConsumerRow acking = consumer->row;
	StepRow delivery = step_blank(consumer, 0);

	if (progress->lag.events == 0 && progress->lag.lost == 0)
		return 0;
	row_fetch(&consumer->tables, &step_table, &delivery);
	holder->pid = definition_lock_holder(&consumer->def, LOCK_USE);
	holder->present = holder->pid != 0;
	if (!holder->present)
	{
		if (progress->lag.events == 0)
			state->unattended_since = DT_NOBEGIN;
		return delivery.at;
	}

	if (delivery.head.contended)
	{
		row_peek(&consumer->tables, &step_table, &delivery);
		holder->since = delivery.at;
	}
	else if (acking.head.contended)
	{
		row_peek(&consumer->tables, &consumer_table, &acking);
		holder->since = acking.pace.last_ack_at;
	}

	/* The rows may have no time, or that of work in an earlier transaction. */
	holder->since = Max(holder->since, transaction_start(holder->pid));
	return delivery.at;
}

/* The word for a state. */
static const char *
name_state(const ConsumerState *state, const Consumer *consumer)
{
	const Waits *waits = &state->waits;

	if (consumer->def.crashed)
		return "crashed";
	if (consumer->def.paused)
		return "paused";
	if (state->holder.present)
		return "working";
	if (waits->blocked.seq != 0)
		return "blocked";
	if (waits->parked.keys > 0 || waits->lost.keys > 0)
		return "parked";
	if (waits->failing.keys > 0)
		return "backing off";
	return waits->awake_since != 0 ? "working" : "idle";
}

/* progress is the consumer's, measured against the copy. */
void
consumer_state(Consumer *consumer, StateCopy *copy, const Progress *progress,
			   ConsumerState *state)
{
	TimestampTz active_at;

	*state = (ConsumerState){0};
	keys_find_waits(copy, consumer, progress, &state->waits);
	state->unattended_since = state->waits.due_since;
	if (consumer->def.partitions > 0)
		active_at = look_at_shared(state, &progress->ledger, copy->now);
	else
		active_at = look_at_plain(state, consumer, progress);
	note_holder(&state->holder, state->transaction);
	note_holder(&state->holder, state->leaseholder);
	active_at = Max(active_at, progress->last_ack_at);
	if (clock_is_behind(copy->now, active_at))
		active_at = 0;
	state->name = name_state(state, consumer);

	/*
	 * Work has waited since it was ready, or since a worker last came.  If none
	 * ever has, the consumer is absent at once.
	 */
	if (consumer->def.paused || state->holder.present)
		state->unattended_since = 0;
	else if (state->unattended_since != 0)
		state->unattended_since = active_at == 0
									  ? DT_NOBEGIN
									  : Max(state->unattended_since, active_at);
}
