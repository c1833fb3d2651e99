/*
 * page.h
 *	  The bytes of a page.  Needs no server.
 *
 * A stream is one endless run of bytes, cut into numbered pages.  A position
 * counts those bytes without the page headers, so a batch, header included,
 * may cross a page boundary anywhere.  src/README.md describes the format.
 */
#ifndef SR_FORMAT_PAGE_H
#define SR_FORMAT_PAGE_H

#include "format/batch.h"

/* What is written.  Pages of format 1 are read as they are. */
#define FORMAT_VERSION 3

#define PAGE_HEADER_BYTES 64
#define PAGE_DATA_BYTES (BLCKSZ - PAGE_HEADER_BYTES)

#define PosPage(pos) ((uint64) (pos) / PAGE_DATA_BYTES)
#define PosOffset(pos) \
	(PAGE_HEADER_BYTES + (int) ((uint64) (pos) % PAGE_DATA_BYTES))
#define PageStartPos(number) ((uint64) PAGE_DATA_BYTES * (number))

/* The first page that no byte before the position is on. */
#define PosEndPage(pos) PosPage((pos) + PAGE_DATA_BYTES - 1)

/* A batch belongs to the span that it starts in; see summary.h. */
#define SPAN_PAGES 8
#define PosSpan(pos) (PosPage(pos) / SPAN_PAGES)

/* Numbers that no data page has. */
#define META_PAGE_NUMBER PG_UINT64_MAX
#define ID_PAGE_NUMBER (PG_UINT64_MAX - 1)
#define BLANK_PAGE_NUMBER (PG_UINT64_MAX - 2)

/* What follows PostgreSQL's own header. */
typedef struct StreamPageHeader
{
	uint16 version;
	uint64 number; /* of this page */

	/*
	 * The batch that holds the page's first byte of data.  Once the tail's page
	 * is scrubbed, it is the tail's batch, and the bytes before that are gone.
	 */
	uint32 batch_ordinal;
	uint64 batch_pos;
	int64 batch_seq;
	int64 batch_time;
} StreamPageHeader;

extern int64 page_framed_bytes(uint64 data_bytes);
extern uint64 page_data_capacity(int64 max_bytes);
extern void page_init(char *page, uint64 number, const Batch *batch);
extern int page_end(const char *page);
extern void page_set_end(char *page, int end);
extern int page_version(const char *page);
extern bool page_header_decode(const char *page, StreamPageHeader *header);
extern bool page_has_number(const char *page, uint64 number);
extern void page_scrub_before(char *page, const Batch *batch);
extern void page_splice(char *page, uint64 number, const char *anew,
						uint64 from, uint64 to);
extern int page_write_batch(char *page, uint64 number, const BatchImage *image);

#endif
