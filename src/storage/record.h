/*
 * record.h
 *	  Changes to a few pages of a relation, logged as one Generic WAL record.
 */
#ifndef SR_RECORD_H
#define SR_RECORD_H

#include "access/generic_xlog.h"

#define RECORD_MAX_PAGES MAX_GENERIC_XLOG_PAGES
#define RECORD_MAX_SPANS 3

/* The header of a fragment, as generic_redo reads it. */
typedef struct RecordSpan
{
	OffsetNumber offset;
	OffsetNumber bytes;
} RecordSpan;

typedef struct RecordPage
{
	Buffer buffer;
	char *data;
	bool fresh; /* rewritten from nothing, and logged whole */
	int old_end;
	int spans;
	RecordSpan span[RECORD_MAX_SPANS];
} RecordPage;

typedef struct Record
{
	Relation rel;
	int pages;
	RecordPage page[RECORD_MAX_PAGES];
} Record;

extern void record_start(Record *record, Relation rel);
extern RecordPage *record_lock_page(Record *record, BlockNumber block,
									bool fresh);
extern void record_begin_changes(void);
extern void record_changed(RecordPage *page, size_t offset, size_t bytes);
extern XLogRecPtr record_finish(Record *record);

#endif
