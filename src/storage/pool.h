/*
 * pool.h
 *	  The shared memory that all rings and dedupe windows draw on.
 */
#ifndef SR_POOL_H
#define SR_POOL_H

#include "port/atomics.h"

#define CHUNK_PAGES 4
#define CHUNK_BYTES (CHUNK_PAGES * BLCKSZ)

/* Whoever holds chunks, which it numbers as it likes.  In shared memory. */
typedef struct ChunkOwner
{
	bool cache; /* the pool may refuse a chunk or take one back */
	pg_atomic_uint32 chunks;
} ChunkOwner;

/* A chunk as it was found.  Stale once the frame is given to another. */
typedef struct ChunkRef
{
	int32 frame;
	uint64 stamp;
} ChunkRef;

extern int pool_max_memory_kb;
extern char *pool_memory;

#define pool_data(ref) (pool_memory + (Size) (ref)->frame * (Size) CHUNK_BYTES)

extern void pool_request_shmem(void);
extern void pool_init_shmem(void);

extern int64 pool_total_chunks(void);
extern void pool_usage(int64 *reserved_chunks, int64 *used_chunks);
extern bool pool_reserve(int64 chunks);

extern void pool_init_owner(ChunkOwner *owner);
extern bool pool_acquire(ChunkOwner *owner, int64 chunk, int valid_from,
						 ChunkRef *ref);
extern void pool_release(ChunkOwner *owner, int64 chunk);
extern void pool_scrub(void);
extern bool pool_pin(const ChunkRef *ref);
extern void pool_unpin(const ChunkRef *ref);
extern bool pool_find(ChunkOwner *owner, int64 chunk, int offset,
					  ChunkRef *ref);
extern bool pool_still_valid(const ChunkRef *ref);
extern void pool_set_byte(ChunkOwner *owner, int64 chunk, int offset,
						  uint8 value);

#endif
