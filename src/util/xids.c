/*
 * xids.c
 *	  Transaction ids: with their epochs, and of those who have a lock.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/twophase.h"
#include "storage/proc.h"
#include "util/xids.h"

/* A recent id with its epoch, or 0 for one that is not a transaction's. */
uint64
xid_widen(TransactionId xid)
{
	uint64 next = U64FromFullTransactionId(ReadNextFullTransactionId());

	return TransactionIdIsNormal(xid) ? next - (uint32) ((uint32) next - xid)
									  : 0;
}

/*
 * The ids of other transactions that have a lock in any mode, as integers.  It
 * may also list some that have just ended or begun.
 *
 * A prepared transaction has an entry after those of the processes, which is
 * filled in before its process moves on.  So reading in this order misses none.
 */
List *
xids_with_lock(const LOCKTAG *tag, bool only_prepared)
{
	uint32 processes = ProcGlobal->allProcCount;
	List *xids = NIL;
	int count;
	VirtualTransactionId *holders =
		GetLockConflicts(tag, AccessExclusiveLock, &count);

	for (uint32 i = only_prepared ? processes : 0;
		 count > 0 && i < processes + max_prepared_xacts; i++)
	{
		const PGPROC *proc = &ProcGlobal->allProcs[i];
		VirtualTransactionId running;

		pg_read_barrier();
		GET_VXID_FROM_PGPROC(running, *proc);
		for (int j = 0; j < count; j++)
			if (VirtualTransactionIdEquals(running, holders[j]))
				xids = list_append_unique_int(xids, (int) proc->xid);
	}
	return list_delete_int(xids, InvalidTransactionId);
}
