/*
 * pause.h
 *	  A short sleep between two tries for something.
 */
#ifndef SR_UTIL_PAUSE_H
#define SR_UTIL_PAUSE_H

#include "miscadmin.h"
#include "utils/wait_event.h"

/*
 * It shows in pg_stat_activity, can be cancelled, and leaves the latch alone.
 */
static inline void
pause_usecs(long usecs)
{
	pgstat_report_wait_start(PG_WAIT_EXTENSION);
	pg_usleep(usecs);
	pgstat_report_wait_end();
	CHECK_FOR_INTERRUPTS();
}

#endif
