/*
 * bookmark.c
 *	  Where a table's latest backfill is: its row of stream_ring._backfill.
 */
#include "postgres.h"

#include "migration/bookmark.h"
#include "migration/feed_sql.h"
#include "util/compat.h"
#include "utils/builtins.h"
#include "utils/fmgrprotos.h"

/* Where the table's backfill is, if one is under way. */
Bookmark
bookmark_load(Feed feed)
{
	static FeedStatement statement = {
		"SELECT condition, lapses_seen <> " LAPSES
		", partition, position, rows, scanned, consumer_id"
		" FROM stream_ring._backfill" THIS_FEED " AND finished_at IS NULL"};
	char **row = feed_run(&statement, feed, NULL);

	if (row == NULL)
		return (Bookmark){0};
	return (Bookmark){.underway = true,
					  .condition = row[0],
					  .consumer_id = atooid(row[6]),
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
 * Replaces any earlier backfill, but for what that has cured.  One of some
 * rows, or for one consumer, does not make up for an unfinished one of every
 * row, which stays owed.
 */
void
bookmark_begin(Feed feed, const Bookmark *bookmark, double estimated_rows)
{
	static FeedStatement statement = {
		"WITH earlier AS (DELETE FROM stream_ring._backfill" THIS_FEED
		" RETURNING CASE WHEN finished_at IS NULL AND " IS_WHOLE
		" AND coalesce($3, $4) IS NOT NULL"
		"                THEN -1 ELSE lapses_cured END)"
		"INSERT INTO stream_ring._backfill (stream, relid, condition, consumer, by_server, estimated_rows, consumer_id, for_partition, lapses_seen, lapses_cured)"
		" VALUES ($1, $2, $3, $4, $5::boolean, $6::bigint, $7::oid, $8::oid, " LAPSES
		", coalesce((TABLE earlier LIMIT 1), 0))"};

	feed_run(&statement, feed,
			 (Texts){bookmark->condition, bookmark->consumer,
					 bookmark->by_server ? "t" : "f",
					 psprintf("%.0f", estimated_rows),
					 psprintf("%u", bookmark->consumer_id),
					 psprintf("%u", bookmark->for_partition)});
}

/* Commits with the rows that it counts. */
void
bookmark_save(Feed feed, const Bookmark *bookmark)
{
	static FeedStatement statement = {
		"UPDATE stream_ring._backfill SET partition = $3::oid, position = $4::bytea, rows = $5::bigint,"
		" scanned = $6::bigint, waiting_for = NULL, moved_at = clock_timestamp()" THIS_FEED};

	feed_run(&statement, feed,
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
	static FeedStatement statement = {
		"UPDATE stream_ring._backfill SET waiting_for = $3" THIS_FEED
		" AND waiting_for IS DISTINCT FROM $3"};

	feed_run(&statement, feed, (Texts){waiting_for});
}

/* Only a backfill of every row, for every reader, cures a lapse. */
void
bookmark_end(Feed feed)
{
	static FeedStatement statement = {
		"UPDATE stream_ring._backfill SET finished_at = clock_timestamp(), moved_at = clock_timestamp(), waiting_for = NULL,"
		" lapses_cured = CASE WHEN " IS_WHOLE
		" THEN lapses_seen ELSE lapses_cured END" THIS_FEED};

	feed_run(&statement, feed, NULL);
}

/* Whether the latest backfill had every row and reader, and has ended. */
bool
bookmark_has_been_whole(Feed feed)
{
	static FeedStatement statement = {
		"SELECT 1 FROM stream_ring._backfill" THIS_FEED
		" AND finished_at IS NOT NULL AND " IS_WHOLE};

	return feed_run(&statement, feed, NULL) != NULL;
}

/* For when nothing captures the table any more. */
void
bookmark_forget(Feed feed)
{
	static FeedStatement statement = {
		"DELETE FROM stream_ring._backfill" THIS_FEED};

	feed_run(&statement, feed, NULL);
}
