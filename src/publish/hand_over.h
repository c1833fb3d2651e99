/*
 * hand_over.h
 *	  Handing a transaction's events for one stream to its log.
 */
#ifndef SR_PUBLISH_HAND_OVER_H
#define SR_PUBLISH_HAND_OVER_H

#include "publish/pending_events.h"
#include "stream/stream.h"

extern void hand_over(Stream *stream, PendingEvents *events, int64 checked_ids,
					  bool preparing);

#endif
