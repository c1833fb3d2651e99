/*
 * delivered.h
 *	  What each consumer was last given.
 */
#ifndef SR_CONSUMER_DELIVERED_H
#define SR_CONSUMER_DELIVERED_H

#include "read/deliver.h"

extern void deliver_to_consumer(StateCopy *copy, const char *consumer,
								int64 after_seq, bool skip_gaps,
								Delivery *delivery);

extern void deliver_request_shmem(void);
extern void deliver_init_shmem(void);
extern void deliver_forget(const Stream *stream, const char *consumer);
extern bool deliver_known_loss(const StateCopy *copy, const char *consumer,
							   int64 acked_seq, int64 seq, Range *loss);

#endif
