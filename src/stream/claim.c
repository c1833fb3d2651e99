/*
 * claim.c
 *	  Finding the free partition with the oldest work, and leasing it.
 *
 * The search reads the stream from the lowest position of any free partition,
 * and stops at the first event that one of them has yet to do.  Idle
 * partitions would keep that start low, so a claim moves those that have
 * fallen well behind up to what it found.  Workers never wait for each
 * other's partitions.
 */
#include "postgres.h"

#include "common/pg_prng.h"
#include "stream/claim.h"
#include "stream/floor.h"
#include "stream/lease.h"
#include "stream/upkeep.h"
#include "utils/snapmgr.h"

/* An idle partition is moved once it is this far behind, per partition. */
#define IDLE_EVENTS_PER_PARTITION 16
#define MIN_IDLE_EVENTS 1024

/* A claim that has an event reads at most this much further, or its share. */
#define MIN_LOOKAHEAD_EVENTS 4096

#define NOT_FREE MAX_SEQ

#define MAX_LEASE_ID ((UINT64CONST(1) << 53) / MAX_PARTITIONS - 1)

typedef struct Search
{
	OpenConsumer *open;
	Row *parts;
	int partitions;
	int64 after[MAX_PARTITIONS]; /* its position, or NOT_FREE */
	bool taken[MAX_PARTITIONS];	 /* locked, to be leased or moved */
	View view;
	Reader reader;
} Search;

static bool
try_lock(Search *search, int part, LOCKMODE mode)
{
	LOCKTAG tag = consumer_lock_tag(search->open->stream,
									search->open->rows.head.name, part);

	return LockAcquire(&tag, mode, false, true) != LOCKACQUIRE_NOT_AVAIL;
}

static void
unlock(Search *search, int part, LOCKMODE mode)
{
	LOCKTAG tag = consumer_lock_tag(search->open->stream,
									search->open->rows.head.name, part);

	LockRelease(&tag, mode, false);
}

/* Lock a partition, if it is still as the search saw it. */
static bool
take_partition(Search *search, int part)
{
	Row *seen = &search->parts[part];
	Row row;

	if (!try_lock(search, part, ExclusiveLock))
		return false;
	if (catalog_fetch(&search->open->catalog, seen->name, part, &row) &&
		ItemPointerEquals(&row.tid, &seen->tid) &&
		row.f.acked_seq == seen->f.acked_seq && row.f.lease == seen->f.lease &&
		row.f.leased_until == seen->f.leased_until)
		return true;
	unlock(search, part, ExclusiveLock);
	return false;
}

static bool
is_unlocked(Search *search, int part)
{
	if (!try_lock(search, part, ShareLock))
		return false;
	unlock(search, part, ShareLock);
	return true;
}

static void
begin_search(Search *search, OpenConsumer *open)
{
	memset(search->taken, false, sizeof(search->taken));
	search->open = open;
	search->parts = open->rows.parts;
	search->partitions = open->rows.head.f.partitions;
	upkeep_view(&search->view, open->stream);
}

/* Start reading at the lowest free partition.  False if none is free. */
static bool
begin_reading(Search *search, Snapshot snapshot)
{
	int64 lowest = NOT_FREE;

	for (int part = 0; part < search->partitions; part++)
	{
		const ConsumerRow *row = &search->parts[part].f;
		bool free =
			row->leased_until <= search->view.now &&
			!partition_is_exhausted(&search->view, &search->open->rows, row);

		search->after[part] = free ? row->acked_seq : NOT_FREE;
		lowest = Min(lowest, search->after[part]);
	}
	if (lowest == NOT_FREE)
		return false;
	reader_begin(&search->reader, &search->view, snapshot, lowest);
	reader_want(&search->reader, search->partitions, search->after);
	return true;
}

/* Read on to an event that a free partition has yet to do; -1 at the end. */
static int
next_work(Search *search)
{
	if (reader_next_open(&search->reader, MAX_SEQ, false))
		return search->reader.part;
	reader_finish_gap(&search->reader);
	return -1;
}

/*
 * The search has crossed a gap, which may have held only events that were
 * done.  Returns how many are newly lost; with report, writes them down.
 */
static int64
count_loss(Search *search, const bool *taken, bool report)
{
	OpenConsumer *open = search->open;
	const Row *head = &open->rows.head;
	Consumer rows = open->rows;
	Progress progress;
	View view;

	upkeep_view(&view, open->stream);
	progress_measure(&view, &open->catalog, &rows, taken, &progress);
	if (progress.lag.lost > 0 && report && head->f.skip_gaps)
	{
		LOCKTAG tag = consumer_lock_tag(open->stream, head->name, PART_GAPS);
		int64 reported = rows.gaps.f.done_events;
		Row gaps;

		/* Another worker may be reporting the same loss. */
		LockAcquire(&tag, ExclusiveLock, false, false);
		catalog_fetch(&open->catalog, head->name, PART_GAPS, &gaps);
		progress.lag.lost =
			Max(0, progress.lag.lost - (gaps.f.done_events - reported));
		progress_add_gaps(&view, head, progress.loss_after + 1, view.last_seq,
						  progress.lag.lost, gaps.gaps);
		gaps.f.done_events += progress.lag.lost;
		gaps.f.lost_events =
			Max(gaps.f.lost_events,
				window_used(&view.window, head->f.acked_seq + 1,
							gaps.f.acked_seq)) +
			window_used(&view.window,
						Max(head->f.acked_seq, gaps.f.acked_seq) + 1,
						view.last_seq);
		gaps.f.acked_seq = Max(gaps.f.acked_seq, view.last_seq);
		catalog_store(&open->catalog, &gaps);
	}
	return progress.lag.lost;
}

/* No free partition has work up to seq.  Take those that are to move there. */
static void
take_idle(Search *search, int64 seq)
{
	const Range *gap = &search->reader.gap;
	int64 below = Max(seq - Max(MIN_IDLE_EVENTS,
								IDLE_EVENTS_PER_PARTITION * search->partitions),
					  gap->count > 0 ? gap->last : 0);

	for (int part = 0; part < search->partitions; part++)
		if (!search->taken[part] && search->after[part] < below)
			search->taken[part] = take_partition(search, part);
}

static void
bury_exhausted(Search *search)
{
	for (int part = 0; part < search->partitions; part++)
	{
		Row *row = &search->parts[part];

		if (!partition_is_exhausted(&search->view, &search->open->rows,
									&row->f) ||
			search->open->rows.head.dead_letter == NULL ||
			!take_partition(search, part))
			continue;
		if (lease_can_bury(search->open, &search->view, row, true))
			lease_advance(search->open, row, row->f.lease_last_seq, 1);
		else
			unlock(search, part, ExclusiveLock);
	}
}

/* Deliver the reader's event and the partition's next ones, under a new lease.
 */
static void
grant_lease(Search *search, int part, int64 missed, Lease *lease,
			Delivery *delivery)
{
	Row *row = &search->parts[part];
	Reader *reader = &search->reader;
	int64 last_seq;
	int64 bytes = 0;

	if (row->f.lease != 0)
	{
		row->f.retry_through = Max(row->f.retry_through, row->f.lease_last_seq);
		row->last_error = LEASE_EXPIRED_ERROR;
	}
	if (reader->seq <= row->f.retry_through)
		delivery->max_events = 1;
	else
		row->f.attempts = 0;
	/* The event that failed alone was evicted, and this is another. */
	if (row->f.lease_events == 1 && reader->seq != row->f.lease_last_seq)
		row->f.attempts = Min(row->f.attempts, 1);
	lease->id = row->f.lease =
		(int64) pg_prng_uint64_range(&pg_global_prng_state, 1, MAX_LEASE_ID) *
			MAX_PARTITIONS +
		part;
	lease->attempt = ++row->f.attempts;

	delivery->events = 0;
	delivery->max_events = Min(delivery->max_events, PG_INT32_MAX);
	last_seq = reader->seq + Max(MIN_LOOKAHEAD_EVENTS,
								 2 * delivery->max_events * search->partitions);
	for (int other = 0; other < search->partitions; other++)
		search->after[other] = other == part ? 0 : NOT_FREE;
	reader->gap.count = 0;
	do
	{
		bytes += reader->event.key_bytes + reader->event.payload_bytes;
		if (delivery->events > 0 && bytes > delivery->max_bytes)
			break;
		delivery->emit(delivery->sink, reader,
					   delivery->events++ == 0 ? missed : 0);
		row->f.lease_last_seq = reader->seq;
	} while (delivery->events < delivery->max_events &&
			 reader_next_open(reader, last_seq, true));
	row->f.lease_events = (int32) delivery->events;
}

/* Feed depth_history, for which the rows are at hand here. */
static void
count_drain(Search *search, int64 events)
{
	const Consumer *rows = &search->open->rows;
	int64 left = window_used(&search->view.window, rows->head.f.acked_seq + 1,
							 search->view.committed_seq) -
				 rows->gaps.f.done_events - events;

	for (int part = 0; part < search->partitions; part++)
		left -= search->parts[part].f.done_events;
	consumer_count_ack(search->open, events, Max(0, left));
}

void
claim_events(OpenConsumer *open, int64 usecs, Lease *lease, Delivery *delivery)
{
	Search search;
	Reader *reader = &search.reader;
	int64 lost = 0;
	int64 position;
	int part;

	catalog_load_rest(&open->catalog, &open->rows);
	begin_search(&search, open);
	bury_exhausted(&search);
	if (!begin_reading(&search, GetActiveSnapshot()))
		return;

	while ((part = next_work(&search)) >= 0 && !take_partition(&search, part))
		search.after[part] = NOT_FREE;
	if (part >= 0)
		search.taken[part] = true;
	position = part >= 0 ? window_position(&search.view.window, reader->seq - 1)
						 : reader_position(reader);
	take_idle(&search, position);

	if (reader->gap.count > 0)
		lost = count_loss(&search, search.taken, part >= 0);
	if (lost > 0 && !open->rows.head.f.skip_gaps)
		deliver_report_gap(&search.view,
						   &(Range){reader->gap.first, reader->gap.last, lost},
						   open->rows.head.name);

	/* With no event to report a loss on, leave it for the next claim to meet.
	 */
	for (int idle = 0; idle < search.partitions; idle++)
		if (search.taken[idle] && idle != part && (part >= 0 || lost == 0))
			lease_advance(open, &search.parts[idle], position, 0);
	if (part >= 0)
	{
		Row *row = &search.parts[part];

		/* Its events before this one, if it had any, are gone and counted. */
		row->f.acked_seq = position;
		row->f.leased_until = search.view.now + usecs;
		grant_lease(&search, part, lost, lease, delivery);
		lease_store(open, row);
		count_drain(&search, delivery->events);
	}
	reader_end(reader);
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

	begin_search(&search, open);
	for (part = 0; part < search.partitions; part++)
	{
		const Row *row = &search.parts[part];

		if (partition_is_exhausted(&search.view, &open->rows, &row->f))
		{
			if (is_unlocked(&search, part) &&
				lease_can_bury(open, &search.view, row, false))
				return true;
			/* Nothing says when the dead-letter stream has room again. */
			*retry_at = Min(*retry_at, search.view.now + USECS_PER_SEC);
		}
		else if (row->f.leased_until > search.view.now)
			*retry_at = Min(*retry_at, row->f.leased_until);
	}
	if (!begin_reading(&search, NULL))
		return false;

	while ((part = next_work(&search)) >= 0 && !is_unlocked(&search, part))
		search.after[part] = NOT_FREE;
	reader_end(&search.reader);
	return part >= 0 ||
		   (search.reader.gap.count > 0 && !open->rows.head.f.skip_gaps &&
			count_loss(&search, NULL, false) > 0);
}
