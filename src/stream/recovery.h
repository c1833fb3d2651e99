/*
 * recovery.h
 *	  Bringing a stream's window from its meta page into shared memory.
 */
#ifndef SR_RECOVERY_H
#define SR_RECOVERY_H

#include "stream/stream.h"

extern void recovery_load(Stream *stream);
extern void recovery_save(Stream *stream);
extern void recovery_restore(Stream *stream, const Window *saved);
extern void recovery_end_restore(Stream *stream);
extern void recovery_lease(Stream *stream, int64 last_seq);

#endif
