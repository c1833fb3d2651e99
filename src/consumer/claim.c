/*
 * claim.c
 *	  Leasing the free partition with the oldest work.
 *
 * A claim stores its lease first, then settles any loss that it crossed, and
 * only then hands events out, so no event is both delivered and counted lost.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "consumer/claim.h"
#include "consumer/lease.h"
#include "consumer/search.h"
#include "log/upkeep.h"
#include "utils/snapmgr.h"

#include "util/fault.h"

/* A claim that has an event reads at most this much further, or its share. */
#define MIN_LOOKAHEAD_EVENTS 4096

#define MAX_CLAIM_TRIES 3

#define MAX_LEASE_ID ((UINT64CONST(1) << 53) / MAX_PARTITIONS - 1)

typedef struct Claimed
{
	int64 seq;
	TimestampTz published_at;
	int bytes;
	char data[FLEXIBLE_ARRAY_MEMBER]; /* the event, encoded */
} Claimed;

static void
bury_exhausted(Search *search)
{
	for (int part = 0; part < search->partitions; part++)
	{
		Row *row = &search->parts[part];

		if (!partition_is_exhausted(&search->copy, &search->open->rows,
									&row->f) ||
			search->open->rows.head.dead_letter == NULL ||
			!search_take(search, part))
			continue;
		if (lease_can_bury(search->open, &search->copy, row, true))
			lease_advance(search->open, row, row->f.lease_last_seq, 1);
		else
			search_unlock(search, part, ExclusiveLock);
	}
}

/* Start a new lease on the partition of the reader's event. */
static void
begin_lease(Row *row, int64 seq, TimestampTz until)
{
	if (row->f.lease != 0)
	{
		row->f.retry_through = Max(row->f.retry_through, row->f.lease_last_seq);
		row->last_error = LEASE_EXPIRED_ERROR;
	}
	if (seq > row->f.retry_through)
		row->f.attempts = 0;
	/* The event that failed alone was evicted, and this is another. */
	if (row->f.lease_events == 1 && seq != row->f.lease_last_seq)
		row->f.attempts = Min(row->f.attempts, 1);
	row->f.attempts++;
	row->f.lease =
		(int64) pg_prng_uint64_range(&pg_global_prng_state, 1, MAX_LEASE_ID) *
			MAX_PARTITIONS +
		row->f.part;
	row->f.leased_until = until;
}

/* Copy the reader's event and its partition's next ones: a list of Claimed. */
static List *
gather_events(Search *search, int part, const Delivery *delivery)
{
	Reader *reader = &search->reader;
	int64 max_events =
		reader->current.seq <= search->parts[part].f.retry_through
			? 1
			: Min(delivery->max_events, PG_INT32_MAX);
	int64 last_seq =
		reader->current.seq +
		Max(MIN_LOOKAHEAD_EVENTS, 2 * max_events * search->partitions);
	int64 bytes = 0;
	List *events = NIL;

	for (int other = 0; other < search->partitions; other++)
		search->after[other] = other == part ? 0 : NOT_FREE;
	reader->gap.count = 0;
	do
	{
		Claimed *claimed;
		size_t encoded = event_bytes(&reader->current.event);

		bytes += reader->current.event.key_bytes +
				 reader->current.event.payload_bytes;
		if (events != NIL && bytes > delivery->max_bytes)
			break;
		claimed = palloc(offsetof(Claimed, data) + encoded);
		claimed->seq = reader->current.seq;
		claimed->published_at = reader->current.published_at;
		claimed->bytes = event_encode(&reader->current.event, claimed->data);
		events = lappend(events, claimed);
	} while (list_length(events) < max_events &&
			 reader_next_open(reader, last_seq, true));
	return events;
}

/*
 * Store a lease on the events, and return those that it keeps.  Until it is
 * stored, no other worker can know that they are in hand, and may count them
 * lost if they are evicted.  So those that are must be lost in earnest.
 */
static List *
store_lease(Search *search, Row *row, List *events)
{
	while (events != NIL)
	{
		int64 first_seq = ((Claimed *) linitial(events))->seq;
		int evicted = 0;

		/* Its earlier events, if it had any, are gone. */
		row->f.acked_seq = state_position(&search->copy.state, first_seq - 1);
		row->f.lease_last_seq = ((Claimed *) llast(events))->seq;
		row->f.lease_events = list_length(events);
		FAULT_POINT("lease_store");
		catalog_store(&search->open->catalog, row);

		copy_take_for_reading(&search->copy, search->open->stream);
		while (evicted < list_length(events) &&
			   ((Claimed *) list_nth(events, evicted))->seq <
				   search->copy.state.hot.tail.seq)
			evicted++;
		if (evicted == 0)
			break;
		search->crossing.gap.first = search->crossing.gap.count > 0
										 ? search->crossing.gap.first
										 : first_seq;
		search->crossing.gap.last =
			((Claimed *) list_nth(events, evicted - 1))->seq;
		search->crossing.gap.count += evicted;
		events = list_delete_first_n(events, evicted);
	}
	return events;
}

/* Returns its events; none, and no lease, if all were evicted meanwhile. */
static List *
lease_partition(Search *search, int part, int64 usecs, const Delivery *delivery)
{
	Row *row = &search->parts[part];
	Row before = *row;
	List *events;

	begin_lease(row, search->reader.current.seq, search->copy.now + usecs);
	events = store_lease(search, row, gather_events(search, part, delivery));
	if (events == NIL)
	{
		before.tid = row->tid;
		*row = before;
		catalog_store(&search->open->catalog, row);
	}
	return events;
}

static void
emit_events(Search *search, List *events, int64 missed, Delivery *delivery)
{
	Reader *reader = &search->reader;
	ListCell *cell;

	foreach(cell, events)
	{
		const Claimed *claimed = lfirst(cell);

		reader->current.seq = claimed->seq;
		reader->current.published_at = claimed->published_at;
		event_decode(claimed->data, claimed->data + claimed->bytes,
					 &reader->current.event);
		delivery->emit(delivery->sink, &reader->current,
					   foreach_current_index(cell) == 0 ? missed : 0);
	}
}

/* Feed depth_history, for which the rows are at hand here. */
static void
count_drain(Search *search, int64 events)
{
	const Consumer *rows = &search->open->rows;
	int64 left = state_used(&search->copy.state, rows->head.f.acked_seq + 1,
							search->copy.committed_seq) -
				 rows->gaps.f.done_events - events;

	for (int part = 0; part < search->partitions; part++)
		left -= search->parts[part].f.done_events;
	consumer_count_ack(search->open, events, Max(0, left));
}

/* Returns false if eviction took the events that it found. */
static bool
try_claim(OpenConsumer *open, int64 usecs, Lease *lease, Delivery *delivery)
{
	const Row *head = &open->rows.head;
	Search search;
	List *events = NIL;
	int64 lost;
	int64 position;
	int part;

	catalog_load_rest(&open->catalog, &open->rows);
	search_begin(&search, open);
	search_note_unused(&search);
	bury_exhausted(&search);
	if (!search_begin_reading(&search, GetActiveSnapshot()))
		return true;

	part = search_take_work(&search, &position);
	if (part >= 0)
	{
		if ((events = lease_partition(&search, part, usecs, delivery)) == NIL)
			return false;
		search.crossing.taken[part] = false;
		*lease =
			(Lease){search.parts[part].f.lease, search.parts[part].f.attempts};
	}
	lost = search_count_loss(
		&search, part >= 0 ? search.parts[part].f.acked_seq : position,
		part >= 0 && head->f.skip_gaps);
	if (lost > 0 && !head->f.skip_gaps)
		deliver_report_gap(
			&search.copy,
			&(Range){search.crossing.gap.first, search.crossing.gap.last, lost},
			head->name, true);

	/* With no event to report a loss on, leave it for the next claim to meet.
	 */
	if (part >= 0 || lost == 0)
		search_advance_idle(&search, position);
	emit_events(&search, events, lost, delivery);
	if (part >= 0)
		count_drain(&search, list_length(events));
	reader_end(&search.reader);
	return true;
}

void
claim_events(OpenConsumer *open, int64 usecs, Lease *lease, Delivery *delivery)
{
	for (int tries = 1;
		 !try_claim(open, usecs, lease, delivery) && tries < MAX_CLAIM_TRIES;
		 tries++)
		;
}

/* Write down the loss that a claim would meet, and move past nothing else. */
int64
claim_skip_gap(OpenConsumer *open)
{
	Search search;
	int64 lost;
	int64 position;
	int part;

	catalog_load_rest(&open->catalog, &open->rows);
	search_begin(&search, open);
	if (!search_begin_reading(&search, NULL))
		return 0;
	part = search_take_work(&search, &position);
	lost = search_count_loss(&search, position, true);

	/* A partition that is past the gap keeps its count of attempts. */
	if (part >= 0 && search.after[part] >= search.crossing.gap.last)
		search.crossing.taken[part] = false;
	if (search.crossing.gap.count > 0)
		search_advance_idle(&search, position);
	reader_end(&search.reader);
	return lost;
}

/*
 * Would a claim now return events or an error, or move a dead letter?  If
 * not, lower *retry_at to when a lease or a delay ends.
 */
bool
claim_is_possible(OpenConsumer *open, TimestampTz *retry_at)
{
	Search search;
	int part;

	search_begin(&search, open);
	for (part = 0; part < search.partitions; part++)
	{
		const Row *row = &search.parts[part];

		if (partition_is_exhausted(&search.copy, &open->rows, &row->f))
		{
			if (search_is_unlocked(&search, part, retry_at) &&
				lease_can_bury(open, &search.copy, row, false))
				return true;
			/* Nothing says when the dead-letter stream has room again. */
			*retry_at = Min(*retry_at, search.copy.now + USECS_PER_SEC);
		}
		else if (row->f.leased_until > search.copy.now)
			*retry_at = Min(*retry_at, row->f.leased_until);
	}
	if (!search_begin_reading(&search, NULL))
		return false;

	while ((part = search_next_work(&search)) >= 0 &&
		   !search_is_unlocked(&search, part, retry_at))
		search.after[part] = NOT_FREE;
	reader_end(&search.reader);
	if (part >= 0 || search.crossing.gap.count == 0 ||
		open->rows.head.f.skip_gaps)
		return part >= 0;

	for (part = 0; part < search.partitions; part++)
		search.crossing.taken[part] =
			search.after[part] < search.crossing.gap.last &&
			search_is_unlocked(&search, part, retry_at);
	return search_count_loss(&search, reader_position(&search.reader), false) >
		   0;
}
