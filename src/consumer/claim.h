/*
 * claim.h
 *	  Leasing the free partition with the oldest work.
 */
#ifndef SR_CONSUMER_CLAIM_H
#define SR_CONSUMER_CLAIM_H

#include "consumer/consumer.h"

/* Set before the first event goes to the sink. */
typedef struct Lease
{
	int64 id;
	int32 attempt;
} Lease;

extern void claim_events(OpenConsumer *open, int64 usecs, Lease *lease,
						 Delivery *delivery);
extern int64 claim_skip_gap(OpenConsumer *open);
extern bool claim_is_possible(OpenConsumer *open, TimestampTz *retry_at);

#endif
