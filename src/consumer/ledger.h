/*
 * ledger.h
 *	  What a shared consumer's steps add up to.
 */
#ifndef SR_CONSUMER_LEDGER_H
#define SR_CONSUMER_LEDGER_H

#include "consumer/rows.h"
#include "util/runs.h"

typedef struct LedgerLease
{
	int64 id;
	bool closed; /* any events that it still has count as failed */
	int64 events;
	TimestampTz until;		  /* corrected, if the clock has been set back */
	const StepRow *first;	  /* the grant that began it */
	const StepRow *latest;	  /* its last grant or extension: worker and pid */
	const StepRow *heartbeat; /* its last STEP_EXTEND, or NULL */
	const StepRow *closing;
} LedgerLease;

/* An event that is under a lease. */
typedef struct LedgerEvent
{
	StepEvent event;
	LedgerLease *lease;
	const StepRow *grant; /* its "at" is when the worker got the event */
	int64 missed;
} LedgerEvent;

/* What has committed, with this transaction's own steps. */
typedef struct Ledger
{
	Runs passed;  /* sorted; has all numbers up to the consumer's acked_seq */
	List *events; /* of LedgerEvent, by seq */
	List *leases; /* of LedgerLease that are open or have events */
	Tally tally;
	TimestampTz leased_at; /* the latest grant or extension; 0: none */

	List *slots;	 /* a StepRow for each slot, from 0; some are STEP_FREE */
	List *in_flight; /* the StepRows of other open transactions, by number */
	List *ended; /* for each grant that a STEP_END has ended: that step, naming
				  * the grant's events; only with LEDGER_OPEN_STEPS */
	int64 last_number;

	/* The rows are an earlier release's, and the above is what they mean. */
	bool needs_conversion;
} Ledger;

/* What a consumer has lost, and has yet to record. */
typedef struct Shortfall
{
	Range range;	/* count is 0 if it has lost nothing */
	LossList parts; /* the same with reasons */
	Runs holes;		/* the numbers that recording it passes */
} Shortfall;

/* Which events do not count as lost, though the stream no longer has them. */
typedef struct Excuses
{
	bool expired_leases;   /* those of a lease that no claim has ended yet */
	bool losses_in_flight; /* those that an open transaction is recording */
	bool for_record;	   /* the holes must have no event that is not lost */
} Excuses;

/* The parts of ledger_load_parts. */
#define LEDGER_OWN_STEPS 1	/* without it, they are in flight like others' */
#define LEDGER_OPEN_STEPS 2 /* add up those in flight too, but for folds */
#define LEDGER_LEASES 4

extern int ledger_slot_count(Consumer *consumer);
extern bool ledger_step_skips_gap(const StepRow *step);
extern void ledger_load_parts(Consumer *consumer, Snapshot snapshot, int parts,
							  Ledger *ledger);
extern void ledger_load(Consumer *consumer, Snapshot snapshot, Ledger *ledger);
extern int64 ledger_position(const Ledger *ledger);
extern LedgerEvent *ledger_find_event(const Ledger *ledger, int64 seq);
extern void ledger_find_loss(const Consumer *consumer, const Ledger *ledger,
							 StateCopy *copy, int64 through, Excuses excuses,
							 Shortfall *loss);

#endif
