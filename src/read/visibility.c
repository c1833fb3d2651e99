/*
 * visibility.c
 *	  Which batches a snapshot sees.
 *
 * A batch is judged by its transaction's id, as a row would be.  Batches are
 * in the order in which they were appended, and commits may finish in another.
 * So a snapshot may see a batch without seeing all of those before it.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "read/visibility.h"
#include "storage/predicate.h"
#include "stream/evict.h"
#include "utils/snapmgr.h"

/* A batch header has 48 bits of a transaction id. */
#define XID_MASK ((UINT64CONST(1) << 48) - 1)

#define FIRST_STEP_BYTES 4096

static uint64
widen_xid(FullTransactionId next, TransactionId xid)
{
	return (U64FromFullTransactionId(next) +
			(int32) (xid - XidFromFullTransactionId(next))) &
		   XID_MASK;
}

void
visibility_begin(Visibility *visibility, Snapshot snapshot)
{
	FullTransactionId next;

	*visibility = (Visibility){snapshot};
	if (snapshot == NULL)
		return;
	next = ReadNextFullTransactionId();
	visibility->xmin = widen_xid(next, snapshot->xmin);
	visibility->xmax = widen_xid(next, snapshot->xmax);
}

/* Had the transaction ended when the snapshot was taken? */
static inline bool
sees_end_of(const Visibility *visibility, uint64 xid)
{
	return xid < visibility->xmin ||
		   (xid < visibility->xmax &&
			!XidInMVCCSnapshot((TransactionId) xid, visibility->snapshot));
}

/* A batch's fate for the snapshot, which must be older than the copy. */
Fate
visibility_judge(const Visibility *visibility, StateCopy *copy,
				 const Batch *batch)
{
	Fate fate = copy_batch_fate(copy, batch);

	if (visibility->snapshot == NULL || fate != FATE_COMMITTED ||
		sees_end_of(visibility, batch->header.xid))
		return fate;
	return FATE_RUNNING;
}

/* A walk over the batches near the head. */
typedef struct Walk
{
	StateCopy *copy;
	Visibility visibility;
	int64 from_seq;
	bool flags_conflicts;

	SnapshotEnd end;
	int64 seen_seq; /* the last number that the snapshot sees, or 0 */
	bool complete;	/* no earlier batch is unseen */
	uint64 vouched; /* it sees every batch that was before this position */
} Walk;

/* False if the copy has gone stale. */
static bool
walk_from(Walk *walk, uint64 start)
{
	StateCopy *copy = walk->copy;
	Batch batch;

	walk->end = (SnapshotEnd){0};
	walk->seen_seq = 0;
	walk->complete = start <= copy->state.hot.tail.pos;
	for (uint64 pos = start; pos < copy->state.hot.head.pos;
		 pos = BatchEndPos(&batch))
	{
		Fate fate;

		CHECK_FOR_INTERRUPTS();
		if (!store_read_header(copy->stream, &copy->state, pos, &batch) ||
			(fate = visibility_judge(&walk->visibility, copy, &batch)) ==
				FATE_FORGOTTEN)
			return false;
		if (fate == FATE_COMMITTED)
		{
			walk->vouched = Max(walk->vouched, batch_settled_before(&batch));
			walk->complete |= walk->vouched >= start;
			walk->seen_seq = BatchEndSeq(&batch.header) - 1;
			walk->end.sees_later = walk->end.stop_seq != 0;
		}
		if (fate == FATE_RUNNING && walk->end.stop_seq == 0 &&
			BatchEndSeq(&batch.header) > walk->from_seq)
			walk->end.stop_seq = batch.header.first_seq;
		if (fate == FATE_RUNNING && walk->flags_conflicts)
			CheckForSerializableConflictOut(copy->stream->rel,
											(TransactionId) batch.header.xid,
											walk->visibility.snapshot);
	}
	return true;
}

/*
 * Visit every batch that the snapshot does not see.  A batch that it does see
 * was appended before the snapshot was taken, so whatever had settled by then
 * is seen too.  The walk starts further and further back until one such batch
 * vouches for all before the start.  Its cost follows what was published since
 * the snapshot, and not the size of the stream.
 */
static void
walk_unseen(Walk *walk)
{
	StateCopy *copy = walk->copy;
	uint64 step = FIRST_STEP_BYTES;

	do
	{
		uint64 settled = copy->state.hot.settled_pos;
		Found found;

		copy_seek(copy, SEEK_POS, (int64) (settled - Min(settled, step)),
				  &found);
		step *= 2;
		if (walk_from(walk, found.mark.pos))
			continue;
		copy_refresh(copy);
		walk->complete = false;
		step = FIRST_STEP_BYTES;
	} while (!walk->complete);
}

/*
 * A standby is not told whose events were dropped or evicted.  If some lie
 * between what the snapshot sees and where it stops, only their time can show
 * that they are from before it.
 */
static bool
has_lost_lately(const Walk *walk)
{
	const StreamState *state = &walk->copy->state;
	const LossList *drops = &state->cold.drops;
	TimestampTz start = GetCurrentTransactionStartTimestamp();

	if (copy_used(walk->copy, walk->seen_seq + 1, walk->end.stop_seq - 1) == 0)
		return false;
	if (walk->end.stop_seq == state->hot.head.seq)
		return state->hot.head_time >= start;
	return (walk->seen_seq == 0 && state->hot.evicting.detected_at >= start) ||
		   (drops->length > 0 &&
			drops->losses[drops->length - 1].last_time >= start);
}

/* May events have been dropped or evicted that the snapshot does not see? */
static bool
may_have_lost_unseen(const Walk *walk)
{
	const Visibility *visibility = &walk->visibility;
	Unstored unstored;

	if (walk->copy->stream->standby)
		return has_lost_lately(walk);
	unstored = evict_unstored(walk->copy->stream);
	for (int i = 0; i < UNSTORED_SLOTS; i++)
		if (!sees_end_of(visibility, unstored.running[i] & XID_MASK))
			return true;
	return (unstored.overflow & XID_MASK) >= visibility->xmin ||
		   (walk->vouched < walk->copy->state.hot.tail.pos &&
			!sees_end_of(visibility, unstored.evicted & XID_MASK));
}

/* Where reading from that number on would stop.  Only from 0 is loss judged. */
SnapshotEnd
visibility_find_end(StateCopy *copy, Snapshot snapshot, int64 from_seq)
{
	Walk walk = {copy, .from_seq = from_seq};

	visibility_begin(&walk.visibility, snapshot);
	walk_unseen(&walk);

	if (walk.end.stop_seq == 0)
		walk.end.stop_seq = copy->state.hot.head.seq;
	walk.end.overtaken = from_seq == 0 && may_have_lost_unseen(&walk);
	return walk.end;
}

/*
 * Under SERIALIZABLE, reading a stream is like scanning a whole table: it
 * conflicts with each publisher whose events it does not see.  Consumers do not
 * call this, since they will get those events later.
 */
void
visibility_note_read(Stream *stream, Snapshot snapshot)
{
	StateCopy copy;
	Walk walk = {&copy, .flags_conflicts = true};

	if (snapshot == NULL || !IsolationIsSerializable() ||
		!CheckForSerializableConflictOutNeeded(stream->rel, snapshot))
		return;

	/* In this order: a publisher appends, and then looks for such locks. */
	PredicateLockRelation(stream->rel, snapshot);
	copy_take(&copy, stream, NULL);
	visibility_begin(&walk.visibility, snapshot);
	walk_unseen(&walk);
}
