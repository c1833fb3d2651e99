/*
 * subtransaction.h
 *	  Running code whose failure the caller means to survive.
 */
#ifndef SR_UTIL_SUBTRANSACTION_H
#define SR_UTIL_SUBTRANSACTION_H

extern ErrorData *subtransaction_run(void (*work)(void *), void *arg);
extern bool subtransaction_try(void (*work)(void *), void *arg);

#endif
