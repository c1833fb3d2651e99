/*
 * consumer.h
 *	  Opening a consumer: its rights, its locks and its position.
 */
#ifndef SR_CONSUMER_CONSUMER_H
#define SR_CONSUMER_CONSUMER_H

#include "catalog/open.h"
#include "consumer/rows.h"
#include "read/deliver.h"

/* What the caller means to do with a consumer. */
typedef enum ConsumerUse
{
	USE_READ,	 /* a shared one's hold; takes no lock, and no right to it */
	USE_WATCH,	 /* takes no lock */
	USE_CONSUME, /* of one that is not shared; works on a standby */
	USE_ACK,
	USE_LEASE,	/* of a shared one, alongside other workers */
	USE_REPAIR, /* as USE_ACK or USE_LEASE, whichever suits the consumer */
	USE_ALTER,	/* its settings alone; waits for no worker */
	USE_MANAGE	/* excludes everyone else */
} ConsumerUse;

extern void consumer_attach(Consumer *consumer, Stream *stream,
							const Definition *def);
extern void consumer_report_missing(const char *stream, const char *name);
extern bool consumer_find(const Stream *stream, const char *name,
						  ConsumerUse use, bool missing_ok, Definition *def);
extern bool consumer_open(Consumer *consumer, Stream *stream, const char *name,
						  ConsumerUse use, bool missing_ok);
extern void consumer_close(Consumer *consumer);
extern bool consumer_may_write(void);
extern void consumer_check_snapshot(const Consumer *consumer,
									const RowHead *head);

extern TimestampTz consumer_unread_since(const StateCopy *copy, const Lag *lag,
										 TimestampTz before);
extern void consumer_begin_run(Consumer *consumer, int64 position);
extern void consumer_place(Consumer *consumer, StateCopy *copy, int64 position);

#endif
