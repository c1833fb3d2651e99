/*
 * timers.c
 *	  The SQL functions for events that are to be published later.
 */
#include "postgres.h"

#include "miscadmin.h"
#include "monitor/observe.h"
#include "publish/pending.h"
#include "publish/session_headers.h"
#include "timer/fire.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "value/event_rows.h"
#include "value/headers.h"
#include "value/label.h"

/* id, due_at and key come before the payload. */
#define PAYLOAD_COLUMN 4

PG_FUNCTION_INFO_V1(sr_schedule);
PG_FUNCTION_INFO_V1(sr_restore_timer);
PG_FUNCTION_INFO_V1(sr_unschedule);
PG_FUNCTION_INFO_V1(sr_scheduled);
PG_FUNCTION_INFO_V1(sr_save_timers);
PG_FUNCTION_INFO_V1(sr_publish_scheduled);
PG_FUNCTION_INFO_V1(sr_scheduled_bytes);
PG_FUNCTION_INFO_V1(sr_overdue);

/* Read the arguments from payload to headers. */
static void
arg_timer(FunctionCallInfo fcinfo, const Stream *stream, Timer *timer,
		  Event *event)
{
	Label key =
		label_from_value(stream->name, payload_argument(fcinfo, 3), "key");

	*event = (Event){.key = key.text, .key_bytes = key.bytes};
	payload_from_value(stream, payload_argument(fcinfo, 1), event);
	arg_require(fcinfo, 2, "due_at");
	timer->place.due_at = PG_GETARG_TIMESTAMPTZ(2);
	if (TIMESTAMP_IS_NOEND(timer->place.due_at))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("due_at must not be infinity"),
				 errhint("Give the time at which to publish the event.")));
	timer->head.consumer = label_argument(stream->name, fcinfo, 4, "id");
	headers_from_argument(stream->name, fcinfo, 5, event, 1, false);
}

Datum
sr_schedule(PG_FUNCTION_ARGS)
{
	Timer timer = {.scheduled_at = GetCurrentTimestamp(), .owner = GetUserId()};
	Stream stream;
	Event event;
	bool added;

	arg_stream(fcinfo, &stream, STREAM_PUBLISH);
	stream_require_in_service(&stream);
	arg_timer(fcinfo, &stream, &timer, &event);
	if (timer.head.consumer && strlen(timer.head.consumer) > MAX_TIMER_ID_BYTES)
		ereport(ERROR,
				(errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
				 errmsg("id is too long for stream \"%s\"", stream.name),
				 errdetail("It has %zu bytes, and the limit is %d.",
						   strlen(timer.head.consumer), MAX_TIMER_ID_BYTES),
				 errhint("Use a hash of it as the id.")));
	if (session_headers_are_set())
		session_headers_add(&event, 1);
	pending_check_size(&stream, &event);
	added = timer_schedule(&stream, &timer, &event,
						   PG_ARGISNULL(6) || PG_GETARG_BOOL(6));
	stream_close(&stream);
	PG_RETURN_BOOL(added);
}

/* Any owner of a stream can call this.  The role may not exist here. */
Datum
sr_restore_timer(PG_FUNCTION_ARGS)
{
	Timer timer = {.restored = true};
	const char *role = arg_text_or_null(fcinfo, 7);
	Stream stream;
	Event event;

	arg_require(fcinfo, 6, "scheduled_at");
	timer.scheduled_at = PG_GETARG_TIMESTAMPTZ(6);
	timer.owner = role ? get_role_oid(role, true) : InvalidOid;
	row_clamp(&timer_table, &timer);
	arg_stream(fcinfo, &stream, STREAM_PUBLISH);
	stream_check_access(stream.name, stream.relid, STREAM_ALTER);
	arg_timer(fcinfo, &stream, &timer, &event);
	timer_schedule(&stream, &timer, &event, true);
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_unschedule(PG_FUNCTION_ARGS)
{
	Stream stream;
	bool removed;

	arg_require(fcinfo, 1, "id");
	arg_stream(fcinfo, &stream, STREAM_PUBLISH);
	stream_require_in_service(&stream);
	removed =
		timer_unschedule(&stream, label_argument(stream.name, fcinfo, 1, "id"));
	stream_close(&stream);
	PG_RETURN_BOOL(removed);
}

static void
add_timer(Output *result, const Timer *timer)
{
	Event event = timer_event(timer);

	result_text(result, timer->head.consumer);
	result_int64(result, timer->place.due_at);
	result_add(result, row_value(event.key, event.key_bytes),
			   event.key != NULL);
	result_add(result, row_value(event.payload, event.payload_bytes), true);
	result_add(result, row_value(event.headers, event.headers_bytes),
			   event.headers != NULL);
	result_int64(result, timer->scheduled_at);
	result_text(result, GetUserNameFromId(timer->owner, true));
	result_end_row(result);
}

/* Return the timers that the query's snapshot sees: all, or that of an id. */
static void
list_timers(Output *result, Oid stream, const char *id)
{
	Timer timer = {.head = {.stream = stream, .consumer = id}};
	Tables tables = {0};
	RowScan scan;

	row_scan_begin(&scan, &tables,
				   (RowQuery){&timer_table, id ? "_timer_by_id" : NULL, &timer,
							  id ? 2 : 1, id != NULL, GetActiveSnapshot()});
	while (row_scan_next(&scan, &timer))
	{
		MemoryContext old = MemoryContextSwitchTo(scan.row_context);

		add_timer(result, &timer);
		MemoryContextSwitchTo(old);
		if (id != NULL)
			break;
	}
	row_scan_end(&scan);
	tables_close(&tables);
}

Datum
sr_scheduled(PG_FUNCTION_ARGS)
{
	Stream stream;
	Output result;

	arg_stream(fcinfo, &stream, STREAM_READ);
	result_begin_set(&result, fcinfo);
	rows_check_type(&stream, result.desc, PAYLOAD_COLUMN - Anum_stream_payload);
	list_timers(&result, stream.relid,
				label_argument(stream.name, fcinfo, 1, "id"));
	stream_close(&stream);
	return (Datum) 0;
}

/* A dump may leave the stream out, so this does not lock it. */
Datum
sr_save_timers(PG_FUNCTION_ARGS)
{
	Output result;

	result_begin_set(&result, fcinfo);
	if (stream_permits(PG_GETARG_OID(0), STREAM_READ, GetUserId()))
		list_timers(&result, PG_GETARG_OID(0), NULL);
	return (Datum) 0;
}

Datum
sr_publish_scheduled(PG_FUNCTION_ARGS)
{
	Stream stream;
	int64 events;

	arg_stream(fcinfo, &stream, STREAM_PUBLISH);
	stream_check_access(stream.name, stream.relid, STREAM_ALTER);
	events = fire_now(&stream,
					  PG_ARGISNULL(1) ? DT_NOEND : PG_GETARG_TIMESTAMPTZ(1));
	stream_close(&stream);
	PG_RETURN_INT64(events);
}

static void
bytes_row(Output *result, StateCopy *copy)
{
	result_int64(result, timers_bytes(copy->stream, SUM_EXACT));
	result_end_row(result);
}

Datum
sr_scheduled_bytes(PG_FUNCTION_ARGS)
{
	return observe(fcinfo, bytes_row);
}

static void
overdue_row(Output *result, StateCopy *copy)
{
	static const char *const names[] = {[HOLDUP_MOVE] = "move",
										[HOLDUP_RESTORE] = "restore",
										[HOLDUP_FULL] = "full",
										[HOLDUP_TOO_LARGE] = "too large",
										[HOLDUP_LOCKED] = "locked"};
	Holdup holdup;
	TimestampTz since = fire_overdue_since(copy->stream, &holdup);

	if (since == 0)
		return;
	result_int64(result, since);
	result_text(result, names[holdup]);
	result_end_row(result);
}

/* Most streams have no timers, and are not even opened. */
Datum
sr_overdue(PG_FUNCTION_ARGS)
{
	Output result;

	if (timers_exist(PG_GETARG_OID(0)))
		return observe(fcinfo, overdue_row);
	result_begin_set(&result, fcinfo);
	return (Datum) 0;
}
