/*
 * change.c
 *	  Changing a board in a way that a rollback undoes.
 *
 * A change is applied at once, so that its transaction can build on it, and the
 * line is pinned, so that no other transaction does.  Each open transaction has
 * a stack of what it has replaced.  Nobody is told when a transaction ends.
 * Whoever uses the board next asks the server, and then drops that stack or
 * applies it.  That is the same for a savepoint, a prepared transaction and a
 * backend that has died.
 */
#include "postgres.h"

#include "access/subtrans.h"
#include "access/transam.h"
#include "access/xact.h"
#include "board/change.h"
#include "storage/lwlock.h"
#include "storage/procarray.h"
#include "util/compat.h"
#include "util/xids.h"
#include "utils/snapmgr.h"

typedef enum ChangeKind
{
	CHANGE_ENTRY,
	CHANGE_LEASE,
	CHANGE_SUMS,
	CHANGE_SKIPPED,
	CHANGE_GAP,
	CHANGE_IRREVERSIBLE
} ChangeKind;

/* Its pointers are NULL unless its kind needs them. */
typedef struct Change
{
	struct Change *next;
	TransactionId subxid;
	ChangeKind kind;
	bool is_irreversible; /* after its rollback, the board is loaded again */
	Line *line;			  /* that it pins */
	Lease *lease;
	Writer *old_writer;
	union
	{
		struct
		{
			Entry *entry;
			EntryState old_state;
		};
		struct
		{
			int closers; /* that it added */
			bool owns_lease;
			TimestampTz old_until;
		};
		struct
		{
			int64 held_bytes; /* that it added */
			int64 untold;
			int64 old_freed_bytes;
		};
		Skipped *skipped;
	};
} Change;

/*
 * May this transaction build on one that has committed, and perhaps on all that
 * began before it?  Under REPEATABLE READ its snapshot must see them.
 */
bool
change_is_seen(uint64 xid, bool and_earlier)
{
	Snapshot snapshot;

	if (!IsolationUsesXactSnapshot() ||
		xid == U64FromFullTransactionId(GetTopFullTransactionIdIfAny()))
		return true;
	snapshot = GetTransactionSnapshot();
	if (xid < xid_widen(snapshot->xmin))
		return true;
	if (XidInMVCCSnapshot((TransactionId) xid, snapshot))
		return false;
	for (uint32 i = 0; and_earlier && i < snapshot->xcnt; i++)
		if (TransactionIdPrecedes(snapshot->xip[i], (TransactionId) xid) &&
			TransactionIdDidCommit(snapshot->xip[i]))
			return false;
	return true;
}

/* A transaction's writer, or NULL. */
static Writer *
find_writer(Board *board, uint64 xid)
{
	dlist_iter iter;

	dlist_foreach(iter, &board->writers)
	{
		Writer *writer = dlist_container(Writer, in_board, iter.cur);

		if (writer->xid != xid)
			continue;

		/* It is about to be asked for again, once for each event. */
		dlist_move_head(&board->writers, &writer->in_board);
		return writer;
	}
	return NULL;
}

/* Find or make a transaction's writer. */
static Writer *
writer_of(Board *board, uint64 xid)
{
	Writer *writer = find_writer(board, xid);

	if (writer != NULL)
		return writer;
	writer = arena_alloc(&board->arena, sizeof(Writer));
	*writer = (Writer){.xid = xid};
	queue_init(&writer->ready);
	queue_init(&writer->leases);
	dlist_push_head(&board->writers, &writer->in_board);
	return writer;
}

/* This transaction's writer, or NULL if it has changed nothing. */
Writer *
change_own_writer(Board *board)
{
	FullTransactionId xid = GetTopFullTransactionIdIfAny();

	if (!FullTransactionIdIsValid(xid))
		return NULL;
	return find_writer(board, U64FromFullTransactionId(xid));
}

/* This transaction's writer.  The caller goes on to change something. */
Writer *
change_writer(Board *board)
{
	return writer_of(board,
					 U64FromFullTransactionId(GetTopFullTransactionId()));
}

/* Another transaction that has the whole consumer, or NULL. */
Writer *
change_monopolist(Board *board)
{
	const Writer *own = change_own_writer(board);
	dlist_iter iter;

	dlist_foreach(iter, &board->writers)
	{
		Writer *writer = dlist_container(Writer, in_board, iter.cur);

		if (writer->owns_all && writer != own)
			return writer;
	}
	return NULL;
}

/* Another transaction that keeps this one from a line, which may be NULL. */
Writer *
change_rival(Board *board, const Line *line)
{
	const Writer *own = change_own_writer(board);
	dlist_iter iter;

	if (line == NULL || !line_is_foreign(line, own))
		return change_monopolist(board);
	if (line->writer != NULL)
		return line->writer;
	dlist_foreach(iter, &board->writers)
	{
		Writer *writer = dlist_container(Writer, in_board, iter.cur);

		for (Change *change = writer->changes; writer != own && change != NULL;
			 change = change->next)
			if (change->line == line)
				return writer;
	}

	/* The others that had it have all ended. */
	unconstify(Line *, line)->writer = unconstify(Writer *, own);
	return change_monopolist(board);
}

/* What to wait for, until a writer has taken back a change or has ended. */
TransactionId
change_awaitable(const Writer *writer)
{
	return writer->changes ? writer->changes->subxid
						   : (TransactionId) writer->xid;
}

/* Put a blank change on a writer's stack. */
static Change *
push(Board *board, Writer *writer, ChangeKind kind, TransactionId subxid)
{
	Change *change = arena_alloc(&board->arena, sizeof(Change));

	*change =
		(Change){writer->changes, subxid, kind, kind == CHANGE_IRREVERSIBLE};
	writer->changes = change;
	return change;
}

/* Keep other transactions from a line, for as long as a change is open. */
static void
pin(Writer *writer, Change *change, Line *line, int64 seq, int64 tables)
{
	change->line = line;
	if (line->pins++ == 0)
	{
		line->writer = writer;
		line->pinned_seq = seq;
		line->pinned_tables = tables;
	}
	else if (line->writer != writer)
	{
		if (line->writer != NULL)
			line->writer->shares_lines = true;
		writer->shares_lines = true;
		line->writer = NULL;
	}
	line->pinned_seq = Min(line->pinned_seq, seq);
	if (tables != line->pinned_tables)
		line->pinned_tables = tables_join(line->pinned_tables, tables);
	writer->has_barrier |= line_has_barriers(line);
}

/* Give an entry of one event a new state. */
void
change_entry(Board *board, Entry *entry, EntryState state)
{
	TransactionId subxid = GetCurrentTransactionId();
	Writer *writer = change_writer(board);

	Assert(entry->events == 1);
	Assert(entry->writer == NULL || entry->writer == writer);
	if (entry->writer == NULL || entry->subxid != subxid)
	{
		Change *change = push(board, writer, CHANGE_ENTRY, subxid);

		change->entry = entry;
		change->old_state = entry->state;
		change->old_writer = entry->writer;
		if ((change->lease = entry->state.lease) != NULL)
		{
			change->lease->changes++;
			change->lease->events_leaving++;
		}
		pin(writer, change, entry->line, EntrySeq(entry), entry->tables);
		entry->writer = writer;
		entry->subxid = subxid;
	}
	writer->ended_events += state.gone || entry->state.lease != NULL;
	entry_apply(board, entry, &state);
	entry->line->is_stuck = false;
	line_place(board, entry->line);
}

/*
 * Add to a lease's closers.  With own, also set its end, and keep others from
 * doing either.  Several claims may close an expired lease, so that it stays
 * closed if any of them commits.
 */
void
change_lease(Board *board, Lease *lease, int closers, TimestampTz until,
			 bool own)
{
	TransactionId subxid = GetCurrentTransactionId();
	Writer *writer = change_writer(board);
	Change *change = push(board, writer, CHANGE_LEASE, subxid);

	Assert(!own || lease->writer == NULL || lease->writer == writer);
	change->lease = lease;
	change->closers = closers;
	change->owns_lease = own;
	change->old_until = lease->until;
	change->old_writer = lease->writer;
	lease->changes++;
	lease_apply(board, lease, lease->closers + closers,
				own ? until : lease->until, own ? writer : lease->writer);
}

/* Add to the board's sums, or with sign -1 take that back. */
static void
add_sums(Board *board, Writer *writer, Change *change, int sign)
{
	if (change->line != NULL)
		change->line->held_bytes += sign * change->held_bytes;
	board->held_bytes += sign * change->held_bytes;
	board->untold_events += sign * change->untold;
	if (sign < 0)
		writer->freed_bytes = change->old_freed_bytes;
	else
	{
		/* A savepoint may lie in between, to which a rollback can return. */
		change->old_freed_bytes = writer->freed_bytes;
		if (change->subxid != writer->freed_subxid)
			writer->freed_bytes = Max(0, writer->freed_bytes);
		writer->freed_subxid = change->subxid;
		writer->freed_bytes -= change->held_bytes;
	}
	writer->added_untold += sign * change->untold;
}

/* The rows of a line take that many more bytes of the hold. */
void
change_held_bytes(Board *board, Line *line, int64 bytes)
{
	TransactionId subxid = GetCurrentTransactionId();
	Writer *writer = change_writer(board);
	Change *change = push(board, writer, CHANGE_SUMS, subxid);

	change->held_bytes = bytes;
	change->untold = 0;
	pin(writer, change, line, PG_INT64_MAX, 0);
	add_sums(board, writer, change, 1);
	line_place(board, line);
}

/* That many more lost events are to be reported. */
void
change_untold(Board *board, int64 events)
{
	TransactionId subxid = GetCurrentTransactionId();
	Writer *writer = change_writer(board);
	Change *change = push(board, writer, CHANGE_SUMS, subxid);

	change->held_bytes = 0;
	change->untold = events;
	add_sums(board, writer, change, 1);
}

/* The sum of a field over the other writers, where it is positive. */
static int64
sum_of_others(Board *board, size_t offset)
{
	const Writer *own = change_own_writer(board);
	int64 sum = 0;
	dlist_iter iter;

	dlist_foreach(iter, &board->writers)
	{
		const Writer *writer = dlist_container(Writer, in_board, iter.cur);
		int64 value = *(const int64 *) ((const char *) writer + offset);

		if (value > 0 && writer != own)
			sum += value;
	}
	return sum;
}

/* The bytes that the hold has left, whichever open transactions fail. */
int64
change_hold_room(Board *board)
{
	return board->rules.hold_limit - board->held_bytes -
		   sum_of_others(board, offsetof(Writer, freed_bytes));
}

/* The lost events that this transaction may report. */
int64
change_tellable(Board *board)
{
	if (board->untold_events <= 0)
		return 0;
	return Max(0, board->untold_events -
					  sum_of_others(board, offsetof(Writer, added_untold)));
}

/* Move the skipped numbers to a set, which the caller is to store. */
void
change_take_skipped(Board *board, Runs *numbers)
{
	TransactionId subxid = GetCurrentTransactionId();
	Change *change;

	for (Skipped *run = board->skipped; run != NULL; run = run->next)
		runs_add(numbers, run->first, run->last);
	change = push(board, change_writer(board), CHANGE_SKIPPED, subxid);
	change->skipped = board->skipped;
	board->skipped = NULL;
}

/* This transaction records a loss, which is there again if it fails. */
void
change_skip_gap(Board *board)
{
	TransactionId subxid = GetCurrentTransactionId();
	Writer *writer = change_writer(board);

	push(board, writer, CHANGE_GAP, subxid);
	writer->skips_gap = true;
}

/* Is another transaction recording a loss? */
bool
change_gap_is_in_flight(Board *board)
{
	const Writer *own = change_own_writer(board);
	dlist_iter iter;

	dlist_foreach(iter, &board->writers)
	{
		const Writer *writer = dlist_container(Writer, in_board, iter.cur);

		if (writer->skips_gap && writer != own)
			return true;
	}
	return false;
}

/* A change of nothing, which keeps this transaction's writer until it ends. */
Writer *
change_mark(Board *board)
{
	change_untold(board, 0);
	return change_writer(board);
}

/*
 * A board that is being loaded has taken a row of an open transaction for
 * committed.  A rollback of any subtransaction that has written such a row also
 * rolls back the one that began last, so only that one is watched.
 */
Writer *
change_adopt(Board *board, TransactionId subxid)
{
	Writer *writer =
		TransactionIdIsCurrentTransactionId(subxid)
			? change_writer(board)
			: writer_of(board,
						xid_widen(SubTransGetTopmostTransaction(subxid)));

	if (writer->changes == NULL ||
		TransactionIdFollows(subxid, writer->changes->subxid))
		push(board, writer, CHANGE_IRREVERSIBLE, subxid);
	return writer;
}

/* Pin a line that such a row has changed. */
void
change_adopt_line(Board *board, Writer *writer, Line *line, int64 seq,
				  int64 tables)
{
	pin(writer,
		push(board, writer, CHANGE_IRREVERSIBLE, writer->changes->subxid), line,
		seq, tables);
	line_place(board, line);
}

/* Give the writer an event that such a row has leased. */
void
change_adopt_entry(Board *board, Writer *writer, Entry *entry)
{
	Change *change = push(board, writer, CHANGE_ENTRY, writer->changes->subxid);

	change->entry = entry;
	change->is_irreversible = true;
	pin(writer, change, entry->line, EntrySeq(entry), entry->tables);
	entry->writer = writer;
	line_place(board, entry->line);
}

/*
 * Give the writer a lease that such a row has changed, unless another has it.
 */
void
change_adopt_lease(Board *board, Writer *writer, Lease *lease)
{
	Change *change;

	if (lease->writer != NULL)
		return;
	change = push(board, writer, CHANGE_LEASE, writer->changes->subxid);
	change->lease = lease;
	change->closers = 0;
	change->owns_lease = true;
	change->old_until = lease->until;
	lease->changes++;
	lease_apply(board, lease, lease->closers, lease->until, writer);
}

/* Such a row has taken events from a lease, and a rollback gives them back. */
void
change_adopt_leaving(Board *board, Writer *writer, Lease *lease)
{
	push(board, writer, CHANGE_IRREVERSIBLE, writer->changes->subxid)->lease =
		lease;
	lease->changes++;
	lease->events_leaving++;
}

/* Put back what a change has replaced. */
static void
undo(Board *board, Writer *writer, Change *change)
{
	Lease *lease = change->lease;

	if (change->kind == CHANGE_ENTRY)
	{
		entry_apply(board, change->entry, &change->old_state);
		change->entry->writer = change->old_writer;
		change->entry->subxid = InvalidTransactionId;
		change->line->is_stuck = false;
		if (change->line->skipped_pinned)
			change->line->expires_at = DT_NOBEGIN;
	}
	else if (change->kind == CHANGE_LEASE)
		lease_apply(board, lease, lease->closers - change->closers,
					change->owns_lease ? change->old_until : lease->until,
					change->owns_lease ? change->old_writer : lease->writer);
	else if (change->kind == CHANGE_SUMS)
		add_sums(board, writer, change, -1);
	board->may_have_loss |= change->kind == CHANGE_GAP;

	while (change->kind == CHANGE_SKIPPED && change->skipped != NULL)
	{
		Skipped *run = change->skipped;

		change->skipped = run->next;
		run->next = board->skipped;
		board->skipped = run;
	}
}

/* One of several transactions has changed a line; any may have been last. */
void
change_note_commit(Line *line, uint64 xid)
{
	line->has_rivals |= line->last_xid != 0 && line->last_xid != xid;
	line->last_xid = Max(line->last_xid, xid);
}

/* Let a change stand. */
static void
keep(Board *board, Writer *writer, Change *change)
{
	Lease *lease = change->lease;

	if (change->line != NULL && change->line->writer != writer)
		change_note_commit(change->line, writer->xid);
	else if (change->line != NULL)
	{
		change->line->last_xid = writer->xid;
		change->line->has_rivals = false;
	}
	if (change->kind == CHANGE_ENTRY)
		change->entry->writer = change->old_writer;
	else if (change->kind == CHANGE_LEASE && change->owns_lease)
		lease_apply(board, lease, lease->closers, lease->until,
					change->old_writer);

	while (change->kind == CHANGE_SKIPPED && change->skipped != NULL)
	{
		Skipped *run = change->skipped;

		change->skipped = run->next;
		arena_free(&board->arena, run, sizeof(Skipped));
	}
}

/* Free a change that has been undone or kept, and what only it has needed. */
static void
release(Board *board, Change *change)
{
	if (change->kind == CHANGE_ENTRY && change->old_writer == NULL)
		entry_tidy(board, change->entry);
	if (change->line != NULL && --change->line->pins == 0)
	{
		change->line->writer = NULL;
		change->line->skipped_pinned = false;
	}
	if (change->line != NULL)
		line_place(board, change->line);
	if (change->lease != NULL)
	{
		change->lease->changes--;
		change->lease->events_leaving -= change->kind != CHANGE_LEASE;
		lease_tidy(board, change->lease);
	}
	arena_free(&board->arena, change, sizeof(Change));
}

/* Undo a writer's latest change.  Returns false if that cannot be done. */
static bool
undo_latest(Board *board, Writer *writer)
{
	Change *change = writer->changes;

	if (change->is_irreversible)
		return false;
	writer->changes = change->next;
	undo(board, writer, change);
	release(board, change);
	return true;
}

/*
 * Let all of a writer's changes stand.  An entry is freed with its first
 * change, so that must come after the others.  Among first changes the oldest
 * goes first, so that events which were copied one by one share entries again.
 */
static void
keep_all(Board *board, Writer *writer)
{
	Change *firsts = NULL;

	while (writer->changes != NULL)
	{
		Change *change = writer->changes;

		writer->changes = change->next;
		if (change->kind == CHANGE_ENTRY && change->old_writer == NULL &&
			!change->entry->state.gone && change->entry->state.copied)
		{
			change->next = firsts;
			firsts = change;
			continue;
		}
		keep(board, writer, change);
		release(board, change);
	}
	while (firsts != NULL)
	{
		Change *change = firsts;

		firsts = change->next;
		keep(board, writer, change);
		release(board, change);
	}
	writer->ended_events = 0;
}

/* Has the commit log forgotten the transaction?  Hold XactTruncationLock. */
static bool
is_forgotten(const Writer *writer)
{
	uint64 next = U64FromFullTransactionId(ReadNextFullTransactionId());

	return next - writer->xid > PG_INT32_MAX ||
		   TransactionIdPrecedes((TransactionId) writer->xid,
								 TransamVariables->oldestClogXid);
}

/*
 * Undo the changes of a writer's failed subtransactions.  They are always its
 * latest, since this is done before it makes another.
 */
static bool
undo_failed(Board *board, Writer *writer, bool committed)
{
	while (writer->changes != NULL)
	{
		TransactionId subxid = writer->changes->subxid;

		if (subxid == (TransactionId) writer->xid ||
			(committed ? TransactionIdDidCommit(subxid)
					   : !TransactionIdDidAbort(subxid)))
			break;
		while (writer->changes != NULL && writer->changes->subxid == subxid)
			if (!undo_latest(board, writer))
				return false;
	}
	return true;
}

/* A writer has ended.  Returns false if the board has to be loaded again. */
static bool
end_writer(Board *board, Writer *writer)
{
	bool committed = false;
	bool sound;

	LWLockAcquire(XactTruncationLock, LW_SHARED);
	sound = !is_forgotten(writer);
	if (sound &&
		(committed = TransactionIdDidCommit((TransactionId) writer->xid)))
		sound = undo_failed(board, writer, true);
	LWLockRelease(XactTruncationLock);

	while (sound && !committed && writer->changes != NULL)
		sound = undo_latest(board, writer);
	if (!sound || !committed)
		return sound;
	keep_all(board, writer);
	board->new_steps += writer->steps;
	board->highest_xid = Max(board->highest_xid, writer->xid);
	if (writer->last_lease != 0)
		board->last_xid = writer->xid;
	if (writer->owns_all)
		board->forgotten_xid = Max(board->forgotten_xid, writer->xid);
	return true;
}

/*
 * A transaction that works through a long backlog would fill the memory with
 * what a rollback needs.  So it forgets that, and keeps the others out instead.
 */
void
change_limit_own(Board *board)
{
	Writer *writer = change_own_writer(board);
	TransactionId subxid;

	if (writer == NULL || writer->ended_events <= MaxChanges() / 16 ||
		(writer->ended_events <= MaxChanges() && board_may_grow(board)) ||
		change_monopolist(board) != NULL)
		return;
	subxid = writer->changes->subxid;
	keep_all(board, writer);
	push(board, writer, CHANGE_IRREVERSIBLE, subxid);
	writer->owns_all = true;
}

/* A line that several have pinned is the last one's, once the others end. */
static void
regain_lines(Board *board, Writer *own)
{
	own->shares_lines = false;
	for (Change *change = own->changes; change != NULL; change = change->next)
	{
		Line *line = change->line;

		if (line == NULL || line->writer != NULL)
			continue;
		change_rival(board, line);
		own->shares_lines |= line->writer == NULL;
		line_place(board, line);
	}
}

/*
 * Bring the board up to date with the transactions that have changed it.
 * Returns false if it has to be loaded again.
 */
bool
change_settle(Board *board)
{
	Writer *own = change_own_writer(board);
	dlist_mutable_iter iter;

	dlist_foreach_modify(iter, &board->writers)
	{
		Writer *writer = dlist_container(Writer, in_board, iter.cur);
		bool is_open = writer == own ||
					   TransactionIdIsInProgress((TransactionId) writer->xid);

		if (is_open ? !undo_failed(board, writer, false)
					: !end_writer(board, writer))
			return false;
		if (writer->changes != NULL)
			continue;
		if (writer->has_folded)
			board->next_slot = 0;
		Assert(writer->ready.members == 0 && writer->leases.members == 0);
		dlist_delete(&writer->in_board);
		arena_free(&board->arena, writer, sizeof(Writer));
	}
	if ((own = change_own_writer(board)) != NULL && own->shares_lines)
		regain_lines(board, own);
	return true;
}
