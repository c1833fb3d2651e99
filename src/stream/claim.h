/*
 * claim.h
 *	  Finding the free partition with the oldest work, and leasing it.
 */
#ifndef SR_CLAIM_H
#define SR_CLAIM_H

#include "stream/consumer.h"

/* Set before the first event goes to the sink. */
typedef struct Lease
{
	int64 id;
	int32 attempt;
} Lease;

extern void claim_events(OpenConsumer *open, int64 usecs, Lease *lease,
						 Delivery *delivery);
extern bool claim_is_possible(OpenConsumer *open, TimestampTz *retry_at);

#endif
