/*
 * progress.c
 *	  How far a consumer has come: its lag and its loss.
 *
 * Eviction tells no consumer anything.  An event is lost if the stream no
 * longer has it and the consumer was not handed it; that is worked out when a
 * position meets a gap, and recorded when the consumer moves past it.
 *
 * Nobody knows which partition an evicted event belonged to.  So a shared
 * consumer counts: every event of its run was passed by a partition, is under a
 * lease, is still in the stream, or is lost.  Between reading events and
 * storing its lease a claim would be in none of these.  It holds LOCK_SEARCH in
 * share mode for that moment, and a count takes the lock exclusively.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/progress.h"
#include "miscadmin.h"
#include "stream/upkeep.h"
#include "util/pause.h"
#include "util/seq_set.h"
#include "utils/memutils.h"

#define MAX_LOCK_TRIES 50
#define LOCK_RETRY_USECS 200

/* Is the partition's lease on events that it has yet to pass? */
static bool
leases_from_stream(const PartitionRow *row)
{
	return row->lease.id != 0 && row->lease.line == 0;
}

/* How many of the stream's events the partition has passed or has in hand. */
static int64
events_taken(const PartitionRow *row)
{
	return row->passed_events +
		   (leases_from_stream(row) ? row->lease.events : 0);
}

/* The last number that those cover. */
static int64
taken_through(const PartitionRow *row)
{
	return leases_from_stream(row) ? row->lease.through : row->acked_seq;
}

/* A ledger with no partition in it. */
static Ledger
empty_ledger(const Search *search)
{
	return (Ledger){.lowest_seq = MAX_SEQ,
					.furthest = search->layouts.furthest};
}

/* Add a partition to a ledger. */
static void
add_to_ledger(Ledger *ledger, const PartitionRow *row)
{
	ledger->passed_events += row->passed_events;
	ledger->lost_events += row->lost_events;
	ledger->lost_through = Max(ledger->lost_through, row->lost_through);
	ledger->lowest_seq = Min(ledger->lowest_seq, row->acked_seq);
	ledger->floor_seq = Max(ledger->floor_seq, row->floor_seq);
	if (row->counted_seq > ledger->counted_seq ||
		(row->counted_seq == ledger->counted_seq &&
		 row->counted_events > ledger->counted_events))
	{
		ledger->counted_seq = row->counted_seq;
		ledger->counted_events = row->counted_events;
	}
	ledger->furthest = Max(ledger->furthest, taken_through(row));
	ledger->furthest = Max(ledger->furthest, row->counted_seq);
}

/*
 * How many events the stream has had, from the start of the run to seq.  What
 * was counted once stays as counted: the stream forgets which numbers went
 * unused, and a loss that was overstated must not hide a later one.
 */
static int64
events_through(const Ledger *ledger, const StateCopy *copy, int64 seq)
{
	return ledger->counted_events +
		   copy_used(copy, ledger->counted_seq + 1, seq);
}

/* Does the set have a range that reaches in among those numbers? */
static bool
has_range_among(const RangeSet *set, int64 first, int64 last)
{
	for (int i = 0; i < set->length; i++)
		if (set->ranges[i].first <= last && set->ranges[i].last >= first)
			return true;
	return false;
}

/*
 * A partition is taking events past unused numbers.  Count those while the
 * stream can tell which they are.  Once they are merged and evicted, a count
 * that starts among them is too high, which would pass for a loss.
 */
void
progress_count_taken(Search *search, PartitionRow *row)
{
	const StateCold *cold = &search->copy->state.cold;
	int64 through = taken_through(row);
	Ledger ledger = empty_ledger(search);
	StateCopy copy;

	if (!has_range_among(&cold->voids, row->counted_seq + 1, through) &&
		!has_range_among(&cold->holes, row->counted_seq + 1, through))
		return;
	for (int part = 0; part < search->partitions; part++)
	{
		PartitionRow other;

		partition_fetch(search->consumer, part, &other);
		add_to_ledger(&ledger, &other);
	}
	copy_take(&copy, search->consumer->stream, NULL);
	copy_find_end(&copy);
	row->counted_events = events_through(&ledger, &copy, through);
	row->counted_seq = Max(ledger.counted_seq, through);
}

/*
 * Read every partition afresh, and return the events that they have taken.
 * Whichever way another worker's open transaction ends, what it has in hand is
 * not lost yet.  If it gives events back, its partition meets the gap itself,
 * so that one is pinned.
 */
static int64
read_ledger(Search *search, Ledger *ledger, int64 *through)
{
	int64 taken = 0;

	*ledger = empty_ledger(search);
	for (int part = 0; part < search->partitions; part++)
	{
		const PartitionRow *row = search_row_again(search, part);
		PartitionRow pending = *row;

		if (row->head.contended || row->lease.id != 0)
			search_pin(search, part);
		row_peek(&search->consumer->tables, &partition_table, &pending);
		if (events_taken(&pending) > events_taken(row))
			row = &pending;
		add_to_ledger(ledger, row);
		taken += events_taken(row);
		through[part] = Max(taken_through(row), search->done[part]);
	}
	return taken;
}

/* How many events the stream has, up to last_seq, that no partition took. */
static int64
count_untaken(Search *search, StateCopy *copy, const int64 *through,
			  int64 last_seq)
{
	int64 lowest = last_seq;
	int64 events = 0;
	Reader reader;

	for (int part = 0; part < search->partitions; part++)
		lowest = Min(lowest, through[part]);
	reader_begin(&reader, copy, NULL, lowest);
	reader_want(&reader, search->partitions, through);
	while (layouts_next_event(&search->layouts, &reader, last_seq, false))
		events += reader.current.seq > through[reader.part];
	reader_end(&reader);
	return events;
}

/*
 * One who only looks must not hang on a claim that has stalled.  Without the
 * lock, that claim's events may count as lost until it stores its lease.
 */
static bool
lock_out_claims(const Definition *def, bool to_record)
{
	for (int tries = 0; tries < MAX_LOCK_TRIES; tries++)
	{
		if (definition_lock(def, LOCK_SEARCH, ExclusiveLock, to_record))
			return true;
		pause_usecs(LOCK_RETRY_USECS);
	}
	return false;
}

/*
 * The search has met a gap, which may have held only events that were done.
 * Returns the loss that is not on record, and takes the copy that explains it.
 * The ledger's count is moved up to the end of what was looked at.
 */
Range
progress_count_loss(Search *search, Ledger *ledger, StateCopy *copy,
					bool to_record)
{
	const Definition *def = &search->consumer->def;
	bool locked = lock_out_claims(def, to_record);
	int64 through[MAX_PARTITIONS];
	Range loss = search->gap;
	int64 accounted;
	int64 end;

	accounted = read_ledger(search, ledger, through);
	copy_take_for_reading(copy, search->consumer->stream);
	copy_find_end(copy);
	end = Max(Max(ledger->furthest, loss.last),
			  Min(copy->state.hot.tail.seq - 1, copy->last_seq));
	accounted += count_untaken(search, copy, through, end);
	if (locked)
		definition_unlock(def, LOCK_SEARCH, ExclusiveLock);

	ledger->counted_events = Max(accounted, events_through(ledger, copy, end));
	ledger->counted_seq = ledger->furthest = end;
	loss.count = ledger->counted_events - accounted;
	loss.last = Max(loss.last, Min(copy->state.hot.tail.seq - 1, end));

	/* Hints come and go, and the range of a loss must not depend on them. */
	if (loss.first < copy->state.hot.tail.seq)
		loss.first =
			Min(loss.first, Max(ledger->lowest_seq, ledger->floor_seq) + 1);

	/* A new loss follows the last one, unless a lease on that has failed. */
	if (ledger->lost_through >= loss.first &&
		copy_used(copy, ledger->lost_through + 1, loss.last) >= loss.count)
		loss.first = ledger->lost_through + 1;
	return loss;
}

/* Add a loss that is not on record. */
static void
add_loss(Progress *progress, const Consumer *consumer, const StateCopy *copy,
		 Range loss)
{
	gaps_explain(consumer, copy, loss, &progress->unrecorded);
	progress->lag.lost += loss.count;
}

/* Add a row's acknowledgements. */
static void
add_pace(Progress *progress, const Pace *pace, TimestampTz now)
{
	progress->last_ack_at = Max(progress->last_ack_at, pace->last_ack_at);
	progress->drain_rate +=
		pace->drain_rate * pace_decay(pace->last_ack_at, now);
}

/* Add the events that a partition holds. */
static void
add_hold(Progress *progress, Consumer *consumer, const PartitionRow *row,
		 TimestampTz now)
{
	Lag *lag = &progress->lag;
	HoldOutlook hold;

	hold_look(consumer, row, now, &hold, &progress->unrecorded);
	lag->lost += hold.expired_events;
	if (hold.expired_events > 0)
		progress->acked_seq =
			Min(progress->acked_seq, Max(0, row->held.first_seq - 1));
	if (row->held.events <= hold.expired_events)
		return;

	if (lag->events == 0 || hold.first_time < lag->first_time)
		lag->first_time = Min(hold.first_time, now);
	if (hold.first_seq > 0)
		progress->acked_seq = Min(progress->acked_seq, hold.first_seq - 1);
	lag->events += row->held.events - hold.expired_events;
	lag->bytes += row->held.bytes - hold.expired_bytes;
	progress->held_events += row->held.events - hold.expired_events;
	progress->held_bytes += row->held.bytes - hold.expired_bytes;
	progress->held_keys += row->held.keys - hold.expired_keys;
	progress->parked_keys += row->held.parked_keys - hold.expired_parked_keys;
}

/*
 * Returns how many evicted events a worker still has under the partition's
 * lease.  Once that has expired they will not come back, and are added as lost.
 */
static int64
add_evicted_lease(Progress *progress, const Consumer *consumer,
				  const StateCopy *copy, const PartitionRow *row)
{
	Range evicted = {row->acked_seq + 1,
					 Min(row->lease.through, copy->state.hot.tail.seq - 1)};
	Lag *lag = &progress->lag;

	if (!leases_from_stream(row) || evicted.last < evicted.first)
		return 0;
	evicted.count =
		Min(row->lease.events,
			seq_set_count(row->lease.seqs, evicted.first, evicted.last));
	if (row->lease.until <= copy->now && !row->head.contended)
	{
		add_loss(progress, consumer, copy, evicted);
		return 0;
	}

	/* When they were published is no longer known. */
	if (lag->first_time == 0 || row->lease.since < lag->first_time)
		lag->first_time = row->lease.since;
	return evicted.count;
}

/*
 * Find the oldest event to do in the stream, and the loss before it.  Returns
 * the position up to which loss has been looked for.
 */
static int64
measure_search(Search *search, Progress *progress)
{
	Ledger counted;
	StateCopy copy;
	Range loss;

	progress->next_part = search_next(search);
	progress->at_barrier = progress->next_part >= 0 && search->at_barrier;
	progress->stream_seq = search->position;
	if (search->gap.count == 0)
		return progress->ledger.furthest;

	loss = progress_count_loss(search, &counted, &copy, false);
	add_loss(progress, search->consumer, &copy, loss);

	/* A worker is recording this much, but has yet to commit. */
	progress->lag.lost +=
		Max(0, counted.lost_events - progress->ledger.lost_events);
	if (progress->lag.lost == 0)
		search_clear_gap(search);
	else
		progress->stream_seq =
			state_position(&copy.state, Min(search->gap.first, loss.first) - 1);
	for (int part = 0; part < search->partitions; part++)
		if (leases_from_stream(search->rows[part]))
			progress->stream_seq =
				Min(progress->stream_seq, search->rows[part]->acked_seq);
	return counted.furthest;
}

/* Measure what a shared consumer has yet to do in the stream itself. */
static void
measure_in_stream(Search *search, Progress *progress)
{
	Consumer *consumer = search->consumer;
	StateCopy *copy = search->copy;
	Lag *lag = &progress->lag;
	int64 counted_through = measure_search(search, progress);
	int64 in_hand = 0;
	Lag beyond;
	Lag all;

	copy_measure(copy, counted_through, &beyond);
	add_loss(progress, consumer, copy,
			 (Range){counted_through + 1, copy->last_seq, beyond.lost});
	copy_measure(copy, search->position, &all);
	progress->next_time = all.first_time;
	all.lost = lag->lost;
	*lag = all;
	for (int part = 0; part < search->partitions; part++)
		in_hand +=
			add_evicted_lease(progress, consumer, copy, progress->parts[part]);

	lag->events = events_through(&progress->ledger, copy, copy->last_seq) -
				  progress->ledger.passed_events - lag->lost;
	lag->events =
		Min(Max(lag->events, progress->next_part >= 0), all.events + in_hand);
	lag->bytes =
		(int64) ((double) all.bytes * (double) Min(lag->events, all.events) /
				 (double) Max(1, all.events));
}

/* The copy is taken anew, since it must be newer than the partitions' rows. */
static void
measure_shared(StateCopy *copy, Consumer *consumer, Progress *progress)
{
	Search *search = palloc(sizeof(Search));
	Size bytes = consumer->row.partitions * sizeof(PartitionRow *);

	search_begin(search, consumer, copy, NULL);
	search_load_rows(search);
	progress->parts = memcpy(palloc(bytes), search->rows, bytes);
	progress->ledger = empty_ledger(search);
	for (int part = 0; part < search->partitions; part++)
		add_to_ledger(&progress->ledger, progress->parts[part]);
	copy_refresh(copy);
	measure_in_stream(search, progress);
	progress->floor_seq = search_floor(search);
	search_end(search);

	progress->acked_seq = progress->stream_seq;
	for (int part = 0; part < search->partitions; part++)
	{
		const PartitionRow *row = progress->parts[part];

		add_pace(progress, &row->pace, copy->now);
		progress->buried_events += row->buried_events;
		if (row->held.events > 0)
			add_hold(progress, consumer, row, copy->now);
		if (row->unreported_events > 0 && !consumer->def.skip_gaps)
			progress->acked_seq =
				Min(progress->acked_seq, row->unreported_after);
	}
}

/* Measure a consumer that is not shared. */
static void
measure_plain(StateCopy *copy, const Consumer *consumer, Progress *progress)
{
	const ConsumerRow *row = &consumer->row;
	int64 counted_through = Max(row->acked_seq, row->counted_through);
	Lag uncounted;

	copy_refresh(copy);
	progress->acked_seq = progress->stream_seq = row->acked_seq;
	copy_measure(copy, row->acked_seq, &progress->lag);
	uncounted = progress->lag;
	if (counted_through > row->acked_seq)
		copy_measure(copy, counted_through, &uncounted);
	progress->lag.lost = 0;
	add_loss(progress, consumer, copy,
			 (Range){counted_through + 1, copy->last_seq, uncounted.lost});
}

/* Refreshes the copy.  Changes nothing, and waits for no transaction. */
void
progress_measure(StateCopy *copy, Consumer *consumer, Progress *progress)
{
	const ConsumerRow *row = &consumer->row;

	*progress =
		(Progress){.buried_events = row->buried_events, .next_part = -1};
	if (row->partitions > 0)
		measure_shared(copy, consumer, progress);
	else
		measure_plain(copy, consumer, progress);
	progress->lost_events =
		Min(MAX_SEQ, row->lost_events + progress->ledger.lost_events +
						 progress->lag.lost);

	/* A young consumer's average has not had time to rise. */
	add_pace(progress, &row->pace, copy->now);
	progress->drain_rate /=
		1 - pace_decay(row->created_at,
					   Max(copy->now, row->created_at + USECS_PER_SEC));
}

/*
 * Measure every consumer of the copy's stream.  What the visitor allocates is
 * freed after each.
 */
void
progress_of_each(StateCopy *copy, ProgressVisitor visitor, void *arg)
{
	List *definitions = definition_list(copy->stream->relid, NULL);
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring progress", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	ListCell *cell;

	foreach(cell, definitions)
	{
		Consumer consumer;
		Progress progress;

		consumer_attach(&consumer, copy->stream, lfirst(cell));
		progress_measure(copy, &consumer, &progress);
		visitor(copy, &consumer, &progress, arg);
		consumer_close(&consumer);
		MemoryContextReset(context);
	}
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
	list_free_deep(definitions);
}
