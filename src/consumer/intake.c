/*
 * intake.c
 *	  Reading a stream for a board.
 *
 * Each event is read once to learn its line, by whichever call first needs more
 * to choose from.  The board keeps only its number, and the claim that gets it
 * fetches it again.  Reading stops at a gap until that has been recorded.
 */
#include "postgres.h"

#include "consumer/intake.h"

/* One read takes at least this many events, and the rest of their batch. */
#define READ_EVENTS 128

/* Reading on is cheaper than seeking over fewer events than this. */
#define MIN_JUMP_EVENTS 64

/* Those numbers are unused or unwanted, and the next step is to pass them. */
void
intake_skip(Board *board, int64 first, int64 last)
{
	Skipped *run = board->skipped;

	if (first > last)
		return;
	if (run != NULL && run->last + 1 == first)
	{
		run->last = last;
		return;
	}
	run = arena_alloc(&board->arena, sizeof(Skipped));
	*run = (Skipped){board->skipped, first, last};
	board->skipped = run;
}

/* Move on to a number, over others that need no work. */
static inline void
skip_through(Board *board, int64 seq)
{
	if (seq <= board->read_through)
		return;
	intake_skip(board, board->read_through + 1, seq);
	board->read_through = seq;
}

/* Put the stream's next event in its line. */
static void
add_event(Board *board, const StoredEvent *stored)
{
	EventOrder order = event_order(&stored->event, stored->seq);
	Line *line = board_line(board, order.line);

	skip_through(board, stored->seq - 1);
	line_append(board, line, stored->seq, order.tables);
	board->read_through = stored->seq;
}

/* Add some more of the stream.  Returns false if there was no event to add. */
bool
intake_read(Work *work)
{
	Board *board = work->board;
	Reader reader;
	int events = 0;

	if (board->gap_through > board->read_through || work->is_behind ||
		board->read_through + 1 >= work->copy.state.hot.head.seq)
		return false;
	if ((work->is_full = !board_may_grow(board)))
		return false;

	reader_begin(&reader, &work->copy, NULL, board->read_through);
	reader.filter = work->filter;
	reader.name = work->consumer->def.name;
	while (events < READ_EVENTS || reader.events_left > 0)
	{
		bool found = reader_next(&reader);

		if (!found)
			reader_finish_gap(&reader);
		if (reader.gap.count > 0)
		{
			skip_through(board, reader.gap.first - 1);
			board->gap_through = reader.gap.last;
		}
		else if (!found)
			skip_through(board, reader_position(&reader));
		if (!found || reader.gap.count > 0)
			break;
		add_event(board, &reader.current);
		events++;
	}
	reader_end(&reader);
	return events > 0;
}

/* Have a fetcher's next event be the first from seq on, up to last. */
static Reader *
aim(Work *work, Fetcher *fetcher, int64 seq, int64 last)
{
	Reader *reader = &fetcher->reader;

	if (!fetcher->begun)
	{
		reader_begin(reader, &work->copy, fetcher->snapshot, seq - 1);
		reader->filter = work->filter;
		reader->name = work->consumer->def.name;
		reader->context = work->context;
		fetcher->begun = true;
	}
	else if (seq < reader->next_seq ||
			 seq > reader->next_seq + reader->events_left + MIN_JUMP_EVENTS)
		reader_move(reader, seq - 1);
	else
		reader_skip(reader, seq - 1);
	reader->end_seq = last;
	reader->gap.count = 0;
	return reader;
}

/*
 * Fill a new board with the events that lie among numbers which the rows know
 * of.  Returns false if any is lost, or is not there yet, as during a restore.
 */
bool
intake_load(Work *work, const Runs *known)
{
	Board *board = work->board;
	int64 end = known->count > 0 ? known->runs[known->count - 1].last : 0;
	bool whole = true;
	Run hole = {0};

	end = Min(end, MAX_SEQ - 1);
	while (runs_next_hole(known, hole.last, end, &hole))
	{
		Reader *reader = aim(work, &work->fetcher, hole.first, hole.last);
		bool more = true;

		board->read_through = hole.first - 1;
		while (more && board->read_through < hole.last)
		{
			more = reader_next(reader) && reader->current.seq <= hole.last;
			if (!more && hole.last > copy_last_seq(&work->copy))
			{
				work->is_behind = true;
				return false;
			}
			if (more ? reader->gap.count > 0
					 : copy_missing(&work->copy, board->read_through,
									hole.last) > 0)
			{
				board->read_through =
					more ? reader->current.seq - 1 : hole.last;
				reader->gap.count = 0;
				whole = false;
			}
			if (more)
				add_event(board, &reader->current);
		}
		skip_through(board, hole.last);
	}
	board->read_through = end;
	return whole;
}

/* Read one event of the stream. */
Fetched
intake_fetch(Work *work, Fetcher *fetcher, int64 seq)
{
	Reader *reader;

	if (seq < work->copy.state.hot.tail.seq)
		return FETCH_EVICTED;
	reader = aim(work, fetcher, seq, seq);
	if (reader_next(reader) && reader->current.seq == seq)
		return FETCH_FOUND;
	if (seq < work->copy.state.hot.tail.seq)
		return FETCH_EVICTED;
	return reader->next_seq > seq ? FETCH_UNWANTED : FETCH_INVISIBLE;
}

/* Free what a fetcher has.  It can be used again. */
void
intake_end_fetching(Fetcher *fetcher)
{
	if (fetcher->begun)
		reader_end(&fetcher->reader);
	fetcher->begun = false;
}
