/*
 * floor.h
 *	  How far every consumer of a stream has acknowledged.
 */
#ifndef SR_FLOOR_H
#define SR_FLOOR_H

#include "stream/view.h"

extern bool floor_cached(Stream *stream, Floor *floor, TimestampTz now);
extern Floor floor_get(Stream *stream);
extern const char *floor_slowest(Stream *stream, Lag *lag);

extern void floor_moving(Stream *stream, int64 old_seq, bool beyond_ack);
extern void floor_lower(Stream *stream, const Mark *mark);
extern void floor_end_transaction(void);
extern void floor_after_locks(void);

#endif
