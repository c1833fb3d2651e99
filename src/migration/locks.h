/*
 * locks.h
 *	  How migrations and backfills wait for what others have locked.
 */
#ifndef SR_MIGRATION_LOCKS_H
#define SR_MIGRATION_LOCKS_H

#include "nodes/pg_list.h"

extern bool locks_try_briefly(long *patience_ms, void (*work)(void *),
							  void *arg);
extern void locks_keep_writers_out(void *relid);
extern void locks_keep_writers_out_of_all(List *tables);

#endif
