/*
 * work.h
 *	  Having a shared consumer's board for one call.
 */
#ifndef SR_CONSUMER_WORK_H
#define SR_CONSUMER_WORK_H

#include "consumer/steps.h"

/* A consumer for which a call has left chores or a fold; see chores.c. */
typedef struct Leftover
{
	Oid consumer;
	Oid user; /* whose rights the call had */
} Leftover;

extern bool work_begin(Work *work, Consumer *consumer, WorkMode mode);
extern void work_end(Work *work);
extern void work_wait(Work *work, TransactionId xid);
extern bool work_wait_for(Work *work, const Writer *rival);
extern List *work_take_leftovers(void);
extern void board_forget(const Definition *def, int64 run);

#endif
