/*
 * audit.c
 *	  Showing auditing extensions that a function has used a stream.
 *
 * Extensions such as pgaudit learn of reads and writes from the executor's
 * check of a statement's rights.  They rely on having seen that statement
 * start, and on its range table lasting until it ends.  Our functions may run
 * in no statement at all, as in a deferred trigger or a background worker.  So
 * we call no hook ourselves, but give the executor a statement of our own,
 * which names the stream and does nothing.
 */
#include "postgres.h"

#include "catalog/audit.h"
#include "catalog/pg_authid.h"
#include "executor/executor.h"
#include "parser/parse_relation.h"
#include "tcop/pquery.h"
#include "tcop/tcopprot.h"
#include "util/compat.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

/* The caller has checked the rights, by rules that a table does not have. */
static PlannedStmt *
plan_access(Relation rel, AclMode rights)
{
	PlannedStmt *plan = makeNode(PlannedStmt);
	ParseState *state = make_parsestate(NULL);
	ParseNamespaceItem *item = addRangeTableEntryForRelation(
		state, rel, rights == ACL_SELECT ? AccessShareLock : RowExclusiveLock,
		NULL, false, false);

	compat_rights_of(item)->requiredPerms = rights;
	compat_rights_of(item)->checkAsUser = BOOTSTRAP_SUPERUSERID;
	compat_take_range_table(plan, state);
	plan->commandType = CMD_SELECT;
	plan->planTree = (Plan *) makeNode(Result);
	plan->stmt_location = -1;
	return plan;
}

/* The statement has the text and parameters of the one that is running. */
void
audit_access(Relation rel, AclMode rights)
{
	const char *text = "stream_ring";
	ParamListInfo parameters = NULL;
	QueryDesc *query;

	if (ActivePortal != NULL)
	{
		text = ActivePortal->sourceText;
		parameters = ActivePortal->portalParams;
	}
	else if (debug_query_string != NULL)
		text = debug_query_string;

	PushActiveSnapshot(ActiveSnapshotSet() ? GetActiveSnapshot()
										   : GetTransactionSnapshot());
	query =
		CreateQueryDesc(plan_access(rel, rights), text, GetActiveSnapshot(),
						InvalidSnapshot, None_Receiver, parameters, NULL, 0);
	ExecutorStart(query, 0);
	ExecutorFinish(query);
	ExecutorEnd(query);
	FreeQueryDesc(query);
	PopActiveSnapshot();
}
