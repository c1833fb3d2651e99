/*
 * id_index.c
 *	  The dedupe ids of one stream in shared memory, and finding one.
 *
 * Ids are numbered as they arrive, and kept in a circle of the pool's chunks.
 * Each entry is chained to the previous one of its bucket.  Chains run from
 * new to old and end at the oldest id kept, so nothing is ever unlinked.  A
 * bucket also has a Bloom filter of its chain, so that a new id costs one
 * cache miss.
 */
#include "postgres.h"

#include "common/cryptohash.h"
#include "common/hashfn.h"
#include "common/sha2.h"
#include "port/pg_bitutils.h"
#include "storage/id_index.h"

/* The length byte of an id that is stored as its SHA-256 digest. */
#define DIGEST_MARK 0xFF

typedef struct IndexEntry
{
	IdEntry entry;
	uint32 hash;
	uint32 back; /* the distance to the bucket's previous entry */
} IndexEntry;

typedef struct Bucket
{
	uint32 latest; /* the low bits of its latest entry's number */
	uint32 filter; /* 0 until it has an entry */
} Bucket;

#define ENTRIES_PER_CHUNK ((int64) ((Size) CHUNK_BYTES / sizeof(IndexEntry)))
#define BUCKETS_PER_CHUNK ((int64) ((Size) CHUNK_BYTES / sizeof(Bucket)))

static int64
entry_chunks_for(int64 capacity)
{
	return (capacity + ENTRIES_PER_CHUNK - 1) / ENTRIES_PER_CHUNK;
}

static int64
buckets_for(int64 capacity)
{
	return (int64) pg_nextpower2_64(Max(capacity, BUCKETS_PER_CHUNK));
}

/* One chunk lists the frames of the others. */
int64
id_index_chunks_for(int64 dedupe_ids)
{
	int64 capacity = layout_id_capacity(dedupe_ids);

	return capacity == 0 ? 0
						 : 1 + entry_chunks_for(capacity) +
							   buckets_for(capacity) / BUCKETS_PER_CHUNK;
}

static uint32
hash_text(const void *text, size_t bytes)
{
	return murmurhash32(crc_of(text, bytes));
}

uint32
id_hash(const DedupeId *id)
{
	return hash_text(id->bytes + 1, id->bytes[0] > DEDUPE_ID_BYTES
										? PG_SHA256_DIGEST_LENGTH
										: Max(id->bytes[0] - 1, 0));
}

void
id_make(const char *text, size_t bytes, HashedId *made)
{
	DedupeId *id = &made->id;
	pg_cryptohash_ctx *context;

	memset(id, 0, sizeof(*id));
	if (bytes < DEDUPE_ID_BYTES)
	{
		id->bytes[0] = (uint8) (bytes + 1);
		memcpy(id->bytes + 1, text, bytes);
		made->hash = hash_text(text, bytes);
		return;
	}

	id->bytes[0] = DIGEST_MARK;
	context = pg_cryptohash_create(PG_SHA256);
	if (pg_cryptohash_init(context) < 0 ||
		pg_cryptohash_update(context, (const uint8 *) text, bytes) < 0 ||
		pg_cryptohash_final(context, id->bytes + 1, PG_SHA256_DIGEST_LENGTH) <
			0)
		elog(ERROR, "could not compute SHA-256 digest: %s",
			 pg_cryptohash_error(context));
	pg_cryptohash_free(context);
	made->hash = id_hash(id);
}

static char *
chunk_at(const IdIndex *index, int64 chunk)
{
	ChunkRef ref = {index->frames[chunk], 0};

	return pool_data(&ref);
}

static IndexEntry *
entry_at(const IdIndex *index, int64 number)
{
	uint32 slot = (uint32) (number % index->capacity);

	return (IndexEntry *) chunk_at(index, slot / ENTRIES_PER_CHUNK) +
		   slot % ENTRIES_PER_CHUNK;
}

static Bucket *
bucket_at(const IdIndex *index, uint32 hash)
{
	uint32 bucket = hash & index->bucket_mask;

	return (Bucket *) chunk_at(index, index->entry_chunks +
										  bucket / BUCKETS_PER_CHUNK) +
		   bucket % BUCKETS_PER_CHUNK;
}

/* From the top of the hash, which no table is large enough to use. */
static uint32
filter_bits(uint32 hash)
{
	return 1U << (hash >> 27) | 1U << (hash >> 22 & 31);
}

/* Add entry number, to a window that starts at oldest. */
void
id_index_add(IdIndex *index, int64 oldest, int64 number, const IdEntry *entry,
			 uint32 hash)
{
	Bucket *bucket = bucket_at(index, hash);
	IndexEntry *added = entry_at(index, number);
	uint32 back = (uint32) number - bucket->latest;

	/* A mask, since a branch on this could not be predicted. */
	uint32 chained =
		-(uint32) ((bucket->filter != 0) & (back <= number - oldest));

	*added = (IndexEntry){*entry, hash, back & chained};
	*bucket = (Bucket){(uint32) number,
					   (bucket->filter & chained) | filter_bits(hash)};
}

/* Give back all chunks but the first few. */
void
id_index_drop(IdIndex *index, int64 keep_chunks)
{
	int64 chunks = pg_atomic_read_u32(&index->owner.chunks);

	index->capacity = 0;
	while (chunks > keep_chunks)
		pool_release(&index->owner, --chunks);
}

/* Make it empty.  Reuses the chunks that it has; the rest must be reserved. */
void
id_index_create(IdIndex *index, int64 dedupe_ids)
{
	int64 capacity = layout_id_capacity(dedupe_ids);
	int64 chunks = id_index_chunks_for(dedupe_ids);

	id_index_drop(index, chunks);
	index->entry_chunks = (int32) entry_chunks_for(capacity);
	index->bucket_mask = (uint32) buckets_for(capacity) - 1;
	for (int64 chunk = pg_atomic_read_u32(&index->owner.chunks); chunk < chunks;
		 chunk++)
	{
		ChunkRef ref;

		if (!pool_acquire(&index->owner, chunk, 0, &ref))
			elog(ERROR, "the memory pool has run out of reserved chunks");
		/* It may have held events, and the index may never fill it. */
		memset(pool_data(&ref), 0, (Size) CHUNK_BYTES);
		pool_unpin(&ref);
		if (chunk == 0)
			index->frames = (int32 *) pool_data(&ref);
		else
			index->frames[chunk - 1] = ref.frame;
	}
	for (int64 chunk = index->entry_chunks; chunk < chunks - 1; chunk++)
		memset(chunk_at(index, chunk), 0, (Size) CHUNK_BYTES);
	index->capacity = capacity;
}

IdEntry *
id_index_entry(const IdIndex *index, int64 number)
{
	return &entry_at(index, number)->entry;
}

/* Undo the latest id_index_add. */
void
id_index_take_back(IdIndex *index, int64 number)
{
	const IndexEntry *undone = entry_at(index, number);
	Bucket *bucket = bucket_at(index, undone->hash);

	*bucket = (Bucket){(uint32) number - undone->back,
					   undone->back > 0 ? bucket->filter : 0};
}

/* Lookups are cache misses, which this lets overlap. */
void
id_index_prefetch(const IdIndex *index, const HashedId *id)
{
	__builtin_prefetch(bucket_at(index, id->hash));
}

/*
 * The latest entry from first on that has the id, or -1.  next is the number
 * after the last.
 */
int64
id_index_find(const IdIndex *index, const HashedId *id, int64 first, int64 next)
{
	const Bucket *bucket = bucket_at(index, id->hash);
	uint32 back = (uint32) next - bucket->latest;

	if ((filter_bits(id->hash) & ~bucket->filter) != 0)
		return -1;
	for (int64 number = next - back; back > 0 && number >= first;
		 number -= back)
	{
		const IndexEntry *found = entry_at(index, number);

		if (found->hash == id->hash &&
			memcmp(&found->entry.id, &id->id, sizeof(DedupeId)) == 0)
			return number;
		back = found->back;
	}
	return -1;
}
