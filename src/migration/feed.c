/*
 * feed.c
 *	  What is remembered of a captured table besides its trigger.
 *
 * Migrations write stream_ring._capture, and backfills stream_ring._backfill,
 * so that neither waits for the other or fails it.  The first counts the times
 * that rows changed without events, and the second says how many of those a
 * backfill has cured.  Callers have checked rights: the statements here run as
 * the tables' owner, and see what is committed whatever the isolation level.
 *
 * A capture may have several rows in _capture, which add up.  The jobs of a
 * parallel restore each add one, and so does a command that finds the others
 * locked, since it must not wait for another role's transaction.
 */
#include "postgres.h"

#include "catalog/open.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "executor/spi.h"
#include "migration/feed.h"
#include "miscadmin.h"
#include "row_json/row_json_settings.h"
#include "util/compat.h"
#include "util/extension.h"
#include "utils/builtins.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"
#include "utils/snapmgr.h"

#define TEXT_ARGUMENTS 4

/* $1 and $2 are the stream and the table, and $3 onwards are text. */
typedef struct Statement
{
	const char *sql;
	bool as_of_caller; /* it uses the active snapshot, as a dump must */
	const char *table; /* the newest that it needs, if that is not _capture */
	SPIPlanPtr plan;
} Statement;

typedef const char *Texts[TEXT_ARGUMENTS];

#define THIS_FEED " WHERE stream = $1 AND relid = $2"

/* The end of a capture goes unrecorded if its row is locked at the time. */
#define IS_OVER "(ended OR NOT EXISTS (SELECT FROM pg_class WHERE oid = relid))"

/* Ended captures are kept for their alert, the latest hundred of a stream. */
#define TRIM_ENDED \
	"DELETE FROM stream_ring._capture WHERE ctid = ANY (ARRAY(" \
	" SELECT ctid FROM stream_ring._capture WHERE stream = $1 AND ended ORDER BY since DESC OFFSET 100))"

PG_FUNCTION_INFO_V1(sr_saved_captures);
PG_FUNCTION_INFO_V1(sr_restore_capture);

/* Within SPI.  Plans last as long as the backend. */
static void
execute(Statement *statement, Feed feed, const char *const *texts)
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
static char **
run(Statement *statement, Feed feed, const char *const *texts)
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

/* As the view captures writes it. */
char *
qualified_table_name(Oid relid)
{
	return quote_qualified_identifier(
		get_namespace_name(get_rel_namespace(relid)), get_rel_name(relid));
}

/*
 * Capture has begun, or a restore has brought its trigger back.  Returns true
 * if it carries on from a capture that had ended, or from that of a table that
 * had this one's name: a mirror then lacks what happened in between.
 */
bool
feed_begin(Feed feed)
{
	static Statement statement = {
		"WITH resumed AS ("
		"  DELETE FROM stream_ring._capture"
		"  WHERE stream = $1 AND " IS_OVER
		" AND (relid = $2 OR $3 IN (captured_name, last_name)) RETURNING 1"
		"), displaced AS ("
		"  UPDATE stream_ring._capture SET captured_name = last_name"
		"  WHERE stream = $1 AND NOT " IS_OVER
		" AND relid <> $2 AND captured_name = $3 RETURNING 1"
		"), added AS ("
		"  INSERT INTO stream_ring._capture (stream, relid, captured_name, last_name) SELECT $1, $2, $3, $3"
		"  WHERE NOT EXISTS (SELECT FROM stream_ring._capture" THIS_FEED
		" AND NOT ended))"
		"TABLE resumed UNION ALL TABLE displaced"};

	return run(&statement, feed, (Texts){qualified_table_name(feed.table)}) !=
		   NULL;
}

/*
 * The table's present name is the one meant, whatever has taken an earlier one.
 */
void
feed_confirm_name(Feed feed)
{
	static Statement statement = {
		"UPDATE stream_ring._capture SET captured_name = $3, last_name = $3" THIS_FEED
		" AND (captured_name, last_name) <> ($3, $3)"};

	run(&statement, feed, (Texts){qualified_table_name(feed.table)});
}

/* The name that it was captured under is kept, to notice a swap of tables. */
void
feed_rename(Feed feed)
{
	static Statement statement = {
		"UPDATE stream_ring._capture SET last_name = $3" THIS_FEED};

	run(&statement, feed, (Texts){qualified_table_name(feed.table)});
}

/* Waits for nobody.  Does nothing for a table that is no longer captured. */
void
feed_note_missed_rows(Feed feed, const char *cause)
{
	static Statement statement = {
		"WITH captured AS ("
		"  SELECT format('%I.%I', nspname, relname) AS name FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace"
		"  WHERE c.oid = $2"
		"    AND EXISTS (SELECT FROM pg_trigger t JOIN pg_depend d ON (classid, objid) = (t.tableoid, t.oid)"
		"                WHERE tgrelid = $2 AND (refclassid, refobjid) = (c.tableoid, $1))"
		"), counted AS ("
		"  UPDATE stream_ring._capture SET lapses = lapses + 1, cause = $3, since = clock_timestamp(), last_name = name"
		"  FROM captured WHERE ctid = (SELECT ctid FROM stream_ring._capture" THIS_FEED
		"                              AND NOT ended LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING 1)"
		"INSERT INTO stream_ring._capture (stream, relid, captured_name, last_name, lapses, cause)"
		" SELECT $1, $2, name, name, 1, $3 FROM captured WHERE NOT EXISTS (TABLE counted)"};

	run(&statement, feed, (Texts){cause});
}

/* The trigger is gone, by another way than drop_capture. */
void
feed_end(Feed feed, const char *cause)
{
	static Statement statement = {
		"WITH gone AS (DELETE FROM stream_ring._capture" THIS_FEED
		" RETURNING *)"
		"INSERT INTO stream_ring._capture (stream, relid, captured_name, last_name, ended, lapses, cause)"
		" SELECT $1, (SELECT oid FROM pg_class WHERE oid = $2), captured_name, last_name, true, lapses, $3"
		" FROM gone ORDER BY captured_name = last_name LIMIT 1"};
	static Statement trim = {TRIM_ENDED};

	run(&statement, feed, (Texts){cause});
	run(&trim, feed, NULL);
}

/* Forgets the table's capture, and any that had its name.  False if none. */
bool
feed_forget(Feed feed, const char *name)
{
	static Statement statement = {
		"WITH displaced AS ("
		"  UPDATE stream_ring._capture SET captured_name = last_name"
		"  WHERE stream = $1 AND NOT ended AND relid <> $2 AND captured_name = $3)"
		"DELETE FROM stream_ring._capture WHERE stream = $1 AND (relid = $2 OR"
		" " IS_OVER " AND"
		" (parse_ident($3) IN (parse_ident(captured_name), parse_ident(last_name),"
		"                      (parse_ident(captured_name))[2:], (parse_ident(last_name))[2:])))"
		" RETURNING 1"};

	return run(&statement, feed, (Texts){name}) != NULL;
}

/* Whether an unlogged table has its mark, and so has not been emptied since. */
bool
feed_is_intact(Feed feed)
{
	static Statement statement = {"SELECT 1 FROM stream_ring._intact" THIS_FEED,
								  .table = "_intact"};

	return run(&statement, feed, NULL) != NULL;
}

void
feed_mark_intact(Feed feed)
{
	static Statement statement = {
		"INSERT INTO stream_ring._intact VALUES ($1, $2) ON CONFLICT DO NOTHING",
		.table = "_intact"};

	run(&statement, feed, NULL);
}

/* Returns whether the table had its mark. */
bool
feed_unmark_intact(Feed feed)
{
	static Statement statement = {"DELETE FROM stream_ring._intact" THIS_FEED
								  " RETURNING 1",
								  .table = "_intact"};

	return run(&statement, feed, NULL) != NULL;
}

/*
 * What a stream's triggers do not say of its captures, as a JSON array or NULL.
 * A backfill's position means nothing in another database, so one that is under
 * way is saved as a need for another.
 */
Datum
sr_saved_captures(PG_FUNCTION_ARGS)
{
	static Statement statement = {
		"SELECT json_agg(s ORDER BY last_name, since) FROM ("
		"  SELECT c.captured_name, c.last_name, c.ended, extract(epoch FROM c.since) AS since,"
		"         c.lapses > coalesce(b.lapses_cured, 0) OR b.underway IS TRUE AS needs_backfill,"
		"         CASE WHEN b.underway THEN 'a backfill was under way in the dump'"
		"              WHEN b.lapses_cured < 0 THEN 'a backfill was left unfinished' ELSE c.cause END AS cause"
		"  FROM (SELECT stream, relid, ended, sum(lapses) AS lapses, max(since) AS since,"
		"               (array_agg(captured_name ORDER BY captured_name = last_name, since))[1] AS captured_name,"
		"               (array_agg(last_name ORDER BY since DESC))[1] AS last_name,"
		"               (array_agg(cause ORDER BY cause IS NULL, since DESC))[1] AS cause"
		"        FROM stream_ring._capture WHERE stream = $1 GROUP BY stream, relid, ended, CASE WHEN ended THEN ctid END) c"
		"       LEFT JOIN (SELECT *, finished_at IS NULL AS underway FROM stream_ring._backfill) b USING (stream, relid)) s "
		"WHERE ended OR needs_backfill OR captured_name <> last_name",
		.as_of_caller = true};
	Feed feed = {PG_GETARG_OID(0)};
	char *json = stream_permits(feed.stream, STREAM_READ, GetUserId())
					 ? run(&statement, feed, NULL)[0]
					 : NULL;

	if (json == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(json));
}

/* Takes a value of stream_ring_internal.save_captures, from anyone's dump. */
Datum
sr_restore_capture(PG_FUNCTION_ARGS)
{
	static Statement statement = {
		"WITH saved AS ("
		"  SELECT s.*, c.oid AS relid"
		"  FROM jsonb_to_record($3::jsonb) AS s (captured_name varchar(300), last_name varchar(300), ended boolean,"
		"                                        needs_backfill boolean, cause varchar(300), since double precision)"
		"       LEFT JOIN (pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace)"
		"       ON n.nspname = (parse_ident(s.last_name))[1] AND c.relname = (parse_ident(s.last_name))[2]"
		"  WHERE cardinality(parse_ident(s.captured_name) || parse_ident(s.last_name)) = 4"
		"    AND (s.ended OR c.oid IS NOT NULL) AND s.since BETWEEN 0 AND 1e11"
		"), replaced AS ("
		"  DELETE FROM stream_ring._capture c USING saved s WHERE c.stream = $1 AND c.relid = s.relid AND NOT s.ended"
		"  RETURNING c.lapses)"
		"INSERT INTO stream_ring._capture (stream, relid, captured_name, last_name, ended, lapses, cause, since)"
		" SELECT $1, CASE WHEN NOT ended THEN relid END, captured_name, last_name, ended,"
		"        (needs_backfill IS TRUE)::integer + (SELECT coalesce(sum(lapses), 0) FROM replaced),"
		"        cause, to_timestamp(since) FROM saved"};
	static Statement trim = {TRIM_ENDED};
	Feed feed = {PG_GETARG_OID(0)};

	if (!relid_is_stream(feed.stream))
		PG_RETURN_VOID();
	if (!stream_permits(feed.stream, STREAM_ALTER, GetUserId()))
		ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						errmsg("must be owner of stream \"%s\"",
							   get_rel_name(feed.stream))));
	run(&statement, feed,
		(Texts){DatumGetCString(
			DirectFunctionCall1(jsonb_out, PG_GETARG_DATUM(1)))});
	run(&trim, feed, NULL);
	PG_RETURN_VOID();
}

#define LAPSES \
	"(SELECT coalesce(sum(lapses), 0) FROM stream_ring._capture" THIS_FEED ")"

/* Where the table's backfill is, if one is under way. */
Bookmark
bookmark_load(Feed feed)
{
	static Statement statement = {"SELECT condition, lapses_seen <> " LAPSES
								  ", partition, position, rows, scanned"
								  " FROM stream_ring._backfill" THIS_FEED
								  " AND finished_at IS NULL"};
	char **row = run(&statement, feed, NULL);

	if (row == NULL)
		return (Bookmark){0};
	return (Bookmark){.underway = true,
					  .condition = row[0],
					  .outdated = row[1][0] == 't',
					  .partition = atooid(row[2]),
					  .position = row[3]
									  ? DatumGetByteaP(DirectFunctionCall1(
											byteain, CStringGetDatum(row[3])))
									  : NULL,
					  .rows = pg_strtoint64(row[4]),
					  .scanned = pg_strtoint64(row[5])};
}

/*
 * Replaces any earlier backfill, but for what that has cured.  One of some rows
 * does not make up for an unfinished one of every row, which stays owed.
 */
void
bookmark_begin(Feed feed, const char *condition, double estimated_rows)
{
	static Statement statement = {
		"WITH earlier AS (DELETE FROM stream_ring._backfill" THIS_FEED
		" RETURNING CASE WHEN finished_at IS NULL AND condition IS NULL AND $3 IS NOT NULL"
		"                THEN -1 ELSE lapses_cured END)"
		"INSERT INTO stream_ring._backfill (stream, relid, condition, estimated_rows, lapses_seen, lapses_cured)"
		" VALUES ($1, $2, $3, $4::bigint, " LAPSES
		", coalesce((TABLE earlier LIMIT 1), 0))"};

	run(&statement, feed, (Texts){condition, psprintf("%.0f", estimated_rows)});
}

/* Commits with the rows that it counts. */
void
bookmark_save(Feed feed, const Bookmark *bookmark)
{
	static Statement statement = {
		"UPDATE stream_ring._backfill SET partition = $3::oid, position = $4::bytea, rows = $5::bigint,"
		" scanned = $6::bigint, waiting_for = NULL" THIS_FEED};

	run(&statement, feed,
		(Texts){psprintf("%u", bookmark->partition),
				bookmark->position
					? DatumGetCString(DirectFunctionCall1(
						  byteaout, PointerGetDatum(bookmark->position)))
					: NULL,
				psprintf(INT64_FORMAT, bookmark->rows),
				psprintf(INT64_FORMAT, bookmark->scanned)});
}

/* Shown until the next bookmark_save. */
void
bookmark_note_wait(Feed feed, const char *waiting_for)
{
	static Statement statement = {
		"UPDATE stream_ring._backfill SET waiting_for = $3" THIS_FEED
		" AND waiting_for IS DISTINCT FROM $3"};

	run(&statement, feed, (Texts){waiting_for});
}

/* Only a backfill of every row cures a mirror. */
void
bookmark_end(Feed feed)
{
	static Statement statement = {
		"UPDATE stream_ring._backfill SET finished_at = clock_timestamp(), waiting_for = NULL,"
		" lapses_cured = CASE WHEN condition IS NULL THEN lapses_seen ELSE lapses_cured END" THIS_FEED};

	run(&statement, feed, NULL);
}

/* For when nothing captures the table any more. */
void
bookmark_forget(Feed feed)
{
	static Statement statement = {
		"DELETE FROM stream_ring._backfill" THIS_FEED};

	run(&statement, feed, NULL);
}
