/*
 * record.c
 *	  Changes to a few pages of a relation, logged as one Generic WAL record.
 *
 * The server replays these records itself, so recovery and standbys need no
 * library.  GenericXLogFinish would write the same records, but it copies
 * each page twice and compares it byte by byte to find the change.  Here the
 * caller says what changed.  The tests replay with wal_consistency_checking
 * on every supported version, to show that the two agree.
 *
 * Lock every page, call record_begin_changes, change them, then finish.
 * Nothing may raise an error between the last two.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/record.h"
#include "util/fault.h"

void
record_start(Record *record, Relation rel)
{
	record->rel = rel;
	record->pages = 0;
}

/* A fresh page is not read.  P_NEW adds one to the file. */
RecordPage *
record_lock_page(Record *record, BlockNumber block, bool fresh)
{
	RecordPage *page = &record->page[record->pages++];

	Assert(record->pages <= RECORD_MAX_PAGES && CritSectionCount == 0);
	FAULT_POINT("journal_page");
	page->buffer =
		ReadBufferExtended(record->rel, MAIN_FORKNUM, block,
						   fresh ? RBM_ZERO_AND_LOCK : RBM_NORMAL, NULL);
	if (!fresh)
		LockBuffer(page->buffer, BUFFER_LOCK_EXCLUSIVE);
	page->data = (char *) BufferGetPage(page->buffer);
	page->fresh = fresh;
	page->old_end = fresh ? BLCKSZ : ((PageHeader) page->data)->pd_lower;
	page->spans = 0;
	return page;
}

void
record_begin_changes(void)
{
	START_CRIT_SECTION();
}

void
record_changed(RecordPage *page, size_t offset, size_t bytes)
{
	Assert(page->spans < RECORD_MAX_SPANS && CritSectionCount > 0);
	page->span[page->spans++] =
		(RecordSpan){(OffsetNumber) offset, (OffsetNumber) bytes};
}

static void
record_register(RecordPage *page, uint8 id)
{
	XLogRegisterBuffer(id, page->buffer,
					   REGBUF_STANDARD |
						   (page->fresh ? REGBUF_FORCE_IMAGE : 0));
	for (int i = 0; !page->fresh && i < page->spans; i++)
	{
		XLogRegisterBufData(id, (char *) &page->span[i], sizeof(RecordSpan));
		XLogRegisterBufData(id, page->data + page->span[i].offset,
							page->span[i].bytes);
	}
}

/* Log the pages that changed, and unlock all.  Returns the record's end. */
XLogRecPtr
record_finish(Record *record)
{
	RecordPage *changed[RECORD_MAX_PAGES];
	int count = 0;
	XLogRecPtr lsn = InvalidXLogRecPtr;

	for (int i = 0; i < record->pages; i++)
	{
		RecordPage *page = &record->page[i];
		int end = ((PageHeader) page->data)->pd_lower;

		if (!page->fresh && page->spans == 0)
			continue;
		/* Replay zeroes a page past its end. */
		if (end < page->old_end)
			memset(page->data + end, 0, page->old_end - end);
		MarkBufferDirty(page->buffer);
		changed[count++] = page;
	}

	if (count > 0 && RelationNeedsWAL(record->rel))
	{
		XLogBeginInsert();
		for (int i = 0; i < count; i++)
			record_register(changed[i], i);
		lsn = XLogInsert(RM_GENERIC_ID, 0);
		for (int i = 0; i < count; i++)
			PageSetLSN(changed[i]->data, lsn);
	}
	END_CRIT_SECTION();

	for (int i = 0; i < record->pages; i++)
		UnlockReleaseBuffer(record->page[i].buffer);
	record->pages = 0;
	return lsn;
}
