/*
 * range.h
 *	  Bounded lists of ranges of numbers.  Needs no server.
 */
#ifndef SR_FORMAT_RANGE_H
#define SR_FORMAT_RANGE_H

#include "format/batch.h"

#define MAX_RANGES 32
#define MAX_LOSSES 16

/* How far the numbering jumps per timeline. */
#define FORK_STRIDE ((int64) 1 << 40)

/* count of the numbers first to last; fewer than all once ranges merge. */
typedef struct Range
{
	int64 first;
	int64 last;
	int64 count;
} Range;

#define RangeSpan(range) ((range)->last - (range)->first + 1)
#define RangeIsExact(range) ((range)->count == RangeSpan(range))

/* Disjoint ranges, ascending. */
typedef struct RangeSet
{
	int64 length;
	Range ranges[MAX_RANGES];
} RangeSet;

/* The parts of a merged range that the stream's tail is moving into. */
typedef struct RangeSplit
{
	int at; /* the range's place in its set; -1: there is none to split */
	Range evicted;
	Range run; /* the unbroken run of its numbers just before the tail */
	Range retained;
} RangeSplit;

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

extern const char *const loss_reason_names[LOSS_REASONS];

extern void range_put(RangeSet *set, Range range, int64 tail_seq);
extern void range_add(RangeSet *set, int64 first, int64 last, int64 tail_seq);
extern void range_split(RangeSet *set, const RangeSplit *split, int64 tail_seq);
extern int64 range_count(const RangeSet *set, int64 first, int64 last);
extern const Range *range_holding(const RangeSet *set, int64 seq);
extern void loss_add(LossList *list, const Loss *loss);
extern bool loss_list_valid(const LossList *list);
extern int64 range_overlap(const Range *range, int64 first, int64 last);
extern bool range_set_valid(const RangeSet *set);
extern bool loss_valid(const Loss *loss);
extern bool loss_continues(const Loss *loss, const Loss *next);
extern void loss_absorb(Loss *loss, const Loss *next);

#endif
