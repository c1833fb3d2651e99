/*
 * claim.h
 *	  Leasing the oldest events that wait for no other.
 */
#ifndef SR_CONSUMER_CLAIM_H
#define SR_CONSUMER_CLAIM_H

#include "consumer/lease.h"

typedef struct ClaimRequest
{
	int64 usecs;
	const int64 *lease; /* to add to; NULL: a new one */
	const char *worker; /* may be NULL */
	int64 max_per_key;	/* 0: any number */
} ClaimRequest;

extern void claim_events(Consumer *consumer, const ClaimRequest *request,
						 Grant *grant, Delivery *delivery);
extern bool claim_is_possible(Consumer *consumer, int64 lease,
							  TimestampTz *retry_at);
extern bool claim_find_ready(Work *work);
extern bool claim_read_on(Work *work);

#endif
