/*
 * schedule.h
 *	  Giving handlers their turns.
 */
#ifndef SR_HANDLER_SCHEDULE_H
#define SR_HANDLER_SCHEDULE_H

extern int schedule_max_workers;

extern void schedule_begin(void);
extern long schedule_handlers(long longest_nap_ms);

#endif
