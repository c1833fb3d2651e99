/*
 * measure.c
 *	  Reading and feeding a stream's measurements.
 *
 * stats.c has the arithmetic.  These functions take the state lock around it,
 * and hand out copies.
 */
#include "postgres.h"

#include "stream/measure.h"
#include "stream/shared.h"
#include "utils/timestamp.h"

Traffic
measure_traffic(const Stream *stream)
{
	Traffic traffic;

	LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
	traffic = stream->shared->stats.traffic;
	LWLockRelease(&stream->shared->state_lock);
	return traffic;
}

Backlog
measure_backlog(const Stream *stream)
{
	Backlog backlog;

	LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
	backlog = stream->shared->stats.backlog;
	LWLockRelease(&stream->shared->state_lock);
	return backlog;
}

Readers
measure_readers(const Stream *stream)
{
	Readers readers;

	LWLockAcquire(&stream->shared->state_lock, LW_SHARED);
	readers = stream->shared->stats.readers;
	LWLockRelease(&stream->shared->state_lock);
	return readers;
}

PoolUse
measure_pool_use(const Stream *stream)
{
	StreamShared *shared = stream->shared;
	int64 chunk = (int64) CHUNK_BYTES;

	return (PoolUse){shared->reserved_chunks * chunk,
					 pg_atomic_read_u32(&shared->ring.owner.chunks) * chunk,
					 pg_atomic_read_u32(&shared->ids.owner.chunks) * chunk};
}

/* consumer is a hash of its name, and never 0. */
void
measure_note_ack(Stream *stream, uint32 consumer, int64 events, int64 lag_after)
{
	LWLockAcquire(&stream->shared->state_lock, LW_EXCLUSIVE);
	stats_acked(&stream->shared->stats.backlog, consumer, events, lag_after);
	LWLockRelease(&stream->shared->state_lock);
}

/* A reader with no consumer was handed an event of that age. */
void
measure_note_read(Stream *stream, int64 age_usecs)
{
	/* A lock here would make readers wait for each other. */
	stream->shared->stats.readers.age = Max(0, age_usecs) + 1;
}

/* A reader with no consumer has met a gap. */
void
measure_note_gap(Stream *stream, const Range *gap, TimestampTz now)
{
	Readers *readers = &stream->shared->stats.readers;

	LWLockAcquire(&stream->shared->state_lock, LW_EXCLUSIVE);
	readers->age = Max(1, readers->age);
	if (range_count(&readers->gaps, gap->first, gap->last) < gap->count)
		readers->last_gap_at = now;
	range_add(&readers->gaps, gap->first, gap->last, 0);
	LWLockRelease(&stream->shared->state_lock);
}

/* End a period of depth_history. */
void
measure_close_period(Stream *stream, uint32 slowest, int64 backlog,
					 int64 pressure)
{
	LWLockAcquire(&stream->shared->state_lock, LW_EXCLUSIVE);
	stats_close_period(&stream->shared->stats, slowest, backlog, pressure,
					   GetCurrentTimestamp());
	LWLockRelease(&stream->shared->state_lock);
}

void
measure_forget_readers(Stream *stream)
{
	LWLockAcquire(&stream->shared->state_lock, LW_EXCLUSIVE);
	stream->shared->stats.readers = (Readers){0};
	LWLockRelease(&stream->shared->state_lock);
}
