/*
 * lease.h
 *	  What a worker does with its lease.
 */
#ifndef SR_CONSUMER_LEASE_H
#define SR_CONSUMER_LEASE_H

#include "consumer/tend.h"
#include "read/deliver.h"

/* The lease and the attempt of the event that is going to a sink. */
typedef struct Grant
{
	int64 lease;
	int32 attempt;
} Grant;

extern Lease *lease_open(Work *work, int64 id, bool to_own);
extern void lease_return_all(Work *work, Lease *lease);

/* These end a lease. */
extern void lease_ack(Consumer *consumer, int64 id, const int64 *seq);
extern void lease_fail(Consumer *consumer, int64 id, const int64 *seq,
					   int64 delay, const char *error);
extern void lease_release(Consumer *consumer, int64 id);

/* These leave it open. */
extern void lease_extend(Consumer *consumer, int64 id, int64 usecs);
extern int64 lease_ack_events(Consumer *consumer, int64 id, const int64 *seqs,
							  int count);
extern void lease_fail_event(Consumer *consumer, int64 id, int64 seq,
							 Verdict verdict, int64 delay, const char *error);
extern void lease_list(Consumer *consumer, int64 id, Grant *grant,
					   Delivery *delivery);

#endif
