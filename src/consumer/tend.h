/*
 * tend.h
 *	  What a partition needs that is not a new lease.
 */
#ifndef SR_CONSUMER_TEND_H
#define SR_CONSUMER_TEND_H

#include "consumer/consumer.h"

extern bool tend_is_parked_in_place(const Consumer *consumer,
									const StateCopy *copy,
									const PartitionRow *row);
extern bool tend_is_waiting_for_room(const Consumer *consumer,
									 const StateCopy *copy,
									 const PartitionRow *row);
extern TimestampTz tend_delayed_until(const StateCopy *copy,
									  const PartitionRow *row);

extern bool tend_is_needed(Consumer *consumer, const StateCopy *copy,
						   const PartitionRow *row);
extern void tend_partition(Consumer *consumer, const StateCopy *copy,
						   PartitionRow *row);

#endif
