/*
 * store.c
 *	  Reading a stream's bytes from ring or journal, and finding a batch.
 *
 * Callers need no lock but the relation's.  They pass the window that they
 * are working from, and get false if publishers have since evicted what they
 * asked for; they then take a new window and try again.  With the append
 * lock held, that cannot happen.
 */
#include "postgres.h"

#include "log/store.h"
#include "utils/builtins.h"

/* An eviction usually ends within this many batches of the tail. */
#define STEPS_BEFORE_SEARCH 2

/* The stream's window as it is now, with no bound applied. */
void
store_copy_state(Stream *stream, StreamState *state)
{
	if (!stream->standby)
	{
		LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
		*state = stream->shared->state;
		LWLockRelease(&stream->shared->state_lock);
	}
	else if (!stream->settings.durable || !journal_load(stream->rel, state))
		state_init(state);
}

void
store_report_corruption(Stream *stream, uint64 pos, const char *problem)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_DATA_CORRUPTED),
		 errmsg("stream \"%s\" is corrupt", stream->name),
		 errdetail("At offset %d of its page %llu, %s.", PosOffset(pos),
				   (unsigned long long) PosPage(pos), problem),
		 errhint(
			 "Restore it from a backup, discard its events with TRUNCATE, or drop it.")));
}

/* A page may only be missing because the tail has passed it. */
static bool
missing(Stream *stream, uint64 pos)
{
	StreamState state;

	store_copy_state(stream, &state);
	if (state.hot.tail.pos <= pos)
		store_report_corruption(
			stream, pos,
			"the page's header is damaged or belongs to another page");
	return false;
}

/* from_journal, if given, is set when the bytes may have been on disk. */
bool
store_read(Stream *stream, const StreamState *state, uint64 pos, size_t bytes,
		   char *out, bool *from_journal)
{
	for (uint64 end = pos + bytes; pos < end;)
	{
		size_t part = stream->skip_ring ? 0
										: ring_read(&stream->shared->ring, pos,
													end - pos, out);

		if (part == 0)
		{
			part = Min(end - pos, (size_t) (BLCKSZ - PosOffset(pos)));
			if (state->cold.data_pages == 0 ||
				!journal_read(stream->rel, &state->cold, PosPage(pos),
							  PosOffset(pos), part, out))
				return missing(stream, pos);
			if (from_journal != NULL)
				*from_journal = true;
		}
		pos += part;
		out += part;
	}
	return true;
}

/* For pages after the tail's. */
bool
store_read_page_header(Stream *stream, const StreamState *state, uint64 number,
					   StreamPageHeader *header)
{
	return (!stream->skip_ring &&
			ring_read_page_header(&stream->shared->ring, number, header)) ||
		   (state->cold.data_pages > 0 &&
			journal_read(stream->rel, &state->cold, number, 0, sizeof(*header),
						 (char *) header)) ||
		   missing(stream, PageStartPos(number));
}

void
store_check_header(Stream *stream, const StreamState *state, const Batch *batch)
{
	if (!batch_header_valid(&batch->header) ||
		BatchEndPos(batch) > state->hot.head.pos ||
		BatchEndSeq(&batch->header) > state->hot.head.seq)
		store_report_corruption(stream, batch->pos,
								"a batch's header is damaged");
}

bool
store_read_header(Stream *stream, const StreamState *state, uint64 pos,
				  Batch *batch)
{
	*batch = (Batch){.pos = pos};
	if (!store_read(stream, state, pos, BATCH_HEADER_BYTES,
					(char *) &batch->header, NULL))
		return false;
	store_check_header(stream, state, batch);
	return true;
}

/* The key of a batch's first event. */
static int64
start_key(const StreamState *state, SeekKey key, uint64 pos, int64 seq,
		  int64 time, uint32 ordinal)
{
	switch (key)
	{
		case SEEK_SEQ:
			return seq;
		case SEEK_TIME:
			return time;
		case SEEK_POS:
			return (int64) pos;
		case SEEK_ORDINAL:
			break;
	}
	return state_ordinal(state, ordinal);
}

/* Raise *pos to the last batch that a page header shows to start too early. */
static bool
search_pages(Stream *stream, const StreamState *state, SeekKey key,
			 int64 target, uint64 *pos)
{
	uint64 low = PosPage(*pos) + 1;
	uint64 high = PosPage(state->hot.head.pos - 1);

	if (key == SEEK_POS && PosPage(target - 1) >= low)
		low = high = Min(high, PosPage(target - 1));
	while (low <= high)
	{
		uint64 middle = low + (high - low) / 2;
		StreamPageHeader page;

		if (!store_read_page_header(stream, state, middle, &page))
			return false;
		if (start_key(state, key, page.batch_pos, page.batch_seq,
					  page.batch_time, page.batch_ordinal) < target)
		{
			*pos = Max(*pos, page.batch_pos);
			low = middle + 1;
		}
		else
			high = middle - 1;
	}
	return true;
}

/* With SEEK_SEQ the mark is exact, and may lie inside its batch. */
bool
store_seek(Stream *stream, const StreamState *state, SeekKey key, int64 target,
		   Found *found)
{
	const StateHot *hot = &state->hot;
	uint64 pos = hot->tail.pos;

	*found = (Found){hot->tail, hot->head_time, hot->tail_time};
	if (key == SEEK_SEQ && target <= hot->tail.seq)
		return true;

	/* Those who keep up with the head need no search. */
	if (key == SEEK_SEQ && target >= hot->head.seq)
		pos = hot->head.pos;
	else if (key == SEEK_SEQ && target >= hot->settled_seq)
		pos = hot->settled_pos;

	for (int steps = key == SEEK_SEQ ? STEPS_BEFORE_SEARCH : 0;
		 pos < hot->head.pos; steps++)
	{
		Batch batch;
		const BatchHeader *header = &batch.header;

		if (steps == STEPS_BEFORE_SEARCH &&
			!search_pages(stream, state, key, target, &pos))
			return false;
		if (!store_read_header(stream, state, pos, &batch))
			return false;
		if (key == SEEK_SEQ
				? BatchEndSeq(header) > target
				: start_key(state, key, pos, 0, header->published_at,
							header->ordinal) >= target)
		{
			int64 inside =
				key == SEEK_SEQ ? Max(0, target - header->first_seq) : 0;

			/* The next eviction will want the next header, long out of cache.
			 */
			if (key == SEEK_POS)
				ring_prefetch(&stream->shared->ring, BatchEndPos(&batch));
			found->mark.pos = pos;
			found->mark.ordinal =
				Max(hot->tail.ordinal,
					state_ordinal(state, header->ordinal) + inside);
			found->next_time = header->published_at;
			found->last_time = inside > 0
								   ? found->next_time
								   : Min(found->last_time, found->next_time);
			break;
		}
		pos = BatchEndPos(&batch);
		found->mark.seq = BatchEndSeq(header);
		found->last_time = header->published_at;
	}

	if (pos >= hot->head.pos)
	{
		found->mark.pos = hot->head.pos;
		found->mark.ordinal = hot->head.ordinal;
	}
	if (key == SEEK_SEQ)
		found->mark.seq = Min(target, hot->head.seq);
	return true;
}
