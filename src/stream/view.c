/*
 * view.c
 *	  A private copy of a stream's window, with its bounds applied.
 *
 * Any function here may find that publishers have overtaken the copy.  It
 * then takes a new one and starts over, so its own answer is consistent, but
 * callers must not keep marks across calls.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/procarray.h"
#include "stream/evict.h"
#include "stream/settle.h"
#include "stream/view.h"
#include "utils/timestamp.h"

/* With floor NULL, nothing that reject could hold is taken for expired. */
void
view_take(View *view, Stream *stream, const Floor *floor)
{
	view->stream = stream;
	view->refreshes = 0;
	view->floor = floor ? *floor : (Floor){.holds = true};
	view_refresh(view);
}

void
view_refresh(View *view)
{
	Stream *stream = view->stream;
	Window *window = &view->window;

	do
	{
		CHECK_FOR_INTERRUPTS();
		/* Read first, so that the window has every batch that it covers. */
		view->committed_seq =
			(int64) pg_atomic_read_u64(&stream->shared->committed_seq);
		store_copy_window(stream, window);
		view->now = GetCurrentTimestamp();
	} while (!evict_expired(stream, window, &view->floor, view->now) ||
			 !evict_for_space(stream, window, (Space){0, 0}, view->now));
	if (stream->standby)
		view->committed_seq =
			Max(window_position(window, window->hot.head.seq - 1),
				window->cold.restored_seq);
	view->end_known = false;
	view->refreshes++;
}

/*
 * Walk the unsettled batches, and note the void ones in the copy.  Its settled
 * point must stay, since their pages do not say so yet.
 */
static bool
find_end(View *view)
{
	Window *window = &view->window;
	const WindowHot *hot = &window->hot;
	Batch batch;

	view->blocking_pid = 0;
	for (uint64 pos = hot->settled_pos; pos < hot->head.pos;
		 pos = BatchEndPos(&batch))
	{
		const BatchHeader *header = &batch.header;
		Fate fate;

		if (!store_read_header(view->stream, window, pos, &batch))
			return false;
		fate = settle_batch_fate(view->stream, window, &batch);
		if (fate == FATE_RUNNING)
		{
			view->blocking_pid = (header->flags & BATCH_NO_XID)
									 ? (int) header->crc
									 : BackendXidGetPid(header->xid);
			view->end = (Mark){batch.pos, header->first_seq,
							   window_ordinal(window, header->ordinal)};
			view->last_seq = window_position(
				window, Min(view->committed_seq, header->first_seq - 1));
			return true;
		}
		if (fate == FATE_COMMITTED)
			view->committed_seq =
				Max(view->committed_seq, BatchEndSeq(header) - 1);
		else
			window_void(window, header);
	}
	view->end = hot->head;
	view->last_seq = window_position(window, view->committed_seq);
	return true;
}

void
view_find_end(View *view)
{
	if (view->end_known)
		return;
	while (!find_end(view))
		view_refresh(view);
	view->end_known = true;
	stream_flush(view->stream);
}

void
view_seek(View *view, SeekKey key, int64 target, Found *found)
{
	while (!store_seek(view->stream, &view->window, key, target, found))
		view_refresh(view);
}

/* Start a lag at the first committed event from a mark on, if there is one. */
static bool
find_first(View *view, const Mark *from, Lag *lag)
{
	const Window *window = &view->window;
	Batch batch;

	for (uint64 pos = from->pos; pos < view->end.pos; pos = BatchEndPos(&batch))
	{
		if (!store_read_header(view->stream, window, pos, &batch))
			return false;
		if (settle_batch_fate(view->stream, window, &batch) == FATE_COMMITTED)
		{
			lag->first_seq = Max(from->seq, batch.header.first_seq);
			lag->first_time = batch.header.published_at;
			lag->batch = (Mark){pos, batch.header.first_seq,
								window_ordinal(window, batch.header.ordinal)};
			lag->events = Max(1, window_stored(window, from, &view->end));
			lag->bytes = page_framed_bytes(view->end.pos - pos);
			break;
		}
	}
	return true;
}

/* Everything of a lag but its loss.  Returns the mark that the key led to. */
static Mark
measure_from(View *view, SeekKey key, int64 target, Lag *lag)
{
	Found found;

	for (;;)
	{
		view_find_end(view);
		*lag = (Lag){.batch = view->end};
		if (store_seek(view->stream, &view->window, key, target, &found) &&
			find_first(view, &found.mark, lag))
			return found.mark;
		view_refresh(view);
	}
}

void
view_measure(View *view, int64 after_seq, Lag *lag)
{
	Mark from = measure_from(view, SEEK_SEQ, after_seq + 1, lag);

	lag->lost = window_lost(&view->window, after_seq, &from, &view->end,
							view->last_seq);
}

/* The position just before a lag's first event, or the end if it has none. */
int64
view_position_before(const View *view, const Lag *lag)
{
	return lag->events == 0
			   ? view->last_seq
			   : window_position(&view->window, lag->first_seq - 1);
}

/* The position from which reading gives every retained event and no gap. */
int64
view_earliest(View *view)
{
	Lag lag;

	view_measure(view, 0, &lag);
	return view_position_before(view, &lag);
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
view_position_since(View *view, TimestampTz since)
{
	const Window *window = &view->window;
	LossList evictions;
	Lag lag;
	Mark mark = measure_from(view, SEEK_TIME, since, &lag);
	int64 seq = view_position_before(view, &lag) + 1;

	window_evictions(window, &evictions);
	seq = Min(first_lost_since(&evictions, since, seq),
			  Max(mark.seq, first_lost_since(&window->cold.drops, since, seq)));
	return window_position(window, seq - 1);
}

static void
report_beyond_end(const View *view, int64 after_seq)
{
	const Stream *stream = view->stream;

	ereport(
		ERROR,
		(errcode(ERRCODE_UNKNOWN_POSITION),
		 errmsg("position %lld is beyond the end of stream \"%s\"",
				(long long) after_seq, stream->name),
		 errdetail("The stream ends at position %lld.",
				   (long long) view->last_seq),
		 stream->standby
			 ? errhint(
				   "This standby may be lagging. Try again, or read from the primary.")
			 : errhint(
				   "The position may be from another stream, or from before a failover or restore. Resume from position %lld or earlier.",
				   (long long) view->last_seq)));
}

/* Raise SR002 unless this stream's history has passed through after_seq. */
void
view_check_position(View *view, int64 after_seq)
{
	const Stream *stream = view->stream;
	const Range *fork = range_holding(&view->window.cold.forks, after_seq);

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
				 "A failover, recovery or restore discarded what followed position %lld.",
				 (long long) window_position(&view->window, after_seq)),
			 errhint(
				 "Undo or reconcile what you did with later events, and resume from position %lld.",
				 (long long) window_position(&view->window, after_seq))));
	if (after_seq <= view->committed_seq)
		return;

	/* A commit is visible a moment before committed_seq covers it. */
	view_find_end(view);
	if (after_seq > view->committed_seq)
		report_beyond_end(view, after_seq);
}

/* A consumer must not pass a commit in flight, either. */
void
view_check_destination(View *view, int64 seq)
{
	view_check_position(view, seq);
	view_find_end(view);
	if (window_position(&view->window, seq) > view->last_seq)
		report_beyond_end(view, seq);
}
