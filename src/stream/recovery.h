/*
 * recovery.h
 *	  Bringing a stream's state from its meta page into shared memory.
 */
#ifndef SR_STREAM_RECOVERY_H
#define SR_STREAM_RECOVERY_H

#include "stream/stream.h"

extern struct StreamShared *recovery_find_slot(Relation rel);
extern void recovery_load(Stream *stream);

/* For this folder alone, under the append lock. */
extern void recovery_fork(Stream *stream, int64 strides);
extern void recovery_reserve_seq(Stream *stream, int64 last_seq);

#endif
