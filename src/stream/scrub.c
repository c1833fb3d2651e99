/*
 * scrub.c
 *	  Removing evicted and trimmed bytes from the file and the pool.
 *
 * Eviction only moves the tail, and a quiet stream never writes over what it
 * has passed.  So the sampler blanks those bytes.  Readers need not be
 * excluded for that: one whose copy of the state is old finds them missing, as
 * it would had a publisher overwritten them.
 *
 * A trim can end inside a batch that is still being read.  That batch is
 * written anew, by batch_rewrite.c.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "stream/batch_rewrite.h"
#include "stream/registry.h"
#include "stream/scrub.h"
#include "stream/shared.h"
#include "stream/store.h"

/* Publishers wait for a step, and other streams for a call. */
#define BLOCKS_PER_STEP 64
#define PAGES_PER_CALL 65536

/*
 * Blank those of some blocks that are free and hold events.  Returns the block
 * to go on from.
 */
static int64
blank_free_blocks(Stream *stream, int64 block, int64 end)
{
	StreamShared *shared = stream->shared;
	List *blanked = NIL;
	ListCell *cell;
	int64 free_blocks;

	CHECK_FOR_INTERRUPTS();
	stream_lock(stream);
	block = layout_next_free(&shared->state.cold.layout,
							 stream_pages_in_use(stream), block, &free_blocks);
	end = Min(end, shared->journal.blocks);
	for (int64 stop = Min(end, block + Min(free_blocks, BLOCKS_PER_STEP));
		 block < stop; block++)
		if (journal_holds_events(stream->rel, (BlockNumber) block))
		{
			journal_blank_page(&shared->journal, stream->rel,
							   (BlockNumber) block, BLANK_PAGE_NUMBER);
			blanked = lappend_oid(blanked, (Oid) block);
		}
	stream_unlock(stream);
	foreach(cell, blanked)
		journal_flush_block(stream->rel, lfirst_oid(cell));
	list_free(blanked);
	return block < end ? block : PG_INT64_MAX;
}

static void
blank_range(Stream *stream, int64 block, int64 end)
{
	while (block < end)
		block = blank_free_blocks(stream, block, end);
}

/*
 * Blank the evicted pages before end.  While the list of extents still says
 * where they lay, only those blocks are looked at.  It forgets an extent about
 * once a lap, and then every free block is.  Returns how far it got.
 */
static int64
blank_evicted_pages(Stream *stream, const StreamState *state, int64 end)
{
	const Layout *layout = &state->cold.layout;
	int64 page = (int64) PosPage(state->cold.scrubbed_pos);

	if (state->cold.scrubbed_pos == 0 || layout->length == 0 ||
		page < layout->extents[0].first_page)
	{
		blank_range(stream, META_BLOCK + 1, PG_INT64_MAX);
		return end;
	}
	end = Min(end, page + PAGES_PER_CALL);
	for (int i = 0; i < layout->length; i++)
	{
		int64 first = Max(page, layout->extents[i].first_page);
		int64 last = i + 1 < layout->length
						 ? Min(end, layout->extents[i + 1].first_page)
						 : end;

		blank_range(stream, layout_block(layout, first),
					layout_block(layout, first) + last - first);
	}
	return end;
}

/*
 * Blank what precedes the tail on its page, and record that the file is clean
 * up to there.
 */
static void
finish_file(Stream *stream, const StreamState *before, int64 clean_page)
{
	StreamShared *shared = stream->shared;
	const StreamState *state = &shared->state;
	uint64 pos = PageStartPos(clean_page);
	BlockNumber block = InvalidBlockNumber;
	Batch tail;

	stream_lock(stream);
	if (StateLivePages(state).first == clean_page &&
		state->hot.tail.pos > pos && !StateIsEmpty(state))
	{
		stream_save(stream);
		store_read_header(stream, state, pos = state->hot.tail.pos, &tail);
		block = (BlockNumber) layout_block(&state->cold.layout, clean_page);
		journal_blank_before(stream->rel, block, &tail);
	}

	/* Compaction may have left copies behind meanwhile, and said so. */
	if (state->cold.scrubbed_pos == before->cold.scrubbed_pos)
	{
		shared_begin_change(shared)->cold.scrubbed_pos = Max(pos, 1);
		shared_end_change(shared);
		stream_save(stream);
	}
	stream_unlock(stream);
	if (BlockNumberIsValid(block))
		journal_flush_block(stream->rel, block);
}

static void
scrub_ring(Stream *stream)
{
	StreamShared *shared = stream->shared;
	const StateHot *hot = &shared->state.hot;

	stream_lock(stream);
	if (!StateIsEmpty(&shared->state) &&
		shared->ring_scrubbed_for != hot->tail.pos + hot->head.pos)
		ring_scrub(&shared->ring, hot->tail.pos, hot->head.pos);
	shared->ring_scrubbed_for = hot->tail.pos + hot->head.pos;
	stream_unlock(stream);
}

/*
 * Blank what an append that never finished left on the head's page, and have
 * scrub_evicted look for the rest, and for stray copies of pages.  That reads
 * every free block, and any start may follow a crash, so this is done only on
 * request.
 */
void
scrub_unfinished(Stream *stream)
{
	StreamShared *shared = stream->shared;
	const StreamState *state = &shared->state;
	BlockNumber block = InvalidBlockNumber;

	if (stream->standby || !stream->settings.durable)
		return;
	stream_lock(stream);
	if (shared->journal.may_have_scraps)
	{
		uint64 head = state->hot.head.pos;

		if (!StateIsEmpty(state) && PosPage(head) < PosEndPage(head))
		{
			block = (BlockNumber) layout_block(&state->cold.layout,
											   (int64) PosPage(head));

			/* An open-ended meta page would take the blanks for damage. */
			stream_save(stream);
			journal_blank_from(stream->rel, block, head);
		}
		shared_begin_change(shared)->cold.scrubbed_pos = 0;
		shared_end_change(shared);
		shared->journal.may_have_scraps = false;
	}
	stream_unlock(stream);
	if (BlockNumberIsValid(block))
		journal_flush_block(stream->rel, block);
}

/*
 * A stream that has evicted nothing may still have left copies of pages about.
 */
static bool
file_is_clean(const StreamState *state)
{
	return state->cold.scrubbed_pos > 0 &&
		   state->cold.scrubbed_pos >= (StateIsEmpty(state)
											? state_next_pos(&state->hot)
											: state->hot.tail.pos);
}

/*
 * Blank what has been evicted, but for trimmed events in the tail's batch and
 * the pool's free chunks.  Returns whether there is more to do.
 */
bool
scrub_evicted(Stream *stream)
{
	StreamState state;
	int64 end;
	int64 clean_page;

	if (stream->standby)
		return false;
	scrub_ring(stream);
	store_copy_state(stream, &state);
	if (!stream->settings.durable || file_is_clean(&state))
		return false;
	end = StateLivePages(&state).first;
	clean_page = blank_evicted_pages(stream, &state, end);
	finish_file(stream, &state, clean_page);
	return clean_page < end;
}

/* Has a trim ended inside the tail's batch, since that was last scrubbed? */
bool
scrub_trimmed_is_due(Stream *stream)
{
	const StreamState *state = &stream->shared->state;
	Batch tail;
	bool due;

	if (stream->standby || stream->settings.trimmed_through == 0)
		return false;
	stream_lock(stream);
	due = !StateIsEmpty(state) &&
		  state->hot.tail.seq == stream->settings.trimmed_through + 1 &&
		  state->hot.tail.seq != stream->shared->trim_scrubbed_seq &&
		  store_read_header(stream, state, state->hot.tail.pos, &tail) &&
		  tail.header.first_seq < state->hot.tail.seq;
	stream_unlock(stream);
	return due;
}

void
scrub_trimmed(Stream *stream)
{
	batch_rewrite_erase(stream, &(Erasure){0});
}

/* Takes no lock, so it can be called while an error is being handled. */
void
scrub_note_outcome(Stream *stream, int sqlstate)
{
	pg_atomic_write_u32(&stream->shared->scrub_error, (uint32) sqlstate);
}

/* What was last noted, or 0.  Needs no lock on the stream. */
int
scrub_last_error(Oid relid)
{
	StreamShared *shared = registry_find(relid);

	return shared ? (int) pg_atomic_read_u32(&shared->scrub_error) : 0;
}
