/*
 * bookmark.h
 *	  Where a table's latest backfill is.
 */
#ifndef SR_MIGRATION_BOOKMARK_H
#define SR_MIGRATION_BOOKMARK_H

#include "migration/feed.h"

/* Where a backfill is.  A row of stream_ring._backfill. */
typedef struct Bookmark
{
	bool underway;	 /* it has begun and not ended; if not, the rest is unset */
	char *condition; /* NULL: every row */
	const char *consumer; /* NULL: every reader */
	Oid consumer_id;
	Oid for_partition; /* whose condition it is, if any */
	bool by_server;
	bool outdated;	 /* rows have changed without events since it began */
	Oid partition;	 /* the table being read; InvalidOid before the first */
	bytea *position; /* in that table; NULL once it is done */
	int64 rows;		 /* published */
	int64 scanned;
} Bookmark;

extern Bookmark bookmark_load(Feed feed);
extern void bookmark_begin(Feed feed, const Bookmark *bookmark,
						   double estimated_rows);
extern void bookmark_save(Feed feed, const Bookmark *bookmark);
extern void bookmark_note_wait(Feed feed, const char *waiting_for);
extern void bookmark_end(Feed feed);
extern void bookmark_forget(Feed feed);
extern bool bookmark_has_been_whole(Feed feed);

#endif
