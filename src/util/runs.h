/*
 * runs.h
 *	  A set of numbers in memory, as an array of unbroken runs.
 */
#ifndef SR_UTIL_RUNS_H
#define SR_UTIL_RUNS_H

typedef struct Run
{
	int64 first;
	int64 last;
} Run;

/* Zeroes are the empty set. */
typedef struct Runs
{
	Run *runs; /* after runs_sort they rise, and no two touch */
	int count;
	int space;
	int sorted; /* so many of the first are like that already */
} Runs;

extern void runs_add(Runs *set, int64 first, int64 last);
extern void runs_add_all(Runs *set, const Runs *others);
extern void runs_add_stored(Runs *set, Datum seq_set);
extern void runs_sort(Runs *set);
extern Datum runs_store(const Run *runs, int count);

/* These need a set that is sorted. */
extern bool runs_contain(const Runs *set, int64 number);
extern bool runs_next_hole(const Runs *set, int64 after, int64 last, Run *hole);

#endif
