/*
 * event_order.h
 *	  What an event must wait for, and what has become of its attempts.
 */
#ifndef SR_BOARD_EVENT_ORDER_H
#define SR_BOARD_EVENT_ORDER_H

#include "datatype/timestamp.h"
#include "format/event.h"

/* How an event about a whole table keeps its place among the table's others. */
typedef enum Barrier
{
	BARRIER_NONE,
	BARRIER_FULL,	 /* waits for the earlier ones, and holds back the later */
	BARRIER_LENIENT, /* the same, but does not wait for a held key */
	BARRIER_TRAILING /* waits for the earlier ones, and holds nothing back */
} Barrier;

/* Both numbers are stored, and are part of a dump. */
typedef struct EventOrder
{
	/*
	 * The events of a line are done in order.  A key's events share a line, as
	 * do those of a table's barriers that hold others back.  Any other event
	 * has the line -seq to itself.
	 */
	int64 line;

	/*
	 * 0 unless capture made the event.  Otherwise its Barrier, the hash of its
	 * table's name, and for a rename the hash of the old name.
	 */
	int64 tables;
} EventOrder;

/* Why an event is held.  The numbers are stored, and are part of a dump. */
typedef enum Verdict
{
	VERDICT_NONE, /* only for an earlier event of its key */
	VERDICT_SNOOZED,
	VERDICT_SUSPECT, /* it or its key has failed, perhaps by another's fault */
	VERDICT_FAILED,	 /* it has failed alone, so it can run out of attempts */
	VERDICT_FINAL,	 /* its worker has given it up */
	VERDICT_LOST,
	VERDICT_EXPIRED /* as VERDICT_SUSPECT, and its worker may have died */
} Verdict;

typedef struct Retry
{
	int32 verdict;
	int32 attempts;
	TimestampTz at; /* it is not handed out earlier */
} Retry;

/* The line of the barriers that concern more than one table's name. */
#define SHARED_BARRIER_LINE 2

extern int64 line_of_key(const char *key, uint32 bytes);
extern const char *key_in_utf8(const char *key, uint32 *bytes);
extern EventOrder event_order(const Event *event, int64 seq);
extern int64 line_of_barriers(int64 tables);
extern bool tables_overlap(int64 tables, int64 others);
extern int64 tables_join(int64 tables, int64 others);
extern int64 tables_any(void);

static inline Barrier
tables_barrier(int64 tables)
{
	return (Barrier) (tables & 3);
}

/* Does the key wait because of a failure? */
static inline bool
retry_is_failing(const Retry *retry)
{
	return retry->verdict >= VERDICT_SUSPECT && retry->verdict != VERDICT_LOST;
}

/* Is the event never to be tried again, unless someone asks for that? */
static inline bool
retry_is_exhausted(const Retry *retry, int64 max_attempts)
{
	return retry->verdict == VERDICT_FINAL ||
		   (retry->verdict == VERDICT_FAILED &&
			retry->attempts >= max_attempts);
}

/*
 * Is the event's next attempt its last, after a lease has run out on it and on
 * others?  A worker that always has many events would never have it alone.  So
 * a lease takes one such event at a time, which gets the blame if it runs out.
 */
static inline bool
retry_is_on_trial(const Retry *retry, int64 max_attempts)
{
	return retry->verdict == VERDICT_EXPIRED &&
		   retry->attempts + 1 >= max_attempts;
}

#endif
