/*
 * ledger.c
 *	  What a shared consumer's steps add up to.
 *
 * Each call that changes a shared consumer writes a step, in a row of its own.
 * So no transaction waits for another's row, and a rollback has nothing to
 * repair.  Numbers that are passed stay passed, and sums only need adding.  An
 * event is under a lease if the last step that names it is a grant.
 *
 * Eviction tells no consumer anything.  An event is lost if the stream no
 * longer has it, and it is neither passed nor under a lease.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "consumer/convert.h"
#include "consumer/ledger.h"
#include "miscadmin.h"
#include "util/seq_set.h"
#include "utils/fmgroids.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

/* A map from a seq or a lease's id to anything. */
typedef struct Known
{
	int64 id;
	void *value;
	char status;
} Known;

#define SH_PREFIX known
#define SH_ELEMENT_TYPE Known
#define SH_KEY_TYPE int64
#define SH_KEY id
#define SH_HASH_KEY(table, key) murmurhash32((uint32) ((key) ^ (key) >> 32))
#define SH_EQUAL(table, a, b) ((a) == (b))
#define SH_SCOPE static inline
#define SH_DECLARE
#define SH_DEFINE
#include "lib/simplehash.h"

#define Compare(a, b) (((a) > (b)) - ((a) < (b)))

static int
compare_steps(const ListCell *a, const ListCell *b)
{
	return Compare(((const StepRow *) lfirst(a))->number,
				   ((const StepRow *) lfirst(b))->number);
}

static int
compare_events(const ListCell *a, const ListCell *b)
{
	return Compare(((const LedgerEvent *) lfirst(a))->event.seq,
				   ((const LedgerEvent *) lfirst(b))->event.seq);
}

/* The highest slot that has a row for the snapshot, or -1. */
static int
last_slot(Consumer *consumer, Snapshot snapshot)
{
	StepRow pattern = step_blank(consumer, 0);
	const StepRow *last =
		row_first(&consumer->tables,
				  (RowQuery){&step_table, NULL, &pattern, 2, true, snapshot});

	return last ? last->slot : -1;
}

/* How many slots the consumer has now. */
int
ledger_slot_count(Consumer *consumer)
{
	SnapshotData dirty;

	InitDirtySnapshot(dirty);
	return last_slot(consumer, &dirty) + 1;
}

/* The first later slot that has a row for the snapshot, or INT_MAX. */
static int
next_slot(Consumer *consumer, Snapshot snapshot, int slot)
{
	StepRow pattern = step_blank(consumer, 0);
	ScanKeyData later;
	const StepRow *next;

	ScanKeyInit(&later, 3, BTGreaterStrategyNumber, F_INT4GT,
				Int32GetDatum(slot));
	next = row_first(&consumer->tables, (RowQuery){&step_table, NULL, &pattern,
												   2, false, snapshot, &later});
	return next ? next->slot : INT_MAX;
}

/*
 * Add a slot as the snapshot sees it.  A later version counts as in flight,
 * even if it has committed by now, or a fold could be seen in part.  Returns
 * whether the slot has a row now.
 */
static bool
read_slot(Consumer *consumer, Snapshot snapshot, bool with_own, int slot,
		  Ledger *ledger)
{
	StepRow *step = palloc(sizeof(StepRow));
	StepRow pattern = step_blank(consumer, slot);
	bool found;

	*step = pattern;
	found = row_fetch_dirty(&consumer->tables, &step_table, step);
	if (step->run == consumer->row.run)
		ledger->last_number = Max(ledger->last_number, step->number);
	if (!found ||
		(step->head.mine ? !with_own
						 : XidInMVCCSnapshot(step->head.xmin, snapshot)))
	{
		if (found && step->run == consumer->row.run)
			ledger->in_flight = lappend(ledger->in_flight, step);
		step = found && step->head.mine
				   ? NULL
				   : row_first(&consumer->tables,
							   (RowQuery){&step_table, NULL, &pattern, 3, true,
										  snapshot});
	}
	if (step == NULL || step->run != consumer->row.run)
		step = memcpy(palloc(sizeof(StepRow)), &pattern, sizeof(StepRow));
	ledger->last_number = Max(ledger->last_number, step->number);
	ledger->slots = lappend(ledger->slots, step);
	return found;
}

/*
 * A large transaction takes many slots, and a fold deletes all but a few of
 * their rows.  The slots between those are not searched one by one.  Each of
 * the two searches for the next row goes over a stretch of slots only once,
 * since it must pass all the rows there that only the other finds.
 */
static void
read_slots(Consumer *consumer, Snapshot snapshot, bool with_own, Ledger *ledger)
{
	int slots = last_slot(consumer, snapshot) + 1;
	int seen = 0;
	int present = 0;
	SnapshotData dirty;

	InitDirtySnapshot(dirty);
	slots = Max(slots, ledger_slot_count(consumer));
	for (int slot = 0; slot < slots; slot++)
	{
		if (slot < Min(seen, present))
		{
			StepRow *blank = palloc(sizeof(StepRow));

			*blank = step_blank(consumer, slot);
			ledger->slots = lappend(ledger->slots, blank);
		}
		else if (!read_slot(consumer, snapshot, with_own, slot, ledger))
		{
			if (seen <= slot)
				seen = next_slot(consumer, snapshot, slot);
			if (present <= slot)
				present = next_slot(consumer, &dirty, slot);
		}
	}
}

/* The steps that say anything, in order. */
static List *
steps_in_order(Consumer *consumer, Ledger *ledger, bool with_open)
{
	List *steps = NIL;
	List *old = NIL;
	ListCell *cell;

	foreach(cell, ledger->slots)
	{
		StepRow *step = lfirst(cell);

		if (step->kind == STEP_OLD)
			old = lappend(old, step);
		else if (step->kind != STEP_FREE)
			steps = lappend(steps, step);
	}
	foreach(cell, with_open && old == NIL ? ledger->in_flight : NIL)
	{
		StepRow *step = lfirst(cell);

		if (!step->folded && step->kind != STEP_FREE && step->kind != STEP_OLD)
			steps = lappend(steps, step);
	}
	list_sort(steps, compare_steps);
	ledger->needs_conversion = old != NIL;
	return old ? list_concat(convert_preview(consumer, old), steps) : steps;
}

/* Note what a step says of its lease, given all later steps.  Returns that. */
static LedgerLease *
note_lease(Ledger *ledger, known_hash *leases, const StepRow *step,
		   TimestampTz now)
{
	bool found;
	Known *known = known_insert(leases, step->lease, &found);
	LedgerLease *lease = found ? known->value : palloc0(sizeof(LedgerLease));

	known->value = lease;
	lease->id = step->lease;
	if (step->kind == STEP_END ||
		(StepEndsLease(step) && lease->closing == NULL))
	{
		lease->closed = true;
		lease->closing = step;
	}
	if (step->kind != STEP_GRANT && step->kind != STEP_EXTEND)
		return lease;

	if (lease->latest == NULL)
	{
		lease->latest = step;
		lease->until = rows_deadline(step->at, step->until, now);
		ledger->leases = lappend(ledger->leases, lease);
	}
	if (lease->heartbeat == NULL && step->kind == STEP_EXTEND)
		lease->heartbeat = step;
	lease->first = step;
	return lease;
}

/* Note a step's events, unless a later step has named them. */
static void
note_events(Ledger *ledger, known_hash *named, const StepRow *step,
			LedgerLease *lease)
{
	int count;
	StepEvent *events = step_events(step, &count);

	for (int i = 0; i < count; i++)
	{
		LedgerEvent *event;
		bool found;

		known_insert(named, events[i].seq, &found);
		if (found || step->kind != STEP_GRANT || events[i].seq <= 0)
			continue;
		event = palloc(sizeof(LedgerEvent));
		*event =
			(LedgerEvent){events[i], lease, step, i == 0 ? step->missed : 0};
		ledger->events = lappend(ledger->events, event);
		lease->events++;
	}
	if (count > 0)
		pfree(events);
}

/*
 * A STEP_END with no sums, which names the events of one of its lease's grants.
 * Those that a later step has named had left the lease, or have moved on.
 */
static StepRow *
spell_out(const StepRow *end, const StepRow *grant, known_hash *named)
{
	StepRow *step = palloc(sizeof(StepRow));
	int count;
	StepEvent *events = step_events(grant, &count);
	int kept = 0;

	for (int i = 0; i < count; i++)
		if (known_lookup(named, events[i].seq) == NULL)
			events[kept++] = events[i];
	*step = *grant;
	step_set_events(step, events, kept);
	step->head = end->head;
	step->number = end->number;
	step->kind = STEP_END;
	step->folded = false;
	step->tally = (Tally){0};
	return step;
}

/* Work out the leases, from the last step back. */
static void
add_leases(Ledger *ledger, List *steps, bool list_ended)
{
	TimestampTz now = GetCurrentTimestamp();
	known_hash *leases = known_create(CurrentMemoryContext, 32, NULL);
	known_hash *named = known_create(CurrentMemoryContext, 256, NULL);
	List *kept = NIL;
	ListCell *cell;

	for (int i = list_length(steps) - 1; i >= 0; i--)
	{
		const StepRow *step = list_nth(steps, i);
		LedgerLease *lease;

		CHECK_FOR_INTERRUPTS();
		if (step->kind == STEP_GRANT || step->kind == STEP_EXTEND ||
			(step->kind == STEP_SUMMARY && step->folded))
			ledger->leased_at = Max(ledger->leased_at, step->at);
		if (step->kind == STEP_SUMMARY)
			continue;
		lease = note_lease(ledger, leases, step, now);
		if (step->kind != STEP_GRANT || lease->closing == NULL ||
			lease->closing->kind != STEP_END)
			note_events(ledger, named, step, lease);
		else if (list_ended)
			ledger->ended =
				lappend(ledger->ended, spell_out(lease->closing, step, named));
	}
	known_destroy(named);
	known_destroy(leases);
	list_sort(ledger->events, compare_events);
	foreach(cell, ledger->leases)
	{
		LedgerLease *lease = lfirst(cell);

		if (!lease->closed || lease->events > 0)
			kept = lappend(kept, lease);
	}
	ledger->leases = kept;
}

/* Load a ledger, or only the parts that were asked for. */
void
ledger_load_parts(Consumer *consumer, Snapshot snapshot, int parts,
				  Ledger *ledger)
{
	List *steps;
	ListCell *cell;

	*ledger = (Ledger){0};
	snapshot = RegisterSnapshot(snapshot ? snapshot : GetLatestSnapshot());
	if (consumer->row.run != 0)
		read_slots(consumer, snapshot, parts & LEDGER_OWN_STEPS, ledger);
	UnregisterSnapshot(snapshot);
	list_sort(ledger->in_flight, compare_steps);

	steps = steps_in_order(consumer, ledger, parts & LEDGER_OPEN_STEPS);
	runs_add(&ledger->passed, 1, consumer->row.acked_seq);
	foreach(cell, steps)
	{
		const StepRow *step = lfirst(cell);

		runs_add_stored(&ledger->passed, step->passed);
		tally_add(&ledger->tally, &step->tally);
	}
	runs_sort(&ledger->passed);
	if (parts & LEDGER_LEASES)
		add_leases(ledger, steps, parts & LEDGER_OPEN_STEPS);
}

/* Add up a consumer's steps.  snapshot is a new one, or NULL to take that. */
void
ledger_load(Consumer *consumer, Snapshot snapshot, Ledger *ledger)
{
	ledger_load_parts(consumer, snapshot, LEDGER_OWN_STEPS | LEDGER_LEASES,
					  ledger);
}

/* The number before the first that is not passed. */
int64
ledger_position(const Ledger *ledger)
{
	const Runs *passed = &ledger->passed;

	return passed->count > 0 && passed->runs[0].first == 1
			   ? Min(passed->runs[0].last, MAX_SEQ - 1)
			   : 0;
}

/* NULL if the event is under no lease. */
LedgerEvent *
ledger_find_event(const Ledger *ledger, int64 seq)
{
	int low = 0;
	int high = list_length(ledger->events);

	while (low < high)
	{
		int middle = low + (high - low) / 2;
		LedgerEvent *event = list_nth(ledger->events, middle);

		if (event->event.seq == seq)
			return event;
		if (event->event.seq < seq)
			low = middle + 1;
		else
			high = middle;
	}
	return NULL;
}

/* Does the step record the loss of events whose keys are not known? */
bool
ledger_step_skips_gap(const StepRow *step)
{
	return !step->folded && step->tally.lost_events > 0 &&
		   step->seqs == (Datum) 0;
}

/*
 * The numbers that are not lost even if they are gone.  Whichever way an open
 * transaction ends, what it has in hand is not lost yet.
 */
static Runs
accounted_numbers(const Ledger *ledger, Excuses excuses, TimestampTz now)
{
	Runs numbers = {0};
	List *in_use = NIL;
	ListCell *cell;

	runs_add_all(&numbers, &ledger->passed);
	foreach(cell, ledger->in_flight)
	{
		const StepRow *step = lfirst(cell);
		int count;
		const StepEvent *events = step_events(step, &count);

		if (step->folded)
			continue;
		if (excuses.losses_in_flight || step->tally.lost_events == 0 ||
			(excuses.for_record && !ledger_step_skips_gap(step)))
			runs_add_stored(&numbers, step->passed);
		if (step->kind != STEP_GRANT && step->kind != STEP_EXTEND)
			continue;
		in_use = lappend(in_use, unconstify(StepRow *, step));
		for (int i = 0; i < count; i++)
			runs_add(&numbers, events[i].seq, events[i].seq);
	}
	foreach(cell, ledger->events)
	{
		const LedgerEvent *event = lfirst(cell);
		bool excused = excuses.expired_leases ||
					   (!event->lease->closed && event->lease->until > now);

		for (int i = 0; !excused && i < list_length(in_use); i++)
			excused =
				((StepRow *) list_nth(in_use, i))->lease == event->lease->id;
		if (excused)
			runs_add(&numbers, event->event.seq, event->event.seq);
	}
	runs_sort(&numbers);
	return numbers;
}

/* Add a hole, of whose numbers that many were lost events. */
static void
add_hole(Shortfall *loss, const StateCopy *copy, Run hole, int64 events)
{
	runs_add(&loss->holes, hole.first, hole.last);
	if (events == 0)
		return;
	if (loss->range.count == 0)
		loss->range.first = state_next_used(&copy->state, hole.first);
	loss->range.last = state_position(&copy->state, hole.last);
	loss->range.count += events;
}

/* Does a retained event have one of the numbers? */
static bool
has_stored(StateCopy *copy, Run numbers)
{
	Lag lag;

	copy_measure(copy, numbers.first - 1, &lag);
	return lag.events > 0 && lag.first_seq <= numbers.last;
}

/*
 * Find the events that were never stored, among numbers that are not evicted.
 * The stream can only count those, so the range is halved until that tells.
 */
static void
find_dropped(const Runs *accounted, StateCopy *copy, Run range, bool exactly,
			 Shortfall *loss)
{
	int64 missing;
	int64 middle;
	Run hole;
	Run next;

	CHECK_FOR_INTERRUPTS();
	if (!runs_next_hole(accounted, range.first - 1, range.last, &hole))
		return;
	if (!runs_next_hole(accounted, hole.last, range.last, &next))
		range.last = hole.last;
	if ((missing = copy_missing(copy, hole.first - 1, range.last)) == 0)
	{
		/* The stream may no longer be sure that these numbers are unused. */
		if (exactly && range.last == hole.last && !has_stored(copy, hole))
			add_hole(loss, copy, hole, 0);
		return;
	}
	if (range.last == hole.last &&
		(!exactly || missing >= copy_used(copy, hole.first, hole.last) ||
		 hole.first == hole.last))
	{
		add_hole(loss, copy, hole, missing);
		return;
	}
	middle = hole.first + (range.last - hole.first) / 2;
	find_dropped(accounted, copy, (Run){hole.first, middle}, exactly, loss);
	find_dropped(accounted, copy, (Run){middle + 1, range.last}, exactly, loss);
}

/* What the consumer has lost up to a number, and has no record of. */
void
ledger_find_loss(const Consumer *consumer, const Ledger *ledger,
				 StateCopy *copy, int64 through, Excuses excuses,
				 Shortfall *loss)
{
	int64 evicted = Min(through, copy->state.hot.tail.seq - 1);
	int64 position = ledger_position(ledger);
	Run hole = {0, position};
	Runs accounted;

	loss->range = (Range){0};
	loss->parts.length = 0;
	loss->holes = (Runs){0};
	if (position >= evicted && copy_missing(copy, position, through) == 0)
		return;
	accounted = accounted_numbers(ledger, excuses, copy->now);
	while (runs_next_hole(&accounted, hole.last, evicted, &hole))
		add_hole(loss, copy, hole, copy_used(copy, hole.first, hole.last));
	find_dropped(&accounted, copy, (Run){evicted + 1, through},
				 excuses.for_record, loss);
	gaps_explain(consumer, copy, loss->range, &loss->parts);
}
