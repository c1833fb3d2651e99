/*
 * state_copy.c
 *	  A private copy of a stream's window, with its bounds applied.
 *
 * Any function here may find that publishers have overtaken the copy.  It
 * then takes a new one and starts over, so its own answer is consistent, but
 * callers must not keep marks across calls.
 */
#include "postgres.h"

#include "format/clock.h"
#include "miscadmin.h"
#include "stream/evict.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/state_copy.h"
#include "utils/timestamp.h"

/*
 * The stream as committed.  With horizon NULL, nothing that reject could hold
 * is taken for expired.  Users get theirs from copy_take_for_reading.
 */
void
copy_take(StateCopy *copy, Stream *stream, const AckHorizon *horizon)
{
	copy->stream = stream;
	copy->refreshes = 0;
	copy->own_trim = 0;
	copy->horizon = horizon ? *horizon : NOTHING_ACKNOWLEDGED;
	copy_refresh(copy);
}

/*
 * Learn the fate of the transactions that lost events while they ran.  Only a
 * failure inside COMMIT puts the shared state right at once.
 */
static void
settle_doubts(Stream *stream, StreamState *state)
{
	for (int i = (int) state->cold.doubt_count - 1; i >= 0; i--)
	{
		Fate fate =
			settle_xid_fate(stream, (TransactionId) state->cold.doubts[i].xid);

		if (fate != FATE_RUNNING)
			state_settle_doubt(state, i, fate != FATE_ABORTED);
	}
}

/*
 * A standby is told of no commit, and has only the state to go by.  Numbers
 * that a running transaction has lost are no loss yet, so it stops before them
 * unless a settled batch follows.
 */
static int64
committed_on_standby(const StreamState *state)
{
	const StateCold *cold = &state->cold;
	int64 end = state->hot.head.seq;

	/* The list is in no order, so each step back starts the search again. */
	for (int i = 0; i < cold->doubt_count; i++)
		if (cold->doubts[i].first < end &&
			cold->doubts[i].last >=
				state_position(state, Min(end, state->hot.settled_seq) - 1))
		{
			end = cold->doubts[i].first;
			i = -1;
		}
	return Max(state_position(state, end - 1), cold->restored_seq);
}

void
copy_refresh(StateCopy *copy)
{
	Stream *stream = copy->stream;
	StreamState *state = &copy->state;

	do
	{
		CHECK_FOR_INTERRUPTS();
		/* Read first, so that the window has every batch that it covers. */
		copy->committed_seq =
			(int64) pg_atomic_read_u64(&stream->shared->committed_seq);
		store_copy_state(stream, state);
		copy->now = GetCurrentTimestamp();
		if (!stream->standby && clock_has_moved(state, copy->now))
			clock_follow(state, copy->now);
	} while (!evict_trimmed(stream, state, copy->own_trim, copy->now) ||
			 !evict_to_bounds(stream, state, &copy->horizon, copy->now));
	settle_doubts(stream, state);
	stream_flush(stream);
	if (stream->standby)
		copy->committed_seq = committed_on_standby(state);
	copy->end_known = false;
	copy->refreshes++;
}

/* The fate of a batch that was read after the copy was taken. */
Fate
copy_batch_fate(StateCopy *copy, const Batch *batch)
{
	Fate fate = settle_batch_fate(copy->stream, &copy->state, batch);

	if (fate == FATE_COMMITTED && batch->pos >= copy->state.hot.settled_pos)
		stream_flush(copy->stream);
	return fate;
}

/*
 * Walk the unsettled batches, and note the void ones in the copy.  Its settled
 * point must stay, since their pages do not say so yet.
 */
static bool
find_end(StateCopy *copy)
{
	StreamState *state = &copy->state;
	const StateHot *hot = &state->hot;
	Batch batch;

	copy->blocking_xid = InvalidTransactionId;
	for (uint64 pos = hot->settled_pos; pos < hot->head.pos;
		 pos = BatchEndPos(&batch))
	{
		const BatchHeader *header = &batch.header;
		Fate fate;

		if (!store_read_header(copy->stream, state, pos, &batch))
			return false;
		if ((fate = copy_batch_fate(copy, &batch)) == FATE_FORGOTTEN)
			return false;
		if (fate == FATE_RUNNING)
		{
			copy->blocking_xid = (TransactionId) header->xid;
			copy->end = (Mark){batch.pos, header->first_seq,
							   state_ordinal(state, header->ordinal)};
			copy->last_seq = state_position(
				state, Min(copy->committed_seq, header->first_seq - 1));
			return true;
		}
		if (fate == FATE_COMMITTED)
			copy->committed_seq =
				Max(copy->committed_seq, BatchEndSeq(header) - 1);
		else
			state_void(state, header);
	}
	copy->end = hot->head;
	copy->last_seq = state_position(state, copy->committed_seq);
	return true;
}

/* Find the first batch whose commit is in flight, unless that is done. */
void
copy_find_end(StateCopy *copy)
{
	if (copy->end_known)
		return;
	while (!find_end(copy))
		copy_refresh(copy);
	copy->end_known = true;
}

/* The position that reading would reach now. */
int64
copy_last_seq(StateCopy *copy)
{
	copy_find_end(copy);
	return copy->last_seq;
}

/* The first batch whose commit is in flight, or else the head. */
Mark
copy_end(StateCopy *copy)
{
	copy_find_end(copy);
	return copy->end;
}

void
copy_seek(StateCopy *copy, SeekKey key, int64 target, Found *found)
{
	while (!store_seek(copy->stream, &copy->state, key, target, found))
		copy_refresh(copy);
}

/*
 * How many committed events have, or had, the numbers first to last.  Among
 * evicted ones it may be too high.  The copy and its marks stay as they are.
 */
int64
copy_used(const StateCopy *copy, int64 first, int64 last)
{
	const StreamState *state = &copy->state;
	StreamState newer;

	while (first <= last)
	{
		int64 unlisted = 0;

		if (settle_count_unlisted(copy->stream, state, &state->cold.voids,
								  first, last, &unlisted) &&
			settle_count_unlisted(copy->stream, state, &state->cold.holes,
								  first, last, &unlisted))
			return Max(0, state_used(state, first, last) - unlisted);
		store_copy_state(copy->stream, &newer);
		state = &newer;
	}
	return 0;
}

/* Count a lag's events from a mark on, once its first batch is known. */
static bool
count_events(StateCopy *copy, const Mark *from, Lag *lag)
{
	const StreamState *state = &copy->state;
	const Mark *end = &copy->end;
	int64 unlisted = 0;

	if (!settle_count_unlisted(copy->stream, state, &state->cold.voids,
							   from->seq, end->seq - 1, &unlisted))
		return false;
	lag->events = Max(1, state_stored(state, from, end) - unlisted);
	lag->voids = (Range){lag->batch.seq, end->seq - 1,
						 end->ordinal - Max(from->ordinal, lag->batch.ordinal) -
							 lag->events};
	return true;
}

/* Start a lag at the first committed event from a mark on, if there is one. */
static bool
find_first(StateCopy *copy, const Mark *from, Lag *lag)
{
	const StreamState *state = &copy->state;
	Batch batch;

	for (uint64 pos = from->pos; pos < copy->end.pos; pos = BatchEndPos(&batch))
	{
		Fate fate;

		if (!store_read_header(copy->stream, state, pos, &batch) ||
			(fate = copy_batch_fate(copy, &batch)) == FATE_FORGOTTEN)
			return false;
		if (fate == FATE_COMMITTED)
		{
			lag->first_seq = Max(from->seq, batch.header.first_seq);
			lag->first_time = batch.header.published_at;
			lag->batch = (Mark){pos, batch.header.first_seq,
								state_ordinal(state, batch.header.ordinal)};
			lag->bytes = page_framed_bytes(copy->end.pos - pos);
			return count_events(copy, from, lag);
		}
	}
	return true;
}

/* Everything of a lag but its loss.  Returns the mark that the key led to. */
static Mark
measure_from(StateCopy *copy, SeekKey key, int64 target, Lag *lag)
{
	Found found;

	for (;;)
	{
		copy_find_end(copy);
		*lag = (Lag){.batch = copy->end};
		if (store_seek(copy->stream, &copy->state, key, target, &found) &&
			find_first(copy, &found.mark, lag))
			return found.mark;
		copy_refresh(copy);
	}
}

void
copy_measure(StateCopy *copy, int64 after_seq, Lag *lag)
{
	const StreamState *state = &copy->state;

	for (;; copy_refresh(copy))
	{
		Mark from = measure_from(copy, SEEK_SEQ, after_seq + 1, lag);
		int64 unlisted = 0;

		/* state_lost asks the list of holes on each side of the mark. */
		lag->lost =
			state_lost(state, after_seq, &from, &copy->end, copy->last_seq);
		if (lag->lost == 0)
			return;
		if (!settle_count_unlisted(copy->stream, state, &state->cold.holes,
								   after_seq + 1, from.seq - 1, &unlisted) ||
			!settle_count_unlisted(copy->stream, state, &state->cold.holes,
								   from.seq, copy->end.seq - 1, &unlisted))
			continue;
		lag->lost = Max(0, lag->lost - unlisted);
		return;
	}
}

/* How many events after one position and up to another the stream lacks. */
int64
copy_missing(StateCopy *copy, int64 after_seq, int64 seq)
{
	Lag before;
	Lag after;
	int refreshes;

	if (seq <= after_seq)
		return 0;
	do
	{
		refreshes = copy->refreshes;
		copy_measure(copy, after_seq, &before);
		if (before.lost == 0)
			return 0;
		copy_measure(copy, seq, &after);
	} while (refreshes != copy->refreshes);
	return Max(0, before.lost - after.lost);
}

/* The position just before a lag's first event, or the end if it has none. */
int64
copy_position_before(const StateCopy *copy, const Lag *lag)
{
	Assert(copy->end_known);
	return lag->events == 0 ? copy->last_seq
							: state_position(&copy->state, lag->first_seq - 1);
}

/* The position from which reading gives every retained event and no gap. */
int64
copy_earliest(StateCopy *copy)
{
	Lag lag;

	copy_measure(copy, 0, &lag);
	return copy_position_before(copy, &lag);
}

/* The first number of a loss that may have had events from since on. */
static int64
first_lost_since(const LossList *list, TimestampTz since, int64 seq)
{
	for (int i = 0; i < list->length; i++)
		if (list->losses[i].last_time >= since)
			return Min(seq, list->losses[i].range.first);
	return seq;
}

/*
 * The position before the first event published at or after since.  If some
 * of those may be lost, it is before them, so that the reader meets the gap.
 */
int64
copy_position_since(StateCopy *copy, TimestampTz since)
{
	const StreamState *state = &copy->state;
	LossList evictions;
	Lag lag;
	Mark mark = measure_from(copy, SEEK_TIME, since, &lag);
	int64 seq = copy_position_before(copy, &lag) + 1;

	state_evictions(state, &evictions);
	seq = Min(first_lost_since(&evictions, since, seq),
			  Max(mark.seq, first_lost_since(&state->cold.drops, since, seq)));
	return state_position(state, seq - 1);
}

static void
report_beyond_end(const StateCopy *copy, int64 after_seq)
{
	const Stream *stream = copy->stream;

	ereport(
		ERROR,
		(errcode(ERRCODE_UNKNOWN_POSITION),
		 errmsg("position %lld is beyond the end of stream \"%s\"",
				(long long) after_seq, stream->name),
		 errdetail("The stream ends at position %lld.",
				   (long long) copy->last_seq),
		 stream->standby
			 ? errhint(
				   "This standby may be lagging. Try again, or read from the primary.")
			 : errhint(
				   "The position may be from another stream, or from before a failover or restore. Resume from position %lld or earlier.",
				   (long long) copy->last_seq)));
}

/* Raise SR002 unless this stream's history has passed through after_seq. */
void
copy_check_position(StateCopy *copy, int64 after_seq)
{
	const Stream *stream = copy->stream;
	bool in_doubt = after_seq >= copy->state.hot.settled_seq &&
					state_has_fork_after(&copy->state, after_seq);
	const Range *fork;

	/* The other history may have committed a transaction that was prepared. */
	if (in_doubt)
		copy_find_end(copy);
	fork = range_holding(&copy->state.cold.forks, after_seq);
	if (after_seq < 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("position %lld in stream \"%s\" is negative",
							   (long long) after_seq, stream->name),
						errhint("Position 0 is before the first event.")));
	if (fork != NULL)
		ereport(
			ERROR,
			(errcode(ERRCODE_UNKNOWN_POSITION),
			 errmsg("position %lld is not in the history of stream \"%s\"",
					(long long) after_seq, stream->name),
			 errdetail(
				 "A failover, a recovery, a restore or a drop of the stream discarded what followed position %lld.",
				 (long long) state_position(&copy->state, after_seq)),
			 errhint(
				 "Undo or reconcile what you did with later events, and resume from position %lld.",
				 (long long) state_position(&copy->state, after_seq))));
	if (in_doubt && after_seq >= copy->end.seq)
		report_beyond_end(copy, after_seq);
	if (after_seq <= copy->committed_seq)
		return;

	/* A commit is visible a moment before committed_seq covers it. */
	copy_find_end(copy);
	if (after_seq > copy->committed_seq)
		report_beyond_end(copy, after_seq);
}

/* A consumer must not pass a commit in flight, either. */
void
copy_check_destination(StateCopy *copy, int64 seq)
{
	copy_check_position(copy, seq);
	copy_find_end(copy);
	if (state_position(&copy->state, seq) > copy->last_seq)
		report_beyond_end(copy, seq);
}
