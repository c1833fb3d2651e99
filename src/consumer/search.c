/*
 * search.c
 *	  Finding the free partition with the oldest work.
 *
 * The search reads the stream from the lowest position of any free partition,
 * and stops at the first event that one of them has yet to do.  Idle
 * partitions would keep that start low, so a claim moves those that have
 * fallen well behind up to what it found.  Workers never wait for each
 * other's partitions.
 */
#include "postgres.h"

#include "log/ack_horizon.h"
#include "consumer/lease.h"
#include "consumer/search.h"
#include "log/upkeep.h"

/* An idle partition is moved once it is this far behind, per partition. */
#define IDLE_EVENTS_PER_PARTITION 16
#define MIN_IDLE_EVENTS 1024

#define LOCKED_RETRY_USECS (USECS_PER_SEC / 2)

static bool
try_lock(Search *search, int part, LOCKMODE mode)
{
	return consumer_lock(search->open->stream, search->open->rows.head.name,
						 part, mode, false);
}

void
search_unlock(Search *search, int part, LOCKMODE mode)
{
	consumer_unlock(search->open->stream, search->open->rows.head.name, part,
					mode);
}

/* Lock a partition, if it is still as the search saw it. */
bool
search_take(Search *search, int part)
{
	Row *seen = &search->parts[part];
	Row row;

	if (!try_lock(search, part, ExclusiveLock))
		return false;
	ack_horizon_moving(search->open->stream, PG_INT64_MAX, true);
	if (catalog_fetch(&search->open->catalog, seen->name, part, &row) &&
		ItemPointerEquals(&row.tid, &seen->tid) &&
		row.f.acked_seq == seen->f.acked_seq && row.f.lease == seen->f.lease &&
		row.f.leased_until == seen->f.leased_until)
		return true;
	search_unlock(search, part, ExclusiveLock);
	return false;
}

/* An error or a rollback to a savepoint can unlock it without waking anyone. */
bool
search_is_unlocked(Search *search, int part, TimestampTz *retry_at)
{
	if (!try_lock(search, part, ShareLock))
	{
		*retry_at = Min(*retry_at, search->copy.now + LOCKED_RETRY_USECS);
		return false;
	}
	search_unlock(search, part, ShareLock);
	return true;
}

void
search_begin(Search *search, OpenConsumer *open)
{
	search->crossing = (Crossing){0};
	search->open = open;
	search->parts = open->rows.parts;
	search->partitions = open->rows.head.f.partitions;
	copy_take_for_reading(&search->copy, open->stream);
}

/* Start reading at the lowest free partition.  False if none is free. */
bool
search_begin_reading(Search *search, Snapshot snapshot)
{
	int64 lowest = NOT_FREE;

	for (int part = 0; part < search->partitions; part++)
	{
		const ConsumerRow *row = &search->parts[part].f;
		bool free =
			row->leased_until <= search->copy.now &&
			!partition_is_exhausted(&search->copy, &search->open->rows, row);

		search->after[part] = free ? row->acked_seq : NOT_FREE;
		lowest = Min(lowest, search->after[part]);
	}
	if (lowest == NOT_FREE)
		return false;
	reader_begin(&search->reader, &search->copy, snapshot, lowest);
	reader_want(&search->reader, search->partitions, search->after);
	return true;
}

/* Read on to an event that a free partition has yet to do; -1 at the end. */
int
search_next_work(Search *search)
{
	bool found = reader_next_open(&search->reader, MAX_SEQ, false);

	if (!found)
		reader_finish_gap(&search->reader);
	search->crossing.gap = search->reader.gap;
	return found ? search->reader.part : -1;
}

/* A loss, less the dropped events that the search has yet to reach. */
static Range
loss_up_to(StateCopy *copy, const Consumer *rows, const Progress *progress,
		   int64 position)
{
	const LossList *listed = rows->gaps.gaps;

	/* Of evicted events, only the count knows which were done. */
	int64 after_seq = Max(position, copy->state.hot.tail.seq - 1);
	Lag ahead;

	/* What another worker has reported further on is not in the count. */
	if (rows->gaps.f.done_events > 0 && listed->length > 0)
		after_seq =
			Max(after_seq, listed->losses[listed->length - 1].range.last);
	copy_measure(copy, after_seq, &ahead);
	return (Range){progress->loss_after + 1, after_seq,
				   Max(0, progress->lag.lost - ahead.lost)};
}

/*
 * The search may have crossed a gap, which may have held only events that
 * were done.  Returns how many are newly lost; with report, writes them down.
 */
int64
search_count_loss(Search *search, int64 position, bool report)
{
	OpenConsumer *open = search->open;
	const Row *head = &open->rows.head;
	Consumer rows = open->rows;
	Progress progress;
	StateCopy copy;
	Range loss;
	ConsumerRow *gaps = &rows.gaps.f;
	int64 reported;

	if (search->crossing.gap.count == 0)
		return 0;

	/* A claim that began before a trim must see it, if it is reported. */
	if (report)
		upkeep_stream(open->stream, true);
	copy_take_for_reading(&copy, open->stream);
	progress_measure(&copy, &open->catalog, &rows, &search->crossing,
					 &progress);
	loss = loss_up_to(&copy, &rows, &progress, position);
	if (loss.count == 0 || !report)
		return loss.count;

	/* Another worker may be reporting the same loss. */
	reported = rows.gaps.f.done_events;
	consumer_lock(open->stream, head->name, PART_GAPS, ExclusiveLock, true);
	catalog_fetch(&open->catalog, head->name, PART_GAPS, &rows.gaps);
	loss.count = Max(0, loss.count - (gaps->done_events - reported));
	progress_add_gaps(&copy, head, loss.first, loss.last, loss.count,
					  rows.gaps.gaps);
	gaps->done_events += loss.count;
	gaps->counted_through +=
		Min(loss.count, progress.doubt) + progress_found_unused(&copy, &rows);
	gaps->acked_seq = Max(gaps->acked_seq, copy.last_seq);
	gaps->lost_events =
		state_used(&copy.state, head->f.acked_seq + 1, gaps->acked_seq);
	catalog_store(&open->catalog, &rows.gaps);
	return loss.count;
}

/*
 * Write down that numbers which were reported lost are unused after all,
 * before the stream merges the range that says so.
 */
void
search_note_unused(Search *search)
{
	OpenConsumer *open = search->open;
	Consumer *rows = &open->rows;
	int64 unused;

	if (progress_found_unused(&search->copy, rows) == 0 ||
		!try_lock(search, PART_GAPS, ExclusiveLock))
		return;
	catalog_fetch(&open->catalog, rows->head.name, PART_GAPS, &rows->gaps);
	unused = progress_found_unused(&search->copy, rows);
	rows->gaps.f.counted_through += unused;
	rows->gaps.f.lost_events -= unused;
	catalog_store(&open->catalog, &rows->gaps);
}

/* No free partition has work up to seq.  Take those that are to move there. */
static void
take_idle(Search *search, int64 seq)
{
	const Range *gap = &search->crossing.gap;
	int64 below = Max(seq - Max(MIN_IDLE_EVENTS,
								IDLE_EVENTS_PER_PARTITION * search->partitions),
					  gap->count > 0 ? gap->last : 0);

	for (int part = 0; part < search->partitions; part++)
		if (!search->crossing.taken[part] && search->after[part] < below)
			search->crossing.taken[part] = search_take(search, part);
}

/*
 * Take the free partition with the oldest work, or -1, and the idle ones.
 * *position is where no free partition has work before.
 */
int
search_take_work(Search *search, int64 *position)
{
	Reader *reader = &search->reader;
	int part;

	while ((part = search_next_work(search)) >= 0 && !search_take(search, part))
		search->after[part] = NOT_FREE;
	if (part >= 0)
		search->crossing.taken[part] = true;
	*position =
		part >= 0 ? state_position(&search->copy.state, reader->current.seq - 1)
				  : reader_position(reader);
	take_idle(search, *position);
	return part;
}

void
search_advance_idle(Search *search, int64 position)
{
	for (int part = 0; part < search->partitions; part++)
		if (search->crossing.taken[part])
			lease_advance(search->open, &search->parts[part], position, 0);
}
