/*
 * attempt.c
 *	  Running code that may fail on a value, without failing the write.
 *
 * A cast or an expression may do anything, so only a subtransaction can undo
 * it.  One that writes nothing takes no transaction id.
 */
#include "postgres.h"

#include "row_json/attempt.h"
#include "util/subtransaction.h"

/* A cancel or a deadlock is not the value's fault, and must fail the write. */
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
	ErrorData *error = subtransaction_run(work, arg);

	if (error != NULL && !is_about_the_value(error))
		ReThrowError(error);
	return error == NULL;
}
