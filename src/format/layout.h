/*
 * layout.h
 *	  Which block of a stream's file holds which page.  Needs no server.
 *
 * Block 0 is the meta page.  The dedupe ids take one run of blocks, and the
 * data pages take the rest, in runs called extents.  A stream whose size never
 * changes has one or two, as a plain circle would.  To grow, it need only be
 * allowed more blocks: the next extent starts in them, and nothing is copied.
 */
#ifndef SR_FORMAT_LAYOUT_H
#define SR_FORMAT_LAYOUT_H

#include "format/page.h"

#define META_BLOCK 0
#define MAX_EXTENTS 64

/* A dedupe id, its transaction and its number. */
#define ID_ENTRY_BYTES 48
#define IDS_PER_PAGE ((int64) (PAGE_DATA_BYTES / ID_ENTRY_BYTES))
#define MAX_DEDUPE_IDS 2000000

/* The pages from first_page up to the next extent's lie in a row. */
typedef struct Extent
{
	int64 first_page;
	int64 first_block;
} Extent;

typedef struct Layout
{
	int64
		dedupe_ids; /* what the circle of ids, and their index, are sized for */
	int64 id_block; /* where that circle starts; 0 if it is not in the file */
	int64 length;
	Extent extents[MAX_EXTENTS]; /* by first_page */
} Layout;

/* The pages that are in use: from first on, and before end. */
typedef struct LivePages
{
	int64 first;
	int64 end;
} LivePages;

extern int64 layout_id_capacity(int64 dedupe_ids);
extern int64 layout_id_blocks(int64 dedupe_ids);
extern int64 layout_limit(int64 max_bytes, int64 dedupe_ids);

extern bool layout_valid(const Layout *layout);
extern int64 layout_block(const Layout *layout, int64 page);
extern int64 layout_end_block(const Layout *layout, LivePages live);
extern int64 layout_find_free(const Layout *layout, LivePages live,
							  int64 blocks, int64 *free_blocks);
extern int64 layout_next_free(const Layout *layout, LivePages live, int64 block,
							  int64 *count);
extern bool layout_add_page(Layout *layout, LivePages live, int64 limit,
							bool must);
extern bool layout_plan_move(const Layout *layout, LivePages live, int64 limit,
							 int64 most, LivePages *run, int64 *block);
extern bool layout_move(Layout *layout, LivePages live, LivePages run,
						int64 block);

#endif
