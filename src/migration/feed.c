/*
 * feed.c
 *	  What is remembered of a captured table besides its trigger.
 *
 * Migrations write stream_ring._capture, and backfills stream_ring._backfill,
 * so that neither waits for the other or fails it.  The first counts the times
 * that rows changed without events, and the second says how many of those a
 * backfill has cured.
 *
 * A capture may have several rows in _capture, which add up.  The jobs of a
 * parallel restore each add one, and so does a command that finds the others
 * locked, since it must not wait for another role's transaction.
 */
#include "postgres.h"

#include "catalog/open.h"
#include "capture/options.h"
#include "capture/catalog.h"
#include "migration/errands.h"
#include "migration/feed.h"
#include "migration/feed_sql.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"

/* NULL if the table is gone.  An extension may hide some from pg_class. */
#define NAME_OF(relid) \
	"(pg_identify_object('pg_class'::regclass, " relid ", 0)).identity"
#define TABLE_NAME NAME_OF("$2")

/* The end of a capture goes unrecorded if its row is locked at the time. */
#define IS_OVER "(ended OR " NAME_OF("relid") " IS NULL)"

/* Ended captures are kept for their alert, the latest hundred of a stream. */
#define TRIM_ENDED \
	"DELETE FROM stream_ring._capture WHERE ctid = ANY (ARRAY(" \
	" SELECT ctid FROM stream_ring._capture WHERE stream = $1 AND ended ORDER BY since DESC OFFSET 100))"

PG_FUNCTION_INFO_V1(sr_saved_captures);
PG_FUNCTION_INFO_V1(sr_restore_capture);

/* As the view captures writes it. */
char *
qualified_table_name(Oid relid)
{
	char *schema = get_namespace_name(get_rel_namespace(relid));
	char *name = get_rel_name(relid);

	/* A caller with no lock on it may be overtaken by a drop. */
	if (schema == NULL || name == NULL)
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE),
						errmsg("relation with OID %u does not exist", relid)));
	return quote_qualified_identifier(schema, name);
}

/*
 * Capture has begun, or a restore has brought its trigger back.  Returns true
 * if it carries on from a capture that had ended, or from that of a table that
 * had this one's name: a mirror then lacks what happened in between.
 */
bool
feed_begin(Feed feed)
{
	/* Each CASE saves looking up every table that feeds the stream. */
	static FeedStatement statement = {
		"WITH resumed AS ("
		"  DELETE FROM stream_ring._capture"
		"  WHERE stream = $1 AND CASE WHEN relid = $2 OR $3 IN (captured_name, last_name)"
		"  THEN " IS_OVER " END RETURNING 1"
		"), displaced AS ("
		"  UPDATE stream_ring._capture SET captured_name = last_name"
		"  WHERE stream = $1 AND CASE WHEN relid <> $2 AND captured_name = $3"
		"  THEN NOT " IS_OVER " END RETURNING 1"
		"), added AS ("
		"  INSERT INTO stream_ring._capture (stream, relid, captured_name, last_name) SELECT $1, $2, $3, $3"
		"  WHERE NOT EXISTS (SELECT FROM stream_ring._capture" THIS_FEED
		" AND NOT ended))"
		"TABLE resumed UNION ALL TABLE displaced"};

	return feed_run(&statement, feed,
					(Texts){qualified_table_name(feed.table)}) != NULL;
}

/*
 * The table's present name is the one meant, whatever has taken an earlier one.
 */
void
feed_confirm_name(Feed feed)
{
	static FeedStatement statement = {
		"UPDATE stream_ring._capture SET captured_name = $3, last_name = $3" THIS_FEED
		" AND (captured_name, last_name) <> ($3, $3)"};

	feed_run(&statement, feed, (Texts){qualified_table_name(feed.table)});
}

/* The name that it was captured under is kept, to notice a swap of tables. */
void
feed_rename(Feed feed)
{
	static FeedStatement statement = {
		"UPDATE stream_ring._capture SET last_name = $3" THIS_FEED};

	feed_run(&statement, feed, (Texts){qualified_table_name(feed.table)});
}

/* Waits for nobody.  Does nothing for a table that is no longer captured. */
void
feed_note_missed_rows(Feed feed, const char *cause)
{
	static FeedStatement statement = {
		"WITH captured AS ("
		"  SELECT " TABLE_NAME " AS name"
		"  WHERE EXISTS (SELECT FROM pg_trigger t JOIN pg_depend d ON (classid, objid) = (t.tableoid, t.oid)"
		"                WHERE tgrelid = $2 AND (refclassid, refobjid) = ('pg_class'::regclass, $1))"
		"), counted AS ("
		"  UPDATE stream_ring._capture SET lapses = lapses + 1, cause = $3, since = clock_timestamp(), last_name = name"
		"  FROM captured WHERE ctid = (SELECT ctid FROM stream_ring._capture" THIS_FEED
		"                              AND NOT ended LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING 1)"
		"INSERT INTO stream_ring._capture (stream, relid, captured_name, last_name, lapses, cause)"
		" SELECT $1, $2, name, name, 1, $3 FROM captured WHERE NOT EXISTS (TABLE counted)"};

	feed_run(&statement, feed, (Texts){cause});
	if (feed_backfill_role(feed) != NULL)
		errands_add_at_commit(feed);
}

/* Why the server's last backfill failed, or NULL.  Waits for nobody. */
void
feed_note_failure(Feed feed, const char *error)
{
	static FeedStatement statement = {
		"UPDATE stream_ring._capture SET failure = left($3, 1000) WHERE ctid = ANY (ARRAY("
		" SELECT ctid FROM stream_ring._capture" THIS_FEED
		" AND failure IS DISTINCT FROM left($3, 1000) FOR UPDATE SKIP LOCKED))"};

	feed_run(&statement, feed, (Texts){error});
}

/* How often rows have changed without events. */
int64
feed_count_lapses(Feed feed)
{
	static FeedStatement statement = {"SELECT " LAPSES};

	return pg_strtoint64(feed_run(&statement, feed, NULL)[0]);
}

/* The tables that capture_table has made feed a stream, as Feed pointers. */
List *
feed_list(Oid stream)
{
	static FeedStatement statement = {
		"SELECT string_agg(DISTINCT relid::text, ' ') FROM stream_ring._capture WHERE stream = $1 AND NOT ended"};
	char *relids = feed_run(&statement, (Feed){stream}, NULL)[0];
	List *feeds = NIL;

	while (relids != NULL && *relids != '\0')
	{
		feeds = lappend(feeds, palloc(sizeof(Feed)));
		*(Feed *) llast(feeds) =
			(Feed){stream, (Oid) strtoul(relids, &relids, 10)};
	}
	return feeds;
}

/*
 * The name of the role as which the server runs the table's backfills, or NULL.
 * Only a trigger whose creator's rights were checked depends on its stream.
 */
char *
feed_backfill_role(Feed feed)
{
	ListCell *cell;

	foreach(cell, capture_triggers_of(feed.table, NULL))
	{
		const CaptureTrigger *trigger = lfirst(cell);

		if (!OidIsValid(trigger->parent) &&
			capture_trigger_is_managed(&trigger->trigger, NULL) &&
			capture_trigger_depends_on(trigger->trigger.tgoid, feed.stream))
			return capture_options_read(&trigger->trigger).backfill_role;
	}
	return NULL;
}

/* The trigger is gone, by another way than drop_capture. */
void
feed_end(Feed feed, const char *cause)
{
	static FeedStatement statement = {
		"WITH gone AS (DELETE FROM stream_ring._capture" THIS_FEED
		" RETURNING *)"
		"INSERT INTO stream_ring._capture (stream, relid, captured_name, last_name, ended, lapses, cause)"
		" SELECT $1, CASE WHEN " TABLE_NAME
		" IS NOT NULL THEN $2 END, captured_name, last_name, true, lapses, $3"
		" FROM gone ORDER BY captured_name = last_name LIMIT 1"};
	static FeedStatement trim = {TRIM_ENDED};

	feed_run(&statement, feed, (Texts){cause});
	feed_run(&trim, feed, NULL);
}

/* Forgets the table's capture, and any that had its name.  False if none. */
bool
feed_forget(Feed feed, const char *name)
{
	static FeedStatement statement = {
		"WITH displaced AS ("
		"  UPDATE stream_ring._capture SET captured_name = last_name"
		"  WHERE stream = $1 AND NOT ended AND relid <> $2 AND captured_name = $3)"
		"DELETE FROM stream_ring._capture WHERE stream = $1 AND (relid = $2 OR"
		" " IS_OVER " AND"
		" (parse_ident($3) IN (parse_ident(captured_name), parse_ident(last_name),"
		"                      (parse_ident(captured_name))[2:], (parse_ident(last_name))[2:])))"
		" RETURNING 1"};

	return feed_run(&statement, feed, (Texts){name}) != NULL;
}

/* Whether an unlogged table has its mark, and so has not been emptied since. */
bool
feed_is_intact(Feed feed)
{
	static FeedStatement statement = {
		"SELECT 1 FROM stream_ring._intact" THIS_FEED, .table = "_intact"};

	return feed_run(&statement, feed, NULL) != NULL;
}

void
feed_mark_intact(Feed feed)
{
	static FeedStatement statement = {
		"INSERT INTO stream_ring._intact VALUES ($1, $2) ON CONFLICT DO NOTHING",
		.table = "_intact"};

	feed_run(&statement, feed, NULL);
}

/* Returns whether the table had its mark. */
bool
feed_unmark_intact(Feed feed)
{
	static FeedStatement statement = {
		"DELETE FROM stream_ring._intact" THIS_FEED " RETURNING 1",
		.table = "_intact"};

	return feed_run(&statement, feed, NULL) != NULL;
}

/*
 * What a stream's triggers do not say of its captures, as a JSON array or NULL.
 * A backfill's position means nothing in another database, so one that is under
 * way or still to come is saved as a need for one of every row.
 */
Datum
sr_saved_captures(PG_FUNCTION_ARGS)
{
	static FeedStatement statement = {
		"SELECT json_agg(s ORDER BY last_name, since) FROM ("
		"  SELECT c.captured_name, c.last_name, c.ended, extract(epoch FROM c.since) AS since,"
		"         c.lapses > coalesce(b.lapses_cured, 0) OR b.underway IS TRUE OR owed AS needs_backfill,"
		"         CASE WHEN b.underway THEN 'a backfill was under way in the dump'"
		"              WHEN owed THEN 'a backfill was still to come in the dump'"
		"              WHEN b.lapses_cured < 0 THEN 'a backfill was left unfinished' ELSE c.cause END AS cause"
		"  FROM (SELECT stream, relid, ended, sum(lapses) AS lapses, max(since) AS since,"
		"               (array_agg(captured_name ORDER BY captured_name = last_name, since))[1] AS captured_name,"
		"               (array_agg(last_name ORDER BY since DESC))[1] AS last_name,"
		"               (array_agg(cause ORDER BY cause IS NULL, since DESC))[1] AS cause,"
		"               NOT ended AND relid = ANY ($3::oid[]) AS owed"
		"        FROM stream_ring._capture WHERE stream = $1 GROUP BY stream, relid, ended, CASE WHEN ended THEN ctid END) c"
		"       LEFT JOIN (SELECT *, finished_at IS NULL AS underway FROM stream_ring._backfill) b USING (stream, relid)) s "
		"WHERE ended OR needs_backfill OR captured_name <> last_name",
		.as_of_caller = true};
	static FeedStatement needs = {
		"SELECT ARRAY(SELECT DISTINCT relid FROM stream_ring._backfill_need WHERE stream = $1)",
		.as_of_caller = true, .table = NEEDS_TABLE};
	Feed feed = {PG_GETARG_OID(0)};
	char **owed;
	char *json;

	if (!stream_permits(feed.stream, STREAM_READ, GetUserId()))
		PG_RETURN_NULL();
	owed = feed_run(&needs, feed, NULL);
	json = feed_run(&statement, feed, (Texts){owed ? owed[0] : "{}"})[0];
	if (json == NULL)
		PG_RETURN_NULL();
	PG_RETURN_TEXT_P(cstring_to_text(json));
}

/* Takes a value of stream_ring_internal.save_captures, from anyone's dump. */
Datum
sr_restore_capture(PG_FUNCTION_ARGS)
{
	static FeedStatement statement = {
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
	static FeedStatement trim = {TRIM_ENDED};
	Feed feed = {PG_GETARG_OID(0)};

	if (!relid_is_stream(feed.stream))
		PG_RETURN_VOID();
	if (!stream_permits(feed.stream, STREAM_ALTER, GetUserId()))
		ereport(ERROR, (errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
						errmsg("must be owner of stream \"%s\"",
							   get_rel_name(feed.stream))));
	feed_run(&statement, feed,
			 (Texts){DatumGetCString(
				 DirectFunctionCall1(jsonb_out, PG_GETARG_DATUM(1)))});
	feed_run(&trim, feed, NULL);
	PG_RETURN_VOID();
}
