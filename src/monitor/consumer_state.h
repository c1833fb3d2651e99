/*
 * consumer_state.h
 *	  What a consumer is doing, for someone on call.
 */
#ifndef SR_MONITOR_CONSUMER_STATE_H
#define SR_MONITOR_CONSUMER_STATE_H

#include "consumer/progress.h"

/* Whoever has a consumer or a partition now. */
typedef struct Holder
{
	bool present;
	int pid;			 /* 0 if it is not known */
	TimestampTz since;	 /* when it began to hold it; 0 if that is not known */
	int64 lease;		 /* 0 unless it has committed one */
	bool in_transaction; /* which keeps the consumer or partition locked */
} Holder;

typedef struct ConsumerState
{
	const char *name; /* never "absent", which the view decides by time */
	Holder holder;	  /* the one who has been at it for longest */
	TimestampTz unattended_since; /* work has been there to take; 0: none is */
	const char *last_error;
	int64 failing_keys; /* that are to be tried again */
	int64 parked_keys;
	bool hold_is_full;
} ConsumerState;

extern Holder consumer_state_holder(Consumer *consumer, const StateCopy *copy,
									const PartitionRow *row);
extern void consumer_state(Consumer *consumer, const StateCopy *copy,
						   const Progress *progress, ConsumerState *state);

#endif
