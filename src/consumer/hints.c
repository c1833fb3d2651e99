/*
 * hints.c
 *	  What is already known of a shared consumer's partitions.
 *
 * Partitions are interleaved in the stream, so learning that one has no work
 * means reading everyone else's events, and learning that it has no retry due
 * means reading its row.  What one backend has learned is kept in shared memory
 * for the next, and so a claim reads only the few rows and events that are new.
 *
 * This is a cache.  It holds only what stays true whichever open transaction
 * fails, and a consumer that loses its entry is slower for one call.
 */
#include "postgres.h"

#include "common/hashfn.h"
#include "consumer/hints.h"
#include "read/partition.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"

#define HINT_SETS 64
#define ENTRIES_PER_SET 8
#define TRANCHE_NAME "stream_ring_hints"

typedef struct HintEntry
{
	HintKey key;
	uint64 used; /* the set's clock at its last use */
	Hint hints[MAX_PARTITIONS];
} HintEntry;

/* All of it is read and written under the set's lock. */
typedef struct HintSet
{
	LWLock *lock;
	uint64 clock;
	HintEntry entries[ENTRIES_PER_SET];
} HintSet;

static HintSet *sets;

/* For shmem_request_hook. */
void
hints_request_shmem(void)
{
	RequestAddinShmemSpace(HINT_SETS * sizeof(HintSet));
	RequestNamedLWLockTranche(TRANCHE_NAME, HINT_SETS);
}

/* For shmem_startup_hook.  No entry matches, as no database has OID 0. */
void
hints_init_shmem(void)
{
	bool found;

	sets = ShmemInitStruct("stream_ring hints", HINT_SETS * sizeof(HintSet),
						   &found);
	for (int i = 0; !found && i < HINT_SETS; i++)
	{
		sets[i].lock = &GetNamedLWLockTranche(TRANCHE_NAME)[i].lock;
		sets[i].clock = 0;
		for (int entry = 0; entry < ENTRIES_PER_SET; entry++)
			memset(&sets[i].entries[entry], 0, offsetof(HintEntry, hints));
	}
}

/* Lock the set that a key belongs to.  Sets *entry, to NULL if it has none. */
static HintSet *
lock_set(HintKey key, HintEntry **entry)
{
	HintSet *set =
		&sets[hash_bytes((unsigned char *) &key, sizeof(key)) % HINT_SETS];

	LWLockAcquire(set->lock, LW_EXCLUSIVE);
	set->clock++;
	*entry = NULL;
	for (int i = 0; i < ENTRIES_PER_SET; i++)
		if (memcmp(&set->entries[i].key, &key, sizeof(key)) == 0)
			*entry = &set->entries[i];
	return set;
}

/* Give a key the entry that has gone unused for longest. */
static HintEntry *
replace_entry(HintSet *set, HintKey key)
{
	HintEntry *entry = &set->entries[0];

	for (int i = 1; i < ENTRIES_PER_SET; i++)
		if (set->entries[i].used < entry->used)
			entry = &set->entries[i];
	entry->key = key;
	for (int part = 0; part < MAX_PARTITIONS; part++)
	{
		entry->hints[part] = (Hint){NOTHING_KNOWN, NO_ATTENTION, set->clock};
		entry->hints[part].attention.due_at = DT_NOBEGIN;
	}
	return entry;
}

/* Copy a consumer's hints out. */
void
hints_load(HintKey key, int partitions, Hint *hints)
{
	HintEntry *entry;
	HintSet *set = lock_set(key, &entry);

	if (entry == NULL)
		entry = replace_entry(set, key);
	entry->used = set->clock;
	memcpy(hints, entry->hints, partitions * sizeof(Hint));
	LWLockRelease(set->lock);
}

/* Share how far the partitions are done. */
void
hints_advance(HintKey key, int partitions, const Hint *hints)
{
	HintEntry *entry;
	HintSet *set = lock_set(key, &entry);

	for (int part = 0; entry != NULL && part < partitions; part++)
		entry->hints[part].done_seq =
			Max(entry->hints[part].done_seq, hints[part].done_seq);
	LWLockRelease(set->lock);
}

/* The write may be rolled back, so the hint must cover the old row too. */
void
hints_row_written(HintKey key, int part, Attention attention)
{
	HintEntry *entry;
	HintSet *set = lock_set(key, &entry);

	if (entry != NULL)
	{
		Attention *known = &entry->hints[part].attention;

		known->due_at = Min(known->due_at, attention.due_at);
		known->held_since = Min(known->held_since, attention.held_since);
		known->held_first_seq =
			Min(known->held_first_seq, attention.held_first_seq);
		known->parked_attempts =
			Min(known->parked_attempts, attention.parked_attempts);
		known->stored_at = Max(known->stored_at, attention.stored_at);
		entry->hints[part].stamp = set->clock;
	}
	LWLockRelease(set->lock);
}

/*
 * The caller loaded a hint with this stamp, and then found the row committed
 * and left alone.  It is the truth unless someone has written the row since.
 */
void
hints_row_read(HintKey key, int part, uint64 stamp, Attention attention)
{
	HintEntry *entry;
	HintSet *set = lock_set(key, &entry);

	if (entry != NULL && entry->hints[part].stamp == stamp)
		entry->hints[part].attention = attention;
	LWLockRelease(set->lock);
}
