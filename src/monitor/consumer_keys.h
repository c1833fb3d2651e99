/*
 * consumer_keys.h
 *	  What a consumer's undone events are waiting for.
 */
#ifndef SR_MONITOR_CONSUMER_KEYS_H
#define SR_MONITOR_CONSUMER_KEYS_H

#include "consumer/progress.h"

/* The held keys that have one kind of trouble. */
typedef struct Trouble
{
	int64 keys;
	int64 events;		  /* that the hold has of them */
	TimestampTz since;	  /* their oldest event was published; 0: no event */
	const HeldKey *worst; /* the one that holds most */
} Trouble;

/* A barrier that waits for a stopped key, and so stops its table. */
typedef struct Blockage
{
	int64 seq;	/* 0: there is none */
	EventOp op; /* OP_UNKNOWN if the barrier is in the hold */
	TimestampTz since;
	const HeldKey *key;
} Blockage;

/* Each time is that of the oldest event of its kind, or 0 if there is none. */
typedef struct Waits
{
	TimestampTz ready_since; /* its key is not held */
	TimestampTz held_since;	 /* its key is held, or it waits for one that is */
	TimestampTz due_since;	 /* a worker could take it, and since when */

	/* The events that no snooze holds back, dated from the end of any snooze.
	 */
	int64 awake_events;
	TimestampTz awake_since;
	const char *awake_key; /* may be NULL until max_delivery_seconds is past */

	Trouble failing; /* to be tried again */
	Trouble parked;
	Trouble lost;	  /* waiting for skip_gap */
	Blockage blocked; /* the oldest */

	/* The snoozed key for which the oldest event left in the stream waits. */
	const char *snoozed_key;

	/* A failing key's event that stays in the stream for lack of room. */
	TimestampTz overflow_since;
	const char *overflow_key;
} Waits;

extern bool key_is_held(const HeldKey *key, TimestampTz now);
extern bool key_is_parked(const Consumer *consumer, const HeldKey *key);
extern const char *key_of_event(StateCopy *copy, const Progress *progress,
								const StepEvent *event);
extern void keys_find_waits(StateCopy *copy, const Consumer *consumer,
							const Progress *progress, Waits *waits);

#endif
