/*
 * background.c
 *	  Starting background processes, and connecting them to a database.
 *
 * Whoever owns a database decides much about the sessions in it: they can hold
 * its lock, and give any setting a default, even "role".  None of that may
 * stop a process that works for everyone, so it waits only briefly to connect,
 * and then goes back to the server's own settings.
 */
#include "postgres.h"

#include "catalog/pg_database.h"
#include "catalog/pg_extension.h"
#include "commands/extension.h"
#include "fmgr.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "portability/instr_time.h"
#include "postmaster/interrupt.h"
#include "storage/lock.h"
#include "storage/sinval.h"
#include "tcop/tcopprot.h"
#include "util/background.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/guc_tables.h"
#include "utils/inval.h"
#include "utils/memutils.h"

#define RESTART_SECONDS 5
#define CONNECT_TIMEOUT "200ms"

/* A worker that runs "function", and shows as "stream_ring <job>". */
static BackgroundWorker
describe(const char *job, const char *function, int restart_seconds)
{
	BackgroundWorker worker = {.bgw_flags =
								   BGWORKER_SHMEM_ACCESS |
								   BGWORKER_BACKEND_DATABASE_CONNECTION,
							   .bgw_start_time = BgWorkerStart_ConsistentState,
							   .bgw_restart_time = restart_seconds,
							   .bgw_library_name = "stream_ring"};

	snprintf(worker.bgw_name, sizeof(worker.bgw_name), BACKGROUND_PREFIX "%s",
			 job);
	strlcpy(worker.bgw_type, worker.bgw_name, sizeof(worker.bgw_type));
	strlcpy(worker.bgw_function_name, function,
			sizeof(worker.bgw_function_name));
	return worker;
}

/* Have the postmaster keep a process running.  Only while preloading. */
void
background_register(const char *job, const char *function)
{
	BackgroundWorker worker = describe(job, function, RESTART_SECONDS);

	RegisterBackgroundWorker(&worker);
}

/*
 * Start a process that runs once.  The caller's latch is set when it ends.
 * Returns NULL if the server has no worker to spare.
 */
BackgroundWorkerHandle *
background_start(const char *job, const char *function, Datum arg)
{
	BackgroundWorker worker = describe(job, function, BGW_NEVER_RESTART);
	MemoryContext old = MemoryContextSwitchTo(TopMemoryContext);
	BackgroundWorkerHandle *handle;
	bool started;

	worker.bgw_main_arg = arg;
	worker.bgw_notify_pid = MyProcPid;
	started = RegisterDynamicBackgroundWorker(&worker, &handle);
	MemoryContextSwitchTo(old);
	return started ? handle : NULL;
}

/* If the process has ended, this frees the handle. */
bool
background_has_ended(BackgroundWorkerHandle *handle)
{
	pid_t pid;

	if (GetBackgroundWorkerPid(handle, &pid) != BGWH_STOPPED)
		return false;
	pfree(handle);
	return true;
}

/* A clock for delays, which setting the time of day does not move. */
int64
background_clock_ms(void)
{
	instr_time now;

	INSTR_TIME_SET_CURRENT(now);
	return (int64) INSTR_TIME_GET_MILLISEC(now);
}

/*
 * False while a command that drops, renames, moves or copies the database
 * keeps new sessions out.  A rename does so until its transaction ends.
 */
bool
background_can_connect(Oid database)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, InvalidOid, DatabaseRelationId, database, 0);
	if (LockAcquire(&tag, RowExclusiveLock, true, true) ==
		LOCKACQUIRE_NOT_AVAIL)
		return false;
	LockRelease(&tag, RowExclusiveLock, true);
	return true;
}

/*
 * A command that drops the extension locks it first, and then its tables and
 * the streams in any order.  So that this cannot deadlock with us, each of our
 * transactions begins by keeping the extension from being dropped.  Returns
 * false if such a command has its lock, or is waiting for it; and also while
 * the extension has yet to be updated.
 */
bool
background_hold_extension(void)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, ExtensionRelationId, extension_oid(),
					   0);
	if (LockAcquire(&tag, AccessShareLock, false, true) ==
		LOCKACQUIRE_NOT_AVAIL)
		return false;
	AcceptInvalidationMessages();
	return !extension_is_outdated();
}

/* Fix a setting for the life of this process.  RESET comes back to it. */
void
background_set(const char *name, const char *value)
{
	SetConfigOption(name, value, PGC_SUSET, PGC_S_OVERRIDE);
}

/* Whatever the server's defaults are, this process must write, and not wait. */
void
background_set_for_writing(void)
{
	background_set("default_transaction_isolation", "read committed");
	background_set("default_transaction_read_only", "off");
	background_set("lock_timeout", "200ms");
}

/* Do what an idle backend does when it is signalled. */
void
background_take_signals(void)
{
	CHECK_FOR_INTERRUPTS();
	if (catchupInterruptPending)
		ProcessCatchupInterrupt();
	if (ConfigReloadPending)
	{
		ConfigReloadPending = false;
		ProcessConfigFile(PGC_SIGHUP);
	}
}

/* The present values, as DefElems, of the settings whose source is in range. */
static List *
list_settings(GucSource lowest, GucSource highest)
{
	int count;
	struct config_generic **all = compat_all_settings(&count);
	List *settings = NIL;

	for (int i = 0; i < count; i++)
	{
		const char *value;

		if (all[i]->context < PGC_SUSET || all[i]->source < lowest ||
			all[i]->source > highest)
			continue;
		value = GetConfigOption(all[i]->name, false, false);
		settings = lappend(
			settings,
			makeDefElem(pstrdup(all[i]->name),
						(Node *) makeString(pstrdup(value ? value : "")), -1));
	}
	return settings;
}

/* A custom setting that is not in the list was unset, which reads as empty. */
static void
restore_setting(List *settings, const char *name)
{
	const char *value = "";
	ListCell *cell;

	foreach(cell, settings)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			value = strVal(lfirst_node(DefElem, cell)->arg);
	background_set(name, value);
}

/*
 * Connect as the bootstrap superuser, with the settings of the server and not
 * those of the database or of any role.  Exits if the database is locked.
 */
void
background_connect(Oid database)
{
	List *server_settings;
	ListCell *cell;

	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();

	/* So that its settings, too, have values to go back to. */
	load_file("$libdir/plpgsql", false);
	server_settings = list_settings(PGC_S_DEFAULT, PGC_S_OVERRIDE);

	/* These take effect before the connection is complete. */
	background_set("lock_timeout", CONNECT_TIMEOUT);
	background_set("client_encoding", "SQL_ASCII");
	if (GetConfigOption("transaction_timeout", true, false) != NULL)
		background_set("transaction_timeout", "0");

	BackgroundWorkerInitializeConnectionByOid(database, InvalidOid,
											  BGWORKER_BYPASS_ALLOWCONN);

	foreach(cell, list_settings(PGC_S_GLOBAL, PGC_S_DATABASE_USER))
		restore_setting(server_settings, lfirst_node(DefElem, cell)->defname);
	restore_setting(server_settings, "lock_timeout");
	background_set("client_encoding", GetDatabaseEncodingName());
	background_set("search_path", "pg_catalog, pg_temp");
}
