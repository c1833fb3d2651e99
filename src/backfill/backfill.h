/*
 * backfill.h
 *	  Publishing a table's existing rows.
 */
#ifndef SR_BACKFILL_BACKFILL_H
#define SR_BACKFILL_BACKFILL_H

#include "migration/feed.h"
#include "utils/jsonb.h"

/* What to publish, and how. */
typedef struct BackfillOrder
{
	Feed feed;
	char *stream_name;
	char *condition; /* NULL: every row */

	/* If valid, the rows are this partition's, and the condition is not run. */
	Oid partition;
	char *mark_members;
	Jsonb *scope;

	const char *consumer; /* NULL: for every reader */
	bool restart;

	/* The server does a backfill in turns.  0: until it is done. */
	int turn_ms;

	/* Commits, and begins a transaction under READ COMMITTED. */
	void (*next_transaction)(void);
} BackfillOrder;

typedef enum BackfillOutcome
{
	BACKFILL_DONE,
	BACKFILL_PAUSED,  /* its turn is over */
	BACKFILL_HELD_UP, /* in that turn it got nowhere */
	BACKFILL_TAKEN	  /* another process is backfilling the table */
} BackfillOutcome;

extern bool backfill_narrow_to(BackfillOrder *order, Oid partition);
extern BackfillOutcome backfill_run(const BackfillOrder *order);

#endif
