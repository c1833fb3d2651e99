/*
 * page.c
 *	  Lays batches out on pages, and checks what comes back.
 *
 * The ring and the journal both write through page_write_batch, so they hold
 * the same bytes.  Nothing here allocates or raises an error.
 */
#include "c.h"

#include "format/page.h"
#include "storage/bufpage.h"

#define VERSION_OFFSET 24
#define CHECK_OFFSET 26
#define CHECKED_OFFSET 28

StaticAssertDecl(VERSION_OFFSET == SizeOfPageHeaderData,
				 "the standard page header comes first");

/* What a run of data takes with its share of page headers. */
int64
page_framed_bytes(uint64 data_bytes)
{
	return (int64) (data_bytes +
					(data_bytes * PAGE_HEADER_BYTES + PAGE_DATA_BYTES - 1) /
						PAGE_DATA_BYTES);
}

/* The longest run of data that page_framed_bytes keeps within max_bytes. */
uint64
page_data_capacity(int64 max_bytes)
{
	return (uint64) max_bytes * PAGE_DATA_BYTES / BLCKSZ;
}

static uint16
page_check(const char *page)
{
	return (uint16) crc_of(page + CHECKED_OFFSET,
						   PAGE_HEADER_BYTES - CHECKED_OFFSET);
}

/* Write an empty page's header.  batch is NULL for pages that hold none. */
void
page_init(char *page, uint64 number, const Batch *batch)
{
	PageHeader standard = (PageHeader) page;
	uint16 version = FORMAT_VERSION;
	uint16 check;

	memset(page, 0, PAGE_HEADER_BYTES);
	standard->pd_lower = PAGE_HEADER_BYTES;
	standard->pd_upper = BLCKSZ;
	standard->pd_special = BLCKSZ;
	standard->pd_pagesize_version = BLCKSZ | PG_PAGE_LAYOUT_VERSION;
	FIELD_PUT(page, VERSION_OFFSET, version);
	FIELD_PUT(page, 32, number);
	if (batch != NULL)
	{
		FIELD_PUT(page, 28, batch->header.ordinal);
		FIELD_PUT(page, 40, batch->pos);
		FIELD_PUT(page, 48, batch->header.first_seq);
		FIELD_PUT(page, 56, batch->header.published_at);
	}
	check = page_check(page);
	FIELD_PUT(page, CHECK_OFFSET, check);
}

int
page_end(const char *page)
{
	return ((const PageHeaderData *) page)->pd_lower;
}

void
page_set_end(char *page, int end)
{
	((PageHeader) page)->pd_lower = (LocationIndex) end;
}

/* Blank what lies before a batch on its page, and make the header say so. */
void
page_scrub_before(char *page, const Batch *batch)
{
	char standard[SizeOfPageHeaderData];

	memcpy(standard, page, sizeof(standard));
	page_init(page, PosPage(batch->pos), batch);
	memcpy(page, standard, sizeof(standard));
	memset(page + PAGE_HEADER_BYTES, 0,
		   PosOffset(batch->pos) - PAGE_HEADER_BYTES);
}

/* The format that a page claims. */
int
page_version(const char *page)
{
	uint16 version;

	FIELD_GET(page, VERSION_OFFSET, version);
	return version;
}

/* False if the header is damaged, or from a later format. */
bool
page_header_decode(const char *page, StreamPageHeader *header)
{
	uint16 check;

	FIELD_GET(page, VERSION_OFFSET, header->version);
	FIELD_GET(page, CHECK_OFFSET, check);
	FIELD_GET(page, 28, header->batch_ordinal);
	FIELD_GET(page, 32, header->number);
	FIELD_GET(page, 40, header->batch_pos);
	FIELD_GET(page, 48, header->batch_seq);
	FIELD_GET(page, 56, header->batch_time);
	return header->version >= 1 && header->version <= FORMAT_VERSION &&
		   check == page_check(page);
}

bool
page_has_number(const char *page, uint64 number)
{
	StreamPageHeader header;

	return page_header_decode(page, &header) && header.number == number;
}

/* Copy the part of a run at run_pos that falls on the page. */
static void
page_overwrite(char *page, uint64 number, uint64 run_pos, const char *run,
			   uint64 run_bytes)
{
	uint64 from = Max(run_pos, PageStartPos(number));
	uint64 to = Min(run_pos + run_bytes, PageStartPos(number + 1));

	if (from < to)
		memcpy(page + PosOffset(from), run + (from - run_pos), to - from);
}

/*
 * Copy the positions from "from" up to "to" out of a rebuilt copy of the page,
 * and its header too if they include the page's first byte.
 */
void
page_splice(char *page, uint64 number, const char *anew, uint64 from, uint64 to)
{
	int start = from > PageStartPos(number) ? PosOffset(from) : VERSION_OFFSET;
	int end = PosPage(to) > number ? BLCKSZ : PosOffset(to);

	memcpy(page + start, anew + start, end - start);
	page_set_end(page, Max(end, page_end(page)));
}

/*
 * Write the part of the batch that falls on page number, starting the page
 * if the batch holds its first byte.  Returns where the page's data now ends.
 */
int
page_write_batch(char *page, uint64 number, const BatchImage *image)
{
	const Batch *batch = &image->batch;
	const BatchHeader *header = &batch->header;
	int end = PosPage(BatchEndPos(batch)) > number
				  ? BLCKSZ
				  : PosOffset(BatchEndPos(batch));

	/*
	 * Each process maps shared memory page by page as it first touches it.
	 * Linux maps one page for a write, but sixteen for a read.
	 */
	(void) *(volatile char *) &page[end - 1];

	if (batch->pos <= PageStartPos(number))
		page_init(page, number, batch);
	page_overwrite(page, number, batch->pos, image->header,
				   BatchHeaderBytes(header));
	page_overwrite(page, number, batch->pos + BatchHeaderBytes(header),
				   image->span, header->span_bytes);
	page_overwrite(page, number, batch->pos + BatchSummaryOffset(header),
				   image->summary, header->summary_bytes);
	page_overwrite(page, number, batch->pos + BatchEventsOffset(header),
				   image->stored, BatchPaddedBytes(header));
	page_set_end(page, end);
	return end;
}
