/*
 * dropped_names.c
 *	  The last numbers of streams that have been dropped.
 *
 * Readers keep a stream's name and a position.  If a new stream of that name
 * started at 1 again, they would pass over its first events in silence.  So it
 * carries on above the old one's numbers, which the table _dropped_stream
 * keeps.
 */
#include "postgres.h"

#include "access/table.h"
#include "catalog/dropped_names.h"
#include "catalog/pg_type.h"
#include "executor/spi.h"
#include "miscadmin.h"
#include "stream/restore.h"
#include "util/extension.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"

#define TABLE_NAME "_dropped_stream"

/*
 * A damaged stream's numbers are unknown.  This is above them, but for one that
 * has had this many failovers.
 */
#define UNKNOWN_STRIDES 64

/*
 * Run a query that takes a name and a number, as the table's owner.  It sees
 * the latest rows, whatever the isolation level.  Returns its value, or 0.
 */
static int64
run_query(const char *sql, const char *name, int64 number, bool read_only)
{
	Oid relid = extension_relation(TABLE_NAME);
	Oid types[] = {TEXTOID, INT8OID};
	Datum values[] = {CStringGetTextDatum(name), Int64GetDatum(number)};
	Relation table;
	Oid user;
	int security;
	bool isnull;
	int64 result;

	if (!OidIsValid(relid))
		return 0;
	table = table_open(relid, AccessShareLock);
	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(table->rd_rel->relowner,
						   security | SECURITY_LOCAL_USERID_CHANGE |
							   SECURITY_RESTRICTED_OPERATION);
	table_close(table, NoLock);

	SPI_connect();
	SPI_execute_snapshot(SPI_prepare(sql, lengthof(types), types), values, NULL,
						 GetLatestSnapshot(), InvalidSnapshot, read_only, true,
						 0);
	result = DatumGetInt64(SPI_getbinval(SPI_tuptable->vals[0],
										 SPI_tuptable->tupdesc, 1, &isnull));
	SPI_finish();
	SetUserIdAndSecContext(user, security);
	return isnull ? 0 : result;
}

/* 0 if no stream of that name has had an event. */
int64
dropped_names_last_seq(const char *name)
{
	return run_query("SELECT " INTERNAL_SCHEMA ".last_seq_of_dropped($1)", name,
					 0, true);
}

/* After the command that dropped the stream. */
void
dropped_names_remember(Oid relid, const char *name)
{
	int64 last_seq;

	if (!restore_last_seq_of(relid, &last_seq))
		last_seq = dropped_names_last_seq(name) + UNKNOWN_STRIDES * FORK_STRIDE;
	if (last_seq > 0)
		run_query("SELECT " INTERNAL_SCHEMA ".remember_dropped($1, $2)", name,
				  last_seq, false);
}
