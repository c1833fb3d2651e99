/*
 * locks.c
 *	  How migrations and backfills wait for what others have locked.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_inherits.h"
#include "migration/locks.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "util/catalog_rows.h"
#include "util/subtransaction.h"
#include "utils/lsyscache.h"
#include "utils/timestamp.h"

/* Work that takes less than this is taken not to have waited. */
#define UNNOTICED_MS 10

/* An attempt to lock the writers of several tables out. */
typedef struct LockOut
{
	List *tables;
	int reached; /* the index of the one that it is waiting for */
	long patience_ms;
} LockOut;

/*
 * Returns false, with the work undone, if it fails or would have to wait for a
 * lock for longer than *patience_ms.  The time that it waits is taken off that.
 */
bool
locks_try_briefly(long *patience_ms, void (*work)(void *), void *arg)
{
	Impatient impatient = {work, arg, Max(*patience_ms, 1)};
	TimestampTz start = GetCurrentTimestamp();
	long spent_ms;
	bool done;

	if (LockTimeout > 0)
		impatient.patience_ms = Min(impatient.patience_ms, LockTimeout);
	done = subtransaction_try(run_impatiently, &impatient);
	spent_ms = TimestampDifferenceMilliseconds(start, GetCurrentTimestamp());
	if (!done || spent_ms >= UNNOTICED_MS)
		*patience_ms -= spent_ms;
	return done;
}

/* Takes a pointer to a table's OID. */
void
locks_keep_writers_out(void *relid)
{
	Oid table = *(Oid *) relid;

	LockRelationOid(table, ShareRowExclusiveLock);
	table_with_partitions(table, ShareRowExclusiveLock);
}

static void
lock_out_the_rest(void *arg)
{
	LockOut *attempt = arg;

	for (int i = 1; i < list_length(attempt->tables); i++)
	{
		attempt->reached = i;
		locks_keep_writers_out(&lfirst_oid(list_nth_cell(attempt->tables, i)));
	}
}

/* For subtransaction_run.  Only the first table is waited for without limit. */
static void
try_lock_out(void *arg)
{
	LockOut *attempt = arg;

	attempt->reached = 0;
	locks_keep_writers_out(&lfirst_oid(list_head(attempt->tables)));
	run_impatiently(
		&(Impatient){lock_out_the_rest, attempt, attempt->patience_ms});
}

/*
 * A writer that has one of the tables may be about to want another that is
 * locked already.  So before that counts as a deadlock, this lets go of them
 * all, and starts again with the one that was busy.  It grows more patient, or
 * long writers could keep it out for ever.
 */
void
locks_keep_writers_out_of_all(List *tables)
{
	LockOut attempt = {tables, .patience_ms = DeadlockTimeout / 10 + 1};
	ErrorData *error;

	while (tables != NIL &&
		   (error = subtransaction_run(try_lock_out, &attempt)) != NULL)
	{
		Oid busy;

		if (attempt.reached == 0 ||
			error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE)
			ReThrowError(error);
		busy = list_nth_oid(attempt.tables, attempt.reached);
		attempt.tables = lcons_oid(busy, list_delete_oid(attempt.tables, busy));
		attempt.patience_ms = Min(attempt.patience_ms, PG_INT32_MAX / 2) * 2;
	}
}
