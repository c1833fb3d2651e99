/*
 * sample.c
 *	  The periodic visit to one database's streams.
 *
 * It frees what has expired, closes each stream's period of depth_history,
 * and has the alerts logged.  It waits for no stream's lock, and one damaged
 * stream does not keep it from the others.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/tableam.h"
#include "access/genam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/pg_class.h"
#include "catalog/pg_type.h"
#include "commands/defrem.h"
#include "executor/spi.h"
#include "log/measure.h"
#include "miscadmin.h"
#include "runtime/sample.h"
#include "log/upkeep.h"
#include "relation/visit.h"
#include "utils/array.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

static void
note_if_slowest(StateCopy *copy, const Consumer *consumer,
				const Progress *progress, void *arg)
{
	Slowest *slowest = arg;

	slowest->lost_events += progress->lost_events;
	if (slowest->id == 0 || progress->lag.events > slowest->lag.events)
	{
		slowest->id = consumer->id;
		slowest->lag = progress->lag;
	}
}

void
sample_slowest(StateCopy *copy, Slowest *slowest)
{
	*slowest = (Slowest){0};
	progress_of_each(copy, note_if_slowest, slowest);
}

static void
sample_stream(Stream *stream, void *arg)
{
	StateCopy copy;
	Slowest slowest;
	const int64 *counters = copy.state.hot.counters;

	upkeep_stream(stream, false);
	copy_take_for_reading(&copy, stream);
	sample_slowest(&copy, &slowest);

	measure_close_period(stream, slowest.id, slowest.lag.events,
						 slowest.lost_events + counters[COUNT_DROPPED] +
							 counters[COUNT_REJECTED]);
}

static List *
list_streams(Oid access_method)
{
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;
	List *streams = NIL;

	ScanKeyInit(&key, Anum_pg_class_relam, BTEqualStrategyNumber, F_OIDEQ,
				ObjectIdGetDatum(access_method));
	scan = systable_beginscan(catalog, InvalidOid, false, NULL, 1, &key);
	while ((tuple = systable_getnext(scan)) != NULL)
		streams = lappend_oid(streams, ((Form_pg_class) GETSTRUCT(tuple))->oid);
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
	return streams;
}

static void
log_alerts(ArrayBuildState *skipped)
{
	Oid type = OIDARRAYOID;
	Datum array = makeArrayResult(skipped, CurrentMemoryContext);

	SPI_connect();
	if (SPI_execute_with_args("SELECT stream_ring_internal.log_alerts($1)", 1,
							  &type, &array, NULL, false, 0) != SPI_OK_SELECT)
		elog(ERROR, "could not log the alerts of streams");
	SPI_finish();
}

/* Call in a transaction, with a snapshot. */
void
sample_database(void)
{
	Oid access_method = get_am_oid(STREAM_ACCESS_METHOD, true);
	MemoryContext context = AllocSetContextCreate(
		CurrentMemoryContext, "stream_ring sample", ALLOCSET_DEFAULT_SIZES);
	ArrayBuildState *skipped =
		initArrayResult(OIDOID, CurrentMemoryContext, false);
	ListCell *cell;

	stream_free_dropped();
	if (!OidIsValid(access_method))
		return;
	foreach(cell, list_streams(access_method))
	{
		MemoryContext old = MemoryContextSwitchTo(context);
		bool sampled =
			visit_stream(lfirst_oid(cell), false, sample_stream, NULL);

		MemoryContextSwitchTo(old);
		MemoryContextReset(context);
		if (!sampled)
			accumArrayResult(skipped, ObjectIdGetDatum(lfirst_oid(cell)), false,
							 OIDOID, CurrentMemoryContext);
	}
	if (!RecoveryInProgress())
		log_alerts(skipped);
}
