/*
 * subtransaction.c
 *	  Running code whose failure the caller means to survive.
 */
#include "postgres.h"

#include "access/xact.h"
#include "util/subtransaction.h"
#include "utils/resowner.h"

/*
 * Returns the work's error, or NULL if it had none.  The caller rethrows those
 * that it does not expect.  Both are allocated in the caller's context.
 */
ErrorData *
subtransaction_run(void (*work)(void *), void *arg)
{
	MemoryContext context = CurrentMemoryContext;
	ResourceOwner owner = CurrentResourceOwner;
	ErrorData *volatile error = NULL;

	BeginInternalSubTransaction(NULL);
	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		work(arg);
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
	return error;
}

/*
 * For work that may be left undone.  Returns whether it succeeded, and logs its
 * error if not.  A cancel is meant for the whole statement, and is passed on.
 */
bool
subtransaction_try(void (*work)(void *), void *arg)
{
	ErrorData *error = subtransaction_run(work, arg);

	if (error == NULL)
		return true;
	if (ERRCODE_TO_CATEGORY(error->sqlerrcode) == ERRCODE_OPERATOR_INTERVENTION)
		ReThrowError(error);
	error->elevel = LOG_SERVER_ONLY;
	ThrowErrorData(error);
	return false;
}
