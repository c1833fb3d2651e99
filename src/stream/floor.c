/*
 * floor.c
 *	  How far every consumer of a stream has acknowledged.
 *
 * Publishers work from a cached floor, and read the consumers' rows only when
 * it leaves them no room and a consumer at the floor has moved since.  So the
 * number of consumers does not slow them.
 *
 * The floor must never be too high.  An ack counts only once committed, but a
 * new consumer or a seek backward counts at once: its transaction writes the
 * row, where a dirty snapshot sees it, and then lowers the cached floor.
 */
#include "postgres.h"

#include "stream/floor.h"
#include "stream/progress.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

/* COMMIT PREPARED moves consumers without telling anyone. */
#define EXACT_USECS USECS_PER_SEC

/* A stream whose consumers this transaction has changed. */
typedef struct Moved
{
	Oid relid;
	StreamShared *shared; /* may be freed by now; use only its atomics */
	int64 old_seq;		  /* the lowest position that a rollback restores */
	bool wake;
} Moved;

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
floor_cached(Stream *stream, Floor *floor, TimestampTz now)
{
	FloorCache *cache = &stream->shared->floor;
	bool exact;

	LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
	*floor = cache->floor;
	exact = now < cache->exact_until &&
			cache->exact_changes == pg_atomic_read_u64(&cache->changes);
	LWLockRelease(&stream->shared->state_lock);
	return exact;
}

/* Returns the lowest position, or -1 if there is no consumer. */
static int64
find_lowest(Stream *stream, Lag *lag, const char **name)
{
	const Moved *moved = find_moved(stream->relid);
	Catalog catalog;
	View view;
	int64 lowest;
	int64 named = PG_INT64_MAX;
	List *consumers;
	ListCell *cell;

	/* In this order, so that a row which commits in between is still seen. */
	catalog_open(&catalog, stream->relid, false);
	lowest = catalog_lowest_uncommitted(&catalog);
	consumers = catalog_load_all(&catalog);
	catalog_close(&catalog);

	view_take(&view, stream, NULL);
	foreach(cell, consumers)
	{
		int64 position = progress_position(&view, lfirst(cell));

		if (position < named)
			*name = ((Consumer *) lfirst(cell))->head.name;
		named = Min(named, position);
	}
	if (consumers != NIL)
		lowest = lowest < 0 ? named : Min(lowest, named);
	if (moved != NULL)
		lowest = lowest < 0 ? moved->old_seq : Min(lowest, moved->old_seq);
	view_measure(&view, Max(0, lowest), lag);
	return lowest;
}

/* The slowest consumer's name, or NULL, and what is unacknowledged. */
const char *
floor_slowest(Stream *stream, Lag *lag)
{
	const char *name = NULL;

	find_lowest(stream, lag, &name);
	return name;
}

static Floor
read_floor(Stream *stream, int64 *lowest)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring floor", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	const char *name;
	Lag lag;

	*lowest = find_lowest(stream, &lag, &name);
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
	return (Floor){*lowest >= 0, lag.batch};
}

/* The floor, made exact if it is not.  The caller holds no LWLock. */
Floor
floor_get(Stream *stream)
{
	StreamShared *shared = stream->shared;
	FloorCache *cache = &shared->floor;
	TimestampTz now = GetCurrentTimestamp();
	Floor floor;
	int64 lowest;
	uint64 changes;
	uint64 lowerings;

	if (stream->standby)
		return read_floor(stream, &lowest);
	if (floor_cached(stream, &floor, now))
		return floor;

	/*
	 * Every ack counts as a change until this is done.  The addition is a
	 * full barrier, and pairs with the one in floor_end_transaction.
	 */
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	pg_atomic_write_u64(&cache->watch_seq, PG_INT64_MAX);
	changes = pg_atomic_add_fetch_u64(&cache->changes, 1);
	lowerings = cache->lowerings;
	LWLockRelease(&shared->state_lock);

	floor = read_floor(stream, &lowest);

	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	if (cache->lowerings == lowerings)
	{
		bool latest = pg_atomic_read_u64(&cache->changes) == changes;

		if (latest || floor.mark.pos >= cache->floor.mark.pos)
			cache->floor = floor;
		if (latest)
		{
			cache->exact_changes = changes;
			cache->exact_until = now + EXACT_USECS;
			pg_atomic_write_u64(&cache->watch_seq, Max(0, lowest));
		}
	}
	floor = cache->floor;
	LWLockRelease(&shared->state_lock);
	return floor;
}

/*
 * Call before changing a consumer that is at old_seq.  With wake, waiters
 * look again when the transaction has ended.
 */
void
floor_moving(Stream *stream, int64 old_seq, bool wake)
{
	Moved *moved = find_moved(stream->relid);

	if (moved == NULL)
	{
		MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);

		moved = palloc(sizeof(Moved));
		*moved = (Moved){stream->relid, stream->shared, old_seq, false};
		moved_streams = lappend(moved_streams, moved);
		MemoryContextSwitchTo(old);
	}
	moved->old_seq = Min(moved->old_seq, old_seq);
	moved->wake |= wake;
}

/* Call after writing a row that may put a consumer below the floor. */
void
floor_lower(Stream *stream)
{
	StreamShared *shared = stream->shared;

	/* No publisher is still working from the old floor after this. */
	LWLockAcquire(&shared->append_lock, LW_EXCLUSIVE);
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	shared->floor.floor = (Floor){.holds = true};
	shared->floor.lowerings++;
	pg_atomic_fetch_add_u64(&shared->floor.changes, 1);
	LWLockRelease(&shared->state_lock);
	LWLockRelease(&shared->append_lock);
}

void
floor_end_transaction(void)
{
	ListCell *cell;

	foreach(cell, moved_streams)
	{
		const Moved *moved = lfirst(cell);

		/* The outcome is visible; pairs with the addition in floor_get. */
		pg_memory_barrier();
		if ((uint64) moved->old_seq <=
			pg_atomic_read_u64(&moved->shared->floor.watch_seq))
			pg_atomic_fetch_add_u64(&moved->shared->floor.changes, 1);
	}
}

/* A waiter woken any earlier would find the partition still locked. */
void
floor_after_locks(void)
{
	ListCell *cell;

	foreach(cell, moved_streams)
		if (((Moved *) lfirst(cell))->wake)
			registry_wake(((Moved *) lfirst(cell))->shared);
	moved_streams = NIL;
}
