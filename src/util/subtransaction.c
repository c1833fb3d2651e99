/*
 * subtransaction.c
 *	  Running code whose failure the caller means to survive.
 */
#include "postgres.h"

#include "access/xact.h"
#include "miscadmin.h"
#include "util/subtransaction.h"
#include "utils/guc.h"
#include "utils/resowner.h"

/*
 * Returns the work's error, or NULL if it had none.  The caller rethrows those
 * that it does not expect.  The work runs, and its error is
 * allocated, in the caller's memory context.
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

/*
 * For a cast or an expression that may fail on a value without failing the
 * write.  Returns whether it succeeded.  A cancel or a deadlock is not the
 * value's fault, and is passed on.
 */
bool
subtransaction_attempt(void (*work)(void *), void *arg)
{
	ErrorData *error = subtransaction_run(work, arg);
	int category = error ? ERRCODE_TO_CATEGORY(error->sqlerrcode) : 0;

	if (category == ERRCODE_OPERATOR_INTERVENTION ||
		category == ERRCODE_TRANSACTION_ROLLBACK)
		ReThrowError(error);
	return error == NULL;
}

/*
 * Do an Impatient's work under its lock_timeout.  The server can only end a
 * wait for a lock with an error, so this is work for one of the functions
 * above, whose rollback also puts lock_timeout back.
 */
void
run_impatiently(void *impatient)
{
	const Impatient *job = impatient;
	int level = NewGUCNestLevel();

	Assert(IsSubTransaction());
	set_config_option("lock_timeout", psprintf("%ld", job->patience_ms),
					  PGC_USERSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0,
					  false);
	job->work(job->arg);

	/* The time may have run out just as a lock was granted. */
	CHECK_FOR_INTERRUPTS();
	AtEOXact_GUC(true, level);
}
