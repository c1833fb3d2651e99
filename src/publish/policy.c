/*
 * policy.c
 *	  What a transaction's events need, and whether the stream has it.
 *
 * Under drop_newest and reject, room is whatever lies before the ack horizon.
 * Once batches are known to fit there, they are appended as under drop_oldest,
 * and the eviction stops short of the horizon by itself.
 */
#include "postgres.h"

#include "publish/policy.h"
#include "stream/ack_horizon.h"
#include "stream/state_copy.h"
#include "utils/builtins.h"

/* The most that one batch takes, in events and in their raw bytes. */
Space
policy_batch_limit(const StreamSettings *settings)
{
	Space capacity = evict_capacity(settings);

	return (Space){
		Min(BATCH_TARGET_BYTES, capacity.bytes / 2 - SHORT_HEADER_BYTES),
		Min(MAX_BATCH_EVENTS, capacity.events)};
}

/* An event of this size fits an empty stream as a transaction of its own. */
int64
policy_largest_event(const StreamSettings *settings)
{
	return evict_capacity(settings).bytes - SHORT_HEADER_BYTES;
}

/*
 * The least that events can take once stored.  Only cutting them into batches
 * tells how well they compress, and that waits for the commit.
 */
Space
policy_least_needed(const StreamSettings *settings, int64 event_bytes,
					int64 events)
{
	return (Space){SHORT_HEADER_BYTES +
					   (settings->compression == CODEC_NONE ? event_bytes : 0),
				   events};
}

/* The most that they can take. */
Space
policy_most_needed(const StreamSettings *settings, int64 event_bytes,
				   int64 events)
{
	Space limit = policy_batch_limit(settings);

	/* Any two batches in a row pass the limit, or they would be one. */
	int64 batches =
		Min(events, 1 + 2 * event_bytes / limit.bytes + events / limit.events);

	if (events == 1)
		return (Space){SHORT_HEADER_BYTES + event_bytes, 1};
	return (Space){
		event_bytes + batches * LONG_HEADER_BYTES +
			(events >= MIN_SUMMARISED_EVENTS ? batches * MAX_SUMMARY_BYTES : 0),
		events};
}

/* Count the events as rejected, and raise SR003.  The caller holds no lock. */
void
policy_report_full(Stream *stream, Space needed, int64 rejected)
{
	const StreamSettings *settings = &stream->settings;
	char *name = quote_literal_cstr(stream->name);
	char *bounds =
		psprintf("max_bytes is %s", format_bytes(settings->max_bytes));
	Lag lag;
	const char *slowest;
	StateCopy copy;
	int64 unreadable;

	stream_count(stream, COUNT_REJECTED, rejected);
	if (settings->max_events > 0)
		bounds = psprintf("%s and max_events is %lld", bounds,
						  (long long) settings->max_events);
	if (!space_fits(needed, evict_capacity(settings)))
		ereport(
			ERROR,
			(errcode(ERRCODE_STREAM_FULL),
			 errmsg("stream \"%s\" is too small for this transaction's events",
					stream->name),
			 errdetail("They number %lld and take at least %s, and %s.",
					   (long long) needed.events,
					   format_bytes(page_framed_bytes(needed.bytes)), bounds),
			 errhint(
				 "Publish less in one transaction, or raise the bound with stream_ring.alter_stream(%s, ...).",
				 name)));

	slowest = ack_horizon_slowest(stream, &lag);
	copy_take(&copy, stream, NULL);
	copy_find_end(&copy);
	unreadable = copy.state.hot.head.ordinal - copy.end.ordinal;
	if (unreadable > lag.events)
		ereport(
			ERROR,
			(errcode(ERRCODE_STREAM_FULL),
			 errmsg(
				 "stream \"%s\" is full: its readers are waiting for transaction %u",
				 stream->name, copy.blocking_xid),
			 errdetail("%lld events are behind that one's commit, and %s.",
					   (long long) unreadable, bounds),
			 errhint(
				 "Retry when it has ended. The view stream_ring.depth names it.")));
	ereport(
		ERROR,
		(errcode(ERRCODE_STREAM_FULL),
		 slowest
			 ? errmsg("stream \"%s\" is full: its slowest consumer is \"%s\"",
					  stream->name, slowest)
			 : errmsg("stream \"%s\" is full, and has no consumer to drain it",
					  stream->name),
		 errdetail("%lld events (%s) are unacknowledged, and %s.",
				   (long long) lag.events, format_bytes(lag.bytes), bounds),
		 slowest
			 ? errhint(
				   "Retry when the consumer has caught up, or see stream_ring.advise(%s).",
				   name)
			 : errhint(
				   "Add one with stream_ring.create_consumer(%s, ...), or use stream_ring.trim_stream.",
				   name)));
}
