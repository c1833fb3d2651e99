/*
 * sleep.h
 *	  Sleeping until there is something to read.
 */
#ifndef SR_FUNCTIONS_SLEEP_H
#define SR_FUNCTIONS_SLEEP_H

#include "consumer/plain.h"

typedef struct Watch
{
	const char *stream;
	const char *consumer; /* NULL: start is the position */
	int64 lease;		  /* that the waiter would add to, or 0 */
	ReadStart start;
	Filter *filter;	  /* may be NULL; the same for every watch of a wait */
	bool gap_is_news; /* a read from start would raise SR001 */

	int64 looks;
	Unwanted unwanted; /* for a plain consumer with a filter */

	/* What the last look found. */
	bool ready;
	bool held_back; /* a wanted event lies behind a commit in flight */
	bool shared;	/* the consumer is a shared one */
} Watch;

extern bool wait_for_any(Watch *watches, int count, int64 timeout_usecs);

#endif
