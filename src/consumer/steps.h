/*
 * steps.h
 *	  Recording what a call does to a shared consumer.
 */
#ifndef SR_CONSUMER_STEPS_H
#define SR_CONSUMER_STEPS_H

#include "board/change.h"
#include "consumer/ledger.h"
#include "read/reader.h"

/* Reads events by their numbers, fastest in rising order; see intake.c. */
typedef struct Fetcher
{
	Snapshot snapshot; /* as for reader_begin */
	bool begun;
	Reader reader;
} Fetcher;

typedef struct StepEvents
{
	StepEvent *events;
	int count;
	int space;
} StepEvents;

/* What a call has done, and has yet to write. */
typedef struct Draft
{
	StepEvents returned;
	List *closed;	/* of Lease */
	Lease *emptied; /* one of those, whose events need not be listed; or NULL */
	Runs passed;
	Tally tally;
	LossList losses;

	/* The lease that the call works on, if any, and what it does for it. */
	int64 lease;
	bool has_events; /* it has given the lease events, or taken some */
	StepKind grant;	 /* STEP_GRANT, STEP_EXTEND, or STEP_FREE for neither */
	StepEvents granted;
	TimestampTz until;
	const char *worker;
	int64 missed;
} Draft;

typedef enum WorkMode
{
	WORK_LOOK,	/* writes nothing */
	WORK_WRITE, /* for a worker or an operator */
	WORK_UPKEEP /* waits for nobody */
} WorkMode;

/* A call that has a consumer's board; see work.c. */
typedef struct Work
{
	Consumer *consumer;
	WorkMode mode;
	MemoryContext context; /* lasts as long as the call */
	Filter *filter;
	Fetcher fetcher;
	Draft draft;

	Board *board;
	bool is_transient; /* it is good for this call alone */
	bool is_behind;	   /* the stream lacks events that the rows know of */
	bool is_full;	   /* reading has stopped for lack of memory */
	bool needs_conversion;

	/* For tend.c. */
	int chores_left;
	bool wants_to_write;  /* a call that only looks has found a chore */
	int64 expired_leases; /* that it has left open, and their first retry */
	TimestampTz expired_retry_at;
	bool has_no_victim;
	Line *victim;
	int64 runner_up_bytes;

	StateCopy copy; /* last, as it needs no zeroes */
} Work;

extern void steps_name_worker(Lease *lease, const char *worker);
extern void steps_grant(Work *work, Lease *lease, StepKind kind, int64 usecs,
						const char *worker);
extern void steps_set_entry(Work *work, Entry *entry, EntryState state);
extern void steps_close_lease(Work *work, Lease *lease, bool own);
extern void steps_add_untold(Work *work, int64 events);
extern void steps_write(Work *work);
extern bool steps_fold_is_due(Board *board);
extern void steps_fold_if_due(Work *work);

#endif
