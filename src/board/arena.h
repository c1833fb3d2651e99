/*
 * arena.h
 *	  Shared memory for boards.
 */
#ifndef SR_BOARD_ARENA_H
#define SR_BOARD_ARENA_H

#include "datatype/timestamp.h"
#include "lib/ilist.h"
#include "storage/lock.h"

#define ARENA_PAGE_BYTES 8192
#define ARENA_GRAIN 16
#define MAX_ARENA_OBJECT 256

typedef struct ArenaKey
{
	Oid database;
	Oid stream;
	int64 run;
} ArenaKey;

/*
 * The start of an arena's first page.  Whoever holds its lock may change any of
 * it, but needs the pool's lock too for the fields up to used_at.
 */
typedef struct Arena
{
	ArenaKey key;
	LOCKTAG lock;
	dlist_node by_key;
	dlist_node by_use;
	int first_page; /* -1: none, so the arena is in no list */
	int pages;
	TimestampTz used_at;

	bool is_private; /* some of it is in a backend's memory */
	int64 used_bytes;
	char *unused; /* the rest of the latest page */
	int unused_bytes;
	void *freed[MAX_ARENA_OBJECT / ARENA_GRAIN + 1]; /* a list for each size */
} Arena;

extern int arena_pool_kb;

extern void arena_request_shmem(void);
extern void arena_init_shmem(void);

/* The caller holds the arena's lock, exclusively. */
extern Arena *arena_find(ArenaKey key, TimestampTz now);
extern Arena *arena_create(ArenaKey key, LOCKTAG lock, Size header_bytes,
						   TimestampTz now);
extern void arena_drop(Arena *arena);
extern void *arena_alloc_page(Arena *arena);
extern void *arena_alloc(Arena *arena, Size bytes);
extern void arena_free(Arena *arena, void *object, Size bytes);
extern bool arena_may_grow(Arena *arena);

#endif
