/*
 * upkeep.c
 *	  Keeping a stream within its bounds, and its state settled.
 *
 * Every append does this first, and the sampler does it while nobody
 * publishes.  Readers never depend on it: they apply the bounds to their own
 * copy.  It gives memory back, and makes evictions permanent.
 */
#include "postgres.h"

#include "format/clock.h"
#include "stream/dedupe.h"
#include "stream/evict.h"
#include "stream/reservation.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/store.h"
#include "stream/upkeep.h"
#include "util/fault.h"
#include "utils/timestamp.h"

/*
 * Learn the fate of the transactions that lost events while they ran.  voided,
 * if given, collects the numbers of those that failed.
 */
void
upkeep_settle_doubts(Stream *stream, RangeSet *voided)
{
	StreamShared *shared = stream->shared;
	const StateCold *cold = &shared->state.cold;

	AssertAppendLocked(shared);
	for (int i = (int) cold->doubt_count - 1; i >= 0; i--)
	{
		Doubt doubt = cold->doubts[i];
		Fate fate = settle_xid_fate(stream, (TransactionId) doubt.xid);

		if (fate == FATE_RUNNING)
			continue;
		state_settle_doubt(shared_begin_change(shared), i,
						   fate != FATE_ABORTED);
		shared_end_change(shared);
		if (fate == FATE_ABORTED && voided != NULL)
			range_add(voided, doubt.first, doubt.last, 0);
	}
}

/*
 * Move the settled point up to the first batch in flight.  voided, if given,
 * collects the numbers found void.
 */
void
upkeep_settle(Stream *stream, RangeSet *voided)
{
	StreamShared *shared = stream->shared;
	StreamState *state = &shared->state;

	upkeep_settle_doubts(stream, voided);

	/* After TRUNCATE, damaged batches must not be in anyone's way. */
	if (stream->settings.trimmed_through >= state->hot.head.seq - 1 &&
		!StateIsEmpty(state))
		evict_all(stream, state, LOSS_TRIM, GetCurrentTimestamp());

	while (state->hot.settled_pos < state->hot.head.pos)
	{
		Batch batch;
		Fate fate;

		store_read_header(stream, state, state->hot.settled_pos, &batch);
		fate = settle_batch_fate(stream, state, &batch);
		if (fate == FATE_RUNNING)
			break;

		if (fate == FATE_ABORTED)
		{
			/*
			 * Marked first: past the settled point, unmarked means committed.
			 */
			FAULT_POINT("settle_void");
			if (stream->settings.durable)
				journal_set_void(stream->rel, &state->cold.layout, batch.pos);
			ring_set_state(&shared->ring, batch.pos, BATCH_VOID);
			if (voided != NULL)
				range_add(voided, batch.header.first_seq,
						  BatchEndSeq(&batch.header) - 1, 0);
		}

		if (fate == FATE_COMMITTED)
			shared_begin_routine(shared);
		else
			shared_begin_change(shared);
		state_settle(state, &batch, fate == FATE_COMMITTED);
		if (fate == FATE_COMMITTED)
			atomic_raise(&shared->committed_seq, state->hot.settled_seq - 1);
		else /* no consumer needs a void batch, so the horizon may rise */
			shared_outdate_horizon(shared);
		shared_end_change(shared);
	}
}

/*
 * Settle and evict.  Returns the time to stamp a batch with.  If horizon is
 * given it gets the cached ack horizon, and *exact whether that is the true
 * one.
 */
TimestampTz
upkeep_catch_up(Stream *stream, AckHorizon *horizon, bool *exact)
{
	StreamState *state = &stream->shared->state;
	TimestampTz now = GetCurrentTimestamp();
	AckHorizon known = NOTHING_ACKNOWLEDGED;

	AssertAppendLocked(stream->shared);
	if (clock_has_moved(state, now))
	{
		clock_follow(shared_begin_change(stream->shared), now);
		shared_end_change(stream->shared);
	}
	upkeep_settle(stream, NULL);
	if (horizon != NULL)
	{
		*exact = ack_horizon_cached(stream, horizon, now);
		known = *horizon;
	}
	evict_to_bounds(stream, state, &known, now);
	return Max(now, state->hot.head_time);
}

/*
 * Take the append lock, settle the batches, and evict as far as the cached ack
 * horizon allows.  Without wait, returns false if someone has the lock.
 */
bool
upkeep_lock_within_bounds(Stream *stream, bool wait)
{
	AckHorizon horizon;
	bool exact;

	if (wait)
		stream_lock(stream);
	else if (!stream_try_lock(stream))
		return false;
	upkeep_catch_up(stream, &horizon, &exact);
	return true;
}

/* As upkeep_lock_within_bounds, after looking for acks that allow more. */
static bool
lock_and_evict(Stream *stream, bool wait)
{
	/* This reads the state with no lock, only to guess whether to look. */
	if (stream->settings.on_full == ON_FULL_REJECT &&
		evict_is_due(&stream->settings, &stream->shared->state,
					 GetCurrentTimestamp()))
		ack_horizon_get(stream);
	return upkeep_lock_within_bounds(stream, wait);
}

/* Without wait, leave the work to a publisher that has the stream now. */
void
upkeep_stream(Stream *stream, bool wait)
{
	if (stream->standby || !lock_and_evict(stream, wait))
		return;
	dedupe_settle(stream);
	stream_save(stream);
	if (stream->shared->reserved_chunks > 0)
		reservation_adjust(stream->shared);
	stream_unlock(stream);
}

/*
 * Make permanent what readers take for evicted, so that a wider bound does not
 * bring it back.  Likewise a dedupe window that was set to 0 goes now, or a
 * damaged one would return with the next size.  No other window is touched,
 * since that reads its ids, and the caller may be about to discard them.
 */
void
upkeep_evict(Stream *stream)
{
	lock_and_evict(stream, true);
	if (stream->settings.dedupe_ids == 0)
		dedupe_settle(stream);
	stream_save(stream);
	stream_unlock(stream);
}

/*
 * Log the fate of every finished transaction.  Returns the oldest id that the
 * stream may still ask the commit log about, at most horizon.
 */
TransactionId
upkeep_freeze(Stream *stream, TransactionId horizon)
{
	stream_lock(stream);
	upkeep_settle(stream, NULL);
	dedupe_settle(stream);
	stream_save(stream);
	horizon = dedupe_oldest_xid(stream, settle_oldest_xid(stream, horizon));
	stream_unlock(stream);
	return horizon;
}

/*
 * The last number given out, after making sure that a crash will not take it
 * back even if its transaction failed.  Reads no page of events.
 */
int64
upkeep_save_head(Stream *stream)
{
	const StreamState *state = &stream->shared->state;
	int64 last_seq;

	stream_lock_to_save(stream);
	last_seq = state_is_new(state) ? 0 : state->hot.head.seq - 1;
	stream_unlock(stream);
	return last_seq;
}
