/*
 * unstored.c
 *	  Whose events have been dropped or evicted, as far as a snapshot must know.
 *
 * Such events have no batch to tell whether a snapshot sees them.  But a
 * snapshot that sees the end of one transaction sees all that ended before it.
 * So a few transactions can stand for all: those that lost an event while they
 * ran, until they end and another takes their slot, and for the rest the last
 * to commit before an eviction.
 */
#include "postgres.h"

#include "log/settle.h"
#include "log/shared.h"
#include "log/store.h"
#include "log/unstored.h"
#include "storage/procarray.h"

/* A transaction that has yet to end is losing an event. */
void
unstored_note_running(Stream *stream, uint64 xid)
{
	Unstored *unstored = &stream->shared->unstored;

	AssertAppendLocked(stream->shared);
	for (int i = 0; i < UNSTORED_SLOTS; i++)
		if (unstored->running[i] == xid || unstored->running[i] == 0 ||
			!TransactionIdIsInProgress((TransactionId) unstored->running[i]))
		{
			unstored->running[i] = xid;
			return;
		}
	unstored->overflow = Max(unstored->overflow, xid);
}

/* The tail is about to move.  A trim passes no commit in flight, and must read
 * no page. */
void
unstored_note_eviction(Stream *stream, uint64 tail_pos, LossReason reason)
{
	StreamShared *shared = stream->shared;
	Batch batch;

	for (uint64 pos = shared->state.hot.settled_pos;
		 pos < tail_pos && reason != LOSS_TRIM; pos = BatchEndPos(&batch))
	{
		store_read_header(stream, &shared->state, pos, &batch);
		if (settle_batch_fate(stream, &shared->state, &batch) == FATE_RUNNING)
			unstored_note_running(stream, batch.header.xid);
	}
	shared->unstored.evicted = pg_atomic_read_u64(&shared->last_commit_xid);
}

/* A standby knows of none. */
Unstored
unstored_copy(Stream *stream)
{
	Unstored copy = {0};

	if (stream->standby)
		return copy;
	stream_lock(stream);
	copy = stream->shared->unstored;
	stream_unlock(stream);
	return copy;
}
