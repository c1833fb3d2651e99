/*
 * recovery.h
 *	  Bringing a stream's window from its meta page into shared memory.
 */
#ifndef SR_LOG_RECOVERY_H
#define SR_LOG_RECOVERY_H

#include "relation/open.h"

extern void recovery_load(Stream *stream);
extern void recovery_save(Stream *stream);
extern void recovery_restore(Stream *stream, const StreamState *saved);
extern void recovery_end_restore(Stream *stream);
extern void recovery_reserve_seq(Stream *stream, int64 last_seq);

#endif
