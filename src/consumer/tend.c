/*
 * tend.c
 *	  What becomes of events that are not simply done.
 *
 * Leases and copies expire, a held key's later events follow it into the hold,
 * and parked events get a way on when the letters have room.  None of this is
 * done when it falls due.  The line is queued for a chore, for a later call.
 *
 * A call that only looks goes through the same code, and stops where it would
 * first have to write.
 */
#include "postgres.h"

#include <math.h>

#include "catalog/lifecycle.h"
#include "common/hashfn.h"
#include "consumer/hold.h"
#include "consumer/letter.h"
#include "consumer/tend.h"
#include "miscadmin.h"
#include "stream/upkeep.h"
#include "utils/memutils.h"

/* A delay is drawn from within this part of its nominal length, either way. */
#define JITTER 0.25

/* The events that one key has lost in a call. */
typedef struct KeyLoss
{
	Entry *first; /* NULL: none */
	int64 events; /* with what they were to report themselves */
	const char *key;
} KeyLoss;

/* Memory for one event's row and letter. */
static MemoryContext
begin_scratch(void)
{
	return MemoryContextSwitchTo(AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring event", ALLOCSET_DEFAULT_SIZES));
}

static void
end_scratch(MemoryContext outer)
{
	MemoryContextDelete(MemoryContextSwitchTo(outer));
}

/* May the call do one more chore?  One that only looks notes that it would. */
static bool
may_write(Work *work)
{
	CHECK_FOR_INTERRUPTS();
	work->wants_to_write = true;
	if (work->mode == WORK_LOOK || work->chores_left <= 0)
		return false;
	work->chores_left--;
	return true;
}

/* The row of an entry that has one. */
HeldRow *
tend_row(Work *work, const Entry *entry)
{
	HeldRow *row =
		hold_find(work->consumer, entry->line->indexed.id, EntrySeq(entry));

	if (row == NULL)
	{
		/* Someone has changed the table by hand, so start again from it. */
		work->board->is_loaded = false;
		elog(ERROR, "could not find held event %lld of consumer \"%s\"",
			 (long long) EntrySeq(entry), work->consumer->def.name);
	}
	return row;
}

/* Get an entry's first event, from the hold or else from the stream. */
Fetched
tend_load(Work *work, Fetcher *fetcher, const Entry *entry, Loaded *loaded)
{
	Fetched fetched;

	if (entry->state.has_row)
		loaded->row = *tend_row(work, entry);
	if (entry->state.copied)
	{
		hold_event(&loaded->row, &loaded->stored);
		return FETCH_FOUND;
	}
	if ((fetched = intake_fetch(work, fetcher, EntrySeq(entry))) != FETCH_FOUND)
		return fetched;
	loaded->stored = fetcher->reader.current;

	/* The stream still has what this transaction has erased. */
	lifecycle_apply_erasures(work->consumer->def.stream, &loaded->stored);
	if (!entry->state.has_row)
	{
		loaded->row = hold_describe(work->consumer, &loaded->stored);
		loaded->row.order =
			(EventOrder){entry->line->indexed.id, entry->tables};
	}
	return FETCH_FOUND;
}

/* The entry of an event whose key is not known, or NULL.  This is slow. */
Entry *
tend_find(Board *board, int64 seq)
{
	Entry *entry = board_find_leased(board, seq);
	dlist_iter iter;

	dlist_foreach(iter, &board->lines)
	{
		Line *line = dlist_container(Line, in_board, iter.cur);

		for (Entry *next = line_first(line);
			 entry == NULL && next != NULL && EntrySeq(next) <= seq;
			 next = entry_next(next))
		{
			int64 member = 0;

			for (int i = 0; i < next->events && member < seq; i++)
				member = entry_seq_at(next, i, member);
			if (member == seq && !entry_is_mark(next))
				entry = line_find(board, line, seq);
		}
		if (entry != NULL)
			break;
	}
	return entry;
}

/* Write an entry's row, which took old_bytes before.  This ends any lease. */
void
tend_store(Work *work, Entry *entry, HeldRow *row, int64 old_bytes)
{
	Line *line = entry->line;

	rows_keep_copies(&work->consumer->def);
	row->stored_at = work->board->now;
	row_write(&work->consumer->tables, &held_table, row);
	steps_set_entry(
		work, entry,
		(EntryState){NULL, row->retry, row->missed, true, row->copied});
	line->expires_at = Min(line->expires_at, hold_expiry(work->consumer, row));
	if (row->bytes != old_bytes)
		change_held_bytes(work->board, line, row->bytes - old_bytes);
	line_place(work->board, line);
}

/* Remove an event.  Unless a worker has done it, another reports its missed. */
void
tend_finish(Work *work, Entry *entry, bool acknowledged)
{
	if (entry->state.has_row)
	{
		MemoryContext outer = begin_scratch();
		HeldRow *row = tend_row(work, entry);

		rows_keep_copies(&work->consumer->def);
		row_delete(&work->consumer->tables, &held_table, &row->head.tid);
		change_held_bytes(work->board, entry->line, -row->bytes);
		end_scratch(outer);
	}
	if (!acknowledged)
		steps_add_untold(work, entry->state.missed);
	steps_set_entry(work, entry, (EntryState){.gone = true});
}

/* Take an event from its lease, as if it had never been there. */
void
tend_return(Work *work, Entry *entry)
{
	EntryState state = entry->state;

	state.lease = NULL;
	state.missed =
		state.missed > 0 && state.has_row ? tend_row(work, entry)->missed : 0;
	steps_add_untold(work, entry->state.missed - state.missed);
	steps_set_entry(work, entry, state);
}

/* Lower one of the board's least needs. */
static void
note_need(int64 *least, int64 bytes)
{
	*least = *least == 0 ? bytes : Min(*least, bytes);
}

/* Would the event's letter be sent?  If not, the board notes what it takes. */
static bool
letter_fits(Work *work, const Loaded *loaded, const char *error)
{
	Consumer *consumer = work->consumer;
	int64 bytes;

	if (!OidIsValid(consumer->def.dead_letter))
		return false;
	bytes = letter_bytes(consumer, &loaded->stored, loaded->row.retry.attempts,
						 error);
	if (letter_may_fit(consumer, bytes))
		return true;
	note_need(&work->board->stuck_letter_bytes, bytes);
	return false;
}

/* Move an event to the dead letters.  Returns false if they cannot take it. */
bool
tend_bury(Work *work, Entry *entry, Loaded *loaded, const char *error)
{
	if (!letter_fits(work, loaded, error) ||
		(work->mode == WORK_LOOK && !may_write(work)))
		return false;
	letter_send(work->consumer, &loaded->stored, loaded->row.retry.attempts,
				error);
	work->draft.tally.buried_events++;
	tend_finish(work, entry, false);
	return true;
}

/* The delay after a leased event's attempt.  It is the same whoever asks. */
static int64
backoff_usecs(const Consumer *consumer, const Entry *entry)
{
	double seconds = Min(ldexp(consumer->def.backoff_seconds,
							   Min(entry->state.retry.attempts, 100)),
						 consumer->def.max_backoff_seconds);
	double chance = murmurhash32((uint32) entry->state.lease->indexed.id) /
					(double) PG_UINT32_MAX;

	return (int64) (seconds * (1 + JITTER * (2 * chance - 1)) * USECS_PER_SEC);
}

/*
 * Take an event from its lease and hold it, or send its letter.  It has failed,
 * unless the verdict is a snooze.  One that has been evicted is simply
 * returned, and is then found to be lost.
 */
void
tend_fail(Work *work, Entry *entry, Verdict verdict, TimestampTz failed_at,
		  int64 delay, const char *error)
{
	Consumer *consumer = work->consumer;
	Retry retry = {verdict, entry->state.retry.attempts, failed_at};
	MemoryContext outer;
	Loaded loaded;
	HeldRow *row = &loaded.row;

	/* The error may quote the event. */
	rows_keep_copies(&consumer->def);
	retry.at +=
		delay == LEASE_BACK_OFF ? backoff_usecs(consumer, entry) : delay;
	if (verdict != VERDICT_SNOOZED)
	{
		retry.attempts = Min(retry.attempts, 2 * MAX_ATTEMPTS) + 1;
		work->draft.tally.failed_at = work->board->now;
		work->draft.tally.error = error;
	}

	outer = begin_scratch();
	if (tend_load(work, &work->fetcher, entry, &loaded) != FETCH_FOUND)
		tend_return(work, entry);
	else
	{
		int64 old_bytes = row->bytes;

		/* Unless it has failed since, its worker may have had it whole. */
		if (loaded.stored.event.erased && row->error == NULL && error != NULL &&
			verdict != VERDICT_SNOOZED)
			work->draft.tally.error = error = "the event has been erased";
		row->retry = retry;
		row->missed = entry->state.missed;
		if (verdict != VERDICT_SNOOZED)
			row->error = error;
		if (!retry_is_exhausted(&retry, consumer->def.max_attempts) ||
			!tend_bury(work, entry, &loaded, error))
		{
			/* If max_attempts is raised, a parked event comes at once. */
			if (retry_is_exhausted(&retry, consumer->def.max_attempts))
				row->retry.at = failed_at;
			if (!row->copied && hold_event_bytes(&loaded.stored.event) <=
									change_hold_room(work->board))
				hold_copy(consumer, row, &loaded.stored.event);
			tend_store(work, entry, row, old_bytes);
		}
	}
	end_scratch(outer);

	/* Lines that wait for room in the hold may now get this one's. */
	work->has_no_victim = false;
	if (work->board->stuck_hold_bytes > 0 &&
		OidIsValid(consumer->def.dead_letter))
		note_need(&work->board->stuck_letter_bytes, 1);
}

/* When the keys of a lease that has run out may next have an event to give. */
static TimestampTz
retry_after_expiry(const Work *work, Lease *lease)
{
	const Consumer *consumer = work->consumer;
	const Entry *first = dlist_head_element(Entry, in_lease, &lease->entries);
	dlist_iter iter;

	if (lease->events == 1 &&
		first->state.retry.attempts + 1 >= consumer->def.max_attempts)
		return lease->until;

	/* No delay is served for a lost event, or by a redriven one ahead. */
	dlist_foreach(iter, &lease->entries)
	{
		const Entry *entry = dlist_container(Entry, in_lease, iter.cur);

		if (line_first(entry->line)->state.lease != lease ||
			EntrySeq(entry) <= consumer->stream->settings.trimmed_through ||
			(!entry->state.copied &&
			 EntrySeq(entry) < work->copy.state.hot.tail.seq))
			return lease->until;
	}
	return lease->until + backoff_usecs(consumer, first);
}

/* Fail the events that a line has under an expired lease. */
static void
fail_expired(Work *work, Line *line)
{
	Lease *lease = line->lease;
	int64 delay = LEASE_BACK_OFF;
	Entry *next;

	steps_close_lease(work, lease, false);
	for (Entry *entry = line_first(line); line->leased > 0; entry = next)
	{
		next = entry_next(entry);
		if (entry->state.lease == NULL)
			continue;
		tend_fail(work, entry,
				  lease->expired_alone ||
						  retry_is_on_trial(&entry->state.retry,
											work->consumer->def.max_attempts)
					  ? VERDICT_FAILED
					  : VERDICT_EXPIRED,
				  Min(lease->until, work->board->now), delay, "lease expired");
		delay = 0;
	}
}

/*
 * Close a lease that has run out.  If this transaction has set its end, others
 * must not go by that, so its events fail at once, which pins their lines.
 */
static void
take_over(Work *work, Lease *lease)
{
	List *lines = NIL;
	ListCell *cell;
	dlist_iter iter;

	steps_close_lease(work, lease, false);
	if (lease->writer == NULL)
		return;
	dlist_foreach(iter, &lease->entries)
		lines =
			lappend(lines, dlist_container(Entry, in_lease, iter.cur)->line);
	foreach(cell, lines)
		if (((Line *) lfirst(cell))->leased > 0 &&
			!line_is_foreign(lfirst(cell), lease->writer))
			fail_expired(work, lfirst(cell));
}

/*
 * Close the leases of a queue that have run out.  Their lines get a chore.  A
 * waiter need not wake for one whose events would only move to the hold, and
 * its worker may yet finish.
 */
static void
expire_leases(Work *work, Queue *queue)
{
	Queued *first;
	Queue seen;

	queue_init(&seen);
	while ((first = queue_first(queue)) && first->rank <= work->board->now)
	{
		Lease *lease = LeaseOfExpiry(first);

		lease->expired_alone = lease->events == 1;
		lease->retry_at = retry_after_expiry(work, lease);
		if (work->mode != WORK_LOOK)
		{
			take_over(work, lease);
			continue;
		}
		work->wants_to_write |= lease->retry_at <= work->board->now;
		if (work->expired_leases++ == 0 ||
			lease->retry_at < work->expired_retry_at)
			work->expired_retry_at = lease->retry_at;
		queue_put(&seen, first, first->rank, 0);
	}
	if (first != NULL && seen.members > 0)
		work->expired_retry_at = Min(work->expired_retry_at, first->rank);
	while ((first = queue_first(&seen)) != NULL)
		queue_put(queue, first, first->rank, 0);
}

/* A lease stays good past its time, until a claim comes here. */
void
tend_expire_leases(Work *work)
{
	Writer *own = change_own_writer(work->board);

	expire_leases(work, &work->board->leases);
	if (own != NULL)
		expire_leases(work, &own->leases);
}

/* Remove an event that is lost, and count it. */
static void
lose_event(Work *work, Entry *entry, const Loss *loss, KeyLoss *lost)
{
	if (lost->first == NULL)
	{
		const Entry *first = line_first(entry->line);

		lost->first = entry;
		if (first->state.has_row || entry->state.has_row)
			lost->key =
				tend_row(work, first->state.has_row ? first : entry)->key;
	}
	lost->events += 1 + entry->state.missed;
	work->draft.tally.lost_events++;
	loss_add(&work->draft.losses, loss);
	tend_finish(work, entry, true);
}

/*
 * Have the next claim report what a key has lost.  If gaps are errors, leave a
 * mark in their place instead, at which the key stops.
 */
static void
report_key_loss(Work *work, Line *line, const KeyLoss *lost)
{
	Entry *mark = lost->first;
	HeldRow row;

	if (mark == NULL)
		return;
	if (work->consumer->def.skip_gaps || line->indexed.id < 0)
	{
		steps_add_untold(work, lost->events);
		return;
	}
	row = (HeldRow){rows_head(work->consumer),
					{line->indexed.id, mark->tables},
					EntrySeq(mark),
					{VERDICT_LOST},
					.key = lost->key};
	for (Entry *entry = line_first(line);
		 entry != NULL && EntrySeq(entry) < EntrySeq(lost->first);
		 entry = entry_next(entry))
		mark = entry->state.retry.verdict == VERDICT_LOST ? entry : lost->first;
	if (mark != lost->first)
		row = *tend_row(work, mark);
	row.missed += lost->events;
	tend_store(work, mark, &row, 0);
}

/* Lose a line's copies that are too old.  One that a worker has is not lost. */
void
tend_expire_copies(Work *work, Line *line)
{
	Board *board = work->board;
	TimestampTz earliest = DT_NOEND;
	KeyLoss lost = {0};
	Entry *next;

	if (line->expires_at > board->now)
		return;
	line->skipped_leased = false;
	for (Entry *entry = line->held_bytes > 0 ? line_first(line) : NULL; entry;
		 entry = next)
	{
		MemoryContext outer;
		const HeldRow *row;
		TimestampTz expiry;
		bool redriven;
		Loss loss;

		next = entry_next(entry);
		line->skipped_leased |=
			entry->state.copied && entry->state.lease != NULL;
		if (!entry->state.copied || entry->state.lease != NULL)
			continue;
		outer = begin_scratch();
		row = tend_row(work, entry);
		expiry = hold_expiry(work->consumer, row);
		loss = hold_loss(work->consumer, row, board->now);
		redriven = row->redriven;
		end_scratch(outer);

		if (expiry > board->now || !may_write(work))
			earliest = Min(earliest, expiry);

		/* A redriven event may be younger than those that follow it. */
		if (earliest <= board->now || (expiry > board->now && !redriven))
			break;
		entry = entry_split(board, entry);
		next = entry_next(entry);
		if (expiry <= board->now)
			lose_event(work, entry, &loss, &lost);
	}
	report_key_loss(work, line, &lost);
	line->expires_at = earliest;
	line->skipped_pinned = line->pins > 0;
	line_place(board, line);
}

/* The first of a failing line's copies that no worker has, or NULL. */
static Entry *
first_to_give_up(Line *line)
{
	Entry *entry = line_first(line);

	if (line->held_bytes == 0 || line_has_barriers(line) || entry == NULL ||
		!retry_is_failing(&entry->state.retry))
		return NULL;
	while (entry != NULL &&
		   (entry->state.lease != NULL || !entry->state.copied))
		entry = entry_next(entry);
	return entry;
}

/* The oldest such copy of the failing line that holds most, or NULL. */
static Entry *
choose_victim(Work *work)
{
	const Writer *own = change_own_writer(work->board);
	Line *victim = work->victim;
	dlist_iter iter;

	if (victim != NULL && victim->held_bytes >= work->runner_up_bytes &&
		first_to_give_up(victim) != NULL)
		return first_to_give_up(victim);
	if (work->has_no_victim)
		return NULL;

	victim = NULL;
	work->runner_up_bytes = 0;
	dlist_foreach(iter, &work->board->lines)
	{
		Line *line = dlist_container(Line, in_board, iter.cur);

		if (line->held_bytes <= work->runner_up_bytes ||
			line_is_foreign(line, own) || first_to_give_up(line) == NULL)
			continue;
		if (victim == NULL || line->held_bytes > victim->held_bytes)
		{
			work->runner_up_bytes = victim ? victim->held_bytes : 0;
			victim = line;
		}
		else
			work->runner_up_bytes = line->held_bytes;
	}
	work->victim = victim;
	work->has_no_victim = victim == NULL;
	return victim ? first_to_give_up(victim) : NULL;
}

/* The key has failed as a whole, so its next event inherits the delay. */
static void
pass_on_failure(Work *work, Line *line, const HeldRow *failed)
{
	Entry *next = line_first(line);
	Loaded loaded;

	if (next == NULL || next->state.lease != NULL || entry_is_mark(next) ||
		(line_is_held(line) && (!retry_is_failing(&next->state.retry) ||
								next->state.retry.at >= failed->retry.at)) ||
		tend_load(work, &work->fetcher, next, &loaded) != FETCH_FOUND)
		return;
	if (!line_is_held(line))
	{
		loaded.row.retry = (Retry){VERDICT_SUSPECT};
		loaded.row.error = failed->error;
	}
	loaded.row.retry.at = failed->retry.at;
	tend_store(work, entry_split(work->board, next), &loaded.row,
			   loaded.row.bytes);
}

/* Send one held event of a failing key to the dead letters, to make room. */
static bool
give_up_one(Work *work)
{
	Entry *entry;
	const HeldRow *first;
	Loaded loaded;

	if (!OidIsValid(work->consumer->def.dead_letter) ||
		(entry = choose_victim(work)) == NULL)
		return false;
	first = tend_row(work, line_first(entry->line));
	entry = entry_split(work->board, entry);
	tend_load(work, &work->fetcher, entry, &loaded);
	if (!tend_bury(work, entry, &loaded, first->error))
	{
		work->victim = NULL;
		work->has_no_victim = true;
		return false;
	}
	pass_on_failure(work, entry->line, first);
	return true;
}

/* Copy the first event of an entry into the hold.  False if that cannot be. */
static bool
hold_entry(Work *work, Entry *entry)
{
	Board *board = work->board;
	Loaded loaded;

	for (;;)
	{
		Fetched fetched = tend_load(work, &work->fetcher, entry, &loaded);
		int64 bytes;

		if (fetched == FETCH_UNWANTED && may_write(work))
		{
			tend_finish(work, entry, false);
			return true;
		}
		if (fetched != FETCH_FOUND)
			return false;
		bytes = hold_event_bytes(&loaded.stored.event);
		if (bytes <= change_hold_room(board))
			break;
		if (bytes > board->rules.hold_limit)
			return false;

		/* This may fetch other events, and give this one a row. */
		while (bytes > change_hold_room(board))
			if (!give_up_one(work))
			{
				note_need(&board->stuck_hold_bytes, bytes);
				return false;
			}
	}
	if (!may_write(work))
		return false;
	hold_copy(work->consumer, &loaded.row, &loaded.stored.event);
	tend_store(work, entry, &loaded.row, 0);
	return true;
}

/* Copy a held line's events into the hold.  False if some have to stay out. */
static bool
hold_line(Work *work, Line *line)
{
	int64 waiting = line->waiting_in_stream;
	Entry *entry = NULL;
	dlist_iter iter;

	/* They are at the end, behind any number of copies. */
	dlist_reverse_foreach(iter, &line->entries)
	{
		if (waiting == 0)
			break;
		entry = dlist_container(Entry, in_line, iter.cur);
		waiting -= entry_waits_in_stream(entry) ? entry->events : 0;
	}
	while (entry != NULL && line_is_held(line) && work->chores_left > 0)
	{
		MemoryContext outer;
		bool held;

		entry = entry_split(work->board, entry);
		outer = begin_scratch();
		held = hold_entry(work, entry);
		end_scratch(outer);
		if (!held)
			return false;
		if (entry->state.gone)
			break;
		while (entry != NULL && !entry_waits_in_stream(entry))
			entry = entry_next(entry);
	}
	return true;
}

/*
 * A line's first event has been found to wait.  A backfill's end mark may do so
 * for as long as a key is held, while later events go on.  So it joins that key
 * in the hold, where it is not evicted and keeps no publisher back.
 */
void
tend_waiting_barrier(Work *work, Line *line)
{
	Entry *first = line_first(line);
	MemoryContext outer;

	if (tables_barrier(first->tables) != BARRIER_TRAILING ||
		first->state.copied || work->board->held_bytes == 0)
		return;
	work->chores_left = FEW_CHORES;
	outer = begin_scratch();
	hold_entry(work, first);
	end_scratch(outer);
}

/* Remove a line's first entry if that is a mark which is over, or is parked. */
static bool
clear_first(Work *work, Line *line, bool *stuck)
{
	Entry *first = line_first(line);
	const Retry *retry = first ? &first->state.retry : NULL;
	MemoryContext outer;
	Loaded loaded;

	if (first == NULL || first->state.lease != NULL)
		return false;
	if (entry_is_mark(first))
	{
		if ((retry->verdict == VERDICT_LOST ? !work->consumer->def.skip_gaps
											: retry->at > work->board->now) ||
			!may_write(work))
			return false;
		tend_finish(work, first, false);
		return true;
	}
	if (!retry_is_exhausted(retry, work->consumer->def.max_attempts) ||
		work->chores_left <= 0)
		return false;
	outer = begin_scratch();
	*stuck = !OidIsValid(work->consumer->def.dead_letter) ||
			 tend_load(work, &work->fetcher, first, &loaded) != FETCH_FOUND ||
			 !tend_bury(work, first, &loaded, loaded.row.error);
	end_scratch(outer);
	work->chores_left -= !*stuck;
	return !*stuck;
}

/* Do a line's chores, unless another transaction has it. */
void
tend_line(Work *work, Line *line)
{
	bool stuck = false;

	if (line_is_foreign(line, change_own_writer(work->board)))
		return;
	if (line_has_lost_lease(line) && may_write(work))
		fail_expired(work, line);
	tend_expire_copies(work, line);
	while (clear_first(work, line, &stuck))
		;
	line->lacks_hold = line_is_held(line) && !hold_line(work, line);
	stuck |= line->lacks_hold;
	line->is_stuck = stuck && work->chores_left > 0 &&
					 !(work->mode == WORK_LOOK && work->wants_to_write);
	line_place(work->board, line);
}

/*
 * Do the chores that are due, within a budget.  Returns whether there was any.
 */
bool
tend_chores(Work *work, int budget)
{
	Board *board = work->board;
	Queued *first;

	if ((board->stuck_hold_bytes > 0 &&
		 board->stuck_hold_bytes <= change_hold_room(board)) ||
		(board->stuck_letter_bytes > 0 &&
		 letter_may_fit(work->consumer, board->stuck_letter_bytes)))
		board_unstick(board);

	work->chores_left = budget;
	while (work->chores_left > 0 && (first = queue_first(&board->chores)) &&
		   first->rank <= board->now &&
		   !(work->mode == WORK_LOOK && work->wants_to_write))
	{
		/* It is queued again when the other transaction ends. */
		if (line_is_foreign(LineOfChore(first), change_own_writer(board)))
			queue_put(NULL, first, 0, 0);
		else
			tend_line(work, LineOfChore(first));
		CHECK_FOR_INTERRUPTS();
	}
	return work->chores_left < budget;
}

/* Lose an event of a held key that the stream has evicted. */
static void
lose_evicted(Work *work, Entry *entry, KeyLoss *lost)
{
	int64 seq = EntrySeq(entry);
	LossList losses;

	losses.length = 0;
	if (lost->first == NULL)
		upkeep_stream(work->consumer->stream, true);
	gaps_explain(work->consumer, &work->copy, (Range){seq, seq, 1}, &losses);
	if (losses.length == 0)
		losses.losses[0] = (Loss){{seq, seq, 1}, LOSS_RESTORE};
	lose_event(work, entry, &losses.losses[0], lost);
}

/*
 * Take a line's evicted events off the board.  A held key's are its own loss.
 * Any others are simply forgotten, and the ledger then finds them.  Adds those
 * that have to stay for now to kept.
 */
static void
prune_line(Work *work, Line *line, int64 tail, Runs *kept)
{
	Board *board = work->board;
	bool is_held = line_is_held(line);
	bool is_foreign = line_is_foreign(line, change_own_writer(board));
	KeyLoss lost = {0};
	Entry *next;

	for (Entry *entry = line_first(line); entry != NULL; entry = next)
	{
		next = entry_next(entry);
		if (!entry_waits_in_stream(entry))
			continue;
		if (EntrySeq(entry) >= tail)
		{
			board->lowest_waiting = Min(board->lowest_waiting, EntrySeq(entry));
			break;
		}
		if (entry->last_seq >= tail ||
			(is_held && !is_foreign && work->mode != WORK_LOOK &&
			 work->chores_left > 0))
			entry = entry_split(board, entry);
		next = entry_next(entry);

		if (!is_foreign && !is_held && !entry->state.has_row &&
			(entry->writer == NULL || work->mode != WORK_LOOK))
		{
			/* If this transaction has returned it, a rollback needs it. */
			if (entry->writer != NULL)
				change_entry(board, entry, (EntryState){.gone = true});
			else
			{
				entry_apply(board, entry, &(EntryState){.gone = true});
				entry_tidy(board, entry);
			}
			board->may_have_loss = true;
		}
		else if (!is_foreign && may_write(work))
			lose_evicted(work, entry, &lost);
		else
		{
			entry_add_members(entry, kept);
			board->lowest_waiting = Min(board->lowest_waiting, EntrySeq(entry));
		}
	}
	report_key_loss(work, line, &lost);
	line_place(board, line);
}

/* Take the evicted events off the board.  Returns those that have to stay. */
static Runs
prune(Work *work, int64 tail)
{
	Board *board = work->board;
	Runs kept = {0};
	dlist_mutable_iter iter;

	if (board->lowest_waiting >= tail)
		return kept;

	/* An error must not leave the board with a bound that is too high. */
	board->is_loaded = false;
	board->lowest_waiting = PG_INT64_MAX;
	work->chores_left = MANY_CHORES;
	work->victim = NULL;
	dlist_foreach_modify(iter, &board->lines)
	{
		Line *line = dlist_container(Line, in_board, iter.cur);

		if (line->waiting_in_stream > 0)
			prune_line(work, line, tail, &kept);
	}
	board->is_loaded = !work->is_transient;
	return kept;
}

/* Count what held keys have lost in the stream, and leave any other loss. */
void
tend_prune(Work *work)
{
	prune(work, work->copy.state.hot.tail.seq);
}

/* Write a step for a loss, and for nothing else; see ledger_step_skips_gap. */
static void
record_loss(Work *work, const Shortfall *loss)
{
	Draft *draft = &work->draft;

	/* A call that opened the stream before a trim must see it from now on. */
	upkeep_stream(work->consumer->stream, true);
	runs_add_all(&draft->passed, &loss->holes);
	draft->tally.lost_events = loss->range.count;
	draft->losses = loss->parts;
	steps_add_untold(work, loss->range.count);
	change_skip_gap(work->board);
	steps_write(work);
}

/*
 * Find the events that the consumer has lost whose keys it does not know: among
 * those that it has read, and with_gap in a gap at which reading has stopped.
 * Reading goes on past that gap, unless there is a loss that is not recorded.
 */
Range
tend_find_loss(Work *work, bool with_gap, bool to_record)
{
	Board *board = work->board;
	const int64 *tail = &work->copy.state.hot.tail.seq;
	Excuses excuses = {true, to_record || work->consumer->def.skip_gaps, true};
	int64 pruned_before;
	int64 through;
	Shortfall loss;
	Ledger ledger;

	do
	{
		Runs kept = prune(work, pruned_before = *tail);

		if (!board->may_have_loss && !with_gap &&
			(excuses.losses_in_flight || !change_gap_is_in_flight(board)))
			return (Range){0};
		if (work->mode != WORK_LOOK)
			steps_write(work);
		for (Skipped *run = board->skipped; run != NULL; run = run->next)
			runs_add(&kept, run->first, run->last);
		ledger_load(work->consumer, NULL, &ledger);
		runs_add_all(&ledger.passed, &kept);
		runs_sort(&ledger.passed);
		through = Max(board->read_through, with_gap ? board->gap_through : 0);
		through = Max(through, Min(*tail - 1, copy_last_seq(&work->copy)));
		ledger_find_loss(work->consumer, &ledger, &work->copy, through, excuses,
						 &loss);
	} while (*tail != pruned_before && board->lowest_waiting < *tail);

	if (loss.range.count > 0 && !to_record)
		return loss.range;
	board->may_have_loss = false;
	if (loss.range.count > 0)
		record_loss(work, &loss);
	for (int i = 0; loss.range.count == 0 && i < loss.holes.count; i++)
		intake_skip(board, loss.holes.runs[i].first, loss.holes.runs[i].last);
	board->read_through = through;
	return loss.range;
}
