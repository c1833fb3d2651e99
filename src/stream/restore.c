/*
 * restore.c
 *	  Giving a stream the numbers that it had elsewhere, or before.
 *
 * A restore may bring the numbering before, after or alongside the events.
 * Either way the stream is left restoring, and its numbering jumps before it
 * takes its first new event.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/lmgr.h"
#include "stream/dedupe.h"
#include "stream/evict.h"
#include "stream/file.h"
#include "stream/recovery.h"
#include "stream/restore.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/store.h"
#include "stream/upkeep.h"
#include "util/fault.h"
#include "utils/timestamp.h"

/*
 * Start restoring.  A stream that continues a dropped one of its name goes
 * back to 1, since pg_restore --clean drops each stream and creates it again.
 */
static void
begin_restore(StreamShared *shared)
{
	StreamState *state = shared_begin_change(shared);

	if (state_is_new(state))
	{
		state->hot.head.seq = state->hot.tail.seq = state->hot.settled_seq = 1;
		state->cold.holes.length = state->cold.forks.length = 0;
		state->cold.doubt_count = 0;
	}
	state->cold.restoring = true;
	shared_end_change(shared);
}

/*
 * Give a new stream the numbering of a dumped one.  This does not roll back,
 * but the stream's creation does.
 */
void
restore_numbering(Stream *stream, const StreamState *saved)
{
	StreamShared *shared = stream->shared;
	StreamState *state = &shared->state;
	StateCold *cold = &state->cold;

	stream_lock_to_save(stream);
	if (!state_is_new(state) && !cold->restoring)
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("cannot restore into stream \"%s\", which has had events",
					stream->name),
			 errhint(
				 "Restore into a new stream. If tables are captured into it, restore their data with --disable-triggers.")));
	begin_restore(shared);

	shared_begin_change(shared);
	for (int i = 0; i < COUNTERS && cold->restored_seq < 0; i++)
		if (i != COUNT_PUBLISHED_BYTES && i != COUNT_PUBLISHED_BATCHES)
			state->hot.counters[i] += saved->hot.counters[i];
	cold->restored_seq = saved->cold.restored_seq;
	cold->holes = saved->cold.holes;
	cold->forks = saved->cold.forks;
	cold->evictions = saved->cold.evictions;
	cold->drops = saved->cold.drops;
	shared_end_change(shared);
	atomic_raise(&shared->committed_seq, cold->restored_seq);
	stream_unlock(stream);
}

/*
 * A new stream has the name of a dropped one.  It numbers its events above
 * that one's, and takes that one's positions for another history's.
 */
void
restore_after_dropped(Stream *stream, int64 last_seq)
{
	StreamState *state;

	stream_lock_to_save(stream);
	state = shared_begin_change(stream->shared);
	state_fork(state, 0, last_seq);
	state->hot.tail.seq = state->hot.settled_seq = state->hot.head.seq;
	shared_end_change(stream->shared);
	stream_unlock(stream);
}

static bool
read_last_batch(Stream *stream, Batch *batch)
{
	const StreamShared *shared = stream->shared;
	const StreamState *state = &shared->state;

	AssertAppendLocked(stream->shared);
	if (!state->cold.restoring || StateIsEmpty(state) ||
		shared->last_batch_pos < state->hot.tail.pos)
		return false;
	store_read_header(stream, state, shared->last_batch_pos, batch);
	return BatchEndPos(batch) == state->hot.head.pos &&
		   state->hot.settled_pos == state->hot.head.pos &&
		   batch->header.state != BATCH_VOID &&
		   batch->header.first_seq >= state->hot.tail.seq;
}

/* The header of the batch before the head, if a restore has committed it. */
bool
restore_last_batch(Stream *stream, Batch *batch)
{
	bool found;

	stream_lock(stream);
	upkeep_settle(stream, NULL);
	found = read_last_batch(stream, batch);
	stream_unlock(stream);
	return found;
}

/* The room that the stream has without the batch that is to be replaced. */
Space
restore_room_for_replacement(Stream *stream)
{
	Space room = evict_room(&stream->settings, &stream->shared->state,
							&NOTHING_ACKNOWLEDGED);
	Batch last;

	if (read_last_batch(stream, &last))
	{
		room.bytes += (int64) BatchBytes(&last.header);
		room.events += last.header.events;
	}
	return room;
}

/*
 * Write a batch over the last one in the file.  The meta page turns to it, and
 * to next, only in its last WAL record.  *cold gets what goes with that.
 */
static void
replace_in_file(Stream *stream, const BatchImage *image, const StateHot *next,
				StateCold *cold)
{
	StreamShared *shared = stream->shared;
	const StreamState *state = &shared->state;

	file_place_batch(stream, &image->batch);
	cold->layout = state->cold.layout;
	file_turn_to_copies(stream,
						(LivePages){(int64) PosPage(image->batch.pos),
									StateLivePages(state).end},
						(int64) PosEndPage(next->head.pos));
	cold->scrubbed_pos = state->cold.scrubbed_pos;
	cold->rewrites = state->cold.rewrites + 1;
	journal_append(&shared->journal, stream->rel, next, cold, image);
}

/*
 * Store a batch in place of the last one, or fail and keep that.  Bytes below
 * the head otherwise never change, so the caller has the relation to itself.
 * The batch has committed events, so it counts as committed at once, and the
 * state says which of its events still depend on this transaction.
 */
void
restore_replace_last(Stream *stream, BatchImage *image, TimestampTz now)
{
	StreamShared *shared = stream->shared;
	BatchHeader *header = &image->batch.header;
	int64 bytes = Min((int64) BatchBytes(header),
					  evict_capacity(&stream->settings).bytes);
	StreamState next;
	Batch last;

	Assert(CheckRelationLockedByMe(stream->rel, AccessExclusiveLock, false));
	if (!read_last_batch(stream, &last) ||
		last.header.first_seq != header->first_seq)
		elog(ERROR, "the last batch of stream \"%s\" is gone", stream->name);
	header->xid = FrozenTransactionId;
	recovery_reserve_seq(stream, BatchEndSeq(header) - 1);
	evict_for_space(stream, &shared->state,
					(Space){bytes - (int64) BatchBytes(&last.header),
							header->events - last.header.events},
					now);

	next = shared->state;
	next.cold.joined_xid = GetTopTransactionIdIfAny();
	next.cold.joined_seq = BatchEndSeq(&last.header);
	state_replace_last(&next.hot, &last, image);
	FAULT_POINT("append");
	if (stream->settings.durable)
		replace_in_file(stream, image, &next.hot, &next.cold);
	ring_rewind(&shared->ring, last.pos);
	ring_append(&shared->ring, image);

	shared_replace_state(shared, &next);
	shared->span.known = false;
	atomic_raise(&shared->committed_seq, BatchEndSeq(header) - 1);
}

/* Before restored batches are stored: do they follow what the stream has? */
void
restore_continue(Stream *stream, const BatchHeader *first)
{
	const StreamState *state = &stream->shared->state;

	AssertAppendLocked(stream->shared);
	if (!state_is_new(state) &&
		(!state->cold.restoring || first->first_seq < state->hot.head.seq ||
		 (state->hot.head.pos > 0 &&
		  first->published_at < state->hot.head_time)))
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg(
				 "cannot restore event %lld into stream \"%s\", which has later or other events",
				 (long long) first->first_seq, stream->name),
			 errhint(
				 "Restore into a new stream. To publish new events, give only key, payload and headers.")));
	begin_restore(stream->shared);
}

/*
 * For a stream that this transaction is dropping: a number that none of its
 * events was above.  False if its state could not be loaded.
 */
bool
restore_last_seq_of(Oid relid, int64 *last_seq)
{
	StreamShared *shared = registry_find(relid);

	if (shared == NULL || pg_atomic_read_u64(&shared->file) == 0)
		return false;
	LWLockAcquire(&shared->state_lock, LW_SHARED);
	*last_seq =
		Max(shared->state.hot.head.seq - 1, shared->state.cold.restored_seq);
	LWLockRelease(&shared->state_lock);
	return true;
}

/* Forget all events and numbers.  Positions in the file go on rising. */
static void
start_over(Stream *stream)
{
	StreamShared *shared = stream->shared;
	StreamState next;
	StateHot *hot = &next.hot;
	StateCold *cold = &next.cold;

	/* Numbers otherwise never fall, so nobody may be reading. */
	LockRelation(stream->rel, AccessExclusiveLock);
	dedupe_forget_all(stream);
	stream_lock_to_save(stream);
	next = shared->state;
	ring_release(&shared->ring, hot->head.pos, true);
	*hot = (StateHot){.head = {hot->head.pos, 1, hot->head.ordinal},
					  .tail = {hot->head.pos, 1, hot->head.ordinal},
					  .settled_pos = hot->head.pos,
					  .settled_seq = 1,
					  .ids = hot->ids};
	cold->voids.length = cold->holes.length = 0;
	cold->forks.length = cold->clock_steps = 0;
	cold->evictions.length = cold->drops.length = 0;
	cold->restored_seq = cold->doubt_count = 0;
	cold->renumberings++;
	cold->restoring = cold->is_follower = true;
	shared_replace_state(shared, &next);
	pg_atomic_write_u64(&shared->committed_seq, 0);
	shared->span.known = false;
	shared->last_batch_pos = shared->trim_scrubbed_seq = 0;
	stream_unlock(stream);

	/*
	 * take_over goes on to wait for subscriptions, whose triggers open the
	 * stream.
	 */
	UnlockRelation(stream->rel, AccessExclusiveLock);
}

/*
 * The position after which a following stream needs events.  If it holds
 * anything but a copy, it starts over.  So it does after a copy has failed
 * inside COMMIT, as it could not store those numbers a second time.
 */
int64
restore_resume_following(Stream *stream)
{
	const StreamState *state = &stream->shared->state;
	int64 position;
	bool usable;

	stream_lock(stream);
	upkeep_settle(stream, NULL);
	usable = state->cold.is_follower && state->cold.voids.length == 0;
	position = state->hot.head.seq - 1;
	stream_unlock(stream);
	if (usable)
		return position;
	start_over(stream);
	return 0;
}

/* Make the stream start over when it next follows.  Until then it is whole. */
void
restore_distrust_copy(Stream *stream)
{
	stream_lock_to_save(stream);
	shared_begin_change(stream->shared)->cold.is_follower = false;
	shared_end_change(stream->shared);
	stream_unlock(stream);
}

/*
 * A subscription lists the stream, so its readers expect the publisher's
 * events, which will never come.  Give them a gap as wide as any could be.
 */
void
restore_note_left_behind(Stream *stream)
{
	StreamShared *shared = stream->shared;
	StreamState *state = &shared->state;

	stream_lock_to_save(stream);
	if (state->cold.restoring)
		recovery_fork(stream, 1);
	recovery_reserve_seq(stream, state->hot.head.seq + FORK_STRIDE);
	shared_begin_change(shared);
	state_drop(state, FORK_STRIDE, LOSS_RESTORE,
			   Max(state->hot.head_time, GetCurrentTimestamp()));
	shared_end_change(shared);
	atomic_raise(&shared->committed_seq, state->hot.head.seq - 1);
	stream_unlock(stream);
	wake_all(shared->waiters);
}
