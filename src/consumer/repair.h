/*
 * repair.h
 *	  What someone on call does about single keys and events.
 */
#ifndef SR_CONSUMER_REPAIR_H
#define SR_CONSUMER_REPAIR_H

#include "consumer/consumer.h"

extern int64 repair_retry_now(Consumer *consumer, const char *key);
extern void repair_snooze_key(Consumer *consumer, const char *key, int64 usecs);
extern int64 repair_skip_key(Consumer *consumer, const char *key);
extern int64 repair_skip_gap(Consumer *consumer);
extern void repair_skip_event(Consumer *consumer, int64 seq);
extern int64 repair_redrive(Consumer *consumer, int64 max_events,
							const char *key);

/* For a caller that has the stream exclusively. */
extern void consumers_reset(Stream *stream, int64 position);

#endif
