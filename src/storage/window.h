/*
 * window.h
 *	  What a stream holds and what became of every other number.
 *
 * A Window is the whole state of a stream apart from its pages.  The same
 * struct sits in shared memory, on the meta page and in a reader's private
 * copy, so its layout is part of the format.  Needs no server.
 */
#ifndef SR_WINDOW_H
#define SR_WINDOW_H

#include "storage/page.h"

#define MAX_RANGES 32
#define MAX_LOSSES 16

/* How far the numbering jumps per timeline. */
#define FORK_STRIDE ((int64) 1 << 40)

/* A batch header has 32 bits for its ordinal. */
#define MAX_RETAINED_EVENTS ((int64) 4000000000)

/* count of the numbers first to last; fewer than all once ranges merge. */
typedef struct Range
{
	int64 first;
	int64 last;
	int64 count;
} Range;

/* Disjoint ranges, ascending. */
typedef struct RangeSet
{
	int64 length;
	Range ranges[MAX_RANGES];
} RangeSet;

typedef enum LossReason
{
	LOSS_AGE,
	LOSS_SIZE,
	LOSS_COUNT,
	LOSS_DROPPED,
	LOSS_TRIM,
	LOSS_RESTART,
	LOSS_RESTORE, /* absent from the dump that the stream came from */
	LOSS_REASONS
} LossReason;

typedef struct Loss
{
	Range range;
	int64 reason;
	int64 first_time; /* these two bound the events' published_at */
	int64 last_time;
	int64 detected_at;
} Loss;

/* Oldest first. */
typedef struct LossList
{
	int64 length;
	Loss losses[MAX_LOSSES];
} LossList;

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

/* What an append changes. */
typedef struct WindowHot
{
	Mark head;
	int64 head_time;

	/* Batches before this point are committed unless marked void. */
	uint64 settled_pos;
	int64 settled_seq;

	int64 counters[COUNTERS];
	Mark tail;
	int64 tail_time;
	Loss evicting; /* the latest run of evictions, if range.first > 0 */
	IdWindow ids;
} WindowHot;

/* What changes rarely. */
typedef struct WindowCold
{
	/* Page base_page is the first of the file's circle of data_pages. */
	uint64 base_page;
	uint64 data_pages;
	int64 dedupe_ids;

	/* The history that the numbers belong to. */
	uint64 system_id;
	int64 timeline;
	int64 backup_id; /* of the base backup that the cluster began as, or 0 */

	int64 leased_seq;	/* memory-only: no number above this was given out */
	int64 restored_seq; /* the dumped stream's last number, or -1 */
	int64 restoring;	/* the numbering jumps before the next publish */

	/* A number that no committed event has is in one of these two. */
	RangeSet voids; /* it was in a batch whose transaction failed */
	RangeSet holes; /* it was never stored */

	RangeSet forks; /* unused numbers that another history may have used */

	LossList evictions;
	LossList drops; /* events that got a number but were never stored */
} WindowCold;

typedef struct Window
{
	WindowHot hot;
	WindowCold cold;
} Window;

#define WindowIsEmpty(window) ((window)->hot.tail.pos == (window)->hot.head.pos)

extern const char *const loss_reason_names[LOSS_REASONS];

extern void range_add(RangeSet *set, int64 first, int64 last);
extern int64 range_count(const RangeSet *set, int64 first, int64 last);
extern const Range *range_holding(const RangeSet *set, int64 seq);
extern void loss_add(LossList *list, const Loss *loss);
extern bool loss_list_valid(const LossList *list);

extern void window_init(Window *window);
extern bool window_valid(const Window *window);
extern int64 window_used(const Window *window, int64 first, int64 last);
extern int64 window_doubt(const Window *window, int64 seq);
extern int64 window_stored(const Window *window, const Mark *from,
						   const Mark *to);
extern int64 window_lost(const Window *window, int64 after_seq,
						 const Mark *from, const Mark *to, int64 last_seq);
extern int64 window_position(const Window *window, int64 seq);
extern int64 window_next_used(const Window *window, int64 seq);
extern int64 window_ordinal(const Window *window, uint32 ordinal);
extern void window_losses(const Window *window, int64 first, int64 last,
						  int64 total, LossList *out);
extern void window_evictions(const Window *window, LossList *out);

extern void window_place(WindowHot *hot, Batch *batch);
extern void window_void(Window *window, const BatchHeader *header);
extern void window_settle(Window *window, const Batch *batch, bool committed);
extern void window_evict(Window *window, const Mark *to, LossReason reason,
						 int64 last_time, int64 next_time, int64 now);
extern void window_drop(Window *window, int64 events, LossReason reason,
						int64 now);
extern void window_fork(Window *window, int64 last_seq, int64 distance);

#endif
