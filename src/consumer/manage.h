/*
 * manage.h
 *	  Creating, changing, moving and dropping consumers.
 */
#ifndef SR_CONSUMER_MANAGE_H
#define SR_CONSUMER_MANAGE_H

#include "consumer/consumer.h"

/* Settings to give a consumer; a NULL, invalid or negative one is not given. */
typedef struct ConsumerOptions
{
	int skip_gaps;
	Oid owner;
	int max_attempts;
	const char *dead_letter; /* empty: none */
} ConsumerOptions;

/* Where to put a consumer: where a reader would start, or at the end. */
typedef struct Destination
{
	bool latest;
	ReadStart start;
} Destination;

extern void manage_create(Stream *stream, const char *name, Destination to,
						  int partitions, const ConsumerOptions *options,
						  bool if_not_exists);
extern void manage_alter(OpenConsumer *open, const ConsumerOptions *options);
extern void manage_drop(OpenConsumer *open);
extern int64 manage_skip_gap(OpenConsumer *open);
extern int64 manage_seek(OpenConsumer *open, Destination to);

#endif
