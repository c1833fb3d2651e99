/*
 * policy.h
 *	  What a transaction's events need, and whether the stream has it.
 */
#ifndef SR_PUBLISH_POLICY_H
#define SR_PUBLISH_POLICY_H

#include "log/evict.h"

extern Space policy_batch_limit(const StreamSettings *settings);
extern int64 policy_largest_event(const StreamSettings *settings);
extern Space policy_needed(const StreamSettings *settings, int64 event_bytes,
						   int64 events);
extern bool policy_has_room(Stream *stream, Space needed);
extern void policy_count_rejected(Stream *stream, int64 events);
extern void policy_report_full(Stream *stream, Space needed, int64 rejected);

#endif
