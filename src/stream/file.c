/*
 * file.c
 *	  The size of a stream's file.
 *
 * A file grows by itself, as appends find that more blocks are allowed.  After
 * a shrink, pages beyond the new limit are copied below it, and the end is cut
 * off.  Both go in small steps, since publishers wait for each.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/bufmgr.h"
#include "storage/lmgr.h"
#include "stream/dedupe.h"
#include "stream/file.h"
#include "stream/shared.h"
#include "stream/upkeep.h"
#include "util/fault.h"

/* Each of these takes a few milliseconds. */
#define MOVED_PAGES 128
#define TRUNCATED_BLOCKS 2048

/* Data pages go below this block. */
static int64
data_limit(const Stream *stream)
{
	const StreamSettings *settings = &stream->settings;

	return settings->durable
			   ? layout_limit(settings->max_bytes, settings->dedupe_ids)
			   : META_BLOCK + 1;
}

/*
 * The ids need one run of blocks.  After a change of dedupe_ids there may be
 * none below the data's limit, so the file is allowed room for them beyond it.
 */
static int64
file_limit(const Stream *stream)
{
	return data_limit(stream) +
		   (stream->settings.durable
				? layout_id_blocks(stream->settings.dedupe_ids)
				: 0);
}

int64
file_limit_bytes(const Stream *stream)
{
	return file_limit(stream) * BLCKSZ;
}

bool
file_is_oversized(Stream *stream)
{
	return !stream->standby &&
		   RelationGetNumberOfBlocks(stream->rel) > file_limit(stream);
}

/* Choose blocks for the pages that a batch would add after the head's. */
void
file_place_batch(Stream *stream, const Batch *batch)
{
	StreamShared *shared = stream->shared;
	Layout layout;

	AssertAppendLocked(shared);
	journal_place(&shared->journal, stream->rel, &shared->state, batch,
				  data_limit(stream), &layout);

	/* If the batch is never written, this only says where it would be. */
	if (memcmp(&layout, &shared->state.cold.layout,
			   offsetof(Layout, extents) + layout.length * sizeof(Extent)) != 0)
	{
		shared_begin_change(shared)->cold.layout = layout;
		shared_end_change(shared);
	}
}

/*
 * Some pages have been copied to other blocks: have the stream use those.  The
 * old blocks still hold events, so the next scrub must search the whole file.
 * They may also be written over, so nobody may go on reading them.
 */
static void
switch_layout(Stream *stream, const Layout *layout)
{
	StreamState *state = shared_begin_change(stream->shared);

	state->cold.layout = *layout;
	state->cold.scrubbed_pos = 0;
	state->cold.rewrites++;
	shared_end_change(stream->shared);
	stream_save(stream);
}

/* Copy a few pages to lower blocks.  False if none is left to move for now. */
static bool
move_pages(Stream *stream)
{
	StreamShared *shared = stream->shared;
	const Layout *old = &shared->state.cold.layout;
	LivePages live = stream_pages_in_use(stream);
	Layout layout = *old;
	bool had_scraps = shared->journal.may_have_scraps;
	LivePages run;
	int64 block;

	if (!layout_plan_move(old, live, data_limit(stream), MOVED_PAGES, &run,
						  &block) ||
		!layout_move(&layout, live, run, block))
		return false;
	shared->journal.may_have_scraps = true;
	for (int64 page = run.first; page < run.end; page++)
		journal_copy_page(&shared->journal, stream->rel, block++, stream->rel,
						  old, page);
	FAULT_POINT("compact");
	switch_layout(stream, &layout);
	shared->journal.may_have_scraps = had_scraps;
	return true;
}

/* Likewise the ids, all at once. */
static bool
move_ids(Stream *stream)
{
	const StreamState *state = &stream->shared->state;
	const Layout *layout = &state->cold.layout;
	int64 blocks = layout_id_blocks(layout->dedupe_ids);
	Layout without = *layout;

	/*
	 * With the pages below their limit, two moves at most bring it below the
	 * file's.
	 */
	without.id_block = 0;
	if (layout->id_block + blocks <= file_limit(stream) ||
		layout->length == MAX_EXTENTS ||
		layout->dedupe_ids != stream->settings.dedupe_ids ||
		layout_end_block(&without, StateLivePages(state)) > data_limit(stream))
		return false;
	dedupe_relocate(stream, layout->dedupe_ids);
	return true;
}

/*
 * One step of clearing the end of the file.  False if there was none to take.
 */
bool
file_compact(Stream *stream)
{
	bool moved;

	upkeep_lock_within_bounds(stream, true);
	moved = move_pages(stream) || move_ids(stream);
	stream_unlock(stream);
	return moved;
}

/*
 * Have the stream go by copies of some pages, so that the originals can be
 * written over in more than one WAL record, and a failure on the way still
 * leaves it whole.  The copies keep clear of the blocks chosen for any page
 * before end_page.  Returns their first block.
 */
int64
file_turn_to_copies(Stream *stream, LivePages run, int64 end_page)
{
	StreamShared *shared = stream->shared;
	const Layout *original = &shared->state.cold.layout;
	LivePages live = stream_pages_in_use(stream);
	Layout copies = *original;
	int64 free_blocks;
	int64 block = layout_find_free(
		original, (LivePages){live.first, Max(live.end, end_page)},
		run.end - run.first, &free_blocks);

	for (int64 page = run.first; page < run.end; page++)
	{
		if (!layout_move(&copies, live, (LivePages){page, page + 1},
						 block + page - run.first))
			ereport(
				ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg(
					 "the file of stream \"%s\" is in too many pieces to change events in",
					 stream->name),
				 errhint("Run VACUUM FULL on the stream, and try again.")));
		journal_copy_page(&shared->journal, stream->rel,
						  block + page - run.first, stream->rel, original,
						  page);
	}
	FAULT_POINT("erase_copied");
	switch_layout(stream, &copies);
	return block;
}

/* The length that one step of truncation leaves. */
static int64
truncated_length(Stream *stream, LivePages live)
{
	const StreamShared *shared = stream->shared;

	AssertAppendLocked(stream->shared);
	return Max(Max(data_limit(stream),
				   (int64) shared->journal.blocks - TRUNCATED_BLOCKS),
			   layout_end_block(&shared->state.cold.layout, live));
}

bool
file_can_truncate(Stream *stream)
{
	bool can;

	stream_lock(stream);
	can = truncated_length(stream, StateLivePages(&stream->shared->state)) <
		  stream->shared->journal.blocks;
	stream_unlock(stream);
	return can;
}

/*
 * Cut some free blocks off.  A reader could fail on them, so there must be
 * none.
 */
void
file_truncate(Stream *stream)
{
	Journal *journal = &stream->shared->journal;
	int64 blocks;

	Assert(CheckRelationLockedByMe(stream->rel, AccessExclusiveLock, false));
	stream_lock(stream);
	blocks = truncated_length(stream, stream_pages_in_use(stream));
	if (blocks < journal->blocks)
		journal_truncate(journal, stream->rel, (BlockNumber) blocks);
	stream_unlock(stream);
}

static void
copy_ids(Journal *journal, Relation to, const StreamState *state, Relation from,
		 const Layout *old)
{
	IdEntry entries[IDS_PER_PAGE];

	for (int64 first = state->hot.ids.oldest; first < state->hot.ids.next;
		 first += IDS_PER_PAGE)
	{
		int64 count = Min(state->hot.ids.next - first, IDS_PER_PAGE);

		journal_read_ids(from, old, first, entries, count);
		journal_write_ids(journal, to, &state->cold.layout, first, entries,
						  count);
	}
}

/*
 * For VACUUM FULL: fill a new file with what is in use, and no free block.  The
 * caller has the stream to itself, so no batch is in flight.
 */
void
file_rewrite(Stream *stream, Relation to)
{
	const Layout *old = &stream->shared->state.cold.layout;
	StreamState state;
	Layout *layout = &state.cold.layout;
	LivePages live;
	Journal journal;

	Assert(CheckRelationLockedByMe(stream->rel, AccessExclusiveLock, false));
	upkeep_lock_within_bounds(stream, true);
	stream_unlock(stream);
	upkeep_freeze(stream, InvalidTransactionId);
	store_copy_state(stream, &state);
	if (!stream->settings.durable)
	{
		journal_open(&journal, to, &state);
		return;
	}

	live = StateLivePages(&state);
	layout->id_block = layout->dedupe_ids > 0 ? META_BLOCK + 1 : 0;
	layout->extents[0] = (Extent){
		live.first, META_BLOCK + 1 + layout_id_blocks(layout->dedupe_ids)};
	layout->length = 1;
	journal_open(&journal, to, &state);
	copy_ids(&journal, to, &state, stream->rel, old);
	FAULT_POINT("rewrite");
	for (int64 page = live.first; page < live.end; page++)
	{
		CHECK_FOR_INTERRUPTS();
		journal_copy_page(&journal, to, layout_block(layout, page), stream->rel,
						  old, page);
	}
}
