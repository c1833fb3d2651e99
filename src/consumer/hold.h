/*
 * hold.h
 *	  The rows of the events that a shared consumer has set aside.
 */
#ifndef SR_CONSUMER_HOLD_H
#define SR_CONSUMER_HOLD_H

#include "consumer/rows.h"

/* A larger event stays in the stream, and fits no value of a dump. */
#define MAX_HELD_EVENT_BYTES (32 * 1024 * 1024)

/* About what a row and its index entry take, besides the event. */
#define HELD_ROW_BYTES 300

extern int64 hold_limit(const Consumer *consumer);
extern int64 hold_event_bytes(const Event *event);

extern HeldRow hold_describe(const Consumer *consumer,
							 const StoredEvent *stored);
extern void hold_copy(const Consumer *consumer, HeldRow *held,
					  const Event *event);
extern void hold_event(const HeldRow *held, StoredEvent *stored);

extern TimestampTz hold_expiry(const Consumer *consumer, const HeldRow *held);
extern Loss hold_loss(const Consumer *consumer, const HeldRow *held,
					  TimestampTz now);

extern HeldRow *hold_find(Consumer *consumer, int64 line, int64 seq);
extern void hold_scan(RowScan *scan, Consumer *consumer, const int64 *line,
					  Snapshot snapshot);
extern bool hold_is_trimmed(const Stream *stream, const HeldRow *held);

/* Does the row stand for an event, and not for a key's snooze or loss? */
static inline bool
hold_is_event(const HeldRow *held)
{
	return held->seq != 0 && held->retry.verdict != VERDICT_LOST;
}

#endif
