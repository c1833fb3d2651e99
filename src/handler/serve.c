/*
 * serve.c
 *	  The life of a worker that runs handlers.
 *
 * It sleeps until the launcher gives its seat a handler, runs calls of that
 * handler for a short turn, and hands it back.  It holds no lock or snapshot in
 * between, and exits when the launcher sends it away.
 */
#include "postgres.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "handler/crashes.h"
#include "handler/handle.h"
#include "handler/role.h"
#include "handler/serve.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/ipc.h"
#include "util/background.h"
#include "util/compat.h"
#include "utils/guc.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"

/* A turn ends with the first call to end after this long. */
#define TURN_MS 100

/* A worker that is ended in each turn must not be replaced in a tight loop. */
#define INTERRUPTED_REST_MS 100

#define LOCK_CHECK_MS 100
#define WAIT_CLASS_MASK 0xFF000000U
#define KEPT_MEMORY_BYTES (32 * 1024 * 1024)

static uint32 my_ticket;
static Job job; /* a private copy, during a turn */
static bool in_turn;
static TimeoutId lock_timer;

/*
 * Take the roster's lock.  Returns NULL if a new launcher has taken the seat.
 */
static Seat *
lock_seat(void)
{
	LWLockAcquire(roster_lock, LW_EXCLUSIVE);
	for (int i = 0; i < max_worker_processes; i++)
		if (roster->seats[i].state != SEAT_EMPTY &&
			roster->seats[i].ticket == my_ticket)
			return &roster->seats[i];
	return NULL;
}

/* The state of this worker's seat.  If that is busy, the turn has begun. */
static SeatState
look_at_seat(Oid *database)
{
	Seat *seat = lock_seat();
	SeatState state = SEAT_LEAVING;

	if (seat != NULL)
	{
		state = seat->state;
		seat->process = MyProc;
		*database = seat->database;
	}
	if (state == SEAT_BUSY)
		job = seat->handler->job;
	LWLockRelease(roster_lock);
	return state;
}

static void
end_turn(Outcome outcome, bool leaving)
{
	Seat *seat = lock_seat();

	in_turn = false;
	if (seat != NULL)
		roster_end_turn(seat, &job, outcome);
	if (seat != NULL && leaving)
		seat->state = SEAT_LEAVING;
	roster_unlock_and_wake();
}

/* Pass on what a turn has learned, even if that was by ending the process. */
static void
exit_during_turn(int code, Datum arg)
{
	Seat *seat;
	bool preempted;

	/* Its signal handler needs MyProc, which is about to go. */
	disable_timeout(lock_timer, false);
	if (!in_turn)
		return;
	LWLockReleaseAll();
	seat = lock_seat();
	preempted = seat == NULL || seat->preempted;
	LWLockRelease(roster_lock);

	/* Making way for a handler, or for a command, is no event's fault. */
	handle_interrupted(!preempted && background_can_connect(MyDatabaseId));
	end_turn((Outcome){.rest_ms = INTERRUPTED_REST_MS}, true);
}

/*
 * In a deadlock, the process that notices it fails, and each looks only once.
 * A handler merely tries again, so while it and a command both wait for locks,
 * it looks often enough to be the one.  Runs in a signal handler.
 */
static void
look_for_deadlock(void)
{
	for (int i = 0; MyProc->waitLock != NULL && i < MaxBackends; i++)
	{
		const volatile PGPROC *process = &ProcGlobal->allProcs[i];
		uint32 event = process->wait_event_info;

		if (process != MyProc && process->databaseId == MyDatabaseId &&
			(event == (PG_WAIT_LOCK | LOCKTAG_RELATION) ||
			 event == (PG_WAIT_LOCK | LOCKTAG_ADVISORY)) &&
			process->waitLockMode > RowExclusiveLock)
			CheckDeadLockAlert();
	}
}

/*
 * A process that exits drops its temporary tables, and cannot be interrupted
 * while it waits for their locks.  A worker would keep its seat for as long as
 * another session liked.  So it fails instead, which skips only that step, and
 * leaves the tables to autovacuum.  Runs in a signal handler.
 */
static void
check_lock_wait(void)
{
	if (!proc_exit_inprogress)
		look_for_deadlock();
	else if (!ProcDiePending &&
			 (MyProc->wait_event_info & WAIT_CLASS_MASK) == PG_WAIT_LOCK)
	{
		/* proc_exit holds them off, once. */
		RESUME_INTERRUPTS();
		ProcDiePending = InterruptPending = true;
	}
}

static Outcome
take_turn(void)
{
	int64 ends_at = background_clock_ms() + TURN_MS;
	Outcome outcome = {.again_ms = NEVER};

	while (handle_next(&job, &outcome))
	{
		CHECK_FOR_INTERRUPTS();
		if (background_clock_ms() >= ends_at)
			return (Outcome){.again_ms = 0};
	}
	return outcome;
}

/* Sleep until woken, and do what an idle backend does meanwhile. */
static void
idle(uint32 wait_event)
{
	/* Autovacuum goes by these counts.  The server may put them off. */
	long flush_in_ms = pgstat_report_stat(false);

	WaitLatch(MyLatch,
			  WL_LATCH_SET | WL_EXIT_ON_PM_DEATH |
				  (flush_in_ms > 0 ? WL_TIMEOUT : 0),
			  flush_in_ms, wait_event);
	ResetLatch(MyLatch);

	/* There is nothing to cancel. */
	QueryCancelPending = false;
	background_take_signals();
}

/*
 * glibc would return each call's memory to the kernel, and fault it in again
 * for the next, which doubles the cost of a rollup.
 */
static void
keep_freed_memory(void)
{
#ifdef __GLIBC__
	mallopt(M_MMAP_THRESHOLD, KEPT_MEMORY_BYTES / 2);
	mallopt(M_TRIM_THRESHOLD, KEPT_MEMORY_BYTES);
#endif
}

void
sr_handler_main(Datum arg)
{
	Oid database;
	SeatState state;
	uint32 wait_event;

	my_ticket = DatumGetUInt32(arg);
	if (look_at_seat(&database) == SEAT_LEAVING)
		return;
	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	crashes_catch_signal();
	background_connect(database);
	lock_timer = RegisterTimeout(USER_TIMEOUT, check_lock_wait);
	keep_freed_memory();
	before_shmem_exit(exit_during_turn, 0);
	wait_event = compat_wait_event("StreamRingHandlerIdle");

	while ((state = look_at_seat(&database)) != SEAT_LEAVING)
	{
		if (state == SEAT_BUSY)
		{
			in_turn = true;
			enable_timeout_every(lock_timer,
								 TimestampTzPlusMilliseconds(
									 GetCurrentTimestamp(), LOCK_CHECK_MS),
								 LOCK_CHECK_MS);
			end_turn(take_turn(), false);
			if (!OidIsValid(MyProc->tempNamespaceId))
				disable_timeout(lock_timer, false);
			pgstat_report_activity(STATE_IDLE, NULL);
		}
		idle(wait_event);
	}
}
