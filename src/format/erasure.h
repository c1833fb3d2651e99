/*
 * erasure.h
 *	  Removing what some of a batch's events say.  Needs no server.
 */
#ifndef SR_FORMAT_ERASURE_H
#define SR_FORMAT_ERASURE_H

#include "format/batch.h"

/* Which events of a stream are to be erased. */
typedef struct Erasure
{
	int64 *seqs; /* in order */
	int64 count;
	bool keep_key;
	int64 before_seq; /* these have been trimmed, and are blanked whole */
} Erasure;

extern int erase_compare(const void *a, const void *b);
extern bool erase_names(const Erasure *erasure, int64 seq);
extern bool erase_would_change(const Event *event, bool keep_key);
extern Event erase_event(const Event *event, bool keep_key);
extern int erase_events(const Erasure *erasure, const BatchHeader *header,
						char *raw);
extern void erase_compress_again(BatchHeader *header, const char *raw,
								 int64 room, char *scratch, char *out);

#endif
