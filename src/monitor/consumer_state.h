/*
 * consumer_state.h
 *	  What a consumer is doing, for someone on call.
 */
#ifndef SR_MONITOR_CONSUMER_STATE_H
#define SR_MONITOR_CONSUMER_STATE_H

#include "monitor/consumer_keys.h"

/* A worker that has events, or has used the consumer in an open transaction. */
typedef struct Holder
{
	bool present;
	int pid;		   /* 0 if it is not known */
	TimestampTz since; /* 0 if that is not known */
	int64 lease;	   /* 0 for a transaction */
} Holder;

typedef struct ConsumerState
{
	const char *name; /* never "absent", which the view decides by time */
	TimestampTz unattended_since; /* work has been there to take; 0: none is */
	Waits waits;

	/* Of each kind, the one who has been at it for longest. */
	Holder holder;		/* of any kind */
	Holder transaction; /* has not committed */
	Holder leaseholder; /* has an event under a committed lease */
	Holder silent;		/* the same, counting from its last extend_lease */

	TimestampTz extended_at; /* the last extend_lease by one who has events */
} ConsumerState;

extern void consumer_state(Consumer *consumer, StateCopy *copy,
						   const Progress *progress, ConsumerState *state);

#endif
