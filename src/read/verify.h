/*
 * verify.h
 *	  Checking every retained page of a stream.
 */
#ifndef SR_READ_VERIFY_H
#define SR_READ_VERIFY_H

#include "catalog/open.h"

typedef struct Verified
{
	int64 pages;
	int64 batches;
	int64 events;
} Verified;

extern void verify_stream(Stream *stream, Verified *verified);

#endif
