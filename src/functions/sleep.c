/*
 * sleep.c
 *	  Sleeping until there is something to read.
 *
 * A waiter opens its streams for each look and holds no lock in between, so
 * it delays no DDL, and a drop or a REVOKE ends the wait with an error.  On a
 * primary, commits set its latch.  Replay calls no extension, so on a standby
 * it watches the replay position, which costs no look at any stream.
 *
 * One event is work for one worker, so those of a shared consumer queue.  A
 * waiter on several consumers does not, as it must look at the others
 * meanwhile.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlogrecovery.h"
#include "common/hashfn.h"
#include "consumer/claim.h"
#include "consumer/selection.h"
#include "functions/sleep.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "stream/upkeep.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#define MIN_FILTERED_NAP_USECS 10000
#define MIN_STANDBY_NAP_MS 1
#define MAX_STANDBY_NAP_MS 16

static bool
look(Watch *watch, bool last_look, TimestampTz *retry_at)
{
	Stream stream;
	Consumer consumer;
	bool ready;

	watch->looks++;
	stream_open(&stream, watch->stream, STREAM_READ);
	stream_watch(&stream);
	if (watch->consumer == NULL)
		ready =
			deliver_has_news(&stream, watch->start, watch->filter,
							 watch->gap_is_news, last_look, &watch->held_back);
	else
	{
		consumer_open(&consumer, &stream, watch->consumer, USE_WATCH, false);
		watch->shared = consumer.def.partitions > 0;
		if (watch->shared)
			ready = claim_is_possible(&consumer, watch->lease, retry_at);
		else if (selection_is_partial(&consumer))
			ready =
				!consumer.def.paused &&
				plain_filter_has_work(&consumer, &watch->unwanted, retry_at);
		else
			ready =
				!consumer.def.paused &&
				deliver_has_news(
					&stream,
					(ReadStart){START_AFTER_SEQ, consumer.row.acked_seq}, NULL,
					!consumer.def.skip_gaps, last_look, &watch->held_back);
		consumer_close(&consumer);
	}

	/* Pass unwanted events before they expire, or they would count as a gap. */
	if (watch->filter != NULL ||
		(!ready && store_addressed_seq(&stream, true) > 0))
		*retry_at =
			Min(*retry_at, GetCurrentTimestamp() +
							   Max(MIN_FILTERED_NAP_USECS,
								   (int64) (stream.settings.retention_seconds *
											USECS_PER_SEC / 4)));
	stream_close_unlock(&stream);
	return ready;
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

	while (!wake_nap(Min(step, milliseconds_until(until))) &&
		   GetXLogReplayRecPtr(NULL) == replayed && RecoveryInProgress() &&
		   GetCurrentTimestamp() < until)
		step = Min(2 * step, MAX_STANDBY_NAP_MS);
}

/*
 * Queue behind this role's other waiters for the consumer, so that only one
 * looks.  Not for a transaction that has written, as it may see other work.
 */
static void
await_turn(const Watch *watch, TimestampTz deadline)
{
	uint64 queue = (uint64) MyDatabaseId << 32 | GetUserId();

	/* There may be work for one lease when there is none for another. */
	queue ^= (uint64) watch->lease;
	queue = hash_bytes_extended((const unsigned char *) watch->stream,
								(int) strlen(watch->stream), queue);
	wake_join_queue(hash_bytes_extended((const unsigned char *) watch->consumer,
										(int) strlen(watch->consumer), queue));
	while (!wake_is_first() && GetCurrentTimestamp() < deadline)
		wake_nap(milliseconds_until(deadline));
}

/*
 * Look at every stream.  A waiter with a filter is woken only by commits that
 * may match.  But a match that lies behind a commit in flight becomes readable
 * when that ends, whatever it holds; so then it asks to be woken by any, and
 * looks again.
 */
static bool
look_at_all(Watch *watches, int count, bool last_look, TimestampTz *until)
{
	int label_count;
	const uint32 *labels = filter_labels(watches[0].filter, &label_count);

	for (;; label_count = 0)
	{
		bool any = false;
		bool held_back = false;

		wake_only_for(labels, label_count);
		for (int i = 0; i < count; i++)
		{
			watches[i].held_back = false;
			any |= watches[i].ready = look(&watches[i], last_look, until);
			held_back |= watches[i].held_back;
		}
		if (any || !held_back || label_count == 0)
			return any;
	}
}

static bool
look_until(Watch *watches, int count, TimestampTz deadline)
{
	bool may_queue =
		count == 1 && !TransactionIdIsValid(GetTopTransactionIdIfAny());

	for (;;)
	{
		XLogRecPtr replayed = RecoveryInProgress() ? GetXLogReplayRecPtr(NULL)
												   : InvalidXLogRecPtr;
		TimestampTz until = deadline;
		bool last_look = GetCurrentTimestamp() >= deadline;
		bool any;

		PushActiveSnapshot(GetTransactionSnapshot());
		any = look_at_all(watches, count, last_look, &until);
		PopActiveSnapshot();
		if (any || last_look)
			return any;
		InvalidateCatalogSnapshot();
		MemoryContextReset(CurrentMemoryContext);
		if (!XLogRecPtrIsInvalid(replayed))
			sleep_on_standby(replayed, until);
		else if (watches[0].shared && may_queue)
		{
			may_queue = false;
			await_turn(&watches[0], deadline);
		}
		else
			wake_nap(milliseconds_until(until));
	}
}

static void
leave_queue(int code, Datum arg)
{
	wake_leave_queue();
}

/* Sets each watch's ready, and returns whether any is. */
bool
wait_for_any(Watch *watches, int count, int64 timeout_usecs)
{
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring wait", ALLOCSET_DEFAULT_SIZES);
	MemoryContext old = MemoryContextSwitchTo(context);
	bool any;

	registry_require();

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

	PG_ENSURE_ERROR_CLEANUP(leave_queue, 0);
	{
		any = look_until(watches, count, GetCurrentTimestamp() + timeout_usecs);
	}
	PG_END_ENSURE_ERROR_CLEANUP(leave_queue, 0);
	wake_leave_queue();
	MemoryContextSwitchTo(old);
	MemoryContextDelete(context);
	return any;
}
