/*
 * consumer.h
 *	  Using a named position: locking it, reading from it, and moving it on.
 */
#ifndef SR_CONSUMER_CONSUMER_H
#define SR_CONSUMER_CONSUMER_H

#include "storage/lock.h"
#include "consumer/delivered.h"
#include "consumer/progress.h"

/* What the caller means to do with a consumer. */
typedef enum ConsumerUse
{
	USE_WATCH,	 /* takes no lock */
	USE_CONSUME, /* of one that is not shared */
	USE_ACK,
	USE_LEASE, /* of a shared one, alongside other workers */
	USE_MANAGE
} ConsumerUse;

/* An open consumer.  Only its head row is loaded, unless it is USE_WATCH. */
typedef struct OpenConsumer
{
	Stream *stream;
	Catalog catalog;
	Consumer rows;
} OpenConsumer;

extern bool consumer_lock(const Stream *stream, const char *name, int part,
						  LOCKMODE mode, bool wait);
extern void consumer_unlock(const Stream *stream, const char *name, int part,
							LOCKMODE mode);
extern bool consumer_open(OpenConsumer *open, Stream *stream, const char *name,
						  ConsumerUse use, bool missing_ok);
extern bool consumer_exists(OpenConsumer *open, Stream *stream,
							const char *name);
extern void consumer_close(OpenConsumer *open);

extern void consumer_count_ack(OpenConsumer *open, int64 events,
							   int64 lag_after);

extern void consumer_consume(OpenConsumer *open, Delivery *delivery);
extern void consumer_ack(OpenConsumer *open, int64 seq);
extern void consumer_record_loss(OpenConsumer *open, StateCopy *copy,
								 int64 seq);

#endif
