/*
 * board.h
 *	  A shared consumer's undone events, arranged by what can be done next.
 */
#ifndef SR_BOARD_BOARD_H
#define SR_BOARD_BOARD_H

#include "board/arena.h"
#include "board/event_order.h"
#include "lib/pairingheap.h"
#include "util/runs.h"

#define MAX_INDEX_PAGES 256

/* A heap of lines or of leases, the lowest rank first. */
typedef struct Queue
{
	pairingheap heap;
	int64 members;
	int64 events;
} Queue;

/* A line's or a lease's membership of one. */
typedef struct Queued
{
	pairingheap_node node;
	Queue *queue; /* NULL: none */
	int64 rank;
	int64 events;
} Queued;

/* What a line, a lease or a leased entry begins with, to be found by its id. */
typedef struct Indexed
{
	struct Indexed *next;
	int64 id;
	enum
	{
		INDEXED_LINE,
		INDEXED_LEASE,
		INDEXED_ENTRY
	} kind;
} Indexed;

/* An open transaction that has changed the board; see change.c. */
typedef struct Writer
{
	dlist_node in_board;
	uint64 xid;
	struct Change *changes; /* the latest first */
	int64 ended_events;		/* that it has finished, or taken from a lease */

	/* Of what it has changed, which no other transaction may use yet. */
	Queue ready;
	Queue leases;
	int64 freed_bytes; /* the most that any rollback puts back in the hold */
	TransactionId freed_subxid; /* that changed freed_bytes last */
	int64 added_untold;

	int64 last_lease;	   /* the last that it has worked on, or 0 */
	int64 last_lease_step; /* the step that says so, while loading */
	int64 steps;
	bool has_barrier;
	bool shares_lines; /* another has pinned a line of its own */
	bool has_folded;
	bool skips_gap; /* it is recording a loss; see tend_find_loss */
	bool owns_all;	/* it has changed too much to keep track of */
} Writer;

typedef struct Lease
{
	Indexed indexed;
	Queued expiry;
	dlist_head entries;
	int64 events;
	TimestampTz until;
	int closers;		/* it is open while this is 0 */
	Writer *writer;		/* that is granting, extending or ending it */
	int changes;		/* that refer to it */
	int events_leaving; /* those of them that are changes of its events */
	char worker[NAMEDATALEN];

	/* Once it has expired. */
	bool expired_alone;
	TimestampTz retry_at;
} Lease;

/* The events that must be done in order; see EventOrder. */
typedef struct Line
{
	Indexed indexed;
	dlist_node in_board;
	dlist_head entries; /* by seq */
	Queued turn;		/* when a claim can have its first event */
	Queued chore;		/* when it needs anything else */

	int64 events;
	int64 waiting_in_stream; /* neither leased nor copied */
	int leased;
	Lease *lease; /* that has those */
	int64 held_bytes;
	TimestampTz expires_at; /* no copy that waits expires earlier */

	/* While transactions that have changed it are open. */
	int pins;
	Writer *writer;		 /* NULL if there have been several */
	int64 pinned_seq;	 /* they have changed no earlier event */
	int64 pinned_tables; /* and none of another table */

	uint64 last_xid;	 /* of the last that has committed */
	bool has_rivals;	 /* or one with a lower xid may have been the last */
	bool skipped_leased; /* expires_at leaves out a copy that is leased */
	bool skipped_pinned; /* or one that a rollback may bring back */
	bool is_calm;		 /* it has events, and its first is not held */
	bool is_stuck;		 /* its chore needs room that is not there */
	bool lacks_hold;	 /* in the hold, and not only for a letter */
	bool is_idle;		 /* it is kept only for last_xid */
} Line;

/* The part of an entry that a rollback restores. */
typedef struct EntryState
{
	Lease *lease;
	Retry retry;
	int64 missed;
	bool has_row; /* in the hold */
	bool copied;  /* which has the event itself */
	bool gone;
} EntryState;

/*
 * An undone event, or a mark as in HeldRow.  Events that merely wait their turn
 * share an entry, so a long line takes about 4 bytes for each.
 */
typedef struct Entry
{
	Indexed indexed; /* the id is the first event's seq */
	dlist_node in_line;
	dlist_node in_lease;
	Line *line;
	int64 tables;
	int64 last_seq;
	EntryState state;
	Writer *writer;
	TransactionId subxid; /* of that one's latest change to it */

	uint8 events;
	uint8 first_step; /* steps lead from each seq to the next */
	uint8 max_steps;
	uint16 steps[FLEXIBLE_ARRAY_MEMBER];
} Entry;

/* Numbers that need no work, and that no step has passed yet. */
typedef struct Skipped
{
	struct Skipped *next;
	int64 first;
	int64 last;
} Skipped;

/* The settings that a line's place depends on.  Compared with memcmp. */
typedef struct Rules
{
	int64 max_attempts;
	int64 skip_gaps;
	int64 dead_letter;
	int64 hold_limit;
	int64 on_full;
	int64 trimmed_through;
	int64 retention_usecs;
} Rules;

/* Only the holder of the consumer's LOCK_BOARD reads or writes any of this. */
typedef struct Board
{
	Arena arena;
	TimestampTz now;
	Rules rules;

	dlist_head lines;
	dlist_head idle_lines; /* the oldest first */
	int64 idle_count;
	int64 leased_lines;

	Queue ready;	/* lines by their first seq */
	Queue delayed;	/* lines by the time at which they are ready */
	Queue gated;	/* lines that were found to wait for a barrier */
	Queue barriers; /* barriers that were found to wait for lines */
	Queue aside;	/* lines that the current call has passed over */
	Queue chores;	/* lines by the time of their chore */
	Queue leases;	/* open leases that have events, by their end */

	/* The least that a stuck line needs; 0 if none needs that. */
	int64 stuck_hold_bytes;
	int64 stuck_letter_bytes;

	int64 open_leases;
	int64 busy_leases;
	int64 held_bytes;
	int64 untold_events;

	/* How far the stream has been read; see intake.c. */
	int64 read_through;
	int64 gap_through;	  /* if higher, a gap comes next, and ends here */
	int64 lowest_waiting; /* no event that waits in the stream is earlier */
	bool may_have_loss;	  /* up to read_through, with no committed record */
	bool was_full;
	Skipped *skipped;

	dlist_head writers;
	uint64 last_xid;	  /* of the last worker that has committed */
	uint64 highest_xid;	  /* of any writer that has */
	uint64 forgotten_xid; /* no line that is gone had a higher last_xid */

	/* For writing steps; see steps.c. */
	int64 last_number;
	int next_slot;
	int64 new_steps; /* committed since the last fold */
	int64 kept_steps;

	int64 indexed_count;
	int index_pages;
	bool is_loaded;
	bool barrier_moved; /* since the gated lines were put off */
	Indexed **index[MAX_INDEX_PAGES];
} Board;

#define EntrySeq(entry) ((entry)->indexed.id)
#define LineOfTurn(queued) ((Line *) ((char *) (queued) -offsetof(Line, turn)))
#define LineOfChore(queued) \
	((Line *) ((char *) (queued) -offsetof(Line, chore)))
#define LeaseOfExpiry(queued) \
	((Lease *) ((char *) (queued) -offsetof(Lease, expiry)))

extern void queue_init(Queue *queue);
extern void queue_put(Queue *queue, Queued *member, int64 rank, int64 events);
extern Queued *queue_first(Queue *queue);

extern void board_init(Board *board, Rules rules, TimestampTz now);
extern void board_advance(Board *board, Rules rules, TimestampTz now);
extern void board_place_again(Board *board, Queue *queue);
extern bool board_may_grow(Board *board);
extern void board_unstick(Board *board);

extern Line *board_find_line(Board *board, int64 id);
extern Line *board_line(Board *board, int64 id);
extern void line_place(Board *board, Line *line);
extern void line_add(Board *board, Line *line, int64 seq, int64 tables,
					 bool copied);
extern void line_append(Board *board, Line *line, int64 seq, int64 tables);
extern Entry *line_find(Board *board, Line *line, int64 seq);

extern Entry *board_find_leased(Board *board, int64 seq);
extern Entry *entry_create(Board *board, Line *line, int64 seq, int64 tables);
extern Entry *entry_split(Board *board, Entry *entry);
extern int64 entry_seq_at(const Entry *entry, int place, int64 previous);
extern void entry_add_members(const Entry *entry, Runs *set);
extern void entry_apply(Board *board, Entry *entry, const EntryState *state);
extern void entry_tidy(Board *board, Entry *entry);

extern Lease *board_find_lease(Board *board, int64 id);
extern Lease *board_create_lease(Board *board, int64 id);
extern void lease_apply(Board *board, Lease *lease, int closers,
						TimestampTz until, Writer *writer);
extern void lease_tidy(Board *board, Lease *lease);

/* NULL if there is none. */
static inline Entry *
line_first(Line *line)
{
	if (dlist_is_empty(&line->entries))
		return NULL;
	return dlist_head_element(Entry, in_line, &line->entries);
}

/* NULL at the end of its line. */
static inline Entry *
entry_next(Entry *entry)
{
	if (!dlist_has_next(&entry->line->entries, &entry->in_line))
		return NULL;
	return dlist_container(Entry, in_line, entry->in_line.next);
}

/* Does the entry stand for a key's snooze or loss, and not for an event? */
static inline bool
entry_is_mark(const Entry *entry)
{
	return EntrySeq(entry) == 0 || entry->state.retry.verdict == VERDICT_LOST;
}

/* Would the stream's eviction lose the entry's events? */
static inline bool
entry_waits_in_stream(const Entry *entry)
{
	return entry->state.lease == NULL && !entry->state.copied &&
		   !entry_is_mark(entry);
}

/*
 * Have the line's leased events failed with their lease?  Not while an open
 * transaction has the lease itself, which a rollback may make good again.
 */
static inline bool
line_has_lost_lease(const Line *line)
{
	return line->leased > 0 && line->lease->closers > 0 &&
		   line->lease->writer == NULL;
}

/* Do the line's events belong in the hold? */
static inline bool
line_is_held(Line *line)
{
	const Entry *first = line_first(line);

	return first != NULL && first->state.retry.verdict != VERDICT_NONE;
}

/* Is it a line of barriers that hold others back? */
static inline bool
line_has_barriers(const Line *line)
{
	return line->indexed.id > 0 && line->indexed.id % 2 == 0;
}

#endif
