/*
 * noop.c
 *	  Functions with stream_ring's signatures that do nothing: the ceiling.
 *
 * A call to one costs what the protocol and the executor cost, which no
 * extension can avoid.  Readers return copies of one constant event, whose size
 * they take in place of max_bytes.
 */
#include "postgres.h"

#include <dlfcn.h>

#include "access/htup_details.h"
#include "access/xact.h"
#include "access/xloginsert.h"
#include "catalog/pg_control.h"
#include "fmgr.h"
#include "funcapi.h"
#include "utils/builtins.h"
#include "utils/memutils.h"
#include "utils/tuplestore.h"

PG_MODULE_MAGIC;

#define MAX_EVENTS_ARGUMENT 2
#define EVENT_BYTES_ARGUMENT 3
#define HEAP_KEPT_BYTES ((Size) 4 * 1024 * 1024)

PG_FUNCTION_INFO_V1(noop_nothing);
PG_FUNCTION_INFO_V1(noop_log);
PG_FUNCTION_INFO_V1(noop_throttle_wal);
PG_FUNCTION_INFO_V1(noop_read);
PG_FUNCTION_INFO_V1(noop_read_batch);

void _PG_init(void);

/*
 * glibc gives the top of its heap back to the kernel after each large result,
 * and faults it in again for the next, which more than halves the speed of a
 * read.  It stops once the process has freed a larger mapped block.  An
 * extension can arrange that, so the ceiling does.
 */
void
_PG_init(void)
{
	pfree(palloc(HEAP_KEPT_BYTES));
}

/* Serves as publish, publish_batch, ack and an AFTER trigger. */
Datum
noop_nothing(PG_FUNCTION_ARGS)
{
	return (Datum) 0;
}

/* The least that a durable publish does: one WAL record, and a commit. */
Datum
noop_log(PG_FUNCTION_ARGS)
{
	text *payload = PG_GETARG_TEXT_PP(1);

	GetTopTransactionId();
	XLogBeginInsert();
	XLogRegisterData(VARDATA_ANY(payload), VARSIZE_ANY_EXHDR(payload));
	XLogInsert(RM_XLOG_ID, XLOG_NOOP);
	PG_RETURN_VOID();
}

/* Sets the rate of ../slow_wal/slow_wal.c, in bytes a second. */
Datum
noop_throttle_wal(PG_FUNCTION_ARGS)
{
	int64 **rate = dlsym(RTLD_DEFAULT, "slow_wal_bytes_per_second");

	if (rate == NULL)
		elog(ERROR, "the server was started without slow_wal.so");
	**rate = PG_GETARG_INT64(0);
	PG_RETURN_VOID();
}

static char *
constant_event(FunctionCallInfo fcinfo)
{
	return psprintf("\"%0*d\"", PG_GETARG_INT32(EVENT_BYTES_ARGUMENT) - 2, 0);
}

/* Serves as read and consume. */
Datum
noop_read(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	int32 events = PG_GETARG_INT32(MAX_EVENTS_ARGUMENT);
	Datum values[8] = {[3] = CStringGetTextDatum(constant_event(fcinfo))};
	bool nulls[8] = {[2] = true, [5] = true}; /* key and headers */

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	for (int32 seq = 1; seq <= events; seq++)
	{
		values[0] = Int64GetDatum(seq);
		tuplestore_putvalues(result->setResult, result->setDesc, values, nulls);
	}
	return (Datum) 0;
}

static HeapTuple
form_batch(FunctionCallInfo fcinfo, int32 events)
{
	const char *event = constant_event(fcinfo);
	StringInfoData array;
	TupleDesc descriptor;
	Datum values[4] = {Int64GetDatum(events), Int32GetDatum(events),
					   Int64GetDatum(0)};
	bool nulls[4] = {0};

	initStringInfo(&array);
	for (int32 i = 0; i < events; i++)
		appendStringInfo(&array, "%c%s", i == 0 ? '[' : ',', event);
	appendStringInfoChar(&array, ']');
	values[3] = CStringGetTextDatum(array.data);

	get_call_result_type(fcinfo, NULL, &descriptor);
	return heap_form_tuple(BlessTupleDesc(descriptor), values, nulls);
}

/* The row is built once, and again only if a different size is asked for. */
Datum
noop_read_batch(PG_FUNCTION_ARGS)
{
	static HeapTuple batch;
	static int32 batch_events;
	int32 events = PG_GETARG_INT32(MAX_EVENTS_ARGUMENT);

	if (batch == NULL || batch_events != events)
	{
		HeapTuple formed = form_batch(fcinfo, events);
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
		HeapTuple previous = batch;

		batch = heap_copytuple(formed);
		batch_events = events;
		MemoryContextSwitchTo(caller);
		if (previous != NULL)
			heap_freetuple(previous);
	}
	return PointerGetDatum(batch->t_data);
}
