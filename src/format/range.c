/*
 * range.c
 *	  Bounded lists of ranges of numbers.
 *
 * When a list overflows its entries merge.  A merged range still knows how
 * many numbers it has, but no longer which, and every question is then
 * answered with what is certain.  Nothing here allocates or raises an error.
 */
#include "c.h"

#include "format/range.h"

const char *const loss_reason_names[LOSS_REASONS] = {
	"age", "size", "count", "dropped", "trim", "restart", "restore"};

static void
range_remove(RangeSet *set, int at)
{
	memmove(&set->ranges[at], &set->ranges[at + 1],
			(--set->length - at) * sizeof(Range));
}

static Range
range_join(const Range *a, const Range *b)
{
	return (Range){Min(a->first, b->first), Max(a->last, b->last),
				   a->count + b->count};
}

/*
 * Merge the closest of the older ranges: readers are rarely that far back.
 * A jump stays exact, or everyone who crossed it would meet a gap.
 *
 * The last range that starts before the stream's tail merges with neither
 * neighbour.  The counts of retained events depend on where it ends, and the
 * reader who has had every evicted event depends on where it starts.
 */
static void
range_make_room(RangeSet *set, int64 tail_seq)
{
	Range *ranges = set->ranges;
	int64 best_distance = PG_INT64_MAX;
	int best = 0;
	int at_tail = -1;

	while (at_tail + 1 < set->length && ranges[at_tail + 1].first < tail_seq)
		at_tail++;
	for (int i = 0; i < MAX_RANGES / 2 ||
					(best_distance == PG_INT64_MAX && i < MAX_RANGES - 1);
		 i++)
	{
		int64 distance = ranges[i + 1].first - ranges[i].last;

		if (distance < best_distance && i != at_tail && i + 1 != at_tail &&
			ranges[i].count + ranges[i + 1].count < FORK_STRIDE)
		{
			best_distance = distance;
			best = i;
		}
	}
	ranges[best] = range_join(&ranges[best], &ranges[best + 1]);
	range_remove(set, best + 1);
}

/* Ranges that overlap must become one, and exact neighbours lose nothing so. */
static bool
ranges_belong_together(const Range *a, const Range *b)
{
	int reach = RangeIsExact(a) && RangeIsExact(b);

	return a->first <= b->last + reach && b->first <= a->last + reach;
}

/* Add numbers of which the set has none.  tail_seq is the stream's, or 0. */
void
range_put(RangeSet *set, Range range, int64 tail_seq)
{
	while (range.count > 0)
	{
		int at = 0;

		while (at < set->length && set->ranges[at].first < range.first &&
			   !ranges_belong_together(&set->ranges[at], &range))
			at++;
		if (at < set->length &&
			ranges_belong_together(&set->ranges[at], &range))
		{
			range = range_join(&range, &set->ranges[at]);
			range_remove(set, at);
		}
		else if (set->length == MAX_RANGES)
			range_make_room(set, tail_seq);
		else
		{
			memmove(&set->ranges[at + 1], &set->ranges[at],
					(set->length++ - at) * sizeof(Range));
			set->ranges[at] = range;
			return;
		}
	}
}

/* Add the numbers that no range spans yet, so that adding twice is harmless. */
void
range_add(RangeSet *set, int64 first, int64 last, int64 tail_seq)
{
	while (first <= last)
	{
		Range next = {last + 1, last};

		for (int i = set->length - 1; i >= 0 && set->ranges[i].last >= first;
			 i--)
			if (set->ranges[i].first <= last)
				next = set->ranges[i];
		range_put(set, (Range){first, next.first - 1, next.first - first},
				  tail_seq);
		first = next.last + 1;
	}
}

/* Replace a merged range by the parts that the tail has cut it into. */
void
range_split(RangeSet *set, const RangeSplit *split, int64 tail_seq)
{
	if (split->at < 0)
		return;
	range_remove(set, split->at);
	range_put(set, split->retained, tail_seq);
	range_put(set, split->run, tail_seq);
	range_put(set, split->evicted, tail_seq);
}

/* How many of first to last are certainly among the range's count. */
int64
range_overlap(const Range *range, int64 first, int64 last)
{
	int64 shared = Min(last, range->last) - Max(first, range->first) + 1;

	return shared <= 0 ? 0 : Max(0, range->count - (RangeSpan(range) - shared));
}

int64
range_count(const RangeSet *set, int64 first, int64 last)
{
	int64 count = 0;

	for (int i = 0; i < set->length; i++)
		count += range_overlap(&set->ranges[i], first, last);
	return count;
}

/* The range that certainly has seq, or NULL. */
const Range *
range_holding(const RangeSet *set, int64 seq)
{
	for (int i = 0; i < set->length; i++)
		if (range_overlap(&set->ranges[i], seq, seq) > 0)
			return &set->ranges[i];
	return NULL;
}

void
loss_absorb(Loss *loss, const Loss *next)
{
	if (next->range.count > loss->range.count)
		loss->reason = next->reason;
	loss->range.first = Min(loss->range.first, next->range.first);
	loss->range.last = Max(loss->range.last, next->range.last);
	loss->range.count += next->range.count;
	loss->first_time = Min(loss->first_time, next->first_time);
	loss->last_time = Max(loss->last_time, next->last_time);
	loss->detected_at = Max(loss->detected_at, next->detected_at);
}

bool
loss_continues(const Loss *loss, const Loss *next)
{
	return loss->range.last + 1 == next->range.first &&
		   loss->reason == next->reason;
}

/* Append a loss.  A full list merges its two oldest entries. */
void
loss_add(LossList *list, const Loss *loss)
{
	Loss *losses = list->losses;

	if (list->length > 0 && loss_continues(&losses[list->length - 1], loss))
	{
		loss_absorb(&losses[list->length - 1], loss);
		return;
	}
	if (list->length == MAX_LOSSES)
	{
		loss_absorb(&losses[0], &losses[1]);
		memmove(&losses[1], &losses[2], (--list->length - 1) * sizeof(Loss));
	}
	losses[list->length++] = *loss;
}

static bool
range_valid(const Range *range)
{
	return range->first > 0 && range->last >= range->first &&
		   range->last < MAX_SEQ && range->count >= 0 &&
		   range->count <= MAX_SEQ;
}

bool
range_set_valid(const RangeSet *set)
{
	if (set->length < 0 || set->length > MAX_RANGES)
		return false;
	for (int i = 0; i < set->length; i++)
		if (!range_valid(&set->ranges[i]) ||
			set->ranges[i].count > RangeSpan(&set->ranges[i]) ||
			(i > 0 && set->ranges[i].first <= set->ranges[i - 1].last))
			return false;
	return true;
}

bool
loss_valid(const Loss *loss)
{
	return range_valid(&loss->range) && loss->reason >= 0 &&
		   loss->reason < LOSS_REASONS;
}

bool
loss_list_valid(const LossList *list)
{
	if (list->length < 0 || list->length > MAX_LOSSES)
		return false;
	for (int i = 0; i < list->length; i++)
		if (!loss_valid(&list->losses[i]))
			return false;
	return true;
}
