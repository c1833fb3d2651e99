/*
 * scan.c
 *	  Scanning a stream as a relation.
 *
 * A scan returns the retained events that its snapshot sees.  Commits finish
 * out of order, so a snapshot may see an event and not the one before it.  A
 * query that remembered the later number would never come back for the earlier
 * event. So a scan that shows numbers stops where read does.  A dump must not,
 * since it needs the event of every row that it has.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/namespace.h"
#include "miscadmin.h"
#include "scan/scan.h"
#include "stream/measure.h"
#include "stream/upkeep.h"
#include "utils/memutils.h"

/* The first guess at how much a backward scan must read to get an event. */
#define FIRST_STRETCH_BYTES 4096

/* A row's ctid has the low bits of its seq. */
#define TID_OFFSET_BITS 14
#define TID_SEQ_MASK ((INT64CONST(1) << (31 + TID_OFFSET_BITS)) - 1)

/*
 * A dump needs origins and facts, which travel in the column headers.  The
 * server does not say that a client is pg_dump, so we go by how that reads: the
 * whole table, under one snapshot, read-only, with an empty search_path.
 */
static bool
is_dump(ScanMode mode)
{
	return mode == SCAN_COPY && XactReadOnly && IsolationUsesXactSnapshot() &&
		   namespace_search_path[0] == '\0';
}

void
scan_begin(StreamScan *scan, Relation rel, Snapshot snapshot, ScanMode mode,
		   bool backward)
{
	stream_attach(&scan->stream, rel);
	visibility_note_read(&scan->stream, snapshot);
	copy_take_for_reading(&scan->copy, &scan->stream);
	reader_begin(&scan->reader, &scan->copy, snapshot, 0);
	scan->reader.skip_invisible = mode == SCAN_ALL || mode == SCAN_COPY;
	scan->reader.name = PLAIN_READER;
	scan->reader.with_facts = facts_are_wanted || is_dump(mode);
	scan->mode = mode;
	rows_init_space(&scan->space);
	scan->backward = backward;
	scan->stretch_context =
		backward
			? AllocSetContextCreate(CurrentMemoryContext, "stream_ring scan",
									ALLOCSET_DEFAULT_SIZES)
			: NULL;
}

static int64
first_seq_since(StreamScan *scan, TimestampTz time)
{
	Found found;

	copy_seek(&scan->copy, SEEK_TIME, time, &found);
	return found.mark.seq;
}

/*
 * A backward scan would meet the commits in flight last, so it looks for them
 * first.
 */
static void
stop_before_unseen(StreamScan *scan)
{
	SnapshotEnd end = visibility_find_end(
		&scan->copy, scan->reader.visibility.snapshot, scan->first_seq);

	scan->last_seq = Min(scan->last_seq, end.stop_seq - 1);
}

/*
 * A poll's other conditions let it start later, unless that would skip a gap.
 */
static bool
has_loss_after(StreamScan *scan, int64 position)
{
	Lag lag;

	copy_measure(&scan->copy, position, &lag);
	return lag.lost > 0;
}

void
scan_restart(StreamScan *scan, ScanBounds bounds)
{
	bool polls = scan->mode == SCAN_POLL;

	scan->from_oldest = bounds.position == 0;
	if (polls && scan->from_oldest)
		bounds.position = copy_earliest(&scan->copy);
	else if (polls && bounds.last_seq > 0)
		copy_check_position(&scan->copy, bounds.position);
	scan->first_seq = Max(bounds.position + 1, bounds.first_seq);
	scan->last_seq = Min(bounds.last_seq, scan->copy.state.hot.head.seq - 1);
	if (bounds.first_time != DT_NOBEGIN)
		bounds.first_seq = first_seq_since(scan, bounds.first_time);
	if (bounds.last_time != DT_NOEND)
		bounds.last_seq = first_seq_since(scan, bounds.last_time + 1) - 1;
	scan->first_seq = Max(scan->first_seq, bounds.first_seq);
	scan->last_seq = Min(scan->last_seq, bounds.last_seq);
	if (polls && scan->first_seq > bounds.position + 1 &&
		has_loss_after(scan, bounds.position))
		scan->first_seq = bounds.position + 1;
	scan->reader.filter = bounds.filter;
	scan->started = scan->gave_row = false;
	scan->stretch = NIL;
	scan->first_tail_seq = scan->copy.state.hot.tail.seq;
	if (scan->backward && !scan->reader.skip_invisible)
		stop_before_unseen(scan);
	scan->reader.end_seq = scan->last_seq;
	if (!scan->backward && scan->first_seq <= scan->last_seq)
		reader_move(&scan->reader, scan->first_seq - 1);
}

void
scan_end(StreamScan *scan)
{
	reader_end(&scan->reader);
}

/* For ExecScan.  No condition is left to the scan alone. */
bool
scan_recheck_nothing(ScanState *node, TupleTableSlot *slot)
{
	return true;
}

/* Publishers may evict what a slow scan has yet to reach.  Say so. */
static void
warn_overtaken(StreamScan *scan)
{
	ereport(
		WARNING,
		(errcode(ERRCODE_STREAM_GAP),
		 errmsg(
			 "events of stream \"%s\" were evicted while it was being scanned",
			 scan->stream.name),
		 errdetail("The result lacks some events before %lld.",
				   (long long) scan->copy.state.hot.tail.seq),
		 errhint("stream_ring.read reports each gap exactly.")));
}

/* A poll returns the events before a gap, and the next poll gets the error. */
static bool
poll_meets_gap(StreamScan *scan, bool found)
{
	Reader *reader = &scan->reader;

	/*
	 * A reader that has got past the scan's end has left later events unread.
	 */
	if (!found && reader->next_seq <= scan->last_seq)
		reader_finish_gap(reader);

	/* What was the oldest event may have been evicted since. */
	if (scan->from_oldest && !scan->started &&
		reader->gap.last < scan->copy.state.hot.tail.seq)
		reader->gap.count = 0;
	if (reader->gap.count > 0 && !scan->gave_row)
	{
		measure_note_gap(&scan->stream, &reader->gap, scan->copy.now);
		deliver_report_gap(&scan->copy, &reader->gap, NULL, false);
	}
	return reader->gap.count > 0;
}

static void
fill_slot(StreamScan *scan, TupleTableSlot *slot)
{
	const StoredEvent *stored = &scan->reader.current;

	rows_fill(&scan->space, stored, slot->tts_values, slot->tts_isnull);

	/* The relation gets these when the extension is updated. */
	if (slot->tts_tupleDescriptor->natts == Natts_stream)
		rows_fill_trailing(&scan->space, stored,
						   slot->tts_values + LEADING_COLUMNS,
						   slot->tts_isnull + LEADING_COLUMNS);
}

static bool
next_forward(StreamScan *scan, TupleTableSlot *slot)
{
	Reader *reader = &scan->reader;
	int refreshes = scan->copy.refreshes;
	bool found;

	if (scan->first_seq > scan->last_seq)
		return false;
	found = reader_next(reader) && reader->current.seq <= scan->last_seq;
	if (scan->mode == SCAN_POLL && poll_meets_gap(scan, found))
		found = false;
	else if (scan->started && refreshes != scan->copy.refreshes &&
			 scan->copy.state.hot.tail.seq > scan->first_seq)
		warn_overtaken(scan);
	scan->started = true;
	scan->first_seq = found ? reader->current.seq + 1 : PG_INT64_MAX;
	if (found)
		fill_slot(scan, slot);
	return found;
}

/* The start of some whole batches that end with last_seq's. */
static int64
stretch_start(StreamScan *scan)
{
	Found end;
	Found start;
	uint64 bytes = FIRST_STRETCH_BYTES;

	copy_seek(&scan->copy, SEEK_SEQ, scan->last_seq + 1, &end);
	do
	{
		copy_seek(&scan->copy, SEEK_POS,
				  (int64) (end.mark.pos - Min(end.mark.pos, bytes)), &start);
		bytes *= 2;
	} while (start.mark.seq > scan->last_seq &&
			 start.mark.pos > scan->copy.state.hot.tail.pos);
	return start.mark.pos > scan->copy.state.hot.tail.pos
			   ? Max(start.mark.seq, scan->first_seq)
			   : scan->first_seq;
}

static bool
next_backward(StreamScan *scan, TupleTableSlot *slot)
{
	Reader *reader = &scan->reader;

	while (scan->stretch == NIL && scan->first_seq <= scan->last_seq)
	{
		int64 first = stretch_start(scan);
		MemoryContext old;

		reader->end_seq = scan->last_seq;
		MemoryContextReset(scan->stretch_context);
		old = MemoryContextSwitchTo(scan->stretch_context);
		for (reader_move(reader, first - 1);
			 reader_next(reader) && reader->current.seq <= scan->last_seq;)
		{
			fill_slot(scan, slot);
			scan->stretch =
				lappend(scan->stretch,
						heap_form_tuple(slot->tts_tupleDescriptor,
										slot->tts_values, slot->tts_isnull));
		}
		MemoryContextSwitchTo(old);
		scan->last_seq = first - 1;

		/*
		 * The last stretch shows whether the tail has passed events that were
		 * due.
		 */
		if (scan->last_seq < scan->first_seq &&
			scan->copy.state.hot.tail.seq >
				Max(scan->first_seq, scan->first_tail_seq))
			warn_overtaken(scan);
	}
	if (scan->stretch == NIL)
		return false;
	heap_deform_tuple(llast(scan->stretch), slot->tts_tupleDescriptor,
					  slot->tts_values, slot->tts_isnull);
	scan->stretch = list_delete_last(scan->stretch);
	return true;
}

/* The slot is virtual, and its values last until the next call. */
bool
scan_next(StreamScan *scan, TupleTableSlot *slot)
{
	int64 seq;

	ExecClearTuple(slot);
	if (!(scan->backward ? next_backward(scan, slot)
						 : next_forward(scan, slot)))
		return false;
	ExecStoreVirtualTuple(slot);
	seq = DatumGetInt64(slot->tts_values[Anum_stream_seq - 1]) & TID_SEQ_MASK;
	ItemPointerSet(&slot->tts_tid, (BlockNumber) (seq >> TID_OFFSET_BITS),
				   (OffsetNumber) (seq % (1 << TID_OFFSET_BITS) + 1));
	slot->tts_tableOid = scan->stream.relid;
	return true;
}

/*
 * The executor fetches a joined row again when the row it updates has changed.
 */
bool
scan_fetch(Relation rel, ItemPointer tid, TupleTableSlot *slot)
{
	StreamScan scan;
	int64 low_bits =
		((int64) ItemPointerGetBlockNumber(tid) << TID_OFFSET_BITS) +
		ItemPointerGetOffsetNumber(tid) - 1;
	ScanBounds bounds = WHOLE_STREAM;
	bool found;

	scan_begin(&scan, rel, NULL, SCAN_ALL, false);
	bounds.first_seq = bounds.last_seq =
		scan.copy.state.hot.head.seq -
		((scan.copy.state.hot.head.seq - low_bits) & TID_SEQ_MASK);
	scan_restart(&scan, bounds);
	found = scan_next(&scan, slot);
	if (found)
		ExecMaterializeSlot(slot);
	scan_end(&scan);
	return found;
}
