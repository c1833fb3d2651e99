/*
 * scrub.h
 *	  Removing evicted and trimmed bytes from the file and the pool.
 */
#ifndef SR_STREAM_SCRUB_H
#define SR_STREAM_SCRUB_H

#include "stream/stream.h"

extern void scrub_unfinished(Stream *stream);
extern bool scrub_evicted(Stream *stream);
extern bool scrub_trimmed_is_due(Stream *stream);
extern void scrub_trimmed(Stream *stream);
extern void scrub_note_outcome(Stream *stream, int sqlstate);
extern int scrub_last_error(Oid relid);

#endif
