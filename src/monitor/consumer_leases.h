/*
 * consumer_leases.h
 *	  A shared consumer's leases, with those of open transactions.
 */
#ifndef SR_MONITOR_CONSUMER_LEASES_H
#define SR_MONITOR_CONSUMER_LEASES_H

#include "consumer/progress.h"

typedef struct LeaseState
{
	int64 id;
	const char *worker;
	int pid;			 /* of the open transaction, if there is one */
	bool in_transaction; /* one has used the lease, and has not committed */
	TimestampTz leased_at;
	TimestampTz until;
	TimestampTz extended_at; /* by extend_lease; 0: never */

	/* An event counts until its end has committed. */
	int64 events;
	StepEvent oldest; /* the one that the worker has had for longest */
	TimestampTz oldest_since;
} LeaseState;

extern bool leases_step_is_open(const StepRow *step);
extern int leases_step_pid(const StepRow *step);
extern List *leases_list(const Ledger *ledger, TimestampTz now);

#endif
