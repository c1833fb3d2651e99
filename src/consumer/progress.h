/*
 * progress.h
 *	  How far a consumer has come: its lag and its loss.
 */
#ifndef SR_CONSUMER_PROGRESS_H
#define SR_CONSUMER_PROGRESS_H

#include "consumer/catalog.h"
#include "log/state_copy.h"

typedef struct Progress
{
	int64 acked_seq;  /* everything up to here is acknowledged or lost */
	Lag lag;		  /* its lost is what the consumer's rows do not have yet */
	int64 loss_after; /* and lies after this position */
	int64 lost_events;
	int64 doubt; /* shared: by how much forgotten failures may overstate it */
	TimestampTz last_ack_at;
	double drain_rate;
} Progress;

/* A claim's passage over a gap. */
typedef struct Crossing
{
	Range gap;
	bool taken[MAX_PARTITIONS]; /* it has these locked, to move them past */
} Crossing;

typedef void (*ProgressVisitor)(StateCopy *copy, const Consumer *consumer,
								const Progress *progress, void *arg);

extern bool partition_is_exhausted(const StateCopy *copy,
								   const Consumer *consumer,
								   const ConsumerRow *part);

extern void progress_note_ack(ConsumerRow *row, int64 events, TimestampTz now);
extern TimestampTz progress_unread_since(const StateCopy *copy, const Lag *lag,
										 TimestampTz before);
extern void progress_of_each(StateCopy *copy, ProgressVisitor visitor,
							 void *arg);
extern int64 progress_position(StateCopy *copy, const Consumer *consumer);
extern void progress_measure(StateCopy *copy, Catalog *catalog,
							 Consumer *consumer, const Crossing *crossing,
							 Progress *progress);
extern int64 progress_found_unused(const StateCopy *copy,
								   const Consumer *consumer);
extern void progress_add_gaps(const StateCopy *copy, const Row *head,
							  int64 first, int64 last, int64 events,
							  LossList *gaps);

#endif
