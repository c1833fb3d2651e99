/*
 * evict.h
 *	  Applying a stream's bounds to a window.
 */
#ifndef SR_LOG_EVICT_H
#define SR_LOG_EVICT_H

#include "relation/open.h"

/* An amount of a stream's capacity. */
typedef struct Space
{
	int64 bytes; /* of batches, without page headers */
	int64 events;
} Space;

extern Space evict_capacity(const StreamSettings *settings);
extern Space evict_room(const StreamSettings *settings,
						const StreamState *state, const AckHorizon *horizon);
extern bool evict_is_due(const StreamSettings *settings,
						 const StreamState *state, TimestampTz now);
extern bool evict_expired(Stream *stream, StreamState *state,
						  const AckHorizon *horizon, TimestampTz now);
extern bool evict_for_space(Stream *stream, StreamState *state, Space needed,
							TimestampTz now);
extern void evict_all(Stream *stream, StreamState *state, LossReason reason,
					  TimestampTz now);

static inline bool
space_fits(Space needed, Space room)
{
	return needed.bytes <= room.bytes && needed.events <= room.events;
}

#endif
