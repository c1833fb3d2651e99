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

#define RangeSpan(range) ((range)->last - (range)->first + 1)
#define RangeIsExact(range) ((range)->count == RangeSpan(range))

static void
range_merge_next(RangeSet *set, int at)
{
	Range *range = &set->ranges[at];

	range->last = range[1].last;
	range->count += range[1].count;
	set->length--;
	memmove(range + 1, range + 2, (set->length - at - 1) * sizeof(Range));
}

/*
 * Merge the closest of the older ranges: readers are rarely that far back.
 * A jump stays exact, or everyone who crossed it would meet a gap.
 */
static void
range_make_room(RangeSet *set)
{
	const Range *ranges = set->ranges;
	int64 best_distance = PG_INT64_MAX;
	int best = 0;

	for (int i = 0; i < MAX_RANGES / 2 ||
					(best_distance == PG_INT64_MAX && i < MAX_RANGES - 1);
		 i++)
	{
		int64 distance = ranges[i + 1].first - ranges[i].last;

		if (distance < best_distance &&
			ranges[i].count + ranges[i + 1].count < FORK_STRIDE)
		{
			best_distance = distance;
			best = i;
		}
	}
	range_merge_next(set, best);
}

/* Add the numbers that no range spans yet, so that adding twice is harmless. */
void
range_add(RangeSet *set, int64 first, int64 last)
{
	while (first <= last)
	{
		int at = 0;
		Range *range;
		int64 through;

		while (at < set->length && set->ranges[at].last < first)
			at++;
		range = &set->ranges[at];
		if (at < set->length && range->first <= first)
		{
			first = range->last + 1;
			continue;
		}

		through = at < set->length ? Min(last, range->first - 1) : last;
		if (at > 0 && range[-1].last + 1 == first && RangeIsExact(range - 1))
		{
			range[-1].last = through;
			range[-1].count = RangeSpan(range - 1);
			at--;
		}
		else if (set->length == MAX_RANGES)
		{
			range_make_room(set);
			continue;
		}
		else
		{
			memmove(range + 1, range, (set->length++ - at) * sizeof(Range));
			*range = (Range){first, through, through - first + 1};
		}
		if (at + 1 < set->length && set->ranges[at + 1].first == through + 1 &&
			RangeIsExact(&set->ranges[at + 1]))
			range_merge_next(set, at);
		first = through + 1;
	}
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
