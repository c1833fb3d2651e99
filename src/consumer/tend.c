/*
 * tend.c
 *	  What a partition needs that is not a new lease.
 *
 * Leases and held events expire, and parked events get a way on when the
 * consumer is altered or its dead-letter stream has room.  Nothing happens at
 * that moment.  The next claim finds the partition so, and deals with it.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/lease.h"
#include "consumer/letter.h"
#include "consumer/tend.h"
#include "format/clock.h"

/* How many of a partition's parked events one claim tries to bury. */
#define MAX_BURIALS 64

/* Has the partition yet to pass an event, and does the stream still have it? */
static bool
is_ahead(const StateCopy *copy, const PartitionRow *row, int64 seq)
{
	return seq > row->acked_seq && seq >= copy->state.hot.tail.seq;
}

/* Is its next event out of attempts, and neither buried nor held? */
bool
tend_is_parked_in_place(const Consumer *consumer, const StateCopy *copy,
						const PartitionRow *row)
{
	return is_ahead(copy, row, row->retry_seq) &&
		   retry_is_exhausted(consumer, &row->retry);
}

/* Must its next event go to the hold, which has no room for it? */
bool
tend_is_waiting_for_room(const Consumer *consumer, const StateCopy *copy,
						 const PartitionRow *row)
{
	return is_ahead(copy, row, row->waiting_seq) && row->held.events > 0 &&
		   !hold_has_room(consumer, row, row->waiting_bytes);
}

/* When events that failed and kept their place may be claimed; 0: now. */
TimestampTz
tend_delayed_until(const StateCopy *copy, const PartitionRow *row)
{
	if (is_ahead(copy, row, row->retry_through) && row->retry.at > copy->now)
		return row->retry.at;
	return 0;
}

/* Has max_attempts been raised since one of its held events was parked? */
static bool
has_attempts_again(const Consumer *consumer, const PartitionRow *row)
{
	return row->held.parked_keys > 0 &&
		   row->held.parked_attempts < consumer->def.max_attempts;
}

/* A list of the parked HeldRows whose letters may fit. */
static List *
buriable(Consumer *consumer, const PartitionRow *row)
{
	List *parked;
	ListCell *cell;

	if (row->held.parked_keys == 0 || !letter_may_fit(consumer, 1))
		return NIL;
	parked = hold_list_place(consumer, row->part, HELD_PARKED, MAX_BURIALS);
	foreach(cell, parked)
		if (!letter_may_fit(consumer,
							((HeldRow *) lfirst(cell))->retry.letter_bytes))
			parked = foreach_delete_current(parked, cell);
	return parked;
}

/* The same question, of an event that is parked in the stream. */
static bool
is_buriable_in_place(const Consumer *consumer, const StateCopy *copy,
					 const PartitionRow *row)
{
	return tend_is_parked_in_place(consumer, copy, row) &&
		   letter_may_fit(consumer, row->retry.letter_bytes);
}

/*
 * Might the hold take that event?  It may have gained room, and release 1.0.0
 * parked events without one.
 */
static bool
is_holdable_in_place(const Consumer *consumer, const StateCopy *copy,
					 const PartitionRow *row)
{
	return tend_is_parked_in_place(consumer, copy, row) &&
		   hold_has_room(consumer, row, row->waiting_bytes);
}

/* Has the stream evicted the event that was to come with missed again? */
static bool
has_stray_missed(const StateCopy *copy, const PartitionRow *row)
{
	return row->missed > 0 &&
		   row->acked_seq <
			   state_position(&copy->state, copy->state.hot.tail.seq - 1);
}

/* Would tend_partition change anything? */
bool
tend_is_needed(Consumer *consumer, const StateCopy *copy,
			   const PartitionRow *row)
{
	if (clock_is_behind(copy->now, row->stored_at))
		return true;
	if (row->lease.id != 0)
		return row->lease.until <= copy->now;
	return has_stray_missed(copy, row) ||
		   hold_may_have_expired(consumer, row, copy->now) ||
		   has_attempts_again(consumer, row) ||
		   is_buriable_in_place(consumer, copy, row) ||
		   is_holdable_in_place(consumer, copy, row) ||
		   buriable(consumer, row) != NIL;
}

/* Let the parked events that have attempts again be claimed. */
static void
unpark(Consumer *consumer, PartitionRow *row, TimestampTz now)
{
	RowScan scan;
	HeldRow held;

	hold_scan_place(&scan, consumer, row->part, HELD_PARKED);
	while (row_scan_next(&scan, &held))
	{
		if (retry_is_exhausted(consumer, &held.retry))
			continue;
		held.retry.at = Min(held.retry.at, now);
		hold_update(consumer, row, &held);
	}
	row_scan_end(&scan);
	row->held.parked_attempts = (int32) consumer->def.max_attempts;
}

/* Send the letters of parked events in the hold, as far as they fit. */
static void
bury_held(Consumer *consumer, PartitionRow *row)
{
	ListCell *cell;

	foreach(cell, buriable(consumer, row))
	{
		HeldRow *held = lfirst(cell);
		int64 bytes = held->retry.letter_bytes;
		StoredEvent stored;

		hold_event(held, &stored);
		if (letter_send(consumer, &stored, &held->retry))
		{
			hold_remove(consumer, row, list_make1(held));
			row->buried_events++;
		}
		else if (held->retry.letter_bytes != bytes)
			hold_update(consumer, row, held);
	}
}

/*
 * Bury or hold the event that is parked in the stream, if either is possible.
 */
static void
clear_the_way(Consumer *consumer, PartitionRow *row)
{
	StateCopy copy;
	List *events =
		lease_read_stream(consumer, &copy, row->part,
						  (Range){row->retry_seq, row->retry_seq, 1}, 0);

	if (events == NIL)
	{
		row->retry_seq = 0;
		return;
	}
	row->waiting_bytes = lease_hold_bytes(events);
	if (letter_send(consumer, linitial(events), &row->retry))
	{
		row->buried_events++;
		partition_pass_on_missed(row);
	}
	else if (hold_has_room(consumer, row, row->waiting_bytes))
		hold_add(consumer, row, linitial(events),
				 (HeldRow){.retry = row->retry, .missed = row->missed});
	else
		return;
	row->missed = 0;
	row->acked_seq = row->retry_seq;
	row->passed_events++;
	row->retry.at = 0;
}

/* Deal with a partition whose lock the caller holds, and store it. */
void
tend_partition(Consumer *consumer, const StateCopy *copy, PartitionRow *row)
{
	lease_follow_clock(consumer, row);
	if (row->lease.id != 0 && row->lease.until > copy->now)
	{
		partition_store(consumer, row);
		return;
	}
	if (row->lease.id != 0)
		lease_expire(consumer, row);
	if (has_stray_missed(copy, row))
		partition_pass_on_missed(row);
	if (hold_may_have_expired(consumer, row, copy->now))
		hold_expire(consumer, row, copy->now);
	if (has_attempts_again(consumer, row))
		unpark(consumer, row, copy->now);
	bury_held(consumer, row);
	if (is_buriable_in_place(consumer, copy, row) ||
		is_holdable_in_place(consumer, copy, row))
		clear_the_way(consumer, row);
	partition_store(consumer, row);
}
