/*
 * pool.c
 *	  The shared memory that all rings and dedupe windows draw on.
 *
 * The pool is an array of frames, each holding one chunk, and a table from
 * (owner, chunk number) to frame.  A frame is not touched before its first
 * use, so an idle pool costs no resident memory.
 *
 * Owners that are no cache reserve their chunks beforehand.  A reservation is
 * only a number: caches use whatever frames are idle, and lose their oldest
 * when anyone needs one.
 */
#include "postgres.h"

#include "lib/ilist.h"
#include "storage/lwlock.h"
#include "storage/pool.h"
#include "storage/shmem.h"
#include "util/compat.h"
#include "utils/hsearch.h"

#define POOL_TRANCHE "StreamRingPool"

/* A stamp grows by STAMP_STEP whenever its frame is taken from an owner. */
#define STAMP_PINNED 1
#define STAMP_STEP 2

#define NO_FRAME (-1)

typedef struct ChunkKey
{
	ChunkOwner *owner;
	int64 chunk;
} ChunkKey;

typedef struct ChunkEntry
{
	ChunkKey key;
	int32 frame;
} ChunkEntry;

/* Under the pool's lock, except that a writer pins and unpins without it. */
typedef struct Frame
{
	pg_atomic_uint64 stamp;
	ChunkKey key;
	bool scrubbed;	 /* it is free, and all zeroes */
	int valid_from;	 /* the chunk's earlier bytes were never written */
	dlist_node link; /* in the free list or the cached list, or in neither */
} Frame;

typedef struct Pool
{
	int64 untouched; /* frames from here on have never been used */
	int64 reserved;
	int64 used;
	dlist_head free;
	dlist_head cached; /* oldest first */
	Frame frames[FLEXIBLE_ARRAY_MEMBER];
} Pool;

typedef struct FoundChunk
{
	ChunkKey key;
	ChunkRef ref;
	int valid_from;
} FoundChunk;

int pool_max_memory_kb;
char *pool_memory;

static Pool *pool;
static HTAB *chunk_table;
static LWLock *pool_lock;
static FoundChunk found_chunks[64];

int64
pool_total_chunks(void)
{
	return (int64) pool_max_memory_kb * 1024 / (int64) CHUNK_BYTES;
}

static Size
pool_header_bytes(void)
{
	return add_size(offsetof(Pool, frames),
					mul_size(pool_total_chunks(), sizeof(Frame)));
}

static Size
pool_memory_bytes(void)
{
	return mul_size(pool_total_chunks(), (Size) CHUNK_BYTES);
}

void
pool_request_shmem(void)
{
	RequestAddinShmemSpace(add_size(pool_header_bytes(), pool_memory_bytes()));
	RequestAddinShmemSpace(
		hash_estimate_size(pool_total_chunks(), sizeof(ChunkEntry)));
	RequestNamedLWLockTranche(POOL_TRANCHE, 1);
}

static uint32
chunk_hash(const void *key, Size size)
{
	const ChunkKey *chunk = key;
	uint64 sum = (uint64) (uintptr_t) chunk->owner + (uint64) chunk->chunk;

	return (uint32) (sum * UINT64CONST(0x9E3779B97F4A7C15) >> 32);
}

void
pool_init_shmem(void)
{
	HASHCTL info = {.keysize = sizeof(ChunkKey),
					.entrysize = sizeof(ChunkEntry),
					.hash = chunk_hash};
	bool found;

	pool_lock = &GetNamedLWLockTranche(POOL_TRANCHE)->lock;
	chunk_table =
		compat_shared_hash("stream_ring chunk table", pool_total_chunks(),
						   &info, HASH_ELEM | HASH_FUNCTION | HASH_FIXED_SIZE);
	pool_memory =
		ShmemInitStruct("stream_ring pool", pool_memory_bytes(), &found);
	pool = ShmemInitStruct("stream_ring frames", pool_header_bytes(), &found);
	if (!found)
	{
		pool->untouched = pool->reserved = pool->used = 0;
		dlist_init(&pool->free);
		dlist_init(&pool->cached);
	}
}

void
pool_usage(int64 *reserved_chunks, int64 *used_chunks)
{
	LWLockAcquire(pool_lock, LW_SHARED);
	*reserved_chunks = pool->reserved;
	*used_chunks = pool->used;
	LWLockRelease(pool_lock);
}

/* Reserve chunks, if the pool has them.  A negative number gives some back. */
bool
pool_reserve(int64 chunks)
{
	bool granted;

	LWLockAcquire(pool_lock, LW_EXCLUSIVE);
	granted = pool->reserved + chunks <= pool_total_chunks();
	if (granted)
		pool->reserved += chunks;
	LWLockRelease(pool_lock);
	return granted;
}

void
pool_init_owner(ChunkOwner *owner)
{
	owner->cache = false;
	pg_atomic_init_u32(&owner->chunks, 0);
}

static int32
frame_lookup(ChunkOwner *owner, int64 chunk)
{
	ChunkKey key = {owner, chunk};
	ChunkEntry *entry = hash_search(chunk_table, &key, HASH_FIND, NULL);

	Assert(LWLockHeldByMe(pool_lock));
	return entry ? entry->frame : NO_FRAME;
}

/*
 * Take a frame from its owner, unless it is being written.  The exchange is
 * a full barrier: it pairs with the one in pool_still_valid, so a reader that
 * copied the next owner's bytes also sees the new stamp.
 */
static bool
frame_free(Frame *frame)
{
	uint64 stamp = pg_atomic_read_u64(&frame->stamp) & ~(uint64) STAMP_PINNED;

	Assert(LWLockHeldByMeInMode(pool_lock, LW_EXCLUSIVE));
	if (!pg_atomic_compare_exchange_u64(&frame->stamp, &stamp,
										stamp + STAMP_STEP))
		return false;
	hash_search(chunk_table, &frame->key, HASH_REMOVE, NULL);
	if (frame->key.owner->cache)
		dlist_delete(&frame->link);
	pg_atomic_fetch_sub_u32(&frame->key.owner->chunks, 1);
	dlist_push_head(&pool->free, &frame->link);
	pool->used--;
	return true;
}

static void
chunk_free(ChunkOwner *owner, int64 chunk)
{
	int32 frame = frame_lookup(owner, chunk);

	if (frame != NO_FRAME)
		frame_free(&pool->frames[frame]);
}

static Frame *
frame_take(void)
{
	dlist_iter iter;

	Assert(LWLockHeldByMeInMode(pool_lock, LW_EXCLUSIVE));
	if (dlist_is_empty(&pool->free) && pool->untouched < pool_total_chunks())
	{
		Frame *frame = &pool->frames[pool->untouched++];

		pg_atomic_init_u64(&frame->stamp, 0);
		return frame;
	}
	if (dlist_is_empty(&pool->free))
	{
		dlist_foreach(iter, &pool->cached)
		{
			if (frame_free(dlist_container(Frame, link, iter.cur)))
				break;
		}
	}
	return dlist_is_empty(&pool->free)
			   ? NULL
			   : dlist_container(Frame, link, dlist_pop_head_node(&pool->free));
}

/*
 * Give the owner a chunk, pinned, in place of any that it has under that
 * number.  Fails for a cache when every frame is spoken for, and for another
 * owner only if some reservation was overrun.
 */
bool
pool_acquire(ChunkOwner *owner, int64 chunk, int valid_from, ChunkRef *ref)
{
	Frame *frame;
	ChunkEntry *entry;

	LWLockAcquire(pool_lock, LW_EXCLUSIVE);
	chunk_free(owner, chunk);
	while ((frame = frame_take()) == NULL)
	{
		bool hopeless = owner->cache || dlist_is_empty(&pool->cached);

		LWLockRelease(pool_lock);
		if (hopeless)
			return false;
		/* Every cached frame is pinned, each for one copy. */
		pg_usleep(100);
		LWLockAcquire(pool_lock, LW_EXCLUSIVE);
	}

	frame->scrubbed = false;
	frame->key = (ChunkKey){owner, chunk};
	frame->valid_from = valid_from;
	entry = hash_search(chunk_table, &frame->key, HASH_ENTER, NULL);
	entry->frame = ref->frame = (int32) (frame - pool->frames);
	ref->stamp = pg_atomic_fetch_or_u64(&frame->stamp, STAMP_PINNED);
	if (owner->cache)
		dlist_push_tail(&pool->cached, &frame->link);
	pg_atomic_fetch_add_u32(&owner->chunks, 1);
	pool->used++;
	LWLockRelease(pool_lock);
	return true;
}

/* Give a chunk back, if the owner has it. */
void
pool_release(ChunkOwner *owner, int64 chunk)
{
	if (pg_atomic_read_u32(&owner->chunks) == 0)
		return;
	LWLockAcquire(pool_lock, LW_EXCLUSIVE);
	chunk_free(owner, chunk);
	LWLockRelease(pool_lock);
}

/* Keep a chunk while writing to it.  No error may come before pool_unpin. */
bool
pool_pin(const ChunkRef *ref)
{
	uint64 stamp = ref->stamp;

	return pg_atomic_compare_exchange_u64(&pool->frames[ref->frame].stamp,
										  &stamp, stamp | STAMP_PINNED);
}

void
pool_unpin(const ChunkRef *ref)
{
	pg_atomic_fetch_and_u64(&pool->frames[ref->frame].stamp,
							~(uint64) STAMP_PINNED);
}

/* The chunk as this backend last found it, looked up anew if that is stale. */
static const FoundChunk *
find_chunk(ChunkOwner *owner, int64 chunk)
{
	ChunkKey key = {owner, chunk};
	FoundChunk *found =
		&found_chunks[chunk_hash(&key, sizeof(key)) % lengthof(found_chunks)];
	int32 frame;

	if (found->key.owner == owner && found->key.chunk == chunk &&
		pool_still_valid(&found->ref))
		return found;
	if (pg_atomic_read_u32(&owner->chunks) == 0)
		return NULL;

	LWLockAcquire(pool_lock, LW_SHARED);
	frame = frame_lookup(owner, chunk);
	if (frame != NO_FRAME)
		*found = (FoundChunk){
			key,
			{frame, pg_atomic_read_u64(&pool->frames[frame].stamp) &
						~(uint64) STAMP_PINNED},
			pool->frames[frame].valid_from};
	LWLockRelease(pool_lock);
	return frame != NO_FRAME ? found : NULL;
}

/* Find a chunk whose bytes are valid from offset on. */
bool
pool_find(ChunkOwner *owner, int64 chunk, int offset, ChunkRef *ref)
{
	const FoundChunk *found = find_chunk(owner, chunk);

	if (found == NULL || offset < found->valid_from)
		return false;
	*ref = found->ref;
	return true;
}

/* Was what the caller just copied the chunk's? */
bool
pool_still_valid(const ChunkRef *ref)
{
	/* Pairs with the exchange in frame_free. */
	pg_read_barrier();
	return (pg_atomic_read_u64(&pool->frames[ref->frame].stamp) &
			~(uint64) STAMP_PINNED) == ref->stamp;
}

void
pool_set_byte(ChunkOwner *owner, int64 chunk, int offset, uint8 value)
{
	ChunkRef ref;

	if (!pool_find(owner, chunk, offset, &ref))
		return;
	LWLockAcquire(pool_lock, LW_SHARED);
	if (pool_still_valid(&ref))
		((volatile uint8 *) pool_data(&ref))[offset] = value;
	LWLockRelease(pool_lock);
}

/*
 * Blank the frames that have been given back.  Doing so as they are given back
 * would slow a busy ring, which takes each again at once.  They are at the head
 * of the free list, and go to its tail.
 */
void
pool_scrub(void)
{
	for (int64 i = 0; i < pool_total_chunks(); i++)
	{
		Frame *frame;

		LWLockAcquire(pool_lock, LW_EXCLUSIVE);
		frame = dlist_is_empty(&pool->free)
					? NULL
					: dlist_head_element(Frame, link, &pool->free);
		if (frame == NULL || frame->scrubbed)
		{
			LWLockRelease(pool_lock);
			return;
		}
		memset(pool_data(&(ChunkRef){(int32) (frame - pool->frames)}), 0,
			   (Size) CHUNK_BYTES);
		frame->scrubbed = true;
		dlist_move_tail(&pool->free, &frame->link);
		LWLockRelease(pool_lock);
	}
}
