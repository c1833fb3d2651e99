/*
 * journal.c
 *	  One stream's pages in its relation.
 *
 * format/layout.h says which block holds what.
 *
 * The meta page is the truth.  Its head passes a batch in the batch's last
 * WAL record, so a crash leaves no torn batch to find, and its tail passes a
 * page before that page is reused.
 *
 * For a lone event, that change would be a third of the WAL.  So a small batch
 * leaves the meta page open-ended, and those that follow it on its page are
 * logged alone.  Opening a stream reads the meta page, and at most that one.
 */
#include "postgres.h"

#include "catalog/storage.h"
#include "format/meta.h"
#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/journal.h"
#include "utils/rel.h"

/* number is that of the page which the block should hold. */
void
journal_report_corruption(Relation rel, BlockNumber block, const char *page,
						  uint64 number)
{
	StreamPageHeader header;

	page_header_decode(page, &header);
	ereport(
		ERROR,
		(errcode(ERRCODE_DATA_CORRUPTED),
		 errmsg("block %u of stream \"%s\" is corrupt", block,
				RelationGetRelationName(rel)),
		 header.version > FORMAT_VERSION
			 ? errdetail(
				   "It claims format version %d, and this library reads version %d.",
				   header.version, FORMAT_VERSION)
			 : 0,
		 number == META_PAGE_NUMBER
			 ? errhint(
				   "Restore it from a backup, or drop the stream and create it again.")
		 : number == ID_PAGE_NUMBER
			 ? errhint(
				   "Restore it from a backup, or discard the stream's dedupe ids by setting dedupe_ids to 0.")
			 : errhint(
				   "Restore it from a backup, or discard the stream's events with TRUNCATE.")));
}

static void
check_page(Relation rel, BlockNumber block, const char *page, uint64 number)
{
	if (!page_has_number(page, number))
		journal_report_corruption(rel, block, page, number);
}

static BlockNumber
data_block(const Layout *layout, uint64 number)
{
	return (BlockNumber) layout_block(layout, (int64) number);
}

/* Returns it pinned, and locked for reading. */
Buffer
journal_read_block(Relation rel, BlockNumber block)
{
	Buffer buffer = ReadBuffer(rel, block);

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	return buffer;
}

/* Read the meta page, and its LSN.  False if the stream has none yet. */
static bool
read_meta(Relation rel, BlockNumber blocks, StreamState *state, XLogRecPtr *lsn)
{
	Buffer buffer = journal_read_block(rel, META_BLOCK);
	char *page = (char *) BufferGetPage(buffer);

	/* A crash may come between adding the first block and logging it. */
	bool found = blocks > 1 || !PageIsNew((Page) page);

	if (found && !meta_decode(page, state))
		journal_report_corruption(rel, META_BLOCK, page, META_PAGE_NUMBER);
	*lsn = BufferGetLSNAtomic(buffer);
	UnlockReleaseBuffer(buffer);
	return found;
}

XLogRecPtr
journal_meta_lsn(Relation rel)
{
	Buffer buffer = journal_read_block(rel, META_BLOCK);
	XLogRecPtr lsn = BufferGetLSNAtomic(buffer);

	UnlockReleaseBuffer(buffer);
	return lsn;
}

/* Damage gives zeroes, since TRUNCATE must still be able to open the stream. */
static void
copy_head_page(Relation rel, const StreamState *state, char *out)
{
	BlockNumber block =
		data_block(&state->cold.layout, PosPage(state->hot.head.pos));
	Buffer buffer;

	memset(out, 0, BLCKSZ);
	if (block >= RelationGetNumberOfBlocks(rel))
		return;
	buffer =
		ReadBufferExtended(rel, MAIN_FORKNUM, block, RBM_ZERO_ON_ERROR, NULL);
	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	memcpy(out, BufferGetPage(buffer), BLCKSZ);
	UnlockReleaseBuffer(buffer);
}

/* Read the state that the file has.  False if the stream has none yet. */
bool
journal_load(Relation rel, StreamState *state)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rel);
	PGAlignedBlock page;
	XLogRecPtr lsn;

	if (blocks == 0 || !read_meta(rel, blocks, state, &lsn))
		return false;
	if (state->hot.open_ended && !StateIsEmpty(state))
	{
		copy_head_page(rel, state, page.data);

		/*
		 * If replay has changed the meta page meanwhile, the copy may go with
		 * either version.  The new one has all that there was at the call.
		 */
		if (journal_meta_lsn(rel) == lsn)
			state_roll_forward(&state->hot, page.data);
		else
			read_meta(rel, blocks, state, &lsn);
	}
	state->hot.open_ended = false;
	return true;
}

/* The count of rewrites in a meta page that has been loaded before. */
int64
journal_rewrites(Relation rel)
{
	Buffer buffer = journal_read_block(rel, META_BLOCK);
	int64 rewrites = meta_rewrites((const char *) BufferGetPage(buffer));

	UnlockReleaseBuffer(buffer);
	return rewrites;
}

/* Lock a page to write from nothing, adding it to the file if need be. */
RecordPage *
journal_lock_fresh_page(Journal *journal, Record *record, BlockNumber block)
{
	while (journal->blocks < block)
	{
		ReleaseBuffer(ReadBuffer(record->rel, P_NEW));
		journal->blocks++;
	}
	if (block == journal->blocks)
	{
		RecordPage *page = record_lock_page(record, P_NEW, true);

		journal->blocks = BufferGetBlockNumber(page->buffer) + 1;
		if (BufferGetBlockNumber(page->buffer) != block)
			elog(ERROR, "stream \"%s\" grew to block %u instead of %u",
				 RelationGetRelationName(record->rel),
				 BufferGetBlockNumber(page->buffer), block);
		return page;
	}
	return record_lock_page(record, block, true);
}

/* Copy the words of a stretch that differ, and have them logged. */
static void
meta_update(RecordPage *page, const char *wanted, size_t from, size_t to)
{
	if (memcmp(page->data + from, wanted + from, to - from) == 0)
		return;
	while (memcmp(page->data + from, wanted + from, sizeof(int64)) == 0)
		from += sizeof(int64);
	while (memcmp(page->data + to - sizeof(int64), wanted + to - sizeof(int64),
				  sizeof(int64)) == 0)
		to -= sizeof(int64);
	memcpy(page->data + from, wanted + from, to - from);
	record_changed(page, from, to - from);
}

/* Bytes past a page's end are zero, here and after replay. */
static void
meta_write(Journal *journal, RecordPage *page, const StateHot *hot,
		   const StateCold *cold)
{
	PGAlignedBlock wanted;
	int end = meta_encode(hot, cold, wanted.data);

	if (page->fresh)
	{
		memset(page->data, 0, BLCKSZ);
		page_init(page->data, META_PAGE_NUMBER, NULL);
	}
	meta_update(page, wanted.data, PAGE_HEADER_BYTES, META_HOT_END);
	meta_update(page, wanted.data, META_HOT_END, end);
	if (end != ((PageHeader) page->data)->pd_lower)
	{
		page_set_end(page->data, end);
		record_changed(page, offsetof(PageHeaderData, pd_lower),
					   sizeof(LocationIndex));
	}
	journal->may_skip_meta = hot->open_ended;
	journal->saved_tail_pos =
		hot->tail.pos == hot->head.pos ? state_next_pos(hot) : hot->tail.pos;
}

/* Finish a record that has the meta page. */
static XLogRecPtr
finish_with_meta(Journal *journal, Record *record)
{
	XLogRecPtr lsn = record_finish(record);

	if (!XLogRecPtrIsInvalid(lsn))
		journal->meta_lsn = lsn;
	return lsn;
}

/* Start writing to a file, and write its meta page afresh. */
XLogRecPtr
journal_open(Journal *journal, Relation rel, const StreamState *state)
{
	Record record;
	RecordPage *page;

	journal->blocks = RelationGetNumberOfBlocks(rel);
	journal->may_have_scraps = journal->blocks > META_BLOCK + 1;
	record_start(&record, rel);
	page = journal_lock_fresh_page(journal, &record, META_BLOCK);
	record_begin_changes();
	meta_write(journal, page, &state->hot, &state->cold);
	return finish_with_meta(journal, &record);
}

/* Bring the meta page up to date.  Logs nothing if it is. */
XLogRecPtr
journal_save(Journal *journal, Relation rel, const StreamState *state)
{
	Record record;
	RecordPage *page;

	record_start(&record, rel);
	page = record_lock_page(&record, META_BLOCK, false);
	record_begin_changes();
	meta_write(journal, page, &state->hot, &state->cold);
	return finish_with_meta(journal, &record);
}

/*
 * Choose blocks, below limit, for the pages that a batch adds to the stream.
 * layout gets the result, and is what the batch must be appended with.
 *
 * A crash brings back the tail that the meta page shows.  So if only evicted
 * pages are in the way, the meta page is brought up to date first.
 */
void
journal_place(Journal *journal, Relation rel, const StreamState *state,
			  const Batch *batch, int64 limit, Layout *layout)
{
	*layout = state->cold.layout;
	for (uint64 number = PosEndPage(state->hot.head.pos);
		 number < PosEndPage(BatchEndPos(batch)); number++)
	{
		LivePages live = {(int64) PosPage(journal->saved_tail_pos),
						  (int64) number};

		if (layout_add_page(layout, live, limit, false))
			continue;
		journal_save(journal, rel, state);
		live.first = (int64) PosPage(journal->saved_tail_pos);
		if (!layout_add_page(layout, live, limit, true))
			elog(ERROR, "stream \"%s\" has no free extent",
				 RelationGetRelationName(rel));
	}
}

/* Would loading the stream arrive at next, from the batch alone? */
static bool
needs_no_meta(const Journal *journal, const StateHot *next, const Batch *batch)
{
	const StateHot *last = &journal->appended;

	return journal->may_skip_meta && next->open_ended &&
		   batch->pos == last->head.pos &&
		   batch->header.first_seq == last->head.seq &&
		   PosPage(batch->pos) == PosPage(next->head.pos) &&
		   memcmp(&next->ids, &last->ids, sizeof(IdWindow)) == 0 &&
		   next->counters[COUNT_REJECTED] == last->counters[COUNT_REJECTED] &&
		   next->counters[COUNT_DUPLICATES] == last->counters[COUNT_DUPLICATES];
}

/* Write a batch, so that loading the stream gives next and cold. */
void
journal_append(Journal *journal, Relation rel, const StateHot *next,
			   const StateCold *cold, const BatchImage *image)
{
	const Batch *batch = &image->batch;
	uint64 number = PosPage(batch->pos);
	uint64 end_page = PosEndPage(BatchEndPos(batch));
	bool had_scraps = journal->may_have_scraps;
	StateHot hot = *next;
	bool is_done = false;

	/* A standby goes by the settled point while there are doubts. */
	hot.open_ended = batch->header.events <= SMALL_BATCH_EVENTS &&
					 PosPage(hot.head.pos) < end_page && cold->doubt_count == 0;
	journal->may_have_scraps = true;
	while (!is_done)
	{
		int pages = (int) Min(end_page - number, RECORD_MAX_PAGES);
		RecordPage *meta = NULL;
		Record record;

		record_start(&record, rel);
		for (int i = 0; i < pages; i++)
		{
			BlockNumber block = data_block(&cold->layout, number + i);

			if (batch->pos <= PageStartPos(number + i))
				journal_lock_fresh_page(journal, &record, block);
			else
				check_page(rel, block,
						   record_lock_page(&record, block, false)->data,
						   number + i);
		}
		is_done = pages < RECORD_MAX_PAGES;
		if (is_done && !needs_no_meta(journal, &hot, batch))
			meta = record_lock_page(&record, META_BLOCK, false);

		record_begin_changes();
		for (int i = 0; i < pages; i++)
		{
			RecordPage *page = &record.page[i];
			int end = page_write_batch(page->data, number++, image);

			if (!page->fresh)
			{
				record_changed(page, offsetof(PageHeaderData, pd_lower),
							   sizeof(LocationIndex));
				record_changed(page, PosOffset(batch->pos),
							   end - PosOffset(batch->pos));
			}
		}
		if (meta != NULL)
			meta_write(journal, meta, &hot, cold);
		record_finish(&record);
	}
	journal->appended = hot;
	journal->may_have_scraps = had_scraps;
}

void
journal_set_void(Relation rel, const Layout *layout, uint64 batch_pos)
{
	BlockNumber block = data_block(layout, PosPage(batch_pos));
	Record record;
	RecordPage *page;

	record_start(&record, rel);
	page = record_lock_page(&record, block, false);
	check_page(rel, block, page->data, PosPage(batch_pos));
	record_begin_changes();
	page->data[PosOffset(batch_pos)] = (char) BATCH_VOID;
	record_changed(page, PosOffset(batch_pos), 1);
	record_finish(&record);
}

/*
 * Copy part of a data page.  False if its block now holds another page, or the
 * part has been scrubbed.
 */
bool
journal_read(Relation rel, const Layout *layout, uint64 number, int offset,
			 size_t bytes, char *out)
{
	Buffer buffer = journal_read_block(rel, data_block(layout, number));
	const char *page = (const char *) BufferGetPage(buffer);
	StreamPageHeader header;
	bool found = page_header_decode(page, &header) && header.number == number &&
				 header.batch_pos <=
					 PageStartPos(number) + Max(0, offset - PAGE_HEADER_BYTES);

	if (found)
		memcpy(out, page + offset, bytes);
	UnlockReleaseBuffer(buffer);
	return found;
}

/* Copy a data page to a free block, of the same file or another. */
void
journal_copy_page(Journal *journal, Relation to, int64 to_block, Relation from,
				  const Layout *layout, uint64 number)
{
	Buffer buffer = journal_read_block(from, data_block(layout, number));
	PGAlignedBlock copy;
	Record record;
	RecordPage *page;

	memcpy(copy.data, BufferGetPage(buffer), BLCKSZ);
	UnlockReleaseBuffer(buffer);
	check_page(from, data_block(layout, number), copy.data, number);

	record_start(&record, to);
	page = journal_lock_fresh_page(journal, &record, (BlockNumber) to_block);
	record_begin_changes();
	memcpy(page->data, copy.data, BLCKSZ);
	record_finish(&record);
}

/* Replace a block by an empty page that has that number. */
void
journal_blank_page(Journal *journal, Relation rel, BlockNumber block,
				   uint64 number)
{
	Record record;
	RecordPage *page;

	record_start(&record, rel);
	page = journal_lock_fresh_page(journal, &record, block);
	record_begin_changes();
	page_init(page->data, number, NULL);
	record_finish(&record);
}

/* Does a block hold a page of events? */
bool
journal_holds_events(Relation rel, BlockNumber block)
{
	Buffer buffer = journal_read_block(rel, block);
	StreamPageHeader header;
	bool holds =
		!PageIsNew(BufferGetPage(buffer)) &&
		(!page_header_decode((const char *) BufferGetPage(buffer), &header) ||
		 header.number < BLANK_PAGE_NUMBER);

	UnlockReleaseBuffer(buffer);
	return holds;
}

/* Start a record that changes a data page in place, and logs all of it. */
static char *
begin_page_change(Record *record, Relation rel, BlockNumber block,
				  uint64 number)
{
	RecordPage *page;

	record_start(record, rel);
	page = record_lock_page(record, block, false);
	check_page(rel, block, page->data, number);
	record_begin_changes();
	page->fresh = true;
	return page->data;
}

/* Blank what precedes a batch on the page where it starts. */
void
journal_blank_before(Relation rel, BlockNumber block, const Batch *batch)
{
	Record record;

	page_scrub_before(
		begin_page_change(&record, rel, block, PosPage(batch->pos)), batch);
	record_finish(&record);
}

/* Blank a page from a position to its end. */
void
journal_blank_from(Relation rel, BlockNumber block, uint64 pos)
{
	Record record;
	char *page = begin_page_change(&record, rel, block, PosPage(pos));

	memset(page + PosOffset(pos), 0, BLCKSZ - PosOffset(pos));
	record_finish(&record);
}

/* Give a page the bytes that anew has between two positions. */
void
journal_splice_page(Relation rel, const Layout *layout, uint64 number,
					const char *anew, uint64 from, uint64 to)
{
	Record record;

	page_splice(
		begin_page_change(&record, rel, data_block(layout, number), number),
		number, anew, from, to);
	record_finish(&record);
}

/* Write a block to the file now, and not at the next checkpoint. */
void
journal_flush_block(Relation rel, BlockNumber block)
{
	Buffer buffer = journal_read_block(rel, block);

	FlushOneBuffer(buffer);
	UnlockReleaseBuffer(buffer);
}

/* Cut free blocks off the file.  The caller has the relation to itself. */
void
journal_truncate(Journal *journal, Relation rel, BlockNumber blocks)
{
	/* Some minor releases would cut the file before the WAL is flushed. */
	XLogFlush(XactLastRecEnd);
	RelationTruncate(rel, blocks);
	journal->blocks = blocks;
}
