/*
 * convert.c
 *	  Turning the partitions of releases before 1.2.0 into steps.
 *
 * Those releases gave each event to a partition by the hash of its key, and
 * kept a position and at most one lease for each partition.  Only the events
 * can tell which numbers that makes done, and a dump may bring them after the
 * consumer.  So the partitions are stored as they were, in steps of the kind
 * STEP_OLD, until somebody first writes to the consumer.
 *
 * Nobody knows the partition of an evicted event.  The partitions did count the
 * events that they passed, which gives how many of the evicted ones were lost.
 * So many numbers stay undone, and are then found lost like any others.
 */
#include "postgres.h"

#include "catalog/restoring.h"
#include "consumer/convert.h"
#include "consumer/hold.h"
#include "format/fields.h"
#include "miscadmin.h"
#include "read/reader.h"
#include "stream/ack_horizon.h"
#include "util/runs.h"
#include "utils/array.h"

/* A dump may say anything, so the leases get no more evicted events in all. */
#define MAX_EVICTED_LEASED 100000

/*
 * The first number in an old step's seqs says what the others are.
 * restore_consumer_2 puts them together, and they are part of a dump.
 */
enum
{
	OLD_PARTITION, /* an OldPartition */
	OLD_RETRY,	   /* an OldRetry */
	OLD_LAYOUTS	   /* the number of partitions, and then earlier layouts */
};

/* Its step has the lease's id and times, its set in passed, and the tally. */
typedef struct OldPartition
{
	int64 part;
	int64 acked_seq;	 /* its events up to here need the stream no longer */
	int64 floor_seq;	 /* nor do any partition's up to here */
	int64 passed_events; /* acknowledged, held, given up or found lost */
	int64 counted_seq;	 /* the run had counted_events up to here */
	int64 counted_events;
	int64 lost_through;
	int64 lease_through;
	int64 lease_events;
	int64 lease_is_held;
	int64 lease_is_barrier;
} OldPartition;

/* Failed events that kept their place.  Its step has the error and the time. */
typedef struct OldRetry
{
	int64 part;
	int64 seq;	   /* the one that attempts and alone describe */
	int64 through; /* the others up to here have failed once */
	int64 attempts;
	int64 alone;
} OldRetry;

typedef struct Part
{
	OldPartition old;
	StepRow step;
	OldRetry retry;
	StepRow retry_step;
	int64 through; /* it has passed or leased its events up to here */
	Runs leased;   /* release 1.0.0 kept no set, so then it is a whole range */
	List *events;  /* the StepEvents of the lease that have been found */
} Part;

typedef struct Conversion
{
	Consumer *consumer;
	Part parts[MAX_OLD_PARTITIONS];
	int partitions;
	const int64 *layouts;
	int layout_words;

	StateCopy copy;
	int64 floor;   /* every event up to here is done */
	int64 end;	   /* no event beyond this has been touched */
	int64 waiting; /* how many in between are stored and not handed out */
	Runs known;	   /* the numbers that are stored, held or leased */
	Runs passed;
	List *retries; /* of HeldRow */
} Conversion;

/* The partition of an event.  Its key may be NULL. */
int
convert_partition_of(const char *key, uint32 bytes, int64 seq, int partitions)
{
	const char *utf8;
	uint32 crc;

	if (key == NULL)
		return (int) (seq % partitions);
	utf8 = key_in_utf8(key, &bytes);
	crc = crc_of(utf8, bytes);
	return (int) (crc % (uint32) partitions);
}

/*
 * Does any of the layouts have the event done?  A layout is a number of
 * partitions and then the position of each.
 */
bool
convert_was_done(const int64 *layouts, int words, const StoredEvent *stored)
{
	for (int64 i = 0; i < words; i += layouts[i] + 1)
	{
		int part;

		if (layouts[i] < 1 || layouts[i] >= words - i)
			break;
		part = convert_partition_of(stored->event.key, stored->event.key_bytes,
									stored->seq, (int) layouts[i]);
		if (stored->seq <= layouts[i + 1 + part])
			return true;
	}
	return false;
}

/* The numbers in a step's seqs. */
static const int64 *
words_of(const StepRow *step, int *count)
{
	ArrayType *array = DatumGetArrayTypeP(step->seqs);

	*count = ArrayGetNItems(ARR_NDIM(array), ARR_DIMS(array));
	return (const int64 *) ARR_DATA_PTR(array);
}

/* Is a dump's old step in shape?  Its seqs are known to be counts. */
bool
convert_is_valid(const StepRow *old_step)
{
	int count;
	const int64 *words = words_of(old_step, &count);
	int64 at = 2;

	if (count < 2 || words[1] > MAX_OLD_PARTITIONS)
		return false;
	if (words[0] != OLD_LAYOUTS)
		return words[0] < OLD_LAYOUTS && words[1] < MAX_OLD_PARTITIONS &&
			   (count - 1) * sizeof(int64) == (words[0] == OLD_RETRY
												   ? sizeof(OldRetry)
												   : sizeof(OldPartition));
	for (int i = 0; i < MAX_OLD_LAYOUTS && at < count && words[at] >= 1 &&
					words[at] <= MAX_OLD_PARTITIONS;
		 i++)
		at += words[at] + 1;
	return words[1] > 0 && at == count;
}

/* Unpack the old steps.  A partition that has none is as its run began. */
static void
read_old_steps(Conversion *c, List *old_steps)
{
	ListCell *cell;

	c->partitions = 1;
	for (int i = 0; i < MAX_OLD_PARTITIONS; i++)
		c->parts[i].old.counted_seq = c->consumer->row.acked_seq;
	foreach(cell, old_steps)
	{
		const StepRow *step = lfirst(cell);
		int count;
		const int64 *words = words_of(step, &count);

		if (words[0] == OLD_LAYOUTS)
		{
			c->partitions = (int) words[1];
			c->layouts = words + 2;
			c->layout_words = count - 2;
		}
		else if (words[0] == OLD_RETRY)
		{
			memcpy(&c->parts[words[1]].retry, words + 1, sizeof(OldRetry));
			c->parts[words[1]].retry_step = *step;
		}
		else
		{
			memcpy(&c->parts[words[1]].old, words + 1, sizeof(OldPartition));
			c->parts[words[1]].step = *step;
		}
	}
}

/* Is the partition's lease on events that it has yet to pass? */
static bool
leases_from_stream(const Part *part)
{
	return part->step.lease != 0 && !part->old.lease_is_held;
}

/* Find each lease's numbers, and the stretch in which the partitions differ. */
static void
find_bounds(Conversion *c)
{
	int64 lowest = MAX_SEQ;

	c->floor = c->consumer->row.acked_seq;
	for (Part *part = c->parts; part < c->parts + c->partitions; part++)
	{
		const OldPartition *old = &part->old;

		part->through = old->acked_seq;
		if (leases_from_stream(part))
			part->through = Max(old->acked_seq, old->lease_through);
		if (part->step.lease != 0 && part->step.passed != (Datum) 0)
			runs_add_stored(&part->leased, part->step.passed);
		else if (part->through > old->acked_seq)
			runs_add(&part->leased, old->acked_seq + 1, part->through);
		runs_sort(&part->leased);

		lowest = Min(lowest, old->acked_seq);
		c->floor = Max(c->floor, old->floor_seq);
		c->end = Max(Max(c->end, part->through), old->counted_seq);
		c->end = Max(Max(c->end, part->retry.through), part->retry.seq);
	}
	for (int64 at = 0; at < c->layout_words; at += c->layouts[at] + 1)
		for (int i = 1; i <= c->layouts[at]; i++)
			c->end = Max(c->end, c->layouts[at + i]);
	c->floor = Max(c->floor, lowest);
}

/* Note an event of the partition's lease. */
static void
add_leased(Part *part, int64 seq, EventOrder order)
{
	StepEvent *event = palloc(sizeof(StepEvent));

	*event = (StepEvent){seq, order};
	part->events = lappend(part->events, event);
}

/* Held events are passed, and some may be under a lease. */
static void
read_hold(Conversion *c)
{
	RowScan scan;
	HeldRow held;

	hold_scan(&scan, c->consumer, NULL, NULL);
	while (row_scan_next(&scan, &held))
	{
		Part *part = &c->parts[convert_partition_of(
			held.key, held.key ? strlen(held.key) : 0, held.seq,
			c->partitions)];

		if (!held.copied || !hold_is_event(&held))
			continue;
		runs_add(&c->passed, held.seq, held.seq);
		if (part->old.lease_is_held && runs_contain(&part->leased, held.seq))
			add_leased(part, held.seq, held.order);
	}
	row_scan_end(&scan);
	runs_sort(&c->passed);
	runs_add_all(&c->known, &c->passed);
}

/* If an event has failed and kept its place, make it a row with no copy. */
static void
add_retry(Conversion *c, const Part *part, const StoredEvent *stored)
{
	const OldRetry *old = &part->retry;
	Retry retry = {VERDICT_SUSPECT, stored->seq <= old->through,
				   part->retry_step.until};
	HeldRow *held;

	if (stored->seq == old->seq)
		retry.attempts = (int32) Min(old->attempts, MAX_ATTEMPTS * 2);
	if (stored->seq == old->seq && old->alone)
		retry.verdict = VERDICT_FAILED;
	if (retry.attempts == 0)
		return;
	held = palloc(sizeof(HeldRow));
	*held = hold_describe(c->consumer, stored);
	held->retry = retry;
	held->stored_at = Min(retry.at, c->copy.now);
	held->error = part->retry_step.tally.error;
	c->retries = lappend(c->retries, held);
}

/* Sort the stream's events into the done, the leased and the waiting. */
static void
read_stream(Conversion *c)
{
	Runs done = {0};
	Reader reader;
	const StoredEvent *stored = &reader.current;

	reader_begin(&reader, &c->copy, NULL, c->floor);
	while (reader_next(&reader) && stored->seq <= c->end)
	{
		int64 seq = stored->seq;
		Part *part = &c->parts[convert_partition_of(
			stored->event.key, stored->event.key_bytes, seq, c->partitions)];
		bool leased =
			leases_from_stream(part) && runs_contain(&part->leased, seq);

		runs_add(&c->known, seq, seq);
		if ((seq <= part->through && !leased) ||
			runs_contain(&c->passed, seq) ||
			convert_was_done(c->layouts, c->layout_words, stored))
		{
			runs_add(&done, seq, seq);
			continue;
		}
		if (leased)
			add_leased(part, seq, event_order(&stored->event, seq));
		c->waiting += !leased;
		add_retry(c, part, stored);
	}
	reader_end(&reader);
	runs_add_all(&c->passed, &done);
	runs_sort(&c->known);
}

/*
 * Give a lease the events in a run that the stream has evicted, as far as it
 * lacks any.  Their keys are unknown, so each has a line to itself.
 */
static void
add_evicted(Conversion *c, Part *part, const Run *runs, int count, int *budget)
{
	int64 seq = c->floor;
	Runs found = {0};
	Run hole;

	while (list_length(part->events) < part->old.lease_events && *budget > 0 &&
		   count > 0)
	{
		CHECK_FOR_INTERRUPTS();
		if (!runs_next_hole(&c->known, Max(seq, runs->first - 1),
							Min(runs->last, part->through), &hole))
		{
			runs++;
			count--;
			continue;
		}
		seq = state_next_used(&c->copy.state, hole.first);
		if (seq > hole.last)
		{
			seq--;
			continue;
		}
		add_leased(
			part, seq,
			part->old.lease_is_barrier
				? (EventOrder){SHARED_BARRIER_LINE, tables_any() | BARRIER_FULL}
				: (EventOrder){-seq});
		runs_add(&found, seq, seq);
		(*budget)--;
	}
	runs_add_all(&c->known, &found);
	runs_sort(&c->known);
}

/* The number of the last event is certain even in a lease that has no set. */
static void
complete_leases(Conversion *c)
{
	Part *end = c->parts + c->partitions;
	int budget = MAX_EVICTED_LEASED;

	for (Part *part = c->parts; part < end; part++)
		if (leases_from_stream(part))
			add_evicted(c, part, &(Run){part->through, part->through}, 1,
						&budget);
	for (Part *part = c->parts; part < end; part++)
		if (leases_from_stream(part))
			add_evicted(c, part, part->leased.runs, part->leased.count,
						&budget);
}

/*
 * Every event up to the end was passed, is leased, is waiting or is lost.
 * Returns how many are lost, and where the loss that is on record ends.
 */
static int64
count_lost(const Conversion *c, int64 *lost_through)
{
	int64 counted_seq = 0;
	int64 counted_events = 0;
	int64 accounted = c->waiting;

	*lost_through = c->floor;
	for (const Part *part = c->parts; part < c->parts + c->partitions; part++)
	{
		const OldPartition *old = &part->old;

		accounted += old->passed_events;
		if (leases_from_stream(part))
			accounted += list_length(part->events);
		*lost_through = Max(*lost_through, old->lost_through);
		if (old->counted_seq > counted_seq)
			counted_events = 0;
		counted_seq = Max(counted_seq, old->counted_seq);
		if (old->counted_seq == counted_seq)
			counted_events = Max(counted_events, old->counted_events);
	}
	return counted_events + copy_used(&c->copy, counted_seq + 1, c->end) -
		   accounted;
}

/*
 * Keep the first evicted events after a number from being passed.  Returns how
 * many of them were not to be found.
 */
static int64
keep_undone(Conversion *c, int64 after, int64 events)
{
	Runs kept = {0};
	Run hole;

	for (; events > 0 && runs_next_hole(&c->known, after, c->end, &hole);
		 after = hole.last)
	{
		int64 low = hole.first;
		int64 high = hole.last;

		/* Unused numbers are no events, so search for where to stop. */
		while (low < high)
		{
			int64 middle = low + (high - low) / 2;

			if (copy_used(&c->copy, hole.first, middle) >= events)
				high = middle;
			else
				low = middle + 1;
		}
		events -= copy_used(&c->copy, hole.first, high);
		runs_add(&kept, hole.first, high);
	}
	runs_add_all(&c->known, &kept);
	runs_sort(&c->known);
	return events;
}

/*
 * Pass the evicted numbers, but for as many as were lost.  These are the last
 * and the first ones, so that the gap has the range that the loss may lie in.
 */
static void
pass_evicted(Conversion *c)
{
	int64 lost_through;
	int64 lost = count_lost(c, &lost_through);
	int64 last = 0;
	Run hole;

	for (int64 at = c->floor; runs_next_hole(&c->known, at, c->end, &hole);
		 at = hole.last)
		if (copy_used(&c->copy, hole.first, hole.last) > 0)
			last = state_position(&c->copy.state, hole.last);
	if (lost > 1 && last > 0)
		lost += keep_undone(c, last - 1, 1) - 1;
	keep_undone(c, c->floor, keep_undone(c, lost_through, lost));

	for (int64 at = c->floor; runs_next_hole(&c->known, at, c->end, &hole);
		 at = hole.last)
		runs_add(&c->passed, hole.first, hole.last);
	if (c->floor > 0)
		runs_add(&c->passed, 1, c->floor);
	runs_sort(&c->passed);
}

/* Append a step to a list, in the next slot and with the next number. */
static StepRow *
add_step(const Conversion *c, List **steps, StepKind kind)
{
	StepRow *step = palloc(sizeof(StepRow));

	*step = step_blank(c->consumer, list_length(*steps));
	*steps = lappend(*steps, step);
	step->number = list_length(*steps);
	step->kind = kind;
	step->folded = true;
	return step;
}

static int
compare_events(const ListCell *a, const ListCell *b)
{
	int64 first = ((const StepEvent *) lfirst(a))->seq;
	int64 second = ((const StepEvent *) lfirst(b))->seq;

	return (first > second) - (first < second);
}

/* Append the grants of a partition's lease. */
static void
add_grants(const Conversion *c, List **steps, Part *part)
{
	list_sort(part->events, compare_events);
	for (int done = 0; done < list_length(part->events);)
	{
		StepRow *step = add_step(c, steps, STEP_GRANT);
		StepEvent events[MAX_STEP_EVENTS];
		int count = 0;

		while (count < MAX_STEP_EVENTS && done < list_length(part->events))
			events[count++] = *(StepEvent *) list_nth(part->events, done++);
		step_set_events(step, events, count);
		step->lease = part->step.lease;
		step->at = part->step.at;
		step->until = part->step.until;
	}
}

/* As tally_add, which takes a later step, for one that may be earlier. */
static void
add_tally(Tally *sum, Tally part)
{
	Pace *pace = &part.pace;

	if (part.failed_at < sum->failed_at)
		part.failed_at = 0;
	pace->drain_rate *= pace_decay(pace->last_ack_at, sum->pace.last_ack_at);
	pace->last_ack_at = Max(pace->last_ack_at, sum->pace.last_ack_at);
	tally_add(sum, &part);
}

/* The steps that mean the same as the old ones.  Fills in c->retries too. */
static List *
convert(Conversion *c, List *old_steps)
{
	List *steps = NIL;
	StepRow *summary = add_step(c, &steps, STEP_SUMMARY);

	/* copy_take_for_reading may ask for the ack horizon, which calls this. */
	copy_take(&c->copy, c->consumer->stream, NULL);
	read_old_steps(c, old_steps);
	find_bounds(c);
	read_hold(c);
	read_stream(c);
	complete_leases(c);
	pass_evicted(c);

	summary->passed = runs_store(c->passed.runs, c->passed.count);
	for (Part *part = c->parts; part < c->parts + c->partitions; part++)
	{
		add_tally(&summary->tally, part->step.tally);
		add_grants(c, &steps, part);
	}
	return steps;
}

/* A List of the StepRows that convert_consumer would store.  Writes nothing. */
List *
convert_preview(Consumer *consumer, List *old_steps)
{
	Conversion *c = palloc0(sizeof(Conversion));
	List *steps;

	c->consumer = consumer;
	steps = convert(c, old_steps);
	pfree(c);
	return steps;
}

/* Events that a restore has yet to bring would be taken for evicted. */
static void
require_events(const Conversion *c)
{
	const Consumer *consumer = c->consumer;

	if (c->copy.state.hot.head.seq <= c->end &&
		restoring_state(consumer->def.stream) == RESTORE_RUNNING)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("consumer \"%s\" of stream \"%s\" is being restored",
						consumer->def.name, consumer->stream->name),
				 errhint("Try again when the restore has finished.")));
}

/*
 * Events that failed together all got the delay, but a key waited only for that
 * of its first.  Now every delay counts, so end the others.
 */
static void
end_later_delays(Consumer *consumer, TimestampTz now)
{
	int64 line = 0;
	RowScan scan;
	HeldRow held;

	hold_scan(&scan, consumer, NULL, NULL);
	while (row_scan_next(&scan, &held))
	{
		if (held.order.line == line && held.retry.at > now)
		{
			held.retry.at = held.stored_at = now;
			row_write(&consumer->tables, &held_table, &held);
		}
		line = held.order.line;
	}
	row_scan_end(&scan);
}

/*
 * Replace the consumer's old steps, if it has any.  The caller holds LOCK_START
 * exclusively, and forgets the board.
 */
void
convert_consumer(Consumer *consumer)
{
	StepRow row = step_blank(consumer, 0);
	List *old_steps = NIL;
	Conversion *c;
	List *steps;
	RowScan scan;
	ListCell *cell;

	Assert(definition_is_locked(&consumer->def, LOCK_START, ExclusiveLock));
	rows_keep_copies(&consumer->def);
	row_scan_begin(&scan, &consumer->tables,
				   (RowQuery){&step_table, NULL, &row, 2});
	while (row_scan_next(&scan, &row))
		if (row.kind == STEP_OLD && row.run == consumer->row.run)
			old_steps = lappend(old_steps, row_copy(&step_table, &row));
	row_scan_end(&scan);
	if (old_steps == NIL)
		return;

	c = palloc0(sizeof(Conversion));
	c->consumer = consumer;
	steps = convert(c, old_steps);
	require_events(c);

	/* The position stays where it is, so a rollback needs no more events. */
	ack_horizon_moving(consumer->stream, PG_INT64_MAX, true);
	row_delete_all(&consumer->tables, &step_table, consumer->def.stream,
				   consumer->def.name);
	foreach(cell, steps)
		row_write(&consumer->tables, &step_table, lfirst(cell));
	foreach(cell, c->retries)
	{
		HeldRow *held = lfirst(cell);

		if (hold_find(consumer, held->order.line, held->seq) == NULL)
			row_write(&consumer->tables, &held_table, held);
	}
	end_later_delays(consumer, c->copy.now);
	pfree(c);
}
