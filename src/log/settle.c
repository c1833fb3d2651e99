/*
 * settle.c
 *	  Learning what became of the transactions that wrote batches.
 *
 * A batch is written before its transaction commits.  Those before the
 * window's settled point are committed unless marked void, and need their
 * transaction ids no more.  Of later ones the commit log is asked.  Nothing
 * records which are in flight, so a crash leaves nothing to clean up: the
 * next writer settles what it finds, as it would have anyway.
 */
#include "postgres.h"

#include "access/transam.h"
#include "storage/procarray.h"
#include "log/evict.h"
#include "relation/lifecycle.h"
#include "log/settle.h"
#include "log/store.h"
#include "utils/timestamp.h"

#include "util/fault.h"

Fate
settle_xid_fate(Stream *stream, TransactionId xid)
{
	/* A transaction that waits for a synchronous standby is both. */
	if (TransactionIdIsInProgress(xid))
		return FATE_RUNNING;
	if (!TransactionIdDidCommit(xid))
		return FATE_ABORTED;

	/* Its own callback may not have got this far yet. */
	if (!stream->standby && stream->settings.durable)
		atomic_raise(&stream->shared->commit_lsn,
					 TransactionIdGetCommitLSN(xid));
	return FATE_COMMITTED;
}

/* The batch must have been read after the window was. */
Fate
settle_batch_fate(Stream *stream, const StreamState *state, const Batch *batch)
{
	if (batch->header.state == BATCH_VOID)
		return FATE_ABORTED;
	if (batch->header.state == BATCH_COMMITTED ||
		batch->pos < state->hot.settled_pos)
		return FATE_COMMITTED;
	if (batch->header.flags & BATCH_NO_XID)
		return FATE_RUNNING;
	return settle_xid_fate(stream, batch->header.xid);
}

/*
 * Move the settled point up to the first batch in flight.  The caller holds
 * the append lock.  voided, if given, collects the numbers found void.
 */
void
settle_batches(Stream *stream, RangeSet *voided)
{
	StreamShared *shared = stream->shared;
	StreamState *state = &shared->state;

	/* After TRUNCATE, damaged batches must not be in anyone's way. */
	if (stream->settings.trimmed_through >= state->hot.head.seq - 1 &&
		!lifecycle_is_altered(stream->relid))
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
			/* Marked first: past the settled point, unmarked means committed.
			 */
			FAULT_POINT("settle_void");
			if (stream->settings.durable)
				journal_set_void(stream->rel, &state->cold, batch.pos);
			ring_set_state(&shared->ring, batch.pos, BATCH_VOID);
			if (voided != NULL)
				range_add(voided, batch.header.first_seq,
						  BatchEndSeq(&batch.header) - 1);
		}

		LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
		state_settle(state, &batch, fate == FATE_COMMITTED);
		if (fate == FATE_COMMITTED)
			atomic_raise(&shared->committed_seq, state->hot.settled_seq - 1);
		else /* the floor passes void batches */
			pg_atomic_fetch_add_u64(&shared->horizon.changes, 1);
		LWLockRelease(&shared->state_lock);
	}
}

/* The oldest id that an unsettled batch has, or horizon if that is older. */
TransactionId
settle_oldest_xid(Stream *stream, TransactionId horizon)
{
	const StreamState *state = &stream->shared->state;
	Batch batch;

	for (uint64 pos = state->hot.settled_pos; pos < state->hot.head.pos;
		 pos = BatchEndPos(&batch))
	{
		store_read_header(stream, state, pos, &batch);
		if (!(batch.header.flags & BATCH_NO_XID) &&
			TransactionIdPrecedes(batch.header.xid, horizon))
			horizon = batch.header.xid;
	}
	return horizon;
}
