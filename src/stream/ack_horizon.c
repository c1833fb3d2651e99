/*
 * ack_horizon.c
 *	  How far every consumer of a stream has acknowledged.
 *
 * Publishers work from a cached horizon, and read the consumers' rows only when
 * it leaves them no room and a consumer at the horizon has moved since.  So the
 * number of consumers does not slow them.
 *
 * The horizon must never be too high.  An ack counts only once committed, but a
 * new consumer or a seek backward counts at once: its transaction writes the
 * row, where a dirty snapshot sees it, and then lowers the cached horizon.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "stream/ack_horizon.h"
#include "stream/evict.h"
#include "stream/prepared.h"
#include "stream/registry.h"
#include "stream/shared.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/* prepared.c may have had no room for a transaction that moves a consumer. */
#define EXACT_USECS USECS_PER_SEC

/* A stream whose consumers this transaction has changed. */
typedef struct Moved
{
	Oid relid;
	StreamShared *shared; /* NULL, or perhaps freed; use only its atomics */
	int64 old_seq;		  /* the lowest position that a rollback restores */

	bool beyond_ack;
} Moved;

LowestAck (*ack_horizon_find_lowest)(StateCopy *copy, bool moved_here);

static List *moved_streams; /* in TopTransactionContext */

static Moved *
find_moved(Oid relid)
{
	ListCell *cell;

	foreach(cell, moved_streams)
		if (((Moved *) lfirst(cell))->relid == relid)
			return lfirst(cell);
	return NULL;
}

/* Returns whether reading the consumers' rows would give the same. */
bool
ack_horizon_cached(Stream *stream, AckHorizon *horizon, TimestampTz now)
{
	AckHorizonCache *cache = &stream->shared->horizon;
	bool exact;

	LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
	*horizon = cache->horizon;
	exact = now < cache->exact_until &&
			now >= cache->exact_until - EXACT_USECS &&
			cache->exact_changes == pg_atomic_read_u64(&cache->changes);
	LWLockRelease(&stream->shared->state_lock);
	return exact;
}

/* Measure what is unacknowledged.  Returns whether there is a consumer. */
static bool
find_lowest(Stream *stream, Lag *lag, const char **name, int64 *watch_seq)
{
	const Moved *moved = find_moved(stream->relid);
	StateCopy copy;
	LowestAck found;
	int64 lowest;

	copy_take(&copy, stream, NULL);
	found = ack_horizon_find_lowest(&copy, moved != NULL);
	*name = found.name;
	lowest = Min(found.position, moved ? moved->old_seq : PG_INT64_MAX);

	/*
	 * With no consumer nothing is acknowledged, and a rollback may leave none.
	 */
	copy_measure(&copy, found.any_committed ? lowest : 0, lag);
	*watch_seq = lag->events > 0 && found.uncommitted > lowest
					 ? lag->first_seq - 1
					 : PG_INT64_MAX;
	return lowest != PG_INT64_MAX;
}

/* The slowest consumer's name, or NULL, and what is unacknowledged. */
const char *
ack_horizon_slowest(Stream *stream, Lag *lag)
{
	const char *name = NULL;
	int64 watch_seq;

	find_lowest(stream, lag, &name, &watch_seq);
	return name;
}

/* Only an ack from *watch_seq or before can raise the horizon. */
static AckHorizon
read_horizon(Stream *stream, int64 *watch_seq)
{
	MemoryContext context =
		AllocSetContextCreate(CurrentMemoryContext, "stream_ring ack horizon",
							  ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	const char *name = NULL;
	Lag lag;
	bool holds = find_lowest(stream, &lag, &name, watch_seq);

	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
	return (AckHorizon){holds, lag.batch, lag.voids};
}

/* Returns false if a consumer moved back meanwhile, unseen. */
static bool
refresh_cache(Stream *stream, TimestampTz now)
{
	StreamShared *shared = stream->shared;
	AckHorizonCache *cache = &shared->horizon;
	AckHorizon horizon;
	int64 watch_seq;
	uint64 changes;
	uint64 lowerings;
	bool valid;
	bool exact;

	/*
	 * Every ack counts as a change until this is done.  The addition is a
	 * full barrier, and pairs with the one in ack_horizon_end_transaction.
	 */
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	pg_atomic_write_u64(&cache->watch_seq, PG_INT64_MAX);
	changes = pg_atomic_add_fetch_u64(&cache->changes, 1);
	lowerings = cache->lowerings;
	LWLockRelease(&shared->state_lock);

	horizon = read_horizon(stream, &watch_seq);

	/* This transaction's own moves hold its horizon down, but nobody else's. */
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	valid = cache->lowerings == lowerings;
	exact = pg_atomic_read_u64(&cache->changes) == changes &&
			find_moved(stream->relid) == NULL;
	if (valid && (exact || horizon.mark.pos >= cache->horizon.mark.pos))
		cache->horizon = horizon;
	if (exact)
	{
		cache->exact_changes = changes;
		cache->exact_until = now + EXACT_USECS;
		pg_atomic_write_u64(&cache->watch_seq, watch_seq);
	}
	LWLockRelease(&shared->state_lock);
	return valid;
}

/* The horizon, read anew if it may have moved.  The caller holds no LWLock. */
AckHorizon
ack_horizon_get(Stream *stream)
{
	TimestampTz now = GetCurrentTimestamp();
	AckHorizon horizon;
	int64 watch_seq;

	Assert(!LWLockHeldByMe(&stream->shared->append_lock));
	if (stream->standby)
		return read_horizon(stream, &watch_seq);
	if (ack_horizon_cached(stream, &horizon, now))
		return horizon;
	while (!refresh_cache(stream, now))
		CHECK_FOR_INTERRUPTS();
	ack_horizon_cached(stream, &horizon, now);
	return horizon;
}

/* Remember a change until the transaction ends. */
static void
note_moved(Moved change)
{
	Moved *moved = find_moved(change.relid);

	if (moved == NULL)
	{
		MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);

		moved = palloc(sizeof(Moved));
		*moved = change;
		moved_streams = lappend(moved_streams, moved);
		MemoryContextSwitchTo(old);
	}
	if (change.shared != NULL)
		moved->shared = change.shared;
	moved->old_seq = Min(moved->old_seq, change.old_seq);
	moved->beyond_ack |= change.beyond_ack;
}

/*
 * Call before changing a consumer that is at old_seq.  For anything
 * beyond a plain consumer's ack, waiters and publishers look again when the
 * transaction has ended, wherever the consumer was.
 */
void
ack_horizon_moving(Stream *stream, int64 old_seq, bool beyond_ack)
{
	note_moved((Moved){stream->relid, stream->shared, old_seq, beyond_ack});
}

/*
 * The same for a consumer whose position is being deleted.  A drop opens no
 * stream, and one that has no slot has nobody to tell.
 */
void
ack_horizon_removing(Oid relid, int64 old_seq)
{
	note_moved((Moved){relid, registry_find(relid), old_seq, true});
}

/*
 * A row has been written that may put a consumer behind the cached horizon.
 * Take nothing for acknowledged until the horizon is worked out again.
 */
void
ack_horizon_lower(Stream *stream)
{
	StreamShared *shared = stream->shared;

	/* ack_horizon_moving comes before the write. */
	Assert(find_moved(stream->relid) != NULL);

	/* No publisher is still working from the old horizon after this. */
	stream_lock(stream);
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	shared->horizon.horizon = NOTHING_ACKNOWLEDGED;
	shared->horizon.lowerings++;
	shared_outdate_horizon(shared);
	LWLockRelease(&shared->state_lock);
	stream_unlock(stream);
}

/* Leave word of the moves, for whoever will end the transaction. */
void
ack_horizon_pre_prepare(void)
{
	ListCell *cell;

	foreach(cell, moved_streams)
		prepared_enter(((const Moved *) lfirst(cell))->relid, 0);
}

void
ack_horizon_end_transaction(void)
{
	ListCell *cell;

	foreach(cell, moved_streams)
	{
		const Moved *moved = lfirst(cell);

		if (moved->shared == NULL)
			continue;

		/*
		 * The outcome is visible; pairs with the addition in ack_horizon_get.
		 */
		pg_memory_barrier();
		if (moved->beyond_ack ||
			(uint64) moved->old_seq <=
				pg_atomic_read_u64(&moved->shared->horizon.watch_seq))
			shared_outdate_horizon(moved->shared);
	}
}

/* A waiter woken any earlier would find the consumer still locked. */
void
ack_horizon_after_locks(void)
{
	ListCell *cell;

	foreach(cell, moved_streams)
	{
		const Moved *moved = lfirst(cell);

		if (moved->beyond_ack && moved->shared != NULL)
			wake_all(moved->shared->waiters);
	}
	moved_streams = NIL;
}

/*
 * The copy that users get.  It has this transaction's own trim, and under
 * reject its bounds take what is acknowledged.
 */
void
copy_take_for_reading(StateCopy *copy, Stream *stream)
{
	bool again;

	copy_take(copy, stream, NULL);
	again = stream->own_trim > stream->settings.trimmed_through;
	if (stream->settings.on_full == ON_FULL_REJECT &&
		evict_is_due(&stream->settings, &copy->state, copy->now))
	{
		/* Parallel mode allows no new snapshot, and a low horizon is safe. */
		if (IsInParallelMode())
			ack_horizon_cached(stream, &copy->horizon, copy->now);
		else
			copy->horizon = ack_horizon_get(stream);
		again = true;
	}
	copy->own_trim = stream->own_trim;
	if (again)
		copy_refresh(copy);
}

/*
 * Would that much more fit, with nothing unacknowledged evicted?  This is a
 * forecast: others may take the room before the transaction commits.
 */
bool
ack_horizon_leaves_room(Stream *stream, Space needed)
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
