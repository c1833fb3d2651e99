/*
 * tend.h
 *	  What becomes of events that are not simply done.
 */
#ifndef SR_CONSUMER_TEND_H
#define SR_CONSUMER_TEND_H

#include "consumer/intake.h"

/*
 * How many events a call's chores may move, if it has other work or has none.
 */
#define FEW_CHORES 1000
#define MANY_CHORES 10000

/* As a delay: the consumer's own backoff. */
#define LEASE_BACK_OFF (-1)

/* An event with its row in the hold, which may have yet to be stored. */
typedef struct Loaded
{
	HeldRow row;
	StoredEvent stored; /* good until the next fetch */
} Loaded;

extern HeldRow *tend_row(Work *work, const Entry *entry);
extern Fetched tend_load(Work *work, Fetcher *fetcher, const Entry *entry,
						 Loaded *loaded);
extern Entry *tend_find(Board *board, int64 seq);

/* These take an entry of one event. */
extern void tend_store(Work *work, Entry *entry, HeldRow *row, int64 old_bytes);
extern void tend_finish(Work *work, Entry *entry, bool acknowledged);
extern void tend_return(Work *work, Entry *entry);
extern bool tend_bury(Work *work, Entry *entry, Loaded *loaded,
					  const char *error);
extern void tend_fail(Work *work, Entry *entry, Verdict verdict,
					  TimestampTz failed_at, int64 delay, const char *error);

extern void tend_expire_leases(Work *work);
extern void tend_expire_copies(Work *work, Line *line);
extern void tend_line(Work *work, Line *line);
extern void tend_waiting_barrier(Work *work, Line *line);
extern bool tend_chores(Work *work, int budget);

extern void tend_prune(Work *work);
extern Range tend_find_loss(Work *work, bool with_gap, bool to_record);

#endif
