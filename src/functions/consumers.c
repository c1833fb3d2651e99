/*
 * consumers.c
 *	  The SQL functions for consumers.
 */
#include "postgres.h"

#include "consumer/claim.h"
#include "consumer/lease.h"
#include "consumer/manage.h"
#include "consumer/plain.h"
#include "consumer/repair.h"
#include "functions/early_stop.h"
#include "read/partition.h"
#include "util/compat.h"
#include "value/event_rows.h"
#include "value/label.h"

#define DEFAULT_CLAIM_EVENTS 100
#define DEFAULT_LEASE_SECONDS 30
#define MIN_LEASE_SECONDS 0.001

/* lease and attempt come before an event's columns. */
#define LEASE_COLUMNS 2

PG_FUNCTION_INFO_V1(sr_create_consumer);
PG_FUNCTION_INFO_V1(sr_alter_consumer);
PG_FUNCTION_INFO_V1(sr_drop_consumer);
PG_FUNCTION_INFO_V1(sr_seek);
PG_FUNCTION_INFO_V1(sr_skip_gap);
PG_FUNCTION_INFO_V1(sr_consume);
PG_FUNCTION_INFO_V1(sr_ack);
PG_FUNCTION_INFO_V1(sr_claim);
PG_FUNCTION_INFO_V1(sr_ack_lease);
PG_FUNCTION_INFO_V1(sr_nack);
PG_FUNCTION_INFO_V1(sr_release);
PG_FUNCTION_INFO_V1(sr_extend_lease);
PG_FUNCTION_INFO_V1(sr_retry_now);
PG_FUNCTION_INFO_V1(sr_skip_event);
PG_FUNCTION_INFO_V1(sr_redrive);
PG_FUNCTION_INFO_V1(sr_partition_of);

/* The stream and consumer that the first two arguments name. */
typedef struct Call
{
	Stream stream;
	Consumer consumer;
} Call;

/* Where create_consumer and alter_consumer have the arguments that differ. */
typedef struct OptionArguments
{
	int on_gap;
	int owner;
	int partitions;
	int max_attempts; /* followed by dead_letter */
	int paused; /* followed by the backoffs, hold_bytes and the handler's two */
} OptionArguments;

/* The rows of a claim, which begin with its lease. */
typedef struct ClaimRows
{
	EventRows rows;
	Lease lease;
	EventSink emit;
} ClaimRows;

/* Open the stream and the consumer. */
static void
begin_call(Call *call, FunctionCallInfo fcinfo, ConsumerUse use)
{
	arg_stream(fcinfo, &call->stream, STREAM_READ);
	consumer_open(&call->consumer, &call->stream,
				  arg_text(fcinfo, 1, "consumer"), use, false);
}

/* Undo begin_call.  Returns what a function that returns void should. */
static Datum
end_call(Call *call)
{
	consumer_close(&call->consumer);
	stream_close(&call->stream);
	return (Datum) 0;
}

/* Add a bigint argument to settings, unless it is null. */
static void
add_count(StringInfo settings, FunctionCallInfo fcinfo, int arg,
		  const char *name)
{
	if (!PG_ARGISNULL(arg))
		appendStringInfo(settings, " %s=%lld", name,
						 (long long) PG_GETARG_INT64(arg));
}

/* Add an argument in seconds to settings, unless it is null. */
static void
add_seconds(StringInfo settings, FunctionCallInfo fcinfo, int arg,
			const char *name)
{
	if (!PG_ARGISNULL(arg))
		appendStringInfo(settings, " %s=%.15g", name, PG_GETARG_FLOAT8(arg));
}

/* The options of create_consumer or alter_consumer. */
static ConsumerOptions
read_options(FunctionCallInfo fcinfo, OptionArguments at)
{
	int on_gap = arg_choice(fcinfo, at.on_gap, "on_gap", "error", "skip");
	ConsumerOptions options = {
		.partitions = !PG_ARGISNULL(at.partitions),
		.backoff = !PG_ARGISNULL(at.paused + 1),
		.max_backoff = !PG_ARGISNULL(at.paused + 2),
		.owner = arg_text_or_null(fcinfo, at.owner),
		.dead_letter = arg_text_or_null(fcinfo, at.max_attempts + 1),
		.handler = arg_text_or_null(fcinfo, at.paused + 4)};
	StringInfoData settings;

	initStringInfo(&settings);
	add_count(&settings, fcinfo, at.partitions, "partitions");
	add_count(&settings, fcinfo, at.max_attempts, "max_attempts");
	add_seconds(&settings, fcinfo, at.paused + 1, "backoff_seconds");
	add_seconds(&settings, fcinfo, at.paused + 2, "max_backoff_seconds");
	add_count(&settings, fcinfo, at.paused + 3, "hold_bytes");
	add_seconds(&settings, fcinfo, at.paused + 5, "handler_timeout_seconds");
	options.any_shared = settings.len > 0 || options.dead_letter != NULL ||
						 options.handler != NULL;
	if (on_gap >= 0)
		appendStringInfo(&settings, " skip_gaps=%d", on_gap);
	if (!PG_ARGISNULL(at.paused))
		appendStringInfo(&settings, " paused=%d", PG_GETARG_BOOL(at.paused));
	options.settings = settings.data;
	return options;
}

/* The argument start_at. */
static Destination
read_start_at(FunctionCallInfo fcinfo, int arg)
{
	return (Destination){.latest = arg_choice(fcinfo, arg, "start_at",
											  "earliest", "latest") == 1,
						 .start = {START_OLDEST, 0}};
}

Datum
sr_create_consumer(PG_FUNCTION_ARGS)
{
	Stream stream;
	ConsumerOptions options =
		read_options(fcinfo, (OptionArguments){.on_gap = 3,
											   .owner = 5,
											   .partitions = 6,
											   .max_attempts = 7,
											   .paused = 9});

	arg_stream(fcinfo, &stream, STREAM_READ);
	manage_create(&stream, arg_new_name(fcinfo, 1, "consumer"),
				  read_start_at(fcinfo, 2), &options, arg_flag(fcinfo, 4));
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_alter_consumer(PG_FUNCTION_ARGS)
{
	Call call;
	ConsumerOptions options =
		read_options(fcinfo, (OptionArguments){.on_gap = 2,
											   .owner = 3,
											   .max_attempts = 4,
											   .partitions = 6,
											   .paused = 7});

	begin_call(&call, fcinfo, options.partitions ? USE_MANAGE : USE_ALTER);
	manage_alter(&call.consumer, &options);
	return end_call(&call);
}

Datum
sr_drop_consumer(PG_FUNCTION_ARGS)
{
	char *name = arg_text(fcinfo, 1, "consumer");
	Definition def;
	Stream stream;

	arg_stream(fcinfo, &stream, STREAM_OBSERVE);
	if (consumer_find(&stream, name, USE_MANAGE, arg_flag(fcinfo, 2), &def))
		manage_drop(&def);
	else
		ereport(
			NOTICE,
			(errmsg("consumer \"%s\" of stream \"%s\" does not exist, skipping",
					name, stream.name)));
	stream_close(&stream);
	PG_RETURN_VOID();
}

Datum
sr_seek(PG_FUNCTION_ARGS)
{
	Call call;
	Destination to = read_start_at(fcinfo, 4);
	int64 old_position;

	begin_call(&call, fcinfo, USE_MANAGE);
	if (!PG_ARGISNULL(2) + !PG_ARGISNULL(3) + !PG_ARGISNULL(4) != 1)
		ereport(
			ERROR,
			(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
			 errmsg("seek in stream \"%s\" needs one destination",
					call.stream.name),
			 errhint("Give exactly one of after_seq, since and start_at.")));
	if (!PG_ARGISNULL(2))
		to.start = (ReadStart){START_AFTER_SEQ, PG_GETARG_INT64(2)};
	else if (!PG_ARGISNULL(3))
		to.start = (ReadStart){START_SINCE, PG_GETARG_INT64(3)};
	old_position = manage_seek(&call.consumer, to);
	end_call(&call);
	PG_RETURN_INT64(old_position);
}

Datum
sr_skip_gap(PG_FUNCTION_ARGS)
{
	Call call;
	int64 lost;

	begin_call(&call, fcinfo, USE_REPAIR);
	lost = manage_skip_gap(&call.consumer);
	end_call(&call);
	PG_RETURN_INT64(lost);
}

Datum
sr_consume(PG_FUNCTION_ARGS)
{
	Call call;
	EventRows rows;
	bool auto_ack = arg_flag(fcinfo, 4);
	Delivery delivery = {
		.max_events = arg_limit(fcinfo, 2, "max_events", DEFAULT_READ_EVENTS),
		.max_bytes = arg_limit(fcinfo, 3, "max_bytes", DEFAULT_READ_BYTES),
		.whole_transactions = arg_flag(fcinfo, 5)};

	if (auto_ack)
	{
		int64 limit = early_stop_limit(fcinfo);

		delivery.max_events = Min(delivery.max_events, limit);
	}
	begin_call(&call, fcinfo, auto_ack ? USE_ACK : USE_CONSUME);
	rows_begin(&rows, fcinfo, &call.stream, 0, &delivery);
	plain_consume(&call.consumer, &delivery, auto_ack);
	if (auto_ack)
		early_stop_acknowledged(fcinfo, call.consumer.def.name,
								delivery.events);
	return end_call(&call);
}

Datum
sr_ack(PG_FUNCTION_ARGS)
{
	Call call;

	begin_call(&call, fcinfo, USE_ACK);
	if (!PG_ARGISNULL(2))
		plain_ack(&call.consumer, PG_GETARG_INT64(2));
	return end_call(&call);
}

/* The argument lease_seconds. */
static int64
lease_usecs(FunctionCallInfo fcinfo)
{
	return arg_usecs(fcinfo, 3, "lease_seconds", MIN_LEASE_SECONDS,
					 DEFAULT_LEASE_SECONDS);
}

/* The EventSink of ClaimRows. */
static void
emit_claimed(void *sink, const StoredEvent *stored, int64 missed)
{
	ClaimRows *claim = sink;

	result_int64(&claim->rows.result, claim->lease.id);
	result_add(&claim->rows.result, Int32GetDatum(claim->lease.attempt), true);
	claim->emit(&claim->rows, stored, missed);
}

Datum
sr_claim(PG_FUNCTION_ARGS)
{
	Call call;
	ClaimRows claim;
	int64 limit = early_stop_claim_limit(fcinfo, LEASE_COLUMNS);
	Delivery delivery = {
		.max_events = arg_limit(fcinfo, 2, "max_events", DEFAULT_CLAIM_EVENTS),
		.max_bytes = DEFAULT_READ_BYTES};

	delivery.max_events = Min(delivery.max_events, limit);
	begin_call(&call, fcinfo, USE_LEASE);
	rows_begin(&claim.rows, fcinfo, &call.stream, LEASE_COLUMNS, &delivery);
	claim.emit = delivery.emit;
	delivery.emit = emit_claimed;
	delivery.sink = &claim;
	claim_events(&call.consumer, lease_usecs(fcinfo), &claim.lease, &delivery);
	return end_call(&call);
}

/*
 * A client passes a NULL lease after an empty claim, and that does nothing.  It
 * passes a NULL seq as the max() of no events, which acknowledges none.
 */
Datum
sr_ack_lease(PG_FUNCTION_ARGS)
{
	int64 seq = PG_ARGISNULL(3) ? 0 : PG_GETARG_INT64(3);
	Call call;

	begin_call(&call, fcinfo, USE_LEASE);
	if (!PG_ARGISNULL(2))
		lease_ack(&call.consumer, PG_GETARG_INT64(2),
				  seq == PG_INT64_MAX ? NULL : &seq);
	return end_call(&call);
}

Datum
sr_nack(PG_FUNCTION_ARGS)
{
	int64 usecs = LEASE_BACK_OFF;
	int64 seq = PG_ARGISNULL(5) ? 0 : PG_GETARG_INT64(5);
	Call call;

	arg_require(fcinfo, 2, "lease");
	if (!PG_ARGISNULL(3))
		usecs = arg_usecs(fcinfo, 3, "retry_seconds", 0, 0);
	begin_call(&call, fcinfo, USE_LEASE);
	lease_fail(&call.consumer, PG_GETARG_INT64(2),
			   PG_ARGISNULL(5) ? NULL : &seq, usecs,
			   arg_text_or_null(fcinfo, 4));
	return end_call(&call);
}

/* As with ack_lease, a NULL lease does nothing. */
Datum
sr_release(PG_FUNCTION_ARGS)
{
	Call call;

	begin_call(&call, fcinfo, USE_LEASE);
	if (!PG_ARGISNULL(2))
		lease_release(&call.consumer, PG_GETARG_INT64(2));
	return end_call(&call);
}

Datum
sr_extend_lease(PG_FUNCTION_ARGS)
{
	Call call;

	arg_require(fcinfo, 2, "lease");
	begin_call(&call, fcinfo, USE_LEASE);
	lease_extend(&call.consumer, PG_GETARG_INT64(2), lease_usecs(fcinfo));
	return end_call(&call);
}

Datum
sr_retry_now(PG_FUNCTION_ARGS)
{
	Call call;
	Label key;
	int64 keys;

	begin_call(&call, fcinfo, USE_LEASE);
	key =
		label_from_value(call.stream.name, payload_argument(fcinfo, 2), "key");
	keys = repair_retry_now(&call.consumer,
							key.text ? pnstrdup(key.text, key.bytes) : NULL);
	end_call(&call);
	PG_RETURN_INT64(keys);
}

Datum
sr_skip_event(PG_FUNCTION_ARGS)
{
	Call call;

	arg_require(fcinfo, 2, "seq");
	begin_call(&call, fcinfo, USE_REPAIR);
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
							arg_limit(fcinfo, 2, "max_events", PG_INT64_MAX));
	end_call(&call);
	PG_RETURN_INT64(events);
}

Datum
sr_partition_of(PG_FUNCTION_ARGS)
{
	Label key = label_from_value(NULL, payload_argument(fcinfo, 0), "key");

	PG_RETURN_INT32(
		partition_of_key(key.text, key.bytes,
						 (int) arg_in_range(PG_GETARG_INT64(1), "partitions", 1,
											MAX_PARTITIONS)));
}
