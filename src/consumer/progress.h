/*
 * progress.h
 *	  How far a consumer has come: its lag and its loss.
 */
#ifndef SR_CONSUMER_PROGRESS_H
#define SR_CONSUMER_PROGRESS_H

#include "consumer/ledger.h"

/* One line of the hold, added up.  Events that have expired are left out. */
typedef struct HeldKey
{
	EventOrder order; /* of its first event */
	const char *key;
	int64 events;
	int64 copied_events;
	int64 bytes;
	int64 tables; /* of all its events, joined */

	/* Its first event; zeroes if it has none. */
	int64 seq;
	TimestampTz published_at;
	Retry retry;
	bool leased;

	TimestampTz snoozed_until; /* may have passed; 0: never snoozed */
	bool waits_for_skip_gap;
} HeldKey;

typedef struct Progress
{
	int64 acked_seq;  /* everything up to here is acknowledged or told lost */
	int64 stream_seq; /* the same, if what is held counts as done */
	int64 gap_seq;	  /* it has moved past every loss up to here */
	Lag lag;		  /* its lost is what the consumer's rows do not have yet */
	LossList unrecorded; /* and these are its ranges */
	int64 lost_events;
	TimestampTz last_ack_at;
	double drain_rate;
	int64 last_seq; /* the stream's end when all this was measured */

	/* Of a shared consumer. */
	Ledger ledger;
	Lag in_stream; /* the part of the lag that has no copy in the hold */
	List *keys;	   /* of HeldKey, by line */
	int64 buried_events;
	int64 held_events; /* these three count only copies */
	int64 held_bytes;
	int64 snoozed_events;
} Progress;

typedef void (*ProgressVisitor)(StateCopy *copy, Consumer *consumer,
								const Progress *progress, void *arg);

extern void progress_measure(StateCopy *copy, Consumer *consumer,
							 Progress *progress);
extern void progress_of_each(StateCopy *copy, ProgressVisitor visitor,
							 void *arg);

/* Does a worker have the lease, as far as anyone knows? */
static inline bool
progress_lease_is_live(const LedgerLease *lease, TimestampTz now)
{
	return !lease->closed && lease->until > now;
}

#endif
