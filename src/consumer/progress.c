/*
 * progress.c
 *	  How far a consumer has come: its lag and its loss.
 *
 * Eviction tells no consumer anything.  Loss is worked out on demand from
 * the consumer's position, and written to its rows when it moves past it.
 *
 * Nobody knows which partition an evicted event belonged to, so a shared
 * consumer's loss is found by counting: every number since its start is done,
 * still to do, or lost.  Events are only read where partitions are at
 * different positions.
 */
#include "postgres.h"

#include <math.h>

#include "consumer/progress.h"
#include "read/reader.h"

/* drain_rate is an exponential average with this time constant. */
#define DRAIN_SECONDS 10.0

/* How often a loss is measured again before it is believed. */
#define LOSS_RECHECKS 3

#define NO_GAP PG_INT64_MAX

static bool
partition_is_leased(const ConsumerRow *part, TimestampTz now)
{
	return part->lease != 0 && part->leased_until > now;
}

/* Has the partition's next event failed alone, at its last attempt? */
bool
partition_is_exhausted(const StateCopy *copy, const Consumer *consumer,
					   const ConsumerRow *part)
{
	return part->lease_events == 1 &&
		   part->attempts >= consumer->head.f.max_attempts &&
		   !partition_is_leased(part, copy->now) &&
		   part->lease_last_seq >= copy->state.hot.tail.seq;
}

static double
decay(TimestampTz from, TimestampTz to)
{
	return exp(-Min(100.0, (double) Max(0, to - from) / USECS_PER_SEC /
							   DRAIN_SECONDS));
}

void
progress_note_ack(ConsumerRow *row, int64 events, TimestampTz now)
{
	row->drain_rate = row->drain_rate * decay(row->last_ack_at, now) +
					  (double) events / DRAIN_SECONDS;
	row->last_ack_at = now;
}

/* A time that no event after a position precedes; before is one already. */
TimestampTz
progress_unread_since(const StateCopy *copy, const Lag *lag, TimestampTz before)
{
	if (lag->lost > 0)
		return before;
	if (lag->events > 0)
		return lag->first_time;
	return copy->end.pos == copy->state.hot.head.pos ? copy->state.hot.head_time
													 : before;
}

static int64
lowest_acked(const Consumer *consumer)
{
	int64 lowest = PG_INT64_MAX;

	for (int part = 0; part < consumer->head.f.partitions; part++)
		lowest = Min(lowest, consumer->parts[part].f.acked_seq);
	return lowest;
}

/* The position before the consumer's oldest unacknowledged event. */
int64
progress_position(StateCopy *copy, const Consumer *consumer)
{
	int partitions = consumer->head.f.partitions;
	int64 acked[MAX_PARTITIONS];
	int64 position;
	Reader reader;

	if (partitions == 0)
		return consumer->head.f.acked_seq;

	for (int part = 0; part < partitions; part++)
		acked[part] = consumer->parts[part].f.acked_seq;
	reader_begin(&reader, copy, NULL, lowest_acked(consumer));
	reader_want(&reader, partitions, acked);
	position = reader_next_open(&reader, MAX_SEQ, false)
				   ? state_position(&copy->state, reader.current.seq - 1)
				   : reader_position(&reader);
	reader_end(&reader);
	return Max(position, lowest_acked(consumer));
}

/*
 * Count the retained events that no partition has acknowledged or has under
 * lease, up to the furthest partition.  Returns that one's position.
 */
static int64
count_untouched(StateCopy *copy, const Consumer *consumer, int64 after_seq,
				TimestampTz now, int64 *events)
{
	int partitions = consumer->head.f.partitions;
	int64 through[MAX_PARTITIONS];
	int64 highest = after_seq;
	Reader reader;

	for (int part = 0; part < partitions; part++)
	{
		const ConsumerRow *row = &consumer->parts[part].f;

		through[part] = partition_is_leased(row, now) ? row->lease_last_seq
													  : row->acked_seq;
		highest = Max(highest, through[part]);
	}
	reader_begin(&reader, copy, NULL, after_seq);
	reader_want(&reader, partitions, through);
	while (reader_next_open(&reader, highest, false))
		(*events)++;
	reader_end(&reader);
	return highest;
}

/* Numbers that were in use at the last report of loss, and no longer are. */
int64
progress_found_unused(const StateCopy *copy, const Consumer *consumer)
{
	const ConsumerRow *gaps = &consumer->gaps.f;

	return Max(0, gaps->lost_events - state_used(&copy->state,
												 consumer->head.f.acked_seq + 1,
												 gaps->acked_seq));
}

static void
measure_shared(StateCopy *copy, const Consumer *consumer, int64 gap_after,
			   Progress *progress)
{
	const ConsumerRow *head = &consumer->head.f;
	const ConsumerRow *gaps = &consumer->gaps.f;
	int64 reported = gaps->done_events;
	TimestampTz now = copy->now;
	Lag *lag = &progress->lag;
	Lag all;
	int64 done = 0;
	int64 left = 0;
	int64 lost = 0;

	for (int part = 0; part < head->partitions; part++)
	{
		const ConsumerRow *row = &consumer->parts[part].f;

		done += row->done_events;
		left += partition_is_leased(row, now) ? row->lease_events : 0;
	}

	progress->acked_seq = progress_position(copy, consumer);
	copy_measure(copy, progress->acked_seq, lag);
	copy_measure(copy, lowest_acked(consumer), &all);
	if (gap_after != NO_GAP || all.lost > 0 || reported > 0)
	{
		int64 furthest =
			count_untouched(copy, consumer, progress->acked_seq, now, &left);
		Lag rest;

		copy_measure(copy, furthest, &rest);
		lost = state_used(&copy->state, head->acked_seq + 1, furthest) - done -
			   left + rest.lost;
		left += rest.events;

		/* What may have been reported in excess is no credit. */
		lost += gaps->counted_through + progress_found_unused(copy, consumer);
		progress->doubt = state_doubt(&copy->state, furthest);
		if (copy->state.hot.tail.seq - 1 > furthest)
			progress->doubt +=
				state_doubt(&copy->state, copy->state.hot.tail.seq - 1);
	}
	else
		left = Max(
			0, state_used(&copy->state, head->acked_seq + 1, copy->last_seq) -
				   done);

	left = Min(left, lag->events);
	lag->bytes = left > 0 ? (int64) ((double) lag->bytes * (double) left /
									 (double) lag->events)
						  : 0;
	lag->events = left;
	lag->lost = Max(0, lost - reported);
	progress->lost_events = head->lost_events + reported + lag->lost;
	if (lag->lost > 0)
	{
		const LossList *list = consumer->gaps.gaps;

		/* The new loss follows the last one, unless a lease on that failed. */
		progress->acked_seq = lowest_acked(consumer);
		progress->loss_after = Min(progress->acked_seq, gap_after);
		if (reported > 0 && list->length > 0)
		{
			int64 listed = Max(progress->loss_after,
							   list->losses[list->length - 1].range.last);

			copy_measure(copy, listed, &all);
			if (all.lost >= lag->lost)
				progress->loss_after = listed;
		}
	}
}

static void
measure(StateCopy *copy, const Consumer *consumer, int64 gap_after,
		Progress *progress)
{
	const ConsumerRow *head = &consumer->head.f;

	*progress =
		(Progress){.acked_seq = head->acked_seq,
				   .loss_after = Max(head->acked_seq, head->counted_through)};
	if (head->partitions > 0)
		measure_shared(copy, consumer, gap_after, progress);
	else
	{
		Lag uncounted;

		copy_measure(copy, head->acked_seq, &progress->lag);
		if (head->counted_through > head->acked_seq)
		{
			copy_measure(copy, head->counted_through, &uncounted);
			progress->lag.lost = uncounted.lost;
		}
		progress->lost_events = head->lost_events + progress->lag.lost;
	}

	for (int part = PART_HEAD; part < head->partitions; part++)
	{
		const ConsumerRow *row =
			part == PART_HEAD ? head : &consumer->parts[part].f;

		progress->last_ack_at = Max(progress->last_ack_at, row->last_ack_at);
		progress->drain_rate +=
			row->drain_rate * decay(row->last_ack_at, copy->now);
	}
	/* A young consumer's average has not had time to rise. */
	progress->drain_rate /=
		1 - decay(head->created_at,
				  Max(copy->now, head->created_at + USECS_PER_SEC));
}

/*
 * A loss that is written down must be certain, or the surplus would hide a
 * later one.  So count as in hand whatever a worker may yet acknowledge: its
 * uncommitted claims, and its leases however old.  The caller is ending the
 * leases on the partitions that it has taken.
 */
static void
assume_in_hand(Catalog *catalog, Consumer *consumer, const Crossing *crossing)
{
	for (int part = 0; crossing != NULL && part < consumer->head.f.partitions;
		 part++)
	{
		Row *row = &consumer->parts[part];

		catalog_peek_ahead(catalog, row);
		row->f.leased_until = crossing->taken[part] ? 0 : DT_NOEND;
	}
}

/*
 * The view must be newer than the consumer's rows, unless a claim is crossing a
 * gap; see assume_in_hand.  An event that was acknowledged and evicted between
 * the two looks lost, so a loss is measured again, and the smallest stands.
 */
void
progress_measure(StateCopy *copy, Catalog *catalog, Consumer *consumer,
				 const Crossing *crossing, Progress *progress)
{
	*progress = (Progress){.lag.lost = 1, .lost_events = PG_INT64_MAX};
	if (crossing == NULL)
		measure(copy, consumer, NO_GAP, progress);
	for (int i = 0; i < LOSS_RECHECKS && progress->lag.lost > 0; i++)
	{
		Consumer again;
		Progress other;

		if (!catalog_load(catalog, consumer->head.name, &again))
			return;
		assume_in_hand(catalog, &again, crossing);
		copy_refresh(copy);
		measure(copy, &again, crossing ? crossing->gap.first - 1 : NO_GAP,
				&other);
		if (other.lost_events <= progress->lost_events)
		{
			*consumer = again;
			*progress = other;
		}
	}
}

/* Measure every consumer of the view's stream. */
void
progress_of_each(StateCopy *copy, ProgressVisitor visitor, void *arg)
{
	Catalog catalog;
	List *consumers;
	ListCell *cell;

	catalog_open(&catalog, copy->stream->relid, false);
	consumers = catalog_load_all(&catalog);
	if (consumers != NIL)
		copy_refresh(copy);
	foreach(cell, consumers)
	{
		Progress progress;

		progress_measure(copy, &catalog, lfirst(cell), NULL, &progress);
		visitor(copy, lfirst(cell), &progress, arg);
	}
	catalog_close(&catalog);
}

/* Append a loss to a consumer's list, with its reasons and times. */
void
progress_add_gaps(const StateCopy *copy, const Row *head, int64 first,
				  int64 last, int64 events, LossList *gaps)
{
	LossList losses = {0};

	state_losses(&copy->state, first, last, events, &losses);
	for (int i = 0; i < losses.length; i++)
	{
		Loss *loss = &losses.losses[i];

		loss->first_time =
			Min(Max(loss->first_time, head->f.unread_since), loss->last_time);
		loss_add(gaps, loss);
	}
}
