/*
 * call.c
 *	  Calling a handler's function, with a limit on its time.
 *
 * At its timeout the function is cancelled.  PL/pgSQL can catch that and carry
 * on, so a little later the worker is ended.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/pg_type.h"
#include "consumer/manage.h"
#include "executor/executor.h"
#include "funcapi.h"
#include "handler/call.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "replication/syncrep.h"
#include "storage/proc.h"
#include "utils/array.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timeout.h"
#include "utils/timestamp.h"
#include "utils/typcache.h"

/* Those of the stream's relation, with "missed" before the trailing ones. */
#define MISSED_COLUMN 4
#define EVENT_COLUMNS (MISSED_COLUMN + 1 + TRAILING_COLUMNS)

#define GRACE_MS 1000

static TimeoutId timer = MAX_TIMEOUTS;
static volatile sig_atomic_t timed_out;

/* Returns that many more bytes of the array, zeroed. */
static void *
extend_array(EventArray *events, Size bytes)
{
	StringInfo array = &events->array;

	enlargeStringInfo(array, (int) Min(bytes, MaxAllocSize));
	array->len += (int) bytes;
	return memset(array->data + array->len - bytes, 0, bytes);
}

/* The events are kept in "context", which may outlast the transaction. */
void
call_begin_events(EventArray *events, const Stream *stream,
				  MemoryContext context)
{
	MemoryContext old = MemoryContextSwitchTo(context);

	*events = (EventArray){
		.desc = lookup_rowtype_tupdesc_copy(manage_event_type(), -1),
		.payload_type = stream->settings.payload_type};
	if (events->desc->natts != EVENT_COLUMNS)
		elog(ERROR, "type \"event\" does not match the stream_ring library");
	rows_init_space(&events->space);
	initStringInfo(&events->json);
	initStringInfo(&events->array);
	extend_array(events, ARR_OVERHEAD_NONULLS(1));
	MemoryContextSwitchTo(old);
}

/* Only the array is kept, so that each row is formed in memory that is warm. */
static void
append_row(EventArray *events, Datum *values, bool *nulls)
{
	HeapTuple tuple = heap_form_tuple(events->desc, values, nulls);
	const void *row = DatumGetPointer(HeapTupleGetDatum(tuple));

	memcpy(extend_array(events, DOUBLEALIGN(tuple->t_len)), row, tuple->t_len);
	heap_freetuple(tuple);
	events->count++;
}

/* Fill in the array's header. */
static Datum
finish_array(EventArray *events)
{
	ArrayType *array = (ArrayType *) events->array.data;

	SET_VARSIZE(array, events->array.len);
	array->ndim = 1;
	array->elemtype = events->desc->tdtypeid;
	ARR_DIMS(array)[0] = events->count;
	ARR_LBOUND(array)[0] = 1;
	return PointerGetDatum(array);
}

/* A text or bytea payload becomes a JSON string, as it does in read_batch. */
void
call_add_event(EventArray *events, const StoredEvent *stored, int64 missed)
{
	StoredEvent shown = *stored;
	Datum values[EVENT_COLUMNS];
	bool nulls[EVENT_COLUMNS];

	if (events->payload_type != JSONOID)
	{
		resetStringInfo(&events->json);
		deliver_payload_as_json(&events->json, events->payload_type,
								&stored->event);
		shown.event.payload = events->json.data;
		shown.event.payload_bytes = events->json.len;
	}
	rows_fill(&events->space, &shown, values, nulls);
	values[MISSED_COLUMN] = Int64GetDatum(missed);
	nulls[MISSED_COLUMN] = false;
	rows_fill_trailing(&events->space, &shown, values + MISSED_COLUMN + 1,
					   nulls + MISSED_COLUMN + 1);
	append_row(events, values, nulls);
}

/* As a SELECT of the call would, this checks the right to execute it. */
void
call_function(Oid function, EventArray *events)
{
	Const *argument =
		makeConst(get_array_type(events->desc->tdtypeid), -1, InvalidOid, -1,
				  finish_array(events), false, false);
	FuncExpr *call =
		makeFuncExpr(function, get_func_rettype(function), list_make1(argument),
					 InvalidOid, InvalidOid, COERCE_EXPLICIT_CALL);
	ExprContext *context = CreateStandaloneExprContext();
	bool is_null;

	CommandCounterIncrement();
	PushActiveSnapshot(GetTransactionSnapshot());
	ExecEvalExprSwitchContext(ExecInitExpr((Expr *) call, NULL), context,
							  &is_null);
	FreeExprContext(context, true);
	PopActiveSnapshot();
	CommandCounterIncrement();
}

/* Runs in a signal handler. */
static void
time_is_up(void)
{
	/* Waiting for a synchronous standby is no fault of the handler's. */
	if (MyProc->syncRepState != SYNC_REP_NOT_WAITING)
		return;
	if (timed_out)
		ProcDiePending = true;
	QueryCancelPending = InterruptPending = timed_out = true;
}

/* Keep it running through the commit, where deferred triggers may hang too. */
void
call_start_timer(int64 timeout_ms)
{
	if (timer == MAX_TIMEOUTS)
		timer = RegisterTimeout(USER_TIMEOUT, time_is_up);
	enable_timeout_every(
		timer, TimestampTzPlusMilliseconds(GetCurrentTimestamp(), timeout_ms),
		GRACE_MS);
}

/* Returns whether the time had run out.  The timer need not be running. */
bool
call_stop_timer(void)
{
	bool fired;

	if (timer != MAX_TIMEOUTS)
		disable_timeout(timer, false);
	fired = timed_out;
	timed_out = false;

	/* One that came too late to stop the handler must not hit what follows. */
	if (fired)
		QueryCancelPending = false;
	return fired;
}
