/*
 * batch_rewrite.c
 *	  Writing stored batches anew, without events that were erased or failed.
 *
 * A batch usually fits where it was.  But a compressed one can grow, by any
 * amount, if the events that stay were stored as copies of those that go.  It
 * then pushes the batches after it along.  Each of those gives up its padding
 * and summaries and is compressed harder, until one ends where it did, or the
 * head moves.  So a position that is out of date is never too high.
 *
 * Such a run of batches is laid out with no lock, as far as they have settled,
 * since nothing else then changes them.  Under the append lock it is completed,
 * and the stream turns to it all at once.  Readers are not excluded: they find
 * that the state's count of rewrites has risen, and seek again; see store.c.
 */
#include "postgres.h"

#include <unistd.h>

#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "catalog/pg_type.h"
#include "commands/tablespace.h"
#include "executor/tuptable.h"
#include "miscadmin.h"
#include "nodes/bitmapset.h"
#include "nodes/value.h"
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
#include "utils/tuplestore.h"

/* A publisher's commit flushes any WAL before it, so little is left to it. */
#define FLUSH_STEP_BYTES (1024 * 1024)

/* A run of batches that are being written anew. */
typedef struct Rewrite
{
	Stream *stream;
	const Erasure *erasure;
	const StreamState *state; /* a copy, until the append lock is held */
	TupleDesc page_desc;
	uint64 start;
	uint64 old_end; /* of the batches taken so far, as they are stored */
	uint64 new_end; /* and as they will be */
	Batch last;		/* the latest of them, as it will be */

	/* In the first batch, the events from this one on have failed; or 0. */
	int64 void_seq;

	/* The last span that a batch was pushed into, or -1. */
	int64 entered_span;
	StreamState next; /* with the positions that have moved */

	/* Pages as values, on disk past work_mem.  NULL until one has changed. */
	Tuplestorestate *pages;
	TupleTableSlot *slot;
	bytea *page; /* the one being filled */

	List *blocks; /* those that storing the run has written, as OIDs */
} Rewrite;

/* Whatever pointed to the end of the batches so far must still do so. */
static void
move_positions(Rewrite *rewrite)
{
	const StreamState *old = rewrite->state;
	StreamState *next = &rewrite->next;

	if (old->hot.head.pos == rewrite->old_end)
		next->hot.head.pos = rewrite->new_end;
	if (old->hot.settled_pos == rewrite->old_end)
		next->hot.settled_pos = rewrite->new_end;
	for (int i = 0; i < old->cold.clock_steps; i++)
		if (old->cold.clock[i].pos == rewrite->old_end)
			next->cold.clock[i].pos = rewrite->new_end;
}

/* The bytes of a batch, or NULL if the state is stale. */
static char *
read_batch(Rewrite *rewrite, Batch *batch, bool *from_journal)
{
	Stream stream = *rewrite->stream;
	char *bytes;

	/* This has the blocks in buffers by the time that publishers wait. */
	stream.skip_ring = stream.settings.durable;
	if (!store_read_header(&stream, rewrite->state, rewrite->old_end, batch))
		return NULL;
	bytes = palloc(BatchBytes(&batch->header));
	return store_read(&stream, rewrite->state, batch->pos,
					  BatchBytes(&batch->header), bytes, from_journal)
			   ? bytes
			   : NULL;
}

/*
 * Read a batch as it is stored, and erase in it.  Returns how many events have
 * changed, or -1 if the state is stale.
 */
static int
read_and_erase(Rewrite *rewrite, BatchImage *image)
{
	Stream *stream = rewrite->stream;
	Batch *batch = &image->batch;
	BatchHeader *header = &batch->header;
	bool from_journal = false;
	char *bytes = read_batch(rewrite, batch, &from_journal);
	int changed;

	if (bytes == NULL)
		return -1;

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
	return changed;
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

/* This reads catalogs, so it comes before the append lock is taken. */
static TupleDesc
prepare_for_pages(void)
{
	PrepareTempTablespaces();
	return BuildDescFromLists(list_make1(makeString("page")),
							  list_make1_oid(BYTEAOID), list_make1_int(-1),
							  list_make1_oid(InvalidOid));
}

static void
begin_pages(Rewrite *rewrite)
{
	rewrite->slot =
		MakeSingleTupleTableSlot(rewrite->page_desc, &TTSOpsMinimalTuple);
	rewrite->pages = tuplestore_begin_heap(true, false, work_mem);
	rewrite->page = palloc0(VARHDRSZ + BLCKSZ);
	SET_VARSIZE(rewrite->page, VARHDRSZ + BLCKSZ);
}

static void
keep_page(Rewrite *rewrite)
{
	tuplestore_putvalues(rewrite->pages, rewrite->page_desc,
						 &(Datum){PointerGetDatum(rewrite->page)},
						 &(bool){false});
}

static const char *
next_page(Rewrite *rewrite)
{
	bool is_null;

	if (!tuplestore_gettupleslot(rewrite->pages, true, false, rewrite->slot))
		elog(ERROR, "a rewrite of stream \"%s\" lacks a page",
			 rewrite->stream->name);
	return VARDATA(DatumGetPointer(slot_getattr(rewrite->slot, 1, &is_null)));
}

static void
end_pages(Rewrite *rewrite)
{
	if (rewrite->pages == NULL)
		return;
	ExecDropSingleTupleTableSlot(rewrite->slot);
	tuplestore_end(rewrite->pages);
}

/* Lay a batch out after the others. */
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
		if (page_write_batch(VARDATA(rewrite->page), number, image) == BLCKSZ)
			keep_page(rewrite);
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

/* Take the next stored batch into the run.  False if the state is stale. */
static bool
take_batch(Rewrite *rewrite, MemoryContext scratch)
{
	BatchImage image = {0};
	BatchHeader *header = &image.batch.header;
	MemoryContext old = MemoryContextSwitchTo(scratch);
	int changed = read_and_erase(rewrite, &image);

	MemoryContextSwitchTo(old);
	if (changed < 0)
		return false;
	rewrite->old_end = BatchEndPos(&image.batch);
	if (changed == 0 && rewrite->void_seq == 0 && rewrite->pages == NULL)
	{
		rewrite->new_end = rewrite->old_end;
		rewrite->last = image.batch;
		return true;
	}
	if (rewrite->pages == NULL)
		begin_pages(rewrite);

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
	fit_batch(&image, rewrite->old_end, changed > 0);
	MemoryContextSwitchTo(old);
	add_to_pages(rewrite, &image);
	rewrite->last = image.batch;
	rewrite->new_end = BatchEndPos(&image.batch);
	move_positions(rewrite);
	return true;
}

/* Can the batches after the run stay as they are? */
static bool
run_is_whole(const Rewrite *rewrite)
{
	return rewrite->old_end == rewrite->state->hot.head.pos ||
		   (rewrite->new_end == rewrite->old_end &&
			rewrite->old_end > rewrite->start &&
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

/* Write the run over what the journal has, or over what the ring has. */
static void
splice_pages(Rewrite *rewrite, bool in_journal)
{
	Stream *stream = rewrite->stream;

	tuplestore_rescan(rewrite->pages);
	for (uint64 number = PosPage(rewrite->start);
		 number < PosEndPage(rewrite->new_end); number++)
	{
		const char *page = next_page(rewrite);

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

/*
 * The journal has the run: give it to the ring, with the state that goes with
 * it.  Whoever reads meanwhile finds the count changed, and waits for that
 * state.
 */
static void
turn_to_run(Rewrite *rewrite)
{
	StreamShared *shared = rewrite->stream->shared;
	StreamState *state = shared_begin_change(shared);
	bool moved = rewrite->last.pos != rewrite->start ||
				 rewrite->new_end != rewrite->old_end;

	rewrite->next.cold.scrubbed_pos = state->cold.scrubbed_pos;
	rewrite->next.cold.rewrites = ++state->cold.rewrites;
	pg_write_barrier();
	splice_pages(rewrite, false);
	*state = rewrite->next;
	shared_end_change(shared);

	/* The cached ack horizon is a position, and may now be too low. */
	if (moved)
		shared_outdate_horizon(shared);
	if (moved && rewrite->new_end == state->hot.head.pos)
	{
		shared->span.known = false;
		shared->last_batch_pos = rewrite->last.pos;
	}
	stream_save(rewrite->stream);
}

/*
 * Neither a crash nor a standby's reader may find half of a run changed, and
 * only one page is changed by a WAL record.  So the stream goes by copies of
 * the pages, in free blocks, until all of the originals have been.
 */
static void
store_run(Rewrite *rewrite)
{
	Stream *stream = rewrite->stream;
	StreamShared *shared = stream->shared;
	LivePages run = {(int64) PosPage(rewrite->start),
					 (int64) PosEndPage(rewrite->old_end)};
	uint64 scrubbed_pos = shared->state.cold.scrubbed_pos;
	bool had_scraps = shared->journal.may_have_scraps;
	int64 copy;

	AssertAppendLocked(shared);
	/* A write to a temporary file can fail, so it precedes any change. */
	keep_page(rewrite);
	tuplestore_rescan(rewrite->pages);
	add_pages(rewrite);
	if (!stream->settings.durable)
	{
		turn_to_run(rewrite);
		return;
	}
	shared->journal.may_have_scraps = true;
	copy =
		file_turn_to_copies(stream, run, (int64) PosEndPage(rewrite->new_end));
	splice_pages(rewrite, true);
	turn_to_run(rewrite);
	for (int64 page = run.first; page < run.end; page++, copy++)
	{
		journal_blank_page(&shared->journal, stream->rel, (BlockNumber) copy,
						   BLANK_PAGE_NUMBER);
		rewrite->blocks =
			lappend_oid(lappend_oid(rewrite->blocks, (Oid) copy),
						(Oid) layout_block(&shared->state.cold.layout, page));
	}

	/* No copy is left for a scrub to search for. */
	shared->journal.may_have_scraps = had_scraps;
	shared_begin_change(shared)->cold.scrubbed_pos = scrubbed_pos;
	shared_end_change(shared);
}

static void
begin_run(Rewrite *rewrite, uint64 pos)
{
	rewrite->start = rewrite->old_end = rewrite->new_end = pos;
	rewrite->entered_span = -1;
	rewrite->next = *rewrite->state;
}

/* Lay out more of a run, but no batch from limit on.  False if it is stale. */
static bool
lay_out(Rewrite *rewrite, uint64 limit)
{
	MemoryContext scratch = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring rewrite", ALLOCSET_DEFAULT_SIZES);
	bool current = true;

	while (current && rewrite->old_end < limit && !run_is_whole(rewrite))
	{
		CHECK_FOR_INTERRUPTS();
		current = take_batch(rewrite, scratch);
		MemoryContextReset(scratch);
	}
	MemoryContextDelete(scratch);
	return current;
}

/*
 * The append lock has been taken: go on from the shared state instead of the
 * copy.  False if what has been laid out no longer holds.
 */
static bool
catch_up(Rewrite *rewrite)
{
	const StreamState *state = &rewrite->stream->shared->state;
	const StateCold *old = &rewrite->state->cold;
	StreamState next = *state;

	if (state->cold.rewrites != old->rewrites ||
		state->hot.tail.pos > rewrite->start ||
		state->cold.clock_steps != old->clock_steps ||
		memcmp(state->cold.clock, old->clock, sizeof(old->clock)) != 0)
		return false;
	memcpy(next.cold.clock, rewrite->next.cold.clock, sizeof(old->clock));
	rewrite->next = next;
	rewrite->state = state;
	move_positions(rewrite);
	return true;
}

/*
 * Apply an erasure to the batch at pos, and to any that it pushes along.  False
 * if the copy of the state has gone stale, and nothing was done.
 */
static bool
rewrite_erasing(Rewrite *rewrite, uint64 pos)
{
	Stream *stream = rewrite->stream;
	bool current;

	begin_run(rewrite, pos);
	current = lay_out(rewrite, rewrite->state->hot.settled_pos);
	if (current && (rewrite->pages != NULL || !run_is_whole(rewrite)))
	{
		FAULT_POINT("erase_laid_out");
		stream_lock(stream);
		current = catch_up(rewrite) && lay_out(rewrite, PG_UINT64_MAX);
		if (current && rewrite->pages != NULL)
			store_run(rewrite);
		stream_unlock(stream);
	}
	end_pages(rewrite);
	return current;
}

/*
 * Make void the events that a failed restore joined to a batch.  The caller has
 * the append lock, and has settled the batches.
 */
static void
rewrite_without_joined(Stream *stream, TupleDesc page_desc)
{
	const StreamState *state = &stream->shared->state;
	Rewrite rewrite = {stream, &(Erasure){0}, state, page_desc,
					   .void_seq = state->cold.joined_seq};
	Found found;

	if (StateIsEmpty(state) || rewrite.void_seq <= state->hot.tail.seq)
		return;
	store_seek(stream, state, SEEK_SEQ, rewrite.void_seq, &found);
	begin_run(&rewrite, found.mark.pos);
	lay_out(&rewrite, PG_UINT64_MAX);
	if (rewrite.pages != NULL)
		store_run(&rewrite);
	end_pages(&rewrite);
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
	TupleDesc page_desc;

	if (state->cold.joined_xid == 0)
		return;
	page_desc = prepare_for_pages();
	stream_lock(stream);
	if (state->cold.joined_xid != 0)
		fate = settle_xid_fate(stream, (TransactionId) state->cold.joined_xid);
	if (fate == FATE_ABORTED)
	{
		upkeep_settle(stream, NULL);
		rewrite_without_joined(stream, page_desc);
	}
	if (fate != FATE_RUNNING)
	{
		shared_begin_change(stream->shared)->cold.joined_xid = 0;
		shared_end_change(stream->shared);
	}
	stream_unlock(stream);
}

/* An erasure on its way through a stream. */
typedef struct Pass
{
	Stream *stream;
	Erasure erasure;
	TupleDesc page_desc;
	MemoryContext scratch;
	Bitmapset *blocks;	 /* those written so far */
	XLogRecPtr flushing; /* the WAL writer has been asked to go this far */
} Pass;

/*
 * Have the WAL writer flush as the pass goes on, and stay little ahead of it.
 * Every commit waits for whoever finds the next file of WAL missing and makes
 * it, so that is done beforehand, as a checkpoint does.
 */
static void
keep_pace(Pass *pass)
{
	XLogSegNo segment;

	if (XactLastRecEnd < pass->flushing + FLUSH_STEP_BYTES)
		return;
	XLogFlush(pass->flushing);
	pass->flushing = XactLastRecEnd;
	XLogSetAsyncXactLSN(pass->flushing);
	XLByteToSeg(pass->flushing, segment, wal_segment_size);
	close(XLogFileInit(segment + 1, GetWALInsertionTimeLine()));
}

/*
 * Erase in the batch that has an event, or in the tail's if that is later.
 * Returns the number up to which that has dealt with all events.
 */
static int64
erase_at(Pass *pass, int64 seq)
{
	StreamState state;
	Rewrite rewrite;
	ListCell *cell;
	bool done = false;

	while (!done)
	{
		MemoryContext old;
		Found found;

		CHECK_FOR_INTERRUPTS();
		MemoryContextReset(pass->scratch);
		store_copy_state(pass->stream, &state);
		if (!store_seek(pass->stream, &state, SEEK_SEQ, seq, &found))
			continue;
		pass->erasure.before_seq = state.hot.tail.seq;
		if (found.mark.pos == state.hot.head.pos)
			return PG_INT64_MAX;
		rewrite =
			(Rewrite){pass->stream, &pass->erasure, &state, pass->page_desc};
		old = MemoryContextSwitchTo(pass->scratch);
		done = rewrite_erasing(&rewrite, found.mark.pos);
		MemoryContextSwitchTo(old);
	}
	foreach(cell, rewrite.blocks)
		pass->blocks = bms_add_member(pass->blocks, (int) lfirst_oid(cell));
	keep_pace(pass);
	return BatchEndSeq(&rewrite.last.header);
}

/*
 * Erase those of the events that are still stored, and any trimmed events in
 * the tail's batch.  This does not roll back.
 */
void
batch_rewrite_erase(Stream *stream, const Erasure *erasure)
{
	Pass pass = {stream, *erasure, prepare_for_pages(),
				 AllocSetContextCreate(CurrentMemoryContext,
									   "stream_ring erase",
									   ALLOCSET_DEFAULT_SIZES),
				 .flushing = GetFlushRecPtr(NULL)};
	int64 done_before = erase_at(&pass, 0);
	int64 scrubbed_seq = pass.erasure.before_seq;

	for (int64 i = 0; i < erasure->count; i++)
		if (erasure->seqs[i] >= done_before)
			done_before = erase_at(&pass, erasure->seqs[i]);
	stream_lock(stream);
	stream->shared->trim_scrubbed_seq = scrubbed_seq;
	stream_unlock(stream);

	/* The WAL goes first, or a block would be locked while that is flushed. */
	if (pass.blocks != NULL)
		XLogFlush(XactLastRecEnd);
	for (int block = -1; (block = bms_next_member(pass.blocks, block)) >= 0;)
	{
		CHECK_FOR_INTERRUPTS();
		journal_flush_block(stream->rel, (BlockNumber) block);
	}
	bms_free(pass.blocks);
	MemoryContextDelete(pass.scratch);
}
