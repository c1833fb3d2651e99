/*
 * wait.h
 *	  Sleeping until there is something to read.
 */
#ifndef SR_WAIT_H
#define SR_WAIT_H

#include "stream/stream.h"

typedef struct Watch
{
	const char *stream;
	const char *consumer; /* NULL: after_seq is the position */
	int64 after_seq;
	bool ready;
} Watch;

extern bool wait_for_any(Watch *watches, int count, int64 timeout_usecs);

#endif
