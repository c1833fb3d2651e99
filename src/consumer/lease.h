/*
 * lease.h
 *	  How a lease ends: acknowledged, failed, expired or handed back.
 */
#ifndef SR_CONSUMER_LEASE_H
#define SR_CONSUMER_LEASE_H

#include "consumer/consumer.h"

/* As a delay: the consumer's own backoff. */
#define LEASE_BACK_OFF (-1)

/* What a worker calls. */
extern void lease_ack(Consumer *consumer, int64 lease, const int64 *seq);
extern void lease_fail(Consumer *consumer, int64 lease, const int64 *seq,
					   int64 retry_usecs, const char *error);
extern void lease_release(Consumer *consumer, int64 lease);
extern void lease_extend(Consumer *consumer, int64 lease, int64 usecs);

extern void lease_lock_partition(Consumer *consumer, int part,
								 PartitionRow *row);

/* These change a partition whose lock the caller holds, and is to store. */
extern void lease_follow_clock(Consumer *consumer, PartitionRow *row);
extern void lease_expire(Consumer *consumer, PartitionRow *row);
extern int64 lease_hold_bytes(List *events);
extern void lease_close(Consumer *consumer, PartitionRow *row, int64 through);

extern TimestampTz lease_retry_after_expiry(const Consumer *consumer,
											const PartitionRow *row);
extern const char *lease_clip_error(const char *error);
extern StoredEvent *lease_copy_event(const StoredEvent *stored);
extern List *lease_read_stream(Consumer *consumer, StateCopy *copy, int part,
							   Range range, Datum only);

#endif
