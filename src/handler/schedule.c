/*
 * schedule.c
 *	  Giving handlers their turns.  This runs in the launcher.
 *
 * A handler is due when its stream has changed, or at a time that its last
 * turn named, as for a retry.  The launcher watches the streams as any waiter
 * does, so with nothing due it sleeps, and a commit wakes it.
 *
 * An owner, in this file, is a role in one database, and a worker serves one
 * owner.  Owners take turns, and so do the handlers of each.  A worker stays
 * for a while after a turn, so that the next starts at once.  If all seats are
 * taken, an idle worker that cannot serve the next handler is sent away.
 *
 * A call may hang for as long as its owner likes, and nothing tells which
 * owners are one person.  So where there are several, two rules apply:
 *
 * - Neither one owner's handlers, nor the slow handlers of all owners together,
 *   are given the last seat.
 * - If long turns still keep a handler waiting, one of another owner's is
 *   ended, which uses no attempts.  The latest goes first, so that the longest
 *   calls do finish.
 */
#include "postgres.h"

#include "handler/crashes.h"
#include "handler/roster.h"
#include "handler/schedule.h"
#include "miscadmin.h"
#include "replication/syncrep.h"
#include "storage/ipc.h"
#include "storage/procarray.h"
#include "stream/registry.h"
#include "util/background.h"
#include "utils/memutils.h"

/* Then it leaves, and its successor takes up the role's current settings. */
#define WORKER_LIFE_MS 60000

/* For what wakes nobody when it ends: a rollback, a lock, a lack of workers. */
#define RECHECK_MS 250

/* A worker that cannot even start is not replaced faster than this. */
#define RESTART_MS 1000

/* As long as the default of handler_timeout_seconds lets a call run. */
#define SLOW_TURN_MS 60000

/* The launcher, a sampler, one for timers, and logical replication's. */
#define OTHER_WORKERS 4

/* One look at the roster. */
typedef struct Pass
{
	int64 now;
	int64 wake_at;
	int max_seats;
	int taken;	 /* seats that are not empty */
	int leaving; /* of those, the ones that no due handler is counting on */
	bool several_owners;
	int share;	   /* of seats, for one owner and for all slow handlers */
	bool full;	   /* no further handler can have a seat, but by preemption */
	List *to_wake; /* latches */
} Pass;

int schedule_max_workers;

/* The process of each seat that is not empty. */
static BackgroundWorkerHandle **workers;

/* A worker whose launcher is gone would never be sent away. */
static void
stop_workers(int code, Datum arg)
{
	for (int i = 0; i < max_worker_processes; i++)
		if (workers[i] != NULL)
			TerminateBackgroundWorker(workers[i]);
}

/* Free the seat of a worker that has ended, even if in the middle of a turn. */
static void
vacate(Seat *seat)
{
	if (seat->state == SEAT_BUSY)
		roster_end_turn(seat, NULL, (Outcome){.rest_ms = RESTART_MS});
	*seat = (Seat){.state = SEAT_EMPTY};
}

/* Take charge of the roster, perhaps from an earlier launcher. */
void
schedule_begin(void)
{
	workers = MemoryContextAllocZero(TopMemoryContext,
									 max_worker_processes * sizeof(*workers));
	before_shmem_exit(stop_workers, 0);

	LWLockAcquire(roster_lock, LW_EXCLUSIVE);
	roster->launcher = MyLatch;
	for (int i = 0; i < max_worker_processes; i++)
		vacate(&roster->seats[i]);
	for (int i = 0; i < roster->handlers_used; i++)
		roster->handlers[i].due_at = 0;
	LWLockRelease(roster_lock);
}

static void
wake_by(Pass *pass, int64 time)
{
	pass->wake_at = Min(pass->wake_at, time);
}

static void
send_away(Pass *pass, Seat *seat)
{
	seat->state = SEAT_LEAVING;
	if (seat->process != NULL)
		pass->to_wake = lappend(pass->to_wake, &seat->process->procLatch);
}

/* Count the seats, after seeing to the workers that have ended or grown old. */
static void
review_seats(Pass *pass)
{
	for (int i = 0; i < max_worker_processes; i++)
	{
		Seat *seat = &roster->seats[i];
		int64 retires_at = seat->taken_at + WORKER_LIFE_MS;

		if (seat->state == SEAT_EMPTY)
			continue;
		if (background_has_ended(workers[i]))
		{
			workers[i] = NULL;
			vacate(seat);
			continue;
		}
		if (seat->state == SEAT_IDLE &&
			(pass->now >= retires_at || i >= pass->max_seats))
			send_away(pass, seat);
		else if (seat->state == SEAT_IDLE)
			wake_by(pass, retires_at);
		pass->taken++;
		pass->leaving += seat->state == SEAT_LEAVING;
	}
}

/* The launcher has one watch on a stream, for all of its handlers. */
static void
note_news(Pass *pass, Oid database, Oid stream)
{
	for (int i = 0; i < roster->handlers_used; i++)
	{
		Handler *handler = &roster->handlers[i];

		if (handler->database == database && handler->job.stream == stream)
			handler->due_at = Min(handler->due_at, pass->now);
	}
}

/*
 * Learn whether a handler that is not running has become due, or has gone with
 * its stream.  The stream of a running one is not watched, so that a busy
 * stream does not wake the launcher at each commit; the watch that has lapsed
 * meanwhile tells of them afterwards.
 */
static void
review_handler(Pass *pass, Handler *handler)
{
	bool exists;

	if (!registry_watch((StreamKey){handler->database, handler->job.stream},
						&handler->slot, &exists))
		note_news(pass, handler->database, handler->job.stream);

	if (!exists)
	{
		crashes_forget(handler->database, handler->job.consumer);
		roster_forget(handler);
	}
	else if (!TransactionIdIsValid(handler->changed_by))
		return;
	else if (TransactionIdIsInProgress(handler->changed_by))
		wake_by(pass, pass->now + RECHECK_MS);
	else
	{
		handler->changed_by = InvalidTransactionId;
		handler->tentative = false;
		handler->due_at = pass->now;
	}
}

static bool
is_waiting(const Handler *handler)
{
	return OidIsValid(handler->database) && !handler->running;
}

static bool
same_owner(const Handler *a, const Handler *b)
{
	return a->database == b->database && a->job.owner == b->job.owner;
}

static int
compare_turns(const ListCell *a, const ListCell *b)
{
	const Handler *one = lfirst(a);
	const Handler *other = lfirst(b);
	uint64 first = one->owners_last_turn;
	uint64 second = other->owners_last_turn;

	if (first == second)
	{
		first = one->last_turn;
		second = other->last_turn;
	}
	return (first > second) - (first < second);
}

/* The handlers that should have a turn now, the longest waiting first. */
static List *
list_due(Pass *pass)
{
	List *due = NIL;
	const Handler *previous = NULL;

	for (int i = 0; i < roster->handlers_used; i++)
		if (is_waiting(&roster->handlers[i]))
			review_handler(pass, &roster->handlers[i]);

	for (int i = 0; i < roster->handlers_used; i++)
	{
		Handler *handler = &roster->handlers[i];
		int64 time = Max(handler->due_at, handler->rests_until);

		if (!OidIsValid(handler->database))
			continue;
		pass->several_owners |=
			previous != NULL && !same_owner(handler, previous);
		previous = handler;

		if (handler->running || handler->tentative)
			continue;
		if (time <= pass->now)
			due = lappend(due, handler);
		else
			wake_by(pass, time);
	}
	pass->share = Max(1, pass->max_seats - pass->several_owners);
	list_sort(due, compare_turns);
	return due;
}

/* Send a handler and its owner to the back of the queue. */
static void
note_turn(Handler *handler)
{
	handler->last_turn = ++roster->turns;
	for (int i = 0; i < roster->handlers_used; i++)
		if (same_owner(&roster->handlers[i], handler))
			roster->handlers[i].owners_last_turn = roster->turns;
}

/* How many seats the handlers of this one's owner have. */
static int
seats_of_owner(const Handler *handler)
{
	int seats = 0;

	for (int i = 0; i < max_worker_processes; i++)
		seats += roster->seats[i].state == SEAT_BUSY &&
				 same_owner(roster->seats[i].handler, handler);
	return seats;
}

/* How many have a handler that is known to be slow, or is turning out so. */
static int
slow_seats(const Pass *pass)
{
	int seats = 0;

	for (int i = 0; i < max_worker_processes; i++)
	{
		const Seat *seat = &roster->seats[i];

		seats += seat->state == SEAT_BUSY &&
				 (seat->handler->slow ||
				  pass->now - seat->turn_began >= QUICK_TURN_MS);
	}
	return seats;
}

/* Of two busy seats, the one whose turn began later.  The first may be NULL. */
static Seat *
later_turn(Seat *a, Seat *b)
{
	return a != NULL && a->last_turn > b->last_turn ? a : b;
}

/*
 * The turn to end for a waiting handler, or NULL.  A slow handler was promised
 * time, unless its owner has more than its part of the seats.  Only the latest
 * of those promises runs out.  Otherwise calls that take longer would end each
 * other in turn, and none would ever finish.
 */
static Seat *
find_overdue(const Pass *pass, const Handler *waiting)
{
	Seat *overdue = NULL;
	Seat *promised = NULL;

	for (int i = 0; i < max_worker_processes; i++)
	{
		Seat *seat = &roster->seats[i];
		int lead;

		if (seat->state != SEAT_BUSY || seat->preempted ||
			same_owner(seat->handler, waiting))
			continue;

		/* Ending a wait for a standby would show others a commit too soon. */
		if (seat->process != NULL &&
			seat->process->syncRepState != SYNC_REP_NOT_WAITING)
			continue;

		lead = seats_of_owner(seat->handler) - seats_of_owner(waiting);
		if (!seat->handler->slow || lead > 1)
		{
			if (seat->process != NULL &&
				pass->now >= seat->turn_began + QUICK_TURN_MS)
				overdue = later_turn(overdue, seat);
		}
		else if (lead == 1)
			promised = later_turn(promised, seat);
	}
	if (overdue == NULL && promised != NULL &&
		pass->now >= promised->turn_began + SLOW_TURN_MS)
		return promised;
	return overdue;
}

/* Is this a slow handler, and have those all the seats that they may? */
static bool
is_kept_out_by_slow(const Pass *pass, const Handler *handler)
{
	return handler->slow && slow_seats(pass) >= pass->share;
}

/*
 * A handler has no seat.  Unless a quick turn is about to free one, end a long
 * one, and give its worker time to go before ending another.
 */
static void
preempt_for(Pass *pass, const Handler *waiting)
{
	static int64 not_before;
	Seat *seat;

	if (!pass->several_owners || pass->taken == 0)
		return;
	wake_by(pass, pass->now + RECHECK_MS);
	if (pass->now < not_before ||
		(slow_seats(pass) < pass->taken && !is_kept_out_by_slow(pass, waiting)))
		return;
	seat = find_overdue(pass, waiting);
	if (seat == NULL)
		return;
	not_before = pass->now + QUICK_TURN_MS;
	seat->preempted = true;
	note_turn(seat->handler);
	TerminateBackgroundWorker(workers[seat - roster->seats]);
}

/* An idle worker that can serve the handler, or NULL. */
static Seat *
find_suitable(const Handler *handler)
{
	for (int i = 0; i < max_worker_processes; i++)
	{
		Seat *seat = &roster->seats[i];

		if (seat->state == SEAT_IDLE && seat->database == handler->database &&
			seat->role == handler->job.owner)
			return seat;
	}
	return NULL;
}

static void
report_no_worker(void)
{
	ereport(WARNING, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
					  errmsg("no background worker is free to run handlers"),
					  errdetail("Their events wait until one is."),
					  errhint("Raise max_worker_processes.")));
}

/* Start a worker in an empty seat.  NULL if there is no room for another. */
static Seat *
start_worker(Pass *pass, const Handler *handler)
{
	static bool warned;
	uint32 ticket = ++roster->tickets;
	int i = 0;

	if (pass->taken >= pass->max_seats)
		return NULL;
	while (roster->seats[i].state != SEAT_EMPTY)
		i++;

	workers[i] =
		background_start("handler", "sr_handler_main", UInt32GetDatum(ticket));
	if (workers[i] == NULL)
	{
		if (!warned && pass->taken == 0)
			report_no_worker();
		warned |= pass->taken == 0;
		wake_by(pass, pass->now + RECHECK_MS);
		return NULL;
	}
	warned = false;
	pass->taken++;
	roster->seats[i] = (Seat){.ticket = ticket,
							  .database = handler->database,
							  .role = handler->job.owner,
							  .taken_at = pass->now};
	return &roster->seats[i];
}

/* See that a seat will soon be empty.  False if all their workers are busy. */
static bool
make_room(Pass *pass)
{
	Seat *stalest = NULL;

	if (pass->leaving > 0)
	{
		pass->leaving--;
		return true;
	}
	for (int i = 0; i < max_worker_processes; i++)
	{
		Seat *seat = &roster->seats[i];

		if (seat->state == SEAT_IDLE &&
			(stalest == NULL || seat->last_turn < stalest->last_turn))
			stalest = seat;
	}
	if (stalest != NULL)
		send_away(pass, stalest);
	return stalest != NULL;
}

static void
begin_turn(Pass *pass, Seat *seat, Handler *handler)
{
	seat->state = SEAT_BUSY;
	seat->handler = handler;
	note_turn(handler);
	seat->last_turn = handler->last_turn;
	handler->running = true;
	handler->due_at = NEVER;
	seat->turn_began = pass->now;
	if (seat->process != NULL)
		pass->to_wake = lappend(pass->to_wake, &seat->process->procLatch);
}

/* Find a due handler a worker, or see that it will soon have one. */
static void
place(Pass *pass, Handler *handler)
{
	Seat *seat;

	if (seats_of_owner(handler) >= pass->share)
		return;
	if (pass->full || is_kept_out_by_slow(pass, handler))
	{
		preempt_for(pass, handler);
		return;
	}
	seat = find_suitable(handler);
	if (seat == NULL && !background_can_connect(handler->database))
	{
		handler->rests_until = pass->now + RECHECK_MS;
		wake_by(pass, handler->rests_until);
		return;
	}
	if (seat == NULL)
		seat = start_worker(pass, handler);
	if (seat != NULL)
		begin_turn(pass, seat, handler);
	else if (!make_room(pass))
	{
		pass->full = true;
		preempt_for(pass, handler);
	}
}

/*
 * Start the turns that can start now.  Returns how long the launcher may sleep
 * if nothing wakes it.  Leaves garbage in the current memory context.
 */
long
schedule_handlers(long longest_nap_ms)
{
	int64 now = background_clock_ms();
	Pass pass = {.now = now,
				 .wake_at = now + longest_nap_ms,
				 .max_seats =
					 Min(schedule_max_workers,
						 Max(1, max_worker_processes - OTHER_WORKERS))};
	ListCell *cell;

	LWLockAcquire(roster_lock, LW_EXCLUSIVE);
	review_seats(&pass);
	foreach(cell, list_due(&pass))
		place(&pass, lfirst(cell));
	LWLockRelease(roster_lock);

	foreach(cell, pass.to_wake)
		SetLatch(lfirst(cell));
	return (long) Max(0, pass.wake_at - now);
}
