/*
 * make_way.c
 *	  Leaving a database that a command needs to itself.
 *
 * Dropping, renaming, moving or copying a database fails if any other process
 * is connected to it.  The server ends its own autovacuum workers first, and
 * this does the same for samplers and for the workers of handlers.  It takes
 * the lock that the command is about to take, so that none can come back.
 */
#include "postgres.h"

#include <signal.h>

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "util/background.h"
#include "util/catalog_rows.h"
#include "util/compat.h"
#include "utils/acl.h"
#include "utils/wait_event.h"
#include "worker/make_way.h"

/* After this long, the command is left to report who is still there. */
#define PATIENCE_MS 5000
#define RETRY_MS 5

static DefElem *
find_option(List *options, const char *name)
{
	ListCell *cell;

	foreach(cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0)
			return lfirst_node(DefElem, cell);
	return NULL;
}

static const char *
template_of(const CreatedbStmt *create)
{
	DefElem *option = find_option(create->options, "template");

	if (option == NULL || option->arg == NULL)
		return "template1";
	return defGetString(option);
}

/* The database that a statement needs to itself, or NULL. */
static const char *
database_needed(const Node *statement)
{
	switch (nodeTag(statement))
	{
		case T_CreatedbStmt:
			return template_of((const CreatedbStmt *) statement);
		case T_DropdbStmt:
			return ((const DropdbStmt *) statement)->dbname;
		case T_RenameStmt:
			if (((const RenameStmt *) statement)->renameType == OBJECT_DATABASE)
				return ((const RenameStmt *) statement)->subname;
			return NULL;
		case T_AlterDatabaseStmt:
			if (find_option(((const AlterDatabaseStmt *) statement)->options,
							"tablespace"))
				return ((const AlterDatabaseStmt *) statement)->dbname;
			return NULL;
		default:
			return NULL;
	}
}

/* A command that will be refused must not disturb the database's handlers. */
static bool
has_right(Oid database, bool copying)
{
	Form_pg_database form = catalog_cached_row(DATABASEOID, database);
	Form_pg_authid user = catalog_cached_row(AUTHOID, GetUserId());

	return form != NULL && (has_privs_of_role(GetUserId(), form->datdba) ||
							(copying && form->datistemplate && user != NULL &&
							 user->rolcreatedb));
}

/* Tell our processes in a database to exit.  Returns whether there were any. */
static bool
terminate_ours(Oid database)
{
	bool any = false;

	for (int i = 0; i < MaxBackends; i++)
	{
		const volatile PGPROC *process = &ProcGlobal->allProcs[i];
		int pid = process->pid;
		const char *type;

		if (pid == 0 || pid == MyProcPid || process->databaseId != database)
			continue;
		type = GetBackgroundWorkerTypeByPid(pid);
		if (type != NULL &&
			strncmp(type, BACKGROUND_PREFIX, strlen(BACKGROUND_PREFIX)) == 0)
			any |= kill(pid, SIGTERM) == 0;
	}
	return any;
}

/* Clear out the database that a statement needs to itself, if there is one. */
void
make_way_for(const Node *statement)
{
	const char *name = database_needed(statement);
	bool copying = IsA(statement, CreatedbStmt);
	Oid database;

	if (name == NULL)
		return;
	database = get_database_oid(name, true);

	/* A session may copy the database that it is in, but do nothing else. */
	if (XactReadOnly || (database == MyDatabaseId && !copying) ||
		!has_right(database, copying))
		return;
	LockSharedObject(DatabaseRelationId, database, 0,
					 copying ? ShareLock : AccessExclusiveLock);
	for (int waited = 0; waited < PATIENCE_MS && terminate_ours(database);
		 waited += RETRY_MS)
	{
		WaitLatch(MyLatch, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, RETRY_MS,
				  compat_wait_event("StreamRingMakeWay"));
		CHECK_FOR_INTERRUPTS();
	}
}
