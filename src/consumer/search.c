/*
 * search.c
 *	  Finding a shared consumer's oldest event that is not done.
 *
 * The search reads the stream from the lowest position that the hints give for
 * any wanted partition.  It reads a partition's row only when it meets an event
 * that the hints do not cover, and leaves what it learns for the next search.
 *
 * A hint must outlive any rollback.  So a partition is pinned, and its hint
 * stays, where the search relies on a row that is not committed or stops
 * looking at its events.  No hint crosses a gap until someone has made sure
 * that the gap holds no unrecorded loss.
 */
#include "postgres.h"

#include "consumer/search.h"
#include "utils/array.h"

/* Reading on is cheaper than seeking over fewer events than this. */
#define MIN_JUMP_EVENTS 128

/* Returns false, having read what it could, if the array is malformed. */
bool
layouts_read(Datum array, Layouts *layouts)
{
	ArrayType *whole;
	const int64 *words;
	int left;

	layouts->count = 0;
	layouts->furthest = 0;
	if (array == (Datum) 0)
		return true;
	whole = DatumGetArrayTypeP(array);
	if (ARR_HASNULL(whole))
		return false;
	words = (const int64 *) ARR_DATA_PTR(whole);
	left = ArrayGetNItems(ARR_NDIM(whole), ARR_DIMS(whole));
	while (left > 0 && layouts->count < MAX_EARLIER_LAYOUTS && words[0] >= 1 &&
		   words[0] <= Min(left - 1, MAX_PARTITIONS))
	{
		int partitions = (int) words[0];

		for (int i = 1; i <= partitions; i++)
		{
			if (words[i] < 0 || words[i] >= MAX_SEQ)
				return false;
			layouts->furthest = Max(layouts->furthest, words[i]);
		}
		layouts->partitions[layouts->count] = partitions;
		layouts->acked[layouts->count++] = words + 1;
		words += partitions + 1;
		left -= partitions + 1;
	}
	return left == 0;
}

/* Was the event done while the consumer had another number of partitions? */
static bool
was_done_earlier(const Layouts *layouts, const StoredEvent *stored)
{
	for (int i = 0; stored->seq <= layouts->furthest && i < layouts->count; i++)
		if (stored->seq <=
			layouts->acked[i][partition_of_event(&stored->event, stored->seq,
												 layouts->partitions[i])])
			return true;
	return false;
}

/* As reader_next_open, but without the events that were done earlier. */
bool
layouts_next_event(const Layouts *layouts, Reader *reader, int64 last_seq,
				   bool stop_at_gap)
{
	while (reader_next_open(reader, last_seq, stop_at_gap))
		if (!was_done_earlier(layouts, &reader->current))
			return true;
	return false;
}

/* Take the partition's events up to seq as done, for this search alone. */
static void
raise_done(Search *search, int part, int64 seq)
{
	search->done[part] = Max(search->done[part], seq);
	search->after[part] = Max(search->after[part], seq);
}

/* The same, on grounds that will stay true. */
static void
prove_done(Search *search, int part, int64 seq)
{
	Hint *hint = &search->hints[part];

	raise_done(search, part, seq);
	hint->done_seq = Max(hint->done_seq, seq);
}

/* Let the partition's hint have what is proven so far, and no more. */
void
search_pin(Search *search, int part)
{
	if (!search->pinned[part])
		prove_done(search, part, search->proven_seq);
	search->pinned[part] = true;
}

/* Go on as if the partition had done its events up to seq. */
void
search_assume_done(Search *search, int part, int64 seq)
{
	search_pin(search, part);
	raise_done(search, part, seq);
}

/* Look for no more events of the partition. */
void
search_pass_over(Search *search, int part)
{
	search_pin(search, part);
	search->after[part] = UNWANTED;
	search->passed_over = true;
}

/* Read the partition's row, even if the search has it already. */
PartitionRow *
search_row_again(Search *search, int part)
{
	PartitionRow *row = palloc(sizeof(PartitionRow));

	partition_fetch(search->consumer, part, row);
	if (row->head.mine)
		search_assume_done(search, part, row->acked_seq);
	else
		prove_done(search, part, row->acked_seq);
	return search->rows[part] = row;
}

/* The partition's row, as it was when the search first needed it. */
PartitionRow *
search_row(Search *search, int part)
{
	if (search->rows[part] != NULL)
		return search->rows[part];
	return search_row_again(search, part);
}

/* Read every partition's row. */
void
search_load_rows(Search *search)
{
	int64 floor = 0;

	for (int part = 0; part < search->partitions; part++)
	{
		const PartitionRow *row = search_row(search, part);

		floor = Max(floor, row->floor_seq);
	}
	for (int part = 0; part < search->partitions; part++)
		prove_done(search, part, floor);
}

/*
 * Start a search.  The copy need not be taken until search_next.  snapshot is
 * as for reader_begin.
 */
void
search_begin(Search *search, Consumer *consumer, StateCopy *copy,
			 Snapshot snapshot)
{
	bool known = true;

	memset(search, 0, offsetof(Search, hints));
	search->consumer = consumer;
	search->copy = copy;
	search->snapshot = snapshot;
	search->partitions = consumer->row.partitions;
	layouts_read(consumer->row.earlier_layouts, &search->layouts);

	/* The events that this transaction has trimmed come back if it fails. */
	search->unprovable =
		consumer->stream->own_trim > consumer->stream->settings.trimmed_through;

	if (consumer->row.run != 0)
		hints_load(rows_hint_key(consumer), search->partitions, search->hints);
	for (int part = 0; part < search->partitions; part++)
	{
		if (consumer->row.run == 0)
			search->hints[part] = (Hint){0, NO_ATTENTION};
		known &= search->hints[part].done_seq != NOTHING_KNOWN;
		search->rows[part] = NULL;
		search->pinned[part] = false;
		search->done[part] = search->after[part] = search->hints[part].done_seq;
		prove_done(search, part, consumer->row.acked_seq);
	}
	if (!known)
		search_load_rows(search);
}

/* Does the caller want the partition's events?  If not, pass over it. */
static bool
consider(Search *search, int part)
{
	const PartitionRow *row = search_row(search, part);

	if (search->wants == NULL || search->wants(search, row))
		return true;
	search_pass_over(search, part);
	return false;
}

/*
 * A partition whose hint lies among evicted events may be well past them, or
 * not be wanted.  Either way it must not make the search meet a gap.
 */
static void
consider_stragglers(Search *search)
{
	int64 evicted = state_position(&search->copy->state,
								   search->copy->state.hot.tail.seq - 1);

	for (int part = 0; part < search->partitions; part++)
		if (search->after[part] < evicted)
			consider(search, part);
}

/* Bring the reader to the lowest wanted partition.  False if there is none. */
static bool
move_reader(Search *search)
{
	int64 lowest = UNWANTED;

	for (int part = 0; part < search->partitions; part++)
		lowest = Min(lowest, search->after[part]);
	if (lowest == UNWANTED)
		return false;
	if (!search->reading)
	{
		reader_begin(&search->reader, search->copy, search->snapshot, lowest);
		reader_want(&search->reader, search->partitions, search->after);
		search->reading = true;
	}
	else if (lowest > search->position + MIN_JUMP_EVENTS)
		reader_move(&search->reader, lowest);
	return true;
}

/* The reader has come to a position; take over the gap that it met. */
static void
arrive(Search *search, int64 position)
{
	Range *met = &search->reader.gap;
	Range *gap = &search->gap;

	search->position = position;
	if (gap->count == 0 && !search->unprovable)
		search->proven_seq =
			met->count > 0
				? state_position(&search->copy->state, met->first - 1)
				: position;
	if (met->count > 0)
		*gap = (Range){gap->count > 0 ? gap->first : met->first, met->last,
					   gap->count + met->count};
	met->count = 0;
}

/* Is the reader's event done?  Reads its partition's row if the hints fail. */
static bool
is_done(Search *search, int part)
{
	int64 seq = search->reader.current.seq;

	if (seq > search->done[part])
		search_row(search, part);
	if (seq > search->done[part])
		return false;

	/* If this transaction fails, what follows must wait for the barrier. */
	if (search->at_barrier && seq > search->hints[part].done_seq)
		search->unprovable = true;
	return true;
}

/*
 * Read on to an event that a wanted partition has yet to do, or to any barrier
 * that is not done.  Returns its partition, or -1 at the end.  The caller must
 * pass over that partition before it calls again, and stop at a barrier.
 */
int
search_next(Search *search)
{
	Reader *reader = &search->reader;

	if (!search->reading)
		consider_stragglers(search);
	while (move_reader(search))
	{
		if (!layouts_next_event(&search->layouts, reader, MAX_SEQ, false))
		{
			reader_finish_gap(reader);
			arrive(search, reader_position(reader));
			break;
		}
		arrive(search,
			   state_position(&search->copy->state, reader->current.seq - 1));
		search->at_barrier = event_is_barrier(&reader->current.event);
		if (!is_done(search, reader->part) &&
			(search->at_barrier || consider(search, reader->part)))
			return reader->part;
	}
	return -1;
}

/* End searching: from now on the reader returns one partition's events. */
void
search_narrow(Search *search, int part)
{
	for (int other = 0; other < search->partitions; other++)
		if (other != part)
			search->after[other] = UNWANTED;
}

/* All that the gap took from partitions that are not pinned is on record. */
void
search_clear_gap(Search *search)
{
	if (!search->unprovable)
		search->proven_seq = search->position;
	search->gap.count = 0;
}

/* The partition's hint, with what the search has proven. */
static int64
proven_done(const Search *search, int part)
{
	return Max(search->hints[part].done_seq,
			   search->pinned[part] ? 0 : search->proven_seq);
}

/* A position up to which every partition is done, and will stay so. */
int64
search_floor(const Search *search)
{
	int64 floor = MAX_SEQ;

	for (int part = 0; part < search->partitions; part++)
		floor = Min(floor, proven_done(search, part));
	return floor;
}

/* Leave what was learned for the next search. */
void
search_end(Search *search)
{
	if (search->reading)
		reader_end(&search->reader);
	for (int part = 0; part < search->partitions; part++)
		search->hints[part].done_seq = proven_done(search, part);
	hints_advance(rows_hint_key(search->consumer), search->partitions,
				  search->hints);
}
