/*
 * upkeep.c
 *	  Keeping a stream within its bounds while nobody publishes.
 *
 * Readers never depend on this: they apply the bounds to their own view.  It
 * gives memory back, and makes evictions permanent.
 */
#include "postgres.h"

#include "access/xact.h"
#include "log/reservation.h"
#include "log/dedupe.h"
#include "log/evict.h"
#include "log/ack_horizon.h"
#include "relation/lifecycle.h"
#include "log/recovery.h"
#include "log/settle.h"
#include "log/upkeep.h"
#include "utils/timestamp.h"

#include "util/fault.h"

/* The view that users get.  Under reject, age takes only what is acknowledged.
 */
void
copy_take_for_reading(StateCopy *copy, Stream *stream)
{
	copy_take(copy, stream, NULL);
	if (stream->settings.on_full == ON_FULL_REJECT &&
		evict_is_due(&stream->settings, &copy->state, copy->now))
	{
		AckHorizon horizon;

		/* Parallel mode allows no new snapshot, and a low floor is safe. */
		if (IsInParallelMode())
			ack_horizon_cached(stream, &horizon, copy->now);
		else
			horizon = ack_horizon_get(stream);

		copy_take(copy, stream, &horizon);
	}
}

/* Without wait, leave the work to a publisher that has the stream now. */
void
upkeep_stream(Stream *stream, bool wait)
{
	StreamShared *shared = stream->shared;
	Stream widest = lifecycle_widest(stream);
	const StreamSettings *settings = &widest.settings;
	bool committed = !lifecycle_is_altered(stream->relid);
	bool resize_ids = committed && !settings->durable &&
					  settings->dedupe_ids != shared->state.cold.dedupe_ids;
	TimestampTz now = GetCurrentTimestamp();
	AckHorizon horizon;

	if (stream->standby)
		return;
	if (settings->on_full == ON_FULL_REJECT &&
		evict_is_due(settings, &shared->state, now))
		ack_horizon_get(stream);
	resize_ids = resize_ids && reservation_claim(stream);

	if (wait)
		LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	else if (!LWLockConditionalAcquire(&shared->append_lock, LW_EXCLUSIVE))
		return;
	settle_batches(stream, NULL);
	ack_horizon_cached(stream, &horizon, now);
	evict_expired(&widest, &shared->state, &horizon, now);
	evict_for_space(&widest, &shared->state, (Space){0, 0}, now);
	if (resize_ids)
		dedupe_prepare(stream, true);
	recovery_save(stream);
	LWLockRelease(&shared->append_lock);
	if (committed)
		reservation_release(shared, settings);
}

/*
 * Log the fate of every finished transaction.  Returns the oldest id that the
 * stream may still ask the commit log about, at most horizon.
 */
TransactionId
upkeep_freeze(Stream *stream, TransactionId horizon)
{
	LWLockAcquire(&stream->shared->append_lock, LW_EXCLUSIVE);
	recovery_save(stream);
	horizon = settle_oldest_xid(stream, horizon);
	if (!stream->skip_ids)
		horizon = dedupe_oldest_xid(stream, horizon);
	LWLockRelease(&stream->shared->append_lock);
	return horizon;
}

/*
 * Fill a new file, sized for the stream's settings, with the newest events
 * that fit.  The old file stays whole in case of a rollback.  The caller has
 * the stream to itself, so no batch is in flight.
 */
void
upkeep_rewrite(Stream *stream, Relation to)
{
	const StreamSettings *settings = &stream->settings;
	const StreamState *old = &stream->shared->state;
	Journal journal;
	StateCopy copy;
	StreamState *state = &copy.state;
	IdEntry *ids;

	stream->skip_ids = settings->durable && settings->dedupe_ids == 0;
	upkeep_freeze(stream, InvalidTransactionId);
	if (!settings->durable)
	{
		journal_open(&journal, to, old);
		return;
	}

	copy_take_for_reading(&copy, stream);
	ids = dedupe_collect(stream, settings->dedupe_ids, &state->hot.ids);
	journal_plan(&state->cold, settings->max_bytes, settings->dedupe_ids);
	state->cold.base_page = PosPage(
		state->hot.tail.pos + (StateIsEmpty(state) ? PAGE_DATA_BYTES - 1 : 0));
	journal_open(&journal, to, state);
	journal_write_ids(&journal, to, &state->cold, 0, ids, state->hot.ids.next);
	FAULT_POINT("rewrite");
	journal_copy_pages(&journal, to, state, stream->rel, &old->cold);
	pfree(ids);
}
