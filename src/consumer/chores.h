/*
 * chores.h
 *	  What consumers need that no caller has asked for.
 */
#ifndef SR_CONSUMER_CHORES_H
#define SR_CONSUMER_CHORES_H

#include "stream/stream.h"

extern void chores_before_commit(void);
extern void chores_end_transaction(void);
extern void consumers_upkeep(Stream *stream);

#endif
