/*
 * store.c
 *	  Reading a stream's bytes from ring or journal, and finding a batch.
 *
 * Callers need no lock but the relation's.  They pass the window that they
 * are working from, and get false if publishers have since evicted what they
 * asked for, or any batch has been written anew.  They then take a new window
 * and seek again by number, since batches may have moved.  With the append lock
 * held, that cannot happen.
 */
#include "postgres.h"

#include "format/clock.h"
#include "stream/shared.h"
#include "stream/store.h"
#include "utils/builtins.h"

/* An eviction usually ends within this many batches of the tail. */
#define STEPS_BEFORE_SEARCH 2

/*
 * The stream's state as it is now, with no bound applied.  The settings are
 * read after it: with a bound from before it was raised, the caller would take
 * retained events for evicted.
 */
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
	stream_refresh_settings(stream);
}

/* StateHot.addressed_seq.  With if_retained, 0 once that has been evicted. */
int64
store_addressed_seq(Stream *stream, bool if_retained)
{
	const StateHot *hot;
	StreamState copy;
	int64 seq;

	if (stream->standby)
		store_copy_state(stream, &copy);
	else
		LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
	hot = stream->standby ? &copy.hot : &stream->shared->state.hot;
	seq = if_retained && hot->addressed_seq < hot->tail.seq
			  ? 0
			  : hot->addressed_seq;
	if (!stream->standby)
		LWLockRelease(&stream->shared->state_lock);
	return seq;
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

/*
 * A page may only be missing because the tail has passed it, or it has moved.
 */
static bool
missing(Stream *stream, const StreamState *stale, uint64 pos)
{
	StreamState state;
	int64 page = (int64) PosPage(pos);

	store_copy_state(stream, &state);
	if (state.hot.tail.pos <= pos &&
		state.cold.rewrites == stale->cold.rewrites &&
		layout_block(&state.cold.layout, page) ==
			layout_block(&stale->cold.layout, page))
		store_report_corruption(
			stream, pos,
			"the page's header is damaged or belongs to another page");
	return false;
}

/*
 * Do the bytes that were just copied go with the state?  The count rises before
 * any byte changes that a state with the earlier count leads to.
 */
static inline bool
is_current(Stream *stream, const StreamState *state)
{
	const volatile int64 *rewrites = &stream->shared->state.cold.rewrites;

	if (stream->standby)
		return state->cold.rewrites == journal_rewrites(stream->rel);

	/* Pairs with the barrier in batch_rewrite.c. */
	pg_read_barrier();
	return state->cold.rewrites == *rewrites;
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
			if (!stream->settings.durable ||
				!journal_read(stream->rel, &state->cold.layout, PosPage(pos),
							  PosOffset(pos), part, out))
				return missing(stream, state, pos);
			if (from_journal != NULL)
				*from_journal = true;
		}
		pos += part;
		out += part;
	}
	return is_current(stream, state);
}

/* For pages after the tail's. */
bool
store_read_page_header(Stream *stream, const StreamState *state, uint64 number,
					   StreamPageHeader *header)
{
	char bytes[PAGE_HEADER_BYTES];

	if ((stream->skip_ring ||
		 !ring_read_page_header(&stream->shared->ring, number, bytes)) &&
		(!stream->settings.durable ||
		 !journal_read(stream->rel, &state->cold.layout, number, 0,
					   sizeof(bytes), bytes)))
		return missing(stream, state, PageStartPos(number));
	if (!is_current(stream, state))
		return false;
	page_header_decode(bytes, header);
	header->batch_time =
		clock_batch_time(state, header->batch_pos, header->batch_time);
	return true;
}

/*
 * Fill in the header of the batch at batch->pos, from bytes that were read
 * there.
 */
void
store_decode_header(Stream *stream, const StreamState *state, const char *bytes,
					Batch *batch)
{
	BatchHeader *header = &batch->header;

	if (!batch_header_decode(bytes, header) ||
		BatchEndPos(batch) > state->hot.head.pos ||
		BatchEndSeq(header) > state->hot.head.seq)
		store_report_corruption(stream, batch->pos,
								"a batch's header is damaged");
	if (state->cold.clock_steps > 0)
		header->published_at =
			clock_batch_time(state, batch->pos, header->published_at);
	batch->events = NULL;
}

bool
store_read_header(Stream *stream, const StreamState *state, uint64 pos,
				  Batch *batch)
{
	char bytes[LONG_HEADER_BYTES] = {0};

	batch->pos = pos;
	if (!store_read(stream, state, pos, store_header_reach(state, pos), bytes,
					NULL))
		return false;
	store_decode_header(stream, state, bytes, batch);
	return true;
}

/* The first batch that starts in a later span than pos; it may be the head. */
bool
store_find_next_span(Stream *stream, const StreamState *state, uint64 pos,
					 uint64 *found)
{
	uint64 number = (PosSpan(pos) + 1) * SPAN_PAGES;
	StreamPageHeader page;
	Batch batch;

	*found = state->hot.head.pos;
	if (PageStartPos(number) >= *found)
		return true;
	if (!store_read_page_header(stream, state, number, &page))
		return false;
	if ((*found = page.batch_pos) == PageStartPos(number))
		return true;
	if (!store_read_header(stream, state, page.batch_pos, &batch))
		return false;
	*found = BatchEndPos(&batch);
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

			/*
			 * The next eviction will want the next header, long out of cache.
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

/*
 * Check the stored events of a batch, if they came from the journal.  If they
 * are compressed, raw takes header.raw_bytes of them.  Returns where they are.
 */
const char *
store_unpack(Stream *stream, const Batch *batch, const char *stored,
			 bool from_journal, char *raw)
{
	const BatchHeader *header = &batch->header;

	if (from_journal && crc_of(stored, header->stored_bytes) != header->crc)
		store_report_corruption(
			stream, batch->pos,
			psprintf("events %lld to %lld do not match their checksum",
					 (long long) header->first_seq,
					 (long long) BatchEndSeq(header) - 1));
	if (header->codec == CODEC_NONE)
		return stored;
	if (!codec_is_available(header->codec))
		ereport(
			ERROR,
			(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
			 errmsg(
				 "stream \"%s\" has events compressed with %s, which this server was built without",
				 stream->name, codec_names[header->codec]),
			 errhint("Read it on a server that was built with %s.",
					 codec_names[header->codec])));
	if (!codec_decompress(header->codec, stored, header->stored_bytes, raw,
						  header->raw_bytes))
		store_report_corruption(stream, batch->pos,
								"a batch's events cannot be decompressed");
	return raw;
}

/* Read a summary of stored_bytes at pos; out takes MAX_SUMMARY_BYTES. */
bool
store_read_summary(Stream *stream, const StreamState *state, uint64 pos,
				   size_t stored_bytes, char *out)
{
	bool from_journal = false;

	if (!store_read(stream, state, pos, stored_bytes, out, &from_journal))
		return false;
	if (from_journal && !summary_is_intact(out, stored_bytes))
		store_report_corruption(
			stream, pos, "a summary of keys does not match its checksum");
	return true;
}
