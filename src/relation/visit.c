/*
 * visit.c
 *	  Looking at one stream among many.
 *
 * A visit holds its stream's lock only while it lasts, so any number of them
 * fit the lock table.  A stream that is damaged, or has no slot, is reported
 * by a warning, so that it does not blind the monitoring of the others.
 */
#include "postgres.h"

#include "access/xact.h"
#include "storage/lmgr.h"
#include "relation/visit.h"
#include "utils/lsyscache.h"
#include "utils/resowner.h"

static void
open_and_visit(Oid relid, Visitor visitor, void *arg)
{
	Stream stream;

	stream_open_locked(&stream, relid);
	visitor(&stream, arg);
	stream_close(&stream);
}

static bool
try_visit(Oid relid, Visitor visitor, void *arg)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		open_and_visit(relid, visitor, arg);
		ReleaseCurrentSubTransaction();
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		error = CopyErrorData();
		FlushErrorState();
		RollbackAndReleaseCurrentSubTransaction();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(context);
	CurrentResourceOwner = owner;

	if (error == NULL)
		return true;
	if (error->sqlerrcode != ERRCODE_DATA_CORRUPTED &&
		error->sqlerrcode != ERRCODE_CONFIGURATION_LIMIT_EXCEEDED)
		ReThrowError(error);
	ereport(WARNING, (errcode(error->sqlerrcode),
					  errmsg("leaving out stream \"%s\": %s",
							 get_rel_name(relid), error->message),
					  error->detail ? errdetail("%s", error->detail) : 0,
					  error->hint ? errhint("%s", error->hint) : 0));
	return false;
}

/*
 * Checks no rights.  False if relid is no stream, if it was left out, or if
 * it is locked and the caller would not wait.
 */
bool
visit_stream(Oid relid, bool wait, Visitor visitor, void *arg)
{
	bool visited;

	if (wait)
		LockRelationOid(relid, AccessShareLock);
	else if (!ConditionalLockRelationOid(relid, AccessShareLock))
		return false;
	visited = relid_is_stream(relid) && try_visit(relid, visitor, arg);
	UnlockRelationOid(relid, AccessShareLock);
	return visited;
}
