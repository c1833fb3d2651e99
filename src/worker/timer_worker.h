/*
 * timer_worker.h
 *	  The processes that publish timers.
 */
#ifndef SR_WORKER_TIMER_WORKER_H
#define SR_WORKER_TIMER_WORKER_H

extern long timer_workers_start(long longest_nap_ms);
extern PGDLLEXPORT void sr_timers_main(Datum arg);

#endif
