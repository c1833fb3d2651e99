/*
 * feed.h
 *	  What is remembered of a captured table besides its trigger.
 */
#ifndef SR_MIGRATION_FEED_H
#define SR_MIGRATION_FEED_H

/* A table and the stream that it feeds. */
typedef struct Feed
{
	Oid stream;
	Oid table;
} Feed;

/* Where a backfill is.  A row of stream_ring._backfill. */
typedef struct Bookmark
{
	bool underway;	 /* it has begun and not ended; if not, the rest is unset */
	char *condition; /* NULL: every row */
	bool outdated;	 /* rows have changed without events since it began */
	Oid partition;	 /* the table being read; InvalidOid before the first */
	bytea *position; /* in that table; NULL once it is done */
	int64 rows;		 /* published */
	int64 scanned;
} Bookmark;

extern char *qualified_table_name(Oid relid);

extern bool feed_begin(Feed feed);
extern void feed_confirm_name(Feed feed);
extern void feed_rename(Feed feed);
extern void feed_note_missed_rows(Feed feed, const char *cause);
extern void feed_end(Feed feed, const char *cause);
extern bool feed_forget(Feed feed, const char *name);

extern bool feed_is_intact(Feed feed);
extern void feed_mark_intact(Feed feed);
extern bool feed_unmark_intact(Feed feed);

extern Bookmark bookmark_load(Feed feed);
extern void bookmark_begin(Feed feed, const char *condition,
						   double estimated_rows);
extern void bookmark_save(Feed feed, const Bookmark *bookmark);
extern void bookmark_note_wait(Feed feed, const char *waiting_for);
extern void bookmark_end(Feed feed);
extern void bookmark_forget(Feed feed);

#endif
