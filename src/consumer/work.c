/*
 * work.c
 *	  Having a shared consumer's board for one call.
 *
 * A call holds LOCK_BOARD while it chooses events and writes its rows.  It
 * runs no user's code meanwhile, and lets go before it waits for a transaction.
 * If there is no board, as after a restart, the call loads one.  That works at
 * any time, whatever transactions are open, so a board can always be dropped.
 */
#include "postgres.h"

#include "access/xact.h"
#include "consumer/convert.h"
#include "consumer/hold.h"
#include "consumer/intake.h"
#include "consumer/selection.h"
#include "consumer/work.h"
#include "format/clock.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "stream/ack_horizon.h"
#include "util/compat.h"
#include "util/fault.h"
#include "util/pause.h"
#include "util/seq_set.h"
#include "util/xids.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#define LOCK_TRIES 50
#define LOCK_RETRY_USECS 50

static List *leftovers; /* in TopTransactionContext */

/* The settings as this call sees them. */
static Rules
rules_of(const Consumer *consumer)
{
	const StreamSettings *settings = &consumer->stream->settings;

	return (Rules){consumer->def.max_attempts,
				   consumer->def.skip_gaps,
				   consumer->def.dead_letter,
				   hold_limit(consumer),
				   settings->on_full,
				   settings->trimmed_through,
				   (int64) (settings->retention_seconds * USECS_PER_SEC)};
}

/* Put a held row on the board. */
static void
load_held(Work *work, const HeldRow *held)
{
	Board *board = work->board;
	Line *line = board_line(board, held->order.line);
	EntryState state = {NULL, held->retry, held->missed, true, held->copied};

	state.retry.at = rows_deadline(held->stored_at, held->retry.at, board->now);
	if (held->copied && held->retry.verdict == VERDICT_NONE &&
		held->retry.attempts == 0 && held->missed == 0)
		line_add(board, line, held->seq, held->order.tables, true);
	else
		entry_apply(board,
					entry_create(board, line, held->seq, held->order.tables),
					&state);
	line->held_bytes += held->bytes;
	board->held_bytes += held->bytes;
	line->expires_at = Min(line->expires_at, hold_expiry(work->consumer, held));
	line_place(board, line);
}

/*
 * Put the hold on the board, as it will be if all open transactions commit.
 * Erasing and seeking change it with no step, so its writers are noted too.
 */
static void
load_hold(Work *work, Runs *known)
{
	SnapshotData dirty;
	RowScan scan;
	HeldRow held;

	InitDirtySnapshot(dirty);
	hold_scan(&scan, work->consumer, NULL, &dirty);
	while (row_scan_next(&scan, &held))
	{
		if (held.head.mine || TransactionIdIsValid(dirty.xmin))
			change_adopt(work->board, held.head.xmin);
		if (held.head.contended && !TransactionIdDidAbort(held.head.xmax))
		{
			change_adopt(work->board, held.head.xmax)->freed_bytes +=
				held.bytes;
			continue;
		}
		load_held(work, &held);

		/* A copy is passed as well, unless a dump was tampered with. */
		if (held.seq != 0)
			runs_add(known, held.seq, held.seq);
	}
	row_scan_end(&scan);
}

/* Count the rows that this transaction has removed, and a rollback restores. */
static void
load_own_removals(Work *work, Writer *own)
{
	RowScan scan;
	HeldRow held;

	hold_scan(&scan, work->consumer, NULL, SnapshotAny);
	while (row_scan_next(&scan, &held))
		if (held.head.contended && held.head.xmin != held.head.xmax &&
			TransactionIdIsCurrentTransactionId(held.head.xmax))
			own->freed_bytes += held.bytes;
	row_scan_end(&scan);
}

/* Put the leases on the board, with their events. */
static void
load_leases(Board *board, const Ledger *ledger)
{
	ListCell *cell;

	foreach(cell, ledger->leases)
	{
		const LedgerLease *stored = lfirst(cell);
		Lease *lease = board_create_lease(board, stored->id);

		steps_name_worker(lease, stored->latest->worker);
		lease_apply(board, lease, stored->closed, stored->until, NULL);
	}
	foreach(cell, ledger->events)
	{
		const LedgerEvent *stored = lfirst(cell);
		const StepEvent *event = &stored->event;
		Line *line = board_line(board, event->order.line);
		Entry *entry = line_find(board, line, event->seq);
		Lease *lease = board_find_lease(board, stored->lease->id);
		EntryState state = entry ? entry->state : (EntryState){0};

		/* Only a dump that was tampered with can have these. */
		if ((line->leased > 0 && line->lease != lease) ||
			(entry != NULL && entry_is_mark(entry)))
			continue;
		if (entry == NULL)
			entry = entry_create(board, line, event->seq, event->order.tables);
		state.lease = lease;
		state.missed += stored->missed;
		entry_apply(board, entry, &state);
		line_place(board, line);
	}
}

/* Has any transaction the whole consumer? */
static bool
has_monopolist(Board *board)
{
	const Writer *own = change_own_writer(board);

	return (own != NULL && own->owns_all) || change_monopolist(board) != NULL;
}

/* Keep what an open transaction's step has changed for that transaction. */
static void
load_open_step(Board *board, const StepRow *step)
{
	Writer *writer = change_adopt(board, step->head.xmin);
	Lease *lease = board_find_lease(board, step->lease);
	int count;
	const StepEvent *events = step_events(step, &count);
	bool is_takeover = step->kind == STEP_TAKEOVER;

	writer->has_folded |= step->folded;
	if (step->folded)
		return;
	writer->steps++;
	writer->added_untold += step->tally.untold_events;
	writer->skips_gap |= ledger_step_skips_gap(step);

	/* The steps come in any order, and a takeover makes nobody a worker. */
	if (step->lease != 0 && count > 0 && !is_takeover &&
		step->number > writer->last_lease_step)
	{
		writer->last_lease = step->lease;
		writer->last_lease_step = step->number;
	}
	if (step->lease != 0 && step->kind != STEP_RETURN && !is_takeover)
		change_adopt_lease(board, writer,
						   lease ? lease
								 : board_create_lease(board, step->lease));
	else if (lease != NULL && count > 0)
		change_adopt_leaving(board, writer, lease);

	writer->ended_events += step->kind == STEP_GRANT ? 0 : count;
	if (writer->ended_events > MaxChanges() && !has_monopolist(board))
		writer->owns_all = true;
	for (int i = 0; i < count && !writer->owns_all; i++)
	{
		Entry *entry = board_find_leased(board, events[i].seq);

		if (step->kind == STEP_GRANT && entry != NULL &&
			entry->writer == NULL && entry->state.lease == lease)
			change_adopt_entry(board, writer, entry);
		else
			change_adopt_line(board, writer,
							  board_line(board, events[i].order.line),
							  events[i].seq, events[i].order.tables);
	}
}

/* Note which lines a committed step has changed, for REPEATABLE READ. */
static void
load_committed_step(Board *board, const StepRow *step)
{
	uint64 xid = xid_widen(step->head.xmin);
	int count;
	const StepEvent *events = step_events(step, &count);

	board->highest_xid = Max(board->highest_xid, xid);
	if (step->folded)
	{
		board->forgotten_xid = Max(board->forgotten_xid, xid);
		board->kept_steps++;
		return;
	}
	board->new_steps++;
	if (step->lease != 0)
		board->last_xid = Max(board->last_xid, xid);
	for (int i = 0; i < count; i++)
	{
		Line *line = board_line(board, events[i].order.line);

		change_note_commit(line, xid);
		line_place(board, line);
	}

	/* This frees those lines again if memory is short. */
	board_may_grow(board);
}

/*
 * A transaction that has trimmed the stream counts events as lost that others
 * still see.  A rollback brings those back, and the step does not name their
 * keys, so no other transaction may take any event until it has ended.
 */
static bool
loses_retained_events(const Work *work, const StepRow *step)
{
	return ledger_step_skips_gap(step) && step->passed != (Datum) 0 &&
		   seq_set_count(step->passed, work->copy.state.hot.tail.seq, MAX_SEQ) >
			   0;
}

/* Fill a new board from the rows and the stream. */
static void
load(Work *work, Snapshot snapshot)
{
	Board *board = work->board;
	Consumer *consumer = work->consumer;
	LOCKTAG starting = definition_lock_tag(&consumer->def, LOCK_START);
	Ledger ledger;
	ListCell *cell;

	/* The steps come first, or a rollback in between would go unnoticed. */
	ledger_load_parts(consumer, snapshot,
					  LEDGER_OWN_STEPS | LEDGER_OPEN_STEPS | LEDGER_LEASES,
					  &ledger);
	work->needs_conversion = ledger.needs_conversion;
	board->last_number = ledger.last_number;
	board->untold_events = ledger.tally.untold_events;

	load_hold(work, &ledger.passed);
	load_leases(board, &ledger);
	foreach(cell, ledger.events)
	{
		int64 seq = ((const LedgerEvent *) lfirst(cell))->event.seq;

		runs_add(&ledger.passed, seq, seq);
	}
	runs_sort(&ledger.passed);
	if (!intake_load(work, &ledger.passed))
		work->is_transient = board->may_have_loss = true;
	intake_end_fetching(&work->fetcher);

	foreach(cell, ledger.slots)
	{
		const StepRow *step = lfirst(cell);

		if (step->head.mine)
			load_open_step(board, step);
		else if (step->kind != STEP_FREE)
			load_committed_step(board, step);
	}
	foreach(cell, ledger.in_flight)
	{
		const StepRow *step = lfirst(cell);

		load_open_step(board, step);
		if (loses_retained_events(work, step))
			change_adopt(board, step->head.xmin)->owns_all = true;
	}
	foreach(cell, ledger.ended)
	{
		const StepRow *step = lfirst(cell);

		if (step->head.mine || XidInMVCCSnapshot(step->head.xmin, snapshot))
			load_open_step(board, step);
		else
			load_committed_step(board, step);
	}
	if (change_own_writer(board) != NULL)
		load_own_removals(work, change_own_writer(board));

	/* It has made the rows, and nobody else may build on them yet. */
	if (work->mode != WORK_LOOK && compat_holds_lock(&starting, ExclusiveLock))
		change_adopt(board, GetCurrentTransactionId())->owns_all = true;
}

/* Make and load a board.  Until that is done, an error leaves it unusable. */
static void
create_board(Work *work, ArenaKey key)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring load", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());

	/* The copy must have every event that the rows name. */
	copy_refresh(&work->copy);
	work->board = (Board *) arena_create(
		key, definition_lock_tag(&work->consumer->def, LOCK_BOARD),
		sizeof(Board), work->copy.now);
	board_init(work->board, rules_of(work->consumer), work->copy.now);
	load(work, snapshot);
	work->is_transient |= work->needs_conversion;
	work->board->is_loaded = !work->is_transient;
	UnregisterSnapshot(snapshot);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
}

static ArenaKey
key_of(const Definition *def, int64 run)
{
	return (ArenaKey){MyDatabaseId, def->stream, run};
}

/* Find the consumer's board, or load one.  The caller has its lock. */
static void
open_board(Work *work)
{
	Consumer *consumer = work->consumer;
	Stream *stream = consumer->stream;
	ArenaKey key = key_of(&consumer->def, consumer->row.run);
	Board *board;

	/*
	 * Replay writes rows and tells no board.  The events that this transaction
	 * has trimmed are still there for others.
	 */
	work->is_transient = stream->standby || consumer->row.run == 0 ||
						 stream->own_trim > stream->settings.trimmed_through;

	/* Consumers with no run yet share a key, but not a lock. */
	if (key.run == 0)
		key.run = (int64) consumer->def.id << 1;
	copy_take_for_reading(&work->copy, stream);
	board = (Board *) arena_find(key, work->copy.now);
	if (board != NULL &&
		(!board->is_loaded || work->is_transient || fault_forgets_boards() ||
		 clock_is_behind(work->copy.now, board->now) || !change_settle(board)))
	{
		arena_drop(&board->arena);
		board = NULL;
	}
	work->board = board;
	if (board == NULL)
		create_board(work, key);
	board_advance(work->board, rules_of(consumer),
				  Max(work->copy.now, work->board->now));
	work->board->gap_through = 0;
	change_limit_own(work->board);
}

/*
 * The server hands a lock to the next in its queue, who is asleep, and nobody
 * can use it until that one runs.  A board is wanted so often that a queue,
 * once formed, would last.  So a call first tries a few times without queueing.
 */
static bool
lock_board(const Definition *def, bool wait)
{
	for (int tries = 0; wait && tries < LOCK_TRIES; tries++)
	{
		if (definition_lock(def, LOCK_BOARD, ExclusiveLock, false))
			return true;
		pause_usecs(LOCK_RETRY_USECS);
	}
	return definition_lock(def, LOCK_BOARD, ExclusiveLock, wait);
}

/* A call that may write keeps erasures out, from before it reads any event. */
static bool
lock_work(const Definition *def, WorkMode mode)
{
	bool wait = mode != WORK_UPKEEP;

	if (mode != WORK_LOOK && !rows_lock_copies(def->stream, ShareLock, wait))
		return false;
	if (lock_board(def, wait))
		return true;
	rows_unlock_copies(def->stream);
	return false;
}

/* Let go of the board. */
static void
close_board(Work *work)
{
	intake_end_fetching(&work->fetcher);
	if (work->is_transient || work->board->arena.is_private)
		arena_drop(&work->board->arena);
	work->board = NULL;
	definition_unlock(&work->consumer->def, LOCK_BOARD, ExclusiveLock);
	if (work->mode != WORK_LOOK)
		rows_unlock_copies(work->consumer->def.stream);
}

/*
 * Get the board of an open consumer.  Only WORK_UPKEEP can return false, and
 * then has nothing to end.  An error needs no work_end either.
 */
bool
work_begin(Work *work, Consumer *consumer, WorkMode mode)
{
	const Definition *def = &consumer->def;
	Draft *draft = &work->draft;

	Assert(mode == WORK_LOOK || definition_is_locked(def, LOCK_USE, ShareLock));
	memset(work, 0, offsetof(Work, copy));
	work->consumer = consumer;
	work->mode = mode;
	work->context = CurrentMemoryContext;
	work->filter = selection_filter(consumer);
	draft->returned.events = palloc(sizeof(StepEvent));
	draft->granted.events = palloc(sizeof(StepEvent));
	draft->passed = (Runs){palloc(sizeof(Run)), .space = 1};

	if (!lock_work(def, mode))
		return false;
	open_board(work);
	if (!work->needs_conversion || mode == WORK_LOOK)
		return true;
	close_board(work);
	if (!definition_lock(def, LOCK_START, ExclusiveLock, mode != WORK_UPKEEP))
		return false;
	convert_consumer(consumer);
	return work_begin(work, consumer, mode);
}

/* Has the board chores, or might it have by now, or steps to fold? */
static bool
has_leftovers(Board *board)
{
	const Queued *chore = queue_first(&board->chores);

	return (chore != NULL && chore->rank <= board->now) ||
		   board->stuck_letter_bytes > 0 ||
		   (board->stuck_hold_bytes > 0 &&
			board->stuck_hold_bytes <= change_hold_room(board)) ||
		   steps_fold_is_due(board);
}

/* Remember a consumer until the transaction commits. */
static void
note_leftovers(const Consumer *consumer)
{
	MemoryContext old;
	Leftover *leftover;
	ListCell *cell;

	foreach(cell, leftovers)
		if (((const Leftover *) lfirst(cell))->consumer == consumer->def.id)
			return;
	old = MemoryContextSwitchTo(TopTransactionContext);
	leftover = palloc(sizeof(Leftover));
	*leftover = (Leftover){consumer->def.id, GetUserId()};
	leftovers = lappend(leftovers, leftover);
	MemoryContextSwitchTo(old);
}

/* The list of this transaction's Leftovers, which it then forgets. */
List *
work_take_leftovers(void)
{
	List *taken = leftovers;

	leftovers = NIL;
	return taken;
}

/* Write what the call has done, and let go of the board. */
void
work_end(Work *work)
{
	Board *board = work->board;

	if (work->mode != WORK_LOOK && change_monopolist(board) == NULL)
	{
		steps_write(work);
		if (work->mode == WORK_WRITE && change_own_writer(board) != NULL &&
			has_leftovers(board))
			note_leftovers(work->consumer);
	}
	close_board(work);
}

/* Wait for a transaction.  Any pointer into the board is stale afterwards. */
void
work_wait(Work *work, TransactionId xid)
{
	work_end(work);
	if (TransactionIdIsValid(xid))
		XactLockTableWait(xid, NULL, NULL, XLTW_None);
	CHECK_FOR_INTERRUPTS();
	work_begin(work, work->consumer, work->mode);
}

/* Wait for a writer, unless it is NULL or this transaction.  True if it did. */
bool
work_wait_for(Work *work, const Writer *rival)
{
	if (rival == NULL || rival == change_own_writer(work->board))
		return false;
	work_wait(work, change_awaitable(rival));
	return true;
}

/* Drop a run's board.  For whoever changes its rows in another way. */
void
board_forget(const Definition *def, int64 run)
{
	Arena *arena;

	definition_lock(def, LOCK_BOARD, ExclusiveLock, true);
	if ((arena = arena_find(key_of(def, run), GetCurrentTimestamp())) != NULL)
		arena_drop(arena);
	definition_unlock(def, LOCK_BOARD, ExclusiveLock);
}
