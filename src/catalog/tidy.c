/*
 * tidy.c
 *	  Giving back the disk, and blanking the bytes, that a stream no longer
 *	  uses.
 *
 * Most of that excludes nobody.  But cutting a file short takes the relation's
 * exclusive lock, as it does when VACUUM shortens a table.  VACUUM only tries
 * for the lock, and would never get it on a stream that is always being
 * published to.  So the sampler queues for it, but only behind transactions
 * that have shown themselves to be short, and only for a moment, since everyone
 * else queues behind it in turn.
 */
#include "postgres.h"

#include "catalog/tidy.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/lock.h"
#include "stream/file.h"
#include "stream/scrub.h"
#include "util/pause.h"
#include "util/subtransaction.h"

#define PATIENCE_MS 30

/* VACUUM tries for 5 s, as for a table, but not for long with a queue behind.
 */
#define VACUUM_PAUSE_MS 50
#define VACUUM_TRIES 100
#define VACUUM_TRIES_WITH_QUEUE 4

/* Have all who hold a lock on the relation now ended, a little later? */
static bool
holders_are_short(Oid relid)
{
	LOCKTAG tag;
	int count;
	VirtualTransactionId *holders;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, relid);
	holders = GetLockConflicts(&tag, AccessExclusiveLock, &count);
	pause_usecs(PATIENCE_MS * 1000L);
	while (count > 0 && VirtualXactLock(holders[count - 1], false))
		count--;
	pfree(holders);
	return count == 0;
}

static void
lock_exclusively(void *relid)
{
	LockRelationOid(*(Oid *) relid, AccessExclusiveLock);
}

/*
 * Take the exclusive lock for the rest of the transaction.  False if others
 * are using the stream for long.  It goes by the OID because the stream is not
 * open yet: a waiter that held a weaker lock would deadlock with a user who
 * reads the stream and then drops or truncates it.
 */
bool
tidy_queue_for_lock(Oid relid)
{
	ErrorData *error;

	if (!holders_are_short(relid))
		return false;

	error = subtransaction_run(
		run_impatiently, &(Impatient){lock_exclusively, &relid, PATIENCE_MS});
	if (error != NULL && error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE)
		ReThrowError(error);
	return error == NULL;
}

/* False if the end of the file is left, for want of the lock. */
static bool
shrink_file(Stream *stream)
{
	while (file_compact(stream))
		CHECK_FOR_INTERRUPTS();
	while (file_can_truncate(stream))
	{
		if (!ConditionalLockRelation(stream->rel, AccessExclusiveLock))
			return false;
		file_truncate(stream);
		UnlockRelation(stream->rel, AccessExclusiveLock);

		/* Views do not queue for the lock, so they need a time without it. */
		pause_usecs(PATIENCE_MS * 1000L);
	}
	return true;
}

static bool
tidy(Stream *stream, TidyExtent extent)
{
	bool at_once = extent >= TIDY_AT_ONCE;
	bool done = extent == TIDY_BLANKING || !file_is_oversized(stream) ||
				shrink_file(stream);

	if (scrub_trimmed_is_due(stream))
		scrub_trimmed(stream);
	if (at_once)
		scrub_unfinished(stream);
	while (scrub_evicted(stream) && at_once)
		CHECK_FOR_INTERRUPTS();
	return done;
}

/* Others are waiting for the lock, so this takes a few milliseconds. */
static bool
step_under_lock(Stream *stream)
{
	if (file_is_oversized(stream) && file_can_truncate(stream))
		file_truncate(stream);
	return !file_is_oversized(stream) || !file_can_truncate(stream);
}

/*
 * Does next to nothing if the stream is as it was last time.  Returns false if
 * work is left that takes the exclusive lock.  Only from TIDY_AT_ONCE on does a
 * user see an error, so otherwise that is kept for an alert.
 */
bool
tidy_stream(Stream *stream, TidyExtent extent)
{
	bool done;

	PG_TRY();
	{
		done = extent == TIDY_LOCKED_STEP ? step_under_lock(stream)
										  : tidy(stream, extent);
	}
	PG_CATCH();
	{
		if (extent < TIDY_AT_ONCE)
			scrub_note_outcome(stream, geterrcode());
		PG_RE_THROW();
	}
	PG_END_TRY();
	scrub_note_outcome(stream, ERRCODE_SUCCESSFUL_COMPLETION);
	return done;
}

/* Even a stream that nobody uses is now and then locked by the sampler. */
void
tidy_for_vacuum(Stream *stream)
{
	int with_queue = 0;

	for (int tries = 1; !tidy_stream(stream, TIDY_WITHOUT_WAITING); tries++)
	{
		with_queue +=
			LockHasWaitersRelation(stream->rel, ShareUpdateExclusiveLock);
		if (tries == VACUUM_TRIES || with_queue == VACUUM_TRIES_WITH_QUEUE)
			break;
		pause_usecs(VACUUM_PAUSE_MS * 1000L);
	}
}
