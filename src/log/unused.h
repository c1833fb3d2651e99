/*
 * unused.h
 *	  Telling which numbers of a merged range are unused, from the batches.
 */
#ifndef SR_LOG_UNUSED_H
#define SR_LOG_UNUSED_H

#include "log/stream.h"

extern bool unused_unlisted(Stream *stream, const StreamState *state,
							const RangeSet *set, int64 first, int64 last,
							int64 *count);
extern bool unused_plan_split(Stream *stream, const StreamState *state,
							  const RangeSet *set, int64 tail_seq,
							  RangeSplit *split);

#endif
