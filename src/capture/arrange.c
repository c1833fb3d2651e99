/*
 * arrange.c
 *	  Putting a transaction's events in an order that reproduces its tables.
 *
 * Events are sorted by place (see change.h), and then by arrival, which is the
 * order they were published in.  One that no trigger made takes the highest
 * place so far.  A change moves later if key_history.c says that it must follow
 * another.  It takes three sorts, which spill to disk past work_mem:
 *
 * 1. the notes by key, to find the events that move;
 * 2. those moves by arrival, to meet their events on a second reading;
 * 3. the events by place.
 */
#include "postgres.h"

#include "capture/arrange.h"
#include "capture/key_history.h"
#include "catalog/pg_operator.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "miscadmin.h"
#include "port/pg_bswap.h"
#include "util/compat.h"
#include "utils/memutils.h"
#include "utils/tuplesort.h"

/*
 * One key's changes are linked in memory, about 130 bytes each.  The server
 * takes hours to change one row this often in a transaction, so a key that has
 * more belongs to many rows, and command ids alone put those in order.
 */
#define MAX_LINKED_CHANGES 250000

/* A sort key: three numbers, none negative, compared in this order. */
typedef struct Rank
{
	int64 major;
	int64 middle;
	int64 minor;
} Rank;

/* Says that an event is sorted at another rank than its own, or left out. */
typedef struct Move
{
	int64 arrival;
	bool dropped;
	Rank rank;
} Move;

/* The changes under one key, between two barriers. */
typedef struct KeyGroup
{
	int64 key;
	int section;
	int count;
	int allocated;
	Change *changes;
	int64 *arrivals;
	Rank floor; /* of the last change that has been placed */
} KeyGroup;

/* Records that are a rank and some bytes. */
typedef struct Sorter
{
	Tuplesortstate *sort;
	StringInfoData record; /* being put */
	bytea *current;		   /* as last got */
} Sorter;

static void
sorter_begin(Sorter *sorter)
{
	sorter->sort =
		tuplesort_begin_datum(BYTEAOID, ByteaLessOperator, InvalidOid, false,
							  work_mem, NULL, TUPLESORT_NONE);
	initStringInfo(&sorter->record);
	sorter->current = NULL;
}

/* Starts a record.  Its rank goes first, in the form that sorts as bytes. */
static void
sorter_start(Sorter *sorter, Rank rank)
{
	uint64 words[] = {pg_hton64(rank.major), pg_hton64(rank.middle),
					  pg_hton64(rank.minor)};

	sorter->record.len = VARHDRSZ;
	appendBinaryStringInfoNT(&sorter->record, (char *) words, sizeof(words));
}

/* Appends to the record that has been started. */
static void
sorter_add(Sorter *sorter, const void *data, size_t bytes)
{
	if (bytes > 0)
		appendBinaryStringInfoNT(&sorter->record, data, (int) bytes);
}

/* Hands the finished record to the sort. */
static void
sorter_put(Sorter *sorter)
{
	SET_VARSIZE(sorter->record.data, sorter->record.len);
	tuplesort_putdatum(sorter->sort, PointerGetDatum(sorter->record.data),
					   false);
}

/* The next record's bytes, unaligned and good until the next call, or NULL. */
static const char *
sorter_get(Sorter *sorter, Rank *rank)
{
	uint64 words[3];
	Datum record;
	bool isnull;

	CHECK_FOR_INTERRUPTS();
	if (sorter->current != NULL)
		pfree(sorter->current);
	sorter->current = NULL;
	if (!compat_tuplesort_copy_datum(sorter->sort, &record, &isnull))
		return NULL;
	sorter->current = (bytea *) DatumGetPointer(record);
	memcpy(words, VARDATA(sorter->current), sizeof(words));
	*rank = (Rank){(int64) pg_ntoh64(words[0]), (int64) pg_ntoh64(words[1]),
				   (int64) pg_ntoh64(words[2])};
	return VARDATA(sorter->current) + sizeof(words);
}

static int
compare_ranks(const void *a, const void *b)
{
	const Rank *x = a;
	const Rank *y = b;

	if (x->major != y->major)
		return x->major < y->major ? -1 : 1;
	if (x->middle != y->middle)
		return x->middle < y->middle ? -1 : 1;
	return (x->minor > y->minor) - (x->minor < y->minor);
}

static int
compare_barriers(const ListCell *a, const ListCell *b)
{
	return compare_ranks(lfirst(a), lfirst(b));
}

/* False for an event that no capture trigger has published. */
static bool
read_change(const PendingEvent *pending, Change *change)
{
	if (pending->note_kind != NOTE_CAPTURE ||
		pending->note_bytes != sizeof(Change))
		return false;
	memcpy(change, pending->note, sizeof(Change));
	return true;
}

/* Sorts the changes that have a key.  Returns barriers, by table and moment. */
static List *
sort_by_key(PendingCursor *in, Sorter *by_key)
{
	List *barriers = NIL;

	for (int64 arrival = 0; pending_cursor_next(in); arrival++)
	{
		const Event *event = &in->current.event;
		Change change;

		CHECK_FOR_INTERRUPTS();
		if (!read_change(&in->current, &change))
			continue;
		if (ChangeIsBarrier(&change))
		{
			barriers = lappend(barriers, palloc(sizeof(Rank)));
			*(Rank *) llast(barriers) =
				(Rank){change.table, change.moment, arrival};
		}
		else if (event->key != NULL)
		{
			uint64 key =
				hash_bytes_extended((const unsigned char *) event->key,
									(int) event->key_bytes, change.table);

			sorter_start(by_key,
						 (Rank){(int64) (key >> 1), change.moment, arrival});
			sorter_add(by_key, &change, sizeof(change));
			sorter_put(by_key);
		}
	}
	tuplesort_performsort(by_key->sort);
	list_sort(barriers, compare_barriers);
	return barriers;
}

/*
 * Counts the barriers that sort before a change, so that a table's changes get
 * the same number if no barrier lies between them.  It goes by place, since a
 * statement with a barrier inside it began earlier but is reported after it.
 */
static int
section_of(List *barriers, const Change *change, int64 arrival)
{
	Rank rank = {change->table, change->place, arrival};
	int low = 0;
	int high = list_length(barriers);

	while (low < high)
	{
		int middle = low + (high - low) / 2;

		if (compare_ranks(list_nth(barriers, middle), &rank) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Moves are sorted by the arrival of their events. */
static void
put_move(Sorter *moves, Move move)
{
	sorter_start(moves, (Rank){move.arrival});
	sorter_add(moves, &move, sizeof(move));
	sorter_put(moves);
}

/* Keeps a change at its place, unless its predecessor is at a later one. */
static void
place_change(KeyGroup *group, int index, Sorter *moves)
{
	Rank own = {group->changes[index].place, group->arrivals[index]};

	if (compare_ranks(&own, &group->floor) > 0)
		group->floor = own;
	else
	{
		group->floor.minor++;
		put_move(moves, (Move){.arrival = group->arrivals[index],
							   .rank = group->floor});
	}
	group->arrivals[index] = -1;
}

/* Places the changes that the group has gathered, and empties it. */
static void
place_group(KeyGroup *group, Sorter *moves, bool whole)
{
	int *order = palloc(group->count * sizeof(int));
	int length = group->count;

	for (int i = 0; i < group->count; i++)
		order[i] = i;
	if (whole && group->count > 1)
		length = key_history_order(group->changes, group->count, order);
	for (int i = 0; i < length; i++)
		place_change(group, order[i], moves);
	for (int i = 0; i < group->count; i++)
	{
		if (group->arrivals[i] >= 0)
			put_move(moves,
					 (Move){.arrival = group->arrivals[i], .dropped = true});
	}
	group->count = 0;
	pfree(order);
}

/* Changes come by moment, and stay so in the group. */
static void
add_to_group(KeyGroup *group, const Change *change, int64 arrival)
{
	if (group->count == group->allocated)
	{
		group->allocated *= 2;
		group->changes =
			repalloc(group->changes, group->allocated * sizeof(Change));
		group->arrivals =
			repalloc(group->arrivals, group->allocated * sizeof(int64));
	}
	group->changes[group->count] = *change;
	group->arrivals[group->count++] = arrival;
}

/* Goes through the changes key by key, and sorts the moves that they need. */
static void
find_moves(Sorter *by_key, List *barriers, Sorter *moves)
{
	KeyGroup group = {.key = -1,
					  .allocated = 1,
					  .changes = palloc(sizeof(Change)),
					  .arrivals = palloc(sizeof(int64))};
	bool whole = true;
	const char *data;
	Rank rank;

	while ((data = sorter_get(by_key, &rank)) != NULL)
	{
		Change change;
		int section;

		memcpy(&change, data, sizeof(change));
		section = section_of(barriers, &change, rank.minor);
		if (rank.major != group.key || section != group.section)
		{
			place_group(&group, moves, whole);
			if (rank.major != group.key)
				group.floor = (Rank){0};
			group.key = rank.major;
			group.section = section;
			whole = true;
		}
		else if (group.count == MAX_LINKED_CHANGES)
		{
			whole = false;
			place_group(&group, moves, whole);
		}
		add_to_group(&group, &change, rank.minor);
	}
	place_group(&group, moves, whole);
	tuplesort_performsort(moves->sort);
}

/* The next move, or one with arrival -1 once there are no more. */
static Move
next_move(Sorter *moves)
{
	Rank rank;
	const char *data = sorter_get(moves, &rank);
	Move move = {.arrival = -1};

	if (data != NULL)
		memcpy(&move, data, sizeof(move));
	return move;
}

/* Writes the struct, and then the bytes that its pointers lead to. */
static void
put_event(Sorter *by_place, Rank rank, const PendingEvent *pending)
{
	sorter_start(by_place, rank);
	sorter_add(by_place, pending, sizeof(PendingEvent));
	sorter_add(by_place, pending->note, pending->note_bytes);
	sorter_add(by_place, pending->event.key, pending->event.key_bytes);
	sorter_add(by_place, pending->event.headers, pending->event.headers_bytes);
	sorter_add(by_place, pending->event.payload, pending->event.payload_bytes);
	sorter_put(by_place);
}

/* Points a non-NULL field at the bytes that put_event wrote, and skips them. */
static void
relocate(const char **field, const char **data, size_t bytes)
{
	if (*field != NULL)
		*field = *data;
	*data += bytes;
}

/* Reads an event that put_event has written.  It points into the record. */
static PendingEvent
event_from(const char *data)
{
	PendingEvent pending;

	memcpy(&pending, data, sizeof(pending));
	data += sizeof(pending);
	relocate(&pending.note, &data, pending.note_bytes);
	relocate(&pending.event.key, &data, pending.event.key_bytes);
	relocate(&pending.event.headers, &data, pending.event.headers_bytes);
	relocate(&pending.event.payload, &data, pending.event.payload_bytes);
	return pending;
}

/* Reads the events once more, and sorts them into their final order. */
static void
sort_by_place(const PendingEvents *events, Sorter *moves, Sorter *by_place)
{
	Move move = next_move(moves);
	Moment latest_place = 0;
	PendingCursor cursor;

	pending_cursor_begin(&cursor, events);
	for (int64 arrival = 0; pending_cursor_next(&cursor); arrival++)
	{
		Rank rank = {latest_place, arrival};
		Change change;

		CHECK_FOR_INTERRUPTS();
		if (read_change(&cursor.current, &change))
			rank.major = change.place;
		latest_place = Max(latest_place, rank.major);

		if (move.arrival != arrival)
			put_event(by_place, rank, &cursor.current);
		else
		{
			if (!move.dropped)
				put_event(by_place, move.rank, &cursor.current);
			move = next_move(moves);
		}
	}
	pending_cursor_end(&cursor);
	tuplesort_performsort(by_place->sort);
}

/* A PendingArranger: at commit, copies the events in their final order. */
void
arrange_changes(Stream *stream, PendingCursor *in, PendingEvents *out)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext,
												  "stream_ring arranged events",
												  ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller_context = MemoryContextSwitchTo(context);
	Sorter by_key;
	Sorter moves;
	Sorter by_place;
	const char *data;
	Rank rank;

	sorter_begin(&by_key);
	sorter_begin(&moves);
	find_moves(&by_key, sort_by_key(in, &by_key), &moves);
	tuplesort_end(by_key.sort);

	sorter_begin(&by_place);
	sort_by_place(in->events, &moves, &by_place);
	tuplesort_end(moves.sort);

	MemoryContextSwitchTo(caller_context);
	while ((data = sorter_get(&by_place, &rank)) != NULL)
	{
		PendingEvent pending = event_from(data);

		pending_events_add(out, &pending);
	}
	tuplesort_end(by_place.sort);
	MemoryContextDelete(context);
}
