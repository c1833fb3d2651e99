/*
 * steps.c
 *	  Recording what a call does to a shared consumer.
 *
 * A call changes the board through these functions, which gather the same
 * changes in a draft.  That becomes one step, or a few, before the call lets go
 * of the board.  So a board that is loaded from the rows lacks nothing.
 *
 * Every few dozen steps a call folds the committed ones into the few that are
 * still needed, and later steps are written over the others.  So the table
 * needs no vacuum, and what is written does not grow with the backlog.
 */
#include "postgres.h"

#include "consumer/steps.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "stream/ack_horizon.h"
#include "util/fault.h"
#include "util/seq_set.h"
#include "utils/datum.h"
#include "utils/memutils.h"

/* A fold is due after this many steps, and as many more as the last kept. */
#define FOLD_STEPS 32

#define MAX_EMPTY_LEASES 10000

/*
 * Passed numbers are kept in pieces, so that a fold can leave most of them
 * alone.  A piece of at least this many runs ends at a multiple of the span.
 */
#define MIN_PIECE_RUNS 64
#define PIECE_SPAN 4096

static void
add_event(StepEvents *list, StepEvent event)
{
	if (list->count == list->space)
	{
		list->space = Max(128, 2 * list->space);
		list->events =
			repalloc_huge(list->events, list->space * sizeof(StepEvent));
	}
	list->events[list->count++] = event;
}

/* Would eviction lose the event of an entry that has this state? */
static bool
needs_stream(int64 seq, const EntryState *state)
{
	return !state->gone && !state->copied && seq != 0 &&
		   state->retry.verdict != VERDICT_LOST;
}

/* Give an entry of one event a new state.  The caller sees to its held row. */
void
steps_set_entry(Work *work, Entry *entry, EntryState state)
{
	Draft *draft = &work->draft;
	StepEvents *returned = &draft->returned;
	StepEvent event = {EntrySeq(entry),
					   {entry->line->indexed.id, entry->tables}};

	Assert(work->mode != WORK_LOOK);
	if (event.seq != 0 && !needs_stream(event.seq, &state) &&
		(entry->state.gone || needs_stream(event.seq, &entry->state)))
		runs_add(&draft->passed, event.seq, event.seq);
	draft->has_events |= state.lease != NULL || entry->state.lease != NULL;
	if (state.lease != NULL)
		add_event(&draft->granted, event);
	else if (entry->state.lease != NULL)
	{
		if (entry->state.lease != draft->emptied)
			add_event(returned, event);
	}
	else
	{
		event.seq = 0;
		if (returned->count == 0 ||
			memcmp(&returned->events[returned->count - 1], &event,
				   sizeof(event)) != 0)
			add_event(returned, event);
	}
	change_entry(work->board, entry, state);
}

/* Give a lease its worker's name.  NULL leaves the name that it has. */
void
steps_name_worker(Lease *lease, const char *worker)
{
	if (worker != NULL)
		strlcpy(lease->worker, worker,
				pg_mbcliplen(worker, (int) strlen(worker), NAMEDATALEN - 1) +
					1);
}

/* Open a new lease or extend one, as STEP_GRANT or STEP_EXTEND. */
void
steps_grant(Work *work, Lease *lease, StepKind kind, int64 usecs,
			const char *worker)
{
	Draft *draft = &work->draft;

	steps_name_worker(lease, worker);
	draft->lease = lease->indexed.id;
	draft->grant = kind;
	draft->until = work->board->now + usecs;
	draft->worker = lease->worker[0] != '\0' ? lease->worker : NULL;
	change_lease(work->board, lease, -lease->closers, draft->until, true);
}

/* End a lease.  own is as for change_lease. */
void
steps_close_lease(Work *work, Lease *lease, bool own)
{
	Draft *draft = &work->draft;

	if (draft->closed != NIL && llast(draft->closed) == lease)
		return;
	draft->closed = lappend(draft->closed, lease);
	change_lease(work->board, lease, 1, lease->until, own);
}

/* That many more lost events are for a claim to report, or that many fewer. */
void
steps_add_untold(Work *work, int64 events)
{
	if (events == 0)
		return;
	work->draft.tally.untold_events += events;
	change_untold(work->board, events);
}

/* A slot whose row can be written over, or that has none. */
static StepRow
take_slot(Work *work)
{
	Consumer *consumer = work->consumer;

	for (;;)
	{
		StepRow row = step_blank(consumer, work->board->next_slot++);

		if (!row_fetch_dirty(&consumer->tables, &step_table, &row) ||
			((row.kind == STEP_FREE || row.run != consumer->row.run) &&
			 row_is_settled(&row.head)))
			return row;
	}
}

/* Write a step over another, under a new number. */
static void
overwrite(Work *work, const StepRow *old, StepRow *step)
{
	step->head = old->head;
	step->slot = old->slot;
	step->run = work->consumer->row.run;
	step->number = ++work->board->last_number;
	row_write(&work->consumer->tables, &step_table, step);
}

/*
 * Write steps of one kind for a list of events, or one step if that is empty.
 * The first also gets the sums that the draft still has.
 */
static void
write_steps(Work *work, StepRow step, StepEvents *list)
{
	Draft *draft = &work->draft;
	int done = 0;

	step.at = work->board->now;
	step.pid = MyProcPid;
	step.passed = runs_store(draft->passed.runs, draft->passed.count);
	step.tally = draft->tally;
	draft->passed.count = draft->passed.sorted = 0;
	draft->tally = (Tally){0};
	do
	{
		StepRow old = take_slot(work);
		int count = Min(list->count - done, MAX_STEP_EVENTS);

		step_set_events(&step, list->events + done, count);
		overwrite(work, &old, &step);
		change_writer(work->board)->steps++;
		step.passed = (Datum) 0;
		step.tally = (Tally){0};
		step.missed = 0;
		done += count;
	} while (done < list->count);
	list->count = 0;
}

/* Write the draft, if it has anything, and start a new one. */
void
steps_write(Work *work)
{
	Draft *draft = &work->draft;
	Writer *writer;
	ListCell *cell;

	if (work->board->skipped != NULL)
		change_take_skipped(work->board, &draft->passed);
	if (draft->returned.count == 0 && draft->closed == NIL &&
		draft->passed.count == 0 && draft->grant == STEP_FREE &&
		draft->tally.untold_events == 0)
		return;
	FAULT_POINT("lease_store");
	writer = change_mark(work->board);
	if (draft->lease != 0 && draft->has_events)
		writer->last_lease = draft->lease;
	runs_sort(&draft->passed);
	ack_horizon_moving(work->consumer->stream,
					   draft->passed.count > 0 ? draft->passed.runs[0].first - 1
											   : PG_INT64_MAX,
					   true);

	/* An event that is returned may be granted again, so this comes first. */
	foreach(cell, draft->closed)
	{
		const Lease *lease = lfirst(cell);
		StepKind kind = lease == draft->emptied ? STEP_END : STEP_CLOSE;

		if (lease->writer != writer)
			kind = STEP_TAKEOVER;
		else if (draft->returned.count > 0 && draft->granted.count == 0)
			writer->last_lease = lease->indexed.id;
		write_steps(work, (StepRow){.kind = kind, .lease = lease->indexed.id},
					&draft->returned);
	}
	if (draft->returned.count > 0 ||
		(draft->closed == NIL && draft->grant == STEP_FREE))
		write_steps(work, (StepRow){.kind = STEP_RETURN, .lease = draft->lease},
					&draft->returned);
	if (draft->grant != STEP_FREE)
		write_steps(work,
					(StepRow){.kind = draft->grant,
							  .lease = draft->lease,
							  .until = draft->until,
							  .worker = draft->worker,
							  .missed = draft->missed},
					&draft->granted);
	gaps_add(work->consumer, &draft->losses);
	draft->losses.length = 0;
	draft->closed = NIL;
	draft->grant = STEP_FREE;
	draft->missed = 0;
}

typedef struct Fold
{
	Work *work;
	Ledger ledger;
	bool *needed;  /* for each slot */
	int next_slot; /* those before it are all needed */
	int kept;
} Fold;

static int
compare_ends(const ListCell *a, const ListCell *b)
{
	TimestampTz x = ((const LedgerLease *) lfirst(a))->until;
	TimestampTz y = ((const LedgerLease *) lfirst(b))->until;

	return (x < y) - (x > y);
}

/* Keep the steps that a lease needs, but end empty ones that are too many. */
static void
keep_leases(Fold *fold)
{
	Board *board = fold->work->board;
	int empty = 0;
	ListCell *cell;

	list_sort(fold->ledger.leases, compare_ends);
	foreach(cell, fold->ledger.leases)
	{
		const LedgerLease *stored = lfirst(cell);
		Lease *lease = board_find_lease(board, stored->id);

		if (stored->events == 0 && lease != NULL && lease->changes == 0 &&
			lease->writer == NULL && lease->events == 0 &&
			(lease->until <= board->now || ++empty > MAX_EMPTY_LEASES))
		{
			change_lease(board, lease, 1, lease->until, true);
			continue;
		}
		fold->needed[stored->first->slot] = true;
		fold->needed[stored->latest->slot] = true;
		if (stored->heartbeat != NULL)
			fold->needed[stored->heartbeat->slot] = true;
		if (stored->closed)
			fold->needed[stored->closing->slot] = true;
	}
	foreach(cell, fold->ledger.events)
		fold->needed[((LedgerEvent *) lfirst(cell))->grant->slot] = true;
}

/* Leave a step only the events that it still has under a lease, and no sums. */
static void
reduce(Fold *fold, const StepRow *step)
{
	StepRow reduced = *step;
	int count;
	StepEvent *events = step_events(step, &count);
	int kept = 0;

	for (int i = 0; i < count; i++)
	{
		LedgerEvent *event = ledger_find_event(&fold->ledger, events[i].seq);

		if (event != NULL && event->grant == step)
			events[kept++] = events[i];
		else if (i == 0)
			reduced.missed = 0;
	}
	reduced.tally = (Tally){0};
	if (kept == count && step->passed == (Datum) 0 &&
		tally_is_empty(&step->tally))
		return;
	step_set_events(&reduced, events, kept);
	reduced.passed = (Datum) 0;
	reduced.folded = true;
	row_write(&fold->work->consumer->tables, &step_table, &reduced);
}

/* The lowest number that a step has passed. */
static int64
first_passed(const StepRow *step)
{
	SeqSetCursor cursor = seq_set_open(step->passed);

	seq_set_next_run(&cursor);
	return cursor.first;
}

static int
compare_pieces(const ListCell *a, const ListCell *b)
{
	int64 x = first_passed(lfirst(a));
	int64 y = first_passed(lfirst(b));

	return (x > y) - (x < y);
}

/* Keep the stored piece that equals a new one, if there is one. */
static bool
keep_piece(Fold *fold, List *stored, int *at, const StepRow *piece)
{
	for (; *at < list_length(stored); (*at)++)
	{
		const StepRow *old = list_nth(stored, *at);

		if (first_passed(old) > first_passed(piece))
			break;
		if (datum_image_eq(old->passed, piece->passed, false, -1))
			return fold->needed[old->slot] = true;
	}
	return false;
}

/*
 * The summaries that have yet to be written.  The first has the sums, and the
 * others only passed numbers.
 */
static List *
cut_pieces(Fold *fold)
{
	const Runs *passed = &fold->ledger.passed;
	List *stored = NIL;
	List *pieces = NIL;
	ListCell *cell;
	int first = 0;
	int at = 0;

	foreach(cell, fold->ledger.slots)
	{
		StepRow *step = lfirst(cell);

		if (step->kind == STEP_SUMMARY && step->passed != (Datum) 0 &&
			tally_is_empty(&step->tally))
			stored = lappend(stored, step);
	}
	list_sort(stored, compare_pieces);
	do
	{
		StepRow *piece = palloc0(sizeof(StepRow));
		int end = Min(first + MIN_PIECE_RUNS, passed->count);

		while (end < passed->count &&
			   passed->runs[end].first / PIECE_SPAN ==
				   passed->runs[end - 1].first / PIECE_SPAN)
			end++;
		piece->kind = STEP_SUMMARY;
		piece->folded = true;
		piece->passed = runs_store(passed->runs + first, end - first);
		if (first == 0)
		{
			piece->tally = fold->ledger.tally;
			piece->at = fold->ledger.leased_at;
		}
		if (first == 0 || !keep_piece(fold, stored, &at, piece))
			pieces = lappend(pieces, piece);
		first = end;
	} while (first < passed->count);
	return pieces;
}

/* Write a summary, if possible over a step that is no longer needed. */
static void
write_piece(Fold *fold, StepRow *piece)
{
	StepRow old;

	for (; fold->next_slot < list_length(fold->ledger.slots); fold->next_slot++)
	{
		StepRow *step = list_nth(fold->ledger.slots, fold->next_slot);

		if (!fold->needed[step->slot] && step->kind != STEP_FREE)
		{
			fold->needed[step->slot] = true;
			overwrite(fold->work, step, piece);
			return;
		}
	}
	old = take_slot(fold->work);
	if (old.slot < list_length(fold->ledger.slots))
		fold->needed[old.slot] = true;
	overwrite(fold->work, &old, piece);
}

/*
 * Free the slots that are not needed, and delete those that will not be used.
 */
static void
free_slots(Fold *fold)
{
	Tables *tables = &fold->work->consumer->tables;
	int in_use = fold->kept + list_length(fold->ledger.in_flight);
	ListCell *cell;

	foreach(cell, fold->ledger.slots)
	{
		StepRow *step = lfirst(cell);
		StepRow blank = step_blank(fold->work->consumer, step->slot);

		CHECK_FOR_INTERRUPTS();
		if (fold->needed[step->slot] || !ItemPointerIsValid(&step->head.tid) ||
			(step->kind == STEP_FREE && step->head.contended))
			continue;
		blank.head = step->head;
		blank.folded = true;
		if (step->slot >= 3 * (FOLD_STEPS + in_use))
			row_delete(tables, &step_table, &step->head.tid);
		else if (step->kind != STEP_FREE)
			row_write(tables, &step_table, &blank);
	}
}

/* Replace the committed steps by as few as say the same. */
static void
fold_steps(Work *work)
{
	Fold fold = {work};
	List *pieces;
	ListCell *cell;

	/* A fold moves errors from one step to another. */
	rows_keep_copies(&work->consumer->def);
	change_mark(work->board)->has_folded = true;
	ledger_load_parts(work->consumer, NULL, LEDGER_LEASES, &fold.ledger);
	fold.needed = palloc0(list_length(fold.ledger.slots));
	keep_leases(&fold);
	foreach(cell, fold.ledger.slots)
		if (fold.needed[foreach_current_index(cell)])
			reduce(&fold, lfirst(cell));
	pieces = cut_pieces(&fold);
	fold.kept = list_length(pieces);
	foreach(cell, fold.ledger.slots)
		fold.kept += fold.needed[foreach_current_index(cell)];
	foreach(cell, pieces)
		write_piece(&fold, lfirst(cell));
	free_slots(&fold);
	work->board->new_steps = 0;
	work->board->kept_steps = fold.kept;
}

/* Have enough steps committed, with no open transaction that has folded? */
bool
steps_fold_is_due(Board *board)
{
	int64 due = FOLD_STEPS + board->kept_steps;
	dlist_iter iter;

	if (board->new_steps < due)
		return false;
	dlist_foreach(iter, &board->writers)
	{
		const Writer *writer = dlist_container(Writer, in_board, iter.cur);

		if (writer->has_folded)
			return false;
		due += writer->steps;
	}
	return board->new_steps >= due;
}

/* Nobody else folds until this transaction ends, so it should do so soon. */
void
steps_fold_if_due(Work *work)
{
	MemoryContext context;
	MemoryContext old;

	if (!steps_fold_is_due(work->board))
		return;
	context = AllocSetContextCreate(CurrentMemoryContext, "stream_ring fold",
									ALLOCSET_DEFAULT_SIZES);
	old = MemoryContextSwitchTo(context);
	fold_steps(work);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
}
