/*
 * evict.h
 *	  Applying a stream's bounds to a window.
 */
#ifndef SR_STREAM_EVICT_H
#define SR_STREAM_EVICT_H

#include "stream/stream.h"

extern Space evict_capacity(const StreamSettings *settings);
extern Space evict_room(const StreamSettings *settings,
						const StreamState *state, const AckHorizon *horizon);
extern bool evict_is_due(const StreamSettings *settings,
						 const StreamState *state, TimestampTz now);
extern bool evict_trimmed(Stream *stream, StreamState *state, int64 through_seq,
						  TimestampTz now);
extern bool evict_to_bounds(Stream *stream, StreamState *state,
							const AckHorizon *horizon, TimestampTz now);
extern bool evict_for_space(Stream *stream, StreamState *state, Space needed,
							TimestampTz now);
extern bool evict_all(Stream *stream, StreamState *state, LossReason reason,
					  TimestampTz now);
extern void evict_note_running(Stream *stream, Doubt doubt);
extern Unstored evict_unstored(Stream *stream);

#endif
