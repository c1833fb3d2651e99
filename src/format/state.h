/*
 * state.h
 *	  What a stream holds and what became of every other number.
 *
 * A StreamState is the whole state of a stream apart from its pages.  One sits
 * in shared memory, readers take private copies, and meta.c writes it to the
 * meta page.  Needs no server.
 */
#ifndef SR_FORMAT_STATE_H
#define SR_FORMAT_STATE_H

#include "format/layout.h"
#include "format/range.h"

#define MAX_CLOCK_STEPS 4
#define MAX_DOUBTS 16

/* A batch header has 32 bits for its ordinal. */
#define MAX_RETAINED_EVENTS ((int64) 4000000000)

/* A small batch has fewer events than its header has bytes. */
#define SMALL_BATCH_EVENTS 32

/* A point in the stream. */
typedef struct Mark
{
	uint64 pos;	   /* of the batch that the point is in or before */
	int64 seq;	   /* the first number at or after the point */
	int64 ordinal; /* events ever stored before the point, void ones too */
} Mark;

typedef enum Counter
{
	COUNT_PUBLISHED,
	COUNT_PUBLISHED_BYTES,
	COUNT_PUBLISHED_BATCHES,
	COUNT_EVICTED_BY_AGE,
	COUNT_EVICTED_BY_SIZE,
	COUNT_TRIMMED,
	COUNT_DROPPED,
	COUNT_REJECTED,
	COUNT_DUPLICATES,
	COUNTERS
} Counter;

/* The dedupe window: entries oldest <= settled <= next, numbered from 0. */
typedef struct IdWindow
{
	int64 oldest;
	int64 settled;
	int64 next;
	int64 live; /* committed entries below settled */
} IdWindow;

/*
 * The clock was found to be behind the head.  Either it had been ahead, or it
 * is behind now; see clock.c.
 */
typedef struct ClockStep
{
	uint64 pos;		/* of the head then */
	int64 before;	/* the head's time */
	int64 after;	/* the clock's */
	int64 returned; /* the clock has reached before again */
} ClockStep;

/*
 * Numbers that were dropped or evicted before their transaction ended.  They
 * are a loss only if it commits, and have no batch to say which one it was.
 */
typedef struct Doubt
{
	uint64 xid;
	int64 first;
	int64 last;
	int64 was_stored;
} Doubt;

/* What an append changes. */
typedef struct StateHot
{
	Mark head;
	int64 head_time;

	/* Batches before this point are committed unless marked void. */
	uint64 settled_pos;
	int64 settled_seq;

	int64 counters[COUNTERS];
	int64 stored_bytes; /* what COUNT_PUBLISHED_BYTES took once compressed */
	Mark tail;
	int64 tail_time;
	Loss evicting; /* the latest run of evictions, if range.first > 0 */
	IdWindow ids;
	int64 addressed_seq; /* no later event is for one consumer alone */

	/* Only on a meta page: small batches may follow the head on its page. */
	int64 open_ended;
} StateHot;

/* What changes rarely. */
typedef struct StateCold
{
	Layout layout;

	/* The history that the numbers belong to. */
	uint64 system_id;
	int64 timeline;
	int64 backup_id; /* of the base backup that the cluster began as, or 0 */

	int64 database; /* that it was last opened in; 0 if unknown */
	int64 is_copy;	/* CREATE DATABASE has copied it from another */

	uint64 scrubbed_pos; /* all before it is blanked; 0: nothing is known */
	int64 rewrites; /* rises whenever stored bytes change or batches move */
	int64 clock_steps;
	ClockStep clock[MAX_CLOCK_STEPS]; /* oldest first */

	int64 reserved_seq; /* memory-only: no number above this was given out */
	int64 restored_seq; /* the dumped stream's last number, or -1 */
	int64 is_follower;	/* all its events were copied from another stream */
	int64 renumberings; /* times that it has started over as a follower */
	int64 restoring;	/* the numbering jumps before the next publish */

	/* A restore added events to a committed batch; see scrub_failed_join. */
	int64 joined_xid; /* 0: none, or its transaction is settled */
	int64 joined_seq; /* the first of those events */

	/* A number that no committed event has is in one of these two. */
	RangeSet voids; /* it was in a batch whose transaction failed */
	RangeSet holes; /* it was never stored */

	int64 doubt_count;
	Doubt doubts[MAX_DOUBTS]; /* oldest first; any more count as lost */

	RangeSet forks; /* unused numbers that another history may have used */

	LossList evictions;
	LossList drops; /* events that got a number but were never stored */
} StateCold;

typedef struct StreamState
{
	StateHot hot;
	StateCold cold;
} StreamState;

#define StateIsEmpty(state) ((state)->hot.tail.pos == (state)->hot.head.pos)

#define StateLivePages(state) \
	((LivePages){(int64) PosPage(StateIsEmpty(state) \
									 ? state_next_pos(&(state)->hot) \
									 : (state)->hot.tail.pos), \
				 (int64) PosEndPage((state)->hot.head.pos)})

extern void state_init(StreamState *state);
extern bool state_valid(const StreamState *state);
extern int64 state_used(const StreamState *state, int64 first, int64 last);
extern int64 state_stored(const StreamState *state, const Mark *from,
						  const Mark *to);
extern int64 state_lost(const StreamState *state, int64 after_seq,
						const Mark *from, const Mark *to, int64 last_seq);
extern int64 state_position(const StreamState *state, int64 seq);
extern int64 state_next_used(const StreamState *state, int64 seq);
extern int64 state_ordinal(const StreamState *state, uint32 ordinal);
extern void state_losses(const StreamState *state, int64 first, int64 last,
						 int64 total, LossList *out);
extern void state_evictions(const StreamState *state, LossList *out);

extern bool state_is_new(const StreamState *state);
extern bool state_has_fork_after(const StreamState *state, int64 seq);

extern uint64 state_next_pos(const StateHot *hot);
extern void state_place(StateHot *hot, BatchImage *image);
extern void state_replace_last(StateHot *hot, const Batch *last,
							   BatchImage *image);
extern void state_roll_forward(StateHot *hot, const char *page);
extern void state_void(StreamState *state, const BatchHeader *header);
extern void state_settle(StreamState *state, const Batch *batch,
						 bool committed);
extern void state_evict(StreamState *state, const Mark *to, LossReason reason,
						int64 last_time, int64 next_time, int64 now);
extern void state_drop(StreamState *state, int64 events, LossReason reason,
					   int64 now);
extern void state_add_doubt(StreamState *state, Doubt doubt);
extern void state_settle_doubt(StreamState *state, int index, bool committed);
extern void state_fork(StreamState *state, int64 last_seq, int64 distance);

#endif
