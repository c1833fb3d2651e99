/*
 * tidy.c
 *	  Giving back the disk, and blanking the bytes, that a stream no longer
 *	  uses.
 *
 * Most of that excludes nobody.  But changing the tail's batch, or cutting a
 * file short, takes the relation's exclusive lock, as it does when VACUUM
 * shortens a table.  VACUUM only tries for the lock, and would never get it on
 * a stream that is always being published to.  This queues for it, but only
 * behind transactions that have shown themselves to be short, and only for a
 * moment, since everyone else queues behind it in turn.
 */
#include "postgres.h"

#include "access/xact.h"
#include "commands/tablecmds.h"
#include "log/file.h"
#include "log/scrub.h"
#include "miscadmin.h"
#include "relation/tidy.h"
#include "storage/lmgr.h"
#include "storage/lock.h"
#include "util/pause.h"
#include "util/subtransaction.h"
#include "utils/guc.h"
#include "utils/resowner.h"

#define PATIENCE_MS 30

/* Have all who hold a lock on the relation now ended, a little later? */
static bool
holders_are_short(Relation rel)
{
	LOCKTAG tag;
	int count;
	VirtualTransactionId *holders;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, RelationGetRelid(rel));
	holders = GetLockConflicts(&tag, AccessExclusiveLock, &count);
	pause_usecs(PATIENCE_MS * 1000L);
	while (count > 0 && VirtualXactLock(holders[count - 1], false))
		count--;
	pfree(holders);
	return count == 0;
}

static void
lock_or_time_out(void *rel)
{
	int level = NewGUCNestLevel();

	set_config_option("lock_timeout", CppAsString2(PATIENCE_MS), PGC_USERSET,
					  PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
	LockRelation(rel, AccessExclusiveLock);
	AtEOXact_GUC(true, level);
}

/* The server can only end a wait for a lock with an error. */
static bool
lock_within_patience(Relation rel)
{
	ErrorData *error = subtransaction_run(lock_or_time_out, rel);

	if (error != NULL && error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE)
		ReThrowError(error);
	return error == NULL;
}

/* Run a step with the relation to itself.  False if others are using it for
 * long. */
static bool
run_alone(Stream *stream, void (*step)(Stream *stream))
{
	ResourceOwner owner = CurrentResourceOwner;
	bool locked;

	/* A subtransaction leaves its lock to this owner. */
	CurrentResourceOwner = CurTransactionResourceOwner;
	locked =
		ConditionalLockRelation(stream->rel, AccessExclusiveLock) ||
		(holders_are_short(stream->rel) && lock_within_patience(stream->rel));
	if (locked)
	{
		step(stream);
		UnlockRelation(stream->rel, AccessExclusiveLock);
	}
	CurrentResourceOwner = owner;
	return locked;
}

static void
shrink_file(Stream *stream)
{
	while (file_compact(stream))
		CHECK_FOR_INTERRUPTS();
	while (file_can_truncate(stream) && run_alone(stream, file_truncate))
	{
		/* Views do not queue for the lock, so they need a time without it. */
		pause_usecs(PATIENCE_MS * 1000L);
	}
}

static void
tidy(Stream *stream, bool at_once)
{
	if (file_is_oversized(stream))
		shrink_file(stream);
	if (scrub_trimmed_is_due(stream))
	{
		/* No lock keeps out the session's own scans, and batches may move. */
		if (at_once)
		{
			CheckTableNotInUse(stream->rel, "scrub");
			LockRelation(stream->rel, AccessExclusiveLock);
		}
		run_alone(stream, scrub_trimmed);
	}
	if (at_once)
		scrub_unfinished(stream);
	while (scrub_evicted(stream) && at_once)
		CHECK_FOR_INTERRUPTS();
}

/*
 * Does as much as can be done now, and next to nothing if the stream is as it
 * was last time.  With at_once it does all of the blanking, and waits if it
 * must.  Otherwise no user sees an error, so that is kept for an alert.
 */
void
tidy_stream(Stream *stream, bool at_once)
{
	PG_TRY();
	{
		tidy(stream, at_once);
	}
	PG_CATCH();
	{
		if (!at_once)
			scrub_note_outcome(stream, geterrcode());
		PG_RE_THROW();
	}
	PG_END_TRY();
	scrub_note_outcome(stream, ERRCODE_SUCCESSFUL_COMPLETION);
}
