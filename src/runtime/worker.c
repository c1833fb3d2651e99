/*
 * worker.c
 *	  The background processes.
 *
 * The launcher is connected to no database.  Each period it starts a sampler
 * in each database that has streams, one after another.  A sampler lives for
 * one visit, so it does not keep a database from being dropped or copied.
 * Every database gets one visit to learn whether it has streams.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "postmaster/interrupt.h"
#include "storage/latch.h"
#include "runtime/sample.h"
#include "runtime/worker.h"
#include "tcop/tcopprot.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "util/compat.h"

#define RESTART_SECONDS 5

int worker_sample_seconds;

static BackgroundWorker
describe_worker(const char *name, const char *function, int restart_seconds)
{
	BackgroundWorker worker = {.bgw_flags =
								   BGWORKER_SHMEM_ACCESS |
								   BGWORKER_BACKEND_DATABASE_CONNECTION,
							   .bgw_start_time = BgWorkerStart_ConsistentState,
							   .bgw_restart_time = restart_seconds,
							   .bgw_library_name = "stream_ring"};

	strlcpy(worker.bgw_name, name, sizeof(worker.bgw_name));
	strlcpy(worker.bgw_type, name, sizeof(worker.bgw_type));
	strlcpy(worker.bgw_function_name, function,
			sizeof(worker.bgw_function_name));
	return worker;
}

void
worker_register(void)
{
	BackgroundWorker worker = describe_worker(
		"stream_ring launcher", "sr_launcher_main", RESTART_SECONDS);

	RegisterBackgroundWorker(&worker);
}

void
sr_sampler_main(Datum arg)
{
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnectionByOid(DatumGetObjectId(arg), InvalidOid,
											  0);

	/* The database's owner may have set any of these. */
	SetConfigOption("search_path", "pg_catalog, pg_temp", PGC_SUSET,
					PGC_S_OVERRIDE);
	SetConfigOption("default_transaction_isolation", "read committed",
					PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("default_transaction_read_only", "off", PGC_SUSET,
					PGC_S_OVERRIDE);
	SetConfigOption("synchronous_commit", "local", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("lock_timeout", "200ms", PGC_SUSET, PGC_S_OVERRIDE);
	SetConfigOption("jit", "off", PGC_SUSET, PGC_S_OVERRIDE);

	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	sample_database();
	PopActiveSnapshot();
	CommitTransactionCommand();
}

/* Returns false if the server had no worker to spare. */
static bool
visit(Oid database)
{
	BackgroundWorker worker = describe_worker(
		"stream_ring sampler", "sr_sampler_main", BGW_NEVER_RESTART);
	BackgroundWorkerHandle *handle;

	worker.bgw_main_arg = ObjectIdGetDatum(database);
	worker.bgw_notify_pid = MyProcPid;
	if (!RegisterDynamicBackgroundWorker(&worker, &handle))
		return false;
	WaitForBackgroundWorkerShutdown(handle);
	return true;
}

static void
list_databases(List **existing, List **connectable)
{
	MemoryContext context = CurrentMemoryContext;
	Relation catalog;
	TableScanDesc scan;
	HeapTuple tuple;

	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	catalog = table_open(DatabaseRelationId, AccessShareLock);
	scan = table_beginscan_catalog(catalog, 0, NULL);
	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_database database = (Form_pg_database) GETSTRUCT(tuple);
		MemoryContext old = MemoryContextSwitchTo(context);

		/* A limit below -1 marks one that is half dropped. */
		*existing = lappend_oid(*existing, database->oid);
		if (database->datallowconn && database->datconnlimit >= -1)
			*connectable = lappend_oid(*connectable, database->oid);
		MemoryContextSwitchTo(old);
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
	PopActiveSnapshot();
	CommitTransactionCommand();
	MemoryContextSwitchTo(context);
}

/* Takes and returns the databases that have had their first visit. */
static List *
visit_databases(List *known)
{
	static bool starved;

	/* In this order, or a new database's streams could look orphaned. */
	List *in_use = registry_list(InvalidOid);
	List *existing = NIL;
	List *connectable = NIL;
	List *visited = NIL;
	ListCell *cell;

	list_databases(&existing, &connectable);
	foreach(cell, list_difference_oid(in_use, existing))
		registry_remove_database(lfirst_oid(cell));

	foreach(cell, connectable)
	{
		Oid database = lfirst_oid(cell);

		if (list_member_oid(in_use, database) ||
			!list_member_oid(known, database))
		{
			bool was_starved = starved;

			starved = !visit(database);
			if (starved && !was_starved)
				ereport(
					WARNING,
					(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
					 errmsg("no background worker is free to sample streams"),
					 errdetail(
						 "depth_history and the logging of alerts pause until one is."),
					 errhint("Raise max_worker_processes.")));
			if (starved)
				continue;
		}
		visited = lappend_oid(visited, database);
	}
	return visited;
}

void
sr_launcher_main(Datum arg)
{
	MemoryContext context = AllocSetContextCreate(
		TopMemoryContext, "stream_ring launcher", ALLOCSET_DEFAULT_SIZES);
	List *known = NIL;
	TimestampTz last_round = 0;
	bool standby = false;
	uint32 wait_event;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	SetConfigOption("default_transaction_isolation", "read committed",
					PGC_SUSET, PGC_S_OVERRIDE);
	wait_event = compat_wait_event("StreamRingLauncherMain");

	for (;;)
	{
		TimestampTz now = GetCurrentTimestamp();
		int64 period = worker_sample_seconds * USECS_PER_SEC;

		if (now >= last_round + period || now < last_round)
		{
			List *visited;

			MemoryContextSwitchTo(context);
			/* A promotion brings streams that no backend here has opened. */
			visited =
				visit_databases(standby && !RecoveryInProgress() ? NIL : known);
			MemoryContextSwitchTo(TopMemoryContext);
			list_free(known);
			known = list_copy(visited);
			MemoryContextReset(context);
			standby = RecoveryInProgress();
			last_round = now;
		}

		WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
				  TimestampDifferenceMilliseconds(GetCurrentTimestamp(),
												  last_round + period),
				  wait_event);
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
		if (ConfigReloadPending)
		{
			ConfigReloadPending = false;
			ProcessConfigFile(PGC_SIGHUP);
		}
	}
}
