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
 *
 * While the server has no gate closed, a writer takes neither lock.  It only
 * notes the stream in its place in shared memory, where the backfill looks too.
 */
#include "postgres.h"

#include "access/xact.h"
#include "capture/gate.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "storage/shmem.h"
#include "util/xids.h"
#include "utils/resowner.h"

typedef enum GateLock
{
	LOCK_GATE = 1,
	LOCK_PASSED
} GateLock;

/* Each has a cache line of its own. */
typedef union GateWord
{
	pg_atomic_uint64 value;
	char padding[PG_CACHE_LINE_SIZE];
} GateWord;

static GateWord *closed_gates; /* how many there are */
static GateWord *passed_by;	   /* for each backend, a GateName or 0 */

#define GateName(stream) ((uint64) MyDatabaseId << 32 | (stream))
#define MyPassed() (&passed_by[MyProc - ProcGlobal->allProcs].value)

static Oid closed_stream;
static bool has_noted;

/* For shmem_request_hook. */
void
gate_request_shmem(void)
{
	RequestAddinShmemSpace((1 + MaxBackends) * sizeof(GateWord));
}

/* For shmem_startup_hook. */
void
gate_init_shmem(void)
{
	bool found;

	closed_gates = ShmemInitStruct(
		"stream_ring gates", (1 + MaxBackends) * sizeof(GateWord), &found);
	passed_by = closed_gates + 1;
	for (int i = 0; !found && i <= MaxBackends; i++)
		pg_atomic_init_u64(&closed_gates[i].value, 0);
}

/* No catalog has a stream's OID, so no real object has this tag. */
static LOCKTAG
tag_of(Oid stream, GateLock lock)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, stream, InvalidOid, lock);
	return tag;
}

/*
 * The exchange is a full barrier, as is the addition in gate_close.  So either
 * the writer sees the count, or the backfill sees the note.
 */
static bool
pass_without_locks(Oid stream)
{
	if (has_noted)
		return false;
	pg_atomic_exchange_u64(MyPassed(), GateName(stream));
	has_noted = pg_atomic_read_u64(&closed_gates->value) == 0;
	if (!has_noted)
		pg_atomic_write_u64(MyPassed(), 0);
	return has_noted;
}

/*
 * For a writer, before its events are stored.  Only locks outlast a PREPARE.
 */
void
gate_pass(Oid stream, bool preparing)
{
	LOCKTAG gate = tag_of(stream, LOCK_GATE);
	LOCKTAG passed = tag_of(stream, LOCK_PASSED);

	if (!preparing && pass_without_locks(stream))
		return;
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
	pg_atomic_fetch_add_u64(&closed_gates->value, 1);
}

static void
forget_closed(void)
{
	if (OidIsValid(closed_stream))
		pg_atomic_fetch_sub_u64(&closed_gates->value, 1);
	closed_stream = InvalidOid;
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
	forget_closed();
}

/*
 * The ids of the transactions that have passed the gate and are still
 * committing, or prepared.  While it is closed, no other joins them.
 */
List *
gate_list_passed(Oid stream)
{
	LOCKTAG passed = tag_of(stream, LOCK_PASSED);
	List *xids = xids_with_lock(&passed, false);

	for (int i = 0; i < MaxBackends; i++)
	{
		TransactionId xid;

		if (pg_atomic_read_u64(&passed_by[i].value) != GateName(stream))
			continue;
		pg_read_barrier();
		xid = ProcGlobal->allProcs[i].xid;

		/* Or else the id may be its next transaction's, which may be long. */
		pg_read_barrier();
		if (pg_atomic_read_u64(&passed_by[i].value) == GateName(stream))
			xids = list_append_unique_int(xids, (int) xid);
	}
	return list_delete_int(xids, InvalidTransactionId);
}

/* An abort releases the gate's lock with all others. */
void
gate_end_transaction(void)
{
	forget_closed();
	if (has_noted)
		pg_atomic_exchange_u64(MyPassed(), 0);
	has_noted = false;
}
