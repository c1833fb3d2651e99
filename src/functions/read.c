/*
 * read.c
 *	  The SQL functions that read by position.
 */
#include "postgres.h"

#include "access/xact.h"
#include "functions/read.h"
#include "functions/waits.h"
#include "read/quiet.h"
#include "stream/upkeep.h"
#include "util/compat.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "value/headers.h"

/* Leaves room in a value of 1 GB for one more event, or for escapes. */
#define MAX_BATCH_RESULT_BYTES (128 * 1024 * 1024)

PG_FUNCTION_INFO_V1(sr_read);
PG_FUNCTION_INFO_V1(sr_read_batch);
PG_FUNCTION_INFO_V1(sr_last_seq);
PG_FUNCTION_INFO_V1(sr_snapshot_seq);
PG_FUNCTION_INFO_V1(sr_read_position);

typedef struct JsonArray
{
	StringInfoData json; /* starts with room for a varlena header */
	Oid payload_type;
	const Delivery *delivery;
	const StateCopy *copy;
} JsonArray;

/*
 * Take stream, after_seq, max_events, max_bytes, on_gap, since, wait_seconds,
 * whole_transactions, keys and headers; wait if asked to; and open the stream.
 */
void
read_open(ReadCall *call, FunctionCallInfo fcinfo, const Node *caller)
{
	const char *name = arg_text(fcinfo, 0, "stream");
	int64 usecs = arg_usecs(fcinfo, 6, "wait_seconds", 0, 0);

	if (!PG_ARGISNULL(1) && !PG_ARGISNULL(5))
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("cannot read stream \"%s\" with both after_seq and since",
					name),
			 errhint("Start with since, and go on with after_seq alone.")));
	if (!PG_ARGISNULL(1))
		call->start = (ReadStart){START_AFTER_SEQ, PG_GETARG_INT64(1)};
	else if (!PG_ARGISNULL(5))
		call->start = (ReadStart){START_SINCE, PG_GETARG_TIMESTAMPTZ(5)};
	else
		call->start = (ReadStart){START_OLDEST, 0};
	call->delivery.max_events =
		arg_limit(fcinfo, 2, "max_events", DEFAULT_READ_EVENTS);
	call->delivery.max_bytes =
		arg_limit(fcinfo, 3, "max_bytes", DEFAULT_READ_BYTES);
	call->skip_gaps = arg_choice(fcinfo, 4, "on_gap", "error", "skip") == 1;

	call->delivery.whole_transactions = arg_flag(fcinfo, 7);
	call->delivery.filter = headers_filter_from_arguments(name, fcinfo, 8);

	if (usecs > 0)
	{
		Watch watch = {.stream = name,
					   .start = call->start,
					   .filter = call->delivery.filter,
					   .gap_is_news = !call->skip_gaps &&
									  call->start.kind != START_OLDEST};

		if (!wait_before_read(&watch, usecs, caller))
			call->delivery.max_events = 0;
	}
	stream_open(&call->stream, name, STREAM_READ);
}

/* Start reading.  The caller must have set the delivery's sink. */
void
read_begin(ReadCall *call)
{
	deliver_begin(&call->cursor, &call->copy, &call->stream, call->start,
				  call->skip_gaps, &call->delivery);
}

Datum
sr_read(PG_FUNCTION_ARGS)
{
	ReadCall call;
	EventRows rows;

	read_open(&call, fcinfo, fcinfo->flinfo->fn_expr);
	rows_begin(&rows, fcinfo, &call.stream, 0, &call.delivery);
	read_begin(&call);
	while (deliver_next(&call.cursor))
		;
	stream_close(&call.stream);
	return (Datum) 0;
}

static void
emit_element(void *sink, const StoredEvent *stored, int64 missed)
{
	JsonArray *array = sink;
	const Delivery *delivery = array->delivery;

	if (delivery->events > 0)
		appendStringInfoCharMacro(&array->json, ',');
	else
	{
		/* Guess from the first event, to save growing step by step. */
		int64 events = Min(delivery->max_events,
						   array->copy->state.hot.head.seq - stored->seq);

		enlargeStringInfo(
			&array->json,
			(int) Min(Min(events, DEFAULT_READ_BYTES) *
						  (stored->event.payload_bytes + 1),
					  Min(delivery->max_bytes, DEFAULT_READ_BYTES)));
	}
	deliver_payload_as_json(&array->json, array->payload_type, &stored->event);
}

void
read_batch_columns(FunctionCallInfo fcinfo, const Node *caller, Output *result)
{
	ReadCall call;
	Delivery *delivery = &call.delivery;
	JsonArray array;

	read_open(&call, fcinfo, caller);
	array.payload_type = call.stream.settings.payload_type;
	array.delivery = delivery;
	array.copy = &call.copy;
	initStringInfo(&array.json);
	appendStringInfoSpaces(&array.json, VARHDRSZ);
	appendStringInfoChar(&array.json, '[');

	delivery->emit = emit_element;
	delivery->sink = &array;
	read_begin(&call);
	delivery->max_bytes = Min(delivery->max_bytes, MAX_BATCH_RESULT_BYTES);
	while (deliver_next(&call.cursor))
		;
	deliver_skip_last_gap(&call.cursor);
	stream_close(&call.stream);
	appendStringInfoChar(&array.json, ']');
	SET_VARSIZE(array.json.data, array.json.len);

	result_int64(result, delivery->position);
	result_add(result, Int32GetDatum((int32) delivery->events), true);
	result_int64(result, delivery->missed);
	result_add(result, PointerGetDatum(array.json.data), true);
}

Datum
sr_read_batch(PG_FUNCTION_ARGS)
{
	Output result;

	result_begin_row(&result, fcinfo);
	read_batch_columns(fcinfo, fcinfo->flinfo->fn_expr, &result);
	return result_end_row(&result);
}

Datum
sr_last_seq(PG_FUNCTION_ARGS)
{
	Stream stream;
	StateCopy copy;
	int64 last_seq;

	arg_stream(fcinfo, &stream, STREAM_OBSERVE);
	deliver_require_events(&stream);
	copy_take(&copy, &stream, NULL);
	last_seq = copy_last_seq(&copy);
	stream_close(&stream);
	PG_RETURN_INT64(last_seq);
}

/*
 * Commits finish out of order, so a snapshot may see an event but not an
 * earlier one.  No position describes that, so the caller is told to retry.
 */
Datum
sr_snapshot_seq(PG_FUNCTION_ARGS)
{
	Stream stream;
	StateCopy copy;
	SnapshotEnd end;
	int64 last_seq;

	arg_stream(fcinfo, &stream, STREAM_OBSERVE);
	deliver_require_events(&stream);

	/* Only an eviction from the shared state notes whose events it takes. */
	upkeep_stream(&stream, true);
	copy_take(&copy, &stream, NULL);
	store_copy_state(&stream, &copy.state);
	end = visibility_find_end(&copy, GetActiveSnapshot(), 0);
	if (end.sees_later || end.overtaken)
		ereport(
			ERROR,
			(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
			 errmsg("no position in stream \"%s\" matches this snapshot",
					stream.name),
			 end.sees_later
				 ? errdetail(
					   "It was taken while commits were finishing out of order.")
				 : errdetail(
					   "Events that it does not see may have been evicted or dropped."),
			 errhint(
				 "Retry the transaction, and call this function first in it. If that goes on failing, see blocking_xid in stream_ring.depth.")));
	last_seq = copy_last_seq(&copy);
	stream_close(&stream);
	PG_RETURN_INT64(
		state_position(&copy.state, Min(last_seq, end.stop_seq - 1)));
}

Datum
sr_read_position(PG_FUNCTION_ARGS)
{
	Stream stream;
	int64 position;

	arg_stream(fcinfo, &stream, STREAM_READ);
	fcinfo->isnull = !quiet_latest(&stream, &position);
	stream_close(&stream);
	PG_RETURN_INT64(position);
}
