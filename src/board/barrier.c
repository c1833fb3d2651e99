/*
 * barrier.c
 *	  Keeping an event about a whole table in its place among the others.
 *
 * A line is queued as ready whatever barriers there are, and a claim asks here
 * before it takes an event.  A line that has to wait is put in a queue of its
 * own, so that later claims do not ask again until a barrier has moved.
 */
#include "postgres.h"

#include "board/barrier.h"
#include "board/change.h"

/* Queue the lines again whose wait may be over for this transaction. */
void
barrier_review(Board *board)
{
	const Writer *own = change_own_writer(board);

	if (board->barrier_moved || (own != NULL && own->has_barrier))
		board_place_again(board, &board->gated);
	board_place_again(board, &board->barriers);
	board->barrier_moved = false;
}

/* A line's first event has been found to wait. */
void
barrier_put_off(Board *board, Line *line)
{
	bool is_barrier = tables_barrier(line_first(line)->tables) != BARRIER_NONE;

	queue_put(is_barrier ? &board->barriers : &board->gated, &line->turn, 0, 0);
}

/*
 * Has a line an event that comes before the entry, and concerns its table?  One
 * that another transaction has done counts until that has committed.
 */
static bool
has_earlier(Board *board, Line *line, const Entry *later)
{
	if (line == NULL || line == later->line)
		return false;
	if (line->pins > 0 && line->pinned_seq < EntrySeq(later) &&
		line_is_foreign(line, change_own_writer(board)) &&
		tables_overlap(line->pinned_tables, later->tables))
		return true;
	for (Entry *entry = line_first(line);
		 entry != NULL && EntrySeq(entry) < EntrySeq(later);
		 entry = entry_next(entry))
		if (tables_overlap(entry->tables, later->tables))
			return true;
	return false;
}

/* May a lenient barrier overtake the line? */
static bool
may_overtake(Line *line)
{
	const Entry *first = line_first(line);

	return first != NULL && !line_has_barriers(line) &&
		   (line_is_held(line) || first->state.copied ||
			tables_barrier(first->tables) == BARRIER_TRAILING);
}

/* Must a barrier wait for an earlier event? */
static bool
barrier_waits(Board *board, const Entry *barrier)
{
	bool lenient = tables_barrier(barrier->tables) == BARRIER_LENIENT;
	dlist_iter iter;

	dlist_foreach(iter, &board->lines)
	{
		Line *line = dlist_container(Line, in_board, iter.cur);

		if ((lenient && may_overtake(line)) ||
			!has_earlier(board, line, barrier))
			continue;

		/* The next claim is likely to find the same line in the way. */
		dlist_move_head(&board->lines, &line->in_board);
		return true;
	}
	return !change_is_seen(board->highest_xid, true);
}

/* Must an event wait for the barriers of a line? */
static bool
waits_behind(Board *board, const Entry *entry, int64 id)
{
	Line *line = board_find_line(board, id);

	if (line == NULL)
		return false;
	if (has_earlier(board, line, entry))
		return true;
	if (change_is_seen(line->last_xid, line->has_rivals))
		return false;

	/* Other transactions need not wait, so they must look again. */
	board->barrier_moved = true;
	return true;
}

/* Must an event that is next in its line wait for one of another line? */
bool
barrier_stops(Board *board, Entry *entry)
{
	if (entry->tables == 0)
		return false;
	if (tables_barrier(entry->tables) != BARRIER_NONE)
		return barrier_waits(board, entry);
	return waits_behind(board, entry, line_of_barriers(entry->tables)) ||
		   waits_behind(board, entry, SHARED_BARRIER_LINE);
}
