/*
 * repair.h
 *	  What someone on call does about single keys and events.
 */
#ifndef SR_CONSUMER_REPAIR_H
#define SR_CONSUMER_REPAIR_H

#include "consumer/consumer.h"

extern int64 repair_retry_now(Consumer *consumer, const char *key);
extern void repair_skip_event(Consumer *consumer, int64 seq);
extern int64 repair_redrive(Consumer *consumer, int64 max_events);
extern void consumers_upkeep(Stream *stream);

#endif
