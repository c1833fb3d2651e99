/*
 * progress.h
 *	  How far a consumer has come: its lag and its loss.
 */
#ifndef SR_CONSUMER_PROGRESS_H
#define SR_CONSUMER_PROGRESS_H

#include "consumer/search.h"

/* A shared consumer's partitions, added up. */
typedef struct Ledger
{
	int64 passed_events;
	int64 lost_events;
	int64 lost_through;
	int64 counted_seq; /* the latest count of any of them */
	int64 counted_events;
	int64 lowest_seq; /* the lowest of their positions */
	int64 floor_seq;  /* the highest of their floors */
	int64 furthest;	  /* no partition has been handed an event after this */
} Ledger;

typedef struct Progress
{
	int64 acked_seq;  /* everything up to here is acknowledged or told lost */
	int64 stream_seq; /* the same, if what is held counts as done */
	Lag lag;		  /* its lost is what the consumer's rows do not have yet */
	LossList unrecorded; /* and these are its ranges */
	int64 lost_events;
	TimestampTz last_ack_at;
	double drain_rate;

	/* Of a shared consumer. */
	Ledger ledger;
	PartitionRow **parts;
	int64 buried_events;
	int64 held_events;
	int64 held_bytes;
	int64 held_keys;
	int64 parked_keys;
	int next_part; /* has the oldest event to do in the stream; -1: none */
	TimestampTz next_time;
	bool at_barrier;
	int64 floor_seq; /* see search_floor */
} Progress;

typedef void (*ProgressVisitor)(StateCopy *copy, Consumer *consumer,
								const Progress *progress, void *arg);

extern void progress_count_taken(Search *search, PartitionRow *row);
extern Range progress_count_loss(Search *search, Ledger *ledger,
								 StateCopy *copy, bool to_record);
extern void progress_measure(StateCopy *copy, Consumer *consumer,
							 Progress *progress);
extern void progress_of_each(StateCopy *copy, ProgressVisitor visitor,
							 void *arg);

#endif
