/*
 * portion.h
 *	  How many events a handler gets at a time.
 */
#ifndef SR_HANDLER_PORTION_H
#define SR_HANDLER_PORTION_H

#define PORTION_ERROR_BYTES 1000

/* What one call of a handler leaves for the next. */
typedef struct Portion
{
	int limit;	  /* events in the next call, at most */
	int suspects; /* what is left of a call that failed */

	/* An event that failed alone, whose failure is yet to be recorded. */
	int64 failed_seq; /* or 0 */
	char error[PORTION_ERROR_BYTES];
} Portion;

extern void portion_init(Portion *portion);
extern void portion_succeeded(Portion *portion, int events, int64 took_ms,
							  int64 timeout_ms);
extern void portion_failed(Portion *portion, int events, int64 first_seq,
						   const char *error, bool timed_out);
extern void portion_conflicted(Portion *portion, int events);
extern void portion_recorded(Portion *portion);

#endif
