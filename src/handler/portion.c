/*
 * portion.c
 *	  How many events a handler gets at a time.
 *
 * Large calls share the cost of a commit, and short ones let other handlers
 * have a turn, so the size follows the handler's speed.
 *
 * The size is also how an error is traced to its event.  A call that fails is
 * rolled back and offered again in halves, until one event fails alone.  Each
 * half is a transaction, not a subtransaction, so that an error which comes
 * only at commit, as from a deferred constraint, is traced like any other.
 */
#include "postgres.h"

#include "handler/portion.h"
#include "mb/pg_wchar.h"

#define FIRST_CALL_EVENTS 1000
#define MAX_CALL_EVENTS 10000

/* A call should take no longer than this, or a quarter of its timeout. */
#define TARGET_MS 200

void
portion_init(Portion *portion)
{
	*portion = (Portion){.limit = FIRST_CALL_EVENTS};
}

/* A call has committed. */
void
portion_succeeded(Portion *portion, int events, int64 took_ms, int64 timeout_ms)
{
	int64 target_ms = Max(1, Min(TARGET_MS, timeout_ms / 4));

	if (portion->suspects > 0)
	{
		/* Fewer than were asked for are the last of them. */
		portion->suspects =
			events < portion->limit ? 0 : Max(0, portion->suspects - events);
	}
	else if (took_ms > target_ms)
		portion->limit = (int) Max(1, events * target_ms / took_ms);
	else if (2 * events > portion->limit && 2 * took_ms <= target_ms)
		portion->limit = Min(2 * events, MAX_CALL_EVENTS);
}

/*
 * A call was rolled back.  Halving would cost a timeout at each step, so
 * after a timeout the events go singly, which costs only one more.
 */
void
portion_failed(Portion *portion, int events, int64 first_seq, const char *error,
			   bool timed_out)
{
	if (events > 1)
	{
		portion->suspects = events;
		portion->limit = timed_out ? 1 : events / 2;
		return;
	}

	/* The limit stays, so a failing retry does not slow the other keys. */
	portion->failed_seq = first_seq;
	strlcpy(portion->error, error,
			pg_mbcliplen(error, (int) strlen(error), PORTION_ERROR_BYTES - 1) +
				1);
}

/* A call has lost to another transaction, which a smaller one may not meet. */
void
portion_conflicted(Portion *portion, int events)
{
	portion->limit = Max(1, events / 2);
}

/*
 * The consumer has been told of failed_seq.  After a search the limit grows
 * again from 1, so if every event fails, each costs one call and not a search.
 */
void
portion_recorded(Portion *portion)
{
	portion->failed_seq = 0;
	portion->suspects = 0;
}
