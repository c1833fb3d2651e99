/*
 * policy.h
 *	  What a transaction's events need, and saying that the stream lacks it.
 */
#ifndef SR_PUBLISH_POLICY_H
#define SR_PUBLISH_POLICY_H

#include "stream/evict.h"

/* A smaller batch is as quick to read as a summary of it. */
#define MIN_SUMMARISED_EVENTS 4

extern Space policy_batch_limit(const StreamSettings *settings);
extern int64 policy_largest_event(const StreamSettings *settings);
extern Space policy_least_needed(const StreamSettings *settings,
								 int64 event_bytes, int64 events);
extern Space policy_most_needed(const StreamSettings *settings,
								int64 event_bytes, int64 events);
extern void policy_report_full(Stream *stream, Space needed, int64 rejected);

#endif
