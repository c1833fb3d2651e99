/*
 * evict.h
 *	  Applying a stream's bounds to a window.
 */
#ifndef SR_EVICT_H
#define SR_EVICT_H

#include "stream/stream.h"

/* An amount of a stream's capacity. */
typedef struct Space
{
	int64 bytes; /* of batches, without page headers */
	int64 events;
} Space;

extern Space evict_capacity(const StreamSettings *settings);
extern Space evict_room(const StreamSettings *settings, const Window *window,
						const Floor *floor);
extern bool evict_is_due(const StreamSettings *settings, const Window *window,
						 TimestampTz now);
extern bool evict_expired(Stream *stream, Window *window, const Floor *floor,
						  TimestampTz now);
extern bool evict_for_space(Stream *stream, Window *window, Space needed,
							TimestampTz now);
extern void evict_all(Stream *stream, Window *window, LossReason reason,
					  TimestampTz now);

static inline bool
space_fits(Space needed, Space room)
{
	return needed.bytes <= room.bytes && needed.events <= room.events;
}

#endif
