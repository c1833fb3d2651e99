/*
 * load.h
 *	  Clients that repeat a call, each in its own thread, against the clock.
 */
#ifndef BENCH_LOAD_H
#define BENCH_LOAD_H

#include "driver.h"

/* The events that readers may ask for: sequence numbers in (after, last]. */
typedef struct Window
{
	int64_t after;
	int64_t last;
} Window;

/* A run ends at whichever comes first.  Zero is no limit. */
typedef struct Limit
{
	double seconds;
	int64_t events;
} Limit;

typedef struct Tally
{
	double seconds;
	int64_t calls;
	int64_t events;
	double *latencies; /* of a paced run: seconds, one for each call */
} Tally;

typedef struct Load Load;

extern Load *load_open(const Server *server, const Call *call,
					   const Shape *shape, Window window);
extern void load_start_followers(Load *load, const Server *server,
								 const Call *follow);
extern Tally load_run(Load *load, Limit limit);
extern void load_acknowledge(Load *load);

#endif /* BENCH_LOAD_H */
