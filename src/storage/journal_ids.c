/*
 * journal_ids.c
 *	  A stream's dedupe ids in its relation.
 *
 * The ids are numbered, and lie in a circle on one run of blocks.  An entry is
 * the id, its transaction, and the low half of its number.
 */
#include "postgres.h"

#include "storage/bufmgr.h"
#include "storage/journal_ids.h"
#include "utils/rel.h"

#define XID_OFFSET DEDUPE_ID_BYTES
#define NUMBER_OFFSET (DEDUPE_ID_BYTES + 4)

/* Where entry number lies, and how many of count entries follow it there. */
static int64
locate(const Layout *layout, int64 number, int64 count, BlockNumber *block,
	   int *offset)
{
	int64 capacity = Max(1, layout_id_capacity(layout->dedupe_ids));
	int64 slot = number % capacity;

	*block = (BlockNumber) (layout->id_block + slot / IDS_PER_PAGE);
	*offset = PAGE_HEADER_BYTES + (int) (slot % IDS_PER_PAGE) * ID_ENTRY_BYTES;
	return Min(count, Min(IDS_PER_PAGE - slot % IDS_PER_PAGE, capacity - slot));
}

/* Write entries that lie on one page. */
static void
write_page(Journal *journal, Relation rel, BlockNumber block, int offset,
		   const IdEntry *entries, int count)
{
	int end = offset + count * ID_ENTRY_BYTES;
	Record record;
	RecordPage *page;

	record_start(&record, rel);
	page = block < journal->blocks
			   ? record_lock_page(&record, block, false)
			   : journal_lock_fresh_page(journal, &record, block);
	page->fresh |= PageIsNew((Page) page->data);
	record_begin_changes();
	if (page->fresh)
		page_init(page->data, ID_PAGE_NUMBER, NULL);
	for (int i = 0; i < count; i++)
	{
		char *out = page->data + offset + i * ID_ENTRY_BYTES;

		FIELD_PUT(out, 0, entries[i].id.bytes);
		FIELD_PUT(out, XID_OFFSET, entries[i].xid);
		FIELD_PUT(out, NUMBER_OFFSET, entries[i].number);
	}
	page_set_end(page->data, Max(end, ((PageHeader) page->data)->pd_lower));
	record_changed(page, offsetof(PageHeaderData, pd_lower),
				   sizeof(LocationIndex));
	record_changed(page, offset, end - offset);
	record_finish(&record);
}

/* Write count entries, numbered from first on. */
void
journal_write_ids(Journal *journal, Relation rel, const Layout *layout,
				  int64 first, const IdEntry *entries, int64 count)
{
	for (int64 done = 0; done < count;)
	{
		BlockNumber block;
		int offset;
		int64 part =
			locate(layout, first + done, count - done, &block, &offset);

		write_page(journal, rel, block, offset, entries + done, (int) part);
		done += part;
	}
}

/* Empty the blocks of a new circle, which may have held other pages. */
void
journal_blank_ids(Journal *journal, Relation rel, const Layout *layout)
{
	int64 end = Min(layout->id_block + layout_id_blocks(layout->dedupe_ids),
					journal->blocks);

	for (int64 block = layout->id_block; block < end; block++)
		journal_blank_page(journal, rel, (BlockNumber) block, ID_PAGE_NUMBER);
}

static void
read_page(Relation rel, BlockNumber block, int offset, IdEntry *entries,
		  int count)
{
	Buffer buffer = journal_read_block(rel, block);
	const char *page = (const char *) BufferGetPage(buffer);

	if (!PageIsNew((Page) page) && !page_has_number(page, ID_PAGE_NUMBER))
		journal_report_corruption(rel, block, page, ID_PAGE_NUMBER);
	for (int i = 0; i < count; i++)
	{
		const char *in = page + offset + i * ID_ENTRY_BYTES;

		FIELD_GET(in, 0, entries[i].id.bytes);
		FIELD_GET(in, XID_OFFSET, entries[i].xid);
		FIELD_GET(in, NUMBER_OFFSET, entries[i].number);
	}
	UnlockReleaseBuffer(buffer);
}

/*
 * An entry comes back with no id if a later lap overwrote it, or if its
 * transaction failed before writing it.
 */
void
journal_read_ids(Relation rel, const Layout *layout, int64 first,
				 IdEntry *entries, int64 count)
{
	BlockNumber blocks = RelationGetNumberOfBlocks(rel);

	memset(entries, 0, count * sizeof(IdEntry));
	for (int64 done = 0; done < count;)
	{
		BlockNumber block;
		int offset;
		int64 part =
			locate(layout, first + done, count - done, &block, &offset);

		if (block < blocks)
			read_page(rel, block, offset, entries + done, (int) part);
		done += part;
	}
	for (int64 i = 0; i < count; i++)
		if (entries[i].number != (uint32) (first + i))
			entries[i] = (IdEntry){.number = (uint32) (first + i)};
}
