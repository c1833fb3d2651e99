/*
 * plain.h
 *	  Consuming and acknowledging for a consumer that is not shared.
 */
#ifndef SR_CONSUMER_PLAIN_H
#define SR_CONSUMER_PLAIN_H

#include "consumer/consumer.h"

/* What a waiter has seen so far: no wanted event among these numbers. */
typedef struct Unwanted
{
	Oid consumer;
	int64 after_seq;
	int64 through_seq;
} Unwanted;

extern void plain_commit_notes_lazily(void);
extern void plain_end_transaction(void);
extern void plain_consume(Consumer *consumer, Delivery *delivery,
						  bool auto_ack);
extern void plain_ack(Consumer *consumer, int64 seq);
extern int64 plain_record_loss(Consumer *consumer, StateCopy *copy, int64 seq);

extern void plain_pass_to_next(Consumer *consumer);
extern bool plain_pass_unwanted(Consumer *consumer);
extern bool plain_filter_has_work(Consumer *consumer, Unwanted *seen,
								  TimestampTz *retry_at);

#endif
