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

extern const char *const loss_reason_names[LOSS_REASONS];

extern void range_add(RangeSet *set, int64 first, int64 last);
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
