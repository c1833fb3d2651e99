/*
 * feed.h
 *	  What is remembered of a captured table besides its trigger.
 */
#ifndef SR_MIGRATION_FEED_H
#define SR_MIGRATION_FEED_H

#include "migration/feed_key.h"
#include "nodes/pg_list.h"

extern char *qualified_table_name(Oid relid);

extern bool feed_begin(Feed feed);
extern void feed_confirm_name(Feed feed);
extern void feed_rename(Feed feed);
extern void feed_note_missed_rows(Feed feed, const char *cause);
extern void feed_note_failure(Feed feed, const char *error);
extern int64 feed_count_lapses(Feed feed);
extern List *feed_list(Oid stream);
extern char *feed_backfill_role(Feed feed);
extern void feed_end(Feed feed, const char *cause);
extern bool feed_forget(Feed feed, const char *name);

extern bool feed_is_intact(Feed feed);
extern void feed_mark_intact(Feed feed);
extern bool feed_unmark_intact(Feed feed);

#endif
