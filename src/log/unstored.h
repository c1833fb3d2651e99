/*
 * unstored.h
 *	  Whose events have been dropped or evicted, as far as a snapshot must know.
 */
#ifndef SR_LOG_UNSTORED_H
#define SR_LOG_UNSTORED_H

#include "log/stream.h"

extern Unstored unstored_copy(Stream *stream);

/* For this folder alone, under the append lock. */
extern void unstored_note_running(Stream *stream, uint64 xid);
extern void unstored_note_eviction(Stream *stream, uint64 tail_pos,
								   LossReason reason);

#endif
