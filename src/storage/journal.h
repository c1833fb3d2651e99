/*
 * journal.h
 *	  One stream's pages in its relation.
 */
#ifndef SR_STORAGE_JOURNAL_H
#define SR_STORAGE_JOURNAL_H

#include "access/xlogdefs.h"
#include "format/state.h"
#include "storage/block.h"
#include "storage/record.h"
#include "utils/relcache.h"

/* What a writer knows of the file.  Under the stream's append lock. */
typedef struct Journal
{
	BlockNumber blocks;
	uint64 saved_tail_pos; /* the first byte that the meta page shows in use */
	XLogRecPtr meta_lsn;   /* of the last journal_open or journal_save */

	/*
	 * With this set, the meta page is open-ended, and the state has changed
	 * since only in ways that loading it would repeat.
	 */
	bool may_skip_meta;
	StateHot appended; /* what the last append left */

	/* A failure may have left copies of pages, or bytes beyond the head. */
	bool may_have_scraps;
} Journal;

extern XLogRecPtr journal_meta_lsn(Relation rel);
extern int64 journal_rewrites(Relation rel);
extern bool journal_load(Relation rel, StreamState *state);
extern XLogRecPtr journal_open(Journal *journal, Relation rel,
							   const StreamState *state);
extern XLogRecPtr journal_save(Journal *journal, Relation rel,
							   const StreamState *state);
extern void journal_place(Journal *journal, Relation rel,
						  const StreamState *state, const Batch *batch,
						  int64 limit, Layout *layout);
extern void journal_append(Journal *journal, Relation rel, const StateHot *next,
						   const StateCold *cold, const BatchImage *image);
extern void journal_set_void(Relation rel, const Layout *layout,
							 uint64 batch_pos);
extern bool journal_read(Relation rel, const Layout *layout, uint64 number,
						 int offset, size_t bytes, char *out);
extern void journal_copy_page(Journal *journal, Relation to, int64 to_block,
							  Relation from, const Layout *layout,
							  uint64 number);
extern void journal_blank_page(Journal *journal, Relation rel,
							   BlockNumber block, uint64 number);
extern bool journal_holds_events(Relation rel, BlockNumber block);
extern void journal_blank_before(Relation rel, BlockNumber block,
								 const Batch *batch);
extern void journal_blank_from(Relation rel, BlockNumber block, uint64 pos);
extern void journal_splice_page(Relation rel, const Layout *layout,
								uint64 number, const char *anew, uint64 from,
								uint64 to);
extern void journal_flush_block(Relation rel, BlockNumber block);
extern void journal_truncate(Journal *journal, Relation rel,
							 BlockNumber blocks);

/* For journal_ids.c. */
extern Buffer journal_read_block(Relation rel, BlockNumber block);
extern RecordPage *journal_lock_fresh_page(Journal *journal, Record *record,
										   BlockNumber block);
extern void journal_report_corruption(Relation rel, BlockNumber block,
									  const char *page, uint64 number);

#endif
