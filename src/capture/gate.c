/*
 * gate.c
 *	  Keeping a backfill's rows ahead of newer changes to them.
 *
 * A backfill locks no row, so a writer can change one that it has just read.
 * Every transaction with captured changes passes the stream's gate before it
 * stores them.  A backfill closes the gate, looks once more at its rows,
 * stores them, and opens it.  A writer that changes a row after that look is
 * then behind it in the stream.  One that did so before has left its mark on
 * the row, and has either passed already or will come later; to tell which,
 * each holds a second lock from the gate to the end of its commit.
 *
 * Whoever has closed the gate waits for nothing without a time limit, so the
 * gate is in no deadlock.  Writers poll it, so that lock_timeout cannot fail
 * them.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/resowner.h"

#include "capture/gate.h"

#define POLL_USECS 100

/* How many polls, about 100 ms, a backfill may keep writers waiting for others.
 */
#define DRAIN_POLLS 600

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

/* Takes the lock if it is free, or else sleeps a little and returns false. */
static bool
poll_lock(const LOCKTAG *tag, LOCKMODE mode)
{
	if (LockAcquire(tag, mode, false, true) != LOCKACQUIRE_NOT_AVAIL)
		return true;
	CHECK_FOR_INTERRUPTS();
	pg_usleep(POLL_USECS);
	return false;
}

/* For a writer, at commit, before its events are stored. */
void
gate_pass(Oid stream)
{
	LOCKTAG gate = tag_of(stream, LOCK_GATE);
	LOCKTAG passed = tag_of(stream, LOCK_PASSED);

	while (!poll_lock(&gate, ShareLock))
		continue;
	LockAcquire(&passed, ShareLock, false, false);
	LockRelease(&gate, ShareLock, false);
}

/* The gate stays closed until this transaction has stored its events. */
void
gate_close(Oid stream)
{
	LOCKTAG gate = tag_of(stream, LOCK_GATE);
	ResourceOwner owner = CurrentResourceOwner;

	CurrentResourceOwner = TopTransactionResourceOwner;
	LockAcquire(&gate, ExclusiveLock, false, false);
	CurrentResourceOwner = owner;
	closed_stream = stream;
}

/*
 * With the gate closed, waits for the writers that have passed it to end.
 * Returns false if one is slow to, as when it waits for a standby.
 */
bool
gate_drain(Oid stream)
{
	LOCKTAG passed = tag_of(stream, LOCK_PASSED);

	Assert(closed_stream == stream);
	for (int i = 0; i < DRAIN_POLLS; i++)
	{
		if (poll_lock(&passed, ExclusiveLock))
			return LockRelease(&passed, ExclusiveLock, false);
	}
	return false;
}

/* Waits for the writers that have passed by now, and holds up no others. */
void
gate_await_passed(Oid stream)
{
	WaitForLockers(tag_of(stream, LOCK_PASSED), ExclusiveLock, false);
}

/* Writers need not wait for the backfill's commit to reach the disk. */
static void
open_gate(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_PRE_COMMIT && OidIsValid(closed_stream))
	{
		LOCKTAG gate = tag_of(closed_stream, LOCK_GATE);

		LockRelease(&gate, ExclusiveLock, false);
	}
	closed_stream = InvalidOid;
}

/* Callbacks run newest first, so call this before commit_register_callbacks. */
void
gate_register_opener(void)
{
	RegisterXactCallback(open_gate, NULL);
}
