/*
 * dedupe.c
 *	  The window of recent dedupe ids.
 *
 * Ids are numbered as they arrive and kept in a circle, apart from the
 * events, which may be evicted long before them.  Like batches, they are
 * written before their transaction commits and settled later; a failed
 * transaction's are blanked, and taken back if none follow them.  Only
 * committed ids push older ones out, until the circle's spare room is full.  A
 * transaction with no id blanks its own when it fails, before it releases its
 * virtual id, so what it leaves after that is committed.
 *
 * The index chains each entry to the previous one of its bucket.  Chains run
 * from new to old and end at the window's edge, so nothing is ever unlinked.
 * A bucket also has a Bloom filter of its chain, so that a new id costs one
 * cache miss.  A durable stream has the entries in its journal too, and builds
 * the index from there when it is first needed.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xact.h"
#include "common/cryptohash.h"
#include "common/hashfn.h"
#include "common/sha2.h"
#include "port/pg_bitutils.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "log/dedupe.h"
#include "relation/lifecycle.h"
#include "log/settle.h"

/* The length byte of an id that is stored as its SHA-256 digest. */
#define DIGEST_MARK 0xFF

/* How many entries pass between index and journal at a time. */
#define TRANSFER_ENTRIES 256

typedef struct IndexEntry
{
	IdEntry entry;
	uint32 hash;
	uint32 back;			   /* the distance to the bucket's previous entry */
	VirtualTransactionId vxid; /* invalid if it came from the journal */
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
dedupe_chunks_for(int64 dedupe_ids)
{
	int64 capacity = journal_id_capacity(dedupe_ids);

	return capacity == 0 ? 0
						 : 1 + entry_chunks_for(capacity) +
							   buckets_for(capacity) / BUCKETS_PER_CHUNK;
}

static uint32
hash_text(const void *text, size_t bytes)
{
	return murmurhash32(crc_of(text, bytes));
}

static uint32
hash_id(const DedupeId *id)
{
	return hash_text(id->bytes + 1, id->bytes[0] > DEDUPE_ID_BYTES
										? PG_SHA256_DIGEST_LENGTH
										: Max(id->bytes[0] - 1, 0));
}

void
dedupe_make_id(const char *text, size_t bytes, HashedId *made)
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
	made->hash = hash_id(id);
}

static char *
chunk_at(const IdTable *table, int64 chunk)
{
	ChunkRef ref = {table->frames[chunk], 0};

	return pool_data(&ref);
}

static IndexEntry *
entry_at(const IdTable *table, int64 number)
{
	uint32 slot = (uint32) (number % table->capacity);

	return (IndexEntry *) chunk_at(table, slot / ENTRIES_PER_CHUNK) +
		   slot % ENTRIES_PER_CHUNK;
}

static Bucket *
bucket_at(const IdTable *table, uint32 hash)
{
	uint32 bucket = hash & table->bucket_mask;

	return (Bucket *) chunk_at(table, table->entry_chunks +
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
static IndexEntry *
index_add(IdTable *table, int64 oldest, int64 number, const IdEntry *entry,
		  uint32 hash)
{
	Bucket *bucket = bucket_at(table, hash);
	IndexEntry *added = entry_at(table, number);
	uint32 back = (uint32) number - bucket->latest;

	/* A mask, since a branch on this could not be predicted. */
	uint32 chained =
		-(uint32) ((bucket->filter != 0) & (back <= number - oldest));

	*added = (IndexEntry){*entry, hash, back & chained};
	*bucket = (Bucket){(uint32) number,
					   (bucket->filter & chained) | filter_bits(hash)};
	return added;
}

/* Reuses the chunks that it has, so a smaller index cannot fail. */
static void
index_create(Stream *stream, int64 dedupe_ids)
{
	IdTable *table = &stream->shared->ids;
	int64 capacity = journal_id_capacity(dedupe_ids);
	int64 chunks = dedupe_chunks_for(dedupe_ids);

	registry_drop_ids(stream->shared, chunks);
	table->builds++;
	table->entry_chunks = (int32) entry_chunks_for(capacity);
	table->bucket_mask = (uint32) buckets_for(capacity) - 1;
	for (int64 chunk = pg_atomic_read_u32(&table->owner.chunks); chunk < chunks;
		 chunk++)
	{
		ChunkRef ref;

		if (!pool_acquire(&table->owner, chunk, 0, &ref))
			elog(ERROR, "the memory pool has run out of reserved chunks");
		pool_unpin(&ref);
		if (chunk == 0)
			table->frames = (int32 *) pool_data(&ref);
		else
			table->frames[chunk - 1] = ref.frame;
	}
	for (int64 chunk = table->entry_chunks; chunk < chunks - 1; chunk++)
		memset(chunk_at(table, chunk), 0, (Size) CHUNK_BYTES);
}

/* Entries from the index if it is built, or else from the journal. */
static void
read_entries(Stream *stream, int64 first, IdEntry *entries, int64 count)
{
	StreamShared *shared = stream->shared;

	if (shared->ids.capacity == 0)
		journal_read_ids(stream->rel, &shared->state.cold, first, entries,
						 count);
	else
		for (int64 i = 0; i < count; i++)
			entries[i] = entry_at(&shared->ids, first + i)->entry;
}

static const IdEntry *
read_entry(Stream *stream, int64 number, IdEntry *space)
{
	if (stream->shared->ids.capacity > 0)
		return &entry_at(&stream->shared->ids, number)->entry;
	read_entries(stream, number, space, 1);
	return space;
}

static Size
window_bytes(const Stream *stream)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;

	return (ids->next - ids->oldest + 1) * sizeof(IdEntry);
}

/* entries has room for the whole window. */
static IdWindow
collect(Stream *stream, int64 limit, IdEntry *entries)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;
	int64 count = limit > 0 ? ids->next - ids->oldest : 0;
	int64 skip = ids->live - limit;
	int64 kept = 0;

	if (count > 0)
		read_entries(stream, ids->oldest, entries, count);
	for (int64 i = 0; i < count; i++)
	{
		if (!DedupeIdIsSet(&entries[i].id) || skip-- > 0 || kept == limit)
			continue;
		entries[kept] = entries[i];
		entries[kept].number = (uint32) kept;
		kept++;
	}
	return (IdWindow){0, kept, kept, kept};
}

/*
 * The latest ids, at most limit, numbered from 0 as window says.  All must
 * be settled.
 */
IdEntry *
dedupe_collect(Stream *stream, int64 limit, IdWindow *state)
{
	IdEntry *entries = palloc(window_bytes(stream));

	*state = collect(stream, limit, entries);
	return entries;
}

/* entries has room for the whole window, and is freed. */
static void
index_build(Stream *stream, int64 dedupe_ids, IdEntry *entries)
{
	StreamState *state = &stream->shared->state;
	IdTable *table = &stream->shared->ids;
	IdWindow ids = state->hot.ids;
	IdTable built;

	if (stream->settings.durable)
		read_entries(stream, ids.oldest, entries, ids.next - ids.oldest);
	else
	{
		ids = collect(stream, dedupe_ids, entries);
		state->hot.ids = (IdWindow){0};
	}

	index_create(stream, dedupe_ids);
	built = *table;
	built.capacity = journal_id_capacity(dedupe_ids);
	for (int64 number = ids.oldest; number < ids.next; number++)
		index_add(&built, ids.oldest, number, &entries[number - ids.oldest],
				  hash_id(&entries[number - ids.oldest].id));
	table->capacity = built.capacity;
	state->cold.dedupe_ids = dedupe_ids;
	state->hot.ids = ids;
	pfree(entries);
}

/*
 * Build the index, and settle.  With resize, a memory-only stream's window
 * takes the size in its settings, or in those that a rollback would bring back
 * if that is larger; a durable one's changes by a rewrite.
 */
void
dedupe_prepare(Stream *stream, bool resize)
{
	int64 current = stream->shared->state.cold.dedupe_ids;
	bool built = stream->shared->ids.capacity > 0;
	int64 wanted = stream->settings.durable || (built && !resize)
					   ? current
					   : lifecycle_widest(stream).settings.dedupe_ids;

	dedupe_settle(stream);
	if (wanted != current || (wanted > 0 && !built))
		index_build(stream, wanted, palloc(window_bytes(stream)));
}

/*
 * For the commit callback of a transaction that lowered a memory-only stream's
 * dedupe_ids.  It had the stream to itself and has prepared it, so whatever is
 * unsettled is its own.  Short of memory, this leaves the work to upkeep.
 */
void
dedupe_shrink(Stream *stream)
{
	IdWindow *ids = &stream->shared->state.hot.ids;
	IdEntry *entries = palloc_extended(window_bytes(stream), MCXT_ALLOC_NO_OOM);

	ids->live += ids->next - ids->settled;
	ids->settled = ids->next;
	if (entries != NULL)
		index_build(stream, stream->settings.dedupe_ids, entries);
}

static void
forget_oldest(Stream *stream)
{
	IdWindow *ids = &stream->shared->state.hot.ids;
	IdEntry space;

	if (ids->oldest == ids->settled)
		ids->settled++;
	else if (DedupeIdIsSet(&read_entry(stream, ids->oldest, &space)->id))
		ids->live--;
	/* Entries may have gone blank in a crash, leaving live too high. */
	if (++ids->oldest == ids->settled)
		ids->live = 0;
}

static void
blank_entry(Stream *stream, int64 number)
{
	StreamShared *shared = stream->shared;
	IdEntry blank = {.number = (uint32) number};

	if (stream->settings.durable)
		journal_write_ids(&shared->journal, stream->rel, &shared->state.cold,
						  number, &blank, 1);
	if (shared->ids.capacity > 0)
		entry_at(&shared->ids, number)->entry = blank;
}

/* For a transaction with no id, from its abort callback.  Cannot fail. */
void
dedupe_retract(StreamShared *shared, VirtualTransactionId vxid)
{
	const IdWindow *ids = &shared->state.hot.ids;

	for (int64 number = ids->settled; number < ids->next; number++)
	{
		IndexEntry *found = entry_at(&shared->ids, number);

		if (VirtualTransactionIdEquals(found->vxid, vxid))
			found->entry = (IdEntry){.number = (uint32) number};
	}
}

static IdGiver
giver_of(Stream *stream, int64 number, const IdEntry *entry)
{
	IdGiver giver = {entry->xid};

	if (!TransactionIdIsValid(giver.xid))
		giver.vxid = entry_at(&stream->shared->ids, number)->vxid;
	return giver;
}

static Fate
giver_fate(Stream *stream, const IdGiver *giver)
{
	if (TransactionIdIsValid(giver->xid))
		return settle_xid_fate(stream, giver->xid);
	return VirtualXactLock(giver->vxid, false) ? FATE_COMMITTED : FATE_RUNNING;
}

/* The caller holds no LWLock. */
void
dedupe_wait_for(const IdGiver *rival)
{
	if (TransactionIdIsValid(rival->xid))
		XactLockTableWait(rival->xid, NULL, NULL, XLTW_None);
	else
		VirtualXactLock(rival->vxid, true);
}

/* False if the entry is blank. */
static bool
read_giver(Stream *stream, int64 number, IdGiver *giver)
{
	IdEntry space;
	const IdEntry *entry = read_entry(stream, number, &space);

	if (DedupeIdIsSet(&entry->id))
		*giver = giver_of(stream, number, entry);
	return DedupeIdIsSet(&entry->id);
}

/* A giver's entries are together, so halving finds where they end. */
static int64
run_end(Stream *stream, int64 first, const IdGiver *giver)
{
	int64 end = stream->shared->state.hot.ids.next;

	for (int64 probe = end - 1; probe > first; probe = (first + end) / 2)
	{
		IdGiver other;

		if (read_giver(stream, probe, &other) &&
			memcmp(&other, giver, sizeof(other)) == 0)
			first = probe;
		else
			end = probe;
	}
	return end;
}

/* Undo the latest entries, all blank, so that they push out no others. */
static void
take_back(Stream *stream, int64 first)
{
	IdTable *table = &stream->shared->ids;
	IdWindow *ids = &stream->shared->state.hot.ids;

	for (int64 number = ids->next - 1; table->capacity > 0 && number >= first;
		 number--)
	{
		const IndexEntry *undone = entry_at(table, number);
		Bucket *bucket = bucket_at(table, undone->hash);

		*bucket = (Bucket){(uint32) number - undone->back,
						   undone->back > 0 ? bucket->filter : 0};
	}
	ids->settled = ids->next = first;
}

void
dedupe_settle(Stream *stream)
{
	StreamState *state = &stream->shared->state;
	IdWindow *ids = &state->hot.ids;
	int64 blank_from = ids->settled;

	while (ids->settled < ids->next)
	{
		IdGiver giver;
		Fate fate;
		int64 end;

		if (!read_giver(stream, ids->settled, &giver))
		{
			ids->settled++;
			continue;
		}
		fate = giver_fate(stream, &giver);
		if (fate == FATE_RUNNING)
			break;
		end = run_end(stream, ids->settled, &giver);
		if (fate == FATE_COMMITTED)
		{
			ids->live += end - ids->settled;
			blank_from = end;
		}
		for (; fate == FATE_ABORTED && ids->settled < end; ids->settled++)
			blank_entry(stream, ids->settled);
		ids->settled = end;
	}
	if (ids->settled == ids->next)
		take_back(stream, blank_from);

	/* Where no entry is blank, none need be read. */
	if (ids->live == ids->settled - ids->oldest &&
		ids->live > state->cold.dedupe_ids)
	{
		ids->live = state->cold.dedupe_ids;
		ids->oldest = ids->settled - ids->live;
	}
	while (ids->live > state->cold.dedupe_ids)
		forget_oldest(stream);
}

/* The oldest id that an unsettled entry has, or horizon if that is older. */
TransactionId
dedupe_oldest_xid(Stream *stream, TransactionId horizon)
{
	const IdWindow *ids = &stream->shared->state.hot.ids;

	for (int64 number = ids->settled; number < ids->next; number++)
	{
		IdEntry space;
		const IdEntry *entry = read_entry(stream, number, &space);

		if (TransactionIdIsValid(entry->xid) &&
			TransactionIdPrecedes(entry->xid, horizon))
			horizon = entry->xid;
	}
	return horizon;
}

/* An id that is not found now can only be among the entries from here on. */
IdCheck
dedupe_check_point(Stream *stream)
{
	return (IdCheck){stream->shared->ids.builds,
					 stream->shared->state.hot.ids.settled};
}

/* Lookups are cache misses, which this lets overlap. */
void
dedupe_prefetch(Stream *stream, const HashedId *ids, int count)
{
	for (int i = 0; i < count; i++)
		__builtin_prefetch(bucket_at(&stream->shared->ids, ids[i].hash));
}

/* With ID_IN_FLIGHT, *rival is the transaction to wait for. */
IdStatus
dedupe_lookup(Stream *stream, const HashedId *id, IdCheck checked,
			  IdGiver *rival)
{
	const IdTable *table = &stream->shared->ids;
	const IdWindow *ids = &stream->shared->state.hot.ids;
	const Bucket *bucket = bucket_at(table, id->hash);
	uint32 back = (uint32) ids->next - bucket->latest;
	int64 first =
		Max(ids->oldest, checked.build == table->builds ? checked.next : 0);

	if ((filter_bits(id->hash) & ~bucket->filter) != 0)
		return ID_NEW;
	for (int64 number = ids->next - back; back > 0 && number >= first;
		 number -= back)
	{
		const IndexEntry *found = entry_at(table, number);

		if (found->hash == id->hash &&
			memcmp(&found->entry.id, &id->id, sizeof(DedupeId)) == 0)
		{
			Fate fate = FATE_COMMITTED;
			VirtualTransactionId mine;

			GET_VXID_FROM_PGPROC(mine, *MyProc);
			*rival = giver_of(stream, number, &found->entry);
			if (number >= ids->settled &&
				!VirtualTransactionIdEquals(found->vxid, mine))
				fate = giver_fate(stream, rival);
			if (fate != FATE_ABORTED)
				return fate == FATE_RUNNING ? ID_IN_FLIGHT : ID_SEEN;
		}
		back = found->back;
	}
	return ID_NEW;
}

void
dedupe_remember(Stream *stream, const HashedId *id, const IdGiver *giver)
{
	IdTable *table = &stream->shared->ids;
	IdWindow *ids = &stream->shared->state.hot.ids;

	if (ids->next - ids->oldest == table->capacity)
		forget_oldest(stream);
	index_add(table, ids->oldest, ids->next,
			  &(IdEntry){id->id, giver->xid, (uint32) ids->next}, id->hash)
		->vxid = giver->vxid;
	ids->next++;
}

/* Write a durable stream's entries from first on to its journal. */
void
dedupe_log(Stream *stream, int64 first)
{
	StreamShared *shared = stream->shared;
	const IdWindow *ids = &shared->state.hot.ids;
	IdEntry entries[TRANSFER_ENTRIES];

	for (first = Max(first, ids->oldest);
		 stream->settings.durable && first < ids->next;
		 first += TRANSFER_ENTRIES)
	{
		int64 count = Min(ids->next - first, TRANSFER_ENTRIES);

		read_entries(stream, first, entries, count);
		journal_write_ids(&shared->journal, stream->rel, &shared->state.cold,
						  first, entries, count);
	}
}
