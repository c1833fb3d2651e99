/*
 * lease.h
 *	  What a worker does with a lease: acknowledge it, fail it or extend it.
 */
#ifndef SR_CONSUMER_LEASE_H
#define SR_CONSUMER_LEASE_H

#include "consumer/consumer.h"

#define LEASE_EXPIRED_ERROR "lease expired"

extern void lease_ack(OpenConsumer *open, int64 lease, const int64 *seq);
extern void lease_fail(OpenConsumer *open, int64 lease, int64 retry_usecs,
					   const char *error);
extern void lease_extend(OpenConsumer *open, int64 lease, int64 usecs);

extern bool lease_suits_dead_letters(const Stream *source,
									 const Stream *target);
extern bool lease_can_bury(OpenConsumer *open, StateCopy *copy, const Row *part,
						   bool do_it);

extern void lease_advance(OpenConsumer *open, Row *part, int64 seq,
						  int64 events);

#endif
