/*
 * page.c
 *	  Lays batches out on pages, and checks what comes back.
 *
 * The ring and the journal both write through page_write_batch, so they hold
 * the same bytes.  Nothing here allocates or raises an error.
 */
#include "c.h"

#include "port/pg_crc32c.h"
#include "storage/bufpage.h"
#include "format/page.h"

StaticAssertDecl(sizeof(StreamPageHeader) == 64,
				 "the page header is part of the format");
StaticAssertDecl(sizeof(BatchHeader) == 40,
				 "the batch header is part of the format");
StaticAssertDecl(offsetof(StreamPageHeader, version) == SizeOfPageHeaderData,
				 "the standard page header comes first");

uint32
crc_of(const void *data, size_t bytes)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	COMP_CRC32C(crc, data, bytes);
	FIN_CRC32C(crc);
	return crc;
}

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
page_check(const StreamPageHeader *header)
{
	return (uint16) crc_of(&header->batch_ordinal,
						   sizeof(*header) -
							   offsetof(StreamPageHeader, batch_ordinal));
}

/* Write an empty page's header.  batch is NULL for pages that hold none. */
void
page_init(char *page, uint64 number, const Batch *batch)
{
	PageHeader standard = (PageHeader) page;
	StreamPageHeader *header = (StreamPageHeader *) page;

	memset(header, 0, sizeof(*header));
	standard->pd_lower = PAGE_HEADER_BYTES;
	standard->pd_upper = BLCKSZ;
	standard->pd_special = BLCKSZ;
	standard->pd_pagesize_version = BLCKSZ | PG_PAGE_LAYOUT_VERSION;
	header->version = FORMAT_VERSION;
	header->number = number;
	if (batch != NULL)
	{
		header->batch_pos = batch->pos;
		header->batch_seq = batch->header.first_seq;
		header->batch_time = batch->header.published_at;
		header->batch_ordinal = batch->header.ordinal;
	}
	header->check = page_check(header);
}

void
page_set_end(char *page, int end)
{
	((PageHeader) page)->pd_lower = (LocationIndex) end;
}

bool
page_header_valid(const StreamPageHeader *header)
{
	return header->version == FORMAT_VERSION &&
		   header->check == page_check(header);
}

/* Copy the part of a run at run_pos that falls on the page. */
static void
page_copy_run(char *page, uint64 number, uint64 run_pos, const char *run,
			  uint64 run_bytes)
{
	uint64 from = Max(run_pos, PageStartPos(number));
	uint64 to = Min(run_pos + run_bytes, PageStartPos(number + 1));

	if (from < to)
		memcpy(page + PosOffset(from), run + (from - run_pos), to - from);
}

/*
 * Write the part of the batch that falls on page number, starting the page
 * if the batch holds its first byte.  Returns where the page's data now ends.
 */
int
page_write_batch(char *page, uint64 number, const Batch *batch)
{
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
	page_copy_run(page, number, batch->pos, (const char *) &batch->header,
				  BATCH_HEADER_BYTES);
	page_copy_run(page, number, batch->pos + BATCH_HEADER_BYTES, batch->events,
				  batch->header.bytes);
	page_set_end(page, end);
	return end;
}

static uint16
batch_check(const BatchHeader *header)
{
	return (uint16) (header->flags ^
					 crc_of(&header->bytes,
							sizeof(*header) - offsetof(BatchHeader, bytes)));
}

void
batch_seal(BatchHeader *header)
{
	header->check = batch_check(header);
}

bool
batch_header_valid(const BatchHeader *header)
{
	return (header->state == BATCH_OPEN || header->state == BATCH_COMMITTED ||
			header->state == BATCH_VOID) &&
		   header->check == batch_check(header) && header->events > 0 &&
		   header->bytes >= header->events &&
		   header->bytes <=
			   MAX_PAYLOAD_BYTES + MAX_KEY_BYTES + MAX_EVENT_PREFIX_BYTES &&
		   header->first_seq > 0 && header->first_seq < MAX_SEQ;
}
