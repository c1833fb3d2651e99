/*
 * repairs.c
 *	  The SQL functions for someone on call.
 */
#include "postgres.h"

#include "consumer/hold.h"
#include "consumer/plain.h"
#include "consumer/repair.h"
#include "functions/consumer_call.h"
#include "stream/ack_horizon.h"
#include "utils/builtins.h"
#include "utils/timestamp.h"
#include "value/event_rows.h"
#include "value/label.h"

/* attempts, retry_at and error come before a held event's columns. */
#define HELD_COLUMNS 3

PG_FUNCTION_INFO_V1(sr_held);
PG_FUNCTION_INFO_V1(sr_retry_now);
PG_FUNCTION_INFO_V1(sr_snooze_key);
PG_FUNCTION_INFO_V1(sr_skip_key);
PG_FUNCTION_INFO_V1(sr_skip_event);
PG_FUNCTION_INFO_V1(sr_redrive);

/* Return a held row's event.  With no copy, the stream may still have it. */
static void
emit_held(EventRows *rows, Delivery *delivery, StateCopy *copy,
		  const Consumer *consumer, const HeldRow *held)
{
	bool waits = held->retry.verdict != VERDICT_NONE &&
				 !retry_is_exhausted(&held->retry, consumer->def.max_attempts);
	StoredEvent stored;
	Reader reader;

	hold_event(held, &stored);
	if (!held->copied)
	{
		reader_begin(&reader, copy, NULL, held->seq - 1);
		if (!reader_next(&reader) || reader.current.seq != held->seq)
			return;
		stored = reader.current;
	}
	result_add(&rows->result, Int32GetDatum(held->retry.attempts), true);
	result_nonzero(&rows->result, waits ? held->retry.at : 0);
	result_text(&rows->result, held->error);
	delivery->emit(rows, &stored, held->missed);
}

/* This takes only the right to read the stream, which had the same events. */
Datum
sr_held(PG_FUNCTION_ARGS)
{
	Delivery delivery = {0};
	const char *key;
	int64 line;
	StateCopy copy;
	EventRows rows;
	RowScan scan;
	HeldRow held;
	Call call;

	begin_call(&call, fcinfo, USE_READ);
	key = label_argument(call.stream.name, fcinfo, 2, "key");
	line = key ? line_of_key(key, (uint32) strlen(key)) : 0;
	rows_begin(&rows, fcinfo, &call.stream, HELD_COLUMNS, &delivery);
	copy_take_for_reading(&copy, &call.stream);
	hold_scan(&scan, &call.consumer, key ? &line : NULL, NULL);
	while (row_scan_next(&scan, &held))
	{
		MemoryContext old = MemoryContextSwitchTo(scan.row_context);

		if (hold_is_event(&held) &&
			hold_expiry(&call.consumer, &held) > copy.now)
			emit_held(&rows, &delivery, &copy, &call.consumer, &held);
		MemoryContextSwitchTo(old);
	}
	row_scan_end(&scan);
	return end_call(&call);
}

Datum
sr_retry_now(PG_FUNCTION_ARGS)
{
	Call call;
	int64 keys;

	begin_call(&call, fcinfo, USE_LEASE);
	keys = repair_retry_now(&call.consumer,
							label_argument(call.stream.name, fcinfo, 2, "key"));
	end_call(&call);
	PG_RETURN_INT64(keys);
}

/* The third argument, which is a key that must be given. */
static const char *
required_key(FunctionCallInfo fcinfo, const Stream *stream)
{
	const char *key = label_argument(stream->name, fcinfo, 2, "key");

	if (key == NULL)
		ereport(
			ERROR,
			(errcode(ERRCODE_NULL_VALUE_NOT_ALLOWED),
			 errmsg("key must not be null"),
			 errhint(
				 "For an event with no key, use stream_ring.skip_event or stream_ring.snooze_event.")));
	return key;
}

Datum
sr_snooze_key(PG_FUNCTION_ARGS)
{
	Call call;

	arg_require(fcinfo, 3, "seconds");
	begin_call(&call, fcinfo, USE_LEASE);
	repair_snooze_key(&call.consumer, required_key(fcinfo, &call.stream),
					  arg_usecs(fcinfo, 3, "seconds", 0, 0));
	return end_call(&call);
}

Datum
sr_skip_key(PG_FUNCTION_ARGS)
{
	Call call;
	int64 events;

	begin_call(&call, fcinfo, USE_LEASE);
	events =
		repair_skip_key(&call.consumer, required_key(fcinfo, &call.stream));
	end_call(&call);
	PG_RETURN_INT64(events);
}

Datum
sr_skip_event(PG_FUNCTION_ARGS)
{
	Call call;

	arg_require(fcinfo, 2, "seq");
	begin_call(&call, fcinfo, USE_REPAIR);
	plain_pass_to_next(&call.consumer);
	repair_skip_event(&call.consumer,
					  arg_in_range(PG_GETARG_INT64(2), "seq", 1, MAX_SEQ));
	return end_call(&call);
}

Datum
sr_redrive(PG_FUNCTION_ARGS)
{
	Call call;
	int64 events;

	begin_call(&call, fcinfo, USE_LEASE);
	events = repair_redrive(&call.consumer,
							arg_limit(fcinfo, 2, "max_events", PG_INT64_MAX),
							label_argument(call.stream.name, fcinfo, 3, "key"));
	end_call(&call);
	PG_RETURN_INT64(events);
}
