/*
 * policy.c
 *	  What a transaction's events need, and whether the stream has it.
 *
 * Under drop_newest and reject, room is whatever lies before the floor.  Once
 * events are known to fit there, they are appended as under drop_oldest, and
 * the eviction stops short of the floor by itself.
 */
#include "postgres.h"

#include "log/ack_horizon.h"
#include "publish/policy.h"
#include "log/state_copy.h"
#include "utils/builtins.h"

/* The most that one batch takes, in events and in their bytes. */
Space
policy_batch_limit(const StreamSettings *settings)
{
	Space capacity = evict_capacity(settings);

	return (Space){
		Min(BATCH_TARGET_BYTES, capacity.bytes / 2 - BATCH_HEADER_BYTES),
		Min(MAX_BATCH_EVENTS, capacity.events)};
}

int64
policy_largest_event(const StreamSettings *settings)
{
	return evict_capacity(settings).bytes - BATCH_HEADER_BYTES;
}

/* Exact for one batch, and an upper bound for more. */
Space
policy_needed(const StreamSettings *settings, int64 event_bytes, int64 events)
{
	Space limit = policy_batch_limit(settings);
	int64 batches = 1;

	/* Any two batches in a row pass the limit, or they would be one. */
	if (event_bytes > limit.bytes || events > limit.events)
		batches += 2 * event_bytes / limit.bytes + events / limit.events;
	return (Space){event_bytes + Min(batches, events) * BATCH_HEADER_BYTES,
				   events};
}

/* A forecast: others may take the room before this transaction commits. */
bool
policy_has_room(Stream *stream, Space needed)
{
	StreamShared *shared = stream->shared;
	Space room;
	AckHorizon horizon;
	StateCopy copy;

	LWLockAcquire(&shared->state_lock, LW_SHARED);
	room =
		evict_room(&stream->settings, &shared->state, &shared->horizon.horizon);
	LWLockRelease(&shared->state_lock);
	if (space_fits(needed, room))
		return true;

	horizon = ack_horizon_get(stream);
	copy_take(&copy, stream, &horizon);
	return space_fits(needed,
					  evict_room(&stream->settings, &copy.state, &horizon));
}

void
policy_count_rejected(Stream *stream, int64 events)
{
	LWLockAcquire(&stream->shared->append_lock, LW_EXCLUSIVE);
	stream->shared->state.hot.counters[COUNT_REJECTED] += events;
	LWLockRelease(&stream->shared->append_lock);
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

	policy_count_rejected(stream, rejected);
	if (settings->max_events > 0)
		bounds = psprintf("%s and max_events is %lld", bounds,
						  (long long) settings->max_events);
	if (!space_fits(needed, evict_capacity(settings)))
		ereport(
			ERROR,
			(errcode(ERRCODE_STREAM_FULL),
			 errmsg("stream \"%s\" is too small for this transaction's events",
					stream->name),
			 errdetail("They number %lld and take %s, and %s.",
					   (long long) needed.events,
					   format_bytes(page_framed_bytes(needed.bytes)), bounds),
			 errhint(
				 "Publish less in one transaction, or raise the bound with stream_ring.alter_stream(%s, ...).",
				 name)));

	slowest = ack_horizon_slowest(stream, &lag);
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
