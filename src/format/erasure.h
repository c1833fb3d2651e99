/*
 * erasure.h
 *	  Removing what some of a batch's events say.  Needs no server.
 */
#ifndef SR_FORMAT_ERASURE_H
#define SR_FORMAT_ERASURE_H

#include "format/batch.h"

/* Which events of a batch are to be erased. */
typedef struct Erasure
{
	int64 before_seq; /* these have been trimmed, and lose their keys too */
	const char *key;  /* those with this key; NULL: none */
	uint32 key_bytes;
	const char
		*containing; /* if not NULL, only those whose payload has this text */
} Erasure;

extern bool erase_applies(const Erasure *erasure, const Event *event);
extern Event erase_event(const Event *event);
extern int erase_events(const Erasure *erasure, const BatchHeader *header,
						char *raw);
extern void erase_compress_again(BatchHeader *header, const char *raw,
								 int64 room, char *scratch, char *out);

#endif
