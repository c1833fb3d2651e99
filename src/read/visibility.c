/*
 * visibility.c
 *	  Which batches a snapshot sees.
 *
 * A batch with a transaction id is judged as a row would be.  One without is
 * stamped with its publisher's last snapshot, and is seen by that or a later
 * one, so never before anything that its publisher saw committed.  Snapshots
 * are in order of their xmax, and then of how few transactions are running.
 *
 * Equal snapshots may still be taken on either side of such a batch.  That
 * shows only under REPEATABLE READ, where the clock decides, and where what a
 * transaction once found missing stays so.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/twophase.h"
#include "access/xact.h"
#include "lib/qunique.h"
#include "read/visibility.h"
#include "utils/builtins.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* A batch header has 48 bits of a transaction id. */
#define XID_MASK ((UINT64CONST(1) << 48) - 1)

/* What this transaction has found missing from a memory-only stream. */
typedef struct Unseen
{
	Oid relid;		 /* hash key */
	int64 head_seq;	 /* at its first look */
	List *in_flight; /* of int64 *: the first numbers of batches */
} Unseen;

/* When a REPEATABLE READ transaction ran its first query, or 0. */
static TimestampTz snapshot_time;

static HTAB *unseen_table; /* in TopTransactionContext */

static uint64
widen_xid(FullTransactionId next, TransactionId xid)
{
	return (U64FromFullTransactionId(next) +
			(int32) (xid - XidFromFullTransactionId(next))) &
		   XID_MASK;
}

/* A snapshot lists a transaction twice while that is being prepared. */
static int
count_running(Snapshot snapshot)
{
	size_t count = snapshot->xcnt;
	TransactionId *xids;

	if (max_prepared_xacts == 0 || count < 2)
		return (int) count;
	xids = palloc(count * sizeof(TransactionId));
	memcpy(xids, snapshot->xip, count * sizeof(TransactionId));
	qsort(xids, count, sizeof(TransactionId), xidComparator);
	count = qunique(xids, count, sizeof(TransactionId), xidComparator);
	pfree(xids);
	return (int) count;
}

/* What all of this transaction's batches in one stream start from. */
BatchHeader
visibility_stamp(bool needs_xid)
{
	Snapshot latest = needs_xid ? NULL : GetLatestSnapshot();
	int running = needs_xid ? 0 : count_running(latest);
	BatchHeader header = {.state = BATCH_OPEN};
	uint64 xid;

	if (!needs_xid && running <= BATCH_MAX_RUNNING)
	{
		header.flags = BATCH_NO_XID | running << BATCH_RUNNING_SHIFT;
		xid = widen_xid(ReadNextFullTransactionId(), latest->xmax);
	}
	else
		xid = U64FromFullTransactionId(GetTopFullTransactionId());
	header.xid = (uint32) xid;
	header.epoch = (uint16) (xid >> 32);
	return header;
}

void
visibility_note_snapshot(void)
{
	if (snapshot_time == 0 && IsolationUsesXactSnapshot())
		snapshot_time = GetCurrentTimestamp();
}

void
visibility_end_transaction(void)
{
	snapshot_time = 0;
	unseen_table = NULL;
}

static Unseen *
unseen_in(const StateCopy *copy)
{
	HASHCTL info = {.keysize = sizeof(Oid),
					.entrysize = sizeof(Unseen),
					.hcxt = TopTransactionContext};
	Unseen *unseen;
	bool found;

	if (unseen_table == NULL)
		unseen_table = hash_create("stream_ring unseen", 16, &info,
								   HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	unseen =
		hash_search(unseen_table, &copy->stream->relid, HASH_ENTER, &found);
	if (!found)
		*unseen = (Unseen){copy->stream->relid, copy->state.hot.head.seq, NIL};
	return unseen;
}

/* The view must be newer than the snapshot. */
void
visibility_begin(Visibility *visibility, const StateCopy *copy,
				 Snapshot snapshot)
{
	TransactionId own = GetTopTransactionIdIfAny();
	FullTransactionId next;

	*visibility = (Visibility){snapshot};
	if (snapshot == NULL)
		return;
	next = ReadNextFullTransactionId();
	visibility->xmin = widen_xid(next, snapshot->xmin);
	visibility->xmax = widen_xid(next, snapshot->xmax);
	visibility_note_snapshot();
	if (copy->stream->settings.durable)
		return;

	/* A snapshot leaves its taker's own id out. */
	visibility->running =
		count_running(snapshot) + (TransactionIdIsValid(own) &&
								   TransactionIdPrecedes(own, snapshot->xmax));
	if (snapshot_time != 0)
		visibility->unseen = unseen_in(copy);
}

static bool
is_unseen(Unseen *unseen, const BatchHeader *header, Fate fate)
{
	ListCell *cell;

	if (header->published_at > snapshot_time ||
		header->first_seq >= unseen->head_seq)
		return true;
	foreach(cell, unseen->in_flight)
		if (*(int64 *) lfirst(cell) == header->first_seq)
			return true;

	if (fate == FATE_RUNNING)
	{
		MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);
		int64 *seq = palloc(sizeof(int64));

		*seq = header->first_seq;
		unseen->in_flight = lappend(unseen->in_flight, seq);
		MemoryContextSwitchTo(old);
	}
	return fate == FATE_RUNNING;
}

/* A batch's fate as the snapshot has it, given its fate by now. */
Fate
visibility_judge(const Visibility *visibility, const BatchHeader *header,
				 Fate fate)
{
	uint64 xid = (uint64) header->epoch << 32 | header->xid;
	bool seen;

	if (visibility->snapshot == NULL || fate == FATE_ABORTED)
		return fate;
	if (!(header->flags & BATCH_NO_XID))
		seen = xid < visibility->xmin ||
			   (xid < visibility->xmax &&
				!XidInMVCCSnapshot(header->xid, visibility->snapshot));
	else if (visibility->unseen != NULL &&
			 is_unseen(visibility->unseen, header, fate))
		seen = false;
	else
		seen = xid < visibility->xmax ||
			   (xid == visibility->xmax &&
				header->flags >> BATCH_RUNNING_SHIFT >= visibility->running);
	return seen ? fate : FATE_RUNNING;
}
