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

#include "storage/procarray.h"
#include "stream/evict.h"
#include "stream/settle.h"
#include "stream/shared.h"
#include "stream/store.h"

Space
evict_capacity(const StreamSettings *settings)
{
	return (Space){(int64) page_data_capacity(settings->max_bytes),
				   settings->max_events > 0 ? settings->max_events
											: MAX_RETAINED_EVENTS};
}

/*
 * How many more events could follow a mark.  Void ones do not count against
 * max_events, but they do take ordinals.  voids is as in an AckHorizon.
 */
static int64
events_left(const StreamSettings *settings, const StreamState *state,
			const Mark *from, const Range *voids)
{
	int64 stored = Max(0, state->hot.head.ordinal - from->ordinal);
	Range known =
		voids->first == from->seq ? *voids : (Range){.last = from->seq - 1};
	int64 void_events =
		known.count + range_count(&state->cold.voids, known.last + 1,
								  state->hot.head.seq - 1);

	return Min(evict_capacity(settings).events - Max(0, stored - void_events),
			   MAX_RETAINED_EVENTS - stored);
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
	room.events = events_left(
		settings, state,
		horizon->mark.ordinal > hot->tail.ordinal ? &horizon->mark : &hot->tail,
		&horizon->voids);
	return room;
}

/*
 * A transaction that has yet to end is losing events.
 *
 * Lost events have no batch to tell whether a snapshot sees them.  But a
 * snapshot that sees the end of one transaction sees all that ended before it.
 * So a few transactions can stand for all: those that lost an event while they
 * ran, until they end and another takes their slot, and for the rest the last
 * to commit before an eviction.
 */
void
evict_note_running(Stream *stream, Doubt doubt)
{
	Unstored *unstored = &stream->shared->unstored;
	uint64 xid = doubt.xid;

	state_add_doubt(shared_begin_change(stream->shared), doubt);
	shared_end_change(stream->shared);
	for (int i = 0; i < UNSTORED_SLOTS; i++)
		if (unstored->running[i] == xid || unstored->running[i] == 0 ||
			!TransactionIdIsInProgress((TransactionId) unstored->running[i]))
		{
			unstored->running[i] = xid;
			return;
		}
	unstored->overflow = Max(unstored->overflow, xid);
}

/*
 * The tail is about to pass batches that are not settled.  Once they are gone,
 * nothing else could tell that their events never committed.
 */
static bool
note_unsettled(Stream *stream, StreamState *state, uint64 tail_pos)
{
	bool in_earnest = state == &stream->shared->state;
	Batch batch;

	for (uint64 pos = state->hot.settled_pos; pos < tail_pos;
		 pos = BatchEndPos(&batch))
	{
		const BatchHeader *header = &batch.header;
		Doubt doubt;
		Fate fate;

		if (!store_read_header(stream, state, pos, &batch) ||
			(fate = settle_batch_fate(stream, state, &batch)) == FATE_FORGOTTEN)
			return false;
		doubt = (Doubt){header->xid, header->first_seq, BatchEndSeq(header) - 1,
						.was_stored = true};
		if (fate == FATE_RUNNING && in_earnest)
			evict_note_running(stream, doubt);
		else if (fate == FATE_RUNNING)
			state_add_doubt(state, doubt);
		else if (fate == FATE_ABORTED && in_earnest)
		{
			state_void(shared_begin_change(stream->shared), header);
			shared_end_change(stream->shared);
		}
		else if (fate == FATE_ABORTED)
			state_void(state, header);
	}
	return true;
}

/* Whose events were lost, for a snapshot to judge.  Not on a standby. */
Unstored
evict_unstored(Stream *stream)
{
	Unstored copy;

	stream_lock(stream);
	copy = stream->shared->unstored;
	stream_unlock(stream);
	return copy;
}

/*
 * Would loading the stream evict the same, if this went unsaved?  A count
 * depends on which commits fail, and reject on the consumers that there are.
 */
static bool
would_be_repeated(const Stream *stream, LossReason reason)
{
	return reason != LOSS_COUNT && stream->settings.on_full != ON_FULL_REJECT &&
		   !stream->shared->has_settings_in_flight;
}

static bool
evict_to(Stream *stream, StreamState *state, const Found *to, LossReason reason,
		 TimestampTz now)
{
	StreamShared *shared = stream->shared;
	StateCold *cold = &state->cold;
	bool in_earnest = state == &shared->state;
	RangeSplit voids = {.at = -1};
	RangeSplit holes = {.at = -1};

	if (to->mark.pos == state->hot.tail.pos &&
		to->mark.seq <= state->hot.tail.seq)
		return true;

	/* A trim passes no commit in flight, and must read no page. */
	if (reason != LOSS_TRIM && !note_unsettled(stream, state, to->mark.pos))
		return false;
	if (to->mark.pos < state->hot.head.pos &&
		(!settle_plan_split(stream, state, &cold->voids, to->mark.seq,
							&voids) ||
		 !settle_plan_split(stream, state, &cold->holes, to->mark.seq, &holes)))
		return false;
	if (in_earnest)
	{
		shared->unstored.evicted = pg_atomic_read_u64(&shared->last_commit_xid);

		if (would_be_repeated(stream, reason))
			shared_begin_routine(shared);
		else
			shared_begin_change(shared);
	}
	range_split(&cold->voids, &voids, to->mark.seq);
	range_split(&cold->holes, &holes, to->mark.seq);
	state_evict(state, &to->mark, reason, to->last_time, to->next_time, now);
	if (in_earnest)
	{
		shared_end_change(shared);
		ring_release(&shared->ring, to->mark.pos, StateIsEmpty(state));
	}
	return true;
}

/* For a trim this reads no page, so it also rids a stream of damaged ones. */
bool
evict_all(Stream *stream, StreamState *state, LossReason reason,
		  TimestampTz now)
{
	return StateIsEmpty(state) ||
		   evict_to(stream, state,
					&(Found){state->hot.head, state->hot.head_time, 0}, reason,
					now);
}

static bool
evict_before(Stream *stream, StreamState *state, SeekKey key, int64 target,
			 LossReason reason, TimestampTz now)
{
	Found found;

	return store_seek(stream, state, key, target, &found) &&
		   evict_to(stream, state, &found, reason, now);
}

static TimestampTz
oldest_servable(const StreamSettings *settings, TimestampTz now)
{
	return now - (int64) (settings->retention_seconds * USECS_PER_SEC);
}

static bool
is_too_old(const StreamSettings *settings, const StreamState *state,
		   TimestampTz now)
{
	return !StateIsEmpty(state) &&
		   state->hot.tail_time < oldest_servable(settings, now);
}

/* Is the stream past one of its bounds? */
bool
evict_is_due(const StreamSettings *settings, const StreamState *state,
			 TimestampTz now)
{
	return is_too_old(settings, state, now) ||
		   !space_fits((Space){0, 0},
					   evict_room(settings, state, &NOTHING_ACKNOWLEDGED));
}

/* Reads no page if all goes, so that TRUNCATE rids a stream of damaged ones. */
bool
evict_trimmed(Stream *stream, StreamState *state, int64 through_seq,
			  TimestampTz now)
{
	if (through_seq >= state->hot.head.seq - 1)
		evict_all(stream, state, LOSS_TRIM, now);
	return through_seq < state->hot.tail.seq || StateIsEmpty(state) ||
		   evict_before(stream, state, SEEK_SEQ, through_seq + 1, LOSS_TRIM,
						now);
}

/* Evict what is too old, but no batch from limit_pos on. */
static bool
evict_too_old(Stream *stream, StreamState *state, uint64 limit_pos,
			  TimestampTz now)
{
	TimestampTz oldest = oldest_servable(&stream->settings, now);
	const StateHot *hot = &state->hot;
	Found found;

	if (!is_too_old(&stream->settings, state, now) ||
		limit_pos <= hot->tail.pos)
		return true;
	if (hot->head_time < oldest && limit_pos >= hot->head.pos)
		return evict_all(stream, state, LOSS_AGE, now);
	if (!store_seek(stream, state, SEEK_TIME, oldest, &found) ||
		(found.mark.pos > limit_pos &&
		 !store_seek(stream, state, SEEK_POS, (int64) limit_pos, &found)))
		return false;
	return evict_to(stream, state, &found, LOSS_AGE, now);
}

/* Evict the oldest batches until needed would fit, but none from limit on. */
static bool
evict_too_many(Stream *stream, StreamState *state, Space needed,
			   const Mark *limit, TimestampTz now)
{
	Space capacity = evict_capacity(&stream->settings);
	const StateHot *hot = &state->hot;
	int64 pos = Min((int64) hot->head.pos + needed.bytes - capacity.bytes,
					(int64) limit->pos);

	if (pos > (int64) hot->tail.pos &&
		!evict_before(stream, state, SEEK_POS, pos, LOSS_SIZE, now))
		return false;

	/* Void events among those that go make no room, so more must then go. */
	while (hot->tail.ordinal < limit->ordinal)
	{
		int64 excess = needed.events - events_left(&stream->settings, state,
												   &hot->tail, &(Range){0});

		if (excess <= 0)
			break;
		if (!evict_before(stream, state, SEEK_ORDINAL,
						  Min(hot->tail.ordinal + excess, limit->ordinal),
						  LOSS_COUNT, now))
			return false;
	}
	return true;
}

/* Make room, whatever the policy.  The caller has asked the policy first. */
bool
evict_for_space(Stream *stream, StreamState *state, Space needed,
				TimestampTz now)
{
	return evict_too_many(stream, state, needed, &state->hot.head, now);
}

/*
 * Apply the trim and every bound.  Under reject nothing but the trim passes
 * the horizon.  So if events arrive between the call of alter_stream and its
 * commit, a shrunk stream keeps them, and takes no more until they are done.
 */
bool
evict_to_bounds(Stream *stream, StreamState *state, const AckHorizon *horizon,
				TimestampTz now)
{
	bool rejects = stream->settings.on_full == ON_FULL_REJECT;

	/*
	 * A follower's own consumers say nothing of those that it will take over.
	 */
	const Mark *acked =
		stream->settings.following ? &(Mark){0} : &horizon->mark;
	const Mark *limit = rejects ? acked : &state->hot.head;

	/*
	 * With no consumer, age applies all the same.  But a restore may bring the
	 * events before it brings their consumers, and a follower always does.
	 */
	bool awaited = horizon->holds || stream->settings.following ||
				   (state->cold.restoring && state->cold.restored_seq < 0);

	return evict_trimmed(stream, state, stream->settings.trimmed_through,
						 now) &&
		   evict_too_old(stream, state,
						 awaited ? limit->pos : state->hot.head.pos, now) &&
		   evict_too_many(stream, state, (Space){0, 0}, limit, now);
}
