/*
 * clock.h
 *	  Keeping a stream's times in order when the clock steps back.
 */
#ifndef SR_FORMAT_CLOCK_H
#define SR_FORMAT_CLOCK_H

#include "format/state.h"

extern int64 clock_batch_time(const StreamState *state, uint64 pos,
							  int64 stamp);
extern bool clock_is_behind(int64 now, int64 time);
extern bool clock_has_moved(const StreamState *state, int64 now);
extern void clock_follow(StreamState *state, int64 now);

#endif
