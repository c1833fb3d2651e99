/*
 * crashes.h
 *	  Counting the crashes in which a handler was running.
 */
#ifndef SR_HANDLER_CRASHES_H
#define SR_HANDLER_CRASHES_H

extern void crashes_catch_signal(void);
extern bool crashes_begin_call(Oid consumer);
extern void crashes_end_call(void);
extern void crashes_forget(Oid database, Oid consumer);

#endif
