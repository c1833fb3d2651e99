/*
 * settle.c
 *	  Learning what became of the transactions that wrote batches.
 *
 * A batch is written before its transaction commits.  Those before the
 * window's settled point are committed unless marked void, and need their
 * transaction ids no more.  Of later ones the commit log is asked.  Nothing
 * records which are in flight, so a crash leaves nothing to clean up: the
 * next writer settles what it finds, as it would have anyway.
 *
 * The state's lists of voids and holes are bounded, so after many failed
 * commits a range knows only how many unused numbers it has.  The retained
 * batches know which: a void one is marked, and a hole shows in their ordinals.
 * A merged range is split as the tail moves into it, so that its retained part
 * keeps an exact count.  The functions for this take the state's voids or its
 * holes, and return false if the state is a copy that has gone stale.
 */
#include "postgres.h"

#include "access/transam.h"
#include "miscadmin.h"
#include "storage/procarray.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/store.h"
#include "util/compat.h"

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

	/*
	 * A cursor may keep its copy of the state while vacuum truncates the log.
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

/* What the batches say of some numbers. */
typedef struct Tally
{
	int64 unused; /* those that they show to be unused */
	int64 run;	  /* how many of the last are void, with no other between */
	int64 before; /* none between this one and the run is unused */
	bool exact;	  /* no other is unused */
} Tally;

static void
end_run(Tally *tally, int64 run_end)
{
	tally->before = Max(tally->before, run_end - 1);
	tally->run = 0;
}

static bool
tally_voids(Stream *stream, const StreamState *state, int64 first, int64 last,
			Tally *tally)
{
	int64 run_end = 0;
	Found found;
	Batch batch;

	*tally =
		(Tally){.before = first - 1, .exact = first >= state->hot.tail.seq};
	first = Max(first, state->hot.tail.seq);
	if (!store_seek(stream, state, SEEK_SEQ, first, &found))
		return false;
	for (uint64 pos = found.mark.pos; pos < state->hot.head.pos;
		 pos = BatchEndPos(&batch))
	{
		int64 from;
		int64 end;
		Fate fate;

		CHECK_FOR_INTERRUPTS();
		if (!store_read_header(stream, state, pos, &batch))
			return false;
		from = Max(first, batch.header.first_seq);
		end = Min(last + 1, BatchEndSeq(&batch.header));
		if (from >= end)
			break;
		if ((fate = settle_batch_fate(stream, state, &batch)) == FATE_FORGOTTEN)
			return false;
		if (fate != FATE_ABORTED)
			continue;
		tally->unused += end - from;
		if (from != run_end)
			end_run(tally, run_end);
		tally->run += end - from;
		run_end = end;
	}
	if (run_end != last + 1)
		end_run(tally, run_end);
	return true;
}

/*
 * A lagging consumer asks again and again how many numbers are void from its
 * position on, and a merged range can be as long as the stream.  The answer for
 * such numbers never changes, so a connection keeps its latest few.
 */
#define KEPT_COUNTS 8
#define MIN_KEPT_SPAN 64

typedef struct KeptCount
{
	Oid relid;
	int64 renumberings; /* a follower that starts over reuses numbers */
	Range voids;
} KeptCount;

static KeptCount kept_counts[KEPT_COUNTS];
static unsigned int counts_kept;

/* Add the voids from one number to before another, or subtract the reverse. */
static bool
add_voids(Stream *stream, const StreamState *state, int64 from, int64 end,
		  int64 *count)
{
	Tally tally = {0};

	if (from != end &&
		!tally_voids(stream, state, Min(from, end), Max(from, end) - 1, &tally))
		return false;
	*count += from < end ? tally.unused : -tally.unused;
	return true;
}

/* Count the retained voids in part of a range, from the nearest known count. */
static bool
count_voids(Stream *stream, const StreamState *state, const Range *range,
			Range *part)
{
	int64 first = Min(Max(part->first, state->hot.tail.seq), part->last + 1);
	Range base = {first, first - 1, 0};
	int64 least = part->last + 1 - first;
	int slot = -1;

	for (int i = -1; i < KEPT_COUNTS; i++)
	{
		const KeptCount *kept = i < 0 ? NULL : &kept_counts[i];
		const Range *known = kept ? &kept->voids : range;
		int64 walk =
			llabs(known->first - first) + llabs(known->last - part->last);

		if (walk >= least || known->first < state->hot.tail.seq ||
			(kept && (kept->relid != stream->relid ||
					  kept->renumberings != state->cold.renumberings)))
			continue;
		base = *known;
		least = walk;
		slot = i;
	}
	part->count = base.count;
	if (!add_voids(stream, state, first, base.first, &part->count) ||
		!add_voids(stream, state, base.last + 1, part->last + 1, &part->count))
		return false;
	if (part->last - first >= MIN_KEPT_SPAN &&
		(slot >= 0 || least >= MIN_KEPT_SPAN))
		kept_counts[slot >= 0 ? slot : counts_kept++ % KEPT_COUNTS] =
			(KeptCount){stream->relid,
						state->cold.renumberings,
						{first, part->last, part->count}};
	return true;
}

/* How many of the numbers no retained batch has. */
static bool
count_unstored(Stream *stream, const StreamState *state, int64 first,
			   int64 last, int64 *count)
{
	Found from;
	Found to;

	if (!store_seek(stream, state, SEEK_SEQ, first, &from) ||
		!store_seek(stream, state, SEEK_SEQ, last + 1, &to))
		return false;
	*count = last - first + 1 - (to.mark.ordinal - from.mark.ordinal);
	return true;
}

/*
 * A number that no batch has may also be lost.  But if a range lacks just as
 * many as it has holes, then each of those is a hole.
 */
static bool
tally_holes(Stream *stream, const StreamState *state, const Range *range,
			int64 first, int64 last, Tally *tally)
{
	int64 unstored;

	if (!count_unstored(stream, state, range->first, range->last, &unstored))
		return false;
	*tally = (Tally){.before = last, .exact = unstored == range->count};
	return !tally->exact ||
		   count_unstored(stream, state, first, last, &tally->unused);
}

/* Add to *count the set's numbers from first to last that range_count omits. */
bool
settle_count_unlisted(Stream *stream, const StreamState *state,
					  const RangeSet *set, int64 first, int64 last,
					  int64 *count)
{
	for (int i = 0; i < set->length; i++)
	{
		const Range *range = &set->ranges[i];
		Range part = {Max(first, range->first), Min(last, range->last)};
		Tally holes = {0};

		if (RangeIsExact(range) || part.last < part.first ||
			RangeSpan(&part) == RangeSpan(range))
			continue;
		if (set == &state->cold.voids
				? !count_voids(stream, state, range, &part)
				: !tally_holes(stream, state, range, part.first, part.last,
							   &holes))
			return false;
		*count += Max(0, part.count + holes.unused -
							 range_overlap(range, first, last));
	}
	return true;
}

/* How to split a merged range, if the tail is about to move into one. */
bool
settle_plan_split(Stream *stream, const StreamState *state, const RangeSet *set,
				  int64 tail_seq, RangeSplit *split)
{
	split->at = -1;
	for (int i = 0; i < set->length; i++)
	{
		const Range *range = &set->ranges[i];
		Tally gone;
		int64 left;

		if (RangeIsExact(range) || tail_seq <= range->first ||
			tail_seq > range->last + 1)
			continue;
		if (set == &state->cold.voids
				? !tally_voids(stream, state, range->first, tail_seq - 1, &gone)
				: !tally_holes(stream, state, range, range->first, tail_seq - 1,
							   &gone))
			return false;
		left = range->count - gone.unused;
		if (gone.exact && left >= 0 && left <= range->last + 1 - tail_seq)
			*split = (RangeSplit){
				i,
				{range->first, gone.before, gone.unused - gone.run},
				{tail_seq - gone.run, tail_seq - 1, gone.run},
				{tail_seq, range->last, left}};
	}
	return true;
}
