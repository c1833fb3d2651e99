/*
 * change.h
 *	  Changing a board in a way that a rollback undoes.
 */
#ifndef SR_BOARD_CHANGE_H
#define SR_BOARD_CHANGE_H

#include "board/board.h"
#include "util/runs.h"

/* A transaction that has ended more events gets the consumer to itself. */
#define MaxChanges() ((int64) arena_pool_kb)

extern bool change_settle(Board *board);
extern void change_limit_own(Board *board);
extern Writer *change_own_writer(Board *board);
extern Writer *change_writer(Board *board);
extern Writer *change_monopolist(Board *board);
extern Writer *change_rival(Board *board, const Line *line);
extern TransactionId change_awaitable(const Writer *writer);
extern bool change_is_seen(uint64 xid, bool and_earlier);
extern void change_note_commit(Line *line, uint64 xid);

extern void change_entry(Board *board, Entry *entry, EntryState state);
extern void change_lease(Board *board, Lease *lease, int closers,
						 TimestampTz until, bool own);
extern void change_held_bytes(Board *board, Line *line, int64 bytes);
extern void change_untold(Board *board, int64 events);
extern void change_take_skipped(Board *board, Runs *numbers);
extern void change_skip_gap(Board *board);
extern bool change_gap_is_in_flight(Board *board);
extern Writer *change_mark(Board *board);

extern Writer *change_adopt(Board *board, TransactionId subxid);
extern void change_adopt_line(Board *board, Writer *writer, Line *line,
							  int64 seq, int64 tables);
extern void change_adopt_entry(Board *board, Writer *writer, Entry *entry);
extern void change_adopt_lease(Board *board, Writer *writer, Lease *lease);
extern void change_adopt_leaving(Board *board, Writer *writer, Lease *lease);

extern int64 change_hold_room(Board *board);
extern int64 change_tellable(Board *board);

/* Must this transaction leave the line alone for now? */
static inline bool
line_is_foreign(const Line *line, const Writer *own)
{
	return line->pins > 0 && (own == NULL || line->writer != own);
}

#endif
