/*
 * lowest.h
 *	  Finding the slowest consumer of a stream.
 */
#ifndef SR_CONSUMER_LOWEST_H
#define SR_CONSUMER_LOWEST_H

#include "log/ack_horizon.h"

extern LowestAck lowest_ack(StateCopy *copy, bool moved_here);

#endif
