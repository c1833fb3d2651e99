/*
 * shared.h
 *	  One stream's state in shared memory.  Only this folder includes it.
 */
#ifndef SR_STREAM_SHARED_H
#define SR_STREAM_SHARED_H

#include "storage/id_index.h"
#include "storage/lwlock.h"
#include "storage/ring.h"
#include "stream/handles.h"
#include "stream/settings.h"
#include "stream/stats.h"

/* The labels of the batches that start in the head's span; see summary.h. */
typedef struct OpenSpan
{
	bool known; /* false if the span was begun before a restart */
	int32 batches;
	bool any_label; /* bits is all zero otherwise, and need not be touched */
	uint8 bits[MAX_SUMMARY_BYTES];
} OpenSpan;

/* See ack_horizon.c. */
typedef struct AckHorizonCache
{
	AckHorizon horizon;
	uint64 lowerings;

	/* It is exact until that time, while changes stays as it was. */
	TimestampTz exact_until;
	uint64 exact_changes;

	/* These need no lock. */
	pg_atomic_uint64 changes;	/* counts whatever may have moved the horizon */
	pg_atomic_uint64 watch_seq; /* an ack from beyond this cannot move it */
} AckHorizonCache;

/*
 * Whoever holds a lock on the stream's relation may use this.  The order of
 * locks is append_lock, buffers, state_lock, the registry, the pool.
 */
typedef struct StreamShared
{
	/* Under the registry's lock. */
	StreamKey key;		   /* relid is invalid while the slot is free */
	Oid owner;			   /* the role whose share it counts against */
	int64 reserved_chunks; /* changing it takes append_lock too */
	int32 next_free;

	/* Serialises writers, for as long as they write; never across a commit. */
	LWLock append_lock;
	pg_atomic_uint64 file; /* what the state was loaded from; 0: nothing yet */
	Journal journal;
	Ring ring;
	IdIndex ids;
	Reservation promised;		 /* to an alter_stream that has yet to commit */
	bool has_settings_in_flight; /* such a one has begun to commit */
	bool has_unwritten_batch; /* room was made for one, which may have failed */
	uint64 last_batch_pos;	  /* the batch before the head, if that is not 0 */
	uint64 ring_scrubbed_for; /* tail plus head when the ring was blanked */
	int64 trim_scrubbed_seq;  /* the tail when trimmed events were erased */

	/* These need no lock, and only ever rise. */
	pg_atomic_uint64 committed_seq; /* the highest that a commit has covered */
	pg_atomic_uint64 commit_lsn;	/* of the latest asynchronous commit */
	pg_atomic_uint32 settings_version;

	/* The SQLSTATE of the sampler's last scrub, or 0 if that went well. */
	pg_atomic_uint32 scrub_error;

	/* The latest publisher to have committed; see evict.c. */
	pg_atomic_uint64 last_commit_xid;
	Unstored unstored; /* under append_lock */

	/*
	 * Held for moments.  Changing state takes both locks, so reading it takes
	 * either.  Its counters and ids change under append_lock alone, since a
	 * copy may have them a moment out of step.
	 */
	LWLock state_lock;
	StreamSettings settings; /* as last committed */
	AckHorizonCache horizon;
	StreamState state;
	Stats stats;

	OpenSpan span; /* under append_lock */

	/* The backends to wake at the next change; see wake.c. */
	pg_atomic_uint64 waiters[FLEXIBLE_ARRAY_MEMBER];
} StreamShared;

#define AssertAppendLocked(shared) \
	Assert(LWLockHeldByMeInMode(&(shared)->append_lock, LW_EXCLUSIVE))

/* As shared_begin_change, for what loading would repeat if it went unsaved. */
static inline StreamState *
shared_begin_routine(StreamShared *shared)
{
	AssertAppendLocked(shared);
	LWLockAcquire(&shared->state_lock, LW_EXCLUSIVE);
	return &shared->state;
}

/* Bracket every change to state. */
static inline StreamState *
shared_begin_change(StreamShared *shared)
{
	shared->journal.may_skip_meta = false;
	return shared_begin_routine(shared);
}

static inline void
shared_end_change(StreamShared *shared)
{
	LWLockRelease(&shared->state_lock);
}

/*
 * Have the next user of the ack horizon work it out again.  Needs no lock.
 * Until then the cached one is still used, so it must not be too high.
 */
static inline void
shared_outdate_horizon(StreamShared *shared)
{
	pg_atomic_fetch_add_u64(&shared->horizon.changes, 1);
}

/*
 * Put a whole new state in place.  Its batches may lie at other positions, so
 * the cached ack horizon, which is a position, goes back to the start.
 */
static inline void
shared_replace_state(StreamShared *shared, const StreamState *state)
{
	*shared_begin_change(shared) = *state;
	shared->horizon.horizon = NOTHING_ACKNOWLEDGED;
	shared_outdate_horizon(shared);
	shared_end_change(shared);
}

static inline void
atomic_raise(pg_atomic_uint64 *value, uint64 at_least)
{
	uint64 old = pg_atomic_read_u64(value);

	while (old < at_least &&
		   !pg_atomic_compare_exchange_u64(value, &old, at_least))
		;
}

/* A transaction whose events end at that number has committed.  No lock. */
static inline void
shared_note_commit(StreamShared *shared, uint64 xid, int64 last_seq)
{
	atomic_raise(&shared->committed_seq, last_seq);
	pg_atomic_write_u64(&shared->last_commit_xid, xid);
}

#endif
