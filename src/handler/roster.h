/*
 * roster.h
 *	  The server's handlers and their workers, in shared memory.
 */
#ifndef SR_HANDLER_ROSTER_H
#define SR_HANDLER_ROSTER_H

#include "consumer/definition.h"
#include "handler/portion.h"
#include "storage/latch.h"
#include "storage/lwlock.h"
#include "storage/proc.h"

/* Times and delays here are in milliseconds, by background_clock_ms. */
#define NEVER PG_INT64_MAX

/* A handler whose turn takes longer is slow; see schedule.c. */
#define QUICK_TURN_MS 1000

/* One handler, as a worker takes it for a turn and hands it back. */
typedef struct Job
{
	Oid stream;
	Oid consumer;
	char name[NAMEDATALEN];
	Oid owner;
	bool past_restore; /* none is running, and none can begin */
	int trouble; /* the SQLSTATE last logged for a failure to claim, or 0 */
	int conflict_rest_ms; /* the delay after the next conflict */
	Portion portion;
} Job;

/* How a turn ended. */
typedef struct Outcome
{
	bool gone;		/* the consumer has no handler, or does not exist */
	int64 rest_ms;	/* no turn before this has passed */
	int64 again_ms; /* a turn after this, even with no news; or NEVER */
} Outcome;

typedef struct Handler
{
	Oid database; /* invalid while the entry is free */
	Oid payer;	  /* the role against whose share the entry counts */
	Job job;
	int slot; /* for registry_watch */

	/* A transaction that has stored the definition, until it is seen to end. */
	TransactionId changed_by;
	bool tentative; /* only that transaction knows of the handler */

	bool running;
	bool slow; /* its last turn was longer than QUICK_TURN_MS */
	int64 due_at;
	int64 rests_until;
	uint64 last_turn;		 /* turns are numbered across all handlers */
	uint64 owners_last_turn; /* of any handler with its owner and database */
} Handler;

typedef enum SeatState
{
	SEAT_EMPTY,
	SEAT_BUSY, /* its worker has a turn, or is starting in order to take one */
	SEAT_IDLE,
	SEAT_LEAVING
} SeatState;

/* The place of one worker, which serves one role in one database. */
typedef struct Seat
{
	SeatState state;
	uint32 ticket; /* tells its worker from the seat's earlier ones */
	Oid database;
	Oid role;
	int64 taken_at;
	uint64 last_turn;
	Handler *handler; /* while busy */
	int64 turn_began;
	bool preempted;	 /* its worker has been told to exit, for another's sake */
	PGPROC *process; /* NULL until the worker has started */
} Seat;

/* Everything here is read and written under roster_lock. */
typedef struct Roster
{
	Latch *launcher; /* NULL while there is none */
	uint64 turns;
	uint32 tickets;
	int handlers_used; /* entries from here on are free */
	Handler *handlers; /* roster_max_handlers of them */
	Seat *seats;	   /* max_worker_processes of them */
} Roster;

extern int roster_max_handlers;
extern Roster *roster;
extern LWLock *roster_lock;

extern void roster_request_shmem(void);
extern void roster_init_shmem(void);

extern void roster_definition_stored(const Definition *definition,
									 bool restored);
extern void roster_discover(void);

extern void roster_forget(Handler *handler);
extern void roster_end_turn(Seat *seat, const Job *job, Outcome outcome);
extern void roster_unlock_and_wake(void);

#endif
