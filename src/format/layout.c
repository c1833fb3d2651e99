/*
 * layout.c
 *	  Choosing blocks for a stream's pages.
 *
 * There is no list of free blocks.  A block is free if neither the ids nor a
 * live page lies on it, which a walk over the extents shows.  Nothing here
 * allocates or raises an error.
 */
#include "c.h"

#include "format/layout.h"

/* With these to spare, most appends move tail and head in one WAL record. */
#define SPARE_PAGES 16

/* No block number of PostgreSQL's is as high. */
#define NO_BLOCK ((int64) PG_UINT32_MAX)

/* The entries beyond dedupe_ids are for transactions that may yet fail. */
int64
layout_id_capacity(int64 dedupe_ids)
{
	return dedupe_ids == 0 ? 0 : dedupe_ids + dedupe_ids / 4 + 1024;
}

int64
layout_id_blocks(int64 dedupe_ids)
{
	return (layout_id_capacity(dedupe_ids) + IDS_PER_PAGE - 1) / IDS_PER_PAGE;
}

/* How many blocks a durable stream with these settings may have. */
int64
layout_limit(int64 max_bytes, int64 dedupe_ids)
{
	return META_BLOCK + 1 + layout_id_blocks(dedupe_ids) + max_bytes / BLCKSZ +
		   2 + SPARE_PAGES;
}

/* Is a layout that came from disk safe to work with? */
bool
layout_valid(const Layout *layout)
{
	if (layout->length < 0 || layout->length > MAX_EXTENTS ||
		layout->dedupe_ids < 0 || layout->dedupe_ids > MAX_DEDUPE_IDS ||
		layout->id_block < 0 || layout->id_block >= NO_BLOCK)
		return false;
	for (int i = 0; i < layout->length; i++)
	{
		const Extent *extent = &layout->extents[i];

		if (extent->first_page < (i > 0 ? extent[-1].first_page + 1 : 0) ||
			extent->first_page > MAX_SEQ || extent->first_block <= META_BLOCK ||
			extent->first_block >= NO_BLOCK)
			return false;
	}
	return true;
}

/* The block of a live page, or META_BLOCK if no extent has it. */
int64
layout_block(const Layout *layout, int64 page)
{
	for (int i = (int) layout->length - 1; i >= 0; i--)
		if (layout->extents[i].first_page <= page)
			return layout->extents[i].first_block + page -
				   layout->extents[i].first_page;
	return META_BLOCK;
}

/* The live pages of an extent; there may be none. */
static LivePages
extent_pages(const Layout *layout, LivePages live, int i)
{
	return (LivePages){Max(live.first, layout->extents[i].first_page),
					   i + 1 < layout->length
						   ? Min(live.end, layout->extents[i + 1].first_page)
						   : live.end};
}

/*
 * The blocks that extent i uses, or with i at the list's length, the ids.
 * Returns how many, which is not positive if there are none.
 */
static int64
used_run(const Layout *layout, LivePages live, int i, int64 *first_block)
{
	LivePages pages;

	if (i == layout->length)
	{
		*first_block = layout->id_block;
		return layout->id_block == 0 ? 0 : layout_id_blocks(layout->dedupe_ids);
	}
	pages = extent_pages(layout, live, i);
	*first_block = layout->extents[i].first_block + pages.first -
				   layout->extents[i].first_page;
	return pages.end - pages.first;
}

/* How long the file must be. */
int64
layout_end_block(const Layout *layout, LivePages live)
{
	int64 end = META_BLOCK + 1;

	for (int i = 0; i <= layout->length; i++)
	{
		int64 first;
		int64 count = used_run(layout, live, i, &first);

		if (count > 0)
			end = Max(end, first + count);
	}
	return end;
}

/*
 * How many blocks are free from one on.  If none is, *next is the end of the
 * run that uses it.
 */
static int64
free_from(const Layout *layout, LivePages live, int64 block, int64 *next)
{
	*next = NO_BLOCK;
	for (int i = 0; i <= layout->length; i++)
	{
		int64 first;
		int64 count = used_run(layout, live, i, &first);

		if (count <= 0 || first + count <= block)
			continue;
		if (first <= block)
		{
			*next = first + count;
			return 0;
		}
		*next = Min(*next, first);
	}
	return *next - block;
}

/* The lowest run of that many free blocks.  It has *free_blocks in all. */
int64
layout_find_free(const Layout *layout, LivePages live, int64 blocks,
				 int64 *free_blocks)
{
	int64 block = META_BLOCK + 1;
	int64 next;

	while ((*free_blocks = free_from(layout, live, block, &next)) < blocks &&
		   next < NO_BLOCK)
		block = next;
	return block;
}

/* Forget the extents that have no live page, and join those that touch. */
static void
prune(Layout *layout, LivePages live)
{
	int kept = 0;

	for (int i = 0; i < layout->length; i++)
	{
		LivePages pages = extent_pages(layout, live, i);
		Extent extent = layout->extents[i];

		if (pages.first < pages.end &&
			(kept == 0 || extent.first_block - extent.first_page !=
							  layout->extents[kept - 1].first_block -
								  layout->extents[kept - 1].first_page))
			layout->extents[kept++] = extent;
	}
	layout->length = kept;
}

/*
 * Give page live.end a block below limit: the one after its predecessor's if
 * possible, or else the lowest that is free.  False if there is none.
 *
 * With must, it takes one beyond the limit instead.  That is needed only when
 * the list is full.  Its last extent then starts past every block in use and
 * runs on from there, until the tail has passed some of the others.
 */
bool
layout_add_page(Layout *layout, LivePages live, int64 limit, bool must)
{
	int64 block;
	int64 next;
	int64 free_blocks;
	bool follows;

	prune(layout, live);
	block = layout_block(layout, live.end);
	follows = layout->length > 0 && free_from(layout, live, block, &next) > 0;
	if (follows && block < limit)
		return true;

	block = layout_find_free(layout, live, 1, &free_blocks);
	if (block >= limit || layout->length >= MAX_EXTENTS - 1)
	{
		if (!must || follows || layout->length == MAX_EXTENTS)
			return must && follows;
		block = layout_end_block(layout, live);
	}
	layout->extents[layout->length++] = (Extent){live.end, block};
	return true;
}

/* Find the oldest run of live pages that lies at or beyond block limit. */
static bool
first_beyond(const Layout *layout, LivePages live, int64 limit, LivePages *run)
{
	for (int i = 0; i < layout->length; i++)
	{
		int64 first;
		int64 count = used_run(layout, live, i, &first);

		if (count <= 0 || first + count <= limit)
			continue;
		*run = extent_pages(layout, live, i);
		run->first += Max(0, limit - first);
		return true;
	}
	return false;
}

/*
 * After a shrink: choose up to most pages to bring below the limit, and the
 * block to copy them to.  False if none is beyond it, or none can move yet.
 *
 * They follow the pages moved before them if they can.  Otherwise they go to
 * the far end of a free run, since new pages are filling it from its start.
 */
bool
layout_plan_move(const Layout *layout, LivePages live, int64 limit, int64 most,
				 LivePages *run, int64 *block)
{
	int64 room = 0;
	int64 next;

	if (!first_beyond(layout, live, limit, run))
		return false;
	*block = layout_block(layout, run->first - 1) + 1;
	if (run->first > live.first)
		room = Min(free_from(layout, live, *block, &next), limit - *block);
	if (room <= 0)
	{
		*block = layout_find_free(layout, live, 1, &room);
		room = Min(room, limit - *block);
		*block += Max(0, room - (run->end - run->first));
	}
	run->end = Min(run->end, run->first + Min(room, most));
	return room > 0;
}

/* Record that these pages now start at block.  False if extents run out. */
bool
layout_move(Layout *layout, LivePages live, LivePages run, int64 block)
{
	Extent rest = {run.end, layout_block(layout, run.end)};
	int at = 0;

	prune(layout, live);
	if (layout->length + 2 >= MAX_EXTENTS)
		return false;
	while (at < layout->length && layout->extents[at].first_page <= run.first)
		at++;

	/* Either side of the run may be left with no page, and is then pruned. */
	memmove(&layout->extents[at + 2], &layout->extents[at],
			(layout->length - at) * sizeof(Extent));
	layout->extents[at] = (Extent){run.first, block};
	layout->extents[at + 1] = rest;
	layout->length += 2;
	prune(layout, live);
	return true;
}

/* The first free block from one on, and in *count how many are free there. */
int64
layout_next_free(const Layout *layout, LivePages live, int64 block,
				 int64 *count)
{
	int64 next;

	while ((*count = free_from(layout, live, block, &next)) == 0)
		block = next;
	return block;
}
