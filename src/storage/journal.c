/*
 * journal.c
 *	  One stream's pages in its relation.
 *
 * Block 0 is the meta page, which holds the StreamState.  The pages of the
 *dedupe window follow, and then the data pages, used in a circle.
 *
 * The meta page is the truth.  Its head passes a batch in the batch's last
 * WAL record, so a crash leaves no torn batch to find, and its tail passes a
 * page before that page is reused.  Opening a stream reads this one page.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/journal.h"
#include "storage/record.h"
#include "utils/rel.h"

#define META_BLOCK 0

/* Numbers that no data page has. */
#define META_PAGE_NUMBER PG_UINT64_MAX
#define ID_PAGE_NUMBER (PG_UINT64_MAX - 1)

/* With these to spare, most appends move tail and head in one record. */
#define SPARE_PAGES 16

#define IDS_PER_PAGE ((int64) (PAGE_DATA_BYTES / sizeof(IdEntry)))

typedef struct MetaPage
{
	StreamPageHeader header;
	uint32 cold_crc;
	uint32 hot_crc;
	StreamState state;
} MetaPage;

StaticAssertDecl(sizeof(MetaPage) <= BLCKSZ,
				 "the window must fit the meta page");

/* The entries beyond dedupe_ids are for transactions that may yet fail. */
int64
journal_id_capacity(int64 dedupe_ids)
{
	return dedupe_ids == 0 ? 0 : dedupe_ids + dedupe_ids / 4 + 1024;
}

static uint64
data_pages_for(int64 max_bytes)
{
	return max_bytes == 0 ? 0 : max_bytes / BLCKSZ + 2 + SPARE_PAGES;
}

/* Size a new file.  max_bytes is 0 for one that holds only the meta page. */
void
journal_plan(StateCold *cold, int64 max_bytes, int64 dedupe_ids)
{
	cold->data_pages = data_pages_for(max_bytes);
	cold->dedupe_ids = dedupe_ids;
}

bool
journal_is_planned_for(const StateCold *cold, int64 max_bytes, int64 dedupe_ids)
{
	return cold->data_pages == data_pages_for(max_bytes) &&
		   cold->dedupe_ids == dedupe_ids;
}

static BlockNumber
first_data_block(const StateCold *cold)
{
	int64 ids =
		cold->data_pages == 0 ? 0 : journal_id_capacity(cold->dedupe_ids);

	return (BlockNumber) (META_BLOCK + 1 +
						  (ids + IDS_PER_PAGE - 1) / IDS_PER_PAGE);
}

static BlockNumber
data_block(const StateCold *cold, uint64 number)
{
	return first_data_block(cold) +
		   (BlockNumber) ((number - cold->base_page) % cold->data_pages);
}

int64
journal_limit_bytes(const StateCold *cold)
{
	return (int64) (first_data_block(cold) + cold->data_pages) * BLCKSZ;
}

static void
report_corrupt_block(Relation rel, BlockNumber block, const char *page,
					 uint64 number)
{
	int version = ((const StreamPageHeader *) page)->version;

	ereport(
		ERROR,
		(errcode(ERRCODE_DATA_CORRUPTED),
		 errmsg("block %u of stream \"%s\" is corrupt", block,
				RelationGetRelationName(rel)),
		 version > FORMAT_VERSION
			 ? errdetail(
				   "It claims format version %d, and this library reads version %d.",
				   version, FORMAT_VERSION)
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
	const StreamPageHeader *header = (const StreamPageHeader *) page;

	if (!page_header_valid(header) || header->number != number)
		report_corrupt_block(rel, block, page, number);
}

static Buffer
read_block(Relation rel, BlockNumber block)
{
	Buffer buffer = ReadBuffer(rel, block);

	LockBuffer(buffer, BUFFER_LOCK_SHARE);
	return buffer;
}

/* Read the meta page.  False if the stream has none yet. */
bool
journal_load(Relation rel, StreamState *state)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rel);
	Buffer buffer;
	const MetaPage *meta;
	bool found;

	if (blocks == 0)
		return false;
	buffer = read_block(rel, META_BLOCK);
	meta = (const MetaPage *) BufferGetPage(buffer);

	/* A crash may come between adding the first block and logging it. */
	found = blocks > 1 || !PageIsNew((Page) meta);
	if (found)
	{
		check_page(rel, META_BLOCK, (const char *) meta, META_PAGE_NUMBER);
		*state = meta->state;
		if (meta->hot_crc != crc_of(&state->hot, sizeof(StateHot)) ||
			meta->cold_crc != crc_of(&state->cold, sizeof(StateCold)) ||
			!state_valid(state))
			report_corrupt_block(rel, META_BLOCK, (const char *) meta,
								 META_PAGE_NUMBER);
	}
	UnlockReleaseBuffer(buffer);
	return found;
}

/* Lock a page to write from nothing, adding it to the file if need be. */
static RecordPage *
lock_fresh_page(Journal *journal, Record *record, BlockNumber block)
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

/* Copy the words that differ, and say which bytes of the page they span. */
static bool
meta_update(RecordPage *page, size_t offset, const void *value, size_t bytes,
			size_t *from, size_t *to)
{
	const int64 *wanted = value;
	int64 *stored = (int64 *) (page->data + offset);
	size_t first = 0;
	size_t end = bytes / sizeof(int64);

	if (memcmp(stored, wanted, bytes) == 0)
		return false;
	while (stored[first] == wanted[first])
		first++;
	while (stored[end - 1] == wanted[end - 1])
		end--;
	memcpy(stored + first, wanted + first, (end - first) * sizeof(int64));
	*from = offset + first * sizeof(int64);
	*to = offset + end * sizeof(int64);
	return true;
}

static void
meta_write(Journal *journal, RecordPage *page, const StateHot *hot,
		   const StateCold *cold)
{
	MetaPage *meta = (MetaPage *) page->data;
	size_t crcs = offsetof(MetaPage, cold_crc);
	size_t through = crcs;
	size_t from;
	size_t to;

	if (page->fresh)
	{
		memset(meta, 0, sizeof(*meta));
		page_init(page->data, META_PAGE_NUMBER, NULL);
		page_set_end(page->data, sizeof(*meta));
	}
	if (meta_update(page, offsetof(MetaPage, state.cold), cold, sizeof(*cold),
					&from, &to))
	{
		meta->cold_crc = crc_of(cold, sizeof(*cold));
		record_changed(page, from, to - from);
		through = offsetof(MetaPage, state);
	}
	if (meta_update(page, offsetof(MetaPage, state.hot), hot, sizeof(*hot),
					&from, &through))
		meta->hot_crc = crc_of(hot, sizeof(*hot));
	if (through > crcs)
		record_changed(page, crcs, through - crcs);
	journal->saved_tail_pos = hot->tail.pos;
}

/* Start writing to a file, and write its meta page afresh. */
XLogRecPtr
journal_open(Journal *journal, Relation rel, const StreamState *state)
{
	Record record;
	RecordPage *page;

	journal->blocks = RelationGetNumberOfBlocks(rel);
	record_start(&record, rel);
	page = lock_fresh_page(journal, &record, META_BLOCK);
	record_begin_changes();
	meta_write(journal, page, &state->hot, &state->cold);
	return record_finish(&record);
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
	return record_finish(&record);
}

/* Write a batch at the window's head, and leave the meta page showing next. */
void
journal_append(Journal *journal, Relation rel, const StreamState *state,
			   const StateHot *next, const Batch *batch)
{
	const StateCold *cold = &state->cold;
	uint64 number = PosPage(batch->pos);
	uint64 end_page = PosPage(BatchEndPos(batch) - 1) + 1;
	RecordPage *meta = NULL;

	if (end_page - PosPage(journal->saved_tail_pos) > cold->data_pages)
		journal_save(journal, rel, state);

	while (meta == NULL)
	{
		int pages = (int) Min(end_page - number, RECORD_MAX_PAGES);
		Record record;

		record_start(&record, rel);
		for (int i = 0; i < pages; i++)
		{
			BlockNumber block = data_block(cold, number + i);

			if (batch->pos <= PageStartPos(number + i))
				lock_fresh_page(journal, &record, block);
			else
				check_page(rel, block,
						   record_lock_page(&record, block, false)->data,
						   number + i);
		}
		if (pages < RECORD_MAX_PAGES)
			meta = record_lock_page(&record, META_BLOCK, false);

		record_begin_changes();
		for (int i = 0; i < pages; i++)
		{
			RecordPage *page = &record.page[i];
			int end = page_write_batch(page->data, number++, batch);

			if (!page->fresh)
			{
				record_changed(page, offsetof(PageHeaderData, pd_lower),
							   sizeof(LocationIndex));
				record_changed(page, PosOffset(batch->pos),
							   end - PosOffset(batch->pos));
			}
		}
		if (meta != NULL)
			meta_write(journal, meta, next, cold);
		record_finish(&record);
	}
}

void
journal_set_void(Relation rel, const StateCold *cold, uint64 batch_pos)
{
	BlockNumber block = data_block(cold, PosPage(batch_pos));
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

/* Copy part of a data page.  False if its block now holds another page. */
bool
journal_read(Relation rel, const StateCold *cold, uint64 number, int offset,
			 size_t bytes, char *out)
{
	Buffer buffer = read_block(rel, data_block(cold, number));
	const char *page = (const char *) BufferGetPage(buffer);
	const StreamPageHeader *header = (const StreamPageHeader *) page;
	bool found = page_header_valid(header) && header->number == number;

	if (found)
		memcpy(out, page + offset, bytes);
	UnlockReleaseBuffer(buffer);
	return found;
}

/* Copy the pages that a window holds into a file planned for it. */
void
journal_copy_pages(Journal *journal, Relation to, const StreamState *state,
				   Relation from, const StateCold *from_cold)
{
	for (uint64 number = PosPage(state->hot.tail.pos);
		 !StateIsEmpty(state) && PageStartPos(number) < state->hot.head.pos;
		 number++)
	{
		Buffer buffer;
		PGAlignedBlock copy;
		Record record;
		RecordPage *page;

		CHECK_FOR_INTERRUPTS();
		buffer = read_block(from, data_block(from_cold, number));
		memcpy(copy.data, BufferGetPage(buffer), BLCKSZ);
		UnlockReleaseBuffer(buffer);
		check_page(from, data_block(from_cold, number), copy.data, number);

		record_start(&record, to);
		page =
			lock_fresh_page(journal, &record, data_block(&state->cold, number));
		record_begin_changes();
		memcpy(page->data, copy.data, BLCKSZ);
		record_finish(&record);
	}
}

/* Where entry number lies, and how many of count entries follow it there. */
static int64
locate_ids(const StateCold *cold, int64 number, int64 count, BlockNumber *block,
		   int *offset)
{
	int64 capacity = Max(1, journal_id_capacity(cold->dedupe_ids));
	int64 slot = number % capacity;

	*block = (BlockNumber) (META_BLOCK + 1 + slot / IDS_PER_PAGE);
	*offset = PAGE_HEADER_BYTES + (int) (slot % IDS_PER_PAGE * sizeof(IdEntry));
	return Min(count, Min(IDS_PER_PAGE - slot % IDS_PER_PAGE, capacity - slot));
}

void
journal_write_ids(Journal *journal, Relation rel, const StateCold *cold,
				  int64 first, const IdEntry *entries, int64 count)
{
	for (int64 done = 0; done < count;)
	{
		BlockNumber block;
		int offset;
		int64 part =
			locate_ids(cold, first + done, count - done, &block, &offset);
		int end = offset + (int) (part * sizeof(IdEntry));
		Record record;
		RecordPage *page;

		record_start(&record, rel);
		page = block < journal->blocks
				   ? record_lock_page(&record, block, false)
				   : lock_fresh_page(journal, &record, block);
		page->fresh |= PageIsNew((Page) page->data);
		record_begin_changes();
		if (page->fresh)
			page_init(page->data, ID_PAGE_NUMBER, NULL);
		memcpy(page->data + offset, entries + done, end - offset);
		page_set_end(page->data, Max(end, ((PageHeader) page->data)->pd_lower));
		record_changed(page, offsetof(PageHeaderData, pd_lower),
					   sizeof(LocationIndex));
		record_changed(page, offset, end - offset);
		record_finish(&record);
		done += part;
	}
}

/*
 * An entry comes back with no id if a later lap overwrote it, or if its
 * transaction failed before writing it.
 */
void
journal_read_ids(Relation rel, const StateCold *cold, int64 first,
				 IdEntry *entries, int64 count)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rel);

	memset(entries, 0, count * sizeof(IdEntry));
	for (int64 done = 0; done < count;)
	{
		BlockNumber block;
		int offset;
		int64 part =
			locate_ids(cold, first + done, count - done, &block, &offset);

		if (block < blocks)
		{
			Buffer buffer = read_block(rel, block);
			const char *page = (const char *) BufferGetPage(buffer);

			if (!PageIsNew((Page) page))
				check_page(rel, block, page, ID_PAGE_NUMBER);
			memcpy(entries + done, page + offset, part * sizeof(IdEntry));
			UnlockReleaseBuffer(buffer);
		}
		done += part;
	}
	for (int64 i = 0; i < count; i++)
		if (entries[i].number != (uint32) (first + i))
			memset(&entries[i], 0, sizeof(IdEntry));
}
