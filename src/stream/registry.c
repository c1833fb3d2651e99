/*
 * registry.c
 *	  The table of streams in shared memory.
 *
 * A stream gets a slot when it is first opened and keeps it until its drop
 * commits.  Slots are never unmapped and their waiter bits never reset, so a
 * pointer to one stays safe to wake through after the stream is gone.
 */
#include "postgres.h"

#include "common/controldata_utils.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/shmem.h"
#include "storage/shutdown_state.h"
#include "stream/registry.h"
#include "stream/shared.h"
#include "util/wake.h"
#include "util/compat.h"
#include "utils/hsearch.h"

#define REGISTRY_TRANCHE "StreamRingRegistry"
#define APPEND_TRANCHE "StreamRingAppend"
#define STATE_TRANCHE "StreamRingState"
#define NO_SLOT (-1)

typedef struct RegistryEntry
{
	StreamKey key;
	int32 slot;
} RegistryEntry;

typedef struct Registry
{
	int32 untouched; /* slots from here on have never been used */
	int32 first_free;
	int append_tranche;
	int state_tranche;
} Registry;

int registry_max_streams;
int registry_role_share_percent;

static Registry *registry;
static char *slots;
static HTAB *stream_table;
static LWLock *registry_lock;

static Size
slot_bytes(void)
{
	return CACHELINEALIGN(offsetof(StreamShared, waiters) +
						  wake_set_words() * sizeof(pg_atomic_uint64));
}

static StreamShared *
slot_at(int slot)
{
	return (StreamShared *) (slots + slot * slot_bytes());
}

void
registry_request_shmem(void)
{
	RequestAddinShmemSpace(add_size(
		sizeof(Registry), mul_size(registry_max_streams, slot_bytes())));
	RequestAddinShmemSpace(
		hash_estimate_size(registry_max_streams, sizeof(RegistryEntry)));
	RequestNamedLWLockTranche(REGISTRY_TRANCHE, 1);
}

/*
 * Keep the numbers of memory-only streams.  An immediate shutdown has code 0
 * too, but may have ended a process in the middle of a change.
 */
static void
save_at_shutdown(int code, Datum arg)
{
	bool intact;

	if (code != 0 || registry->untouched == 0 ||
		get_controlfile(DataDir, &intact)->state != DB_SHUTDOWNED || !intact)
		return;
	for (int slot = 0; slot < registry->untouched; slot++)
	{
		StreamShared *shared = slot_at(slot);

		if (OidIsValid(shared->key.relid) && !shared->settings.durable &&
			pg_atomic_read_u64(&shared->file) != 0 &&
			!XLogRecPtrIsInvalid(shared->journal.meta_lsn))
			shutdown_state_save(shared->key.database, shared->key.relid,
								shared->journal.meta_lsn, &shared->state);
	}
}

void
registry_init_shmem(void)
{
	HASHCTL info = {.keysize = sizeof(StreamKey),
					.entrysize = sizeof(RegistryEntry)};
	bool found;

	registry_lock = &GetNamedLWLockTranche(REGISTRY_TRANCHE)->lock;
	stream_table =
		compat_shared_hash("stream_ring stream table", registry_max_streams,
						   &info, HASH_ELEM | HASH_BLOBS | HASH_FIXED_SIZE);
	slots =
		ShmemInitStruct("stream_ring streams",
						mul_size(registry_max_streams, slot_bytes()), &found);
	registry =
		ShmemInitStruct("stream_ring registry", sizeof(Registry), &found);
	if (!found)
		*registry = (Registry){0, NO_SLOT, compat_new_tranche(APPEND_TRANCHE),
							   compat_new_tranche(STATE_TRANCHE)};
	compat_name_tranche(registry->append_tranche, APPEND_TRANCHE);
	compat_name_tranche(registry->state_tranche, STATE_TRANCHE);
	if (!IsUnderPostmaster)
		on_shmem_exit(save_at_shutdown, 0);
}

bool
registry_available(void)
{
	return registry != NULL;
}

void
registry_require(void)
{
	if (!registry_available())
		ereport(
			ERROR,
			(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
			 errmsg("stream_ring is not in shared_preload_libraries"),
			 errhint(
				 "Add stream_ring to shared_preload_libraries in postgresql.conf, and restart the server.")));
}

static void
slot_init(StreamShared *shared, int append_tranche, int state_tranche)
{
	memset(shared, 0, offsetof(StreamShared, waiters));
	LWLockInitialize(&shared->append_lock, append_tranche);
	LWLockInitialize(&shared->state_lock, state_tranche);
	pg_atomic_init_u64(&shared->file, 0);
	pg_atomic_init_u64(&shared->committed_seq, 0);
	pg_atomic_init_u64(&shared->commit_lsn, InvalidXLogRecPtr);
	pg_atomic_init_u64(&shared->horizon.changes, 0);
	pg_atomic_init_u64(&shared->horizon.watch_seq, 0);
	pg_atomic_init_u32(&shared->settings_version, 0);
	pg_atomic_init_u32(&shared->scrub_error, 0);
	pg_atomic_init_u64(&shared->last_commit_xid, 0);
	shared->horizon.horizon.holds = true;
	ring_init(&shared->ring);
	pool_init_owner(&shared->ids.owner);
	stats_init(&shared->stats);
}

static StreamShared *
slot_lookup(StreamKey key)
{
	RegistryEntry *entry = hash_search(stream_table, &key, HASH_FIND, NULL);

	Assert(LWLockHeldByMe(registry_lock));
	return entry ? slot_at(entry->slot) : NULL;
}

StreamShared *
registry_find(Oid relid)
{
	StreamShared *shared;

	if (!registry_available())
		return NULL;
	LWLockAcquire(registry_lock, LW_SHARED);
	shared = slot_lookup((StreamKey){MyDatabaseId, relid});
	LWLockRelease(registry_lock);
	return shared;
}

/* A slot's number, which is below registry_max_streams. */
int
registry_number(const StreamShared *shared)
{
	return (int) (((const char *) shared - slots) / slot_bytes());
}

/* The number of a stream's slot, or -1 if it has none. */
int
registry_number_of(StreamKey key)
{
	const StreamShared *shared;

	LWLockAcquire(registry_lock, LW_SHARED);
	shared = slot_lookup(key);
	LWLockRelease(registry_lock);
	return shared ? registry_number(shared) : NO_SLOT;
}

static int
slot_take(void)
{
	int slot = registry->first_free;

	Assert(LWLockHeldByMeInMode(registry_lock, LW_EXCLUSIVE));
	if (slot != NO_SLOT)
		registry->first_free = slot_at(slot)->next_free;
	else if (registry->untouched < registry_max_streams)
	{
		slot = registry->untouched++;
		for (int i = 0; i < wake_set_words(); i++)
			pg_atomic_init_u64(&slot_at(slot)->waiters[i], 0);
	}
	return slot;
}

/* Find or make a stream's slot.  NULL if the table is full. */
StreamShared *
registry_enter(Oid relid, Oid owner)
{
	StreamKey key = {MyDatabaseId, relid};
	StreamShared *shared;
	int slot;

	LWLockAcquire(registry_lock, LW_EXCLUSIVE);
	shared = slot_lookup(key);
	if (shared == NULL && (slot = slot_take()) != NO_SLOT)
	{
		RegistryEntry *entry =
			hash_search(stream_table, &key, HASH_ENTER, NULL);

		entry->slot = slot;
		shared = slot_at(slot);
		slot_init(shared, registry->append_tranche, registry->state_tranche);
		shared->key = key;
	}
	if (shared != NULL && !shared->state.cold.is_copy)
		shared->owner = owner;
	LWLockRelease(registry_lock);
	return shared;
}

/* A slot in private memory, for one who has the stream to itself. */
StreamShared *
registry_private(void)
{
	StreamShared *shared = palloc0(slot_bytes());

	/* Nobody waits for these locks, so any tranche that exists will do. */
	slot_init(shared, LWTRANCHE_PER_SESSION_DSA, LWTRANCHE_PER_SESSION_DSA);
	return shared;
}

static void
slot_free(int slot)
{
	StreamShared *shared = slot_at(slot);

	Assert(LWLockHeldByMeInMode(registry_lock, LW_EXCLUSIVE));
	ring_release(&shared->ring, 0, true);
	id_index_drop(&shared->ids, 0);
	pool_reserve(-shared->reserved_chunks);
	hash_search(stream_table, &shared->key, HASH_REMOVE, NULL);
	shared->key.relid = InvalidOid;
	shared->next_free = registry->first_free;
	registry->first_free = slot;
	wake_all(shared->waiters);
}

/* Free the slot of a stream that nobody can open any more.  Cannot fail. */
void
registry_remove(StreamKey key)
{
	RegistryEntry *entry;

	if (!registry_available())
		return;
	LWLockAcquire(registry_lock, LW_EXCLUSIVE);
	if ((entry = hash_search(stream_table, &key, HASH_FIND, NULL)) != NULL)
		slot_free(entry->slot);
	LWLockRelease(registry_lock);
}

void
registry_remove_database(Oid database)
{
	if (!registry_available())
		return;
	LWLockAcquire(registry_lock, LW_EXCLUSIVE);
	for (int slot = 0; slot < registry->untouched; slot++)
		if (OidIsValid(slot_at(slot)->key.relid) &&
			slot_at(slot)->key.database == database)
			slot_free(slot);
	LWLockRelease(registry_lock);
	shutdown_state_forget_database(database);
}

/* The open streams of a database; with InvalidOid, the databases with any. */
List *
registry_list(Oid database)
{
	List *oids = NIL;

	LWLockAcquire(registry_lock, LW_SHARED);
	for (int slot = 0; slot < registry->untouched; slot++)
	{
		StreamKey key = slot_at(slot)->key;

		if (OidIsValid(key.relid) && !OidIsValid(database))
			oids = list_append_unique_oid(oids, key.database);
		else if (OidIsValid(key.relid) && key.database == database)
			oids = lappend_oid(oids, key.relid);
	}
	LWLockRelease(registry_lock);
	return oids;
}

int
registry_count(void)
{
	long count;

	LWLockAcquire(registry_lock, LW_SHARED);
	count = hash_get_num_entries(stream_table);
	LWLockRelease(registry_lock);
	return (int) count;
}

/*
 * For a process that has no lock on the stream: ask to be woken at its next
 * change.  Returns whether its last such request still stood.  *slot is kept
 * between calls, and may begin as 0.  With it, a quiet stream costs no lock:
 * freeing a slot ends the request, too.
 */
bool
registry_watch(StreamKey key, int *slot, bool *exists)
{
	StreamShared *shared = slot_at(*slot);
	bool stood;

	*exists = true;
	if (shared->key.relid == key.relid &&
		shared->key.database == key.database &&
		wake_is_watching(shared->waiters))
		return true;

	LWLockAcquire(registry_lock, LW_SHARED);
	shared = slot_lookup(key);
	*exists = shared != NULL;
	*slot = *exists ? registry_number(shared) : 0;
	stood = *exists && wake_watch(shared->waiters);
	LWLockRelease(registry_lock);
	return stood;
}

/* For the same: call a function, which takes none of the slot's locks. */
void
registry_visit(StreamKey key, void (*visitor)(StreamShared *, const void *),
			   const void *arg)
{
	StreamShared *shared;

	LWLockAcquire(registry_lock, LW_SHARED);
	if ((shared = slot_lookup(key)) != NULL)
		visitor(shared, arg);
	LWLockRelease(registry_lock);
}

/*
 * Set a stream's reservation.  Lowering one cannot fail.  A private slot gets
 * none: there may be no pool, and nothing would give the chunks back.
 */
bool
registry_reserve(StreamShared *shared, int64 chunks)
{
	bool granted;

	if (!OidIsValid(shared->key.relid))
		return false;
	LWLockAcquire(registry_lock, LW_EXCLUSIVE);
	granted = pool_reserve(chunks - shared->reserved_chunks);
	if (granted)
		shared->reserved_chunks = chunks;
	LWLockRelease(registry_lock);
	return granted;
}

void
registry_role_usage(Oid role, int64 *chunks, int *streams)
{
	*chunks = *streams = 0;
	LWLockAcquire(registry_lock, LW_SHARED);
	for (int slot = 0; slot < registry->untouched; slot++)
	{
		const StreamShared *shared = slot_at(slot);

		if (OidIsValid(shared->key.relid) && shared->owner == role)
		{
			*chunks += shared->reserved_chunks;
			(*streams)++;
		}
	}
	LWLockRelease(registry_lock);
}
