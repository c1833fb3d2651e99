/*
 * arena.c
 *	  Shared memory for boards.
 *
 * The pool is a fixed number of pages, at the same address in every process.
 * An arena takes pages one at a time, and gives them all back at once.  What it
 * holds can be worked out again, so anyone who can get its lock may drop it.
 *
 * An allocation never fails for lack of pages.  It takes the backend's memory
 * instead, and the arena is then good for that one call.
 */
#include "postgres.h"

#include "board/arena.h"
#include "common/hashfn.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "utils/memutils.h"

#define TRANCHE_NAME "stream_ring_boards"
#define BUCKETS 1024

/* An arena that has not been used for this long is dropped for any other. */
#define IDLE_USECS (10 * USECS_PER_SEC)

/* An arena may always grow to this, even when the pool is nearly used up. */
#define GRANTED_BYTES (256 * 1024)

#define MAX_VICTIMS 8

/* All of it is read and written under the lock. */
typedef struct ArenaPool
{
	LWLock *lock;
	int pages;
	int free_pages;
	int first_free;	   /* a list through next_page; -1 ends it */
	int first_unused;  /* the pages from here on have never been touched */
	dlist_head by_use; /* the longest unused first */
	dlist_head buckets[BUCKETS];
	int next_page[FLEXIBLE_ARRAY_MEMBER];
} ArenaPool;

int arena_pool_kb;

static ArenaPool *pool;
static char *pool_pages;

/* What this backend has lent to an arena.  It uses one arena at a time. */
static MemoryContext private_memory;

static int
pool_page_count(void)
{
	return arena_pool_kb / (ARENA_PAGE_BYTES / 1024);
}

static Size
pool_header_bytes(void)
{
	return CACHELINEALIGN(offsetof(ArenaPool, next_page) +
						  pool_page_count() * sizeof(int));
}

static Size
pool_bytes(void)
{
	return pool_header_bytes() + (Size) pool_page_count() * ARENA_PAGE_BYTES;
}

/* For shmem_request_hook. */
void
arena_request_shmem(void)
{
	RequestAddinShmemSpace(pool_bytes());
	RequestNamedLWLockTranche(TRANCHE_NAME, 1);
}

/* For shmem_startup_hook. */
void
arena_init_shmem(void)
{
	bool found;

	pool = ShmemInitStruct("stream_ring boards", pool_bytes(), &found);
	pool_pages = (char *) pool + pool_header_bytes();
	if (found)
		return;
	pool->lock = &GetNamedLWLockTranche(TRANCHE_NAME)->lock;
	pool->pages = pool->free_pages = pool_page_count();
	pool->first_free = -1;
	pool->first_unused = 0;
	dlist_init(&pool->by_use);
	for (int i = 0; i < BUCKETS; i++)
		dlist_init(&pool->buckets[i]);
}

static dlist_head *
bucket_of(ArenaKey key)
{
	return &pool->buckets[hash_bytes((unsigned char *) &key, sizeof(key)) %
						  BUCKETS];
}

/* The arena of a key, or NULL. */
static Arena *
look_up(ArenaKey key)
{
	dlist_iter iter;

	Assert(LWLockHeldByMe(pool->lock));
	dlist_foreach(iter, bucket_of(key))
	{
		Arena *arena = dlist_container(Arena, by_key, iter.cur);

		if (memcmp(&arena->key, &key, sizeof(key)) == 0)
			return arena;
	}
	return NULL;
}

/* Take an arena out of the lists, and free its pages. */
static void
remove_arena(Arena *arena)
{
	int last = arena->first_page;

	Assert(LWLockHeldByMe(pool->lock));
	dlist_delete(&arena->by_key);
	dlist_delete(&arena->by_use);
	while (pool->next_page[last] >= 0)
		last = pool->next_page[last];
	pool->next_page[last] = pool->first_free;
	pool->first_free = arena->first_page;
	pool->free_pages += arena->pages;
}

/*
 * The arena that has been idle for longest.  If none is idle it is the largest,
 * which is the likeliest to have caused the shortage, if that has more pages
 * than the given number.
 */
static Arena *
choose_victim(const Arena *needy, int more_than)
{
	Arena *largest = NULL;
	dlist_iter iter;

	dlist_foreach(iter, &pool->by_use)
	{
		Arena *arena = dlist_container(Arena, by_use, iter.cur);

		if (arena == needy)
			continue;
		if (arena->used_at < needy->used_at - IDLE_USECS ||
			arena->used_at > needy->used_at + IDLE_USECS)
			return arena;
		if (arena->pages > more_than)
		{
			largest = arena;
			more_than = arena->pages;
		}
	}
	return largest;
}

/* Try to drop another arena.  Returns false if there is none to try. */
static bool
drop_another(const Arena *needy, int more_than)
{
	Arena *victim;
	Arena chosen;

	LWLockAcquire(pool->lock, LW_SHARED);
	if ((victim = choose_victim(needy, more_than)) != NULL)
		chosen = (Arena){victim->key, victim->lock};
	LWLockRelease(pool->lock);
	if (victim == NULL)
		return false;
	if (LockAcquire(&chosen.lock, ExclusiveLock, false, true) ==
		LOCKACQUIRE_NOT_AVAIL)
		return true;

	LWLockAcquire(pool->lock, LW_EXCLUSIVE);
	victim = look_up(chosen.key);
	if (victim && memcmp(&victim->lock, &chosen.lock, sizeof(LOCKTAG)) == 0)
		remove_arena(victim);
	LWLockRelease(pool->lock);
	LockRelease(&chosen.lock, ExclusiveLock, false);
	return true;
}

/* Add a page of the pool to an arena's list.  NULL if none is free. */
static void *
take_page(Arena *arena)
{
	int page = pool->first_free;

	Assert(LWLockHeldByMe(pool->lock));
	if (pool->free_pages == 0)
		return NULL;
	if (page >= 0)
		pool->first_free = pool->next_page[page];
	else
		page = pool->first_unused++;
	pool->free_pages--;
	pool->next_page[page] = arena->first_page;
	arena->first_page = page;
	arena->pages++;
	return pool_pages + (Size) page * ARENA_PAGE_BYTES;
}

/* A whole page, with anything in it.  It cannot be freed by itself. */
void *
arena_alloc_page(Arena *arena)
{
	for (int tries = 0; !arena->is_private; tries++)
	{
		void *page;

		LWLockAcquire(pool->lock, LW_EXCLUSIVE);
		page = take_page(arena);
		LWLockRelease(pool->lock);
		if (page != NULL)
			return page;
		if (tries < MAX_VICTIMS && drop_another(arena, 0))
			continue;
		arena->is_private = true;
	}
	if (private_memory == NULL)
		private_memory = AllocSetContextCreate(
			TopMemoryContext, "stream_ring board", ALLOCSET_DEFAULT_SIZES);
	return MemoryContextAlloc(private_memory, ARENA_PAGE_BYTES);
}

/* Give back all of an arena's memory. */
void
arena_drop(Arena *arena)
{
	if (arena->first_page >= 0)
	{
		LWLockAcquire(pool->lock, LW_EXCLUSIVE);
		remove_arena(arena);
		LWLockRelease(pool->lock);
	}
	if (private_memory != NULL)
		MemoryContextReset(private_memory);
}

/* The arena of a key, or NULL. */
Arena *
arena_find(ArenaKey key, TimestampTz now)
{
	Arena *arena;

	LWLockAcquire(pool->lock, LW_EXCLUSIVE);
	arena = look_up(key);

	/* An error kept the last user from dropping it. */
	if (arena != NULL && arena->is_private)
	{
		remove_arena(arena);
		arena = NULL;
	}
	if (arena != NULL)
	{
		arena->used_at = now;
		dlist_move_tail(&pool->by_use, &arena->by_use);
	}
	LWLockRelease(pool->lock);
	return arena;
}

/* A new arena, at the start of a zeroed struct of header_bytes. */
Arena *
arena_create(ArenaKey key, LOCKTAG lock, Size header_bytes, TimestampTz now)
{
	Arena blank = {key, lock, .first_page = -1, .used_at = now};
	Arena *arena = arena_alloc_page(&blank);

	header_bytes = TYPEALIGN(ARENA_GRAIN, header_bytes);
	memset(arena, 0, header_bytes);
	*arena = blank;
	arena->unused = (char *) arena + header_bytes;
	arena->unused_bytes = (int) (ARENA_PAGE_BYTES - header_bytes);
	if (arena->first_page >= 0)
	{
		LWLockAcquire(pool->lock, LW_EXCLUSIVE);
		dlist_push_head(bucket_of(key), &arena->by_key);
		dlist_push_tail(&pool->by_use, &arena->by_use);
		LWLockRelease(pool->lock);
	}
	return arena;
}

/* Room for an object, with anything in it. */
void *
arena_alloc(Arena *arena, Size bytes)
{
	int size = (int) TYPEALIGN(ARENA_GRAIN, bytes);
	void **freed = &arena->freed[size / ARENA_GRAIN];
	void *object = *freed;

	Assert(size <= MAX_ARENA_OBJECT);
	if (object != NULL)
		*freed = *(void **) object;
	else
	{
		if (arena->unused_bytes < size)
		{
			arena->unused = arena_alloc_page(arena);
			arena->unused_bytes = ARENA_PAGE_BYTES;
		}
		object = arena->unused;
		arena->unused += size;
		arena->unused_bytes -= size;
	}
	arena->used_bytes += size;
	return object;
}

/* Free an object, for the arena to use again. */
void
arena_free(Arena *arena, void *object, Size bytes)
{
	int size = (int) TYPEALIGN(ARENA_GRAIN, bytes);

#ifdef USE_ASSERT_CHECKING
	memset(object, 0x7F, size);
#endif
	*(void **) object = arena->freed[size / ARENA_GRAIN];
	arena->freed[size / ARENA_GRAIN] = object;
	arena->used_bytes -= size;
}

/*
 * May the arena take on work that it could put off?  An eighth of the pool is
 * kept for what cannot wait, and an arena of twice the size makes way.
 */
bool
arena_may_grow(Arena *arena)
{
	int64 owned = (int64) arena->pages * ARENA_PAGE_BYTES;

	if (arena->used_bytes < GRANTED_BYTES)
		return true;
	if (arena->is_private ||
		arena->used_bytes > (int64) pool->pages * ARENA_PAGE_BYTES / 4 * 3)
		return false;
	if (arena->used_bytes < owned / 4 * 3)
		return true;

	/* A stale count of free pages does no harm. */
	for (int tries = 0; pool->free_pages < pool->pages / 8; tries++)
		if (tries == MAX_VICTIMS || !drop_another(arena, 2 * arena->pages))
			return false;
	return true;
}
