/*
 * sample.c
 *	  The periodic visit to one database's streams.
 *
 * It frees what has expired, closes each stream's period of depth_history, and
 * has the alerts logged.  Each stream gets a transaction of its own, and alerts
 * are logged for a few streams at a time, so a visit holds no old snapshot.
 * One locked or damaged stream does not keep it from the others.
 */
#include "postgres.h"

#include "access/tableam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_type.h"
#include "catalog/tidy.h"
#include "catalog/visit.h"
#include "commands/defrem.h"
#include "consumer/chores.h"
#include "executor/spi.h"
#include "handler/roster.h"
#include "miscadmin.h"
#include "storage/pool.h"
#include "stream/measure.h"
#include "stream/upkeep.h"
#include "timer/timers.h"
#include "util/background.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "worker/backfill_worker.h"
#include "worker/sample.h"

#define STREAMS_PER_GROUP 100

static void
note_if_slowest(StateCopy *copy, Consumer *consumer, const Progress *progress,
				void *arg)
{
	Slowest *slowest = arg;
	int64 awake_events = progress->lag.events - progress->snoozed_events;

	slowest->lost_events += progress->lost_events;
	if (slowest->id == 0 || progress->lag.events > slowest->lag.events)
		slowest->lag = progress->lag;
	if (slowest->id == 0 || awake_events > slowest->awake_events)
	{
		slowest->id = consumer->def.id;
		slowest->awake_events = awake_events;
	}
}

void
sample_slowest(StateCopy *copy, Slowest *slowest)
{
	*slowest = (Slowest){0};
	progress_of_each(copy, note_if_slowest, slowest);
}

/* Evict what is past the bounds, and close the period of depth_history. */
static void
sample_stream(Stream *stream, void *is_tidy)
{
	StateCopy copy;
	Slowest slowest;
	const int64 *counters = copy.state.hot.counters;

	timers_review(stream, true);
	upkeep_stream(stream, false);
	consumers_upkeep(stream);
	if (!stream->standby)
		backfill_worker_review(stream->relid);
	copy_take_for_reading(&copy, stream);
	sample_slowest(&copy, &slowest);

	measure_close_period(stream, slowest.id, slowest.awake_events,
						 slowest.lost_events + counters[COUNT_DROPPED] +
							 counters[COUNT_REJECTED]);
	*(bool *) is_tidy = tidy_stream(stream, TIDY_WITHOUT_WAITING);
}

static void
tidy_locked_stream(Stream *stream, void *is_tidy)
{
	*(bool *) is_tidy = tidy_stream(stream, TIDY_LOCKED_STEP);
}

/* Returns whether the extension is there, and will stay for the transaction. */
static bool
begin_transaction(void)
{
	bool held;

	StartTransactionCommand();
	held = background_hold_extension();
	PushActiveSnapshot(GetTransactionSnapshot());
	return held && OidIsValid(get_am_oid(STREAM_ACCESS_METHOD, true));
}

static void
commit_transaction(void)
{
	PopActiveSnapshot();
	CommitTransactionCommand();
}

static bool
visit_or_warn(Oid relid, Visitor visitor, void *arg)
{
	const VisitFailure *failure;

	if (visit_stream(relid, false, visitor, arg))
		return true;
	failure = visit_failure(relid);
	if (failure != NULL && failure->code != ERRCODE_LOCK_NOT_AVAILABLE)
		visit_report(failure, WARNING);
	return false;
}

/* All that is done for one stream.  Runs outside any transaction. */
static void
tend_stream(Oid relid)
{
	bool is_tidy = false;
	bool visited =
		begin_transaction() && visit_or_warn(relid, sample_stream, &is_tidy);

	commit_transaction();
	while (visited && !is_tidy)
	{
		visited = begin_transaction() && tidy_queue_for_lock(relid) &&
				  visit_or_warn(relid, tidy_locked_stream, &is_tidy);
		commit_transaction();
	}
}

/*
 * Log the alerts that have fired or cleared on the streams whose OIDs are
 * above "after", up to "through".  A range also covers streams that are gone.
 */
static void
log_alerts(Oid after, Oid through)
{
	Oid types[] = {OIDOID, OIDOID};
	Datum range[] = {ObjectIdGetDatum(after), ObjectIdGetDatum(through)};

	if (RecoveryInProgress())
		return;
	if (!begin_transaction())
	{
		commit_transaction();
		return;
	}
	SPI_connect();
	if (SPI_execute_with_args("SELECT " INTERNAL_SCHEMA ".log_alerts($1, $2)",
							  2, types, range, NULL, false, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not log the alerts of streams");
	SPI_finish();
	commit_transaction();
}

/*
 * Visit all of this database's streams, and return whether it has any.  Call
 * outside any transaction.
 */
bool
sample_database(void)
{
	bool usable;
	List *streams = NIL;
	Oid logged_through = InvalidOid;
	ListCell *cell;

	/* The visit is one statement, so it waits for locked streams only once. */
	SetCurrentStatementStartTimestamp();
	usable = begin_transaction();
	stream_free_dropped();
	if (usable)
	{
		MemoryContext old = MemoryContextSwitchTo(TopMemoryContext);

		streams = visit_list_streams();
		MemoryContextSwitchTo(old);
	}
	if (usable && !RecoveryInProgress())
		roster_discover();
	commit_transaction();
	if (!usable)
		return false;

	list_sort(streams, list_oid_cmp);
	foreach(cell, streams)
	{
		tend_stream(lfirst_oid(cell));
		if ((foreach_current_index(cell) + 1) % STREAMS_PER_GROUP == 0)
		{
			log_alerts(logged_through, lfirst_oid(cell));
			logged_through = lfirst_oid(cell);
		}
	}
	log_alerts(logged_through, OID_MAX);
	pool_scrub();
	return streams != NIL;
}
