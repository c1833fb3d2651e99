/*
 * evict.c
 *	  Applying a stream's bounds to a window.
 *
 * The window is either the shared one, with the append lock held, or a
 * reader's copy.  Readers evict from their copy what a writer would have, so
 * no bound depends on anyone having written lately.  A function returns false
 * if the copy has gone stale; see store.c.
 */
#include "postgres.h"

#include "log/evict.h"
#include "log/store.h"

Space
evict_capacity(const StreamSettings *settings)
{
	return (Space){(int64) page_data_capacity(settings->max_bytes),
				   settings->max_events > 0 ? settings->max_events
											: MAX_RETAINED_EVENTS};
}

/* What could be added without evicting anything from the floor on. */
Space
evict_room(const StreamSettings *settings, const StreamState *state,
		   const AckHorizon *horizon)
{
	const StateHot *hot = &state->hot;
	Space room = evict_capacity(settings);

	room.bytes -=
		(int64) (hot->head.pos -
				 Min(hot->head.pos, Max(hot->tail.pos, horizon->mark.pos)));
	room.events -= Max(0, hot->head.ordinal -
							  Max(hot->tail.ordinal, horizon->mark.ordinal));
	return room;
}

static void
evict_to(Stream *stream, StreamState *state, const Found *to, LossReason reason,
		 TimestampTz now)
{
	StreamShared *shared = stream->shared;
	bool in_earnest = state == &shared->state;

	if (to->mark.pos == state->hot.tail.pos &&
		to->mark.seq <= state->hot.tail.seq)
		return;
	if (in_earnest)
		LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	state_evict(state, &to->mark, reason, to->last_time, to->next_time, now);
	if (in_earnest)
	{
		LWLockRelease(&shared->state_lock);
		ring_release(&shared->ring, to->mark.pos, StateIsEmpty(state));
	}
}

/* Reads no page, so it also rids a stream of damaged ones. */
void
evict_all(Stream *stream, StreamState *state, LossReason reason,
		  TimestampTz now)
{
	if (!StateIsEmpty(state))
		evict_to(stream, state,
				 &(Found){state->hot.head, state->hot.head_time, 0}, reason,
				 now);
}

static bool
evict_before(Stream *stream, StreamState *state, SeekKey key, int64 target,
			 LossReason reason, TimestampTz now)
{
	Found found;

	if (!store_seek(stream, state, key, target, &found))
		return false;
	evict_to(stream, state, &found, reason, now);
	return true;
}

static TimestampTz
oldest_servable(const StreamSettings *settings, TimestampTz now)
{
	return now - (int64) (settings->retention_seconds * USECS_PER_SEC);
}

/* Is the oldest batch past the age bound? */
bool
evict_is_due(const StreamSettings *settings, const StreamState *state,
			 TimestampTz now)
{
	return !StateIsEmpty(state) &&
		   state->hot.tail_time < oldest_servable(settings, now);
}

/* Evict what was trimmed and what is too old.  floor matters under reject. */
bool
evict_expired(Stream *stream, StreamState *state, const AckHorizon *horizon,
			  TimestampTz now)
{
	const StreamSettings *settings = &stream->settings;
	const StateHot *hot = &state->hot;
	Found found;

	if (settings->trimmed_through >= hot->tail.seq && !StateIsEmpty(state) &&
		!evict_before(stream, state, SEEK_SEQ, settings->trimmed_through + 1,
					  LOSS_TRIM, now))
		return false;
	if (!evict_is_due(settings, state, now))
		return true;

	/* A restore may bring the events before it brings their consumers. */
	if (settings->on_full == ON_FULL_REJECT &&
		(horizon->holds ||
		 (state->cold.restoring && state->cold.restored_seq < 0)))
	{
		if (horizon->mark.pos <= hot->tail.pos)
			return true;
		if (!store_seek(stream, state, SEEK_TIME,
						oldest_servable(settings, now), &found))
			return false;
		return evict_before(stream, state, SEEK_POS,
							(int64) Min(found.mark.pos, horizon->mark.pos),
							LOSS_AGE, now);
	}

	if (hot->head_time >= oldest_servable(settings, now))
		return evict_before(stream, state, SEEK_TIME,
							oldest_servable(settings, now), LOSS_AGE, now);
	evict_all(stream, state, LOSS_AGE, now);
	return true;
}

/* Evict the oldest batches, whatever the policy, until needed would fit. */
bool
evict_for_space(Stream *stream, StreamState *state, Space needed,
				TimestampTz now)
{
	Space capacity = evict_capacity(&stream->settings);
	const StateHot *hot = &state->hot;
	int64 pos = (int64) hot->head.pos + needed.bytes - capacity.bytes;
	int64 ordinal = hot->head.ordinal + needed.events - capacity.events;

	if (pos > (int64) hot->tail.pos &&
		!evict_before(stream, state, SEEK_POS, pos, LOSS_SIZE, now))
		return false;
	return ordinal <= hot->tail.ordinal ||
		   evict_before(stream, state, SEEK_ORDINAL, ordinal, LOSS_COUNT, now);
}
