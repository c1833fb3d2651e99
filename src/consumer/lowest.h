/*
 * lowest.h
 *	  Finding the slowest consumer that a stream's publishers must wait for.
 */
#ifndef SR_CONSUMER_LOWEST_H
#define SR_CONSUMER_LOWEST_H

#include "consumer/definition.h"
#include "stream/ack_horizon.h"

/* Finds a consumer's position in the tables of an earlier release. */
typedef int64 (*OldPosition)(StateCopy *copy, const Definition *def);

extern bool lowest_holds_publishers(const Definition *def);
extern LowestAck lowest_ack(StateCopy *copy, bool moved_here,
							OldPosition old_position);

#endif
