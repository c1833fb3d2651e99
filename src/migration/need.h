/*
 * need.h
 *	  Backfills that are still to come.
 */
#ifndef SR_MIGRATION_NEED_H
#define SR_MIGRATION_NEED_H

#include "migration/feed.h"

/* With neither field set, it is for every row and every reader. */
typedef struct Need
{
	Oid partition;		  /* its rows came without events */
	const char *consumer; /* it has asked for every row */
} Need;

extern bool need_add(Feed feed, Need need);
extern void need_forget(Feed feed, Need need);
extern void need_forget_all(Feed feed);
extern bool need_first(Feed feed, Need *need);

extern void need_take(Feed feed, List *partitions, bool every_row,
					  const char *consumer);
extern bool need_is_waiting(Feed feed, Oid partition);
extern void need_meet(Feed feed);

#endif
