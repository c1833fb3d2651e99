/*
 * verify.h
 *	  Checking every retained page of a stream.
 */
#ifndef SR_VERIFY_H
#define SR_VERIFY_H

#include "stream/stream.h"

typedef struct Verified
{
	int64 pages;
	int64 batches;
	int64 events;
} Verified;

extern void verify_stream(Stream *stream, Verified *verified);

#endif
