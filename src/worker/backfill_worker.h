/*
 * backfill_worker.h
 *	  The process that runs backfills for auto_backfill.
 */
#ifndef SR_WORKER_BACKFILL_WORKER_H
#define SR_WORKER_BACKFILL_WORKER_H

extern void backfill_worker_review(Oid stream);
extern long backfill_worker_start(long longest_nap_ms);
extern bool backfill_worker_is_running(void);
extern PGDLLEXPORT void sr_backfill_main(Datum arg);

#endif
