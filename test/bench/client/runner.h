/*
 * runner.h
 *	  The order of a row's trials, and their results.
 */
#ifndef BENCH_RUNNER_H
#define BENCH_RUNNER_H

#include "plan.h"

#define MAX_ROUNDS 99
#define MAX_ASSIGNMENTS 16

typedef struct Options
{
	double seconds;
	int rounds;
	const char *systems; /* patterns of the entries to run; NULL for all */
	const char *assignments[MAX_ASSIGNMENTS];
	int assignment_count;
} Options;

/* What one entry came to. */
typedef struct Outcome
{
	const Entry *entry;
	Sample samples[MAX_ROUNDS];
	int rounds;
	char error[ERROR_BYTES];
} Outcome;

typedef struct Result
{
	const Row *row;
	int64_t axis_value;
	Outcome outcomes[MAX_ENTRIES];
	int count;
	bool failed;
} Result;

extern bool name_matches(const char *name, const char *patterns);
extern void run_row(Result *result, const Row *row, int64_t axis_value,
					const Options *options);

#endif /* BENCH_RUNNER_H */
