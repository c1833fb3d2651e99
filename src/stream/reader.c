/*
 * reader.c
 *	  Reading events in order, and noticing what is missing between them.
 *
 * A reader copies batches into its own buffer and parses them there, so it
 * holds no lock while its caller works.  There is one rule for loss: where
 * the next stored batch does not start at the next number, the numbers in
 * between are lost, less those known to be unused.  That covers eviction
 * before the call, eviction during it, and events that were never stored.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "stream/reader.h"
#include "stream/settle.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* Small batches are copied several at a time. */
#define READ_AHEAD_BYTES 8192

/* A batch header has 48 bits of a transaction id. */
#define XID_MASK ((UINT64CONST(1) << 48) - 1)

/* When a REPEATABLE READ transaction ran its first query, or 0. */
static TimestampTz snapshot_time;

/* A batch with no transaction id is told from a later one by the clock. */
void
reader_note_snapshot(void)
{
	if (snapshot_time == 0 && IsolationUsesXactSnapshot())
		snapshot_time = GetCurrentTimestamp();
}

void
reader_forget_snapshot(void)
{
	snapshot_time = 0;
}

static uint64
widen_xid(FullTransactionId next, TransactionId xid)
{
	return (U64FromFullTransactionId(next) +
			(int32) (xid - XidFromFullTransactionId(next))) &
		   XID_MASK;
}

void
reader_begin(Reader *reader, View *view, Snapshot snapshot, int64 after_seq)
{
	*reader = (Reader){
		.view = view, .snapshot = snapshot, .context = CurrentMemoryContext};
	if (snapshot != NULL)
	{
		FullTransactionId next = ReadNextFullTransactionId();

		reader->xmin = widen_xid(next, snapshot->xmin);
		reader->xmax = widen_xid(next, snapshot->xmax);
		reader_note_snapshot();
	}
	reader_move(reader, after_seq);
}

static void
find_next(Reader *reader)
{
	Found found;

	view_seek(reader->view, SEEK_SEQ, reader->next_seq, &found);
	reader->next_pos = found.mark.pos;
	reader->events_left = 0;
}

void
reader_move(Reader *reader, int64 after_seq)
{
	reader->next_seq = after_seq + 1;
	reader->gap.count = 0;
	find_next(reader);
}

void
reader_end(Reader *reader)
{
	if (reader->buffer != NULL)
		pfree(reader->buffer);
	reader->buffer = NULL;
}

/* The bytes at pos, from the buffer; NULL if they have been evicted. */
static const char *
fetch(Reader *reader, uint64 pos, size_t bytes, size_t ahead)
{
	const Window *window = &reader->view->window;
	size_t kept = 0;

	/* A batch must be read after the window that it is judged by. */
	if (reader->view_refreshes != reader->view->refreshes)
		reader->buffer_bytes = 0;
	reader->view_refreshes = reader->view->refreshes;

	if (pos >= reader->buffer_pos &&
		pos < reader->buffer_pos + reader->buffer_bytes)
	{
		kept = reader->buffer_pos + reader->buffer_bytes - pos;
		if (kept >= bytes)
			return reader->buffer + (pos - reader->buffer_pos);
		memmove(reader->buffer, reader->buffer + (pos - reader->buffer_pos),
				kept);
	}
	else
		reader->buffer_unchecked = false;

	bytes = Max(bytes, Min(bytes + ahead, window->hot.head.pos - pos));
	if (bytes > reader->buffer_space)
	{
		reader->buffer_space = bytes + bytes / 8;
		reader->buffer =
			reader->buffer
				? repalloc(reader->buffer, reader->buffer_space)
				: MemoryContextAlloc(reader->context, reader->buffer_space);
	}
	reader->buffer_pos = pos;
	reader->buffer_bytes = bytes;
	if (store_read(reader->view->stream, window, pos + kept, bytes - kept,
				   reader->buffer + kept, &reader->buffer_unchecked))
		return reader->buffer;
	reader->buffer_bytes = 0;
	return NULL;
}

static bool
snapshot_sees(const Reader *reader, const BatchHeader *header)
{
	uint64 xid = (uint64) header->epoch << 32 | header->xid;

	if (reader->snapshot == NULL)
		return true;
	if (header->flags & BATCH_NO_XID)
		return xid < reader->xmax &&
			   (snapshot_time == 0 || header->published_at <= snapshot_time);
	return xid < reader->xmin ||
		   (xid < reader->xmax &&
			!XidInMVCCSnapshot(header->xid, reader->snapshot));
}

/* Account for the numbers before seq as lost. */
static void
lose_before(Reader *reader, int64 seq)
{
	const Window *window = &reader->view->window;
	int64 events = window_used(window, reader->next_seq, seq - 1);

	if (events > 0)
	{
		if (reader->gap.count == 0)
			reader->gap.first = window_next_used(window, reader->next_seq);
		reader->gap.last = window_position(window, seq - 1);
		reader->gap.count += events;
	}
	reader->next_seq = Max(reader->next_seq, seq);
}

static void
parse_event(Reader *reader)
{
	const char *end = reader->batch.events + reader->batch.header.bytes;

	reader->cursor = event_decode(reader->cursor, end, &reader->event);
	if (reader->cursor == NULL ||
		(--reader->events_left == 0) != (reader->cursor == end))
		store_report_corruption(reader->view->stream, reader->batch.pos,
								"a batch's events do not match its header");
}

/* Copy the batch whose header was just read, and skip to next_seq in it. */
static bool
open_batch(Reader *reader)
{
	Batch *batch = &reader->batch;
	const BatchHeader *header = &batch->header;

	batch->events =
		fetch(reader, batch->pos + BATCH_HEADER_BYTES, header->bytes,
			  header->bytes < READ_AHEAD_BYTES / 4 ? READ_AHEAD_BYTES
												   : BATCH_HEADER_BYTES);
	if (batch->events == NULL)
		return false;
	if (reader->buffer_unchecked &&
		crc_of(batch->events, header->bytes) != header->crc)
		store_report_corruption(
			reader->view->stream, batch->pos,
			psprintf("events %lld to %lld do not match their checksum",
					 (long long) header->first_seq,
					 (long long) BatchEndSeq(header) - 1));

	lose_before(reader,
				Max(header->first_seq, reader->view->window.hot.tail.seq));
	reader->cursor = batch->events;
	reader->events_left = header->events;
	for (int64 seq = header->first_seq;
		 seq < reader->next_seq && reader->events_left > 0; seq++)
		parse_event(reader);
	reader->published_at = header->published_at;
	stream_flush(reader->view->stream);
	return true;
}

/* Move to the next batch with events to return, dropping the rest of this. */
bool
reader_next_batch(Reader *reader)
{
	View *view = reader->view;
	Batch *batch = &reader->batch;

	reader->next_seq += reader->events_left;
	reader->events_left = 0;
	reader->stop_seq = 0;
	while (reader->events_left == 0 &&
		   reader->next_pos < view->window.hot.head.pos)
	{
		const char *header;
		Fate fate = FATE_RUNNING;

		CHECK_FOR_INTERRUPTS();
		batch->pos = reader->next_pos;
		header = batch->pos < view->window.hot.tail.pos
					 ? NULL
					 : fetch(reader, batch->pos, BATCH_HEADER_BYTES, 0);
		if (header != NULL)
		{
			memcpy(&batch->header, header, BATCH_HEADER_BYTES);
			store_check_header(view->stream, &view->window, batch);
			fate = settle_batch_fate(view->stream, &view->window, batch);
			if (fate == FATE_COMMITTED &&
				!snapshot_sees(reader, &batch->header))
				fate = FATE_RUNNING;
		}

		if (header == NULL || (fate == FATE_COMMITTED && !open_batch(reader)))
		{
			view_refresh(view);
			find_next(reader);
			continue;
		}
		if (fate == FATE_RUNNING && !reader->skip_invisible)
		{
			reader->stop_seq =
				Max(batch->header.first_seq, view->window.hot.tail.seq);
			break;
		}
		if (fate != FATE_COMMITTED)
		{
			if (reader->skipped != NULL)
				range_add(reader->skipped, batch->header.first_seq,
						  BatchEndSeq(&batch->header) - 1);
			lose_before(reader, batch->header.first_seq);
			reader->next_seq =
				Max(reader->next_seq, BatchEndSeq(&batch->header));
		}
		reader->next_pos = BatchEndPos(batch);
	}
	return reader->events_left > 0;
}

/* The caller clears reader->gap.count when it has dealt with a gap. */
bool
reader_next(Reader *reader)
{
	if (reader->events_left == 0 && !reader_next_batch(reader))
		return false;
	parse_event(reader);
	reader->seq = reader->next_seq++;
	return true;
}

/* After the last event: add what is known to be lost beyond it to the gap. */
void
reader_finish_gap(Reader *reader)
{
	int64 end = reader->view->committed_seq + 1;

	lose_before(reader,
				reader->stop_seq != 0 ? Min(reader->stop_seq, end) : end);
	if (reader->gap.count > 0)
		stream_flush(reader->view->stream);
}

/* The position up to which every number is accounted for. */
int64
reader_position(const Reader *reader)
{
	view_find_end(reader->view);
	return window_position(&reader->view->window,
						   Min(reader->next_seq - 1, reader->view->last_seq));
}

static const char *
explain_loss(const StreamSettings *settings, LossReason reason)
{
	switch (reason)
	{
		case LOSS_AGE:
			return psprintf("were evicted by retention_seconds (%g)",
							settings->retention_seconds);
		case LOSS_SIZE:
			return psprintf("were evicted by max_bytes (%s)",
							format_bytes(settings->max_bytes));
		case LOSS_COUNT:
			return psprintf("were evicted by max_events (%lld)",
							(long long) settings->max_events);
		case LOSS_DROPPED:
			return "were dropped because the stream was full";
		case LOSS_TRIM:
			return "were trimmed";
		case LOSS_RESTART:
			return "were lost at a restart, if they were published";
		case LOSS_RESTORE:
		case LOSS_REASONS:
			break;
	}
	return "were not in the dump that the stream was restored from";
}

/* Raise SR001.  consumer is NULL for a reader with a position of its own. */
void
reader_report_gap(View *view, const Range *gap, const char *consumer)
{
	const Stream *stream = view->stream;
	char *name = quote_literal_cstr(stream->name);
	LossList losses = {0};
	StringInfoData detail;

	window_losses(&view->window, gap->first, gap->last, gap->count, &losses);
	initStringInfo(&detail);
	for (int i = 0; i < losses.length; i++)
		appendStringInfo(&detail, "%sEvents %lld to %lld %s.", i > 0 ? " " : "",
						 (long long) losses.losses[i].range.first,
						 (long long) losses.losses[i].range.last,
						 explain_loss(&stream->settings,
									  (LossReason) losses.losses[i].reason));

	ereport(
		ERROR,
		(errcode(ERRCODE_STREAM_GAP),
		 errmsg_plural(
			 "%s lost %lld event of stream \"%s\"",
			 "%s lost %lld events of stream \"%s\"", (unsigned long) gap->count,
			 consumer ? psprintf("consumer \"%s\"", consumer) : "reader",
			 (long long) gap->count, stream->name),
		 errdetail("%s", detail.data),
		 consumer
			 ? errhint(
				   "Resume with stream_ring.seek(%s, %s, after_seq => %lld), and see stream_ring.advise(%s).",
				   name, quote_literal_cstr(consumer), (long long) gap->last,
				   name)
			 : errhint(
				   "Resume with after_seq => %lld or on_gap => 'skip', and see stream_ring.advise(%s).",
				   (long long) gap->last, name)));
}
