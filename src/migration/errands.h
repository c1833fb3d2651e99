/*
 * errands.h
 *	  The tables that the server should look at for backfills.
 */
#ifndef SR_MIGRATION_ERRANDS_H
#define SR_MIGRATION_ERRANDS_H

#include "migration/feed_key.h"

typedef struct Errand
{
	Oid database;
	Feed feed;
	int64 not_before; /* by background_clock_ms */
} Errand;

extern void errands_request_shmem(void);
extern void errands_init_shmem(void);

extern void errands_add(Feed feed, int delay_ms);
extern void errands_add_at_commit(Feed feed);
extern void errands_end_transaction(bool commit);

extern bool errands_choose(long *wait_ms);
extern Errand errands_chosen(void);

#endif
