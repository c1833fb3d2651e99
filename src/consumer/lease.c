/*
 * lease.c
 *	  What a worker does with its lease.
 *
 * A lease is a random number.  It stays good, even past its time, until a claim
 * ends it.  One transaction at a time may extend it, add to it or end it.  Its
 * single events can be ended by any number of others meanwhile.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/lease.h"
#include "consumer/work.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

/*
 * Find a lease that is open, or raise SR005.  With to_own, wait until no other
 * transaction is changing the lease itself.
 */
Lease *
lease_open(Work *work, int64 id, bool to_own)
{
	const Consumer *consumer = work->consumer;
	Lease *lease;

	do
		lease = board_find_lease(work->board, id);
	while (work_wait_for(work, change_monopolist(work->board)) ||
		   (lease != NULL && (to_own || lease->closers > 0) &&
			work_wait_for(work, lease->writer)));
	if (lease == NULL || lease->closers > 0)
		ereport(
			ERROR,
			(errcode(ERRCODE_LEASE_LOST),
			 errmsg("lease %lld of consumer \"%s\" of stream \"%s\" is lost",
					(long long) id, consumer->def.name, consumer->stream->name),
			 errdetail(
				 "It has ended already, or expired and was taken over, or was ended by seek or skip_event."),
			 errhint(
				 "Roll back and claim again. If work takes longer than lease_seconds, use stream_ring.extend_lease.")));
	return lease;
}

/* Raise SR002 for an event that a worker has named. */
static void
report_not_leased(const Consumer *consumer, int64 id, int64 seq)
{
	ereport(
		ERROR,
		(errcode(ERRCODE_UNKNOWN_POSITION),
		 errmsg("event %lld of stream \"%s\" is not under lease %lld",
				(long long) seq, consumer->stream->name, (long long) id),
		 errhint(
			 "Give the seq of a claimed event. stream_ring.leased lists them.")));
}

static int
compare_entries(const ListCell *a, const ListCell *b)
{
	int64 x = EntrySeq((const Entry *) lfirst(a));
	int64 y = EntrySeq((const Entry *) lfirst(b));

	return (x > y) - (x < y);
}

/* A list of a lease's entries, by seq. */
static List *
entries_of(Lease *lease)
{
	List *entries = NIL;
	dlist_iter iter;

	dlist_foreach(iter, &lease->entries)
		entries = lappend(entries, dlist_container(Entry, in_lease, iter.cur));
	list_sort(entries, compare_entries);
	return entries;
}

/* The highest seq that a lease has. */
static int64
last_seq_of(Lease *lease)
{
	int64 last = 0;
	dlist_iter iter;

	dlist_foreach(iter, &lease->entries)
		last = Max(last, EntrySeq(dlist_container(Entry, in_lease, iter.cur)));
	return last;
}

/* Get the board and a lease that this call is to end. */
static Lease *
begin_ending(Work *work, Consumer *consumer, int64 id)
{
	Lease *lease;

	work_begin(work, consumer, WORK_WRITE);
	lease = lease_open(work, id, true);
	work->draft.lease = id;

	/* Otherwise a rollback elsewhere could give it an event back. */
	if (lease->events_leaving == 0)
		work->draft.emptied = lease;
	return lease;
}

/* End a lease, and hand back the events that it still has. */
void
lease_return_all(Work *work, Lease *lease)
{
	while (lease->events > 0)
		tend_return(work, dlist_head_element(Entry, in_lease, &lease->entries));
	steps_close_lease(work, lease, true);
}

/* Finish ending a lease.  failed has the lines whose events have failed. */
static void
finish_ending(Work *work, Lease *lease, List *failed)
{
	ListCell *cell;

	lease_return_all(work, lease);
	work->chores_left = FEW_CHORES;
	foreach(cell, failed)
		tend_line(work, lfirst(cell));
	work_end(work);
}

/* Acknowledge a lease's events up to a number.  Returns how many there were. */
static int64
acknowledge_through(Work *work, Lease *lease, int64 seq)
{
	int64 before = lease->events;
	dlist_mutable_iter iter;

	dlist_foreach_modify(iter, &lease->entries)
	{
		Entry *entry = dlist_container(Entry, in_lease, iter.cur);

		if (EntrySeq(entry) <= seq)
			tend_finish(work, entry, true);
	}
	if (lease->events < before)
		pace_note(&work->draft.tally.pace, before - lease->events,
				  work->board->now);
	return before - lease->events;
}

/* Fail all of a lease's events.  Only the first of each key has the delay.
 * Returns their lines. */
static List *
fail_all(Work *work, Lease *lease, int64 delay, const char *error)
{
	Verdict verdict = lease->events == 1 ? VERDICT_FAILED : VERDICT_SUSPECT;
	List *lines = NIL;
	ListCell *cell;

	foreach(cell, entries_of(lease))
	{
		Entry *entry = lfirst(cell);
		const Entry *first = line_first(entry->line);

		if (entry->line->leased == 1)
			lines = lappend(lines, entry->line);
		tend_fail(work, entry, verdict, work->board->now,
				  entry == first || !retry_is_failing(&first->state.retry)
					  ? delay
					  : 0,
				  error);
	}
	return lines;
}

/* With seq NULL, acknowledge all of the lease's events.  None is a failure. */
void
lease_ack(Consumer *consumer, int64 id, const int64 *seq)
{
	Work work;
	Lease *lease = begin_ending(&work, consumer, id);
	List *failed = NIL;

	if (seq != NULL && lease->events > 0 && *seq > last_seq_of(lease))
		report_not_leased(consumer, id, *seq);
	if (acknowledge_through(&work, lease, seq ? *seq : PG_INT64_MAX) == 0)
		failed = fail_all(&work, lease, LEASE_BACK_OFF, NULL);
	finish_ending(&work, lease, failed);
}

/* End a lease as failed.  With seq, the events before that one are done. */
void
lease_fail(Consumer *consumer, int64 id, const int64 *seq, int64 delay,
		   const char *error)
{
	Work work;
	Lease *lease = begin_ending(&work, consumer, id);
	Entry *entry = seq ? board_find_leased(work.board, *seq) : NULL;
	List *failed = NIL;

	error = rows_clip_error(error);
	if (seq == NULL)
		failed = fail_all(&work, lease, delay, error);
	else if (entry == NULL || entry->state.lease != lease)
		report_not_leased(consumer, id, *seq);
	else
	{
		acknowledge_through(&work, lease, *seq - 1);
		tend_fail(&work, entry, VERDICT_FAILED, work.board->now, delay, error);
		failed = list_make1(entry->line);
	}
	finish_ending(&work, lease, failed);
}

/* End a lease as if it had never been taken. */
void
lease_release(Consumer *consumer, int64 id)
{
	Work work;

	lease_return_all(&work, begin_ending(&work, consumer, id));
	work_end(&work);
}

/* Make a lease last that long from now. */
void
lease_extend(Consumer *consumer, int64 id, int64 usecs)
{
	Work work;
	Lease *lease;

	work_begin(&work, consumer, WORK_WRITE);
	lease = lease_open(&work, id, true);
	steps_grant(&work, lease, STEP_EXTEND, usecs, NULL);
	work_end(&work);
}

/* The open transaction that has taken an event from its lease, if any. */
static TransactionId
find_ender(const Ledger *ledger, int64 seq)
{
	ListCell *cell;

	foreach(cell, ledger->in_flight)
	{
		const StepRow *step = lfirst(cell);
		int count;
		const StepEvent *events = step_events(step, &count);

		for (int i = 0; i < count && !step->folded; i++)
			if (events[i].seq == seq)
				return step->head.xmin;
	}
	return InvalidTransactionId;
}

/* The numbers of the events that have a row in the hold. */
static Runs
held_numbers(Board *board)
{
	Runs numbers = {0};
	dlist_iter iter;

	dlist_foreach(iter, &board->lines)
	{
		Line *line = dlist_container(Line, in_board, iter.cur);

		CHECK_FOR_INTERRUPTS();
		for (Entry *entry = line_first(line); entry; entry = entry_next(entry))
			if (entry->state.has_row && !entry_is_mark(entry))
				entry_add_members(entry, &numbers);
	}
	runs_sort(&numbers);
	return numbers;
}

/*
 * An event is not under the lease.  That is harmless if the worker is repeating
 * a call, so that the event is done, or with may_be_held has been set aside or
 * found to be gone.  Returns false if it had to wait for a transaction to know.
 * That one may just have ended, so once it is enough to look again.
 */
static bool
check_repeat(Work *work, const Ledger *ledger, const Runs *held, int64 id,
			 int64 seq, bool may_be_held, int64 *looked_again)
{
	const LedgerEvent *stored = ledger_find_event(ledger, seq);
	bool is_repeat = runs_contain(&ledger->passed, seq);

	if (stored != NULL && stored->lease->id == id)
	{
		TransactionId ender = find_ender(ledger, seq);

		if (!TransactionIdIsValid(ender))
		{
			if (*looked_again == seq)
				report_not_leased(work->consumer, id, seq);
			*looked_again = seq;
		}
		work_wait(work, ender);
		return false;
	}
	if (runs_contain(held, seq) ||
		(!is_repeat && seq > 0 && seq < work->copy.state.hot.tail.seq))
		is_repeat = may_be_held;
	if (!is_repeat)
		report_not_leased(work->consumer, id, seq);
	return true;
}

/* Get a lease once this transaction can end those of its events. */
static Lease *
open_for_events(Work *work, int64 id, const int64 *seqs, int count,
				bool may_be_held)
{
	int64 looked_again = 0;

	for (;;)
	{
		Lease *lease = lease_open(work, id, false);
		bool has_ledger = false;
		bool waited = false;
		Ledger ledger;
		Runs held;

		for (int i = 0; i < count && !waited; i++)
		{
			const Entry *entry = board_find_leased(work->board, seqs[i]);

			if (entry != NULL && entry->state.lease == lease)
			{
				waited = work_wait_for(work, entry->writer);
				continue;
			}
			if (!has_ledger)
			{
				ledger_load(work->consumer, NULL, &ledger);
				held = held_numbers(work->board);
			}
			has_ledger = true;
			waited = !check_repeat(work, &ledger, &held, id, seqs[i],
								   may_be_held, &looked_again);
		}
		if (waited)
			continue;
		work->draft.lease = id;
		return lease;
	}
}

/* Acknowledge single events.  Returns how many were not done already. */
int64
lease_ack_events(Consumer *consumer, int64 id, const int64 *seqs, int count)
{
	int64 done = 0;
	Lease *lease;
	Work work;

	work_begin(&work, consumer, WORK_WRITE);
	lease = open_for_events(&work, id, seqs, count, false);
	for (int i = 0; i < count; i++)
	{
		Entry *entry = board_find_leased(work.board, seqs[i]);

		if (entry == NULL || entry->state.lease != lease)
			continue;
		tend_finish(&work, entry, true);
		done++;
	}
	if (done > 0)
		pace_note(&work.draft.tally.pace, done, work.board->now);
	work_end(&work);
	return done;
}

/* Fail or snooze one event.  The later ones of its key leave the lease too. */
void
lease_fail_event(Consumer *consumer, int64 id, int64 seq, Verdict verdict,
				 int64 delay, const char *error)
{
	Work work;
	Lease *lease;
	Entry *entry;

	work_begin(&work, consumer, WORK_WRITE);
	lease = open_for_events(&work, id, &seq, 1, true);
	entry = board_find_leased(work.board, seq);
	if (entry != NULL && entry->state.lease == lease)
	{
		const Writer *own = change_own_writer(work.board);
		Line *line = entry->line;
		ListCell *cell;

		foreach(cell, line->leased > 1 ? entries_of(lease) : NIL)
		{
			Entry *later = lfirst(cell);

			if (later->line == line && EntrySeq(later) > seq &&
				(later->writer == NULL || later->writer == own))
				tend_return(&work, later);
		}
		tend_fail(&work, entry, verdict, work.board->now, delay,
				  rows_clip_error(error));
		work.chores_left = FEW_CHORES;
		tend_line(&work, line);
	}
	work_end(&work);
}

/* A leased event, as the worker is to see it again. */
typedef struct Listed
{
	int64 seq;
	int64 line;
	EntryState state;
} Listed;

/*
 * Hand a lease's events to a sink.  They may be many and large, so they are
 * fetched after the board has been let go.
 */
void
lease_list(Consumer *consumer, int64 id, Grant *grant, Delivery *delivery)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring leased", ALLOCSET_DEFAULT_SIZES);
	List *entries;
	Listed *listed;
	ListCell *cell;
	Work work;

	work_begin(&work, consumer, WORK_LOOK);
	entries = entries_of(lease_open(&work, id, true));
	listed = palloc(list_length(entries) * sizeof(Listed));
	foreach(cell, entries)
	{
		const Entry *entry = lfirst(cell);

		listed[foreach_current_index(cell)] =
			(Listed){EntrySeq(entry), entry->line->indexed.id, entry->state};
	}
	work_end(&work);

	for (const Listed *at = listed; at < listed + list_length(entries); at++)
	{
		MemoryContext old = MemoryContextSwitchTo(context);
		const HeldRow *held =
			at->state.copied ? hold_find(consumer, at->line, at->seq) : NULL;
		StoredEvent stored = {{.payload = "", .erased = true}, at->seq};

		if (held != NULL)
			hold_event(held, &stored);
		MemoryContextSwitchTo(old);
		if (held == NULL &&
			intake_fetch(&work, &work.fetcher, at->seq) == FETCH_FOUND)
			stored = work.fetcher.reader.current;
		*grant = (Grant){id, at->state.retry.attempts + 1};
		delivery->emit(delivery->sink, &stored, at->state.missed);
		MemoryContextReset(context);
	}
	intake_end_fetching(&work.fetcher);
	MemoryContextDelete(context);
}
