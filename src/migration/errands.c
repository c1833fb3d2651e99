/*
 * errands.c
 *	  The tables that the server should look at for backfills.
 *
 * This queue in shared memory is only a hint, which gives each table its turn.
 * Samplers fill it again, so a crash or a full queue only delays a backfill.
 */
#include "postgres.h"

#include "migration/errands.h"
#include "miscadmin.h"
#include "nodes/pg_list.h"
#include "storage/latch.h"
#include "storage/lwlock.h"
#include "storage/shmem.h"
#include "util/background.h"
#include "utils/memutils.h"

#define TRANCHE_NAME "StreamRingErrands"
#define MAX_ERRANDS 1024

typedef struct Errands
{
	LWLock *lock;
	Latch *launcher;
	Errand chosen;
	int count;
	Errand queue[MAX_ERRANDS];
} Errands;

static Errands *errands;
static List *at_commit; /* Feed pointers, in TopTransactionContext */

/* For shmem_request_hook. */
void
errands_request_shmem(void)
{
	RequestAddinShmemSpace(sizeof(Errands));
	RequestNamedLWLockTranche(TRANCHE_NAME, 1);
}

/* For shmem_startup_hook. */
void
errands_init_shmem(void)
{
	bool found;

	errands = ShmemInitStruct("stream_ring errands", sizeof(Errands), &found);
	if (found)
		return;
	errands->lock = &GetNamedLWLockTranche(TRANCHE_NAME)->lock;
	errands->launcher = NULL;
	errands->count = 0;
}

static bool
is_for(const Errand *errand, Feed feed)
{
	return errand->database == MyDatabaseId &&
		   errand->feed.stream == feed.stream &&
		   errand->feed.table == feed.table;
}

/* Have the table looked at after a delay, unless it is in the queue already. */
void
errands_add(Feed feed, int delay_ms)
{
	int at = 0;

	LWLockAcquire(errands->lock, LW_EXCLUSIVE);
	while (at < errands->count && !is_for(&errands->queue[at], feed))
		at++;
	if (at == errands->count && at < MAX_ERRANDS)
		errands->queue[errands->count++] =
			(Errand){MyDatabaseId, feed, background_clock_ms() + delay_ms};
	if (errands->launcher != NULL)
		SetLatch(errands->launcher);
	LWLockRelease(errands->lock);
}

void
errands_add_at_commit(Feed feed)
{
	MemoryContext old = MemoryContextSwitchTo(TopTransactionContext);

	at_commit = lappend(at_commit, palloc(sizeof(Feed)));
	*(Feed *) llast(at_commit) = feed;
	MemoryContextSwitchTo(old);
}

/* Cannot fail.  Without the library preloaded there is no queue. */
void
errands_end_transaction(bool commit)
{
	ListCell *cell;

	foreach(cell, commit && errands != NULL ? at_commit : NIL)
		errands_add(*(Feed *) lfirst(cell), 0);
	at_commit = NIL;
}

/*
 * For the launcher: take the first errand that is due out of the queue.  If
 * there is none, this returns false, and lowers *wait_ms to when to ask again.
 */
bool
errands_choose(long *wait_ms)
{
	bool found = false;

	LWLockAcquire(errands->lock, LW_EXCLUSIVE);
	errands->launcher = MyLatch;
	for (int i = 0; i < errands->count && !found; i++)
	{
		int64 left = errands->queue[i].not_before - background_clock_ms();

		if (left > 0)
		{
			*wait_ms = (long) Min(*wait_ms, left);
			continue;
		}
		errands->chosen = errands->queue[i];
		memmove(&errands->queue[i], &errands->queue[i + 1],
				(--errands->count - i) * sizeof(Errand));
		found = true;
	}
	LWLockRelease(errands->lock);
	return found;
}

/* What errands_choose last took. */
Errand
errands_chosen(void)
{
	Errand errand;

	LWLockAcquire(errands->lock, LW_SHARED);
	errand = errands->chosen;
	LWLockRelease(errands->lock);
	return errand;
}
