/*
 * id_index.h
 *	  The dedupe ids of one stream in shared memory, and finding one.
 */
#ifndef SR_STORAGE_ID_INDEX_H
#define SR_STORAGE_ID_INDEX_H

#include "storage/journal_ids.h"
#include "storage/pool.h"

#define DedupeIdIsSet(id) ((id)->bytes[0] != 0)

typedef struct HashedId
{
	DedupeId id;
	uint32 hash;
} HashedId;

/* Under the stream's append lock. */
typedef struct IdIndex
{
	ChunkOwner owner;
	int64 capacity; /* 0 until built */
	uint32 bucket_mask;
	int32 entry_chunks;
	int32 *frames;
} IdIndex;

extern void id_make(const char *text, size_t bytes, HashedId *made);
extern uint32 id_hash(const DedupeId *id);

extern int64 id_index_chunks_for(int64 dedupe_ids);
extern void id_index_create(IdIndex *index, int64 dedupe_ids);
extern void id_index_drop(IdIndex *index, int64 keep_chunks);
extern IdEntry *id_index_entry(const IdIndex *index, int64 number);
extern void id_index_add(IdIndex *index, int64 oldest, int64 number,
						 const IdEntry *entry, uint32 hash);
extern void id_index_take_back(IdIndex *index, int64 number);
extern void id_index_prefetch(const IdIndex *index, const HashedId *id);
extern int64 id_index_find(const IdIndex *index, const HashedId *id,
						   int64 first, int64 next);

#endif
