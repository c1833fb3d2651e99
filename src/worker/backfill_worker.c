/*
 * backfill_worker.c
 *	  The process that runs backfills for auto_backfill.
 *
 * The server has one at a time.  It becomes the role that asked, gives a table
 * a turn of about a second, and ends.  So tables take turns, and the place that
 * it leaves goes first to any handler, timer or sampler that has waited.
 */
#include "postgres.h"

#include "access/xact.h"
#include "backfill/backfill.h"
#include "storage/ipc.h"
#include "catalog/restoring.h"
#include "consumer/definition.h"
#include "handler/role.h"
#include "migration/capture_table.h"
#include "migration/coverage.h"
#include "migration/errands.h"
#include "migration/need.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/lmgr.h"
#include "util/background.h"
#include "util/catalog_rows.h"
#include "util/fault.h"
#include "utils/acl.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "worker/backfill_worker.h"

#define TURN_MS 1000

/* After a turn that got nowhere, or for which there was no place. */
#define RETRY_MS 1000

/* A turn runs its table's expressions, which may never return. */
#define LONGEST_TURN_MS 30000

/* In the launcher. */
static BackgroundWorkerHandle *handle;
static int64 started_at;
static bool has_errand; /* it has chosen one, and found no place */

/* May the server run the table's backfills now? */
static bool
is_served(Feed feed)
{
	return feed_backfill_role(feed) != NULL &&
		   !restoring_may_go_on(feed.stream, true);
}

/* And does it owe one? */
static bool
is_owed(Feed feed, Need *need)
{
	return is_served(feed) && need_first(feed, need);
}

/* For a sampler: queue those of a stream's tables that the server owes one. */
void
backfill_worker_review(Oid stream)
{
	ListCell *cell;

	foreach(cell, feed_list(stream))
	{
		Feed feed = *(Feed *) lfirst(cell);

		if (!is_served(feed))
			continue;
		coverage_note_emptied(feed);
		if (need_first(feed, &(Need){0}))
			errands_add_at_commit(feed);
	}
}

/* In the launcher. */
bool
backfill_worker_is_running(void)
{
	if (handle != NULL && background_has_ended(handle))
		handle = NULL;
	return handle != NULL;
}

/*
 * In the launcher, after it has started all else.  Returns how long it may
 * sleep if nothing wakes it.
 */
long
backfill_worker_start(long longest_nap_ms)
{
	if (handle != NULL)
	{
		if (background_clock_ms() - started_at > LONGEST_TURN_MS)
			TerminateBackgroundWorker(handle);
		return Min(longest_nap_ms, TURN_MS);
	}
	while (!has_errand && errands_choose(&longest_nap_ms))
		has_errand = background_can_connect(errands_chosen().database);
	if (!has_errand)
		return longest_nap_ms;
	handle = background_start("backfill", "sr_backfill_main", (Datum) 0);
	started_at = background_clock_ms();
	has_errand = handle == NULL;
	return Min(longest_nap_ms, RETRY_MS);
}

/* Memory that outlasts transactions is the current one between steps. */
static void
begin_transaction(void)
{
	role_begin_transaction();
	if (!background_hold_extension())
		proc_exit(0);
	MemoryContextSwitchTo(TopMemoryContext);
}

static void
next_transaction(void)
{
	role_commit_transaction();
	begin_transaction();
}

/* Has the partition or the consumer gone? */
static bool
is_moot(Feed feed, Need need)
{
	Definition def;

	if (need.consumer != NULL)
		return !definition_find(feed.stream, need.consumer, &def);
	return OidIsValid(need.partition) &&
		   !list_member_oid(table_with_partitions(feed.table, NoLock),
							need.partition);
}

/* Begins and ends in a transaction. */
static BackfillOutcome
take_turn(Feed feed)
{
	BackfillOrder order = {feed, .turn_ms = TURN_MS,
						   .next_transaction = next_transaction};
	Need need;
	char *role;
	Oid role_oid;

	/* Either could otherwise be dropped between two looks at the catalogs. */
	if (!ConditionalLockRelationOid(feed.table, AccessShareLock) ||
		!ConditionalLockRelationOid(feed.stream, AccessShareLock))
		ereport(ERROR, (errcode(ERRCODE_LOCK_NOT_AVAILABLE),
						errmsg("the table or its stream is locked")));
	if ((role = feed_backfill_role(feed)) == NULL || !is_owed(feed, &need))
		return BACKFILL_DONE;
	FAULT_POINT("backfill_turn");
	order.stream_name = get_rel_name(feed.stream);
	if (is_moot(feed, need))
	{
		need_forget(feed, need);
		return BACKFILL_DONE;
	}
	role_oid = get_role_oid(role, false);
	pgstat_report_activity(
		STATE_RUNNING,
		psprintf("backfill of %s", qualified_table_name(feed.table)));
	role_commit_transaction();
	role_assume(role_oid);
	background_set_for_writing();
	begin_transaction();

	capture_table_check(feed.table);
	order.consumer = need.consumer;
	if (OidIsValid(need.partition))
		backfill_narrow_to(&order, need.partition);
	return backfill_run(&order);
}

/* Log the error, and keep it for the view.  A sampler brings the next try. */
static void
note_failure(Feed feed)
{
	ErrorData *error;

	HOLD_INTERRUPTS();
	MemoryContextSwitchTo(TopMemoryContext);
	error = CopyErrorData();
	if (error->sqlerrcode != ERRCODE_LOCK_NOT_AVAILABLE)
		EmitErrorReport();
	role_abort_transaction();
	FlushErrorState();
	RESUME_INTERRUPTS();

	begin_transaction();
	if (error->sqlerrcode == ERRCODE_LOCK_NOT_AVAILABLE)
		errands_add(feed, RETRY_MS);
	else
		feed_note_failure(feed, error->message);
	role_commit_transaction();
}

void
sr_backfill_main(Datum arg)
{
	Errand errand = errands_chosen();

	background_connect(errand.database);
	background_set_for_writing();
	PG_TRY();
	{
		BackfillOutcome outcome;

		begin_transaction();
		outcome = take_turn(errand.feed);
		feed_note_failure(errand.feed, NULL);
		if (outcome == BACKFILL_HELD_UP || outcome == BACKFILL_TAKEN)
			errands_add(errand.feed, RETRY_MS);
		else if (is_owed(errand.feed, &(Need){0}))
			errands_add_at_commit(errand.feed);
		role_commit_transaction();
	}
	PG_CATCH();
	{
		note_failure(errand.feed);
	}
	PG_END_TRY();
}
