/*
 * need.c
 *	  Backfills that are still to come.
 *
 * One for a partition or a consumer is a row of stream_ring._backfill_need.  A
 * backfill takes those that it covers when it begins, and removes them when it
 * ends, so one that arises meanwhile is left for the next.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "migration/errands.h"
#include "migration/feed_sql.h"
#include "migration/need.h"

#define THIS_NEED \
	THIS_FEED " AND partition = $3::oid AND consumer IS NOT DISTINCT FROM $4"

/* NULL if the statement returns no row. */
static char **
run_for(FeedStatement *statement, Feed feed, Need need)
{
	return feed_run(statement, feed,
					(Texts){psprintf("%u", need.partition), need.consumer});
}

/*
 * Returns false if the database has yet to be updated, and cannot store it.  A
 * waiting row serves, since its backfill will begin after this call.
 */
bool
need_add(Feed feed, Need need)
{
	static FeedStatement statement = {
		"WITH added AS ("
		"  INSERT INTO stream_ring._backfill_need (stream, relid, partition, consumer) SELECT $1, $2, $3::oid, $4"
		"  WHERE NOT EXISTS (SELECT FROM stream_ring._backfill_need" THIS_NEED
		" AND NOT taken)) SELECT 1",
		.table = NEEDS_TABLE};

	if (run_for(&statement, feed, need) == NULL)
		return false;
	if (feed_backfill_role(feed) != NULL)
		errands_add_at_commit(feed);
	return true;
}

/* The partition or the consumer is gone. */
void
need_forget(Feed feed, Need need)
{
	static FeedStatement statement = {
		"DELETE FROM stream_ring._backfill_need" THIS_NEED,
		.table = NEEDS_TABLE};

	run_for(&statement, feed, need);
}

/* For when nothing captures the table any more. */
void
need_forget_all(Feed feed)
{
	static FeedStatement statement = {
		"DELETE FROM stream_ring._backfill_need" THIS_FEED,
		.table = NEEDS_TABLE};

	feed_run(&statement, feed, NULL);
}

/* What the server should do next for a table.  False if there is nothing. */
bool
need_first(Feed feed, Need *need)
{
	static FeedStatement statement = {
		"SELECT 0::oid, NULL, true AS taken, '-infinity'::timestamptz AS since"
		" WHERE " LAPSES
		" > coalesce((SELECT CASE WHEN finished_at IS NULL AND " IS_WHOLE
		" THEN -1 ELSE lapses_cured END FROM stream_ring._backfill" THIS_FEED
		"), 0)"
		" UNION ALL SELECT partition, consumer, taken, since FROM stream_ring._backfill_need" THIS_FEED
		" ORDER BY taken DESC, since LIMIT 1"};
	char **row = feed_run(&statement, feed, NULL);

	if (row != NULL)
		*need = (Need){atooid(row[0]), row[1]};
	return row != NULL;
}

/*
 * A backfill begins, in place of any earlier one.  It covers those partitions,
 * or every row, and is for the consumer or with NULL for all.  This also
 * removes repeats, and the needs of consumers that are gone.
 */
void
need_take(Feed feed, List *partitions, bool every_row, const char *consumer)
{
	static FeedStatement statement = {
		"UPDATE stream_ring._backfill_need SET taken = NOT taken WHERE ctid = ANY (ARRAY("
		" SELECT ctid FROM stream_ring._backfill_need" THIS_FEED
		" AND taken <> (($4::boolean OR partition::text = ANY (string_to_array($3, ' ')))"
		"               AND ($5 IS NULL OR consumer IS NOT DISTINCT FROM $5))))"};
	static FeedStatement prune = {
		"DELETE FROM stream_ring._backfill_need" THIS_FEED
		" AND ctid NOT IN (SELECT max(ctid) FROM stream_ring._backfill_need" THIS_FEED
		" AND (consumer IS NULL OR consumer IN (SELECT polname::text FROM pg_policy WHERE polrelid = $1))"
		" GROUP BY partition, consumer)"};
	StringInfoData oids;
	ListCell *cell;

	feed_run(&prune, feed, NULL);
	initStringInfo(&oids);
	foreach(cell, partitions)
		appendStringInfo(&oids, "%u ", lfirst_oid(cell));
	feed_run(&statement, feed,
			 (Texts){oids.data, every_row ? "t" : "f", consumer});
}

/*
 * Whether a partition, or with InvalidOid any, has been attached since the
 * latest backfill began, or was not covered by it.
 */
bool
need_is_waiting(Feed feed, Oid partition)
{
	static FeedStatement statement = {
		"SELECT 1 FROM stream_ring._backfill_need" THIS_FEED
		" AND NOT taken AND partition <> 0 AND $3::oid IN (0, partition)"};

	return run_for(&statement, feed, (Need){partition}) != NULL;
}

/* That backfill has ended. */
void
need_meet(Feed feed)
{
	static FeedStatement statement = {
		"DELETE FROM stream_ring._backfill_need" THIS_FEED " AND taken"};

	feed_run(&statement, feed, NULL);
}
