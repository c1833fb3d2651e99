/*
 * sample.h
 *	  The periodic visit to one database's streams.
 */
#ifndef SR_WORKER_SAMPLE_H
#define SR_WORKER_SAMPLE_H

#include "consumer/progress.h"

/* The slowest of a stream's consumers. */
typedef struct Slowest
{
	Lag lag;

	/* The slowest if snoozed events are left out, as for depth_history. */
	uint32 id; /* 0 if there are none */
	int64 awake_events;

	int64 lost_events; /* of all consumers together */
} Slowest;

extern void sample_slowest(StateCopy *copy, Slowest *slowest);
extern bool sample_database(void);

#endif
