/*
 * manage.h
 *	  Creating, changing, moving and dropping consumers.
 */
#ifndef SR_CONSUMER_MANAGE_H
#define SR_CONSUMER_MANAGE_H

#include "consumer/consumer.h"

/* What to give a consumer.  A name that is NULL is not given; "" is none. */
typedef struct ConsumerOptions
{
	const char *settings; /* for definition_set */
	bool any_shared;	  /* some of them are for shared consumers only */
	bool backoff;		  /* whether settings has these two */
	bool max_backoff;
	const char *owner;
	const char *dead_letter;
	const char *handler;
	const char *filter; /* from selection_compose; only for a new consumer */
} ConsumerOptions;

/* Where to put a consumer: where a reader would start, or at the end. */
typedef struct Destination
{
	bool latest;
	ReadStart start;
} Destination;

extern Oid manage_event_type(void);
extern bool manage_takes_events(Oid function);
extern void manage_check_handler(const Definition *def);
extern bool manage_store_definition(Stream *stream, Definition *def,
									bool restored);

extern void manage_create(Stream *stream, const char *name, Destination to,
						  const ConsumerOptions *options, bool if_not_exists);
extern void manage_alter(Consumer *consumer, const ConsumerOptions *options);
extern void manage_drop_rows(const Definition *def);
extern void manage_drop(const Definition *def);
extern int64 manage_skip_gap(Consumer *consumer);
extern int64 manage_seek(Consumer *consumer, Destination to);

#endif
