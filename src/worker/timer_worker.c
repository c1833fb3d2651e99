/*
 * timer_worker.c
 *	  The processes that publish timers.
 *
 * When an alarm rings in a database that has no such worker, the launcher
 * starts one.  That serves the database's streams in turn, runs no user's code,
 * and stays while timers keep coming.  If a database is waiting for a worker,
 * the others leave after a short turn, and are started again in order.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/open.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/interrupt.h"
#include "storage/lmgr.h"
#include "timer/fire.h"
#include "util/background.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "worker/timer_worker.h"

#define LINGER_MS 10000
#define CROWDED_TURN_MS 100

/* Nothing tells the launcher when others free a place for a process. */
#define RETRY_MS 100

/* The launcher's workers, in TopMemoryContext: a handle for each database. */
static List *databases;
static List *handles;

/*
 * Forget the workers that have ended.  Returns whether there were any.  One may
 * have failed even to connect, and is not to be replaced in a tight loop.
 */
static bool
forget_ended(void)
{
	int before = list_length(handles);

	for (int i = before - 1; i >= 0; i--)
		if (background_has_ended(list_nth(handles, i)))
		{
			long unused = 0;

			alarm_rest(alarm_first(list_nth_oid(databases, i), NIL, &unused));
			handles = list_delete_nth_cell(handles, i);
			databases = list_delete_nth_cell(databases, i);
		}
	return list_length(handles) < before;
}

/* Start a worker for a stream's database.  False if there is no place. */
static bool
start_worker(StreamKey key)
{
	BackgroundWorkerHandle *handle;
	MemoryContext old;

	if (list_length(handles) >= Max(1, max_worker_processes / 4))
		return false;
	if (!background_can_connect(key.database))
	{
		alarm_rest(key);
		return true;
	}
	handle = background_start("timers", "sr_timers_main",
							  ObjectIdGetDatum(key.database));
	if (handle == NULL)
		return false;
	old = MemoryContextSwitchTo(TopMemoryContext);
	handles = lappend(handles, handle);
	databases = lappend_oid(databases, key.database);
	MemoryContextSwitchTo(old);
	return true;
}

/* In the launcher.  Returns how long it may sleep if nothing wakes it. */
long
timer_workers_start(long longest_nap_ms)
{
	static int64 look_at;
	int64 now = background_clock_ms();
	bool has_news = !alarm_watch();

	if (forget_ended() || has_news || now >= look_at)
	{
		long nap_ms = PG_INT32_MAX;
		StreamKey key;

		do
			key = alarm_first(InvalidOid, databases, &nap_ms);
		while (OidIsValid(key.relid) && start_worker(key));
		alarm_set_crowded(OidIsValid(key.relid));
		look_at = now + (OidIsValid(key.relid) ? RETRY_MS : nap_ms);
	}
	return (long) Min(look_at - now, longest_nap_ms);
}

/* One transaction.  It waits for no command that has the stream locked. */
static void
take_turn(Oid relid)
{
	SetCurrentStatementStartTimestamp();
	StartTransactionCommand();
	if (background_hold_extension() &&
		ConditionalLockRelationOid(relid, RowExclusiveLock) &&
		relid_is_stream(relid))
	{
		Stream stream;

		PushActiveSnapshot(GetTransactionSnapshot());
		stream_open_locked(&stream, relid);
		fire_due(&stream);
		stream_close(&stream);
		PopActiveSnapshot();
	}
	CommitTransactionCommand();
}

/* A stream's error must not keep the others from their turns. */
static void
try_turn(Oid relid)
{
	PG_TRY();
	{
		take_turn(relid);
	}
	PG_CATCH();
	{
		HOLD_INTERRUPTS();

		/* A publisher has taken the room first, which the alert tells. */
		if (geterrcode() != ERRCODE_STREAM_FULL)
			EmitErrorReport();
		AbortOutOfAnyTransaction();
		MemoryContextSwitchTo(TopMemoryContext);
		FlushErrorState();
		RESUME_INTERRUPTS();
	}
	PG_END_TRY();
}

void
sr_timers_main(Datum arg)
{
	int64 began;
	int64 last_turn;

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	background_connect(DatumGetObjectId(arg));
	background_set_for_writing();
	began = last_turn = background_clock_ms();
	for (;;)
	{
		int64 now = background_clock_ms();
		long nap_ms = (long) (last_turn + LINGER_MS - now);
		StreamKey key;

		alarm_watch();
		key = alarm_first(MyDatabaseId, NIL, &nap_ms);
		if (alarm_is_crowded() &&
			(!OidIsValid(key.relid) || now >= began + CROWDED_TURN_MS))
			return;
		if (OidIsValid(key.relid))
		{
			alarm_rest(key);
			try_turn(key.relid);
			last_turn = now;
			nap_ms = 0;
		}
		else if (nap_ms <= 0)
			return;

		/* Autovacuum goes by these counts. */
		pgstat_report_stat(false);
		if (nap_ms > 0)
			wake_nap(nap_ms);
		background_take_signals();
	}
}
