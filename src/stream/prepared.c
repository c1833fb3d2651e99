/*
 * prepared.c
 *	  Telling streams how a prepared transaction has ended.
 *
 * Its batches are stored at PREPARE, and count by its fate like any others. But
 * the process that ends it has none of its memory, and is not told its id.  So
 * it leaves a note here for each stream that it has published to or consumed.
 * Whoever may have ended a transaction then looks through all the notes, and
 * does what a commit's own callback would.
 *
 * A restart loses the notes.  The transactions keep their locks, from which a
 * stream makes its notes again when it is loaded.
 */
#include "postgres.h"

#include "access/twophase.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/procarray.h"
#include "storage/shmem.h"
#include "stream/prepared.h"
#include "stream/shared.h"
#include "stream/stream.h"
#include "util/xids.h"

#define TRANCHE_NAME "StreamRingPrepared"

typedef struct PreparedNote
{
	uint64 xid;
	StreamKey key;
	int64 last_seq; /* of its events, or 0 if it needs no telling */
} PreparedNote;

/* The lock comes after a stream's own, and before the registry's. */
typedef struct PreparedNotes
{
	LWLock *lock;
	int count;
	PreparedNote notes[FLEXIBLE_ARRAY_MEMBER];
} PreparedNotes;

static PreparedNotes *prepared;

/* Each note goes with a lock, and each transaction has its share of those. */
static int
capacity(void)
{
	return (int) Min((int64) max_prepared_xacts * max_locks_per_xact,
					 PG_INT32_MAX);
}

static Size
shmem_bytes(void)
{
	return add_size(sizeof(PreparedNotes),
					mul_size(capacity(), sizeof(PreparedNote)));
}

/* For shmem_request_hook. */
void
prepared_request_shmem(void)
{
	RequestAddinShmemSpace(shmem_bytes());
	RequestNamedLWLockTranche(TRANCHE_NAME, 1);
}

/* For shmem_startup_hook. */
void
prepared_init_shmem(void)
{
	bool found;

	prepared = ShmemInitStruct("stream_ring prepared", shmem_bytes(), &found);
	if (found)
		return;
	prepared->lock = &GetNamedLWLockTranche(TRANCHE_NAME)->lock;
	prepared->count = 0;
}

/* Returns false if the transaction has had its share, or there is no room. */
static bool
add_note(PreparedNote note)
{
	int others = 0;
	int at = 0;
	bool fits;

	LWLockAcquire(prepared->lock, LW_EXCLUSIVE);
	for (; at < prepared->count; at++)
	{
		if (prepared->notes[at].xid != note.xid)
			continue;
		if (prepared->notes[at].key.relid == note.key.relid)
			break;
		others++;
	}
	fits = at < capacity() && others < max_locks_per_xact;
	if (at < prepared->count)
		prepared->notes[at].last_seq =
			Max(prepared->notes[at].last_seq, note.last_seq);
	else if (fits)
		prepared->notes[prepared->count++] = note;
	LWLockRelease(prepared->lock);
	return fits;
}

/* The current transaction, which is about to be prepared, has used a stream. */
void
prepared_enter(Oid relid, int64 last_seq)
{
	PreparedNote note = {U64FromFullTransactionId(GetTopFullTransactionId()),
						 {MyDatabaseId, relid},
						 last_seq};

	/* With no room at all, the server is about to give a better reason. */
	if (prepared == NULL || max_prepared_xacts == 0 || add_note(note))
		return;

	/* A PREPARE that has failed leaves its notes behind. */
	prepared_announce();
	if (!add_note(note))
		ereport(
			ERROR,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg(
				 "cannot PREPARE a transaction that has used over %d streams",
				 max_locks_per_xact),
			 errhint("Raise max_locks_per_transaction.")));
}

/*
 * For a stream that is being loaded, which takes all its numbers for given out.
 * If the limit has been lowered meanwhile, some waiters sleep out their time.
 */
void
prepared_recover(Oid relid)
{
	LOCKTAG tag;
	ListCell *cell;

	if (prepared == NULL || max_prepared_xacts == 0)
		return;
	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	foreach(cell, xids_with_lock(&tag, true))
		add_note((PreparedNote){xid_widen((TransactionId) lfirst_int(cell)),
								{MyDatabaseId, relid}});
}

/* For registry_visit.  Readers find a rollback's batches void by themselves. */
static void
tell_stream(StreamShared *shared, const void *arg)
{
	const PreparedNote *note = arg;

	if (TransactionIdDidCommit((TransactionId) note->xid))
		shared_note_commit(shared, note->xid, note->last_seq);
	shared_outdate_horizon(shared);
	wake_all(shared->waiters);
}

/* Tell the streams of all the transactions that have ended, from another. */
void
prepared_announce(void)
{
	uint64 running = 0;

	if (prepared == NULL || *(volatile int *) &prepared->count == 0)
		return;
	LWLockAcquire(prepared->lock, LW_EXCLUSIVE);
	for (int i = prepared->count - 1; i >= 0; i--)
	{
		PreparedNote *note = &prepared->notes[i];

		if (note->xid == running ||
			TransactionIdIsInProgress((TransactionId) note->xid))
		{
			running = note->xid;
			continue;
		}
		registry_visit(note->key, tell_stream, note);
		*note = prepared->notes[--prepared->count];
	}
	LWLockRelease(prepared->lock);
}
