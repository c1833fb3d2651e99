/*
 * lowest.h
 *	  Finding the slowest consumer that a stream's publishers must wait for.
 */
#ifndef SR_CONSUMER_LOWEST_H
#define SR_CONSUMER_LOWEST_H

#include "consumer/definition.h"
#include "stream/ack_horizon.h"

extern bool lowest_holds_publishers(const Definition *def);
extern LowestAck lowest_ack(StateCopy *copy, bool moved_here);

#endif
