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
#include "log/shared.h"
#include "storage/procarray.h"
#include "log/evict.h"
#include "log/settle.h"
#include "log/store.h"
#include "util/compat.h"
#include "utils/timestamp.h"

#include "util/fault.h"

/* The one way in which batches and dedupe ids learn their fate. */
Fate
settle_xid_fate(Stream *stream, TransactionId xid)
{
	Fate fate = FATE_FORGOTTEN;
	XLogRecPtr lsn = InvalidXLogRecPtr;

	if (!TransactionIdIsNormal(xid))
		return FATE_COMMITTED;

	/* A transaction that waits for a synchronous standby is both. */
	if (TransactionIdIsInProgress(xid))
		return FATE_RUNNING;

	/* A cursor may keep its copy of the state while vacuum truncates the log.
	 */
	LWLockAcquire(XactTruncationLock, LW_SHARED);
	if (!TransactionIdPrecedes(xid, TransamVariables->oldestClogXid))
		fate = TransactionIdDidCommit(xid) ? FATE_COMMITTED : FATE_ABORTED;
	if (fate == FATE_COMMITTED && !stream->standby && stream->settings.durable)
		lsn = TransactionIdGetCommitLSN(xid);
	LWLockRelease(XactTruncationLock);

	/* Its own callback may not have got this far yet. */
	atomic_raise(&stream->shared->commit_lsn, lsn);
	return fate;
}

/* The batch must have been read after the state was. */
Fate
settle_batch_fate(Stream *stream, const StreamState *state, const Batch *batch)
{
	Fate fate;
	StreamState newest;

	if (batch->header.state == BATCH_VOID)
		return FATE_ABORTED;
	if (batch->header.state == BATCH_COMMITTED ||
		batch->pos < state->hot.settled_pos)
		return FATE_COMMITTED;
	if ((fate = settle_xid_fate(stream, (TransactionId) batch->header.xid)) !=
		FATE_FORGOTTEN)
		return fate;
	store_copy_state(stream, &newest);
	if (batch->pos >= newest.hot.settled_pos)
		store_report_corruption(
			stream, batch->pos,
			"a batch's transaction is older than the commit log");
	return fate;
}

/*
 * Move the settled point up to the first batch in flight.  voided, if given,
 * collects the numbers found void.
 */
void
settle_batches(Stream *stream, RangeSet *voided)
{
	StreamShared *shared = stream->shared;
	StreamState *state = &shared->state;

	AssertAppendLocked(shared);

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
			/* Marked first: past the settled point, unmarked means committed.
			 */
			FAULT_POINT("settle_void");
			if (stream->settings.durable)
				journal_set_void(stream->rel, &state->cold.layout, batch.pos);
			ring_set_state(&shared->ring, batch.pos, BATCH_VOID);
			if (voided != NULL)
				range_add(voided, batch.header.first_seq,
						  BatchEndSeq(&batch.header) - 1, 0);
		}

		shared_begin_change(shared);
		state_settle(state, &batch, fate == FATE_COMMITTED);
		if (fate == FATE_COMMITTED)
			atomic_raise(&shared->committed_seq, state->hot.settled_seq - 1);
		else /* the floor passes void batches */
			pg_atomic_fetch_add_u64(&shared->horizon.changes, 1);
		shared_end_change(shared);
	}
}

/* The oldest id that an unsettled batch has, or horizon if that is older. */
TransactionId
settle_oldest_xid(Stream *stream, TransactionId horizon)
{
	const StreamState *state = &stream->shared->state;
	Batch batch;

	AssertAppendLocked(stream->shared);
	for (uint64 pos = state->hot.settled_pos; pos < state->hot.head.pos;
		 pos = BatchEndPos(&batch))
	{
		store_read_header(stream, state, pos, &batch);
		if (TransactionIdIsNormal((TransactionId) batch.header.xid) &&
			TransactionIdPrecedes((TransactionId) batch.header.xid, horizon))
			horizon = (TransactionId) batch.header.xid;
	}
	return horizon;
}
