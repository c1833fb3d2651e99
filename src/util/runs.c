/*
 * runs.c
 *	  A set of numbers in memory, as an array of unbroken runs.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "util/runs.h"
#include "util/seq_set.h"
#include "utils/memutils.h"

#define ST_SORT sort_runs
#define ST_ELEMENT_TYPE Run
#define ST_COMPARE(a, b) (((a)->first > (b)->first) - ((a)->first < (b)->first))
#define ST_SCOPE static
#define ST_DEFINE
#include "lib/sort_template.h"

/* Make room for one more run.  A set stays in the context of its first. */
static void
grow(Runs *set)
{
	if (!AllocSizeIsValid(2 * set->space * sizeof(Run)))
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("consumer has more than %d separate runs of events",
						set->space),
				 errhint("Move it with stream_ring.seek, or drop it.")));
	set->space = Max(16, 2 * set->space);
	set->runs = set->runs ? repalloc(set->runs, set->space * sizeof(Run))
						  : palloc(set->space * sizeof(Run));
}

/* Add the numbers first to last.  A set that is built in order stays sorted. */
void
runs_add(Runs *set, int64 first, int64 last)
{
	Run *end = set->count > 0 ? &set->runs[set->count - 1] : NULL;

	if (first > last)
		return;
	if (end != NULL && first >= end->first && first <= end->last + 1)
	{
		end->last = Max(end->last, last);
		return;
	}
	if (set->sorted == set->count && (end == NULL || first > end->last))
		set->sorted++;
	if (set->count == set->space)
		grow(set);
	Assert(set->runs != NULL);
	set->runs[set->count++] = (Run){first, last};
}

/* Add the members of another set. */
void
runs_add_all(Runs *set, const Runs *others)
{
	for (int i = 0; i < others->count; i++)
		runs_add(set, others->runs[i].first, others->runs[i].last);
}

/* Add the members of a seq_set. */
void
runs_add_stored(Runs *set, Datum seq_set)
{
	SeqSetCursor cursor = seq_set_open(seq_set);

	while (seq_set_next_run(&cursor))
	{
		CHECK_FOR_INTERRUPTS();
		runs_add(set, cursor.first, cursor.last);
	}
}

/* Sort the runs that were added out of order, and merge them with the rest. */
void
runs_sort(Runs *set)
{
	const Run *runs = set->runs;
	Runs merged = {0};
	int early = 0;
	int late = set->sorted;

	if (late >= set->count)
		return;
	sort_runs(set->runs + late, set->count - late);
	grow(&merged);
	while (early < set->sorted || late < set->count)
	{
		bool is_early =
			late == set->count ||
			(early < set->sorted && runs[early].first < runs[late].first);
		const Run *run = &runs[is_early ? early++ : late++];

		runs_add(&merged, run->first, run->last);
	}
	memcpy(set->runs, merged.runs, merged.count * sizeof(Run));
	set->count = set->sorted = merged.count;
	pfree(merged.runs);
}

/* Sorted runs as a seq_set, or 0 if there are none. */
Datum
runs_store(const Run *runs, int count)
{
	SeqSetBuilder builder;

	if (count == 0)
		return (Datum) 0;
	seq_set_begin(&builder);
	for (int i = 0; i < count; i++)
		seq_set_add_run(&builder, runs[i].first, runs[i].last);
	return seq_set_finish(&builder);
}

/* The place of the first run that does not end before the number. */
static int
find_run(const Runs *set, int64 number)
{
	int low = 0;
	int high = set->count;

	Assert(set->sorted == set->count);
	while (low < high)
	{
		int middle = low + (high - low) / 2;

		if (set->runs[middle].last < number)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Is the number a member? */
bool
runs_contain(const Runs *set, int64 number)
{
	int at = find_run(set, number);

	return at < set->count && set->runs[at].first <= number;
}

/* Find the first run of numbers above after, up to last, that the set lacks. */
bool
runs_next_hole(const Runs *set, int64 after, int64 last, Run *hole)
{
	int at = find_run(set, after + 1);

	if (at < set->count && set->runs[at].first <= after + 1)
		after = set->runs[at++].last;
	hole->first = after + 1;
	hole->last = at < set->count ? Min(last, set->runs[at].first - 1) : last;
	return hole->first <= hole->last;
}
