/*
 * attempt.c
 *	  Running code that may fail on a value, without failing the write.
 *
 * A cast or an expression may do anything, so only a subtransaction can undo
 * it.  One that writes nothing takes no transaction id.
 */
#include "postgres.h"

#include "access/xact.h"
#include "utils/resowner.h"

#include "row_json/attempt.h"

/* A cancel or a deadlock comes from outside, and says nothing about the value.
 */
static bool
is_about_the_value(const ErrorData *error)
{
	int category = ERRCODE_TO_CATEGORY(error->sqlerrcode);

	return category != ERRCODE_OPERATOR_INTERVENTION &&
		   category != ERRCODE_TRANSACTION_ROLLBACK;
}

/* Returns whether the work succeeded.  It allocates in the caller's context. */
bool
attempt(void (*work)(void *), void *arg)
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

	if (error != NULL && !is_about_the_value(error))
		ReThrowError(error);
	return error == NULL;
}
