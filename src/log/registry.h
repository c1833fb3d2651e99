/*
 * registry.h
 *	  The table of streams in shared memory.
 */
#ifndef SR_LOG_REGISTRY_H
#define SR_LOG_REGISTRY_H

#include "nodes/pg_list.h"
#include "storage/journal.h"
#include "storage/lwlock.h"
#include "storage/ring.h"
#include "log/stats.h"
#include "log/wake.h"

typedef struct StreamKey
{
	Oid database;
	Oid relid;
} StreamKey;

/* How far every consumer has acknowledged.  May be too low, never too high. */
typedef struct AckHorizon
{
	bool holds; /* the stream has consumers */
	Mark mark;	/* the first batch that one of them still needs */
} AckHorizon;

typedef struct AckHorizonCache
{
	AckHorizon horizon;
	uint64 lowerings;

	/* The floor is exact until that time, while changes stays as it was. */
	TimestampTz exact_until;
	uint64 exact_changes;

	/* These need no lock. */
	pg_atomic_uint64 changes;	/* counts whatever may have moved the floor */
	pg_atomic_uint64 watch_seq; /* an ack from beyond this cannot move it */
} AckHorizonCache;

/* The dedupe window's index, in chunks of the pool. */
typedef struct IdTable
{
	ChunkOwner owner;
	int64 capacity; /* 0 until built */
	uint64 builds;	/* how often it has been built */
	uint32 bucket_mask;
	int32 entry_chunks;
	int32 *frames;
} IdTable;

/*
 * One stream.  Whoever holds a lock on the stream's relation may use it.
 * Lock order: append_lock, buffers, state_lock, the pool.
 */
typedef struct StreamShared
{
	/* Under the registry's lock. */
	StreamKey key; /* relid is invalid while the slot is free */
	Oid owner;
	int64 reserved_chunks;
	int32 next_free;

	/* Serialises writers, for as long as they write; never across a commit. */
	LWLock append_lock;
	pg_atomic_uint64 file; /* what the window was loaded from; 0: nothing yet */
	Journal journal;
	Ring ring;
	IdTable ids;

	/*
	 * Held for moments.  Changing the window takes both locks and reading it
	 * either, except that its counters and ids need only append_lock.
	 */
	LWLock state_lock;
	pg_atomic_uint64 committed_seq; /* the highest that a commit has covered */
	pg_atomic_uint64 commit_lsn;	/* of the latest asynchronous commit */
	AckHorizonCache horizon;
	pg_atomic_uint32 most_consumers; /* an upper bound on their number */
	StreamState state;
	Stats stats;

	/* The backends to wake at the next change; see wake.c. */
	pg_atomic_uint64 waiters[FLEXIBLE_ARRAY_MEMBER];
} StreamShared;

extern int registry_max_streams;
extern int registry_role_share_percent;

extern void registry_request_shmem(void);
extern void registry_init_shmem(void);
extern bool registry_available(void);
extern void registry_require(void);

extern StreamShared *registry_find(Oid relid);
extern StreamShared *registry_enter(Oid relid, Oid owner);
extern StreamShared *registry_private(void);
extern void registry_remove(StreamKey key);
extern void registry_remove_database(Oid database);
extern List *registry_list(Oid database);
extern int registry_count(void);

extern bool registry_reserve(StreamShared *shared, int64 chunks);
extern void registry_role_usage(Oid role, int64 *chunks, int *streams);
extern void registry_drop_ids(StreamShared *shared, int64 keep_chunks);

extern void registry_lock_append(StreamShared *shared);
extern void atomic_raise(pg_atomic_uint64 *value, uint64 at_least);

#endif
