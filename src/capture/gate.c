/*
 * gate.c
 *	  Keeping a backfill's rows ahead of newer changes to them.
 *
 * A backfill locks no row, so a writer can change one that it has just read,
 * and the stale copy must not follow that change in the stream.  The gate is a
 * lock that every transaction with captured changes takes in share mode, and
 * releases, before it stores them.  A backfill takes it exclusively, checks its
 * rows again, stores them, and releases it.  A writer that changes a row after
 * the check is therefore stored later.  One that did so before shows as the
 * row's xmax, and may have passed the gate already.  To let the backfill tell,
 * each writer holds a second lock from the gate to the end of its commit.
 *
 * Every writer of the stream's tables waits while the gate is closed.  So it is
 * closed only by a transaction that runs no user's code, and that waits for no
 * other transaction meanwhile.  Both locks are the server's, so a wait for them
 * obeys lock_timeout and is known to the deadlock detector.
 */
#include "postgres.h"

#include "access/xact.h"
#include "capture/gate.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "util/xids.h"
#include "utils/resowner.h"

typedef enum GateLock
{
	LOCK_GATE = 1,
	LOCK_PASSED
} GateLock;

static Oid closed_stream;

/* No catalog has a stream's OID, so no real object has this tag. */
static LOCKTAG
tag_of(Oid stream, GateLock lock)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, stream, InvalidOid, lock);
	return tag;
}

/* For a writer, at commit, before its events are stored. */
void
gate_pass(Oid stream)
{
	LOCKTAG gate = tag_of(stream, LOCK_GATE);
	LOCKTAG passed = tag_of(stream, LOCK_PASSED);

	LockAcquire(&gate, ShareLock, false, false);
	LockAcquire(&passed, ShareLock, false, false);
	LockRelease(&gate, ShareLock, false);
}

/* Keeps writers waiting until gate_open, or until our own events are stored. */
void
gate_close(Oid stream)
{
	LOCKTAG gate = tag_of(stream, LOCK_GATE);
	ResourceOwner owner = CurrentResourceOwner;

	Assert(!OidIsValid(closed_stream));
	CurrentResourceOwner = TopTransactionResourceOwner;
	LockAcquire(&gate, ExclusiveLock, false, false);
	CurrentResourceOwner = owner;
	closed_stream = stream;
}

/* Opens the gate that this transaction has closed, if any. */
void
gate_open(void)
{
	LOCKTAG gate = tag_of(closed_stream, LOCK_GATE);
	ResourceOwner owner = CurrentResourceOwner;

	if (!OidIsValid(closed_stream))
		return;
	CurrentResourceOwner = TopTransactionResourceOwner;
	LockRelease(&gate, ExclusiveLock, false);
	CurrentResourceOwner = owner;
	closed_stream = InvalidOid;
}

/*
 * The ids of the transactions that have passed the gate and are still
 * committing, or prepared.  While it is closed, no other joins them.
 */
List *
gate_list_passed(Oid stream)
{
	LOCKTAG passed = tag_of(stream, LOCK_PASSED);

	return xids_with_lock(&passed, false);
}

/* An abort releases the gate's lock with all others. */
void
gate_end_transaction(void)
{
	closed_stream = InvalidOid;
}
