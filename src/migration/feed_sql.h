/*
 * feed_sql.h
 *	  Running statements on the tables that remember captures.
 */
#ifndef SR_MIGRATION_FEED_SQL_H
#define SR_MIGRATION_FEED_SQL_H

#include "executor/spi.h"
#include "migration/feed_key.h"
#include "util/extension.h"

/* $1 and $2 are the stream and the table, and $3 onwards are text. */
typedef struct FeedStatement
{
	const char *sql;
	bool as_of_caller; /* it uses the active snapshot, as a dump must */
	const char *table; /* the newest that it needs, if that is not _capture */
	SPIPlanPtr plan;
} FeedStatement;

#define NEEDS_TABLE "_backfill_need"
#define THIS_FEED " WHERE stream = $1 AND relid = $2"

/* Of a row of _backfill. */
#define IS_WHOLE "condition IS NULL AND consumer IS NULL"

#define LAPSES \
	"(SELECT coalesce(sum(lapses), 0) FROM stream_ring._capture" THIS_FEED ")"

extern char **feed_run(FeedStatement *statement, Feed feed,
					   const char *const *texts);

#endif
