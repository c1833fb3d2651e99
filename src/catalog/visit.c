/*
 * visit.c
 *	  Looking at one stream among many.
 *
 * A visit holds its stream's lock only while it lasts, so any number of them
 * fit the lock table.  No stream may blind the monitoring of the others.  So a
 * visit never queues for the lock, which the stream's owner can hold for as
 * long as they like, and it survives an error that is the stream's own.  The
 * reason for the latest failure is kept, for the caller to report.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/visit.h"
#include "commands/defrem.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "util/catalog_rows.h"
#include "util/pause.h"
#include "util/subtransaction.h"
#include "utils/lsyscache.h"

/* How long one statement waits for locked streams, all of them together. */
#define PATIENCE_MS 250
#define RETRY_MS 5

/* These are about the statement that began at statement_start. */
static TimestampTz statement_start;
static int waited_ms;
static VisitFailure last_failure;

/* Start afresh if this is a new statement. */
static void
follow_statement(void)
{
	if (statement_start == GetCurrentStatementStartTimestamp())
		return;
	statement_start = GetCurrentStatementStartTimestamp();
	waited_ms = 0;
	visit_forget_failure();
}

/* Copy as many whole characters as fit. */
static void
keep_text(char *kept, const char *text)
{
	if (text == NULL)
		text = "";
	strlcpy(kept, text,
			pg_mbcliplen(text, (int) strlen(text), VISIT_TEXT_BYTES - 1) + 1);
}

static void
note_failure(Oid relid, const ErrorData *error)
{
	last_failure.relid = relid;
	last_failure.code = error->sqlerrcode;
	keep_text(last_failure.message, error->message);
	keep_text(last_failure.detail, error->detail);
	keep_text(last_failure.hint, error->hint);
}

/* With wait, outlast a command that needs the stream only for a moment. */
static bool
lock_stream(Oid relid, bool wait)
{
	while (!ConditionalLockRelationOid(relid, AccessShareLock))
	{
		if (!wait || waited_ms >= PATIENCE_MS)
			return false;
		pause_usecs(RETRY_MS * 1000L);
		waited_ms += RETRY_MS;
	}
	return true;
}

static void
note_locked(Oid relid)
{
	ErrorData error = {
		.sqlerrcode = ERRCODE_LOCK_NOT_AVAILABLE,
		.message =
			"another transaction holds or awaits an exclusive lock on it",
		.detail = "Its publishers and consumers are waiting too.",
		.hint = psprintf(
			"End that transaction, or the one it waits for: SELECT pid, mode, granted FROM pg_locks WHERE relation = %u.",
			relid)};

	note_failure(relid, &error);
}

/*
 * Does an error come from the state of the stream?  A cancel, a conflict or a
 * missing upgrade is about the statement, and would hit the next stream too.
 */
static bool
is_streams_own(const ErrorData *error)
{
	switch (ERRCODE_TO_CATEGORY(error->sqlerrcode))
	{
		case ERRCODE_DATA_EXCEPTION:
		case ERRCODE_INSUFFICIENT_RESOURCES:
		case ERRCODE_PROGRAM_LIMIT_EXCEEDED:
		case ERRCODE_SYSTEM_ERROR:
		case ERRCODE_INTERNAL_ERROR:
		case ERRCODE_FEATURE_NOT_SUPPORTED:
		case ERRCODE_TO_CATEGORY(ERRCODE_STREAM_GAP):
			return true;
		default:
			return false;
	}
}

typedef struct Visit
{
	Oid relid;
	Visitor visitor;
	void *arg;
} Visit;

static void
open_and_visit(void *arg)
{
	const Visit *visit = arg;
	Stream stream;

	stream_open_locked(&stream, visit->relid);
	visit->visitor(&stream, visit->arg);
	stream_close(&stream);
}

/* Visit a locked stream in a subtransaction. */
static bool
try_visit(Oid relid, Visitor visitor, void *arg)
{
	ErrorData *error =
		subtransaction_run(open_and_visit, &(Visit){relid, visitor, arg});

	if (error == NULL)
		return true;
	if (!is_streams_own(error))
		ReThrowError(error);
	note_failure(relid, error);
	return false;
}

/*
 * Checks no rights.  False if relid is no stream, or if the stream is locked
 * or fails, in which case visit_failure says why.
 */
bool
visit_stream(Oid relid, bool wait, Visitor visitor, void *arg)
{
	bool visited;

	follow_statement();
	if (!lock_stream(relid, wait))
	{
		if (relid_is_stream(relid))
			note_locked(relid);
		return false;
	}
	visited = relid_is_stream(relid) && try_visit(relid, visitor, arg);
	UnlockRelationOid(relid, AccessShareLock);
	return visited;
}

/* This statement's latest failed visit, if it was to that stream; or NULL. */
const VisitFailure *
visit_failure(Oid relid)
{
	follow_statement();
	return OidIsValid(relid) && last_failure.relid == relid ? &last_failure
															: NULL;
}

void
visit_forget_failure(void)
{
	last_failure.relid = InvalidOid;
}

/* Say that a stream was left out, and why. */
void
visit_report(const VisitFailure *failure, int level)
{
	const char *name = get_rel_name(failure->relid);

	if (name != NULL)
		ereport(
			level,
			(errcode(failure->code),
			 errmsg("leaving out stream \"%s\": %s", name, failure->message),
			 failure->detail[0] ? errdetail("%s", failure->detail) : 0,
			 failure->hint[0] ? errhint("%s", failure->hint) : 0));
}

/* The OIDs of this database's streams.  Locks none of them. */
List *
visit_list_streams(void)
{
	Oid method = get_am_oid(STREAM_ACCESS_METHOD, false);
	List *streams = NIL;
	ListCell *cell;

	foreach(cell, catalog_rows(RelationRelationId, InvalidOid,
							   Anum_pg_class_relam, method, NULL))
		streams = lappend_oid(streams, ((Form_pg_class) lfirst(cell))->oid);
	return streams;
}
