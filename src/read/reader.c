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

#include "format/origin.h"
#include "miscadmin.h"
#include "read/reader.h"
#include "storage/origin_mark.h"
#include "utils/json.h"
#include "utils/memutils.h"

/* Small batches are copied several at a time. */
#define READ_AHEAD_BYTES 8192

/* With snapshot NULL, it reads whatever has committed by now. */
void
reader_begin(Reader *reader, StateCopy *copy, Snapshot snapshot,
			 int64 after_seq)
{
	*reader = (Reader){.copy = copy, .context = CurrentMemoryContext};
	visibility_begin(&reader->visibility, snapshot);
	reader_move(reader, after_seq);
}

static void
find_next(Reader *reader)
{
	Found found;

	copy_seek(reader->copy, SEEK_SEQ, reader->next_seq, &found);
	reader->next_pos = found.mark.pos;
	reader->rewrites = reader->copy->state.cold.rewrites;
	reader->events_left = 0;
	reader->next_span = 0;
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
	if (reader->raw != NULL)
		pfree(reader->raw);
	if (reader->shown != NULL)
		MemoryContextDelete(reader->shown);
	if (reader->quoted_name.data != NULL)
		pfree(reader->quoted_name.data);
	reader->buffer = reader->raw = reader->quoted_name.data = NULL;
	reader->shown = NULL;
}

/* The bytes at pos, from the buffer; NULL if the copy of the state is stale. */
static const char *
fetch(Reader *reader, uint64 pos, size_t bytes, size_t ahead)
{
	const StreamState *state = &reader->copy->state;
	size_t kept = 0;

	/* A batch must be read after the window that it is judged by. */
	if (reader->copy_refreshes != reader->copy->refreshes)
		reader->buffer_bytes = 0;
	reader->copy_refreshes = reader->copy->refreshes;

	if (reader->buffer != NULL && pos >= reader->buffer_pos &&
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

	bytes = Max(bytes, Min(bytes + ahead, state->hot.head.pos - pos));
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
	if (store_read(reader->copy->stream, state, pos + kept, bytes - kept,
				   reader->buffer + kept, &reader->buffer_unchecked))
		return reader->buffer;
	reader->buffer_bytes = 0;
	return NULL;
}

/* Account for the numbers before seq as lost. */
static void
lose_before(Reader *reader, int64 seq)
{
	const StreamState *state = &reader->copy->state;
	int64 events = copy_used(reader->copy, reader->next_seq, seq - 1);

	if (events > 0)
	{
		if (reader->gap.count == 0)
			reader->gap.first = state_next_used(state, reader->next_seq);
		reader->gap.last = state_position(state, seq - 1);
		reader->gap.count += events;
	}
	reader->next_seq = Max(reader->next_seq, seq);
}

static void
parse_event(Reader *reader)
{
	const char *end = reader->batch.events + reader->batch.header.raw_bytes;

	reader->cursor = batch_decode_event(&reader->batch.header, reader->cursor,
										end, &reader->current.event);
	if (reader->cursor == NULL ||
		(--reader->events_left == 0) != (reader->cursor == end))
		store_report_corruption(reader->copy->stream, reader->batch.pos,
								"a batch's events do not match its header");
}

/* Copy the current batch's events, and skip to next_seq in them. */
static bool
load_events(Reader *reader)
{
	Batch *batch = &reader->batch;
	const BatchHeader *header = &batch->header;
	const char *stored = fetch(
		reader, batch->pos + BatchEventsOffset(header), header->stored_bytes,
		header->stored_bytes < READ_AHEAD_BYTES / 4 ? READ_AHEAD_BYTES
													: LONG_HEADER_BYTES);

	if (stored == NULL)
		return false;
	if (header->codec != CODEC_NONE && header->raw_bytes > reader->raw_space)
	{
		reader->raw_space = Max(header->raw_bytes,
								Min(2 * header->raw_bytes, BATCH_TARGET_BYTES));
		reader->raw = reader->raw ? repalloc(reader->raw, reader->raw_space)
								  : MemoryContextAlloc(reader->context,
													   reader->raw_space);
	}
	batch->events = store_unpack(reader->copy->stream, batch, stored,
								 reader->buffer_unchecked, reader->raw);

	reader->cursor = batch->events;
	reader->events_left = header->events;
	for (int64 seq = header->first_seq;
		 seq < reader->next_seq && reader->events_left > 0; seq++)
		parse_event(reader);
	return true;
}

/*
 * Account for the numbers before the current batch, or before the tail if that
 * is inside it.
 */
static void
reach_batch(Reader *reader)
{
	lose_before(reader, Max(reader->batch.header.first_seq,
							reader->copy->state.hot.tail.seq));
}

/*
 * Does a summary rule every one of its events out?  Not if the copy is stale.
 */
static bool
is_ruled_out(const Reader *reader, uint64 pos, size_t stored_bytes)
{
	char summary[MAX_SUMMARY_BYTES];

	return stored_bytes > 0 &&
		   store_read_summary(reader->copy->stream, &reader->copy->state, pos,
							  stored_bytes, summary) &&
		   !filter_may_match(reader->filter, summary, stored_bytes);
}

/*
 * Pass the rest of the current batch's span, if the filter wants none of it.
 * Its batches must have settled, and no number among them be missing.
 */
static bool
skip_span(Reader *reader)
{
	const StreamState *state = &reader->copy->state;
	const Batch *batch = &reader->batch;
	Batch next;

	if (PosSpan(batch->pos) < reader->next_span)
		return false;
	reader->next_span = PosSpan(batch->pos) + 1;
	if (!store_find_next_span(reader->copy->stream, state, batch->pos,
							  &next.pos) ||
		next.pos > state->hot.settled_pos || next.pos == state->hot.head.pos ||
		!store_read_header(reader->copy->stream, state, next.pos, &next) ||
		next.header.first_seq - batch->header.first_seq !=
			(uint32) (next.header.ordinal - batch->header.ordinal) ||
		!is_ruled_out(reader, next.pos + BatchHeaderBytes(&next.header),
					  next.header.span_bytes))
		return false;
	reach_batch(reader);
	reader->next_seq = Max(reader->next_seq, next.header.first_seq);
	reader->next_pos = next.pos;
	return true;
}

static bool
batch_is_unwanted(const Reader *reader)
{
	const BatchHeader *header = &reader->batch.header;

	return filter_has_labels(reader->filter) &&
		   (header->unlabelled ||
			is_ruled_out(reader, reader->batch.pos + BatchSummaryOffset(header),
						 header->summary_bytes));
}

/*
 * Start on the committed batch whose header was just read.  False if the copy
 * of the state is stale.
 */
static bool
open_batch(Reader *reader)
{
	const BatchHeader *header = &reader->batch.header;

	reach_batch(reader);
	if (batch_is_unwanted(reader))
	{
		reader->next_seq = Max(reader->next_seq, BatchEndSeq(header));
		return true;
	}
	reader->events_left = (int) Max(0, BatchEndSeq(header) - reader->next_seq);
	reader->current.published_at = header->published_at;
	reader->current.txn = header->txn;
	return load_events(reader);
}

/*
 * Read the next batch's header.  FATE_FORGOTTEN if the copy of the state is
 * stale.
 */
static Fate
judge_next_batch(Reader *reader)
{
	StateCopy *copy = reader->copy;
	Batch *batch = &reader->batch;
	char padded[LONG_HEADER_BYTES] = {0};
	size_t reach = store_header_reach(&copy->state, reader->next_pos);
	const char *header;

	/* Others who use the copy may have refreshed it. */
	batch->pos = reader->next_pos;
	if (batch->pos < copy->state.hot.tail.pos ||
		reader->rewrites != copy->state.cold.rewrites ||
		(header = fetch(reader, batch->pos, reach, 0)) == NULL)
		return FATE_FORGOTTEN;
	if (reach < LONG_HEADER_BYTES)
		header = memcpy(padded, header, reach);
	store_decode_header(copy->stream, &copy->state, header, batch);
	if (reader->with_uncommitted)
		return FATE_COMMITTED;
	return visibility_judge(&reader->visibility, copy, batch);
}

/* Move to the next batch with events to return, dropping the rest of this. */
bool
reader_next_batch(Reader *reader)
{
	StateCopy *copy = reader->copy;
	Batch *batch = &reader->batch;

	reader->next_seq += reader->events_left;
	reader->events_left = 0;
	reader->stop_seq = 0;
	while (reader->events_left == 0 &&
		   reader->next_pos < copy->state.hot.head.pos &&
		   (reader->end_seq == 0 || reader->next_seq <= reader->end_seq))
	{
		Fate fate;

		CHECK_FOR_INTERRUPTS();
		fate = judge_next_batch(reader);
		if (fate == FATE_COMMITTED && filter_has_labels(reader->filter) &&
			skip_span(reader))
			continue;
		if (fate == FATE_FORGOTTEN ||
			(fate == FATE_COMMITTED && !open_batch(reader)))
		{
			copy_refresh(copy);
			find_next(reader);
			continue;
		}
		if (fate == FATE_RUNNING && !reader->skip_invisible)
		{
			reader->stop_seq =
				Max(batch->header.first_seq, copy->state.hot.tail.seq);
			break;
		}
		if (fate != FATE_COMMITTED)
		{
			if (reader->skipped != NULL)
				range_add(reader->skipped, batch->header.first_seq,
						  BatchEndSeq(&batch->header) - 1,
						  copy->state.hot.tail.seq);
			lose_before(reader, batch->header.first_seq);
			reader->next_seq =
				Max(reader->next_seq, BatchEndSeq(&batch->header));
		}
		reader->next_pos = BatchEndPos(batch);
	}
	return reader->events_left > 0;
}

/* The current event has been parsed; give it its number. */
static inline void
number_event(Reader *reader)
{
	reader->current.seq = reader->next_seq++;
	reader->current.last_in_txn =
		reader->events_left == 0 && reader->batch.header.ends_txn;
}

/* Make the current event what the reader is to see, or a copy to keep. */
static pg_noinline void
show_event(Reader *reader, EventView view)
{
	MemoryContext old;

	if (reader->shown == NULL)
		reader->shown = AllocSetContextCreate(
			reader->context, "stream_ring shown event", ALLOCSET_DEFAULT_SIZES);
	MemoryContextReset(reader->shown);
	old = MemoryContextSwitchTo(reader->shown);
	if (reader->with_facts)
		origin_pack(&reader->current.event);
	else if (reader->current.event.erased)
		origin_show(&reader->current.event);
	else
		facts_show(&reader->current.event, view);
	MemoryContextSwitchTo(old);
}

/* Is the current event for another reader alone?  A copy must have it too. */
static pg_noinline bool
is_for_another(Reader *reader)
{
	uint32 bytes;
	const char *addressee = origin_addressee(&reader->current.event, &bytes);

	if (addressee == NULL || reader->name == NULL || reader->with_facts)
		return false;
	if (reader->quoted_name.data == NULL)
	{
		MemoryContext old = MemoryContextSwitchTo(reader->context);

		initStringInfo(&reader->quoted_name);
		MemoryContextSwitchTo(old);
		escape_json(&reader->quoted_name, reader->name);
	}
	return (uint32) reader->quoted_name.len != bytes ||
		   memcmp(reader->quoted_name.data, addressee, bytes) != 0;
}

/* The caller clears reader->gap.count when it has dealt with a gap. */
bool
reader_next(Reader *reader)
{
	EventView view = VIEW_AS_PUBLISHED;

	do
	{
		if (reader->events_left == 0 && !reader_next_batch(reader))
			return false;
		parse_event(reader);
		number_event(reader);
		if (reader->filter != NULL)
			view = filter_judge(reader->filter, &reader->current.event);
	} while (view == VIEW_NOTHING ||
			 (unlikely(op_is_of_backfill(reader->current.event.op)) &&
			  is_for_another(reader)));
	if (unlikely(reader->with_facts || reader->current.event.erased ||
				 event_has_facts(&reader->current.event)))
		show_event(reader, view);
	return true;
}

/*
 * What the current event's transaction has from that event on, in events and
 * raw bytes.  It is an upper bound, and counts unwanted events too.
 */
Space
reader_rest_of_txn(Reader *reader)
{
	Stream *stream = reader->copy->stream;
	const StreamState *state = &reader->copy->state;
	StreamState newer;
	Batch batch = reader->batch;
	uint64 pos = BatchEndPos(&batch);
	bool placed = reader->rewrites == state->cold.rewrites;
	Space rest = {(int64) EventContentBytes(&reader->current.event) +
					  (batch.events + batch.header.raw_bytes - reader->cursor),
				  reader->events_left + 1};

	while (!batch.header.ends_txn && (!placed || pos < state->hot.head.pos))
	{
		Found found;

		CHECK_FOR_INTERRUPTS();
		if (!placed || !store_read_header(stream, state, pos, &batch))
		{
			/* The reader's own copy must stay as it is. */
			store_copy_state(stream, &newer);
			state = &newer;
			placed = store_seek(stream, state, SEEK_SEQ,
								BatchEndSeq(&batch.header), &found);
			pos = found.mark.pos;
			continue;
		}
		if (batch.header.txn != reader->current.txn)
			break;
		rest.bytes += batch.header.raw_bytes;
		rest.events += batch.header.events;
		pos = BatchEndPos(&batch);
	}
	return rest;
}

/* Pass the events up to a number, as far as the current batch has them. */
void
reader_skip(Reader *reader, int64 through_seq)
{
	if (through_seq >= reader->next_seq + reader->events_left - 1)
	{
		reader->next_seq = Max(reader->next_seq, through_seq + 1);
		reader->events_left = 0;
	}
	for (; reader->next_seq <= through_seq; reader->next_seq++)
		parse_event(reader);
}

/* After the last event: add what is known to be lost beyond it to the gap. */
void
reader_finish_gap(Reader *reader)
{
	int64 end = reader->copy->committed_seq + 1;

	lose_before(reader,
				reader->stop_seq != 0 ? Min(reader->stop_seq, end) : end);
}

/* The position up to which every number is accounted for. */
int64
reader_position(const Reader *reader)
{
	copy_find_end(reader->copy);
	return state_position(&reader->copy->state,
						  Min(reader->next_seq - 1, reader->copy->last_seq));
}
