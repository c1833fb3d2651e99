/*
 * claim.h
 *	  Leasing the free partition with the oldest work.
 */
#ifndef SR_CONSUMER_CLAIM_H
#define SR_CONSUMER_CLAIM_H

#include "consumer/consumer.h"

/* Set before the first event goes to the sink.  id is 0 if there is none. */
typedef struct Lease
{
	int64 id;
	int32 attempt;
} Lease;

extern void claim_events(Consumer *consumer, int64 usecs, Lease *lease,
						 Delivery *delivery);
extern int64 claim_skip_gap(Consumer *consumer);
extern bool claim_is_possible(Consumer *consumer, TimestampTz *retry_at);

#endif
