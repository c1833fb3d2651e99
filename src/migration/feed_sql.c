/*
 * feed_sql.c
 *	  Running statements on the tables that remember captures.
 *
 * Callers have checked rights.  The statements run as the tables' owner, and
 * see what is committed whatever the isolation level.
 */
#include "postgres.h"

#include "catalog/open.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "migration/feed_sql.h"
#include "miscadmin.h"
#include "row_json/row_json_settings.h"
#include "util/extension.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

/* Within SPI.  Plans last as long as the backend. */
static void
execute(FeedStatement *statement, Feed feed, const char *const *texts)
{
	Oid types[2 + TEXT_ARGUMENTS] = {OIDOID, OIDOID};
	Datum values[2 + TEXT_ARGUMENTS] = {ObjectIdGetDatum(feed.stream),
										ObjectIdGetDatum(feed.table)};
	char nulls[2 + TEXT_ARGUMENTS] = {' ', ' '};

	for (int i = 0; i < TEXT_ARGUMENTS; i++)
	{
		bool given = texts != NULL && texts[i] != NULL;

		types[2 + i] = TEXTOID;
		values[2 + i] = given ? CStringGetTextDatum(texts[i]) : (Datum) 0;
		nulls[2 + i] = given ? ' ' : 'n';
	}
	if (statement->plan == NULL)
	{
		SPIPlanPtr plan = SPI_prepare(statement->sql, lengthof(types), types);

		if (plan == NULL || SPI_keepplan(plan) != 0)
			elog(ERROR, "could not prepare \"%s\"", statement->sql);
		statement->plan = plan;
	}
	if (SPI_execute_snapshot(statement->plan, values, nulls,
							 statement->as_of_caller ? GetActiveSnapshot()
													 : GetLatestSnapshot(),
							 InvalidSnapshot, false, true, 0) < 0)
		elog(ERROR, "could not execute \"%s\"", statement->sql);
}

/* The first row that SPI has returned, as C strings in that context. */
static char **
first_row(MemoryContext context)
{
	int count = SPI_tuptable->tupdesc->natts;
	char **row = MemoryContextAllocZero(context, count * sizeof(char *));

	for (int i = 0; i < count; i++)
	{
		char *value =
			SPI_getvalue(SPI_tuptable->vals[0], SPI_tuptable->tupdesc, i + 1);

		if (value != NULL)
			row[i] = MemoryContextStrdup(context, value);
	}
	return row;
}

/*
 * Runs a statement, and returns its first row or NULL.  The tables turn away
 * what logical replication brings, which a replica session's own work is not.
 * Does nothing if the database lacks the table until it is updated.
 */
char **
feed_run(FeedStatement *statement, Feed feed, const char *const *texts)
{
	MemoryContext caller_context = CurrentMemoryContext;
	int replication_role = SessionReplicationRole;
	Oid table =
		extension_relation(statement->table ? statement->table : "_capture");
	char **row = NULL;
	Oid user;
	int security;
	int level;

	if (!OidIsValid(table))
		return NULL;
	level = pin_settings(SETTINGS_SEARCH_PATH);
	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(relid_owner(table),
						   security | SECURITY_LOCAL_USERID_CHANGE |
							   SECURITY_RESTRICTED_OPERATION);
	SPI_connect();
	SessionReplicationRole = SESSION_REPLICATION_ROLE_ORIGIN;
	PG_TRY();
	{
		execute(statement, feed, texts);
	}
	PG_FINALLY();
	{
		SessionReplicationRole = replication_role;
	}
	PG_END_TRY();
	if (SPI_tuptable != NULL && SPI_processed > 0)
		row = first_row(caller_context);
	SPI_finish();
	SetUserIdAndSecContext(user, security);
	unpin_settings(level);
	return row;
}
