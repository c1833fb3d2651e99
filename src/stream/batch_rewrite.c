/*
 * batch_rewrite.c
 *	  Writing stored batches anew, without events that were erased or failed.
 *
 * A batch usually fits where it was.  But a compressed one can grow, by any
 * amount, if the events that stay were stored as copies of those that go.  It
 * then pushes the batches after it along.  Each of those gives up its padding
 * and summaries and is compressed harder, until one ends where it did, or the
 * head moves.  Such a run of batches is laid out in a temporary file, and the
 * stream turns to it all at once.
 *
 * Nobody else may have the stream open.  So the state can be read with no lock,
 * no batch is in flight, and nobody else holds a position.
 */
#include "postgres.h"

#include "commands/tablespace.h"
#include "miscadmin.h"
#include "storage/buffile.h"
#include "storage/lmgr.h"
#include "stream/batch_rewrite.h"
#include "stream/file.h"
#include "stream/reservation.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/store.h"
#include "stream/upkeep.h"
#include "util/compat.h"
#include "util/fault.h"
#include "utils/memutils.h"

/* A run of batches that are being written anew. */
typedef struct Rewrite
{
	Stream *stream;
	const Erasure *erasure;
	uint64 start;
	uint64 old_end; /* of the batches taken so far, as they are stored */
	uint64 new_end; /* and as they will be */
	Batch last;		/* the latest of them, as it will be */

	/* In the first batch, the events from this one on have failed; or 0. */
	int64 void_seq;

	/* The last span that a batch was pushed into, or -1. */
	int64 entered_span;
	StreamState next; /* with the positions that have moved */

	BufFile *pages; /* NULL while nothing has changed */
	PGAlignedBlock page;
} Rewrite;

/* Whatever pointed to the end of the batches so far must still do so. */
static void
move_positions(Rewrite *rewrite)
{
	const StreamState *old = &rewrite->stream->shared->state;
	StreamState *next = &rewrite->next;

	if (old->hot.head.pos == rewrite->old_end)
		next->hot.head.pos = rewrite->new_end;
	if (old->hot.settled_pos == rewrite->old_end)
		next->hot.settled_pos = rewrite->new_end;
	for (int i = 0; i < old->cold.clock_steps; i++)
		if (old->cold.clock[i].pos == rewrite->old_end)
			next->cold.clock[i].pos = rewrite->new_end;
}

/*
 * Read a batch as it is stored, and erase in it.  Returns whether any event
 * changed.
 */
static bool
read_and_erase(Rewrite *rewrite, BatchImage *image)
{
	Stream *stream = rewrite->stream;
	const StreamState *state = &stream->shared->state;
	Batch *batch = &image->batch;
	BatchHeader *header = &batch->header;
	bool from_journal = false;
	char *bytes;
	int changed;

	store_read_header(stream, state, rewrite->old_end, batch);
	bytes = palloc(BatchBytes(header));
	store_read(stream, state, batch->pos, BatchBytes(header), bytes,
			   &from_journal);

	/* The header that was just read has its time corrected for the clock. */
	batch_header_decode(bytes, header);
	image->span = bytes + BatchHeaderBytes(header);
	image->summary = bytes + BatchSummaryOffset(header);
	image->stored = bytes + BatchEventsOffset(header);
	batch->events = store_unpack(
		stream, batch, image->stored, from_journal,
		header->codec == CODEC_NONE ? NULL : palloc(header->raw_bytes));
	changed = erase_events(rewrite->erasure, header,
						   unconstify(char *, batch->events));
	if (changed < 0)
		store_report_corruption(stream, batch->pos,
								"a batch's events do not match its header");
	return changed > 0;
}

/* The bytes between where a batch's events start and a position. */
static int64
room_before(const Batch *batch, uint64 end)
{
	return (int64) (end - batch->pos - BatchEventsOffset(&batch->header));
}

/* Make the batch end at that position, or as little after it as can be. */
static void
fit_batch(BatchImage *image, uint64 end, bool changed)
{
	const Batch *batch = &image->batch;
	BatchHeader *header = &image->batch.header;
	char *stored = palloc0(Max(header->raw_bytes, end - Min(end, batch->pos)));

	if (header->codec != CODEC_NONE &&
		(changed || header->stored_bytes > room_before(batch, end)))
		erase_compress_again(header, batch->events, room_before(batch, end),
							 palloc(2 * (size_t) header->raw_bytes), stored);
	else
		memcpy(stored, image->stored, header->stored_bytes);

	/* A summary only saves time. */
	if (header->stored_bytes > room_before(batch, end))
		header->span_bytes = header->summary_bytes = 0;
	header->padding =
		(uint32) Max(0, room_before(batch, end) - header->stored_bytes);
	memset(stored + header->stored_bytes, 0, header->padding);
	image->stored = stored;
}

/* Lay a batch out after the others.  Full pages go to the file. */
static void
add_to_pages(Rewrite *rewrite, BatchImage *image)
{
	BatchHeader *header = &image->batch.header;
	uint64 end = BatchEndPos(&image->batch);

	/* Even with no file: backends tell by this that a batch has changed. */
	header->crc = crc_of(image->stored, header->stored_bytes);

	/* A hint that it has committed belongs in the ring alone. */
	if (header->state == BATCH_COMMITTED)
		header->state = BATCH_OPEN;
	batch_header_encode(header, image->header);
	for (uint64 number = PosPage(image->batch.pos); number < PosEndPage(end);
		 number++)
		if (page_write_batch(rewrite->page.data, number, image) == BLCKSZ)
			BufFileWrite(rewrite->pages, rewrite->page.data, BLCKSZ);
}

/*
 * Lay out the events before void_seq.  The image becomes a void batch of empty
 * events, which keeps the numbers and ordinals of the rest.
 */
static void
split_off_void(Rewrite *rewrite, BatchImage *image)
{
	BatchHeader *header = &image->batch.header;
	BatchHeader rest = *header;
	const char *end = image->batch.events;
	Event event;

	header->events = (uint16) (rewrite->void_seq - header->first_seq);
	for (int i = 0; i < header->events && end != NULL; i++)
		end = event_decode(end, image->batch.events + rest.raw_bytes, &event);
	header->raw_bytes = (uint32) (end - image->batch.events);
	header->stored_bytes = header->raw_bytes;
	header->ends_txn = false;
	fit_batch(image, image->batch.pos, true);
	add_to_pages(rewrite, image);

	rest.events -= header->events;
	rest.first_seq = rewrite->void_seq;
	rest.ordinal += header->events;
	range_add(&rewrite->next.cold.voids, rest.first_seq, BatchEndSeq(&rest) - 1,
			  rewrite->next.hot.tail.seq);
	rewrite->next.hot.counters[COUNT_PUBLISHED] -= rest.events;
	rewrite->next.cold.joined_xid = rewrite->void_seq = 0;
	rest.state = BATCH_VOID;
	rest.is_long = rest.unlabelled = true;
	rest.codec = CODEC_NONE;
	rest.span_bytes = rest.summary_bytes = 0;
	rest.raw_bytes = rest.stored_bytes = rest.events;
	*image = (BatchImage){{BatchEndPos(&image->batch), rest},
						  .stored = palloc0(rest.events)};
}

/* Take the next stored batch into the run. */
static void
take_batch(Rewrite *rewrite, MemoryContext scratch)
{
	BatchImage image = {0};
	BatchHeader *header = &image.batch.header;
	MemoryContext old = MemoryContextSwitchTo(scratch);
	bool changed = read_and_erase(rewrite, &image);

	rewrite->old_end = BatchEndPos(&image.batch);
	MemoryContextSwitchTo(old);
	if (!changed && rewrite->void_seq == 0 && rewrite->pages == NULL)
	{
		rewrite->new_end = rewrite->old_end;
		return;
	}
	if (rewrite->pages == NULL)
	{
		PrepareTempTablespaces();
		rewrite->pages = BufFileCreateTemp(false);
	}

	/* A span's summary lacks the batches that are pushed into the span. */
	if (PosSpan(rewrite->new_end) != PosSpan(image.batch.pos))
		rewrite->entered_span = (int64) PosSpan(rewrite->new_end);
	if (rewrite->entered_span >= 0)
		header->span_bytes = 0;
	if (rewrite->new_end != image.batch.pos && header->unsettled_log2 != 0)
		header->unsettled_log2 = UNSETTLED_UNKNOWN;
	image.batch.pos = rewrite->new_end;
	MemoryContextSwitchTo(scratch);
	if (rewrite->void_seq != 0)
		split_off_void(rewrite, &image);
	fit_batch(&image, rewrite->old_end, changed);
	MemoryContextSwitchTo(old);
	add_to_pages(rewrite, &image);
	rewrite->last = image.batch;
	rewrite->new_end = BatchEndPos(&image.batch);
	move_positions(rewrite);
}

/* Can the batches after the run stay as they are? */
static bool
run_is_whole(const Rewrite *rewrite)
{
	return rewrite->old_end == rewrite->stream->shared->state.hot.head.pos ||
		   (rewrite->new_end == rewrite->old_end &&
			(int64) PosSpan(rewrite->last.pos) > rewrite->entered_span);
}

/* If the head moves on to more pages, start those. */
static void
add_pages(Rewrite *rewrite)
{
	Stream *stream = rewrite->stream;
	StreamShared *shared = stream->shared;
	Layout *layout = &rewrite->next.cold.layout;
	uint64 first = PosEndPage(shared->state.hot.head.pos);
	uint64 end = PosEndPage(rewrite->new_end);

	if (end <= first)
		return;
	if (!stream->settings.durable)
	{
		/* A full stream may outgrow its reservation. */
		reservation_require_more(stream, (int64) ((end - 1) / CHUNK_PAGES -
												  (first - 1) / CHUNK_PAGES));
		while (first < end)
			ring_add_page(&shared->ring, first++);
		return;
	}
	file_place_batch(stream, &rewrite->last);
	*layout = shared->state.cold.layout;
	for (; first < end; first++)
		journal_blank_page(&shared->journal, stream->rel,
						   (BlockNumber) layout_block(layout, (int64) first),
						   first);
}

static void
rewind_pages(Rewrite *rewrite)
{
	if (BufFileSeek(rewrite->pages, 0, 0, SEEK_SET) != 0)
		ereport(ERROR, (errcode_for_file_access(),
						errmsg("could not seek in temporary file of pages")));
}

/* Write the run over what the journal has, or over what the ring has. */
static void
splice_pages(Rewrite *rewrite, bool in_journal)
{
	Stream *stream = rewrite->stream;
	char *page = rewrite->page.data;

	rewind_pages(rewrite);
	for (uint64 number = PosPage(rewrite->start);
		 number < PosEndPage(rewrite->new_end); number++)
	{
		compat_buffile_read(rewrite->pages, page, BLCKSZ);
		if (in_journal)
		{
			FAULT_POINT("erase");
			journal_splice_page(stream->rel, &rewrite->next.cold.layout, number,
								page, rewrite->start, rewrite->new_end);
		}
		else
			ring_splice(&stream->shared->ring, number, page, rewrite->start,
						rewrite->new_end);
	}
}

/* The run's pages are written: put the state that goes with them in place. */
static void
turn_to_run(Rewrite *rewrite, bool moved)
{
	StreamShared *shared = rewrite->stream->shared;

	rewrite->next.cold.scrubbed_pos = shared->state.cold.scrubbed_pos;
	shared_replace_state(shared, &rewrite->next);
	if (moved && rewrite->new_end == shared->state.hot.head.pos)
	{
		shared->span.known = false;
		shared->last_batch_pos = rewrite->last.pos;
	}
	stream_save(rewrite->stream);
}

/*
 * A crash must not leave half of a run changed, and only one page is changed by
 * a WAL record.  So the stream goes by copies of the pages, in free blocks,
 * until all of the originals have been.
 */
static void
store_run(Rewrite *rewrite)
{
	Stream *stream = rewrite->stream;
	LivePages run = {(int64) PosPage(rewrite->start),
					 (int64) PosEndPage(rewrite->old_end)};
	int64 end_page = (int64) PosEndPage(rewrite->new_end);
	bool moved = rewrite->last.pos != rewrite->start ||
				 rewrite->new_end != rewrite->old_end;
	bool durable = stream->settings.durable;
	int64 copies = 0;

	AssertAppendLocked(stream->shared);
	/* The file's last write can fail, so it comes before the ring changes. */
	BufFileWrite(rewrite->pages, rewrite->page.data, BLCKSZ);
	rewind_pages(rewrite);
	add_pages(rewrite);
	if (durable && (moved || run.end - run.first > 1))
		copies = file_turn_to_copies(stream, run, end_page);
	if (durable)
		splice_pages(rewrite, true);
	splice_pages(rewrite, false);
	BufFileClose(rewrite->pages);
	turn_to_run(rewrite, moved);

	for (int64 page = run.first; durable && page < run.end; page++)
	{
		journal_flush_block(stream->rel, (BlockNumber) layout_block(
											 &rewrite->next.cold.layout, page));
		if (copies == 0)
			break;
		journal_blank_page(&stream->shared->journal, stream->rel,
						   (BlockNumber) copies, BLANK_PAGE_NUMBER);
		journal_flush_block(stream->rel, (BlockNumber) copies++);
	}
}

/* Lay out the run that starts at pos.  False if that batch needs no change. */
static bool
lay_out_run(Rewrite *rewrite, uint64 pos)
{
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring rewrite", ALLOCSET_DEFAULT_SIZES);

	rewrite->start = rewrite->old_end = rewrite->new_end = pos;
	rewrite->entered_span = -1;
	rewrite->next = rewrite->stream->shared->state;
	do
	{
		CHECK_FOR_INTERRUPTS();
		take_batch(rewrite, scratch);
		MemoryContextReset(scratch);
	} while (!run_is_whole(rewrite));
	MemoryContextDelete(scratch);
	return rewrite->pages != NULL;
}

/*
 * Apply an erasure to the batch at pos, and to any that it pushes along.
 * Returns the position after them.
 */
static uint64
rewrite_erasing(Stream *stream, uint64 pos, const Erasure *erasure)
{
	Rewrite rewrite = {stream, erasure};

	if (lay_out_run(&rewrite, pos))
	{
		stream_lock(stream);
		store_run(&rewrite);
		stream_unlock(stream);
	}
	return rewrite.new_end;
}

/*
 * Make void the events that a failed restore joined to a batch.  The caller has
 * the append lock, and has settled the batches.
 */
static void
rewrite_without_joined(Stream *stream)
{
	const StreamState *state = &stream->shared->state;
	Rewrite rewrite = {stream, &(Erasure){0},
					   .void_seq = state->cold.joined_seq};
	Found found;

	if (StateIsEmpty(state) || rewrite.void_seq <= state->hot.tail.seq)
		return;
	store_seek(stream, state, SEEK_SEQ, rewrite.void_seq, &found);
	lay_out_run(&rewrite, found.mark.pos);
	store_run(&rewrite);
}

/*
 * If the transaction that last added events to a stored batch has failed, make
 * those events void.  It had the stream to itself, and whoever opens the stream
 * comes here first, so nobody has read them.
 */
void
batch_rewrite_failed_join(Stream *stream)
{
	StreamState *state = &stream->shared->state;
	Fate fate = FATE_RUNNING;

	if (state->cold.joined_xid == 0)
		return;
	stream_lock(stream);
	if (state->cold.joined_xid != 0)
		fate = settle_xid_fate(stream, (TransactionId) state->cold.joined_xid);
	if (fate == FATE_ABORTED)
	{
		upkeep_settle(stream, NULL);
		rewrite_without_joined(stream);
	}
	if (fate != FATE_RUNNING)
	{
		shared_begin_change(stream->shared)->cold.joined_xid = 0;
		shared_end_change(stream->shared);
	}
	stream_unlock(stream);
}

/* Might the batch have an event with that key? */
static bool
may_have_key(Stream *stream, const Batch *batch, const Erasure *erasure)
{
	const BatchHeader *header = &batch->header;
	char summary[MAX_SUMMARY_BYTES];

	if (header->unlabelled || header->summary_bytes == 0)
		return !header->unlabelled;
	store_read_summary(stream, &stream->shared->state,
					   batch->pos + BatchSummaryOffset(header),
					   header->summary_bytes, summary);
	return summary_may_have((const uint8 *) summary,
							header->summary_bytes - SUMMARY_CRC_BYTES,
							summary_hash(erasure->key, erasure->key_bytes));
}

/*
 * Erase a key's events, those of failed transactions too, and any trimmed
 * events in the tail's batch.  This does not roll back.
 */
void
batch_rewrite_erase(Stream *stream, const Erasure *erasure)
{
	const StreamState *state = &stream->shared->state;
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring erase", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	Erasure all = *erasure;
	uint64 pos = state->hot.tail.pos;

	Assert(CheckRelationLockedByMe(stream->rel, AccessExclusiveLock, false));
	all.before_seq = state->hot.tail.seq;
	while (pos < state->hot.head.pos &&
		   (all.key != NULL || pos == state->hot.tail.pos))
	{
		Batch batch;

		CHECK_FOR_INTERRUPTS();
		store_read_header(stream, state, pos, &batch);
		if (batch.header.first_seq < all.before_seq ||
			(all.key != NULL && may_have_key(stream, &batch, &all)))
			pos = rewrite_erasing(stream, pos, &all);
		else
			pos = BatchEndPos(&batch);
		MemoryContextReset(context);
	}
	stream_lock(stream);
	stream->shared->trim_scrubbed_seq = all.before_seq;
	stream_unlock(stream);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
}
