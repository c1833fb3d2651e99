/*
 * hand_over.h
 *	  Handing a transaction's events for one stream to its log.
 */
#ifndef SR_PUBLISH_HAND_OVER_H
#define SR_PUBLISH_HAND_OVER_H

#include "stream/stream.h"
#include "publish/pending_events.h"

extern void hand_over(Stream *stream, PendingEvents *events, int64 checked_ids);

#endif
