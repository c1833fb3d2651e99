/*
 * attempt.h
 *	  Running code that may fail on a value, without failing the write.
 */
#ifndef SR_ROW_JSON_ATTEMPT_H
#define SR_ROW_JSON_ATTEMPT_H

extern bool attempt(void (*work)(void *), void *arg);

#endif
