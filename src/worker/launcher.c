/*
 * launcher.c
 *	  The launcher, and the samplers that it starts.
 *
 * The launcher is connected to no database.  Each period it makes a round: it
 * starts a sampler in each database that has streams, one after another.  A
 * sampler lives for one visit, so it does not keep a database from being
 * dropped or copied.  Every other database is visited until a sampler has
 * reported that it has none.
 *
 * The launcher also gives handlers their turns (handler/schedule.c) and starts
 * the workers for timers and backfills, so it must never wait for anything but
 * its latch.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_database.h"
#include "handler/schedule.h"
#include "miscadmin.h"
#include "postmaster/interrupt.h"
#include "storage/shmem.h"
#include "tcop/tcopprot.h"
#include "util/background.h"
#include "util/catalog_rows.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "worker/backfill_worker.h"
#include "worker/launcher.h"
#include "worker/sample.h"
#include "worker/timer_worker.h"

/* Nothing signals a promotion, so on a standby the launcher polls for it. */
#define PROMOTION_CHECK_USECS USECS_PER_SEC

/* The launcher's progress.  Its lists of databases are in TopMemoryContext. */
typedef struct Round
{
	TimestampTz began;
	bool on_standby;
	List *to_visit;
	BackgroundWorkerHandle *sampler; /* of the visit under way, or NULL */
	List *known;					 /* are known to have had no streams */
	bool backfilling;
	bool starved; /* the last sampler could not start */
} Round;

int worker_sample_seconds;

/* Where the last sampler found no stream, until the launcher has seen that. */
static pg_atomic_uint32 *empty_database;

/* For shmem_request_hook. */
void
launcher_request_shmem(void)
{
	RequestAddinShmemSpace(sizeof(*empty_database));
}

/* For shmem_startup_hook. */
void
launcher_init_shmem(void)
{
	bool found;

	empty_database = ShmemInitStruct("stream_ring launcher",
									 sizeof(*empty_database), &found);
	if (!found)
		pg_atomic_init_u32(empty_database, InvalidOid);
}

void
worker_register(void)
{
	background_register("launcher", "sr_launcher_main");
}

void
sr_sampler_main(Datum arg)
{
	background_connect(DatumGetObjectId(arg));
	background_set_for_writing();
	background_set("synchronous_commit", "local");
	background_set("jit", "off");
	if (!sample_database())
		pg_atomic_write_u32(empty_database, MyDatabaseId);
}

/* All databases, and those of them that take connections. */
static void
list_databases(List **existing, List **connectable)
{
	MemoryContext context = CurrentMemoryContext;
	ListCell *cell;

	StartTransactionCommand();
	PushActiveSnapshot(GetTransactionSnapshot());
	MemoryContextSwitchTo(context);
	foreach(cell, catalog_all_rows(DatabaseRelationId))
	{
		Form_pg_database database = lfirst(cell);

		/* A limit below -1 marks one that is half dropped. */
		if (database->datconnlimit < -1)
			continue;
		*existing = lappend_oid(*existing, database->oid);
		if (database->datallowconn)
			*connectable = lappend_oid(*connectable, database->oid);
	}
	PopActiveSnapshot();
	CommitTransactionCommand();
	MemoryContextSwitchTo(context);
}

/* Replace one of the round's lists with a lasting copy of another list. */
static void
keep_list(List **kept, const List *databases)
{
	MemoryContext old = MemoryContextSwitchTo(TopMemoryContext);

	list_free(*kept);
	*kept = list_copy(databases);
	MemoryContextSwitchTo(old);
}

static List *
databases_in_both(const List *some, const List *others)
{
	return list_difference_oid(some, list_difference_oid(some, others));
}

/* Decide which databases to visit, and forget those that are gone. */
static void
begin_round(Round *round, TimestampTz now)
{
	/* Listed first, or a database created meanwhile would look dropped. */
	List *in_use = registry_list(InvalidOid);
	List *existing = NIL;
	List *connectable = NIL;
	bool promoted = round->on_standby && !RecoveryInProgress();
	ListCell *cell;

	list_databases(&existing, &connectable);
	foreach(cell, list_difference_oid(in_use, existing))
		registry_remove_database(lfirst_oid(cell));

	/* A promotion brings streams that no backend here has opened. */
	keep_list(&round->known,
			  promoted ? NIL : databases_in_both(round->known, existing));
	keep_list(&round->to_visit,
			  list_union_oid(databases_in_both(in_use, existing),
							 list_difference_oid(connectable, round->known)));
	round->on_standby = RecoveryInProgress();
	round->began = now;
}

/*
 * Start a sampler, unless the database or the server has no room for one.
 * Returns false if it is to wait for the place that a backfill has.
 */
static bool
begin_visit(Round *round, Oid database)
{
	if (!background_can_connect(database))
		return true;
	round->sampler = background_start("sampler", "sr_sampler_main",
									  ObjectIdGetDatum(database));
	if (round->sampler == NULL && round->backfilling)
		return false;
	if (round->sampler == NULL && !round->starved)
		ereport(
			WARNING,
			(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
			 errmsg("no background worker is free to sample streams"),
			 errdetail(
				 "depth_history and the logging of alerts pause until one is."),
			 errhint("Raise max_worker_processes.")));
	round->starved = round->sampler == NULL;
	return true;
}

/* Start the next round or sampler, if due.  Returns when to call again. */
static TimestampTz
advance_round(Round *round, TimestampTz now)
{
	int64 period = worker_sample_seconds * USECS_PER_SEC;
	Oid empty;

	if (round->sampler != NULL && !background_has_ended(round->sampler))
		return now + period;
	round->sampler = NULL;
	empty = pg_atomic_exchange_u32(empty_database, InvalidOid);
	if (OidIsValid(empty))
		keep_list(&round->known,
				  list_append_unique_oid(list_copy(round->known), empty));

	if (round->to_visit == NIL &&
		(now >= round->began + period || now < round->began ||
		 round->on_standby != RecoveryInProgress()))
		begin_round(round, now);
	while (round->to_visit != NIL && round->sampler == NULL)
	{
		if (!begin_visit(round, linitial_oid(round->to_visit)))
			return now + period;
		round->to_visit = list_delete_first(round->to_visit);
	}
	return Min(round->began + period,
			   now + (round->on_standby ? PROMOTION_CHECK_USECS : period));
}

void
sr_launcher_main(Datum arg)
{
	MemoryContext context = AllocSetContextCreate(
		TopMemoryContext, "stream_ring launcher", ALLOCSET_DEFAULT_SIZES);
	Round round = {0};

	pqsignal(SIGHUP, SignalHandlerForConfigReload);
	pqsignal(SIGTERM, die);
	BackgroundWorkerUnblockSignals();
	BackgroundWorkerInitializeConnection(NULL, NULL, 0);
	background_set("default_transaction_isolation", "read committed");
	schedule_begin();

	for (;;)
	{
		TimestampTz now = GetCurrentTimestamp();
		long nap_ms;

		MemoryContextSwitchTo(context);
		round.backfilling = backfill_worker_is_running();
		nap_ms = schedule_handlers(
			TimestampDifferenceMilliseconds(now, advance_round(&round, now)));
		nap_ms = backfill_worker_start(timer_workers_start(nap_ms));
		MemoryContextReset(context);

		wake_nap(nap_ms);
		background_take_signals();
	}
}
