/*
 * subtransaction.h
 *	  Running code whose failure the caller means to survive.
 */
#ifndef SR_UTIL_SUBTRANSACTION_H
#define SR_UTIL_SUBTRANSACTION_H

/* Work that waits only so long for each lock. */
typedef struct Impatient
{
	void (*work)(void *);
	void *arg;
	long patience_ms;
} Impatient;

extern void run_impatiently(void *impatient);
extern ErrorData *subtransaction_run(void (*work)(void *), void *arg);
extern bool subtransaction_attempt(void (*work)(void *), void *arg);
extern bool subtransaction_try(void (*work)(void *), void *arg);

#endif
