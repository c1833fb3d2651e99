/*
 * wait.c
 *	  Sleeping until there is something to read.
 *
 * A waiter opens its streams for each look and holds no lock in between, so
 * it delays no DDL, and a drop or a REVOKE ends the wait with an error.  On a
 * primary, commits set its latch.  Replay calls no extension, so on a standby
 * it watches the replay position, which costs no look at any stream.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "stream/claim.h"
#include "stream/upkeep.h"
#include "stream/wait.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/wait_event.h"

#include "compat.h"

#define MIN_STANDBY_NAP_MS 1
#define MAX_STANDBY_NAP_MS 16

/* A gap with no event after it is news only to one who would get an error. */
static bool
has_news(Stream *stream, int64 after_seq, bool gap_is_news, bool last_look)
{
	View view;
	Lag lag;

	deliver_require_events(stream);
	upkeep_view(&view, stream);

	/* A standby may only be lagging, so it has until the timeout. */
	if (stream->standby && !last_look && after_seq > view.committed_seq &&
		!range_holding(&view.window.cold.forks, after_seq))
		return false;
	view_check_position(&view, after_seq);
	view_measure(&view, after_seq, &lag);
	return lag.events > 0 || (gap_is_news && lag.lost > 0);
}

static bool
look(const Watch *watch, bool last_look, TimestampTz *retry_at)
{
	Stream stream;
	OpenConsumer open;
	const ConsumerRow *head = &open.rows.head.f;
	bool ready;

	stream_open(&stream, watch->stream, STREAM_READ);
	registry_watch(stream.shared);
	if (watch->consumer == NULL)
		ready = has_news(&stream, watch->after_seq, false, last_look);
	else
	{
		consumer_open(&open, &stream, watch->consumer, USE_WATCH, false);
		ready = head->partitions > 0 ? claim_is_possible(&open, retry_at)
									 : has_news(&stream, head->acked_seq,
												!head->skip_gaps, last_look);
		consumer_close(&open);
	}
	stream_close_unlock(&stream);
	return ready;
}

/* Returns whether the latch was set. */
static bool
nap(long milliseconds)
{
	static uint32 wait_event;
	int events;

	if (wait_event == 0)
		wait_event = compat_wait_event("StreamRingWait");
	events = WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
					   milliseconds, wait_event);
	ResetLatch(MyLatch);
	CHECK_FOR_INTERRUPTS();
	return (events & WL_LATCH_SET) != 0;
}

static long
milliseconds_until(TimestampTz time)
{
	return (long) Min(PG_INT32_MAX,
					  (Max(0, time - GetCurrentTimestamp()) + 999) / 1000);
}

static void
sleep_on_standby(XLogRecPtr replayed, TimestampTz until)
{
	long step = MIN_STANDBY_NAP_MS;

	while (!nap(Min(step, milliseconds_until(until))) &&
		   GetXLogReplayRecPtr(NULL) == replayed && RecoveryInProgress() &&
		   GetCurrentTimestamp() < until)
		step = Min(2 * step, MAX_STANDBY_NAP_MS);
}

/* Sets each watch's ready, and returns whether any is. */
bool
wait_for_any(Watch *watches, int count, int64 timeout_usecs)
{
	TimestampTz deadline = GetCurrentTimestamp() + timeout_usecs;
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring wait", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	bool any = false;

	if (IsolationUsesXactSnapshot())
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_TRANSACTION_STATE),
			 errmsg("cannot wait for stream \"%s\" at this isolation level",
					watches[0].stream),
			 errdetail(
				 "A REPEATABLE READ or SERIALIZABLE transaction cannot see events that commit after it began."),
			 errhint(
				 "Wait in a READ COMMITTED transaction, then read in a new one.")));

	for (;;)
	{
		XLogRecPtr replayed = RecoveryInProgress() ? GetXLogReplayRecPtr(NULL)
												   : InvalidXLogRecPtr;
		TimestampTz until = deadline;
		bool last_look = GetCurrentTimestamp() >= deadline;

		PushActiveSnapshot(GetTransactionSnapshot());
		for (int i = 0; i < count; i++)
			any |= watches[i].ready = look(&watches[i], last_look, &until);
		PopActiveSnapshot();
		if (any || last_look)
			break;
		InvalidateCatalogSnapshot();
		MemoryContextReset(context);
		if (XLogRecPtrIsInvalid(replayed))
			nap(milliseconds_until(until));
		else
			sleep_on_standby(replayed, until);
	}
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
	return any;
}
