/*
 * trial.h
 *	  The three steps of a trial, each run in a process of its own.
 */
#ifndef BENCH_TRIAL_H
#define BENCH_TRIAL_H

#include "plan.h"

typedef struct Trial
{
	const Entry *entry;
	Shape shape;
	double seconds;
	Sample sample;			 /* set by trial_measure() */
	char error[ERROR_BYTES]; /* set by a step that returns false */
} Trial;

extern bool trial_set_up(Trial *trial);
extern bool trial_measure(Trial *trial);
extern bool trial_tear_down(Trial *trial);

#endif /* BENCH_TRIAL_H */
